"""Readers of side data: item metadata and user attributes."""

import re
from collections.abc import Callable
from dataclasses import replace

import polars as pl

from ripieno_common.errors import SourceError, quote_value
from ripieno_common.options import DEFAULT_LOG_OPTIONS, LogOptions
from ripieno_common.protocol import limits, wire
from ripieno_common.tabular import cells, columns, times
from ripieno_producers.reading.formats.delimited import UNIT_SEPARATOR
from ripieno_producers.reading.formats.source_files import Source, format_source_name
from ripieno_producers.reading.formats.tables import read_table, translate_source_errors
from ripieno_producers.reading.log import format_count

ML_100K_GENRES = (
    *("unknown", "Action", "Adventure", "Animation", "Children's", "Comedy", "Crime", "Documentary"),
    *("Drama", "Fantasy", "Film-Noir", "Horror", "Musical", "Mystery", "Romance", "Sci-Fi"),
    *("Thriller", "War", "Western"),
)
ML_100K_METADATA_COLUMN_COUNT = 5
"""Columns of u.item that precede the genre flags."""
EMPTY_CATEGORY_VALUES = ["", "(no genres listed)"]
LIST_LITERAL_PATTERN = r"^\[.*\]$"
NUMERIC_PATTERN = r"^\W*\d[\d.,\W]*$"
CURRENCY_SUFFIX_PATTERN = r"(?:\b| )(USD|EUR|GBP|CHF|CAD|AUD|BRL|INR|JPY|SEK|NOK|DKK|PLN)\s*$"
"""Product feeds write a price as `15.00 USD`."""
CODE_COLUMN_PATTERN = re.compile(r"(?i:zip|postal|code$|phone|occupation|(^|[\W_])id$)|[a-z]I[dD]$")
"""Names of attributes that are categorical even if their values are digits."""

NoteCallback = Callable[[str], None]
"""Called with each report line about the side data."""


def _ignore_note(note: str) -> None:
    pass


def read_items(
    path: Source, options: LogOptions = DEFAULT_LOG_OPTIONS, add_note: NoteCallback = _ignore_note
) -> pl.DataFrame:
    """Read the items at `path` with `options`, passing report lines to `add_note`.

    Returns the columns `item`, `title`, `categories`, `available` and `expires` and, if the file has them,
    `parent`, `embedding` and the struct `attributes`. The last row for an id wins. Raises `SourceError` if
    the file is invalid or an item exceeds a message limit, unless only withdrawn items are affected.
    """
    with translate_source_errors(path):
        table = read_table(path, replace(options, header=None))
        frame = table.frame if table.has_header else _name_item_columns(table.frame)
        frame, id_column = _deduplicate_by_id(frame, "item", options.item_col, path, add_note)
        notes: list[str] = []
        try:
            items = _parse_items(frame, id_column, options, notes.append)
        except SourceError as error:
            if (cleared_frame := _clear_withdrawn_rows(frame, id_column)) is None:
                raise
            notes = [f"Ignored the metadata of the withdrawn items. {error}"]
            items = _parse_items(cleared_frame, id_column, options, notes.append)
        for note in notes:
            add_note(note)
        return items


def _clear_withdrawn_rows(frame: pl.DataFrame, id_column: str) -> pl.DataFrame | None:
    """Return `frame` with only the id and the availability of withdrawn items, or None if there are none."""
    names = columns.find_role_columns(frame.columns, "available")
    if not names or (is_available := _parse_availability(frame[names[0]])).all():
        return None
    return frame.with_columns(
        cells.mask_values(column, ~is_available)
        for column in frame
        if column.name not in (id_column, names[0])
    )


def _parse_items(
    frame: pl.DataFrame, id_column: str, options: LogOptions, add_note: NoteCallback
) -> pl.DataFrame:
    """Parse `frame`, which has one row for each id in `id_column`. See `read_items`."""
    column_by_role = {
        role: frame[names[0]]
        for role in ("title", "parent", "available", "expires")
        if (names := columns.find_role_columns(frame.columns, role))
    }
    if embedding_columns := [
        column for column in frame if columns.normalize_name(column.name) == "embedding"
    ]:
        column_by_role["embedding"] = embedding_columns[0]
    categories = [
        column for column in frame if columns.normalize_name(column.name) in columns.CATEGORY_COLUMN_NAMES
    ]
    column_descriptions = [
        f"{role} from {quote_value(column.name)}" for role, column in column_by_role.items()
    ]
    if categories:
        column_descriptions.append(
            f"categories from {columns.format_names([column.name for column in categories])}"
        )
    else:
        column_descriptions.append("no categories, since no column is named like category, genre or tags")
    attributes = _parse_item_attributes(
        frame.drop(id_column, *(column.name for column in column_by_role.values()), strict=False),
        options,
        add_note,
    )
    if attributes:
        column_descriptions.append(
            f"the attributes {columns.format_names([column.name for column in attributes])}"
        )
    add_note(f"Items have {'; '.join(column_descriptions)}.")
    null_column = pl.repeat(None, len(frame), dtype=pl.String, eager=True)
    title = cells.unescape_html(cells.parse_text(column_by_role.get("title", null_column)))
    items = pl.DataFrame(
        {
            "item": frame[id_column],
            "title": title.str.head(limits.MAX_TEXT_LENGTH),
            "categories": _parse_categories(categories, len(frame)),
            "available": _parse_availability(column_by_role.get("available", null_column)),
            "expires": _parse_expiry(column_by_role.get("expires", null_column), options),
        }
    )
    if "parent" in column_by_role:
        items = items.with_columns(parent=cells.parse_entity_ids(column_by_role["parent"]))
        _check_size_limit(
            items, items["parent"].str.len_chars(), limits.MAX_NAME_LENGTH, "characters in its parent"
        )
    if "embedding" in column_by_role:
        items = items.with_columns(embedding=_parse_embeddings(column_by_role["embedding"]))
        _check_size_limit(
            items, items["embedding"].list.len(), limits.MAX_EMBEDDING_LENGTH, "numbers in its embedding"
        )
    if attributes:
        items = items.with_columns(attributes=_truncate_attributes(items, attributes, add_note).to_struct())
    max_category_lengths = items["categories"].list.eval(pl.element().str.len_chars()).list.max()
    _check_size_limit(items, max_category_lengths, limits.MAX_NAME_LENGTH, "characters in a category")
    _check_size_limit(items, items["categories"].list.len(), limits.MAX_CATEGORIES, "categories")
    _check_size_limit(
        items, wire.encode_items(items)["value"].str.len_bytes(), limits.MAX_MESSAGE_BYTES, "bytes"
    )
    return items


def read_users(
    path: Source, options: LogOptions = DEFAULT_LOG_OPTIONS, add_note: NoteCallback = _ignore_note
) -> pl.DataFrame:
    """Read the users at `path` with `options`, passing report lines to `add_note`.

    Returns the column `user` and one float or string column per attribute. The last row for an id wins.
    Raises `SourceError` if the file is invalid or a user exceeds a message limit.
    """
    with translate_source_errors(path):
        table = read_table(path, replace(options, header=None))
        frame = table.frame if table.has_header else _name_user_columns(table.frame)
        frame, id_column = _deduplicate_by_id(frame, "user", options.user_col, path, add_note)
        attributes = [
            _parse_attribute(column).alias(column.name[: limits.MAX_NAME_LENGTH])
            for column in frame
            if column.name not in (id_column, "user", "") and not column.dtype.is_nested()
        ]
        if len(attributes) > limits.MAX_ATTRIBUTES:
            raise SourceError(
                f"The file has {len(attributes)} attribute columns, expected at most {limits.MAX_ATTRIBUTES}."
            )
        users = pl.DataFrame([frame[id_column].alias("user"), *attributes])
        _check_size_limit(
            users, wire.encode_users(users)["value"].str.len_bytes(), limits.MAX_MESSAGE_BYTES, "bytes"
        )
        return users


def _parse_embeddings(column: pl.Series) -> pl.Series:
    """Parse `column` to float lists, from a list dtype or from text in JSON or NumPy notation."""
    numbers = column if column.dtype.is_nested() else column.cast(pl.String).str.extract_all(r"[^\s,;\[\]]+")
    vectors = numbers.cast(pl.List(pl.Float64), strict=False)
    is_in_range = (pl.element().abs() <= limits.MAX_NUMERIC_VALUE).fill_null(False)
    if not vectors.list.eval(is_in_range).list.all().all():
        raise SourceError(f"The column {quote_value(column.name)} must hold lists of finite numbers.")
    return vectors


def _parse_item_attributes(
    frame: pl.DataFrame, options: LogOptions, add_note: NoteCallback
) -> list[pl.Series]:
    """Return the non-empty attribute columns of `frame`.

    Category columns such as `brand` are attributes too, so that conditions can refer to them by name.
    """
    # An export of the items topic nests the attributes under `attributes`.
    column_by_name = {column.name.removeprefix("attributes."): column for column in frame}
    attributes = (
        _parse_item_attribute(column, options, add_note).alias(name)
        for name, column in column_by_name.items()
        if 0 < len(name) <= limits.MAX_NAME_LENGTH
        and columns.normalize_name(column.name)
        not in ("category", "genre", *columns.CATEGORY_LIST_COLUMN_NAMES)
        and (not column.dtype.is_nested() or column.dtype == pl.List(pl.String))
        and column.dtype not in (pl.Object, pl.Binary, pl.Duration)
    )
    return [column for column in attributes if column.count()]


def _parse_item_attribute(column: pl.Series, options: LogOptions, add_note: NoteCallback) -> pl.Series:
    """Parse `column` to numbers, ISO 8601 dates, labels or lists of labels.

    `PT|ES` and `["PT", "ES"]` are lists. If the column name is plural, so are `PT;ES` and `PT,ES`.
    """
    if column.dtype != pl.List:
        if (
            column.dtype == pl.String
            and column.str.extract(CURRENCY_SUFFIX_PATTERN).drop_nulls().n_unique() == 1
        ):
            column = column.str.replace(CURRENCY_SUFFIX_PATTERN, "")
        if (column := _parse_attribute(column)).dtype != pl.String:
            return column
        if column.count() and column.str.contains(times.DATETIME_PATTERN).all():
            return _normalize_dates(column, options, add_note)
        if (is_numeric := column.str.contains(NUMERIC_PATTERN)).sum() > column.count() / 2:
            return _normalize_mixed_numbers(column, add_note)
        is_plural = bool(re.search("[^su]s$", columns.normalize_name(column.name))) and not is_numeric.any()
        if column.str.contains(LIST_LITERAL_PATTERN).all() or (
            is_plural and column.str.contains("[;,]").any()
        ):
            column = _split_list_values(column, is_plural)
        elif (column := cells.unescape_html(column)).str.contains("|", literal=True).any():
            column = column.str.split("|")
        else:
            return column
    value = pl.element().str.strip_chars(limits.PADDING_CHARACTERS).str.head(limits.MAX_TEXT_LENGTH)
    return column.list.eval(value.filter(value != "")).list.head(limits.MAX_ATTRIBUTE_VALUES)


def _normalize_dates(column: pl.Series, options: LogOptions, add_note: NoteCallback) -> pl.Series:
    """Convert `column` to ISO 8601, the format that conditions compare. Unparsable values are kept."""
    if column.str.contains(r"^\d{4}-\d\d-\d\d$").all():
        return column
    try:
        times_ms = times.parse_times_ms(column, replace(options, time_format=None), is_past_only=False)
    except SourceError as error:
        add_note(f"The attribute {quote_value(column.name)} is kept as text. {error}")
        return column
    iso_dates = times_ms.cast(pl.Datetime("ms")).dt.to_string(wire.ISO_8601_FORMAT)
    return iso_dates.str.strip_suffix("T00:00:00.000Z").fill_null(column)


def _normalize_mixed_numbers(column: pl.Series, add_note: NoteCallback) -> pl.Series:
    """Return `column` as text, with parsable numbers rewritten so that conditions can compare them."""
    numbers = cells.parse_numbers(column)
    if (
        CODE_COLUMN_PATTERN.search(column.name)
        or not (is_unparsable := numbers.is_null() & column.is_not_null()).any()
    ):
        return column
    add_note(
        f"{cells.format_example(column, is_unparsable)} is not parsable as a number, and is kept as text."
    )
    is_canonical = column.cast(pl.Float64, strict=False).eq_missing(numbers)
    return column.zip_with(is_canonical | is_unparsable, numbers.cast(pl.String))


def _truncate_attributes(
    items: pl.DataFrame, attributes: list[pl.Series], add_note: NoteCallback
) -> pl.DataFrame:
    """Return leading `attributes` that fit within `MAX_ATTRIBUTES` and `MAX_MESSAGE_BYTES`, at least one."""
    frame = pl.DataFrame(attributes[: limits.MAX_ATTRIBUTES])
    while frame.width > 1:
        sizes = wire.encode_items(items.with_columns(attributes=frame.to_struct()))["value"].str.len_bytes()
        if not (sizes > limits.MAX_MESSAGE_BYTES).any():
            break
        frame = frame[:, : frame.width * 3 // 4]
    if dropped_names := [column.name for column in attributes[frame.width :]]:
        add_note(
            f"Dropped the attributes {columns.format_names(dropped_names)}: an item is limited to "
            f"{limits.MAX_ATTRIBUTES} attributes and {limits.MAX_MESSAGE_BYTES:,} bytes."
        )
    return frame


def _name_item_columns(frame: pl.DataFrame) -> pl.DataFrame:
    """Name the columns of a headerless file: u.item, or else id, title and genre as in movies.dat."""
    if frame.columns[-1] != str(ML_100K_METADATA_COLUMN_COUNT + len(ML_100K_GENRES)):
        return frame.rename(dict(zip(frame.columns, ("item", "title", "genre"), strict=False)))
    flags = enumerate(ML_100K_GENRES, ML_100K_METADATA_COLUMN_COUNT + 1)
    genres = pl.concat_list(
        pl.when(pl.col(str(position)) == "1").then(pl.lit(genre)) for position, genre in flags
    )
    return frame.select(item="1", title="2", genres=genres)


def _name_user_columns(frame: pl.DataFrame) -> pl.DataFrame:
    """Name the columns of a headerless file: users.dat, u.user, or else an id and positional attributes."""
    layouts = (("user", "gender", "age", "occupation", "zip"), ("user", "age", "gender", "occupation", "zip"))
    for layout in layouts:
        if frame.width == len(layout) and frame[:, layout.index("gender")].is_in(["F", "M"]).all():
            return frame.rename(dict(zip(frame.columns, layout, strict=True)))
    return frame.rename({frame.columns[0]: "user"})


def _find_id_column(frame: pl.DataFrame, role: str, log_column: str | None) -> str:
    """Return the name of the id column for `role`, or raise `SourceError` if it is ambiguous.

    `log_column`, the log's column option, has priority. Next come conventional names that end in `id` or in
    `role`, then a column named `id`, then the other conventional names.
    """
    names = frame.columns
    if log_column and not log_column.isdecimal() and (name := columns.find_column(names, log_column)):
        return name
    candidates = columns.find_role_columns(names, role)
    if (name := columns.find_column(names, "id")) and not any(
        columns.normalize_name(candidate).endswith(("id", role)) for candidate in candidates
    ):
        return name
    if len(candidates) != 1:
        raise SourceError(
            f"The {role}'s id could be any of {columns.format_names(candidates or names)}. Name it {role}_id."
        )
    return candidates[0]


def _deduplicate_by_id(
    frame: pl.DataFrame, role: str, log_column: str | None, path: Source, add_note: NoteCallback
) -> tuple[pl.DataFrame, str]:
    """Return the last row of `frame` for each valid id, and the name of the id column."""
    id_column = _find_id_column(frame, role, log_column)
    frame = cells.drop_empty_rows(frame, id_column)
    rows_with_id = frame.with_columns(cells.parse_entity_ids(frame[id_column])).drop_nulls(id_column)
    missing_id_count = len(frame) - len(rows_with_id)
    frame = cells.drop_totals_row(rows_with_id).unique(id_column, keep="last", maintain_order=True)
    if frame.is_empty():
        raise SourceError(f"The file has no row with a valid {role} id.")
    ids = frame[id_column].alias(role)
    _check_size_limit(ids.to_frame(), ids.str.len_chars(), limits.MAX_NAME_LENGTH, "characters in its id")
    add_note(
        f"Read {format_count(len(ids), role)} from {format_source_name(path)}, "
        f"with ids in {quote_value(id_column)}, such as {quote_value(ids[0])}."
    )
    if missing_id_count:
        add_note(f"Skipped {format_count(missing_id_count, 'row')} of the {role}s file: no {role}.")
    return frame, id_column


def _check_size_limit(frame: pl.DataFrame, sizes: pl.Series, limit: int, unit: str) -> None:
    """Raise `SourceError` if any of `sizes` exceeds `limit`. The first column of `frame` holds the ids."""
    if len(oversized_rows := frame.filter(sizes > limit)):
        raise SourceError(
            f"The {frame.columns[0]} {quote_value(oversized_rows[0, 0])} has more than {limit:,} {unit}."
        )


def _parse_categories(sources: list[pl.Series], row_count: int) -> pl.Series:
    """Merge the category columns in `sources` into one list of distinct categories per row."""
    lists = (
        _split_list_values(column, columns.normalize_name(column.name) in columns.CATEGORY_LIST_COLUMN_NAMES)
        for column in sources
    )
    empty_lists = pl.repeat([], row_count, dtype=pl.List(pl.String), eager=True)
    joined = pl.select(pl.concat_list(empty_lists, *(column.fill_null([]) for column in lists))).to_series()
    name = pl.element().str.strip_chars(limits.PADDING_CHARACTERS)
    return joined.list.eval(name.filter(~name.is_in(EMPTY_CATEGORY_VALUES))).list.unique(maintain_order=True)


def _split_list_values(column: pl.Series, is_plural: bool) -> pl.Series:
    """Split the cells of `column` into lists of strings.

    A comma is a separator only if `is_plural`, since `Home, Garden & Tools` is one category.
    """
    if column.dtype == pl.List:
        joined = column.cast(pl.List(pl.String)).list.join(UNIT_SEPARATOR)
        return cells.unescape_html(joined).str.split(UNIT_SEPARATOR)
    text = cells.unescape_html(cells.parse_ids(column))
    if column.name.endswith(":token_seq") and not text.str.contains("[|;,]").any():
        return text.str.split(" ")  # RecBole's lists
    if text.str.contains(LIST_LITERAL_PATTERN).all():
        elements = text.str.extract_all(r""""[^"]*"|'[^']*'|[^\[\],\s][^\[\],]*""")
        return elements.list.eval(pl.element().str.strip_chars("\"'"))
    is_comma_separated = is_plural and not text.str.contains("[|;]").any()
    return text.str.replace_all("," if is_comma_separated else ";", "|").str.split("|")


def _parse_availability(column: pl.Series) -> pl.Series:
    """Parse `column` to booleans, from `AVAILABILITY_VALUES` or a stock count. Blank means available."""
    text = cells.parse_text(column)
    word = text.str.to_lowercase().str.replace_all(r"[\W_]", "")
    available = word.replace_strict(columns.AVAILABILITY_VALUES, default=None).fill_null(
        cells.parse_numbers(text) > 0
    )
    if (is_unparsable := available.is_null() & text.is_not_null()).any():
        raise SourceError(f"{cells.format_example(text, is_unparsable)} is neither true nor false.")
    return available.fill_null(True)


def _parse_expiry(column: pl.Series, options: LogOptions) -> pl.Series:
    expires = times.parse_times_ms(column, replace(options, time_format=None), is_past_only=False)
    if (is_unparsable := expires.is_null() & cells.parse_text(column).is_not_null()).any():
        raise SourceError(
            f"The time {cells.format_example(column, is_unparsable)} cannot be parsed. "
            "Use ISO 8601, as in 2030-01-31."
        )
    return expires.clip(0, limits.MAX_TIME_MS)


def _parse_attribute(column: pl.Series) -> pl.Series:
    """Parse `column` to floats if every value is a number and it is not a code, and otherwise to labels."""
    labels = cells.parse_text(column).str.head(limits.MAX_TEXT_LENGTH)
    if CODE_COLUMN_PATTERN.search(column.name):
        return labels.str.replace(r"\.0$", "")
    numbers = cells.parse_numbers(labels)
    is_numeric = column.dtype.is_numeric() or (
        numbers.count() == labels.count() and not labels.str.contains(r"^0\d").any()
    )
    return (
        numbers
        if is_numeric and not (numbers.abs() > limits.MAX_NUMERIC_VALUE).any()
        else cells.normalize_labels(labels)
    )
