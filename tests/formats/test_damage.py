"""A saved model with corrupt integers is either rejected, or causes no out-of-bounds access in a kernel.

Detecting the latter needs `NUMBA_BOUNDSCHECK=1`, so `make test` runs this module with it.
"""

import random

import numba
import numpy as np
import pytest

from ripieno.checks.logs import MIXED_EVENT_SETTINGS, generate_clustered_log, generate_mixed_log
from ripieno.checks.pipeline import build_settings
from ripieno.errors import UserError
from ripieno.pipeline import persistence
from ripieno.pipeline.runner import Runner
from ripieno.pipeline.serving.request import Request
from ripieno.settings.model import MEMBERS

LOG = generate_mixed_log(520)
TEXT_KEY_SUFFIXES = ("format", "settings", "metadata", "features", "sources", "scorers")


@pytest.fixture(scope="module")
def arrays():
    model = {"nodes": 1, "shortlist": 128, "members": [*MEMBERS]}
    runner = Runner(build_settings(model=model, events=MIXED_EVENT_SETTINGS))
    runner.feed_entries(LOG[:480])
    return persistence.snapshot_runner(runner)


def save_and_load(arrays, path):
    np.savez(path, **arrays)
    return persistence.load_runner(path)


def test_corrupt_index_is_rejected(arrays):
    rng, rejected_fields = random.Random(0), set()
    for key, array in arrays.items():
        if array.dtype.kind not in "iu" or key.endswith(TEXT_KEY_SUFFIXES) or not array.size:
            continue
        limits = np.iinfo(array.dtype)
        small_values = (max(limits.min, -1), min(limits.max, 100_000), 0) if numba.config.BOUNDSCHECK else ()
        for value in {limits.max, *small_values}:
            corrupted = array.copy()
            nonzero_indices = np.flatnonzero(array).tolist() or [0]
            corrupted.flat[rng.sample(nonzero_indices, min(len(nonzero_indices), 20))] = value
            try:
                runner = persistence.restore_runner(arrays | {key: corrupted})
            except UserError:
                rejected_fields.add(key.rpartition(".")[2])
                continue
            runner.feed_entries(LOG[480:])
            for user in list(runner.ranker.model.metadata.users.rows)[::8]:
                runner.ranker.service.recommend(user, Request())
            runner.ranker.service.recommend_for_cart(["i1", "i2"], Request())
            runner.ranker.service.find_similar("i1", Request())
    assert rejected_fields >= {
        "items",
        "recent_users",
        "cells",
        "offsets",
        "free_list_heads",
        "slot_by_item",
        "groups",
        "targets",
        "curve_stride",
    }


@pytest.mark.parametrize(
    ("key", "corrupt"),
    [
        ("ranker/model.history.recent_items.items", lambda array: array + 10_000_000),
        ("ranker/model.history.recent_items.items", lambda array: array[:-1]),
        ("ranker/model.stackers.network.scorer.output_layer.values", lambda array: array[:0]),
        ("node-0/model.learner.replay_buffer.previous_offsets", lambda array: array[:100]),
        ("node-0/model.learner.output_vectors", lambda array: array.astype(float)),
        ("node-0/rows", lambda array: array * 2**30),
        ("evaluator/model.sums", lambda array: array.T),
    ],
)
def test_file_with_invalid_index_or_shape_is_rejected(key, corrupt, arrays, tmp_path):
    with pytest.raises(UserError, match="is damaged: "):
        save_and_load(arrays | {key: corrupt(arrays[key])}, tmp_path / "model.npz")


def test_stages_with_different_row_counts_are_rejected(arrays, tmp_path):
    other_runner = Runner(build_settings(model={"nodes": 1, "shortlist": 128}))
    other_runner.feed_entries(generate_clustered_log(1000, user_count=5000))
    with pytest.raises(UserError, match="is damaged: "):
        save_and_load(
            arrays
            | {
                key: array
                for key, array in persistence.snapshot_runner(other_runner).items()
                if "node-0/" in key
            },
            tmp_path / "model.npz",
        )
