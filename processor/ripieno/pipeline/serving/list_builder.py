"""Builds one requested list whose constraints or ranking need Python code between the re-ranker's steps."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np

from ripieno.models.ranking.reranker import MAX_RERANK_ITEMS, REASON_EXPLORED, REASON_PINNED
from ripieno.models.tables.history import UNKNOWN_GAP
from ripieno.pipeline.planning.planner import Plan
from ripieno.pipeline.ranking.workspace import Workspace
from ripieno.settings.rules import MAX_LIST_LENGTH

Ranking = tuple[list[int], list[float]]
"""Items and their scores, best first."""

_MAX_PERSONALIZATION_FACTOR = 3.0
"""Personalization multiplies or divides a score by at most this."""
_REASON_NAMES = {REASON_PINNED: "pin", REASON_EXPLORED: "explore"}


def get_wall_clock_ms() -> int:
    return time.time_ns() // 1_000_000


class ListSpec(NamedTuple):
    """Everything that defines one list, apart from the query in the context. Users and items are indices."""

    plan: Plan
    user: int
    """The user whose seen items are filtered, or 0."""
    seed: int
    """The seed of exploration."""
    is_user_query: bool = False
    """Whether the query is the user's own. If not, the ranking is personalized for the user afterwards."""
    gap_ms: int = UNKNOWN_GAP
    custom_ranking: Callable[[], Ranking] | None = None
    """Replaces the stack's ranking. It returns at least `MAX_LIST_LENGTH` allowed items, if they exist."""
    excluded_items: Sequence[int] = ()
    allowed_items: Sequence[int] | None = None
    context_items: Sequence[int] = ()
    """Items that are on the page already, and count toward the cap on product variants."""


class ListBuilder:
    """A context manager within which the request filter of `workspace` applies `spec`."""

    def __init__(self, workspace: Workspace, spec: ListSpec) -> None:
        self._workspace, self._spec = workspace, spec
        self._reranker, self._request_filter = workspace.reranker, workspace.context.request_filter

    def __enter__(self) -> Self:
        spec, request_filter = self._spec, self._request_filter
        self._reranker.begin_list(
            spec.plan.table_index, spec.user, spec.is_user_query, spec.seed, get_wall_clock_ms()
        )
        if spec.allowed_items is not None:
            request_filter.restrict_to_items(np.array(spec.allowed_items, np.int64))
        if spec.excluded_items:
            request_filter.exclude_items(np.array(spec.excluded_items, np.int64))
        for item in spec.context_items if spec.plan.has_variant_cap else ():
            request_filter.count_toward_caps(item, 1)
        return self

    def __exit__(self, *_: object) -> None:
        self._request_filter.end_request()

    def build_list(self) -> tuple[list[int], np.ndarray]:
        """Return the items and their scores. The scores are a view that the next list overwrites."""
        spec, reranker = self._spec, self._reranker
        should_personalize = spec.user and not spec.is_user_query
        if not (spec.custom_ranking or should_personalize):
            self._workspace.stack.members.before_read(spec.user)
            size = reranker.fill_list(spec.gap_ms)
        else:
            requested_count = reranker.fill_fixed_positions()
            while requested_count:
                ranking = (spec.custom_ranking or self._rank_by_stack)()
                items, scores = self._personalize_ranking(*ranking) if should_personalize else ranking
                count = min(len(items), MAX_RERANK_ITEMS)
                reranker.input_items[:count], reranker.input_scores[:count] = items[:count], scores[:count]
                requested_count = reranker.consume_ranking(count)
            size = reranker.finish_list()
        return reranker.items[:size].tolist(), reranker.scores[:size]

    def get_reasons(self, size: int) -> list[str | None]:
        """Return "pin", "explore" or, for a ranked item, None for the first `size` positions of the list."""
        return list(map(_REASON_NAMES.get, self._reranker.reasons[:size].tolist()))

    def _rank_by_stack(self) -> Ranking:
        return self._workspace.stack.recommend_items(
            self._workspace.context, self._spec.gap_ms, MAX_LIST_LENGTH
        )

    def _personalize_ranking(self, items: list[int], scores: list[float]) -> Ranking:
        """Multiply the top `scores` by the square root of their lift: P(item | user) / P(item | new user)."""
        top_items, saved_bitset = items[:MAX_LIST_LENGTH], self._request_filter.allowed_bitset.copy()
        self._request_filter.restrict_to_items(np.array(top_items, np.int64))
        lifts = self._predict_probabilities(self._spec.user, top_items) / self._predict_probabilities(
            0, top_items
        )
        self._request_filter.allowed_bitset[:] = saved_bitset
        factors = np.sqrt(lifts).clip(1 / _MAX_PERSONALIZATION_FACTOR, _MAX_PERSONALIZATION_FACTOR)
        weighted_scores = np.array(scores)
        weighted_scores[: len(top_items)] *= factors
        order = (-weighted_scores).argsort(kind="stable")
        return np.array(items, int)[order].tolist(), weighted_scores[order].tolist()

    def _predict_probabilities(self, user: int, items: list[int]) -> np.ndarray:
        stack, context = self._workspace.stack, self._workspace.auxiliary_context
        stack.history.build_query(context.query, user, self._workspace.context.query.now(), UNKNOWN_GAP)
        probabilities = dict(zip(*stack.recommend_items(context, UNKNOWN_GAP, len(items)), strict=True))
        return np.array([probabilities.get(item, 0) for item in items]) + 1e-9
