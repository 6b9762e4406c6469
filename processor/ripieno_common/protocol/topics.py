"""Specifications of an app's input topics, and operator overrides of topic configs."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

DEFAULT_REPLICATION_FACTOR = -1
"""Selects the broker's `default.replication.factor`."""
HOUR_MS = 3_600_000
RETENTION_KEYS = ("retention.ms", "retention.bytes")
TUNABLE_KEYS = (
    *RETENTION_KEYS,
    "segment.bytes",
    "segment.ms",
    "min.compaction.lag.ms",
    "max.compaction.lag.ms",
    "delete.retention.ms",
)
"""Config keys that an operator may override only on topics that list them in `tunable_keys`."""

# The log cleaner adds `delete.retention.ms` to the current time, so the maximum int64 would overflow.
_CENTURY_MS = 100 * 365 * 24 * HOUR_MS
_TOPIC_NAME_PATTERN = re.compile(
    "events|items|users|replays|erasures|recommendations|memberships|dead-letters|metrics|heartbeats|log"
    "|(nodes|ranker|evaluator)-inbox|(clusterer|nodes|ranker|evaluator)-snapshots"
)


class TopicSpec(NamedTuple):
    """The expected name, partition count and config of a topic."""

    name: str
    partition_count: int
    config: dict[str, Any]
    has_fixed_partition_count: bool = False
    """Whether consumers require exactly `partition_count` partitions."""
    tunable_keys: tuple[str, ...] = ()
    """Config keys that an operator may override. Correctness depends on the values of all other keys."""


def apply_config_overrides(
    topics: Iterable[TopicSpec], app: str, overrides: Mapping[str, str]
) -> list[TopicSpec]:
    """Return the `topics` of `app` with the operator's config `overrides` applied.

    A prefixed key such as `items.segment.ms` applies to that topic only. An unprefixed key in `TUNABLE_KEYS`
    applies to the topics that set it and declare it tunable, and any other key to all topics. An empty value
    removes the key, so that the broker default applies.
    """

    def apply_to_topic(topic: TopicSpec) -> TopicSpec:
        topic_prefix = topic.name.removeprefix(f"{app}.") + "."
        global_overrides = {key: value for key, value in overrides.items() if parse_topic_prefix(key) is None}
        extra_config = {key: value for key, value in global_overrides.items() if key not in TUNABLE_KEYS}
        config = topic.config | {
            key: global_overrides[key]
            for key in topic.tunable_keys
            if key in global_overrides and key in topic.config
        }
        config |= extra_config | {
            key.removeprefix(topic_prefix): value
            for key, value in overrides.items()
            if key.startswith(topic_prefix)
        }
        non_empty_config = {key: value for key, value in config.items() if value != ""}
        return topic._replace(config=non_empty_config, tunable_keys=(*topic.tunable_keys, *extra_config))

    return list(map(apply_to_topic, topics))


def parse_topic_prefix(key: str) -> str | None:
    """Return the topic name (without the app) that prefixes the override `key`, or None."""
    return name if _TOPIC_NAME_PATTERN.fullmatch(name := key.partition(".")[0]) else None


def build_input_topics(app: str, overrides: Mapping[str, str] = {}) -> list[TopicSpec]:
    """Return the specifications of the input topics of `app`, with config `overrides` applied.

    Each has one partition, so that its records are totally ordered, and by default no record expires.
    """
    retained_config = {"cleanup.policy": "delete", "retention.ms": -1, "retention.bytes": -1}
    compacted_config = {"cleanup.policy": "compact"}
    compaction_deadline_config = {"max.compaction.lag.ms": 12 * HOUR_MS, "delete.retention.ms": 24 * HOUR_MS}
    topics = [
        TopicSpec(f"{app}.events", 1, retained_config, tunable_keys=RETENTION_KEYS),
        # A tombstone must outlast the item's events, which a new model learns again in a backfill.
        TopicSpec(f"{app}.items", 1, compacted_config | {"delete.retention.ms": _CENTURY_MS}),
        TopicSpec(
            f"{app}.users",
            1,
            compacted_config | compaction_deadline_config,
            tunable_keys=tuple(compaction_deadline_config),
        ),
        TopicSpec(f"{app}.replays", 1, compacted_config),
    ]
    return apply_config_overrides(topics, app, overrides)
