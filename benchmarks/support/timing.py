"""Timing and table output shared by the benchmarks."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Self

from ripieno.pipeline.runner import Runner
from ripieno.pipeline.stages.stage import StageMode
from ripieno.pipeline.warmup import compile_kernels
from ripieno.settings.loading import load_settings
from ripieno_producers.logs import Log


class Stopwatch:
    """Context manager that accumulates the wall time of its `with` blocks in `seconds`."""

    seconds = 0.0

    def __enter__(self) -> Self:
        self._start_time = time.perf_counter()
        return self

    def __exit__(self, *_: object) -> None:
        self.seconds += time.perf_counter() - self._start_time


def truncate_log(log: Log, max_events: int | None) -> Log:
    return replace(log, events=log.events[:max_events])


def measure_in_process(
    log: Log, preset: str | None = None, served: bool = False
) -> tuple[float, dict[str, Any]]:
    """Return events per second, excluding compilation, and the summary, for `log` under `preset`.

    With `served`, a list is also built after each event.
    """
    settings = load_settings(preset, use_environment=False)
    compile_kernels(settings)
    with Stopwatch() as stopwatch:
        runner = Runner(settings, StageMode.PUBLISH if served else StageMode.EVALUATE)
        runner.feed_log(log)
        summary = runner.get_summary()
    return len(log.events) / stopwatch.seconds, summary


def print_table(header: Sequence[str], rows: Iterable[Iterable[str]]) -> None:
    """Print a Markdown table, flushing each of `rows` as it is produced."""
    print(f"| {' | '.join(header)} |\n|---{'|--:' * (len(header) - 1)}|")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)
    print()
