"""Ranking modes: everything in which the thesis's ranking by votes differs from the default model."""

from typing import ClassVar

from ripieno.compute.kernel import kernel
from ripieno.compute.simd import LANES, broadcast, load, select_greater, store
from ripieno.compute.struct import Struct
from ripieno.compute.vectors import MASKED_SCORE
from ripieno.models.tables.proposals import VOTES_SOURCE, Proposals
from ripieno.settings.model import ModelSettings

_FALLBACK_OFFSET = 2
"""Subtracted from a pre-ranking score, which is below 2, so that it is lower than every vote."""


class RankingMode(Struct):
    """The default mode: pre-ranking and ranking are learned from rate-limited traffic."""

    LIMITS_TRAFFIC: ClassVar[bool] = True
    """Whether the clusterer applies rate limits and marks backfills, and the ranker caps surges."""
    VOTES_BEFORE_EVENT: ClassVar[bool] = False
    """Whether nodes vote just before each event. Otherwise the votes after the previous event are reused."""
    KEEPS_ALL_VOTES: ClassVar[bool] = False
    """Whether the ranker keeps the votes of every user, instead of only those of recent users."""
    TRAINS_RANKERS: ClassVar[bool] = True
    """Whether the pre-ranker and the ranking heads are trained."""
    FILLS_LISTS: ClassVar[bool] = True
    """Whether tested and published lists are filled to their length with popular items."""

    @kernel
    def rescore_proposals(self, proposals: Proposals, min_count: int) -> None:
        """Adjust `proposals.prerank_scores` before at least `min_count` candidates are selected."""


class VoteRanking(RankingMode):
    """The thesis's ensemble: items are ranked by the nodes' mean vote, and all events are learned alike."""

    LIMITS_TRAFFIC = False
    VOTES_BEFORE_EVENT = True
    KEEPS_ALL_VOTES = True
    TRAINS_RANKERS = False
    FILLS_LISTS = False

    @kernel
    def rescore_proposals(self, proposals: Proposals, min_count: int) -> None:
        """Replace the scores by the votes. If `min_count` > 0, items with no vote follow, else are masked."""
        scores = proposals.prerank_scores
        for offset in range(0, proposals.slots.size, LANES):
            votes = load(proposals.scores[VOTES_SOURCE], offset)
            fallback = load(scores, offset) - _FALLBACK_OFFSET if min_count > 0 else broadcast(MASKED_SCORE)
            store(scores, offset, select_greater(votes, 0, votes, fallback))
        proposals.mixture_weights[:] = 0
        proposals.mixture_weights[VOTES_SOURCE] = 1


def get_ranking_mode(settings: ModelSettings) -> type[RankingMode]:
    """Return the mode that `settings.ranking` selects."""
    return VoteRanking if settings.ranking == "votes" else RankingMode
