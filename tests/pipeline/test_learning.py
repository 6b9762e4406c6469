"""End-to-end tests that the default model learns patterns planted in synthetic logs."""

import random

import numpy as np
import polars as pl
import pytest
from msgspec.structs import replace

from ripieno.checks.logs import START_MS, generate_clustered_log
from ripieno.checks.pipeline import InMemoryPipeline, build_settings
from ripieno.pipeline.blocks.entries import InputEvent, ItemUpdate, UserUpdate
from ripieno.pipeline.input.messages import iter_metadata_entries
from ripieno.pipeline.runner import Runner
from ripieno.pipeline.serving.request import Request
from ripieno_producers.synthetic import generate


def iter_segment_recalls(runner, *segments):
    """Feed each of `segments` to `runner`, and yield the recall on that segment alone."""
    hit_count = scored_count = 0
    for segment in segments:
        runner.feed_entries(segment)
        summary = runner.get_summary()
        segment_hits = summary["recall"] * summary["scored"] - hit_count
        yield segment_hits / (summary["scored"] - scored_count)
        hit_count, scored_count = hit_count + segment_hits, summary["scored"]


def to_input_events(log):
    return [InputEvent(*row) for row in log.events.select("user", "item", "ts", "type", "id").iter_rows()]


@pytest.fixture(scope="module")
def synthetic_log():
    return generate(events=20_000, users=3000, items=1500)


@pytest.fixture(scope="module")
def pipeline_with_metadata(synthetic_log):
    events = to_input_events(synthetic_log)
    return InMemoryPipeline(build_settings(), list(iter_metadata_entries(synthetic_log))).feed_entries(
        events, range(1000, len(events), 1000)
    )


def test_recall_recovers_after_concept_drift():
    log = to_input_events(generate(events=30_000, users=500, items=1000, drift_at=15_000, drift_share=1))
    segments = log[:13_000], log[13_000:15_000], log[15_000:16_000], log[16_000:28_000], log[28_000:]
    _, recall_before, recall_at_drift, _, recall_after = iter_segment_recalls(
        Runner(build_settings()), *segments
    )
    assert recall_at_drift < 0.8 * recall_before
    assert recall_after > 0.85 * recall_before


def test_stack_outperforms_baseline_and_members(pipeline_with_metadata):
    summary = pipeline_with_metadata.get_summary()
    assert summary["recall"] > max(summary["members"].values())
    assert summary["recall"] > 1.5 * summary["baseline"]["recall"]


def test_cold_start_items_are_recommended(synthetic_log, pipeline_with_metadata):
    first_event_indices = dict(
        synthetic_log.events.with_row_index().group_by("item").agg(pl.min("index")).iter_rows()
    )
    matching_seqs = [
        message["seq"]
        for message in pipeline_with_metadata.get_published_lists()[10_000:]
        if any(
            first_event_indices.get(item, len(synthetic_log.events)) > message["seq"]
            for item in message["items"]
        )
    ]
    assert len(matching_seqs) > 100


def test_attributes_raise_recall_for_new_users(synthetic_log, pipeline_with_metadata):
    runner = Runner(build_settings())
    runner.feed_entries(
        entry for entry in iter_metadata_entries(synthetic_log) if isinstance(entry, ItemUpdate)
    )
    runner.feed_entries(to_input_events(synthetic_log))
    recall_without_attributes, recall_with_attributes = (
        run.get_summary()["splits"]["new_user"]["recall"] for run in (runner, pipeline_with_metadata)
    )
    assert recall_with_attributes > 1.1 * recall_without_attributes


def test_new_user_attributes_apply_before_next_event():
    log = generate_clustered_log(3000, user_count=2000)
    users = [UserUpdate(f"u{user}", {"taste": str(user % 4)}) for user in range(2000)]
    pipeline = InMemoryPipeline(build_settings(), [*users, *log, UserUpdate("new-user", {"taste": "3"})])
    assert sum(int(item[1:]) % 4 == 3 for item in pipeline.recommend("new-user")) >= 15


def test_repeat_interactions_are_learned_when_enabled():
    rng = random.Random(0)
    log = [
        replace(event, item=f"{event.user}-{rng.randrange(3)}") if rng.random() < 0.7 else event
        for event in generate_clustered_log(3000)
    ]
    pipeline = InMemoryPipeline(build_settings(rules={"repeats": True}), log)
    users = [f"u{index}" for index in range(60)]
    assert sum(item.startswith(f"{user}-") for user in users for item in pipeline.recommend(user, n=3)) >= 175
    assert pipeline.get_summary()["scored"] == 3000


def test_successor_item_ranks_first_with_explanation():
    rng = random.Random(0)
    pairs = [(user, rng.randrange(30)) for user in range(600)]
    log = [
        InputEvent(f"u{user}", f"{prefix}{n}", START_MS) for user, n in pairs for prefix in ("lamp", "bulb")
    ]
    ranker = InMemoryPipeline(build_settings(), [*log, InputEvent("u", "lamp7", START_MS)]).ranker
    request = Request(n=1, explain=True)
    for response in (
        ranker.service.recommend("u", request),
        ranker.service.recommend_for_history(["lamp7"], request),
        ranker.service.recommend_for_cart(["lamp7"], request),
        ranker.service.find_similar("lamp7", request),
    ):
        (explanation,) = response["explanations"]
        assert (response["items"], explanation["because"]) == (["bulb7"], ["lamp7"])
        assert sum(explanation["members"].values()) == pytest.approx(1, abs=0.01)


def test_simultaneous_items_have_equal_link_weights():
    order = [InputEvent("u", f"line{index}", START_MS) for index in range(16)]
    ranker = InMemoryPipeline(build_settings(), [*order, InputEvent("v", "line0", START_MS)]).ranker
    rows = ranker.model.metadata.items.get_known_rows(event.item for event in order)
    links = ranker.model.stack.members.by_name["item_neighbours"].links
    weights = links.get_weights(np.array(rows[-1:], np.uint32), rows[:-1])[0]
    assert weights.min() == weights.max() > 0


def test_sparse_item_retrieves_second_hop_neighbors():
    interactions = [("a", "tent"), ("a", "stove"), ("b", "stove"), ("b", "gas"), ("c", "tent")]
    log = [InputEvent(user, item, START_MS + index * 1000) for index, (user, item) in enumerate(interactions)]
    response = InMemoryPipeline(build_settings(), log).ranker.service.recommend("c", Request(explain=True))
    members_by_item = {
        explanation["item"]: explanation["members"] for explanation in response["explanations"]
    }
    assert "item_neighbours" in members_by_item["gas"]
