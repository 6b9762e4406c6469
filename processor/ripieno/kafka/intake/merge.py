"""K-way merge of input partitions by timestamp."""

import heapq
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from ripieno.pipeline.blocks.entries import Entry, InputEvent

LOOKAHEAD_RECORDS = 3
"""Number of records that determine a partition's sort key, so that one outlier timestamp cannot."""
IMPORT_WINDOW_MS = 10 * 60_000
"""Records of one topic whose record timestamps differ by at most this are assumed to be of one import."""


class InputRecord(NamedTuple):
    """A decoded input record. Times are in Unix milliseconds, and `size` is in bytes."""

    timestamp: int
    """The result of `find_merge_time`."""
    record_ms: int
    """The Kafka record's timestamp."""
    offset: int
    size: int
    entries: list[Entry]
    rejection: Any = None
    """The `RejectedRecord` for the dead-letter topic, if the record is invalid."""


def find_merge_time(entries: list[Entry], record_ms: int) -> int:
    """Return the first event time in `entries` that is not the default, `record_ms`, or else `record_ms`."""
    for entry in entries:
        if type(entry) is InputEvent and entry.ts != record_ms:
            return entry.ts
    return record_ms


@dataclass(eq=False)
class SourceQueue:
    """The buffered records of one input partition.

    A record is timed if it has an event time of its own. An untimed record, such as an alias, is merged at
    its record timestamp or with the next timed record, whichever is earlier: in imported history, the record
    timestamp is the time of the import.
    """

    topic: str
    partition: int
    has_priority: bool = False
    """True for item and user metadata, which is merged before events."""
    has_backlog: bool = True
    """Whether the partition has records that have not been fetched yet."""
    is_full: bool = False
    """Whether the partition is paused, since its buffer has no capacity for more lookahead."""
    settled_offset: int = 0
    """Records below this offset wait for no lookahead: the backlog that they arrived with is fetched."""
    records: deque[InputRecord] = field(default_factory=deque, init=False)
    timed_records: deque[InputRecord] = field(default_factory=deque, init=False)
    """The timed subsequence of `records`."""
    last_timed_record: InputRecord | None = field(default=None, init=False)
    """The timed record that was dequeued last."""

    @property
    def needs_fetch(self) -> bool:
        if not self.has_backlog or len(self.timed_records) >= LOOKAHEAD_RECORDS:
            return False
        return len(self.records) < LOOKAHEAD_RECORDS or not (
            self.has_priority or self.is_full or self.records[0].offset < self.settled_offset
        )

    def enqueue_record(self, record: InputRecord) -> None:
        self.records.append(record)
        if record.timestamp != record.record_ms:
            self.timed_records.append(record)

    def dequeue_record(self) -> None:
        record = self.records.popleft()
        if record.timestamp != record.record_ms:
            self.last_timed_record = self.timed_records.popleft()

    def get_sort_key(self, reference_records: Iterable[InputRecord]) -> tuple[bool, int]:
        """Return (not `has_priority`, the time at which the first record is merged).

        If untimed records fill the buffer, the next timed record is unknown. Those of `reference_records`,
        timed records of this topic, that were written within `IMPORT_WINDOW_MS` are then used instead.
        """
        timestamp = _get_head_timestamp(self.records)
        if self.timed_records:
            if len(self.timed_records) < len(self.records):
                timestamp = min(timestamp, _get_head_timestamp(self.timed_records))
        elif self.is_full and self.has_backlog:
            for reference in reference_records:
                if abs(reference.record_ms - self.records[0].record_ms) <= IMPORT_WINDOW_MS:
                    timestamp = min(timestamp, reference.timestamp)
        return not self.has_priority, timestamp


def _get_head_timestamp(records: deque[InputRecord]) -> int:
    """Return the timestamp of the first of `records`, or the minimum of the next two if it exceeds both."""
    timestamp = records[0].timestamp
    if len(records) == 1:
        return timestamp
    second, third = records[1].timestamp, records[min(LOOKAHEAD_RECORDS, len(records)) - 1].timestamp
    return min(second, third) if timestamp > second and timestamp > third else timestamp


S = TypeVar("S", bound=SourceQueue)


def merge_by_time(sources: Iterable[S]) -> Iterator[tuple[S, InputRecord]]:
    """Yield (source, record) in timestamp order, preserving each partition's own order.

    The merge stops when a source needs a fetch. A record is dequeued only when the next one is requested, so
    the record at which the caller stops stays queued.
    """
    sources = list(sources)
    if any(source.needs_fetch for source in sources):
        return
    references_by_topic: dict[str, list[InputRecord]] = {source.topic: [] for source in sources}
    for source in sources:
        if reference := source.timed_records[0] if source.timed_records else source.last_timed_record:
            references_by_topic[source.topic].append(reference)
    heap = [
        (source.get_sort_key(references_by_topic[source.topic]), index, source)
        for index, source in enumerate(sources)
        if source.records
    ]
    heapq.heapify(heap)
    while heap:
        _, index, source = heapq.heappop(heap)
        while True:
            yield source, source.records[0]
            source.dequeue_record()
            if source.needs_fetch:
                return
            if heap or not source.records:  # The last source needs no sort key.
                break
        if source.records:
            heapq.heappush(heap, (source.get_sort_key(references_by_topic[source.topic]), index, source))
