"""The supervisor, which runs each role in a child process and restarts it when it exits."""

import contextlib
import logging
import multiprocessing
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from typing import Self

from ripieno import terminal
from ripieno.errors import USER_ERROR_EXIT_CODE, UserError
from ripieno.local.processes import spawn_process, terminate_processes
from ripieno.local.role import COMPILER_ROLE
from ripieno.pipeline.topology import INTAKE
from ripieno.settings import Settings

STOP_TIMEOUT_SECONDS = 15.0
INITIAL_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS = 0.5, 30.0
"""Bounds of the restart delay. It doubles on each exit, and resets once a child outlives the maximum."""

CHILD_COMMAND = (sys.executable, "-P", "-m", "ripieno.local.role")

logger = logging.getLogger(__name__)


class _ChildProcess:
    """One role's process, with its settings connection and restart state."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.backoff_seconds = 0.0
        self.start()

    def start(self) -> None:
        """Spawn the process, and forward its output to stderr with the role's name as a prefix."""
        self._connection, child_connection = multiprocessing.Pipe()
        with child_connection:
            self.process = spawn_process(
                [*CHILD_COMMAND, self.name, str(child_connection.fileno())],
                pass_fds=[child_connection.fileno()],
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
        self.start_time = time.monotonic()
        self.restart_time: float | None = None
        self.has_settings = False
        self._output_thread = threading.Thread(target=self._forward_output, args=[self.process], daemon=True)
        self._output_thread.start()

    def send_settings(self, settings: Settings, log_level: int) -> None:
        """Send `settings` and `log_level` to the child, once per start."""
        if not self.has_settings:
            self.has_settings = True
            with contextlib.suppress(ConnectionError):
                self._connection.send((settings, log_level))

    def reap(self) -> None:
        """Release the resources of an exited child, and raise the `UserError` that it reported, if any."""
        terminate_processes([self.process], grace_seconds=0)
        self._output_thread.join(timeout=1)
        with self._connection, contextlib.suppress(EOFError, ConnectionError):
            if self.process.returncode == USER_ERROR_EXIT_CODE:
                raise UserError(self._connection.recv())

    def _forward_output(self, process: subprocess.Popen[bytes]) -> None:
        assert process.stdout
        with process.stdout as lines:
            for line in lines:
                terminal.print_message(f"{self.name}: {line.decode(errors='replace').rstrip()}")


class Supervisor:
    """Runs a child process for each role in `settings_by_role`, logging at `log_level`.

    Children are spawned at once so that they can import their modules. `poll` sends their settings, which
    starts their work, once the kernels are compiled. Intake needs no kernels and does not wait.
    """

    def __init__(self, settings_by_role: Mapping[str, Settings], log_level: int = logging.INFO) -> None:
        self._settings_by_role = settings_by_role
        self._log_level = log_level
        self._children = [_ChildProcess(name) for name in settings_by_role]
        self._compiler: _ChildProcess | None = None
        if model_roles := [name for name in settings_by_role if name != INTAKE]:
            self._compiler = _ChildProcess(COMPILER_ROLE)
            self._compiler.send_settings(settings_by_role[model_roles[0]], logging.INFO)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop(STOP_TIMEOUT_SECONDS)

    def stop(self, grace_seconds: float) -> None:
        """Send SIGTERM to all children, and kill those that still run after `grace_seconds`."""
        terminate_processes(
            (child.process for child in [*self._children, self._compiler] if child), grace_seconds
        )

    def poll(self) -> None:
        """Send settings to waiting children and restart exited ones. Call this several times per second.

        Raises a child's `UserError`, since a restart would not fix it.
        """
        if self._compiler and self._compiler.process.poll() is not None:
            # If the compiler crashed, each role compiles its own kernels and reports any error.
            compiler, self._compiler = self._compiler, None
            compiler.reap()
        for child in self._children:
            if child.restart_time is not None:
                if time.monotonic() >= child.restart_time:
                    child.start()
            elif child.process.poll() is not None:
                self._schedule_restart(child)
            elif child.name == INTAKE or not self._compiler:
                child.send_settings(self._settings_by_role[child.name], self._log_level)

    def _schedule_restart(self, child: _ChildProcess) -> None:
        child.reap()
        now, exit_code = time.monotonic(), child.process.returncode
        was_stable = now - child.start_time > MAX_BACKOFF_SECONDS
        child.backoff_seconds = (
            INITIAL_BACKOFF_SECONDS
            if was_stable
            else min(max(2 * child.backoff_seconds, INITIAL_BACKOFF_SECONDS), MAX_BACKOFF_SECONDS)
        )
        child.restart_time = now + child.backoff_seconds
        cause = f"signal {-exit_code}" if exit_code < 0 else f"status {exit_code}"
        logger.warning("%s exited with %s. Restarting in %g s.", child.name, cause, child.backoff_seconds)
