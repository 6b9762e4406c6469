"""Check that recovery time and storage scale with model size, not stream length: one log, 1 and 10 times.

python -m benchmarks.recovery [SOURCE] [--min-rating R]
"""

import argparse
import math
import time
from dataclasses import replace
from pathlib import Path

import polars as pl

from benchmarks.pipeline import HOUR_SECONDS, start_temporary_broker, start_warm_stages
from ripieno.kafka.client import topics
from ripieno_common.options import LogOptions
from ripieno_producers import synthetic
from ripieno_producers.logs import Log, read_log
from ripieno_producers.sending.replay import replay_log
from tests.kafka.support.deployment import ROLES, Deployment

EVENT_COUNT = 250_000
REPEAT_COUNT = 10


def repeat_log(log: Log, repeat_count: int) -> Log:
    """Return `log` repeated `repeat_count` times, without event ids, so that none is deduplicated."""
    events = log.events.with_columns(id=pl.lit(None, pl.String))
    # Compress all passes into the log's original time span, so that no timestamp is in the future.
    first_ts, last_ts = events["ts"][0], events["ts"][-1]
    passes = (
        events.with_columns(
            ts=first_ts + (pl.col("ts") - first_ts + pass_index * (last_ts - first_ts)) // repeat_count
        )
        for pass_index in range(repeat_count)
    )
    return replace(log, events=pl.concat(passes))


def measure_recovery(log: Log) -> dict[str, float]:
    """Process `log`, and return the time per event, each role's restart time and the storage used."""
    with (
        start_temporary_broker() as (broker, directory),
        start_warm_stages(broker, directory, "bench") as deployment,
    ):
        replay_log(log, deployment.config, "bench")
        deployment.wait_until(deployment.add_worker("intake").is_ready)
        start_time = time.monotonic()
        deployment.wait_for_summary(len(log.events), timeout_seconds=HOUR_SECONDS)
        metrics = {"µs per event": (time.monotonic() - start_time) / len(log.events) * 1e6}
        for role in ROLES:
            deployment.wait_until_caught_up()
            deployment.get_running_workers(role)[0].kill()
            kill_time = time.monotonic()
            deployment.wait_until(deployment.add_worker(role).is_ready, HOUR_SECONDS)
            metrics[f"seconds from kill -9 to ready, {role}"] = time.monotonic() - kill_time
        return metrics | _measure_stored_megabytes(deployment)


def _measure_stored_megabytes(deployment: Deployment) -> dict[str, float]:
    def count_topic_bytes(*suffixes: str) -> int:
        names = [
            topic.name
            for topic in topics.list_derived_topics(deployment.settings)
            if topic.name.endswith(suffixes)
        ]
        return sum(
            len(record.key() or b"") + len(record) for name in names for record in deployment.read_topic(name)
        )

    files = filter(Path.is_file, topics.get_state_directory(deployment.settings).rglob("*"))
    megabytes = {
        "MB in the log and inboxes": count_topic_bytes(".log", "-inbox") / 1e6,
        "MB in changelogs": count_topic_bytes("-snapshots") / 1e6,
        "MB in state directories": sum(file.stat().st_size for file in files) / 1e6,
    }
    return megabytes | {"MB in all": sum(megabytes.values())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", nargs="?")
    parser.add_argument("--min-rating", type=float)
    arguments = parser.parse_args()
    options = LogOptions(min_rating=arguments.min_rating)
    log = read_log(arguments.source, options) if arguments.source else synthetic.generate(EVENT_COUNT)
    short_metrics = measure_recovery(repeat_log(log, 1))
    long_metrics = measure_recovery(repeat_log(log, REPEAT_COUNT))
    print(f"{'events':44} {len(log.events):10,} {len(log.events) * REPEAT_COUNT:10,}  ratio")
    for name in short_metrics:
        ratio = long_metrics[name] / (short_metrics[name] or math.nan)
        print(f"{name:44} {short_metrics[name]:10.1f} {long_metrics[name]:10.1f} {ratio:6.2f}")


if __name__ == "__main__":
    main()
