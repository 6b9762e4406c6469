"""Vector and matrix kernels on float32 rows.

`size` is a row's length without padding. Rows are read and written up to the next multiple of `LANES`.
"""

from collections.abc import Callable

import numpy as np

from ripieno.compute.kernel import kernel
from ripieno.compute.simd import (
    LANES,
    broadcast,
    exp,
    fma,
    gather_dots,
    load,
    maximum,
    reduce_max,
    reduce_sum,
    select_greater,
    store,
)

float32: Callable[[float], float] = np.float32  # type: ignore[assignment]
"""A cast for float literals, which are float64 and would otherwise widen the surrounding arithmetic."""
int64: Callable[[int], int] = np.int64  # type: ignore[assignment]
uint64: Callable[[int], int] = np.uint64  # type: ignore[assignment]

MASKED_SCORE = float32(-1e30)
"""The score of padding and of items that must not be selected. Adding a real score does not change it."""

ZERO, ONE = float32(0), float32(1)

ROW_TILE_SIZE = 4
"""The number of rows that `matmul_tile` computes together."""
OVERWRITE, ACCUMULATE = np.False_, np.True_
"""Values for `accumulate` in `matmul_tile`. With Python literals, Numba would compile it once for each."""


@kernel
def pad_to_lanes(size: int) -> int:
    """Round `size` up to a multiple of `LANES`."""
    return (size + LANES - 1) & -LANES


@kernel
def fill_row(row: np.ndarray, size: int, value: float) -> None:
    """Set the first `size` elements of `row`, and their padding, to `value`."""
    for offset in range(0, size, LANES):
        store(row, offset, value)


@kernel
def zero_out_of_range(row: np.ndarray, size: int, low: float, high: float) -> None:
    """Set each element of `row` and its padding to 0 unless it is in (`low`, `high`). NaN is in no range."""
    for offset in range(0, size, LANES):
        lanes = load(row, offset)
        store(row, offset, select_greater(lanes, low, select_greater(high, lanes, lanes, 0), 0))


@kernel
def mask_padding(scores: np.ndarray, size: int) -> None:
    """Write `MASKED_SCORE` to the reserved index 0 of `scores`, and to the padding after `size`."""
    scores[0] = MASKED_SCORE
    for index in range(size, pad_to_lanes(size)):
        scores[index] = MASKED_SCORE


@kernel
def row_max(row: np.ndarray, size: int) -> float:
    """Return the maximum of `row`, including its padding."""
    maxima = broadcast(MASKED_SCORE)
    for offset in range(0, size, LANES):
        maxima = maximum(maxima, load(row, offset))
    return reduce_max(maxima)


@kernel
def dot(a: np.ndarray, b: np.ndarray, size: int) -> float:
    """Return the dot product of `a` and `b`, including their padding."""
    sums = broadcast(0)
    for offset in range(0, size, LANES):
        sums = fma(load(a, offset), load(b, offset), sums)
    return reduce_sum(sums)


@kernel
def dot_rows(
    vector: np.ndarray, table: np.ndarray, column: int, rows: np.ndarray, size: int, out: np.ndarray
) -> None:
    """Compute `out[:size] = table[rows[:size], column : column + len(vector)] @ vector`.

    The length of `vector` must be a multiple of `LANES`, and the padding of `rows` must hold valid indices.
    """
    flat_table = table.reshape(-1)
    for offset in range(0, size, LANES):
        sums = broadcast(0)
        for lane_offset in range(0, len(vector), LANES):
            sums += gather_dots(
                load(vector, lane_offset), flat_table[column + lane_offset :], table.shape[1], rows, offset
            )
        store(out, offset, sums)


@kernel
def add_scaled(row: np.ndarray, other: np.ndarray, size: int, scale: float) -> None:
    """Compute `row += scale * other`."""
    for offset in range(0, size, LANES):
        store(row, offset, fma(scale, load(other, offset), load(row, offset)))


@kernel
def softmax(scores: np.ndarray, size: int, out: np.ndarray, masked_value: float) -> None:
    """Write the softmax of `scores` to `out`, which may be the same array.

    Masked scores are excluded, and their output is `masked_value`.
    """
    max_score = row_max(scores, size)
    sums = broadcast(0)
    for offset in range(0, size, LANES):
        exponentials = exp(load(scores, offset) - max_score)
        store(out, offset, select_greater(load(scores, offset), MASKED_SCORE, exponentials, 0))
        sums += exponentials
    scale = ONE / reduce_sum(sums)
    for offset in range(0, size, LANES):
        store(out, offset, select_greater(load(out, offset), 0, load(out, offset) * scale, masked_value))


@kernel
def matmul_tile(
    a: np.ndarray,
    row_count: int,
    b: np.ndarray,
    out: np.ndarray,
    out_column: int,
    b_column: int,
    accumulate: np.bool_,
) -> None:
    """Compute `LANES` columns of the matrix product `a[:row_count] @ b`.

    Args:
        row_count: Rounded up to a multiple of `ROW_TILE_SIZE`.
        out_column: The first column of `out` to write.
        b_column: The first column of `b` to read.
        accumulate: `ACCUMULATE` to add to `out`, or `OVERWRITE`.
    """
    for row in range(0, row_count, ROW_TILE_SIZE):
        sums_0 = sums_1 = sums_2 = sums_3 = broadcast(0)
        if accumulate:
            sums_0, sums_1 = load(out[row], out_column), load(out[row + 1], out_column)
            sums_2, sums_3 = load(out[row + 2], out_column), load(out[row + 3], out_column)
        for inner_index in range(a.shape[1]):
            lanes = load(b[inner_index], b_column)
            sums_0 = fma(a[row, inner_index], lanes, sums_0)
            sums_1 = fma(a[row + 1, inner_index], lanes, sums_1)
            sums_2 = fma(a[row + 2, inner_index], lanes, sums_2)
            sums_3 = fma(a[row + 3, inner_index], lanes, sums_3)
        store(out[row], out_column, sums_0)
        store(out[row + 1], out_column, sums_1)
        store(out[row + 2], out_column, sums_2)
        store(out[row + 3], out_column, sums_3)


@kernel
def matmul(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
    """Compute `out = a @ b`, whose shape must be a multiple of (`ROW_TILE_SIZE`, `LANES`)."""
    for column in range(0, b.shape[1], LANES):
        matmul_tile(a, len(a), b, out, column, column, OVERWRITE)


@kernel
def transpose(a: np.ndarray, out: np.ndarray) -> None:
    """Write the transpose of `a`, whose row count must be a multiple of 8, to `out`."""
    for row in range(0, a.shape[0], 8):
        for column in range(a.shape[1]):
            for offset in range(8):
                out[column, uint64(row + offset)] = a[uint64(row + offset), column]
