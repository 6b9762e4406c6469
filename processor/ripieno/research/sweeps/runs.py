"""Parallel execution of one run per cell and seed, with results cached on disk."""

import hashlib
import signal
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import joblib
import msgspec
import numpy as np

from ripieno import compute, models, pipeline
from ripieno.pipeline.runner import Runner
from ripieno.pipeline.stages.stage import StageMode
from ripieno.pipeline.warmup import compile_kernels
from ripieno.research.sweeps.grid import VARIABLE_SECTIONS, GridCell
from ripieno.settings import Settings
from ripieno_common.files import atomic_write
from ripieno_producers.logs import Log


class RunCache:
    """Run results on disk, keyed by a hash of the log, the settings and the models' source code.

    Args:
        log: The events and metadata of every run.
        early_event_count: Number of leading events whose metrics are summed separately.
        directory: Cache directory, created if missing.
        is_served: Also build the list that is published after each event, for `served_recall`.
    """

    def __init__(self, log: Log, early_event_count: int, directory: Path, is_served: bool) -> None:
        self.log, self.early_event_count, self.directory = log, early_event_count, directory
        self._mode = StageMode.PUBLISH if is_served else StageMode.EVALUATE
        directory.mkdir(parents=True, exist_ok=True)
        self._digest = hashlib.sha256(f"{early_event_count} {self._mode.name}".encode())
        for frame in (log.events, log.items, log.users):
            for part in () if frame is None else frame.iter_slices():
                self._digest.update(part.write_ndjson().encode())
        for package in (compute, models, pipeline):
            for source in sorted(Path(package.__path__[0]).rglob("*.py")):
                self._digest.update(source.read_bytes())

    def run_grid(
        self,
        cells: Sequence[GridCell],
        seed_count: int,
        job_count: int | None,
        on_progress: Callable[[int, int], None],
    ) -> list[np.ndarray]:
        """Execute the uncached runs, and return each cell's sums with the shape [part, seed, group, column].

        Part 0 covers the early events, and part 1 the rest.

        Args:
            cells: The cells to run.
            seed_count: Runs per cell, with consecutive seeds from the cell's `model.seed`.
            job_count: Maximum number of worker processes, or None for the CPU count.
            on_progress: Called with the completed and the total run count.
        """
        grid = [
            [
                cell.override_model_settings(seed=cell.settings.model.seed + seed_offset)
                for seed_offset in range(seed_count)
            ]
            for cell in cells
        ]
        paths = [[self._get_run_path(settings) for settings in row] for row in grid]
        settings_by_path = {
            path: run for row in zip(paths, grid, strict=True) for path, run in zip(*row, strict=True)
        }
        missing_runs = {
            path: settings for path, settings in settings_by_path.items() if _load_run_sums(path) is None
        }
        on_progress(completed_count := len(settings_by_path) - len(missing_runs), len(settings_by_path))
        worker_count = max(1, min(len(missing_runs), job_count or joblib.cpu_count()))
        if worker_count > 1:
            for cell in cells:  # Compile once here, instead of concurrently in every worker.
                compile_kernels(cell.settings)
        ignore_sigint_options = {"initializer": signal.signal, "initargs": (signal.SIGINT, signal.SIG_IGN)}
        parallel = joblib.Parallel(
            worker_count, return_as="generator_unordered", batch_size=1, **ignore_sigint_options
        )
        shared_arguments = self.log, self.early_event_count, self._mode
        for _ in parallel(
            joblib.delayed(_execute_run)(*shared_arguments, *run) for run in missing_runs.items()
        ):
            on_progress(completed_count := completed_count + 1, len(settings_by_path))
        return [np.stack([np.asarray(_load_run_sums(path)) for path in row], axis=1) for row in paths]

    def _get_run_path(self, settings: Settings) -> Path:
        digest, values = self._digest.copy(), settings.model_dump(include=set(VARIABLE_SECTIONS))
        if memberships := values["model"].pop("memberships"):
            digest.update(memberships.read_bytes())
        digest.update(msgspec.json.encode(values, order="deterministic"))
        return self.directory / f"{digest.hexdigest()[:32]}.npz"


def _execute_run(log: Log, early_event_count: int, mode: StageMode, path: Path, settings: Settings) -> None:
    """Run `log` with `settings`, and write the metric sums of the early and remaining events to `path`.

    Sums are per group of users, since a user's own row is lost when the user is evicted as idle.
    """
    runner = Runner(settings, mode)
    runner.feed_log(replace(log, events=log.events[:early_event_count]))
    early_sums = runner.evaluator.model.sums.copy()
    runner.feed_log(Log(log.events[early_event_count:]))
    with atomic_write(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez_compressed(file, sums=np.array([early_sums, runner.evaluator.model.sums - early_sums]))


def _load_run_sums(path: Path) -> np.ndarray | None:
    """Return the sums at `path`, of shape [part, group, column], or None if missing or corrupt."""
    try:
        with path.open("rb") as file:
            return np.load(file)["sums"]
    except (FileNotFoundError, EOFError, ValueError, zipfile.BadZipFile):
        return None
