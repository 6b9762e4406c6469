"""Measure how long a server replica lags behind the ranker, by polling both over HTTP.

python -m benchmarks.servers [--rate 200] [--seconds 30]
"""

import argparse
import time

import numpy as np

from benchmarks.pipeline import start_temporary_broker
from ripieno.local.processes import find_free_port
from ripieno_common.protocol import wire
from ripieno_producers import synthetic
from tests.kafka.support.deployment import Deployment
from tests.web.http_helpers import send_request

WARM_UP_SECONDS = 5
POLL_INTERVAL_SECONDS = 0.005


def measure_lags_ms(deployment: Deployment, rate: int, duration_seconds: int) -> np.ndarray:
    """Return each event's replication lag at `rate` events per second, negative if the server is ahead."""
    event_count = rate * (WARM_UP_SECONDS + duration_seconds)
    values = wire.encode_events(synthetic.generate(event_count).events)["value"].to_list()
    workers = deployment.start_workers(["intake", "clusterer", "nodes", "evaluator", "server"])
    workers.append(deployment.add_worker("ranker", {"http.address": f"127.0.0.1:{find_free_port()}"}))
    deployment.wait_until(lambda: all(worker.is_ready() for worker in workers), 600)
    visible_times, sent_count = np.full((2, event_count), np.inf), 0
    send_times = time.monotonic() + np.arange(event_count) / rate
    while np.isinf(visible_times[:, -1]).any():
        while sent_count < event_count and send_times[sent_count] <= time.monotonic():
            deployment.producer.produce(deployment.names.events, values[sent_count])
            sent_count += 1
        for times, worker in zip(visible_times, workers[-2:], strict=True):
            learned_times = times[: send_request(worker.port, "/recommendations?n=1").json["seq"] + 1]
            np.minimum(learned_times, time.monotonic(), out=learned_times)
        time.sleep(POLL_INTERVAL_SECONDS)
    return (visible_times[0] - visible_times[1])[rate * WARM_UP_SECONDS :] * 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rate", type=int, default=200)
    parser.add_argument("--seconds", type=int, default=30)
    arguments = parser.parse_args()
    with (
        start_temporary_broker() as (broker, directory),
        Deployment(broker.address, "servers", directory, {}) as deployment,
    ):
        median, p99, maximum = np.percentile(
            measure_lags_ms(deployment, arguments.rate, arguments.seconds), [50, 99, 100]
        )
    print(f"median {median:.0f} ms   99th percentile {p99:.0f} ms   worst {maximum:.0f} ms")


if __name__ == "__main__":
    main()
