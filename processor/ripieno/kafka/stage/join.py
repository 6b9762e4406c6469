"""Joining of the blocks from all upstream instances (senders) in an inbox, by block number."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ripieno.kafka.intake.log import Envelope
from ripieno.pipeline.topology import INTAKE, Role

SenderId = tuple[str, int]


def list_senders(role: Role, roles: Sequence[Role]) -> list[SenderId]:
    """Return the (role name, instance) of every upstream instance of `role`, in join order."""
    instance_counts = {INTAKE: 1} | {other_role.name: other_role.instance_count for other_role in roles}
    return [(name, instance) for name in role.upstream_roles for instance in range(instance_counts[name])]


class JoinedBlock(NamedTuple):
    """The encoded blocks of all senders for one block number."""

    envelope: Envelope
    blocks: list[bytes]
    """One per sender, in sender order."""
    resume_offset: int
    """Inbox offset at or before the first record of every later block."""


@dataclass
class _PendingBlock:
    """The records received so far for one block number. `offset` is that of the first record."""

    offset: int
    envelope: Envelope
    blocks: dict[SenderId, bytes] = field(default_factory=dict)
    fragments: dict[tuple[SenderId, int], dict[int, bytes]] = field(default_factory=dict)

    def add_record(self, envelope: Envelope, value: bytes) -> None:
        sender = envelope.role, envelope.instance
        if fragment := envelope.fragment:
            payloads = self.fragments.setdefault((sender, fragment.checksum), {})
            payloads[fragment.index] = value
            if len(payloads) < fragment.count:
                return
            value = b"".join(payloads[index] for index in range(fragment.count))
        self.blocks.setdefault(sender, value)


class BlockJoiner:
    """Reassembles, deduplicates and joins the records of one inbox partition.

    A sender resends blocks after recovery, and the first complete copy is used. Blocks numbered up to
    `last_block` are ignored.
    """

    def __init__(self, senders: Sequence[SenderId], last_block: int = -1, next_offset: int = 0) -> None:
        self._senders = senders
        self._last_block = last_block
        self.next_offset = next_offset
        """Inbox offset of the next record to add."""
        self._pending_blocks: dict[int, _PendingBlock] = {}

    def add_record(self, envelope: Envelope, value: bytes) -> None:
        """Add the record at `next_offset`. Records of joined blocks and of fenced log writers are dropped."""
        if envelope.block_number > self._last_block and envelope.is_valid_at(self.next_offset):
            pending_block = self._pending_blocks.setdefault(
                envelope.block_number, _PendingBlock(self.next_offset, envelope)
            )
            pending_block.add_record(envelope, value)
        self.next_offset += 1

    def pop_block(self) -> JoinedBlock | None:
        """Remove and return the next block, or return None if any sender's copy is still incomplete."""
        pending_block = self._pending_blocks.get(self._last_block + 1)
        if pending_block is None or len(pending_block.blocks) < len(self._senders):
            return None
        self._last_block += 1
        del self._pending_blocks[self._last_block]
        resume_offset = min(
            (later_block.offset for later_block in self._pending_blocks.values()), default=self.next_offset
        )
        return JoinedBlock(
            pending_block.envelope, [pending_block.blocks[sender] for sender in self._senders], resume_offset
        )
