"""Print the tables of docs/accuracy.md.

python -m benchmarks.accuracy [headline] [parts] [orders] [carts] [side-data] [weights] --data DIR
"""

import argparse
import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from benchmarks.support import logs
from benchmarks.support.timing import print_table
from ripieno import Recommender
from ripieno.models.members.member import resolve_member_classes
from ripieno.pipeline.runner import Runner
from ripieno.pipeline.stages.stage import StageMode
from ripieno.settings.loading import load_settings
from ripieno.settings.model import ModelSettings
from ripieno_producers.logs import Log

ABLATION_EVENT_COUNT, CART_EVENT_COUNT, ORDER_EVENT_COUNT = 80_000, 400_000, 500_000
WEIGHTED_LOGS: dict[str, tuple[dict[str, float], dict[str, Any]]] = {
    "deskdrop": ({"view": 1, "like": 2, "bookmark": 2.5, "follow": 3, "comment created": 4}, {}),
    "tmall-2014": ({"view": 1, "favourite": 4, "cart": 4, "purchase": 8}, {"rules.repeats": True}),
}

Row = Iterable[str]
"""The cells of a table row. Each `iter_*_rows` function yields its header first."""


def evaluate_log(log: Log, settings: dict[str, Any], served: bool = False) -> dict[str, Any]:
    """Return the summary of `log` under the overrides `settings`. `served` adds `served_recall`."""
    runner = Runner(
        load_settings(overrides=settings, use_environment=False),
        StageMode.PUBLISH if served else StageMode.EVALUATE,
    )
    runner.feed_log(log)
    return runner.get_summary()


def iter_headline_rows(directory: Path) -> Iterator[Row]:
    """Yield the default model's metrics on each public log, with the baseline's in parentheses."""
    measures = ("visit_recall", "served_recall", "basket_recall", "recall")
    yield "Log", *(f"`{measure}`" for measure in measures), "95% interval", "`ndcg`", "`coverage`"
    for name in logs.PUBLIC_LOG_NAMES:
        summary = evaluate_log(logs.load_log(name, directory), {}, served=True)
        overall = summary["overall"]
        recalls = (f"{summary[measure]:.4f} ({summary['baselines'][measure]:.3f})" for measure in measures)
        interval = "{:.3f} to {:.3f}".format(*overall["intervals"]["recall@20"])
        yield name, *recalls, interval, f"{overall['ndcg']:.4f}", f"{overall['coverage']:.4f}"


def iter_ablation_rows(directory: Path) -> Iterator[Row]:
    """Yield the change in `recall` / `visit_recall` for each ablation, on a prefix of each log."""
    members = ModelSettings().members
    ablations: dict[str, dict[str, Any]] = {
        f"Without `{member}`": {"model.members": [other for other in members if other != member]}
        for member, member_class in resolve_member_classes(members).items()
        if not member_class.WAITS
    }
    ablations |= {
        "The screen only": {"model.ranking": "screen"},
        "Random nodes, not clusters": {"model.routing": "random"},
        "One node, not clusters": {"model.nodes": 1},
        "Nodes that learn taste": {"model.learner": "taste"},
        "One node that learns taste": {"model.learner": "taste", "model.nodes": 1},
        "Another seed": {"model.seed": 1},
    }
    full_logs = (logs.load_log(name, directory) for name in logs.PUBLIC_LOG_NAMES)
    log_prefixes = [replace(log, events=log.events[:ABLATION_EVENT_COUNT]) for log in full_logs]

    def compute_recalls(overrides: dict[str, Any]) -> np.ndarray:
        summaries = [evaluate_log(log, overrides) for log in log_prefixes]
        return np.array([(summary["recall"], summary["visit_recall"]) for summary in summaries])

    default_recalls = compute_recalls({})
    yield "", *logs.PUBLIC_LOG_NAMES
    yield "Default", *("{:.4f} / {:.4f}".format(*pair) for pair in default_recalls)
    for label, overrides in ablations.items():
        yield (
            label,
            *("{:+.4f} / {:+.4f}".format(*pair) for pair in compute_recalls(overrides) - default_recalls),
        )


def iter_side_data_rows(directory: Path) -> Iterator[Row]:
    """Yield recall with and without item and user metadata."""
    yield "Log", "Side data", "`recall`", "New users"
    for name in (*logs.SIDE_DATA_FILES, "synthetic"):
        full_log = logs.load_log(name, directory, side_data=True)
        for label, log in {
            "none": replace(full_log, items=None, users=None),
            "items": replace(full_log, users=None),
            "users": replace(full_log, items=None),
            "both": full_log,
        }.items():
            summary = evaluate_log(log, {})
            yield name, label, f"{summary['recall']:.4f}", f"{summary['splits']['new_user']['recall']:.4f}"


def iter_weight_rows(directory: Path) -> Iterator[Row]:
    """Yield recall by event type, with and without `events.weights`."""
    yield "Log", "Weights", "Views", "All other types"
    for name, (type_weights, rules) in WEIGHTED_LOGS.items():
        for label, settings in {"none": rules, "as above": rules | {"events.weights": type_weights}}.items():
            types = evaluate_log(logs.load_log(name, directory), settings)["types"]
            views = [types.pop("view")]
            yield name, label, *(_format_pooled_recall(group) for group in (views, list(types.values())))


def _format_pooled_recall(splits: list[dict[str, Any]]) -> str:
    scored_count = sum(split["scored"] for split in splits)
    recall = sum(split["recall"] * split["scored"] for split in splits) / scored_count
    return f"{recall:.4f} of {scored_count:,}"


def iter_order_rows(directory: Path) -> Iterator[Row]:
    """Yield recall on Complete Journey with each order's lines in file order and shuffled."""
    log = logs.load_log("journey", directory)
    log_prefix = replace(log, events=log.events[:ORDER_EVENT_COUNT])
    order = pl.struct("user", "ts").rle_id()
    shuffled = replace(log, events=log_prefix.events.sort(order, pl.int_range(pl.len()).shuffle(seed=0)))
    yield "Journey's first 500,000 events", "`recall`", "Trending", "`visit_recall`", "Trending"
    for label, (case_log, repeats) in {
        "In the file's order": (log_prefix, False),
        "Each order's lines shuffled": (shuffled, False),
        "In the file's order, with repeats": (log_prefix, True),
    }.items():
        summary = evaluate_log(case_log, {"rules.repeats": repeats})
        summaries = summary, summary["baselines"]
        yield (
            label,
            *(f"{metrics[measure]:.4f}" for measure in ("recall", "visit_recall") for metrics in summaries),
        )


def iter_cart_rows(directory: Path) -> Iterator[Row]:
    """Yield the recall of `for_cart` on held-out orders, with up to half of each order as the cart."""
    events, rng = logs.load_log("journey", directory).events[:CART_EVENT_COUNT], random.Random(0)
    train_count, recommender = CART_EVENT_COUNT * 95 // 100, Recommender()
    recommender.learn_frame(events[:train_count].select("user", "item", "ts"))
    order_results = []
    orders = events[train_count:].group_by("user", "ts", maintain_order=True).agg("item")
    for items in orders["item"].to_list():
        rng.shuffle(items := list(dict.fromkeys(items)))
        if cart_size := min(len(items) // 2, 20):
            recommended_items = recommender.for_cart(items[:cart_size])["items"]
            order_results.append((len({*recommended_items} & {*items[cart_size:]}), len(items) - cart_size))
    hit_counts, held_out_counts = np.array(order_results).T
    yield "Orders", "Share found, mean over orders", "Over all lines"
    yield (
        f"{len(order_results):,}",
        f"{(hit_counts / held_out_counts).mean():.4f}",
        f"{hit_counts.sum() / held_out_counts.sum():.4f}",
    )


TABLES: dict[str, Callable[[Path], Iterator[Row]]] = {
    "headline": iter_headline_rows,
    "parts": iter_ablation_rows,
    "orders": iter_order_rows,
    "carts": iter_cart_rows,
    "side-data": iter_side_data_rows,
    "weights": iter_weight_rows,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tables", nargs="+", choices=TABLES)
    logs.add_data_option(parser)
    arguments = parser.parse_args()
    for table in arguments.tables:
        rows = TABLES[table](arguments.data)
        print_table([*next(rows)], rows)


if __name__ == "__main__":
    main()
