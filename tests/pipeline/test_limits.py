"""Boundary values of settings, and tables at full capacity."""

import numpy as np
import pytest

from ripieno.checks.logs import MIXED_EVENT_SETTINGS, START_MS, generate_mixed_log
from ripieno.checks.pipeline import build_settings
from ripieno.models.tables.proposals import MAX_PROPOSALS, Proposals
from ripieno.pipeline.blocks.entries import InputEvent, ItemUpdate
from ripieno.pipeline.runner import Runner
from ripieno.pipeline.serving.request import Request
from ripieno.pipeline.stages.stage import StageMode


@pytest.mark.parametrize(
    "model_settings",
    [
        {"nodes": 64, "factors": 2, "iterations": 1, "votes": 1},
        {"nodes": 1, "factors": 1024, "votes": 100, "candidates": 1024, "catch_up": 100},
        {"votes": 0, "shortlist": 129, "factors": 33, "ranking": "level-1"},
        {"members": [], "train_every": 1000},
        {"candidates": 32},
    ],
)
def test_lists_are_full_at_boundary_settings(model_settings):
    runner = Runner(build_settings(model=model_settings, events=MIXED_EVENT_SETTINGS), StageMode.PUBLISH)
    runner.feed_entries(generate_mixed_log(400))
    assert len({*runner.ranker.service.recommend("u200", Request(n=100, explain=True))["items"]}) == 100


@pytest.mark.parametrize(("repeats", "expected_count"), [(False, 96), (True, 128)])
def test_enabling_repeats_increases_candidate_count(repeats, expected_count):
    runner = Runner(build_settings(rules={"repeats": repeats}), StageMode.PUBLISH)
    runner.feed_entries(
        [InputEvent(f"u{index % 50}", f"i{index}", START_MS + index * 3_600_000) for index in range(400)]
    )
    runner.ranker.service.recommend("u0", Request())
    assert runner.ranker.service.workspace.context.candidates.size == expected_count


def test_full_proposal_buffer_ignores_extra_items():
    proposals, items = Proposals(1), np.arange(1, 4000, dtype=np.uint32)
    proposals.reserve(1, 4096)
    proposals.add(0, items, items.astype(np.float32), 1.0)
    assert (
        proposals.scores[0, 1:].tolist()
        == proposals.slots.items[1:MAX_PROPOSALS].tolist()
        == [*range(1, MAX_PROPOSALS)]
    )
    proposals.clear()
    assert not proposals.scores.any() and not proposals.slots.slot_by_item.any()


def test_crawler_receives_remaining_unseen_items():
    items = [f"i{index}" for index in range(5000)]
    log = [ItemUpdate(item, categories=(item,)) for item in items]
    log += [InputEvent("crawler", item, START_MS, "view" if item == "i0" else None) for item in items[:-2]]
    runner = Runner(build_settings(model={"nodes": 1}, events={"seen_types": []}), StageMode.READ)
    runner.feed_entries(log)
    assert sorted(runner.ranker.service.recommend("crawler", Request())["items"]) == ["i0", "i4998", "i4999"]
