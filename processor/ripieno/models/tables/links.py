"""A bounded table of weighted links to items, with one row per source item, category or user group."""

import numpy as np
from numpy.typing import ArrayLike

from ripieno.compute.kernel import kernel
from ripieno.compute.simd import (
    LANES,
    equal_mask,
    greater_mask,
    load,
    lowest_set_bit,
    maximum,
    minimum,
    reduce_max,
    select_greater,
    store,
)
from ripieno.compute.state import ITEM, State, aligned_zeros, compact_rows, per_item
from ripieno.compute.vectors import ONE, float32
from ripieno.models.tables.proposals import Proposals

_MIN_WEIGHT = 1e-12
"""The floor of a decayed weight, so that an empty slot is always used before a link is evicted."""
_INHERITED_WEIGHT_FRACTION = float32(0.8)
"""The fraction of an evicted link's weight that its replacement inherits, to avoid immediate eviction."""


class Links(State):
    """Rows of (item, weight) pairs, filled from the left. A full row evicts its lowest weight."""

    def __init__(self, width: int, rows: int | None = None) -> None:
        """Create `rows` rows, or one per item if None. `width` is rounded up to a multiple of `LANES`."""
        width = -(-width // LANES) * LANES
        self.items = per_item(ITEM, width) if rows is None else aligned_zeros(ITEM, rows, width)
        self.weights = per_item(np.float32, width) if rows is None else aligned_zeros(np.float32, rows, width)

    def drop_items(self, dropped: np.ndarray) -> None:
        compact_rows(dropped, self.items, self.weights)
        super().drop_items(dropped)

    @kernel
    def find_slot(self, row: int, item: int) -> int:
        """Return the slot of `item` in `row`, or the first slot with the lowest weight if it is absent."""
        items, weights = self.items[row], self.weights[row]
        minima = load(weights, 0)
        for offset in range(0, len(items), LANES):
            mask = equal_mask(items, offset, item)
            if mask:
                return offset + lowest_set_bit(mask)
            minima = minimum(minima, load(weights, offset))
        min_weight = -reduce_max(0 - minima)
        for offset in range(0, len(items), LANES):
            mask = ~greater_mask(load(weights, offset), min_weight) & (2**LANES - 1)
            if mask:
                return offset + lowest_set_bit(mask)
        return 0

    @kernel
    def add(self, row: int, item: int, weight: float) -> None:
        """Add `weight` to the link from `row` to `item`, inserting the link if necessary."""
        slot = self.find_slot(row, item)
        retained_fraction = ONE if self.items[row, slot] == item else _INHERITED_WEIGHT_FRACTION
        base_weight = self.weights[row, slot] * retained_fraction
        self.items[row, slot], self.weights[row, slot] = item, base_weight + weight

    @kernel
    def fade(self, row: int, factor: float) -> None:
        """Multiply the weights of `row` by the decay `factor`."""
        weights = self.weights[row]
        for offset in range(0, len(weights), LANES):
            decayed = load(weights, offset) * factor
            store(weights, offset, select_greater(decayed, 0, maximum(decayed, _MIN_WEIGHT), 0))

    def get_weights(self, rows: np.ndarray, items: ArrayLike) -> np.ndarray:
        """Return the matrix of link weights from `rows` to `items`, with 0 for a missing link."""
        items = np.asarray(items, np.uint32)
        weights = np.zeros((len(rows), len(items)), np.float32)
        self.accumulate_weights(rows, items, False, weights)
        return weights

    @kernel
    def accumulate_weights(
        self, rows: np.ndarray, items: np.ndarray, normalize: bool, out: np.ndarray
    ) -> None:
        """Add the weight of the link from `rows[i]` to `items[j]` to `out[i, j]`.

        With `normalize`, each weight is divided by 1 plus the sum of its row.
        """
        for row_index, row in enumerate(rows):
            scale = ONE / (ONE + sum(self.weights[row]) * normalize)
            for column, item in enumerate(items):
                for offset in range(0, self.items.shape[1], LANES):
                    mask = equal_mask(self.items[row], offset, item)
                    if mask:
                        out[row_index, column] += self.weights[row, offset + lowest_set_bit(mask)] * scale

    @kernel
    def propose(self, row: int, proposals: Proposals, source: int, scale: float) -> None:
        """Add the items of `row` to `proposals` under `source`, scored by their weights times `scale`."""
        proposals.add(source, self.items[row], self.weights[row], scale)
