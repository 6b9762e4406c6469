"""Measure the throughput of the synthetic generator, the file readers, the decoders and `replay`.

python -m benchmarks.files [--events N] [--no-kafka]
"""

import argparse
import gzip
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import polars as pl

from ripieno.local.broker import Broker
from ripieno.pipeline.input.event_mapper import EventMapper
from ripieno.pipeline.input.messages import decode_event
from ripieno.settings.inputs import InputTopic
from ripieno_common.protocol import wire
from ripieno_common.tabular import times
from ripieno_producers.logs import Log, read_log
from ripieno_producers.sending.replay import replay_log
from ripieno_producers.synthetic import generate

DECODED_EVENT_COUNT = 500_000


@contextmanager
def time_step(name: str, event_count: int) -> Iterator[None]:
    """Time the `with` block, and print a table row `name` with its rates for `event_count` events."""
    wall_seconds, cpu_seconds = time.perf_counter(), time.process_time()
    yield
    wall_seconds, cpu_seconds = time.perf_counter() - wall_seconds, time.process_time() - cpu_seconds
    print(
        f"| {name} | {event_count / wall_seconds:,.0f} | {cpu_seconds / event_count * 1e6:.2f} |", flush=True
    )


def build_writers(log: Log) -> dict[str, Callable[[Path], object]]:
    """Return, by format name, a function that writes the events of `log` to a path."""
    frame = log.events.select("user", "item", "ts", "type")
    datetime_frame = frame.with_columns(pl.col("ts").cast(pl.Datetime("ms")))
    movielens = frame.select(pl.format("{}::{}::5::{}", "user", "item", pl.col("ts") // 1000))
    return {
        "Parquet": frame.write_parquet,
        "CSV": frame.write_csv,
        "CSV, gzipped": lambda path: path.write_bytes(gzip.compress(frame.write_csv().encode(), 1)),
        "CSV, ISO 8601 times": datetime_frame.write_csv,
        "CSV, times like 31/01/2025 09:30:00": partial(
            datetime_frame.write_csv, datetime_format="%d/%m/%Y %H:%M:%S"
        ),
        "MovieLens layout": partial(movielens.write_csv, include_header=False),
        "JSON Lines": frame.write_ndjson,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=2_000_000)
    parser.add_argument("--no-kafka", action="store_true")
    arguments = parser.parse_args()
    event_count = arguments.events

    print("| Step | Events a second | CPU microseconds an event |\n|---|--:|--:|")
    with time_step("Generate", event_count):
        log = Log(
            generate(event_count, users=max(1, event_count // 10), items=max(1, event_count // 100)).events
        )
    messages = wire.encode_events(log.events[:DECODED_EVENT_COUNT]).cast(pl.Binary).rows()
    now_ms = times.get_current_time_ms()
    for name, decode in (
        ("the events topic", decode_event),
        ("a mapped topic", EventMapper(InputTopic(topic="a"))),
    ):
        with time_step(f"Decode {name}", len(messages)):
            for key, value in messages:
                decode(key, value, now_ms)

    with tempfile.TemporaryDirectory() as directory:
        for name, write in build_writers(log).items():
            write(path := Path(directory, "log"))
            with time_step(f"Read {name}", event_count):
                loaded_log = read_log(path)
            assert len(loaded_log.events) == event_count
        if not arguments.no_kafka:
            with Broker(Path(directory, "kafka")) as broker:
                for app in ("cold", "warm"):
                    with time_step(f"Replay to a {app} broker", event_count):
                        replay_log(log, {"bootstrap.servers": broker.address}, app)


if __name__ == "__main__":
    main()
