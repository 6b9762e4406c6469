"""Clusters that reject some topic configs, or do not support topic ids."""

from pathlib import Path
from types import SimpleNamespace

import pytest
from confluent_kafka import Uuid
from pydantic import ValidationError

from ripieno.kafka.admin.provision import ensure_topics
from ripieno.kafka.admin.reset import reset_app
from ripieno.kafka.client import clients, topics
from ripieno.kafka.faust.table import StateDirectory
from ripieno.kafka.intake.gaps import GapDetector
from ripieno.kafka.intake.log import IntakeState
from ripieno.pipeline import topology
from ripieno.settings.kafka import KafkaSettings
from ripieno.settings.loading import load_settings
from ripieno_common.protocol import cluster
from ripieno_producers import synthetic
from ripieno_producers.sending.replay import replay_log

MSK_SERVERLESS_CONFIG = """
[kafka.topic_config]
segment.bytes = ""
segment.ms = ""
min.compaction.lag.ms = ""
max.compaction.lag.ms = ""
delete.retention.ms = ""
items.delete.retention.ms = ""
"""


def test_documented_config_uses_only_msk_serverless_keys(broker, app, tmp_path):
    assert (
        MSK_SERVERLESS_CONFIG.strip() in (Path(__file__).parents[3] / "docs/deploying/kafka.md").read_text()
    )
    (config := tmp_path / "shop.toml").write_text(MSK_SERVERLESS_CONFIG)
    settings = load_settings(None, config, {"brokers": broker.address, "app": app}, use_environment=False)
    replay_log(
        synthetic.generate(10),
        clients.build_client_config(settings),
        app,
        topic_config=settings.kafka.topic_config,
    )
    ensure_topics(settings)
    topic_configs = topics.read_configs(
        clients.create_admin_client(settings), topics.list_required_topics(settings)
    )
    keys = {key for topic_config in topic_configs for key in topic_config.overrides}
    assert keys == {"cleanup.policy", "max.message.bytes", "retention.bytes", "retention.ms"}
    assert not any("segment" in command for command in topics.build_create_commands(settings))
    assert f"{app}.log" in reset_app(settings).topics_to_delete


def test_topic_config_override_applies_to_tunable_or_named_topics():
    overrides = {"retention.ms": 5, "min.insync.replicas": 2, "items.delete.retention.ms": 7}
    settings = load_settings(
        overrides={f"kafka.topic_config.{key}": value for key, value in overrides.items()},
        use_environment=False,
    )
    configs = {
        topic.name.removeprefix("ripieno."): topic.config for topic in topics.list_required_topics(settings)
    }
    assert [configs[name].get("retention.ms") for name in ("events", "log", "users")] == ["5", -1, None]
    assert {config["min.insync.replicas"] for config in configs.values()} == {"2"}
    assert [configs[name]["delete.retention.ms"] for name in ("items", "users")] == ["7", 86_400_000]


@pytest.mark.parametrize("key", ["cleanup.policy", "log.cleanup.policy", "segment.ms", "max.message.bytes"])
def test_invalid_topic_config_override_is_rejected(key):
    with pytest.raises(ValidationError, match=key.removeprefix("log.")):
        KafkaSettings(topic_config={key: "compact"})


@pytest.fixture
def null_topic_ids(monkeypatch):
    """Simulate a broker without topic ids, for which librdkafka returns a zero UUID."""

    def describe_without_id(admin, topic, original_describe=cluster.describe_topic):
        return SimpleNamespace(topic_id=Uuid(0, 0), partitions=original_describe(admin, topic).partitions)

    monkeypatch.setattr(cluster, "describe_topic", describe_without_id)
    return monkeypatch


def test_local_state_is_discarded_without_topic_ids(make_deployment, null_topic_ids):
    with make_deployment() as deployment:
        role = topology.build_roles(deployment.settings)[0]
        (old_path := StateDirectory(deployment.settings, role).path).mkdir()
        assert StateDirectory(deployment.settings, role).was_empty and not old_path.exists()


def test_replay_without_topic_ids_detects_recreation_not_upgrade(make_deployment, null_topic_ids):
    with make_deployment() as deployment:

        def replay_and_count():
            return replay_log(synthetic.generate(10), deployment.config, deployment.settings.app).sent_count

        assert (replay_and_count(), replay_and_count()) == (10, 0)
        deployment.delete_topic(deployment.names.events)
        assert replay_and_count() == 10
        null_topic_ids.undo()
        assert replay_and_count() == 0


def test_null_topic_id_tolerates_upgrade_and_rewinds_shorter_topic():
    state = IntakeState(0, {}, {"clicks": {0: 50}}, {"clicks": topics.NULL_TOPIC_ID})
    assert not GapDetector(state, {"clicks": "0123456789abcdef"}, {("clicks", 0): range(60)}).get_open_gaps()
    detector = GapDetector(state, {"clicks": topics.NULL_TOPIC_ID}, {("clicks", 0): range(10)})
    detector.accept_gap(*detector.get_open_gaps())
    assert state.input_offsets == {"clicks": {}}
