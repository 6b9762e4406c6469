"""The schema of events inside the models. Users and items are indices, and times are Unix milliseconds."""

from typing import Annotated, NamedTuple, get_args

import numpy as np

from ripieno.compute.kernel import kernel
from ripieno.compute.records import unpack_record

SECOND_MS = 1000
DAY_MS = 86_400 * SECOND_MS

MAX_EVENT_TYPES = 31
MAX_BATCH_EVENTS = 1024

BACKFILL_AGE_MS = 2 * DAY_MS
"""An event that is older than the watermark by more than this is a backfill."""


class Event(NamedTuple):
    """One interaction.

    The fields that are annotated with a dtype form `EVENT_DTYPE`, the record that blocks store. A field that
    has the name of a column of `EventBatch` is copied from that column, and reaches `Member.learn`.
    """

    seq: int
    """The event's position in the log, from 0."""
    now: int
    """The later of `time` and `watermark`."""
    time: Annotated[int, "<i8"]
    watermark: Annotated[int, "<i8"]
    """The log's event-time watermark after this event."""
    user: Annotated[int, "<u4"]
    item: Annotated[int, "<u4"]
    weight: Annotated[float, "<f4"]
    """Negative for a dislike, which members do not learn."""
    trend: Annotated[float, "<f4"]
    """The event's weight as popularity after rate limiting, from 0 to 1."""
    type: Annotated[int, "u1"]
    """From 1 to `MAX_EVENT_TYPES` for the most frequent types. 0 is no type, or any other type."""
    marks_seen: Annotated[bool, "?"]
    """Whether the event marks its item as seen by its user."""
    updates_global_model: Annotated[bool, "?"]
    """If false, the event changes only its user's history. If true with a `trend` of 0, a live event also
    trains the rankers, but not the members."""
    is_backfill: Annotated[bool, "?"]
    """Whether the event is more than `BACKFILL_AGE_MS` behind the watermark."""


EVENT_DTYPE = np.dtype(
    [(name, get_args(hint)[1]) for name, hint in Event.__annotations__.items() if get_args(hint)]
)
"""A change to this layout needs a migration in `pipeline.formats`."""

PROTOTYPE_EVENT = Event(0, 0, *np.zeros(1, EVENT_DTYPE)[0])
"""An event with the field types that `read_event` produces, for compiling kernels ahead of their call."""

_ITEM_INDEX = Event._fields.index("item")
_AFTER_ITEM_INDEX = _ITEM_INDEX + 1


class RoutedBatch(NamedTuple):
    """Consecutive events, and the nodes that each one is routed to."""

    first_seq: int
    events: np.ndarray
    """Records of `EVENT_DTYPE`."""
    multiplicities: np.ndarray
    """By node and event: how many times the node learns the event."""
    voters: np.ndarray
    """By node and event: whether the event's user is assigned to the node afterwards."""


@kernel
def read_event(first_seq: int, events: np.ndarray, index: int) -> Event:
    """Return the record `events[index]` as an `Event`. `first_seq` is the `seq` of `events[0]`."""
    record = events[index]
    return Event(first_seq + index, max(record.watermark, record.time), *unpack_record(record))


@kernel
def replace_item(event: Event, item: int) -> Event:
    """Return a copy of `event` with another `item`. Numba has no `_replace`."""
    return Event(*(event[:_ITEM_INDEX] + (item,) + event[_AFTER_ITEM_INDEX:]))  # type: ignore[arg-type]  # noqa: RUF005
