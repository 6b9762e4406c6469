"""Sweep grids, the run cache and the `sweep` command."""

import polars as pl
import pytest

from ripieno.errors import UserError
from ripieno.research.sweeps import grid, runs
from ripieno.settings.loading import load_settings
from ripieno_producers.synthetic import generate
from tests.research.commands import run_command, run_json_command

BASE_ARGUMENTS = ("log.csv", "--set", "model.factors=8", "--preset", "cluster-bagging")
SWEEP_ARGUMENTS = ("sweep", *BASE_ARGUMENTS, "--nodes", "2,4", "--seeds", 1)


@pytest.fixture(autouse=True)
def log_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    generate(events=2000, users=80, items=150).events.select("user", "item", "ts").write_csv("log.csv")


def make_cells(*axes):
    return grid.build_cells(
        grid.parse_axes(axes), lambda labels: load_settings(overrides=labels, use_environment=False)
    )


def test_ignored_setting_adds_no_cell():
    cells = make_cells(
        "preset=isgd,user-bagging,cluster-bagging", "model.nodes=4,8", "model.overlap=0.4, 0.6"
    )
    names = [grid.format_labels(cell.labels) for cell in cells]
    assert (len(names), names[:3]) == (7, ["isgd", "user-bagging nodes=4", "user-bagging nodes=8"])
    assert cells[0].settings.model.nodes == 1
    assert grid.find_baselines(cells, ["preset=user-bagging"]) == [1, 1, 2, 1, 1, 2, 2]


def test_axis_accepts_json_list():
    cells = make_cells('events.weights=[{"view": 1, "Buy": 2}, null]')
    assert [cell.settings.events.weights for cell in cells] == [{"view": 1, "Buy": 2}, None]


def test_parallel_sweep_recall_matches_evaluate():
    rows = run_json_command(*SWEEP_ARGUMENTS, "--jobs", 2)["rows"]
    evaluation = run_json_command("evaluate", *BASE_ARGUMENTS, "--set", "model.nodes=4")
    assert (rows[1]["recall"], rows[1]["scored"]) == (
        pytest.approx(evaluation["recall"], abs=1e-6),
        evaluation["scored"],
    )
    assert rows[1]["difference"] == pytest.approx(rows[1]["recall"] - rows[0]["recall"])
    assert pl.read_csv("sweep/results.csv")["recall"].to_list() == [row["recall"] for row in rows]


def test_choose_on_splits_selection_and_reported_events(tmp_path):
    rows = run_json_command(
        *SWEEP_ARGUMENTS, "--jobs", 1, "--choose-on", 0.5, "--hindsight", "--plots", "plots"
    )["rows"]
    early_evaluation, full_evaluation = (
        run_json_command("evaluate", *BASE_ARGUMENTS, "--set", "model.nodes=2", "--limit", limit)
        for limit in (1000, 2000)
    )
    assert rows[0]["early_recall"] == pytest.approx(early_evaluation["recall"], abs=1e-6)
    assert rows[0]["scored"] == full_evaluation["scored"] - early_evaluation["scored"]
    assert [row["hindsight"] for row in rows] == [False, False, True, True]
    assert [row for row in rows if row["chosen"]] == [max(rows[:2], key=lambda row: row["early_recall"])]
    assert (tmp_path / "plots/recall.png").stat().st_size


@pytest.mark.parametrize("measure", ["visit_recall", "served_recall", "ndcg"])
def test_measure_values_and_intervals_match_evaluate(measure):
    options = (*SWEEP_ARGUMENTS, "--jobs", 1, "--measure", measure)
    early_evaluation, full_evaluation = (
        run_json_command("evaluate", *BASE_ARGUMENTS, "--set", "model.nodes=4", "--served", "--limit", limit)[
            "overall"
        ]
        for limit in (1000, 2000)
    )
    baseline_row, row = run_json_command(*options)["rows"]
    assert row["recall"] == pytest.approx(full_evaluation["recall@20"], abs=1e-6)
    for name in {measure, "recall@5", "mrr", "basket_recall", "visit_recall"}:
        assert 0 < row[name] == pytest.approx(full_evaluation[name], abs=1e-6)
    high = full_evaluation["intervals"][measure][1]
    # The sweep uses a t interval and `evaluate` a normal one, hence the tolerance.
    assert row["high"] - row[measure] == pytest.approx(high - full_evaluation[measure], rel=0.05)
    assert row["difference"] == pytest.approx(row[measure] - baseline_row[measure])

    rows = run_json_command(*options, "--choose-on", 0.5)["rows"]
    assert rows[1][f"early_{measure}"] == pytest.approx(early_evaluation[measure], abs=1e-6)
    assert [row for row in rows if row["chosen"]] == [max(rows, key=lambda row: row[f"early_{measure}"])]


def test_terminal_output_includes_visit_recall():
    row = run_json_command(*SWEEP_ARGUMENTS, "--jobs", 1, "--measure", "recall@20")["rows"][0]
    assert row["measure"] == "recall"
    assert f"{row['visit_recall']:.4f}" in run_command(*SWEEP_ARGUMENTS, "--jobs", 1).stdout


def test_visit_recall_is_null_without_returning_users():
    options = (*SWEEP_ARGUMENTS, "--jobs", 1, "--limit", 2)
    assert run_json_command(*options)["rows"][0]["visit_recall"] is None
    with pytest.raises(UserError, match="No reported event is scored by visit_recall"):
        run_command(*options, "--measure", "visit_recall")
    with pytest.raises(UserError, match="Increase --choose-on"):
        run_command(*SWEEP_ARGUMENTS, "--jobs", 1, "--measure", "visit_recall", "--choose-on", 0.001)


def test_cached_runs_are_not_repeated(tmp_path, monkeypatch):
    executed_runs, execute_run = [], runs._execute_run
    monkeypatch.setattr(
        runs, "_execute_run", lambda *arguments: executed_runs.append(execute_run(*arguments))
    )

    def count_new_runs(*options):
        executed_runs.clear()
        assert "nodes=4" in run_command(*SWEEP_ARGUMENTS, "--jobs", 1, *options).stdout
        return len(executed_runs)

    assert [count_new_runs(), count_new_runs(), count_new_runs("--measure", "mrr")] == [2, 0, 0]
    next((tmp_path / "sweep/runs").iterdir()).write_bytes(b"PK\x03\x04 truncated")
    assert [count_new_runs(), count_new_runs("--seeds", 2), count_new_runs("--limit", 500)] == [1, 2, 2]
    assert count_new_runs("--limit", 500, "--measure", "served_recall") == 2


def test_results_csv_escapes_formulas():
    run_command(*SWEEP_ARGUMENTS, "--jobs", 1, "--limit", 50, "--vary", "events.seen_types==cmd()")
    assert set(pl.read_csv("sweep/results.csv")["events.seen_types"]) == {"'=cmd()"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "what to vary"),
        ("--vary model.nodes", "KEY=A,B"),
        ("--vary model.node=2", "Did you mean"),
        ("--vary kafka.password=a,b", "Cannot vary"),
        ("--nodes 4 --measure coverage", "Choose from recall, .*ndcg.*visit_recall"),
        ("--nodes 4,400", "model.nodes"),
        ("--nodes 4 --baseline model.nodes=8", "No cell"),
        ("--presets isgd --hindsight", "clusters its users"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(UserError, match=message):
        run_command("sweep", "log.csv", *options.split())


def test_evicted_idle_users_are_counted():
    idle_options = ("--set", "rules.idle_days=0.01")
    row = run_json_command(*SWEEP_ARGUMENTS, *idle_options, "--jobs", 1)["rows"][0]
    evaluation = run_json_command("evaluate", *BASE_ARGUMENTS, *idle_options, "--set", "model.nodes=2")
    assert (row["recall"], row["scored"]) == (
        pytest.approx(evaluation["recall"], abs=1e-6),
        evaluation["scored"],
    )
