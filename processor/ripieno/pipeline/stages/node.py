"""The node stage: one local model, which learns its users' events and outputs its votes."""

from collections.abc import Sequence

from ripieno.models.event import RoutedBatch
from ripieno.models.node.local_model import LocalModel
from ripieno.models.node.node_group import NodeGroup
from ripieno.pipeline.blocks.codec import Block
from ripieno.pipeline.blocks.entries import Part, RulesUpdate
from ripieno.pipeline.blocks.parts import NodeVotes, RoutedEvents
from ripieno.pipeline.stages.stage import PauseCallback, StageMode, StageOutput
from ripieno.pipeline.stateful import Stateful
from ripieno.settings import Settings


class Node(Stateful[LocalModel, None]):
    """Node number `instance` of `settings.model.nodes`."""

    def __init__(self, settings: Settings, instance: int, mode: StageMode = StageMode.PUBLISH) -> None:
        super().__init__(LocalModel(settings.model, instance, mode is not StageMode.EVALUATE), None)
        self._block_processor = NodeBlockProcessor([self])

    def step(self, blocks: Sequence[Block], pause: PauseCallback = None) -> StageOutput:
        return StageOutput(self._block_processor.process_block(*blocks))

    def apply_update(self, part: Part) -> None:
        if isinstance(part, RulesUpdate):
            self.model.interactions.set_rules(part.repeats, part.seen_days)
        super().apply_update(part)


class NodeBlockProcessor:
    """Runs `nodes` as one sender. In one process, that saves most of the Python overhead of a small block."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._nodes, self._group = nodes, NodeGroup([node.model for node in nodes])

    def process_block(self, block: Block) -> Block:
        """Apply the clusterer's `block`, and return a block with the votes for each of its event batches."""
        output_block = Block(block.number, [])
        for part in block.parts:
            if type(part) is RoutedEvents:
                batch = RoutedBatch(
                    first_seq=part.seq,
                    events=part.events,
                    multiplicities=part.multiplicities,
                    voters=part.voters,
                )
                votes = self._group.process_events(batch)
                output_block.parts.append(
                    NodeVotes(sizes=votes.sizes, items=votes.items, scores=votes.scores)
                )
            else:
                for node in self._nodes:
                    node.apply_update(part)
        return output_block
