"""The evaluator stage, which aggregates the rankers' predictions into running metrics."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, ClassVar, cast

import msgspec
import numpy as np

from ripieno.compute.state import Arrays, ResizableArray, check_range, reindex_by_name
from ripieno.models.evaluation.accumulator import MetricAccumulator
from ripieno.models.evaluation.summary import build_summary, truncate_titles
from ripieno.pipeline.attribution.report import build_placement_report
from ripieno.pipeline.blocks.arms import Arm
from ripieno.pipeline.blocks.codec import Block
from ripieno.pipeline.blocks.entries import PlacementsUpdate, SkippedInput
from ripieno.pipeline.blocks.parts import (
    ArmsUpdate,
    EventTypesUpdate,
    Predictions,
    SummarySections,
    UsersDeleted,
    UsersMerged,
)
from ripieno.pipeline.ids.name_table import NameTable
from ripieno.pipeline.stages.stage import PauseCallback, StageMode, StageOutput
from ripieno.pipeline.stateful import Stateful
from ripieno.settings import Settings

_MAX_REPORTED_SKIPPED_TYPES = 32


class _SkippedTypeTable(NameTable):
    """It holds more types than are reported, so that the reported counts are rarely incomplete."""

    CAPACITY: ClassVar[int] = 8 * _MAX_REPORTED_SKIPPED_TYPES


class _Metadata(msgspec.Struct, forbid_unknown_fields=True):
    """The evaluator's state that is not stored in arrays."""

    skipped_counts: dict[str, int] = {}
    skipped_type_table: _SkippedTypeTable = msgspec.field(default_factory=_SkippedTypeTable)
    skipped_type_counts: dict[str, int] = {}
    """The events of each type in `skipped_type_table` since its admission."""
    event_types: list[str] = []
    arms: dict[int, Arm] = {}
    variants: dict[str, list[str]] = {}
    """The variant names of each configured placement."""
    scorer_names: list[str] = []
    sections: dict[str, Any] = msgspec.field(
        default_factory=lambda: {
            "clusters": [],
            "correlations": {group: {"names": [], "matrix": []} for group in ("members", "stackers")},
        }
    )


class Evaluator(Stateful[MetricAccumulator, _Metadata]):
    """The last stage. It emits no parts or messages, and is read through `get_summary`."""

    def __init__(self, settings: Settings, instance: int = 0, mode: StageMode = StageMode.PUBLISH) -> None:
        super().__init__(MetricAccumulator(), _Metadata())
        self._has_served_lists = mode is StageMode.PUBLISH
        self._has_fixed_memberships = settings.model.memberships is not None

    def step(self, blocks: Sequence[Block], pause: PauseCallback = None) -> StageOutput:
        """Process one block per ranker. The blocks differ only in which events their `Predictions` cover."""
        for parts in zip(*(block.parts for block in blocks), strict=True):
            match part := parts[0]:
                case Predictions():
                    self._score_predictions(cast(Sequence[Predictions], parts))
                    continue
                case SkippedInput():
                    self._count_skipped(part)
                case EventTypesUpdate():
                    self.model.event_type_counts[part.find_reassigned_codes(self.metadata.event_types)] = 0
                    self.metadata.event_types = part.names
                case ArmsUpdate():
                    arms = self.metadata.arms | part.arms
                    self.metadata.arms = {arm_id: arm for arm_id, arm in arms.items() if arm}
                case PlacementsUpdate():
                    self.metadata.variants = {
                        name: [*placement["variants"]] for name, placement in part.placements.items()
                    }
                case SummarySections():
                    self.metadata.sections = part.sections
                case UsersMerged():
                    self.reserve(max(part.user, part.visitor) + 1, 0)
                case UsersDeleted():
                    self.reserve(max(part.users.tolist()) + 1, 0)
            self.apply_update(part)
        return StageOutput(Block(blocks[0].number, []))

    def restore(self, arrays: Arrays) -> None:
        super().restore(arrays)
        expected, actual = len(self.metadata.scorer_names), len(self.model.scorer_counts)
        check_range(actual == expected, "the length of MetricAccumulator.scorer_counts", expected, actual)

    def get_summary(self) -> dict[str, Any]:
        """Return the metrics, placement reports and ranker's sections as a JSON-serializable dict."""
        summary = build_summary(
            self.model,
            self.metadata.scorer_names,
            self.metadata.skipped_counts,
            self.metadata.event_types,
            self._has_served_lists,
        )
        summary["placements"] = build_placement_report(self.metadata.arms.values(), self.metadata.variants)
        type_counts = Counter(self.metadata.skipped_type_counts)
        skipped_types = dict(sorted(type_counts.most_common(_MAX_REPORTED_SKIPPED_TYPES)))
        sections = truncate_titles(self.metadata.sections)
        return summary | {"skipped_types": skipped_types, "hindsight": self._has_fixed_memberships} | sections

    def _count_skipped(self, skipped: SkippedInput) -> None:
        reason_counts, type_counts = self.metadata.skipped_counts, self.metadata.skipped_type_counts
        reason_counts[skipped.reason] = reason_counts.get(skipped.reason, 0) + skipped.count
        type_table = self.metadata.skipped_type_table
        for event_type in skipped.event_types:
            if (evicted_type := type_table.record_name(event_type)) is not None:
                del type_counts[evicted_type]
            if event_type in type_table:
                type_counts[event_type] = type_counts.get(event_type, 0) + 1

    def _score_predictions(self, shards: Sequence[Predictions]) -> None:
        """Merge the rankers' `shards` of one event batch into log order, and accumulate their metrics."""
        first, metadata = shards[0], self.metadata
        test_events, lists, hits = first.tests, first.lists, first.hits
        if len(shards) > 1:
            columns = zip(*((shard.tests, shard.lists, shard.hits) for shard in shards), strict=True)
            test_events, lists, hits = map(np.concatenate, columns)
            order = test_events["seq"].argsort()
            test_events, lists, hits = test_events[order], lists[order], hits[order]
        if first.scorer_names != metadata.scorer_names:
            counts = reindex_by_name(
                self.model.scorer_counts, metadata.scorer_names, first.scorer_names, len(first.scorer_names)
            )
            self.model.scorer_counts, metadata.scorer_names = counts.view(ResizableArray), first.scorer_names
        while not self.model.try_add_results(test_events, lists, hits):
            self.reserve(
                int(test_events["user"].max()) + 1, int(max(test_events["item"].max(), lists.max())) + 1
            )
