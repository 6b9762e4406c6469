"""The replay journal: progress and leases, stored in a compacted topic so that any machine can resume."""

import time
import uuid

import msgspec
from confluent_kafka import Consumer, Message
from msgspec.structs import replace

from ripieno_common.errors import SourceError
from ripieno_common.protocol.cluster import REQUEST_TIMEOUT_SECONDS
from ripieno_producers.sending.connection import (
    POLL_TIMEOUT_SECONDS,
    ReplayConnection,
    check_deadline,
    is_record,
    iter_batches_until_eof,
)

FORMAT_VERSION = 1
LEASE_RENEWAL_SECONDS = 1.0
LEASE_SECONDS = 5.0
"""A lease expires if its owner writes no journal record for this long."""


class JournalRecord(msgspec.Struct, frozen=True, forbid_unknown_fields=True, rename={"epoch": "turn"}):
    """The progress of one transfer. It is written before each batch and after the last."""

    format: int = FORMAT_VERSION
    topic_id: str = ""
    origin: str | None = None
    """`Log.origin` of the source."""
    sent: int = 0
    """Count of leading messages that are confirmed to be in the topic."""
    planned: int = 0
    """Exclusive end of the batch in flight, which starts at `sent`. No later message has been sent."""
    offsets: list[int] = []
    """The topic's end offsets before the batch in flight, indexed by partition."""
    digest: str = ""
    """Digest of the first `planned` messages."""
    epoch: int = 0
    """Fencing token, incremented by each lease acquisition."""
    owner: str | None = None
    """Id of the lease holder, or None if released. Of several claims to an epoch, the first one wins."""


class _VersionHeader(msgspec.Struct):
    """The version field of a `JournalRecord`, whose other fields may be unknown to this release."""

    format: int = FORMAT_VERSION


class ReplayJournal:
    """Reads and writes the journal topic. `records` holds the current record for each transfer key."""

    def __init__(self, connection: ReplayConnection, topic: str, consumer: Consumer) -> None:
        self._connection, self._topic, self._consumer = connection, topic, consumer
        self._owner_id = uuid.uuid4().hex
        self._lease_renewal_times: dict[str, float] = {}
        self.records: dict[str, JournalRecord] = {}
        for messages in iter_batches_until_eof(consumer):
            for message in messages:
                self._apply_message(message)

    def acquire_lease(self, key: str) -> JournalRecord:
        """Acquire the lease on `key` and return its record, waiting up to `LEASE_SECONDS` for expiry.

        Raises `SourceError` if another replay renews or acquires the lease meanwhile.
        """
        deadline = time.monotonic() + LEASE_SECONDS
        while (
            record := self.records.get(key, JournalRecord())
        ).owner is not None and time.monotonic() < deadline:
            self.renew_leases()
            polled_record = self._poll_record()
            if polled_record is not None and polled_record[0] == key and self.records[key].owner is not None:
                raise _make_lease_conflict_error()
        self.write_record(key, replace(record, epoch=record.epoch + 1))
        return self.records[key]

    def write_record(self, key: str, record: JournalRecord, should_release: bool = False) -> None:
        """Write `record` under `key`, and block until it is read back. `should_release` ends the lease.

        Raises `SourceError` if another replay has acquired the lease.
        """
        start_time = time.monotonic()
        if self._lease_renewal_times.pop(key, None) is not None and not self.has_lease(key):
            raise _make_lease_conflict_error()
        record = replace(record, owner=None if should_release else self._owner_id)
        # The message key includes the epoch, so compaction cannot replace a record with a fenced writer's.
        value = msgspec.json.encode(record)
        self._connection.producer.produce(self._topic, value, f"{key}/{record.epoch}", partition=0)
        while self._poll_record() != (key, record):
            self._connection.try_flush(0)
            check_deadline(start_time + REQUEST_TIMEOUT_SECONDS)
        if self.records[key] != record:
            raise _make_lease_conflict_error()
        if not should_release:
            self._lease_renewal_times[key] = start_time

    def renew_leases(self) -> None:
        """Renew the leases older than `LEASE_RENEWAL_SECONDS`. Raises `SourceError` if one was lost."""
        for key, renewal_time in list(self._lease_renewal_times.items()):
            if time.monotonic() > renewal_time + LEASE_RENEWAL_SECONDS:
                self.write_record(key, self.records[key])

    def has_lease(self, key: str) -> bool:
        return key in self.records and self.records[key].owner == self._owner_id

    def _poll_record(self) -> tuple[str, JournalRecord] | None:
        message = self._consumer.poll(POLL_TIMEOUT_SECONDS)
        return self._apply_message(message) if message is not None and is_record(message) else None

    def _apply_message(self, message: Message) -> tuple[str, JournalRecord]:
        """Decode `message` to (key, record), and update `records` unless its writer is fenced."""
        try:
            key = (message.key() or b"").decode().rpartition("/")[0]
            value = message.value() or b""
            if msgspec.json.decode(value, type=_VersionHeader).format != FORMAT_VERSION:
                raise SourceError(f"{self._topic} was written by a newer release. Upgrade Ripieno.")
            record = msgspec.json.decode(value, type=JournalRecord)
        except (msgspec.DecodeError, UnicodeError):
            raise SourceError(
                f"{self._topic} contains a message that no replay wrote: expected a journal record."
            ) from None
        current_record = self.records.get(key)
        if (
            current_record is None
            or record.epoch > current_record.epoch
            or (record.epoch == current_record.epoch and record.owner in (current_record.owner, None))
        ):
            self.records[key] = record
        return key, record


def _make_lease_conflict_error() -> SourceError:
    return SourceError("Another replay is sending the same data to this app. Wait for it, or stop it.")
