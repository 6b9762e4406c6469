"""Measure latency from producing an event to consuming its list, against a baseline of pass-through stages.

python -m benchmarks.latency [--rate 1000] [--seconds 60]
"""

import argparse
import json
import time
from contextlib import closing

import numpy as np
from confluent_kafka import OFFSET_BEGINNING, Consumer, Producer, TopicPartition

from benchmarks.pipeline import start_temporary_broker, start_warm_stages
from ripieno_common.protocol import wire
from ripieno_producers import synthetic
from tests.kafka.support.deployment import Deployment

WARM_UP_SECONDS = 15


def measure_latencies_ms(deployment: Deployment, rate: int, duration_seconds: int) -> np.ndarray:
    """Return each event's latency at `rate` events per second, for `duration_seconds` after warm-up.

    Latency counts from the scheduled send time, which avoids coordinated omission.
    """
    event_count = rate * (WARM_UP_SECONDS + duration_seconds)
    values = wire.encode_events(synthetic.generate(event_count).events)["value"].to_list()
    deployment.wait_until(deployment.add_worker("intake").is_ready)
    producer = Producer(deployment.config | {"linger.ms": 0})
    with closing(Consumer(deployment.config | {"group.id": "latency"})) as consumer:
        consumer.assign([TopicPartition(deployment.names.recommendations, 0, OFFSET_BEGINNING)])
        send_times = time.monotonic() + 1 + np.arange(event_count) / rate
        receive_times = np.zeros(event_count)
        sent_count = received_count = 0
        while received_count < event_count:
            assert time.monotonic() < send_times[-1] + 120, deployment.get_diagnostics()
            while sent_count < event_count and send_times[sent_count] <= time.monotonic():
                producer.produce(deployment.names.events, values[sent_count])
                sent_count += 1
            producer.poll(0)
            for record in consumer.consume(1000, 0.002):
                if not record.error():
                    receive_times[json.loads(record.value() or b"")["seq"]] = time.monotonic()
                    received_count += 1
    return (receive_times - send_times)[rate * WARM_UP_SECONDS :] * 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rate", type=int, default=1000)
    parser.add_argument("--seconds", type=int, default=60)
    parser.add_argument("--only", choices=("relay", "default"))
    arguments = parser.parse_args()
    for name in [arguments.only] if arguments.only else ["relay", "default"]:
        with (
            start_temporary_broker() as (broker, directory),
            start_warm_stages(broker, directory, name, relay=name == "relay") as deployment,
        ):
            median, p99, maximum = np.percentile(
                measure_latencies_ms(deployment, arguments.rate, arguments.seconds), [50, 99, 100]
            )
        print(f"{name:8} median {median:5.0f} ms   99th percentile {p99:5.0f} ms   worst {maximum:5.0f} ms")


if __name__ == "__main__":
    main()
