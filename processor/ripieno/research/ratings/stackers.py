"""Stacker model types. scikit-learn fits them, and their parameters are exported to plain arrays.

A saved stack is therefore independent of the scikit-learn version. Each `fit_*` function takes `inputs` of
shape [row, feature] and a `target` value per row.
"""

import warnings
from collections.abc import Callable, Iterable
from typing import Self

import msgspec
import numba
import numpy as np
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import Ridge
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.neural_network import MLPRegressor
from sklearn.svm import LinearSVR

# These limits bound the training cost of the nonlinear models, regardless of the number of ratings.
FOREST_TREE_COUNT = 30
FOREST_MAX_ROWS = 8_000
KERNEL_LANDMARK_COUNT = 64
KERNEL_MAX_ROWS = 30_000
NETWORK_HIDDEN_UNITS = 32
NETWORK_MAX_ROWS = 100_000
NETWORK_EPOCHS = 12
BOOSTING_ROUNDS = 100
BOOSTING_MAX_ROWS = 200_000
LEAF = -1


class LinearModel(msgspec.Struct, frozen=True, tag="linear", forbid_unknown_fields=True):
    """Linear regression: `inputs` · `weights` + `bias`."""

    weights: np.ndarray
    bias: float

    def predict(self, inputs: np.ndarray) -> np.ndarray:
        return inputs @ self.weights + self.bias


class KernelModel(msgspec.Struct, frozen=True, tag="kernel", forbid_unknown_fields=True):
    """A linear model on the RBF kernel values between the input and `landmarks`."""

    landmarks: np.ndarray
    gamma: float
    output: LinearModel

    def predict(self, inputs: np.ndarray) -> np.ndarray:
        return self.output.predict(rbf_kernel(inputs, self.landmarks, gamma=self.gamma))


class NetworkModel(msgspec.Struct, frozen=True, tag="network", forbid_unknown_fields=True):
    """A neural network with one ReLU hidden layer."""

    weights: np.ndarray
    biases: np.ndarray
    output: LinearModel

    def predict(self, inputs: np.ndarray) -> np.ndarray:
        return self.output.predict(np.maximum(inputs @ self.weights + self.biases, 0))


class TreeEnsemble(
    msgspec.Struct,
    frozen=True,
    tag="trees",
    forbid_unknown_fields=True,
    rename={"splits": "links", "node_values": "numbers"},
):
    """A sum of regression trees plus `bias`, in flat arrays with one row per node.

    `splits` holds (feature column, left child, right child), with child indices relative to the tree's entry
    in `roots`, or `LEAF`. `node_values` holds a split's threshold or a leaf's value.
    """

    roots: np.ndarray
    splits: np.ndarray
    node_values: np.ndarray
    bias: float

    @classmethod
    def from_trees(cls, trees: Iterable[tuple[np.ndarray, ...]], bias: float) -> Self:
        """Flatten `trees`, each a tuple of node arrays: (is_leaf, column, left, right, threshold, value)."""
        splits, node_values = [], []
        for is_leaf, column, left, right, threshold, value in trees:
            tree_splits = np.column_stack([column, left, right]).astype(np.int32)
            splits.append(np.where(is_leaf[:, None], LEAF, tree_splits))
            node_values.append(np.where(is_leaf, value, threshold))
        roots = np.cumsum([0, *map(len, splits[:-1])])
        return cls(roots, np.vstack(splits), np.concatenate(node_values), bias)

    def predict(self, inputs: np.ndarray) -> np.ndarray:
        return self.bias + _evaluate_trees(
            self.roots, self.splits, self.node_values, np.ascontiguousarray(inputs)
        )


FittedModel = LinearModel | KernelModel | NetworkModel | TreeEnsemble


def fit_linear(inputs: np.ndarray, target: np.ndarray) -> LinearModel:
    """Fit a ridge regression."""
    model = Ridge().fit(inputs, target)
    return LinearModel(model.coef_, float(model.intercept_))


def fit_forest(inputs: np.ndarray, target: np.ndarray, seed: int) -> TreeEnsemble:
    """Fit a random forest, with at most `FOREST_MAX_ROWS` samples per tree."""
    model = RandomForestRegressor(
        FOREST_TREE_COUNT,
        min_samples_leaf=40,
        max_features=0.3,
        max_samples=min(FOREST_MAX_ROWS, len(target)),
        random_state=seed,
    ).fit(inputs, target)
    trees = (estimator.tree_ for estimator in model.estimators_)
    return TreeEnsemble.from_trees(
        (
            (
                tree.children_left < 0,
                tree.feature,
                tree.children_left,
                tree.children_right,
                tree.threshold,
                tree.value.ravel() / FOREST_TREE_COUNT,
            )
            for tree in trees
        ),
        bias=0.0,
    )


def fit_svm(inputs: np.ndarray, target: np.ndarray, seed: int) -> KernelModel:
    """Fit support vector regression on a Nyström approximation of the RBF kernel.

    The exact kernel's cost is quadratic in the row count.
    """
    inputs, target = _subsample_rows(inputs, target, KERNEL_MAX_ROWS, seed)
    gamma = 0.25 / inputs.shape[1]
    kernel = Nystroem(gamma=gamma, n_components=min(KERNEL_LANDMARK_COUNT, len(target)), random_state=seed)
    model = LinearSVR(epsilon=0.1, loss="squared_epsilon_insensitive", dual=False, tol=1e-3)
    model.fit(kernel.fit_transform(inputs), target)
    output = LinearModel(kernel.normalization_.T @ model.coef_, float(model.intercept_[0]))
    return KernelModel(kernel.components_, gamma, output)


def fit_network(inputs: np.ndarray, target: np.ndarray, seed: int) -> NetworkModel:
    """Fit a one-hidden-layer network on at most `NETWORK_MAX_ROWS` rows."""
    inputs, target = _subsample_rows(inputs, target, NETWORK_MAX_ROWS, seed)
    model = MLPRegressor(
        hidden_layer_sizes=(NETWORK_HIDDEN_UNITS,),
        alpha=0.1,
        batch_size=min(512, -(-len(target) // 50)),
        learning_rate_init=0.003,
        max_iter=NETWORK_EPOCHS,
        random_state=seed,
    )
    # NETWORK_EPOCHS is a fixed budget, so stopping before convergence is expected.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        model.fit(inputs, target)
    return NetworkModel(
        model.coefs_[0],
        model.intercepts_[0],
        LinearModel(model.coefs_[1].ravel(), float(model.intercepts_[1][0])),
    )


def fit_boosted(inputs: np.ndarray, target: np.ndarray, seed: int) -> TreeEnsemble:
    """Fit gradient-boosted trees on at most `BOOSTING_MAX_ROWS` rows."""
    model = HistGradientBoostingRegressor(
        learning_rate=0.05,
        max_iter=BOOSTING_ROUNDS,
        max_leaf_nodes=16,
        min_samples_leaf=200,
        max_features=0.3,
        max_bins=63,
        early_stopping=False,
        random_state=seed,
    ).fit(*_subsample_rows(inputs, target, BOOSTING_MAX_ROWS, seed))
    # scikit-learn has no public accessor for these trees. A test checks that the export predicts the same.
    trees = (predictor.nodes for (predictor,) in model._predictors)
    fields = ("is_leaf", "feature_idx", "left", "right", "num_threshold", "value")
    return TreeEnsemble.from_trees(
        (tuple(nodes[field] for field in fields) for nodes in trees), model._baseline_prediction.item()
    )


FIT_FUNCTIONS: dict[str, Callable[[np.ndarray, np.ndarray, int], FittedModel]] = {
    "forest": fit_forest,
    "svm": fit_svm,
    "network": fit_network,
    "boosted": fit_boosted,
}


class Regressor(
    msgspec.Struct,
    frozen=True,
    forbid_unknown_fields=True,
    rename={"means": "centres", "linear_model": "trend", "residual_model": "rest", "residual_std": "spread"},
):
    """A linear regression on standardized inputs, plus an optional nonlinear model of its residuals."""

    means: np.ndarray
    scales: np.ndarray
    linear_model: LinearModel
    residual_model: FittedModel | None = None
    residual_std: float = 1.0

    @classmethod
    def fit(cls, model_type: str, inputs: np.ndarray, target: np.ndarray, seed: int) -> Self:
        """Fit a regressor to `inputs` and `target`.

        `model_type` is "mean", "linear" or in `FIT_FUNCTIONS`.
        """
        if model_type == "mean":
            input_count = inputs.shape[1]
            return cls(
                np.zeros(input_count),
                np.ones(input_count),
                LinearModel(np.full(input_count, 1 / input_count), 0.0),
            )
        means, scales = inputs.mean(axis=0), np.where(np.ptp(inputs, axis=0) > 0, inputs.std(axis=0), 1)
        standardized = (inputs - means) / scales
        linear_model = fit_linear(standardized, target)
        if model_type == "linear":
            return cls(means, scales, linear_model)
        residuals = target - linear_model.predict(standardized)
        residual_std = float(residuals.std()) or 1.0
        residual_model = FIT_FUNCTIONS[model_type](standardized, residuals / residual_std, seed)
        return cls(means, scales, linear_model, residual_model, residual_std)

    def predict(self, inputs: np.ndarray) -> np.ndarray:
        standardized = (inputs - self.means) / self.scales
        return self.linear_model.predict(standardized) + (
            self.residual_std * self.residual_model.predict(standardized) if self.residual_model else 0
        )


def _subsample_rows(
    inputs: np.ndarray, target: np.ndarray, max_rows: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    rows = np.random.default_rng(seed).permutation(len(target))[:max_rows]
    return inputs[rows], target[rows]


@numba.njit(cache=True, boundscheck=True)
def _evaluate_trees(
    roots: np.ndarray, splits: np.ndarray, node_values: np.ndarray, inputs: np.ndarray
) -> np.ndarray:
    """Return the sum of the leaf values for each row of `inputs`. See `TreeEnsemble` for the layout."""
    sums = np.zeros(len(inputs))
    for row in range(len(inputs)):
        for root in roots:
            node = root
            while splits[node, 0] != LEAF:
                node = root + splits[node, 1 if inputs[row, splits[node, 0]] <= node_values[node] else 2]
            sums[row] += node_values[node]
    return sums
