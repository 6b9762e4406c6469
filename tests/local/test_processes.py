"""Tests that child processes and temporary directories do not outlive their parent."""

import subprocess
import sys
from pathlib import Path

import psutil

from ripieno.local.processes import create_temporary_directory, spawn_process, terminate_processes
from tests.cli.process_helpers import wait_for_exit
from tests.kafka.support.deployment import wait_until

PARENT_SCRIPT = """
import time
from ripieno.local.processes import create_temporary_directory, spawn_process
with create_temporary_directory("ripieno-test-") as directory:
    child = spawn_process(["sh", "-c", "sleep 600 & echo started; wait"], stdout=-1)
    child.stdout.readline()
    print(directory, flush=True)
    time.sleep(600)
"""


def get_descendants_if_sleep_started(parent):
    """Return the descendants of `parent` if one is `sleep`, or else None.

    The shell prints "started" after the fork, which may be before the child has executed `sleep`.
    """
    descendants = psutil.Process(parent.pid).children(recursive=True)
    return descendants if "sleep" in [process.name() for process in descendants] else None


def test_killed_parent_leaves_no_processes_or_directory():
    with subprocess.Popen([sys.executable, "-c", PARENT_SCRIPT], stdout=subprocess.PIPE, text=True) as parent:
        try:
            directory = Path(parent.stdout.readline().strip())
            assert directory.name.startswith("ripieno-test-") and directory.is_dir()
            descendants = wait_until(lambda: get_descendants_if_sleep_started(parent))
        finally:
            parent.kill()
    wait_for_exit(descendants)
    wait_until(lambda: not directory.exists())


def test_child_ignoring_sigterm_is_killed():
    child = spawn_process(["sh", "-c", "trap '' TERM; echo ready; sleep 600"], stdout=subprocess.PIPE)
    with child.stdout:
        child.stdout.readline()
    terminate_processes([child], grace_seconds=0.1)
    assert child.returncode == -9


def test_temporary_directory_is_removed_on_exit():
    with create_temporary_directory("ripieno-test-") as directory:
        (directory / "file").touch()
    assert not directory.exists()
