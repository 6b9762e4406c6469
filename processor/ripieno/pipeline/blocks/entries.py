"""The entries of the log: validated input, in the one order in which every stage processes it."""

from collections.abc import Mapping
from itertools import compress
from typing import Any, Self

import numpy as np
from msgspec import Struct, defstruct, structs

from ripieno.settings.placements import Placement
from ripieno.settings.rules import Rules
from ripieno_common.protocol.user_kinds import VISITOR_USER

Attributes = dict[str, str | float]
ItemAttributes = dict[str, str | float | tuple[str, ...]]


class Part(Struct, array_like=True, tag_field="tag"):
    """One element of a block. Its tag and the order of its fields are stored: see `pipeline.formats`."""


class Impression(Struct, array_like=True, gc=False):
    """A list that a site showed."""

    items: tuple[str, ...]
    placement: str | None = None
    variant: str | None = None
    window_ms: int = 0
    """The attribution window. It is set when the impression is packed into a block."""


class InputEvent(Struct, gc=False):
    """An interaction of `user` with `item`, or an `impression`, at `ts` Unix milliseconds.

    This is the schema of input events: each field is also a column of `EventBatch`. Impressions are events
    because separate parts would split the interactions into short batches, which are slow.
    """

    user: str
    item: str
    ts: int
    type: str | None = None
    id: str | None = None
    value: float = 0.0
    impression: Impression | None = None
    user_kind: int = VISITOR_USER
    """A constant of `protocol.user_kinds`."""

    @classmethod
    def from_impression(cls, user: str, ts: int, impression: Impression, id: str | None = None) -> Self:
        return cls(user=user, item="", ts=ts, id=id, impression=impression)


_COLUMN_TYPES = InputEvent.__annotations__ | {"weight": np.float32, "marks_seen": bool}
ARRAY_COLUMNS = {
    name: np.dtype(cls) for name, cls in _COLUMN_TYPES.items() if cls in (bool, int, float, np.float32)
}
"""The dtypes of the numeric columns of `EventBatch`. The other columns are lists."""
_EventColumns: Any = defstruct(
    "_EventColumns",
    [(name, np.ndarray if name in ARRAY_COLUMNS else list[cls]) for name, cls in _COLUMN_TYPES.items()],  # type: ignore[valid-type]
    bases=(Part,),
)


class EventBatch(_EventColumns, tag="Events"):  # type: ignore[call-arg]
    """Consecutive events, with a column for each field of `InputEvent`.

    Two more columns, `weight` and `marks_seen`, follow from the events' types by the settings under `events`.
    """

    def filter_rows(self, keep_mask: list[bool]) -> Self:
        """Return a batch of the events whose flag in `keep_mask` is true."""
        columns = {
            name: column[keep_mask] if name in ARRAY_COLUMNS else list(compress(column, keep_mask))
            for name, column in structs.asdict(self).items()
        }
        return type(self)(**columns)


class ItemUpdate(Part, tag="ItemUpdate"):
    """Replaces an item's catalog entry. A withdrawal is an update with `available` false."""

    item: str
    title: str | None = None
    categories: tuple[str, ...] = ()
    available: bool = True
    expires: int | None = None
    """Unix milliseconds."""
    parent: str | None = None
    """The product of which this item is a variant."""
    attributes: ItemAttributes = {}
    embedding: tuple[float, ...] = ()


class UserUpdate(Part, tag="UserUpdate"):
    """Replaces a user's attributes."""

    user: str
    attributes: Attributes
    ts: int = 0
    """The Kafka record's timestamp in Unix milliseconds, as in `ForgetUser` and `AliasUser`."""


class ForgetUser(Part, tag="Forget"):
    """A request to erase `user` and their aliases."""

    user: str
    ts: int = 0
    message_ts: int | None = None
    """The `ts` field of the message, if it has one."""


class ErasureRecord(Part, tag="Erased"):
    """The id with this `digest` was erased, so its input from before the two cutoffs (Unix ms) is skipped.

    The clusterer emits one for each id that a `ForgetUser` covers. Intake loads them into a new log.
    """

    digest: str
    records_before: int
    events_before: int


class AliasUser(Part, tag="Alias"):
    """The visitor `previous` has logged in as `user`."""

    user: str
    previous: str
    ts: int = 0
    is_key_change: bool = False
    """Whether a database changed a customer's id, so that `previous` is not expected to be a visitor."""


class RulesUpdate(Part, tag="RulesUpdate"):
    """Replaces the settings under `rules`."""

    list_length: int
    repeats: bool
    seen_days: float | None
    idle_days: float | None
    exclude_categories: tuple[str, ...] = ()
    catalogue_only: bool | None = None
    placement: str | None = None

    @classmethod
    def from_rules(cls, rules: Rules) -> "RulesUpdate":
        return cls(**rules.model_dump())


class MembersUpdate(Part, tag="MembersUpdate"):
    """Replaces `model.members`."""

    members: tuple[str, ...]


class PlacementsUpdate(Part, tag="PlacementsUpdate"):
    """Replaces the placements. They have the form of the setting `placements`."""

    placements: dict[str, Any]

    @classmethod
    def from_placements(cls, placements: Mapping[str, Placement]) -> "PlacementsUpdate":
        return cls(
            {
                name: placement.model_dump(mode="json", exclude_none=True)
                for name, placement in placements.items()
            }
        )


class SkippedInput(Part, tag="Skipped"):
    """`count` input messages that are not learned. docs/topics.md lists the values of `reason`."""

    reason: str
    count: int = 1
    event_types: tuple[str, ...] = ()
    """For the reason "type", each event's type in log order, so that block boundaries do not affect them."""


Change = (
    ItemUpdate
    | UserUpdate
    | ForgetUser
    | ErasureRecord
    | AliasUser
    | RulesUpdate
    | MembersUpdate
    | PlacementsUpdate
    | SkippedInput
)
Entry = InputEvent | Change
