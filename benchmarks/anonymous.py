"""Print the tables on anonymous traffic and bursts of docs/accuracy.md.

python -m benchmarks.anonymous --data DIR
"""

import argparse
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.accuracy import Row, evaluate_log
from benchmarks.support import logs
from benchmarks.support.timing import print_table
from ripieno.pipeline import persistence
from ripieno.pipeline.blocks.entries import InputEvent
from ripieno.pipeline.runner import Runner
from ripieno.pipeline.serving.request import Request
from ripieno.pipeline.stages.stage import StageMode
from ripieno.settings.loading import load_settings

BURST_LOG_NAMES = ("deskdrop", "ml-100k", "deskdrop-sessions")
BURST_SIZES, PROMOTED_ITEM_COUNT, USER_SAMPLE_SIZE = (30, 100, 300, 3000, 20_000), 20, 200
BURST_USER_IDS: dict[str, Callable[[int], str]] = {
    "One id": lambda _: "bot",
    "A new id per event": lambda index: f"bot{index}",
}
_HOUR_MS = 3_600_000


def iter_recall_rows(directory: Path) -> Iterator[Row]:
    """Yield recall on each anonymous log, over all events and over each user's first event."""
    yield "Dataset", "`recall`", "Baseline", "First event", "Baseline", "Rate-limited"
    for name in logs.ANONYMOUS_LOG_NAMES:
        summary = evaluate_log(logs.load_log(name, directory), {})
        first_event = summary["splits"]["new_user"]
        recalls = (
            summary["recall"],
            summary["baseline"]["recall"],
            first_event["recall"],
            first_event["baseline"],
        )
        yield name, *(f"{recall:.4f}" for recall in recalls), f"{summary['rate_limited']:,}"


def iter_burst_rows(directory: Path) -> Iterator[Row]:
    """Yield the fraction of established users' list positions that a burst wins, by the burst's size.

    A burst follows the whole log. Each figure is the larger of two: for rare items, and for new ones.
    """
    yield "Dataset", "Burst from", *(f"{size:,} events" for size in BURST_SIZES)
    for name in BURST_LOG_NAMES:
        log = logs.load_log(name, directory)
        runner, events = Runner(load_settings(use_environment=False), StageMode.READ), log.events
        runner.feed_log(log)
        snapshot, now_ms = persistence.snapshot_runner(runner), int(events["ts"][-1])
        earlier_users = events.filter(events["ts"] < now_ms - 2 * _HOUR_MS)["user"]
        users = earlier_users.reverse().unique(maintain_order=True)[:USER_SAMPLE_SIZE].to_list()
        rare_items = events["item"].value_counts().sort("count", "item")["item"][:PROMOTED_ITEM_COUNT]
        item_sets = rare_items.to_list(), [f"promoted{index}" for index in range(PROMOTED_ITEM_COUNT)]
        for label, get_user_id in BURST_USER_IDS.items():
            exposures = [
                _measure_exposures(persistence.restore_runner(snapshot), get_user_id, items, users, now_ms)
                for items in item_sets
            ]
            yield name, label, *(f"{fraction:.1%}" for fraction in map(max, *exposures))


def _measure_exposures(
    runner: Runner, get_user_id: Callable[[int], str], items: list[str], users: list[str], now_ms: int
) -> Iterator[float]:
    """Send a burst on `items`. At each of `BURST_SIZES`, yield their fraction of the lists of `users`."""
    for start, end in itertools.pairwise((0, *BURST_SIZES)):
        runner.feed_entries(
            InputEvent(get_user_id(index), items[index % len(items)], now_ms + 10 * index)
            for index in range(start, end)
        )
        responses = (runner.ranker.service.recommend(user, Request()) for user in users)
        listed_items = [item for response in responses for item in response["items"]]
        yield sum(item in items for item in listed_items) / len(listed_items)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    logs.add_data_option(parser)
    directory = parser.parse_args().data
    for rows in (iter_recall_rows(directory), iter_burst_rows(directory)):
        print_table([*next(rows)], rows)


if __name__ == "__main__":
    main()
