"""Replay of a log into an app's input topics."""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
import xxhash
from confluent_kafka import OFFSET_BEGINNING, KafkaError, KafkaException

from ripieno_common.errors import SourceError
from ripieno_common.protocol import wire
from ripieno_common.protocol.topics import DEFAULT_REPLICATION_FACTOR, build_input_topics
from ripieno_producers.logs import Log
from ripieno_producers.sending.connection import POLL_TIMEOUT_SECONDS, ReplayConnection
from ripieno_producers.sending.journal import LEASE_RENEWAL_SECONDS, ReplayJournal
from ripieno_producers.sending.transfer import BATCH_ROWS, TopicTransfer

ProgressCallback = Callable[[int, int], None]
RESEND_HINT = "Use --again to send all of it anyway, or choose another --app."


class ReplayResult(NamedTuple):
    """Event counts: sent by this replay, sent by earlier replays, and their sum."""

    sent_count: int
    already_sent_count: int
    total_count: int


def replay_log(
    log: Log,
    client_config: Mapping[str, Any],
    app: str,
    *,
    rate: float | None = None,
    speed: float | None = None,
    should_resend: bool = False,
    create_topics: bool = True,
    replication_factor: int = DEFAULT_REPLICATION_FACTOR,
    topic_config: Mapping[str, str] = {},
    on_progress: ProgressCallback | None = None,
) -> ReplayResult:
    """Send the items and users of `log`, then the events that no earlier replay has sent.

    Args:
        log: The events and side data to send.
        client_config: librdkafka settings, including `bootstrap.servers`.
        app: Prefix of the topic names.
        rate: Events per second. Without `rate` or `speed`, sending is not throttled.
        speed: Playback speed as a multiple of event time. Mutually exclusive with `rate`.
        should_resend: Ignore recorded progress, and send everything again.
        create_topics: Whether topics may be created and their configs altered.
        replication_factor: For new topics; -1 selects the broker's default.
        topic_config: Topic config overrides; see `apply_config_overrides`.
        on_progress: Called with (sent count, total count) several times per second. It may raise to abort the
            replay.

    Raises:
        SourceError: An argument is invalid, Kafka fails, or the log conflicts with another replay.
    """
    schedule = _compute_schedule(log, rate, speed)
    total_count = len(log.events)
    # An earlier replay may have used a higher limit, and its digest covers those events too.
    rows = log.add_user_kinds(log.events if log.unlimited is None else log.unlimited)
    try:
        with closing(ReplayConnection(client_config, app)) as connection:
            connection.ensure_topics(build_input_topics(app, topic_config), create_topics, replication_factor)
            connection.describe_topic(journal_topic := f"{app}.replays")
            with connection.open_consumer(journal_topic, [OFFSET_BEGINNING]) as consumer:
                journal = ReplayJournal(connection, journal_topic, consumer)
                event_transfer = TopicTransfer(
                    connection, journal, f"{app}.events", _compute_journal_key(log), rows, wire.encode_events
                )
                event_transfer.origin = log.origin
                with event_transfer.hold_lease():
                    if not should_resend:
                        _resume_transfer(event_transfer, journal)
                    already_sent_count = min(event_transfer.sent_count, total_count)
                    _send_side_data(connection, journal, app, log, should_resend)
                    _send_rows(
                        event_transfer,
                        total_count,
                        schedule,
                        on_progress or (lambda sent_count, total_count: None),
                    )
    except KafkaException as exception:
        error = exception.args[0]
        if error.code() == KafkaError._AUTO_OFFSET_RESET:
            raise SourceError(
                f"Cannot resume: Kafka has deleted the records of the interrupted batch. {RESEND_HINT}"
            ) from None
        raise SourceError(f"The replay stopped: {error.str()}. Run it again to resume.") from None
    return ReplayResult(total_count - already_sent_count, already_sent_count, total_count)


def _compute_schedule(log: Log, rate: float | None, speed: float | None) -> np.ndarray | None:
    """Return each event's send time in seconds, from an arbitrary origin, or None if not throttled."""
    if rate is not None and speed is not None:
        raise SourceError("Pass --rate or --speed, not both.")
    if any(value is not None and not 0 < value < math.inf for value in (rate, speed)):
        raise SourceError(
            f"--rate and --speed must be finite and above 0, got {speed if rate is None else rate}."
        )
    if rate is not None:
        return np.arange(len(log.events)) / rate
    if speed is not None and not log.timed:
        raise SourceError("--speed requires a time column. Pass --time-col, or use --rate.")
    return None if speed is None else log.events["ts"].to_numpy() / (1000 * speed)


def _compute_journal_key(log: Log) -> str:
    """Return a key derived from the first event, so it survives renaming, converting and appending."""
    return "events:" + xxhash.xxh3_128_hexdigest(
        "".join(wire.encode_events(log.events[:1])["value"]).encode()
    )


def _resume_transfer(transfer: TopicTransfer, journal: ReplayJournal) -> None:
    """Resume `transfer`. Raises `SourceError` if its log conflicts with one recorded in `journal`."""
    if not transfer.try_resume():
        raise SourceError(
            f"A log that starts with the same event was sent before, and this one is shorter or "
            f"differs from it. {RESEND_HINT}"
        )
    origin_by_key = {
        key: record.origin
        for key, record in journal.records.items()
        if record.planned and transfer.is_same_topic(record)
    }
    if (
        transfer.key not in origin_by_key
        and transfer.origin is not None
        and transfer.origin in origin_by_key.values()
    ):
        raise SourceError(f"This file was sent before with other options. {RESEND_HINT}")


def _send_side_data(
    connection: ReplayConnection, journal: ReplayJournal, app: str, log: Log, should_resend: bool
) -> None:
    for name, rows, encode in (
        ("items", log.items, wire.encode_items),
        ("users", log.users, wire.encode_users),
    ):
        if rows is not None:
            transfer = TopicTransfer(connection, journal, f"{app}.{name}", name, rows, encode)
            with transfer.hold_lease():
                # Changed side data is resent in full. Resending unchanged data would revert later updates.
                if not should_resend:
                    transfer.try_resume()
                _send_rows(transfer, len(rows), None, lambda sent_count, total_count: None)


def _send_rows(
    transfer: TopicTransfer, total_count: int, schedule: np.ndarray | None, on_progress: ProgressCallback
) -> None:
    """Send the remaining rows of `transfer` below the index `total_count`, paced by `schedule`."""
    on_progress(min(transfer.sent_count, total_count), total_count)
    pacer = (
        None
        if schedule is None or transfer.sent_count >= total_count
        else _Pacer(schedule, transfer.sent_count)
    )
    while transfer.sent_count < total_count:
        end = min(total_count, transfer.sent_count + BATCH_ROWS)
        if pacer is not None:
            due_count = pacer.count_due_events(lookahead_seconds=LEASE_RENEWAL_SECONDS)
            end = min(end, max(transfer.sent_count + 1, due_count))
        for sent_count in transfer.send_batch(end, None if pacer is None else pacer.wait_for_next_event):
            on_progress(sent_count, total_count)


class _Pacer:
    """Throttles sending to a schedule in seconds. The event at `start_index` is due immediately."""

    def __init__(self, schedule: np.ndarray, start_index: int) -> None:
        self._schedule = schedule
        self._start_time = time.monotonic() - schedule[start_index]

    def count_due_events(self, lookahead_seconds: float = 0) -> int:
        schedule_seconds = time.monotonic() - self._start_time + lookahead_seconds
        return int(self._schedule.searchsorted(schedule_seconds, side="right"))

    def wait_for_next_event(self, sent_count: int) -> int:
        """Sleep until event `sent_count` is due, at most `POLL_TIMEOUT_SECONDS`, and return the due count."""
        delay_seconds = self._start_time + self._schedule[sent_count] - time.monotonic()
        time.sleep(min(max(0, delay_seconds), POLL_TIMEOUT_SECONDS))
        return self.count_due_events()
