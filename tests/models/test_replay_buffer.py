"""`ReplayBuffer` under user merges and deletions, against a list of examples."""

import random

import numpy as np
import pytest

from ripieno.models.learners.replay_buffer import ReplayBuffer

CAPACITY = 64


@pytest.mark.parametrize("seed", range(3))
def test_user_deletion_removes_only_that_users_examples(seed):
    rng, buffer, examples = random.Random(seed), ReplayBuffer(CAPACITY, 2), []
    buffer.reserve(32, 2048)
    for item in range(1, 2000):
        user, other_user = rng.sample(range(1, 12), 2)
        buffer.add_example(user, item, np.array([item], np.uint32))
        examples = [*examples, (user, item)][-CAPACITY:]
        if rng.random() < 0.1:
            should_merge = rng.random() < 0.6
            if should_merge:
                buffer.merge_user(other_user, user)
            buffer.forget(np.array([user], np.uint32))
            examples = [
                (example_user, target) if example_user != user else (other_user, target * should_merge)
                for example_user, target in examples
            ]
        expected = {target for _, target in examples} - {0}
        for actual in (buffer.targets, buffer.contexts[:, 0], np.flatnonzero(buffer.target_counts > 0)):
            assert set(actual.tolist()) - {0} == expected
