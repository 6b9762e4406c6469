"""Names and configurations of an app's topics, consumer groups and state directory."""

import logging
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import platformdirs
from confluent_kafka import KafkaError, TopicCollection
from confluent_kafka.admin import AdminClient, TopicDescription

from ripieno.errors import UserError
from ripieno.kafka.client import clients
from ripieno.kafka.client.clients import translate_kafka_errors
from ripieno.pipeline import topology
from ripieno.pipeline.topology import INTAKE, Role
from ripieno.settings import Settings
from ripieno_common.protocol import cluster, configs
from ripieno_common.protocol.topics import (
    HOUR_MS,
    TUNABLE_KEYS,
    TopicSpec,
    apply_config_overrides,
    build_input_topics,
)

_MIB = 1 << 20

# An outage can outlast any retention period, so retention is unlimited. The consumers delete old records
# after a checkpoint.
_INTERNAL_TOPIC_CONFIG = {
    "cleanup.policy": "delete",
    "retention.ms": -1,
    "retention.bytes": -1,
    "segment.bytes": 64 * _MIB,
    "segment.ms": 24 * HOUR_MS,
    "max.message.bytes": clients.MAX_MESSAGE_BYTES,
}
_PUBLIC_TOPIC_CONFIG = {"max.message.bytes": _MIB}
"""Kafka's default message size limit, set explicitly because a cluster may have lowered it."""
# `min.compaction.lag.ms` lets a consumer that lags by hours still see every message. It is measured from a
# segment's last message, so segments must roll early for `max.compaction.lag.ms` to hold.
_COMPACTED_TOPIC_CONFIG = _PUBLIC_TOPIC_CONFIG | {
    "cleanup.policy": "compact",
    "min.compaction.lag.ms": 6 * HOUR_MS,
    "max.compaction.lag.ms": 24 * HOUR_MS,
    "segment.ms": 6 * HOUR_MS,
    "delete.retention.ms": 24 * HOUR_MS,
}
# Size-based retention only, so that the last message is retained however long the app is stopped.
_SIZE_BOUNDED_TOPIC_CONFIG = _PUBLIC_TOPIC_CONFIG | {
    "cleanup.policy": "delete",
    "retention.ms": -1,
    "retention.bytes": 64 * _MIB,
    "segment.bytes": 64 * _MIB,
}
_DEAD_LETTER_TOPIC_CONFIG = _PUBLIC_TOPIC_CONFIG | {
    "cleanup.policy": "delete",
    "retention.ms": 7 * 24 * HOUR_MS,
    "segment.ms": 24 * HOUR_MS,
}
_SEGMENT_CONFIG_KEYS = ("segment.bytes", "segment.ms")

TopicLayout = dict[str, tuple[str, int]]
"""(topic id, partition count) by topic name."""
NULL_TOPIC_ID = "0" * 16
"""The id of every topic on a broker that does not support topic ids."""

logger = logging.getLogger("ripieno")


class TopicNames:
    """The names of the topics and consumer groups of `app`, all prefixed with `APP.`."""

    def __init__(self, app: str) -> None:
        self.app = app
        self.events = self.add_prefix("events")
        self.items = self.add_prefix("items")
        self.users = self.add_prefix("users")
        self.erasures = self.add_prefix("erasures")
        self.recommendations = self.add_prefix("recommendations")
        self.memberships = self.add_prefix("memberships")
        self.metrics = self.add_prefix("metrics")
        self.dead_letters = self.add_prefix("dead-letters")
        self.heartbeats = self.add_prefix("heartbeats")
        self.log = self.add_prefix("log")
        self.input_group = self.add_prefix("input")

    def add_prefix(self, suffix: str) -> str:
        return f"{self.app}.{suffix}"

    def get_inbox_topic(self, role: Role) -> str:
        """Return the topic from which `role` consumes blocks. It has one partition per instance."""
        return self.log if INTAKE in role.upstream_roles else self.add_prefix(f"{role.name}-inbox")

    def get_changelog_topic(self, role: Role) -> str:
        return self.add_prefix(f"{role.name}-snapshots")

    def get_publisher_group(self, role: Role) -> str:
        """Return the consumer group whose offsets store each instance's next block to publish."""
        return self.add_prefix(f"{role.name}-published")


def list_source_apps(settings: Settings) -> list[TopicNames]:
    """Return the apps whose input topics are consumed: `kafka.follows`, if set, and this app."""
    return [TopicNames(app) for app in (settings.kafka.follows, settings.app) if app]


def get_state_directory(settings: Settings) -> Path:
    return (settings.state_dir or platformdirs.user_state_path("ripieno")) / f"{settings.app}.state"


def list_derived_topics(settings: Settings, roles: Sequence[Role] | None = None) -> list[TopicSpec]:
    """Return the topics that the pipeline can regenerate from its input."""
    names = TopicNames(settings.app)
    topics = [
        TopicSpec(
            names.metrics,
            1,
            _SIZE_BOUNDED_TOPIC_CONFIG,
            has_fixed_partition_count=True,
            tunable_keys=TUNABLE_KEYS,
        ),
        TopicSpec(
            names.heartbeats,
            1,
            _SIZE_BOUNDED_TOPIC_CONFIG,
            has_fixed_partition_count=True,
            tunable_keys=TUNABLE_KEYS,
        ),
        TopicSpec(names.dead_letters, 1, _DEAD_LETTER_TOPIC_CONFIG, tunable_keys=TUNABLE_KEYS),
    ]
    for role in roles or topology.build_roles(settings):
        if role.output_topic:
            partition_count = settings.kafka.output_partitions
            topics.append(
                TopicSpec(
                    names.add_prefix(role.output_topic),
                    partition_count,
                    _COMPACTED_TOPIC_CONFIG,
                    tunable_keys=TUNABLE_KEYS,
                )
            )
        topics += [
            TopicSpec(
                name,
                role.instance_count,
                _INTERNAL_TOPIC_CONFIG,
                has_fixed_partition_count=True,
                tunable_keys=_SEGMENT_CONFIG_KEYS,
            )
            for name in (names.get_inbox_topic(role), names.get_changelog_topic(role))
        ]
    return apply_config_overrides(topics, settings.app, settings.kafka.topic_config)


def list_output_topics(settings: Settings, roles: Sequence[Role] | None = None) -> list[TopicSpec]:
    """Return the derived topics and the erasures topic.

    The erasures topic is not derived: it cannot be regenerated once a `forget` has expired.
    """
    erasures_topic = TopicSpec(
        TopicNames(settings.app).erasures, 1, _PUBLIC_TOPIC_CONFIG | {"cleanup.policy": "compact"}
    )
    return [
        *apply_config_overrides([erasures_topic], settings.app, settings.kafka.topic_config),
        *list_derived_topics(settings, roles),
    ]


def list_required_topics(settings: Settings, roles: Sequence[Role] | None = None) -> list[TopicSpec]:
    """Return the app's input and output topics."""
    return build_input_topics(settings.app, settings.kafka.topic_config) + list_output_topics(settings, roles)


def build_create_commands(settings: Settings) -> list[str]:
    """Return the `kafka-topics.sh` commands that create the app's topics."""
    replication = settings.kafka.replication
    return [
        f"kafka-topics.sh --bootstrap-server {settings.brokers} --create --if-not-exists"
        f" --topic {topic.name} --partitions {topic.partition_count}"
        + (f" --replication-factor {replication}" if replication else "")
        + "".join(f" --config {key}={value}" for key, value in topic.config.items())
        for topic in list_required_topics(settings)
    ]


def get_partition_counts(admin: AdminClient) -> dict[str, int]:
    with translate_kafka_errors("list topics"):
        return cluster.fetch_partition_counts(admin)


def get_topic_id(admin: AdminClient, topic: str) -> str:
    with translate_kafka_errors(f"describe {topic}"):
        return _format_topic_id(cluster.describe_topic(admin, topic))


def get_topic_layout(
    admin: AdminClient, topics: Collection[str], ignore_unauthorized: bool = False
) -> TopicLayout:
    """Return the layout of the existing `topics`, omitting unauthorized ones if `ignore_unauthorized`."""
    ignored_errors = [KafkaError.UNKNOWN_TOPIC_OR_PART]
    if ignore_unauthorized:
        ignored_errors.append(KafkaError.TOPIC_AUTHORIZATION_FAILED)

    def describe_topics() -> list[TopicDescription]:
        futures = admin.describe_topics(
            TopicCollection([*topics]), request_timeout=cluster.ATTEMPT_TIMEOUT_SECONDS
        )
        return cluster.collect_results(futures, *ignored_errors)

    with translate_kafka_errors(f"describe {', '.join(topics)}"):
        descriptions = cluster.retry_topic_request(admin, topics, describe_topics)
    return {
        description.name: (_format_topic_id(description), len(description.partitions))
        for description in descriptions
    }


def is_compatible_topic_id(stored_id: str | None, current_id: str) -> bool:
    """Return whether the ids may identify the same topic: they are equal, or either is `NULL_TOPIC_ID`."""
    return stored_id == current_id or NULL_TOPIC_ID in (stored_id, current_id)


def list_partition_keys(layout: TopicLayout) -> list[cluster.PartitionKey]:
    return [
        (topic, partition)
        for topic, (_, partition_count) in layout.items()
        for partition in range(partition_count)
    ]


def reconcile_topic_configs(
    admin: AdminClient, topic_configs: Collection[configs.TopicConfig], settings: Settings
) -> None:
    """Update the topics in `topic_configs` that have unsuitable broker defaults.

    Raise `UserError` if a topic has a conflicting override, or needs a change while `kafka.create_topics` is
    false.
    """
    try:
        with translate_kafka_errors("alter topic configs"):
            updated_configs = configs.reconcile_topic_configs(
                admin, topic_configs, settings.kafka.create_topics
            )
    except configs.TopicConfigError as error:
        raise UserError(str(error)) from None
    for config in updated_configs:
        logger.info(
            "Updated the config of %s: %s.",
            config.topic.name,
            configs.format_config_changes(config.compute_changes()),
        )


def read_configs(admin: AdminClient, topics: Collection[TopicSpec]) -> list[configs.TopicConfig]:
    with translate_kafka_errors("describe topic configs"):
        return configs.fetch_topic_configs(admin, topics)


def _format_topic_id(topic: TopicDescription) -> str:
    """Return the low 64 bits of the topic id in hex, as stored in the log and in state directory names."""
    topic_id: Any = topic.topic_id  # The type stubs of `Uuid` omit its methods.
    return f"{topic_id.get_least_significant_bits() % 2**64:016x}"
