"""Deduplication of redelivered events, within a sliding window."""

from msgspec import Struct, msgpack
from xxhash import xxh3_64_intdigest

from ripieno.pipeline.blocks.entries import EventBatch, Impression
from ripieno_common.protocol.limits import normalize_event_type

WINDOW_SIZE = 1_000_000
"""Number of most recent distinct events with an id that are retained."""

_encode = msgpack.Encoder().encode


class Deduplicator(Struct, dict=True, forbid_unknown_fields=True):
    """Ring buffer of the 64-bit hashes of the last `WINDOW_SIZE` distinct events that have an id.

    A hash covers the id and the content, since the lines of an order or the rows of two tables can share an
    id. It omits the time, which a producer or a broker may assign anew to a redelivery.
    """

    ring_buffer: list[int] = []
    write_index: int = 0

    def __post_init__(self) -> None:
        self.seen_digests = set(self.ring_buffer)

    def find_duplicates(self, batch: EventBatch) -> list[bool]:
        """Record the events of `batch`, and return for each whether it is a duplicate."""
        columns = batch.id, batch.user, batch.item, batch.type, batch.value.tolist(), batch.impression
        return [row[0] is not None and not self._add_if_new(*row) for row in zip(*columns, strict=True)]

    def _add_if_new(
        self,
        event_id: str,
        user: str,
        item: str,
        event_type: str | None,
        value: float,
        impression: Impression | None,
    ) -> bool:
        # Digests are stored: changing their input makes the redeliveries of stored events undetectable.
        content = (
            (item, event_type and normalize_event_type(event_type), value)
            if impression is None
            else (impression.items, impression.placement, impression.variant)
        )
        digest = xxh3_64_intdigest(_encode((event_id, user, content)))
        # Formats 1 and 2 stored the hash of the id alone.
        if digest in self.seen_digests or xxh3_64_intdigest(event_id.encode()) in self.seen_digests:
            return False
        self.seen_digests.add(digest)
        if len(self.ring_buffer) < WINDOW_SIZE:
            self.ring_buffer.append(digest)
        else:
            self.seen_digests.remove(self.ring_buffer[self.write_index])
            self.ring_buffer[self.write_index] = digest
            self.write_index = (self.write_index + 1) % WINDOW_SIZE
        return True
