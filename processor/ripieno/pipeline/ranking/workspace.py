"""The per-owner state of ranking: a context, a re-ranker and a planner that follow one model."""

from ripieno.models.ranking.reranker import Reranker
from ripieno.models.tables.request_filter import RequestFilter
from ripieno.pipeline.planning.planner import Planner
from ripieno.pipeline.ranking.model import RankingModel


class Workspace:
    """Buffers and caches for ranking with `model`. Training and serving each own one."""

    def __init__(self, model: RankingModel) -> None:
        self._model = model
        self._planner: Planner | None = None
        self._planned_placements = model.placements
        self._create_buffers()

    def refresh(self) -> None:
        """Adapt to a replaced or grown stack. Call this before ranking if the model may have changed."""
        if self.stack is not self._model.model:
            self._create_buffers()
        elif self._capacities != self._model.capacities:
            self._reserve_buffers()

    def get_planner(self) -> Planner:
        """Return a planner for the current catalog and placements. It writes the context's plan table."""
        model, plans = self._model, self.context.request_filter.plans
        is_current = self._planned_placements is model.placements
        if not (self._planner and is_current and self._planner.is_valid_for(model.metadata, plans)):
            self._planner = Planner(model.metadata, self.stack.item_filter, plans)
            self._planned_placements = model.placements
        return self._planner

    def _create_buffers(self) -> None:
        self.stack = self._model.stack
        request_filter = RequestFilter()
        self.context = self.stack.create_context(request_filter)
        self.auxiliary_context = self.stack.create_context(request_filter)
        """For ranking another query within the same request."""
        self.reranker = Reranker(self.stack, self.context)
        self._reserve_buffers()

    def _reserve_buffers(self) -> None:
        self._capacities = self._model.capacities
        for buffers in (self.context, self.auxiliary_context, self.reranker):
            buffers.reserve(*self._capacities)
