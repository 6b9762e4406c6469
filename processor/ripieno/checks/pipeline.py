"""An in-memory test driver that runs the production topology and block codec without a broker."""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any, Self

import numpy as np

from ripieno.models.records import BEFORE_EVENT, CUTOFF
from ripieno.pipeline.blocks import codec
from ripieno.pipeline.blocks.entries import Entry, PlacementsUpdate, RulesUpdate
from ripieno.pipeline.blocks.packing import pack_entries
from ripieno.pipeline.blocks.parts import IdsAssigned, ItemsDropped, Predictions, RoutedEvents
from ripieno.pipeline.ids.vocabulary import Vocabulary
from ripieno.pipeline.serving.request import Request
from ripieno.pipeline.stages.ranker import Ranker
from ripieno.pipeline.stages.stage import Message, PauseCallback
from ripieno.pipeline.stateful import Stateful
from ripieno.pipeline.topology import INTAKE, build_roles
from ripieno.settings import Settings, loading


def build_settings(preset: str = "default", **sections: Any) -> Settings:
    """Return `preset` with the overrides in `sections`, ignoring environment variables.

    Example: `build_settings("isgd", model={"seed": 1}, rankers=2)`.
    """
    overrides: dict[str, Any] = {}
    for name, section in sections.items():
        is_section = isinstance(section, dict)
        overrides |= (
            {f"{name}.{key}": value for key, value in section.items()} if is_section else {name: section}
        )
    return loading.load_settings(preset, overrides=overrides, use_environment=False)


class InMemoryPipeline:
    """Runs all stages for `settings` synchronously, starting with `entries`, and records their output."""

    def __init__(self, settings: Settings, entries: Iterable[Entry] = ()) -> None:
        self.settings, self.roles = settings, build_roles(settings)
        self.stages = self._build_stages()
        self.published: dict[str, list[Message]] = {role.output_topic or "": [] for role in self.roles}
        """Published messages by output topic."""
        self.routed_events: list[RoutedEvents] = []
        self.predictions_by_seq: dict[int, list[str]] = {}
        """The item ids of the list ranked immediately before each event, by `seq`."""
        self._item_vocabulary, self._item_ids_by_seq = Vocabulary(), dict[int, list[str]]()
        """The row-to-id mapping as of each `seq`, since an item row can be reused within a block."""
        self.feed_entries(
            [
                RulesUpdate.from_rules(settings.rules),
                PlacementsUpdate.from_placements(settings.placements),
                *entries,
            ]
        )

    def feed_entries(
        self,
        entries: Sequence[Entry],
        split_indices: Iterable[int] = (),
        yield_callback: PauseCallback = None,
    ) -> Self:
        """Process `entries` as blocks that are split at `split_indices`, and return `self`.

        Stages call `yield_callback` wherever they could pause to serve a request.
        """
        for start, end in pairwise([0, *sorted(split_indices), len(entries)]):
            self._process_block(
                codec.Block(0, [*pack_entries(entries[start:end], self.settings.events)]), yield_callback
            )
        return self

    def restart(self) -> Self:
        """Replace every stage by a new instance restored from its snapshot, and return `self`."""
        snapshots, self.stages = self.create_snapshots(), self._build_stages()
        for role, stages in self.stages.items():
            for instance, stage in enumerate(stages):
                stage.restore(snapshots[role, instance])
        return self

    def create_snapshots(self) -> dict[tuple[str, int], dict[str, np.ndarray]]:
        """Return a copy of every stage's snapshot, by role name and instance index."""
        return {
            (role, instance): {name: array.copy() for name, array in stage.snapshot().items()}
            for role, stages in self.stages.items()
            for instance, stage in enumerate(stages)
        }

    def iter_models(self) -> Iterator[tuple[str, Stateful[Any, Any]]]:
        """Yield each stage's role, and the object that holds its stored state."""
        for role, stages in self.stages.items():
            for stage in stages:
                yield role, stage.model if isinstance(stage, Ranker) else stage

    @property
    def ranker(self) -> Ranker:
        return self.stages["ranker"][0]

    def recommend(self, user: str, **request: Any) -> list[str]:
        """Return the item ids recommended to `user`. `request` holds the fields of a `Request`."""
        return self.ranker.service.recommend(user, Request(**request))["items"]

    def get_published_lists(self) -> list[dict[str, Any]]:
        """Return the decoded recommendation messages in `seq` order, without tombstones."""
        messages = [json.loads(value) for _, value in self.published["recommendations"] if value]
        return sorted(messages, key=lambda message: message["seq"])

    def get_tombstones(self, topic: str = "recommendations") -> list[str]:
        """Return the keys of the tombstones in `topic`, in order of publication."""
        return [key.decode() for key, value in self.published[topic] if value is None]

    def get_summary(self) -> dict[str, Any]:
        return self.stages["evaluator"][0].get_summary()

    def get_results(self) -> dict[str, Any]:
        """Return the predictions, the summary and all published messages, for comparing two runs."""
        return {"predictions": self.predictions_by_seq, "summary": self.get_summary(), **self.published}

    def _build_stages(self) -> dict[str, list[Any]]:
        return {role.name: list(map(role.create_stage, range(role.instance_count))) for role in self.roles}

    def _process_block(self, block: codec.Block, yield_callback: PauseCallback) -> None:
        encoded_blocks = {INTAKE: [codec.encode_block(block)]}
        for role in self.roles:
            input_blocks = [
                codec.decode_block(data)
                for upstream_role in role.upstream_roles
                for data in encoded_blocks[upstream_role]
            ]
            outputs = [stage.step(input_blocks, yield_callback) for stage in self.stages[role.name]]
            encoded_blocks[role.name] = [codec.encode_block(output.block) for output in outputs]
            for output in outputs:
                self.published[role.output_topic or ""] += output.messages
                self._record_output(role.name, output.block)

    def _record_output(self, role: str, block: codec.Block) -> None:
        for part in block.parts:
            match part:
                case IdsAssigned():
                    self._item_vocabulary.add_names(part.items)
                case ItemsDropped() if role == "clusterer":
                    self._item_vocabulary.names = [*self._item_vocabulary.names]
                    self._item_vocabulary.drop_rows(part.items.tolist())
                case RoutedEvents():
                    self.routed_events.append(part)
                    self._item_ids_by_seq |= dict.fromkeys(
                        range(part.seq, part.seq + len(part.events)), self._item_vocabulary.names
                    )
                case Predictions():
                    lists = part.lists[:, BEFORE_EVENT, :CUTOFF].tolist()
                    for seq, items in zip(part.tests["seq"].tolist(), lists, strict=True):
                        self.predictions_by_seq[seq] = [
                            self._item_ids_by_seq[seq][item] for item in items if item
                        ]
