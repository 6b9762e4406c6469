"""Tests of the supervisor, with a stub script as the child process."""

import sys

import psutil
import pytest

from ripieno.errors import UserError
from ripieno.local import supervisor
from ripieno.local.supervisor import Supervisor
from ripieno.settings.loading import load_settings
from tests.cli.process_helpers import wait_for_exit
from tests.kafka.support.deployment import wait_until

SECRET = "correct-horse-battery-staple"
STUB_CHILD_SCRIPT = """
import os, sys, time
from multiprocessing.connection import Connection
name, connection = sys.argv[1], Connection(int(sys.argv[2]))
settings, _ = connection.recv()
time.sleep(0.5 * (name == "kernels"))
with open(settings.state_dir / "starts", "a") as starts:
    starts.write(f"{name} {os.getpid()} {settings.http.token.get_secret_value()}\\n")
if name == "misconfigured":
    time.sleep(0.5)
    connection.send("Invalid settings.")
    sys.exit(2)
if name == "crashing":
    sys.exit("broken \\x1b[2J")
time.sleep(600 * (name != "kernels"))
"""


@pytest.fixture
def create_supervisor(monkeypatch, tmp_path):
    monkeypatch.setattr(supervisor, "CHILD_COMMAND", (sys.executable, "-c", STUB_CHILD_SCRIPT))
    monkeypatch.setattr(supervisor, "INITIAL_BACKOFF_SECONDS", 0.01)
    settings = load_settings(overrides={"state_dir": tmp_path, "http.token": SECRET})
    return lambda *names: Supervisor(dict.fromkeys(names, settings))


@pytest.fixture
def wait_for_starts(tmp_path):
    """A function that polls a supervisor until `start_count` starts, and returns each (role, pid, token)."""
    file = tmp_path / "starts"
    file.touch()

    def poll_until_started(active_supervisor, start_count):
        wait_until(lambda: active_supervisor.poll() or file.read_text().count("\n") >= start_count)
        return [line.split() for line in file.read_text().splitlines()]

    return poll_until_started


def test_roles_start_after_compiler_without_secrets_in_argv(create_supervisor, wait_for_starts):
    with create_supervisor("nodes") as active_supervisor:
        (first_role, *_), (second_role, pid, token) = wait_for_starts(active_supervisor, 2)
        child = psutil.Process(int(pid))
        assert (first_role, second_role, token) == ("kernels", "nodes", SECRET)
        assert SECRET not in " ".join(child.cmdline())
    wait_for_exit([child])


def test_crashed_role_restarts_with_exponential_backoff(create_supervisor, wait_for_starts, caplog, capsys):
    with create_supervisor("crashing") as active_supervisor:
        wait_for_starts(active_supervisor, 5)
    assert [record.args[-1] for record in caplog.records][:3] == [0.01, 0.02, 0.04]
    assert "crashing: broken \\x1b[2J" in capsys.readouterr().err


def test_user_error_in_one_role_stops_all_roles(create_supervisor, wait_for_starts):
    with (
        pytest.raises(UserError, match="Invalid settings"),
        create_supervisor("nodes", "misconfigured") as active_supervisor,
    ):
        children = [
            process for process in psutil.Process().children() if STUB_CHILD_SCRIPT in process.cmdline()
        ]
        wait_for_starts(active_supervisor, 100)
    wait_for_exit(children)
