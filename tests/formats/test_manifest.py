"""Compares every stored layout with manifest.json, so that none changes without a migration.

After adding a migration, regenerate the manifest with `python -m tests.formats.test_manifest`.
Fields and arrays are listed in storage order, so two manifests can be paired entry by entry.
"""

import ast
import json
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import msgspec
import numpy as np
import pytest
from pydantic import BaseModel

from ripieno.checks.logs import MIXED_EVENT_SETTINGS, generate_mixed_log
from ripieno.checks.pipeline import InMemoryPipeline, build_settings
from ripieno.compute.simd import LANES
from ripieno.compute.state import PoolArray, ResizableArray, State
from ripieno.kafka.backup import positions
from ripieno.kafka.checkpoints import snapshots
from ripieno.kafka.health.heartbeats import GapAcceptance, Heartbeat
from ripieno.kafka.intake import erasures, log, logged_settings
from ripieno.models.members.member import resolve_member_classes
from ripieno.pipeline import formats, persistence
from ripieno.pipeline.blocks import codec
from ripieno.pipeline.blocks.entries import RulesUpdate
from ripieno.pipeline.runner import Runner
from ripieno.research.ratings import storage
from ripieno.research.ratings.stack import RatingStack
from ripieno.settings import Settings
from ripieno.settings.model import MEMBERS
from ripieno_producers.sending import journal

MANIFEST_PATH = Path(__file__).with_name("manifest.json")

ROOT_STRUCTS = {
    "block": codec.Block,
    "envelope": log.Envelope,
    "marker": snapshots.SnapshotManifest,
    "backup_progress": positions.InputProgress,
    "erasure_record": erasures.ErasureTimes,
    "heartbeat": Heartbeat,
    "gap_acceptance": GapAcceptance,
    "replay_record": journal.JournalRecord,
    "rating_stack": RatingStack,
}
"""Every struct that is stored by itself, except the stages' metadata. Nested structs are found from these."""


class StructRegistry:
    """Collects struct layouts, keyed by tag or by the first field path that reaches them, never by class."""

    def __init__(self) -> None:
        self.layouts: dict[str, dict[str, Any]] = {}
        self.keys_by_class: dict[type, str] = {}

    def format_type(self, annotation: Any, path: str) -> str:
        """Return `annotation` as text, and register the structs in it. `path` is that of its field."""
        origin, arguments = get_origin(annotation), get_args(annotation)
        if origin is Annotated:
            return self.format_type(arguments[0], path)
        if origin is Literal:
            return " | ".join(map(repr, arguments))
        if origin is not None:
            formatted = [self.format_type(argument, path) for argument in arguments]
            if origin in (Union, UnionType):
                return " | ".join(formatted)
            return f"{origin.__name__}[{', '.join(formatted)}]"
        if isinstance(annotation, type) and issubclass(annotation, msgspec.Struct | BaseModel):
            return f"({self.keys_by_class.get(annotation) or self._register(annotation, path)})"
        if annotation in (None, NoneType):
            return "None"
        return "..." if annotation is ... else annotation.__name__

    def _register(self, cls: Any, path: str) -> str:
        if issubclass(cls, BaseModel):
            encoding, tag = "map", None
            fields = {field.alias or name: field.annotation for name, field in cls.model_fields.items()}
        else:
            config = cls.__struct_config__
            encoding, tag = "array" if config.array_like else "map", config.tag
            fields = {field.encode_name: field.type for field in msgspec.structs.fields(cls)}
        key = f"{path.partition('.')[0]}:{tag}" if tag else path
        assert key not in self.layouts, f"Two structs have the key {key}."
        self.keys_by_class[cls] = key
        layout = self.layouts[key] = {"encoding": encoding}
        layout["fields"] = [f"{name}: {self.format_type(fields[name], f'{key}.{name}')}" for name in fields]
        return key


class BlockRecordingPipeline(InMemoryPipeline):
    """Records the dtype and rank of every array in the blocks that it exchanges."""

    def __init__(self, *arguments: Any) -> None:
        self.block_arrays: dict[str, str] = {}
        encode = codec.encode_block

        def record_and_encode(block: codec.Block) -> bytes:
            for part in block.parts:
                for name, value in msgspec.structs.asdict(part).items():
                    if isinstance(value, np.ndarray):
                        key = f"block:{part.__struct_config__.tag}.{name}"
                        self.block_arrays[key] = f"dtype {codec._DTYPES.index(value.dtype)}, {value.ndim}-d"
            return encode(block)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(codec, "encode_block", record_and_encode)
            super().__init__(*arguments)


def iterate_fields(state: State, prefix: str) -> Iterator[tuple[str, Any]]:
    """Yield the snapshot key and value of each array field. Unlike `snapshot`, this keeps the array class."""
    for name, value in state.iter_saved_fields():
        if isinstance(value, State):
            yield from iterate_fields(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def describe_snapshot(stage: Any) -> dict[str, str]:
    """Return each array's dtype and shape. A dimension is a number, a capacity's name or `variable`."""
    fields = dict(iterate_fields(stage.model, "model."))
    capacity_names = dict(zip(stage.capacities, ("users", "items"), strict=True))
    capacity_names |= {capacity // LANES: f"{name}/{LANES}" for capacity, name in capacity_names.items()}
    assert len(capacity_names) == 4
    layouts = {}
    for key, array in stage.snapshot().items():
        shape = [capacity_names.get(length, length) for length in array.shape]
        is_encoded_bytes = key not in fields and array.dtype == np.uint8
        if is_encoded_bytes or isinstance(fields.get(key), PoolArray | ResizableArray):
            shape[0] = "variable"
        layouts[key] = f"{array.dtype.str} {', '.join(map(str, shape))}"
    return layouts


@cache
def run_pipeline(preset: str, event_count: int, user_count: int, item_count: int) -> BlockRecordingPipeline:
    """Run `preset` with every member, then reserve rows for `user_count` users and `item_count` items."""
    settings = build_settings(preset, model={"nodes": 3, "members": [*MEMBERS]}, events=MIXED_EVENT_SETTINGS)
    pipeline = BlockRecordingPipeline(settings, generate_mixed_log(event_count))
    assert [member.NAME for member in pipeline.ranker.model.stack.members.active] == [*MEMBERS]
    for _, stage in pipeline.iter_models():
        stage.reserve(user_count, item_count)
    return pipeline


def describe_arrays(pipelines: dict[str, BlockRecordingPipeline]) -> dict[str, dict[str, str]]:
    """Return the snapshot layouts by role. Another preset gets its own entry where its keys differ."""
    layouts: dict[str, dict[str, str]] = {}
    for preset, pipeline in pipelines.items():
        for role, stage in pipeline.iter_models():
            layout = describe_snapshot(stage)
            if layouts.setdefault(role, layout).keys() != layout.keys():
                layouts[f"{role} ({preset})"] = layout
    return layouts


def build_struct_registry() -> StructRegistry:
    registry = StructRegistry()
    for name, cls in ROOT_STRUCTS.items():
        registry.format_type(cls, name)
    for role, stage in dict(InMemoryPipeline(build_settings()).iter_models()).items():
        registry.format_type(type(stage.metadata), f"{role}_metadata")
    return registry


def describe_settings(registry: StructRegistry, keys: list[str]) -> list[str]:
    """Return the type of each dotted setting in `keys`, and add its sections to `registry`."""
    descriptions = []
    for key in keys:
        annotation: Any = Settings
        for name in key.split("."):
            annotation = annotation.model_fields[name].annotation
        descriptions.append(f"{key}: {registry.format_type(annotation, f'settings.{key}')}")
    return descriptions


def build_manifest(event_count: int = 1300, user_count: int = 3000, item_count: int = 5000) -> dict[str, Any]:
    pipelines = {
        preset: run_pipeline(preset, event_count, user_count, item_count)
        for preset in ("default", "cluster-bagging")
    }
    registry = build_struct_registry()
    saved_model = persistence.snapshot_runner(Runner(build_settings(model={"nodes": 1})))
    marker = snapshots.SnapshotManifest(1, 0, [snapshots.ArrayMetadata("", "", (), [2])])
    ranker = pipelines["default"].ranker
    assert list(ranker.model.metadata.rules) == list(RulesUpdate.__struct_fields__)
    return {
        "versions": {
            "state": formats.STATE,
            "blocks": formats.BLOCKS,
            "replay_record": journal.FORMAT_VERSION,
            "rating_stack": storage.FORMAT_VERSION,
        },
        "keys": {
            "saved_model": list(dict.fromkeys("".join(key.partition("/")[:2]) for key in saved_model)),
            "backup_progress": positions.PROGRESS_ARRAY_KEY,
            "rating_stack": [storage.VERSION_ENTRY, storage.STACK_ENTRY],
            "marker": marker.to_record()[0].decode(),
            "snapshot_page": next(marker.iter_page_keys()).decode(),
            "gap_acceptance": GapAcceptance.KEY.decode(),
            "erasure_tombstone_headers": {
                name: value.decode() for name, value in erasures._TOMBSTONE_HEADERS
            },
            "ranker_metadata.rules": list(ranker.model.metadata.rules),
            "evaluator_metadata.scorers": pipelines["default"].stages["evaluator"][0].metadata.scorer_names,
        },
        "settings": {
            "saved": describe_settings(registry, list(json.loads(saved_model["settings"].tobytes()))),
            "logged": describe_settings(registry, list(logged_settings.LOGGED_KEYS)),
            "fixed": list(log.get_immutable_settings(build_settings())),
        },
        "structs": registry.layouts,
        "block_dtypes": [
            [f"{name}: {dtype[name].str}" for name in dtype.names] if dtype.names else dtype.str
            for dtype in codec._DTYPES
        ],
        "block_arrays": {
            key: layout
            for struct_key in registry.layouts
            for key, layout in pipelines["default"].block_arrays.items()
            if key.startswith(f"{struct_key}.")
        },
        "members": {
            name: {
                "sources": list(cls.SOURCES),
                "features": [
                    key
                    for key in ranker.model.stack.members.feature_layout.names
                    if key.startswith(f"{name}.")
                ],
            }
            for name, cls in resolve_member_classes(MEMBERS).items()
        },
        "base_features": [
            name for name in ranker.model.stack.members.feature_layout.names if "." not in name
        ],
        "arrays": describe_arrays(pipelines),
    }


def format_manifest(manifest: dict[str, Any]) -> str:
    return json.dumps(manifest, indent=1) + "\n"


def test_stored_layouts_match_manifest() -> None:
    assert format_manifest(build_manifest()).splitlines() == MANIFEST_PATH.read_text().splitlines()


def test_manifest_is_independent_of_data_size() -> None:
    """Fails if a variable dimension is recorded as a number, or a fixed one as `users` or `items`."""
    assert build_manifest(event_count=1600, user_count=7000, item_count=9000) == build_manifest()


def test_manifest_covers_every_block_array() -> None:
    manifest = build_manifest()
    array_fields = [
        f"{key}.{field.removesuffix(': ndarray')}"
        for key, layout in manifest["structs"].items()
        for field in layout["fields"]
        if key.startswith("block") and field.endswith(": ndarray")
    ]
    assert list(manifest["block_arrays"]) == array_fields


def test_migrations_import_no_project_code() -> None:
    paths = list(Path(formats.__file__).parent.glob("*_[0-9]*.py"))
    assert len(paths) >= max(formats.STATE, formats.BLOCKS) - 1
    for path in paths:
        modules = []
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                modules += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                modules.append("." * node.level + (node.module or ""))
        packages = {module.partition(".")[0] for module in modules if not module.startswith(formats.__name__)}
        assert packages - sys.stdlib_module_names <= {"msgspec", "numpy"}, path.name


if __name__ == "__main__":
    MANIFEST_PATH.write_text(format_manifest(build_manifest()))
