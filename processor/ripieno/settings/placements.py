"""Placements: named sets of re-ranking options, and their A/B test variants."""

import math
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, AliasChoices, BeforeValidator, Field, model_validator
from xxhash import xxh3_64_intdigest

from ripieno.settings.rules import MAX_LIST_LENGTH, PLACEMENT_NAME_PATTERN
from ripieno.settings.section import ONE_OR_MANY, Section
from ripieno_common.protocol.limits import MAX_NAME_LENGTH

MAX_PLACEMENTS, MAX_VARIANTS = 64, 8
MAX_CONDITIONS, MAX_CONDITION_LENGTH = 16, 1024
MAX_CAPS, MAX_BOOSTS, MAX_PINS = 8, 16, 20
MAX_PLACEMENTS_BYTES = 100_000
"""Limit on the JSON size of all placements, which every block of the log includes."""

_SHARE_SUM_TOLERANCE = 0.011
"""Accepts three shares of 0.33 as a sum of 1."""


def _validate_conditions(clauses: tuple[str, ...]) -> tuple[str, ...]:
    from ripieno_common.tabular import conditions  # Deferred, because it imports Polars.

    conditions.validate_conditions(clauses, MAX_CONDITIONS)
    return clauses


Name = Annotated[str, Field(pattern=PLACEMENT_NAME_PATTERN)]
Text = Annotated[str, Field(min_length=1, max_length=MAX_NAME_LENGTH, coerce_numbers_to_str=True)]
Position = Annotated[int, Field(ge=1, le=MAX_LIST_LENGTH)]
Conditions = Annotated[
    tuple[Annotated[str, Field(max_length=MAX_CONDITION_LENGTH)], ...],
    ONE_OR_MANY,
    AfterValidator(_validate_conditions),
]


class Boost(Section):
    """A factor `by` on the scores of the items that match `where`."""

    where: Conditions
    by: float = Field(ge=1e-6, le=1e6)


class Pin(Section):
    """An `item` fixed at the 1-based list position `at`."""

    item: Text
    at: Position


class RerankingOptions(Section):
    """Filters and re-ranking options of a placement, or of a variant, which overrides its placement's."""

    n: int | None = Field(None, ge=1, le=MAX_LIST_LENGTH)
    """List length. If unset, `rules.list_length`."""
    where: Conditions | None = None
    """Conditions that every item must satisfy, such as `price<100`."""
    categories: Annotated[tuple[Text, ...], ONE_OR_MANY, Field(max_length=100)] | None = Field(
        None, validation_alias=AliasChoices("categories", "category")
    )
    """Only items in at least one of these categories."""
    exclude: Annotated[tuple[Text, ...], ONE_OR_MANY, Field(max_length=1000)] | None = None
    """Item ids to exclude."""
    repeats: Literal["only"] | bool | None = None
    """Whether to list items that the user has seen: `true`, `false` or `"only"`. If unset, the rules
    apply."""
    at_most: Annotated[dict[Text, Position], Field(max_length=MAX_CAPS)] | None = None
    """Maximum number of items with the same value, by attribute. `parent` defaults to 1."""
    boost: Annotated[tuple[Boost, ...], ONE_OR_MANY, Field(max_length=MAX_BOOSTS)] | None = None
    """Tables of `where` and `by`: the scores of items that match `where` are multiplied by `by`."""
    pin: Annotated[tuple[Pin, ...], ONE_OR_MANY, Field(max_length=MAX_PINS)] | None = None
    """Tables of `item` and `at`, its 1-based position."""
    explore: float | None = Field(None, ge=0, le=1)
    """Fraction of the positions given to items with few events."""


class Variant(RerankingOptions):
    """One arm of a placement's A/B test."""

    share: float | None = Field(None, ge=0, le=1)
    """Fraction of the users. Variants without a share divide the remainder equally."""


class Placement(RerankingOptions):
    """A named list configuration, with optional A/B test variants."""

    variants: dict[Name, Variant] = Field({}, max_length=MAX_VARIANTS)
    """Variants by name, each with a `share` and any of the keys above. The first is the baseline for
    comparisons."""

    @cached_property
    def shares(self) -> dict[str, float]:
        """The fraction of the users in each variant, including the implicit shares."""
        explicit_shares = [variant.share for variant in self.variants.values() if variant.share is not None]
        default_share = max(1 - sum(explicit_shares), 0) / max(len(self.variants) - len(explicit_shares), 1)
        return {
            name: default_share if variant.share is None else variant.share
            for name, variant in self.variants.items()
        }

    def assign_variant(self, placement_name: str, user: str) -> str | None:
        """Return the variant of `user` in `placement_name`, or None if there are no variants.

        With weighted rendezvous hashing, changing the shares reassigns few users, and reordering none.
        """
        best_variant, best_score = None, -math.inf
        for variant, share in self.shares.items():
            unit_hash = (xxh3_64_intdigest(f"{placement_name}/{variant}/{user}".encode()) + 1) / 2**64
            if share and (score := math.log(unit_hash) / share) > best_score:
                best_variant, best_score = variant, score
        return best_variant

    def resolve_options(self, variant: str | None) -> RerankingOptions:
        """Return the placement's options, overridden by those that `variant` sets."""
        if variant is None:
            return self
        overrides = {key: value for key, value in self.variants[variant] if value is not None}
        return self.model_copy(
            update={key: overrides[key] for key in RerankingOptions.model_fields if key in overrides}
        )

    @model_validator(mode="after")
    def _validate_share_sum(self) -> Self:
        if self.variants and abs((total := sum(self.shares.values())) - 1) > _SHARE_SUM_TOLERANCE:
            raise ValueError(f"the variants' shares must add up to 1, not {total:g}")
        return self


def _unflatten_table(table: Any) -> Any:
    """Convert the dotted keys in `table`, such as `home.at_most.parent`, to nested tables."""
    if not isinstance(table, Mapping):
        return table
    tree: dict[str, Any] = {}
    for path, value in _iter_leaves(table):
        subtree = tree
        for segment in path[:-1]:
            if not isinstance(subtree.get(segment), dict):
                subtree[segment] = {}
            subtree = subtree[segment]
        subtree[path[-1]] = subtree.get(path[-1], {}) if value == {} else value
    return tree


def _iter_leaves(
    table: Mapping[Any, Any], path: tuple[str, ...] = ()
) -> Iterable[tuple[tuple[str, ...], Any]]:
    """Yield the key path and value of each leaf in `table`, splitting keys at dots."""
    for key, value in table.items():
        segments = (*path, *str(key).split("."))
        if isinstance(value, Mapping) and value:
            yield from _iter_leaves(value, segments)
        elif "at_most" in segments[:-1]:  # An attribute name may contain dots.
            attribute_start = segments.index("at_most") + 1
            yield (*segments[:attribute_start], ".".join(segments[attribute_start:])), value
        else:
            yield segments, value


def _validate_serialized_size(placements: dict[str, Placement]) -> dict[str, Placement]:
    size = sum(len(entry.model_dump_json(exclude_none=True).encode()) for entry in placements.values())
    if size > MAX_PLACEMENTS_BYTES:
        raise ValueError(f"the total JSON size must be at most {MAX_PLACEMENTS_BYTES:,} bytes, not {size:,}")
    return placements


Placements = Annotated[
    dict[Name, Placement],
    Field(max_length=MAX_PLACEMENTS),
    BeforeValidator(_unflatten_table),
    AfterValidator(_validate_serialized_size),
]
