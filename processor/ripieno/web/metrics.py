"""Prometheus metrics for this worker and for the app's status."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, Histogram, Metric, ProcessCollector, generate_latest

from ripieno.pipeline.attribution.report import iter_differences
from ripieno.pipeline.serving.host import Host
from ripieno.pipeline.serving.status import STUCK_STATES, Status

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_RECALL_SUMMARY_KEYS = {
    "recall": "recall@20",
    "served": "served_recall",
    "basket": "basket_recall",
    "visit": "visit_recall",
    "trending": "baseline",
}
_VARIANT_METRICS = {
    "users": ("users", "Users with an impression."),
    "lists_total": ("lists", "Lists shown."),
    "clicked_lists_total": ("clicked", "Impressions followed by an interaction with one of their items."),
    "click_rate": ("click_rate", "The fraction of impressions that were clicked."),
    "value": ("value", "The value of the attributed events, net of refunds."),
    "value_per_user": ("value_per_user", "The attributed value per user."),
}
_BOUND_LABELS = ("estimate", "low", "high")
_LATENCY_BUCKETS_SECONDS = (0.00025, 0.001, 0.0025, 0.01, 0.025, 0.1, 0.25, 1, 2.5)

Samples = Iterable[tuple[dict[str, str], float]]


class MetricsCollector:
    """A Prometheus collector that reads `host` on each scrape, and labels its samples with `app`."""

    def __init__(self, host: Host, app: str) -> None:
        self._host, self._app = host, app
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)
        self._request_histogram = Histogram(
            "ripieno_http_request_seconds",
            "HTTP request latency in seconds.",
            ("route", "status"),
            registry=self._registry,
            buckets=_LATENCY_BUCKETS_SECONDS,
        )

    def observe_request(self, route: str, status: int, duration_seconds: float) -> None:
        """Record the `duration_seconds` of a request, by `route` template and HTTP `status`."""
        self._request_histogram.labels(route, status).observe(duration_seconds)

    def render_metrics(self) -> bytes:
        """Return all metrics in the Prometheus text format."""
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        """Yield the worker and app metric families. The registry calls this on each scrape."""
        status, role_labels = self._host.get_status(), {"role": self._host.role}
        yield self._build_metric_family(
            "worker_ready", "1 if /readyz would return 200.", [(role_labels, self._host.is_ready())]
        )
        if (staleness_seconds := self._host.get_staleness_seconds()) is not None:
            yield self._build_metric_family(
                "staleness_seconds",
                "Seconds since the model was last current.",
                [(role_labels, staleness_seconds)],
            )
        for name, count in self._host.get_counters().items():
            description = f"The {name.replace('_', ' ')} of this process."
            yield self._build_metric_family(f"worker_{name}_total", description, [(role_labels, count)])
        yield from self._collect_pipeline_metrics(status)
        if status["summary"]:
            yield from self._collect_quality_metrics(status["summary"])
            yield from self._collect_placement_metrics(status["summary"]["placements"])

    def _collect_pipeline_metrics(self, status: Status) -> Iterator[Metric]:
        stages = [({"stage": row["role"], "number": str(row["instance"])}, row) for row in status["stages"]]
        lags = [(labels, row["lag"]) for labels, row in stages]
        stuck = [(labels, row["state"] in STUCK_STATES) for labels, row in stages]
        yield self._build_metric_family("stage_lag_blocks", "Blocks behind the head of the log.", lags)
        yield self._build_metric_family("stage_stuck", "1 if the stage is down or stalled.", stuck)
        is_reachable = status["unreachable_since"] is None
        yield self._build_metric_family(
            "kafka_reachable", "0 while this worker cannot reach Kafka.", [({}, is_reachable)]
        )
        yield self._build_metric_family(
            "input_lag_messages", "Input messages not yet in the log.", [({}, status["input_lag"])]
        )
        yield self._build_metric_family(
            "dead_letters_total", "Input messages rejected.", [({}, status["dead_letters"]["count"])]
        )

    def _collect_quality_metrics(self, summary: Mapping[str, Any]) -> Iterator[Metric]:
        recalls = [
            ({"kind": recall_type, "window": window}, summary[window][key])
            for window in ("overall", "recent")
            for recall_type, key in _RECALL_SUMMARY_KEYS.items()
            if key in summary[window] and summary[window]["scored"]
        ]
        members = [({"member": name}, recall) for name, recall in summary["members"].items()]
        skipped = [({"reason": reason}, count) for reason, count in summary["skipped_by"].items()]
        yield self._build_metric_family(
            "recall", "The fraction of events whose item was in the top 20.", recalls
        )
        yield self._build_metric_family("member_recall", "The recall of one member alone.", members)
        yield self._build_metric_family(
            "events_total", "Events learned and evaluated.", [({}, summary["events"])]
        )
        yield self._build_metric_family(
            "rate_limited_total", "Events that a rate limit excluded.", [({}, summary["rate_limited"])]
        )
        yield self._build_metric_family(
            "backfilled_total", "Events far behind the watermark.", [({}, summary["backfilled"])]
        )
        yield self._build_metric_family("skipped_total", "Input that was not learned.", skipped)
        yield self._build_metric_family("users", "Users in the model.", [({}, summary["users"])])
        yield self._build_metric_family("items", "Items with an event.", [({}, summary["items"])])

    def _collect_placement_metrics(self, rows: Iterable[Mapping[str, Any]]) -> Iterator[Metric]:
        variants = [({key: row[key] or "" for key in ("placement", "variant")}, row) for row in rows]
        for name, (key, description) in _VARIANT_METRICS.items():
            yield self._build_metric_family(
                f"placement_{name}", description, [(labels, row[key]) for labels, row in variants]
            )
        events = [
            (labels | {"type": event_type}, count)
            for labels, row in variants
            for event_type, count in row["events"].items()
        ]
        yield self._build_metric_family("placement_events_total", "Events attributed to impressions.", events)
        differences = [
            (
                labels | {"against": row["against"], "measure": measure, "type": event_type, "bound": bound},
                value,
            )
            for labels, row in variants
            for measure, event_type, difference in iter_differences(row)
            for bound, value in zip(
                _BOUND_LABELS, (difference["difference"], *(difference["interval"] or ())), strict=False
            )
        ]
        yield self._build_metric_family(
            "placement_difference", "The difference from the control variant, with its interval.", differences
        )

    def _build_metric_family(self, name: str, description: str, samples: Samples) -> Metric:
        """Build the family `ripieno_{name}`: a counter if `name` ends in `_total`, and otherwise a gauge."""
        name = f"ripieno_{name}"
        family = Metric(
            name.removesuffix("_total"), description, "counter" if name.endswith("_total") else "gauge"
        )
        for labels, value in samples:
            family.add_sample(name, {"app": self._app} | labels, value)
        return family
