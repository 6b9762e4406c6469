"""Tests of terminal rendering: escaping, status views and the chart."""

import io
import re
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console

from ripieno.cli.display import views
from ripieno.cli.display.chart import Chart
from ripieno.pipeline.runner import Runner
from ripieno.pipeline.stages.stage import StageMode
from ripieno.settings import Settings
from ripieno.terminal import escape_unprintable
from ripieno_producers.synthetic import generate
from tests.web import shared_model


def render_to_text(renderable):
    console = Console(file=io.StringIO(), width=80)
    console.print(renderable)
    return console.file.getvalue()


@pytest.fixture(scope="module")
def status():
    runner = Runner(Settings(), StageMode.PUBLISH)
    runner.feed_log(generate(events=3000, users=100, items=200))
    stages = [("intake", 0, 0, "running"), ("nodes", 0, 0, "running"), ("nodes", 1, 17, "down")]
    return {
        "summary": runner.get_summary(),
        "events_per_second": 1200.0,
        "input_lag": 5,
        "input_lag_known": True,
        "unreachable_since": None,
        "stages": [dict(zip(("role", "age", "lag", "state"), stage, strict=True)) for stage in stages],
        "stuck": "nodes 1",
        "dead_letters": {"count": 2, "recent": []},
        "gaps": [],
    }


@given(st.text(st.characters()))
def test_control_characters_are_escaped(text):
    categories = {unicodedata.category(character) for character in escape_unprintable(text)}
    assert not categories & {"Cc", "Cs", "Zl", "Zp"}


def test_printable_unicode_is_unchanged():
    assert escape_unprintable("Amélie 千と千尋 👩‍👧 [bold]") == "Amélie 千と千尋 👩‍👧 [bold]"


def test_gap_warning_names_topic_and_accept_gaps(status):
    text = views.format_status_line(status | {"gaps": [{"topic": "orders", "cause": "dropped", "id": "1"}]})
    assert "orders has lost records" in text and "ripieno accept-gaps" in text


def test_live_view_fits_24_rows(status):
    text = render_to_text(views.render_live_view(status, 24, ["[red]A title[/]\x1b[2J"]))
    rows = {line.split("  ")[0]: line for line in text.splitlines()}
    assert len(text.splitlines()) <= 24
    assert f"{status['summary']['recall']:.4f}" in rows["Recall"]
    assert f"{status['summary']['served_recall']:.4f}" in rows["Served recall"]
    assert rows["Blocks behind"].split()[-1] == "17"
    for expected in ("Stuck: nodes 1", "2 dead letters", "0.00 ┤", "[red]A title[/]\\x1b[2J"):
        assert expected in text


def test_views_show_rate_limited_and_backfilled_counts(status):
    status = status | {"summary": status["summary"] | {"rate_limited": 1200, "backfilled": 34}}
    for view in (
        views.render_summary(status["summary"]),
        views.render_live_view(status, 24),
        views.format_status_line(status),
    ):
        assert "1,200 rate-limited, 34 backfilled" in render_to_text(view)


def test_summary_shows_baseline_of_each_split(status):
    split = status["summary"]["splits"]["new_user"]
    text = render_to_text(views.render_summary(status["summary"]))
    assert re.search(rf"new user \(\d+\) +{split['recall']:.4f} +{split['baseline']:.4f}", text)


def test_unknown_input_lag_is_omitted(status):
    assert "5 unread" in views.format_status_line(status)
    stopped = status | {
        "stages": [stage | {"state": "down"} for stage in status["stages"]],
        "input_lag_known": False,
    }
    assert views.format_status_line(stopped).endswith(
        "per second, 2 dead letters. No worker is running. `ripieno run` starts them."
    )


def test_unreachable_kafka_warning_overrides_stuck_stages(status):
    assert "Kafka cannot be reached since 2026-01-0" in views.format_status_line(
        status | {"unreachable_since": 1767355200_000}
    )


def test_views_show_placement_metrics(status):
    summary = shared_model.get_runner().get_summary()
    live_text = render_to_text(views.render_live_view(status | {"summary": summary}, 24))
    for text in (live_text, render_to_text(views.render_summary(summary))):
        assert re.search(r"home/b +200 +200 +50.00% +1,000.00 +5.00", text)
        assert re.search(r"home/b against a: click rate \+40.00% \(.*\), higher", text)
    assert "401 lists shown" in views.format_status_line(status | {"summary": summary})


def test_views_render_before_first_event(status):
    empty_summary = Runner(Settings()).get_summary()
    for summary in (None, empty_summary):
        assert "No event" in render_to_text(views.render_live_view(status | {"summary": summary}, 24))
    assert "Served recall" not in render_to_text(views.render_summary(empty_summary))


def test_chart_draws_linear_series_diagonally():
    top, *_, bottom, axis = render_to_text(Chart([0, 10], {"": [0, 0.5]}, 4)).splitlines()
    assert top.startswith("0.50 ┤ ") and top[79] != " "
    assert bottom[6] != " " and bottom[40:].isspace()
    assert axis.endswith("10 events")


def test_chart_averages_adjacent_points():
    assert render_to_text(Chart(range(1, 149), {"": [0, 0.5] * 74}, 4)).startswith("0.25 ┤")
