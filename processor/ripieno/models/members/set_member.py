"""The base class of members that are built on `SetLearner`."""

import numpy as np

from ripieno.compute.kernel import kernel
from ripieno.compute.random import splitmix
from ripieno.compute.simd import LANES, load, store
from ripieno.compute.state import aligned_zeros
from ripieno.compute.vectors import dot_rows, pad_to_lanes
from ripieno.models.learners.pooled_learner import BIAS_INDEX
from ripieno.models.learners.set_learner import MAX_SAMPLE_SIZE, SetLearner
from ripieno.models.learners.top_k_retriever import TopKRetriever
from ripieno.models.members.member import Member
from ripieno.models.tables.candidates import Candidates
from ripieno.models.tables.history import History, Query
from ripieno.settings.model import MAX_NODES, ModelSettings

_SETTINGS_OVERRIDES = {"factors": 32, "iterations": 2, "learning_rate": 0.6, "regularization": 0.0}


class SetMember(Member):
    """A member with a `SetLearner` and a `TopKRetriever`. `seed_offset` must be unique per subclass.

    A subclass's `propose` must write `_query_vector`, which `describe` then reads.
    """

    FEATURES = ("affinity", "bias")
    USES_TIME = False

    def __init__(self, settings: ModelSettings, history: History, seed_offset: int) -> None:
        super().__init__(settings, history)
        key = splitmix(settings.seed, MAX_NODES + seed_offset)
        self.learner = SetLearner(settings.model_copy(update=_SETTINGS_OVERRIDES), key)
        self.retriever = TopKRetriever(self.learner, history)
        self._query_vector = aligned_zeros(np.float32, self.learner.width)
        self._sampled_items = aligned_zeros(np.uint32, MAX_SAMPLE_SIZE)

    @kernel
    def describe(self, query: Query, candidates: Candidates) -> None:
        """Write each candidate's score as two features: the query-dependent term and the item bias."""
        output_vectors = self.learner.output_vectors
        features = candidates.features[self.feature :]
        size = candidates.size
        dot_rows(self._query_vector, output_vectors, 0, candidates.items, size, features[0])
        for index in range(pad_to_lanes(size)):
            features[1, index] = output_vectors[candidates.items[index], BIAS_INDEX]
        for index in range(0, size, LANES):
            store(features[0], index, (load(features[0], index) - load(features[1], index)) * 0.5)
            store(features[1], index, load(features[1], index) * 0.5)
