"""Bidirectional mapping between string ids and row indices."""

from collections.abc import Iterable

import numpy as np
from msgspec import Struct, field
from xxhash import xxh3_64_intdigest

EMPTY_ID = ""


class Vocabulary(Struct, dict=True, forbid_unknown_fields=True):
    """Maps names to rows through `rows`, and back through `names`.

    Row 0 is reserved; free rows are reused.
    """

    names: list[str] = field(default_factory=lambda: [EMPTY_ID])
    free_rows: list[int] = []
    dropped_hashes: dict[int, None] = {}
    """Hashes of the names that were dropped and have not been restored since."""

    def __post_init__(self) -> None:
        self.rows = {name: row for row, name in enumerate(self.names) if name}

    def fits_capacity(self, capacity: int) -> bool:
        """Return whether row 0 and the free list are valid, and the row count is below `capacity`."""
        is_free_list_valid = all(0 < row < len(self.names) and not self.names[row] for row in self.free_rows)
        return is_free_list_valid and self.names[:1] == [EMPTY_ID] and len(self.names) < capacity

    def add_names(self, names: Iterable[str]) -> dict[str, int]:
        """Assign a row to each unknown name in `names`, in order, and return the new assignments."""
        rows, new_rows = self.rows, {}
        for name in names:
            if name not in rows:
                new_rows[name] = row = self.free_rows.pop() if self.free_rows else len(self.names)
                self.assign_row(name, row)
        return new_rows

    def get_rows(self, names: list[str]) -> np.ndarray:
        """Return the rows of `names` as a uint32 array. Raise `KeyError` for an unknown name."""
        return np.fromiter(map(self.rows.__getitem__, names), np.uint32, len(names))

    def get_known_rows(self, names: Iterable[str]) -> list[int]:
        """Return the rows of `names`, skipping unknown names."""
        return [self.rows[name] for name in names if name in self.rows]

    def assign_row(self, name: str, row: int) -> None:
        """Map `name` to `row`, which is an existing row or the next one to append."""
        self.names[row : row + 1] = (name,)
        self.rows[name] = row

    def release_row(self, row: int) -> str:
        """Unmap `row` and return its name, without adding the row to the free list."""
        name, self.names[row] = self.names[row], EMPTY_ID
        del self.rows[name]
        return name

    def drop_rows(self, rows: list[int]) -> None:
        """Unmap `rows`, add them to the free list, and record their names as dropped."""
        self.free_rows += rows
        self.dropped_hashes |= dict.fromkeys(_hash_name(self.release_row(row)) for row in rows)

    def is_dropped(self, name: str) -> bool:
        return _hash_name(name) in self.dropped_hashes

    def restore_dropped(self, names: Iterable[str]) -> list[str]:
        """Clear the dropped mark of the re-added `names`, and return those that had it."""
        restored = list(filter(self.is_dropped, names)) if self.dropped_hashes else []
        for name in restored:
            del self.dropped_hashes[_hash_name(name)]
        return restored


def _hash_name(name: str) -> int:
    return xxh3_64_intdigest(name.encode())
