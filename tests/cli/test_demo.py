"""Tests of `ripieno demo` with both backends."""

import json
import re
import signal
from urllib.request import urlopen

import psutil
import pytest

from tests.cli.process_helpers import PIPES, run_cli, start_cli, wait_for_exit

LOG_ARGUMENTS = ("synthetic", "--limit", 3000)
DEMO_ARGUMENTS = ("demo", *LOG_ARGUMENTS, "--json", "--http", "127.0.0.1:0")


@pytest.fixture(scope="module")
def expected_summary():
    return json.loads(run_cli("evaluate", *LOG_ARGUMENTS, "--served", "--json").stdout)


def read_until(stream, pattern):
    """Read lines from `stream` until the output matches the regex `pattern`, and return the match."""
    output = ""
    while not (match := re.search(pattern, output)):
        line = stream.readline()
        assert line, output
        output += line
    return match


def test_demo_matches_evaluate_and_cleans_up(kafka_installed, expected_summary, tmp_path):
    with start_cli(*DEMO_ARGUMENTS, "--exit", env={"TMPDIR": str(tmp_path)}, **PIPES) as demo:
        read_until(demo.stderr, r"Dashboard http://\S+, Kafka")
        descendants = psutil.Process(demo.pid).children(recursive=True)
        assert any(tmp_path.iterdir())
        output, progress = demo.communicate()
    assert demo.returncode == 0, progress
    assert json.loads(output) == expected_summary
    assert "Recommended: " in progress
    wait_for_exit(descendants)
    assert not any(tmp_path.iterdir())


def test_demo_runs_in_process_without_java(expected_summary, tmp_path):
    with start_cli(*DEMO_ARGUMENTS, env={"JAVA_HOME": str(tmp_path)}, **PIPES) as demo:
        address = read_until(demo.stderr, r"needs Java.*one process instead\.\n(?s:.*)Dashboard (\S+)\n")[1]
        read_until(demo.stderr, "3,000 events")
        assert len(json.load(urlopen(f"{address}/recommendations/1"))["items"]) == 20
        demo.send_signal(signal.SIGINT)
        output, _ = demo.communicate()
    assert demo.returncode == 0
    assert json.loads(output) == expected_summary
