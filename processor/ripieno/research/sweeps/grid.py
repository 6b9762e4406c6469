"""The sweep grid: one cell per combination of varied settings that yields a distinct model."""

import itertools
import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ripieno.errors import UserError
from ripieno.settings import Settings
from ripieno.settings.loading import normalize_key

MAX_CELLS = 2000
PRESET_KEY, NODES_KEY, HINDSIGHT_KEY = "preset", "model.nodes", "hindsight"
VARIABLE_SECTIONS = ("model", "rules", "events")
"""The settings sections that affect recall."""

Labels = dict[str, str]
"""The value of each varied setting, as written on the command line."""


@dataclass(frozen=True)
class GridCell:
    """One combination of varied values, and the resulting settings."""

    labels: Labels
    """Excludes the settings that this cell's model ignores."""
    settings: Settings

    def override_model_settings(self, **changes: object) -> Settings:
        """Return a copy of `settings` with `changes` applied to its `model` section, without validation."""
        return self.settings.model_copy(update={"model": self.settings.model.model_copy(update=changes)})


def parse_axes(texts: Iterable[str]) -> dict[str, list[str]]:
    """Return the distinct values by setting key, from `texts` of the form `KEY=A,B,C`.

    Values that contain commas can be given as a JSON list, `KEY=[...]`. Raises `UserError` for malformed text
    or a key that cannot be varied.
    """
    axes: dict[str, list[str]] = {}
    for text in texts:
        key, value_list = _parse_assignment(text, "--vary takes KEY=A,B, such as --vary model.factors=16,32.")
        if key == "model.seed":
            raise UserError("Cannot vary model.seed. Use --seeds to run several seeds.")
        if key != PRESET_KEY and key.partition(".")[0] not in VARIABLE_SECTIONS:
            raise UserError(
                f"Cannot vary {key!r}. Vary the preset, or a setting in {', '.join(VARIABLE_SECTIONS)}."
            )
        values = (
            _parse_json_values(value_list)
            if value_list.startswith("[")
            else map(str.strip, value_list.split(","))
        )
        axes[key] = list(dict.fromkeys(filter(None, [*axes.get(key, ()), *values])))
        if not axes[key]:
            raise UserError(f"--vary has no values for {key}. Expected KEY=A,B.")
    return axes


def build_cells(
    axes: Mapping[str, Sequence[str]], load_settings: Callable[[Labels], Settings]
) -> list[GridCell]:
    """Return the distinct cells of the Cartesian product of `axes`, with settings from `load_settings`.

    Raises `UserError` if the product exceeds `MAX_CELLS`.
    """
    if (cell_count := math.prod(map(len, axes.values()))) > MAX_CELLS:
        raise UserError(f"The grid has {cell_count:,} cells; the limit is {MAX_CELLS:,}. Vary fewer values.")
    cells: dict[tuple, GridCell] = {}
    for values in itertools.product(*axes.values()):
        labels = dict(zip(axes, values, strict=True))
        # The isgd preset is the single-model baseline for the ensembles, so it keeps one node.
        if labels.get(PRESET_KEY) == "isgd":
            labels.pop(NODES_KEY, None)
        model = load_settings(labels).model
        if model.nodes == 1 or (model.routing.endswith("bagging") and not model.memberships):
            labels = {key: value for key, value in labels.items() if not key.startswith("model.overlap")}
        cells.setdefault(tuple(labels.items()), GridCell(labels, load_settings(labels)))
    return list(cells.values())


def add_hindsight_cells(
    cells: Sequence[GridCell], get_memberships_path: Callable[[int], Path]
) -> list[GridCell]:
    """Return `cells`, plus a copy with precomputed memberships of each cell that clusters online.

    `get_memberships_path` maps a node count to its memberships file. Raises `UserError` if no cell clusters.
    """
    hindsight_cells = [
        GridCell(
            cell.labels | {HINDSIGHT_KEY: "yes"},
            cell.override_model_settings(memberships=get_memberships_path(model.nodes)),
        )
        for cell in cells
        if (model := cell.settings.model).routing == "clusters" and model.nodes > 1 and not model.memberships
    ]
    if not hindsight_cells:
        raise UserError("--hindsight needs a model that clusters its users, such as cluster-bagging.")
    return [*cells, *hindsight_cells]


def find_baselines(cells: Sequence[GridCell], selectors: Iterable[str]) -> list[int]:
    """Return the index of the baseline cell for each of `cells`.

    Among the cells that match all `KEY=VALUE` `selectors`, it is the one that shares the most labels with the
    cell. Without selectors, it is the first cell. Raises `UserError` if no cell matches.
    """
    required_labels = dict(
        _parse_assignment(text, "--baseline takes KEY=VALUE, such as preset=user-bagging.")
        for text in selectors
    )
    if not required_labels:
        return [0] * len(cells)
    labels = [({HINDSIGHT_KEY: "no"} | cell.labels).items() for cell in cells]
    matches = [index for index, cell_labels in enumerate(labels) if required_labels.items() <= cell_labels]
    if not matches:
        raise UserError(
            f"No cell of the grid has {format_labels(required_labels)}. "
            "--baseline must select one of the varied values."
        )
    return [max(matches, key=lambda index: len(labels[index] & cell_labels)) for cell_labels in labels]


def format_labels(labels: Mapping[str, str]) -> str:
    """Return a short display name for `labels`, such as `user-bagging nodes=4`."""

    def format_label(key: str, value: str) -> str:
        return {PRESET_KEY: value, HINDSIGHT_KEY: key}.get(key, f"{key.removeprefix('model.')}={value}")

    return " ".join(itertools.starmap(format_label, labels.items())) or "as configured"


def _parse_assignment(text: str, usage: str) -> tuple[str, str]:
    """Split `KEY=VALUE`, or raise `UserError(usage)`. Normalizes the key, except a table entry's name."""
    key, separator, value = text.partition("=")
    if not separator:
        raise UserError(usage)
    parts = key.strip().split(".", 2)
    return ".".join([*map(normalize_key, parts[:2]), *parts[2:]]), value.strip()


def _parse_json_values(value_list: str) -> list[str]:
    try:
        return [value if isinstance(value, str) else json.dumps(value) for value in json.loads(value_list)]
    except (ValueError, RecursionError):
        raise UserError("Values that start with [ must be a JSON list.") from None
