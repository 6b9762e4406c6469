"""Exactly-once publishing of an instance's messages to its public topic, with zombie fencing."""

import logging
import queue
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from typing import Any, NamedTuple

from confluent_kafka import KafkaError, KafkaException, TopicPartition

from ripieno.kafka.client import clients
from ripieno.kafka.client.topics import TopicNames
from ripieno.pipeline.stages.stage import Message
from ripieno.pipeline.topology import Role
from ripieno.settings import Settings
from ripieno_common.protocol.cluster import ATTEMPT_TIMEOUT_SECONDS

_MAX_QUEUED_BLOCKS = 16
_BATCH_LINGER_SECONDS = 0.4
_TRANSACTION_TIMEOUT_MS = 60_000
_MAX_ATTEMPTS = 5
_TRANSIENT_ERROR_CODES = (
    KafkaError._TIMED_OUT,
    KafkaError._MSG_TIMED_OUT,
    KafkaError.UNKNOWN_PRODUCER_ID,
    KafkaError.INVALID_PRODUCER_ID_MAPPING,
)

logger = logging.getLogger("ripieno")


class _BlockOutput(NamedTuple):
    """The messages of one block, queued for a transaction."""

    block: int
    messages_by_topic: dict[str, Sequence[Message]]
    is_lagging: bool


class Publisher:
    """A transactional producer for one instance. Creating it fences the instance's earlier publishers.

    Each transaction also commits its last block number, plus 1, as a consumer group offset. An instance that
    replays from a snapshot skips the published blocks, so an old list never follows a newer one.
    """

    def __init__(self, settings: Settings, role: Role, instance: int) -> None:
        names = TopicNames(settings.app)
        assert role.output_topic
        self._topic = names.add_prefix(role.output_topic)
        self._partition_key = (names.get_inbox_topic(role), instance)
        self._erasures_topic = names.erasures
        self._settings, self._instance, self._group_id = settings, instance, names.get_publisher_group(role)
        self._producer_generation = self._remaining_attempts = 0
        self._open_producer()
        self._is_closed = False
        self._queue: queue.Queue[_BlockOutput] = queue.Queue(_MAX_QUEUED_BLOCKS)
        self._executor = ThreadPoolExecutor(1, "publisher")
        self._last_commit_future: Future[None] | None = None
        self._error: Exception | None = None

    def publish_block(
        self,
        block: int,
        messages: Sequence[Message],
        erasures: Sequence[Message] = (),
        is_lagging: bool = False,
    ) -> None:
        """Queue a block's output for a background transaction, unless it is already published.

        Args:
            block: The block number.
            messages: (key, value) pairs for the role's output topic.
            erasures: (key, value) pairs for the erasures topic.
            is_lagging: Whether to linger so that later blocks share the transaction, since transactions are
                expensive for the broker.
        """
        if (messages or erasures) and block > self.last_published_block:
            self._queue.put(
                _BlockOutput(block, {self._erasures_topic: erasures, self._topic: messages}, is_lagging)
            )
            self._last_commit_future = self._executor.submit(self._commit_queued_blocks)

    def describe_backlog(self) -> str | None:
        """Return a description of the pending transaction for the watchdog, or None.

        It includes the producer generation: a new producer counts as progress, since restarting the worker
        would achieve no more.
        """
        if not self._last_commit_future or self._last_commit_future.done():
            return None
        return f"publishing after block {self.last_published_block} with producer {self._producer_generation}"

    def flush(self) -> None:
        """Block until all queued blocks are committed, and raise the error if a transaction failed."""
        if self._last_commit_future:
            self._last_commit_future.result()
        self.raise_if_failed()

    def raise_if_failed(self) -> None:
        if self._error:
            raise self._error

    def close(self) -> None:
        self._is_closed = True
        self._executor.shutdown(wait=False)

    def _open_producer(self) -> None:
        """Create a transactional producer, and load `last_published_block` from the committed offset.

        `init_transactions` first completes or aborts any open transaction of the previous producer.
        """
        self._sender = clients.Sender(
            self._settings,
            {
                "transactional.id": f"{self._group_id}-{self._instance}",
                "transaction.timeout.ms": _TRANSACTION_TIMEOUT_MS,
                "message.timeout.ms": _TRANSACTION_TIMEOUT_MS,
                # A commit flushes immediately, so lingering improves batching without adding latency.
                "linger.ms": 50,
                "retry.backoff.ms": 5,
            },
        )
        with (
            closing(clients.create_consumer(self._settings, {"group.id": self._group_id})) as consumer,
            clients.translate_kafka_errors(f"initialize transactions for {self._topic}"),
        ):
            self._sender.producer.list_topics(self._topic, clients.REQUEST_TIMEOUT_SECONDS)
            self._sender.producer.init_transactions(clients.REQUEST_TIMEOUT_SECONDS)
            (committed,) = consumer.committed(
                [TopicPartition(*self._partition_key)], clients.REQUEST_TIMEOUT_SECONDS
            )
            self._group_metadata = consumer.consumer_group_metadata()
        self.last_published_block = max(committed.offset, 0) - 1
        self._producer_generation = self._producer_generation + 1

    def _commit_queued_blocks(self) -> None:
        """Commit the queued blocks in one transaction, retrying transient errors and storing any other."""
        batch, deadline = list[_BlockOutput](), time.monotonic() + _BATCH_LINGER_SECONDS
        with suppress(queue.Empty):
            while len(batch) < _MAX_QUEUED_BLOCKS:
                should_wait = bool(batch) and batch[-1].is_lagging
                batch.append(self._queue.get(should_wait, max(deadline - time.monotonic(), 0)))
        try:
            while not self._error and (
                batch := [output for output in batch if output.block > self.last_published_block]
            ):
                try:
                    self._commit_batch(batch)
                except KafkaException as kafka_error:
                    cause = kafka_error.args[0]
                    if not (cause.retriable() or cause.code() in _TRANSIENT_ERROR_CODES):
                        raise
                    self._reopen_producer(kafka_error)
        except Exception as error:
            self._error = error

    def _reopen_producer(self, error: KafkaException) -> None:
        """Replace the producer after the transient `error`, retrying until the publisher is closed.

        An outage can invalidate a transaction or hang a producer. Fatal errors, such as fencing, are raised.
        """
        logger.warning("Retrying a transaction on %s. %s", self._topic, clients.get_error_message(error))
        try:
            self._sender.producer.abort_transaction(ATTEMPT_TIMEOUT_SECONDS)
        except KafkaException as abort_error:
            if abort_error.args[0].fatal():
                raise
        while not self._is_closed:
            with suppress(KafkaException):
                self._sender.producer.purge(blocking=False)
            with suppress(clients.KafkaUnreachableError):
                self._open_producer()
                return
            time.sleep(1)
        raise error

    def _commit_batch(self, batch: list[_BlockOutput]) -> None:
        producer = self._sender.producer
        produce = producer.produce
        # One retry budget per transaction, so that it is exhausted before the watchdog's stall timeout.
        self._remaining_attempts = _MAX_ATTEMPTS
        producer.begin_transaction()
        for topic, messages in (
            topic_messages for output in batch for topic_messages in output.messages_by_topic.items()
        ):
            for key, value in messages:
                try:
                    produce(topic, value, key)
                except BufferError:
                    self._sender.send(topic, key, value)
        last_block = batch[-1].block
        self._retry_transaction_call(
            producer.send_offsets_to_transaction,
            [TopicPartition(*self._partition_key, last_block + 1)],
            self._group_metadata,
        )
        self._retry_transaction_call(producer.commit_transaction)
        self.last_published_block = last_block

    def _retry_transaction_call(self, call: Callable[..., None], *arguments: Any) -> None:
        """Run `call` with `arguments` and a timeout, retrying retriable errors while attempts remain.

        The limit is an attempt count, not a deadline, so that a paused worker detects fencing on resuming.
        """
        while True:
            try:
                call(*arguments, ATTEMPT_TIMEOUT_SECONDS)
                return
            except KafkaException as error:
                self._remaining_attempts -= 1
                if not (self._remaining_attempts and error.args[0].retriable()):
                    raise
            with suppress(KafkaException):  # Refresh metadata, since the partition leader may have changed.
                self._sender.producer.list_topics(self._topic, 1)
