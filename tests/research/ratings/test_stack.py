"""Training, prediction and storage of rating stacks."""

import zipfile
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestRegressor
from sklearn.kernel_approximation import Nystroem
from sklearn.neural_network import MLPRegressor
from sklearn.svm import LinearSVR

from ripieno.errors import UserError
from ripieno.research.ratings import report, stackers, storage
from ripieno.research.ratings.config import StackConfig
from ripieno.research.ratings.data import GroupedValues
from ripieno.research.ratings.members import context
from ripieno.research.ratings.members.demographics import group_users
from ripieno.research.ratings.training import fit_stack, prepare_training_data, select_subset
from tests.research.ratings.synthetic_ratings import generate_ratings

RATINGS, ITEMS, USERS = generate_ratings()
TRAIN, TEST = report.split_train_test(RATINGS, 0.2, seed=0)
FAST_CONFIG = {"members": ("pop", "content"), "stackers": ("mean", "linear"), "folds": 3}


def run_experiment(train=TRAIN, test=TEST, **config):
    return report.run_out_of_fold_protocol(
        prepare_training_data(train, ITEMS, USERS, StackConfig(**config)), test, lambda: None
    )


@pytest.fixture(scope="module")
def full_experiment():
    return run_experiment(folds=3, levels=2)


def test_members_outperform_biases_and_stack_outperforms_members(full_experiment):
    _, result = full_experiment
    members = {model["name"]: model["rmse"] for model in result["levels"][0]["models"]}
    baseline_rmse = members.pop("pop")
    assert members.keys() == {"ubcf", "ibcf", "content", "pam", "bmf"}
    assert max(members.values()) < 0.9 * baseline_rmse
    assert result["rmse"] < 0.9 * min(members.values())


def test_timestamps_are_used_only_when_enabled():
    untimed_report = run_experiment(**FAST_CONFIG, timestamps=False)[1]
    shuffled_report = run_experiment(
        TRAIN.with_columns(pl.col("ts").shuffle(0)), **FAST_CONFIG, timestamps=False
    )[1]
    assert untimed_report == shuffled_report
    assert run_experiment(**FAST_CONFIG)[1]["rmse"] < 0.9 * untimed_report["rmse"]


def test_holdout_set_does_not_leak_into_stack():
    stack = run_experiment(**FAST_CONFIG)[0]
    negated_test_stack = run_experiment(test=TEST.with_columns(rating=-pl.col("rating")), **FAST_CONFIG)[0]
    assert np.array_equal(stack.predict(TEST), negated_test_stack.predict(TEST))


def test_out_of_fold_predictions_do_not_fit_noise():
    noise = TRAIN.with_columns(rating=np.random.default_rng(0).normal(size=len(TRAIN)))
    _, result = run_experiment(
        noise, members=("ubcf", "ibcf", "bmf"), stackers=("linear",), folds=3, levels=2
    )
    min_rmse = min(model["out_of_fold_rmse"] for level in result["levels"] for model in level["models"])
    assert min_rmse > 0.99 * noise["rating"].std()


@pytest.mark.parametrize(
    ("config", "expected_level_count"), [({"threshold": 0}, 1), ({"threshold": 1}, 5), ({"levels": 3}, 3)]
)
def test_level_count_follows_threshold_or_explicit_value(config, expected_level_count):
    assert len(run_experiment(**FAST_CONFIG, **config)[0].levels) == expected_level_count


def test_subset_selection_prefers_uncorrelated_model():
    first, second, noise = np.random.default_rng(0).normal(size=(3, 500))
    models = {"copy": first + 0.1 * noise, "different": second, "best": first}
    assert select_subset(models, first + 0.5 * second)[:2] == ("best", "different")


def test_unknown_ids_and_times_predict_within_rating_range(full_experiment):
    pairs = pl.DataFrame(
        {"user": ["?", "1", "?"], "item": ["1", "?", "?"], "rating": None, "ts": [None, 0, 10**15]}
    )
    predicted = full_experiment[0].predict(pairs)
    assert ((predicted > 1.5) & (predicted < 4.5)).all()


def test_constant_ratings_are_predicted_exactly():
    stack, _ = fit_stack(
        prepare_training_data(TRAIN.head(60).with_columns(rating=4.0), None, None, StackConfig(folds=2))
    )
    assert (stack.predict(TEST) == 4).all()


@pytest.mark.parametrize(
    ("model_type", "estimator"),
    [
        ("forest", RandomForestRegressor),
        ("boosted", HistGradientBoostingRegressor),
        ("network", MLPRegressor),
        ("svm", LinearSVR),
    ],
)
def test_exported_stackers_match_scikit_learn(model_type, estimator, monkeypatch):
    fitted = {}
    for patched_class in (estimator, Nystroem):

        def record_fit(self, *arguments, original=patched_class.fit):
            fitted[type(self)] = self
            return original(self, *arguments)

        monkeypatch.setattr(patched_class, "fit", record_fit)
    inputs = np.random.default_rng(0).normal(size=(1000, 3))
    actual = stackers.FIT_FUNCTIONS[model_type](inputs, np.abs(inputs[:, 0]) + inputs[:, 1], 0).predict(
        inputs
    )
    expected = fitted[estimator].predict(
        fitted[Nystroem].transform(inputs) if model_type == "svm" else inputs
    )
    assert actual.std() > 0.3
    assert actual == pytest.approx(expected, abs=1e-6)


def test_decayed_sums_match_brute_force():
    rng = np.random.default_rng(0)
    users = rng.integers(3, size=40)
    times = np.sort(rng.integers(30, size=40) * 1.0)
    values = rng.random((40, 2))
    query_users, query_times = np.repeat(np.arange(4), 8), np.tile(np.arange(-5.0, 35, 5), 4)
    weights = (query_users[:, None] == users) * np.exp(-abs(query_times[:, None] - times) / 4)
    sums = context._compute_decayed_sums(
        GroupedValues.from_rows(users, times, values, 4).arrays, query_users, query_times, 4.0
    )
    assert sums == pytest.approx(np.column_stack([weights @ values, weights.sum(axis=1)]))


def test_silhouette_selects_group_count():
    ages = [center + offset for center in (20, 50, 80) for offset in np.linspace(0, 2, 20)]
    grouping = group_users(
        pl.DataFrame({"age": ages, "blank": pl.Series([None] * 60, dtype=pl.String)}), seed=0
    )
    assert [len(set(group_labels)) for group_labels in grouping.labels.reshape(3, 20)] == [1, 1, 1]
    assert len(set(grouping.labels)) == 3


def test_save_load_round_trip_preserves_predictions(full_experiment, tmp_path):
    storage.save_stack(full_experiment[0], tmp_path / "stack")
    assert np.array_equal(
        storage.load_stack(tmp_path / "stack").predict(TEST), full_experiment[0].predict(TEST)
    )


def test_format_1_stack_loads():
    """The fixture has every member and stacker type. Never regenerate it; add one for a new format."""
    directory = Path(__file__).parent
    expected = pl.read_csv(
        directory / "format-1.csv", schema_overrides={"user": pl.String, "item": pl.String}
    )
    levels = storage.load_stack(directory / "format-1.stack").predict_levels(expected)
    for name, predicted in (levels[0] | levels[1]).items():
        assert predicted == pytest.approx(expected[name].to_numpy(), abs=1e-4)


def test_corrupt_and_newer_format_files_are_rejected(full_experiment, tmp_path):
    storage.save_stack(full_experiment[0], path := tmp_path / "stack")
    original_bytes = path.read_bytes()
    for corrupt_bytes in (
        b"",
        original_bytes[:1000],
        original_bytes[:5000] + b"XXXXXX" + original_bytes[5006:],
    ):
        path.write_bytes(corrupt_bytes)
        with pytest.raises(UserError, match="corrupt"):
            storage.load_stack(path)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(storage.VERSION_ENTRY, "2")
    with pytest.raises(UserError, match="Upgrade"):
        storage.load_stack(path)
