"""The candidates that pre-ranking selects for one list, and their features."""

import numpy as np

from ripieno.compute.kernel import kernel
from ripieno.compute.simd import (
    LANES,
    Lanes,
    broadcast,
    equal_mask,
    fma,
    load,
    lowest_set_bit,
    reduce_sum,
    select_greater,
)
from ripieno.compute.state import ScratchState, aligned_zeros
from ripieno.compute.vectors import MASKED_SCORE, ROW_TILE_SIZE, float32, zero_out_of_range

MAX_FEATURE = float32(1e4)
"""The limit on a feature's magnitude. It keeps the stackers' scores and squared gradients finite."""


class Candidates(ScratchState):
    """`size` candidates in parallel arrays. `features` has a row per feature and a column per candidate.

    `slots` holds each candidate's slot in `Proposals`. After the last candidate, `items`, `slots` and
    `prerank_scores` are padded with the values of the reserved slot 0.
    """

    def __init__(self, max_feature_count: int, capacity: int) -> None:
        self.size = self.feature_count = 0
        self.items, self.slots = aligned_zeros(np.uint32, capacity), aligned_zeros(np.uint32, capacity)
        self.prerank_scores = aligned_zeros(np.float32, capacity)
        self.features = aligned_zeros(np.float32, max_feature_count + ROW_TILE_SIZE, capacity + LANES)

    @kernel
    def load_padding_mask(self, offset: int) -> Lanes:
        """Return the vector at `offset` of an additive mask: 0 for candidates, `MASKED_SCORE` for padding."""
        return select_greater(load(self.prerank_scores, offset), MASKED_SCORE, 0, MASKED_SCORE)

    @kernel
    def zero_invalid_features(self, start_row: int) -> None:
        """From `start_row` on, zero each feature that is NaN or reaches `MAX_FEATURE` in magnitude."""
        squares = broadcast(0)
        for row in range(start_row, self.feature_count):
            for offset in range(0, self.size, LANES):
                lanes = load(self.features[row], offset)
                squares = fma(lanes, lanes, squares)
        if not reduce_sum(squares) < MAX_FEATURE**2:
            for row in range(start_row, self.feature_count):
                zero_out_of_range(self.features[row], self.size, -MAX_FEATURE, MAX_FEATURE)

    @kernel
    def find_index(self, item: int) -> int:
        """Return the index of `item` among the candidates, or -1."""
        for offset in range(0, self.size, LANES):
            mask = equal_mask(self.items, offset, item)
            if mask:
                return offset + lowest_set_bit(mask)
        return -1
