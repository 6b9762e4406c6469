// SVG line charts. They use pixel coordinates, so that text keeps its size at any width.

import {
  getElement,
  formatCompact,
  formatCount,
  updateChildren,
  createNote,
  formatPercent,
  createSvgElement,
} from "./dom.js";

const MARGIN = { top: 22, right: 14, bottom: 24, left: 42 };
const PIXELS_PER_TICK = { x: 100, y: 50 };

/** Return about `targetCount` round tick values from 0. The last is at least `maxValue`. */
function computeTicks(maxValue, targetCount) {
  const minStep = maxValue / Math.max(targetCount, 2);
  const power = 10 ** Math.floor(Math.log10(minStep));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= minStep);
  return Array.from({ length: Math.ceil(maxValue / step) + 1 }, (_, index) => index * step);
}

function createSeries(className, points, bottom, isFilled) {
  const line = points.map(([x, y]) => `${x.toFixed(1)},${y.toFixed(1)}`).join(" ");
  const area = `${points[0][0]},${bottom} ${line} ${points.at(-1)[0]},${bottom}`;
  const shapes = [
    createSvgElement("polyline", { points: line }),
    ...(isFilled ? [createSvgElement("polygon", { points: area })] : []),
  ];
  return createSvgElement("g", { class: className }, ...shapes);
}

/**
 * Draw `curve`, an array of `[eventCount, recall, baseline]`, in the element `id`.
 * The caption describes the point nearest to `pointerX` (in pixels), or the last point if that is undefined.
 */
export function drawRecallCurve(id, curve, pointerX) {
  if (curve.length < 2) return updateChildren(id, createNote("The curve begins after the first few events."));
  const { clientWidth: width, clientHeight: height } = getElement(id);
  const [left, right, top, bottom] = [MARGIN.left, width - MARGIN.right, MARGIN.top, height - MARGIN.bottom];
  const maxEventCount = curve.at(-1)[0];
  const rateTicks = computeTicks(
    Math.max(0.05, ...curve.flatMap((point) => point.slice(1))),
    height / PIXELS_PER_TICK.y,
  );
  const x = (eventCount) => left + ((right - left) * eventCount) / maxEventCount;
  const y = (rate) => bottom - ((bottom - top) * rate) / rateTicks.at(-1);
  const getSeriesPoints = (index) => curve.map((point) => [x(point[0]), y(point[index])]);
  const getPointerDistance = (point) => Math.abs(x(point[0]) - (pointerX ?? right));
  const [eventCount, recall, baseline] = curve.reduce((a, b) =>
    getPointerDistance(a) <= getPointerDistance(b) ? a : b,
  );
  const comparison = `${formatPercent(recall)} against ${formatPercent(baseline)}`;
  const caption = `At ${formatCount(eventCount)} events: ${comparison}`;

  const grid = rateTicks.flatMap((rate) => [
    createSvgElement("line", { x1: left, x2: right, y1: y(rate), y2: y(rate) }),
    createSvgElement("text", { x: left - 8, y: y(rate) + 4, "text-anchor": "end" }, formatPercent(rate, 0)),
  ]);
  const xAxisLabels = computeTicks(maxEventCount, width / PIXELS_PER_TICK.x)
    .filter((tick) => tick <= maxEventCount)
    .map((tick) =>
      createSvgElement("text", { x: x(tick), y: height - 4, "text-anchor": "middle" }, formatCompact(tick)),
    );
  updateChildren(
    id,
    createSvgElement(
      "svg",
      { role: "img", "aria-label": caption },
      ...grid,
      ...xAxisLabels,
      createSeries("baseline", getSeriesPoints(2), bottom, false),
      createSeries("recall", getSeriesPoints(1), bottom, true),
      createSvgElement("circle", { class: "baseline", cx: x(eventCount), cy: y(baseline), r: 3.5 }),
      createSvgElement("circle", { class: "recall", cx: x(eventCount), cy: y(recall), r: 3.5 }),
      createSvgElement("text", { x: right, y: 12, "text-anchor": "end" }, caption),
    ),
  );
}

/** Draw `values`, in events per second, in the element `id`. Does nothing with fewer than two values. */
export function drawSparkline(id, values) {
  if (values.length < 2) return;
  const { clientWidth: width, clientHeight: height } = getElement(id);
  const [maxValue, bottom] = [Math.max(1, ...values), height - 1];
  const points = values.map((value, index) => [
    (width * index) / (values.length - 1),
    bottom - ((bottom - 2) * value) / maxValue,
  ]);
  updateChildren(
    id,
    createSvgElement(
      "svg",
      { role: "img", "aria-label": `Up to ${formatCount(maxValue)} events per second recently` },
      createSvgElement("line", { x1: 0, x2: width, y1: bottom, y2: bottom }),
      createSeries("recall", points, bottom, true),
    ),
  );
}
