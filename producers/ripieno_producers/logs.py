"""Public API for reading an event log from files, a named dataset or a data frame."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from ripieno_common.errors import SourceError, quote_value
from ripieno_common.options import DEFAULT_LOG_OPTIONS, LogOptions
from ripieno_producers.reading import datasets
from ripieno_producers.reading.catalog import read_items, read_users
from ripieno_producers.reading.events import build_log
from ripieno_producers.reading.formats.field_paths import flatten_structs
from ripieno_producers.reading.formats.frames import to_polars_frame
from ripieno_producers.reading.formats.source_files import Source, format_source_name
from ripieno_producers.reading.formats.tables import Table, read_table, translate_source_errors
from ripieno_producers.reading.log import EVENT_SCHEMA, Column, Log, format_count
from ripieno_producers.synthetic import generate

__all__ = [
    "EVENT_SCHEMA",
    "Column",
    "Log",
    "LogOptions",
    "Source",
    "events_of",
    "format_count",
    "format_source_name",
    "read_log",
]


def read_log(source: Source, options: LogOptions = DEFAULT_LOG_OPTIONS) -> Log:
    """Read the log at `source` with `options`. Raises `SourceError` if it is invalid or has no usable row.

    The names `synthetic`, `ml-100k` and `ml-1m` select a dataset with its items and users, unless a file of
    that name exists.
    """
    name = "" if isinstance(source, Path) else format_source_name(source)  # A `Path` is never a dataset.
    if name == datasets.SYNTHETIC_NAME and not Path(name).is_file():
        generated_log = generate()
        log = events_of(generated_log.events, options)
        return replace(
            log,
            items=generated_log.items if log.items is None else log.items,
            users=generated_log.users if log.users is None else log.users,
        )
    if name in datasets.MOVIELENS_ARCHIVES and not Path(name).is_file():
        source, items, users = datasets.fetch_dataset(name)
        options = replace(options, items=options.items or items, users=options.users or users)
    with translate_source_errors(source):
        log = build_log(read_table(source, options), options)
        if log.events.is_empty() and options.limit != 0:
            reasons = "; ".join(f"{reason}: {count:,}" for reason, count in log.left_out.items())
            raise SourceError(f"Every row was skipped ({reasons})." if reasons else "The source has no rows.")
    return _attach_side_data(log, options)


def events_of(frame: Any, options: LogOptions = DEFAULT_LOG_OPTIONS) -> Log:
    """Build a log with `options` from `frame`: a Polars or pandas frame, or any `polars.DataFrame` input."""
    return _attach_side_data(build_log(Table(flatten_structs(to_polars_frame(frame))), options), options)


def _attach_side_data(log: Log, options: LogOptions) -> Log:
    """Return `log` with the side data from `options.items` and `options.users`, and notes on it."""
    notes: list[str] = []
    side_frames = {}
    for role, source, read_side_file in (
        ("item", options.items, read_items),
        ("user", options.users, read_users),
    ):
        if source is not None:
            side_frames[role] = frame = read_side_file(source, options, notes.append)
            if len(log.events) and not log.events[role].is_in(frame[role].implode()).any():
                example_id = quote_value(log.events[role][0])
                notes.append(f"None of these {role}s occurs in the log, which has ids such as {example_id}.")
    return replace(log, items=side_frames.get("item"), users=side_frames.get("user"), notes=tuple(notes))
