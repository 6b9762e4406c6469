"""Child processes and temporary directories that cannot outlive this process, and free loopback ports."""

import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

LOOPBACK = "127.0.0.1"

# The shell execs the command, so the pid is the command's. A subshell blocks on a pipe whose write end only
# the parent holds. When the parent exits, even by SIGKILL, the subshell reads EOF and kills the group.
_KILL_ON_PARENT_EXIT_SCRIPT = (
    'exec 3<&0; (read _ <&3; kill -KILL 0) >/dev/null 2>&1 & exec "$@" </dev/null 3<&-'
)
# EOF without a line means that the parent was killed, so wait 1 s for its children to exit before deleting.
_CLEANUP_SCRIPT = 'read _ || sleep 1; rm -rf -- "$0"'


def spawn_process(command: Sequence[str | os.PathLike[str]], **options: Any) -> subprocess.Popen[bytes]:
    """Start `command` as a child that is killed when this process exits. `options` go to `Popen`.

    The child runs in its own session, so it does not receive the terminal's Ctrl-C.
    """
    return subprocess.Popen(
        ["/bin/sh", "-c", _KILL_ON_PARENT_EXIT_SCRIPT, "ripieno", *command],
        stdin=subprocess.PIPE,
        start_new_session=True,
        **options,
    )


def terminate_processes(children: Iterable[subprocess.Popen[bytes]], grace_seconds: float) -> None:
    """Send SIGTERM to `children` from `spawn_process`, and kill their groups after at most `grace_seconds`.

    With `grace_seconds` of 0, kill them immediately.
    """
    children = list(children)
    deadline = time.monotonic() + grace_seconds
    try:
        for child in children if grace_seconds else ():
            child.terminate()
        while time.monotonic() < deadline and any(child.poll() is None for child in children):
            time.sleep(0.02)
    finally:
        for child in children:
            child.kill()
            child.wait()
            if child.stdin:
                child.stdin.close()


@contextmanager
def create_temporary_directory(prefix: str) -> Iterator[Path]:
    """Yield a new directory named with `prefix`, which is deleted on exit even if this process is killed."""
    directory = tempfile.mkdtemp(prefix=prefix)
    cleanup_process = subprocess.Popen(
        ["/bin/sh", "-c", _CLEANUP_SCRIPT, directory], stdin=subprocess.PIPE, start_new_session=True
    )
    try:
        yield Path(directory)
    finally:
        cleanup_process.communicate(b"now\n")


def find_free_port() -> int:
    """Return a loopback TCP port that is currently free. The port is not reserved."""
    with socket.create_server((LOOPBACK, 0)) as listener:
        return listener.getsockname()[1]
