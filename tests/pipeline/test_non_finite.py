"""No input makes the state non-finite, and a stored model that is non-finite recovers when it is loaded."""

import json
import math
from typing import ClassVar

import numpy as np
import pytest

from ripieno.checks.invariants import find_non_finite_keys
from ripieno.checks.logs import MIXED_EVENT_SETTINGS, generate_clustered_log, generate_mixed_log
from ripieno.checks.pipeline import InMemoryPipeline, build_settings
from ripieno.members import Member, kernel
from ripieno.pipeline import persistence
from ripieno.pipeline.blocks.entries import ItemUpdate
from ripieno.pipeline.runner import Runner
from ripieno.pipeline.serving.request import Request

LOG = generate_clustered_log(2400)
VECTORS_KEY = "ranker/model.members.embeddings.vectors"


def build_catalog(scale=1.0, length=2):
    return [
        ItemUpdate(
            f"i{item}", embedding=tuple(scale * np.resize([item % 2 - 0.5, item % 4 // 2 - 0.5], length))
        )
        for item in range(300)
    ]


def copy_snapshot(runner):
    return {key: array.copy() for key, array in persistence.snapshot_runner(runner).items()}


def get_cluster_precision(runner):
    """Return the fraction of the recommended items that are in their user's cluster. Chance is 0.25."""
    lists = [runner.ranker.service.recommend(f"u{user}", Request(n=10))["items"] for user in range(60)]
    return sum(int(item[1:]) % 4 == user % 4 for user, items in enumerate(lists) for item in items) / 600


@pytest.mark.parametrize("length", [2, 300])
@pytest.mark.parametrize("exponent", [-1070, -900, -665, -535, 99])
def test_embedding_scale_does_not_affect_the_vector(exponent, length):
    def get_vectors(scale):
        runner = Runner(build_settings(model={"nodes": 1}))
        runner.feed_entries(build_catalog(scale, length)[:4])
        return persistence.snapshot_runner(runner)[VECTORS_KEY]

    assert np.array_equal(get_vectors(2.0**exponent), get_vectors(1.0))


class InvalidOutputMember(Member):
    """Emits `value` as a score, a feature and a similarity, and stores it."""

    NAME = "invalid"
    SOURCES: ClassVar = {"invalid": 0.1}
    FEATURES = ("invalid",)
    SCORE = None
    FOR_CARTS: ClassVar = {"invalid": 0.5}
    INITIAL_VALUE = 0.0

    def __init__(self, settings, history):
        super().__init__(settings, history)
        self.value = self.INITIAL_VALUE

    @kernel
    def propose(self, query, proposals):
        proposals.add_one(self.source, query.items[0], self.value)
        proposals.add_one(self.source, 3, self.value)

    @kernel
    def describe(self, query, candidates):
        for index in range(candidates.size):
            candidates.features[self.feature, index] = self.value if candidates.items[index] % 3 else 0

    def similarity(self, item, others):
        return np.full(len(others), 0 if math.isfinite(self.value) else self.value)


def run_with_member_output(value, monkeypatch):
    monkeypatch.setattr(InvalidOutputMember, "INITIAL_VALUE", value)
    members = ["transitions", "trending", f"{__name__}:InvalidOutputMember"]
    pipeline = InMemoryPipeline(build_settings(model={"members": members, "nodes": 1}), LOG[:200])
    pipeline.restart().feed_entries(LOG[200:400])
    service = pipeline.ranker.service
    assert np.array_equal(
        pipeline.ranker.model.stack.members.by_name["invalid"].value, np.float32(value), True
    )
    assert set(find_non_finite_keys(pipeline.ranker.snapshot())) <= {"model.members.invalid.value"}
    responses = [service.find_similar("i1", Request()), service.recommend_for_cart(["i1"], Request())]
    return pipeline.get_results(), json.dumps(responses)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 3e38, -1e25])
def test_invalid_member_output_counts_as_zero(value, monkeypatch):
    assert run_with_member_output(value, monkeypatch) == run_with_member_output(0.0, monkeypatch)


@pytest.fixture(scope="module")
def trained_arrays():
    runner = Runner(build_settings(model={"nodes": 2}))
    runner.feed_entries([*build_catalog(), *LOG[:1800]])
    return copy_snapshot(runner)


@pytest.mark.parametrize("scale", [math.inf, 1e20, 1e-23])
def test_stored_embeddings_regain_unit_length(scale, trained_arrays):
    vectors = trained_arrays[VECTORS_KEY].copy()
    vectors[1:20, :2] *= scale
    runner = persistence.restore_runner(trained_arrays | {VECTORS_KEY: vectors})
    assert np.allclose(persistence.snapshot_runner(runner)[VECTORS_KEY], trained_arrays[VECTORS_KEY])


@pytest.mark.parametrize("ranking", ["level-1", "level-2"])
def test_non_finite_stackers_restart_from_the_pre_ranking(ranking, trained_arrays, caplog):
    def restore_with(ranking, arrays):
        settings = build_settings(model={"nodes": 2, "ranking": ranking})
        return persistence.restore_runner(
            arrays | {"settings": persistence.snapshot_runner(Runner(settings))["settings"]}
        )

    arrays = {key: array.copy() for key, array in trained_arrays.items()}
    for key, array in arrays.items():
        if ".stackers." in key and key.endswith(".values"):
            array[:] = -50  # The finite weights of such a head are wrong too.
            array[0, 0] = np.nan
    arrays["ranker/model.visit_buffer.features"][:, 8] = 1e25
    runner, pre_ranker = restore_with(ranking, arrays), restore_with("screen", trained_arrays)
    assert "model.stackers.blend" in caplog.text
    for user in ("u1", "u2", "unknown"):
        actual, expected = (
            restored.ranker.service.recommend(user, Request(n=5)) for restored in (runner, pre_ranker)
        )
        assert actual["items"] == expected["items"]
    runner.feed_entries(LOG[1800:])
    assert not find_non_finite_keys(persistence.snapshot_runner(runner))
    assert get_cluster_precision(runner) > 0.8


@pytest.mark.parametrize("preset", ["default", "cluster-bagging"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_values_in_every_array_are_repaired(preset, value, caplog):
    log, rng = generate_mixed_log(700), np.random.default_rng(0)
    runner = Runner(build_settings(preset, model={"nodes": 2}, events=MIXED_EVENT_SETTINGS))
    runner.feed_entries(log[:500])
    arrays = copy_snapshot(runner)
    restored_arrays = persistence.snapshot_runner(persistence.restore_runner(arrays))
    assert not caplog.text
    for key, array in arrays.items():
        if not key.endswith("metadata"):
            assert array.tobytes() == restored_arrays[key].tobytes()
        if array.dtype.kind == "f" and not key.endswith((".attributes", ".medoids")):
            array[(rng.random(array.shape) < 0.1) | (array.size == 1)] = value
    runner = persistence.restore_runner(arrays)
    assert not find_non_finite_keys(persistence.snapshot_runner(runner))
    runner.feed_entries(log[500:])
    assert not find_non_finite_keys(persistence.snapshot_runner(runner))
    assert len(runner.ranker.service.recommend("u250", Request(n=20))["items"]) == 20
    json.dumps(runner.get_summary(), allow_nan=False)
