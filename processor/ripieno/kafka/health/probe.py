"""Broker queries for the status that heartbeats lack: reachability, input lag and dead-letter excerpts."""

import time
from contextlib import suppress
from typing import NamedTuple

from confluent_kafka import KafkaException, Message

from ripieno.errors import UserError
from ripieno.kafka.client import partitions, topics
from ripieno.kafka.intake import log
from ripieno.pipeline.serving.status import DeadLetter
from ripieno.settings import Settings

PROBE_TIMEOUT_SECONDS = 2.5
MAX_EXCERPT_LENGTH = 200

_EXCERPT_TTL_SECONDS = 600.0
"""Lifetime of cached excerpts, so that they expire after the dead-letter topic has deleted the records."""


class IntakeBacklog(NamedTuple):
    """Intake's state and input lag (in records), computed from Kafka while its heartbeat is overdue."""

    state: log.IntakeState
    """The state stored with the last block of the log."""
    input_lag: int


class BrokerProbe:
    """Queries the brokers and caches the results.

    The `refresh_*` methods block, and other threads read the cached attributes.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings, self._names = settings, topics.TopicNames(settings.app)
        self._partition_admin: partitions.PartitionAdmin | None = None
        self.is_unreachable = False
        self.last_response_time = 0.0
        self.backlog: IntakeBacklog | None = None
        self._log_end_offset = -1
        self._excerpts: dict[tuple[str, ...], tuple[int, str]] = {}
        self._excerpt_cache_stamp = 0, 0.0

    def refresh_backlog(self) -> None:
        """Update `is_unreachable` and, if a broker responds, `last_response_time` and `backlog`."""
        try:
            partition_counts = self._get_partition_admin().get_partition_counts(PROBE_TIMEOUT_SECONDS)
        except KafkaException:
            self.is_unreachable = True
            return
        self.is_unreachable, self.last_response_time = False, time.time()
        with suppress(UserError, KafkaException):
            self.backlog = (
                self._compute_backlog(partition_counts) if self._names.log in partition_counts else None
            )

    def refresh_excerpts(self, dead_letter_count: int, recent_count: int) -> None:
        """Cache excerpts of the last `recent_count` dead letters.

        This is a no-op until `dead_letter_count` changes or the cache expires. Excerpts are not stored in the
        log or in heartbeats, where a `forget` could not erase them.
        """
        if (
            dead_letter_count == self._excerpt_cache_stamp[0]
            and time.monotonic() < self._excerpt_cache_stamp[1] + _EXCERPT_TTL_SECONDS
        ):
            return
        with suppress(UserError, KafkaException):
            offset_range = self._get_partition_admin().get_offset_range(self._names.dead_letters)
            recent_offsets = offset_range[-recent_count:]
            records = partitions.read_records(self._settings, {(self._names.dead_letters, 0): recent_offsets})
            self._excerpts = dict(map(_parse_excerpt, records))
            self._excerpt_cache_stamp = (dead_letter_count, time.monotonic())

    def attach_excerpt(self, dead_letter: log.DeadLetter) -> DeadLetter:
        """Return the status entry for `dead_letter`, with its timestamp and excerpt if they are cached."""
        topic, partition, offset = dead_letter.topic, dead_letter.partition, dead_letter.offset
        ts, excerpt = self._excerpts.get((topic, str(partition), str(offset)), (None, None))
        return DeadLetter(
            reason=dead_letter.reason, topic=topic, partition=partition, offset=offset, ts=ts, excerpt=excerpt
        )

    def _compute_backlog(self, partition_counts: dict[str, int]) -> IntakeBacklog | None:
        end_offset = self._get_partition_admin().get_offset_range(self._names.log).stop
        state = self.backlog and self.backlog.state
        if end_offset != self._log_end_offset or not state:
            last_envelope, self._log_end_offset = log.read_log_end(self._settings)
            if not (state := last_envelope.intake if last_envelope else None):
                return None
        # Exclude topics that are no longer consumed, whose offsets the log still stores.
        mapped_topics = [mapping["topic"] for mapping in (state.settings or {}).get("inputs", ())]
        app_prefixes = tuple(
            f"{app}." for app in (self._settings.app, (state.settings or {}).get("kafka.follows")) if app
        )
        input_topics = [
            topic
            for topic in state.input_offsets
            if topic in partition_counts and (topic in mapped_topics or topic.startswith(app_prefixes))
        ]
        offset_ranges = self._get_partition_admin().get_offset_ranges(
            [(topic, partition) for topic in input_topics for partition in range(partition_counts[topic])]
        )
        partition_lags = (
            offsets.stop - max(state.input_offsets[topic].get(partition, 0), offsets.start)
            for (topic, partition), offsets in offset_ranges.items()
        )
        return IntakeBacklog(state, sum(max(lag, 0) for lag in partition_lags))

    def _get_partition_admin(self) -> partitions.PartitionAdmin:
        self._partition_admin = self._partition_admin or partitions.PartitionAdmin(
            self._settings, PROBE_TIMEOUT_SECONDS
        )
        return self._partition_admin


def _parse_excerpt(record: Message) -> tuple[tuple[str, ...], tuple[int, str]]:
    """Return a dead letter's source (topic, partition, offset) and its (timestamp in ms, excerpt)."""
    headers = {
        name: value.decode(errors="replace")
        for name, value in dict(record.headers() or ()).items()
        if isinstance(value, bytes)
    }
    text = (record.value() or b"")[: 4 * MAX_EXCERPT_LENGTH + 4].decode(errors="replace")
    excerpt = text if len(text) <= MAX_EXCERPT_LENGTH else text[: MAX_EXCERPT_LENGTH - 1] + "…"
    origin = tuple(headers.get(name, "") for name in ("topic", "partition", "offset"))
    return origin, (record.timestamp()[1], excerpt)
