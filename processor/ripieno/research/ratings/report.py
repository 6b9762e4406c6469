"""Rating experiments: the train/test split, evaluation of every model in a stack, and the report."""

from typing import Any

import numpy as np
import polars as pl

from ripieno.errors import UserError
from ripieno.research.ratings.metrics import compute_correlations, compute_error_metrics, compute_rmse
from ripieno.research.ratings.stack import Predictions, RatingStack, Stacker
from ripieno.research.ratings.training import ProgressCallback, TrainingData, fit_stack
from ripieno_producers.logs import Log

MAX_RATING = 1e9
PAIR_COLUMNS = ["user", "item"]

Report = dict[str, Any]


def extract_pairs(log: Log) -> pl.DataFrame:
    """Return `user`, `item`, `rating` and `ts` of the events of `log`. `ts` is null in an untimed log."""
    return log.events.select(*PAIR_COLUMNS, "rating", ts=pl.when(log.timed).then("ts"))


def extract_ratings(log: Log, source_name: str) -> tuple[pl.DataFrame, dict[str, int]]:
    """Return the latest rating of each (user, item) pair in `log`, and the dropped row counts by reason.

    Earlier ratings of a pair are dropped, since they would leak the latest one. Raises a `UserError` that
    names `source_name` if there are no ratings, or one exceeds `MAX_RATING` in magnitude.
    """
    rated = extract_pairs(log).filter(pl.col("rating").is_finite())
    if rated.is_empty():
        raise UserError(f"{source_name} contains no ratings. Specify their column with --rating-col.")
    if (rated["rating"].abs() > MAX_RATING).any():
        raise UserError(f"{source_name} has ratings of magnitude over {MAX_RATING:,.0f}. Check --rating-col.")
    latest_ratings = rated.unique(PAIR_COLUMNS, keep="last").sort(PAIR_COLUMNS)
    drop_counts = {
        "no rating": len(log.events) - len(rated),
        "rated again later": len(rated) - len(latest_ratings),
    }
    return latest_ratings, {reason: row_count for reason, row_count in drop_counts.items() if row_count}


def split_train_test(
    ratings: pl.DataFrame, test_fraction: float, seed: int
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Split `ratings` at random into (train, test), with `test_fraction` (0 to 1) of the rows in test."""
    is_test = pl.Series(np.random.default_rng(seed).permutation(len(ratings)) < test_fraction * len(ratings))
    return ratings.filter(~is_test), ratings.filter(is_test)


def run_out_of_fold_protocol(
    training_data: TrainingData, test: pl.DataFrame, on_progress: ProgressCallback
) -> tuple[RatingStack, Report]:
    """Fit a stack on `training_data`, evaluate every model on `test`, and return the stack and the report.

    If `test` is empty, the errors are those of the out-of-fold predictions for the training set.
    """
    stack, out_of_fold_levels = fit_stack(training_data, on_progress)
    train_targets = training_data.ratings.value
    test_levels, actual = (
        (stack.predict_levels(test), test["rating"].to_numpy())
        if len(test)
        else (out_of_fold_levels, train_targets)
    )
    levels = []
    for stackers, out_of_fold_predictions, test_predictions in zip(
        [{}, *stack.levels], out_of_fold_levels, test_levels, strict=True
    ):
        level = build_level_report(stackers, test_predictions, actual, out_of_fold_predictions)
        for model in level["models"]:
            model["out_of_fold_rmse"] = compute_rmse(out_of_fold_predictions[model["name"]], train_targets)
        levels.append(level)
    return stack, build_experiment_report("out-of-fold", training_data, len(test), levels, stack.final)


def build_level_report(
    stackers: dict[str, Stacker],
    predictions: Predictions,
    actual: np.ndarray,
    correlation_inputs: Predictions,
) -> Report:
    """Return one level's errors of `predictions` against `actual`, and correlations of `correlation_inputs`.

    `stackers` is empty for the level of members.
    """
    models = [
        {
            "name": name,
            "kind": stackers[name].model_type if stackers else "member",
            "inputs": list(stackers[name].inputs) if stackers else [],
            **compute_error_metrics(predicted, actual),
        }
        for name, predicted in predictions.items()
    ]
    matrix = compute_correlations(correlation_inputs).tolist()
    return {
        "scored": len(actual),
        "models": models,
        "correlations": {"names": list(correlation_inputs), "matrix": matrix},
    }


def build_experiment_report(
    protocol: str, training_data: TrainingData, test_count: int, levels: list[Report], final_name: str
) -> Report:
    """Return the full report, headed by the errors of the model `final_name` in the last of `levels`."""
    (final_model,) = (model for model in levels[-1]["models"] if model["name"] == final_name)
    return {
        **{measure: final_model[measure] for measure in ("rmse", "mse", "mae")},
        "final": final_name,
        "protocol": protocol,
        "timestamps": training_data.has_timestamps,
        "train": len(training_data.ratings),
        "test": test_count,
        "groups": max(training_data.silhouettes, key=training_data.silhouettes.__getitem__, default=None),
        "silhouettes": training_data.silhouettes,
        "levels": levels,
    }
