"""The file format of a stack: a zip archive with a format version and typed MessagePack.

Loading executes no code. The prediction kernels check array bounds, since their indices can come from an
untrusted file.
"""

import io
import zipfile
import zlib
from pathlib import Path

import msgspec
import numpy as np

from ripieno.errors import UserError
from ripieno.research.memory import require_memory
from ripieno.research.ratings.stack import RatingStack
from ripieno_common.files import atomic_write

FORMAT_VERSION = 1
VERSION_ENTRY = "ripieno-stack-format"
STACK_ENTRY = "stack.msgpack"
LOAD_MEMORY_FACTOR = 3
"""Estimated peak memory of loading, as a multiple of the uncompressed file size."""


def save_stack(stack: RatingStack, path: Path) -> None:
    """Write `stack` to `path` atomically."""
    with atomic_write(path) as temporary_path, zipfile.ZipFile(temporary_path, "w") as archive:
        archive.writestr(VERSION_ENTRY, str(FORMAT_VERSION))
        archive.writestr(STACK_ENTRY, msgspec.msgpack.encode(stack, enc_hook=_encode_array))


def load_stack(path: Path) -> RatingStack:
    """Load the stack at `path`. Raise `UserError` if it is corrupt, too new or too large for memory."""
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(entry.file_size for entry in archive.infolist())
            require_memory(LOAD_MEMORY_FACTOR * size, str(path), "Load it on a machine with more memory.")
            if (version := int(archive.read(VERSION_ENTRY))) > FORMAT_VERSION:
                raise UserError(
                    f"{path} has format {version}, and this release reads {FORMAT_VERSION}. Upgrade Ripieno."
                )
            return msgspec.msgpack.decode(archive.read(STACK_ENTRY), type=RatingStack, dec_hook=_decode_array)
    except UserError:
        raise
    except (zipfile.BadZipFile, zlib.error, KeyError, ValueError, EOFError, msgspec.DecodeError):
        raise UserError(f"{path} is not a stack saved by 'ripieno stack --save', or it is corrupt.") from None


def _encode_array(array: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, array, allow_pickle=False)
    return buffer.getvalue()


def _decode_array(_: type, encoded: bytes) -> np.ndarray:
    return np.load(io.BytesIO(encoded), allow_pickle=False)
