"""Erased data is purged from Kafka by its deadline, and erasures and withdrawals apply to later models."""

import json
import math
import time
from contextlib import suppress
from functools import partial

import pytest

from ripieno.kafka.admin.provision import ensure_topics
from ripieno.kafka.admin.reset import reset_app
from ripieno.kafka.client import clients, topics
from ripieno.kafka.client.partitions import PartitionAdmin
from ripieno.kafka.intake import segment_roller
from ripieno.local.broker import Broker
from ripieno.pipeline.ids.deletion_registry import hash_user_id
from ripieno.settings import Settings
from ripieno_common.protocol.topics import HOUR_MS
from tests.kafka.support.deployment import FAST_SETTINGS, ROLES, Deployment, wait_until
from tests.kafka.support.intake import run_intake

DELETED_USER, DELETED_ALIAS, RETURNING_USER = "ann-to-forget", "phone-to-forget", "returning-bob"
FAST_COMPACTION_CONFIG = {"segment.ms": 500, "min.compaction.lag.ms": 0, "max.compaction.lag.ms": 500}
SMALL_MODEL_SETTINGS = FAST_SETTINGS | {"model.nodes": 1, "model.factors": 2}


@pytest.fixture(scope="module")
def broker(kafka_installed, tmp_path_factory):
    """Yield a broker whose log cleaner removes tombstones immediately, unless a topic overrides that."""
    properties = {
        "log.cleaner.delete.retention.ms": 0,
        "log.cleaner.backoff.ms": 100,
        "log.retention.check.interval.ms": 200,
        "log.segment.delete.delay.ms": 0,
    }
    fast_cleanup_broker = Broker(tmp_path_factory.mktemp("fast-cleanup-kafka"), properties=properties)
    fast_cleanup_broker.start()
    yield fast_cleanup_broker
    fast_cleanup_broker.kill()


def find_topics_containing(broker, app, text):
    """Return the names, without the `app` prefix, of the topics whose segment files contain `text`."""
    topic_names = set()
    for path in (broker.directory / "data").glob(f"{app}.*/*.log*"):
        with suppress(FileNotFoundError):
            if text.encode() in path.read_bytes():
                topic_names.add(path.parent.name.removeprefix(f"{app}.").rpartition("-")[0])
    return topic_names


def test_reset_succeeds_without_group_coordinator(broker, tmp_path):
    """This test must run first, before any request creates a group coordinator on the module's broker."""
    settings = Settings(brokers=broker.address, state_dir=tmp_path)
    assert not topics.get_partition_counts(clients.create_admin_client(settings))
    assert reset_app(settings) == ([], {})


def test_topic_configs_meet_documented_erasure_deadline():
    configs = {topic.name: topic.config for topic in topics.list_required_topics(Settings(app="a"))}
    max_roll_delay_ms = 2 * segment_roller.ROLL_INTERVAL_SECONDS * 1000
    for name in ("a.recommendations", "a.memberships", "a.users"):
        config = configs[name]
        segment_close_ms = (
            min(config.get("segment.ms", math.inf), config["max.compaction.lag.ms"]) + max_roll_delay_ms
        )
        cleanable_ms = segment_close_ms + config.get("min.compaction.lag.ms", 0)
        tombstone_delay_ms = max_roll_delay_ms if name == "a.users" else 0
        assert tombstone_delay_ms + max(cleanable_ms, config["max.compaction.lag.ms"]) <= 24 * HOUR_MS


def test_deleted_user_is_purged_from_idle_broker_disk(broker, app, tmp_path, monkeypatch):
    monkeypatch.setattr(segment_roller, "ROLL_INTERVAL_SECONDS", 0.5)
    with Deployment(
        broker.address, app, tmp_path, SMALL_MODEL_SETTINGS | {"kafka.checkpoint_seconds": 0.2}
    ) as deployment:
        names = deployment.names
        for user in (DELETED_USER, RETURNING_USER):
            deployment.send_messages([{"hair": f"{user}'s hair"}], names.users, key=user)
        deployment.send_messages(
            [
                {"user": user, "item": item}
                for user in (DELETED_USER, DELETED_ALIAS, RETURNING_USER)
                for item in "ab"
            ]
        )
        deployment.send_messages([{"user": DELETED_USER, "type": "alias", "previous": DELETED_ALIAS}])
        deployment.start_workers(ROLES[1:])
        with run_intake(deployment, deployment.monitor):
            deployment.wait_for_summary(6)
            expected_topics = {"users", "recommendations", "memberships", "log", "ranker-snapshots"}
            deployment.wait_until(
                lambda: find_topics_containing(broker, app, DELETED_USER) >= expected_topics
            )
        deployment.send_messages(
            [{"user": user, "type": "forget"} for user in (DELETED_USER, RETURNING_USER)]
        )
        time.sleep(0.01)
        deployment.send_messages([{"hair": "new"}], names.users, key=RETURNING_USER)

        for topic in topics.list_required_topics(deployment.settings):
            is_compacted = topic.config["cleanup.policy"] == "compact"
            if topic.name != names.events and topic.tunable_keys:
                fast_cleanup_config = (
                    FAST_COMPACTION_CONFIG | {"delete.retention.ms": 0}
                    if is_compacted
                    else {"segment.ms": 500}
                )
                deployment.alter_topic_config(topic.name, fast_cleanup_config)
        with run_intake(deployment, deployment.monitor):
            deployment.wait_until(lambda: find_topics_containing(broker, app, "-to-forget") == {"events"})
        assert [
            (record.key(), json.loads(record.value())) for record in deployment.read_topic(names.users)
        ] == [(RETURNING_USER.encode(), {"hair": "new"})]
        assert all(record.key() for record in deployment.read_topic(names.recommendations))


def test_erasures_survive_reset_and_apply_to_follower_app(broker, app, tmp_path):
    """The `forget` record is deleted from its topic, and the items topic is compacted repeatedly."""
    requests_topic = f"{app}-requests"
    overrides = SMALL_MODEL_SETTINGS | {"inputs": [{"topic": requests_topic}]}
    source_app = Deployment(broker.address, app, tmp_path, overrides)
    follower_app = Deployment(broker.address, f"{app}-2", tmp_path / "2", overrides | {"kafka.follows": app})
    with source_app, follower_app:
        names = source_app.names
        source_app.create_topic(requests_topic)
        source_app.alter_topic_config(names.items, FAST_COMPACTION_CONFIG)
        for item in ("withdrawn", "a", "b"):
            source_app.send_messages([{"title": f"Title of {item}"}], names.items, key=item)
        source_app.send_messages([None], names.items, key="withdrawn")
        source_app.send_messages([{"hair": "red"}], names.users, key=DELETED_USER)
        interactions = [
            (DELETED_ALIAS, "a"),
            (DELETED_USER, "b"),
            *((f"u{index}", "withdrawn") for index in range(5)),
            ("cy", "a"),
            ("di", "b"),
        ]
        source_app.send_messages([{"user": user, "item": item} for user, item in interactions])
        source_app.send_messages([{"user": DELETED_USER, "type": "alias", "previous": DELETED_ALIAS}])
        source_app.start_workers(ROLES[:2])
        source_app.wait_until(lambda: source_app.read_topic(names.memberships))
        source_app.send_messages([{"user": DELETED_USER, "type": "forget"}], requests_topic)
        source_app.wait_until(lambda: len(source_app.read_topic(names.erasures)) == 2)
        assert {record.key().decode() for record in source_app.read_topic(names.erasures)} == {
            hash_user_id(DELETED_USER),
            hash_user_id(DELETED_ALIAS),
        }
        source_app.stop_workers()
        PartitionAdmin(source_app.settings).delete_records(requests_topic, 0, 1)

        def is_removed_by_compaction(title):
            source_app.send_messages([{"title": "Newer title"}], names.items, key="b")
            return not find_topics_containing(broker, app, title)

        for title in ("Marks a tombstone", "Drops a tombstone"):
            source_app.send_messages([{"title": title}], names.items, key="b")
            wait_until(partial(is_removed_by_compaction, title))

        reset_app(source_app.settings)
        ensure_topics(source_app.settings)
        for deployment in (source_app, follower_app):
            deployment.start_workers()
        for deployment in (source_app, follower_app):
            recommendations = [
                json.loads(value)
                for _, value in deployment.wait_for_recommendations(len(interactions) - 2, 90)
            ]
            assert [recommendation["user"] for recommendation in recommendations] == [
                user for user, _ in interactions[2:]
            ]
            assert {item for recommendation in recommendations for item in recommendation["items"]} == {
                "a",
                "b",
            }
        # The source app may have republished its erasures before the follower app reads them.
        assert {record.key().decode() for record in follower_app.read_topic(follower_app.names.erasures)} == {
            hash_user_id(DELETED_USER),
            hash_user_id(DELETED_ALIAS),
        }
