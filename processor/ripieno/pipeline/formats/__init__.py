"""Storage format versions, and the migrations that keep every earlier version readable.

To change a stored layout, add a module `from_N` and register its functions under version N in the tables
below. `tests/formats` fails until then. A migration module is frozen: it imports no live code.
"""

from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any, TypeVar

import msgspec
import numpy as np

from ripieno.errors import UserError
from ripieno.pipeline.formats import from_1, from_2

Arrays = dict[str, np.ndarray]
Buffer = bytes | memoryview
Fields = dict[str, Any]
"""A map-encoded struct, decoded without its type."""
Step = TypeVar("Step")

# Each table maps a version to the function that converts it to the next version.

_STATE_STEPS: dict[int, Callable[[str, Arrays], Arrays]] = {1: from_1.upgrade_state, 2: from_2.upgrade_state}
"""Convert a role's snapshot, including its `metadata`, whether it comes from a file or a changelog."""
_PART_STEPS: dict[int, Callable[[list[Any]], list[Any]]] = {1: from_1.upgrade_part, 2: from_2.upgrade_part}
"""Convert a part of a block, given as `[tag, *fields]`."""

# These tables omit the versions after which the struct did not change.

_MARKER_STEPS: dict[int, Callable[[Fields], Fields]] = {2: from_2.upgrade_manifest}
"""By `STATE` version. Must preserve the values of `format` and of the array names, which describe the
snapshot before `upgrade_state`."""
_SAVED_SETTINGS_STEPS: dict[int, Callable[[Fields], Fields]] = {1: from_1.upgrade_saved_settings}
"""By `STATE` version. Convert the settings in a saved model or a backup."""
_BACKUP_PROGRESS_STEPS: dict[int, Callable[[Fields], Fields]] = {2: from_2.upgrade_backup_progress}
"""By `STATE` version. Convert a backup's input positions and logged settings."""
_ENVELOPE_STEPS: dict[int, Callable[[Fields], Fields]] = {2: from_2.upgrade_envelope}
"""By `BLOCKS` version. Convert an envelope, including its optional intake state under `intake`."""

STATE = len(_STATE_STEPS) + 1
"""The current version of snapshots, markers, saved models and backups."""
BLOCKS = len(_PART_STEPS) + 1
"""The current version of blocks and envelopes."""


def check_version(version: int, current_version: int, subject: str) -> None:
    """Raise `UserError`, naming `subject`, unless `version` is between 1 and `current_version`."""
    if not 1 <= version <= current_version:
        raise UserError(
            f"{subject} has format {version}, and this release of Ripieno reads formats 1 to "
            f"{current_version}. Upgrade Ripieno, or learn the input again under another --app."
        )


def upgrade_state(role: str, arrays: Arrays, version: int) -> Arrays:
    """Convert the snapshot `arrays` of `role` from `version` to `STATE`.

    A value of None in the result tells `State.restore` to keep that field's initial value.
    """
    for step in _select_steps(_STATE_STEPS, version, STATE, "A snapshot"):
        arrays = step(role, arrays)
    return arrays


def upgrade_block(data: Buffer, version: int) -> Buffer:
    """Convert the MessagePack block `data` from `version` to `BLOCKS`."""
    for step in _select_steps(_PART_STEPS, version, BLOCKS, "A block"):
        block_number, parts = msgspec.msgpack.decode(data)
        data = msgspec.msgpack.encode([block_number, list(map(step, parts))])
    return data


def upgrade_envelope(data: Buffer, version: int) -> Buffer:
    """Convert the MessagePack envelope `data` from `version` to `BLOCKS`."""
    return _apply_steps(_select_steps(_ENVELOPE_STEPS, version, BLOCKS, "A block"), data, msgspec.msgpack)


def upgrade_marker(data: Buffer, version: int) -> Buffer:
    """Convert the MessagePack snapshot marker `data` from `version` to `STATE`."""
    return _apply_steps(_select_steps(_MARKER_STEPS, version, STATE, "A snapshot"), data, msgspec.msgpack)


def upgrade_backup_progress(data: Buffer, version: int) -> Buffer:
    """Convert a backup's JSON input positions `data` from `version` to `STATE`."""
    return _apply_steps(_select_steps(_BACKUP_PROGRESS_STEPS, version, STATE, "A backup"), data, msgspec.json)


def upgrade_saved_settings(data: Buffer, version: int) -> Buffer:
    """Convert a saved model's JSON settings `data` from `version` to `STATE`."""
    return _apply_steps(_select_steps(_SAVED_SETTINGS_STEPS, version, STATE, "A model"), data, msgspec.json)


# Intake copies its state from one envelope to the next, so an envelope of any version can hold a format-1
# intake state. The two functions below are therefore selected by a missing value, not by a version.


def infer_logged_members(fixed_settings: Mapping[str, Any]) -> tuple[str, ...] | None:
    """Return the members of an intake state that has no `members`, if its `fixed_settings` name any."""
    return from_1.infer_logged_members(fixed_settings)


def infer_logged_settings(
    *,
    app: str,
    followed_app: str | None,
    has_inputs_setting: bool,
    consumed_topics: Iterable[str],
    rules: Fields,
    members: tuple[str, ...] | None,
) -> Fields:
    """Return the logged settings of an intake state that has none: a format-1 state or a new log's.

    `consumed_topics`, `rules` and `members` come from that state. Format 1 did not store the `inputs`
    setting, so unless `has_inputs_setting`, a topic outside `app` and `followed_app` raises `UserError`.
    """
    external_topics = from_1.find_external_topics(consumed_topics, filter(None, (app, followed_app)))
    if external_topics and not has_inputs_setting:
        raise UserError(
            f"The app {app} has been reading {', '.join(external_topics)}, which these settings do not name. "
            "Start intake with its config, or with --set inputs=[] to stop reading them."
        )
    return from_1.infer_logged_settings(rules, members)


def _select_steps(steps: Mapping[int, Step], version: int, current_version: int, subject: str) -> list[Step]:
    check_version(version, current_version, subject)
    return [steps[source] for source in range(version, current_version) if source in steps]


def _apply_steps(steps: list[Callable[[Fields], Fields]], data: Buffer, codec: ModuleType) -> Buffer:
    for step in steps:
        data = codec.encode(step(codec.decode(data)))
    return data
