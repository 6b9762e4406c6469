"""The evaluation summary: rates and confidence intervals, computed from a `MetricAccumulator`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ripieno.models.evaluation.accumulator import (
    BUCKET_COUNT,
    COMPARED_COLUMN,
    EVENTS_PER_BUCKET,
    FIRST_BASELINE_COLUMN,
    FIRST_STORED_BASELINE_COLUMN,
    HITS_COLUMN,
    METRICS,
    RETURN_VISIT_COLUMN,
    SCORED_COLUMN,
    STORED_LIST_METRICS,
    MetricAccumulator,
    get_denominator_column,
)
from ripieno.models.ranking.baseline import HALF_LIVES
from ripieno.models.ranking.stackers import STACKER_NAMES
from ripieno.models.tables.history import GAP_CATEGORIES

_Z_95 = 1.96
_MAX_TITLE_LENGTH = 120


def build_summary(
    accumulator: MetricAccumulator,
    scorer_names: list[str],
    skipped_counts: dict[str, int],
    event_types: list[str],
    include_served_recall: bool,
) -> dict[str, Any]:
    """Return the metrics of `accumulator` as a JSON-serializable dictionary.

    The baseline is reported at the half-life with the most hits overall, or in a split, on that split.

    Args:
        scorer_names: The source, member or stacker of each row of `accumulator.scorer_counts`.
        skipped_counts: The number of skipped input messages, by reason.
        event_types: The names of the event types, which are numbered from 1.
        include_served_recall: Whether lists are published, which `served_recall` requires.
    """
    totals = accumulator.sums.sum(axis=0)
    baseline_column = FIRST_BASELINE_COLUMN + int(totals[FIRST_BASELINE_COLUMN:].argmax())
    columns = {
        name: column
        for column, name in enumerate(METRICS)
        if include_served_recall or name != "served_recall"
    }
    columns["baseline"] = baseline_column
    recent_start = (
        max((accumulator.event_count - 1) // EVENTS_PER_BUCKET - BUCKET_COUNT + 1, 0) * EVENTS_PER_BUCKET
    )
    overall = _summarize_window(accumulator.sums, columns) | {"coverage": _compute_coverage(accumulator, 0)}
    recent = _summarize_window(accumulator.recent_sums.sum(axis=0, dtype=float), columns)
    recent["coverage"] = _compute_coverage(accumulator, recent_start)
    curve_sums = accumulator.curve[: accumulator.event_count // accumulator.curve_stride].tolist()
    counts = zip(scorer_names, accumulator.scorer_counts.tolist(), strict=True)
    recalls = {name: _compute_rate(hits, scored_count) for name, (hits, scored_count) in counts if hits}
    splits = _summarize_splits(GAP_CATEGORIES, accumulator.gap_category_counts)
    for name, baseline_counts in zip(GAP_CATEGORIES, accumulator.gap_category_baseline_counts, strict=True):
        splits[name]["baseline"] = _compute_rate(baseline_counts[1:].max(), baseline_counts[0])
    return {
        "events": accumulator.event_count,
        "users": int(np.count_nonzero(accumulator.is_active_user)),
        "items": int(np.count_nonzero(accumulator.has_interaction)),
        "skipped": sum(skipped_counts.values()),
        "rate_limited": accumulator.rate_limited_count,
        "backfilled": accumulator.backfill_count,
        "scored": overall["scored"],
        "recall": overall[METRICS[HITS_COLUMN]],
        **{name: overall[name] for name in STORED_LIST_METRICS if name in overall},
        "skipped_by": dict(sorted(skipped_counts.items())),
        "overall": overall,
        "recent": recent,
        "baseline": {
            "half_life": HALF_LIVES[baseline_column - FIRST_BASELINE_COLUMN],
            "recall": overall["baseline"],
        },
        "baselines": {"recall": overall["baseline"]}
        | {
            name: _compute_rate(
                totals[column], totals[RETURN_VISIT_COLUMN if name == "visit_recall" else COMPARED_COLUMN]
            )
            for column, name in enumerate(STORED_LIST_METRICS, FIRST_STORED_BASELINE_COLUMN)
            if name in overall
        },
        "members": {name: recall for name, recall in recalls.items() if name not in STACKER_NAMES},
        "stackers": {name: recall for name, recall in recalls.items() if name in STACKER_NAMES},
        "splits": splits,
        "types": _summarize_splits(event_types, accumulator.event_type_counts[1:]),
        "curve": [
            [
                (point + 1) * accumulator.curve_stride,
                _compute_rate(sums[HITS_COLUMN], sums[SCORED_COLUMN]),
                _compute_rate(sums[baseline_column], sums[SCORED_COLUMN]),
            ]
            for point, sums in enumerate(curve_sums)
        ],
    }


def truncate_titles(sections: dict[str, Any]) -> dict[str, Any]:
    """Return `sections` with the titles of the clusters' items truncated to `_MAX_TITLE_LENGTH`.

    This bounds the size of the summary, which is sent every second and can list hundreds of items.
    """

    def truncate_title(item: dict[str, Any]) -> dict[str, Any]:
        is_too_long = len(item["title"] or "") > _MAX_TITLE_LENGTH
        return item | {"title": item["title"][: _MAX_TITLE_LENGTH - 1] + "…"} if is_too_long else item

    clusters = [
        cluster | {"items": list(map(truncate_title, cluster["items"]))} for cluster in sections["clusters"]
    ]
    return sections | {"clusters": clusters}


def compute_confidence_interval(hits: np.ndarray, scored_counts: np.ndarray) -> list[float]:
    """Return the 95% confidence interval of `hits.sum() / scored_counts.sum()`, clipped to [0, 1].

    Each element is an independent sampling unit. With fewer than two nonempty units, the interval is [0, 1].
    """
    unit_count, count = np.count_nonzero(scored_counts), scored_counts.sum()
    if unit_count < 2:
        return [0.0, 1.0]
    rate = hits.sum() / count
    margin = (
        _Z_95 * np.sqrt(((hits - rate * scored_counts) ** 2).sum() * unit_count / (unit_count - 1)) / count
    )
    return [_compute_rate(max(rate - margin, 0), 1), _compute_rate(min(rate + margin, 1), 1)]


def _summarize_splits(names: Sequence[str], counts: np.ndarray) -> dict[str, Any]:
    rows = zip(names, counts.tolist(), strict=False)
    return {
        name: {"scored": scored_count, "recall": _compute_rate(hits, scored_count)}
        for name, (scored_count, hits) in rows
    }


def _summarize_window(sums: np.ndarray, columns: dict[str, int]) -> dict[str, Any]:
    """Return the rate and confidence interval of each metric in `columns`, from per-group `sums`."""
    pairs = {
        name: (sums[:, column], sums[:, get_denominator_column(name)]) for name, column in columns.items()
    }
    return {
        "scored": int(sums[:, SCORED_COLUMN].sum()),
        **{
            name: _compute_rate(hits.sum(), scored_counts.sum())
            for name, (hits, scored_counts) in pairs.items()
        },
        "intervals": {name: compute_confidence_interval(*pair) for name, pair in pairs.items()},
    }


def _compute_coverage(accumulator: MetricAccumulator, start_event: int) -> float:
    """Return the fraction of items with an interaction that were recommended after event `start_event`."""
    return _compute_rate(
        np.count_nonzero(accumulator.has_interaction & (accumulator.last_recommended_at > start_event)),
        np.count_nonzero(accumulator.has_interaction),
    )


def _compute_rate(hits: Any, count: Any) -> float:
    """Return `hits / count`, or 0 if `count` is 0. Nine decimals resolve one hit in a billion events."""
    return round(float(hits / count), 9) if count else 0.0
