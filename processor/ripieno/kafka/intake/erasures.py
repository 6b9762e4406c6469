"""The `APP.erasures` topic: digests of erased user ids, for models that reprocess the same input later."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

import msgspec
from confluent_kafka import Message

from ripieno.kafka.client import clients, topics
from ripieno.kafka.client.partitions import PartitionAdmin, PartitionKey, read_records
from ripieno.pipeline.blocks.entries import ErasureRecord
from ripieno.pipeline.ids.deletion_registry import DeletionRegistry
from ripieno.settings import Settings

_TOMBSTONE_HEADERS = [("ripieno", b"forgotten")]
"""Headers that identify the tombstones that Ripieno writes to `APP.users`."""


class ErasureTimes(msgspec.Struct):
    """The JSON value of an erasure record: `records_before` and `events_before` of an `ErasureRecord`."""

    at: int
    until: int


def encode_erasures(parts: Iterable[object]) -> list[tuple[bytes, bytes]]:
    """Return a Kafka (key, value) pair for each `ErasureRecord` in `parts`."""
    return [
        (part.digest.encode(), msgspec.json.encode(ErasureTimes(part.records_before, part.events_before)))
        for part in parts
        if isinstance(part, ErasureRecord)
    ]


def read_erasures(settings: Settings, topic: str) -> Iterator[ErasureRecord]:
    """Yield the erasures in `topic`, skipping malformed records."""
    for record in _read_topic(settings, topic):
        with suppress(msgspec.DecodeError, UnicodeError):
            times = msgspec.json.decode(record.value() or b"", type=ErasureTimes)
            yield ErasureRecord((record.key() or b"").decode(), times.at, times.until)


def clear_erased_attributes(settings: Settings, topic: str) -> None:
    """Write a tombstone to `topic` for each erased user whose latest attributes precede the `forget`.

    Writing it when the `forget` is processed would, in a replay, delete a returning user's new attributes.
    """
    deletion_registry = DeletionRegistry()
    for names in topics.list_source_apps(settings):
        for erasure in read_erasures(settings, names.erasures):
            deletion_registry.record_deletion(erasure.digest, erasure.records_before, erasure.events_before)
    if not deletion_registry.cutoffs:
        return
    sender = clients.Sender(settings, {"message.timeout.ms": int(clients.REQUEST_TIMEOUT_SECONDS * 1000)})
    keys_to_delete: set[tuple[bytes, int | None]] = set()
    # The second pass reads records produced during the first, so that no tombstone deletes newer attributes.
    next_offsets: dict[PartitionKey, int] = {}
    for _ in range(2):
        for record in _read_topic(settings, topic, next_offsets):
            key = record.key() or b""
            is_erased = deletion_registry.is_record_deleted(
                key.decode(errors="replace"), record.timestamp()[1]
            )
            if is_erased and record.value() is not None:
                keys_to_delete.add((key, record.partition()))
            else:
                keys_to_delete.discard((key, record.partition()))
    with clients.translate_kafka_errors(f"write to {topic}"):
        for key, partition in keys_to_delete:
            sender.send(topic, key, None, partition=partition, headers=_TOMBSTONE_HEADERS)
        sender.flush()


def is_erasure_tombstone(record: Message) -> bool:
    """Return whether `clear_erased_attributes` wrote `record`, whose erasure the model already has."""
    return record.value() is None and record.headers() == _TOMBSTONE_HEADERS


def _read_topic(
    settings: Settings, topic: str, next_offsets: dict[PartitionKey, int] | None = None
) -> Iterator[Message]:
    """Return the committed records of `topic`, or none if it does not exist.

    `next_offsets` gives the start offsets, and is updated in place to the end offsets.
    """
    next_offsets = {} if next_offsets is None else next_offsets
    offset_ranges = PartitionAdmin(settings).get_offset_ranges(
        topics.list_partition_keys(topics.get_topic_layout(clients.create_admin_client(settings), [topic]))
    )
    unread_ranges = {
        partition_key: range(next_offsets.get(partition_key, offsets.start), offsets.stop)
        for partition_key, offsets in offset_ranges.items()
    }
    next_offsets |= {partition_key: offsets.stop for partition_key, offsets in offset_ranges.items()}
    return read_records(settings, unread_ranges)
