"""All stages in one process, with no broker."""

from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any

from ripieno.pipeline.blocks.codec import MAX_ENTRIES, Block
from ripieno.pipeline.blocks.entries import Entry, InputEvent, PlacementsUpdate, RulesUpdate
from ripieno.pipeline.blocks.packing import pack_columns, pack_entries
from ripieno.pipeline.input.messages import iter_metadata_entries
from ripieno.pipeline.stages.clusterer import Clusterer
from ripieno.pipeline.stages.evaluator import Evaluator
from ripieno.pipeline.stages.node import Node, NodeBlockProcessor
from ripieno.pipeline.stages.ranker import Ranker
from ripieno.pipeline.stages.stage import Message, Stage, StageMode
from ripieno.settings import Settings

if TYPE_CHECKING:
    from ripieno_producers.logs import Log

_FULL_VOTE_BLOCK_SIZE = 32
"""Entries per block when nodes vote on every item, which makes the votes for one event large."""


class Runner:
    """Drives the stages for `settings` in a loop, with one ranker. See `Clusterer` for `is_restoring`."""

    def __init__(
        self, settings: Settings, mode: StageMode = StageMode.EVALUATE, is_restoring: bool = False
    ) -> None:
        settings = self.settings = settings.model_copy(update={"rankers": 1})
        self.clusterer = Clusterer(settings, 0, StageMode.EVALUATE, is_restoring)  # Publishes no memberships.
        self.nodes = [Node(settings, node_index, mode) for node_index in range(settings.model.nodes)]
        self._node_processor = NodeBlockProcessor(self.nodes)
        self.ranker = Ranker(settings, 0, mode)
        self.evaluator = Evaluator(settings, 0, mode)
        self._block_size = MAX_ENTRIES if settings.model.votes else _FULL_VOTE_BLOCK_SIZE
        self.feed_entries(
            [RulesUpdate.from_rules(settings.rules), PlacementsUpdate.from_placements(settings.placements)]
        )

    @property
    def stages(self) -> dict[str, tuple[str, Stage]]:
        """Each stage's role and object, by the stage's name in a saved model."""
        return {
            "clusterer": ("clusterer", self.clusterer),
            **{f"node-{index}": ("nodes", node) for index, node in enumerate(self.nodes)},
            "ranker": ("ranker", self.ranker),
            "evaluator": ("evaluator", self.evaluator),
        }

    def feed_entries(self, entries: Iterable[Entry]) -> list[Message]:
        """Process `entries`, and return the messages that the ranker would publish."""
        messages: list[Message] = []
        entries = iter(entries)
        while batch := list(islice(entries, self._block_size)):
            messages += self._process_block(pack_entries(batch, self.settings.events))
        return messages

    def feed_log(self, log: "Log", on_progress: Callable[[int], None] | None = None) -> None:
        """Process the items, users and events of `log`. `on_progress` gets the event count of each block."""
        self.feed_entries(iter_metadata_entries(log))
        events = log.add_user_kinds(log.events)
        events = events.select(name for name in InputEvent.__struct_fields__ if name in events.columns)
        for rows in events.iter_slices(self._block_size):
            self._process_block(pack_columns(rows.to_dict(as_series=False), self.settings.events))
            if on_progress:
                on_progress(len(rows))

    def get_summary(self) -> dict[str, Any]:
        return self.evaluator.get_summary()

    def _process_block(self, parts: list[Any]) -> Sequence[Message]:
        clusterer_block = self.clusterer.step([Block(0, parts)]).block
        ranker_output = self.ranker.step(
            [clusterer_block, self._node_processor.process_block(clusterer_block)]
        )
        self.evaluator.step([ranker_output.block])
        return ranker_output.messages
