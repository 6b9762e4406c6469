"""Tests for `atomic_write`."""

import os
import stat
from pathlib import Path

import pytest

from ripieno_common.files import atomic_write


def write_atomically(path, text):
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(text)


def get_file_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_failed_write_keeps_old_file_and_removes_temporary_file(tmp_path):
    write_atomically(path := tmp_path / ("🎻" * 63), "old")
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as temporary_path:
        temporary_path.write_text("half")
        raise KeyboardInterrupt
    assert (path.read_text(), list(tmp_path.iterdir())) == ("old", [path])


@pytest.mark.parametrize("permissions", [0o600, 0o400, 0o664])
def test_permissions_are_preserved_and_temporary_file_is_private(tmp_path, permissions):
    write_atomically(path := tmp_path / "file", "old")
    (tmp_path / "plain").touch()
    assert get_file_mode(path) == get_file_mode(tmp_path / "plain")
    path.chmod(permissions)
    with atomic_write(path) as temporary_path:
        temporary_path.write_text("new")
        assert (get_file_mode(temporary_path), path.read_text()) == (0o600, "old")
    assert (get_file_mode(path), path.read_text()) == (permissions, "new")


def test_fsyncs_file_before_rename_and_directory_after(tmp_path, monkeypatch):
    path, synced = tmp_path / "file", []
    monkeypatch.setattr(
        os, "fsync", lambda descriptor: synced.append((os.fstat(descriptor).st_ino, path.exists()))
    )
    write_atomically(path, "new")
    assert synced == [(path.stat().st_ino, False), (tmp_path.stat().st_ino, True)]


def test_symlink_is_preserved(tmp_path):
    (link := tmp_path / "link").symlink_to("file")
    write_atomically(link, "new")
    assert (link.readlink(), (tmp_path / "file").read_text()) == (Path("file"), "new")


def test_fifo_is_written_directly(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write_atomically(pipe, "through")
        assert (reader.read(), pipe.is_fifo()) == ("through", True)
