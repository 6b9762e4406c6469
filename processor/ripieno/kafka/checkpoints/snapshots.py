"""The snapshot format: arrays split into pages, plus a manifest that lists the pages' checksums.

A page's key contains its barrier and checksum, so a zombie writer can add pages but cannot corrupt one.
"""

from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import msgspec
import numpy as np
import xxhash
from rocksdict import Rdict

from ripieno.pipeline import formats

PAGE_BYTES = 512 << 10
RETAINED_SNAPSHOT_COUNT = 2

_PAGES_PER_FLUSH = 64
_PAGE_PREFIX, _MANIFEST_PREFIX = b"#", b"m"


class CorruptSnapshotError(Exception):
    """A page is missing or fails its checksum, or the manifest lists a non-numeric array."""


class ArrayMetadata(msgspec.Struct, forbid_unknown_fields=True):
    """The name, dtype and shape of a snapshot array, and the XXH3 checksum of each of its pages."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    checksums: list[int]


class SnapshotManifest(msgspec.Struct, forbid_unknown_fields=True):
    """The index of a snapshot. It is written after the pages, and commits the snapshot."""

    barrier: int
    """Number of the last block included in the state."""
    resume_offset: int
    """Inbox offset from which recovery replays."""
    arrays: list[ArrayMetadata]
    first_page_offset: int = 0
    """Changelog offset at which the snapshot's pages begin."""
    platform_fingerprint: str = ""
    """The release and CPU type that computed the state."""
    format: int = 1

    def to_record(self) -> tuple[bytes, bytes]:
        """Return the record key and value. The value is the format version byte followed by MessagePack."""
        key = _build_key_prefix(_MANIFEST_PREFIX, self.barrier)
        return key, bytes([self.format]) + msgspec.msgpack.encode(self)

    def iter_page_keys(self) -> Iterator[bytes]:
        """Return the keys of all pages, in write order."""
        checksums = (checksum for array in self.arrays for checksum in array.checksums)
        return (
            _build_page_key(self.barrier, page_index, checksum)
            for page_index, checksum in enumerate(checksums)
        )


class PageSink(Protocol):
    """A key-value store to which pages are written."""

    def put(self, key: bytes, value: bytes, /) -> None: ...

    def flush(self) -> None: ...


class PageSource(Protocol):
    """A key-value store from which pages are read. `get` returns None for a missing key."""

    def get(self, key: bytes, /) -> Any: ...


def write_pages(
    table: PageSink,
    arrays: Mapping[str, np.ndarray],
    barrier: int,
    resume_offset: int,
    platform_fingerprint: str = "",
) -> SnapshotManifest:
    """Write `arrays` to `table` as pages, and return a manifest that holds the remaining arguments.

    The snapshot is not valid until the caller has stored the manifest too.
    """
    manifest = SnapshotManifest(barrier, resume_offset, [], 0, platform_fingerprint, formats.STATE)
    page_index = 0
    for name, array in arrays.items():
        checksums = []
        for page in _split_pages(np.ascontiguousarray(array)):
            checksums.append(xxhash.xxh3_64_intdigest(page))
            table.put(_build_page_key(barrier, page_index, checksums[-1]), page.tobytes())
            page_index += 1
            if page_index % _PAGES_PER_FLUSH == 0:
                # A `put` that blocks on disk I/O holds the GIL, whereas `flush` releases it.
                table.flush()
        manifest.arrays.append(ArrayMetadata(name, array.dtype.str, array.shape, checksums))
    return manifest


def read_pages(table: PageSource, manifest: SnapshotManifest) -> dict[str, np.ndarray]:
    """Return the arrays of `manifest` from `table`, by name, or raise `CorruptSnapshotError`."""
    arrays, keys = {}, manifest.iter_page_keys()
    for metadata in manifest.arrays:
        if np.dtype(metadata.dtype).kind not in "biuf":
            raise CorruptSnapshotError(f"array {metadata.name} has the non-numeric dtype {metadata.dtype}")
        arrays[metadata.name] = np.empty(metadata.shape, metadata.dtype)
        for page, checksum in zip(_split_pages(arrays[metadata.name]), metadata.checksums, strict=True):
            data = table.get(next(keys))
            if data is None or xxhash.xxh3_64_intdigest(data) != checksum:
                raise CorruptSnapshotError(
                    f"a page of {metadata.name} at block {manifest.barrier} is missing or fails its checksum"
                )
            page[:] = data
    return arrays


def list_manifests(table: Rdict) -> list[SnapshotManifest]:
    """Return the manifests in `table`, newest first."""
    manifests = []
    for key, value in table.items(from_key=_MANIFEST_PREFIX):
        assert isinstance(key, bytes) and is_manifest_key(key)
        manifests.append(decode_manifest(value))
    return manifests[::-1]


def is_manifest_key(key: bytes) -> bool:
    return key.startswith(_MANIFEST_PREFIX)


def decode_manifest(value: bytes) -> SnapshotManifest:
    """Decode a manifest record's `value`, upgrading it from an older format if necessary."""
    return msgspec.msgpack.decode(formats.upgrade_marker(value[1:], value[0]), type=SnapshotManifest)


def delete_snapshots_before(table: Rdict, barrier: int) -> None:
    """Delete the manifests and pages in `table` whose barrier is less than `barrier`."""
    for type_prefix in (_MANIFEST_PREFIX, _PAGE_PREFIX):
        table.delete_range(type_prefix, _build_key_prefix(type_prefix, barrier))
    # Force a compaction, since deleted pages otherwise stay on disk until RocksDB rewrites their files.
    table.compact_range(_PAGE_PREFIX, _build_key_prefix(_PAGE_PREFIX, barrier))


def _split_pages(array: np.ndarray) -> list[memoryview]:
    """Return byte views of the contiguous `array`, each of at most `PAGE_BYTES`."""
    data = array.reshape(-1).view(np.uint8).data
    return [data[start : start + PAGE_BYTES] for start in range(0, len(data), PAGE_BYTES)]


def _build_key_prefix(type_prefix: bytes, barrier: int) -> bytes:
    return b"%s%016x" % (type_prefix, barrier)


def _build_page_key(barrier: int, page_index: int, checksum: int) -> bytes:
    return b"%s/%08x/%016x" % (_build_key_prefix(_PAGE_PREFIX, barrier), page_index, checksum)
