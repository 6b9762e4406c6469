"""The kernel cache, tested by running a script in fresh processes."""

import os
import subprocess
import sys

import pytest

MAIN_SOURCE = """
import helpers
from ripieno.compute.dispatch import MethodTable
from ripieno.compute.kernel import kernel
from ripieno.compute.random import draw_integer
from shapes import Shape

@kernel
def compute_total(shape):
    return shape.get_perimeter() + helpers.get_offset()

print(compute_total(Shape()), len(compute_total.stats.cache_hits), draw_integer.targetoptions["boundscheck"])
"""
SHAPES_SOURCE = """
from ripieno.compute.kernel import kernel
from ripieno.compute.state import State

SIDE_COUNT = 4

class Base(State):
    @kernel
    def get_perimeter(self):
        return SIDE_COUNT * self.side_length

class Shape(Base):
    def __init__(self):
        self.side_length = 10
"""
HELPERS_SOURCE = """
from ripieno.compute.kernel import kernel

@kernel
def get_offset():
    return 1
"""


@pytest.fixture
def run_script(tmp_path):
    """Return a function that writes the sources with one `replacement` applied, and runs `main.py`.

    The script prints the kernel's result, its number of cache hits, and whether Ripieno checks bounds.
    """

    def run_with_edit(replacement=("", ""), **env_overrides):
        for name, source in {"main": MAIN_SOURCE, "shapes": SHAPES_SOURCE, "helpers": HELPERS_SOURCE}.items():
            (tmp_path / f"{name}.py").write_text(source.replace(*replacement))
        base_env = {"XDG_CACHE_HOME": str(tmp_path / "cache"), "NUMBA_BOUNDSCHECK": "0"}
        command = [sys.executable, "-B", "main.py"]
        return subprocess.run(
            command,
            cwd=tmp_path,
            env=os.environ | base_env | env_overrides,
            capture_output=True,
            text=True,
            check=True,
        )

    return run_with_edit


def test_kernel_cache_is_invalidated_by_source_changes(run_script):
    assert run_script().stdout == "41 0 False\n"
    assert run_script().stdout == "41 1 False\n"
    assert run_script(("SIDE_COUNT * self", "SIDE_COUNT + self")).stdout == "15 0 False\n"
    assert run_script(("SIDE_COUNT = 4", "SIDE_COUNT = 5")).stdout == "51 0 False\n"
    assert run_script(("return 1", "return 2")).stdout == "42 0 False\n"
    assert run_script(NUMBA_BOUNDSCHECK="1").stdout == "41 0 True\n"


def test_unwritable_cache_directory_only_warns(run_script, tmp_path):
    (tmp_path / "file").touch()
    result = run_script(XDG_CACHE_HOME=str(tmp_path / "file"))
    assert result.stdout == "41 0 False\n"
    assert result.stderr.count("cache directory is not writable") == 1
