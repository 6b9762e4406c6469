"""Packs log entries into block parts: consecutive events become one `EventBatch`."""

from collections.abc import Iterable
from itertools import compress, groupby
from typing import Any

import numpy as np
from msgspec import structs

from ripieno.pipeline.blocks.entries import ARRAY_COLUMNS, Change, Entry, EventBatch, InputEvent, SkippedInput
from ripieno.settings.rules import EventSettings

_HOUR_MS = 3_600_000
_FIELD_NAMES = InputEvent.__struct_fields__
_DEFAULTS = {field.name: field.default for field in structs.fields(InputEvent) if not field.required}


def pack_entries(entries: Iterable[Entry], settings: EventSettings) -> list[EventBatch | Change]:
    """Return the block parts for `entries`, in their order. `settings` gives the event types' weights."""
    parts: list[EventBatch | Change] = []
    for cls, group in groupby(entries, type):
        if cls is InputEvent:
            columns = map(list, zip(*map(structs.astuple, group), strict=True))
            parts += pack_columns(dict(zip(_FIELD_NAMES, columns, strict=True)), settings)
        else:
            parts += group  # type: ignore[arg-type]
    return parts


def pack_columns(columns: dict[str, Any], settings: EventSettings) -> list[EventBatch | Change]:
    """Return the block parts for events given as `columns`, a list for each field of `InputEvent`.

    A missing column gets the field's default. Events whose type has no weight in `settings` are counted as
    skipped. An event with no type has the weight 1, and marks its item as seen. `columns` is modified.
    """
    if len(columns) < len(_FIELD_NAMES):
        columns = {name: [default] * len(columns["user"]) for name, default in _DEFAULTS.items()} | columns
    types = columns["type"]
    semantics = {event_type: settings.get_semantics(event_type) for event_type in set(types)}
    if None in semantics.values():
        keep_mask = [semantics[event_type] is not None for event_type in types]
        skipped_types = tuple(event_type for event_type in types if semantics[event_type] is None)
        parts: list[EventBatch | Change] = [SkippedInput("type", len(skipped_types), skipped_types)]
        kept_columns = {name: list(compress(column, keep_mask)) for name, column in columns.items()}
        return parts + pack_columns(kept_columns, settings) if any(keep_mask) else parts
    if any(impressions := columns["impression"]):
        window_ms = round(settings.attribution_hours * _HOUR_MS)
        columns["impression"] = [
            impression and structs.replace(impression, window_ms=window_ms) for impression in impressions
        ]
    columns["weight"], columns["marks_seen"] = zip(*map(semantics.__getitem__, types), strict=True)
    for name, dtype in ARRAY_COLUMNS.items():
        columns[name] = np.array(columns[name], dtype)
    return [EventBatch(**columns)]
