"""The request schema, from which HTTP parameters, OpenAPI schemas and Python keywords are derived.

Each parameter is a field `Annotated[type, Meta(description=...)]`, where the type is a str, int, bool or
`Literal`, a union of these, or a `Sequence` of them. `field(name=...)` sets its name in a URL.
"""

from collections.abc import Sequence
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from ripieno.settings.placements import MAX_CONDITION_LENGTH, MAX_CONDITIONS
from ripieno.settings.rules import MAX_LIST_LENGTH
from ripieno_common.protocol.limits import MAX_NAME_LENGTH

MAX_CANDIDATES = 1000

Name = Annotated[str, Meta(max_length=MAX_NAME_LENGTH)]
Length = Annotated[int, Meta(ge=1, le=MAX_LIST_LENGTH)]
Condition = Annotated[str, Meta(max_length=MAX_CONDITION_LENGTH)]


class Request(Struct, frozen=True, kw_only=True):
    """Options of a recommendation request.

    The constructor does not validate: callers use the `parameters` module. The `max_length` of a sequence is
    enforced only over HTTP.
    """

    n: Annotated[
        Length | None,
        Meta(description="List length. Defaults to the placement's, or to `rules.list_length`."),
    ] = None
    categories: Annotated[
        Sequence[Name], Meta(max_length=100, description="Only items in any of these categories.")
    ] = field(default=(), name="category")
    exclude: Annotated[Sequence[Name], Meta(max_length=1000, description="Item ids to exclude.")] = ()
    where: Annotated[
        Sequence[Condition],
        Meta(
            max_length=MAX_CONDITIONS,
            description="Conditions on attributes or categories, such as `price<50`.",
        ),
    ] = ()
    candidates: Annotated[
        Sequence[Name] | None,
        Meta(max_length=MAX_CANDIDATES, description="Rank only these items. Unknown ids come last."),
    ] = None
    repeats: Annotated[
        bool | Literal["only"] | None,
        Meta(description="Whether to include items that the user has seen; `only` excludes all others."),
    ] = None
    user: Annotated[
        Name | None,
        Meta(description="User id. In an item query, excludes seen items and personalizes the ranking."),
    ] = None
    placement: Annotated[
        Name | None, Meta(description="A placement from the config. Request filters add to its own.")
    ] = None
    variant: Annotated[
        Name | None, Meta(description="Preview this variant instead of the user's assigned one.")
    ] = None
    explain: Annotated[
        bool,
        Meta(description="Add `explanations`: the members and history items that contributed to each item."),
    ] = False
