"""The metrics that a sweep can compare: those that `MetricAccumulator` sums per group of users."""

import numpy as np

from ripieno.errors import UserError
from ripieno.models.evaluation.accumulator import HITS_COLUMN, METRICS, get_denominator_column
from ripieno.research.sweeps.statistics import Totals

RECALL, SERVED_RECALL, VISIT_RECALL = "recall", "served_recall", "visit_recall"
_COLUMN_BY_MEASURE = {RECALL: HITS_COLUMN} | {
    name: column for column, name in enumerate(METRICS) if column != HITS_COLUMN
}


def resolve_measure(measure: str) -> str:
    """Return the canonical name of `measure` (`recall@20` is `recall`), or raise `UserError` if unknown."""
    if measure == METRICS[HITS_COLUMN]:
        return RECALL
    if measure not in _COLUMN_BY_MEASURE:
        raise UserError(
            f"A sweep cannot compare by {measure!r}. Choose from {', '.join(_COLUMN_BY_MEASURE)}."
        )
    return measure


def list_reported_measures(measure: str) -> list[str]:
    """Return the metrics reported by a sweep on `measure`.

    `served_recall` needs a second list per event, so it is included only if it is `measure`.
    """
    return [name for name in _COLUMN_BY_MEASURE if name != SERVED_RECALL or measure == SERVED_RECALL]


def extract_totals(sums: np.ndarray, measure: str) -> Totals:
    """Return the totals of `measure` from the accumulator `sums`, of shape [seed, group, column]."""
    return Totals(sums[..., _COLUMN_BY_MEASURE[measure]], sums[..., get_denominator_column(measure)])


def get_measure_title(measure: str) -> str:
    """Return the title of `measure` for tables and plots."""
    return "Recall@20, ranked just before each event" if measure == RECALL else measure
