"""Topic creation, validation and config reconciliation."""

import base64
from contextlib import closing

import pytest
from confluent_kafka import Producer
from confluent_kafka.admin import ConfigResource

from ripieno.errors import UserError
from ripieno.kafka.admin.provision import ensure_topics
from ripieno.kafka.client import clients, topics
from ripieno.settings import Settings
from ripieno_common.errors import SourceError
from ripieno_common.protocol import cluster
from ripieno_common.protocol.topics import DEFAULT_REPLICATION_FACTOR, build_input_topics
from ripieno_producers.sending.connection import ReplayConnection
from tests.kafka.support.deployment import make_events, wait_until


def list_app_topics(settings):
    return {
        name
        for name in topics.get_partition_counts(clients.create_admin_client(settings))
        if name.startswith(settings.app)
    }


def test_inbox_has_partition_per_node_and_unlimited_retention(broker, app):
    settings = Settings(brokers=broker.address, app=app, model={"nodes": 3})
    ensure_topics(settings)
    admin, inbox = clients.create_admin_client(settings), ConfigResource("topic", f"{app}.nodes-inbox")
    assert topics.get_partition_counts(admin)[inbox.name] == 3
    assert admin.describe_configs([inbox])[inbox].result()["retention.ms"].value == "-1"
    with pytest.raises(UserError, match=r"has 3 partitions.*another --app"):
        ensure_topics(Settings(brokers=broker.address, app=app, model={"nodes": 5}))


def test_missing_topics_are_reported_when_creation_is_disabled(broker, app):
    settings = Settings(brokers=broker.address, app=app, kafka={"create_topics": False})
    with pytest.raises(UserError, match=f"{app}.recommendations.*`ripieno topics`"):
        ensure_topics(settings)
    assert not list_app_topics(settings)
    (command,) = (
        line for line in topics.build_create_commands(settings) if f"--topic {app}.recommendations " in line
    )
    assert "--config cleanup.policy=compact" in command
    assert "--replication-factor" not in command


def test_both_stored_topic_id_encodings_are_stable(broker, app):
    settings, topic = Settings(brokers=broker.address, app=app), f"{app}.events"
    ensure_topics(settings)
    admin = clients.create_admin_client(settings)
    topic_id = cluster.describe_topic(admin, topic).topic_id
    halves = topic_id.get_most_significant_bits(), topic_id.get_least_significant_bits()
    raw = b"".join(half.to_bytes(8, signed=True) for half in halves)
    assert topics.get_topic_id(admin, topic) == raw[8:].hex()
    with closing(ReplayConnection(clients.build_client_config(settings), app)) as connection:
        assert connection.describe_topic(topic) == (base64.b64encode(raw).decode().rstrip("="), 1)


def test_replication_above_broker_count_is_user_error(broker, app):
    with pytest.raises(UserError, match=r"(?i)replication factor") as exc_info:
        ensure_topics(Settings(brokers=broker.address, app=app, kafka={"replication": 3}))
    assert not isinstance(exc_info.value, clients.KafkaUnreachableError)


def ensure_topics_via_producer(settings):
    with closing(ReplayConnection(clients.build_client_config(settings), settings.app)) as connection:
        connection.ensure_topics(
            build_input_topics(settings.app), settings.kafka.create_topics, DEFAULT_REPLICATION_FACTOR
        )


@pytest.mark.parametrize("provision_topics", [ensure_topics, ensure_topics_via_producer])
def test_auto_created_topics_are_reconciled_or_rejected(provision_topics, make_deployment):
    deployment = make_deployment()
    names = deployment.names
    producer = Producer({"bootstrap.servers": deployment.settings.brokers})
    for topic in (names.events, names.items, names.recommendations):
        producer.list_topics(topic, 30)
    wait_until(lambda: deployment.list_topics() == {"events", "items", "recommendations"}, 10)
    deployment.send_messages(make_events(1))
    assert deployment.get_topic_config(names.events)["retention.ms"] == "604800000"

    provision_topics(deployment.settings)
    expected_topics = (
        topics.list_required_topics(deployment.settings)
        if provision_topics is ensure_topics
        else build_input_topics(names.app)
    )
    for topic in expected_topics:
        config = {key: str(value) for key, value in topic.config.items()}.items()
        wait_until(lambda: config <= deployment.get_topic_config(topic.name).items(), 10)  # noqa: B023

    deployment.alter_topic_config(names.events, {"retention.ms": 10**10})
    deployment.alter_topic_config(names.items, {"cleanup.policy": "compact,delete"})
    wait_until(lambda: deployment.get_topic_config(names.items)["cleanup.policy"] != "compact")
    with pytest.raises((UserError, SourceError), match=f"{names.items} --add-config cleanup.policy=compact$"):
        provision_topics(deployment.settings)
    deployment.delete_topic(names.items)
    deployment.create_topic(names.items)
    with pytest.raises((UserError, SourceError), match=f"{names.items} --add-config cleanup.policy=compact,"):
        provision_topics(make_deployment({"kafka.create_topics": False}).settings)
    provision_topics(deployment.settings)
    assert deployment.get_topic_config(names.events)["retention.ms"] == str(10**10)
