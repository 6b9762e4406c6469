"""The paper's metrics: prediction errors for accuracy, and Pearson correlation for (lack of) diversity."""

from collections.abc import Mapping

import numpy as np


def compute_rmse(predicted: np.ndarray, actual: np.ndarray) -> float:
    return float(np.sqrt(np.mean((predicted - actual) ** 2)))


def compute_error_metrics(predicted: np.ndarray, actual: np.ndarray) -> dict[str, float]:
    """Return the `mae`, `mse` and `rmse` of `predicted` against `actual`."""
    rmse = compute_rmse(predicted, actual)
    return {"mae": float(np.abs(predicted - actual).mean()), "mse": rmse**2, "rmse": rmse}


def compute_correlations(predictions: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return the Pearson correlation matrix of `predictions`, in key order.

    A constant prediction adds no diversity, so its correlation with every other is defined as 1.
    """
    table = np.array(list(predictions.values()))
    has_variance = np.ptp(table, axis=1) > 0
    matrix = np.ones((len(table), len(table)))
    if has_variance.any():
        matrix[np.ix_(has_variance, has_variance)] = np.corrcoef(table[has_variance])
    return matrix
