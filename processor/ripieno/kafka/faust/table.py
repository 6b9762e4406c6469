"""The Faust table that stores snapshots, and its local RocksDB state directory.

The directory is only a cache of the changelog, so it is deleted whenever it may be invalid.
"""

import fcntl
import itertools
import logging
import secrets
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import faust
import rocksdict
from faust.stores.rocksdb import RocksDBOptions, Store
from faust.types import TP
from yarl import URL

from ripieno.errors import UserError
from ripieno.kafka.client import clients, topics
from ripieno.kafka.client.partitions import PartitionAdmin
from ripieno.pipeline.topology import Role
from ripieno.settings import Settings

_WRITE_BUFFER_BYTES = 16 << 20
_MIN_BLOB_BYTES = 4096
_CLUSTER_ID_FILE = "cluster"

logger = logging.getLogger("ripieno")


class StateDirectory:
    """A worker's local state directory, `ROLE-N/CHANGELOG_ID`.

    The constructor locks the first slot `ROLE-N` that no running worker has locked. It raises `UserError` if
    the directory is unusable, or if state from another cluster may be the only copy of a model.
    """

    def __init__(self, settings: Settings, role: Role) -> None:
        self._role_name = role.name
        admin = clients.create_admin_client(settings)
        topic = topics.TopicNames(settings.app).get_changelog_topic(role)
        if (changelog_id := topics.get_topic_id(admin, topic)) == topics.NULL_TOPIC_ID:
            # Without topic ids, state from a deleted topic is undetectable, so never reuse state.
            changelog_id = secrets.token_hex(8)
        with clients.translate_kafka_errors("get the cluster id"):
            cluster_id = admin.cluster_id(timeout=clients.REQUEST_TIMEOUT_SECONDS)
        try:
            slot_directory = self._acquire_slot(topics.get_state_directory(settings))
            if foreign_directory := self._find_foreign_state(slot_directory.parent, cluster_id, changelog_id):
                if not PartitionAdmin(settings).get_offset_range(topic).stop:
                    raise UserError(
                        f"{foreign_directory} contains a model from another Kafka cluster, and this cluster "
                        "has no snapshot. To migrate the model, run `ripieno backup` on the old cluster, "
                        "then `reset` and `restore` on this one. To start with an empty model, delete the "
                        "directory."
                    )
                logger.warning(
                    "Deleting the state in %s, which is from another Kafka cluster.", foreign_directory
                )
            # State from an earlier topic with the same name is invalid.
            self.path = slot_directory / changelog_id
            _clear_slot(slot_directory, exclude=self.path)
            (slot_directory / _CLUSTER_ID_FILE).write_text(cluster_id)
        except OSError as error:
            raise UserError(
                f"Cannot store state in {error.filename}: {error.strerror}. Use --state-dir."
            ) from None
        self.was_empty = not self.path.exists()

    def delete(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def delete_orphaned_copies(self) -> None:
        """Delete the state in this role's unlocked slots, which stopped workers have left."""
        for slot_directory in self.path.parents[1].glob(f"{self._role_name}-[0-9]*"):
            with suppress(BlockingIOError), _lock_slot(slot_directory):
                _clear_slot(slot_directory)

    def _find_foreign_state(self, root: Path, cluster_id: str, changelog_id: str) -> Path | None:
        """Return `root` if one of the role's slots has state that may be from another cluster, else None."""
        for slot_directory in root.glob(f"{self._role_name}-[0-9]*"):
            cluster_id_path = slot_directory / _CLUSTER_ID_FILE
            copy_names = {copy_path.name for copy_path in slot_directory.iterdir() if copy_path.is_dir()}
            copy_names -= {changelog_id, topics.NULL_TOPIC_ID}
            if copy_names and not (
                cluster_id_path.exists() and cluster_id_path.read_text() in (cluster_id, "")
            ):
                return root
        return None

    def _acquire_slot(self, root: Path) -> Path:
        """Lock and return the role's first free slot directory under `root`, creating it if necessary."""
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        for slot_index in itertools.count():
            slot_directory = root / f"{self._role_name}-{slot_index}"
            slot_directory.mkdir(exist_ok=True)
            with suppress(BlockingIOError):
                self._lock_file = _lock_slot(slot_directory)
                break
        return slot_directory


def _lock_slot(slot_directory: Path) -> IO[str]:
    """Return an open file that holds the slot's exclusive lock, or raise `BlockingIOError`."""
    lock_file = (slot_directory / "lock").open("w")
    try:
        fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock_file.close()
        raise
    return lock_file


def _clear_slot(slot_directory: Path, exclude: Path | None = None) -> None:
    for copy_path in slot_directory.iterdir():
        if copy_path.is_dir() and copy_path != exclude:
            shutil.rmtree(copy_path)


class _PageStoreOptions(RocksDBOptions):
    """RocksDB options for large, uncompressed values."""

    def as_options(self) -> rocksdict.Options:
        options = super().as_options()
        options.set_compression_type(rocksdict.DBCompressionType.none())
        # Store pages in blob files, which compaction deletes but never rewrites.
        options.set_enable_blob_files(True)
        options.set_min_blob_size(_MIN_BLOB_BYTES)
        options.set_keep_log_file_num(1)
        return options


class PageStore(Store):
    """A RocksDB `SnapshotStore` with small caches, since pages are large, written once and read once."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.rocksdb_options = _PageStoreOptions(
            write_buffer_size=_WRITE_BUFFER_BYTES,
            block_cache_size=1 << 20,
            max_open_files=64,
            use_rocksdict=True,
        )

    def get_partition(self, partition: int) -> rocksdict.Rdict:
        return self._db_for_partition(partition)

    def skip_offsets(self, topic: str, partition: int, offsets: range) -> None:
        topic_partition = TP(topic, partition)
        applied_offset = self.persisted_offset(topic_partition)
        if offsets.start == (0 if applied_offset is None else applied_offset + 1):
            self.set_persisted_offset(topic_partition, offsets[-1])

    def delete_partition(self, partition: int) -> None:
        """Close the database of `partition` and delete its files."""
        if partition in self._dbs:
            self._dbs.pop(partition).close()
        shutil.rmtree(self.partition_path(partition), ignore_errors=True)

    async def stop(self) -> None:
        """Keep the databases open until the process exits, since a checkpoint may still be writing."""

    def revoke_partitions(self, table: Any, tps: Iterable[TP]) -> None:
        for topic_partition in tps:
            if (
                topic_partition.topic in table.changelog_topic.topics
                and topic_partition.partition in self._dbs
            ):
                self._dbs.pop(topic_partition.partition).close()

    def _open_for_partition(self, partition: int) -> rocksdict.Rdict:
        """Open the database of `partition`, recreating it if it is unreadable."""
        try:
            table = super()._open_for_partition(partition)
            table.get(self.offset_key)
        except Exception as error:  # rocksdict raises plain `Exception`.
            logger.warning("Local state is unreadable and will be rebuilt from the changelog: %s", error)
            table = None
            shutil.rmtree(self.partition_path(partition), ignore_errors=True)
            table = super()._open_for_partition(partition)
        # The changelog serves as the write-ahead log. After a crash the table is stale but consistent.
        write_options = rocksdict.WriteOptions()
        write_options.disable_wal = True  # type: ignore[method-assign, assignment]
        table.set_write_options(write_options)
        return table


class PageTable(faust.Table):
    """A Faust table backed by a `PageStore`."""

    store_type: type[PageStore] = PageStore

    def _new_store(self) -> PageStore:
        return self.store_type(URL("rocksdb:"), self.app, self, table_name=self.name, loop=self.loop)
