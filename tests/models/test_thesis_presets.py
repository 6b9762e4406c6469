"""The four thesis presets against the reference implementation, with equal initial vectors and routing."""

from functools import partial

import numpy as np
import pytest

from ripieno.checks.logs import generate_clustered_log
from ripieno.checks.pipeline import InMemoryPipeline, build_settings
from tests.models import reference_implementation

PRESETS = ("isgd", "instance-bagging", "user-bagging", "cluster-bagging")
LOG = generate_clustered_log(700, user_count=30, item_count=120)


def make_initial_vector(initialize, row):
    vector = np.zeros(160, np.float32)
    initialize(row, vector)
    return vector


def build_reference_ensemble(learners):
    return reference_implementation.ReferenceEnsemble(
        [
            reference_implementation.ReferenceIsgd(
                initialize_user=partial(make_initial_vector, learner.initialize_user),
                initialize_item=partial(make_initial_vector, learner.initialize_item),
            )
            for learner in learners
        ]
    )


@pytest.mark.parametrize(("preset", "catch_up"), [*((preset, 0) for preset in PRESETS), (PRESETS[-1], 10)])
def test_vectors_and_lists_match_reference_implementation(preset, catch_up):
    # Low inertia, so that users change nodes within this short log.
    pipeline = InMemoryPipeline(build_settings(preset, model={"catch_up": catch_up, "inertia": 0.3}), LOG)
    (routed_events,), rows = pipeline.routed_events, pipeline.ranker.model.metadata.items.rows
    learners = [node.model.learner for node in pipeline.stages["nodes"]]
    ensemble = build_reference_ensemble(learners)
    assignments, recent_items, missed_counts, compared_count = {}, {}, {}, 0

    def compare_list(items, user):
        """Compare `items` with the reference list of `user` by vote sums, since rounding may reorder ties."""
        sums = dict(ensemble.recommend(user, assignments.get(user, [False] * len(learners))))
        expected = [total for total in sums.values() if total > 1e-6]
        actual = [sums[rows[item]] for item in items[: len(expected)]]
        assert actual == pytest.approx(expected, abs=1e-4)
        return len(expected)

    for seq, message in enumerate(pipeline.get_published_lists()):
        user = int(routed_events.events["user"][seq])
        item = int(routed_events.events["item"][seq])
        multiplicities = routed_events.multiplicities[:, seq]
        compared_count += compare_list(pipeline.predictions_by_seq[seq], user)
        ensemble.learn_interaction(user, item, multiplicities)
        assignments[user] = routed_events.voters[:, seq]
        recent_items[user] = [
            *(earlier_item for earlier_item in recent_items.get(user, ()) if earlier_item != item),
            item,
        ]
        missed_counts[user] = np.minimum(missed_counts.get(user, 0) + (multiplicities == 0), catch_up)
        for node in np.flatnonzero(assignments[user] * missed_counts[user]):
            for earlier_item in recent_items[user][-missed_counts[user][node] :]:
                ensemble.nodes[node].learn_interaction(user, earlier_item)
            missed_counts[user][node] = 0
        compared_count += compare_list(message["items"], user)

    assert compared_count > 25 * len(LOG)
    for learner, node in zip(learners, ensemble.nodes, strict=True):
        np.testing.assert_allclose(
            learner.output_vectors[node.items], node.item_vectors[: len(node.items)], atol=1e-4
        )
        np.testing.assert_allclose(
            learner.user_vectors[list(node.user_vectors)], list(node.user_vectors.values()), atol=1e-4
        )


def test_initial_vectors_have_thesis_std():
    learner = InMemoryPipeline(build_settings("isgd")).stages["nodes"][0].model.learner
    vectors = np.array([make_initial_vector(learner.initialize_item, item) for item in range(200)])
    assert (vectors.mean(), vectors.std()) == pytest.approx((0, 0.1), abs=0.002)


@pytest.mark.parametrize("preset", ["default", *PRESETS])
def test_seed_determines_results(preset):
    baseline, same_seed, other_seed = (
        InMemoryPipeline(build_settings(preset, model={"seed": seed}), LOG[:150]).get_results()
        for seed in (1, 1, 2)
    )
    assert baseline == same_seed != other_seed
