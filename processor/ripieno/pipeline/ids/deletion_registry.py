"""Erasure cutoffs per deleted user, which prevent their earlier data from being learned again."""

from hashlib import blake2b

from msgspec import Struct

_NO_DELETION = 0, 0


def hash_user_id(user_id: str) -> str:
    """Return a 128-bit hex digest of `user_id`, to store where the id itself must not be retained."""
    return blake2b(user_id.encode(), digest_size=16).hexdigest()


class DeletionRegistry(Struct, forbid_unknown_fields=True):
    """Exclusive cutoffs, in Unix ms, before which a deleted user's records and events are skipped."""

    cutoffs: dict[str, tuple[int, int]] = {}
    """By user hash: (record timestamp cutoff, event timestamp cutoff), as in `ErasureRecord`."""
    max_event_cutoff_ms: int = 0
    """Maximum event cutoff over all users. Later events need no hash lookup."""

    def record_deletion(self, user_hash: str, record_cutoff_ms: int, event_cutoff_ms: int) -> tuple[int, int]:
        """Advance the cutoffs of `user_hash` to at least the given ones, and return the resulting pair."""
        previous = self.cutoffs.get(user_hash, _NO_DELETION)
        self.cutoffs[user_hash] = max(record_cutoff_ms, previous[0]), max(event_cutoff_ms, previous[1])
        self.max_event_cutoff_ms = max(self.max_event_cutoff_ms, event_cutoff_ms)
        return self.cutoffs[user_hash]

    def has_deletion_since(self, user_hash: str, record_cutoff_ms: int) -> bool:
        """Return whether `user_hash` has a record cutoff of at least `record_cutoff_ms`."""
        return user_hash in self.cutoffs and self.cutoffs[user_hash][0] >= record_cutoff_ms

    def is_record_deleted(self, user_id: str, time_ms: int) -> bool:
        """Return whether the record timestamp `time_ms` is before the record cutoff of `user_id`."""
        return time_ms < self.cutoffs.get(hash_user_id(user_id), _NO_DELETION)[0]

    def is_event_deleted(self, user_id: str, time_ms: int) -> bool:
        """Return whether the event timestamp `time_ms` is before the event cutoff of `user_id`."""
        return (
            time_ms < self.max_event_cutoff_ms
            and time_ms < self.cutoffs.get(hash_user_id(user_id), _NO_DELETION)[1]
        )
