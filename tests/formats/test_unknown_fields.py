"""Loading rejects unknown fields and arrays, so that a rename without a migration fails."""

from pathlib import Path
from typing import Any
from unittest.mock import Mock

import msgspec
import numpy as np
import pytest

from ripieno.checks.logs import MIXED_EVENT_SETTINGS, generate_mixed_log
from ripieno.checks.pipeline import build_settings
from ripieno.errors import UserError
from ripieno.kafka.checkpoints import snapshots
from ripieno.kafka.intake import log
from ripieno.pipeline import formats, persistence
from ripieno.pipeline.runner import Runner
from ripieno.settings.model import MEMBERS
from ripieno_common.errors import SourceError
from ripieno_producers.sending import journal
from tests.formats.test_manifest import build_struct_registry

Arrays = dict[str, np.ndarray]

LENIENT_STRUCTS = {"erasure_record", "heartbeat", "heartbeat.gaps", "gap_acceptance"}
"""These have no format version, so a reader must accept the fields that another release adds."""
MEMBERS_PREFIX = "ranker/model.members."
EXTRA_ARRAY = np.zeros(3)


@pytest.fixture(scope="module")
def arrays() -> Arrays:
    runner = Runner(build_settings(model={"nodes": 1, "members": [*MEMBERS]}, events=MIXED_EVENT_SETTINGS))
    runner.feed_entries(generate_mixed_log(500))
    return persistence.snapshot_runner(runner)


def save_and_load(arrays: Arrays, directory: Path, members: list[str] | None = None) -> Runner:
    np.savez(directory / "model.npz", **arrays)
    return persistence.load_runner(directory / "model.npz", members)


def test_map_encoded_structs_forbid_unknown_fields() -> None:
    registry = build_struct_registry()
    lenient_keys = {
        key
        for cls, key in registry.keys_by_class.items()
        if registry.layouts[key]["encoding"] == "map" and not cls.__struct_config__.forbid_unknown_fields
    }
    assert lenient_keys == LENIENT_STRUCTS


@pytest.mark.parametrize("stage", ["clusterer", "ranker", "evaluator"])
def test_unknown_metadata_field_is_rejected(stage: str, arrays: Arrays, tmp_path: Path) -> None:
    key = f"{stage}/metadata"
    metadata = msgspec.msgpack.decode(arrays[key].data) | {"old_name": 1}
    with pytest.raises(UserError, match="unknown field `old_name`"):
        save_and_load(arrays | {key: np.frombuffer(msgspec.msgpack.encode(metadata), np.uint8)}, tmp_path)


@pytest.mark.parametrize(
    "key",
    [
        "clusterer/model.old_name",
        "node-0/model.learner.old_name",
        "ranker/old_name",
        "ranker/model.pre_ranker.old_name",
        f"{MEMBERS_PREFIX}transitions.old_name",
        "evaluator/model.old_name",
        "old_name/rows",
    ],
)
def test_unknown_array_is_rejected(key: str, arrays: Arrays, tmp_path: Path) -> None:
    with pytest.raises(UserError, match="old_name"):
        save_and_load(arrays | {key: EXTRA_ARRAY}, tmp_path)


def test_renamed_active_flag_is_rejected(arrays: Arrays, tmp_path: Path) -> None:
    """Without its `active` flag, a member would look newly added and silently start empty."""
    renamed = dict(arrays)
    renamed[f"{MEMBERS_PREFIX}transitions.old_name"] = renamed.pop(f"{MEMBERS_PREFIX}transitions.active")
    with pytest.raises(UserError, match=r"transitions\.old_name"):
        save_and_load(renamed, tmp_path)


@pytest.mark.parametrize("removed_member", ["transitions", "content", "nodes", "trending"])
def test_arrays_of_removed_member_are_discarded(removed_member: str, arrays: Arrays, tmp_path: Path) -> None:
    members = [name for name in MEMBERS if name != removed_member]
    extra_key = f"{MEMBERS_PREFIX}{removed_member}.old_name"
    runner = save_and_load(arrays | {extra_key: EXTRA_ARRAY}, tmp_path, members)
    assert extra_key not in persistence.snapshot_runner(runner)


def test_unknown_envelope_field_is_rejected_until_a_step_renames_it(monkeypatch: pytest.MonkeyPatch) -> None:
    def rename_intake_field(envelope: dict[str, Any]) -> dict[str, Any]:
        envelope["intake"]["dead_letter_count"] = envelope["intake"].pop("old_name")
        return envelope

    version = formats.BLOCKS
    envelope = msgspec.msgpack.decode(log.encode_envelope(log.Envelope(1, intake=log.IntakeState(0, {})))[1:])
    envelope["intake"]["old_name"] = 7
    key = bytes([version]) + msgspec.msgpack.encode(envelope)
    with pytest.raises(msgspec.ValidationError, match="old_name"):
        log.decode_envelope(key)
    monkeypatch.setattr(formats, "BLOCKS", version + 1)
    monkeypatch.setitem(formats._ENVELOPE_STEPS, version, rename_intake_field)
    assert log.decode_envelope(key).intake.dead_letter_count == 7


def test_unknown_marker_field_is_rejected_until_a_step_renames_it(monkeypatch: pytest.MonkeyPatch) -> None:
    def rename_marker_field(marker: dict[str, Any]) -> dict[str, Any]:
        marker["barrier"] = marker.pop("old_name")
        return marker

    version = formats.STATE
    marker = msgspec.to_builtins(snapshots.SnapshotManifest(0, 0, [], format=version)) | {"old_name": 7}
    value = bytes([version]) + msgspec.msgpack.encode(marker)
    with pytest.raises(msgspec.ValidationError, match="old_name"):
        snapshots.decode_manifest(value)
    monkeypatch.setattr(formats, "STATE", version + 1)
    monkeypatch.setitem(formats._MARKER_STEPS, version, rename_marker_field)
    upgraded = snapshots.decode_manifest(value)
    assert (upgraded.barrier, upgraded.format) == (7, version)


@pytest.mark.parametrize(
    ("version", "expected_message"),
    [(journal.FORMAT_VERSION, "no replay wrote"), (journal.FORMAT_VERSION + 1, "newer release")],
)
def test_unknown_replay_record_field_is_rejected(
    version: int, expected_message: str, monkeypatch: pytest.MonkeyPatch
) -> None:
    value = msgspec.json.encode({"format": version, "other_name": 1})
    message = Mock(key=lambda: b"events/0", value=lambda: value)
    monkeypatch.setattr(journal, "iter_batches_until_eof", lambda _: [[message]])
    with pytest.raises(SourceError, match=expected_message):
        journal.ReplayJournal(Mock(), "shop.replays", Mock())
