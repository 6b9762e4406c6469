"""Measure HTTP throughput relative to /healthz, and latency while a backlog is being learned.

Run it as `python -m benchmarks.serving`. The client is a raw socket, so that its overhead does not inflate
the ratios. The server has a dedicated core. The client, Kafka and all other roles share the rest.
"""

import argparse
import asyncio
import dataclasses
import os
import re
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from itertools import cycle
from urllib.parse import urlencode

import numpy as np

from ripieno.kafka.client.clients import build_client_config
from ripieno.kafka.health.status_monitor import StatusMonitor
from ripieno.local.broker import Broker
from ripieno.local.processes import (
    create_temporary_directory,
    find_free_port,
    spawn_process,
    terminate_processes,
)
from ripieno.settings import Settings
from ripieno_producers.logs import Log
from ripieno_producers.sending.replay import replay_log
from ripieno_producers.synthetic import generate

CONNECTION_COUNT = 16
ROUND_COUNT = 3
REQUESTS_PER_SECOND = 500
"""Request rate during latency measurements."""
CONTENT_LENGTH_PATTERN = re.compile(rb"Content-Length: (\d+)")

SendGet = Callable[[str], Awaitable[None]]


@asynccontextmanager
async def open_http_connection(port: int) -> AsyncIterator[SendGet]:
    """Yield a function that sends a GET on one keep-alive connection to `port`, and requires status 200."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)

    async def send_get(target: str) -> None:
        writer.write(f"GET {target} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
        headers = await reader.readuntil(b"\r\n\r\n")
        if not headers.startswith(b"HTTP/1.1 200") or not (length := CONTENT_LENGTH_PATTERN.search(headers)):
            raise RuntimeError(f"GET {target}: expected status 200 with Content-Length, got {headers!r}")
        await reader.readexactly(int(length[1]))

    try:
        yield send_get
    finally:
        writer.close()


async def measure_throughput(port: int, targets: Iterator[str], duration_seconds: float) -> float:
    """Return responses per second over `duration_seconds`, with `CONNECTION_COUNT` concurrent clients."""
    start_time = time.perf_counter()

    async def run_client() -> int:
        response_count = 0
        async with open_http_connection(port) as send_get:
            while time.perf_counter() < start_time + duration_seconds:
                await send_get(next(targets))
                response_count += 1
        return response_count

    response_counts = await asyncio.gather(*(run_client() for _ in range(CONNECTION_COUNT)))
    return sum(response_counts) / (time.perf_counter() - start_time)


async def measure_latencies(
    port: int, targets: Iterator[str], should_continue: Callable[[], bool]
) -> list[float]:
    """Return request latencies in seconds, measured while `should_continue()` is true.

    Requests follow a fixed schedule, so a server pause counts for every request that it delays.
    """
    start_time, latencies = time.perf_counter(), []

    async def run_client(request_index: int) -> None:
        async with open_http_connection(port) as send_get:
            while should_continue():
                scheduled_time = start_time + request_index / REQUESTS_PER_SECOND
                if (delay_seconds := scheduled_time - time.perf_counter()) > 0:
                    await asyncio.sleep(delay_seconds)
                    scheduled_time = time.perf_counter()
                await send_get(next(targets))
                latencies.append(time.perf_counter() - scheduled_time)
                request_index += CONNECTION_COUNT

    await asyncio.gather(*map(run_client, range(CONNECTION_COUNT)))
    return latencies


async def wait_until_ready(port: int) -> None:
    while True:
        with suppress(OSError, RuntimeError):
            async with open_http_connection(port) as send_get:
                return await send_get("/readyz")
        await asyncio.sleep(0.2)


def build_request_targets(log: Log) -> dict[str, Iterator[str]]:
    """Return an endless iterator of URL paths for each request type, with ids sampled from `log`."""
    sample = log.events.sample(5000, with_replacement=True, seed=0)
    users, items = sample["user"].unique(maintain_order=True), sample["item"].to_numpy()
    item_groups = items.reshape(-1, 5).tolist()
    targets_by_name = {
        "/healthz": ["/healthz"],
        "a user's list": [f"/recommendations/{user}" for user in users],
        "  explained": [f"/recommendations/{user}?explain=true" for user in users],
        "a visit of 5": [
            f"/recommendations?{urlencode({'history': item_group}, True)}" for item_group in item_groups
        ],
        "a cart of 5": [
            f"/recommendations?{urlencode({'cart': item_group}, True)}" for item_group in item_groups
        ],
        "similar items": [f"/similar/{item}" for item in items],
    }
    return {name: cycle(targets) for name, targets in targets_by_name.items()}


@contextmanager
def start_pipeline(port: int) -> Iterator[tuple[Callable[[Log], object], Callable[[], int]]]:
    """Start a broker, the pipeline, and a server on `port`.

    Yields two functions: one that sends a log, and one that returns the number of evaluated events.
    """
    with ExitStack() as stack:
        directory = stack.enter_context(create_temporary_directory("ripieno-benchmark-"))
        server_cpu, *other_cpus = os.sched_getaffinity(0)
        os.sched_setaffinity(0, other_cpus)
        settings = Settings(brokers=stack.enter_context(Broker(directory / "kafka")).address)
        options = ["--brokers", settings.brokers, "--state-dir", str(directory), "--http"]
        pipeline_process = spawn_process([sys.executable, "-m", "ripieno", "run", *options, "127.0.0.1:0"])
        stack.callback(terminate_processes, [pipeline_process], 30)
        os.sched_setaffinity(0, [server_cpu])
        server_process = spawn_process(
            [sys.executable, "-m", "ripieno", "run", "server", *options, f"127.0.0.1:{port}"]
        )
        stack.callback(terminate_processes, [server_process], 30)
        os.sched_setaffinity(0, other_cpus)
        monitor = stack.enter_context(StatusMonitor(settings))

        def get_evaluated_count() -> int:
            if pipeline_process.poll() is not None or server_process.poll() is not None:
                sys.exit("The pipeline or server process exited unexpectedly.")
            return (monitor.get_status()["summary"] or {}).get("events", 0)

        yield lambda log: replay_log(log, build_client_config(settings), settings.app), get_evaluated_count


def print_rates(port: int, targets_by_name: dict[str, Iterator[str]], duration_seconds: float) -> None:
    rounds = [
        [
            asyncio.run(measure_throughput(port, targets, duration_seconds))
            for targets in targets_by_name.values()
        ]
        for _ in range(ROUND_COUNT)
    ]
    medians = np.median(rounds, axis=0)
    for name, median in zip(targets_by_name, medians, strict=True):
        print(f"{name:<16}{median:>8,.0f} a second {median / medians[0]:>6.2f} of /healthz")


def print_latency(name: str, latencies: list[float]) -> None:
    median, p99, maximum = 1000 * np.percentile(latencies, [50, 99, 100])
    print(f"{name}: median {median:.1f} ms, 99th percentile {p99:.1f} ms, worst {maximum:.0f} ms", end="")
    print(f" of {len(latencies):,} lists at {REQUESTS_PER_SECOND} a second")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=100_000, help="events learned before measuring")
    parser.add_argument("--backlog", type=int, default=150_000)
    parser.add_argument("--seconds", type=float, default=1.0, help="duration per request type and round")
    arguments = parser.parse_args()
    event_count, port = arguments.events + arguments.backlog, find_free_port()
    log = generate(events=event_count, users=event_count // 25)
    initial_log = dataclasses.replace(log, events=log.events.head(arguments.events))
    targets_by_name = build_request_targets(initial_log)
    user_targets = targets_by_name["a user's list"]

    with start_pipeline(port) as (send_log, get_evaluated_count):
        send_log(initial_log)
        while get_evaluated_count() < arguments.events:
            time.sleep(0.2)
        asyncio.run(wait_until_ready(port))
        print_rates(port, targets_by_name, arguments.seconds)
        deadline = time.perf_counter() + ROUND_COUNT * arguments.seconds
        print_latency(
            "Idle", asyncio.run(measure_latencies(port, user_targets, lambda: time.perf_counter() < deadline))
        )

        send_log(log)
        start_time, initial_count = time.perf_counter(), get_evaluated_count()
        # Stop at 90% of the backlog: the last summary lags by up to a second, in which the server is idle.
        busy_latencies = asyncio.run(
            measure_latencies(
                port, user_targets, lambda: get_evaluated_count() < event_count - arguments.backlog // 10
            )
        )
        events_per_second = (get_evaluated_count() - initial_count) / (time.perf_counter() - start_time)
        print_latency(f"Learning {events_per_second:,.0f} events a second", busy_latencies)


if __name__ == "__main__":
    main()
