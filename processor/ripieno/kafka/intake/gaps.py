"""Detection of input gaps: records that Kafka lost before intake consumed them.

A gap may have contained a `forget`, so an operator must accept it before intake resumes the partition.
"""

import msgspec
import xxhash

from ripieno.kafka.client.partitions import PartitionKey
from ripieno.kafka.client.topics import NULL_TOPIC_ID, is_compatible_topic_id
from ripieno.kafka.intake.log import IntakeState
from ripieno.pipeline.serving.status import GapCause


class InputGap(msgspec.Struct, frozen=True):
    """A loss of unconsumed records in one input topic."""

    topic: str
    cause: GapCause
    id: str
    """Hash of the topic ids and offsets, so that an acceptance does not apply to a later gap."""


class GapDetector:
    """Compares the topic ids and offsets in intake's `state` with those of the input topics.

    `topic_ids` has the current id of each input topic, or None if it is missing. `offset_ranges` has the
    current offsets of each partition.
    """

    def __init__(
        self, state: IntakeState, topic_ids: dict[str, str | None], offset_ranges: dict[PartitionKey, range]
    ) -> None:
        self._state, self._offset_ranges = state, offset_ranges
        self._blocked_partitions: dict[InputGap, list[PartitionKey]] = {}
        for topic, current_id in topic_ids.items():
            stored_id, next_offsets = state.topic_ids.get(topic), state.input_offsets.get(topic, {})
            partition_keys = [partition_key for partition_key in offset_ranges if partition_key[0] == topic]
            cause: GapCause
            if current_id is None:
                cause = "missing"
            elif is_compatible_topic_id(stored_id, current_id):
                cause = "dropped"
            else:
                cause = "recreated"
            if cause == "dropped":
                partition_keys = [
                    partition_key
                    for partition_key in partition_keys
                    if not _is_in_range(next_offsets.get(partition_key[1]), offset_ranges[partition_key])
                ]
            if stored_id and (partition_keys or current_id is None):
                positions = [(partition, next_offsets.get(partition)) for _, partition in partition_keys]
                gap_id = xxhash.xxh3_64_hexdigest(msgspec.msgpack.encode([stored_id, current_id, positions]))
                self._blocked_partitions[InputGap(topic, cause, gap_id)] = partition_keys

    def get_open_gaps(self) -> list[InputGap]:
        return list(self._blocked_partitions)

    def get_blocked_partitions(self) -> set[PartitionKey]:
        """Return the partitions that must not be consumed until their gap is accepted."""
        return {
            partition_key
            for partition_keys in self._blocked_partitions.values()
            for partition_key in partition_keys
        }

    def accept_gap(self, gap: InputGap) -> None:
        """Update intake's state so that the next `InputReader` resumes after `gap`."""
        next_offsets = self._state.input_offsets.setdefault(gap.topic, {})
        if gap.cause == "recreated":
            del self._state.topic_ids[gap.topic]
            next_offsets.clear()
        for partition_key in self._blocked_partitions[gap]:
            # An unclean leader election truncates the partition, whose remaining records were already
            # consumed. Without topic ids, a recreated topic looks the same and is far more common.
            if (
                next_offsets.pop(partition_key[1], 0) > self._offset_ranges[partition_key].stop
                and self._state.topic_ids.get(gap.topic) != NULL_TOPIC_ID
            ):
                next_offsets[partition_key[1]] = self._offset_ranges[partition_key].stop


def _is_in_range(offset: int | None, offset_range: range) -> bool:
    return offset is None or offset_range.start <= offset <= offset_range.stop
