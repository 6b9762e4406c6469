"""Plans: placement and request options, compiled by `pipeline.planning` into arrays that kernels read."""

import numpy as np

from ripieno.compute.simd import LANES
from ripieno.compute.state import ScratchState, aligned_zeros
from ripieno.models.tables.bitsets import BITSET_WORD
from ripieno.settings.placements import MAX_BOOSTS, MAX_CAPS, MAX_CONDITIONS, MAX_PINS

MAX_PLANS, MAX_BITSETS = 256, 768
MAX_FILTERS = 2 * (MAX_CONDITIONS + 1) + 1
"""The conditions and the category filter of both a placement and a request, plus the exclusion list."""

REPEATS_BY_RULES, REPEATS_ALLOWED, REPEATS_EXCLUDED, REPEATS_ONLY = range(4)
"""How a plan treats the items that the user has seen."""


class PlanTable(ScratchState):
    """One row per plan. Lists in a row are zero-terminated, so bitset 0 and cap 0 are never used."""

    def __init__(self) -> None:
        self.lengths = aligned_zeros(np.int64, MAX_PLANS)
        self.repeat_modes = aligned_zeros(np.int64, MAX_PLANS)
        self.filter_bitsets = aligned_zeros(np.int32, MAX_PLANS, MAX_FILTERS + 1)
        """Indices into `bitsets`. An item must be in all of them."""
        self.boost_bitsets = aligned_zeros(np.int32, MAX_PLANS, MAX_BOOSTS + 1)
        self.boost_factors = aligned_zeros(np.float32, MAX_PLANS, MAX_BOOSTS + 1)
        self.cap_indices = aligned_zeros(np.int32, MAX_PLANS, MAX_CAPS + 2)
        """A plan's cap on variants of one product, if it has one, comes first."""
        self.cap_limits = aligned_zeros(np.int32, MAX_PLANS, MAX_CAPS + 2)
        """The maximum number of items per group in a list, for each of `cap_indices`."""
        self.pinned_items = aligned_zeros(np.int32, MAX_PLANS, MAX_PINS + 1)
        self.pin_positions = aligned_zeros(np.int32, MAX_PLANS, MAX_PINS + 1)
        self.exploration_rates = aligned_zeros(np.float64, MAX_PLANS)
        self.catalog_bitsets = aligned_zeros(np.int32, MAX_PLANS)
        """The index of the bitset of items eligible for exploration, or 0 if there is no catalogue."""
        self.bitsets = aligned_zeros(BITSET_WORD, MAX_BITSETS, 0)
        self.group_list_offsets = aligned_zeros(np.int32, 1, 0)
        """For each cap and item, the offset of the item's groups in `group_lists`."""
        self.group_lists = aligned_zeros(np.int32, 1)
        """Zero-terminated lists of groups. A group is one value of a capped attribute."""
        self.group_counts = aligned_zeros(np.int64, 1)
        """For each group, its item count in the current list, offset by `RequestFilter.count_base`."""

    def reserve(self, user_capacity: int, item_capacity: int) -> None:
        """Reallocate for a new `item_capacity`, which invalidates all plans.

        The planner detects this by the replacement of `bitsets`.
        """
        if item_capacity // LANES != self.bitsets.shape[1]:
            self.bitsets = aligned_zeros(BITSET_WORD, MAX_BITSETS, item_capacity // LANES)
            self.group_list_offsets = aligned_zeros(np.int32, 1, item_capacity)
