"""The ranker stage: it joins the nodes' votes, tests and trains the model, and publishes the lists."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import msgspec
import numpy as np

from ripieno.compute.state import Arrays, ensure_capacity
from ripieno.models.evaluation.prequential import SCHEDULE_DTYPE, BatchResults, PrequentialLoop, RankerBatch
from ripieno.models.node.local_model import Votes
from ripieno.pipeline.blocks.codec import Block
from ripieno.pipeline.blocks.entries import PlacementsUpdate, SkippedInput
from ripieno.pipeline.blocks.parts import (
    ArmsUpdate,
    ClusterStats,
    EventTypesUpdate,
    IdsAssigned,
    ItemsDropped,
    NodeVotes,
    Predictions,
    RoutedEvents,
    SummarySections,
    UsersDeleted,
    UsersMerged,
)
from ripieno.pipeline.planning.planner import PlanKey
from ripieno.pipeline.ranking.model import RankingModel
from ripieno.pipeline.ranking.workspace import Workspace
from ripieno.pipeline.serving.responses import add_tracking_fields, build_response, round_scores
from ripieno.pipeline.serving.service import RecommendationService
from ripieno.pipeline.serving.variant_plans import VariantPlans
from ripieno.pipeline.stages.stage import Message, PauseCallback, StageMode, StageOutput
from ripieno.settings import Settings

_EVENTS_PER_SLICE, _LISTS_PER_SLICE = 16, 256
"""The work between two pauses, about a millisecond: events to process, or lists to encode."""

_FORWARDED_PART_TYPES = (
    UsersMerged,
    UsersDeleted,
    ItemsDropped,
    SkippedInput,
    EventTypesUpdate,
    ArmsUpdate,
    PlacementsUpdate,
)
"""The parts that the evaluator also needs."""

_EMPTY_SCHEDULE = np.zeros(0, SCHEDULE_DTYPE)


class Ranker:
    """Number `instance` of `settings.rankers`. It updates `model`, from which `service` answers requests."""

    def __init__(self, settings: Settings, instance: int = 0, mode: StageMode = StageMode.PUBLISH) -> None:
        self.model = RankingModel(settings.model)
        self.service = RecommendationService(self.model, settings.placements)
        self._instance, self._instance_count = instance, settings.rankers
        self._should_publish = mode is StageMode.PUBLISH
        self._training_interval = settings.model.train_every
        self._is_assigned_user = np.zeros(1, np.bool_)
        # A process that only learns and reads shares one workspace, so a test can reuse a request's ranking.
        self._workspace = self.service.workspace if mode is StageMode.READ else Workspace(self.model)
        self._loop = self._create_loop()

    def step(self, blocks: Sequence[Block], pause: PauseCallback = None) -> StageOutput:
        block, *node_blocks = blocks
        output_block, messages, batch_index = Block(block.number, []), list[Message](), 0
        for part in block.parts:
            if isinstance(part, RoutedEvents):
                votes = _concatenate_votes([cast(NodeVotes, node.parts[batch_index]) for node in node_blocks])
                results = self._process_events(part, votes, pause)
                scorer_names = self.model.stack.diagnostics.scorer_names
                output_block.parts.append(
                    Predictions(
                        tests=results.tests, lists=results.lists, hits=results.hits, scorer_names=scorer_names
                    )
                )
                if self._should_publish:
                    messages += self._iter_list_messages(part, results, pause)
                batch_index += 1
                continue
            match part:
                case IdsAssigned():
                    self._assign_users(part.users)
                case ClusterStats():
                    output_block.parts.append(self._build_summary_sections(part))
                case UsersDeleted():
                    messages += self._iter_tombstones(part.users.tolist())
            self.model.apply_update(part)
            if isinstance(part, _FORWARDED_PART_TYPES):
                output_block.parts.append(part)
        return StageOutput(output_block, messages)

    def snapshot(self) -> dict[str, np.ndarray]:
        return self.model.snapshot()

    def restore(self, arrays: Arrays) -> None:
        """The snapshot may come from any ranker instance."""
        self.model.restore(arrays)
        self._assign_users(self.model.metadata.users.rows)

    def _assign_users(self, rows_by_id: Mapping[str, int]) -> None:
        """Partition users by id, not by index, so that an id's tombstone and next list have one producer."""
        for user_id, user in rows_by_id.items():
            self._is_assigned_user = ensure_capacity(self._is_assigned_user, user)
            self._is_assigned_user[user] = (
                zlib.crc32(user_id.encode()) % self._instance_count == self._instance
            )

    def _create_loop(self) -> PrequentialLoop:
        workspace = self._workspace
        return PrequentialLoop(
            workspace.stack, workspace.context, workspace.reranker, self._training_interval
        )

    def _process_events(self, routed: RoutedEvents, votes: Votes, pause: PauseCallback) -> BatchResults:
        """Test and train on `routed`, with a `pause` after each slice. Return the assigned users' results."""
        model, events = self.model, routed.events
        self._workspace.refresh()
        if self._loop.stack is not model.stack:
            self._loop = self._create_loop()
        published_length, schedule = self._plan_published_lists(routed)
        batch = RankerBatch(
            first_seq=routed.seq,
            events=events,
            is_assigned_user=self._is_assigned_user,
            list_length=model.rules.list_length,
            schedule=schedule,
        )
        results = self._loop.allocate_results(len(events), published_length)
        slice_size = _EVENTS_PER_SLICE if pause else len(events)
        for start in range(0, len(events), slice_size):
            end = min(start + slice_size, len(events))
            self._loop.process_events(batch, start, end, votes, results)
            model.metadata.seq, model.metadata.watermark_ms = (
                routed.seq + end - 1,
                events["watermark"].item(end - 1),
            )
            if pause:
                pause()
        count = self._loop.result_count
        return results if count == len(events) else BatchResults._make(column[:count] for column in results)

    def _get_published_placement(self) -> str | None:
        """Published lists follow only the log's placements, so that every ranker publishes the same."""
        name = self.model.rules.placement
        return name if name in self.model.placements else None

    def _plan_published_lists(self, routed: RoutedEvents) -> tuple[int, np.ndarray]:
        """Return the maximum length of the lists to publish, and `RankerBatch.schedule`."""
        if not self._should_publish:
            return 0, _EMPTY_SCHEDULE
        model, name = self.model, self._get_published_placement()
        if not (name or model.metadata.has_variants):
            return model.rules.list_length, _EMPTY_SCHEDULE
        key = PlanKey(placement=name, variant=None, default_length=model.rules.list_length)
        variant_plans = VariantPlans(
            self._workspace.get_planner(), model.placements[name] if name else None, key
        )
        schedule = []
        for seq, user in enumerate(routed.events["user"].tolist(), routed.seq):
            user_id = model.metadata.users.names[user]
            plan = variant_plans.get_user_plan(user_id)
            schedule.append((plan.table_index, plan.compute_seed(user_id, seq)))
        return variant_plans.max_length, np.array(schedule, SCHEDULE_DTYPE)

    def _iter_list_messages(
        self, routed: RoutedEvents, results: BatchResults, pause: PauseCallback
    ) -> Iterator[Message]:
        """Yield the published list of each row of `results`, and call `pause` between slices."""
        user_ids, get_item_id = self.model.metadata.users.names, self.model.metadata.items.names.__getitem__
        placement = self._get_published_placement()
        for start in range(0, len(results.tests), _LISTS_PER_SLICE):
            rows = slice(start, start + _LISTS_PER_SLICE)
            tests, lists = results.tests[rows], results.published_items[rows]
            for user, items, scores, length, seq, time in zip(
                tests["user"].tolist(),
                lists.tolist(),
                round_scores(results.published_scores[rows]),
                np.count_nonzero(lists, axis=1).tolist(),
                tests["seq"].tolist(),
                routed.events["time"][tests["seq"] - routed.seq].tolist(),
                strict=True,
            ):
                user_id = user_ids[user]
                message = build_response(
                    user_id, list(map(get_item_id, items[:length])), scores[:length], seq, time
                )
                if placement:
                    variant = self.model.placements[placement].assign_variant(placement, user_id)
                    add_tracking_fields(message, placement, variant)
                yield user_id.encode(), msgspec.json.encode(message)
            if pause:
                pause()

    def _iter_tombstones(self, users: list[int]) -> Iterator[Message]:
        user_ids = self.model.metadata.users.names
        return ((user_ids[user].encode(), None) for user in users if self._is_assigned_user[user])

    def _build_summary_sections(self, clusters: ClusterStats) -> SummarySections:
        metadata = self.model.metadata

        def build_item_entry(item: int) -> dict[str, Any]:
            return {"item": metadata.items.names[item], "title": metadata.titles.get(item)}

        cluster_entries = [
            {"node": node, "users": size, "items": list(map(build_item_entry, items))}
            for node, (size, items) in enumerate(zip(clusters.sizes, clusters.items, strict=True))
        ]
        return SummarySections(
            {
                "clusters": cluster_entries,
                "clusters_as_of": {"events": metadata.seq + 1, "ts": metadata.watermark_ms},
                "correlations": self.model.stack.diagnostics.get_correlation_report(),
            }
        )


def _concatenate_votes(parts: Sequence[NodeVotes]) -> Votes:
    """Join the votes of several senders, in node order."""
    if len(parts) == 1:
        return Votes(sizes=parts[0].sizes, items=parts[0].items, scores=parts[0].scores)
    return Votes._make(np.concatenate([getattr(part, name) for part in parts]) for name in Votes._fields)
