"""Provisioning and reset when foreign topics and consumer groups have the app's names."""

import pytest
from confluent_kafka import TopicPartition

from ripieno.errors import UserError
from ripieno.kafka.admin.provision import ensure_topics
from ripieno.kafka.admin.reset import reset_app
from ripieno.kafka.client import clients, topics
from ripieno_common.protocol import cluster
from tests.kafka.support.deployment import make_events

RETAINED_TOPICS = {"events", "items", "users", "replays", "erasures"}


def test_foreign_topics_and_groups_are_not_modified(make_deployment, app):
    deployment = make_deployment({"inputs": [{"topic": f"{app}.log"}]})
    settings, names = deployment.settings, deployment.names
    derived_configs = {topic.name: topic.config for topic in topics.list_derived_topics(settings)}
    deployment.create_topic(
        names.log, **{key: str(value) for key, value in derived_configs[names.log].items()}
    )
    deployment.create_topic(names.dead_letters, **{"cleanup.policy": "delete", "retention.ms": "604800000"})
    for topic in (names.metrics, names.recommendations, names.heartbeats, f"{app}.ranker-inbox"):
        deployment.create_topic(topic)
        deployment.send_messages([{"user": "u", "events": 3}], topic, key="\x02key")
    foreign_topics, topic_partition = deployment.list_topics(), TopicPartition(names.metrics, 0, 1)
    consumer = clients.create_consumer(settings, {"group.id": names.input_group})
    cluster.retry_request(lambda: consumer.commit(offsets=[topic_partition], asynchronous=False))
    (unrelated_directory := topics.get_state_directory(settings) / "notes").mkdir(parents=True)

    with pytest.raises(UserError, match=f"would write to its input topic {names.log}"):
        ensure_topics(settings)
    with pytest.raises(UserError, match=f"records that Ripieno did not write: .*{names.metrics},"):
        ensure_topics(make_deployment().settings)
    deleted, skipped = reset_app(settings)
    assert (deleted, set(skipped), deployment.list_topics()) == (
        [],
        set(map(names.add_prefix, foreign_topics)),
        foreign_topics,
    )
    assert deployment.get_topic_config(names.recommendations)["cleanup.policy"] == "delete"
    assert consumer.committed([topic_partition], 30)[0].offset == 1
    assert unrelated_directory.exists()


def test_reset_of_unused_app_skips_only_foreign_topic(make_deployment):
    with make_deployment() as deployment:
        deployment.send_messages(make_events(1), deployment.names.metrics)
        assert list(reset_app(deployment.settings).skipped_topics) == [deployment.names.metrics]
        assert deployment.list_topics() == RETAINED_TOPICS | {"metrics"}
