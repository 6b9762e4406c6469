"""A bounded set of names from the input, in which frequent names displace rare ones."""

from typing import ClassVar

from msgspec import Struct
from xxhash import xxh3_64_intdigest

_MAX_CANDIDATES = 1024
_REJECTIONS_PER_HALVING = 10_000
_MIN_HALVED_COUNT = 8
"""Halving stops at this count, so that a name that occurs once never displaces a recurring one."""


class NameTable(Struct, forbid_unknown_fields=True):
    """At most `CAPACITY` names, with admission by frequency, as in TinyLFU (Einziger et al. 2017).

    In a full table, a name replaces the least frequent one, of count n, once its own count reaches 2n - 1.
    The margin keeps equally frequent names from replacing each other. Counts decay only while names are
    rejected, so that an unused name is eventually replaced however frequent it was.
    """

    CAPACITY: ClassVar[int]

    counts: dict[str, int] = {}
    """The count of each name in the table, in order of admission. The earliest is evicted on a tie."""
    candidate_counts: dict[int, int] = {}
    """The counts of rejected and evicted names by hash, in LRU order."""
    rejection_count: int = 0
    """Rejections since the counts were last halved."""

    def __contains__(self, name: str) -> bool:
        return name in self.counts

    def record_name(self, name: str) -> str | None:
        """Count one occurrence of `name`, and admit it if possible. Return the name it evicted, if any."""
        counts = self.counts
        if name in counts:
            counts[name] += 1
            return None
        count = self.candidate_counts.pop(_hash_name(name), 0) + 1
        if len(counts) < self.CAPACITY:
            counts[name] = count
            return None
        rarest_name = min(counts, key=counts.__getitem__)
        if count >= 2 * counts[rarest_name] - 1:
            self._store_candidate(rarest_name, counts.pop(rarest_name))
            counts[name] = count
            return rarest_name
        self._store_candidate(name, count)
        self.rejection_count += 1
        if self.rejection_count >= _REJECTIONS_PER_HALVING:
            self._halve_counts()
        return None

    def remove_name(self, name: str) -> None:
        """Remove `name`, which must be in the table, and discard its count."""
        del self.counts[name]

    def _store_candidate(self, name: str, count: int) -> None:
        self.candidate_counts[_hash_name(name)] = count
        if len(self.candidate_counts) > _MAX_CANDIDATES:
            del self.candidate_counts[next(iter(self.candidate_counts))]

    def _halve_counts(self) -> None:
        self.rejection_count = 0
        self.counts = {name: _halve_count(count) for name, count in self.counts.items()}
        self.candidate_counts = {key: _halve_count(count) for key, count in self.candidate_counts.items()}


def _halve_count(count: int) -> int:
    return max(count // 2, min(count, _MIN_HALVED_COUNT))


def _hash_name(name: str) -> int:
    return xxh3_64_intdigest(name.encode())
