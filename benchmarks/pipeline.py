"""Measure throughput, CPU time per event and peak memory for a log processed through a Kafka broker.

python -m benchmarks.pipeline SOURCE [--preset NAME] [--min-rating R] [--relay]
"""

import argparse
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from ripieno.local.broker import Broker
from ripieno_common.options import LogOptions
from ripieno_producers.logs import Log, read_log
from ripieno_producers.sending.replay import replay_log
from tests.kafka.support.deployment import ROLES, Deployment

HOUR_SECONDS = 3600


class PipelineMeasurement(NamedTuple):
    """The throughput, resource use and final summary of one run through Kafka."""

    events_per_second: float
    cpu_microseconds: dict[str, float]
    """CPU time per event, by role and for the broker."""
    peak_bytes: dict[str, int]
    """Resident memory by role, at the time when the total was highest."""
    summary: dict[str, Any]


@contextmanager
def start_temporary_broker() -> Iterator[tuple[Broker, Path]]:
    """Yield a running local broker and its temporary parent directory. Both are removed on exit."""
    with (
        tempfile.TemporaryDirectory(prefix="ripieno-") as directory,
        Broker(Path(directory) / "kafka") as broker,
    ):
        yield broker, Path(directory)


@contextmanager
def start_warm_stages(broker: Broker, directory: Path, app: str, **options: Any) -> Iterator[Deployment]:
    """Yield a `Deployment` with `options`, in which every role except intake is compiled and ready."""
    with Deployment(
        broker.address, app, directory / app, **({"overrides": {}, "use_fork_server": False} | options)
    ) as deployment:
        workers = deployment.start_workers(ROLES[1:])
        deployment.wait_until(
            lambda: all(worker.is_ready() or not worker.is_alive() for worker in workers), HOUR_SECONDS
        )
        assert all(worker.is_alive() for worker in workers), deployment.get_diagnostics()
        yield deployment


def measure_through_kafka(
    log: Log, preset: str | None = None, overrides: Mapping[str, Any] = {}, relay: bool = False
) -> PipelineMeasurement:
    """Write `log` to the input topic, then time from intake's first block to the final summary.

    `preset` and `overrides` select the settings. With `relay`, the stages only forward blocks.
    """
    with (
        start_temporary_broker() as (broker, directory),
        start_warm_stages(
            broker, directory, "bench", preset=preset, overrides=overrides, relay=relay
        ) as deployment,
    ):
        replay_log(log, deployment.config, "bench")
        deployment.wait_until(deployment.add_worker("intake").is_ready)
        workers = {worker.role: psutil.Process(worker.process.pid) for worker in deployment.workers}
        processes = workers | {"broker": psutil.Process(broker.pid)}
        initial_cpu_seconds = {name: _get_cpu_seconds(process) for name, process in processes.items()}
        peak_bytes, event_count = dict.fromkeys(workers, 0), len(log.events)

        def poll_final_summary() -> dict[str, Any] | None:
            nonlocal peak_bytes
            assert all(worker.is_alive() for worker in deployment.workers), deployment.get_diagnostics()
            current_bytes = {name: process.memory_info().rss for name, process in workers.items()}
            peak_bytes = max(peak_bytes, current_bytes, key=lambda memory: sum(memory.values()))
            summary = deployment.monitor.get_status()["summary"]
            return summary if summary and summary["events"] + summary["skipped"] >= event_count else None

        summary = deployment.wait_until(poll_final_summary, 24 * HOUR_SECONDS)
        end_time = time.time()
        cpu_microseconds = {
            name: (_get_cpu_seconds(process) - initial_cpu_seconds[name]) / event_count * 1e6
            for name, process in processes.items()
        }
        start_time = _get_intake_start_time(deployment)
    return PipelineMeasurement(event_count / (end_time - start_time), cpu_microseconds, peak_bytes, summary)


def _get_intake_start_time(deployment: Deployment) -> float:
    """Return the Unix time, in seconds, of intake's first heartbeat, which is sent with its first block."""
    heartbeats = deployment.read_topic(deployment.names.heartbeats)
    return next(
        heartbeat.timestamp()[1] / 1000 for heartbeat in heartbeats if b'"role":"intake"' in heartbeat.value()
    )


def _get_cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source")
    parser.add_argument("--preset")
    parser.add_argument("--min-rating", type=float)
    parser.add_argument("--relay", action="store_true", help="use stages that only forward blocks")
    arguments = parser.parse_args()
    log = read_log(arguments.source, LogOptions(min_rating=arguments.min_rating))
    print_measurement(measure_through_kafka(log, arguments.preset, relay=arguments.relay))


def print_measurement(measurement: PipelineMeasurement) -> None:
    print(f"{measurement.summary['events']:,} events at {measurement.events_per_second:,.0f} per second")
    print(f"{'':10} {'CPU µs per event':>16} {'peak MiB':>9}")
    for name, cpu in measurement.cpu_microseconds.items():
        memory = f"{measurement.peak_bytes[name] / 2**20:,.0f}" if name in measurement.peak_bytes else ""
        print(f"{name:10} {cpu:16.1f} {memory:>9}")
    total = sum(measurement.cpu_microseconds.values())
    print(f"{'all':10} {total:16.1f} {sum(measurement.peak_bytes.values()) / 2**20:9,.0f}")


if __name__ == "__main__":
    main()
