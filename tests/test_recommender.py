"""The Python API: input conversion, error handling, saving and loading."""

import copy
import doctest
import json
import pickle
import random
from datetime import UTC, datetime
from pathlib import Path

import numba
import numpy as np
import pandas as pd
import polars as pl
import pytest

import ripieno.recommender
from ripieno import Recommender
from ripieno.checks.logs import START_MS, generate_clustered_log
from ripieno.errors import UserError
from ripieno.pipeline import warmup

ROWS = [{"user": event.user, "item": event.item, "ts": event.ts} for event in generate_clustered_log(1100)]


def train_recommender(rows, *arguments, **options):
    recommender = Recommender(*arguments, **options)
    for row in rows:
        recommender.learn(**row)
    return recommender


def collect_outputs(recommender):
    return recommender.summary(), recommender.recommend("u1", explain=True), recommender.similar("i1")


@pytest.fixture(scope="module")
def saved_model_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "model"
    train_recommender(ROWS[:50], "isgd", {"model.factors": 4}).save(path)
    return path


@pytest.mark.parametrize("page", ["python.md", "measuring.md"])
def test_documentation_examples_pass(page, tmp_path, monkeypatch):
    page_path = Path(__file__).parents[1] / "docs" / page
    examples = page_path.read_text(encoding="utf-8").replace("```", "\n")
    monkeypatch.chdir(tmp_path)
    for results in (
        doctest.testmod(ripieno.recommender),
        doctest.DocTestRunner().run(doctest.DocTestParser().get_doctest(examples, {}, "manual", None, 0)),
    ):
        assert results.attempted and not results.failed


@pytest.mark.parametrize("preset", ["default", "cluster-bagging"])
def test_events_frames_and_files_give_identical_results(preset, tmp_path):
    expected = collect_outputs(train_recommender(ROWS, preset))
    pl.DataFrame(ROWS).write_csv(tmp_path / "log.csv")
    from_polars, from_pandas, from_file, interleaved = (Recommender(preset) for _ in range(4))
    assert from_polars.learn_frame(pl.DataFrame(ROWS[::-1])) == {}
    assert (
        from_pandas.learn_frame(pd.DataFrame(ROWS).rename(columns={"user": "customer"}), user_col="customer")
        == {}
    )
    assert from_file.learn_file(tmp_path / "log.csv") == {}
    for index, row in enumerate(ROWS):
        interleaved.learn(**row)
        if index % 7 == 0:
            interleaved.recommend(row["user"])
    assert [
        collect_outputs(recommender) for recommender in (from_polars, from_pandas, from_file, interleaved)
    ] == [expected] * 4


def test_learn_frame_reports_read_and_skipped_rows(caplog):
    recommender = Recommender("isgd", {"events.weights": {"like": 3}})
    rows = {"user": ["a", "b", "c", None], "sku": list("wxyz"), "type": ["Like", "read", "dislike", "like"]}
    with caplog.at_level("INFO", "ripieno"):
        report = recommender.learn_frame(rows | {"date": ["2024-01-31"] * 4})
    assert report == {"no user": 1, "no weight for the type 'read'": 1} == json.loads(json.dumps(report))
    assert (report.events, report.skipped_types) == (2, {"read": 1})
    assert (report.columns["item"], report.span[0].day) == ((("sku", "w"),), 31)
    assert "\n".join(caplog.messages) == report.text
    assert "No event has a type" in recommender.learn_frame({"user": [1], "item": [2]}).text
    unweighted_report = Recommender("isgd").learn_frame(
        {"user": [1, 1], "item": [2, 3], "type": ["view", "shown"]}
    )
    assert (unweighted_report.events, unweighted_report.skipped_types) == (1, {"shown": 1})


@pytest.mark.parametrize("id_value", [7, 7.0, "7", np.int64(7), np.uint8(7), np.float64(7), np.str_("7")])
def test_id_types_are_equivalent(id_value):
    recommender = train_recommender([{"user": "other", "item": item} for item in (id_value, 8, 9)])
    recommender.learn(id_value, 8)
    recommender.set_item(id_value, categories=id_value)
    assert recommender.recommend("7", exclude=id_value)["items"] == ["9"]
    assert recommender.recommend(id_value, np.int64(5), categories=["7"])["items"] == ["7"]
    assert recommender.for_cart(np.array([id_value, 8]), exclude=pd.Series([9]))["items"] == []
    assert recommender.similar(id_value)["item"] == "7"


@pytest.mark.parametrize(
    "timestamp",
    [
        START_MS,
        START_MS / 1000,
        np.int64(START_MS),
        "2020-09-13T14:26:40+02:00",
        datetime(2020, 9, 13, 12, 26, 40),
        datetime(2020, 9, 13, 12, 26, 40, tzinfo=UTC),
        pd.Timestamp("2020-09-13 14:26:40", tz="Europe/Paris"),
        np.datetime64("2020-09-13T12:26:40", "ns"),
    ],
)
def test_timestamp_types_are_equivalent(timestamp):
    assert train_recommender([{"user": "u", "item": "a", "ts": timestamp}]).recommend("u")["ts"] == START_MS


def test_options_use_python_keywords_without_http_limits():
    recommender = train_recommender([{"user": "other", "item": item} for item in (1, 2, 5000)])
    recommender.set_item(1, categories="500")
    assert recommender.recommend("u", exclude=range(5000), categories=None)["items"] == ["5000"]
    assert (
        recommender.recommend("u", categories=range(501), explain=np.True_)["explanations"][0]["item"] == "1"
    )
    with pytest.raises(TypeError, match=r"no option 'category'\. Use n, categories, "):
        recommender.recommend("u", category="500")


@pytest.mark.parametrize("missing", [None, np.nan, pd.NA, pd.NaT, np.datetime64("NaT")])
def test_missing_values_are_treated_as_none(missing):
    recommender = train_recommender(
        [{"user": "u", "item": "a", "ts": START_MS, "type": missing, "id": missing}] * 2
    )
    recommender.set_item("a", title=missing, categories=missing, expires=missing)
    recommender.set_user("u", {"age": missing, "size": np.float32(2), "member": np.True_})
    assert recommender.summary()["events"] == 2
    with pytest.raises(UserError, match="user is missing"):
        recommender.learn(missing, "a")


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda r: r.learn("", "a"), "user is missing"),
        (lambda r: r.learn("u", 1.5), "item must be a string or an exact integer"),
        (lambda r: r.learn("u", "a" * 513), "item is over 512 characters"),
        (lambda r: r.learn("u", b"a"), "bytes"),
        (lambda r: r.learn("u", "\ud800"), "not valid Unicode"),
        (lambda r: r.learn("u", np.array([1, 2])), "item must be a string"),
        (lambda r: r.learn("u", "a", ts="yesterday"), "ts is not Unix seconds"),
        (lambda r: r.learn("u", "a", ts="2999-01-01"), "ts is in the future"),
        (lambda r: r.set_item("a", available="no"), "available must be true or false"),
        (lambda r: r.set_user("u", {"likes": ["tea"]}), "attributes must be flat"),
        (lambda r: r.recommend(None), "an id is missing"),
        (lambda r: r.recommend(b"u"), "bytes"),
        (lambda r: r.recommend("u", 0), "n must be an integer from 1 to 100"),
        (lambda r: r.recommend("u", 2.5), "n must be an integer from 1 to 100"),
        (lambda r: r.similar("i1", explain="maybe"), "explain must be true or false"),
        (lambda r: r.learn_frame(pl.DataFrame({"x": [1], "y": [2]})), "user"),
        (lambda r: r.learn_file("no-such-file.csv"), "no-such-file.csv"),
        (lambda r: r.save("no-such-directory/model"), "no-such-directory/model"),
        (lambda r: Recommender.load("no-such-model"), "no-such-model"),
        (lambda r: Recommender("fast"), "fast"),
        (lambda r: Recommender(settings={"model.nodes": 65}), "model.nodes"),
    ],
)
def test_invalid_call_raises_user_error_and_keeps_state(invalid_call, message):
    recommender = train_recommender(ROWS[:3], "isgd")
    with pytest.raises(UserError, match=message):
        invalid_call(recommender)
    assert recommender.summary()["events"] == 3


@pytest.mark.parametrize("preset", ["default", "user-bagging"])
def test_loaded_model_continues_identically(preset, tmp_path):
    settings = {"rules.list_length": 7, "events.weights": {"buy": 3}, "events.seen_types": ["buy"]}
    original = train_recommender(ROWS[:300], preset, settings)
    original.set_user("u1", {"age": 30})
    original.save(tmp_path / "model")
    original.set_item("i1", "Tea", ["drinks"])
    original.save(tmp_path / "model")
    loaded = Recommender.load(tmp_path / "model")
    assert collect_outputs(loaded) == collect_outputs(original)
    for recommender in (original, loaded):
        recommender.alias("u1", "u2")
        recommender.forget("u3")
        for index, row in enumerate(generate_clustered_log(900, user_count=900, item_count=900)):
            recommender.learn(row.user, row.item, row.ts, ["buy", "view", None][index % 3])
    assert collect_outputs(loaded) == collect_outputs(original)
    assert len(loaded.recommend("u1")["items"]) == 7
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_hindsight_model_loads_without_memberships_file(tmp_path):
    path = tmp_path / "memberships.jsonl"
    path.write_text("\n".join(json.dumps({"user": f"u{n}", "memberships": [n % 2, 0.5]}) for n in range(60)))
    original = train_recommender(ROWS[:20], "cluster-bagging", {"model.memberships": path})
    original.save(tmp_path / "model")
    path.unlink()
    loaded = Recommender.load(tmp_path / "model")
    for recommender in (original, loaded):
        recommender.learn_frame(pl.DataFrame(ROWS[20:]))
    assert collect_outputs(loaded) == collect_outputs(original)
    assert loaded.summary()["hindsight"]


def test_corrupt_file_is_rejected_or_loads_identically(saved_model_path, tmp_path):
    rng, data, path = random.Random(0), saved_model_path.read_bytes(), tmp_path / "corrupt"
    expected, rejected_count = collect_outputs(Recommender.load(saved_model_path)), 0
    central_directory_offset = data.rindex(b"PK\x01\x02")
    for offset in [
        *rng.sample(range(len(data)), 10),
        *range(0, 200, 20),
        *range(central_directory_offset, central_directory_offset + 46, 2),
    ]:
        path.write_bytes(data[:offset] + bytes([data[offset] ^ 0xC1]) + data[offset + 1 :])
        try:
            assert collect_outputs(Recommender.load(path)) == expected
        except UserError as error:
            rejected_count += "is damaged" in str(error)
    assert rejected_count > 15


@pytest.mark.parametrize(
    "write_content",
    [
        lambda file, model_bytes: file.write(b""),
        lambda file, model_bytes: file.write(b"user,item\n1,2\n"),
        lambda file, model_bytes: file.write(model_bytes[: len(model_bytes) // 2]),
        lambda file, model_bytes: np.save(file, np.arange(3)),
        lambda file, model_bytes: np.savez(file, weights=np.arange(3)),
        lambda file, model_bytes: np.savez(file, format=np.array({"pickled": 1})),
    ],
)
def test_non_model_file_is_rejected(write_content, saved_model_path, tmp_path):
    with (tmp_path / "other").open("wb") as file:
        write_content(file, saved_model_path.read_bytes())
    with pytest.raises(UserError, match="other is not a saved Ripieno model"):
        Recommender.load(tmp_path / "other")


def test_newer_format_is_rejected_with_upgrade_hint(tmp_path):
    np.savez(tmp_path / "model.npz", format=99)
    with pytest.raises(UserError, match=r"has format 99.*Upgrade Ripieno"):
        Recommender.load(tmp_path / "model.npz")


def test_compile_notice_is_logged_once_and_only_when_compiling(saved_model_path, monkeypatch, caplog):
    Recommender()
    caplog.clear()
    Recommender()
    assert caplog.messages == []

    def compile_and_create_runner(*arguments, runner_class=warmup.Runner, **options):
        assert numba.njit(lambda: 1)() + numba.njit(lambda: 2)() == 3
        return runner_class(*arguments, **options)

    monkeypatch.setattr(warmup, "Runner", compile_and_create_runner)
    Recommender()
    Recommender.load(saved_model_path)
    assert caplog.messages == ["Compiling the model. This takes a minute or two, once."] * 2


@pytest.mark.parametrize("copy_function", [copy.copy, copy.deepcopy, lambda r: pickle.loads(pickle.dumps(r))])
def test_copy_is_independent_of_original(copy_function):
    original = train_recommender(ROWS[:300])
    clone, before = copy_function(original), collect_outputs(original)
    assert collect_outputs(clone) == before
    for row in ROWS[300:]:
        clone.learn(**row)
    assert collect_outputs(original) == before
    assert collect_outputs(clone) == collect_outputs(train_recommender(ROWS))
