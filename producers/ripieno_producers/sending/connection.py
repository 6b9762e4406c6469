"""The Kafka clients of one replay."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, Producer, TopicPartition
from confluent_kafka.admin import OffsetSpec

from ripieno_common.errors import SourceError
from ripieno_common.protocol import cluster, configs
from ripieno_common.protocol.cluster import (
    ATTEMPT_TIMEOUT_SECONDS,
    CONNECT_TIMEOUT_SECONDS,
    REQUEST_TIMEOUT_SECONDS,
)
from ripieno_common.protocol.topics import TopicSpec

CLOSE_TIMEOUT_SECONDS = 1
POLL_TIMEOUT_SECONDS = 0.1
READ_BATCH_SIZE = 10_000

_FATAL_CONSUMER_ERROR_CODES = (KafkaError._AUTO_OFFSET_RESET, KafkaError.TOPIC_AUTHORIZATION_FAILED)
_PRODUCER_CONFIG = {
    # These settings preserve order, and prevent gaps after a failed message.
    "enable.idempotence": True,
    "enable.gapless.guarantee": True,
    "message.timeout.ms": 0,
    "delivery.report.only.error": True,
    "compression.type": "lz4",
    # Java's partitioner, so that a user's replayed and live events share a partition.
    "partitioner": "murmur2_random",
    "socket.nagle.disable": True,
    "linger.ms": 2,
}
_CONSUMER_CONFIG = {
    "enable.auto.commit": False,
    "enable.partition.eof": True,
    "auto.offset.reset": "error",
    "isolation.level": "read_uncommitted",
    "fetch.wait.max.ms": 100,
    "fetch.queue.backoff.ms": 10,
}


class ReplayConnection:
    """The admin client and the producer of one replay, and a factory for its consumers."""

    def __init__(self, client_config: Mapping[str, Any], app: str) -> None:
        """Connect with the librdkafka `client_config`. Raises `SourceError` if no broker is reachable."""
        self._config: dict[str, Any] = {"log_level": 0, **client_config, "allow.auto.create.topics": False}
        self._group_id = f"{app}.replay"
        self._delivery_errors: list[KafkaError] = []
        try:
            self._admin = cluster.connect_admin_client(self._config, CONNECT_TIMEOUT_SECONDS)
        except KafkaException as exception:
            brokers = client_config.get("bootstrap.servers")
            raise SourceError(f"Cannot reach Kafka at {brokers} ({exception.args[0].str()}).") from None
        delivery_errors = self._delivery_errors
        self.producer = Producer(
            self._config | _PRODUCER_CONFIG | {"on_delivery": lambda error, _: delivery_errors.append(error)}
        )

    def try_flush(self, timeout_seconds: float = POLL_TIMEOUT_SECONDS) -> bool:
        """Flush for up to `timeout_seconds`, and return whether every message has been acknowledged.

        Raises `KafkaException` if any delivery has failed.
        """
        pending_count = self.producer.flush(timeout_seconds)
        if self._delivery_errors:
            raise KafkaException(self._delivery_errors[0])
        return not pending_count

    def ensure_topics(self, topics: list[TopicSpec], can_create: bool, replication_factor: int) -> None:
        """Create the missing `topics` with `replication_factor`, and reconcile the configs of existing ones.

        Raises `SourceError` if a config conflicts, or if a change is needed and `can_create` is false or
        Kafka rejects it.
        """
        partition_counts = cluster.fetch_partition_counts(self._admin)
        missing_topics = [topic for topic in topics if topic.name not in partition_counts]
        if missing_topics and not can_create:
            names = ", ".join(topic.name for topic in missing_topics)
            raise SourceError(f"Topic creation is disabled, and these topics are missing: {names}.")
        try:
            if missing_topics:
                cluster.create_topics(self._admin, missing_topics, replication_factor)
        except KafkaException as exception:
            raise SourceError(f"Cannot create a topic: {exception.args[0].str()}") from None
        try:
            configs.reconcile_topic_configs(
                self._admin, configs.fetch_topic_configs(self._admin, topics), can_create
            )
        except configs.TopicConfigError as config_error:
            raise SourceError(str(config_error)) from None

    def describe_topic(self, topic: str) -> tuple[str, int]:
        """Return the id of `topic`, in the encoding that the journal stores, and its partition count."""
        description = cluster.describe_topic(self._admin, topic)
        return str(description.topic_id), len(description.partitions)

    def fetch_end_offsets(self, topic: str, partition_count: int) -> list[int]:
        """Return the end offsets of `topic`, indexed by partition."""
        partition_keys = [(topic, partition) for partition in range(partition_count)]
        end_offsets = cluster.fetch_offsets(self._admin, partition_keys, OffsetSpec.latest())
        return [end_offsets[partition_key] for partition_key in partition_keys]

    @contextmanager
    def open_consumer(self, topic: str, offsets: list[int]) -> Iterator[Consumer]:
        """Yield a consumer of `topic` that starts at `offsets`, which are indexed by partition."""
        consumer = Consumer(self._config | _CONSUMER_CONFIG | {"group.id": self._group_id})
        try:
            # Fetch metadata first: a consumer backs off for 500 ms if a partition's leader is unknown.
            cluster.retry_request(lambda: consumer.list_topics(topic, timeout=ATTEMPT_TIMEOUT_SECONDS))
            consumer.assign(
                [TopicPartition(topic, partition, offset) for partition, offset in enumerate(offsets)]
            )
            yield consumer
        finally:
            consumer.close()

    def close(self) -> None:
        """Flush briefly, then purge the queue so that nothing arrives after another replay takes over."""
        # An error here was already reported, or concerns a journal record that has been read back.
        with suppress(KafkaException):
            self.producer.flush(CLOSE_TIMEOUT_SECONDS)
        with suppress(KafkaException):
            self.producer.purge()
            self.producer.flush(0)


def iter_batches_until_eof(consumer: Consumer) -> Iterator[list[Message]]:
    """Yield batches of records, possibly empty, until every partition of `consumer` has reached EOF once.

    Raises `KafkaException` if no record arrives for `REQUEST_TIMEOUT_SECONDS`.
    """
    pending_partitions = {topic_partition.partition for topic_partition in consumer.assignment()}
    deadline = time.monotonic() + REQUEST_TIMEOUT_SECONDS
    while pending_partitions:
        messages = consumer.consume(READ_BATCH_SIZE, POLL_TIMEOUT_SECONDS / 10)
        if records := [message for message in messages if is_record(message)]:
            deadline = time.monotonic() + REQUEST_TIMEOUT_SECONDS
        check_deadline(deadline)
        for message in messages:
            if (error := message.error()) is not None and error.code() == KafkaError._PARTITION_EOF:
                pending_partitions.discard(message.partition())
        yield records


def check_deadline(deadline: float) -> None:
    """Raise a timeout `KafkaException` if `time.monotonic()` has passed `deadline`."""
    if time.monotonic() > deadline:
        raise cluster.make_timeout_error(f"no response from Kafka in {REQUEST_TIMEOUT_SECONDS:g} seconds")


def is_record(message: Message) -> bool:
    """Return whether `message` is a record, as opposed to an EOF or error event.

    Raises `KafkaException` for a fatal error. The consumer recovers from other errors automatically.
    """
    if (error := message.error()) is not None and (
        error.fatal() or error.code() in _FATAL_CONSUMER_ERROR_CODES
    ):
        raise KafkaException(error)
    return error is None
