"""Measure the Python API and `ripieno evaluate` on a small and a large synthetic stream.

python -m benchmarks.api [--large N]

Single-event calls are timed on the end of the stream, after `learn_frame` has trained on the rest.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Callable
from itertools import count, cycle
from pathlib import Path
from typing import Any

from benchmarks.support.timing import Stopwatch, print_table
from ripieno import Recommender
from ripieno.local.processes import create_temporary_directory
from ripieno.pipeline.warmup import compile_kernels
from ripieno.settings import Settings
from ripieno_producers.synthetic import generate

SMALL_EVENT_COUNT = 10_000
SINGLE_EVENT_COUNT, CHUNK_SIZE, CHUNK_COUNT = 2000, 500, 30
EVENTS_PER_USER, EVENTS_PER_ITEM = 25, 10


def measure_alias_and_forget_cost(
    recommender: Recommender, events: list[tuple[Any, ...]]
) -> dict[str, float]:
    """Return the cost of an `alias` and of a `forget` of a new visitor, in multiples of one `learn`.

    Every tenth of `events` is followed by such a call.
    """
    calls: dict[str, Callable[[str, str], None]] = {
        "nothing": lambda user, visitor: None,
        "alias": recommender.alias,
        "forget": lambda user, visitor: recommender.forget(visitor),
    }
    stopwatches, visitor_ids = {name: Stopwatch() for name in calls}, map("visitor-{}".format, count())
    for start, name in zip(range(0, len(events), CHUNK_SIZE), cycle(calls)):
        with stopwatches[name]:
            for index, (user, item, ts, event_type) in enumerate(events[start : start + CHUNK_SIZE]):
                recommender.learn(visitor := user if index % 10 else next(visitor_ids), item, ts, event_type)
                if visitor != user:
                    calls[name](user, visitor)
            recommender.history(user)
    baseline_seconds = stopwatches.pop("nothing").seconds
    return {name: 10 * (stopwatch.seconds / baseline_seconds - 1) for name, stopwatch in stopwatches.items()}


def measure_api(event_count: int, directory: Path) -> dict[str, str]:
    """Return formatted measurements by row label, for `event_count` events. Files go to `directory`."""
    stream = generate(
        event_count + CHUNK_SIZE * CHUNK_COUNT,
        event_count // EVENTS_PER_USER,
        event_count // EVENTS_PER_ITEM,
        seed=7,
    )
    all_events = stream.events.select("user", "item", "ts", "type")
    events, extra_events = all_events[:event_count], all_events[event_count:].rows()
    frame, single_events = events[: -2 * SINGLE_EVENT_COUNT], events[-2 * SINGLE_EVENT_COUNT :].rows()
    recommender, model_file, log_file = Recommender(), directory / "model", directory / "events.csv"
    events.write_csv(log_file)

    with Stopwatch() as frame_timer:
        recommender.learn_frame(frame)
    with Stopwatch() as learn_timer:
        for event in single_events[:SINGLE_EVENT_COUNT]:
            recommender.learn(*event)
        # `learn` buffers events, and a read flushes them.
        recommender.recommend(event[0])
    with Stopwatch() as interleaved_timer:
        for event in single_events[SINGLE_EVENT_COUNT:]:
            recommender.learn(*event)
            recommender.recommend(event[0])
    with Stopwatch() as recommend_timer:
        for event in single_events[:SINGLE_EVENT_COUNT]:
            recommender.recommend(event[0])
    with Stopwatch() as save_timer:
        recommender.save(model_file)
    with Stopwatch() as load_timer:
        loaded = Recommender.load(model_file)
    with Stopwatch() as command_timer:
        output = subprocess.check_output([sys.executable, "-m", "ripieno", "evaluate", log_file, "--json"])

    summary = json.loads(output)
    assert (summary["events"], summary["recall"]) == (event_count, loaded.summary()["recall"])
    return {
        "Users and items": f"{summary['users']:,} and {summary['items']:,}",
        "`learn_frame`, events a second": f"{len(frame) / frame_timer.seconds:,.0f}",
        "`learn`, calls a second": f"{SINGLE_EVENT_COUNT / learn_timer.seconds:,.0f}",
        "`learn` then `recommend`, pairs a second": f"{SINGLE_EVENT_COUNT / interleaved_timer.seconds:,.0f}",
        "`recommend`, calls a second": f"{SINGLE_EVENT_COUNT / recommend_timer.seconds:,.0f}",
        **{
            f"`{name}`, in events": f"{cost:.1f}"
            for name, cost in measure_alias_and_forget_cost(recommender, extra_events).items()
        },
        "`save`, seconds": f"{save_timer.seconds:.2f}",
        "`load`, seconds": f"{load_timer.seconds:.2f}",
        "The saved model, MB": f"{model_file.stat().st_size / 1e6:.1f}",
        "`ripieno evaluate` on a CSV, seconds": f"{command_timer.seconds:.1f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--large", type=int, default=200_000, help="event count of the large stream")
    event_counts = SMALL_EVENT_COUNT, parser.parse_args().large
    if min(event_counts) < SMALL_EVENT_COUNT:
        parser.error(f"--large must be at least {SMALL_EVENT_COUNT}")
    compile_kernels(Settings())
    with create_temporary_directory("ripieno-benchmark-") as directory:
        small_results, large_results = (measure_api(event_count, directory) for event_count in event_counts)
    print_table(
        ("", *(f"{event_count:,} events" for event_count in event_counts)),
        ((name, small_results[name], large_results[name]) for name in small_results),
    )


if __name__ == "__main__":
    main()
