"""Ranking features from the types of a user's recent events, such as view, cart and purchase."""

import numpy as np

from ripieno.compute.kernel import kernel
from ripieno.compute.state import ITEM, aligned_zeros, check_range, per_item, per_user
from ripieno.compute.vectors import ONE, ZERO, fill_row, float32, pad_to_lanes
from ripieno.models.event import MAX_EVENT_TYPES, Event
from ripieno.models.members.member import Member
from ripieno.models.tables.candidates import Candidates
from ripieno.models.tables.history import History, Query
from ripieno.settings.model import ModelSettings

_HISTORY_LENGTH = 8
_LAST_REPEAT_RATE, _LAST_WEIGHT, _CANDIDATE_REPEAT_RATE, _CANDIDATE_WEIGHT, _ITEM_MEAN_WEIGHT = range(5)
"""Feature rows, in the order of `FEATURES`."""
_EVENT_COUNT, _REPEAT_COUNT, _LOG_WEIGHT = range(3)
"""Columns of `type_stats`."""


class EventTypeModel(Member):
    """Target encoding of event types, which needs a fixed number of features for any number of types.

        repeat_rate(t) = log P(the item recurs within the user's next 8 events | an event of type t)
        weight(t)      = log of the weight of type t

    Both are features for the type of the user's last event, and for that of their last event on the
    candidate. `item_weight`, an item's smoothed mean log weight, lets the stackers, whose loss is weighted,
    favour items that lead to high-weight events. Activated when a second type appears.
    """

    NAME = "types"
    FEATURES = ("last_repeat_rate", "last_weight", "candidate_repeat_rate", "candidate_weight", "item_weight")
    WAITS = True
    USES_TIME = False

    def __init__(self, settings: ModelSettings, history: History) -> None:
        super().__init__(settings, history)
        self.recent_items = per_user(ITEM, _HISTORY_LENGTH)
        self.recent_types = per_user(np.uint8, _HISTORY_LENGTH)
        """Items and types of each user's most recent events, newest first."""
        self.type_stats = aligned_zeros(np.float64, 1 + MAX_EVENT_TYPES, 3)
        self.item_stats = per_item(np.float32, 2)
        """Each item's event count and sum of log event weights."""

    def update_types(self, names: list[str]) -> None:
        if len(names) > 1:
            self.activate()

    def drop_type(self, event_type: int) -> None:
        """Leave `recent_types` unchanged: the evicted type is the rarest, and a scan would cost O(users)."""
        self.type_stats[event_type] = 0

    def validate(self, user_capacity: int, item_capacity: int) -> None:
        super().validate(user_capacity, item_capacity)
        check_range(self.recent_types.max() <= MAX_EVENT_TYPES, "EventTypeModel.recent_types")

    def merge_user(self, user: int, visitor: int) -> None:
        if self.recent_items[visitor, 0]:
            self.recent_items[user] = self.recent_items[visitor]
            self.recent_types[user] = self.recent_types[visitor]

    @kernel
    def describe(self, query: Query, candidates: Candidates) -> None:
        features = candidates.features[self.feature :]
        size = candidates.size
        types = self.recent_types[query.user]
        fill_row(features[_LAST_REPEAT_RATE], size, self._compute_log_repeat_rate(types[0]))
        fill_row(features[_LAST_WEIGHT], size, float32(self.type_stats[types[0], _LOG_WEIGHT]))
        fill_row(features[_CANDIDATE_REPEAT_RATE], size, ZERO)
        fill_row(features[_CANDIDATE_WEIGHT], size, ZERO)
        for position in range(_HISTORY_LENGTH - 1, -1, -1):
            item = self.recent_items[query.user, position]
            index = candidates.find_index(item) if item else -1
            if index >= 0:
                features[_CANDIDATE_REPEAT_RATE, index] = self._compute_log_repeat_rate(types[position])
                features[_CANDIDATE_WEIGHT, index] = self.type_stats[types[position], _LOG_WEIGHT]
        for index in range(pad_to_lanes(size)):
            event_count, log_weight_sum = self.item_stats[candidates.items[index]]
            features[_ITEM_MEAN_WEIGHT, index] = float32(3) * log_weight_sum / (event_count + float32(10))

    @kernel
    def learn(self, event: Event, query: Query) -> None:
        items = self.recent_items[event.user]
        types = self.recent_types[event.user]
        log_weight = np.log(max(event.weight, 0.01))
        self.type_stats[event.type, _EVENT_COUNT] += 1
        self.type_stats[event.type, _LOG_WEIGHT] = log_weight
        self.item_stats[event.item, 0] += ONE
        self.item_stats[event.item, 1] += log_weight
        if event.is_backfill:
            return
        for position in range(_HISTORY_LENGTH):
            if items[position] == event.item:
                self.type_stats[types[position], _REPEAT_COUNT] += 1
                break
        for position in range(_HISTORY_LENGTH - 1, 0, -1):
            items[position], types[position] = items[position - 1], types[position - 1]
        items[0], types[0] = event.item, event.type

    @kernel
    def _compute_log_repeat_rate(self, event_type: int) -> float:
        """Return the log of the smoothed repeat rate of `event_type`, shifted to be near 0."""
        stats = self.type_stats[event_type]
        return float32(np.log((stats[_REPEAT_COUNT] + 1) / (stats[_EVENT_COUNT] + 5)) + 1.5)
