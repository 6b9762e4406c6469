"""Format and header detection for any supported source. Text is not cast, so that ids stay exact."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

import fastexcel
import polars as pl
import xxhash

from ripieno_common.errors import SourceError, quote_value
from ripieno_common.options import LogOptions
from ripieno_common.tabular import columns
from ripieno_producers.reading.formats import delimited, json_lines, source_files
from ripieno_producers.reading.formats.field_paths import escape_column_name, flatten_structs

MAX_HEADER_SEARCH_ROWS = 50
"""The header is searched in twice this many leading rows, which allows for blank rows."""

CODE_FENCE = "```"
PARQUET_MAGIC = b"PAR1"
WORKBOOK_MAGICS = (source_files.ZIP_MAGIC, b"\xd0\xcf\x11\xe0")
MOVIELENS_MOVIE_PATTERN = re.compile(rb"\d+::[^\n]*\(\d{4}\)::|\d+\|[^\n]*(\|[01]){19}\r?\n")
"""Matches the first line of movies.dat or u.item, which are encoded in Latin-1."""
UNSUPPORTED_SIGNATURES = {
    rb"\W{0,3}version https://git-lfs": "a Git LFS pointer. Fetch the data with `git lfs pull`",
    rb"(?i)\s*<(!doctype|html|\?xml)": "a web page or XML, not a table. Download the raw file",
    rb"(?s).{257}ustar(\x0000|  \x00)|7z\xbc\xaf|Rar!\x1a": "an archive. Extract it, and pass the log file",
    rb"Obj\x01|ARROW1\x00|SQLite format 3\x00": "Avro, Arrow or SQLite. Export it as Parquet or CSV",
}
"""Signatures of unsupported formats that are often passed by mistake, with a description and a remedy."""
HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


@dataclass(frozen=True)
class Table:
    """A data frame read from a source, with metadata for role inference."""

    frame: pl.DataFrame
    has_header: bool = True
    """If false, the columns are named by 1-based position."""
    origin: str | None = None
    """Digest of the files' decompressed content, or None for an in-memory frame."""
    is_sparse: bool = False
    """Whether the format omits columns that have no values, as JSON does."""
    partition_columns: frozenset[str] = frozenset()
    """The columns that come from Hive partition directory names."""


@contextmanager
def translate_source_errors(source: source_files.Source) -> Iterator[None]:
    """Re-raise I/O and parsing errors in the block as a `SourceError` prefixed with the name of `source`."""
    name = source_files.format_source_name(source)
    try:
        yield
    except SourceError as error:
        raise SourceError(f"{name}: {error}") from None
    except OSError as error:
        raise SourceError(f"{name}: {error.strerror or error}.") from None
    except (
        csv.Error,
        pl.exceptions.PolarsError,
        pl.exceptions.PanicException,
        fastexcel.FastExcelError,
    ) as error:
        cause = quote_value(str(error).partition("\n")[0], 200)
        raise SourceError(f"{name}: The file is corrupt, or has an unsupported format: {cause}.") from None


def read_table(source: source_files.Source, options: LogOptions) -> Table:
    """Read all files of `source` with `options`, and concatenate them into one table.

    The format is detected from the content, never from the file name. Raises `SourceError` if the source is
    empty or too large, or its files have incompatible columns.
    """
    digest, remaining_bytes = xxhash.xxh3_128(), source_files.MAX_BYTES
    tables: dict[Path, Table] = {}
    partitions = []
    for path, partition in source_files.resolve_source_files(source):
        is_whole_source = path == Path(source_files.format_source_name(source))
        with nullcontext() if is_whole_source else translate_source_errors(path):
            data = source_files.read_decompressed(path, remaining_bytes)
            digest.update(data)
            remaining_bytes -= len(data)
            if data and not data.isspace():
                table = _parse_table(data, options)
                tables[path] = _align_columns(table, *next(iter(tables.items()))) if tables else table
                partitions.append(partition)
    if not tables:
        raise SourceError("The source is empty.")
    first_table, frames = next(iter(tables.values())), [table.frame for table in tables.values()]
    file_columns = {name for frame in frames for name in frame.columns}
    if len(frames) > 1 or Path(source_files.format_source_name(source)) not in tables:
        frames = list(map(_add_partition_columns, frames, partitions))
        delimited.check_table_size(
            sum(map(len, frames)), len({name for frame in frames for name in frame.columns})
        )
    combined_frame = pl.concat(frames, how="diagonal_relaxed")
    return replace(
        first_table,
        frame=combined_frame,
        origin=digest.hexdigest(),
        partition_columns=frozenset(combined_frame.columns) - file_columns,
    )


def _align_columns(table: Table, first_path: Path, first_table: Table) -> Table:
    """Return `table` with column names compatible with `first_table`, or raise `SourceError`.

    A later file may have more or fewer columns, or no header, as in the output of `split`.
    """
    names, expected = table.frame.columns, first_table.frame.columns
    if first_table.has_header and not table.has_header and names[-1:] == [str(len(expected))]:
        return Table(table.frame.rename({name: expected[int(name) - 1] for name in names}))
    shared_count = len(set(names) & set(expected))
    if not table.has_header:
        is_compatible = not first_table.has_header and names[-1:] == expected[-1:]
    else:
        is_compatible = shared_count > 1 and (
            table.is_sparse or shared_count == min(len(names), len(expected))
        )
    if not is_compatible and names != expected:
        raise SourceError(
            f"The columns are {columns.format_names(names)}, but those of {first_path} are "
            f"{columns.format_names(expected)}. Pass only the parts of one table."
        )
    return table


def _add_partition_columns(frame: pl.DataFrame, partition: dict[str, str]) -> pl.DataFrame:
    return frame.with_columns(
        pl.lit(None if value == HIVE_NULL else value, pl.String).alias(escape_column_name(name))
        for name, value in partition.items()
        if name not in frame.columns
    )


def _parse_table(data: bytes, options: LogOptions) -> Table:
    """Detect the format of the decompressed `data`, and parse it."""
    for signature, description in UNSUPPORTED_SIGNATURES.items():
        if re.match(signature, data):
            raise SourceError(f"The file is {description}.")
    known_names = columns.KNOWN_COLUMN_NAMES | {
        columns.normalize_name(name) for name in options.requested_columns if not name.isdecimal()
    }
    if data.startswith(PARQUET_MAGIC):
        scan = pl.scan_parquet(data)
        delimited.check_table_size(scan.select(pl.len()).collect().item(), len(scan.collect_schema()))
        return Table(flatten_structs(scan.collect()))
    if data.startswith(WORKBOOK_MAGICS):
        return _apply_header(_read_sheet(data, options.sheet, known_names), known_names, options.header)
    text = _decode_text(
        data, options.encoding or ("latin-1" if MOVIELENS_MOVIE_PATTERN.match(data) else "utf-8")
    )
    if json_lines.JSON_START_PATTERN.match(text):
        return Table(flatten_structs(json_lines.read_objects(text)), is_sparse=True)
    return _apply_header(delimited.read_grid(text), known_names, options.header)


def _decode_text(data: bytes, encoding: str) -> str:
    """Decode `data` with `encoding`, and remove any byte-order mark and enclosing Markdown code fence."""
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding).read().removeprefix("\ufeff")
    except LookupError:
        raise SourceError(f"--encoding: {quote_value(encoding)} is not a known encoding.") from None
    except UnicodeError:
        raise SourceError(
            f"The file is not {encoding} text. "
            "Pass its encoding, as in --encoding cp1252 or --encoding utf-16."
        ) from None
    if text.startswith(CODE_FENCE):
        text = text.partition("\n")[2].rstrip().removesuffix(CODE_FENCE)
    if text[1:6:2] == "\0\0\0":
        raise SourceError(f"The file is not {encoding} text. Try --encoding utf-16-le.")
    if not text or text.isspace():
        raise SourceError("The source is empty.")
    return text


def _read_sheet(data: bytes, sheet_name: str | None, known_names: Collection[str]) -> pl.DataFrame:
    """Return the cells of the sheet `sheet_name` as strings, or by default of the only sheet with a table."""
    workbook = fastexcel.read_excel(data)
    names = workbook.sheet_names
    if sheet_name is not None and len(names) > 1:
        if (name := columns.find_column(names, sheet_name)) is None:
            raise SourceError(
                f"--sheet: there is no sheet {quote_value(sheet_name)}. "
                f"The sheets are {columns.format_names(names)}."
            )
        names = [name]
    grids = {name: workbook.load_sheet(name, header_row=None, dtypes="string").to_polars() for name in names}
    grids = {name: grid for name, grid in grids.items() if len(grid)}
    if not grids:
        raise SourceError("The source is empty.")
    header_scores = {
        name: max(_count_known_names(row, known_names) for row in _get_leading_rows(grid).values())
        for name, grid in grids.items()
    }
    candidate_sheets = [name for name, score in header_scores.items() if score > 1] or list(grids)
    if len(candidate_sheets) > 1:
        raise SourceError(
            f"The table could be on any of {columns.format_names(candidate_sheets)}. Choose with --sheet."
        )
    return grids[candidate_sheets[0]]


def _get_leading_rows(grid: pl.DataFrame) -> dict[int, list[str]]:
    """Return the non-blank leading rows of `grid` by row index, with cells stripped."""
    head = grid.head(MAX_HEADER_SEARCH_ROWS * 2).rows()
    rows = {row_index: [(cell or "").strip() for cell in row] for row_index, row in enumerate(head)}
    return {row_index: row for row_index, row in rows.items() if any(row)} or {0: [""] * grid.width}


def _count_known_names(row: list[str], known_names: Collection[str]) -> int:
    return len(
        {normalized_name for cell in row if (normalized_name := columns.normalize_name(cell)) in known_names}
    )


def _apply_header(grid: pl.DataFrame, known_names: Collection[str], has_header: bool | None) -> Table:
    """Drop any title rows of `grid`, and name its columns. A `has_header` of None means infer."""
    rows = _get_leading_rows(grid)
    text_row_indices = [
        row_index for row_index, row in rows.items() if not all(map(_is_numeric, filter(None, row)))
    ]
    start = max(
        text_row_indices or rows, key=lambda row_index: _count_known_names(rows[row_index], known_names)
    )
    if (
        has_header is False
        or _count_known_names(rows[start], known_names) < 2
        or any(map(_is_numeric, rows[start][:3]))
    ):
        cell_counts = {row_index: sum(map(bool, row)) for row_index, row in rows.items()}
        modal_count = Counter(cell_counts.values()).most_common(1)[0][0]
        start = next(
            row_index
            for row_index, count in cell_counts.items()
            if count >= min(modal_count, max(2, modal_count - 1))
        )
    if has_header is None:
        has_header = _is_header(
            rows[start], [row for row_index, row in rows.items() if row_index > start], known_names
        )

    body = delimited.reject_overflow(grid[start + has_header :])
    header_cells = rows[start] if has_header else [""] * body.width
    names: dict[str, str] = {}
    for position, (column, header_cell) in enumerate(zip(body.columns, header_cells, strict=False), 1):
        if header_cell or body[column].null_count() < len(body):
            name = f"{header_cell} ({position})" if header_cell in names else header_cell or str(position)
            names[escape_column_name(name)] = column
    return Table(
        body.select(
            pl.nth(body.columns.index(old_name)).alias(new_name) for new_name, old_name in names.items()
        ),
        has_header,
    )


def _is_numeric(cell: str) -> bool:
    return cell.lstrip("-+")[:1].isdecimal()


def _is_header(first_row: list[str], data_rows: list[list[str]], known_names: Collection[str]) -> bool:
    """Return whether `first_row` is a header: it has `known_names`, or differs in type from `data_rows`."""
    if _count_known_names(first_row, known_names) > 1 and not any(map(_is_numeric, first_row[:3])):
        return True
    numeric_flags, has_repeats = [], False
    for position, cell in enumerate(first_row):
        if cell and (cells := [row[position] for row in data_rows if row[position]]):
            has_repeats |= cell in cells
            if all(map(_is_numeric, cells)):
                numeric_flags.append(_is_numeric(cell))
    if numeric_flags:
        return not any(numeric_flags)
    return not has_repeats and (
        _count_known_names(first_row, known_names) > 0 or not re.search(r"\d", "".join(first_row))
    )
