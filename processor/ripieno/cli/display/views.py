"""The summary and status views of `evaluate`, `monitor` and `demo`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from itertools import groupby
from time import monotonic
from typing import Any

from rich.console import Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from ripieno import terminal
from ripieno.cli.display.chart import Chart
from ripieno.cli.display.placements import render_placements
from ripieno.pipeline.serving.status import STUCK_STATES, Status, format_gap_message
from ripieno.terminal import escape_unprintable

Summary = Mapping[str, Any]

_RECALL_LABELS = {
    "recall@20": ("Recall", "list just before event"),
    "visit_recall": ("Visit recall", "list before the visit"),
    "served_recall": ("Served recall", "last published list"),
    "basket_recall": ("Basket recall", "list before the order"),
    "baseline": ("Trending", "baseline for recall"),
}
_RANKING_METRIC_LABELS = {
    "recall@1": "Recall@1",
    "recall@5": "@5",
    "recall@10": "@10",
    "ndcg": "NDCG",
    "mrr": "MRR",
}
_STYLES = {"baseline": "yellow", "recall@20": "cyan"}
_UNHEALTHY_STATES = ("recovering", *STUCK_STATES)
_MAX_LIVE_PLACEMENTS = 4
_CHART_HEIGHT_RANGE = range(3, 13)
_STATUS_LINE_INTERVAL_SECONDS = 5
"""Minimum interval between status lines when stderr is not a terminal."""


def print_summary(summary: Summary, as_json: bool = False) -> None:
    """Print `summary` to stdout as tables, or as JSON if `as_json` is true."""
    if as_json:
        terminal.print_json(summary)
    else:
        terminal.stdout_console.print(render_summary(summary))


def render_summary(summary: Summary) -> RenderableType:
    """Render all sections of `summary`, for the end of a run."""
    overall = summary["overall"]
    ranking_metrics = [f"{label} {overall[key]:.4f}" for key, label in _RANKING_METRIC_LABELS.items()]
    breakdowns = {
        "By type of event": {
            f"{escape_unprintable(name)} ({split['scored']:,})": split["recall"]
            for name, split in summary["types"].items()
            if split["scored"]
        },
        "By member alone": summary["members"],
        "By stacker": summary["stackers"],
    }
    parts = [
        *_render_headline(summary),
        "",
        _render_recall_table(summary),
        "",
        "  ".join([*ranking_metrics, f"Coverage {overall['coverage']:.1%}"]),
    ]
    if summary["scored"]:
        parts += ["", _render_split_table(summary)]
    for title, recalls in breakdowns.items():
        if recalls:
            table = _create_table(title, "recall")
            for name, recall in recalls.items():
                table.add_row(name, f"{recall:.4f}")
            parts += ["", table]
    if placement_parts := list(render_placements(summary["placements"])):
        parts += ["", *placement_parts]
    return Group(*parts)


def render_live_view(status: Status, height: int, extra_lines: Sequence[str] = ()) -> RenderableType:
    """Render `status` and `extra_lines` for a terminal of `height` rows. The chart gets the spare rows."""
    footer: list[RenderableType] = [_render_throughput(status), *map(_render_line, extra_lines)]
    if status["stages"]:
        footer.insert(1, _render_stage_table(status))
    if warning := _format_warning(status):
        footer.insert(0, Text(escape_unprintable(warning), "bold red"))
    summary = status["summary"]
    footer += render_placements(summary["placements"] if summary else (), _MAX_LIVE_PLACEMENTS)
    if not summary or not summary["events"]:
        return Group("No event has been evaluated yet.", *footer)
    header = [*_render_headline(summary), _render_recall_table(summary)]
    remaining_height = height - len(terminal.stderr_console.render_lines(Group(*header, *footer))) - 2
    if len(summary["curve"]) > 1 and remaining_height >= _CHART_HEIGHT_RANGE[0]:
        event_counts, recall, baseline = zip(*summary["curve"], strict=True)
        series = {_STYLES["baseline"]: baseline, _STYLES["recall@20"]: recall}
        header.append(Chart(event_counts, series, min(remaining_height, _CHART_HEIGHT_RANGE[-1])))
    return Group(*header, *footer)


def format_status_line(status: Status) -> str:
    """Format `status` as one line, for output that is not a terminal."""
    summary = status["summary"]
    parts = ["No event evaluated yet"]
    if summary and summary["events"]:
        parts = [f"{summary['events']:,} events", _format_event_counts(summary)]
        parts += [
            f"{_RECALL_LABELS[key][0].lower()} {value:.4f}" for key, value in _get_recalls(summary).items()
        ]
    if summary and (rows := summary["placements"]):
        list_count, clicked_count = (sum(row[key] for row in rows) for key in ("lists", "clicked"))
        parts.append(f"{list_count:,} lists shown, click rate {clicked_count / list_count:.2%}")
    return ", ".join([*parts, _render_throughput(status).plain]) + f". {_format_warning(status)}".rstrip()


@contextmanager
def open_live_view() -> Iterator[Callable[[Status, Sequence[str]], None]]:
    """Yield a function that shows a status and extra lines on stderr.

    In a terminal it redraws the live view. Otherwise it prints a status line when that changes, at most every
    `_STATUS_LINE_INTERVAL_SECONDS`.
    """
    if terminal.stderr_console.is_terminal and not terminal.stderr_console.is_dumb_terminal:
        with Live(
            console=terminal.stderr_console, auto_refresh=False, transient=True, redirect_stdout=False
        ) as view:
            yield lambda status, extra_lines: view.update(
                render_live_view(status, terminal.stderr_console.height, extra_lines), refresh=True
            )
        return
    previous_line, next_print_time = "", 0.0

    def print_status(status: Status, extra_lines: Sequence[str]) -> None:
        nonlocal previous_line, next_print_time
        line = format_status_line(status)
        if line != previous_line and monotonic() >= next_print_time:
            previous_line, next_print_time = line, monotonic() + _STATUS_LINE_INTERVAL_SECONDS
            terminal.print_message(line)

    yield print_status


def _render_headline(summary: Summary) -> Iterator[RenderableType]:
    counts = ", ".join(f"{summary[key]:,} {key}" for key in ("events", "users", "items", "scored"))
    reasons = [
        f"{count:,} {reason.replace('_', ' ')}" for reason, count in summary["skipped_by"].items() if count
    ]
    yield Text(counts, "bold")
    yield Text(
        _format_event_counts(summary) + (f"; skipped: {', '.join(reasons)}" if reasons else ""), "bold"
    )
    if summary["hindsight"]:
        yield Text("Hindsight: fixed memberships may have seen the events that are scored.", "bold yellow")


def _format_event_counts(summary: Summary) -> str:
    return f"{summary['rate_limited']:,} rate-limited, {summary['backfilled']:,} backfilled"


def _get_recalls(summary: Summary) -> dict[str, float]:
    overall = summary["overall"]
    return {key: overall[key] for key in _RECALL_LABELS if overall.get(key) is not None}


def _render_recall_table(summary: Summary) -> Table:
    table = _create_table("In the top 20", "all", "95% interval", "recent", "trend")
    table.add_column("", no_wrap=True, style="dim")
    for key, value in _get_recalls(summary).items():
        label, description = _RECALL_LABELS[key]
        interval = summary["overall"]["intervals"].get(key)
        table.add_row(
            Text(label, _STYLES.get(key, "")),
            f"{value:.4f}",
            f"{interval[0]:.3f}-{interval[1]:.3f}" if interval else "",
            f"{summary['recent'][key]:.4f}",
            f"{summary['baselines'][key]:.4f}" if key in summary["baselines"] else "",
            description,
        )
    return table


def _render_split_table(summary: Summary) -> Table:
    table = _create_table("By kind of event", "recall", "trend")
    for name, split in summary["splits"].items():
        if split["scored"]:
            label = f"{name.replace('_', ' ')} ({split['scored']:,})"
            table.add_row(label, f"{split['recall']:.4f}", f"{split['baseline']:.4f}")
    return table


def _format_warning(status: Status) -> str:
    """Return the highest-priority warning for `status`, or an empty string. Causes rank above effects."""
    if (unreachable_since_ms := status["unreachable_since"]) is not None:
        unreachable_since = datetime.fromtimestamp(unreachable_since_ms / 1000)
        return f"Kafka cannot be reached since {unreachable_since:%Y-%m-%d %H:%M:%S}."
    if {stage["state"] for stage in status["stages"]} == {"down"}:
        return "No worker is running. `ripieno run` starts them."
    if status["gaps"]:
        return " ".join(format_gap_message(gap["topic"], gap["cause"]) for gap in status["gaps"])
    unreported_roles = dict.fromkeys(stage["role"] for stage in status["stages"] if stage["age"] is None)
    suffix = f" (no heartbeat yet from {', '.join(unreported_roles)})" if unreported_roles else ""
    return f"Stuck: {status['stuck']}{suffix}" if status["stuck"] else ""


def _render_throughput(status: Status) -> Text:
    dead_letter_count = status["dead_letters"]["count"]
    line = Text(f"{status['events_per_second']:,.0f} events per second")
    if status["input_lag_known"]:
        line.append(f", {status['input_lag']:,} unread")
    if dead_letter_count:
        noun = "letter" if dead_letter_count == 1 else "letters"
        line.append(f", {dead_letter_count:,} dead {noun}", "red")
    return line


def _render_stage_table(status: Status) -> Table:
    """Render one column per role, showing an unhealthy instance if any, or else the one with most lag."""
    stages_by_role = {
        role: list(stages) for role, stages in groupby(status["stages"], lambda stage: stage["role"])
    }
    names = [role if len(stages) == 1 else f"{len(stages)} {role}" for role, stages in stages_by_role.items()]
    slowest_stages = [
        max(stages, key=lambda stage: (stage["state"] in _UNHEALTHY_STATES, stage["lag"]))
        for stages in stages_by_role.values()
    ]
    table = _create_table("Stage", *names)
    table.add_row("Blocks behind", *(f"{stage['lag']:,}" for stage in slowest_stages))
    table.add_row("State", *(escape_unprintable(stage["state"]) for stage in slowest_stages))
    return table


def _create_table(label_heading: str, *numeric_headings: str) -> Table:
    table = Table(box=None, pad_edge=False)
    table.add_column(label_heading, no_wrap=True)
    for name in numeric_headings:
        table.add_column(escape_unprintable(name), justify="right", no_wrap=True)
    return table


def _render_line(text: str, style: str = "") -> Text:
    return Text(escape_unprintable(text), style, no_wrap=True, overflow="ellipsis")
