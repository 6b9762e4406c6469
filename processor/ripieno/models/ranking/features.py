"""The layout of the feature matrix, and the features that come from the query and the retrieval scores."""

from collections import Counter

import numpy as np

from ripieno.compute.kernel import kernel
from ripieno.compute.simd import LANES, gather, load, log, maximum, store
from ripieno.compute.state import ScratchState, aligned_zeros
from ripieno.compute.vectors import ONE, fill_row, float32, row_max
from ripieno.errors import UserError
from ripieno.models.members.member import Member
from ripieno.models.ranking.stackers import BASE_FEATURES, LEVEL_1_NAMES, STACKER_NAMES
from ripieno.models.tables.candidates import Candidates
from ripieno.models.tables.history import Query
from ripieno.models.tables.proposals import Proposals

_COMMON_FEATURES = (*LEVEL_1_NAMES, *BASE_FEATURES)
_BIAS_ROW = _COMMON_FEATURES.index("bias")
_EVENT_COUNT_ROW = _COMMON_FEATURES.index("event_count")
_VISIT_EVENT_COUNT_ROW = _COMMON_FEATURES.index("visit_event_count")
_INSTANT_EVENT_COUNT_ROW = _COMMON_FEATURES.index("instant_event_count")
_PRERANK_SCORE_ROW = _COMMON_FEATURES.index("prerank_score")
_SOURCE_FEATURES = ("log", "share")


class FeatureLayout(ScratchState):
    """Numbers the sources of `members`, and assigns feature rows to each member when it is activated.

    The scales and offsets in features, here and in the members, only bring them near the range -1 to 1.
    """

    def __init__(self, members: list[Member]) -> None:
        self.source_names: list[str] = []
        for member in members:
            member.source = len(self.source_names)
            self.source_names += member.SOURCES
        self.member_by_source = np.repeat(
            np.arange(len(members)), [len(member.SOURCES) for member in members]
        )
        self.scorer_names = [member.NAME for member in members if member.SCORE]
        name, count = Counter([*self.source_names, *self.scorer_names, *STACKER_NAMES]).most_common(1)[0]
        if count > 1:
            raise UserError(f"model.members: two sources or scores have the name {name}. Rename one of them.")
        self.names = list(_COMMON_FEATURES)
        """The name of each row that is in use."""
        self.row_count = len(self.names)
        self.max_row_count = self.row_count + sum(
            len(member.FEATURES) + len(_SOURCE_FEATURES) * len(member.SOURCES) for member in members
        )
        self.source_scales = aligned_zeros(np.float32, len(self.source_names))
        self.source_rows = aligned_zeros(np.int64, len(self.source_names))
        """The first feature row of each source, or 0 if it has none."""
        self.score_rows = aligned_zeros(np.int64, len(self.scorer_names))
        """The row of each member's `SCORE`, or 0 while the member is inactive."""

    def assign_rows(self, member: Member) -> None:
        """Append rows for the features and the sources of `member`, and set `member.feature`."""
        names, member.feature = self.names, len(self.names)
        names += [f"{member.NAME}.{feature}" for feature in member.FEATURES]
        if member.SCORE:
            score_row = names.index(f"{member.NAME}.{member.SCORE}")
            self.score_rows[self.scorer_names.index(member.NAME)] = score_row
        for source, (source_name, scale) in enumerate(member.SOURCES.items(), member.source):
            if scale:
                self.source_scales[source], self.source_rows[source] = scale, len(names)
                names += [f"{member.NAME}.{source_name}.{feature}" for feature in _SOURCE_FEATURES]
        self.row_count = len(names)

    @kernel
    def write_features(self, query: Query, proposals: Proposals, candidates: Candidates) -> None:
        """Write the common features and those of every source to `candidates.features`."""
        features, size = candidates.features, candidates.size
        candidates.feature_count = self.row_count
        fill_row(features[_BIAS_ROW], size, ONE)
        fill_row(features[_EVENT_COUNT_ROW], size, float32(0.4 * np.log1p(query.event_count) - 1))
        fill_row(features[_VISIT_EVENT_COUNT_ROW], size, float32(0.4 * np.log1p(query.visit_event_count) - 1))
        instant_feature = float32(0.6 * np.log1p(query.instant_event_count) - 0.5)
        fill_row(features[_INSTANT_EVENT_COUNT_ROW], size, instant_feature)
        for offset in range(0, size, LANES):
            prerank_scores = maximum(load(candidates.prerank_scores, offset), 0)
            store(features[_PRERANK_SCORE_ROW], offset, log(prerank_scores + 1e-5) + 6)
        for source, row in enumerate(self.source_rows):
            if row:
                _write_source_features(proposals.scores[source], self.source_scales[source], candidates, row)


@kernel
def _write_source_features(scores: np.ndarray, scale: float, candidates: Candidates, row: int) -> None:
    """Write `log(1 + score / scale) / 2` to `row`, and `2 score / (max score + scale)` to the next row."""
    log_scores, relative_scores = candidates.features[row], candidates.features[row + 1]
    for offset in range(0, candidates.size, LANES):
        store(log_scores, offset, gather(scores, candidates.slots, offset))
    normalizer = ONE / (row_max(log_scores, candidates.size) + scale)
    for offset in range(0, candidates.size, LANES):
        lanes = load(log_scores, offset)
        store(log_scores, offset, log(lanes * (ONE / scale) + 1) * 0.5)
        store(relative_scores, offset, lanes * normalizer * 2)
