"""Confidence intervals and paired tests for recall, with standard errors clustered by user.

A hit can be fractional, so they apply to any mean over events of a score from 0 to 1, such as NDCG.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

CONFIDENCE_LEVEL = 0.95


class Totals(NamedTuple):
    """Hit and event counts of shape [seed, unit]. A unit is a group of users with all their events."""

    hits: np.ndarray
    event_counts: np.ndarray

    @property
    def unit_count(self) -> int:
        return int(np.count_nonzero(self.event_counts.sum(axis=0)))

    @property
    def recalls(self) -> np.ndarray:
        """The recall for each seed."""
        return self.hits.sum(axis=1) / np.maximum(self.event_counts.sum(axis=1), 1)

    @property
    def influence(self) -> np.ndarray:
        """Each unit's influence on the mean recall, by the delta method for a ratio of sums."""
        residuals = self.hits - self.recalls.mean() * self.event_counts
        return residuals.sum(axis=0) / max(self.event_counts.sum(), 1)


class Estimate(NamedTuple):
    """A point estimate with its confidence interval at `CONFIDENCE_LEVEL`."""

    value: float
    low: float
    high: float
    p_value: float
    """Two-sided, for the null hypothesis that the true value is zero."""


def estimate_recall(totals: Totals) -> Estimate:
    """Return the mean recall over the seeds of `totals`, with an interval within [0, 1]."""
    estimate = _compute_estimate(totals.recalls, totals.influence, totals.unit_count)
    return estimate._replace(low=max(estimate.low, 0.0))


def estimate_difference(candidate: Totals, baseline: Totals) -> Estimate:
    """Return the recall of `candidate` minus `baseline`, paired by unit so that user effects cancel."""
    unit_count = min(candidate.unit_count, baseline.unit_count)
    return _compute_estimate(
        candidate.recalls - baseline.recalls, candidate.influence - baseline.influence, unit_count
    )


def apply_holm_correction(p_values: Sequence[float]) -> list[float]:
    """Return `p_values` adjusted for multiple comparisons by the Holm-Bonferroni method, in input order."""
    order, adjusted = np.argsort(p_values), np.empty(len(p_values))
    adjusted[order] = np.maximum.accumulate(np.sort(p_values) * np.arange(len(p_values), 0, -1))
    return adjusted.clip(max=1).tolist()


def _compute_estimate(seed_values: np.ndarray, influence: np.ndarray, unit_count: int) -> Estimate:
    """Return the mean of `seed_values` with a t interval, adding between-unit and between-seed variance."""
    value = float(seed_values.mean())
    if unit_count < 2:
        return Estimate(value, -1.0, 1.0, 1.0)
    seed_variance = seed_values.var(ddof=1) / len(seed_values) if len(seed_values) > 1 else 0.0
    standard_error = float(np.sqrt(influence @ influence * unit_count / (unit_count - 1) + seed_variance))
    margin = standard_error * float(stats.t.ppf((1 + CONFIDENCE_LEVEL) / 2, unit_count - 1))
    p_value = (
        2 * float(stats.t.sf(abs(value) / standard_error, unit_count - 1))
        if standard_error
        else float(value == 0)
    )
    return Estimate(value, max(value - margin, -1.0), min(value + margin, 1.0), p_value)
