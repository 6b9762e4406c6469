"""A running stage instance: inbox processing, output and checkpoints."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ripieno.kafka.checkpoints.checkpointer import ChangelogContext, Checkpointer, SnapshotStore
from ripieno.kafka.client import clients
from ripieno.kafka.client.topics import TopicNames
from ripieno.kafka.health.heartbeats import HeartbeatSender
from ripieno.kafka.intake import erasures, log
from ripieno.kafka.stage.join import BlockJoiner, JoinedBlock, list_senders
from ripieno.kafka.stage.publisher import Publisher
from ripieno.kafka.stage.stage_thread import StageThread
from ripieno.pipeline.blocks import codec
from ripieno.pipeline.stages.stage import StageOutput
from ripieno.pipeline.topology import INTAKE, RANKER, Role
from ripieno.settings import Settings

logger = logging.getLogger("ripieno")


@dataclass(frozen=True)
class WorkerContext:
    """Settings, clients and counters shared by the instances of one worker."""

    settings: Settings
    role: Role
    roles: Sequence[Role]
    sender: clients.Sender
    changelog: ChangelogContext
    counters: Counter[str]

    def get_downstream_partitions(self) -> list[tuple[str, int]]:
        """Return the (topic, partition) of every inbox that receives this role's blocks."""
        names = TopicNames(self.settings.app)
        downstream_roles = [role for role in self.roles if self.role.name in role.upstream_roles]
        return [
            (names.get_inbox_topic(role), partition)
            for role in downstream_roles
            for partition in range(role.instance_count)
        ]


class StageInstance:
    """One instance of a role, which processes inbox partition `index` on a dedicated thread.

    The constructor blocks while it restores the newest snapshot in `store`. It raises `DataLossError` if the
    inbox no longer has the records that follow that snapshot.
    """

    def __init__(self, context: WorkerContext, index: int, store: SnapshotStore) -> None:
        self._context, self.index = context, index
        settings, role = context.settings, context.role
        self._downstream_partitions = context.get_downstream_partitions()
        self._checkpointer = Checkpointer(context.changelog, store, index)
        self.heartbeat_sender = HeartbeatSender(
            settings, context.sender, role.name, index, role.instance_count
        )
        self.stage = role.create_stage(index)
        self.last_block, offset = -1, 0
        if snapshot := self._checkpointer.load_snapshot():
            manifest, arrays = snapshot
            self.last_block, offset = manifest.barrier, manifest.resume_offset
            self.heartbeat_sender.heartbeat.state_bytes = sum(
                array.nbytes for array in arrays.values() if array is not None
            )
            self.stage.restore(arrays)
        inbox_offsets = context.changelog.partition_admin.get_offset_range(
            context.changelog.inbox_topic, index
        )
        if not inbox_offsets.start <= offset <= inbox_offsets.stop:
            raise clients.DataLossError(
                f"{role.name} {index} cannot recover: {context.changelog.inbox_topic} does not contain "
                f"offset {offset}, and {context.changelog.topic} has no later snapshot."
            )
        if (
            snapshot
            and offset < inbox_offsets.stop
            and manifest.platform_fingerprint != context.changelog.platform_fingerprint
        ):
            logger.info(
                "%s %d has a snapshot from %s. Replayed output may differ from the original.",
                role.name,
                index,
                manifest.platform_fingerprint or "an earlier release",
            )
        self._last_saved_block, self._resume_offset = self.last_block, offset
        self.joiner = BlockJoiner(list_senders(role, context.roles), self.last_block, offset)
        self._catch_up_offset = inbox_offsets.stop
        self.is_recovered = offset == inbox_offsets.stop
        """Whether replay has reached the inbox's end offset as of startup. Until then the state is stale."""
        self._publisher = Publisher(settings, role, index) if role.output_topic else None
        self._thread = StageThread(self.stage, f"{role.name}-{index}")
        self.read = self._thread.read
        self.is_stopping = False

    @property
    def is_busy(self) -> bool:
        return self._thread.is_busy

    async def process_record(self, offset: int, key: bytes, value: bytes) -> None:
        """Add the inbox record at `offset`, and process every block that it completes.

        An offset that was already consumed is ignored. An offset gap raises `RestartRequiredError`.
        """
        if offset < self.joiner.next_offset:
            return
        if offset > self.joiner.next_offset:
            raise clients.RestartRequiredError(
                f"Gap in the inbox: expected offset {self.joiner.next_offset}, got {offset}."
            )
        self.joiner.add_record(log.decode_envelope(key), value)
        while not self.is_stopping and (joined_block := self.joiner.pop_block()):
            await self._thread.run_step(self._process_block, joined_block)
        self.is_recovered = self.joiner.next_offset >= self._catch_up_offset
        if self._context.role.name == RANKER and self.last_block != self.heartbeat_sender.heartbeat.block:
            # Intake's backpressure depends on the rankers' heartbeats.
            self.send_heartbeat(force=True)

    def send_heartbeat(self, force: bool = False) -> None:
        self.heartbeat_sender.send_heartbeat(
            self.last_block, "running" if self.is_recovered else "recovering", force
        )

    def raise_if_failed(self) -> None:
        """Raise the error of a failed background checkpoint or transaction, if any."""
        self._checkpointer.raise_if_failed()
        if self._publisher:
            self._publisher.raise_if_failed()

    def describe_backlog(self) -> str | None:
        """Return a description of the unpublished output for the watchdog, or None."""
        return self._publisher.describe_backlog() if self._publisher else None

    def flush(self) -> None:
        """Block until the current step has finished and Kafka has acknowledged its output and checkpoint."""
        self._thread.wait_for_step()
        self._flush_outputs()
        self._checkpointer.flush()

    def save_final_checkpoint(self) -> None:
        """Checkpoint the current state, so that the next owner of the partition replays nothing.

        A replay on another CPU type or release could produce different floating-point results.
        """
        self.flush()
        if self.last_block > self._last_saved_block:
            self._save_checkpoint(self.last_block)
            self._checkpointer.flush()

    def close(self) -> None:
        self._thread.close()
        if self._publisher:
            self._publisher.close()

    def _process_block(self, joined_block: JoinedBlock) -> None:
        """Step the stage, send its output, and checkpoint at a barrier. Runs on the stage thread."""
        context, envelope = self._context, joined_block.envelope
        block_number = envelope.block_number
        event_count = envelope.event_count
        is_barrier = envelope.is_barrier
        inputs = [codec.decode_block(block) for block in joined_block.blocks]
        output = self.stage.step(inputs, self._thread.serve_reads)
        with self._thread.allow_concurrent_reads():
            output_envelope = log.Envelope(
                block_number, event_count, is_barrier, context.role.name, self.index
            )
            self._send_output(output_envelope, output)
        self._resume_offset = joined_block.resume_offset
        if is_barrier:
            self._save_checkpoint(block_number)
        self.last_block = block_number
        context.counters.update(blocks=1, events=event_count)

    def _send_output(self, envelope: log.Envelope, output: StageOutput) -> None:
        if self._downstream_partitions:
            for key, value in log.encode_records(envelope, codec.encode_block(output.block)):
                for topic, partition in self._downstream_partitions:
                    self._context.sender.send(topic, key, value, partition=partition)
        if self._publisher:
            erasure_records = (
                erasures.encode_erasures(output.block.parts)
                if INTAKE in self._context.role.upstream_roles
                else ()
            )
            # Blocks are this large only when the pipeline lags.
            is_lagging = envelope.event_count > codec.MAX_ENTRIES // 2
            self._publisher.publish_block(envelope.block_number, output.messages, erasure_records, is_lagging)

    def _save_checkpoint(self, block_number: int) -> None:
        arrays = self.stage.snapshot()
        self.heartbeat_sender.heartbeat.state_bytes = sum(array.nbytes for array in arrays.values())
        with self._thread.allow_concurrent_reads():
            self._checkpointer.save_snapshot(arrays, block_number, self._resume_offset, self._flush_outputs)
        self._last_saved_block = block_number

    def _flush_outputs(self) -> None:
        self._context.sender.flush()
        if self._publisher:
            self._publisher.flush()
