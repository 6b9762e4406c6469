"""Validation and reconciliation of the configs of existing topics, such as auto-created ones."""

from collections.abc import Collection
from typing import NamedTuple

from confluent_kafka import KafkaException
from confluent_kafka.admin import AdminClient, AlterConfigOpType, ConfigEntry, ConfigResource, ConfigSource

from ripieno_common.protocol import cluster
from ripieno_common.protocol.topics import TopicSpec

_LOWER_BOUND_KEYS = ("max.message.bytes", "delete.retention.ms")


class TopicConfig(NamedTuple):
    """A topic's specification, and its actual config on the broker."""

    topic: TopicSpec
    overrides: dict[str, str]
    """Values set explicitly on the topic."""
    broker_defaults: dict[str, str]
    """Values inherited from the broker, for all other keys."""

    def find_conflicts(self) -> dict[str, str]:
        """Return the expected value of each non-tunable key whose topic-level override does not match."""
        return {
            key: value
            for key, value in self._find_mismatches(self.overrides).items()
            if key not in self.topic.tunable_keys
        }

    def compute_changes(self) -> dict[str, str]:
        """Return the config values to set on the topic.

        These are the conflicts and, if any broker default does not match, the expected value of every
        inherited key, as on a newly created topic.
        """
        expected = {
            key: str(value) for key, value in self.topic.config.items() if key in self.broker_defaults
        }
        return (expected if self._find_mismatches(self.broker_defaults) else {}) | self.find_conflicts()

    def _find_mismatches(self, actual: dict[str, str]) -> dict[str, str]:
        return {
            key: str(value)
            for key, value in self.topic.config.items()
            if key in actual
            and (int(actual[key]) < int(value) if key in _LOWER_BOUND_KEYS else actual[key] != str(value))
        }


class TopicConfigError(Exception):
    """Topic configs are incompatible. The message lists the `kafka-configs.sh` commands that fix them."""

    def __init__(self, mismatched_configs: list[TopicConfig], cause: str = "") -> None:
        commands = "".join(
            f"\n  kafka-configs.sh --bootstrap-server BROKER --alter --topic {config.topic.name}"
            f" --add-config {format_config_changes(config.compute_changes())}"
            for config in mismatched_configs
        )
        super().__init__(
            f"The configs of these topics would lose data or retain erased data{cause}. Run:{commands}"
        )


def fetch_topic_configs(admin: AdminClient, topics: Collection[TopicSpec]) -> list[TopicConfig]:
    """Return the actual config of each of `topics`, in order. The topics must exist."""

    def describe_configs() -> list[dict[str, ConfigEntry]]:
        resources = [ConfigResource("topic", topic.name) for topic in topics]
        futures = admin.describe_configs(resources, request_timeout=cluster.ATTEMPT_TIMEOUT_SECONDS)
        return cluster.collect_results({resource.name: futures[resource] for resource in resources})

    configs = [TopicConfig(topic, {}, {}) for topic in topics]
    topic_entries = (
        cluster.retry_topic_request(admin, [topic.name for topic in topics], describe_configs)
        if topics
        else []
    )
    for config, entries in zip(configs, topic_entries, strict=True):
        for key, entry in entries.items():
            is_override = ConfigSource(entry.source) is ConfigSource.DYNAMIC_TOPIC_CONFIG
            (config.overrides if is_override else config.broker_defaults)[key] = str(entry.value)
    return configs


def reconcile_topic_configs(
    admin: AdminClient, configs: Collection[TopicConfig], can_alter: bool
) -> list[TopicConfig]:
    """Override the mismatched broker defaults in `configs`, and return the configs that needed changes.

    Topic-level overrides are never replaced. Raises `TopicConfigError` if one conflicts, or if changes are
    needed and `can_alter` is false or the broker rejects them.
    """
    if not (mismatched_configs := [config for config in configs if config.compute_changes()]):
        return []
    if not can_alter or any(config.find_conflicts() for config in mismatched_configs):
        raise TopicConfigError(mismatched_configs)
    resources = [ConfigResource("topic", config.topic.name) for config in mismatched_configs]
    for resource, config in zip(resources, mismatched_configs, strict=True):
        for key, value in config.compute_changes().items():
            resource.add_incremental_config(
                ConfigEntry(key, value, incremental_operation=AlterConfigOpType.SET)
            )

    def alter_configs() -> None:
        futures = admin.incremental_alter_configs(resources, request_timeout=cluster.ATTEMPT_TIMEOUT_SECONDS)
        cluster.collect_results({resource.name: future for resource, future in futures.items()})

    try:
        cluster.retry_topic_request(admin, [resource.name for resource in resources], alter_configs)
    except KafkaException as exception:
        if cluster.is_permanent_error(exception.args[0]):
            raise TopicConfigError(
                mismatched_configs, f", and Kafka rejected the change ({exception.args[0].str()})"
            ) from None
        raise
    return mismatched_configs


def format_config_changes(changes: dict[str, str]) -> str:
    """Format `changes` as the argument of `kafka-configs.sh --add-config`."""
    return ",".join(f"{key}={value}" for key, value in changes.items())
