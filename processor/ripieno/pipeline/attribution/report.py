"""The summary's `placements` section: metrics per arm, and differences between a placement's variants."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from ripieno.pipeline.attribution import intervals
from ripieno.pipeline.attribution.intervals import ALPHA, Interval, RatioEstimator
from ripieno.pipeline.blocks.arms import Arm

METRICS = ("click_rate", "value_per_user")
"""Metrics reported for every arm, in addition to `events_per_user` for each event type."""

_CONTROL_VARIANT = "control"


def build_placement_report(
    arms: Iterable[Arm], configured_variants: Mapping[str, Sequence[str]]
) -> list[dict[str, Any]]:
    """Return one report row per arm, sorted by placement and variant.

    `configured_variants` maps each placement to its variant names in config order. The control is the first
    of them that has an arm, else the variant named "control", else the first by name.
    """
    sorted_arms = sorted(arms, key=lambda arm: (arm.placement or "", arm.variant or ""))
    return [
        row
        for placement, placement_arms in groupby(sorted_arms, lambda arm: arm.placement)
        for row in _iter_placement_rows(list(placement_arms), configured_variants.get(placement or "", ()))
    ]


def iter_differences(row: Mapping[str, Any]) -> Iterator[tuple[str, str, Mapping[str, Any]]]:
    """Yield (metric, event type or "", difference) for each difference in the report `row`."""
    if differences := row["differences"]:
        yield from ((metric, "", differences[metric]) for metric in METRICS)
        yield from (
            ("events_per_user", event_type, difference)
            for event_type, difference in differences["events_per_user"].items()
        )


def _iter_placement_rows(arms: list[Arm], configured_variants: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Yield the rows of one placement's `arms`, comparing each variant with the control."""
    variants = {arm.variant: arm for arm in arms if arm.variant is not None}
    control = next(
        (variants[name] for name in (*configured_variants, _CONTROL_VARIANT, *variants) if name in variants),
        None,
    )
    event_types = sorted({event_type for arm in arms for event_type in arm.sums.event_counts})
    # Bonferroni correction: ALPHA bounds the family-wise error rate of a placement's differences.
    alpha = ALPHA / max(len(variants) - 1, 1) / (len(METRICS) + len(event_types))
    for arm in arms:
        baseline = control if arm.variant is not None and arm is not control else None
        yield _build_arm_row(arm, event_types) | {
            "against": baseline and baseline.variant,
            "differences": baseline and _compute_differences(arm, baseline, event_types, alpha),
        }


def _build_arm_row(arm: Arm, event_types: list[str]) -> dict[str, Any]:
    sums, ratios = arm.sums, _build_ratios(arm)
    metric_intervals = {
        name: _round_interval(intervals.compute_interval(ratio, sums.impression_count))
        for name, ratio in ratios.items()
    }
    if bounds := metric_intervals["click_rate"]:
        bounds[:] = max(bounds[0], 0), min(bounds[1], 1)
    return {
        "placement": arm.placement,
        "variant": arm.variant,
        "users": arm.user_count,
        "lists": sums.impression_count,
        "clicked": sums.click_count,
        "value": _round_value(sums.value),
        "events": {event_type: sums.event_counts.get(event_type, 0) for event_type in event_types},
        **{name: _round_value(ratio.estimate) for name, ratio in ratios.items()},
        "events_per_user": {
            event_type: _round_value(_build_event_ratio(arm, event_type).estimate)
            for event_type in event_types
        },
        "intervals": metric_intervals,
        "closed_early": arm.evicted_count,
    }


def _compute_differences(arm: Arm, control: Arm, event_types: list[str], alpha: float) -> dict[str, Any]:
    """Return the difference `arm` minus `control` in each metric, with its interval and verdict."""

    def compare_ratios(treatment: RatioEstimator, baseline: RatioEstimator) -> dict[str, Any]:
        bounds = intervals.compute_difference_interval(
            treatment, baseline, arm.sums.impression_count + control.sums.impression_count, alpha
        )
        verdict = bounds and ("higher" if bounds[0] > 0 else "lower" if bounds[1] < 0 else None)
        return {
            "difference": _round_value(treatment.estimate - baseline.estimate),
            "interval": _round_interval(bounds),
            "verdict": verdict,
        }

    treatment, baseline = _build_ratios(arm), _build_ratios(control)
    by_type = {
        event_type: compare_ratios(
            _build_event_ratio(arm, event_type), _build_event_ratio(control, event_type)
        )
        for event_type in event_types
    }
    by_metric = {name: compare_ratios(treatment[name], baseline[name]) for name in METRICS}
    return by_metric | {"events_per_user": by_type}


def _build_ratios(arm: Arm) -> dict[str, RatioEstimator]:
    """Return the estimator of each of `METRICS` for `arm`."""
    sums, squares = arm.sums, arm.squared_sums
    clicks = RatioEstimator(
        arm.user_count,
        sums.impression_count,
        sums.click_count,
        squares.impression_count,
        arm.impression_click_product_sum,
        squares.click_count,
    )
    value_per_user = RatioEstimator.from_mean(arm.user_count, sums.value, squares.value)
    return dict(zip(METRICS, (clicks, value_per_user), strict=True))


def _build_event_ratio(arm: Arm, event_type: str) -> RatioEstimator:
    return RatioEstimator.from_mean(
        arm.user_count,
        arm.sums.event_counts.get(event_type, 0),
        arm.squared_sums.event_counts.get(event_type, 0),
    )


def _round_value(value: float) -> float:
    return round(value, 9)


def _round_interval(bounds: Interval) -> Interval:
    return bounds and list(map(_round_value, bounds))
