"""Measure the time per event with a small and a large catalog, or the shortlist's loss of recall.

python -m benchmarks.catalogue [--items N] [--data DIR --exact]
"""

import argparse
import resource
import time

from benchmarks.accuracy import evaluate_log
from benchmarks.support import logs
from ripieno.pipeline.warmup import compile_kernels
from ripieno.settings import Settings
from ripieno_producers.synthetic import generate

SMALL_ITEM_COUNT = 3000
EVENTS_PER_ITEM = 2
USER_COUNT = 20_000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--items", type=int, default=1_000_000)
    parser.add_argument("--exact", action="store_true", help="compare recall with exhaustive retrieval")
    logs.add_data_option(parser)
    arguments = parser.parse_args()
    compile_kernels(Settings())
    if arguments.exact:
        journey = logs.load_log("journey", arguments.data)
        shortlist_recall, exact_recall = (
            evaluate_log(journey, overrides)["recall"] for overrides in ({}, {"model.shortlist": None})
        )
        change = shortlist_recall / exact_recall - 1
        print(f"recall {shortlist_recall:.4f} with the shortlist, {exact_recall:.4f} without: {change:+.1%}")
        return
    costs = []
    for item_count in (SMALL_ITEM_COUNT, arguments.items):
        log = generate(EVENTS_PER_ITEM * arguments.items, USER_COUNT, item_count, seed=11, every_item=True)
        log = type(log)(log.events)
        start_time = time.perf_counter()
        summary = evaluate_log(log, {})
        costs.append((time.perf_counter() - start_time) / summary["events"] * 1e6)
        peak_gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(
            f"{summary['items']:>9,} items: {costs[-1]:.1f} µs per event, peak {peak_gib:.1f} GiB", flush=True
        )
    print(f"ratio {costs[1] / costs[0]:.2f}")


if __name__ == "__main__":
    main()
