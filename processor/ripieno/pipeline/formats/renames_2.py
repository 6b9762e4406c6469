"""The table of names that changed from format 2 to format 3. This module is frozen.

A table maps an old name to its new name, or to a pair of its new name and the table of its own fields.
Names that are not listed are unchanged. In a snapshot key, a new name can add levels, or remove one if empty.
"""

Renames = dict[str, "str | tuple[str, Renames]"]

_USER_LISTS: Renames = {
    "free": "free_list_head",
    "hand": "eviction_cursor",
    "last_user": "max_user",
    "row_of": "row_by_user",
    "owners": "user_by_row",
}
_RECENT_ITEMS = "recent_items", _USER_LISTS | {"last": "last_items"}
_INTERACTIONS: tuple[str, Renames] = (
    "interactions",
    {
        "used": "used_cell_count",
        "seen_for": "seen_ttl_seconds",
        "free": "free_list_heads",
        "starts": "offsets",
    },
)
_ITEM_CACHE: Renames = {"hand": "eviction_cursor", "slot_of": "slot_by_item", "credits": "reference_counts"}
_DENSE_LAYER: Renames = {"values": "weights", "means": "averaged_weights", "squares": "squared_gradients"}
_LEARNER: Renames = {
    "last_item": "max_item",
    "waiting": "pending_event_count",
    "owed": "pending_example_count",
    "outputs": "output_vectors",
    "inputs": "input_vectors",
    "squares": "squared_gradients",
    "weights": "pending_weights",
    "leads": "last_item_vectors",
    "users": "user_vectors",
    "knows_user": "is_user_initialized",
    "knows_item": "is_item_initialized",
    "reservoir": (
        "replay_buffer",
        {
            "count": "total_count",
            "steps": "previous_offsets",
            "latest": "last_example_ids",
            "held": "target_counts",
        },
    ),
    "hidden": (
        "hidden_layer",
        {"inner": ("input_layer", _DENSE_LAYER), "outer": ("output_layer", _DENSE_LAYER)},
    ),
}
_LEARNING_MEMBER: Renames = {"learner": ("learner", _LEARNER), "likeliest": ("retriever", _ITEM_CACHE)}
_SIMILARITY_MEMBER: Renames = {
    "postings": (
        "postings",
        {
            "items": "item_count",
            "older": "next_entries",
            "newer": "previous_entries",
            "newest": "heads",
            "sizes": "posting_counts",
        },
    ),
    "events": "event_counts",
    "steps": "transition_counts",
}
_MEMBERS: Renames = {
    "nodes": ("nodes", {"votes": ("votes", _USER_LISTS)}),
    "item_neighbours": ("item_neighbours", {"counts": "item_counts"}),
    "user_neighbours": ("user_neighbours", {"takers": "recent_users", "turns": "write_indices"}),
    "trending": (
        "trending",
        {
            "turn": "undo_index",
            "usual_rest": "mean_log_gap",
            "records": "item_stats",
            "users": "undo_users",
            "items": "undo_items",
            "effects": "undo_deltas",
            "leaders": "top_items",
        },
    ),
    "sequence": ("sequence", _LEARNING_MEMBER),
    "taste": ("taste", _LEARNING_MEMBER),
    "together": (
        "together",
        _LEARNING_MEMBER | {"owners": "basket_users", "sizes": "basket_sizes", "turns": "last_seqs"},
    ),
    "repeats": ("repeats", {"takings": "repeat_counts"}),
    "types": (
        "types",
        {"items": "recent_items", "types": "recent_types", "counts": "type_stats", "weights": "item_stats"},
    ),
    "content": ("content", {"norms": "inverse_norms", "leaders": "top_items", "newest": "new_items"}),
    "words": ("words", _SIMILARITY_MEMBER),
    "embeddings": ("embeddings", _SIMILARITY_MEMBER),
    "demographics": (
        "demographics",
        {
            "updates": "update_count",
            "next_fit": "next_fit_update_count",
            "waiting": "pending_user_count",
            "described": "has_attributes",
            "spans": "attribute_ranges",
            "numeric": "is_numeric",
            "columns": "name_hashes",
            "unsorted": "pending_users",
            "counts": "item_counts",
            "totals": "group_totals",
            "leaders": "top_items",
        },
    ),
}
_HISTORY: Renames = {
    "usual_gap": "mean_log_gap",
    "recents": _RECENT_ITEMS,
    "backfill": ("backfill", {"owners": "users"}),
    "pairs": _INTERACTIONS,
    "times": "last_event_times",
    "events": "event_counts",
    "visits": "visit_counts",
    "visit_events": "visit_event_counts",
    "instant_events": "instant_event_counts",
}
_ITEM_FILTER: Renames = {
    "restricted": "has_restrictions",
    "until": "expiry_times",
    "banned": "is_banned",
    "described": "is_in_catalog",
    "established": "established_counts",
}
_ADAM: Renames = {"means": "first_moments", "squares": "second_moments", "steps": "step_counts"}
_LINEAR: Renames = {"weights": ("weights", _ADAM)}
_MLP: Renames = {"inner": ("hidden_layer", _ADAM), "outer": ("output_layer", _ADAM)}
_STACKERS: Renames = {
    "linear": ("linear.scorer", _LINEAR),
    "network": ("network.scorer", _MLP),
    "blender": ("blend.scorer", _LINEAR),
    "corrector": ("gap_correction.scorer", _LINEAR),
    "greeter": ("visit_start.scorer.mlp", _MLP),
}
_STACK: Renames = {
    "members": ("members", _MEMBERS),
    "history": ("history", _HISTORY),
    "filter": ("item_filter", _ITEM_FILTER),
    "screen": "pre_ranker",
    "stackers": ("stackers", _STACKERS),
    "visits": (
        "visit_buffer",
        {
            "turn": "write_index",
            "times": "last_event_times",
            "sizes": "candidate_counts",
            "taken": "target_weights",
            "shares": "contributions",
        },
    ),
}
_RATE_COUNTER: Renames = {"units": "increments"}
_RATE_COUNTERS: Renames = {
    "users": ("by_user", _RATE_COUNTER),
    "pairs": ("by_user_item", _RATE_COUNTER),
}
_NMF: Renames = {
    "unit": "increment",
    "recents": _RECENT_ITEMS,
    "weights": "item_weights",
    "totals": "cluster_totals",
}

MODELS: dict[str, Renames] = {
    "clusterer": {
        "untracked": "first_tracked_item",
        "clock": (
            "watermark",
            {
                "time": "time_ms",
                "latest": "sample_times",
                "witnesses": "sample_users",
                "active": "last_active_ms",
            },
        ),
        "limiter": (
            "rate_limiter",
            {
                "live": ("live_counters", _RATE_COUNTERS),
                "backfill": ("backfill_counters", _RATE_COUNTERS),
            },
        ),
        "router": ("node_router", {"nmf": ("nmf", _NMF), "nodes": "assignments"}),
        "pairs": _INTERACTIONS,
        "withdrawn": "is_withdrawn",
    },
    "nodes": {
        "refreshed": "refresh_slot",
        "learner": ("learner", _LEARNER),
        "shortlist": ("shortlist", {"slots": ("slots", _ITEM_CACHE)}),
        "recents": _RECENT_ITEMS,
        "pairs": _INTERACTIONS,
        "has_user": "is_assigned_user",
        "missed": "missed_event_counts",
    },
    "ranker": {
        "stack": ("", _STACK),
        "diagnostics": ("diagnostics", {"samples": "sample_counts"}),
    },
    "evaluator": {
        "events": "event_count",
        "stride": "curve_stride",
        "recent": "recent_sums",
        "situations": "gap_category_counts",
        "types": "event_type_counts",
        "active": "is_active_user",
        "served": ("served_lists", _USER_LISTS),
        "basket": ("basket_lists", _USER_LISTS),
        "visit": ("visit_lists", _USER_LISTS),
        "scorers": "scorer_counts",
        "taken": "has_interaction",
        "listed": "last_recommended_at",
    },
}
"""The components of snapshot keys after `model.`, by role."""

_VOCABULARY: Renames = {"free": "free_rows", "dropped": "dropped_hashes"}
METADATA: dict[str, Renames] = {
    "clusterer": {
        "next_report": "next_report_seq",
        "withdrawals": "withdrawal_count",
        "hindsight": "fixed_memberships",
        "types": "event_types",
        "users": ("users", _VOCABULARY),
        "items": ("items", _VOCABULARY),
        "aliases": (
            "aliases",
            {"visitors_of": "visitors_by_user", "users_of": "users_by_visitor", "former": "former_accounts"},
        ),
        "duplicates": ("duplicates", {"ring": "ring_buffer", "turn": "write_index"}),
        "erasures": ("erasures", {"times": "cutoffs", "latest": "max_event_cutoff_ms"}),
        "ledger": (
            "attribution",
            {
                "viewers": "users",
                "next_arm": "next_arm_id",
                "types": "event_types",
                "list_bytes": "impression_bytes",
                "until_sweep": "cleanup_countdown",
                "earliest": "min_timestamp_ms",
            },
        ),
    },
    "nodes": {},
    "ranker": {
        "categories_of": "categories_by_item",
        "now": "watermark_ms",
        "parent_of": "parent_by_item",
        "types": "event_types",
        **{name: (name, _VOCABULARY) for name in ("users", "items", "categories", "parents")},
    },
    "evaluator": {
        "skipped": "skipped_counts",
        "skipped_types": "skipped_type_counts",
        "types": "event_types",
        "scorers": "scorer_names",
    },
}
"""The fields of a snapshot's `metadata`, by role."""

FEATURES = {
    "events": "event_count",
    "visit_events": "visit_event_count",
    "instant_events": "instant_event_count",
    "prescore": "prerank_score",
    "types.last_again": "types.last_repeat_rate",
    "types.own_again": "types.candidate_repeat_rate",
    "types.own_weight": "types.candidate_weight",
    "trending.rest": "trending.events_since_last",
    "trending.unlike_last": "trending.popularity_gap",
    "repeats.times_taken": "repeats.count",
    "repeats.taken_ago": "repeats.recency",
    "repeats.habit": "repeats.decayed_count",
    "repeats.per_visit": "repeats.count_per_visit",
    "repeats.repeated": "repeats.repeat_rate",
    "repeats.own_repeated": "repeats.seen_repeat_rate",
    "repeats.this_week": "repeats.week_decay",
    "sequence.log_chance": "sequence.log_probability",
    "sequence.affinity_to_latest": "sequence.affinity_to_recent",
    "sequence.last_would_follow": "sequence.reverse_affinity",
    "sequence.hidden": "sequence.hidden_output",
    "content.like_last": "content.similarity_to_last",
    "content.like_latest": "content.similarity_to_recent",
    "words.like_last": "words.similarity_to_last",
    "embeddings.like_last": "embeddings.similarity_to_last",
    "words.like_latest": "words.similarity_to_recent",
    "embeddings.like_latest": "embeddings.similarity_to_recent",
}
"""The names in the ranker's list of features."""

_INTAKE_STATE: Renames = {
    "shape": "immutable_settings",
    "inputs": "input_offsets",
    "unsaved": "events_since_barrier",
    "dead_letters": "dead_letter_count",
    "recent": "recent_dead_letters",
    "erasures": "loaded_erasure_topics",
}
ENVELOPE: Renames = {
    "number": "block_number",
    "events": "event_count",
    "barrier": "is_barrier",
    "intake": ("intake", _INTAKE_STATE),
}
MANIFEST: Renames = {
    "resume_at": "resume_offset",
    "pages_at": "first_page_offset",
    "arithmetic": "platform_fingerprint",
}
BACKUP_PROGRESS: Renames = {"dead_letters": "dead_letter_count"}
BACKUP_POSITION: Renames = {
    "tail": "tail_checksums",
    "since": "min_timestamp_ms",
    "until": "max_timestamp_ms",
}
