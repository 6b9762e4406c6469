"""Top-k selection on a row of scores.

In every function, `scores` has `size` elements, and is padded with `MASKED_SCORE` to a multiple of `LANES`.
"""

import numpy as np

from ripieno.compute.kernel import kernel
from ripieno.compute.simd import (
    LANES,
    bit_length,
    broadcast,
    compress_store_indices,
    count_bits,
    greater_mask,
    load,
    maximum,
    minimum,
    reduce_max,
    select_greater,
)
from ripieno.compute.vectors import MASKED_SCORE, float32

_TIE_CHECK_MIN_STEPS = 10
"""Bisection steps after which the bounds are narrowed to actual scores, so that ties end the search."""


@kernel
def count_above(scores: np.ndarray, size: int, threshold: float) -> int:
    """Return the number of `scores` greater than `threshold`."""
    count = 0
    for offset in range(0, size, LANES):
        count += count_bits(greater_mask(load(scores, offset), threshold))
    return count


@kernel
def is_in_top_k(scores: np.ndarray, size: int, index: int, k: int) -> bool:
    """Return whether `select_top_k` with this `k` would select `index`, whose score must not be masked."""
    rank = count_above(scores, size, scores[index])
    for earlier_index in range(index if rank < k else 0):
        rank += scores[earlier_index] == scores[index]
    return rank < k


@kernel
def select_top_k(scores: np.ndarray, size: int, k: int, indices: np.ndarray) -> int:
    """Write the indices of the `k` highest unmasked `scores` to `indices`, unsorted, and return their count.

    The lower index wins a tie. Bisection for the threshold takes about a dozen passes over the scores, but is
    branch-free, and so faster than a heap.
    """
    if count_above(scores, size, MASKED_SCORE) <= k:
        return _select_in_range(scores, size, MASKED_SCORE, -MASKED_SCORE, indices[:k])
    tie_lower_bound, count, step_count = MASKED_SCORE, 0, 0
    low, high = _find_score_range(scores, size, tie_lower_bound, -MASKED_SCORE)
    while count != k and low < high:
        middle = (low + high) * float32(0.5)
        middle = middle if middle < high else low
        count, step_count = count_above(scores, size, middle), step_count + 1
        if count > k:
            low = tie_lower_bound = middle
        else:
            high = middle
        if count != k and step_count >= _TIE_CHECK_MIN_STEPS and step_count % 2 == 0:
            low, high = _find_score_range(scores, size, tie_lower_bound, high)
    count = _select_in_range(scores, size, high, -MASKED_SCORE, indices[:k])
    return count + _select_in_range(scores, size, tie_lower_bound, high, indices[count:k])


@kernel
def _find_score_range(scores: np.ndarray, size: int, low: float, high: float) -> tuple[float, float]:
    """Return the lowest score above `low`, and the highest score that is at most `high`."""
    maxima, minima = broadcast(MASKED_SCORE), broadcast(-MASKED_SCORE)
    for offset in range(0, size, LANES):
        lanes = load(scores, offset)
        maxima = maximum(maxima, select_greater(lanes, high, MASKED_SCORE, lanes))
        minima = minimum(minima, select_greater(lanes, low, lanes, -MASKED_SCORE))
    return -reduce_max(0 - minima), reduce_max(maxima)


@kernel
def _select_in_range(scores: np.ndarray, size: int, low: float, high: float, indices: np.ndarray) -> int:
    """Fill `indices` with the first indices of scores in (`low`, `high`], and return their count."""
    count = 0
    for offset in range(0, size if len(indices) else 0, LANES):
        mask = greater_mask(load(scores, offset), low) & ~greater_mask(load(scores, offset), high)
        while count + count_bits(mask) > len(indices):
            mask ^= 1 << bit_length(mask) - 1
        compress_store_indices(indices, count, mask, offset)
        count += count_bits(mask)
    return count


@kernel
def sort_top_k(scores: np.ndarray, size: int, k: int, indices: np.ndarray) -> int:
    """Select as `select_top_k` does, and sort `indices` by descending score."""
    count = select_top_k(scores, size, k, indices)
    for start in range(1, count):
        index, position = indices[start], start
        while position and scores[indices[position - 1]] < scores[index]:
            indices[position] = indices[position - 1]
            position -= 1
        indices[position] = index
    return count
