"""Compare Ripieno with other recommenders: recall, and throughput with one update and one list per event.

python -m benchmarks.peers [LOG] --data DIR [--kafka] [--limit N] [--no-served] [--no-slow] [--rounds N]

A peer learns every event. If it ranks only a random sample, the time for the other lists is extrapolated.
The two slow peers run only on a prefix of the log, where their models are smallest and fastest.
The systems are interleaved over several rounds, and each rate is the median.
"""

import argparse
import statistics
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from benchmarks.pipeline import measure_through_kafka
from benchmarks.support import logs
from benchmarks.support.peer_models import Als, BiasedMf, Peer, Slim
from benchmarks.support.timing import Stopwatch, measure_in_process, print_table, truncate_log
from ripieno import Recommender
from ripieno.models.evaluation.summary import compute_confidence_interval
from ripieno_producers.logs import Log

REFIT_INTERVAL = 2000
LONG_LOG_MIN_EVENTS, LONG_LOG_REFIT_INTERVAL = 1_000_000, 50_000
ALS_LIST_COUNT = 20_000
MAX_INTERLEAVED_EVENTS = 20_000
SLOW_PEER_EVENT_COUNT, SLOW_PEER_LIST_COUNT = 20_000, 2000


class Result(NamedTuple):
    """One system's recall, with its 95% confidence interval, and its throughput."""

    name: str
    event_count: int
    list_count: int
    recall: float
    interval: list[float]
    events_per_second: float


def encode_ids(log: Log) -> pl.DataFrame:
    """Return the events of `log` with integer ids, and a `scored` flag on each pair's first occurrence.

    This is not timed: id mapping and evaluation count towards Ripieno's time, but not a peer's.
    """
    return log.events.with_row_index().select(
        *(pl.col("index").min().over(name).rank("dense").alias(name) - 1 for name in ("user", "item")),
        seconds=pl.col("ts") / 1000,
        scored=pl.struct("user", "item").is_first_distinct(),
    )


def run_peer(peer: Peer, log: Log, list_count: int, refit_interval: int) -> Iterator[Result]:
    """Evaluate `peer` prequentially (test, then train), and yield a result per ranking function.

    `list_count` random events of `log` are ranked, and the peer is refitted every `refit_interval` events.
    """
    event_count, list_count = len(log.events), min(list_count, len(log.events))
    events = encode_ids(log).with_columns(
        ranked=np.random.default_rng(0).permutation(event_count) < list_count
    )
    learn_timer, query_timer = Stopwatch(), Stopwatch()
    rank_timers = {name: Stopwatch() for name in peer.rankings}
    lists_by_ranking: dict[str, list[Any]] = {name: [] for name in peer.rankings}
    for chunk_index, chunk in enumerate(events.iter_slices(refit_interval)):
        rows, queries = chunk.select("user", "item", "seconds", "ranked").rows(), []
        with learn_timer:
            if chunk_index:
                peer.refit()
            for user, item, timestamp_seconds, is_ranked in rows:
                if is_ranked:
                    with query_timer:
                        queries.append(peer.build_query(user))
                peer.learn_event(user, item, timestamp_seconds)
        for name, rank in peer.rankings.items():
            with rank_timers[name]:
                lists_by_ranking[name] += rank(queries)

    sample = events.filter("ranked")
    users, is_scored = sample["user"].to_numpy(), sample["scored"].to_numpy()
    for name in peer.rankings:
        hits = is_scored & [
            item in recommended_items
            for item, recommended_items in zip(sample["item"], lists_by_ranking[name], strict=True)
        ]
        ranking_seconds = (query_timer.seconds + rank_timers[name].seconds) * event_count / list_count
        rate = event_count / (learn_timer.seconds - query_timer.seconds + ranking_seconds)
        bounds = compute_confidence_interval(np.bincount(users, hits), np.bincount(users, is_scored))
        yield Result(name, event_count, list_count, hits.sum() / is_scored.sum(), bounds, rate)


def build_ripieno_result(name: str, rate: float, summary: dict[str, Any]) -> Result:
    bounds = summary["overall"]["intervals"]["recall@20"]
    return Result(name, summary["events"], summary["events"], summary["recall"], bounds, rate)


def run_interleaved(log: Log) -> Result:
    """Time alternating `learn` and `recommend` calls on the end of `log`, where the model is largest."""
    recommender, events = Recommender(), log.events.select("user", "item", "ts")
    timed_count = min(MAX_INTERLEAVED_EVENTS, len(events) // 2)
    recommender.learn_frame(events[:-timed_count])
    rows = events[-timed_count:].rows()
    with Stopwatch() as stopwatch:
        for user, item, ts in rows:
            recommender.learn(user, item, ts)
            recommender.recommend(user)
    return build_ripieno_result(
        "Ripieno, `learn` and `recommend` by turns", timed_count / stopwatch.seconds, recommender.summary()
    )


def run_ripieno(log: Log, served: bool, use_kafka: bool) -> Iterator[Result]:
    """Yield Ripieno's results on `log`. `served` and `use_kafka` add runs with a list after each event."""
    yield build_ripieno_result("Ripieno", *measure_in_process(log))
    if served:
        yield build_ripieno_result(
            "Ripieno, also a list after each event", *measure_in_process(log, served=True)
        )
        yield run_interleaved(log)
    if use_kafka:
        measurement = measure_through_kafka(log)
        yield build_ripieno_result(
            "Ripieno through Kafka", measurement.events_per_second, measurement.summary
        )


def print_comparison(title: str, round_count: int, run_round: Callable[[], list[Result]]) -> None:
    """Call `run_round` `round_count` times, and print a table of its results with median rates."""
    results = [
        repetitions[0]._replace(
            events_per_second=statistics.median(result.events_per_second for result in repetitions)
        )
        for repetitions in zip(*(run_round() for _ in range(round_count)), strict=True)
    ]
    max_peer_rate = max(
        result.events_per_second for result in results if not result.name.startswith("Ripieno")
    )

    def format_row(result: Result) -> list[str]:
        return [
            result.name,
            "all" if result.list_count == result.event_count else f"{result.list_count:,}",
            f"{result.recall:.3f}",
            "{:.3f} to {:.3f}".format(*result.interval),
            f"{result.events_per_second:,.0f}",
            f"{result.events_per_second / max_peer_rate:.2f}",
        ]

    print(f"{title}\n")
    header = "", "Lists ranked", "`recall`", "95% interval", "Events a second", "Times the fastest peer"
    print_table(header, map(format_row, results))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", nargs="?", choices=logs.LOG_NAMES, default="ml-1m")
    logs.add_data_option(parser)
    parser.add_argument("--kafka", action="store_true", help="also through Kafka, with every list published")
    parser.add_argument("--limit", type=int, help="use only the first LIMIT events")
    parser.add_argument("--lists", type=int, default=ALS_LIST_COUNT, help="number of events that ALS ranks")
    parser.add_argument("--no-served", action="store_true", help="skip the in-process served runs")
    parser.add_argument("--no-slow", action="store_true", help="skip rtrec and River")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    full_log = logs.load_log(arguments.log, arguments.data)
    log = truncate_log(full_log, arguments.limit)

    refit_interval = LONG_LOG_REFIT_INTERVAL if len(full_log.events) > LONG_LOG_MIN_EVENTS else REFIT_INTERVAL
    print_comparison(
        f"{arguments.log}, {len(log.events):,} of {len(full_log.events):,} events, "
        f"a refit every {refit_interval:,}",
        arguments.rounds,
        lambda: [
            *run_peer(Als(), log, arguments.lists, refit_interval),
            *run_ripieno(log, not arguments.no_served, arguments.kafka),
        ],
    )
    log_prefix = truncate_log(log, SLOW_PEER_EVENT_COUNT)
    peer_classes = (Als,) if arguments.no_slow else (Als, Slim, BiasedMf)
    print_comparison(
        f"{arguments.log}, the first {len(log_prefix.events):,} events, a refit every {REFIT_INTERVAL:,}",
        arguments.rounds,
        lambda: [
            *(
                result
                for peer_class in peer_classes
                for result in run_peer(peer_class(), log_prefix, SLOW_PEER_LIST_COUNT, REFIT_INTERVAL)
            ),
            *run_ripieno(log_prefix, served=False, use_kafka=False),
        ],
    )


if __name__ == "__main__":
    main()
