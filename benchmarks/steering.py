"""Measure the CPU time of filters and re-ranking rules in a large catalog, and the throughput of `export`.

python -m benchmarks.steering [--items N]
"""

import argparse
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.support.timing import Stopwatch, print_table
from ripieno import Recommender
from ripieno.pipeline.serving.export import export_lists
from ripieno_producers.synthetic import generate

USER_COUNT, EVENT_COUNT, REQUESTS_PER_ROUND, ROUND_COUNT = 50_000, 400_000, 100, 100
REGIONS = ("PT", "ES", "FR", "DE", "IT")
SHOP_PLACEMENT = {
    "n": 20,
    "where": ["price<100", "regions=PT"],
    "at_most": {"categories": 4},
    "boost": [{"where": "brand=brand-1", "by": 1.5}],
    "pin": [{"item": "1", "at": 1}],
    "explore": 0.1,
}
PLACEMENTS = {"capped": {"at_most": {"categories": 4}}, "shop": SHOP_PLACEMENT}
CASES: dict[str, dict[str, Any]] = {
    "Plain": {},
    "Two conditions that 20% meet, and a cap": {"where": ["price<100", "regions=PT"], "placement": "capped"},
    "Two that 2% meet, and a cap": {"where": ["price<10", "regions=PT"], "placement": "capped"},
    "Two that 0.1% meet, and a cap": {"where": ["price<10", "brand=brand-1"], "placement": "capped"},
    "The first, with a boost, a pin and exploration": {"placement": "shop"},
}


def build_recommender(item_count: int) -> tuple[Recommender, list[str]]:
    """Return a recommender trained on `item_count` items with random attributes, and its user ids."""
    log, rng = generate(EVENT_COUNT, USER_COUNT, item_count, seed=3), random.Random(0)
    recommender = Recommender(settings={"placements": PLACEMENTS})
    for item, title, categories in log.items.select("item", "title", "categories").iter_rows():
        attributes = {
            "price": round(rng.uniform(0, 200), 2),
            "regions": rng.sample(REGIONS, 2),
            "brand": f"brand-{rng.randrange(50)}",
        }
        recommender.set_item(item, title, categories, attributes=attributes)
    recommender.learn_frame(log.events)
    return recommender, log.events["user"].unique(maintain_order=True).to_list()


def measure_cpu_seconds(function: Callable[[], Any]) -> float:
    start_time = time.process_time()
    function()
    return time.process_time() - start_time


def benchmark_requests(recommender: Recommender, users: list[str]) -> Iterator[list[str]]:
    """Yield a table row per case: CPU µs per request, and its ratio to a plain request."""

    def measure_request_seconds(options: dict[str, Any], sampled_users: list[str]) -> float:
        return measure_cpu_seconds(
            lambda: [recommender.recommend(user, **options) for user in sampled_users]
        ) / len(sampled_users)

    # Interleave the cases, so that drift in machine speed affects all equally.
    rng, sampled_users = random.Random(0), users[:REQUESTS_PER_ROUND]
    rounds = [
        [
            measure_request_seconds(options, rng.sample(users, REQUESTS_PER_ROUND))
            for options in CASES.values()
        ]
        for _ in range(ROUND_COUNT)
    ]
    durations = [statistics.median(column) for column in zip(*rounds, strict=True)]
    first_use_durations = [
        measure_request_seconds(
            {"where": [f"price<{100 + index}.5", "regions=PT"]}, sampled_users[index : index + 1]
        )
        for index in range(50)
    ]
    candidate_options = {"candidates": [str(item) for item in range(1, 1001)]}
    durations += [
        statistics.median(first_use_durations),
        measure_request_seconds(candidate_options, sampled_users),
    ]
    for name, duration in zip(
        [*CASES, "A condition's first use", "1,000 candidates"], durations, strict=True
    ):
        yield [name, f"{duration * 1e6:,.0f}", f"{duration / durations[0]:.2f}"]


def benchmark_exports(recommender: Recommender, user_count: int) -> Iterator[list[str]]:
    """Yield a table row per file format: users exported per second."""
    with tempfile.TemporaryDirectory() as directory:
        for suffix in ("parquet", "csv", "jsonl"):
            path = Path(directory, f"lists.{suffix}")
            durations = [
                measure_cpu_seconds(partial(recommender.export, path, placement))
                for placement in (None, "shop")
            ]
            with Stopwatch() as stopwatch:
                export_lists(
                    recommender._flush_pending().ranker.service, path, None, None, os.cpu_count() or 1
                )
            yield [suffix, *(f"{user_count / duration:,.0f}" for duration in (*durations, stopwatch.seconds))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--items", type=int, default=100_000)
    recommender, users = build_recommender(parser.parse_args().items)
    print_table(["List of 20", "µs", "Times a plain one"], benchmark_requests(recommender, users))
    print_table(
        ["Users a second", "Plain", "With a placement", "Plain, all cores, wall time"],
        benchmark_exports(recommender, len(users)),
    )


if __name__ == "__main__":
    main()
