"""Read-only replication of a stage instance from its changelog and inbox."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import TypeVar

from confluent_kafka import Message

from ripieno.kafka.checkpoints import remote, snapshots
from ripieno.kafka.client import clients
from ripieno.kafka.client.partitions import PartitionAdmin, read_records
from ripieno.kafka.client.topics import TopicNames
from ripieno.kafka.intake import log
from ripieno.kafka.stage.join import BlockJoiner, JoinedBlock, list_senders
from ripieno.pipeline import formats
from ripieno.pipeline.blocks import codec
from ripieno.pipeline.stages.stage import PauseCallback, Stage, StageOutput
from ripieno.pipeline.topology import Role
from ripieno.settings import Settings

T = TypeVar("T")

_MAX_ATTEMPTS = 5


class OffsetOutOfRangeError(clients.KafkaUnreachableError):
    """The instance has deleted inbox records that the replica had not read. Reload from a newer snapshot."""


class Replica:
    """A read-only copy of one instance of `role`.

    The constructor blocks while it restores the newest usable snapshot into `stage`. It raises
    `OffsetOutOfRangeError` if a concurrent checkpoint deleted the records that follow, and `DataLossError` if
    they are missing for another reason.
    """

    def __init__(
        self, settings: Settings, role: Role, roles: Sequence[Role], instance: int, stage: Stage
    ) -> None:
        names, partition_admin = TopicNames(settings.app), PartitionAdmin(settings)
        self.stage, self.inbox_partition = stage, (names.get_inbox_topic(role), instance)
        self.last_block, offset = -1, 0
        changelog_partition = names.get_changelog_topic(role), instance
        changelog_offsets = partition_admin.get_offset_range(*changelog_partition)
        for manifest_offset, manifest in remote.iter_manifests(
            settings, changelog_partition, changelog_offsets
        ):
            if manifest.resume_offset < partition_admin.get_offset_range(*self.inbox_partition).start:
                continue  # An obsolete snapshot from a zombie writer.
            try:
                arrays = remote.load_snapshot(settings, changelog_partition, manifest_offset, manifest)
            except snapshots.CorruptSnapshotError:
                continue
            stage.restore(formats.upgrade_state(role.name, arrays, manifest.format))
            self.last_block, offset = manifest.barrier, manifest.resume_offset
            break
        self.joiner = BlockJoiner(list_senders(role, roles), self.last_block, offset)
        inbox_offsets = partition_admin.get_offset_range(*self.inbox_partition)
        if not inbox_offsets.start <= offset <= inbox_offsets.stop:
            if partition_admin.get_offset_range(*changelog_partition) != changelog_offsets:
                raise self._make_offset_error()
            raise clients.DataLossError(
                f"{changelog_partition[0]} has no snapshot whose resume offset is in "
                f"{self.inbox_partition[0]}."
            )
        self.catch_up_offset = inbox_offsets.stop

    def add_record(self, record: Message) -> None:
        """Add the next inbox record, or raise `OffsetOutOfRangeError` if it has an unexpected offset."""
        if record.offset() != self.joiner.next_offset:
            raise self._make_offset_error()
        self.joiner.add_record(log.decode_envelope(record.key() or b"\0"), record.value() or b"")

    def replay_blocks(
        self, pause: PauseCallback = None, until_block: float = float("inf")
    ) -> Iterator[tuple[JoinedBlock, StageOutput]]:
        """Process the complete blocks up to number `until_block`, and yield each with the stage's output.

        The stage calls `pause` at points where its state can be read.
        """
        while self.last_block < until_block and (joined_block := self.joiner.pop_block()):
            output = self.stage.step([codec.decode_block(block) for block in joined_block.blocks], pause)
            self.last_block = joined_block.envelope.block_number
            yield joined_block, output

    def _make_offset_error(self) -> OffsetOutOfRangeError:
        return OffsetOutOfRangeError(
            f"{self.inbox_partition[0]} no longer contains offset {self.joiner.next_offset}."
        )


def fetch_inboxes(settings: Settings, replicas: Sequence[Replica]) -> None:
    """Buffer all current inbox records in `replicas`, or raise `OffsetOutOfRangeError`.

    Call this before replaying any block, since a running app deletes inbox records concurrently.
    """
    replicas_by_inbox = {replica.inbox_partition: replica for replica in replicas}
    end_offsets = PartitionAdmin(settings).get_end_offsets(replicas_by_inbox)
    offset_ranges = {
        inbox: range(replica.joiner.next_offset, end_offsets[inbox])
        for inbox, replica in replicas_by_inbox.items()
    }
    for record in read_records(settings, offset_ranges):
        replicas_by_inbox[record.topic() or "", record.partition() or 0].add_record(record)
    if any(replica.joiner.next_offset < end_offsets[inbox] for inbox, replica in replicas_by_inbox.items()):
        raise OffsetOutOfRangeError("A concurrent checkpoint deleted inbox records before they were read.")


def retry_on_offset_out_of_range(operation: Callable[[], T]) -> T:
    """Return `operation()`, with up to `_MAX_ATTEMPTS` attempts if it raises `OffsetOutOfRangeError`."""
    for _ in range(_MAX_ATTEMPTS - 1):
        with suppress(OffsetOutOfRangeError):
            return operation()
    return operation()
