"""Sets of item indices as bitsets, with one word per `LANES` items."""

import numpy as np

from ripieno.compute.kernel import kernel
from ripieno.compute.simd import LANES, count_bits, lowest_set_bit
from ripieno.compute.vectors import int64

BITSET_WORD = np.dtype("<u4")


def pack_bits(flags: np.ndarray) -> np.ndarray:
    """Return the bitset of the boolean array `flags`, whose length must be a multiple of `LANES`."""
    return np.packbits(flags, bitorder="little").view(BITSET_WORD)


@kernel
def get_bit(bitset: np.ndarray, item: int) -> bool:
    return int64(bitset[item // LANES]) >> int64(item % LANES) & 1 != 0


@kernel
def set_bit(bitset: np.ndarray, item: int, value: bool) -> None:
    bit = 1 << int64(item % LANES)
    bitset[item // LANES] = int64(bitset[item // LANES]) & ~bit | bit * value


@kernel
def set_bits(bitset: np.ndarray, items: np.ndarray, values: np.ndarray) -> None:
    """Set the bit of each of `items` to the corresponding element of `values`."""
    for index, item in enumerate(items):
        set_bit(bitset, item, values[index])


@kernel
def intersect_bitsets(bitset: np.ndarray, other: np.ndarray) -> None:
    """Intersect `bitset` with `other`, in place."""
    for word_index in range(len(bitset)):
        bitset[word_index] &= other[word_index]


@kernel
def collect_items(bitset: np.ndarray, out: np.ndarray) -> int:
    """Write the items of `bitset` to `out` in ascending order, and return their count."""
    count = 0
    for word_index in range(len(bitset)):
        bits = int64(bitset[word_index])
        while bits:
            out[count] = word_index * LANES + lowest_set_bit(bits)
            bits &= bits - 1
            count += 1
    return count


@kernel
def find_nth_item(bitset: np.ndarray, rank: int) -> int:
    """Return the item of `bitset` at the zero-based `rank` in ascending order, or 0 if there is none."""
    for word_index in range(len(bitset)):
        bits = int64(bitset[word_index])
        if rank < count_bits(bits):
            for _ in range(rank):
                bits &= bits - 1
            return word_index * LANES + lowest_set_bit(bits)
        rank -= count_bits(bits)
    return 0
