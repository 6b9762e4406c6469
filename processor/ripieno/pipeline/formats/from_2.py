"""Migration from format 2 to format 3, which applies the table in `renames_2` and then `state_2`.

This module is frozen. Its constants are copies of format-3 definitions, and must not follow later changes.
"""

from typing import Any

import msgspec
import numpy as np

from ripieno.pipeline.formats import renames_2, state_2
from ripieno.pipeline.formats.renames_2 import Renames

_Fields = dict[str, Any]

_INT64_DTYPE_INDEX = 5
"""The code of `<i8` in a serialized array."""
_TEST_RECORD_BYTES = 19
"""The size of a test record in format 2."""


def upgrade_state(role: str, stored_arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Convert the snapshot `stored_arrays` of `role`, without modifying it."""
    renames: Renames = {"model": ("model", renames_2.MODELS[role])}
    arrays = {_rename_key(key, renames): array for key, array in stored_arrays.items()}
    metadata = _rename_fields(msgspec.msgpack.decode(arrays["metadata"].data), renames_2.METADATA[role])
    state_2.convert_state(role, arrays, metadata)
    arrays["metadata"] = np.frombuffer(msgspec.msgpack.encode(metadata), np.uint8)
    return arrays


def upgrade_part(fields: list[Any]) -> list[Any]:
    """Convert a part of a block, given as `[tag, *fields]`."""
    if fields[0] == "Predictions":
        return _upgrade_predictions(*fields)
    if fields[0] == "Skipped" and len(fields) > 3:
        tag, reason, count, event_type = fields
        return [tag, reason, count, [] if event_type is None else [event_type] * count]
    if fields[0] != "Events":
        return fields
    tag, user, item, event_type, event_id, ts, weight, marks_seen, value, impression = fields
    user_kind = [_INT64_DTYPE_INDEX, [len(user)], bytes(8 * len(user))]
    return [tag, user, item, ts, event_type, event_id, value, impression, user_kind, weight, marks_seen]


def upgrade_envelope(envelope: _Fields) -> _Fields:
    return _rename_fields(envelope, renames_2.ENVELOPE)


def upgrade_manifest(manifest: _Fields) -> _Fields:
    return _rename_fields(manifest, renames_2.MANIFEST)


def upgrade_backup_progress(progress: _Fields) -> _Fields:
    inputs = {
        topic: {
            partition: _rename_fields(position, renames_2.BACKUP_POSITION)
            for partition, position in positions.items()
        }
        for topic, positions in progress["inputs"].items()
    }
    return _rename_fields(progress | {"inputs": inputs}, renames_2.BACKUP_PROGRESS)


def _upgrade_predictions(
    tag: str, tests: list[Any], lists: list[Any], hits: list[Any], scorer_names: list[str]
) -> list[Any]:
    """Append three bytes to each of `tests`: two false flags, and `trending`'s `hits` as the baseline's."""
    dtype_index, shape, data = tests
    records = np.pad(np.frombuffer(data, np.uint8).reshape(-1, _TEST_RECORD_BYTES), ((0, 0), (0, 3)))
    hits_by_scorer = dict(
        zip(scorer_names, np.frombuffer(hits[2], np.uint8).reshape(hits[1]).T, strict=False)
    )
    for index, half_life in enumerate(state_2.HALF_LIVES):
        records[:, -1] |= hits_by_scorer.get(f"trending_{half_life}", 0) << index
    return [tag, [dtype_index, shape, records.tobytes()], lists, hits, scorer_names]


def _look_up_name(name: str, renames: Renames) -> tuple[str, Renames]:
    """Return the new name of `name`, and the table of its own fields."""
    entry = renames.get(name, name)
    return (entry, {}) if isinstance(entry, str) else entry


def _rename_key(key: str, renames: Renames) -> str:
    """Rename each component of the dotted `key`."""
    new_names = []
    for name in key.split("."):
        new_name, renames = _look_up_name(name, renames)
        new_names.append(new_name)
    return ".".join(filter(None, new_names))


def _rename_fields(fields: Any, renames: Renames) -> Any:
    """Rename the fields of a decoded struct, and of the structs in it. `fields` may be None."""
    if fields is None or not renames:
        return fields
    renamed = {}
    for name, value in fields.items():
        new_name, nested_renames = _look_up_name(name, renames)
        renamed[new_name] = _rename_fields(value, nested_renames)
    return renamed
