"""Execution of a sweep, and its result table and plot."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from ripieno.errors import UserError
from ripieno.research.extras import translate_import_errors
from ripieno.research.outputs import format_csv, write_text
from ripieno.research.plots import IntervalPoint, PlotWriter
from ripieno.research.sweeps import measures, statistics
from ripieno.research.sweeps.grid import (
    HINDSIGHT_KEY,
    NODES_KEY,
    PRESET_KEY,
    GridCell,
    add_hindsight_cells,
    find_baselines,
    format_labels,
)
from ripieno.research.sweeps.runs import RunCache
from ripieno_producers.logs import Log

RESULTS_FILE_NAME = "results.csv"

ResultRow = dict[str, Any]


@dataclass(frozen=True)
class Sweep:
    """A comparison of grid cells on one log.

    Args:
        cells: The cells to compare.
        output_directory: Directory for the results file and the run cache.
        seed_count: Runs per cell.
        baseline: `KEY=VALUE` selectors for `find_baselines`.
        choose_on: Leading fraction of the log, in [0, 1), used to select a cell. It is excluded from all
            metrics except `early_*`.
        hindsight: Also run each clustering cell with NMF memberships fitted on the full log.
        job_count: Maximum number of worker processes, or None for the CPU count.
        measure: The metric for selection, confidence intervals and significance tests.
    """

    cells: Sequence[GridCell]
    output_directory: Path
    seed_count: int = 1
    baseline: Sequence[str] = ()
    choose_on: float = 0.0
    hindsight: bool = False
    job_count: int | None = None
    measure: str = measures.RECALL

    def run(
        self, log: Log, on_progress: Callable[[int, int], None] = lambda completed_count, total_count: None
    ) -> list[ResultRow]:
        """Run all cells on `log`, write the results file, and return one row per cell.

        `on_progress` is called with the completed and the total run count.
        """
        early_event_count = int(self.choose_on * len(log.events))
        if self.choose_on and not early_event_count:
            raise UserError(
                f"--choose-on {self.choose_on:g} selects 0 of {len(log.events):,} events. Increase it."
            )
        run_cache = RunCache(
            log,
            early_event_count,
            self.output_directory / "runs",
            is_served=self.measure == measures.SERVED_RECALL,
        )
        cells = self.cells
        if self.hindsight:
            cells = add_hindsight_cells(
                cells, functools.cache(lambda nodes: self._write_hindsight_memberships(log, nodes))
            )
        baselines = find_baselines(cells, self.baseline)
        sums = run_cache.run_grid(cells, self.seed_count, self.job_count, on_progress)
        totals = [[measures.extract_totals(part, self.measure) for part in parts] for parts in sums]
        self._require_events(totals)
        rows = [self._build_row(cell, *parts) for cell, parts in zip(cells, sums, strict=True)]
        differences = {
            index: statistics.estimate_difference(totals[index][1], totals[baseline][1])
            for index, baseline in enumerate(baselines)
            if index != baseline
        }
        p_values = [difference.p_value for difference in differences.values()]
        adjusted_p_values = statistics.apply_holm_correction(p_values)
        for (index, difference), adjusted_p_value in zip(differences.items(), adjusted_p_values, strict=True):
            rows[index] |= {
                "baseline": format_labels(cells[baselines[index]].labels),
                "difference": difference.value,
                "difference_low": difference.low,
                "difference_high": difference.high,
                "p": difference.p_value,
                "p_holm": adjusted_p_value,
            }
        # Hindsight memberships leak the rest of the log and are unavailable in production, so exclude them.
        if self.choose_on and (eligible_rows := [row for row in rows if not row[HINDSIGHT_KEY]]):
            max(eligible_rows, key=lambda row: row[f"early_{self.measure}"])["chosen"] = True
        self._write_results(rows)
        return rows

    def _require_events(self, totals: Sequence[Sequence[statistics.Totals]]) -> None:
        """Raise `UserError` if no event is scored: all cells would tie at zero, and the first would win."""
        if not any(reported_totals.unit_count for _, reported_totals in totals):
            raise UserError(f"No reported event is scored by {self.measure}. Use another --measure.")
        if self.choose_on and not any(early_totals.unit_count for early_totals, _ in totals):
            raise UserError(f"No early event is scored by {self.measure}. Increase --choose-on.")

    def _build_row(self, cell: GridCell, early_sums: np.ndarray, sums: np.ndarray) -> ResultRow:
        totals_by_measure = {
            name: measures.extract_totals(sums, name)
            for name in measures.list_reported_measures(self.measure)
        }
        early_totals = measures.extract_totals(early_sums, self.measure)
        reported_totals = totals_by_measure.pop(self.measure)
        estimate = statistics.estimate_recall(reported_totals)
        return {
            "settings": {key: value for key, value in cell.labels.items() if key != HINDSIGHT_KEY},
            HINDSIGHT_KEY: cell.settings.model.memberships is not None,
            "seeds": self.seed_count,
            "scored": int(reported_totals.event_counts[0].sum()),
            self.measure: estimate.value,
            "low": estimate.low,
            "high": estimate.high,
            "seed_deviation": float(reported_totals.recalls.std(ddof=1)) if self.seed_count > 1 else None,
            **dict.fromkeys(("baseline", "difference", "difference_low", "difference_high", "p", "p_holm")),
            f"early_{self.measure}": float(early_totals.recalls.mean()) if self.choose_on else None,
            "chosen": False,
            "measure": self.measure,
            **{
                name: float(totals.recalls.mean()) if totals.unit_count else None
                for name, totals in totals_by_measure.items()
            },
        }

    def _write_hindsight_memberships(self, log: Log, node_count: int) -> Path:
        with translate_import_errors("--hindsight"):
            from ripieno.research.clustering.memberships import cluster_users
            from ripieno.research.clustering.parameters import ClusteringParameters

        path = self.output_directory / f"memberships-nmf-{node_count}.jsonl"
        clustering = cluster_users(log.events, "nmf", ClusteringParameters(clusters=node_count), seed=0)
        clustering.write_memberships(path)
        return path

    def _write_results(self, rows: Sequence[ResultRow]) -> None:
        null_settings = dict.fromkeys(list_varied_keys(rows))
        flat_rows = [
            null_settings | row["settings"] | {key: value for key, value in row.items() if key != "settings"}
            for row in rows
        ]
        write_text(
            self.output_directory / RESULTS_FILE_NAME,
            format_csv(pl.DataFrame(flat_rows, infer_schema_length=None)),
        )


def list_varied_keys(rows: Sequence[ResultRow]) -> list[str]:
    """Return the keys of the settings that are varied in `rows`, in order of first appearance."""
    return list(dict.fromkeys(key for row in rows for key in row["settings"]))


def format_row_name(row: ResultRow, excluded_key: str | None = None) -> str:
    """Return the display name of the cell of `row`, without the setting `excluded_key`."""
    labels = {key: value for key, value in row["settings"].items() if key != excluded_key}
    return format_labels(labels | ({HINDSIGHT_KEY: "yes"} if row[HINDSIGHT_KEY] else {}))


def plot_results(rows: Sequence[ResultRow], plot_writer: PlotWriter) -> None:
    """Plot the metric in `rows` against the node count, as in the thesis, if that varies.

    Otherwise the x axis is the setting with the most values, and the preset only if nothing else varies.
    """
    value_counts = {
        key: len({row["settings"].get(key) for row in rows} - {None}) for key in list_varied_keys(rows)
    }
    key = max(
        value_counts,
        key=lambda key: (value_counts[key] > 1, key == NODES_KEY, key != PRESET_KEY, value_counts[key]),
        default="",
    )
    curves: dict[str, dict[str, IntervalPoint]] = {}
    reference_lines: dict[str, IntervalPoint] = {}
    for row in rows:
        point = row[row["measure"]], row["low"], row["high"]
        if key in row["settings"]:
            curves.setdefault(format_row_name(row, excluded_key=key), {})[row["settings"][key]] = point
        else:
            reference_lines[format_row_name(row)] = point
    plot_writer.plot_recall_curves(
        key, measures.get_measure_title(rows[0]["measure"]), curves, reference_lines
    )
