"""Measure each stage's CPU time at the end of a long stream, and the speedup from more rankers. No broker.

python -m benchmarks.rankers [--events N] [--users N] [--items N]

Every ranker is restored from the same snapshot and processes the last blocks in serialized form, as on Kafka.
"""

import argparse
import time
from collections import Counter
from collections.abc import Iterator

from benchmarks.support.timing import print_table
from ripieno.pipeline.blocks import codec
from ripieno.pipeline.blocks.entries import InputEvent
from ripieno.pipeline.blocks.packing import pack_entries
from ripieno.pipeline.stages.clusterer import Clusterer
from ripieno.pipeline.stages.evaluator import Evaluator
from ripieno.pipeline.stages.node import Node
from ripieno.pipeline.stages.ranker import Ranker
from ripieno.pipeline.stages.stage import Stage
from ripieno.pipeline.topology import NO_USERS_INSTANCE
from ripieno.pipeline.warmup import compile_kernels
from ripieno.settings import Settings
from ripieno_producers.synthetic import generate

TIMED_BLOCK_COUNT, BLOCKS_PER_ROUND = 120, 10
RANKER_COUNTS = (1, 2, 4, 8)


def iter_encoded_blocks(event_count: int, user_count: int, item_count: int) -> Iterator[bytes]:
    log = generate(event_count, user_count, item_count, seed=7).events.select("user", "item", "ts")
    for rows in log.iter_slices(codec.MAX_ENTRIES):
        entries = map(InputEvent, *(column.to_list() for column in rows))
        yield codec.encode_block(codec.Block(0, pack_entries(entries, Settings().events)))


class StageTimer(Counter[str]):
    """CPU time in nanoseconds, by stage name."""

    def time_step(self, name: str, stage: Stage, blocks: list[bytes]) -> bytes:
        """Decode `blocks`, run `stage`, and return its encoded output. The CPU time is added to `name`."""
        start_ns = time.process_time_ns()
        output_block = codec.encode_block(stage.step(list(map(codec.decode_block, blocks))).block)
        self[name] += time.process_time_ns() - start_ns
        return output_block


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--events", type=int, default=5_000_000)
    parser.add_argument("--users", type=int, default=200_000)
    parser.add_argument("--items", type=int, default=20_000)
    arguments, settings, timer = parser.parse_args(), Settings(), StageTimer()
    compile_kernels(settings)
    blocks = list(iter_encoded_blocks(arguments.events, arguments.users, arguments.items))[:-1]
    clusterer = Clusterer(settings)
    server = Ranker(settings, NO_USERS_INSTANCE)
    evaluator = Evaluator(settings)
    nodes = [Node(settings, index) for index in range(settings.model.nodes)]

    def build_ranker_input(block: bytes) -> list[bytes]:
        routed_block = timer.time_step("clusterer", clusterer, [block])
        return [routed_block, *(timer.time_step("nodes, all four", node, [routed_block]) for node in nodes)]

    for block in blocks[:-TIMED_BLOCK_COUNT]:
        timer.time_step("server", server, build_ranker_input(block))
    timer.clear()
    timed_inputs, rankers = list(map(build_ranker_input, blocks[-TIMED_BLOCK_COUNT:])), {}
    for ranker_count in RANKER_COUNTS:
        for index in range(ranker_count):
            rankers[f"{index}/{ranker_count}"] = Ranker(
                settings.model_copy(update={"rankers": ranker_count}), index
            )
            rankers[f"{index}/{ranker_count}"].restore(server.snapshot())
    # Interleave the rankers, so that drift in machine speed affects all equally.
    for start in range(0, TIMED_BLOCK_COUNT, BLOCKS_PER_ROUND):
        for name, ranker in {**rankers, "server": server}.items():
            output_blocks = [
                timer.time_step(name, ranker, input_blocks)
                for input_blocks in timed_inputs[start : start + BLOCKS_PER_ROUND]
            ]
            for output_block in output_blocks if name == "0/1" else ():
                timer.time_step("evaluator", evaluator, [output_block])

    costs = {
        name: elapsed_ns / 1000 / (TIMED_BLOCK_COUNT * codec.MAX_ENTRIES)
        for name, elapsed_ns in timer.items()
    }
    max_costs = {
        ranker_count: max(costs[f"{index}/{ranker_count}"] for index in range(ranker_count))
        for ranker_count in RANKER_COUNTS
    }
    print_table(
        ("Stage", "µs an event"), ((name, f"{cost:.1f}") for name, cost in costs.items() if "/" not in name)
    )
    print_table(
        ("Rankers", "µs an event, in the slowest", "Times one"),
        (
            (str(ranker_count), f"{cost:.1f}", f"{max_costs[1] / cost:.2f}")
            for ranker_count, cost in max_costs.items()
        ),
    )


if __name__ == "__main__":
    main()
