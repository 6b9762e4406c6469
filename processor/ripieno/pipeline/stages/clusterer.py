"""The clusterer stage: it maps ids to indices, drops duplicate events, and routes events to nodes.

It is the only stage that sees every event with its ids, so it also attributes events to impressions.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import compress

import msgspec
import numpy as np

from ripieno.compute.state import Arrays, check_range
from ripieno.models.event import DAY_MS, EVENT_DTYPE, MAX_BATCH_EVENTS, RoutedBatch
from ripieno.models.routing.event_router import EventRouter
from ripieno.pipeline.attribution.state import AttributionState, EventRow, iter_event_rows
from ripieno.pipeline.blocks.codec import Block
from ripieno.pipeline.blocks.entries import (
    ARRAY_COLUMNS,
    AliasUser,
    Change,
    ErasureRecord,
    EventBatch,
    ForgetUser,
    ItemUpdate,
    RulesUpdate,
    SkippedInput,
    UserUpdate,
)
from ripieno.pipeline.blocks.parts import (
    ArmsUpdate,
    ClusterStats,
    DerivedPart,
    IdsAssigned,
    ItemsDropped,
    RoutedEvents,
    UsersDeleted,
    UsersMerged,
)
from ripieno.pipeline.ids.alias_graph import AliasGraph
from ripieno.pipeline.ids.deduplicator import WINDOW_SIZE, Deduplicator
from ripieno.pipeline.ids.deletion_registry import DeletionRegistry, hash_user_id
from ripieno.pipeline.ids.event_types import EventTypeEncoder
from ripieno.pipeline.ids.user_kind_table import UserKindTable
from ripieno.pipeline.ids.vocabulary import Vocabulary
from ripieno.pipeline.stages.stage import Message, PauseCallback, StageMode, StageOutput
from ripieno.pipeline.stateful import Stateful
from ripieno.settings import Settings
from ripieno.settings.memberships import read_memberships

TICK_EVENTS = MAX_BATCH_EVENTS
"""Periodic tasks run whenever `seq` is a multiple of this, so that block boundaries do not affect them."""

_MAX_IDLE_USERS_PER_TICK = 4 * TICK_EVENTS
"""More users than can have arrived since the previous tick, and few enough for one block."""

_REPRESENTATIVE_ITEM_COUNT = 5

_MIN_DROP_BATCH, _DROP_BATCH_DIVISOR = 64, 16
"""Dropping items scans the whole model, so it waits for this many items, and for 1/divisor of all items."""

_COPIED_COLUMNS = [name for name in ARRAY_COLUMNS if name in (EVENT_DTYPE.names or ())]
"""The columns of `EventBatch` that are also fields of `Event`."""


class _Metadata(msgspec.Struct, forbid_unknown_fields=True):
    seq: int = 0
    next_report_seq: int = 0
    withdrawal_count: int = 0
    """Withdrawals since the last search for items to drop."""
    idle_days: float | None = None
    users: Vocabulary = msgspec.field(default_factory=Vocabulary)
    items: Vocabulary = msgspec.field(default_factory=Vocabulary)
    aliases: AliasGraph = msgspec.field(default_factory=AliasGraph)
    user_kinds: UserKindTable = msgspec.field(default_factory=UserKindTable)
    duplicates: Deduplicator = msgspec.field(default_factory=Deduplicator)
    fixed_memberships: dict[str, list[float]] = {}
    event_types: EventTypeEncoder = msgspec.field(default_factory=EventTypeEncoder)
    erasures: DeletionRegistry = msgspec.field(default_factory=DeletionRegistry)
    attribution: AttributionState = msgspec.field(default_factory=AttributionState)


class Clusterer(Stateful[EventRouter, _Metadata]):
    """If `is_restoring`, fixed memberships come from the snapshot, and their file is not read."""

    def __init__(
        self,
        settings: Settings,
        instance: int = 0,
        mode: StageMode = StageMode.PUBLISH,
        is_restoring: bool = False,
    ) -> None:
        model = settings.model
        path = None if is_restoring else model.memberships
        fixed_memberships = read_memberships(path, model.nodes) if path else {}
        super().__init__(EventRouter(model), _Metadata(fixed_memberships=fixed_memberships))
        self._should_publish, self._node_count = mode is StageMode.PUBLISH, model.nodes
        self._parts: list[EventBatch | Change | DerivedPart] = []
        self._messages: list[Message] = []

    def step(self, blocks: Sequence[Block], pause: PauseCallback = None) -> StageOutput:
        (block,) = blocks
        self._parts, self._messages = [], []
        for part in block.parts:
            match part:
                case EventBatch():
                    self._process_events(part)
                case ForgetUser():
                    self._apply_forget(part)
                case ErasureRecord():
                    times = self.metadata.erasures.record_deletion(
                        part.digest, part.records_before, part.events_before
                    )
                    self._parts.append(ErasureRecord(part.digest, *times))
                case AliasUser():
                    self._apply_alias(part)
                case UserUpdate() if self.metadata.erasures.is_record_deleted(part.user, part.ts):
                    self._parts.append(SkippedInput("forgotten"))
                case ItemUpdate():
                    self._update_item(part)
                case _:
                    self._apply_change(part)
                    self._parts.append(part)
        if arms := self.metadata.attribution.pop_changed_arms():
            self._parts.append(ArmsUpdate(arms))
        parts = self._parts if len(block.parts) == 1 else list(_coalesce_batches(self._parts))
        return StageOutput(Block(block.number, parts), self._messages)

    def restore(self, arrays: Arrays) -> None:
        super().restore(arrays)
        metadata, (user_capacity, item_capacity) = self.metadata, self.capacities
        check_range(
            metadata.users.fits_capacity(user_capacity) and metadata.items.fits_capacity(item_capacity),
            "a user's or an item's index in the vocabulary",
        )
        check_range(
            0 <= metadata.seq < 2**62 and 0 <= metadata.duplicates.write_index < WINDOW_SIZE,
            "seq or the deduplicator's write_index",
        )
        metadata.user_kinds.reserve_rows(len(metadata.users.names))  # Formats 1 and 2 stored no kinds.

    def _apply_change(self, part: Change | DerivedPart) -> None:
        match part:
            case UserUpdate():
                self._assign_ids([part.user] if part.attributes else [], [])
            case RulesUpdate():
                self.metadata.idle_days = part.idle_days

    def _update_item(self, update: ItemUpdate) -> None:
        """Apply `update`. A repeated withdrawal neither restores a dropped item nor hastens the next drop."""
        items = self.metadata.items
        if not update.available and items.is_dropped(update.item):
            return
        self._assign_ids([], [update.item])
        if not (update.available or self.model.is_withdrawn[items.rows[update.item]]):
            self.metadata.withdrawal_count += 1
        self._emit_item_update(update)
        if self.metadata.withdrawal_count >= self._get_min_drop_count():
            self._drop_items()

    def _emit_item_update(self, update: ItemUpdate) -> None:
        self.model.is_withdrawn[self.metadata.items.rows[update.item]] = not update.available
        self._parts.append(update)

    def _get_min_drop_count(self) -> int:
        return max(_MIN_DROP_BATCH, len(self.metadata.items.rows) // _DROP_BATCH_DIVISOR)

    def _drop_items(self) -> None:
        self.metadata.withdrawal_count = 0
        if len(items := self.model.find_droppable_items(self._get_min_drop_count())):
            self._apply_and_emit(ItemsDropped(items))
            self.metadata.items.drop_rows(items.tolist())

    def _apply_and_emit(self, part: DerivedPart) -> None:
        self.apply_update(part)
        self._parts.append(part)

    def _assign_ids(self, users: list[str], items: list[str]) -> None:
        metadata = self.metadata
        new_users, new_items = metadata.users.add_names(users), metadata.items.add_names(items)
        if not (new_users or new_items):
            return
        metadata.user_kinds.reserve_rows(len(metadata.users.names))
        self._apply_and_emit(
            IdsAssigned(new_users, list(new_items), len(metadata.users.names), len(metadata.items.names))
        )
        for name in metadata.items.restore_dropped(new_items):
            self._emit_item_update(ItemUpdate(name, available=False))
        for name in new_users.keys() & metadata.fixed_memberships.keys():
            self.model.node_router.memberships[new_users[name]] = metadata.fixed_memberships.pop(name)

    def _process_events(self, batch: EventBatch) -> None:
        """Route the interactions of `batch`, in slices that end at ticks and before new event types."""
        metadata, batch = self.metadata, self._skip_erased_and_duplicates(batch)
        has_impressions = any(batch.impression)
        rows = iter_event_rows(batch) if has_impressions or metadata.attribution.users else iter(())
        if has_impressions:
            batch = batch.filter_rows([impression is None for impression in batch.impression])
        type_codes, type_updates = metadata.event_types.encode_types(batch.type)
        events = np.empty(len(batch.user), EVENT_DTYPE)
        events["time"], events["type"] = batch.ts, type_codes
        for name in _COPIED_COLUMNS:
            events[name] = getattr(batch, name)
        start = last_tick_end = 0
        while start < len(events):
            if start in type_updates:
                self._parts.append(type_updates.pop(start))
            end = min(start + TICK_EVENTS - metadata.seq % TICK_EVENTS, next(iter(type_updates), len(events)))
            self._route_events(events[start:end], batch.user[start:end], batch.item[start:end])
            metadata.user_kinds.record_events(events["user"][start:end], batch.user_kind[start:end])
            if metadata.seq % TICK_EVENTS == 0:
                self._attribute_events(rows, end - last_tick_end)  # Before the tick deletes idle users.
                self._run_periodic_tasks()
                last_tick_end = end
            start = end
        self._attribute_events(rows, None)

    def _skip_erased_and_duplicates(self, batch: EventBatch) -> EventBatch:
        erasures, duplicates = self.metadata.erasures, self.metadata.duplicates
        if erasures.max_event_cutoff_ms and erasures.max_event_cutoff_ms > min(times := batch.ts.tolist()):
            batch = self._skip_events(
                batch, list(map(erasures.is_event_deleted, batch.user, times)), "forgotten"
            )
        if any(batch.id):
            batch = self._skip_events(batch, duplicates.find_duplicates(batch), "duplicate")
        return batch

    def _attribute_events(self, rows: Iterator[EventRow], event_count: int | None) -> None:
        if rejected_count := self.metadata.attribution.process_rows(rows, event_count):
            self._parts.append(SkippedInput("too_many_placements", rejected_count))

    def _skip_events(self, events: EventBatch, skip_mask: list[bool], reason: str) -> EventBatch:
        if not any(skip_mask):
            return events
        self._parts.append(SkippedInput(reason, sum(skip_mask)))
        return events.filter_rows([not is_skipped for is_skipped in skip_mask])

    def _route_events(self, events: np.ndarray, users: list[str], items: list[str]) -> None:
        """Complete the records `events`, whose ids are `users` and `items`, and emit them."""
        metadata, shape = self.metadata, (self._node_count, len(events))
        self._assign_ids(users, items)
        events["user"], events["item"] = metadata.users.get_rows(users), metadata.items.get_rows(items)
        multiplicities, voters = np.empty(shape, np.uint8), np.empty(shape, np.bool_)
        batch = RoutedBatch(
            first_seq=metadata.seq, events=events, multiplicities=multiplicities, voters=voters
        )
        while not self.model.try_route_events(batch):
            self.model.interactions.grow_pool()
        self._parts.append(
            RoutedEvents(seq=metadata.seq, events=events, multiplicities=multiplicities, voters=voters)
        )
        if self._should_publish:
            self._publish_memberships(users, voters.T)
        metadata.seq += len(events)

    def _publish_memberships(self, users: list[str], voters: np.ndarray) -> None:
        """Publish the memberships of those `users` of the last batch whose node assignment changed."""
        router, nodes = self.model.node_router, range(self._node_count)
        changed_indices = np.flatnonzero(router.is_reassigned[: len(users)])
        membership_rows = router.event_memberships[changed_indices].astype(float).round(4).tolist()
        for index, memberships, voter_mask in zip(
            changed_indices.tolist(), membership_rows, voters[changed_indices].tolist(), strict=True
        ):
            message = {
                "user": users[index],
                "memberships": memberships,
                "nodes": list(compress(nodes, voter_mask)),
                "seq": self.metadata.seq + index,
            }
            self._messages.append((users[index].encode(), msgspec.json.encode(message)))

    def _run_periodic_tasks(self) -> None:
        metadata, router = self.metadata, self.model.node_router
        if metadata.idle_days is not None:
            idle_users = self.model.watermark.find_idle_users(metadata.idle_days)
            self._delete_users(idle_users[:_MAX_IDLE_USERS_PER_TICK].tolist())
            metadata.attribution.delete_idle_users(self.model.watermark.time_ms - metadata.idle_days * DAY_MS)
        if metadata.seq >= metadata.next_report_seq:
            # A report scans every row, so the interval in events grows with the row count.
            metadata.next_report_seq = metadata.seq + len(metadata.users.names) + len(metadata.items.names)
            self._drop_items()
            items = router.nmf.find_representative_items(_REPRESENTATIVE_ITEM_COUNT)
            self._parts.append(ClusterStats(sizes=router.assignments.sum(axis=0).tolist(), items=items))

    def _apply_alias(self, alias: AliasUser) -> None:
        user, visitor = alias.user, alias.previous
        aliases, rows = self.metadata.aliases, self.metadata.users.rows
        if user == visitor:
            return
        if aliases.is_account(visitor) or not (alias.is_key_change or self._is_visitor(visitor)):
            self._parts.append(SkippedInput("alias_of_account"))
            return
        if any(self.metadata.erasures.is_record_deleted(name, alias.ts) for name in (user, visitor)):
            aliases.record_former_link(user, visitor)
            self._parts.append(SkippedInput("forgotten"))
            return
        self._assign_ids([user], [])
        aliases.add_link(user, visitor)
        self.metadata.attribution.merge_user(user, visitor)
        if visitor in rows:
            self._apply_and_emit(UsersMerged(rows[user], rows[visitor]))
            self._delete_users([rows[visitor]])
        else:
            # A login counts as activity, so that this user can become idle later.
            self.model.watermark.merge_user(rows[user], 0)

    def _is_visitor(self, user_id: str) -> bool:
        if (row := self.metadata.users.rows.get(user_id)) is None:
            return True
        idle_ms = self.model.watermark.time_ms - int(self.model.watermark.last_active_ms[row])
        return self.metadata.user_kinds.is_visitor(user_id, row, idle_ms)

    def _apply_forget(self, request: ForgetUser) -> None:
        metadata = self.metadata
        names = metadata.aliases.delete_linked_ids(request.user)
        for name in names:
            metadata.attribution.delete_user(name)
        rows = metadata.users.get_known_rows(names)
        last_active_times = self.model.watermark.last_active_ms[rows]
        if metadata.erasures.is_record_deleted(request.user, request.ts) and not last_active_times.any():
            return  # A replayed request. Any attributes that the user has now were sent after it.
        cutoff_ms = int(last_active_times.max(initial=request.message_ts or request.ts))
        for name in names:
            metadata.fixed_memberships.pop(name, None)
            key = hash_user_id(name)
            times = metadata.erasures.record_deletion(key, request.ts, cutoff_ms)
            # Later input from the same millisecond is kept. A replay loses that order, so it skips it.
            self._parts.append(ErasureRecord(key, *(time + 1 for time in times)))
        self._delete_users(rows)

    def _delete_users(self, rows: list[int]) -> None:
        if not rows:
            return
        self._apply_and_emit(UsersDeleted(np.array(rows, np.uint32)))
        self.metadata.users.free_rows += rows
        self.metadata.user_kinds.clear_rows(rows)
        for name in map(self.metadata.users.release_row, rows):
            self.metadata.aliases.remove_links(name)
            self.metadata.attribution.delete_user(name)
            self._messages.append((name.encode(), None))


def _coalesce_batches(
    parts: Iterable[EventBatch | Change | DerivedPart],
) -> Iterator[EventBatch | Change | DerivedPart]:
    """Merge consecutive event batches within a tick, and move the id assignments between them to the front.

    Each batch costs every later stage a call, and with `auto_alias` each event is a batch of its own.
    """
    batches: list[RoutedEvents] = []
    for part in parts:
        if batches and (
            not isinstance(part, IdsAssigned | RoutedEvents)
            or (batches[-1].seq + len(batches[-1].events)) % TICK_EVENTS == 0
        ):
            yield _concatenate_batches(batches)
            batches = []
        if isinstance(part, RoutedEvents):
            batches.append(part)
        else:
            yield part
    if batches:
        yield _concatenate_batches(batches)


def _concatenate_batches(batches: list[RoutedEvents]) -> RoutedEvents:
    seqs, *columns = zip(*map(msgspec.structs.astuple, batches), strict=True)
    return RoutedEvents(seqs[0], *(np.concatenate(column, -1, dtype=column[0].dtype) for column in columns))
