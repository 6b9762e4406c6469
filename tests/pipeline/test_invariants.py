"""The conformance checks on every preset, learner and member, discovered through their registries."""

import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from ripieno.checks import invariants
from ripieno.checks.invariants import CHECKS, MIXED_LOG
from ripieno.checks.logs import MIXED_EVENT_SETTINGS
from ripieno.checks.pipeline import InMemoryPipeline, build_settings
from ripieno.models.learners import LEARNERS
from ripieno.settings.model import MEMBERS, PRESETS

MODEL_CONFIGS = {
    **{name: (name, {"nodes": min(preset.get("nodes", 3), 3)}) for name, preset in PRESETS.items()},
    **{
        f"{learner}-pre-ranked": ("default", {"learner": learner, "nodes": 2, "ranking": "screen"})
        for learner in LEARNERS
    },
    **{f"{member}-only": ("default", {"members": [member], "nodes": 1}) for member in MEMBERS},
    "subsampled": (
        "default",
        {"members": [*MEMBERS], "shortlist": 128, "train_every": 3, "overlap_rule": "uniform", "catch_up": 5},
    ),
}

FULL_MODEL_NAMES = [model_name for model_name in MODEL_CONFIGS if not model_name.endswith("-only")]
"""`subsampled` runs every member, so a single member needs only the checks that others could mask."""
SINGLE_MEMBER_CHECKS = (invariants.check_restart_invariance, invariants.check_unknown_id_fallback)


def build_model_settings(model_name):
    preset, overrides = MODEL_CONFIGS[model_name]
    return build_settings(preset, model=overrides, events=MIXED_EVENT_SETTINGS)


@pytest.mark.parametrize("model_name", MODEL_CONFIGS)
def test_mixed_log_covers_all_entry_types(model_name):
    pipeline = invariants.run_reference(build_model_settings(model_name))
    summary = pipeline.get_summary()
    assert summary["skipped_by"].keys() == {"alias_of_account", "duplicate", "type"}
    assert len(pipeline.get_published_lists()) == summary["events"] > 1024
    assert len(pipeline.get_tombstones()) > 200
    assert summary["recall"] > 0


@pytest.mark.parametrize(
    ("check", "model_name"),
    [
        (check, model_name)
        for model_name in MODEL_CONFIGS
        for check in (CHECKS if model_name in FULL_MODEL_NAMES else SINGLE_MEMBER_CHECKS)
    ],
)
def test_invariant(check, model_name):
    check(build_model_settings(model_name))


@pytest.mark.parametrize("model_name", FULL_MODEL_NAMES)
@hypothesis_settings(max_examples=2)
@given(
    split_indices=st.lists(st.integers(0, len(MIXED_LOG)), min_size=6, max_size=12, unique=True),
    should_yield=st.booleans(),
)
def test_random_block_splits_preserve_results(model_name, split_indices, should_yield):
    invariants.check_block_split_invariance(build_model_settings(model_name), split_indices, should_yield)


def test_training_is_subsampled_consistently_at_high_seq():
    def run_from_seq(ranker_count, seq):
        pipeline = InMemoryPipeline(build_settings(rankers=ranker_count, events=MIXED_EVENT_SETTINGS))
        pipeline.stages["clusterer"][0].metadata.seq = seq
        pipeline.feed_entries(MIXED_LOG)
        return pipeline, pipeline.ranker.model.stack.stackers.linear.scorer.weights.step_counts[0]

    _, early_step_count = run_from_seq(1, 0)
    single_ranker, late_step_count = run_from_seq(1, 5_000_000)
    three_rankers, _ = run_from_seq(3, 5_000_000)
    assert 0 < late_step_count < early_step_count / 10
    assert three_rankers.get_published_lists() == single_ranker.get_published_lists()
    assert three_rankers.get_summary() == single_ranker.get_summary()
