"""Exactly-once transfer of rows to a topic, across interruptions.

Before each batch, its row range and the topic's end offsets are written to the journal. After a crash, the
topic is read from those offsets to find which rows were delivered. Kafka transactions would give the same
guarantee, but would leave aborted records and transaction markers in the user's topic.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

import polars as pl
import xxhash
from confluent_kafka import KafkaException
from msgspec.structs import replace

from ripieno_common.errors import SourceError
from ripieno_common.protocol.cluster import REQUEST_TIMEOUT_SECONDS
from ripieno_producers.sending.connection import ReplayConnection, check_deadline, iter_batches_until_eof
from ripieno_producers.sending.journal import JournalRecord, ReplayJournal

BATCH_ROWS = 50_000
"""Maximum rows per journaled batch. A batch fits in the producer's queue."""
SLICE_ROWS = 2_000
"""Maximum rows between two progress reports."""
_NULL_TOPIC_ID = "A" * 22
"""The id of every topic on a broker that does not support topic ids."""


class TopicTransfer:
    """A resumable transfer of `rows` to `topic`, journaled under `key`.

    `encode` converts a slice of `rows` to the string columns `key` and `value`, which identify a row in the
    journal. If it adds a third column, that is sent in place of `value`.
    """

    def __init__(
        self,
        connection: ReplayConnection,
        journal: ReplayJournal,
        topic: str,
        key: str,
        rows: pl.DataFrame,
        encode: Callable[[pl.DataFrame], pl.DataFrame],
    ) -> None:
        self._connection, self._journal, self._topic, self.key = connection, journal, topic, key
        self._rows, self._encode = rows, encode
        self.topic_id, self._partition_count = connection.describe_topic(topic)
        self._digest = xxhash.xxh3_128()
        self.origin: str | None = None
        self.sent_count = 0

    @contextmanager
    def hold_lease(self) -> Iterator[None]:
        """Hold the journal lease for the block. After a `KafkaException` it is left to expire."""
        self._journal.acquire_lease(self.key)
        try:
            yield
        except KafkaException:
            raise
        except BaseException:
            # Release the lease, as after Ctrl-C, so that the next replay need not wait for it to expire.
            with suppress(KafkaException, SourceError):
                if self._journal.has_lease(self.key):
                    self._flush_producer()
                    self._journal.write_record(self.key, self._record, should_release=True)
            raise
        self._write_journal_record(planned_count=self.sent_count, should_release=True)

    def is_same_topic(self, record: JournalRecord) -> bool:
        """Return whether `record` refers to this topic, and not to a deleted one with the same name."""
        if _NULL_TOPIC_ID not in (record.topic_id, self.topic_id):
            return record.topic_id == self.topic_id
        end_offsets = self._connection.fetch_end_offsets(self._topic, self._partition_count)
        return sum(end_offsets) >= max(sum(record.offsets), record.sent)

    def try_resume(self) -> bool:
        """Restore `sent_count` from the journal, and recover the batch that was in flight.

        Returns False, and changes nothing, if the journal's digest does not match the rows.
        """
        record = self._record
        if not (record.planned and self.is_same_topic(record)):
            return True
        digest = xxhash.xxh3_128()
        for start in range(0, record.sent, BATCH_ROWS):
            digest.update(
                _serialize_for_digest(self._encode_rows(start, min(start + BATCH_ROWS, record.sent)))
            )
            self._journal.renew_leases()
        unconfirmed_messages, planned_digest = self._encode_rows(record.sent, record.planned), digest.copy()
        planned_digest.update(_serialize_for_digest(unconfirmed_messages))
        if planned_digest.hexdigest() != record.digest:
            return False
        delivered_count = (
            self._recover_batch(unconfirmed_messages, record.offsets) if len(unconfirmed_messages) else 0
        )
        digest.update(_serialize_for_digest(unconfirmed_messages[:delivered_count]))
        self._digest, self.sent_count = digest, record.sent + delivered_count
        return True

    def send_batch(self, end: int, count_due_rows: Callable[[int], int] | None = None) -> Iterator[int]:
        """Send the rows from `sent_count` up to `end` (exclusive), yielding the count produced so far.

        `count_due_rows` throttles the batch: given that count, it returns how many rows are due in total.
        """
        start, messages = self.sent_count, self._encode_rows(self.sent_count, end)
        self._digest.update(_serialize_for_digest(messages))
        self._write_journal_record(
            planned_count=end, offsets=self._connection.fetch_end_offsets(self._topic, self._partition_count)
        )
        pairs = list(
            zip(*(column.cast(pl.Binary).to_list() for column in _select_sent(messages)), strict=True)
        )
        produced_count = start
        while produced_count < end:
            due_count = end if count_due_rows is None else max(produced_count, count_due_rows(produced_count))
            slice_end = min(end, produced_count + SLICE_ROWS, due_count)
            self._produce_messages(pairs[produced_count - start : slice_end - start])
            yield (produced_count := slice_end)
        self._flush_producer()
        self.sent_count = end

    @property
    def _record(self) -> JournalRecord:
        return self._journal.records[self.key]

    def _write_journal_record(
        self, planned_count: int, offsets: list[int] | None = None, should_release: bool = False
    ) -> None:
        record = replace(
            self._record,
            topic_id=self.topic_id,
            origin=self.origin,
            sent=self.sent_count,
            planned=planned_count,
            offsets=offsets or [],
            digest=self._digest.hexdigest(),
        )
        self._journal.write_record(self.key, record, should_release)

    def _encode_rows(self, start: int, end: int) -> pl.DataFrame:
        return self._encode(self._rows[start:end])

    def _recover_batch(self, unconfirmed_messages: pl.DataFrame, offsets: list[int]) -> int:
        """Return the length of the prefix of `unconfirmed_messages` that ends with the last delivered one.

        Reads the topic from `offsets`, and resends the undelivered messages within that prefix.
        """
        pairs = _select_sent(unconfirmed_messages).cast(pl.Binary).rows()
        # Releases up to 0.2.0 sent the plain value.
        plain_pairs = unconfirmed_messages.select("key", "value").cast(pl.Binary).rows()
        pair_by_message = dict(zip(plain_pairs + pairs, pairs + pairs, strict=True))
        delivery_counts = dict.fromkeys(pairs, 0)
        with self._connection.open_consumer(self._topic, offsets) as consumer:
            for messages in iter_batches_until_eof(consumer):
                self._journal.renew_leases()
                for message in messages:
                    if pair := pair_by_message.get((message.key(), message.value())):
                        delivery_counts[pair] += 1
        delivery_flags = []
        for pair in pairs:
            delivery_flags.append(delivery_counts[pair] > 0)
            delivery_counts[pair] -= 1
        prefix_length = max(
            (position for position, is_delivered in enumerate(delivery_flags, 1) if is_delivered), default=0
        )
        # Each partition holds a prefix of its messages, so gaps occur only with several partitions.
        self._produce_messages(
            pair
            for pair, is_delivered in zip(pairs[:prefix_length], delivery_flags, strict=False)
            if not is_delivered
        )
        self._flush_producer()
        return prefix_length

    def _produce_messages(self, pairs: Iterable[tuple[bytes, bytes]]) -> None:
        self._journal.renew_leases()
        produce, topic = self._connection.producer.produce, self._topic
        for key, value in pairs:
            try:
                produce(topic, value, key)
            except BufferError:
                self._flush_producer()
                produce(topic, value, key)

    def _flush_producer(self) -> None:
        deadline = time.monotonic() + REQUEST_TIMEOUT_SECONDS
        while not self._connection.try_flush():
            check_deadline(deadline)
            self._journal.renew_leases()


def _select_sent(messages: pl.DataFrame) -> pl.DataFrame:
    """Return the two columns of `messages` that are sent as a record's key and value."""
    return messages.select("key", pl.last())


def _serialize_for_digest(messages: pl.DataFrame) -> bytes:
    lines = messages["key"] + "\n" + messages["value"] + "\n"
    return str(lines.str.join("").item()).encode()
