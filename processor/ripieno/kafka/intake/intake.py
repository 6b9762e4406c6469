"""The intake role: an elected leader that consumes the input topics and is the log's only writer."""

import logging
import math
import threading
import time
from collections import Counter
from contextlib import closing, suppress
from itertools import islice

import msgspec
from confluent_kafka import Consumer, KafkaError, KafkaException, Message, TopicPartition

from ripieno.errors import UserError
from ripieno.kafka.checkpoints.snapshots import RETAINED_SNAPSHOT_COUNT
from ripieno.kafka.client import clients, topics
from ripieno.kafka.client.topics import TopicNames
from ripieno.kafka.health.heartbeats import HeartbeatSender
from ripieno.kafka.health.status_monitor import StatusMonitor
from ripieno.kafka.intake import erasures, log, logged_settings, segment_roller
from ripieno.kafka.intake.inputs import (
    MAX_DEAD_LETTER_BYTES,
    InputReader,
    InputTopicsChangedError,
    RejectedRecord,
)
from ripieno.kafka.intake.log import Envelope, IntakeState
from ripieno.pipeline.blocks import codec
from ripieno.pipeline.blocks.entries import Entry, EventBatch, MembersUpdate, PlacementsUpdate, RulesUpdate
from ripieno.pipeline.blocks.packing import pack_entries
from ripieno.pipeline.serving.status import format_gap_message
from ripieno.pipeline.topology import INTAKE
from ripieno.settings import Settings
from ripieno_common.protocol.topics import build_input_topics

MAX_IN_FLIGHT_BLOCKS = 64
"""Number of blocks by which the log may lead the slowest ranker before backpressure applies."""
BUSY_IN_FLIGHT_BLOCKS = 2
"""In-flight block count from which intake waits for full blocks, so that block size grows with load."""
MAX_LINGER_SECONDS = 1.0
"""Maximum wait for a full block."""
BLOCK_OVERHEAD_EVENTS = 25
"""Fixed cost of replaying one block, expressed in events."""
STALL_TIMEOUT_SECONDS = 60.0
"""Time without progress after which a Kafka client is considered hung and is replaced."""
CHECKPOINT_SCALE_BYTES = 100e6
"""State size above which the checkpoint intervals grow in proportion to the size."""
MAX_RECENT_DEAD_LETTERS = 10

# One more than the retained snapshots, since an inbox's records are deleted only up to the offset at which
# its senders' blocks begin to interleave.
_IDLE_BARRIER_COUNT = RETAINED_SNAPSHOT_COUNT + 1
_BACKPRESSURE_WAIT_SECONDS = 0.01
_READINESS_TIMEOUT_SECONDS = 2.0
_REPORT_INTERVAL_SECONDS = 1.0

logger = logging.getLogger("ripieno")


class LeaderElection:
    """Leader election by consumer group: the member that is assigned the log's only partition leads.

    The log stays consistent even with two simultaneous leaders, because `LogWriter` detects fencing.
    """

    def __init__(self, settings: Settings) -> None:
        names, session_ms = TopicNames(settings.app), int(settings.kafka.session_seconds * 1000)
        self._consumer = clients.create_consumer(
            settings,
            {
                "group.id": names.add_prefix(INTAKE),
                "session.timeout.ms": session_ms,
                "heartbeat.interval.ms": session_ms // 8,
                "topic.metadata.refresh.interval.ms": session_ms,
                "max.poll.interval.ms": max(session_ms, 60_000),
            },
        )
        self._is_leader = False
        self._consumer.subscribe([names.log], on_assign=self._on_assign, on_revoke=self._on_revoke)

    def poll_leadership(self, timeout_seconds: float = 0) -> bool:
        """Poll the group for up to `timeout_seconds`, and return whether this worker is the leader."""
        message = self._consumer.poll(timeout_seconds)
        if message and (error := message.error()) and clients.is_permanent_error(error):
            with clients.translate_kafka_errors("join intake's consumer group"):
                raise KafkaException(error)
        return self._is_leader

    def close(self) -> None:
        self._consumer.close()

    def _on_assign(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        consumer.assign([])
        self._is_leader = bool(partitions)
        if not partitions:
            logger.info("This intake worker is on standby.")

    def _on_revoke(self, *_: object) -> None:
        self._is_leader = False


class LogWriter:
    """Appends blocks to the log, resuming from the intake state in its last block.

    `is_fenced` becomes true if a block is written at an unexpected offset, as when another writer is active.
    """

    def __init__(self, settings: Settings, sender: clients.Sender) -> None:
        self._sender, self._names = sender, TopicNames(settings.app)
        last_envelope, end_offset = log.read_log_end(settings)
        log.check_immutable_settings(settings, last_envelope)
        self.last_block = last_envelope.block_number if last_envelope else -1
        self.state = (
            last_envelope.intake
            if last_envelope and last_envelope.intake
            else IntakeState(0, log.get_immutable_settings(settings))
        )
        self.state.offset = end_offset - 1
        self.settings, self._settings_to_log = logged_settings.merge_settings(settings, self.state)
        self.is_fenced = False
        self.last_write_time = self._last_barrier_time = time.monotonic()
        self._pending_barrier_count = _IDLE_BARRIER_COUNT

    def append_settings_updates(self, input_offsets: log.Offsets) -> None:
        """Append a block if the logged settings have changed, with any member, rule or placement updates."""
        settings, state, entries = self.settings, self.state, list[Entry]()
        if state.members != settings.model.members:
            entries.append(MembersUpdate(settings.model.members))
        if state.rules != (rules := settings.rules.model_dump(mode="json")):
            entries.append(RulesUpdate.from_rules(settings.rules))
        # Compare as strings, since variant order is significant and dict equality ignores it.
        if str((state.settings or {}).get("placements")) != str(self._settings_to_log.get("placements")):
            entries.append(PlacementsUpdate.from_placements(settings.placements))
        if entries or state.settings != self._settings_to_log:
            state.members, state.rules, state.settings = settings.model.members, rules, self._settings_to_log
            self.append_block(entries, input_offsets, is_barrier=False)

    def load_erasures(self, input_offsets: log.Offsets) -> None:
        """Append the stored erasures of each source app to the log, once per app and before its input.

        Later erasures reach the log as `forget` messages.
        """
        for names in topics.list_source_apps(self.settings):
            if names.erasures not in self.state.loaded_erasure_topics:
                stored_erasures = erasures.read_erasures(self.settings, names.erasures)
                while batch := list[Entry](islice(stored_erasures, codec.MAX_ENTRIES)):
                    self.append_block(batch, input_offsets, is_barrier=False)
                self.state.loaded_erasure_topics = [*self.state.loaded_erasure_topics, names.erasures]

    def is_barrier_due(self, state_bytes: int) -> bool:
        """Return whether a checkpoint barrier is due, given the largest stage's size `state_bytes`.

        The event limit bounds recovery time, and the time limit bounds how long erased data stays in
        snapshots. An idle app still gets occasional barriers, since Kafka deletes a segment only after a
        newer one exists.
        """
        kafka, scale = self.settings.kafka, max(1, state_bytes / CHECKPOINT_SCALE_BYTES)
        interval_seconds = kafka.checkpoint_seconds * scale
        if self._pending_barrier_count <= 0:
            interval_seconds = max(interval_seconds, segment_roller.ROLL_INTERVAL_SECONDS)
        elapsed_seconds = time.monotonic() - self._last_barrier_time
        return (
            self.state.events_since_barrier >= kafka.checkpoint_events * scale
            or elapsed_seconds >= interval_seconds
        )

    def send_dead_letters(self, rejections: list[RejectedRecord]) -> None:
        """Write `rejections` to the dead-letter topic, wait for delivery, and record them in the state."""
        for dead_letter, key, value, size in rejections:
            headers = {name: str(field) for name, field in msgspec.structs.asdict(dead_letter).items()}
            if size > MAX_DEAD_LETTER_BYTES:
                headers["cut_from_bytes"] = str(size)
            self._sender.send(self._names.dead_letters, key, value, headers=headers)
        # Flush first: once the log has advanced past a record, it is never consumed again.
        self._sender.flush()
        self.state.dead_letter_count += len(rejections)
        new_dead_letters = [rejection.dead_letter for rejection in rejections]
        recent_dead_letters = self.state.recent_dead_letters + new_dead_letters
        self.state.recent_dead_letters = recent_dead_letters[-MAX_RECENT_DEAD_LETTERS:]

    def append_block(self, entries: list[Entry], input_offsets: log.Offsets, is_barrier: bool) -> int:
        """Send `entries` as the next block, and return its event count, excluding impressions.

        `input_offsets` are the offsets to resume from after it. If `is_barrier`, every stage checkpoints.
        """
        parts = pack_entries(entries, self.settings.events)
        event_count = sum(part.impression.count(None) for part in parts if isinstance(part, EventBatch))
        state = self.state
        state.offset += 1
        state.input_offsets = input_offsets
        state.events_since_barrier = (
            0 if is_barrier else state.events_since_barrier + len(entries) + BLOCK_OVERHEAD_EVENTS
        )
        if entries:
            self._pending_barrier_count = _IDLE_BARRIER_COUNT
        if is_barrier:
            self._last_barrier_time = time.monotonic()
            self._pending_barrier_count -= 1
        self.last_block, self.last_write_time = self.last_block + 1, time.monotonic()
        expected_offset = state.offset

        def on_delivery(error: KafkaError | None, record: Message) -> None:
            if error:
                raise KafkaException(error)
            self.is_fenced |= record.offset() != expected_offset

        key = log.encode_envelope(Envelope(self.last_block, event_count, is_barrier, INTAKE, 0, state))
        value = codec.encode_block(codec.Block(self.last_block, list(parts)))
        self._sender.send(self._names.log, key, value, partition=0, on_delivery=on_delivery)
        return event_count


class Intake:
    """The intake worker, which stays on standby until it is elected and then writes input to the log."""

    def __init__(self, settings: Settings, monitor: StatusMonitor, counters: Counter[str]) -> None:
        self._settings, self._monitor, self._counters = settings, monitor, counters
        # A delivery timeout leaves no gap in the log: later blocks get the wrong offset and are invalid.
        properties = {
            "delivery.report.only.error": False,
            "message.timeout.ms": int(STALL_TIMEOUT_SECONDS * 1000),
        }
        self._sender = clients.Sender(settings, properties)
        self._last_active_time = self._leadership_start_time = self._last_report_time = -math.inf
        self._registry_error: str | None = None

    def is_ready(self) -> bool:
        """Return whether this worker is the leader and its loop has run recently."""
        return time.monotonic() - self._last_active_time < _READINESS_TIMEOUT_SECONDS

    def run(self, stop_event: threading.Event) -> None:
        """Block until `stop_event` is set, writing the log whenever this worker is the leader."""
        with closing(LeaderElection(self._settings)) as election:
            while not stop_event.is_set():
                if election.poll_leadership(0.1):
                    try:
                        self._run_as_leader(election, stop_event)
                    except clients.KafkaUnreachableError as error:
                        logger.warning("intake is waiting for Kafka. %s", error)
                        stop_event.wait(1)
                    self._sender.flush()

    def _run_as_leader(self, election: LeaderElection, stop_event: threading.Event) -> None:
        """Write blocks until shutdown, loss of leadership, fencing or a change in the input topics."""
        writer = LogWriter(self._settings, self._sender)
        settings = writer.settings
        _reconcile_input_topics(settings)
        with (
            closing(InputReader(settings, writer.state)) as reader,
            closing(segment_roller.SegmentRoller(settings)),
            suppress(InputTopicsChangedError),
        ):
            logger.info("intake is the leader from block %d.", writer.last_block + 1)
            writer.load_erasures(reader.get_offsets())
            writer.append_settings_updates(reader.get_offsets())
            heartbeat_sender = HeartbeatSender(settings, self._sender, INTAKE, 0, 1)
            heartbeat_sender.heartbeat.gaps = reader.gaps.get_open_gaps()
            for gap in heartbeat_sender.heartbeat.gaps:
                logger.error(format_gap_message(gap.topic, gap.cause))
            self._leadership_start_time = self._last_report_time = time.monotonic()
            while not stop_event.is_set() and not writer.is_fenced and election.poll_leadership():
                self._sender.raise_if_failed()
                in_flight_count = writer.last_block - self._monitor.get_finished_block()
                is_backpressured = in_flight_count >= MAX_IN_FLIGHT_BLOCKS
                if is_backpressured:
                    stop_event.wait(_BACKPRESSURE_WAIT_SECONDS)
                else:
                    self._write_next_block(writer, reader)
                self._apply_accepted_gaps(writer, reader)
                self._report_status(writer, reader, heartbeat_sender, is_backpressured)
            self._sender.flush()
            reader.commit_offsets()
            heartbeat_sender.send_heartbeat(writer.last_block, "down", force=True)
            if writer.is_fenced:
                logger.warning("intake was fenced by another log writer. Reloading the last block.")

    def _apply_accepted_gaps(self, writer: LogWriter, reader: InputReader) -> None:
        """Log any accepted gaps, then raise `InputTopicsChangedError` so that the reader is recreated."""
        if accepted_gaps := list(filter(self._monitor.is_gap_accepted, reader.gaps.get_open_gaps())):
            for gap in accepted_gaps:
                logger.warning("The gap in %s has been accepted.", gap.topic)
                reader.gaps.accept_gap(gap)
            writer.append_block([], reader.get_offsets(), is_barrier=False)
            raise InputTopicsChangedError

    def _report_status(
        self,
        writer: LogWriter,
        reader: InputReader,
        heartbeat_sender: HeartbeatSender,
        is_backpressured: bool,
    ) -> None:
        """Send a heartbeat, periodically commit offsets, and raise if a Kafka client appears hung."""
        heartbeat, now = heartbeat_sender.heartbeat, time.monotonic()
        self._last_active_time, is_stalled = now, bool(heartbeat.gaps or reader.registry_error)
        if reader.registry_error and reader.registry_error != self._registry_error:
            logger.warning("intake is waiting for the schema registry. %s", reader.registry_error)
        self._registry_error = reader.registry_error
        if now - self._last_report_time > _REPORT_INTERVAL_SECONDS:
            self._last_report_time, heartbeat.input_lag = now, reader.get_lag()
            reader.commit_offsets()
            heartbeat_age = min(now - self._leadership_start_time, self._monitor.get_intake_heartbeat_age())
            if heartbeat_age > STALL_TIMEOUT_SECONDS:
                raise clients.RestartRequiredError(
                    f"No intake heartbeat consumed from {TopicNames(self._settings.app).heartbeats} "
                    f"for {heartbeat_age:.0f} s (timeout {STALL_TIMEOUT_SECONDS:g} s)."
                )
            if (
                heartbeat.input_lag
                and not (is_backpressured or is_stalled)
                and now - writer.last_write_time > STALL_TIMEOUT_SECONDS
            ):
                raise clients.KafkaUnreachableError(
                    f"No input consumed for {now - writer.last_write_time:.0f} s despite a lag of "
                    f"{heartbeat.input_lag} records. Fetches are stalled, or a transaction is still open."
                )
        heartbeat.dead_letter_count = writer.state.dead_letter_count
        heartbeat.recent_dead_letters = writer.state.recent_dead_letters
        heartbeat_sender.send_heartbeat(
            writer.last_block, "stalled" if is_stalled else "waiting" if is_backpressured else "running"
        )

    def _write_next_block(self, writer: LogWriter, reader: InputReader) -> None:
        is_busy = writer.last_block - self._monitor.get_finished_block() >= BUSY_IN_FLIGHT_BLOCKS
        entries, rejections = reader.read_batch(
            require_full_block=is_busy and time.monotonic() - writer.last_write_time < MAX_LINGER_SECONDS
        )
        is_barrier = writer.is_barrier_due(self._monitor.get_max_state_bytes())
        if rejections:
            writer.send_dead_letters(rejections)
        if entries or is_barrier:
            event_count = writer.append_block(entries, reader.get_offsets(), is_barrier)
            self._counters.update(
                blocks=1, events=event_count, checkpoints=is_barrier, dead_letters=len(rejections)
            )


def _reconcile_input_topics(settings: Settings) -> None:
    """Reconcile the input topics' configs, since a producer can auto-create one with broker defaults."""
    admin = clients.create_admin_client(settings)
    for names in topics.list_source_apps(settings):
        expected_topics = {
            topic.name: topic for topic in build_input_topics(names.app, settings.kafka.topic_config)
        }
        try:
            layout = topics.get_topic_layout(admin, expected_topics, ignore_unauthorized=True)
            topics.reconcile_topic_configs(
                admin, topics.read_configs(admin, [expected_topics[name] for name in layout]), settings
            )
        except clients.KafkaUnreachableError:
            raise
        except UserError as error:
            logger.error("%s", error)
