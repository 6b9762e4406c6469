"""Migration from format 1 to format 2, which names members, features and scorers, and adds rate limits.

This module is frozen. Its constants are copies of format-2 definitions, and must not follow later changes.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import msgspec
import numpy as np

_Snapshot = dict[str, Any]
"""Arrays by key. None marks a field, or a nested state, that keeps its initial value."""


class _Member(NamedTuple):
    name: str
    sources: tuple[str, ...] = ()
    features: tuple[str, ...] = ()


_HALF_LIVES = (30, 200, 2000, 20_000)
_MEMBERS_BY_CLASS_NAME = {
    "Votes": _Member("nodes", ("nodes",)),
    "Transitions": _Member("transitions", ("transitions_last", "transitions")),
    "ItemNeighbours": _Member("item_neighbours", ("item_neighbours", "item_neighbours_last")),
    "UserNeighbours": _Member("user_neighbours", ("user_neighbours",)),
    "Trending": _Member(
        "trending",
        tuple(f"trending_{half_life}" for half_life in _HALF_LIVES),
        (*(f"count_{half_life}" for half_life in _HALF_LIVES), "total", "rest", "age", "unlike_last"),
    ),
    "Sequence": _Member(
        "sequence",
        features=("log_chance", "affinity", "affinity_to_last", "affinity_to_latest", "last_would_follow"),
    ),
    "Repeats": _Member("repeats", ("often", "lately"), ("times_taken", "taken_ago")),
    "Content": _Member("content", ("content", "new_items"), ("like_last", "like_latest")),
    "Demographics": _Member("demographics", ("demographics",), ("lift",)),
}
_FORMAT_1_MEMBERS = tuple(member.name for member in _MEMBERS_BY_CLASS_NAME.values())
_EAGER_MEMBERS = frozenset(_FORMAT_1_MEMBERS[:6])
"""The members that format 1 activated at startup. It activated the others lazily."""
_FORMAT_2_MEMBERS = (
    *("nodes", "transitions", "item_neighbours", "user_neighbours", "trending", "sequence", "taste"),
    *("together", "repeats", "types", "content", "words", "embeddings", "demographics"),
)
_SOURCES = [source for member in _MEMBERS_BY_CLASS_NAME.values() for source in member.sources]
_SCORERS = [*_SOURCES, "sequence", "linear", "network", "blend"]
_BASE_FEATURES = ["linear", "network", "bias", "events", "visit_events", "instant_events", "prescore"]

_KEY_RENAMES = {
    "notes": "metadata",
    "model.board.": "model.shortlist.",
    "model.member": "model.has_user",
    "learner.tallies": "learner.statistics",
    "model.judges.": "model.diagnostics.",
    "stack.levels.": "stack.stackers.",
    "stack.screen.catalogue.": "stack.filter.",
    **{f"members.{cls}.": f"members.{member.name}." for cls, member in _MEMBERS_BY_CLASS_NAME.items()},
}
"""A pattern that ends with a dot matches anywhere in a key. Any other matches a suffix."""
_OBSOLETE_LEARNER_FIELDS = (
    "key factors width iterations learning_rate regularization side_effects "
    "learned statistics owners targets contexts"
)
_OBSOLETE_FIELDS = {
    "clusterer": {"model.router.": "key by_instance by_user by_clusters top least nmf.inertia"},
    "nodes": {
        "model.": "votes catch_up",
        "model.learner.": _OBSOLETE_LEARNER_FIELDS,
        "model.shortlist.": "hand credits slots.limit",
    },
    "ranker": {
        "model.": "train_every list_length",
        "model.stack.": "by_votes stacked last_stacker features.rows features.units features.row_of",
        **{f"model.stack.members.{name}.": "source feature" for name in _FORMAT_1_MEMBERS},
        "model.stack.members.nodes.": "source feature items scores",
        "model.stack.members.sequence.learner.": _OBSOLETE_LEARNER_FIELDS,
        "model.stack.stackers.network.": "inner.rate inner.gradient outer.rate outer.gradient",
        **{
            f"model.stack.stackers.{name}.": "rows weights.rate weights.gradient"
            for name in ("linear", "blender", "corrector")
        },
    },
    "evaluator": {"model.": "judges"},
}
"""By role and key prefix (after `_KEY_RENAMES`), the space-separated fields that format 2 does not store."""

_WEIGHT_SET_COUNTS = {"linear.weights": 1, "blender.weights": 1, "corrector.weights": 6, "network.inner": 1}
_SCORED_COLUMN = 8
_TOTAL_COLUMN, _LAST_SEQ_COLUMN, _RETAINED_COLUMN_COUNT = 4, 5, 7
"""Of the trending member's `records`."""
_UNLIMITED_SECONDS, _DAY_SECONDS = 2**40, 86_400
_NO_EXPIRY, _WITHDRAWN = 2**62, -1
"""Values of the item filter's `until`."""
_MIN_ESTABLISHED_SUPPORT, _MAX_USER_AGE = 3, 255
_CUTOFF, _DECAYED_COUNT_SCALE, _SIMD_LANES = 20, 256, 32
_MEAN_EVENTS_PER_VISIT = 8
_HASH_MULTIPLIER = 0x9E3779B1

_ID_PADDING = " \t\n\r\0\xa0\u200b\u3000\ufeff"
_PLACEHOLDER_IDS = frozenset(
    [
        *("undefined", "null", "none", "nil", "nan", "n/a", "#n/a", "<na>", "<nil>", "\\n"),
        *("(not set)", "(none)", "(null)", "(other)", "[object object]", "{}", "[]"),
        "00000000-0000-0000-0000-000000000000",
    ]
)

_EVENT_DTYPE = np.dtype(
    [
        ("time", "<i8"),
        ("clock", "<i8"),
        ("user", "<u4"),
        ("item", "<u4"),
        ("weight", "<f4"),
        ("trend", "<f4"),
        ("type", "u1"),
        ("hides", "?"),
        ("shared", "?"),
        ("stale", "?"),
    ]
)
_TEST_DTYPE = np.dtype(
    [("seq", "<i8"), ("user", "<u4"), ("item", "<u4"), ("type", "u1"), ("situation", "u1"), ("scored", "?")]
)
_BLOCK_DTYPES = (
    *map(np.dtype, ("?", "u1", "<u2", "<u4", "<u8", "<i8", "<f4", "<f8")),
    _EVENT_DTYPE,
    _TEST_DTYPE,
)
"""A block stores an array as `[index in this tuple, shape, raw bytes]`."""


def upgrade_saved_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Convert the member list in a saved model's `settings`."""
    model = settings["model"]
    return settings | {"model": model | {"members": _upgrade_members(tuple(model["members"]))}}


def _upgrade_members(members: tuple[str, ...]) -> tuple[str, ...]:
    """A model with all built-in `members` of format 1 gets all of format 2. New ones start at weight 0."""
    return _FORMAT_2_MEMBERS if members == _FORMAT_1_MEMBERS else members


def infer_logged_members(fixed_settings: Mapping[str, Any]) -> tuple[str, ...] | None:
    """Format 1 stored the members among the intake state's `fixed_settings`."""
    if "model.members" not in fixed_settings:
        return None
    return _upgrade_members(tuple(fixed_settings["model.members"]))


def infer_logged_settings(rules: dict[str, Any], members: tuple[str, ...] | None) -> dict[str, Any]:
    """Of the settings that format 2 logs, format 1 stored only `rules` and `members`."""
    settings: dict[str, Any] = {"rules": rules} if rules else {}
    return settings if members is None else settings | {"model.members": list(members)}


def find_external_topics(topics: Iterable[str], apps: Iterable[str]) -> list[str]:
    """Return the `topics` that belong to none of `apps`. Format 1 did not store how to decode them."""
    prefixes = tuple(f"{app}." for app in apps)
    return [topic for topic in topics if not topic.startswith(prefixes)]


def upgrade_part(part: list[Any]) -> list[Any]:
    """Convert a block's `part`, given as `[tag, *fields]`."""
    tag = part[0]
    if tag == "Routed":
        events = _build_records(_EVENT_DTYPE, "user item time clock weight hides", part[2:-2])
        events["shared"] = events["trend"] = 1
        return [*part[:2], _encode_array(events), *part[-2:]]
    if tag == "Events":
        (event_count,) = part[5][1]
        return [*part, _encode_array(np.zeros(event_count, "<f8")), [None] * event_count]
    if tag == "Predictions":
        tests = _build_records(_TEST_DTYPE, "seq user item scored situation", part[1:6])
        lists_before, hits, lists_after = part[6:]
        lists = np.zeros((len(tests), 2, 2 * _CUTOFF), "<u4")
        for index, items in enumerate(map(_decode_array, (lists_before, lists_after))):
            lists[:, index, : items.shape[1]] = items
        return [tag, _encode_array(tests), _encode_array(lists), hits, _SCORERS]
    return part


def _encode_array(array: np.ndarray) -> list[Any]:
    return [_BLOCK_DTYPES.index(array.dtype), array.shape, array.tobytes()]


def _decode_array(encoded: list[Any]) -> np.ndarray:
    dtype_index, shape, data = encoded
    return np.frombuffer(data, _BLOCK_DTYPES[dtype_index]).reshape(shape)


def _build_records(dtype: np.dtype, field_names: str, encoded_columns: list[Any]) -> np.ndarray:
    """Combine `encoded_columns`, one per space-separated field name. Other fields of `dtype` are 0."""
    records = np.zeros(encoded_columns[0][1], dtype)
    for name, column in zip(field_names.split(), encoded_columns, strict=True):
        records[name] = _decode_array(column)
    return records


def upgrade_state(role: str, stored_arrays: dict[str, np.ndarray]) -> _Snapshot:
    """Convert the snapshot `stored_arrays` of `role`, without modifying it."""
    arrays: _Snapshot = {_rename_key(key): array for key, array in stored_arrays.items()}
    metadata = msgspec.msgpack.decode(arrays["metadata"].data)
    if role == "ranker":
        _upgrade_ranker(arrays, metadata)
        _upgrade_item_filter(arrays, metadata)
    elif role == "clusterer":
        _upgrade_clusterer(arrays, metadata)
    elif role == "nodes":
        _upgrade_node(arrays)
    elif role == "evaluator":
        _upgrade_evaluator(arrays, metadata)
    for key in list(arrays):
        if key.endswith("recents.items"):
            prefix = key.removesuffix("items")
            arrays[f"{prefix}last"] = arrays[key][:, :1]
            _pool_user_lists(arrays, prefix, arrays[key], min_item_count=2)
        elif key.endswith("pairs.cells"):
            _upgrade_interaction_table(arrays, key.removesuffix("cells"))
    arrays["metadata"] = np.frombuffer(msgspec.msgpack.encode(metadata), np.uint8)
    for prefix, field_names in _OBSOLETE_FIELDS[role].items():
        for name in field_names.split():
            arrays.pop(prefix + name, None)
    return arrays


def _rename_key(key: str) -> str:
    for old, new in _KEY_RENAMES.items():
        if key.endswith(old) or (old.endswith(".") and old in key):
            key = key.replace(old, new)
    return key


def _mark_new_fields(arrays: _Snapshot, prefix: str, field_names: str) -> None:
    """Mark the space-separated `field_names` under `prefix` to keep their initial values."""
    arrays |= {prefix + name: None for name in field_names.split()}


def _set_fields(arrays: _Snapshot, prefix: str, fields: Mapping[str, np.ndarray]) -> None:
    arrays |= {prefix + name: array for name, array in fields.items()}


def _pool_user_lists(
    arrays: _Snapshot,
    prefix: str,
    items: np.ndarray,
    scores: np.ndarray | None = None,
    min_item_count: int = 1,
) -> None:
    """Store per-user `items` and `scores` as a pool, with a row for each user who has `min_item_count`."""
    owners = np.append(0, 1 + np.flatnonzero(items[1:, min_item_count - 1])).astype(np.uint32)
    row_by_user = np.zeros(len(items), np.uint32)
    row_by_user[owners] = np.arange(len(owners))
    fields = {
        "size": np.array([len(owners)]),
        "last_user": np.array([int(owners[-1])]),
        "row_of": row_by_user,
        "items": items[owners],
        "scores": np.zeros((len(owners), 0), np.float32) if scores is None else scores[owners],
        "owners": owners,
        "next_free": np.zeros_like(owners),
    }
    _set_fields(arrays, prefix, fields)
    _mark_new_fields(arrays, prefix, "free hand")


def _upgrade_interaction_table(arrays: _Snapshot, prefix: str) -> None:
    """Shrink each one-entry hash table from four cells to two, and put the other two on the free list."""
    cells = arrays[f"{prefix}cells"][: arrays[f"{prefix}used"].item()].copy()
    free_list_heads = arrays[f"{prefix}free"].copy()
    starts = arrays[f"{prefix}starts"][arrays[f"{prefix}sizes"] == 1]
    cell_indexes = starts[:, None] + np.arange(4)
    entries, cells[cell_indexes] = cells[cell_indexes].max(axis=1), 0
    cells[starts + (entries[:, 0].astype(np.int64) * _HASH_MULTIPLIER >> 15 & 1)] = entries
    free_list = np.append(0, starts + 2)
    cells[starts + 2, 0], free_list_heads[1] = free_list[:-1], free_list[-1]
    all_starts = arrays[f"{prefix}starts"].astype(np.uint32)
    _set_fields(arrays, prefix, {"cells": cells, "free": free_list_heads, "starts": all_starts})


def _upgrade_clusterer(arrays: _Snapshot, metadata: dict[str, Any]) -> None:
    """The rate limiter is new, and treats every existing user as established."""
    is_known_user = arrays["model.clock.active"] > 0
    arrays["model.limiter.arrived"] = is_known_user.astype(np.uint32)
    arrays["model.limiter.ages"] = is_known_user * np.uint8(_MAX_USER_AGE)
    arrays["model.untracked"] = np.array([len(metadata["items"]["names"])])
    _mark_new_fields(arrays, "model.limiter.", "live backfill mean_trust samples")
    _mark_new_fields(arrays, "model.", "clock.witnesses pairs withdrawn")


def _upgrade_node(arrays: _Snapshot) -> None:
    credits = np.zeros(len(arrays["model.shortlist.slots.items"]), np.uint8)
    stored_credits = arrays["model.shortlist.credits"][: len(credits)]
    credits[: len(stored_credits)] = stored_credits
    arrays["model.shortlist.slots.credits"] = credits
    arrays["model.shortlist.slots.hand"] = arrays["model.shortlist.hand"]
    if "model.learner.owners" in arrays:
        _upgrade_learner(arrays, "model.learner.", copy_count=1)


def _upgrade_learner(arrays: _Snapshot, prefix: str, copy_count: int) -> None:
    """Order the replay buffer from its oldest example, and replace its user column with linked lists.

    Each embedding is repeated `copy_count` times along its last axis.
    """
    learned_count, statistics = arrays[f"{prefix}learned"].item(), arrays[f"{prefix}statistics"]
    capacity = len(arrays[f"{prefix}owners"])
    example_count = min(learned_count, capacity)
    order = np.arange(learned_count - example_count, learned_count) % capacity
    owners = arrays[f"{prefix}owners"][order]
    order_by_owner = owners.argsort(kind="stable")
    previous_offsets = np.zeros(example_count, np.uint32)
    previous_offsets[order_by_owner[1:]] = np.diff(order_by_owner) * (np.diff(owners[order_by_owner]) == 0)
    latest_by_user = np.zeros(arrays["rows"][0], np.int64)
    np.maximum.at(latest_by_user, owners, np.arange(1, example_count + 1) * (owners > 0))
    fields = {
        "squares": statistics[:, :3],
        "reservoir.count": np.array([example_count]),
        "reservoir.held": statistics[:, 3],
        "reservoir.steps": previous_offsets,
        "reservoir.latest": latest_by_user,
        **{f"reservoir.{name}": arrays[prefix + name][order] for name in ("targets", "contexts")},
        **{name: np.tile(arrays[prefix + name], copy_count) for name in ("inputs", "leads", "outputs")},
    }
    _set_fields(arrays, prefix, fields)
    _mark_new_fields(arrays, prefix, "waiting owed weights hidden")


def _upgrade_evaluator(arrays: _Snapshot, metadata: dict[str, Any]) -> None:
    scored_count = int(arrays["model.sums"][:, _SCORED_COLUMN].sum())
    arrays["model.scorers"] = np.array([(hits, scored_count) for hits in arrays["model.judges"].tolist()])
    metadata["scorers"] = _SCORERS
    for key in ("model.sums", "model.recent", "model.curve"):
        arrays[key] = np.insert(arrays[key], [_SCORED_COLUMN] + [_SCORED_COLUMN + 1] * 5, 0, axis=-1)
    user_capacity, item_capacity = arrays["rows"].tolist()
    # A served list could contain item indexes beyond the evaluator's capacity.
    extra_rows = max(int(arrays["model.served"].max()) + 2 - item_capacity, 0)
    extra_rows += -extra_rows % _SIMD_LANES
    arrays["rows"] = np.array([user_capacity, item_capacity + extra_rows])
    for key in ("model.taken", "model.listed"):
        arrays[key] = np.pad(arrays[key], (0, extra_rows))
    for key in ("model.served", "model.basket"):
        _pool_user_lists(arrays, f"{key}.", np.pad(arrays.pop(key), ((0, 0), (0, _CUTOFF))))
    _mark_new_fields(arrays, "model.", "visit types")


def _upgrade_item_filter(arrays: _Snapshot, metadata: dict[str, Any]) -> None:
    """Infer which items have catalogue entries, and withdraw those with placeholder ids such as `null`."""
    prefix = "model.stack.filter."
    expiry_times = arrays[f"{prefix}until"].copy()
    placeholder_rows = [
        row
        for row, item_id in enumerate(metadata["items"]["names"])
        if item_id.strip(_ID_PADDING).lower() in _PLACEHOLDER_IDS
    ]
    expiry_times[placeholder_rows] = _WITHDRAWN
    support = arrays["model.stack.members.trending.records"][:, _TOTAL_COLUMN].astype(np.float32)
    is_in_catalogue = (expiry_times != 0) & ((expiry_times < _NO_EXPIRY) | (support == 0))
    is_in_catalogue[[*metadata["titles"], *metadata["categories_of"]]] = True
    is_established = (support >= _MIN_ESTABLISHED_SUPPORT) & (expiry_times != _WITHDRAWN)
    fields = {
        "until": expiry_times,
        "restricted": arrays[f"{prefix}restricted"] | bool(placeholder_rows),
        "support": support,
        "described": is_in_catalogue,
        "established": np.bincount(is_in_catalogue[is_established], minlength=2),
    }
    _set_fields(arrays, prefix, fields)
    _mark_new_fields(arrays, prefix, "suspected suspects")


def _upgrade_ranker(arrays: _Snapshot, metadata: dict[str, Any]) -> None:
    stack = "model.stack."
    features = _infer_feature_names(arrays)
    if {feature.partition(".")[0] for feature in features} >= _EAGER_MEMBERS:
        metadata["members"] = list(_FORMAT_2_MEMBERS)
    for key, names in {
        f"{stack}features": features,
        f"{stack}screen.sources": _SOURCES,
        "model.diagnostics.scorers": _SCORERS[:-1],
    }.items():
        arrays[key] = np.frombuffer(msgspec.json.encode(names), np.uint8)
    arrays[f"{stack}repeats_allowed"] = arrays[f"{stack}members.repeats.active"]
    for name, set_count in _WEIGHT_SET_COUNTS.items():
        key = f"{stack}stackers.{name}.steps"
        arrays[key] = arrays[key].reshape(set_count, -1)[:, 0]
    arrays[f"{stack}screen.weights"] = arrays[f"{stack}screen.weights"][[0, 1, 1]]
    # Format 1 did not count visits, so estimate them from the event counts.
    arrays[f"{stack}history.visits"] = arrays[f"{stack}history.events"] // _MEAN_EVENTS_PER_VISIT
    cells = arrays[f"{stack}history.pairs.cells"]
    decayed_counts = cells[:, -1:].clip(max=2**20) * _DECAYED_COUNT_SCALE
    arrays[f"{stack}history.pairs.cells"] = np.hstack([cells, decayed_counts])
    _mark_new_fields(arrays, "model.", "diagnostics.baseline_hits")
    _mark_new_fields(arrays, stack, "visits stackers.greeter history.usual_gap history.backfill")
    _upgrade_member_states(arrays, f"{stack}members.")
    seen_seconds = arrays[f"{stack}history.pairs.seen_for"].item()
    metadata["rules"] = {
        "list_length": arrays["model.list_length"].item(),
        "repeats": seen_seconds < 0,
        "seen_days": max(seen_seconds, 1) / _DAY_SECONDS if 0 <= seen_seconds < _UNLIMITED_SECONDS else None,
        "exclude_categories": metadata.pop("excluded_categories"),
    }


def _infer_feature_names(arrays: _Snapshot) -> list[str]:
    """Return the feature names by row. Format 1 stored only each member's first row, or 0 if it had none."""
    names_by_row = dict(enumerate(_BASE_FEATURES))
    for member in _MEMBERS_BY_CLASS_NAME.values():
        if first_row := arrays[f"model.stack.members.{member.name}.feature"].item():
            sources = () if member.name == "trending" else member.sources
            names = [
                *member.features,
                *(f"{source}.{form}" for source in sources for form in ("log", "share")),
            ]
            names_by_row |= {row: f"{member.name}.{name}" for row, name in enumerate(names, first_row)}
    return [names_by_row[row] for row in range(len(names_by_row))]


def _upgrade_member_states(arrays: _Snapshot, prefix: str) -> None:
    """Convert the members under `prefix`, and drop the inactive ones, which then start empty."""
    trending, nodes = f"{prefix}trending.", f"{prefix}nodes."
    columns = [*range(_RETAINED_COLUMN_COUNT), _LAST_SEQ_COLUMN]
    arrays[f"{trending}records"] = arrays[f"{trending}records"][:, columns]
    arrays[f"{trending}seq"] = arrays[f"{trending}seq"].astype(float)
    _mark_new_fields(arrays, trending, "usual_rest turn users items effects")
    _mark_new_fields(arrays, prefix, "sequence.likeliest repeats.takings")
    _pool_user_lists(arrays, f"{nodes}votes.", arrays[f"{nodes}items"], arrays[f"{nodes}scores"])
    if arrays[f"{prefix}sequence.active"].item():
        _upgrade_learner(arrays, f"{prefix}sequence.learner.", copy_count=2)
    for name in _FORMAT_1_MEMBERS:
        if not arrays[f"{prefix}{name}.active"].item():
            for key in [key for key in arrays if key.startswith(f"{prefix}{name}.")]:
                del arrays[key]
