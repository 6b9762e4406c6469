"""The snapshot format: pages, manifests and corruption detection."""

import numpy as np
import pytest
from rocksdict import Options, Rdict

from ripieno.errors import UserError
from ripieno.kafka.checkpoints import snapshots

ARRAYS = {
    "large": np.random.default_rng(0).random((3, snapshots.PAGE_BYTES // 10), np.float32),
    "empty": np.zeros((0, 4), np.int64),
    "flags": np.array([True, False]),
}


@pytest.fixture
def table(tmp_path):
    database = Rdict(str(tmp_path / "table"), Options(raw_mode=True))
    yield database
    database.close()


def save_snapshot(table, arrays, barrier):
    manifest = snapshots.write_pages(table, arrays, barrier, resume_offset=0)
    table.put(*manifest.to_record())
    return manifest


def test_snapshot_round_trip(table):
    save_snapshot(table, ARRAYS, 7)
    actual = snapshots.read_pages(table, *snapshots.list_manifests(table))
    assert actual.keys() == ARRAYS.keys()
    for name, array in ARRAYS.items():
        np.testing.assert_array_equal(actual[name], array, strict=True)


def test_zombie_writer_cannot_corrupt_snapshot(table):
    manifest = save_snapshot(table, ARRAYS, 7)
    snapshots.write_pages(table, {name: array[::-1] for name, array in ARRAYS.items()}, 7, 0)
    np.testing.assert_array_equal(snapshots.read_pages(table, manifest)["large"], ARRAYS["large"])


@pytest.mark.parametrize("corrupt_page", [Rdict.delete, lambda table, key: table.put(key, table[key][::-1])])
def test_missing_or_modified_page_is_detected(table, corrupt_page):
    manifest = save_snapshot(table, ARRAYS, 7)
    corrupt_page(table, next(manifest.iter_page_keys()))
    with pytest.raises(snapshots.CorruptSnapshotError):
        snapshots.read_pages(table, manifest)


def test_non_numeric_dtype_is_rejected(table):
    manifest = save_snapshot(table, {"pointers": np.arange(4)}, 7)
    manifest.arrays[0].dtype = "O"
    with pytest.raises(snapshots.CorruptSnapshotError):
        snapshots.read_pages(table, manifest)


def test_deleting_old_snapshots_removes_their_pages(table):
    manifests = [save_snapshot(table, ARRAYS, barrier) for barrier in (9, 16, 300)]
    snapshots.delete_snapshots_before(table, 16)
    assert snapshots.list_manifests(table) == [manifests[2], manifests[1]]
    assert set(table.keys()) == {
        key for manifest in manifests[1:] for key in (manifest.to_record()[0], *manifest.iter_page_keys())
    }


def test_newer_format_is_rejected(table):
    key, value = save_snapshot(table, ARRAYS, 7).to_record()
    table.put(key, bytes([value[0] + 1]) + value[1:])
    with pytest.raises(UserError, match="Upgrade Ripieno"):
        snapshots.list_manifests(table)
