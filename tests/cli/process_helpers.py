"""Helpers that run the `ripieno` CLI in a subprocess."""

import os
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil

from tests.kafka.support.deployment import wait_until

COMMAND = (sys.executable, "-m", "ripieno")
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
COMMAND_TIMEOUT_SECONDS = 480
"""Long enough to compile the kernels, and shorter than the per-test timeout."""


@contextmanager
def start_cli(*arguments, env=(), **options):
    """Start `ripieno` with `arguments`, yield the process, and kill it on exit.

    `env` is added to the environment, from which inherited `RIPIENO_` variables are removed. `options` go to
    `Popen`.
    """
    inherited_env = {name: value for name, value in os.environ.items() if not name.startswith("RIPIENO_")}
    command = [*COMMAND, *map(str, arguments)]
    with subprocess.Popen(command, env=inherited_env | dict(env), text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def run_cli(*arguments, expected_exit_code=0, stdin_text="", env=()):
    """Run `ripieno` to completion, and assert that it exits with `expected_exit_code` and no traceback."""
    with start_cli(*arguments, env=env, stdin=subprocess.PIPE, **PIPES) as process:
        stdout, stderr = process.communicate(stdin_text, COMMAND_TIMEOUT_SECONDS)
    assert process.returncode == expected_exit_code, stderr
    assert "Traceback" not in stderr
    return subprocess.CompletedProcess(arguments, expected_exit_code, stdout, stderr)


def wait_for_exit(processes):
    """Wait until all psutil `processes` have exited. A zombie counts as exited."""

    def is_alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    assert processes
    wait_until(lambda: not any(map(is_alive, processes)))
