"""Checkpointing of a stage instance to its partition of a Faust table and to the table's changelog."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

import numpy as np
from rocksdict import Rdict

from ripieno.compute.cpu import get_platform_fingerprint
from ripieno.kafka.checkpoints import snapshots
from ripieno.kafka.checkpoints.snapshots import SnapshotManifest
from ripieno.kafka.client import clients
from ripieno.kafka.client.partitions import PartitionAdmin
from ripieno.kafka.client.topics import TopicNames
from ripieno.pipeline import formats
from ripieno.pipeline.topology import Role
from ripieno.settings import Settings

logger = logging.getLogger("ripieno")


class SnapshotStore(Protocol):
    """The local store that materializes a changelog topic."""

    def get_partition(self, partition: int) -> Rdict:
        """Return the RocksDB database of `partition`."""

    def skip_offsets(self, topic: str, partition: int, offsets: range) -> None:
        """Mark `offsets` as already stored, so that recovery skips them.

        This has no effect unless they directly follow the last applied offset of the partition.
        """


class ChangelogContext:
    """Kafka clients shared by a worker's checkpointers, and an executor that serializes their uploads."""

    def __init__(self, settings: Settings, role: Role, counters: Counter[str]) -> None:
        names = TopicNames(settings.app)
        self.topic, self.inbox_topic = names.get_changelog_topic(role), names.get_inbox_topic(role)
        self.partition_admin, self.sender = PartitionAdmin(settings), clients.Sender(settings)
        self.executor = ThreadPoolExecutor(1, "checkpoint")
        self.role_name = role.name
        self.counters = counters
        self.platform_fingerprint = get_platform_fingerprint()


class Checkpointer:
    """Saves and loads the snapshots of one stage instance."""

    def __init__(self, changelog: ChangelogContext, store: SnapshotStore, instance: int) -> None:
        self._changelog, self._store, self._instance = changelog, store, instance
        self._table = store.get_partition(instance)
        self._upload_future: Future[None] | None = None

    def load_snapshot(self) -> tuple[SnapshotManifest, dict[str, np.ndarray]] | None:
        """Return the manifest and the upgraded arrays of the newest intact snapshot, or None."""
        for manifest in snapshots.list_manifests(self._table):
            try:
                arrays = snapshots.read_pages(self._table, manifest)
                return manifest, formats.upgrade_state(self._changelog.role_name, arrays, manifest.format)
            except snapshots.CorruptSnapshotError as error:
                logger.warning("Skipping a corrupt snapshot in %s: %s.", self._changelog.topic, error)
        return None

    def save_snapshot(
        self,
        arrays: Mapping[str, np.ndarray],
        barrier: int,
        resume_offset: int,
        flush_outputs: Callable[[], None],
    ) -> None:
        """Copy the state to the local table, then commit the checkpoint in the background.

        Args:
            arrays: The stage's state, which may be modified once this returns.
            barrier: Number of the last block included in the state.
            resume_offset: Inbox offset from which recovery replays.
            flush_outputs: Blocks until Kafka has acknowledged the stage's outputs. It is called before the
                manifest is sent.
        """
        self.flush()
        manifest = snapshots.write_pages(
            self._table, arrays, barrier, resume_offset, self._changelog.platform_fingerprint
        )
        self._upload_future = self._changelog.executor.submit(
            self._commit_checkpoint, manifest, flush_outputs
        )

    def flush(self) -> None:
        """Block until the pending upload has finished, and raise its error if it failed."""
        if self._upload_future:
            self._upload_future.result()

    def raise_if_failed(self) -> None:
        """Raise the error of a failed upload, without blocking."""
        if self._upload_future and self._upload_future.done():
            self._upload_future.result()

    def _commit_checkpoint(self, manifest: SnapshotManifest, flush_outputs: Callable[[], None]) -> None:
        """Upload the snapshot, then delete the records that it makes obsolete.

        Each step starts after Kafka has acknowledged the previous one, so a crash between steps is safe.
        """
        try:
            self._send_pages(manifest)
            flush_outputs()
            self._send_manifest(manifest)
            self._store_manifest(manifest)
            self._delete_obsolete_records()
        except clients.KafkaUnreachableError as error:
            logger.warning("The checkpoint at block %d is incomplete. %s", manifest.barrier, error)
        else:
            self._changelog.counters["checkpoints"] += 1

    def _send_pages(self, manifest: SnapshotManifest) -> None:
        changelog = self._changelog
        manifest.first_page_offset = self._get_end_offset()
        for key in manifest.iter_page_keys():
            changelog.sender.send(changelog.topic, key, self._table[key], partition=self._instance)
        changelog.sender.flush()

    def _send_manifest(self, manifest: SnapshotManifest) -> None:
        changelog = self._changelog
        changelog.sender.send(changelog.topic, *manifest.to_record(), partition=self._instance)
        changelog.sender.flush()

    def _store_manifest(self, manifest: SnapshotManifest) -> None:
        self._table.put(*manifest.to_record())
        # Recovery may skip this range only if no other writer's records are interleaved.
        offsets = range(manifest.first_page_offset, self._get_end_offset())
        if len(offsets) == sum(len(array.checksums) for array in manifest.arrays) + 1:
            self._store.skip_offsets(self._changelog.topic, self._instance, offsets)
        self._table.flush()

    def _delete_obsolete_records(self) -> None:
        """Delete the inbox records, changelog records and local pages that no retained snapshot needs."""
        changelog = self._changelog
        retained_manifests = snapshots.list_manifests(self._table)[: snapshots.RETAINED_SNAPSHOT_COUNT]
        if len(retained_manifests) == snapshots.RETAINED_SNAPSHOT_COUNT:
            changelog.partition_admin.delete_records(
                changelog.inbox_topic,
                self._instance,
                min(manifest.resume_offset for manifest in retained_manifests),
            )
            changelog.partition_admin.delete_records(
                changelog.topic,
                self._instance,
                min(manifest.first_page_offset for manifest in retained_manifests),
            )
            snapshots.delete_snapshots_before(self._table, retained_manifests[-1].barrier)

    def _get_end_offset(self) -> int:
        return self._changelog.partition_admin.get_offset_range(self._changelog.topic, self._instance).stop
