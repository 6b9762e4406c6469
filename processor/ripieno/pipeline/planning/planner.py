"""The planner: it compiles a placement and a request's options to a plan, and caches the plans."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Literal, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from ripieno.errors import UserError
from ripieno.models.ranking.item_filter import ItemFilter
from ripieno.models.tables.plans import (
    MAX_FILTERS,
    MAX_PLANS,
    REPEATS_ALLOWED,
    REPEATS_BY_RULES,
    REPEATS_EXCLUDED,
    REPEATS_ONLY,
    PlanTable,
)
from ripieno.pipeline.ids.catalog import PARENT, Catalog, normalize_attribute_name
from ripieno.pipeline.planning.bitset_cache import BitsetCache, build_category_condition, parse_conditions
from ripieno.pipeline.planning.cap_groups import CapGroups
from ripieno.settings.placements import MAX_BOOSTS, MAX_VARIANTS, Placement, RerankingOptions
from ripieno_common.errors import quote_value
from ripieno_common.tabular.columns import format_names

_REPEAT_MODES = {None: REPEATS_BY_RULES, True: REPEATS_ALLOWED, False: REPEATS_EXCLUDED, "only": REPEATS_ONLY}
_MAX_BITSETS_PER_CALL = MAX_VARIANTS * (MAX_FILTERS + MAX_BOOSTS + 1)
_DEFAULT_OPTIONS = RerankingOptions()


class PlanKey(NamedTuple):
    """Everything that a plan depends on, apart from the catalog. Fields of `Request` keep their names."""

    placement: str | None
    variant: str | None
    default_length: int
    """The length if neither `n` nor the placement gives one."""
    n: int | None = None
    where: tuple[str, ...] = ()
    categories: tuple[str, ...] = ()
    repeats: Literal["only"] | bool | None = None
    has_candidates: bool = False


class Plan(NamedTuple):
    """A reference to the row `table_index` of a `PlanTable`, with the properties that Python code needs."""

    placement: str | None
    variant: str | None
    table_index: int
    length: int
    repeat_mode: int
    unknown_attribute: str | None
    """An attribute that the plan names and that no item has ever had. Every item counts as lacking it."""
    has_variant_cap: bool = False
    has_exploration: bool = False
    excluded_items: Sequence[str] = ()

    def compute_seed(self, subject: str, seq: int) -> int:
        """Return the exploration seed for the list of `subject` after event `seq`, equal on every ranker."""
        return xxh3_64_intdigest(subject.encode(), seq + 1) >> 2 if self.has_exploration else 0


class Planner:
    """Writes plans to `table`. Its caches derive from `catalog`, so it can be replaced at any time."""

    def __init__(self, catalog: Catalog, item_filter: ItemFilter, table: PlanTable) -> None:
        self._catalog, self._item_filter, self._table = catalog, item_filter, table
        self._bitsets, self._changed_items = table.bitsets, catalog.changed_items
        self._applied_change_count = 0
        self._bitset_cache = BitsetCache(catalog, table.bitsets)
        self._cap_groups = CapGroups(catalog, table)
        self._plan_cache: dict[tuple[int, PlanKey], Plan] = {}
        """Keyed by the placement's identity too: a logged and a local placement may have the same name."""

    def is_valid_for(self, catalog: Catalog, table: PlanTable) -> bool:
        """Return false once `catalog` has started a new change list, or `table` has been reallocated."""
        return catalog.changed_items is self._changed_items and table.bitsets is self._bitsets

    def get_plans(self, placement: Placement | None, keys: Sequence[PlanKey]) -> list[Plan]:
        """Return a plan for each of at most `MAX_VARIANTS` `keys`. They are valid until the next call."""
        if self._bitset_cache.free_count < _MAX_BITSETS_PER_CALL:
            self._bitset_cache.clear()
            self._plan_cache.clear()
        change_count = len(self._changed_items)
        if change_count != self._applied_change_count or len(self._plan_cache) + len(keys) > MAX_PLANS:
            self._applied_change_count = change_count
            self._plan_cache.clear()
        return [
            self._plan_cache.get((id(placement), key)) or self._compile_plan(placement, key) for key in keys
        ]

    def check_attributes(self, plan: Plan) -> None:
        """Raise `UserError` if `plan` names an attribute that no item has ever had."""
        if plan.unknown_attribute is not None:
            names = format_names(self._catalog.list_attribute_names())
            raise UserError(
                f"No item has the attribute {quote_value(plan.unknown_attribute)}. There are {names}."
            )

    def _compile_plan(self, placement: Placement | None, key: PlanKey) -> Plan:
        options = placement.resolve_options(key.variant) if placement else _DEFAULT_OPTIONS
        repeat_mode = _REPEAT_MODES[options.repeats if key.repeats is None else key.repeats]
        if key.has_candidates and repeat_mode == REPEATS_BY_RULES:
            repeat_mode = REPEATS_ALLOWED
        clause_lists = options.where, key.where, *(boost.where for boost in options.boost or ())
        plan = Plan(
            placement=key.placement,
            variant=key.variant,
            table_index=len(self._plan_cache),
            length=key.n or options.n or key.default_length,
            repeat_mode=repeat_mode,
            unknown_attribute=self._find_unknown_attribute(clause_lists, options.at_most or ()),
        )
        if self._find_unknown_attribute([key.where]):
            return plan  # The request will be rejected, so nothing is computed or cached for it.
        table, row = self._table, plan.table_index
        table.lengths[row], table.repeat_modes[row] = plan.length, repeat_mode
        self._write_filters(row, options, key)
        self._write_boosts(row, options)
        has_variant_cap = self._catalog.has_variants and not key.has_candidates
        self._write_caps(row, options, has_variant_cap)
        self._write_fixed_positions(row, options)
        plan = self._plan_cache[id(placement), key] = plan._replace(
            has_variant_cap=has_variant_cap,
            has_exploration=bool(options.explore),
            excluded_items=options.exclude or (),
        )
        return plan

    def _find_unknown_attribute(
        self, clause_lists: Iterable[tuple[str, ...] | None], other_names: Iterable[str] = ()
    ) -> str | None:
        names = (term.name for clauses in clause_lists if clauses for term in parse_conditions(clauses))
        return next(
            (name for name in chain(names, other_names) if not self._catalog.has_attribute(name)), None
        )

    def _write_filters(self, row: int, options: RerankingOptions, key: PlanKey) -> None:
        conditions = [
            term for clauses in (options.where, key.where) if clauses for term in parse_conditions(clauses)
        ]
        conditions += [
            build_category_condition(names) for names in (options.categories, key.categories) if names
        ]
        bitsets = [self._bitset_cache.get_matching_bitset((condition,)) for condition in conditions]
        if options.exclude:
            bitsets.append(self._bitset_cache.get_exclusion_bitset(options.exclude))
        _write_zero_terminated(self._table.filter_bitsets[row], bitsets)

    def _write_boosts(self, row: int, options: RerankingOptions) -> None:
        boosts = options.boost or ()
        bitsets = [self._bitset_cache.get_matching_bitset(parse_conditions(boost.where)) for boost in boosts]
        _write_zero_terminated(self._table.boost_bitsets[row], bitsets)
        _write_zero_terminated(self._table.boost_factors[row], [boost.by for boost in boosts])

    def _write_caps(self, row: int, options: RerankingOptions, has_variant_cap: bool) -> None:
        limits = {PARENT: 1} | {
            normalize_attribute_name(name): count for name, count in (options.at_most or {}).items()
        }
        if not has_variant_cap:
            del limits[PARENT]
        cap_indices = list(map(self._cap_groups.get_cap_index, limits))
        _write_zero_terminated(self._table.cap_indices[row], cap_indices)
        _write_zero_terminated(self._table.cap_limits[row], limits.values())

    def _write_fixed_positions(self, row: int, options: RerankingOptions) -> None:
        table, item_rows = self._table, self._catalog.items.rows
        pins = [pin for pin in options.pin or () if pin.item in item_rows]
        _write_zero_terminated(table.pinned_items[row], [item_rows[pin.item] for pin in pins])
        _write_zero_terminated(table.pin_positions[row], [pin.at - 1 for pin in pins])
        table.exploration_rates[row], table.catalog_bitsets[row] = options.explore or 0, 0
        if options.explore and (catalog_mask := self._item_filter.get_catalog_mask()).any():
            table.catalog_bitsets[row] = self._bitset_cache.store_mask("catalog", catalog_mask)


def _write_zero_terminated(row: np.ndarray, values: Iterable[float]) -> None:
    terminated = [*values, 0]
    row[: len(terminated)] = terminated
