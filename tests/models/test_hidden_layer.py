"""The shared checks, with the `sequence` member's hidden layer activating in the middle of the log."""

import numpy as np
import pytest

from ripieno.checks import invariants
from ripieno.checks.invariants import CHECKS, MIXED_LOG
from ripieno.checks.logs import MIXED_EVENT_SETTINGS
from ripieno.checks.pipeline import InMemoryPipeline, build_settings
from ripieno.models.learners.sequence_learner import _HIDDEN_LAYER_MIN_EXAMPLES, CONTEXT_SIZE
from ripieno.models.members.sequence_model import SequenceModel

SETTINGS = build_settings(model={"seed": 100_000}, events=MIXED_EVENT_SETTINGS)
"""The checks cache their reference run by settings, so no other test module may use this seed."""

ACTIVATION_DELAY = 300
SHORT_LOG_ACTIVATION_DELAYS = {
    invariants.check_extreme_input_stays_finite: 20,
    invariants.check_unknown_id_fallback: 20,
    invariants.check_user_deletion: 20,
    invariants.check_users_without_events: 1,
}
"""In examples. These checks have logs of their own, and do not use the cached reference run."""


def schedule_activation(monkeypatch, delay, weight_decay=True):
    """Activate the hidden layer of each new `sequence` member after `delay` examples.

    Only the replay buffer's counter is advanced, so the threshold and the kernels are the real ones.
    Returns a list that collects the members' learners.
    """
    learners, original_init = [], SequenceModel.__init__

    def initialize_member(member, settings, history):
        original_init(member, settings, history)
        member.learner.replay_buffer.total_count = _HIDDEN_LAYER_MIN_EXAMPLES - delay
        if not weight_decay:
            member.learner._prior_strength = 0.0
        learners.append(member.learner)

    monkeypatch.setattr(SequenceModel, "__init__", initialize_member)
    return learners


def compute_hidden_term(learner):
    linear_query, hidden_term = np.empty((2, learner.width), np.float32)
    learner.build_averaged_query(np.arange(1, CONTEXT_SIZE + 1, dtype=np.uint32), linear_query, hidden_term)
    return hidden_term


def is_trained(learner):
    """Return whether the output layer and the hidden term, which both start at 0, have become nonzero."""
    return learner.hidden_layer.output_layer.weights.any() and compute_hidden_term(learner).any()


@pytest.mark.parametrize("check", CHECKS)
def test_shared_check_passes_with_hidden_layer(check, monkeypatch):
    # At a learning rate of 10, weight decay sets the hidden layer's inputs to 0, so it would not train.
    weight_decay = check is not invariants.check_extreme_input_stays_finite
    delay = SHORT_LOG_ACTIVATION_DELAYS.get(check, ACTIVATION_DELAY)
    learners = schedule_activation(monkeypatch, delay, weight_decay)
    check(SETTINGS)
    active_learners = [
        learner for learner in learners if learner.replay_buffer.total_count > _HIDDEN_LAYER_MIN_EXAMPLES
    ]
    assert active_learners
    # This check's log has four events, too few for one minibatch.
    if check is not invariants.check_users_without_events:
        assert all(is_trained(learner) for learner in active_learners)


def test_hidden_layer_trains_and_changes_scores_only_after_threshold(monkeypatch):
    learners = schedule_activation(monkeypatch, ACTIVATION_DELAY)
    enabled, disabled = InMemoryPipeline(SETTINGS), InMemoryPipeline(SETTINGS)
    enabled_learner, disabled_learner = learners
    disabled_learner._has_hidden_layer = False
    initial_input_weights = enabled_learner.hidden_layer.input_layer.weights.copy()

    for pipeline in (enabled, disabled):
        pipeline.feed_entries(MIXED_LOG[:ACTIVATION_DELAY])
    assert (
        _HIDDEN_LAYER_MIN_EXAMPLES - ACTIVATION_DELAY
        < enabled_learner.replay_buffer.total_count
        <= _HIDDEN_LAYER_MIN_EXAMPLES
    )
    assert not enabled_learner.hidden_layer.output_layer.squared_gradients.any()
    assert enabled.get_published_lists() == disabled.get_published_lists()

    for pipeline in (enabled, disabled):
        pipeline.feed_entries(MIXED_LOG[ACTIVATION_DELAY:])
    assert is_trained(enabled_learner) and not is_trained(disabled_learner)
    # Weight decay alone changes no sign.
    assert (enabled_learner.hidden_layer.input_layer.weights * initial_input_weights < 0).any()
    assert enabled.get_published_lists()[-1]["scores"] != disabled.get_published_lists()[-1]["scores"]
