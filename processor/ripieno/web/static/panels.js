// Rendering of the /status response.

import {
  createBar,
  getElement,
  formatCount,
  formatQuantity,
  updateChildren,
  createElement,
  createItemButton,
  formatDateTime,
  createNote,
  formatPercent,
  makeScrollable,
  createRelativeTime,
  createTable,
  isolateText,
  formatIdentifier,
} from "./dom.js";
import { renderPlacements } from "./placements.js";

const RECALL_METRICS = [
  {
    key: "recall@20",
    className: "recall",
    label: "Recall",
    description:
      "Recall@20: how often the item that a user interacted with was among the top 20 just before.",
  },
  {
    key: "visit_recall",
    className: "",
    label: "Visit recall",
    description: "The same for the list at the start of a return visit, as on a home page or in an email.",
  },
  {
    key: "served_recall",
    className: "",
    label: "Served recall",
    description: "The same for the list that was published after the user's last event.",
  },
  {
    key: "basket_recall",
    className: "",
    label: "Basket recall",
    description: "The same for the list from before an order, so that its items cannot predict each other.",
  },
  {
    key: "baseline",
    className: "baseline",
    label: "Trending",
    description: "The baseline: the recall of a plain counter of recent events, with no rate limit.",
  },
];
const GAP_DESCRIPTIONS = {
  dropped: "has lost unread records",
  recreated: "was recreated",
  missing: "is missing",
};
/** CSS classes by stage state, in order of increasing severity. */
const STATE_CLASSES = {
  running: "success",
  waiting: "",
  recovering: "degraded",
  stalled: "error",
  down: "error",
};
const NO_SCORES_TEXT = "Nothing has been scored yet.";

/** Show `text` in the health badge, coloured by `className`. */
export function showHealth(text, className) {
  updateChildren("health", createElement("span", `status-indicator ${className}`, text));
}

/** Return the badge's `[text, className]`. Causes are checked first: without Kafka, every stage looks stuck. */
function getHealth({ unreachable_since: unreachableSince, ready, standby, stages: rows, stuck, gaps }) {
  if (unreachableSince !== null)
    return [`Kafka cannot be reached since ${formatDateTime(unreachableSince)}`, "error"];
  if (!ready) return [standby ? "Standing by for another ranker" : "Recovering", "degraded"];
  if (gaps.length) return [`Stuck: ${gaps[0].topic} ${GAP_DESCRIPTIONS[gaps[0].cause]}`, "error"];
  if (stuck) return [`Stuck: ${stuck}`, "error"];
  const recoveringStage = rows.find((row) => row.state === "recovering");
  return recoveringStage ? [`Recovering: ${recoveringStage.role}`, "degraded"] : ["Live", "success"];
}

/** Update the page title and all panels except the charts from `status`, the /status response. */
export function showStatus(status) {
  const { summary } = status;
  document.title = `${summary?.scored ? `${formatPercent(summary.recall)} · ` : ""}${status.app} · Ripieno`;
  showHealth(...getHealth(status));
  getElement("hindsight").hidden = !summary?.hindsight;
  updateChildren("counts", ...formatCounts(status).map((part) => createElement("span", "", part)));
  updateChildren("recall-cards", ...RECALL_METRICS.map((metric) => renderRecallCard(metric, summary)));
  updateChildren("members", summary?.scored ? renderMembers(summary) : createNote(NO_SCORES_TEXT));
  updateChildren(
    "clusters",
    summary?.clusters.length ? renderClusters(summary.clusters) : createNote("No clusters yet."),
  );
  updateChildren("clusters-age", ...formatClustersAge(summary));
  updateChildren("placements", ...renderPlacements(summary?.placements ?? []));
  updateChildren(
    "throughput-summary",
    createElement("strong", "", formatCount(status.events_per_second)),
    " events per second",
    createElement(
      "span",
      "",
      status.input_lag_known ? `${formatCount(status.input_lag)} unread` : "backlog unknown",
    ),
  );
  updateChildren("stages", renderStages(status));
  const skippedCounts = summary?.skipped_by ?? {};
  updateChildren(
    "dead-letters",
    ...renderDeadLetters(status, skippedCounts.dead_letter ?? 0),
    ...renderSkippedCounts(skippedCounts),
  );
}

function formatCounts({ app, preset, summary }) {
  const sizes = summary
    ? ["event", "user", "item"].map((noun) => formatQuantity(summary[`${noun}s`], noun))
    : [];
  const eventCounts = summary
    ? [`${formatCount(summary.rate_limited)} rate-limited`, `${formatCount(summary.backfilled)} backfilled`]
    : [];
  return [`App ${app}`, `${preset} preset`, ...sizes, ...eventCounts];
}

function renderRecallCard({ key, className, label, description }, summary) {
  const isKnown = summary?.scored && key in summary.overall;
  const details = isKnown
    ? [
        `recently ${formatPercent(summary.recent[key])}`,
        `95% CI ${formatInterval(summary.overall.intervals[key])}`,
      ]
    : [];
  if (isKnown && key in summary.baselines)
    details.push(`trending ${formatPercent(summary.baselines[key])}`);
  return createElement(
    "section",
    `card ${className}`,
    createElement("h2", "", label),
    createElement(
      "div",
      "metric-value",
      createElement("strong", "", isKnown ? formatPercent(summary.overall[key]) : "–"),
      createElement("p", "note", ...details.map((detail) => createElement("span", "", detail))),
    ),
    createNote(description),
  );
}

const formatInterval = ([low, high]) => `${(100 * low).toFixed(1)}–${formatPercent(high)}`;

function renderMembers(summary) {
  const rows = Object.entries(summary.members).sort((a, b) => b[1] - a[1]);
  const maxValue = Math.max(summary.recall, ...Object.values(summary.members));
  const renderRow = (name, rate, classes) => [
    createElement("span", "", name),
    createBar(rate / maxValue, classes),
    createElement("span", "", formatPercent(rate)),
  ];
  return createElement(
    "div",
    "bars",
    ...renderRow(createElement("strong", "", "all members"), summary.recall, "recall"),
    ...rows.flatMap(([name, rate]) => renderRow(formatIdentifier(name), rate, "")),
  );
}

function renderClusters(nodes) {
  const maxValue = Math.max(...nodes.map((node) => node.users));
  const renderCluster = ({ node, users, items }) =>
    createElement(
      "div",
      "cluster",
      createElement(
        "p",
        "heading",
        createElement("strong", "", `Node ${node}`),
        createElement("span", "note", formatQuantity(users, "user")),
      ),
      createBar(users / maxValue, "recall"),
      createElement(
        "ul",
        "",
        ...items.map(({ item, title }) => createElement("li", "", createItemButton(item, title))),
      ),
    );
  return createElement("div", "clusters", ...nodes.map(renderCluster));
}

function formatClustersAge(summary) {
  if (!summary?.clusters_as_of) return [];
  const { events, ts } = summary.clusters_as_of;
  return [
    `Computed ${formatQuantity(summary.events - events, "event")} ago, at event time ${formatDateTime(ts)}.`,
  ];
}

/** Render one row per role, with the worst state and the largest lag among its instances. */
function renderStages({ stages: instances, unreachable_since: unreachableSince }) {
  if (unreachableSince !== null)
    return createElement(
      "p",
      "note",
      "The stages report through Kafka, which last responded ",
      createRelativeTime(unreachableSince),
      ".",
    );
  if (!instances.length) return createNote("All stages run in this process.");
  const states = Object.keys(STATE_CLASSES);
  const rows = [...new Set(instances.map((instance) => instance.role))].map((role) => {
    const roleInstances = instances.filter((instance) => instance.role === role);
    const state = states.findLast((candidate) =>
      roleInstances.some((instance) => instance.state === candidate),
    );
    return [
      roleInstances.length > 1 ? `${role} ×${roleInstances.length}` : role,
      createElement("span", `status-indicator ${STATE_CLASSES[state]}`, state),
      formatCount(Math.max(...roleInstances.map((instance) => instance.lag))),
    ];
  });
  return createTable(["Stage", "State", "Blocks behind"], rows);
}

/** Render the dead letters. `summaryCount` is a second source of their count, for when intake is down. */
function renderDeadLetters(
  { dead_letters: { count: intakeCount, recent }, input_lag_known: isKnown },
  summaryCount,
) {
  const total = Math.max(intakeCount, summaryCount);
  if (!total)
    return [createNote(isKnown ? "None: every message read so far has been valid." : "None reported.")];
  const heading = createElement(
    "p",
    "error",
    `${formatQuantity(total, "message")} rejected.${recent.length ? " The latest:" : ""}`,
  );
  const list = createElement("ul", "rows", ...recent.toReversed().map(renderDeadLetter));
  return recent.length ? [heading, makeScrollable(list, "The latest dead letters")] : [heading];
}

function renderDeadLetter({ reason, topic, partition, offset, ts, excerpt }) {
  return createElement(
    "li",
    "",
    reason,
    createNote(`${topic}, partition ${partition}, offset ${offset}${ts ? `, at ${formatDateTime(ts)}` : ""}`),
    ...(excerpt ? [createElement("code", "", isolateText(excerpt))] : []),
  );
}

function renderSkippedCounts(skippedCounts) {
  const parts = Object.entries(skippedCounts).map(
    ([reason, total]) => `${formatCount(total)} ${formatIdentifier(reason)}`,
  );
  return parts.length ? [createNote(`Total skipped: ${parts.join(", ")}.`)] : [];
}
