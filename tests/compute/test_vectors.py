"""The SIMD, top-k and random number kernels, against NumPy and their specifications."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ripieno.compute import random, simd, top_k, vectors
from ripieno.compute.kernel import kernel
from ripieno.compute.simd import LANES
from ripieno.compute.vectors import MASKED_SCORE

SCORE_LISTS = st.lists(
    st.sampled_from([MASKED_SCORE, 0, 1]) | st.integers(-4000, 4000).map(lambda n: n / 8), max_size=150
)


def make_padded_row(values):
    row = np.full(vectors.pad_to_lanes(len(values)), MASKED_SCORE, np.float32)
    row[: len(values)] = values
    return row


@kernel
def _log_and_exp_kernel(values, logs, exponentials):
    for offset in range(0, len(values), LANES):
        simd.store(logs, offset, simd.log(simd.load(values, offset)))
        simd.store(exponentials, offset, simd.exp(simd.load(values, offset)))


def compute_log_and_exp(values):
    values = np.array(values, np.float32)
    results = np.empty_like(values), np.empty_like(values)
    _log_and_exp_kernel(values, *results)
    return results


def test_log_is_accurate_to_four_decimals():
    values = np.geomspace(1e-30, 1e30, 100 * LANES)
    np.testing.assert_allclose(compute_log_and_exp(values)[0], np.log(values), atol=1e-4, rtol=0)


def test_exp_is_accurate_and_clamped():
    values = np.append(np.linspace(-50, 50, 100 * LANES - 2), [MASKED_SCORE, -MASKED_SCORE])
    np.testing.assert_allclose(compute_log_and_exp(values)[1], np.exp(values.clip(-40, 40)), rtol=2e-4)


@given(SCORE_LISTS, st.integers(1, 70))
def test_top_k_matches_stable_sort(values, max_count):
    row, size, top_indices = make_padded_row(values), len(values), np.zeros(max_count, np.uint32)
    expected = sorted(
        (index for index in range(size) if row[index] > MASKED_SCORE), key=lambda index: -row[index]
    )[:max_count]
    assert sorted(top_indices[: top_k.select_top_k(row, size, max_count, top_indices)]) == sorted(expected)
    assert top_indices[: top_k.sort_top_k(row, size, max_count, top_indices)].tolist() == expected
    top_k_indices = [
        index
        for index in range(size)
        if row[index] > MASKED_SCORE and top_k.is_in_top_k(row, size, index, max_count)
    ]
    assert top_k_indices == sorted(expected)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([5] * 70, [0, 1, 2]),
        ([1, 2, 2, 9, 2], [3, 1, 2]),
        ([MASKED_SCORE, -1], [1]),
        ([MASKED_SCORE] * 40, []),
        ([0, 1e-20, 2e-20, 3e-20, 1e9], [4, 3, 2]),
    ],
)
def test_lower_index_wins_ties(values, expected):
    top_indices = np.zeros(3, np.uint32)
    count = top_k.sort_top_k(make_padded_row(values), len(values), 3, top_indices)
    assert top_indices[:count].tolist() == expected


def test_softmax_ignores_masked_scores():
    row = make_padded_row([1000, MASKED_SCORE, 1000 + np.log(3)])
    vectors.softmax(row, 3, row, -1.0)
    assert row[:4] == pytest.approx([0.25, -1, 0.75, -1], abs=1e-4)


def test_matrix_and_dot_products_match_numpy():
    rng = np.random.default_rng(0)
    a, b, out = (rng.random(shape, np.float32) for shape in [(8, 64), (64, LANES), (8, 3 * LANES)])
    expected = out.copy()
    expected[:, LANES : 2 * LANES] += a @ b
    vectors.matmul_tile(a, len(a), b, out, LANES, 0, True)
    np.testing.assert_allclose(out, expected, rtol=1e-5)
    assert vectors.dot(a[0], a[1], 64) == pytest.approx(a[0] @ a[1], rel=1e-5)


def test_gathered_dot_products_match_numpy():
    rng = np.random.default_rng(0)
    vector, table = rng.random(64, np.float32), rng.random((50, 96), np.float32)
    rows, out = rng.integers(0, 50, 2 * LANES, np.uint32), np.zeros(2 * LANES, np.float32)
    vectors.dot_rows(vector, table, LANES, rows, 40, out)
    np.testing.assert_allclose(out, table[rows, LANES:] @ vector, rtol=1e-5)


def test_samplers_match_their_distributions():
    samples = [random.splitmix(7, index) for index in range(20_000)]
    counts = np.bincount(list(map(random.draw_poisson, samples)))
    assert counts[:4] / len(samples) == pytest.approx([0.368, 0.368, 0.184, 0.061], abs=0.01)
    counts = np.bincount([random.draw_integer(bits, 5) for bits in samples])
    assert counts / len(samples) == pytest.approx([0.2] * 5, abs=0.01)
    assert 0 < random.draw_uniform(0) < random.draw_uniform(2**63 - 1) < 1
