"""Coverage, error rate and power of the sweep's confidence intervals and paired tests."""

import numpy as np
import pytest

from ripieno.research.sweeps.statistics import (
    Totals,
    apply_holm_correction,
    estimate_difference,
    estimate_recall,
)

USER_COUNT, TRIAL_COUNT = 200, 400


def iter_trials(gain):
    """Yield (candidate, baseline) totals. User hit rates vary around 0.3, and the candidate adds `gain`."""
    rng = np.random.default_rng(0)
    for _ in range(TRIAL_COUNT):
        event_counts, rates = rng.integers(1, 80, (1, USER_COUNT)), rng.uniform(0, 0.6, USER_COUNT)
        yield (
            Totals(rng.binomial(event_counts, rates + gain), event_counts),
            Totals(rng.binomial(event_counts, rates), event_counts),
        )


def test_confidence_intervals_have_nominal_coverage():
    coverage_flags = [
        estimate.low < 0.3 < estimate.high
        for estimate in (estimate_recall(candidate) for candidate, _ in iter_trials(0))
    ]
    assert np.mean(coverage_flags) == pytest.approx(0.95, abs=0.03)


def test_paired_test_has_nominal_error_rate_and_high_power():
    error_rate = np.mean([estimate_difference(*pair).p_value < 0.05 for pair in iter_trials(0)])
    assert error_rate == pytest.approx(0.05, abs=0.03)
    assert np.mean([estimate_difference(*pair).p_value < 0.05 for pair in iter_trials(0.025)]) > 0.9
    disjoint_flags = [
        estimate_recall(candidate).low > estimate_recall(baseline).high
        for candidate, baseline in iter_trials(0.025)
    ]
    assert np.mean(disjoint_flags) < 0.05


def test_seed_variance_widens_interval():
    event_counts = np.full((2, 100), 10)
    estimate = estimate_recall(Totals(np.repeat([[2], [4]], 100, axis=1), event_counts))
    assert estimate.low < 0.2 < 0.4 < estimate.high


def test_empty_totals_and_zero_difference():
    empty_totals, totals = Totals(np.zeros((1, 0)), np.zeros((1, 0))), Totals(np.eye(1, 5), np.ones((1, 5)))
    assert estimate_recall(empty_totals)[:3] == (0, 0, 1)
    assert estimate_difference(totals, totals) == (0, 0, 0, 1)


def test_holm_correction():
    assert apply_holm_correction([0.04, 0.01, 0.03, 0.9]) == pytest.approx([0.09, 0.04, 0.09, 0.9])
    assert apply_holm_correction([]) == []
