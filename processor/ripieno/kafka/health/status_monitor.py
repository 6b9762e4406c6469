"""App status, aggregated from the heartbeats and metrics topics."""

import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import Any, NamedTuple, Self

import msgspec
from confluent_kafka import KafkaError, Message, TopicPartition
from msgspec.structs import replace

from ripieno.kafka.client import clients
from ripieno.kafka.client.topics import TopicNames
from ripieno.kafka.health.heartbeats import GapAcceptance, Heartbeat
from ripieno.kafka.health.probe import PROBE_TIMEOUT_SECONDS, BrokerProbe
from ripieno.kafka.intake.gaps import InputGap
from ripieno.pipeline import topology
from ripieno.pipeline.serving.status import (
    SUMMARY_KEYS,
    DeadLetters,
    StageState,
    StageStatus,
    Status,
    build_status,
)
from ripieno.pipeline.topology import INTAKE, RANKER, Role
from ripieno.settings import Settings

HEARTBEAT_TIMEOUT_SECONDS = 5.0
"""Heartbeat age above which an instance is reported as down."""
STALLED_THRESHOLD_SECONDS = 30.0
"""Time with pending blocks and no progress after which an instance is reported as stalled."""
RATE_WINDOW_SECONDS = 4.0

_OFFSET_TAIL = -2000  # librdkafka interprets `_OFFSET_TAIL - n` as n records before the end.
_HEARTBEAT_TAIL_COUNT = 1000
_SUMMARY_TAIL_COUNT = 4
_INITIAL_SYNC_TIMEOUT_SECONDS = 2.0
_POLL_TIMEOUT_SECONDS = 0.25
_PROBE_INTERVAL_SECONDS = 1.0
_INTAKE_OVERDUE_SECONDS = 2.5
"""Age of intake's last heartbeat above which the brokers are probed directly."""


class _HeartbeatEntry(NamedTuple):
    """An instance's latest heartbeat, with times in Unix seconds."""

    heartbeat: Heartbeat
    timestamp: float
    last_progress_time: float
    """When the instance's block or state last changed, or it last had no pending blocks."""


class HeartbeatTracker:
    """Stores the latest heartbeat of each instance, and derives the instances' states."""

    def __init__(self, roles: Sequence[Role]) -> None:
        self._upstream_roles = {INTAKE: ()} | {role.name: role.upstream_roles for role in roles}
        self._entries: dict[str, dict[int, _HeartbeatEntry]] = {role: {} for role in self._upstream_roles}

    def record_heartbeat(self, heartbeat: Heartbeat, timestamp: float) -> None:
        """Store `heartbeat`, produced at `timestamp` (Unix seconds). Unknown roles are ignored."""
        if (role_entries := self._entries.get(heartbeat.role)) is not None:
            previous = role_entries.get(heartbeat.instance)
            progress = heartbeat.block, heartbeat.state
            is_unchanged = previous and (previous.heartbeat.block, previous.heartbeat.state) == progress
            last_progress_time = (
                previous.last_progress_time
                if previous and is_unchanged and self._has_pending_blocks(heartbeat)
                else timestamp
            )
            self._entries[heartbeat.role] = role_entries | {
                heartbeat.instance: _HeartbeatEntry(heartbeat, timestamp, last_progress_time)
            }

    def get_entries(self, role: str) -> list[_HeartbeatEntry]:
        """Return one entry per instance of `role`, with a placeholder where no heartbeat has arrived.

        The instance count comes from the heartbeats, so a monitor needs no model settings.
        """
        role_entries = self._entries[role]
        instance_count = max((entry.heartbeat.instance_count for entry in role_entries.values()), default=1)
        return [
            role_entries.get(instance) or _HeartbeatEntry(Heartbeat(role, instance, instance_count), 0, 0)
            for instance in range(instance_count)
        ]

    def get_heartbeats(self) -> list[Heartbeat]:
        return [entry.heartbeat for role in self._upstream_roles for entry in self.get_entries(role)]

    def get_stage_statuses(self, now: float) -> list[StageStatus]:
        """Return the status of every instance at `now` (Unix seconds), with its lag in blocks."""
        head_block = max(heartbeat.block for heartbeat in self.get_heartbeats())
        return [
            {
                "role": role,
                "instance": entry.heartbeat.instance,
                "block": entry.heartbeat.block,
                "lag": head_block - entry.heartbeat.block,
                "state": self._derive_state(entry, now),
                "age": max(0.0, now - entry.timestamp) if entry.timestamp else None,
            }
            for role in self._upstream_roles
            for entry in self.get_entries(role)
        ]

    def _has_pending_blocks(self, heartbeat: Heartbeat) -> bool:
        """Return whether every upstream instance is ahead of the sender of `heartbeat`."""
        upstream_blocks = [
            entry.heartbeat.block
            for role in self._upstream_roles[heartbeat.role]
            for entry in self.get_entries(role)
        ]
        return heartbeat.block < min(upstream_blocks, default=-1)

    def _derive_state(self, entry: _HeartbeatEntry, now: float) -> StageState:
        """Return the reported state, refined to "down", "stalled" or "waiting" (blocked by an upstream)."""
        heartbeat = entry.heartbeat
        if now - entry.timestamp > HEARTBEAT_TIMEOUT_SECONDS:
            return "down"
        if heartbeat.state != "running" or heartbeat.role == INTAKE:
            return heartbeat.state
        if self._has_pending_blocks(heartbeat):
            return "stalled" if now - entry.last_progress_time > STALLED_THRESHOLD_SECONDS else "running"
        upstream_entries = [
            entry for role in self._upstream_roles[heartbeat.role] for entry in self.get_entries(role)
        ]
        is_blocked = any(
            upstream.heartbeat.block == heartbeat.block and self._derive_state(upstream, now) != "running"
            for upstream in upstream_entries
        )
        return "waiting" if is_blocked else "running"


class StatusMonitor:
    """Consumes an app's heartbeats and metrics on a background thread.

    The status lags by about `fetch_interval_seconds`. If that is positive, entering the context manager waits
    until the monitor has caught up, for at most `_INITIAL_SYNC_TIMEOUT_SECONDS`.
    """

    def __init__(
        self, settings: Settings, fetch_interval_seconds: float = 0.1, roles: Sequence[Role] | None = None
    ) -> None:
        self._settings, self._fetch_interval_seconds = settings, fetch_interval_seconds
        self._tracker = HeartbeatTracker(roles or topology.build_roles(settings))
        self._summary: dict[str, Any] | None = None
        self._event_count_samples: deque[tuple[float, int]] = deque(maxlen=32)
        self._finished_block, self._max_state_bytes = -1, 0
        self._head_history: deque[tuple[int, float]] = deque(maxlen=_HEARTBEAT_TAIL_COUNT)
        self._head_block, self._last_up_to_date_time = -1, time.time()
        self._accepted_gaps: set[InputGap] = set()
        self._synced_event, self._closed_event = threading.Event(), threading.Event()
        self._probe, self._last_record_time, self._needs_excerpts = BrokerProbe(settings), time.time(), False
        self._threads = [
            threading.Thread(target=target, name=name, daemon=True)
            for name, target in (("status-monitor", self._run_consumer_loop), ("probe", self._run_probe_loop))
        ]
        for thread in self._threads:
            thread.start()

    def __enter__(self) -> Self:
        self._synced_event.wait(_INITIAL_SYNC_TIMEOUT_SECONDS)
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._closed_event.set()
        for thread in self._threads:
            thread.join(_INITIAL_SYNC_TIMEOUT_SECONDS + PROBE_TIMEOUT_SECONDS)

    def get_finished_block(self) -> int:
        """Return the last block that every ranker has processed.

        The evaluator is excluded, so that its lag never delays recommendations.
        """
        return self._finished_block

    def get_staleness_seconds(self, block: int) -> float:
        """Return the seconds since a model at `block` was last known to be up to date.

        That is the time of the last heartbeat in which intake, while not backpressured, reported a last block
        of at most `block`. This consumes the heartbeat history, so use one monitor per model copy.
        """
        head_history = self._head_history
        while head_history and head_history[0][0] <= block:
            self._last_up_to_date_time = head_history.popleft()[1]
        return max(0.0, time.time() - self._last_up_to_date_time)

    def get_intake_heartbeat_age(self) -> float:
        """Return the seconds since the latest consumed intake heartbeat was produced."""
        return time.time() - self._tracker.get_entries(INTAKE)[0].timestamp

    def get_max_state_bytes(self) -> int:
        """Return the largest snapshot size that any instance reports."""
        return self._max_state_bytes

    def is_gap_accepted(self, gap: InputGap) -> bool:
        return gap in self._accepted_gaps

    def get_status(self) -> Status:
        """Return the app's latest status without blocking, and request a refresh of dead-letter excerpts."""
        now, intake, probe = time.time(), self._get_intake_heartbeat(), self._probe
        self._needs_excerpts = True
        dead_letters = DeadLetters(
            count=intake.dead_letter_count, recent=list(map(probe.attach_excerpt, intake.recent_dead_letters))
        )
        stage_statuses, gaps = self._tracker.get_stage_statuses(now), msgspec.to_builtins(intake.gaps)
        status = build_status(
            self._summary, self._compute_event_rate(now), intake.input_lag, stage_statuses, dead_letters, gaps
        )
        if self._is_intake_overdue():
            status["input_lag_known"] = probe.backlog is not None and not probe.is_unreachable
            last_contact_time = max(self._last_record_time, probe.last_response_time)
            if probe.is_unreachable and now - last_contact_time > PROBE_TIMEOUT_SECONDS:
                status["unreachable_since"] = round(last_contact_time * 1000)
        return status

    def _is_intake_overdue(self) -> bool:
        return self.get_intake_heartbeat_age() > _INTAKE_OVERDUE_SECONDS

    def _get_intake_heartbeat(self) -> Heartbeat:
        """Return intake's latest heartbeat, updated with the probe's backlog if it is overdue."""
        heartbeat, backlog = self._tracker.get_entries(INTAKE)[0].heartbeat, self._probe.backlog
        if backlog is None or not self._is_intake_overdue():
            return heartbeat
        state = backlog.state
        return replace(
            heartbeat,
            input_lag=backlog.input_lag,
            dead_letter_count=state.dead_letter_count,
            recent_dead_letters=state.recent_dead_letters,
        )

    def _run_probe_loop(self) -> None:
        while not self._closed_event.wait(_PROBE_INTERVAL_SECONDS):
            if self._is_intake_overdue():
                self._probe.refresh_backlog()
            else:
                self._probe.backlog, self._probe.is_unreachable = None, False
            if (
                self._needs_excerpts
                and not self._probe.is_unreachable
                and (intake := self._get_intake_heartbeat()).recent_dead_letters
            ):
                self._needs_excerpts = False
                self._probe.refresh_excerpts(intake.dead_letter_count, len(intake.recent_dead_letters))

    def _compute_event_rate(self, now: float) -> float:
        """Return the events per second over the `RATE_WINDOW_SECONDS` before `now`."""
        samples = [
            sample for sample in list(self._event_count_samples) if now - sample[0] <= RATE_WINDOW_SECONDS
        ]
        if len(samples) < 2 or samples[-1][0] <= samples[0][0]:
            return 0.0
        return max(0, samples[-1][1] - samples[0][1]) / (samples[-1][0] - samples[0][0])

    def _run_consumer_loop(self) -> None:
        names = TopicNames(self._settings.app)
        properties: dict[str, Any] = {
            "enable.partition.eof": bool(self._fetch_interval_seconds),
            # The topics may not exist yet.
            "topic.metadata.refresh.interval.ms": 1000,
        }
        if self._fetch_interval_seconds:
            # Batch the fetch responses at a fixed interval, instead of one response per heartbeat.
            properties |= {
                "fetch.wait.max.ms": int(self._fetch_interval_seconds * 1000),
                "fetch.min.bytes": 1 << 20,
            }
        pending_topics = {names.heartbeats: _HEARTBEAT_TAIL_COUNT, names.metrics: _SUMMARY_TAIL_COUNT}
        with closing(clients.create_consumer(self._settings, properties)) as consumer:
            consumer.assign(
                [
                    TopicPartition(topic, 0, _OFFSET_TAIL - tail_count)
                    for topic, tail_count in pending_topics.items()
                ]
            )
            while not self._closed_event.is_set():
                if (first_record := consumer.poll(_POLL_TIMEOUT_SECONDS)) is None:
                    continue
                for record in (first_record, *consumer.consume(_HEARTBEAT_TAIL_COUNT, 0)):
                    if error := record.error():
                        if error.code() == KafkaError._PARTITION_EOF:
                            pending_topics.pop(record.topic() or "", None)
                        continue
                    self._last_record_time = time.time()
                    with suppress(msgspec.DecodeError, KeyError):
                        self._handle_record(record, is_summary=record.topic() == names.metrics)
                self._finished_block = min(
                    entry.heartbeat.block for entry in self._tracker.get_entries(RANKER)
                )
                self._max_state_bytes = max(
                    heartbeat.state_bytes for heartbeat in self._tracker.get_heartbeats()
                )
                if not pending_topics:
                    self._synced_event.set()

    def _handle_record(self, record: Message, is_summary: bool) -> None:
        value, timestamp = record.value() or b"", record.timestamp()[1] / 1000
        if is_summary:
            summary = msgspec.json.decode(value, type=dict)
            if not summary.keys() >= SUMMARY_KEYS:
                # Written by an older release. The evaluator publishes a new one as soon as it has recovered.
                return
            self._event_count_samples.append((timestamp, summary["events"]))
            self._summary = summary
        elif record.key() == GapAcceptance.KEY:
            self._accepted_gaps.update(msgspec.json.decode(value, type=GapAcceptance).gaps)
        else:
            self._tracker.record_heartbeat(heartbeat := msgspec.json.decode(value, type=Heartbeat), timestamp)
            if heartbeat.role == INTAKE and heartbeat.state in ("running", "stalled"):
                if heartbeat.block < self._head_block:  # The app has been reset.
                    self._head_history = deque(maxlen=_HEARTBEAT_TAIL_COUNT)
                self._head_block = heartbeat.block
                self._head_history.append((heartbeat.block, timestamp))
