"""End-to-end tests on Kafka of placements, export, A/B metrics and the dashboard's failure states."""

import json
import os
import random
import re
import signal
import tomllib
from collections import Counter, defaultdict

import polars as pl
import pytest
from playwright.sync_api import expect

from ripieno.local.processes import find_free_port
from tests.cli.process_helpers import run_cli
from tests.kafka.support.deployment import FAST_SETTINGS, ROLES, Deployment
from tests.reranking.sample_catalog import EVENTS, ITEMS, get_item_field, get_user_items
from tests.web.http_helpers import is_listening, is_ready, send_request
from tests.web.test_shop import EXAMPLES_DIRECTORY

HOME_PLACEMENT = {
    "n": 8,
    "where": ["price<100"],
    "at_most": {"categories": 3},
    "boost": [{"where": "brand=Acme", "by": 1.5}],
    "pin": [{"item": "i1400", "at": 1}],
    "explore": 0.25,
    "variants": {"theirs": {}, "ours": {}},
}
MAIL_PLACEMENT = {"n": 5, "where": ["regions=PT"]}
CLICK_RATES = {"ours": 0.5, "theirs": 0.1}


class ShopDriver:
    """Controls the shop's workers, counts the events sent to them and requests lists over HTTP."""

    def __init__(self, deployment, products_topic):
        self.deployment = deployment
        self.products_topic = products_topic
        self.port = find_free_port()
        self.event_count = 0

    def start_role(self, role, overrides=()):
        role_overrides = {"http.address": f"127.0.0.1:{self.port}"} if role == "ranker" else {}
        return self.deployment.add_worker(role, role_overrides | dict(overrides))

    def get_worker(self, role):
        return self.deployment.get_running_workers(role)[0]

    def send_messages(self, messages):
        self.deployment.send_messages(messages)
        self.event_count += sum("item" in message for message in messages)

    def wait_for_summary(self):
        return self.deployment.wait_for_summary(self.event_count)

    def request_list(self, path="/recommendations", **body):
        response = send_request(self.port, path, (), "POST", body)
        assert response.status == 200, response.body
        return response.json


def build_change_event(item):
    """Return the Debezium snapshot record of `item`."""
    fields = ITEMS[item]
    row = {
        "id": item,
        "name": fields["title"],
        "category": fields["categories"][0],
        "parent_id": fields["parent"],
    }
    return {"op": "r", "after": row | fields["attributes"]}


@pytest.fixture(scope="module")
def shop(broker, tmp_path_factory):
    app = f"placements-{os.getpid()}"
    example = tomllib.loads((EXAMPLES_DIRECTORY / "debezium-products.toml").read_text())
    inputs = [example["inputs"][0] | {"topic": (products_topic := f"{app}-products")}]
    settings = {
        "model.nodes": 1,
        "inputs": inputs,
        "placements": {"home": HOME_PLACEMENT, "mail": MAIL_PLACEMENT},
        "rules.placement": "mail",
    }
    with Deployment(
        broker.address, app, tmp_path_factory.mktemp("shop"), FAST_SETTINGS | settings
    ) as deployment:
        shop = ShopDriver(deployment, products_topic)
        deployment.create_topic(products_topic, 2)
        deployment.send_messages(list(map(build_change_event, ITEMS)), products_topic)
        shop.send_messages([{"user": event.user, "item": event.item, "ts": event.ts} for event in EVENTS])
        for role in ROLES:
            shop.start_role(role)
        shop.wait_for_summary()
        deployment.wait_until(lambda: is_ready(shop.port))
        yield shop


def test_home_similar_cart_search_and_repeat_requests(shop):
    history_items = set(get_user_items("u1"))
    home = shop.request_list(user="u1", placement="home", where=["regions=PT"], explain=True)
    assert (home["placement"], home["known"]) == ("home", True)
    assert (len(home["items"]), home["items"][0]) == (8, "i1400")
    assert all(
        get_item_field(item, "price") < 100 and "PT" in get_item_field(item, "regions")
        for item in home["items"]
    )
    assert max(Counter(get_item_field(item, "categories")[0] for item in home["items"]).values()) <= 3
    assert sum("explore" in explanation["members"] for explanation in home["explanations"]) == 2

    for path, route_query in {"/similar/i1": {}, "/recommendations": {"cart": ["i1"]}}.items():
        items = shop.request_list(path, user="u1", **route_query)["items"]
        assert len({get_item_field(item, "parent") for item in ["i1", *items]}) == 21
        assert history_items.isdisjoint(items)

    search_results = ["not-in-the-catalogue", *(f"i{index}" for index in range(300))]
    ranked = shop.request_list(user="u1", candidates=search_results)["items"]
    assert sorted(ranked) == sorted(search_results) and ranked[-1] == search_results[0]
    assert (
        Counter(get_item_field(item, "categories")[0] for item in ranked[:20]).most_common(1)[0][0] == "Lamps"
    )

    repeat_items = shop.request_list(user="u1", repeats="only", n=5)["items"]
    assert len(repeat_items) == 5 and history_items.issuperset(repeat_items)

    shop.deployment.send_messages([{"op": "d", "before": {"id": "i1400"}}], shop.products_topic)
    shop.deployment.wait_until(lambda: "i1400" not in shop.request_list(user="u1", placement="home")["items"])


def test_export_recomputes_stale_published_lists(shop, tmp_path):
    deployment, path = shop.deployment, tmp_path / "mail.parquet"
    published = {
        key.decode(): json.loads(value) for key, value in deployment.wait_for_recommendations(len(EVENTS))
    }
    assert {
        (recommendation["placement"], len(recommendation["items"])) for recommendation in published.values()
    } == {("mail", 5)}
    deleted_item = published["u1"]["items"][0]
    deployment.send_messages([{"op": "d", "before": {"id": deleted_item}}], shop.products_topic)
    deployment.wait_until(lambda: not shop.request_list(candidates=[deleted_item])["items"])

    deployment_arguments = ("--brokers", deployment.settings.brokers, "--app", deployment.settings.app)
    run_cli("export", path, "--placement", "mail", *deployment_arguments)
    exported = dict(pl.read_parquet(path).select("user", "items").iter_rows())
    assert exported == {user: shop.request_list(user=user, placement="mail")["items"] for user in published}
    assert all(
        "PT" in get_item_field(item, "regions") and item != deleted_item
        for items in exported.values()
        for item in items
    )


def test_ab_test_metrics_are_exact_across_crashes_and_placement_changes(shop):
    rng, expected, messages = random.Random(0), defaultdict(Counter), []
    for index in range(400):
        user, ts = f"visitor-{index}", EVENTS[-1].ts + 1000 * index
        response = shop.request_list(user=user, placement="home")
        variant = response["variant"]
        items = response["items"] if variant == "ours" else ["i2", "i3", "unknown-item"]
        impression_fields = {key: response[key] for key in ("placement", "variant", "list")}
        messages.append({"user": user, "type": "shown", "items": items, "ts": ts} | impression_fields)
        expected[variant]["lists"] += 1
        if rng.random() < CLICK_RATES[variant]:
            messages.append(
                {"user": user, "item": items[1], "ts": ts + 500, "type": "purchase", "value": 12.5}
            )
            expected[variant].update(clicked=1, value=12.5)

    shop.send_messages(messages[:250])
    shop.wait_for_summary()
    for role in ("clusterer", "evaluator"):
        shop.get_worker(role).kill()
    shop.get_worker("intake").stop()
    shop.send_messages(messages[250:])
    for role in ("intake", "clusterer", "evaluator"):
        shop.start_role(role, {"placements.cart.n": 2})
    shop.deployment.wait_until(
        lambda: sum(row["lists"] for row in shop.wait_for_summary()["placements"]) >= 400
    )

    treatment, control = shop.wait_for_summary()["placements"]
    for row in (treatment, control):
        assert {key: row[key] for key in ("lists", "clicked", "value")} == expected[row["variant"]]
    assert treatment["against"] == "theirs"
    assert treatment["differences"]["value_per_user"]["verdict"] == "higher"
    assert len(shop.request_list(cart=["i1"], placement="cart")["items"]) == 2


def test_dashboard_reports_failures(shop, page, broker):
    deployment, health = shop.deployment, page.locator("#health")
    deployment.send_messages([b'{"broken": %d' % index for index in range(18)])
    page.goto(f"http://127.0.0.1:{shop.port}/")
    expect(page.locator("#dead-letters li").first).to_have_text(re.compile(r', at .*\d{"broken": 17$'))

    shop.get_worker("intake").pause()
    deployment.send_messages([{"user": "u1", "item": "i1"}] * 3000)
    shop.get_worker("ranker").kill()
    shop.start_role("ranker")
    deployment.wait_until(lambda: is_listening(shop.port))
    page.reload()
    expect(health).to_have_text("Recovering")
    expect(health).to_have_text("Stuck: intake")
    expect(page.locator("#throughput-summary span")).to_have_text("3,000 unread")
    expect(page.locator("#dead-letters")).to_contain_text("18 messages rejected")

    os.kill(broker.pid, signal.SIGSTOP)
    try:
        expect(health).to_have_text(re.compile(r"Kafka cannot be reached since \d+ \w+ \d{4}, [\d:]{8}"))
    finally:
        os.kill(broker.pid, signal.SIGCONT)
