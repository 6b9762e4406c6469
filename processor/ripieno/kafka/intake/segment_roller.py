"""Forced segment rolls, which enforce the erasure deadline on idle compacted topics.

Kafka compacts only closed segments, and rolls a segment only when a later record arrives. An idle partition
therefore periodically gets a tombstone with an empty key, in a transaction that is then aborted.
"""

import logging
import threading
import time
from collections.abc import Callable, Collection
from contextlib import closing
from functools import partial

from confluent_kafka import KafkaException, TopicPartition

from ripieno.errors import UserError
from ripieno.kafka.client import clients, topics
from ripieno.kafka.client.partitions import PartitionAdmin
from ripieno.kafka.intake.erasures import clear_erased_attributes
from ripieno.pipeline.topology import INTAKE
from ripieno.settings import Settings

ROLL_INTERVAL_SECONDS = 1800.0
"""Idle time after which intake writes to a topic that contains user data."""

_RETRY_INTERVAL_SECONDS = 60.0
_TRANSACTION_TIMEOUT_MS = 20_000

logger = logging.getLogger("ripieno")


class SegmentRoller:
    """A background thread that rolls segments and clears erased users' attributes until it is closed.

    Kafka errors are logged and retried, and never stop intake.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings, self._closed_event = settings, threading.Event()
        threading.Thread(target=self._run_loop, name="segment-roller", daemon=True).start()

    def close(self) -> None:
        self._closed_event.set()

    def _run_loop(self) -> None:
        settings, names = self._settings, topics.TopicNames(self._settings.app)
        jobs: list[Callable[[], None]] = [
            partial(roll_segments, settings, [names.recommendations, names.memberships])
        ]
        for source_names in topics.list_source_apps(settings):
            jobs += [
                partial(clear_erased_attributes, settings, source_names.users),
                partial(roll_segments, settings, [source_names.users]),
            ]
        while not self._closed_event.is_set():
            delay_seconds = ROLL_INTERVAL_SECONDS
            for job in jobs:
                try:
                    job()
                except (UserError, KafkaException) as error:
                    logger.warning("Erased data may remain in Kafka past the erasure deadline. %s", error)
                    delay_seconds = min(delay_seconds, _RETRY_INTERVAL_SECONDS)
            self._closed_event.wait(delay_seconds)


def roll_segments(settings: Settings, topic_names: Collection[str]) -> None:
    """Write an aborted record to each non-empty partition of `topic_names` that has been idle.

    A partition is idle if it has no record from the last `ROLL_INTERVAL_SECONDS`.
    """
    layout = topics.get_topic_layout(clients.create_admin_client(settings), topic_names)
    offset_ranges = PartitionAdmin(settings).get_offset_ranges(topics.list_partition_keys(layout))
    cutoff_ms = int((time.time() - ROLL_INTERVAL_SECONDS) * 1000)
    offset_queries = [
        TopicPartition(*partition_key, cutoff_ms)
        for partition_key, offsets in offset_ranges.items()
        if offsets
    ]
    if not offset_queries:
        return
    with clients.translate_kafka_errors(f"write to {', '.join(topic_names)}"):
        with closing(clients.create_consumer(settings)) as consumer:
            recent_offsets = consumer.offsets_for_times(offset_queries, clients.REQUEST_TIMEOUT_SECONDS)
        idle_partitions = [result for result in recent_offsets if result.offset < 0]
        if not idle_partitions:
            return
        sender = clients.Sender(
            settings,
            {
                "transactional.id": topics.TopicNames(settings.app).add_prefix(INTAKE),
                "transaction.timeout.ms": _TRANSACTION_TIMEOUT_MS,
                "message.timeout.ms": _TRANSACTION_TIMEOUT_MS,
            },
        )
        sender.producer.init_transactions(clients.REQUEST_TIMEOUT_SECONDS)
        sender.producer.begin_transaction()
        for topic_partition in idle_partitions:
            sender.send(topic_partition.topic, b"", None, partition=topic_partition.partition)
        sender.flush()
        sender.producer.abort_transaction(clients.REQUEST_TIMEOUT_SECONDS)
