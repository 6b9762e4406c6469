"""An end-to-end test of the tutorial in docs/shop.md on Kafka, with its files and background users."""

import json
import signal
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

import pytest
from confluent_kafka.admin import AdminClient, NewTopic

from ripieno.local.processes import find_free_port
from tests.cli.process_helpers import COMMAND_TIMEOUT_SECONDS, run_cli, start_cli
from tests.kafka.support.deployment import FAST_SETTINGS, Deployment, wait_until
from tests.web.http_helpers import is_ready, send_request

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"
SHOP_DIRECTORY = EXAMPLES_DIRECTORY / "shop"
PARTITION_COUNT = 6
BACKGROUND_USER_COUNT = 60
ORDER_ROWS = [line.split(",") for line in (SHOP_DIRECTORY / "orders.csv").read_text().splitlines()[1:]]
SEGMENT_CALLS = [json.loads(line) for line in (SHOP_DIRECTORY / "segment.jsonl").read_text().splitlines()]
EXPECTED_SEGMENT_EVENTS = [
    ("c-2", "00:00"),
    ("visitor-7", "10:01"),
    ("visitor-7", "10:03"),
    ("c-4", "11:30"),
    ("c-4", "11:30"),
]
"""(user, time) of the events learned. The order already in the file, a page view and a duplicate are not."""


def parse_timestamp_ms(text):
    return datetime.fromisoformat(text).timestamp() * 1000


def build_track_call(user, item, time):
    call = {"type": "track", "event": "Product Viewed", "userId": user, "timestamp": f"2026-01-01T{time}:00Z"}
    return call | {"properties": {"product_id": item}}


class ShopDriver:
    """Runs the tutorial's pipeline, sends Segment calls to it and reads its outputs."""

    def __init__(self, deployment, directory):
        self.deployment = deployment
        self.port = find_free_port()
        self.topic = f"{deployment.settings.app}-segment"
        example = (EXAMPLES_DIRECTORY / "segment.toml").read_text()
        config = directory / "shop.toml"
        config.write_text(example.replace("# since", "since").replace('"segment"', f'"{self.topic}"'))
        self.env = {
            "RIPIENO_BROKERS": deployment.settings.brokers,
            "RIPIENO_APP": deployment.settings.app,
            "RIPIENO_CONFIG": str(config),
        }
        admin = AdminClient(deployment.config)
        admin.create_topics([NewTopic(self.topic, PARTITION_COUNT)])[self.topic].result()

    @contextmanager
    def run_pipeline(self, state_directory):
        options = [f"--set={key}={value}" for key, value in FAST_SETTINGS.items()]
        options += ["--state-dir", state_directory, "--http", f"127.0.0.1:{self.port}"]
        with start_cli("run", *options, env=self.env) as process:
            wait_until(lambda: process.poll() is not None or is_ready(self.port), COMMAND_TIMEOUT_SECONDS)
            yield
            process.send_signal(signal.SIGINT)
            assert process.wait() == 0

    def send_calls(self, *calls):
        for call in calls:
            self.deployment.send_messages([call], self.topic, key=call.get("anonymousId") or call["userId"])

    def get_items(self, target):
        response = send_request(self.port, target)
        assert response.status == 200, response.body
        return response.json["items"]

    def read_compacted(self, topic):
        """Return the last value of each key in `topic`, as compaction would leave it."""
        return {
            record.key().decode(): record.value() and json.loads(record.value())
            for record in self.deployment.read_topic(topic)
        }

    def get_first_published_list(self, user):
        """Send the first event of the new `user`, and return the items published for it."""
        self.send_calls(build_track_call(user, "tent", "23:00"))
        topic = self.deployment.names.recommendations
        return wait_until(lambda: self.read_compacted(topic).get(user))["items"]


@pytest.fixture
def deployment(broker, app, tmp_path):
    with Deployment(broker.address, app, tmp_path) as deployment:
        yield deployment


def test_shop_tutorial_end_to_end(deployment, tmp_path):
    shop, topic_names = ShopDriver(deployment, tmp_path), deployment.names
    background_events = [(f"shopper-{minute}", f"12:{minute:02}") for minute in range(BACKGROUND_USER_COUNT)]
    shop.send_calls(
        *SEGMENT_CALLS,
        *(
            build_track_call(user, ORDER_ROWS[index % len(ORDER_ROWS)][1], time)
            for index, (user, time) in enumerate(background_events)
        ),
    )
    assert {record.partition() for record in deployment.read_topic(shop.topic)} == set(range(PARTITION_COUNT))
    run_cli("replay", SHOP_DIRECTORY / "orders.csv", "--items", SHOP_DIRECTORY / "products.csv", env=shop.env)

    with shop.run_pipeline(tmp_path / "first"):
        # The file and the topic are merged: each event appears once, in timestamp order.
        expected = [(user, parse_timestamp_ms(time)) for user, _, _, time in ORDER_ROWS]
        expected += [
            (user, parse_timestamp_ms(f"2026-01-01T{time}Z"))
            for user, time in EXPECTED_SEGMENT_EVENTS + background_events
        ]
        recommendations = [
            json.loads(value) for _, value in deployment.wait_for_recommendations(len(expected))
        ]
        assert [
            (recommendation["user"], recommendation["ts"]) for recommendation in recommendations
        ] == expected
        summary = deployment.wait_for_summary(len(expected), skipped_count=3)
        assert summary["skipped_by"] == {"duplicate": 1, "filter": 2}

        # A purchase excludes the item from the user's lists, and a view does not.
        all_items = {item for _, item, _, _ in ORDER_ROWS}
        assert shop.get_items("/history/c-2") == ["tent", "chalk", "harness", "rope"]
        for recommended_items in (
            shop.get_items("/recommendations/c-2"),
            shop.read_compacted(topic_names.recommendations)["c-2"]["items"],
        ):
            assert set(recommended_items) == all_items - {"chalk", "harness", "rope"}
        assert set(shop.get_items("/recommendations/c-4?category=cooking")) == {"mug"}

        # A visitor logs in.
        shop.send_calls({"type": "identify", "userId": "c-3", "anonymousId": "visitor-7"})
        wait_until(lambda: shop.get_items("/history/c-3") == ["mat", "tent", "mug", "pot", "stove"])

        # An item is withdrawn. Only previously published lists still contain it.
        routes = [
            "/recommendations/c-2",
            "/recommendations/new",
            "/recommendations?cart=tent",
            "/similar/tent",
        ]
        assert all("lamp" in shop.get_items(route) for route in routes)
        deployment.send_messages([None], topic_names.items, key="lamp")
        wait_until(lambda: not any("lamp" in shop.get_items(route) for route in routes))
        assert set(shop.get_first_published_list("after-withdrawal")) == all_items - {"lamp"}
        assert "lamp" in shop.read_compacted(topic_names.recommendations)["c-2"]["items"]

        # Forgetting a user also deletes the visitor id that was merged into it.
        def is_forgotten(user):
            return (
                shop.get_items(f"/history/{user}") == []
                and shop.get_items(f"/recommendations/{user}") == shop.get_items("/recommendations/new")
                and shop.read_compacted(topic_names.recommendations)[user] is None
                and shop.read_compacted(topic_names.memberships)[user] is None
            )

        deployment.send_messages([{"user": "c-3", "type": "forget"}])
        wait_until(lambda: is_forgotten("c-3") and is_forgotten("visitor-7"))

    with shop.run_pipeline(tmp_path / "second"):
        assert set(shop.get_first_published_list("after-restart")) == all_items - {"lamp"}
        assert is_forgotten("c-3")
        assert is_forgotten("visitor-7")
        assert shop.get_items("/history/c-2") == ["tent", "chalk", "harness", "rope"]
        assert deployment.wait_for_summary(len(expected) + 2)["events"] == len(expected) + 2
