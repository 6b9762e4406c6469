"""Blocks, the unit of transfer between stages, and their serialization."""

import msgspec
import numpy as np

from ripieno.models.event import EVENT_DTYPE
from ripieno.models.records import TEST_DTYPE
from ripieno.pipeline import formats
from ripieno.pipeline.blocks.entries import Change, EventBatch
from ripieno.pipeline.blocks.parts import DerivedPart

MAX_ENTRIES = 1024
"""The maximum entry count of a log block, so that a node's votes for it fit in one Kafka message."""

MAX_INPUT_BYTES = 400_000
"""The maximum input size of a log block, so that it too fits in one Kafka message."""

_DTYPES = *map(np.dtype, ("?", "u1", "<u2", "<u4", "<u8", "<i8", "<f4", "<f8")), EVENT_DTYPE, TEST_DTYPE
"""An array's dtype is serialized as its index in this tuple, so the order is part of the block format."""


class Block(msgspec.Struct, array_like=True):
    """A contiguous segment of the log, or one stage's output for it. Both have the same `number`, from 0."""

    number: int
    parts: list[EventBatch | Change | DerivedPart]


def encode_block(block: Block) -> bytes:
    """Serialize `block` as a format version byte followed by MessagePack."""
    return bytes([formats.BLOCKS]) + _encoder.encode(block)


def decode_block(data: bytes) -> Block:
    """Deserialize `data` from `encode_block`, migrating it first if it has an older format version."""
    return _decoder.decode(formats.upgrade_block(memoryview(data)[1:], data[0]))


def _encode_array(array: np.ndarray) -> tuple[int, tuple[int, ...], memoryview]:
    return _DTYPES.index(array.dtype), array.shape, array.ravel().view(np.uint8).data


def _decode_array(_: type, encoded: tuple[int, list[int], bytes]) -> np.ndarray:
    dtype_index, shape, data = encoded
    return np.frombuffer(bytearray(data), _DTYPES[dtype_index]).reshape(shape)


_encoder = msgspec.msgpack.Encoder(enc_hook=_encode_array)
_decoder = msgspec.msgpack.Decoder(Block, dec_hook=_decode_array)
