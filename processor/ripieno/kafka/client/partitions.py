"""Partition-level operations: listing offsets, reading offset ranges and deleting records."""

import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, TopicPartition
from confluent_kafka.admin import OffsetSpec

from ripieno.kafka.client import clients
from ripieno.settings import Settings
from ripieno_common.protocol import cluster
from ripieno_common.protocol.cluster import PartitionKey

_CONSUME_BATCH_SIZE = 1000
_POLL_TIMEOUT_SECONDS = 0.02
_REPLICA_TIMEOUT_SECONDS = 2.0


class PartitionAdmin:
    """A blocking admin client for partitions.

    Offset and deletion requests are retried for `timeout_seconds`, and then raise `KafkaUnreachableError`.
    """

    def __init__(self, settings: Settings, timeout_seconds: float = cluster.REQUEST_TIMEOUT_SECONDS) -> None:
        self._admin, self._timeout_seconds = clients.create_admin_client(settings), timeout_seconds

    def get_partition_counts(self, timeout_seconds: float) -> dict[str, int]:
        """Return the partition count of every topic. It does not retry, and raises `KafkaException`."""
        topic_metadata = self._admin.list_topics(timeout=timeout_seconds).topics
        return {name: len(topic.partitions) for name, topic in topic_metadata.items()}

    def get_offset_range(self, topic: str, partition: int = 0) -> range:
        """Return the range from the partition's log start offset to its end offset."""
        return self.get_offset_ranges([(topic, partition)])[topic, partition]

    def get_offset_ranges(self, partition_keys: Collection[PartitionKey]) -> dict[PartitionKey, range]:
        start_offsets = self._list_offsets(partition_keys, OffsetSpec.earliest())
        return {
            partition_key: range(start_offsets[partition_key], end_offset)
            for partition_key, end_offset in self.get_end_offsets(partition_keys).items()
        }

    def get_end_offsets(self, partition_keys: Collection[PartitionKey]) -> dict[PartitionKey, int]:
        return self._list_offsets(partition_keys, OffsetSpec.latest())

    def delete_records(self, topic: str, partition: int, before_offset: int) -> None:
        """Delete the partition's records with offsets less than `before_offset`."""
        # Kafka interprets offset -1 as the high watermark, which would delete all records.
        topic_partition = TopicPartition(topic, partition, max(before_offset, 0))

        def send_request() -> None:
            # The leader waits for all replicas, even a failed one, which would delay the next checkpoint.
            timeouts = {
                "request_timeout": cluster.ATTEMPT_TIMEOUT_SECONDS,
                "operation_timeout": _REPLICA_TIMEOUT_SECONDS,
            }
            self._admin.delete_records([topic_partition], **timeouts)[topic_partition].result()

        with clients.translate_kafka_errors(f"delete old records of {topic}"):
            cluster.retry_topic_request(self._admin, [topic], send_request, self._timeout_seconds)

    def _list_offsets(
        self, partition_keys: Collection[PartitionKey], offset_spec: OffsetSpec
    ) -> dict[PartitionKey, int]:
        if not partition_keys:
            return {}
        topic_names = ", ".join(sorted({topic for topic, _ in partition_keys}))
        with clients.translate_kafka_errors(f"list the offsets of {topic_names}"):
            return cluster.fetch_offsets(self._admin, partition_keys, offset_spec, self._timeout_seconds)


def find_offset_for_time(
    consumer: Consumer, partition_key: PartitionKey, timestamp_ms: int, offset_range: range
) -> int:
    """Return the offset of the first record at or after `timestamp_ms`, or else `offset_range.stop`."""
    with clients.translate_kafka_errors(f"search {partition_key[0]} by timestamp"):
        (result,) = consumer.offsets_for_times(
            [TopicPartition(*partition_key, timestamp_ms)], cluster.REQUEST_TIMEOUT_SECONDS
        )
    return offset_range.stop if result.offset < 0 else result.offset


def read_records(
    settings: Settings, offset_ranges: Mapping[PartitionKey, range], committed_only: bool = True
) -> Iterator[Message]:
    """Yield the records in `offset_ranges`, stopping early at the end of a partition.

    `committed_only` selects the `read_committed` isolation level. Raise `KafkaUnreachableError` if nothing
    arrives for `REQUEST_TIMEOUT_SECONDS`.
    """
    pending_ranges = {partition_key: offsets for partition_key, offsets in offset_ranges.items() if offsets}
    if not pending_ranges:
        return
    topic_names = ", ".join(sorted({topic for topic, _ in pending_ranges}))
    properties = {
        "enable.partition.eof": True,
        "fetch.wait.max.ms": 10,
        "isolation.level": "read_committed" if committed_only else "read_uncommitted",
    }
    with (
        closing(clients.create_consumer(settings, properties)) as consumer,
        clients.translate_kafka_errors(f"read {topic_names}"),
    ):
        consumer.assign(
            [
                TopicPartition(*partition_key, offsets.start)
                for partition_key, offsets in pending_ranges.items()
            ]
        )
        deadline = time.monotonic() + cluster.REQUEST_TIMEOUT_SECONDS
        while pending_ranges:
            if time.monotonic() > deadline:
                raise cluster.make_timeout_error(f"no response for {cluster.REQUEST_TIMEOUT_SECONDS:g} s")
            for record in consumer.consume(_CONSUME_BATCH_SIZE, _POLL_TIMEOUT_SECONDS):
                partition_key, error = (record.topic() or "", record.partition() or 0), record.error()
                if error and cluster.is_permanent_error(error):
                    raise KafkaException(error)
                if partition_key not in pending_ranges or (
                    error and error.code() != KafkaError._PARTITION_EOF
                ):
                    continue
                deadline, offset = time.monotonic() + cluster.REQUEST_TIMEOUT_SECONDS, record.offset() or 0
                if not error and offset in pending_ranges[partition_key]:
                    yield record
                if error or offset + 1 >= pending_ranges[partition_key].stop:
                    del pending_ranges[partition_key]
                    consumer.pause([TopicPartition(*partition_key)])
