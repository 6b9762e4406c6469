"""The consumer behind `ripieno tail` and the demo's sample list."""

import json
import time
from typing import Any, Self

from confluent_kafka import OFFSET_BEGINNING, OFFSET_END, KafkaError, KafkaException, Message, TopicPartition

from ripieno import terminal
from ripieno.kafka.client import clients, topics
from ripieno.settings import Settings

_BATCH_SIZE = 1000
_POLL_TIMEOUT_SECONDS = 0.1


class RecommendationConsumer:
    """A consumer of the recommendations topic that joins no group and commits no offsets.

    The constructor blocks until the topic exists. Reading starts at the oldest retained message if
    `from_start` is true, and otherwise at the end.
    """

    def __init__(self, settings: Settings, from_start: bool) -> None:
        self._topic = topics.TopicNames(settings.app).recommendations
        self._partitions = range(self._wait_for_topic(settings))
        self._consumer = clients.create_consumer(
            settings, {"enable.partition.eof": True, "queued.min.messages": _BATCH_SIZE}
        )
        self._seek_all(OFFSET_BEGINNING if from_start else OFFSET_END)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._consumer.close()

    @property
    def is_caught_up(self) -> bool:
        """Whether every partition has reached its end at least once since the last seek."""
        return not self._partitions_before_eof

    def poll_messages(self, timeout_seconds: float = _POLL_TIMEOUT_SECONDS) -> list[Message]:
        """Return up to `_BATCH_SIZE` messages, waiting at most `timeout_seconds`."""
        messages = []
        for message in self._consumer.consume(_BATCH_SIZE, timeout_seconds):
            if (error := message.error()) is None:
                messages.append(message)
            elif error.code() == KafkaError._PARTITION_EOF:
                self._partitions_before_eof.discard(message.partition())
            else:
                with clients.translate_kafka_errors(f"read {self._topic}"):
                    raise KafkaException(error)
        return messages

    def poll_latest(self) -> dict[str, Any] | None:
        """Return a list published since the last one returned, or None, without blocking.

        After finding one, seek to the end of the topic, so that most messages are never fetched.
        """
        if values := [value for message in self.poll_messages(0) if (value := message.value())]:
            self._seek_all(OFFSET_END)
            return json.loads(values[-1])
        return None

    def _seek_all(self, offset: int) -> None:
        self._consumer.assign(
            [TopicPartition(self._topic, partition, offset) for partition in self._partitions]
        )
        self._partitions_before_eof: set[int | None] = set(self._partitions)

    def _wait_for_topic(self, settings: Settings) -> int:
        """Block until the topic exists, and return its partition count."""
        admin = clients.create_admin_client(settings)
        if self._topic not in topics.get_partition_counts(admin):
            terminal.print_message(f"Waiting for the topic {self._topic}, which `ripieno run` creates.")
        while not (partition_count := topics.get_partition_counts(admin).get(self._topic)):
            time.sleep(0.5)
        return partition_count
