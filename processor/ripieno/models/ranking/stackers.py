"""The stackers: the ranking heads of the two-level stack, and the order in which they score and learn."""

from collections.abc import Sequence

import numpy as np

from ripieno.compute.kernel import kernel
from ripieno.compute.simd import LANES, load, store
from ripieno.compute.state import Arrays, ScratchState, State, aligned_zeros
from ripieno.compute.vectors import ZERO, fill_row
from ripieno.models.event import SECOND_MS
from ripieno.models.ranking.head import Label, RankingHead, SoftmaxLoss
from ripieno.models.ranking.scorers import LinearModel, Mlp, WideAndDeep
from ripieno.models.tables.candidates import Candidates
from ripieno.models.tables.history import UNKNOWN_GAP, VISIT_TIMEOUT_MS

LEVEL_1_NAMES = ("linear", "network")
"""Level 1's scores are features to level 2, and are the first rows of `Candidates.features`."""
STACKER_NAMES = (*LEVEL_1_NAMES, "blend")
LINEAR, NETWORK, BLEND = range(len(STACKER_NAMES))
BASE_FEATURES = ("bias", "event_count", "visit_event_count", "instant_event_count", "prerank_score")
"""The first features of level 1. The members' features follow."""

_PASS_THROUGH_BIAS = 6
"""Added to the feature `prerank_score`, it makes every value positive, so that a ReLU unit preserves it."""

_GAP_BOUNDS_MS = np.array([0, 10 * SECOND_MS, 60 * SECOND_MS])
"""Inclusive upper bounds of the segments of `gap_correction`. The last segment ends at the visit timeout."""


class StackerScores(ScratchState):
    """The stackers' outputs for at most `max_candidates` candidates."""

    def __init__(self, max_candidates: int) -> None:
        self.values = aligned_zeros(np.float32, len(STACKER_NAMES), max_candidates)
        """A row for each of `STACKER_NAMES`, padded with `MASKED_SCORE`."""
        self.level_1_activations = aligned_zeros(np.float32, max_candidates, LANES)
        self.level_2_activations = aligned_zeros(np.float32, max_candidates, LANES)


class Stackers(State):
    """Five heads over at most `max_features` features and `max_candidates` candidates.

    Head            Features         Label       Applies
    linear          base             next event  always
    network         base             next event  always
    blend           level-1 scores   next event  always
    gap_correction  all              next event  within a visit, as a residual on `blend`
    visit_start     all              the visit   at a return visit's start, as a residual on `blend`

    Only the last two depend on the gap since the user's previous event, so the others also rank a published
    list, whose gap is not known yet.
    """

    def __init__(self, max_features: int, max_candidates: int, seed: int) -> None:
        level_1_rows = range(len(LEVEL_1_NAMES))
        base_rows, all_rows = range(level_1_rows.stop, max_features), range(max_features)
        loss = SoftmaxLoss(max_candidates)
        self._constructor_arguments = max_features, max_candidates, seed

        self.linear = RankingHead(base_rows, LinearModel(max_features, learning_rate=0.006), loss)
        self.network = RankingHead(base_rows, Mlp(max_features, learning_rate=0.006, seed=seed), loss)

        mean = LinearModel(len(level_1_rows), learning_rate=0.003)
        mean.weights.values[0, level_1_rows] = 1 / len(level_1_rows)
        self.blend = RankingHead(level_1_rows, mean, loss)

        by_gap = LinearModel(max_features, learning_rate=0.002, segment_count=len(_GAP_BOUNDS_MS) + 1)
        self.gap_correction = RankingHead(all_rows, by_gap, loss)

        visit_mlp = Mlp(max_features, learning_rate=0.003, seed=seed + 2)
        visit_mlp.output_layer.values[:] = 0  # A residual starts at 0.
        visit_scorer = WideAndDeep(LinearModel(max_features, learning_rate=0.002), visit_mlp)
        self.visit_start = RankingHead(all_rows, visit_scorer, loss)

    def reindex_weights(
        self, arrays: Arrays, prefix: str, stored_names: Sequence[str], names: Sequence[str]
    ) -> dict[str, np.ndarray]:
        """Return the `arrays` under `prefix` that change when the features `stored_names` become `names`."""
        stored_row_count = len(arrays[f"{prefix}network.scorer.hidden_layer.values"])
        if stored_names == names and stored_row_count == len(self.network.scorer.hidden_layer.values):
            return {}  # This preserves the random initial weights of features that are not active yet.
        reindexed: dict[str, np.ndarray] = {}
        for name, head in self.iter_saved_fields():
            reindexed |= head.reindex_weights(arrays, f"{prefix}{name}.", stored_names, names)
        return reindexed

    def repair_values(self, prefix: str = "") -> list[str]:
        """Restart each head that has a non-finite value, since its other weights trained on NaN scores.

        A level-1 head restarts as the pre-ranking score, so that lists are usable before it has retrained.
        """
        if not (repaired_keys := super().repair_values(prefix)):
            return []
        initial = Stackers(*self._constructor_arguments)
        score_index, bias_index = (BASE_FEATURES.index(name) for name in ("prerank_score", "bias"))
        initial.linear.scorer.weights.values[0, score_index] = 1
        hidden_weights = initial.network.scorer.hidden_layer.values
        hidden_weights[:, 0] = initial.network.scorer.output_layer.values[:] = 0
        hidden_weights[score_index, 0] = initial.network.scorer.output_layer.values[0, 0] = 1
        hidden_weights[bias_index, 0] = _PASS_THROUGH_BIAS
        for name, head in self.iter_saved_fields():
            if any(key.startswith(f"{prefix}{name}.") for key in repaired_keys):
                head.restore(getattr(initial, name).snapshot())
        return repaired_keys

    @kernel
    def score_level_1(self, candidates: Candidates, scores: StackerScores) -> None:
        """Write level 1's scores, both to `scores` and to the first rows of `candidates.features`."""
        features = candidates.features
        for stacker in (LINEAR, NETWORK):
            fill_row(features[stacker], candidates.size, ZERO)
        self.linear.add_scores(candidates, 0, features[LINEAR], scores.level_1_activations)
        self.network.add_scores(candidates, 0, features[NETWORK], scores.level_1_activations)
        for stacker in (LINEAR, NETWORK):
            for offset in range(0, candidates.size, LANES):
                masked_scores = load(features[stacker], offset) + candidates.load_padding_mask(offset)
                store(scores.values[stacker], offset, masked_scores)

    @kernel
    def score_level_2(self, candidates: Candidates, gap_ms: int, scores: StackerScores) -> None:
        """Write `scores.values[BLEND]` for a user whose previous event was `gap_ms` ago, or `UNKNOWN_GAP`."""
        values, activations = scores.values[BLEND], scores.level_2_activations
        for offset in range(0, candidates.size, LANES):
            store(values, offset, candidates.load_padding_mask(offset))
        self.blend.add_scores(candidates, 0, values, activations)
        if gap_ms > VISIT_TIMEOUT_MS:
            self.visit_start.add_scores(candidates, 0, values, activations)
        elif gap_ms != UNKNOWN_GAP:
            self.gap_correction.add_scores(candidates, _get_gap_segment(gap_ms), values, activations)

    @kernel
    def learn_event(self, candidates: Candidates, gap_ms: int, scores: StackerScores, label: Label) -> None:
        """Train the next-event heads on `label`, with the `scores` that `score_level_1` wrote.

        Those were computed before level 1 learned this label, so level 2 trains on out-of-sample scores.
        """
        self.linear.learn(candidates, 0, scores.values[LINEAR], scores.level_1_activations, label)
        self.network.learn(candidates, 0, scores.values[NETWORK], scores.level_1_activations, label)
        values, activations = scores.values[BLEND], scores.level_2_activations
        if 0 <= gap_ms <= VISIT_TIMEOUT_MS:
            self.score_level_2(candidates, gap_ms, scores)
            self.gap_correction.learn(candidates, _get_gap_segment(gap_ms), values, activations, label)
        self.score_level_2(candidates, UNKNOWN_GAP, scores)
        self.blend.learn(candidates, 0, values, activations, label)

    @kernel
    def learn_visit(self, candidates: Candidates, scores: StackerScores, label: Label) -> None:
        """Train `visit_start` on the `candidates` from a visit's start. `label` has the visit's items."""
        self.score_level_2(candidates, VISIT_TIMEOUT_MS + 1, scores)
        self.visit_start.learn(candidates, 0, scores.values[BLEND], scores.level_2_activations, label)


@kernel
def _get_gap_segment(gap_ms: int) -> int:
    segment = 0
    for bound_ms in _GAP_BOUNDS_MS:
        segment += gap_ms > bound_ms
    return segment
