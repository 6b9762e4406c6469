"""Joining, deduplication and reassembly of inbox records."""

from hypothesis import given
from hypothesis import strategies as st

from ripieno.kafka.client import clients
from ripieno.kafka.intake import log
from ripieno.kafka.intake.log import Envelope, IntakeState
from ripieno.kafka.stage.join import BlockJoiner

SENDERS = [("clusterer", 0), ("nodes", 0), ("nodes", 1)]
BLOCK_COUNT = 6


@st.composite
def inbox_records(draw):
    """Draw randomly interleaved sender records, in which a sender sometimes replays earlier blocks."""
    rng, next_blocks, records = draw(st.randoms(use_true_random=True)), dict.fromkeys(SENDERS, 0), []
    while pending_senders := [sender for sender in SENDERS if next_blocks[sender] < BLOCK_COUNT]:
        sender = rng.choice(pending_senders)
        records.append(
            (Envelope(next_blocks[sender], role=sender[0], instance=sender[1]), (sender, next_blocks[sender]))
        )
        next_blocks[sender] = (
            rng.randint(0, next_blocks[sender]) if rng.random() < 0.1 else next_blocks[sender] + 1
        )
    return records


def join_records(joiner, records):
    joined = []
    for envelope, block in records[joiner.next_offset :]:
        joiner.add_record(envelope, block)
        joined += iter(joiner.pop_block, None)
    return joined


@given(inbox_records())
def test_each_block_is_joined_once_in_sender_order(records):
    joined = join_records(BlockJoiner(SENDERS), records)
    assert [joined_block.blocks for joined_block in joined] == [
        [(sender, block_number) for sender in SENDERS] for block_number in range(BLOCK_COUNT)
    ]


@given(inbox_records(), st.integers(0, BLOCK_COUNT - 1))
def test_join_resumes_from_any_barrier(records, barrier):
    joined = join_records(BlockJoiner(SENDERS), records)
    assert (
        join_records(BlockJoiner(SENDERS, barrier, joined[barrier].resume_offset), records)
        == joined[barrier + 1 :]
    )


def test_blocks_at_unexpected_offsets_are_ignored():
    def make_record(block_number, expected_offset, block):
        return Envelope(block_number, role="intake", intake=IntakeState(expected_offset, {})), block

    records = [
        make_record(0, 0, "a"),
        make_record(1, 1, "late"),
        make_record(1, 1, "b"),
        make_record(2, 2, "b"),
        make_record(2, 4, "resent"),
    ]
    assert [joined_block.blocks for joined_block in join_records(BlockJoiner([("intake", 0)]), records)] == [
        ["a"],
        ["late"],
        ["resent"],
    ]


def test_oversized_block_is_fragmented_and_reassembled(make_deployment):
    """The sender crashes after two fragments, and its replacement resends the block with different bytes."""
    original_block, resent_block = (bytes([fill]) * 2 * clients.MAX_MESSAGE_BYTES + b"end" for fill in (1, 2))
    envelope, joiner = Envelope(0, role="nodes"), BlockJoiner([("nodes", 0)])
    with make_deployment() as deployment:
        sender, inbox = clients.Sender(deployment.settings), deployment.names.add_prefix("ranker-inbox")
        for key, value in log.encode_records(envelope, original_block)[:2] + log.encode_records(
            envelope, resent_block
        ):
            sender.send(inbox, key, value)
        sender.flush()
        joined = join_records(
            joiner,
            [(log.decode_envelope(record.key()), record.value()) for record in deployment.read_topic(inbox)],
        )
    assert [joined_block.blocks for joined_block in joined] == [[resent_block]]
