"""Offline clustering methods and the `cluster` command."""

import json
import random
from types import SimpleNamespace
from typing import get_args

import hdbscan
import numpy as np
import polars as pl
import psutil
import pytest
from scipy import sparse

from ripieno.errors import UserError
from ripieno.models.routing.node_router import NodeRouter
from ripieno.research.clustering import incremental, methods
from ripieno.research.clustering.memberships import Clustering, assign_clusters, cluster_users
from ripieno.research.clustering.parameters import ClusteringMethod, ClusteringParameters
from ripieno.settings.loading import load_settings
from ripieno.settings.model import ModelSettings
from tests.research.commands import run_command, run_json_command

INCREMENTAL_METHODS = ("clustream", "odac", "fishdbc")
COMMUNITY_LABELS = np.arange(90) // 30
INTERACTIONS = np.random.default_rng(0).random((90, 60)) < np.where(
    COMMUNITY_LABELS[:, None] == np.arange(60) // 20, 0.8, 0.02
)
EVENTS = pl.DataFrame(
    [{"user": f"{user:03}", "item": f"i{item}"} for user, item in np.argwhere(INTERACTIONS)]
)


@pytest.fixture
def log_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pl.concat([EVENTS, pl.DataFrame({"user": "outlier", "item": "rare"})]).write_csv("log.csv")
    return "log.csv"


def make_parameters(cluster_count, method):
    return (
        ClusteringParameters()
        if method in ("hdbscan", "dbscan", "fishdbc")
        else ClusteringParameters(clusters=cluster_count)
    )


@pytest.mark.parametrize("method", [method for method in get_args(ClusteringMethod) if method != "odac"])
def test_methods_recover_separated_communities(method):
    clustering = cluster_users(EVENTS, method, make_parameters(3, method), seed=0)
    assert len(set(zip(COMMUNITY_LABELS, clustering.memberships.argmax(axis=1), strict=True))) == 3
    summary = clustering.build_summary()
    assert (summary["sizes"], summary["degenerate"]) == ([30, 30, 30], [])
    assert clustering.memberships.sum(axis=1) == pytest.approx(1)


def test_odac_splits_communities_into_requested_cluster_count():
    """ODAC splits around two pivot users, so a third community equidistant from both is divided."""
    labels = incremental.fit_odac(sparse.csr_array(INTERACTIONS[:60] * 1.0), 0, clusters=2).argmax(axis=1)
    assert sorted([labels[:30].tolist(), labels[30:].tolist()]) == [[0] * 30, [1] * 30]
    memberships = incremental.fit_odac(sparse.csr_array(INTERACTIONS * 1.0), 0, clusters=3)
    assert (
        memberships.shape == (90, 3)
        and memberships.any(axis=0).all()
        and (memberships.sum(axis=1) == 1).all()
    )


@pytest.mark.parametrize("method", INCREMENTAL_METHODS)
def test_incremental_methods_are_deterministic_per_seed(method):
    noise = sparse.csr_array((np.random.default_rng(0).random((60, 12)) < 0.2) | (np.arange(12) == 0))
    options, state = {"min_size": 2} if method == "fishdbc" else {"clusters": 3}, random.getstate()
    first, repeated, other_seed_result = (
        methods.METHODS[method](noise * 1.0, seed, **options) for seed in (0, 0, 1)
    )
    assert np.array_equal(first, repeated) and not np.array_equal(first, other_seed_result)
    assert random.getstate() == state


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("method", INCREMENTAL_METHODS)
@pytest.mark.parametrize("items", [["same"] * 8, list("abcdefgh")])
def test_small_identical_or_disjoint_inputs_are_handled(method, items):
    events = pl.DataFrame({"user": list("12345678"), "item": items})
    summary = cluster_users(events, method, ClusteringParameters(), seed=0).build_summary()
    assert sum(summary["sizes"]) + summary["outliers"] == 8
    assert summary["degenerate"] or len(set(items)) > 1


@pytest.mark.parametrize(
    ("method", "options"), [("clustream", {}), ("odac", {}), ("fishdbc", {"min_size": 20_000})]
)
def test_job_over_runtime_limit_is_rejected(method, options, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=2**60))
    with pytest.raises(UserError, match=r"100,000 users .* minutes"):
        methods.METHODS[method](sparse.eye_array(100_000, format="csr"), 0, **options)


@pytest.mark.filterwarnings("ignore:Data was converted to boolean")
def test_precomputed_jaccard_matches_hdbscan_memberships():
    model = hdbscan.HDBSCAN(5, metric="jaccard", algorithm="generic", prediction_data=True).fit(
        INTERACTIONS * 1.0
    )
    actual = methods.fit_hdbscan(sparse.csr_array(INTERACTIONS * 1.0), 0, keep_outliers=True)
    assert actual == pytest.approx(hdbscan.all_points_membership_vectors(model))


@pytest.mark.parametrize("method", ["hdbscan", "fishdbc"])
def test_duplicate_users_have_finite_memberships(method):
    duplicate_users = sparse.csr_array(np.repeat(np.eye(3), 20, axis=0))
    assert sorted(np.bincount(methods.METHODS[method](duplicate_users, 0).argmax(axis=1))) == [20, 20, 20]


@pytest.mark.parametrize(
    ("rows", "expected_prefix"),
    [
        ([[0.5001, 0.4999]] * 10, "uniform memberships"),
        ([[1, 0]] * 9 + [[0, 1]], "one giant cluster"),
        ([[0, 0]] * 8 + [[1, 0], [0, 1]], "mostly outliers"),
        ([[]] * 10, "no clusters"),
    ],
)
def test_degenerate_results_are_reported(rows, expected_prefix):
    clustering = Clustering(pl.Series(list("abcdefghij")), np.array(rows, float))
    (degeneracy,) = clustering.build_summary()["degenerate"]
    assert degeneracy.startswith(expected_prefix)


@pytest.mark.parametrize(("rule", "overlap"), [("top", 0.1), ("top", 0.5), ("top", 0.7), ("uniform", 0.9)])
def test_reported_overlap_matches_router(rule, overlap):
    memberships = np.random.default_rng(0).multinomial(8, [0.2] * 5, 30).astype(np.float32) / 8
    router = NodeRouter(ModelSettings(nodes=5, overlap=overlap, overlap_rule=rule))
    expected = np.zeros((30, 5), bool)
    for row, nodes in zip(memberships, expected, strict=True):
        router._apply_overlap_rule(row, nodes)
    assert np.array_equal(assign_clusters(memberships, rule, overlap), expected)


def test_output_preserves_file_permissions(log_path, tmp_path):
    (path := tmp_path / "m.jsonl").touch(0o600)
    run_command("cluster", log_path, "-o", path)
    assert (path.stat().st_mode & 0o777, len(path.read_text().splitlines())) == (0o600, 91)


def test_output_loads_as_model_memberships(log_path, tmp_path):
    summary = run_json_command(
        "cluster", log_path, "--method", "hdbscan", "-o", "m.jsonl", "--plots", "plots"
    )
    rows = [json.loads(line) for line in (tmp_path / "m.jsonl").read_text().splitlines()]
    assert (rows[7]["user"], rows[-1]) == ("007", {"user": "outlier", "memberships": None})
    assert load_settings(overrides={"model.memberships": "m.jsonl"}).model.nodes == summary["clusters"] == 3
    assert {path.name for path in (tmp_path / "plots").iterdir()} == {"sizes.png", "memberships.png"}


def test_no_output_is_written_without_clusters(log_path, tmp_path):
    assert "degenerate" in run_command("cluster", log_path, "--method", "hdbscan", "--min-size", 80).stderr
    assert not list(tmp_path.glob("*.jsonl"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--method hdbscan --clusters 4", "does not support --clusters"),
        ("--method fishdbc --keep-outliers", "Supported options: --min-size"),
        ("--clusters 200", "at least 200 users"),
        ("--method constrained-k-means --max-size 3", "do not fit"),
        ("--method dbscan --radius 0", "above 0"),
        ("-o log.csv", "inputs"),
    ],
)
def test_invalid_options_are_rejected(log_path, options, message):
    with pytest.raises(UserError, match=message):
        run_command("cluster", log_path, *options.split())


@pytest.mark.parametrize("method", get_args(ClusteringMethod))
def test_job_over_memory_limit_is_rejected(method, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1000))
    with pytest.raises(UserError, match="GiB"):
        cluster_users(EVENTS, method, ClusteringParameters(), seed=0)
