"""The restrictions of one request: its allowed items, boosts and caps."""

import numpy as np

from ripieno.compute.kernel import kernel
from ripieno.compute.simd import LANES
from ripieno.compute.state import ScratchState, aligned_zeros, per_item
from ripieno.compute.top_k import select_top_k
from ripieno.compute.vectors import pad_to_lanes
from ripieno.models.tables.bitsets import BITSET_WORD, collect_items, get_bit, intersect_bitsets, set_bit
from ripieno.models.tables.plans import PlanTable
from ripieno.models.tables.proposals import Proposals

_ALL_BITS = 2**LANES - 1
_COUNT_BASE_STRIDE = 2**20
"""Each request counts its caps from its own multiple of this, so that the counts need no reset."""
_MIN_BOOST, _MAX_BOOST = 1e-12, 1e12


class RequestFilter(ScratchState):
    """Applies a plan between `begin_request` and `end_request`. At other times it allows every item."""

    def __init__(self) -> None:
        self.plans = PlanTable()
        self.plan_index = 0
        self.wall_clock_ms = 0
        """The time of the request, or 0 for a list that must depend on the log alone."""
        self.has_exclusions = False
        """Whether `allowed_bitset` excludes any item."""
        self.has_boosts = False
        self.overrides_seen = False
        """Whether `allowed_bitset` already decides which seen items are allowed, in place of the rules."""
        self.allowed_bitset = aligned_zeros(BITSET_WORD, 0)
        self.scratch_bitset = aligned_zeros(BITSET_WORD, 0)
        self._count_base = 0
        self._boosted_scores = per_item(np.float32)

    def reserve(self, user_capacity: int, item_capacity: int) -> None:
        super().reserve(user_capacity, item_capacity)
        self.allowed_bitset = aligned_zeros(BITSET_WORD, item_capacity // LANES)
        self.scratch_bitset = aligned_zeros(BITSET_WORD, item_capacity // LANES)

    @kernel
    def begin_request(self, plan_index: int, wall_clock_ms: int) -> None:
        """Start applying row `plan_index` of `plans`, to a request made at `wall_clock_ms`."""
        plans = self.plans
        self.plan_index, self.wall_clock_ms = plan_index, wall_clock_ms
        self.has_exclusions = plans.filter_bitsets[plan_index, 0] > 0
        self.has_boosts = plans.boost_bitsets[plan_index, 0] > 0
        self._count_base += _COUNT_BASE_STRIDE
        self.allowed_bitset[:] = _ALL_BITS
        for bitset_index in plans.filter_bitsets[plan_index]:
            if not bitset_index:
                break
            intersect_bitsets(self.allowed_bitset, plans.bitsets[bitset_index])

    @kernel
    def end_request(self) -> None:
        self.has_exclusions = self.has_boosts = self.overrides_seen = False
        self.wall_clock_ms = 0

    @kernel
    def exclude_item(self, item: int) -> None:
        set_bit(self.allowed_bitset, item, False)
        self.has_exclusions = True

    @kernel
    def exclude_items(self, items: np.ndarray) -> None:
        for item in items:
            self.exclude_item(item)

    @kernel
    def restrict_to_items(self, items: np.ndarray) -> None:
        """Exclude every item that is not in `items`."""
        self.scratch_bitset[:] = 0
        for item in items:
            set_bit(self.scratch_bitset, item, True)
        self.restrict_to_scratch()

    @kernel
    def restrict_to_scratch(self) -> None:
        """Exclude every item that is not in `scratch_bitset`."""
        intersect_bitsets(self.allowed_bitset, self.scratch_bitset)
        self.has_exclusions = True

    @kernel
    def is_allowed(self, item: int) -> bool:
        """Return whether `item` is not excluded, and belongs to no group that has reached its cap."""
        if not get_bit(self.allowed_bitset, item):
            return False
        plans, plan_index = self.plans, self.plan_index
        for index, cap_index in enumerate(plans.cap_indices[plan_index]):
            if not cap_index:
                break
            max_count = self._count_base + plans.cap_limits[plan_index, index]
            list_offset = plans.group_list_offsets[cap_index, item]
            while plans.group_lists[list_offset]:
                if plans.group_counts[plans.group_lists[list_offset]] >= max_count:
                    return False
                list_offset += 1
        return True

    @kernel
    def count_toward_caps(self, item: int, cap_count: int) -> None:
        """Count `item` toward the first `cap_count` caps of the plan."""
        plans = self.plans
        for cap_index in plans.cap_indices[self.plan_index, :cap_count]:
            if not cap_index:
                break
            list_offset = plans.group_list_offsets[cap_index, item]
            while plans.group_lists[list_offset]:
                group = plans.group_lists[list_offset]
                plans.group_counts[group] = max(plans.group_counts[group], self._count_base) + 1
                list_offset += 1

    @kernel
    def collect_allowed_items(self, out: np.ndarray) -> int:
        """Write the items that are not excluded to `out`, and return their count. Caps are not checked."""
        if not self.has_exclusions:
            self.allowed_bitset[:] = _ALL_BITS
        return collect_items(self.allowed_bitset, out)

    @kernel
    def get_boost_factor(self, item: int) -> float:
        """Return the product of the plan's boosts that match `item`."""
        plans, factor = self.plans, 1.0
        for index, bitset_index in enumerate(plans.boost_bitsets[self.plan_index]):
            if not bitset_index:
                break
            if get_bit(plans.bitsets[bitset_index], item):
                factor = min(
                    max(factor * plans.boost_factors[self.plan_index, index], _MIN_BOOST), _MAX_BOOST
                )
        return factor

    @kernel
    def select_top_slots(self, proposals: Proposals, scores: np.ndarray, out: np.ndarray) -> int:
        """Write the slots of the `proposals` with the best `scores` to `out`, and return their count.

        Boosts apply here as well as in re-ranking, so that a boosted item can become a candidate.
        """
        size = proposals.slots.size
        if not self.has_boosts:
            return select_top_k(scores, size, len(out), out)
        for slot in range(pad_to_lanes(size)):
            score, item = scores[slot], proposals.slots.items[slot]
            self._boosted_scores[slot] = score * self.get_boost_factor(item) if score > 0 else score
        return select_top_k(self._boosted_scores, size, len(out), out)
