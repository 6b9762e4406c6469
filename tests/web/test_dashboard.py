"""Tests of the dashboard in Chromium."""

import asyncio
import json
import re
import threading
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from ripieno.pipeline.runner import Runner
from ripieno.pipeline.serving.request import Request
from ripieno.pipeline.stages.stage import StageMode
from ripieno.settings import Settings
from tests.cli.process_helpers import PIPES, start_cli
from tests.kafka.support.deployment import wait_until
from tests.web import shared_model
from tests.web.http_helpers import DEAD_LETTER, STAGE_STATUS, FakeHost, is_listening, run_server
from tests.web.shared_model import MARKUP


@pytest.fixture
def host():
    return FakeHost(shared_model.get_runner())


@pytest.fixture
def dashboard(page, host):
    with run_server(host) as port:
        page.goto(f"http://127.0.0.1:{port}/")
        expect(page.locator("#health")).to_have_text("Live")
        yield page


def submit_field(page, selector, text):
    page.fill(selector, text)
    page.press(selector, "Enter")


def test_summary_is_rendered_with_recall_labels(dashboard, host):
    summary = host.current_status["summary"]
    labels = {
        "recall@20": "Recall",
        "visit_recall": "Visit recall",
        "served_recall": "Served recall",
        "basket_recall": "Basket recall",
        "baseline": "Trending",
    }
    expect(dashboard.locator("#recall-cards h2")).to_have_text(list(labels.values()))
    expect(dashboard.locator("#recall-cards strong")).to_have_text(
        [f"{summary['overall'][key]:.1%}" for key in labels]
    )
    heights = {}
    for name in ("recall", "baseline"):
        points = dashboard.get_attribute(f"#recall-curve .{name} polyline", "points").split()
        assert len(points) == len(summary["curve"])
        heights[name] = -sum(float(point.split(",")[1]) for point in points)
    assert heights["recall"] > heights["baseline"]
    for name, recall in summary["members"].items():
        expect(dashboard.locator("#members")).to_contain_text(f"{name.replace('_', ' ')}{recall:.1%}")
    expect(dashboard.locator(".cluster")).to_contain_text(
        [f"{cluster['users']} users{cluster['items'][0]['title']}" for cluster in summary["clusters"]]
    )
    expect(dashboard.locator("#throughput-summary")).to_have_text("1,235 events per second7 unread")

    dashboard.hover("#recall-curve", position={"x": 1, "y": 100})
    expect(dashboard.locator("#recall-curve")).to_contain_text(f"At {summary['curve'][0][0]} events")


def test_failures_appear_without_reload(dashboard, host):
    down_stage = STAGE_STATUS | {"role": "nodes", "instance": 1, "lag": 12, "state": "down"}
    host.current_status = host.current_status | {
        "stages": [*host.current_status["stages"], down_stage],
        "stuck": "nodes 1",
        "dead_letters": {"count": 1, "recent": [DEAD_LETTER]},
        "summary": host.current_status["summary"] | {"rate_limited": 1200, "backfilled": 34},
    }
    expect(dashboard.locator("#counts")).to_contain_text("1,200 rate-limited34 backfilled")
    expect(dashboard.locator("#health")).to_have_text("Stuck: nodes 1")
    expect(dashboard.locator("#stages tbody tr").last.locator("td")).to_contain_text(["nodes", "down", "12"])
    expect(dashboard.locator("#dead-letters")).to_contain_text("user is missingclicks, partition 2, offset 9")


def test_empty_state_renders_and_page_reconnects_after_restart(page, host):
    starting_host = FakeHost()
    with run_server(starting_host) as port:
        page.goto(f"http://127.0.0.1:{port}/")
        submit_field(page, "#user", "1")
        expect(page.locator("#lookup-result")).to_have_text("It is recovering.")
        starting_host.current_status = starting_host.current_status | {
            "summary": Runner(Settings(), StageMode.PUBLISH).get_summary()
        }
        expect(page.locator("#counts")).to_contain_text("0 events")
        expect(page.locator("#members")).to_have_text("Nothing has been scored yet.")
    expect(page.locator("#health")).to_have_text("No response from the ranker")
    with run_server(host, port=port):
        expect(page.locator("#members")).to_contain_text("all members")


def test_user_lookup_shows_item_titles(dashboard):
    ranker, user = shared_model.get_runner().ranker, shared_model.get_most_active_user()
    response = ranker.service.recommend(user, Request(explain=True))
    history = ranker.service.get_history(user)
    submit_field(dashboard, "#user", user)
    expect(dashboard.locator("#user-history li")).to_have_text(
        [ranker.service.get_title(item) for item in history]
    )
    expect(dashboard.locator("#user-recommendations .heading > button")).to_have_text(
        [ranker.service.get_title(item) or item for item in response["items"]]
    )
    explanation_item = response["explanations"][0]["because"][0]
    expect(dashboard.locator("#user-recommendations li").first).to_contain_text(
        f"Because of {ranker.service.get_title(explanation_item)}"
    )


def test_user_supplied_markup_is_escaped(dashboard, host):
    host.current_status = host.current_status | {
        "summary": host.current_status["summary"]
        | {"clusters": [{"node": 0, "users": 1, "items": [{"item": MARKUP, "title": None}]}]},
        "dead_letters": {
            "count": 1,
            "recent": [DEAD_LETTER | {"reason": MARKUP, "excerpt": MARKUP}],
        },
    }
    expect(dashboard.locator("#clusters li")).to_have_text([MARKUP])
    expect(dashboard.locator("#dead-letters")).to_contain_text(MARKUP)
    titles_by_user = {MARKUP: f"Title {MARKUP}", "__proto__": "__proto__", "..": "..", "a+b": "a+b"}
    for user, title in titles_by_user.items():
        submit_field(dashboard, "#user", user)
        expect(dashboard.locator("#user-history li")).to_have_text([title])
    expect(dashboard.locator("#placements h3").first).to_have_text(MARKUP)
    expect(dashboard.locator("main img, main b")).to_have_count(0)


def test_layout_is_responsive_and_supports_dark_mode(dashboard):
    dashboard.set_viewport_size({"width": 340, "height": 700})
    submit_field(dashboard, "#user", shared_model.EDGE_CASE_IDS[-1])
    expect(dashboard.locator("#user-history li")).to_have_count(1)
    assert dashboard.evaluate("document.documentElement.scrollWidth") == 340
    light_background = dashboard.evaluate("getComputedStyle(document.body).backgroundColor")
    dashboard.emulate_media(color_scheme="dark")
    expect(dashboard.locator("body")).not_to_have_css("background-color", light_background)


def test_token_prompt_appears_once(page, host):
    with run_server(host, "secret") as port:
        page.goto(f"http://127.0.0.1:{port}/")
        submit_field(page, "#token", "guess")
        expect(page.locator("#token-error")).to_be_visible()
        expect(page.locator("main")).to_be_hidden()
        submit_field(page, "#token", " secret ")
        expect(page.locator("#health")).to_have_text("Live")
        page.reload()
        submit_field(page, "#user", shared_model.get_most_active_user())
        expect(page.locator("#user-recommendations li")).to_have_count(20)
        assert "secret" not in page.url


def test_footer_links_work_with_token(page, host):
    with run_server(host, "secret") as port:
        page.goto(f"http://127.0.0.1:{port}/")
        submit_field(page, "#token", "secret")
        texts_by_link = {"OpenAPI": '"openapi"', "Prometheus": "ripieno_recall", "JSON": '"summary"'}
        for link, text in texts_by_link.items():
            expect(page.locator("#health")).to_have_text("Live")
            page.get_by_role("link", name=link).click()
            expect(page.locator("pre")).to_contain_text(text)
            assert "secret" not in page.url
            page.go_back()


def test_health_shows_recovering_and_standby_states(dashboard, host):
    ranker = STAGE_STATUS | {"role": "ranker"}
    for runner, stage, health in [
        (None, ranker | {"state": "recovering"}, "Recovering"),
        (None, ranker, "Standing by for another ranker"),
        (None, ranker | {"age": 4.0}, "Recovering"),
        (host.runner, STAGE_STATUS | {"role": "nodes", "state": "recovering"}, "Recovering: nodes"),
    ]:
        host.runner, host.current_status = runner, host.current_status | {"stages": [stage]}
        expect(dashboard.locator("#health")).to_have_text(health)


def test_unknown_input_lag_is_shown_as_unknown(dashboard, host):
    summary = host.current_status["summary"] | {"skipped_by": {"dead_letter": 18}}
    host.current_status = host.current_status | {"summary": summary, "input_lag": 0, "input_lag_known": False}
    expect(dashboard.locator("#throughput-summary")).to_contain_text("backlog unknown")
    expect(dashboard.locator("#dead-letters")).to_have_text(
        "18 messages rejected.Total skipped: 18 dead letter."
    )


def test_rate_limited_in_process_demo_shows_no_backlog(page, tmp_path):
    demo_arguments = ("demo", "synthetic", "--limit", 20_000, "--rate", 100, "--http", "127.0.0.1:0")
    with start_cli(*demo_arguments, env={"JAVA_HOME": str(tmp_path)}, **PIPES) as process:
        url = next(match[1] for line in process.stderr if (match := re.search(r"Dashboard (\S+)", line)))
        wait_until(lambda: is_listening(urlsplit(url).port))
        page.goto(url)
        expect(page.locator("#counts")).to_contain_text("events")
        expect(page.locator("#throughput-summary span")).to_have_text("0 unread")


def test_user_id_is_trimmed_and_unknown_user_is_reported(dashboard):
    for input_text, expected_heading in {
        f"{shared_model.get_most_active_user()} ": f"User {shared_model.get_most_active_user()}",
        "849x": "No user 849x has a history. This is the list for a new user.",
    }.items():
        submit_field(dashboard, "#user", input_text)
        expect(dashboard.locator("#lookup-result .lookup-user")).to_have_text(expected_heading)
    submit_field(dashboard, "#user", " a")
    expect(dashboard.locator("#user-history button")).to_have_attribute("data-item", " a")


def test_slow_lookup_clears_previous_result(dashboard, host):
    submit_field(dashboard, "#user", "a+b")
    expect(dashboard.locator("#user-history li")).to_have_text(["a+b"])
    original_read, unblock_event = host.read, threading.Event()

    async def blocking_read(reader):
        await asyncio.to_thread(unblock_event.wait, 60)
        return await original_read(reader)

    host.read = blocking_read
    submit_field(dashboard, "#user", "007")
    expect(dashboard.locator("#lookup-result")).to_have_text("Looking up 007…")
    unblock_event.set()
    expect(dashboard.locator("#user-history li")).to_have_text(["007"])


def test_lists_and_clusters_show_age(page, host):
    summary = host.current_status["summary"]
    with run_server(host) as port:
        page.clock.install()
        page.goto(f"http://127.0.0.1:{port}/")
        submit_field(page, "#user", shared_model.get_most_active_user())
        expect(page.locator("#user-recommendations h3")).to_contain_text("List ranked")
        page.clock.fast_forward("05:00")
        expect(page.locator("#user-recommendations h3")).to_have_text("List ranked 5 minutes ago")
        age_in_events = summary["events"] - summary["clusters_as_of"]["events"]
        expect(page.locator("#clusters-age")).to_contain_text(f"Computed {age_in_events:,} events ago")


def test_dead_letter_update_preserves_scroll_and_focus(dashboard, host):
    def set_dead_letters(count):
        fields = {"ts": 1_767_355_200_000, "excerpt": json.dumps({"item": "x" * 150})}
        dead_letters = [DEAD_LETTER | fields | {"offset": offset} for offset in range(count - 10, count)]
        host.current_status = host.current_status | {"dead_letters": {"count": count, "recent": dead_letters}}
        expect(dashboard.locator("#dead-letters")).to_contain_text(f"{count} messages")

    set_dead_letters(10)
    dead_letters = dashboard.locator("#dead-letters ul")
    expect(dead_letters.locator("li").first).to_have_text(
        re.compile(r'offset 9, at \d Jan 2026, [\d:]+{"item": "xx')
    )
    dead_letters.focus()
    dead_letters.evaluate("list => list.scrollTop = 200")
    set_dead_letters(11)
    expect(dead_letters).to_be_focused()
    assert dead_letters.evaluate("list => list.scrollTop") == 200
    submit_field(dashboard, "#user", shared_model.get_most_active_user())
    expect(dashboard.locator('#lookup-result .scrollable[tabindex="0"]')).to_have_count(2)
    expect(dashboard.locator('.scrollable:not([tabindex="0"])')).to_have_count(0)


def test_item_search_and_titles_link_to_similar_items(dashboard):
    ranker = shared_model.get_runner().ranker
    submit_field(dashboard, "#item", "no such thing")
    expect(dashboard.locator("#item-results")).to_contain_text("No item has this id")
    submit_field(dashboard, "#item", ranker.service.get_title("17").lower())
    submit_field(dashboard, "#user", shared_model.get_most_active_user())
    for selector in (
        "#search-results",
        "#similar-items",
        "#user-history",
        "#user-recommendations",
        "#clusters",
    ):
        title = dashboard.locator(f"{selector} button").first
        item = title.get_attribute("data-item")
        title.click()
        expected = [
            ranker.service.get_title(similar_item) or similar_item
            for similar_item in ranker.service.find_similar(item, Request())["items"]
        ]
        expect(dashboard.locator("#similar-items button")).to_have_text(expected)


def test_placement_menu_tracks_placements(dashboard, host, monkeypatch):
    expect(dashboard.locator("#placement option[value=home]")).to_have_count(1)
    monkeypatch.setattr(shared_model.get_runner().ranker.service, "_local_placements", {})
    monkeypatch.setattr(shared_model.get_runner().ranker.model, "placements", {})
    expect(dashboard.locator("#placement option")).to_have_text(["No placement"])


def test_placement_preview_for_user(dashboard):
    expected = shared_model.get_runner().ranker.service.recommend(
        shared_model.get_most_active_user(), Request(placement="home")
    )
    submit_field(dashboard, "#user", shared_model.get_most_active_user())
    dashboard.select_option("#placement", "home")
    expect(dashboard.locator("#user-recommendations h3")).to_contain_text(
        f"List for home, variant {expected['variant']},"
    )
    expect(dashboard.locator("#user-recommendations li")).to_have_count(len(expected["items"]))
    dashboard.select_option("#variant", "b")
    expect(dashboard.locator("#user-recommendations li").first).to_have_text(f"Title {MARKUP}pin 100%")


def test_variant_comparison_and_metric_help_are_rendered(dashboard):
    click_rate_cells = dashboard.locator(".placement").last.locator("tr", has_text="Click rate").locator("td")
    expect(click_rate_cells).to_contain_text(
        ["Click rate", "10.00%", "50.00%higher than a+40.00 points, between +"]
    )
    expect(dashboard.locator("#recall-cards")).to_contain_text(
        "Recall@20: how often the item that a user interacted with was among"
    )
