"""A global sequence model, trained on all users' events, that scores every candidate."""

import numpy as np

from ripieno.compute.kernel import kernel
from ripieno.compute.random import splitmix
from ripieno.compute.simd import LANES, load, log, store
from ripieno.compute.state import aligned_zeros
from ripieno.compute.vectors import ONE, ZERO, add_scaled, dot_rows, float32, pad_to_lanes, softmax
from ripieno.models.event import Event
from ripieno.models.learners.pooled_learner import BIAS_INDEX, TrainingConfig
from ripieno.models.learners.sequence_learner import SequenceLearner
from ripieno.models.learners.top_k_retriever import TopKRetriever
from ripieno.models.members.member import Member
from ripieno.models.tables.candidates import Candidates
from ripieno.models.tables.history import TARGET_NEXT_ITEM, History, Query
from ripieno.models.tables.proposals import VOTES_SOURCE, Proposals
from ripieno.settings.model import MAX_NODES, ModelSettings

_LOG_PROBABILITY, _AFFINITY, _LAST_AFFINITY, _RECENT_AFFINITY, _REVERSE_AFFINITY, _HIDDEN_OUTPUT = range(6)
"""Rows of the features and of `_query_vectors`, in the order of `FEATURES`."""

_TRAINING_CONFIG = TrainingConfig(
    replay_capacity=2**20,
    negative_count=64,
    recency_bias_examples=100_000,
    prior_strength=0.4,
    use_averaging=True,
)
_HIDDEN_UNIT_COUNT = 64
_LEARNING_RATE_MULTIPLIER, _EXTRA_ITERATIONS = 1.4, 4


class SequenceModel(Member):
    """A factorized higher-order Markov chain with a hidden layer: see `SequenceLearner`.

        P(i) = softmax(query · output(i)),  over the candidates

    Inference uses the averaged vectors. The other features are the linear and hidden terms of the logit,
    output(i) times the input vectors of the last and of all recent items, and the reverse transition input(i)
    · output(last item).

    The nodes have no votes for an anonymous history, so this member retrieves under their source instead.
    """

    NAME = "sequence"
    FEATURES = (
        "log_probability",
        "affinity",
        "affinity_to_last",
        "affinity_to_recent",
        "reverse_affinity",
        "hidden_output",
    )
    SCORE = "log_probability"
    USES_TIME = False

    def __init__(self, settings: ModelSettings, history: History) -> None:
        super().__init__(settings, history)
        # It trains on all events and scores few items, so it can be larger than a node's learner.
        overrides = {
            "factors": 2 * settings.factors,
            "iterations": settings.iterations + _EXTRA_ITERATIONS,
            "learning_rate": _LEARNING_RATE_MULTIPLIER * settings.learning_rate,
            "regularization": 0.0,
        }
        key = splitmix(settings.seed, MAX_NODES)
        self.learner = SequenceLearner(
            settings.model_copy(update=overrides), key, _TRAINING_CONFIG, _HIDDEN_UNIT_COUNT
        )
        self.retriever = TopKRetriever(self.learner, history, 2 * LANES)
        self._query_vectors = aligned_zeros(np.float32, len(self.FEATURES), self.learner.width)

    @kernel
    def propose(self, query: Query, proposals: Proposals) -> None:
        if query.size and not query.user and query.target == TARGET_NEXT_ITEM:
            query_vector = self._query_vectors[_LOG_PROBABILITY]
            hidden_output = self._query_vectors[_HIDDEN_OUTPUT]
            self.learner.build_averaged_query(query.items, query_vector, hidden_output)
            add_scaled(query_vector, hidden_output, self.learner.width, ONE)
            self.retriever.retrieve_top_k(query_vector, query, proposals, VOTES_SOURCE)

    @kernel
    def describe(self, query: Query, candidates: Candidates) -> None:
        learner, vectors, features = self.learner, self._query_vectors, candidates.features[self.feature :]
        items = candidates.items
        size = candidates.size
        average_offset = learner.average_offset
        probabilities = features[_LOG_PROBABILITY]
        for item in items[:size]:
            learner.prefetch_row(learner.output_vectors[item, average_offset:])
            learner.prefetch_row(learner.input_vectors[item, average_offset:])
        self._write_query_vectors(query)
        for row in (_AFFINITY, _HIDDEN_OUTPUT, _LAST_AFFINITY, _RECENT_AFFINITY):
            dot_rows(vectors[row], learner.output_vectors, average_offset, items, size, features[row])
        dot_rows(
            vectors[_REVERSE_AFFINITY],
            learner.input_vectors,
            average_offset,
            items,
            size,
            features[_REVERSE_AFFINITY],
        )
        for index in range(pad_to_lanes(size)):
            probabilities[index] = learner.output_vectors[items[index], average_offset + BIAS_INDEX]
        for index in range(0, size, LANES):
            linear_output = load(features[_AFFINITY], index)
            hidden_output = load(features[_HIDDEN_OUTPUT], index)
            store(features[_AFFINITY], index, (linear_output - load(probabilities, index)) * 0.4)
            store(features[_HIDDEN_OUTPUT], index, hidden_output * 0.4)
            store(probabilities, index, linear_output + hidden_output + candidates.load_padding_mask(index))
        softmax(probabilities, candidates.size, probabilities, ZERO)
        for index in range(0, candidates.size, LANES):
            store(probabilities, index, log(load(probabilities, index) + 1e-5) * 0.5 + 3)

    @kernel
    def learn(self, event: Event, query: Query) -> None:
        if not event.is_backfill:
            self.retriever.record_access(event.item)
        self.learner.learn(event, query.items)

    @kernel
    def _write_query_vectors(self, query: Query) -> None:
        """Write the vectors for `query` whose products with the candidates' vectors are the features."""
        learner, vectors, last_item = self.learner, self._query_vectors, query.items[0]
        learner.build_averaged_query(query.items, vectors[_AFFINITY], vectors[_HIDDEN_OUTPUT])
        for offset in range(0, learner.width, LANES):
            store(
                vectors[_LAST_AFFINITY],
                offset,
                load(learner.input_vectors[last_item], learner.average_offset + offset) * 0.4,
            )
            store(
                vectors[_REVERSE_AFFINITY],
                offset,
                load(learner.output_vectors[last_item], learner.average_offset + offset) * 0.4,
            )
            store(vectors[_RECENT_AFFINITY], offset, 0)
        for item in query.items[: query.size]:
            add_scaled(
                vectors[_RECENT_AFFINITY],
                learner.input_vectors[item, learner.average_offset :],
                learner.width,
                float32(0.06),
            )
