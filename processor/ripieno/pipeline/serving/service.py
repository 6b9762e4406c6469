"""The recommendation service: lists on request from the ranker's model, which it never changes."""

from collections.abc import Mapping, Sequence
from functools import partial
from operator import attrgetter

import numpy as np

from ripieno.errors import UserError
from ripieno.models.ranking.explanations import compute_member_contributions, find_supporting_items
from ripieno.models.tables.history import MAX_VISIT_ITEMS, TARGET_CART, TARGET_NEXT_ITEM
from ripieno.models.tables.plans import REPEATS_BY_RULES, REPEATS_EXCLUDED
from ripieno.pipeline.planning.planner import Plan, PlanKey
from ripieno.pipeline.ranking.model import RankingModel
from ripieno.pipeline.ranking.workspace import Workspace
from ripieno.pipeline.serving.list_builder import ListBuilder, ListSpec, get_wall_clock_ms
from ripieno.pipeline.serving.request import MAX_CANDIDATES, Request
from ripieno.pipeline.serving.responses import (
    Explanation,
    RecommendationResponse,
    add_tracking_fields,
    build_response,
    round_scores,
)
from ripieno.settings.placements import Placement
from ripieno.settings.rules import MAX_LIST_LENGTH
from ripieno_common.errors import quote_value

_get_unplanned_options = attrgetter(
    *(name for name in Request.__struct_fields__ if name not in {*PlanKey._fields, "user"})
)
"""Returns the fields of a request that its plan does not cover. A new field is among them by default."""
_DEFAULT_UNPLANNED_OPTIONS = _get_unplanned_options(Request())


class RecommendationService:
    """Answers requests from `model`. Users and items are ids here. A bad request raises `UserError`.

    Requests may name the model's placements and `local_placements`, which take precedence.
    """

    def __init__(self, model: RankingModel, local_placements: Mapping[str, Placement]) -> None:
        self.model = model
        self.workspace = Workspace(model)
        self._local_placements = local_placements

    @property
    def placements(self) -> Mapping[str, Placement]:
        return {**self.model.placements, **self._local_placements}

    def recommend(self, user: str, request: Request) -> RecommendationResponse:
        """Return a list for `user`, who may be unknown."""
        workspace, metadata = self.workspace, self.model.metadata
        workspace.refresh()
        stack, row = workspace.stack, metadata.users.rows.get(user, 0)
        gap_ms = stack.history.build_serving_query(workspace.context.query, row, metadata.watermark_ms)
        plan = self._resolve_plan(request, user)
        seed = plan.compute_seed(user, metadata.seq)
        if _get_unplanned_options(request) != _DEFAULT_UNPLANNED_OPTIONS:
            spec = ListSpec(plan=plan, user=row, seed=seed, is_user_query=True, gap_ms=gap_ms)
            return self._answer_request(user, request, spec)
        stack.members.before_read(row)
        reranker = workspace.reranker
        size = reranker.build_user_list(gap_ms, plan.table_index, seed, get_wall_clock_ms())
        item_ids = list(map(metadata.items.names.__getitem__, reranker.items[:size].tolist()))
        return self._build_response(user, row, plan, item_ids, round_scores(reranker.scores[:size]))

    def recommend_for_history(self, items: Sequence[str], request: Request) -> RecommendationResponse:
        """Return a list for an anonymous visit with `items`, oldest first. Unknown items are ignored."""
        rows = self.model.metadata.items.get_known_rows(items)
        self._build_anonymous_query(rows, TARGET_NEXT_ITEM)
        spec = self._build_anonymous_spec(request, items)
        rules_exclude_seen = self.model.stack.history.interactions.seen_ttl_seconds > 0
        mode = spec.plan.repeat_mode
        if mode == REPEATS_EXCLUDED or (mode == REPEATS_BY_RULES and rules_exclude_seen):
            spec = spec._replace(excluded_items=rows)
        return self._answer_request(request.user, request, spec)

    def recommend_for_cart(self, items: Sequence[str], request: Request) -> RecommendationResponse:
        """Return a list of items that are bought with `items`, whose order does not matter."""
        rows = self.model.metadata.items.get_known_rows(sorted(set(items)))
        if not rows:
            return self.recommend_for_history([], request)
        self.workspace.refresh()
        with self.workspace.context.expand_for_cart(min(len(rows), MAX_VISIT_ITEMS)):
            self._build_anonymous_query(rows, TARGET_CART)
            return self._answer_request(request.user, request, self._build_related_spec(request, rows))

    def find_similar(self, item: str, request: Request) -> RecommendationResponse | None:
        """Return a list of items that are similar to `item`, or None if it is unknown."""
        if not (rows := self.model.metadata.items.get_known_rows([item])):
            return None
        self._build_anonymous_query(rows, TARGET_NEXT_ITEM)
        ranking = partial(self.model.stack.find_similar_items, self.workspace.context)
        spec = self._build_related_spec(request, rows)._replace(custom_ranking=ranking)
        return {"item": item} | self._answer_request(request.user, request, spec)

    def get_history(self, user: str) -> list[str]:
        """Return the most recent items of `user`, newest first."""
        metadata = self.model.metadata
        items = self.model.stack.history.recent_items.get_item_list(metadata.users.rows.get(user, 0))
        return [metadata.items.names[item] for item in items]

    def get_title(self, item: str) -> str | None:
        metadata = self.model.metadata
        return metadata.titles.get(metadata.items.rows.get(item, 0))

    def get_placement(self, name: str) -> Placement:
        """Return the placement `name`. Raise `UserError` if there is none."""
        placement = self._local_placements.get(name) or self.model.placements.get(name)
        if placement is None:
            names = ", ".join(self.placements)
            hint = f"Choose from {names}." if names else "Define it under [placements] in the config."
            raise UserError(f"There is no placement {quote_value(name)}. {hint}")
        return placement

    def _resolve_plan(self, request: Request, user: str | None) -> Plan:
        """Return the plan for `request`, in the variant that it names or else in that of `user`."""
        name, variant, candidates = request.placement, request.variant, request.candidates
        placement = None if name is None else self.get_placement(name)
        if variant is not None and not (placement and variant in placement.variants):
            names = ", ".join(placement.variants) if placement else ""
            hint = f"Choose from {names}." if names else "Name a placement that has variants."
            raise UserError(f"There is no variant {quote_value(variant)} of this placement. {hint}")
        if variant is None and name and placement and user is not None:
            variant = placement.assign_variant(name, user)
        if candidates is not None and len(candidates) > MAX_CANDIDATES:
            raise UserError(f"There may be at most {MAX_CANDIDATES} candidates, got {len(candidates)}.")
        key = PlanKey(
            placement=name,
            variant=variant,
            default_length=self.model.rules.list_length if candidates is None else len(candidates),
            n=request.n,
            where=tuple(request.where),
            categories=tuple(request.categories),
            repeats=request.repeats,
            has_candidates=candidates is not None,
        )
        planner = self.workspace.get_planner()
        (plan,) = planner.get_plans(placement, [key])
        planner.check_attributes(plan)
        return plan

    def _build_anonymous_query(self, rows: list[int], target: int) -> None:
        workspace = self.workspace
        workspace.refresh()
        items, now = np.array(rows, np.uint32), self.model.metadata.watermark_ms
        workspace.stack.history.build_anonymous_query(workspace.context.query, items, now, target)

    def _build_anonymous_spec(self, request: Request, items: Sequence[str]) -> ListSpec:
        """Return the spec of a list whose query consists of `items`."""
        metadata, plan = self.model.metadata, self._resolve_plan(request, request.user)
        seed = plan.compute_seed(repr((request.user, *items)), metadata.seq) if plan.has_exploration else 0
        return ListSpec(plan=plan, user=metadata.users.rows.get(request.user or "", 0), seed=seed)

    def _build_related_spec(self, request: Request, rows: list[int]) -> ListSpec:
        """Return the spec of a list that is shown beside the items `rows`, and so omits them."""
        spec = self._build_anonymous_spec(request, [self.model.metadata.items.names[row] for row in rows])
        return spec._replace(excluded_items=rows, context_items=rows) if request.candidates is None else spec

    def _answer_request(self, user: str | None, request: Request, spec: ListSpec) -> RecommendationResponse:
        """Build the list of `spec`, with the options of `request` that its plan does not cover."""
        vocabulary = self.model.metadata.items
        if request.exclude:
            spec = spec._replace(
                excluded_items=[*spec.excluded_items, *vocabulary.get_known_rows(request.exclude)]
            )
        if request.candidates is not None:
            spec = spec._replace(allowed_items=[0, *vocabulary.get_known_rows(request.candidates)])
        with ListBuilder(self.workspace, spec) as builder:
            items, raw_scores = builder.build_list()
            item_ids, scores = list(map(vocabulary.names.__getitem__, items)), round_scores(raw_scores)
            if request.candidates is not None:
                self._append_unranked_candidates(item_ids, request, spec.plan)
                scores += [0.0] * (len(item_ids) - len(scores))
        response = self._build_response(user, spec.user, spec.plan, item_ids, scores)
        if request.explain:
            reasons = builder.get_reasons(len(items))
            with builder:
                response["explanations"] = self._explain_list(item_ids, items, reasons, spec.gap_ms)
        return response

    def _append_unranked_candidates(self, item_ids: list[str], request: Request, plan: Plan) -> None:
        """Extend `item_ids` by the request's candidates that got no score: known items, then unknown ids."""
        vocabulary, skipped_ids = (
            self.model.metadata.items,
            {*item_ids, *request.exclude, *plan.excluded_items},
        )
        unranked_ids = [
            item_id
            for item_id in dict.fromkeys(request.candidates or ())
            if not (item_id in skipped_ids or vocabulary.is_dropped(item_id))
        ]
        for item_id in sorted(unranked_ids, key=lambda item_id: item_id not in vocabulary.rows):
            row = vocabulary.rows.get(item_id, 0)
            if len(item_ids) < plan.length and self.workspace.reranker.try_append_unranked(row):
                item_ids.append(item_id)

    def _explain_list(
        self, item_ids: list[str], items: list[int], reasons: list[str | None], gap_ms: int
    ) -> list[Explanation]:
        """Explain each of `item_ids`. `items` and `reasons` omit its trailing unranked candidates."""
        stack, context, names = self.workspace.stack, self.workspace.context, self.model.metadata.items.names
        explanations: list[Explanation] = [
            {"item": item_id, "members": {}, "because": []} for item_id in item_ids
        ]
        for explanation, reason in zip(explanations, reasons, strict=False):
            if reason:
                explanation["members"] = {reason: 1.0}
        if positions := [position for position, reason in enumerate(reasons) if reason is None]:
            ranked_items = [items[position] for position in positions]
            # Rank again, since the context holds only the last round of the list.
            stack.recommend_items(context, gap_ms, min(len(ranked_items), MAX_LIST_LENGTH))
            for position, contributions, supporting_items in zip(
                positions,
                compute_member_contributions(stack.members, context.proposals, ranked_items),
                find_supporting_items(stack.members, context.query, ranked_items),
                strict=True,
            ):
                explanations[position]["members"] = contributions
                explanations[position]["because"] = list(map(names.__getitem__, supporting_items))
        return explanations

    def _build_response(
        self, user: str | None, row: int, plan: Plan, item_ids: list[str], scores: list[float]
    ) -> RecommendationResponse:
        metadata = self.model.metadata
        response = build_response(user, item_ids, scores, metadata.seq, metadata.watermark_ms)
        response = add_tracking_fields(response, plan.placement, plan.variant)
        response["known"] = self.workspace.stack.history.event_counts.item(row) > 0
        return response
