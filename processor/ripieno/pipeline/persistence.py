"""Saves and loads a `Runner` as named arrays in a NumPy archive, without pickle."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec
import numpy as np

from ripieno.compute.state import InvalidStateError, check_range
from ripieno.errors import UserError
from ripieno.pipeline import formats
from ripieno.pipeline.blocks.entries import MembersUpdate, PlacementsUpdate
from ripieno.pipeline.runner import Runner
from ripieno.pipeline.stages.stage import StageMode
from ripieno.settings import Settings
from ripieno.settings.placements import Placement
from ripieno_common.files import atomic_write

_SAVED_SETTINGS = {"preset", "model", "rules", "events", "placements"}


def snapshot_runner(runner: Runner) -> dict[str, np.ndarray]:
    """Return the format version, settings and stage states (keyed `stage/key`) of `runner`, as arrays."""
    settings = runner.settings.model_dump_json(include=_SAVED_SETTINGS)
    arrays = {"format": np.array(formats.STATE), "settings": np.frombuffer(settings.encode(), np.uint8)}
    for name, (_, stage) in runner.stages.items():
        arrays |= {f"{name}/{key}": array for key, array in stage.snapshot().items()}
    return arrays


def restore_runner(
    arrays: Mapping[str, np.ndarray],
    members: Sequence[str] | None = None,
    placements: Mapping[str, Placement] | None = None,
) -> Runner:
    """Rebuild a runner from the `arrays` of `snapshot_runner`, in the current or an earlier format.

    `members` and `placements`, if given, replace the saved ones. `rules.placement` is unset if `placements`
    lacks it. Raise `InvalidStateError` if the arrays are inconsistent.
    """
    version = int(arrays["format"])
    settings_json = formats.upgrade_saved_settings(arrays["settings"].tobytes(), version)
    settings = Settings.model_validate_json(bytes(settings_json))
    if members is not None:
        settings = settings.model_copy(update={"model": settings.model.with_members(members)})
    if placements is not None:
        published_placement = settings.rules.placement if settings.rules.placement in placements else None
        rules = settings.rules.model_copy(update={"placement": published_placement})
        settings = settings.model_copy(update={"placements": placements, "rules": rules})
    runner = Runner(settings, StageMode.READ, is_restoring=True)
    if unknown_stages := {key.partition("/")[0] for key in arrays if "/" in key} - runner.stages.keys():
        raise InvalidStateError(f"it has arrays of unknown stages: {', '.join(sorted(unknown_stages))}")
    for name, (role, stage) in runner.stages.items():
        stage_arrays = {
            key.removeprefix(f"{name}/"): arrays[key] for key in arrays if key.startswith(f"{name}/")
        }
        stage.restore(formats.upgrade_state(role, stage_arrays, version))
    clusterer, ranker = runner.clusterer, runner.ranker
    check_range(
        {node.capacities for node in runner.nodes} == {clusterer.capacities} == {ranker.model.capacities},
        "a stage's row capacity",
    )
    for vocabulary_name in ("users", "items"):
        check_range(
            getattr(clusterer.metadata, vocabulary_name).names
            == getattr(ranker.model.metadata, vocabulary_name).names,
            "the row index of an id",
        )
    runner.feed_entries(
        [MembersUpdate(settings.model.members), PlacementsUpdate.from_placements(settings.placements)]
    )
    return runner


def save_runner(runner: Runner, path: Path, extra_arrays: Mapping[str, np.ndarray] = {}) -> None:
    """Write `runner` to `path` atomically, with `extra_arrays`, which `load_runner` ignores."""
    try:
        with atomic_write(path) as temporary_path, temporary_path.open("wb") as file:
            np.savez(file, allow_pickle=False, **snapshot_runner(runner), **extra_arrays)
    except OSError as error:
        raise UserError(f"Cannot save to {path}: {error.strerror}") from error


def load_runner(
    path: Path, members: Sequence[str] | None = None, placements: Mapping[str, Placement] | None = None
) -> Runner:
    """Load the runner saved at `path`. See `restore_runner` for `members` and `placements`.

    Raise `UserError` if the file is unreadable, corrupt or in a newer format.
    """
    try:
        file = path.open("rb")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}") from error
    try:
        with file, np.load(file, allow_pickle=False) as archive:
            formats.check_version(int(archive["format"]), formats.STATE, str(path))
            return restore_runner(archive, members, placements)
    except (InvalidStateError, msgspec.ValidationError) as error:
        raise UserError(f"{path} is not a saved Ripieno model, or is damaged: {error}.") from None
    except (UserError, MemoryError):
        raise
    except Exception as error:  # zipfile and NumPy raise many exception types for a corrupt file.
        raise UserError(f"{path} is not a saved Ripieno model, or is damaged.") from error
