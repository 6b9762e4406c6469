"""Explanations of a ranking: the members and the history items behind each recommended item."""

import numpy as np

from ripieno.compute.kernel import kernel
from ripieno.models.ranking.member_set import MemberSet
from ripieno.models.tables.history import HISTORY_DEPTH, TARGET_CART, Query
from ripieno.models.tables.proposals import Proposals

_MAX_SUPPORTING_ITEMS = 3
_RECENCY_WEIGHTS = 0.9 ** np.arange(HISTORY_DEPTH)


def compute_member_contributions(
    members: MemberSet, proposals: Proposals, items: list[int]
) -> list[dict[str, float]]:
    """For each of `items`, return each member's fraction of its score in `proposals`, largest first."""
    names = list(members.by_name)
    contributions = np.zeros((len(items), len(names)))
    member_by_source = members.feature_layout.member_by_source
    _accumulate_contributions(proposals, member_by_source, np.array(items, np.uint32), contributions)
    orders = (-contributions).argsort(kind="stable").tolist()
    counts = np.count_nonzero(contributions, axis=1).tolist()
    return [
        {names[member]: row[member] for member in order[:count]} or {members.trending.NAME: 1.0}
        for row, order, count in zip(contributions.round(3).tolist(), orders, counts, strict=True)
    ]


@kernel
def _accumulate_contributions(
    proposals: Proposals, member_by_source: np.ndarray, items: np.ndarray, out: np.ndarray
) -> None:
    for index, item in enumerate(items):
        for source, member in enumerate(member_by_source):
            out[index, member] += proposals.get_contribution(source, proposals.slots.slot_by_item[item])


def find_supporting_items(members: MemberSet, query: Query, items: list[int]) -> list[list[int]]:
    """For each of `items`, return the items of `query` that are most strongly associated with it."""
    history_items, recommended_items = query.items[: query.size], np.array(items, np.uint32)
    support = np.zeros((len(history_items), len(items)), np.float32)
    for member in members.active:
        member.support(history_items, recommended_items, support)
    weighted_support = (
        support.T if query.target == TARGET_CART else support.T * _RECENCY_WEIGHTS[: query.size]
    )
    top_items = history_items[(-weighted_support).argsort(kind="stable")[:, :_MAX_SUPPORTING_ITEMS]].tolist()
    counts = np.count_nonzero(weighted_support, axis=1).tolist()
    return [row[:count] for row, count in zip(top_items, counts, strict=True)]
