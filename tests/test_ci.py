"""Tests that a missing external program causes a skip locally and a failure in CI."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
TEST_FILE_BY_PROGRAM = {
    "Java": "tests/kafka/test_topics.py",
    "Maven": "tests/kafka/test_topics.py",
    "chromium": "tests/web/test_dashboard.py",
}


@pytest.mark.parametrize(
    ("missing_program", "ci"), [*((program, "true") for program in TEST_FILE_BY_PROGRAM), ("Java", "")]
)
def test_skip_fails_only_in_ci(missing_program, ci, tmp_path):
    if missing_program == "Maven":
        (tmp_path / "java").write_text("#!/bin/sh\necho 'openjdk version \"17\"' >&2\n")
        (tmp_path / "java").chmod(0o755)
    inherited_env = {
        name: value for name, value in os.environ.items() if name not in ("JAVA_HOME", "KAFKA_HOME")
    }
    # An empty home directory has no cached Kafka jars.
    empty_env = dict.fromkeys(("PATH", "HOME", "XDG_CACHE_HOME"), str(tmp_path)) | {"CI": ci}
    test_file = TEST_FILE_BY_PROGRAM[missing_program]
    command = [sys.executable, "-m", "pytest", "-x", "-p", "no:cacheprovider", test_file]
    result = subprocess.run(command, cwd=ROOT, env=inherited_env | empty_env, capture_output=True, text=True)
    assert missing_program in result.stdout
    assert (result.returncode, "In CI nothing may be skipped" in result.stdout) == (int(bool(ci)), bool(ci))
