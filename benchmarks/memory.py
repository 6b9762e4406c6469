"""Measure resident memory per visitor and per item, with all stages in one process.

python -m benchmarks.memory [--count N]

Each case runs in a new process, and measures RSS growth from a quarter of --count to the full count.
"""

import argparse
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor

import psutil

from benchmarks.support.timing import print_table
from ripieno.checks.logs import START_MS
from ripieno.models.event import SECOND_MS
from ripieno.pipeline.blocks.codec import MAX_ENTRIES
from ripieno.pipeline.blocks.entries import Entry, InputEvent, ItemUpdate
from ripieno.pipeline.runner import Runner
from ripieno.pipeline.stages.stage import StageMode
from ripieno.settings import Settings

ITEM_COUNT = USER_COUNT = 500
AVAILABLE_ITEM_COUNT = 2000


def iter_visitor_entries(index: int) -> Iterable[Entry]:
    yield InputEvent(f"visitor-{index}", f"item-{index % ITEM_COUNT}", START_MS + index * SECOND_MS)


def iter_item_entries(index: int) -> Iterable[Entry]:
    yield InputEvent(f"user-{index % USER_COUNT}", f"item-{index}", START_MS + index * SECOND_MS)


def iter_withdrawn_item_entries(index: int) -> Iterable[Entry]:
    yield ItemUpdate(f"item-{index + AVAILABLE_ITEM_COUNT}", "A title", ("A category",))
    yield ItemUpdate(f"item-{index}", available=False)


CASES = {
    "A visitor with one event": (iter_visitor_entries, StageMode.READ),
    "The same, with a list published": (iter_visitor_entries, StageMode.PUBLISH),
    "An item with one event": (iter_item_entries, StageMode.READ),
    "An item that was withdrawn without an event": (iter_withdrawn_item_entries, StageMode.READ),
}


def measure_bytes_per_entity(
    iter_entries: Callable[[int], Iterable[Entry]], mode: StageMode, count: int
) -> float:
    """Return the RSS growth per index when a runner in `mode` is fed `iter_entries` for `count` indices."""
    runner, warm_up_count = Runner(Settings(), mode), count // 4

    def feed_and_measure_rss(indices: range) -> int:
        for start in range(0, len(indices), MAX_ENTRIES):
            runner.feed_entries(
                entry for index in indices[start : start + MAX_ENTRIES] for entry in iter_entries(index)
            )
        return psutil.Process().memory_info().rss

    initial_rss = feed_and_measure_rss(range(warm_up_count))
    return (feed_and_measure_rss(range(warm_up_count, count)) - initial_rss) / (count - warm_up_count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=400_000)
    count = parser.parse_args().count
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        rows = (
            (name, pool.submit(measure_bytes_per_entity, *case, count).result())
            for name, case in CASES.items()
        )
        print_table(("", "Bytes"), ((name, f"{size:,.0f}") for name, size in rows))


if __name__ == "__main__":
    main()
