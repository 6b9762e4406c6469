"""Consumption, decoding and merging of all partitions of the input topics."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

from confluent_kafka import KafkaError, KafkaException, Message, TopicPartition

from ripieno.errors import UserError
from ripieno.kafka.client import clients, topics
from ripieno.kafka.client.partitions import PartitionAdmin, PartitionKey, find_offset_for_time
from ripieno.kafka.intake import erasures
from ripieno.kafka.intake.gaps import GapDetector
from ripieno.kafka.intake.log import DeadLetter, IntakeState, Offsets
from ripieno.kafka.intake.merge import (
    LOOKAHEAD_RECORDS,
    InputRecord,
    SourceQueue,
    find_merge_time,
    merge_by_time,
)
from ripieno.pipeline.blocks.codec import MAX_ENTRIES, MAX_INPUT_BYTES
from ripieno.pipeline.blocks.entries import Entry, SkippedInput
from ripieno.pipeline.input import messages
from ripieno.settings import Settings

LINGER_SECONDS = 0.02
"""Time that one `consume` call waits for more records."""
STALL_TIMEOUT_SECONDS = 10.0
"""Time that the merge waits for a partition's backlog before treating the partition as idle."""
MAX_BUFFERED_RECORDS = 100_000
"""Buffer capacity, divided among the partitions. A partition that exceeds its share is paused."""
MAX_BUFFERED_BYTES = 128 << 20
MAX_DEAD_LETTER_BYTES = 900_000

_BUSY_LAYOUT_CHECK_SECONDS, _IDLE_LAYOUT_CHECK_SECONDS = 1.0, 5.0
_REGISTRY_RETRY_SECONDS = 0.5
_MAX_RESPONSE_BYTES = 2**31 - 1
_TRUNCATED_KEY_BYTES = 1000
_DEAD_LETTER_ENTRIES: list[Entry] = [SkippedInput("dead_letter")]


class RejectedRecord(NamedTuple):
    """An invalid input record, for the dead-letter topic."""

    dead_letter: DeadLetter
    key: bytes | None
    value: bytes | None
    size: int
    """Original size in bytes. Above `MAX_DEAD_LETTER_BYTES`, the key and value are truncated."""


def _make_rejected_record(
    dead_letter: DeadLetter, key: bytes | None, value: bytes | None, size: int
) -> RejectedRecord:
    if size > MAX_DEAD_LETTER_BYTES:
        key = key and key[:_TRUNCATED_KEY_BYTES]
        value = value and value[: MAX_DEAD_LETTER_BYTES - _TRUNCATED_KEY_BYTES]
    return RejectedRecord(dead_letter, key, value, size)


@dataclass(eq=False)
class _InputPartition(SourceQueue):
    """The buffered records and the consumer state of one input partition."""

    consumed_offset: int = 0
    """The offset after the last record returned by `read_batch`."""
    fetched_offset: int = 0
    idle_high_watermark: int | None = None
    """The high watermark at the last EOF or stall. An open transaction keeps it above `fetched_offset`."""
    stall_seconds: float = 0.0
    backlog_range: tuple[int, int] = (0, 0)
    """`fetched_offset` and the high watermark when `settled_offset` was last advanced."""

    def to_topic_partition(self, offset: int = -1) -> TopicPartition:
        return TopicPartition(self.topic, self.partition, offset)


def build_decoders(settings: Settings) -> dict[str, messages.Decoder]:
    """Return a decoder for each input topic, including those of the app named by `kafka.follows`."""
    decoders: dict[str, messages.Decoder] = {}
    for names in topics.list_source_apps(settings):
        decoders |= messages.build_decoders(settings.model_copy(update={"app": names.app}))
    return decoders


def get_metadata_topics(settings: Settings) -> set[str]:
    """Return the input topics that contain only item or user metadata."""
    app_topics = {
        topic for names in topics.list_source_apps(settings) for topic in (names.items, names.users)
    }
    return app_topics | settings.metadata_topics


def create_transcoder(settings: Settings) -> Callable[[bytes | None], bytes | None]:
    """Return a function that converts a mapped topic's keys and values to JSON.

    It is the identity unless `kafka.registry_url` is set.
    """
    if not settings.kafka.registry_url:
        return lambda value: value
    try:
        from ripieno.kafka.registry.registry import SchemaRegistry

        return SchemaRegistry(settings.kafka).to_json
    except ImportError:
        raise UserError("kafka.registry_url needs the registry extra: pip install '.[registry]'") from None


class InputTopicsChangedError(Exception):
    """The input topics' ids, partitions or valid offsets have changed. Create a new `InputReader`."""


class InputReader:
    """Consumes the input topics from the offsets in `state`, and merges their entries by event time.

    Partitions with an open gap are not consumed. The constructor adds new topics' ids to `state`.
    """

    def __init__(self, settings: Settings, state: IntakeState) -> None:
        self._settings, self._state = settings, state
        self._decoders, priority_topics = build_decoders(settings), get_metadata_topics(settings)
        self._keyed_topics = {mapping.topic for mapping in settings.inputs if mapping.kind != "events"}
        self._to_json = create_transcoder(settings)
        self._undecoded_messages: list[Message] = []
        self.registry_error: str | None = None
        """The schema registry error that is blocking the next record, if any."""
        self._admin, self._partition_admin = clients.create_admin_client(settings), PartitionAdmin(settings)
        self._layout, self._last_layout_check_time = self._load_initial_layout(), time.monotonic()
        offset_ranges = self._partition_admin.get_offset_ranges(topics.list_partition_keys(self._layout))
        topic_ids = {topic: topic_id for topic, (topic_id, _) in self._layout.items()}
        self.gaps = GapDetector(state, dict.fromkeys(self._decoders) | topic_ids, offset_ranges)
        state.topic_ids = state.topic_ids | {
            topic: topic_id
            for topic, topic_id in topic_ids.items()
            if state.topic_ids.get(topic) in (None, topics.NULL_TOPIC_ID)
        }
        self._blocked_offsets = {
            partition_key: offset_ranges[partition_key].start
            for partition_key in self.gaps.get_blocked_partitions()
        }
        self._consumer = clients.create_consumer(
            settings,
            {
                "group.id": topics.TopicNames(settings.app).input_group,
                "auto.offset.reset": "error",
                "enable.partition.eof": True,
                "receive.message.max.bytes": _MAX_RESPONSE_BYTES,
            },
        )
        self._partitions: dict[Any, _InputPartition] = {}
        for partition_key in offset_ranges:
            if partition_key in self._blocked_offsets:
                continue
            offset = self._resolve_start_offset(*partition_key, offset_ranges[partition_key])
            self._partitions[partition_key] = _InputPartition(
                *partition_key,
                partition_key[0] in priority_topics,
                consumed_offset=offset,
                fetched_offset=offset,
            )
        self._consumer.assign(
            [source.to_topic_partition(source.consumed_offset) for source in self._partitions.values()]
        )
        self._end_offsets_future: Future[dict[PartitionKey, int]] | None = None
        self._lag_executor, self._lag = ThreadPoolExecutor(1, "lag"), 0

    def close(self) -> None:
        self._consumer.close()
        self._lag_executor.shutdown(wait=False)

    def read_batch(self, require_full_block: bool) -> tuple[list[Entry], list[RejectedRecord]]:
        """Return the next block's entries and rejected records. Both may be empty, after a short wait.

        With `require_full_block`, return nothing until `MAX_ENTRIES` records are buffered.
        """
        partitions = self._partitions.values()
        is_buffer_low = self._count_buffered_records() < MAX_ENTRIES + LOOKAHEAD_RECORDS
        if is_buffer_low or any(partition.needs_fetch for partition in partitions):
            try:
                self._fetch_records()
                self.registry_error = None
            except clients.RegistryUnavailableError as error:
                self.registry_error = str(error)
                time.sleep(_REGISTRY_RETRY_SECONDS)
        if require_full_block and self._count_buffered_records() < MAX_ENTRIES:
            return [], []
        entries: list[Entry] = []
        rejections, size = [], 0
        for source, record in merge_by_time(partitions):
            size += record.size
            if entries and (len(entries) + len(record.entries) > MAX_ENTRIES or size > MAX_INPUT_BYTES):
                break
            entries += record.entries
            source.consumed_offset = record.offset + 1
            if record.rejection:
                rejections.append(record.rejection)
        return entries, rejections

    def get_offsets(self) -> Offsets:
        """Return the next offset of each partition. Topics that are no longer consumed keep their offsets."""
        offsets = {topic: dict(partitions) for topic, partitions in self._state.input_offsets.items()}
        for source in self._partitions.values():
            offsets.setdefault(source.topic, {})[source.partition] = self._get_next_offset(source)
        return offsets

    def commit_offsets(self) -> None:
        """Commit offsets so that standard tools show the consumer lag. Recovery uses the log's offsets."""
        if offsets := [
            source.to_topic_partition(self._get_next_offset(source)) for source in self._partitions.values()
        ]:
            self._consumer.commit(offsets=offsets, asynchronous=True)

    def get_lag(self) -> int:
        """Return the number of unconsumed records, without blocking.

        It uses the end offsets that an earlier call requested in the background.
        """
        if self._end_offsets_future is None or self._end_offsets_future.done():
            next_offsets = self._blocked_offsets | {
                partition_key: self._get_next_offset(source)
                for partition_key, source in self._partitions.items()
            }
            if self._end_offsets_future and not self._end_offsets_future.exception():
                self._lag = sum(
                    max(0, end_offset - next_offsets[partition_key])
                    for partition_key, end_offset in self._end_offsets_future.result().items()
                )
            self._end_offsets_future = self._lag_executor.submit(
                self._partition_admin.get_end_offsets, list(next_offsets)
            )
        return self._lag

    def _load_initial_layout(self) -> topics.TopicLayout:
        # Unlike `describe_topics`, listing the topics detects a broker that is still starting.
        partition_counts = topics.get_partition_counts(self._admin)
        if unknown_topics := [
            topic for topic in self._decoders if topic not in partition_counts | self._state.topic_ids
        ]:
            raise UserError(
                f"The input topic {unknown_topics[0]} does not exist, or access is not authorized. "
                "Create it, grant access, or correct its name in the settings."
            )
        layout = topics.get_topic_layout(self._admin, self._decoders, ignore_unauthorized=True)
        return {topic: layout[topic] for topic in self._decoders if topic in layout}

    def _check_layout_unchanged(self, interval_seconds: float) -> None:
        """Raise `InputTopicsChangedError` if the layout has changed, checking once per `interval_seconds`.

        A consumer would silently continue at its old offset in a recreated topic.
        """
        if time.monotonic() - self._last_layout_check_time > interval_seconds:
            if topics.get_topic_layout(self._admin, self._decoders, ignore_unauthorized=True) != self._layout:
                raise InputTopicsChangedError
            self._last_layout_check_time = time.monotonic()

    def _count_buffered_records(self) -> int:
        return sum(len(partition.records) for partition in self._partitions.values())

    @staticmethod
    def _get_next_offset(source: _InputPartition) -> int:
        # Skip trailing transaction markers, so that their expiry is not reported as a gap.
        return source.consumed_offset if source.records else source.fetched_offset

    def _resolve_start_offset(self, topic: str, partition: int, offset_range: range) -> int:
        """Return the logged offset, else the offset for the mappings' `since`, else the log start offset."""
        if partition in self._state.input_offsets.get(topic, {}):
            return self._state.input_offsets[topic][partition]
        start_times = [mapping.since_ms or 0 for mapping in self._settings.inputs if mapping.topic == topic]
        if not (since_ms := min(start_times, default=0)):
            return offset_range.start
        return find_offset_for_time(
            self._consumer, (topic, partition), max(0, since_ms - messages.MAX_CLOCK_LEAD_MS), offset_range
        )

    def _fetch_records(self) -> None:
        """Consume and decode one batch into the partition buffers.

        On `RegistryUnavailableError`, the undecoded messages are retained for the next call.
        """
        start_time, partitions, decoders = time.monotonic(), self._partitions, self._decoders
        batch = self._undecoded_messages or self._consumer.consume(MAX_ENTRIES, LINGER_SECONDS)
        self._undecoded_messages = []
        elapsed_seconds, now_ms = time.monotonic() - start_time, time.time_ns() // 1_000_000
        self._check_layout_unchanged(_BUSY_LAYOUT_CHECK_SECONDS if batch else _IDLE_LAYOUT_CHECK_SECONDS)
        for index, message in enumerate(batch):
            if message.error():
                self._handle_consumer_error(message)
                continue
            source = partitions[message.topic(), message.partition()]
            key, value, offset = message.key(), message.value(), message.offset() or 0
            previous_offset = source.fetched_offset
            source.fetched_offset, source.stall_seconds = offset + 1, 0
            if value is None and erasures.is_erasure_tombstone(message):
                continue
            timestamp_ms, size, rejection = message.timestamp()[1], len(key or b"") + len(value or b""), None
            # The producer sets the record timestamp, and its clock may be ahead.
            timestamp_ms = timestamp_ms if 0 <= timestamp_ms < now_ms else now_ms
            try:
                if type(decode := decoders[source.topic]) is messages.MappedTopicDecoder:
                    entries = decode(
                        *self._transcode_record(source.topic, key, value), timestamp_ms, message.headers()
                    )
                else:
                    entries = decode(key, value, timestamp_ms)
            except clients.RegistryUnavailableError:
                source.fetched_offset, self._undecoded_messages = previous_offset, batch[index:]
                raise
            except messages.InvalidMessageError as error:
                dead_letter = DeadLetter(error.reason, source.topic, source.partition, offset)
                entries = _DEAD_LETTER_ENTRIES
                rejection = _make_rejected_record(dead_letter, key, value, size)
            # A schema-encoded message can expand greatly when decoded.
            if len(entries) > 1 or (value and not value[0]):
                size = messages.count_input_bytes(entries)
            merge_ms = find_merge_time(entries, timestamp_ms)
            source.enqueue_record(InputRecord(merge_ms, timestamp_ms, offset, size, entries, rejection))
        for source in partitions.values():
            self._update_flow_control(source, elapsed_seconds)

    def _transcode_record(
        self, topic: str, key: bytes | None, value: bytes | None
    ) -> tuple[bytes | None, bytes | None]:
        """Return `key` and `value` as JSON.

        Only metadata topics have their key transcoded, since it may contain the id. An invalid key is
        dropped, unless the record is a tombstone.
        """
        if topic in self._keyed_topics:
            try:
                key = self._to_json(key)
            except messages.InvalidMessageError:
                if value is None:
                    raise
                key = None
        return key, self._to_json(value)

    def _update_flow_control(self, source: _InputPartition, elapsed_seconds: float) -> None:
        """Update `source.has_backlog`, and pause or resume the partition according to its buffer usage."""
        high_watermark = self._get_high_watermark(source)
        source.stall_seconds = source.stall_seconds + elapsed_seconds if source.needs_fetch else 0
        if source.stall_seconds > STALL_TIMEOUT_SECONDS:
            source.idle_high_watermark = high_watermark
        is_watermark_unknown = high_watermark < 0 and source.idle_high_watermark is None
        source.has_backlog = (
            is_watermark_unknown
            or max(source.fetched_offset, source.idle_high_watermark or 0) < high_watermark
        )
        # Under continuous traffic `has_backlog` may stay true, so lookahead ends at an earlier watermark.
        if source.fetched_offset >= source.backlog_range[1]:
            source.settled_offset = source.backlog_range[0]
            source.backlog_range = source.fetched_offset, high_watermark

        # A partition that is far ahead in event time must not exhaust memory while the others catch up.
        buffered_count, partition_count = len(source.records), len(self._partitions)
        record_bytes = source.records[-1].size if buffered_count else 0
        fill_ratio = max(
            buffered_count / max(MAX_BUFFERED_RECORDS / partition_count, 2 * MAX_ENTRIES),
            buffered_count * record_bytes * partition_count / MAX_BUFFERED_BYTES,
        )
        if not source.is_full and fill_ratio > 1 and buffered_count >= LOOKAHEAD_RECORDS:
            self._consumer.pause([source.to_topic_partition()])
            source.is_full = True
        elif source.is_full and (fill_ratio < 0.5 or source.needs_fetch):
            self._consumer.resume([source.to_topic_partition()])
            source.is_full = False

    def _get_high_watermark(self, source: _InputPartition) -> int:
        return self._consumer.get_watermark_offsets(source.to_topic_partition(), cached=True)[1]

    def _handle_consumer_error(self, message: Message) -> None:
        error, source = message.error(), self._partitions.get((message.topic(), message.partition()))
        assert error is not None
        if source and error.code() == KafkaError._PARTITION_EOF:
            source.fetched_offset = max(source.fetched_offset, message.offset() or 0)
            source.idle_high_watermark = self._get_high_watermark(source)
        elif source and error.code() == KafkaError._AUTO_OFFSET_RESET:
            raise InputTopicsChangedError
        elif clients.is_permanent_error(error):
            raise UserError(f"Cannot read {message.topic() or 'the input'}: {error.str()}")
        elif error.fatal():
            raise KafkaException(error)
