"""Measure the time of `ripieno --help`, of a warm `ripieno demo` to its first list, and of a cold compile.

Run it as `python -m benchmarks.startup`.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

RIPIENO_COMMAND = (sys.executable, "-m", "ripieno")


def measure_help_seconds() -> float:
    start_time = time.perf_counter()
    subprocess.run([*RIPIENO_COMMAND, "--help"], stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start_time


def measure_first_list_seconds() -> float:
    start_time = time.perf_counter()
    with subprocess.Popen(
        [*RIPIENO_COMMAND, "demo", "--http", "127.0.0.1:0"],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    ) as demo:
        assert demo.stderr
        try:
            for line in demo.stderr:
                if "in one process" in line:
                    sys.exit(f"The demo is running without Kafka, so the measurement is invalid: {line}")
                if line.startswith("Recommended:"):
                    return time.perf_counter() - start_time
        finally:
            demo.terminate()
            demo.communicate()
    sys.exit("The demo exited before printing a list.")


def measure_compile_seconds() -> float:
    """Return the time to construct a `Recommender` in a new process with an empty kernel cache."""
    with tempfile.TemporaryDirectory() as cache_directory:
        start_time, program = time.perf_counter(), "import ripieno; ripieno.Recommender()"
        subprocess.run(
            [sys.executable, "-c", program], env=os.environ | {"XDG_CACHE_HOME": cache_directory}, check=True
        )
        return time.perf_counter() - start_time


def print_timings(name: str, measure: Callable[[], float], run_count: int) -> None:
    measure()  # Warm-up: the first run downloads Kafka and compiles the kernels.
    durations = [measure() for _ in range(run_count)]
    median, maximum = statistics.median(durations), max(durations)
    print(f"{name}: median {median:.2f} s, slowest {maximum:.2f} s of {run_count} runs")


def main() -> None:
    argparse.ArgumentParser(description=__doc__.splitlines()[0]).parse_args()
    print_timings("--help", measure_help_seconds, run_count=20)
    print_timings("demo, to its first list", measure_first_list_seconds, run_count=3)
    print(f"The first compile: {measure_compile_seconds():.0f} s")


if __name__ == "__main__":
    main()
