"""Prediction of an item from an unordered set of other items."""

import numpy as np

from ripieno.compute.kernel import kernel
from ripieno.compute.simd import LANES, broadcast, load, store
from ripieno.compute.vectors import float32
from ripieno.models.learners.pooled_learner import BIAS_INDEX, PooledLearner, TrainingConfig
from ripieno.settings.model import ModelSettings

MAX_SAMPLE_SIZE = 12
"""Maximum number of context items that a training example samples from its set."""

_POOLING_WEIGHTS = (
    np.tri(MAX_SAMPLE_SIZE + 1, MAX_SAMPLE_SIZE, -1)
    / np.sqrt(np.arange(MAX_SAMPLE_SIZE + 1).clip(1))[:, None]
)
_TRAINING_CONFIG = TrainingConfig(replay_capacity=2**17, prior_strength=0.3)


class SetLearner(PooledLearner):
    """Factored item similarity, as in FISM (Kabbur, Ning and Karypis 2013).

        query = Σ input(a) / √n,  over a set of n items a

    For a set of more than `MAX_SAMPLE_SIZE` items, the query is the mean over all samples of that size.
    """

    def __init__(self, settings: ModelSettings, key: int) -> None:
        super().__init__(settings, key, _POOLING_WEIGHTS, _TRAINING_CONFIG)
        self.uses_full_history = True

    @kernel
    def build_query_vector(self, user: int, recent_items: np.ndarray, out: np.ndarray) -> bool:
        """Write the query for any number of `recent_items` to `out`. Zeros are ignored at any position."""
        item_count = 0
        for item in recent_items:
            item_count += item != 0
        scale = float32(np.sqrt(min(item_count, MAX_SAMPLE_SIZE)) / max(item_count, 1))
        for offset in range(0, self.width, LANES):
            sums = broadcast(0)
            for item in recent_items:
                sums += load(self.input_vectors[item], offset)
            store(out, offset, sums * scale)
        out[BIAS_INDEX] = 1
        return True
