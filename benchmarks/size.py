"""Measure the total memory of all roles for a large synthetic stream processed through a Kafka broker.

python -m benchmarks.size [--events N] [--users N] [--items N]
"""

import argparse

from benchmarks.pipeline import measure_through_kafka, print_measurement
from ripieno_producers.logs import Log
from ripieno_producers.synthetic import generate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--events", type=int, default=10_000_000)
    parser.add_argument("--users", type=int, default=1_000_000)
    parser.add_argument("--items", type=int, default=100_000)
    arguments = parser.parse_args()
    log = generate(arguments.events, arguments.users, arguments.items, seed=7)
    print_measurement(measure_through_kafka(Log(log.events)))


if __name__ == "__main__":
    main()
