"""Run the published benchmarks of docs/accuracy.md through the Python API.

python -m benchmarks.published [NAME ...] --data DIR
"""

import argparse
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from benchmarks.support import logs
from ripieno import Recommender


class Benchmark(NamedTuple):
    """A benchmark's protocol: the k of recall@k, and whether seen items can be recommended."""

    cutoff: int
    repeats: bool


BENCHMARKS = {
    "ml-1m": Benchmark(10, repeats=False),
    "beauty": Benchmark(10, repeats=False),
    "lastfm": Benchmark(10, repeats=False),
    "diginetica": Benchmark(20, repeats=True),
    "tmall": Benchmark(20, repeats=True),
    "yoochoose": Benchmark(20, repeats=True),
    "tafeng": Benchmark(10, repeats=True),
    "wikipedia": Benchmark(10, repeats=True),
}


def compute_case_recall(recommender: Recommender, case: dict[str, Any], cutoff: int) -> float:
    """Return recall@`cutoff` for one test `case`.

    The query is its `history` or `user`. The ground truth is its `targets` or `item`. A case with an `item`
    is an event, and is learned after ranking.
    """
    if "history" in case:
        response = recommender.for_history(case["history"], cutoff)
    else:
        response = recommender.recommend(case["user"], cutoff)
    if "item" in case:
        recommender.learn(**case)
    targets = set(map(str, case.get("targets") or [case["item"]]))
    return len(targets.intersection(response["items"])) / len(targets)


def measure_recall(name: str, directory: Path) -> float:
    """Train on the benchmark `name` in `directory`, and return the mean recall over its test cases."""
    cutoff, repeats = BENCHMARKS[name]
    recommender = Recommender(settings={"rules.repeats": repeats})
    recommender.learn_file(directory / name / "train.parquet")
    cases = pl.read_parquet(directory / name / "test.parquet")
    recalls = [compute_case_recall(recommender, case, cutoff) for case in cases.iter_rows(named=True)]
    return sum(recalls) / len(recalls)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
    logs.add_data_option(parser)
    arguments = parser.parse_args()
    print("| Benchmark | Measure | Ripieno |\n|---|---|--:|")
    for name in arguments.names or BENCHMARKS:
        mean_recall = measure_recall(name, arguments.data / "published")
        print(f"| {name} | recall@{BENCHMARKS[name].cutoff} | {mean_recall:.4f} |", flush=True)


if __name__ == "__main__":
    main()
