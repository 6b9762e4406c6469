"""The changes to a role's state between formats 2 and 3, other than renames.

This module is frozen. Its constants are copies of format-3 definitions, and must not follow later changes.
"""

from collections import Counter
from typing import Any

import msgspec
import numpy as np

from ripieno.pipeline.formats import renames_2

_Fields = dict[str, Any]

_NEVER_EXPIRES = 2**62
"""The expiry time of a known item that has none."""
_GAP_SEGMENT_COUNT = 6
"""Format 2's weight sets by gap: an unused one, four within a visit, and one for the start of a visit."""
_SEEN_AT_COLUMN, _MAX_TIMESTAMP, _DISLIKED_AT_UNKNOWN_TIME = 1, 2**32 - 2**28 - 1, 2**32 - 1
_UNKNOWN_NAME_COUNT = 8
"""The count in a name table of a model's event type, for which the clusterer stored none."""

HALF_LIVES = (30, 200, 2000, 20_000)
_TRENDING_UPDATED_SEQ_COLUMN = 7
_BASELINE_CLOCK_OFFSET = 10**6
"""Added to `trending`'s clock, so that a count far below 1 still has a positive baseline score."""


def convert_state(role: str, arrays: dict[str, Any], metadata: _Fields) -> None:
    """Convert the renamed `arrays` and `metadata` of `role` in place. An array of None gets its default."""
    if role == "ranker":
        _initialize_baseline(arrays)
        _upgrade_ranker(arrays)
        _upgrade_demographics(arrays)
        _replace_quarantine(arrays)
    elif role == "evaluator":
        for name in ("rate_limited_count", "backfill_count", "gap_category_baseline_counts"):
            arrays[f"model.{name}"] = None
    elif role == "clusterer":
        _upgrade_traffic_state(arrays, metadata["seq"])
    _add_name_tables(role, metadata)
    _upgrade_interaction_tables(arrays)


def _initialize_baseline(arrays: dict[str, np.ndarray]) -> None:
    """Start the baseline from the decayed counts of `trending`, which was format 2's baseline."""
    item_stats = arrays["model.members.trending.item_stats"]
    counts = item_stats[:, : len(HALF_LIVES)]
    clocks = item_stats[:, _TRENDING_UPDATED_SEQ_COLUMN, None] + _BASELINE_CLOCK_OFFSET
    log_counts = np.log(counts, out=np.full(counts.shape, -np.inf), where=counts > 0)
    arrays["model.baseline.scores"] = np.fmax(log_counts + clocks * np.log(2) / HALF_LIVES, 0)
    clock = arrays["model.members.trending.seq"].round().astype(np.int64)
    arrays["model.baseline.clock"] = clock + _BASELINE_CLOCK_OFFSET
    arrays["model.baseline.visit_hit_counts"] = arrays.pop("model.diagnostics.baseline_hits")


def _upgrade_ranker(arrays: dict[str, np.ndarray]) -> None:
    arrays.pop("model.mine", None)  # Now derived from the user ids.
    names = [
        renames_2.FEATURES.get(name, name) for name in msgspec.json.decode(arrays["model.features"].tobytes())
    ]
    arrays["model.features"] = np.frombuffer(msgspec.json.encode(names), np.uint8)
    for field in ("values", "first_moments", "second_moments", "step_counts"):
        key = f"model.stackers.gap_correction.scorer.weights.{field}"
        _, *within_visit, visit_start = np.split(arrays[key], _GAP_SEGMENT_COUNT)
        arrays[key] = np.concatenate(within_visit)
        arrays[f"model.stackers.visit_start.scorer.linear.weights.{field}"] = visit_start


def _upgrade_interaction_tables(arrays: dict[str, Any]) -> None:
    """Add an empty pool of dislike times, and cap the timestamps in the range that now refers to it."""
    for key in [key for key in arrays if key.endswith("interactions.cells")]:
        arrays[key.removesuffix("cells") + "dislike_times"] = None
        arrays[key] = arrays[key].copy()
        seen_times = arrays[key][:, _SEEN_AT_COLUMN : _SEEN_AT_COLUMN + 1]
        seen_times[(seen_times > _MAX_TIMESTAMP) & (seen_times != _DISLIKED_AT_UNKNOWN_TIME)] = _MAX_TIMESTAMP


def _upgrade_demographics(arrays: dict[str, Any]) -> None:
    """Store each user's attributes with their keys, which format 2 shared between all users."""
    prefix = "model.members.demographics."
    if f"{prefix}name_hashes" in arrays:
        column_keys = 2 * arrays.pop(f"{prefix}name_hashes") + arrays.pop(f"{prefix}is_numeric")
        is_present = ~np.isnan(arrays[f"{prefix}attributes"]) & arrays[f"{prefix}has_attributes"][:, None]
        arrays[f"{prefix}column_keys"] = column_keys
        arrays[f"{prefix}attribute_keys"] = column_keys * is_present
        arrays[f"{prefix}key_counts"] = None


def _add_name_tables(role: str, metadata: _Fields) -> None:
    """Add a count to each name in the bounded tables of `metadata`."""
    if role == "evaluator":
        metadata["skipped_type_table"] = {"counts": metadata.get("skipped_type_counts", {})}
    if role != "clusterer":
        return
    names = metadata.get("event_types", [])
    metadata["event_types"] = {"names": names, "counts": dict.fromkeys(names, _UNKNOWN_NAME_COUNT)}
    if attribution := metadata.get("attribution"):
        arm_counts, type_counts = {}, Counter[str]()
        for placement, variant, _, _, (impression_count, _, _, event_counts), *_ in attribution[
            "arms"
        ].values():
            arm_counts[msgspec.json.encode((placement, variant)).decode()] = impression_count
            type_counts.update(event_counts)
        attribution["arm_names"] = {"counts": arm_counts}
        attribution["event_types"] = {
            "counts": {name: type_counts[name] for name in attribution["event_types"] if name != "other"}
        }


def _upgrade_traffic_state(arrays: dict[str, Any], event_count: int) -> None:
    """Drop the limits on crowds of new users, and count the `event_count` past events as live."""
    obsolete_names = {"items", "ages", "arrived", "mean_trust", "samples"}
    for key in [key for key in arrays if key.startswith("model.rate_limiter.")]:
        if obsolete_names.intersection(key.split(".")):
            del arrays[key]
    for name in ("live_count", "live_count_since_jump"):
        arrays[f"model.watermark.{name}"] = np.array([event_count])
    for name in ("before_jump_ms", "backfill_count_since_jump"):
        arrays[f"model.watermark.{name}"] = None


def _replace_quarantine(arrays: dict[str, Any]) -> None:
    """Release the quarantined items, and make every known user an established one."""
    arrays.pop("model.item_filter.suspects")
    if (is_quarantined := arrays.pop("model.item_filter.suspected")) is not None:
        expiry_times = arrays["model.item_filter.expiry_times"]
        arrays["model.item_filter.expiry_times"] = np.where(
            is_quarantined & (expiry_times == 0), _NEVER_EXPIRES, expiry_times
        )
    arrays["model.history.first_event_times"] = (arrays["model.history.event_counts"] > 0).astype(np.uint32)
    for name in (
        "item_filter.lacks_best_sellers",
        "item_filter.interaction_count",
        "members.trending.audience",
    ):
        arrays[f"model.{name}"] = None
