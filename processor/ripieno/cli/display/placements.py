"""Terminal rendering of click rates, value and A/B test results by placement and variant."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from ripieno.pipeline.attribution.report import iter_differences
from ripieno.terminal import escape_unprintable

Row = Mapping[str, Any]

_METRIC_LABELS = {"click_rate": "click rate", "value_per_user": "value per user"}


def render_placements(rows: Sequence[Row], max_rows: int | None = None) -> Iterator[RenderableType]:
    """Yield a table of the summary's placement `rows`, and a comparison line for each variant.

    With `max_rows`, show only the rows with the most impressions, and only significant differences.
    """
    if not rows:
        return
    min_list_count = sorted((row["lists"] for row in rows), reverse=True)[:max_rows][-1]
    visible_rows = [row for row in rows if row["lists"] >= min_list_count][:max_rows]
    table = Table(box=None, pad_edge=False)
    table.add_column("Lists shown", overflow="fold")
    for name in ("users", "lists", "click rate", "value", "per user"):
        table.add_column(name, justify="right", no_wrap=True)
    table.add_column("events per user", overflow="fold")
    for row in visible_rows:
        event_rates = ", ".join(
            f"{event_type} {rate:.3f}" for event_type, rate in row["events_per_user"].items()
        )
        metric_cells = f"{row['click_rate']:.2%}", f"{row['value']:,.2f}", f"{row['value_per_user']:,.2f}"
        table.add_row(
            Text(_format_name(row)),
            f"{row['users']:,}",
            f"{row['lists']:,}",
            *metric_cells,
            Text(escape_unprintable(event_rates)),
        )
    yield table
    for row in visible_rows:
        if row["differences"]:
            yield _render_comparison(row, significant_only=max_rows is not None)
    if len(visible_rows) < len(rows):
        yield Text(f"And {len(rows) - len(visible_rows)} more, in the summary.", "dim")


def _format_name(row: Row) -> str:
    placement = row["placement"] or "(no placement)"
    return escape_unprintable(f"{placement}/{row['variant']}" if row["variant"] else placement)


def _render_comparison(row: Row, significant_only: bool) -> Text:
    parts = []
    for metric, event_type, difference in iter_differences(row):
        if difference["verdict"] or not (significant_only or event_type):
            format_spec = "+.2%" if metric == "click_rate" else "+,.3f"
            interval = (
                "{:{form}} to {:{form}}".format(*difference["interval"], form=format_spec)
                if difference["interval"]
                else "too early"
            )
            name = _METRIC_LABELS.get(metric) or f"{event_type} per user"
            verdict = difference["verdict"] or "not clear"
            parts.append(f"{name} {difference['difference']:{format_spec}} ({interval}), {verdict}")
    comparison = "; ".join(parts) or "no clear difference yet"
    return Text(escape_unprintable(f"{_format_name(row)} against {row['against']}: {comparison}"))
