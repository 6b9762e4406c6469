"""A backup's positions in the input partitions, in a form that also applies to mirrored topics.

A mirror on another cluster has different offsets, so a position also stores checksums of its tail: the
records immediately before it.
"""

import time
from collections import deque
from contextlib import closing
from typing import Any, Literal

import msgspec
import xxhash
from confluent_kafka import Message

from ripieno.errors import UserError
from ripieno.kafka.client import clients, topics
from ripieno.kafka.client.partitions import PartitionAdmin, PartitionKey, find_offset_for_time, read_records
from ripieno.kafka.intake.inputs import build_decoders, get_metadata_topics
from ripieno.kafka.intake.log import IntakeState, Offsets
from ripieno.settings import Settings

PROGRESS_ARRAY_KEY = "intake"
"""Archive key of the JSON-encoded `InputProgress`, which a backup has in addition to a saved model."""

_TAIL_RECORD_COUNT = 32

StartPosition = Literal["start", "end"] | int
"""Where to start in a partition whose position is unknown. An integer is a time in Unix milliseconds."""


class PartitionPosition(msgspec.Struct, forbid_unknown_fields=True):
    """The next offset to consume in one partition, and a fingerprint of the preceding records."""

    offset: int
    tail_checksums: list[int] = []
    """Checksums of up to `_TAIL_RECORD_COUNT` records before `offset`."""
    min_timestamp_ms: int = 0
    max_timestamp_ms: int = 0
    """The minimum and maximum timestamps of the tail. Both are the backup time if the tail is empty."""


class InputProgress(msgspec.Struct, forbid_unknown_fields=True):
    """The part of intake's state that a backup stores. `inputs` is keyed by topic and partition."""

    app: str = ""
    settings: dict[str, Any] = {}
    """See `logged_settings`."""
    topic_ids: dict[str, str] = {}
    inputs: dict[str, dict[int, PartitionPosition]] = {}
    dead_letter_count: int = 0


def capture_progress(settings: Settings, state: IntakeState) -> InputProgress:
    """Return the input positions in `state`, with tail checksums read from the input topics."""
    layout = topics.get_topic_layout(
        clients.create_admin_client(settings), state.input_offsets, ignore_unauthorized=True
    )
    unchanged_layout = {
        topic: layout_entry
        for topic, layout_entry in layout.items()
        if topics.is_compatible_topic_id(state.topic_ids.get(topic), layout_entry[0])
    }
    offset_ranges = PartitionAdmin(settings).get_offset_ranges(topics.list_partition_keys(unchanged_layout))
    offsets = {
        (topic, partition): offset
        for topic, partition_offsets in state.input_offsets.items()
        for partition, offset in partition_offsets.items()
    }
    tails: dict[PartitionKey, list[Message]] = {partition_key: [] for partition_key in offsets}
    tail_ranges = {
        partition_key: range(offset_ranges[partition_key].start, offset)[-_TAIL_RECORD_COUNT:]
        for partition_key, offset in offsets.items()
        if partition_key in offset_ranges
    }
    for record in read_records(settings, tail_ranges):
        tails[record.topic() or "", record.partition() or 0].append(record)
    progress = InputProgress(settings.app, state.settings or {}, state.topic_ids, {}, state.dead_letter_count)
    for (topic, partition), tail in tails.items():
        timestamps = [record.timestamp()[1] for record in tail] or [time.time_ns() // 1_000_000]
        position = PartitionPosition(
            offsets[topic, partition], list(map(_compute_checksum, tail)), min(timestamps), max(timestamps)
        )
        progress.inputs.setdefault(topic, {})[partition] = position
    return progress


def resolve_start_offsets(
    settings: Settings, progress: InputProgress, start: StartPosition | None
) -> tuple[Offsets, dict[str, str]]:
    """Return intake's start offsets in this cluster's input topics, and the ids of those topics.

    `start` applies to event partitions in which the position in `progress` cannot be located. Partitions
    omitted from the result are consumed from the beginning. Raise `UserError` if a topic is missing, or if
    `start` is needed but is None.
    """
    topic_names, metadata_topics = set(build_decoders(settings)), get_metadata_topics(settings)
    layout = topics.get_topic_layout(
        clients.create_admin_client(settings), topic_names, ignore_unauthorized=True
    )
    if missing_topics := sorted(topic_names - layout.keys()):
        raise UserError(
            f"The input topic {missing_topics[0]} does not exist, or access is not authorized. "
            "Create it, grant access, or remove it from the settings."
        )
    offsets: Offsets = {}
    offset_ranges = PartitionAdmin(settings).get_offset_ranges(topics.list_partition_keys(layout))
    for (topic, partition), offset_range in offset_ranges.items():
        backup_topic = topic
        if topic not in progress.inputs and topic.startswith(f"{settings.app}."):
            backup_topic = progress.app + topic.removeprefix(settings.app)
        position, partition_key = progress.inputs.get(backup_topic, {}).get(partition), (topic, partition)
        if progress.topic_ids.get(topic) == layout[topic][0] != topics.NULL_TOPIC_ID:
            # If records have expired since, intake reports the gap.
            offset = position.offset if position else None
        elif (
            position
            and (offset := _find_offset_after_tail(settings, partition_key, offset_range, position))
            is not None
        ):
            pass
        elif topic in metadata_topics or not offset_range:
            offset = None  # Reprocessing item and user metadata is harmless.
        elif start == "start":
            offset = None
        elif start == "end":
            offset = offset_range.stop
        elif start is not None:
            offset = _find_offset_for_time(settings, partition_key, start, offset_range)
        elif position and _starts_after_position(settings, partition_key, offset_range, position):
            offset = None
        else:
            raise UserError(
                f"Cannot determine which records of {topic} the saved model has learned. "
                "Specify --from start, --from end, or --from with a time."
            )
        if offset is not None:
            offsets.setdefault(topic, {})[partition] = offset
    return offsets, {topic: topic_id for topic, (topic_id, _) in layout.items()}


def _find_offset_after_tail(
    settings: Settings, partition_key: PartitionKey, offset_range: range, position: PartitionPosition
) -> int | None:
    """Return the offset after the tail of `position`, or None if the partition does not contain the tail.

    The original offset is checked first. Then the partition is scanned from the tail's minimum timestamp.
    """
    if not (position.tail_checksums and offset_range):
        return None
    tail_range = range(offset_range.start, min(position.offset, offset_range.stop))[-_TAIL_RECORD_COUNT:]
    if position.offset <= offset_range.stop:
        checksums = list(map(_compute_checksum, read_records(settings, {partition_key: tail_range})))
        if checksums == position.tail_checksums:
            return position.offset
    recent_checksums: deque[int] = deque(maxlen=len(position.tail_checksums))
    start_offset = _find_offset_for_time(settings, partition_key, position.min_timestamp_ms, offset_range)
    for record in read_records(settings, {partition_key: range(start_offset, offset_range.stop)}):
        recent_checksums.append(_compute_checksum(record))
        if (
            recent_checksums[-1] == position.tail_checksums[-1]
            and list(recent_checksums) == position.tail_checksums
        ):
            return (record.offset() or 0) + 1
    return None


def _starts_after_position(
    settings: Settings, partition_key: PartitionKey, offset_range: range, position: PartitionPosition
) -> bool:
    """Return whether the partition's first record is newer than `position`, so that none was learned."""
    first_record = next(read_records(settings, {partition_key: offset_range}), None)
    return first_record is None or first_record.timestamp()[1] > position.max_timestamp_ms


def _find_offset_for_time(
    settings: Settings, partition_key: PartitionKey, timestamp_ms: int, offset_range: range
) -> int:
    with closing(clients.create_consumer(settings)) as consumer:
        return find_offset_for_time(consumer, partition_key, timestamp_ms, offset_range)


def _compute_checksum(record: Message) -> int:
    return xxhash.xxh3_64_intdigest(msgspec.msgpack.encode([record.key(), record.value()]))
