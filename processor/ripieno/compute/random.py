"""Counter-based random numbers: each is a pure function of a key and a counter, so replays reproduce it."""

import math

import numpy as np

from ripieno.compute.kernel import kernel
from ripieno.compute.vectors import int64, uint64

_HALF_WORD_BITS = 32


@kernel
def splitmix(key: int, counter: int) -> int:
    """Return 63 random bits for `key` and `counter` (SplitMix64). The result can be used as another key."""
    bits = uint64(key) + uint64(counter + 1) * uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> uint64(30))) * uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> uint64(27))) * uint64(0x94D049BB133111EB)
    return int64((bits ^ (bits >> uint64(31))) >> uint64(1))


@kernel
def draw_integer(bits: int, upper_bound: int) -> int:
    """Map `bits` from `splitmix` to a uniform integer in [0, `upper_bound`)."""
    return ((bits >> _HALF_WORD_BITS) * upper_bound) >> (_HALF_WORD_BITS - 1)


@kernel
def draw_uniform(bits: int) -> float:
    """Map `bits` from `splitmix` to a uniform float in the open interval (0, 1)."""
    return ((bits >> _HALF_WORD_BITS) + 0.5) / 2 ** (_HALF_WORD_BITS - 1)


@kernel
def draw_poisson(bits: int) -> int:
    """Map `bits` from `splitmix` to a Poisson sample with mean 1, by inverse transform sampling."""
    remaining_mass, probability, count = draw_uniform(bits), math.exp(-1), 0
    while remaining_mass > probability:
        remaining_mass -= probability
        count += 1
        probability /= count
    return count


@kernel
def fill_normal(row: np.ndarray, key: int, stddev: float) -> None:
    """Fill `row` with approximately normal samples for `key`, with mean 0 and standard deviation `stddev`.

    Each sample is a sum of four uniform numbers (Irwin-Hall), which needs only one `splitmix` call.
    """
    for index in range(len(row)):
        bits = splitmix(key, index)
        uniform_sum = (bits & 0x7FFF) + (bits >> 15 & 0x7FFF) + (bits >> 30 & 0x7FFF) + (bits >> 45 & 0x7FFF)
        row[index] = (uniform_sum / 0x7FFF - 2) * math.sqrt(3) * stddev
