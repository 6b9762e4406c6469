"""The `stack` command."""

import json
import sys

import polars as pl
import pytest

from ripieno.errors import UserError
from tests.research.commands import run_command, run_json_command
from tests.research.ratings.synthetic_ratings import generate_ratings

FAST_OPTIONS = ("--members", "pop,content", "--stackers", "linear", "--folds", 2, "--items", "items.csv")


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ratings, items, users = generate_ratings()
    ratings = ratings.sample(fraction=1, shuffle=True, seed=0)
    ratings[500:].write_csv("train.csv")
    ratings[:500].write_csv("test.csv")
    items.with_columns(pl.col("categories").list.join("|")).write_csv("items.csv")
    users.write_csv("users.csv")


def test_fit_save_and_predict(tmp_path):
    result = run_json_command(
        "stack", "train.csv", "--test", "test.csv", "--save", "s", "--plots", "plots", *FAST_OPTIONS
    )
    assert (result["test"], result["protocol"], result["timestamps"]) == (500, "out-of-fold", True)
    assert (tmp_path / "plots/correlations-1.png").stat().st_size
    predicted = pl.read_csv(run_command("stack", "test.csv", "--load", "s").stdout.encode())
    joined = predicted.join(pl.read_csv("test.csv"), on=["user", "item"])
    assert ((joined["rating"] - joined["prediction"]) ** 2).mean() == pytest.approx(result["mse"], abs=1e-4)

    (tmp_path / "pairs.csv").write_text("user,item\n=1+1,007\n")
    assert run_command("stack", "pairs.csv", "--load", "s").stdout.splitlines()[1].startswith("'=1+1,007,")
    assert json.loads(run_command("stack", "pairs.csv", "--load", "s", "--json").stdout)["user"] == "=1+1"


def test_untimed_log_disables_timestamps_and_pairs_are_deduplicated():
    ratings = pl.read_csv("train.csv").drop("ts")
    pl.concat([ratings, ratings]).write_csv("twice.csv")
    result = run_json_command("stack", "twice.csv", "--test-share", 0, *FAST_OPTIONS)
    assert (result["timestamps"], result["train"], result["test"]) == (False, len(ratings), 0)


def test_as_published_reports_protocol_and_slice_sizes():
    arguments = "stack train.csv --test test.csv --items items.csv --users users.csv --as-published --plain"
    result = run_json_command(*arguments.split())
    assert [(level["scored"], len(level["models"])) for level in result["levels"]] == [
        (500, 5),
        (100, 20),
        (20, 4),
    ]
    assert result["protocol"] == "as-published"
    assert "As published" in run_command(*arguments.split()).stdout


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--members svd", "no member named 'svd'"),
        ("--members pam", "--users"),
        ("--limit 20", "needs at least 50"),
        ("--rating-col none", "--rating-col"),
        ("--save train.csv", "inputs"),
        ("--load train.csv", "not a stack"),
        ("--load s --levels 2", "only predicts"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(UserError, match=message):
        run_command("stack", "train.csv", *options.split())


def test_missing_dependency_error_suggests_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(UserError, match=r"matplotlib.*ripieno\[research\]"):
        run_command("stack", "train.csv", "--plots", "plots")
