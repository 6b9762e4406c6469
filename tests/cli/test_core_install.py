"""Tests of the CLI without the libraries of the `research` extra."""

import subprocess
import sys

import pytest

from tests.cli.process_helpers import COMMAND_TIMEOUT_SECONDS

CORE_ONLY_SCRIPT = """
import sys
for library in "hdbscan joblib k_means_constrained matplotlib psutil skfuzzy sklearn".split():
    sys.modules[library] = None
from ripieno.cli import main
main()
"""


def run_without_extras(*arguments, directory):
    command = [sys.executable, "-c", CORE_ONLY_SCRIPT, *arguments]
    return subprocess.run(
        command, cwd=directory, capture_output=True, text=True, timeout=COMMAND_TIMEOUT_SECONDS
    )


def test_evaluate_runs_without_extras(tmp_path):
    result = run_without_extras("evaluate", "synthetic", "--limit", "2000", directory=tmp_path)
    assert result.stdout.startswith("2,000 events"), result.stderr


@pytest.mark.parametrize("command", ["sweep", "cluster", "stack"])
def test_research_command_fails_early_naming_missing_extra(command, tmp_path):
    result = run_without_extras(command, "synthetic", directory=tmp_path)
    assert result.returncode == 2
    assert result.stderr.startswith(f"Error: `ripieno {command}` needs ")
    assert "pip install 'ripieno[research]'" in " ".join(result.stderr.split())
    assert not list(tmp_path.iterdir())
