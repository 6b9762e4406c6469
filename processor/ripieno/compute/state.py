"""`State`: a struct that grows with the user and item counts, and is saved as named arrays."""

import math
import mmap
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any, ClassVar

import msgspec
import numpy as np
from numpy.typing import DTypeLike

from ripieno.compute.simd import CACHE_LINE_BYTES, LANES
from ripieno.compute.struct import Struct
from ripieno.errors import UserError

Arrays = Mapping[str, np.ndarray]

USER, ITEM = (np.dtype(np.uint32, metadata={"indexes": domain}) for domain in ("users", "items"))
"""The dtypes of arrays of user or item indices. Their values are range-checked after a restore."""

_MAX_INTEGER = 2**62
_MIN_CAPACITY, _DOUBLING_MAX_ROWS = 256, 4096
_GROWTH_FACTOR = 1.25
"""Applies from `_DOUBLING_MAX_ROWS` on. Smaller capacities double, since there the Python overhead of a
resize matters more than memory.
"""
_MMAP_MIN_BYTES, _HUGE_PAGE_MIN_BYTES = 128 << 10, 4 << 20


class InvalidStateError(UserError):
    """A snapshot is corrupt, or does not match the model."""


class PerUserArray(np.ndarray):
    """An array indexed by user index. Index 0 is reserved, and a new user's row is all zeros."""


class PerItemArray(np.ndarray):
    """An array indexed by item index. Index 0 is reserved, and a new item's row is all zeros."""


class ResizableArray(np.ndarray):
    """An array whose length is set by its owner. `State.restore` accepts any stored length."""


class PoolArray(np.ndarray):
    """An array of which only the first `State.get_used_row_count()` rows are in use.

    The other rows are neither saved nor copied, and pages that are never written use no physical memory.
    """


def aligned_zeros(dtype: DTypeLike, *shape: int) -> np.ndarray:
    """Return a zeroed array of `dtype` and `shape`, aligned to a cache line for SIMD loads."""
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = (
        np.zeros(byte_count + CACHE_LINE_BYTES, np.uint8)
        if byte_count < _MMAP_MIN_BYTES
        else _allocate_mmap(byte_count)
    )
    start = -buffer.ctypes.data % CACHE_LINE_BYTES
    return buffer[start : start + byte_count].view(dtype).reshape(shape)


def _allocate_mmap(byte_count: int) -> np.ndarray:
    """Return `byte_count` zero bytes that become resident only when written.

    malloc would reuse and clear freed memory, which makes unwritten pages resident too.
    """
    buffer = mmap.mmap(-1, byte_count, mmap.MAP_PRIVATE)
    if sys.platform == "linux" and byte_count >= _HUGE_PAGE_MIN_BYTES:
        with suppress(OSError):  # The operating system may not support huge pages.
            buffer.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(buffer, np.uint8)


def per_user(dtype: DTypeLike, *shape: int) -> np.ndarray:
    """Return a `State` field with a zeroed row of `dtype` and `shape` per user. It grows automatically."""
    return aligned_zeros(dtype, 1, *shape).view(PerUserArray)


def per_item(dtype: DTypeLike, *shape: int) -> np.ndarray:
    """Return a `State` field with a zeroed row of `dtype` and `shape` per item. It grows automatically."""
    return aligned_zeros(dtype, 1, *shape).view(PerItemArray)


def allocate_resizable(dtype: DTypeLike, *shape: int) -> np.ndarray:
    """Return a zeroed `ResizableArray` of `dtype` and `shape`."""
    return aligned_zeros(dtype, *shape).view(ResizableArray)


def allocate_pool(dtype: DTypeLike, *shape: int) -> np.ndarray:
    """Return a zeroed `PoolArray` of `dtype` and `shape`."""
    return aligned_zeros(dtype, *shape).view(PoolArray)


@lru_cache(maxsize=4)
def compute_capacity(row_count: int) -> int:
    """Return a multiple of `LANES` above `row_count`. Capacities grow geometrically, to amortize copying."""
    capacity = _MIN_CAPACITY
    while capacity < row_count:
        capacity = int(capacity * (2 if capacity < _DOUBLING_MAX_ROWS else _GROWTH_FACTOR))
    return (capacity // LANES + 1) * LANES


def ensure_capacity(array: np.ndarray, row_count: int) -> np.ndarray:
    """Return `array` if it has more than `row_count` rows, and otherwise a zero-padded copy that does."""
    return array if row_count < len(array) else resize_rows(array, compute_capacity(row_count))


def resize_rows(array: np.ndarray, row_count: int) -> np.ndarray:
    """Return a copy of `array`, of the same class, zero-padded to `row_count` rows."""
    copy = aligned_zeros(array.dtype, row_count, *array.shape[1:])
    copy[: len(array)] = array
    return copy.view(type(array))


def get_index_domain(array: np.ndarray) -> str | None:
    """Return "users" if the dtype of `array` is `USER`, "items" if it is `ITEM`, and otherwise None."""
    return array.dtype.metadata["indexes"] if array.dtype.metadata else None


def compact_rows(dropped: np.ndarray, items: np.ndarray, *parallel_arrays: np.ndarray) -> None:
    """Remove the items in the mask `dropped` from each row of `items`, in place.

    The remaining elements shift left, and the row is zero-padded. `parallel_arrays` are compacted
    identically.
    """
    rows = np.flatnonzero(dropped[items].any(axis=1))
    is_dropped = dropped[items[rows]]
    order = is_dropped.argsort(axis=1, kind="stable")
    for array in (items, *parallel_arrays):
        array[rows] = np.take_along_axis(array[rows] * ~is_dropped, order, axis=1)


def check_range(condition: Any, description: str, expected: object = None, actual: object = None) -> None:
    """Raise `InvalidStateError` unless `condition` is true.

    `description` names the restored field. The message includes `expected` and `actual`, if given.
    """
    if not condition:
        details = "" if expected is None else f": expected {expected}"
        details += "" if actual is None else f", got {actual}"
        raise InvalidStateError(f"{description} is out of range{details}")


def is_finite(array: np.ndarray) -> bool:
    """Return whether `array` has no NaN or infinity, without allocating a mask of its size."""
    return array.dtype.kind != "f" or (
        math.isfinite(array.min(initial=0)) and math.isfinite(array.max(initial=0))
    )


def pack_names(names: Sequence[str]) -> np.ndarray:
    """Encode `names` as a byte array of JSON, for a snapshot."""
    return np.frombuffer(msgspec.json.encode(names), np.uint8)


def unpack_names(stored: np.ndarray) -> list[str]:
    """Decode the result of `pack_names`."""
    return msgspec.json.decode(stored.tobytes(), type=list[str])


def reindex_by_name(
    stored: np.ndarray,
    stored_names: Sequence[str],
    target_names: Sequence[str],
    size: int,
    axis: int = 0,
    fill_value: float = 0,
) -> np.ndarray:
    """Return a copy of `stored` with one axis reordered by name.

    Args:
        stored_names: The name of each index of `stored` along `axis`.
        target_names: The name of each index of the result.
        size: The result's length along `axis`, at least `len(target_names)`.
        fill_value: The value of the padding, and of names that are not in `stored_names`.
    """
    stored_indices = {name: index for index, name in enumerate(stored_names)}
    result = np.full((*stored.shape[:axis], size, *stored.shape[axis + 1 :]), fill_value, stored.dtype)
    for index, name in enumerate(target_names):
        if name in stored_indices:
            np.moveaxis(result, axis, 0)[index] = stored.take(stored_indices[name], axis)
    return result


class State(Struct):
    """The base class of every model. Its operations apply recursively to nested states.

    A field with a leading underscore is a scratch buffer or a reference to another object's state. It is
    resized, but neither saved nor erased.
    """

    DERIVED: ClassVar[tuple[str, ...]] = ()
    """Further fields that are not saved, since code or settings determine them. Subclasses add to it."""

    NAN_FIELDS: ClassVar[tuple[str, ...]] = ()
    """The arrays in which NaN marks a missing value. `repair_values` skips them."""

    is_active = True
    """False for a state that is activated lazily and has not allocated its rows yet."""

    def reserve(self, user_capacity: int, item_capacity: int) -> None:
        """Grow the per-user and per-item arrays to these capacities, which come from `compute_capacity`."""
        for name, value in self._iter_fields():
            if isinstance(value, State):
                value.reserve(user_capacity, item_capacity)
            elif isinstance(value, PerUserArray | PerItemArray):
                capacity = user_capacity if isinstance(value, PerUserArray) else item_capacity
                if capacity > len(value):
                    setattr(self, name, resize_rows(value, capacity))

    def get_used_row_count(self) -> int:
        """Return the number of rows in use in each `PoolArray` field. A state with pools must override it."""
        raise NotImplementedError

    def grow_pools(self, capacity: int) -> None:
        """Grow each `PoolArray` field to at least `capacity` rows."""
        for name, value in self.iter_saved_fields():
            if isinstance(value, PoolArray) and capacity > len(value):
                setattr(self, name, resize_rows(value[: self.get_used_row_count()], capacity))

    def forget(self, users: np.ndarray) -> None:
        """Erase any data about `users` that is outside per-user arrays and nested states.

        `UserHooks` calls this hook, and then zeroes the users' rows.
        """

    def merge_user(self, user: int, visitor: int) -> None:
        """Merge the data of `visitor`, who is about to be deleted, into `user`. Called by `UserHooks`."""

    def drop_items(self, dropped: np.ndarray) -> None:
        """Erase the items in the mask `dropped`, so that their indices can be reused.

        The items must not be in any user's history.
        """
        for _, value in self._iter_trimmed_fields():
            if isinstance(value, State):
                if value.is_active:
                    value.drop_items(dropped)
                continue
            if isinstance(value, PerItemArray):
                value[dropped] = 0
            if get_index_domain(value) == "items":
                value[dropped[value]] = 0

    def snapshot(self, prefix: str = "") -> dict[str, np.ndarray]:
        """Return views of all saved fields, keyed by `prefix` plus the field's dotted path."""
        arrays: dict[str, np.ndarray] = {}
        for name, value in (*self._iter_saved_scalars(), *self._iter_trimmed_fields()):
            if isinstance(value, State):
                arrays |= value.snapshot(f"{prefix}{name}.")
            else:
                arrays[prefix + name] = np.asarray(value).view(value.dtype.str)
        return arrays

    def restore(self, arrays: Arrays, prefix: str = "") -> None:
        """Load the saved fields from `arrays`, whose keys start with `prefix`.

        Call `reserve` with the snapshot's capacities before, and `validate` after. A field whose value in
        `arrays` is None, as set by a migration, keeps its initial value. Raises `InvalidStateError` if an
        array is missing, or has the wrong dtype or shape.
        """
        for name, value in (*self._iter_saved_scalars(), *self.iter_saved_fields()):
            if arrays.get(prefix + name, value) is None:
                continue
            if isinstance(value, State):
                value.restore(arrays, f"{prefix}{name}.")
                continue
            stored = arrays.get(prefix + name)
            if stored is not None and stored.ndim and isinstance(value, ResizableArray):
                setattr(self, name, value := resize_rows(value[:0], len(stored)))
            elif stored is not None and stored.ndim and isinstance(value, PoolArray):
                row_count = self.get_used_row_count()
                check_range(len(stored) == row_count, f"the length of {prefix}{name}", row_count, len(stored))
                setattr(self, name, value := resize_rows(value[:0], max(len(value), len(stored))))
                value = value[: len(stored)]
            if stored is None or (stored.dtype, stored.shape) != (value.dtype, value.shape):
                actual = "no array" if stored is None else f"{stored.dtype.name} {stored.shape}"
                raise InvalidStateError(
                    f"snapshot array {prefix}{name}: expected {value.dtype.name} {value.shape}, got {actual}"
                )
            value[...] = stored

    def find_discarded_keys(self, arrays: Arrays, prefix: str = "") -> Iterator[str]:
        """After `restore`, yield the keys of `arrays` under `prefix` that it ignored by design."""
        for name, value in self.iter_saved_fields():
            if isinstance(value, State):
                yield from value.find_discarded_keys(arrays, f"{prefix}{name}.")

    def validate(self, user_capacity: int, item_capacity: int) -> None:
        """Raise `InvalidStateError` if a restored value could cause an out-of-bounds access in a kernel.

        This checks integer scalars, and `USER` and `ITEM` arrays against `user_capacity` and `item_capacity`.
        A subclass that stores other indices must extend it.
        """
        class_name = type(self).__name__
        for name, scalar in self._iter_saved_scalars():
            is_valid = scalar.dtype.kind != "i" or abs(scalar.item()) < _MAX_INTEGER
            check_range(is_valid, f"{class_name}.{name}", "a magnitude below 2**62", scalar.item())
        for name, value in self._iter_trimmed_fields():
            if isinstance(value, State):
                value.validate(user_capacity, item_capacity)
            elif domain := get_index_domain(value):
                # The last row is never assigned.
                limit = (user_capacity if domain == "users" else item_capacity) - 1
                max_index = value.max(initial=0)
                check_range(max_index < limit, f"{class_name}.{name}", f"indices below {limit}", max_index)

    def repair_values(self, prefix: str = "") -> list[str]:
        """After `restore`, replace each NaN or infinity by 0. Return the keys, under `prefix`, that changed.

        A subclass for which 0 is invalid, or whose other values depend on the lost ones, must extend it.
        """
        repaired_keys = []
        for name, value in (*self._iter_saved_scalars(), *self._iter_trimmed_fields()):
            if isinstance(value, State):
                repaired_keys += value.repair_values(f"{prefix}{name}.")
            elif name not in self.NAN_FIELDS and not is_finite(value):
                value[~np.isfinite(value)] = 0
                repaired_keys.append(prefix + name)
        return repaired_keys

    def _iter_fields(self) -> Iterator[tuple[str, Any]]:
        return ((name, vars(self)[name]) for name in self._fields if name not in self._scalars)

    def iter_saved_fields(self) -> Iterator[tuple[str, Any]]:
        """Yield the name and value of each array and nested state that is saved in snapshots."""
        derived = _get_derived_fields(type(self))  # type: ignore[arg-type]
        return (field for field in self._iter_fields() if field[0][0] != "_" and field[0] not in derived)

    def _iter_trimmed_fields(self) -> Iterator[tuple[str, Any]]:
        """Yield as `iter_saved_fields`, with each pool trimmed to its used rows."""
        for name, value in self.iter_saved_fields():
            yield name, value[: self.get_used_row_count()] if isinstance(value, PoolArray) else value

    def _iter_saved_scalars(self) -> Iterator[tuple[str, np.ndarray]]:
        derived = _get_derived_fields(type(self))  # type: ignore[arg-type]
        return (field for field in self._scalars.items() if field[0][0] != "_" and field[0] not in derived)


class ScratchState(State):
    """A state of scratch buffers. It is resized like any other, but none of its fields is saved."""

    def iter_saved_fields(self) -> Iterator[tuple[str, Any]]:
        return iter(())

    def _iter_saved_scalars(self) -> Iterator[tuple[str, np.ndarray]]:
        return iter(())


@cache
def _get_derived_fields(cls: type) -> frozenset[str]:
    return frozenset(name for base in cls.__mro__ for name in vars(base).get("DERIVED", ()))
