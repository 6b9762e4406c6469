"""Compare `cluster-bagging`, in process and through Kafka, with a NumPy implementation of the thesis.

python -m benchmarks.thesis [LOG] --data DIR [--limit N] [--no-kafka]

The reference only votes and learns. It is given each event's nodes, and does not backfill a node that a user
joins. It is timed on blocks spaced evenly over the log, with the catalog size at each block.
"""

import argparse
from collections.abc import Iterator

from benchmarks.pipeline import measure_through_kafka
from benchmarks.support import logs
from benchmarks.support.timing import Stopwatch, measure_in_process, print_table, truncate_log
from ripieno.pipeline.blocks.codec import MAX_ENTRIES, Block
from ripieno.pipeline.blocks.entries import InputEvent
from ripieno.pipeline.blocks.packing import pack_entries
from ripieno.pipeline.blocks.parts import RoutedEvents
from ripieno.pipeline.stages.clusterer import Clusterer
from ripieno.pipeline.stages.stage import StageMode
from ripieno.settings import Settings
from ripieno.settings.loading import load_settings
from ripieno_producers.logs import Log
from tests.models.reference_implementation import ReferenceEnsemble, ReferenceIsgd

PRESET = "cluster-bagging"
TIMED_BLOCK_COUNT = 20


def iter_routed_blocks(log: Log, settings: Settings) -> Iterator[RoutedEvents]:
    clusterer = Clusterer(settings, mode=StageMode.EVALUATE)
    for rows in log.events.select("user", "item", "ts", "type", "id").iter_slices(MAX_ENTRIES):
        block = Block(0, pack_entries([InputEvent(*row) for row in rows.rows()], settings.events))
        yield from (part for part in clusterer.step([block]).block.parts if isinstance(part, RoutedEvents))


def measure_reference(log: Log) -> tuple[float, int]:
    """Return the reference implementation's events per second on `log`, and the timed event count."""
    settings = load_settings(PRESET, use_environment=False)
    model, blocks = settings.model, list(iter_routed_blocks(log, settings))
    nodes = [
        ReferenceIsgd(model.factors, model.iterations, model.learning_rate, model.regularization, seed=node)
        for node in range(model.nodes)
    ]
    ensemble, stopwatch, timed_count = ReferenceEnsemble(nodes), Stopwatch(), 0
    stride = max(1, len(blocks) // TIMED_BLOCK_COUNT)
    for block_index, block in enumerate(blocks):
        columns = block.events["user"], block.events["item"], block.multiplicities.T
        events = list(zip(*(column.tolist() for column in columns), strict=True))
        is_timed = block_index % stride == stride // 2
        # With no iterations, the nodes only register the new users and items.
        for node in nodes:
            node.iterations = model.iterations if is_timed else 0
        with stopwatch if is_timed else Stopwatch():
            for user, item, multiplicities in events:
                if is_timed:
                    ensemble.recommend(user, voters=multiplicities)
                ensemble.learn_interaction(user, item, multiplicities)
        timed_count += is_timed * len(events)
    return timed_count / stopwatch.seconds, timed_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", nargs="?", choices=logs.LOG_NAMES, default="ml-1m")
    logs.add_data_option(parser)
    parser.add_argument("--limit", type=int, help="use only the first LIMIT events")
    parser.add_argument("--no-kafka", action="store_true")
    arguments = parser.parse_args()
    log = truncate_log(logs.load_log(arguments.log, arguments.data), arguments.limit)

    reference_rate, timed_count = measure_reference(log)
    rates = {
        f"Plain NumPy, timed on {timed_count:,} events": reference_rate,
        "In process": measure_in_process(log, PRESET)[0],
    }
    measurement = None if arguments.no_kafka else measure_through_kafka(log, PRESET)
    if measurement:
        rates["Through Kafka, also a list after each event"] = measurement.events_per_second
    print_table(
        (f"`{PRESET}` on {len(log.events):,} events of {arguments.log}", "Events a second", "Times NumPy"),
        ((name, f"{rate:,.0f}", f"{rate / reference_rate:.2f}") for name, rate in rates.items()),
    )
    if measurement:
        costs = measurement.cpu_microseconds | {"all": sum(measurement.cpu_microseconds.values())}
        print_table(("Role", "CPU µs an event"), ((name, f"{cpu:.1f}") for name, cpu in costs.items()))


if __name__ == "__main__":
    main()
