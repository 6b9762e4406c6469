"""Merging of input partitions by timestamp."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ripieno.kafka.intake.merge import IMPORT_WINDOW_MS, InputRecord, SourceQueue, merge_by_time

RECORD_MS = 1000


def make_source(timestamps, has_backlog=False, has_priority=False, record_times=None, **fields):
    """Return a queue in which a record is untimed if its timestamp equals its record time."""
    source = SourceQueue("t", 0, has_priority, has_backlog, **fields)
    for offset, timestamp in enumerate(timestamps):
        record_ms = record_times[offset] if record_times else RECORD_MS
        source.enqueue_record(InputRecord(timestamp, record_ms, offset, 1, []))
    return source


def make_untimed_source(timestamps, **fields):
    return make_source(timestamps, record_times=timestamps, **fields)


def merge_timestamps(*sources):
    return [record.timestamp for _, record in merge_by_time(sources)]


@given(st.lists(st.lists(st.integers(0, 50)).map(sorted), max_size=5))
def test_sorted_partitions_merge_in_timestamp_order(partitions):
    assert merge_timestamps(*map(make_source, partitions)) == sorted(
        timestamp for timestamps in partitions for timestamp in timestamps
    )


@given(st.lists(st.lists(st.integers(0, 50)), max_size=5))
def test_merge_preserves_partition_order(partitions):
    sources = [make_source(timestamps) for timestamps in partitions]
    merged = list(merge_by_time(sources))
    assert [
        [record.timestamp for origin, record in merged if origin is source] for source in sources
    ] == partitions


def test_merge_waits_for_backlog_but_not_idle_partition():
    assert merge_timestamps(make_source([1, 2]), make_source([], has_backlog=True)) == []
    assert merge_timestamps(make_source([1, 2]), make_source([])) == [1, 2]
    assert merge_timestamps(make_source([1, 3, 5, 7], has_backlog=True), make_source([2, 4, 6])) == [1, 2, 3]


def test_outlier_timestamp_does_not_reorder_other_records():
    for outlier in (10**15, -(10**15)):
        merged = merge_timestamps(make_source([1, 3, outlier, 7, 9, 11]), make_source([2, 4, 6, 8, 10]))
        merged.remove(outlier)
        assert merged == [1, 2, 3, 4, 6, 7, 8, 9, 10, 11]


@pytest.mark.parametrize("count", [1, 2, 100])
def test_untimed_records_merge_with_next_timed_record(count):
    untimed = [RECORD_MS] * count
    merged = merge_timestamps(make_source([*untimed, 2, *untimed, 5, *untimed]), make_source([1, 3, 4, 6]))
    assert merged == [1, *untimed, 2, 3, 4, *untimed, 5, 6, *untimed]


def test_outlier_timestamp_among_untimed_records_does_not_delay_partition():
    timestamps = [RECORD_MS, 900, RECORD_MS, RECORD_MS, 2, 4]
    assert merge_timestamps(make_source(timestamps), make_source([1, 3, 5]))[-4:] == [2, 3, 4, 5]


def test_untimed_partitions_merge_by_record_time_after_history():
    sources = make_untimed_source([11, 13]), make_untimed_source([12, 14]), make_source([1, 2])
    assert merge_timestamps(*sources) == [1, 2, 11, 12, 13, 14]


def test_untimed_records_wait_only_for_their_own_backlog():
    timestamps = [11, 12, 13, 14, 15]
    assert merge_timestamps(make_untimed_source(timestamps, has_backlog=True)) == []
    assert merge_timestamps(make_untimed_source(timestamps, has_backlog=True, settled_offset=2)) == [11, 12]


@pytest.mark.parametrize(("delay_ms", "is_import"), [(0, True), (IMPORT_WINDOW_MS + 1, False)])
def test_full_buffer_of_untimed_records_is_released_only_within_import(delay_ms, is_import):
    source = make_untimed_source([RECORD_MS + delay_ms] * 3, has_backlog=True, is_full=True)
    assert (merge_timestamps(source, make_source([1, 2])) == [RECORD_MS]) == is_import


def test_priority_partitions_merge_first():
    assert merge_timestamps(make_source([1, 2]), make_source([9], has_priority=True)) == [9, 1, 2]


def test_last_yielded_record_stays_queued():
    sources = [make_source([1, 3]), make_source([2])]
    assert next(record.timestamp for _, record in merge_by_time(sources) if record.timestamp > 1) == 2
    assert merge_timestamps(*sources) == [2, 3]
