"""Batch export of a list for every user to a file."""

import csv

import polars as pl
import pytest

from ripieno import Recommender
from ripieno.errors import UserError
from ripieno.pipeline.serving import export
from tests.cli.process_helpers import run_cli
from tests.reranking.sample_catalog import load_recommender

MAIL_PLACEMENT = {"where": "brand=Rare", "explore": 0.2, "variants": {"a": {"n": 3}, "b": {"n": 30}}}
READERS = {"parquet": pl.read_parquet, "jsonl": pl.read_ndjson}


@pytest.fixture(scope="module")
def recommender():
    recommender = load_recommender(mail=MAIL_PLACEMENT, typo={"where": "prise<5"})
    recommender.forget("u7")
    recommender.set_user("u3", {"age": 30})
    return recommender


def request_all_lists(recommender, placement):
    keys = ("user", "items", "scores", "placement", "variant", "list")
    responses = (recommender.recommend(f"u{user}", placement=placement) for user in range(80) if user != 7)
    return {response["user"]: {key: response[key] for key in keys} for response in responses}


@pytest.mark.parametrize("placement", [None, "mail"])
@pytest.mark.parametrize("suffix", READERS)
def test_exported_lists_match_request_results(recommender, suffix, placement, tmp_path):
    path = tmp_path / f"lists [1].{suffix}"
    assert recommender.export(path, placement) == 79
    rows = READERS[suffix](path.read_bytes()).to_dicts()
    assert {row["user"]: row for row in rows} == request_all_lists(recommender, placement)
    assert list(tmp_path.iterdir()) == [path]


def test_parallel_export_matches_single_process(recommender, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "_USERS_PER_BATCH", 16)
    for process_count in (1, 3):
        export.export_lists(
            recommender._flush_pending().ranker.service,
            tmp_path / f"{process_count}.csv",
            "mail",
            None,
            process_count,
        )
    assert (tmp_path / "1.csv").read_text() == (tmp_path / "3.csv").read_text()
    rows = list(csv.DictReader((tmp_path / "3.csv").open()))
    actual = {
        row["user"]: [item for position in range(1, 31) if (item := row[f"item_{position}"])] for row in rows
    }
    assert actual == {
        user: response["items"] for user, response in request_all_lists(recommender, "mail").items()
    }


def test_csv_export_escapes_formula_ids(tmp_path):
    recommender, ids = Recommender(), ["=1+1", "@x", " +1", "\tx", "-1-1", "-42", 'a,"b"\nc']
    for name in ids:
        recommender.learn(name, name)
    recommender.export(tmp_path / "lists.csv")
    rows = list(csv.DictReader((tmp_path / "lists.csv").open(newline="")))
    expected = [*(f"'{name}" for name in ids[:5]), *ids[5:]]
    assert [row["user"] for row in rows] == expected
    assert {rows[0][f"item_{position}"] for position in range(1, 7)} == set(expected[1:])


@pytest.mark.parametrize("suffix", ["parquet", "csv", "jsonl"])
def test_export_without_users_writes_empty_table(suffix, tmp_path):
    path = tmp_path / f"lists.{suffix}"
    assert Recommender().export(path) == 0
    assert path.read_bytes() == b"" if suffix == "jsonl" else getattr(pl, f"read_{suffix}")(path).is_empty()


@pytest.mark.parametrize(
    ("name", "placement", "reason"),
    [
        ("old.txt", None, "Use one of the extensions .parquet"),
        ("old.csv", "typo", "No item has the attribute 'prise'"),
        ("old.csv", "other", "no placement 'other'"),
        ("nowhere/old.csv", None, "Cannot write"),
    ],
)
def test_failed_export_preserves_existing_file(recommender, name, placement, reason, tmp_path):
    (tmp_path / "old.csv").write_text("last week's")
    with pytest.raises(UserError, match=reason):
        recommender.export(tmp_path / name, placement)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["last week's"]


def test_export_command_accepts_placement_override(recommender, tmp_path):
    recommender.save(tmp_path / "model")
    run_cli(
        "export",
        tmp_path / "out.jsonl",
        "--model",
        tmp_path / "model",
        "--placement=two",
        "--set=placements.two.n=2",
    )
    assert pl.read_ndjson(tmp_path / "out.jsonl")["items"].list.len().to_list() == [2] * 79
