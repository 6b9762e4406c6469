"""Gower's distance on one numeric and one categorical attribute."""

import numpy as np

from ripieno.models.gower import compute_gower_distances

ATTRIBUTE_RANGES = np.array([40.0, 0.0], np.float32)


def make_rows(*values):
    return np.array(values, np.float32).reshape(-1, 2)


def test_numeric_and_categorical_distances():
    distances = compute_gower_distances(
        make_rows([20, 0]), make_rows([20, 0], [30, 0], [30, 7], [900, 0]), ATTRIBUTE_RANGES
    )
    assert distances.dtype == np.float32
    assert distances.tolist() == [[0, 0.125, 0.625, 0.5]]


def test_missing_attributes_are_ignored():
    a, b = make_rows([20, np.nan]), make_rows([30, 1], [np.nan, 1])
    assert compute_gower_distances(a, b, ATTRIBUTE_RANGES).tolist() == [[0.25, 1]]


def test_extreme_values_stay_in_range():
    a, b = make_rows([3e38, 0]), make_rows([-3e38, 0])
    assert compute_gower_distances(a, b, ATTRIBUTE_RANGES).tolist() == [[0.5]]


def test_empty_input_returns_empty_matrix():
    assert compute_gower_distances(make_rows(), make_rows([1, 1]), ATTRIBUTE_RANGES).shape == (0, 1)
