// Entry point: polls /status and registers the event handlers.

import { fetchJson, hasToken, storeToken, openAsText } from "./api.js";
import { drawRecallCurve, drawSparkline } from "./chart.js";
import {
  searchItems,
  lookUpUser,
  refreshPlacementOptions,
  refreshVariantOptions,
  showSimilarItems,
} from "./lookup.js";
import { refreshRelativeTimes, getElement } from "./dom.js";
import { showHealth, showStatus } from "./panels.js";

const REFRESH_INTERVAL_MS = 1000;
const MAX_THROUGHPUT_SAMPLES = 120;
const HTTP_UNAUTHORIZED = 401;

const main = document.querySelector("main");
let curve = [];
let throughputSamples = [];
let pointerX;

function drawCharts() {
  if (main.hidden) return;
  drawRecallCurve("recall-curve", curve, pointerX);
  drawSparkline("throughput-chart", throughputSamples);
}

/** Show the token form instead of the dashboard if `isLocked` is true. */
function setLocked(isLocked) {
  main.hidden = isLocked;
  getElement("token-form").hidden = !isLocked;
  getElement("token-error").hidden = !(isLocked && hasToken());
  if (isLocked) getElement("token").select();
}

/** Fetch and render /status, and schedule the next refresh. A 401 stops polling until a token is entered. */
async function refreshStatus() {
  const { status, error } = await fetchJson("status").then(
    (status) => ({ status }),
    (error) => ({ error }),
  );
  if (error?.status === HTTP_UNAUTHORIZED) {
    showHealth("Locked", "");
    return setLocked(true);
  }
  setTimeout(refreshStatus, REFRESH_INTERVAL_MS);
  main.classList.toggle("stale", Boolean(error));
  // A restart of intake can change the placements. After a failure, the next refresh retries.
  if (status?.ready) refreshPlacementOptions().catch(() => {});
  if (error) return showHealth("No response from the ranker", "error");
  curve = status.summary?.curve ?? [];
  throughputSamples = [...throughputSamples, status.events_per_second].slice(-MAX_THROUGHPUT_SAMPLES);
  setLocked(false);
  showStatus(status);
  drawCharts();
}

function onSubmit(id, handler) {
  getElement(id).addEventListener("submit", (event) => {
    event.preventDefault();
    handler();
  });
}

function setPointerX(x) {
  pointerX = x;
  drawCharts();
}

onSubmit("lookup-form", () => lookUpUser(getElement("user").value));
onSubmit("search-form", () => searchItems(getElement("item").value));
getElement("placement").addEventListener("change", refreshVariantOptions);
for (const id of ["placement", "variant"]) {
  getElement(id).addEventListener(
    "change",
    () => getElement("user").value && lookUpUser(getElement("user").value),
  );
}
main.addEventListener("click", (event) => {
  const button = event.target.closest("button.item");
  if (button) showSimilarItems(button.dataset.item, button.textContent);
});
document.querySelector("footer").addEventListener("click", (event) => {
  if (!event.target.href || !(hasToken() || main.hidden)) return;
  event.preventDefault();
  openAsText(event.target.getAttribute("href")).catch(() => getElement("token").focus());
});
onSubmit("token-form", () => {
  storeToken(getElement("token").value.trim());
  // Hide the form until the response arrives, so that a second submit cannot start a second polling loop.
  getElement("token-form").hidden = true;
  refreshStatus();
});
getElement("recall-curve").addEventListener("pointermove", (event) => setPointerX(event.offsetX));
getElement("recall-curve").addEventListener("pointerleave", () => setPointerX(undefined));
new ResizeObserver(drawCharts).observe(getElement("recall-curve"));
setInterval(refreshRelativeTimes, REFRESH_INTERVAL_MS);
refreshStatus();
