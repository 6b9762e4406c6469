"""Detection of foreign topics: those that have one of the app's topic names but another owner.

Kafka stores no topic owner, so ownership is inferred from a topic's records and configuration.
"""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress

import msgspec
from confluent_kafka import Message

from ripieno.errors import UserError
from ripieno.kafka.client.partitions import PartitionAdmin, read_records
from ripieno.kafka.health.heartbeats import GapAcceptance, Heartbeat
from ripieno.kafka.intake import log
from ripieno.settings import Settings
from ripieno_common.protocol.configs import TopicConfig

_SAMPLE_SIZE = 16
"""Number of offsets sampled at each end of each partition."""
_MIN_MATCHING_SETTINGS = 3
_SNAPSHOT_KEY_PATTERN = re.compile(rb"m[0-9a-f]{16}|#[0-9a-f]{16}/[0-9a-f]{8}/[0-9a-f]{16}")
_REQUIRED_FIELDS = {
    "recommendations": {"user", "items", "scores", "seq"},
    "memberships": {"user", "memberships", "nodes", "seq"},
    "erasures": {"at", "until"},
    "metrics": {"events", "skipped", "skipped_by"},
}


def has_ripieno_config(config: TopicConfig) -> bool:
    """Return whether the topic-level overrides in `config` indicate that Ripieno created the topic.

    No override may conflict with an expected value, and at least `_MIN_MATCHING_SETTINGS` must match. The
    common value -1 (unlimited) counts as a match only if every expected key is overridden.
    """
    expected_values = {
        key: str(value) for key, value in config.topic.config.items() if key in config.overrides
    }
    # `kafka.topic_config` can remove keys, which may leave too few values other than -1.
    has_all_keys = len(expected_values) == len(config.topic.config)
    match_count = sum(has_all_keys or value != "-1" for value in expected_values.values())
    return expected_values.items() <= config.overrides.items() and match_count >= _MIN_MATCHING_SETTINGS


def detect_record_ownership(
    settings: Settings, partition_counts: Mapping[str, int], topics: Collection[str]
) -> dict[str, bool]:
    """Return, for each of `topics`, whether all sampled records have Ripieno's format.

    The first and last records of each partition are sampled. Tombstones without headers are ignored, and a
    topic with no other sampled record is omitted.
    """
    offset_ranges = PartitionAdmin(settings).get_offset_ranges(
        [(topic, partition) for topic in topics for partition in range(partition_counts[topic])]
    )
    is_owned_by_topic: dict[str, bool] = {}
    for sample_slice in (slice(_SAMPLE_SIZE), slice(-_SAMPLE_SIZE, None)):
        sample_ranges = {key: offsets[sample_slice] for key, offsets in offset_ranges.items()}
        for record in read_records(settings, sample_ranges, committed_only=False):
            if record.value() is not None or record.headers():
                topic = record.topic() or ""
                is_owned = _is_ripieno_record(topic.removeprefix(f"{settings.app}."), record)
                is_owned_by_topic[topic] = is_owned_by_topic.get(topic, True) and is_owned
    return is_owned_by_topic


def _is_ripieno_record(topic_suffix: str, record: Message) -> bool:
    """Return whether `record` has the format that Ripieno writes to the topic `APP.<topic_suffix>`."""
    key, value = record.key() or b"\0", record.value() or b""
    with suppress(msgspec.DecodeError, UnicodeError, RecursionError, UserError):
        if topic_suffix in _REQUIRED_FIELDS:
            return _REQUIRED_FIELDS[topic_suffix] <= msgspec.json.decode(value, type=dict).keys()
        if topic_suffix == "heartbeats":
            record_type = GapAcceptance if key == GapAcceptance.KEY else Heartbeat
            return bool(msgspec.json.decode(value, type=record_type))
        if topic_suffix == "dead-letters":
            return set(log.DeadLetter.__struct_fields__) <= dict(record.headers() or ()).keys()
        if topic_suffix.endswith("-snapshots"):
            return bool(_SNAPSHOT_KEY_PATTERN.fullmatch(key))
        return bool(log.decode_envelope(key).role)
    return False
