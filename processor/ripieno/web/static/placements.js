// Rendering of click rates, value and A/B test results by placement and variant.

import {
  formatCount,
  formatQuantity,
  createElement,
  createNote,
  formatPercent,
  createTable,
  isolateText,
} from "./dom.js";

const VERDICT_CLASSES = { higher: "success", lower: "error" };
const formatDecimal = new Intl.NumberFormat("en", { minimumFractionDigits: 3, maximumFractionDigits: 3 })
  .format;
const formatMoney = new Intl.NumberFormat("en", { minimumFractionDigits: 2, maximumFractionDigits: 2 })
  .format;
const withSign = (format) => (number) => `${number < 0 ? "−" : "+"}${format(Math.abs(number))}`;

/** Return one element per placement in `rows`, the summary's `placements`. */
export function renderPlacements(rows) {
  if (!rows.length)
    return [createNote("Nothing yet. Send a “shown” event for each list that your site shows.")];
  return [...Map.groupBy(rows, (row) => row.placement)].map(([name, variants]) =>
    renderPlacement(name, variants),
  );
}

function renderPlacement(name, rows) {
  const variants = rows.toSorted((a, b) => Boolean(a.against) - Boolean(b.against));
  const metrics = [
    {
      label: "Click rate",
      format: (rate) => formatPercent(rate, 2),
      formatDifference: (rate) => `${(100 * rate).toFixed(2)} points`,
      getValue: (row) => row.click_rate,
    },
    { label: "Value per user", format: formatDecimal, getValue: (row) => row.value_per_user },
    ...Object.keys(rows[0].events).map((eventType) => ({
      label: createElement("span", "", isolateText(eventType), " per user"),
      format: formatDecimal,
      getValue: (row) => row.events_per_user[eventType],
    })),
  ];
  const buildTotalRow = (label, format, key) => [label, ...variants.map((row) => format(row[key]))];
  const evictedCount = rows.reduce((sum, row) => sum + row.closed_early, 0);
  return createElement(
    "div",
    "placement",
    createElement("h3", "", name === null ? "No placement" : isolateText(name)),
    createTable(
      ["", ...variants.map((row) => (row.variant === null ? "No variant" : isolateText(row.variant)))],
      [
        buildTotalRow("Users", formatCount, "users"),
        buildTotalRow("Lists shown", formatCount, "lists"),
        buildTotalRow("Value", formatMoney, "value"),
        ...metrics.map((metric) => [metric.label, ...variants.map((row) => renderMetricCell(metric, row))]),
      ],
    ),
    ...(evictedCount
      ? [
          createNote(
            `${formatQuantity(evictedCount, "list")} closed early, so some events may not be attributed.`,
          ),
        ]
      : []),
  );
}

/** Render a metric of the variant `row`, with its difference from the control variant if there is one. */
function renderMetricCell({ format, formatDifference = format, getValue }, row) {
  if (!row.differences) return format(getValue(row));
  const { difference, interval, verdict } = getValue(row.differences);
  const intervalText = interval
    ? `between ${withSign(formatDifference)(interval[0])} and ${withSign(formatDifference)(interval[1])}`
    : "";
  const verdictText = verdict
    ? [`${verdict} than `]
    : [interval ? "no clear difference from " : "too early to compare with "];
  return createElement(
    "div",
    "",
    format(getValue(row)),
    createElement(
      "p",
      `verdict status-indicator ${VERDICT_CLASSES[verdict] ?? ""}`,
      ...verdictText,
      isolateText(row.against),
    ),
    createNote(`${withSign(formatDifference)(difference)}${intervalText && `, ${intervalText}`}`),
  );
}
