"""Direct access to the snapshots in a changelog topic, for processes without a local table."""

from collections.abc import Iterator, Mapping

import numpy as np
from confluent_kafka import Message

from ripieno.compute.cpu import get_platform_fingerprint
from ripieno.kafka.checkpoints import snapshots
from ripieno.kafka.checkpoints.snapshots import SnapshotManifest
from ripieno.kafka.client import clients
from ripieno.kafka.client.partitions import PartitionKey, read_records
from ripieno.settings import Settings

_SEARCH_BATCH_SIZE = 64


class _ChangelogPageSource:
    """A forward-only `PageSource` over changelog records.

    A snapshot's pages are in order, but a zombie writer's records may be interleaved.
    """

    def __init__(self, records: Iterator[Message]) -> None:
        self._records = records

    def get(self, key: bytes) -> bytes | None:
        return next((record.value() for record in self._records if record.key() == key), None)


class _ChangelogPageSink:
    """A `PageSink` that produces to one changelog partition."""

    def __init__(self, sender: clients.Sender, partition_key: PartitionKey) -> None:
        self._sender, self._partition_key = sender, partition_key

    def put(self, key: bytes, value: bytes) -> None:
        self._sender.send(self._partition_key[0], key, value, partition=self._partition_key[1])

    def flush(self) -> None:
        self._sender.flush()


def iter_manifests(
    settings: Settings, partition_key: PartitionKey, offset_range: range
) -> Iterator[tuple[int, SnapshotManifest]]:
    """Yield (offset, manifest) for each manifest in `offset_range` of a changelog partition, newest first."""
    batch_size = 1  # The last record is a manifest, unless a checkpoint is in progress.
    while offset_range:
        records = [
            (record.offset() or 0, record.key() or b"", record.value())
            for record in read_records(settings, {partition_key: offset_range[-batch_size:]})
        ]
        for offset, key, value in reversed(records):
            if value and snapshots.is_manifest_key(key):
                yield offset, snapshots.decode_manifest(value)
        offset_range, batch_size = offset_range[:-batch_size], _SEARCH_BATCH_SIZE


def load_snapshot(
    settings: Settings, partition_key: PartitionKey, manifest_offset: int, manifest: SnapshotManifest
) -> dict[str, np.ndarray]:
    """Return the arrays of `manifest`, which is at `manifest_offset`, or raise `CorruptSnapshotError`."""
    records = read_records(settings, {partition_key: range(manifest.first_page_offset, manifest_offset)})
    return snapshots.read_pages(_ChangelogPageSource(records), manifest)


def save_snapshot(
    sender: clients.Sender, partition_key: PartitionKey, arrays: Mapping[str, np.ndarray], barrier: int
) -> None:
    """Write `arrays` to a changelog partition as the snapshot after block `barrier`, with resume offset 0."""
    page_sink = _ChangelogPageSink(sender, partition_key)
    manifest = snapshots.write_pages(page_sink, arrays, barrier, 0, get_platform_fingerprint())
    page_sink.flush()
    page_sink.put(*manifest.to_record())
    page_sink.flush()
