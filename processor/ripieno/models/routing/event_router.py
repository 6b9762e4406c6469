"""The clusterer's model: it adds watermarks, rate limits and node assignments to incoming events."""

import numpy as np

from ripieno.compute.kernel import kernel
from ripieno.compute.state import State, per_item
from ripieno.models.event import RoutedBatch
from ripieno.models.mode import get_ranking_mode
from ripieno.models.routing.node_router import NodeRouter
from ripieno.models.routing.rate_limiter import RateLimiter
from ripieno.models.routing.watermark import EventTimeWatermark
from ripieno.models.tables.interactions import CELL_ITEM, InteractionTable
from ripieno.settings.model import ModelSettings


class EventRouter(State):
    """Runs the routing steps on each batch, and tracks which withdrawn items are still in a history."""

    def __init__(self, settings: ModelSettings) -> None:
        self.watermark = EventTimeWatermark()
        self.rate_limiter = RateLimiter()
        self.node_router = NodeRouter(settings)
        self.interactions = InteractionTable(CELL_ITEM)
        self.is_withdrawn = per_item(np.bool_)
        self.first_tracked_item = 0
        """Lower item indices may be in histories that `interactions` lacks, as format 1 did not store it."""
        self._limits_traffic = get_ranking_mode(settings).LIMITS_TRAFFIC

    def find_droppable_items(self, min_count: int) -> np.ndarray:
        """Return the withdrawn items that are in no history, or none if there are fewer than `min_count`."""
        is_droppable = np.array(self.is_withdrawn)
        is_droppable[: self.first_tracked_item] = False
        if is_droppable.sum() >= min_count:
            is_droppable &= ~self.interactions.get_referenced_item_mask(len(is_droppable))
        return np.flatnonzero(is_droppable & (is_droppable.sum() >= min_count)).astype(np.uint32)

    @kernel
    def try_route_events(self, batch: RoutedBatch) -> bool:
        """Fill in the derived fields of `batch.events`, and the batch's routes.

        Return false, with nothing changed, if `interactions` must grow first.
        """
        events = batch.events
        if not self.interactions.has_capacity(events):
            return False
        self.watermark.assign_watermarks(events)
        for event in events:
            self.interactions.insert_cell(event.user, event.item)
            event.updates_global_model = event.trend = event.weight >= 0
            event.is_backfill &= self._limits_traffic
        if self._limits_traffic:
            self.rate_limiter.apply_limits(events)
        self.node_router.route_events(batch.first_seq, events, batch.multiplicities, batch.voters)
        return True
