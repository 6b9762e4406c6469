"""Resolution of a source to file paths, and size-limited reading and decompression."""

import glob
import io
import os
import re
import sys
import zipfile
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path, PurePath
from typing import IO, NamedTuple
from urllib.parse import unquote

from xopen import xopen

from ripieno_common.errors import SourceError, quote_value
from ripieno_common.tabular import columns

Source = str | Path | Sequence[str | Path]
"""A file, a directory, a glob such as `logs/*.csv`, `-` for standard input, or a sequence of these."""

STANDARD_INPUT = Path("-")
MAX_BYTES = 4 << 30
"""Maximum total size of a source after decompression."""
MAX_EXPANSION_RATIO = 500
EXPANSION_CHECK_MIN_BYTES = 128 << 20
"""`MAX_EXPANSION_RATIO` applies only above this decompressed size."""
CHUNK_BYTES = 1 << 24
ZIP_MAGIC = b"PK\x03\x04"
WORKBOOK_MEMBERS = {"[Content_Types].xml", "mimetype"}
"""Zip members that identify an xlsx or OpenDocument workbook."""
MAX_DISPLAYED_FILES = 3


class SourceFile(NamedTuple):
    """One file of a source."""

    path: Path
    partition: dict[str, str]
    """Hive partition values by column, from directory names such as `date=2024-01-31/`."""


def format_source_name(source: Source) -> str:
    """Return the name of `source` for messages, abbreviated if it lists many files."""
    names = _list_source_names(source)
    return (
        ", ".join(names) if len(names) <= MAX_DISPLAYED_FILES else f"{names[0]} and {len(names) - 1:,} more"
    )


def resolve_source_files(source: Source) -> list[SourceFile]:
    """Expand `source` to distinct files, in the given order, and in natural order within a directory or glob.

    Raises `SourceError` if there are none.
    """
    source_files: dict[str, SourceFile] = {}
    for name in _list_source_names(source):
        path = Path(name).expanduser()
        matches = [] if path.exists() else list(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
        for match in sorted(matches, key=_make_natural_sort_key) or [path]:
            for file in _list_data_files(match) if match.is_dir() else [match]:
                pairs = (directory.partition("=") for directory in file.parent.parts)
                partition = {key: unquote(value) for key, _, value in pairs if key and value}
                source_files.setdefault(os.path.realpath(file), SourceFile(file, partition))
    if not source_files:
        raise SourceError("The source contains no data files.")
    return list(source_files.values())


def read_decompressed(path: Path, max_bytes: int) -> bytes:
    """Return the content of `path`, decompressed and extracted from a single-file zip archive.

    `max_bytes` is the remainder of the `MAX_BYTES` budget. Raises `SourceError` if the content is corrupt, or
    exceeds `max_bytes` or `MAX_EXPANSION_RATIO`.
    """
    if path != STANDARD_INPUT:
        _check_size(path.stat().st_size, max_bytes)
    with nullcontext(sys.stdin.buffer) if path == STANDARD_INPUT else path.open("rb") as file:
        data = _read_bounded(file, max_bytes)
    try:
        if data.startswith(ZIP_MAGIC):
            data = _extract_zip_member(data, max_bytes)
        compressed_stream = io.BytesIO(data)
        with xopen(compressed_stream, "rb", threads=0) as stream:
            return (
                data if stream is compressed_stream else _read_bounded(stream, max_bytes, compressed_stream)
            )
    except (SourceError, MemoryError):
        raise
    except Exception as error:  # The codecs' exceptions have no common base class.
        raise SourceError(
            f"The file is corrupt, or cannot be decompressed: {quote_value(error, 200)}."
        ) from None


def _list_source_names(source: Source) -> list[str]:
    return [str(source)] if isinstance(source, str | os.PathLike) else list(map(str, source))


def _make_natural_sort_key(path: Path) -> list[str | int]:
    """Return a sort key that orders `part-2` before `part-10`."""
    return [
        int(token) if index % 2 else token for index, token in enumerate(re.split(r"([0-9]+)", str(path)))
    ]


def _is_data_file(relative_path: PurePath) -> bool:
    """Return False for metadata paths such as `_SUCCESS`, `.part-0.crc` and `__MACOSX/`."""
    return not any(name.startswith((".", "_")) and "=" not in name for name in relative_path.parts)


def _list_data_files(directory: Path) -> list[Path]:
    def raise_source_error(error: OSError) -> None:
        raise SourceError(f"{error.filename}: {error.strerror}.")

    files = (
        Path(parent, name)
        for parent, _, names in os.walk(directory, onerror=raise_source_error)
        for name in names
    )
    return sorted(
        (file for file in files if _is_data_file(file.relative_to(directory))), key=_make_natural_sort_key
    )


def _extract_zip_member(data: bytes, max_bytes: int) -> bytes:
    """Return the only data file in the zip archive `data`, or `data` itself if it is a workbook."""
    with zipfile.ZipFile(compressed_stream := io.BytesIO(data)) as archive:
        _check_size(sum(member.file_size for member in archive.infolist()), max_bytes, len(data))
        if WORKBOOK_MEMBERS & set(archive.namelist()):
            return data
        names = [name for name in archive.namelist() if not name.endswith("/")]
        if len(names := list(filter(lambda name: _is_data_file(PurePath(name)), names)) or names) != 1:
            raise SourceError(
                f"The file is a zip archive of {columns.format_names(names)}, expected one data file. "
                "Extract it, and pass the log file."
            )
        with archive.open(names[0]) as member:
            return _read_bounded(member, max_bytes, compressed_stream)


def _read_bounded(stream: IO[bytes], max_bytes: int, compressed_stream: IO[bytes] | None = None) -> bytes:
    data = io.BytesIO()
    while chunk := stream.read(CHUNK_BYTES):
        _check_size(
            data.tell() + len(chunk), max_bytes, compressed_stream.tell() if compressed_stream else None
        )
        data.write(chunk)
    return data.getvalue()


def _check_size(size: int, max_bytes: int, compressed_size: int | None = None) -> None:
    if size > max_bytes:
        raise SourceError(f"The source exceeds the limit of {MAX_BYTES >> 30} GiB. Split it by time.")
    if compressed_size is not None and size > max(
        EXPANSION_CHECK_MIN_BYTES, compressed_size * MAX_EXPANSION_RATIO
    ):
        raise SourceError(
            f"The file decompresses to over {MAX_EXPANSION_RATIO} times its size. "
            "If it is a valid log, decompress it first."
        )
