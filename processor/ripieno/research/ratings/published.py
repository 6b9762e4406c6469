"""The paper's evaluation protocol, in which stackers are trained and selected on slices of the test set.

Each level is trained on 80% of the previous level's evaluation ratings, and evaluated on the other 20%.
Levels are thus scored on different ratings; `last_slice_rmse` compares them on the same ones.
"""

from dataclasses import replace

import numpy as np
import polars as pl

from ripieno.errors import UserError
from ripieno.research.ratings.config import StackConfig
from ripieno.research.ratings.metrics import compute_rmse
from ripieno.research.ratings.report import Report, build_experiment_report, build_level_report
from ripieno.research.ratings.stack import Stacker
from ripieno.research.ratings.stackers import Regressor
from ripieno.research.ratings.training import TrainingData

MEMBERS = ("ubcf", "ibcf", "pop", "content", "pam")
HOLDOUT_FRACTION = 0.2
MIN_TEST_RATINGS = 250

TABLE_3 = [(model_type, " ".join(MEMBERS)) for model_type in ("forest", "svm", "mean", "linear", "network")]
TABLE_4 = [
    ("forest", "ibcf pam"),
    ("linear", "ibcf pam"),
    ("svm", "ibcf pam"),
    ("linear", "content pam"),
    ("forest", "content pam"),
    ("linear", "ibcf content"),
    ("svm", "ibcf pop"),
    ("linear", "ibcf pam content"),
    ("network", "ibcf pam content"),
    ("forest", "ubcf pam content"),
    ("linear", "ibcf pop ubcf"),
    ("linear", "pop pam content"),
    ("linear", "ubcf pop pam content"),
    ("linear", "ibcf pop pam content"),
    ("linear", "ibcf pop"),
]
TABLE_5 = [
    ("linear", "1.3 1.5 1.6 1.13 1.14"),
    ("linear", "1.7 1.8"),
    ("svm", "1.4 1.5 1.7 1.10"),
    ("svm", "1.14 1.15"),
]
# Table 4 comes first, so that its stackers keep the paper's numbers.
LEVELS = (TABLE_4 + TABLE_3, TABLE_5)


def make_published_config(config: StackConfig) -> StackConfig:
    """Return `config` with the paper's members and without temporal features."""
    return replace(config, members=MEMBERS, timestamps=False)


def run_published_protocol(training_data: TrainingData, test: pl.DataFrame) -> Report:
    """Fit the members on `training_data` and the paper's stackers on slices of `test`, and return a report.

    Raises `UserError` if `test` has fewer than `MIN_TEST_RATINGS` rows.
    """
    if len(test) < MIN_TEST_RATINGS:
        raise UserError(
            f"--as-published needs at least {MIN_TEST_RATINGS} test ratings, since it splits them twice; "
            f"got {len(test)}."
        )
    seed = training_data.config.seed
    pairs = training_data.ids.encode_ratings(test)[np.random.default_rng(seed).permutation(len(test))]
    members = training_data.fit_members(training_data.ratings)
    predictions, actual = [members.predict(pairs)], pairs.value
    levels = [build_level_report({}, predictions[0], actual, predictions[0])]
    for depth, table in enumerate(LEVELS, 1):
        holdout_count, stackers, level_predictions = round(HOLDOUT_FRACTION * len(actual)), {}, {}
        for number, (model_type, names) in enumerate(table, 1):
            name = f"{depth}.{number}"
            stackers[name] = Stacker(model_type, tuple(names.split()), False, [])
            inputs = stackers[name].build_inputs(predictions[-1], None)
            regressor = Regressor.fit(model_type, inputs[holdout_count:], actual[holdout_count:], seed)
            level_predictions[name] = regressor.predict(inputs[:holdout_count]).clip(*members.scale)
        actual = actual[:holdout_count]
        predictions.append(level_predictions)
        levels.append(build_level_report(stackers, level_predictions, actual, level_predictions))
    for level, level_predictions in zip(levels, predictions, strict=True):
        for model in level["models"]:
            model["last_slice_rmse"] = compute_rmse(level_predictions[model["name"]][: len(actual)], actual)
    final_name = min(levels[-1]["models"], key=lambda model: model["rmse"])["name"]
    return build_experiment_report("as-published", training_data, len(test), levels, final_name)
