"""Struct field typing, dynamic dispatch, and the bounds checks of SIMD operations."""

import copy
import pickle

import numpy as np
import pytest
from numba.core.errors import TypingError

from ripieno.compute import simd
from ripieno.compute.dispatch import MethodTable
from ripieno.compute.kernel import kernel
from ripieno.compute.simd import LANES
from ripieno.compute.state import State, aligned_zeros


class Counter(State):
    """A state with scalar and array fields. `replace_row` is invalid, and must fail to compile."""

    def __init__(self):
        self.total, self.mean, self.is_set = 0, np.float32(0), False
        self.row, self.indices = aligned_zeros(np.float32, LANES + 1), aligned_zeros(np.uint32, LANES)

    @kernel
    def add_product(self, amount, multiplier):
        self.total += amount * multiplier

    @kernel
    def replace_row(self):
        self.row = self.row[1:]

    @kernel
    def set_value(self, index, value):
        self.row[index] = value


class DoublingCounter(Counter):
    """Overrides a kernel method, for testing dynamic dispatch."""

    @kernel
    def add_product(self, amount, multiplier):
        self.total += 2 * amount * multiplier


def test_field_rejects_lossy_assignment():
    counter = Counter()
    counter.total += np.uint8(2)
    counter.mean += 0.5
    for name, value in (("total", 2.7), ("total", np.float32(1)), ("is_set", 2), ("row", None), ("row", 1)):
        with pytest.raises(TypeError, match=f"Counter.{name} has type"):
            setattr(counter, name, value)
    with pytest.raises(TypingError, match=r"initialize a float field with 0.0"):
        counter.add_product(0.7, 1)
    with pytest.raises(TypingError, match=r"Counter.row has type"):
        counter.replace_row()
    assert (counter.total, counter.mean) == (2, 0.5)


@pytest.mark.parametrize("copy_function", [copy.copy, copy.deepcopy, pickle.dumps])
def test_struct_cannot_be_copied_or_pickled(copy_function):
    with pytest.raises(TypeError, match="contains memory addresses"):
        copy_function(Counter())


def test_virtual_call_dispatches_and_propagates_errors():
    counters = [Counter(), DoublingCounter()]
    add_methods = MethodTable("add_product", 1, 1)
    set_methods = MethodTable("set_value", 1, 1.0)
    add_methods.bind(counters)
    add_methods.call_all((np.uint8(3), 2))
    assert [counter.total for counter in counters] == [6, 12]
    set_methods.bind(counters)
    with pytest.raises(IndexError):
        set_methods.call_all((LANES + 1, 1.0))


@kernel
def _run_simd_operation(counter, operation, index):
    """Run the SIMD access numbered `operation`, for which `index` 1 is the last one within bounds."""
    if operation == 0:
        simd.load(counter.row, index)
    elif operation == 1:
        simd.store(counter.row, index, 1)
    elif operation == 2:
        simd.equal_mask(counter.indices, index - 1, 0)
    elif operation == 3:
        counter.indices[-1] = index + LANES - 1
        simd.gather(counter.row, counter.indices, 0)
    else:
        simd.compress_store_indices(counter.indices, index + LANES - 4, 0b111, 0)


@pytest.mark.parametrize("operation", range(5))
def test_bounds_check_covers_simd_operations(operation):
    _run_simd_operation(Counter(), operation, 1)
    for index in (2, -LANES):
        with pytest.raises(IndexError):
            _run_simd_operation(Counter(), operation, index)
