"""Atomic, durable file writes: after a crash or power loss, a file has its old or its new content."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_MAX_NAME_PREFIX_LENGTH = 48
"""Characters of the target's name in a temporary file's name, which must fit in 255 bytes."""


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield the path of an empty temporary file, and rename it to `path` if the block succeeds.

    The caller must close the file within the block. The permissions of an existing `path` are preserved, and
    a symlink is followed. If `path` is a device or a pipe, it is yielded itself and written directly.
    """
    if path.exists() and not path.is_file():
        yield path
        return
    path = Path(os.path.realpath(path))
    temporary_path = path.with_name(f".{path.name[:_MAX_NAME_PREFIX_LENGTH]}.{secrets.token_hex(8)}")
    # The existing file may be private, so restrict the temporary file until the mode is copied.
    temporary_path.touch(0o600 if path.exists() else 0o666, exist_ok=False)
    try:
        yield temporary_path
        _fsync_path(temporary_path)
        with suppress(FileNotFoundError):
            shutil.copymode(path, temporary_path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
    with suppress(OSError):  # Some file systems cannot fsync a directory.
        _fsync_path(path.parent)


def _fsync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
