"""Business rules: the semantics of event types, and which items a list may contain."""

from typing import Annotated, NamedTuple

from pydantic import Field

from ripieno.settings.section import Section
from ripieno_common.protocol.limits import DISLIKE_TYPE, IMPRESSION_TYPE, normalize_event_type

MAX_LIST_LENGTH = 100
MAX_WEIGHT = 100.0
PLACEMENT_NAME_PATTERN = r"^[A-Za-z0-9_-]{1,64}$"
DISLIKE_WEIGHT = -1.0
"""The negative weight that marks an event as a dislike."""


class EventSemantics(NamedTuple):
    """The training weight of an event type, and whether it marks the item as seen."""

    weight: float
    marks_seen: bool


class Rules(Section):
    """Rules for lists and user retention. Changes pass through the log, so they need no retraining."""

    list_length: int = Field(20, ge=1, le=MAX_LIST_LENGTH)
    """Number of items in a published list."""
    repeats: bool = False
    """Allow seen items to be recommended again, as for groceries or music. Repeat interactions are then
    scored."""
    seen_days: float | None = Field(None, gt=0, le=36_500)
    """Days for which an item counts as seen. If unset, it never expires."""
    exclude_categories: tuple[Annotated[str, Field(max_length=512)], ...] = Field((), max_length=100)
    """Items in any of these categories are used for training, but never listed."""
    catalogue_only: bool | None = None
    """List only items that are in the catalogue. If unset, this is enabled once the catalogue covers 80% of
    the items that users interact with, including the best sellers."""
    idle_days: float | None = Field(None, gt=0, le=36_500)
    """Delete users who have had no event for this many days. If unset, users never expire."""
    placement: str | None = Field(None, pattern=PLACEMENT_NAME_PATTERN)
    """Placement applied to the published lists."""


class EventSettings(Section):
    """The weight and semantics of each event type."""

    weights: dict[str, Annotated[float, Field(gt=0, le=MAX_WEIGHT)]] | None = None
    """Weight of each event type. Other types are counted and skipped. Without this table, or for an event
    with no type, the weight is 1."""
    seen_types: frozenset[str] | None = None
    """Event types that mark an item as seen. If unset, all do. An event with no type always does."""
    dislike_types: frozenset[str] = frozenset()
    """Additional types that, like `dislike`, are not positive feedback, and hide the item from the user until
    a later event marks it as seen."""
    attribution_hours: float = Field(24, gt=0, le=24 * 90)
    """Attribution window: hours after a `shown` event in which an event on one of its items is attributed to
    that list."""

    def get_semantics(self, event_type: str | None) -> EventSemantics | None:
        """Return the semantics of `event_type`, or None if that type is skipped.

        Matching is case-insensitive, but an exact match in `weights` takes precedence.
        """
        if not event_type:
            return EventSemantics(1, marks_seen=True)
        key = normalize_event_type(event_type)
        if key == DISLIKE_TYPE or key in map(normalize_event_type, self.dislike_types):
            return EventSemantics(DISLIKE_WEIGHT, marks_seen=True)
        # An impression is not positive feedback, unless `weights` names its type.
        weights = self.weights or ({} if key == IMPRESSION_TYPE else {event_type: 1})
        matching_weights = (weight for name, weight in weights.items() if normalize_event_type(name) == key)
        if (weight := weights.get(event_type) or next(matching_weights, None)) is None:
            return None
        return EventSemantics(
            weight, self.seen_types is None or key in map(normalize_event_type, self.seen_types)
        )
