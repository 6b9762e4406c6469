"""The ranker's model: the stack, with the catalog, rules and placements that the log has set."""

import logging
from collections.abc import Iterable, Mapping
from operator import methodcaller
from typing import Any

import msgspec

from ripieno.compute.state import Arrays, check_range
from ripieno.errors import UserError
from ripieno.models.members.member import Item, Member, resolve_member_class
from ripieno.models.ranking.stack import Stack
from ripieno.pipeline.blocks.entries import (
    ItemUpdate,
    MembersUpdate,
    Part,
    PlacementsUpdate,
    RulesUpdate,
    UserUpdate,
)
from ripieno.pipeline.blocks.parts import EventTypesUpdate, IdsAssigned, ItemsDropped, UsersDeleted
from ripieno.pipeline.ids.catalog import Catalog
from ripieno.pipeline.stateful import Stateful
from ripieno.settings.model import ModelSettings
from ripieno.settings.placements import Placement
from ripieno.settings.rules import Rules


class RankerMetadata(Catalog):
    """The catalog, and the settings that the log has set."""

    rules: dict[str, Any] = msgspec.field(default_factory=dict)
    event_types: list[str] = msgspec.field(default_factory=list)
    members: tuple[str, ...] | None = None
    """None until the log names the members."""
    placements: dict[str, Any] = msgspec.field(default_factory=dict)


class RankingModel(Stateful[Stack, RankerMetadata]):
    """The ranker's stored state. The `Ranker` stage updates it, and a `RecommendationService` reads it."""

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__(Stack(settings), RankerMetadata())
        self.rules = Rules()
        self.placements: Mapping[str, Placement] = {}
        """Those in the log. The mapping is replaced, never modified."""
        self._settings, self._member_names = settings, settings.members

    @property
    def stack(self) -> Stack:
        """A change of members replaces it."""
        return self.model

    def apply_update(self, part: Part) -> None:
        """Apply any `part` of a block other than a batch of events."""
        super().apply_update(part)
        metadata, stack = self.metadata, self.stack
        stack.mark_dirty()
        match part:
            case IdsAssigned():
                metadata.add_items(part.items)
                for name, user in part.users.items():
                    metadata.users.assign_row(name, user)
            case UsersDeleted():
                for user in part.users.tolist():
                    metadata.users.release_row(user)
            case ItemUpdate():
                self._update_item(part)
            case ItemsDropped():
                metadata.drop_items(part.items.tolist())
            case EventTypesUpdate():
                for code in part.find_reassigned_codes(metadata.event_types):
                    stack.members.notify(methodcaller("drop_type", code))
                metadata.event_types = part.names
                stack.members.notify(lambda member: member.update_types(part.names))
            case UserUpdate() if user := metadata.users.rows.get(part.user, 0):
                stack.members.notify(lambda member: member.update_user(user, part.attributes))
            case RulesUpdate():
                for categories, is_banned in (
                    (self.rules.exclude_categories, False),
                    (part.exclude_categories, True),
                ):
                    stack.item_filter.set_banned(metadata.find_items_in_categories(categories), is_banned)
                metadata.rules = msgspec.structs.asdict(part)
                self._apply_rules()
            case PlacementsUpdate():
                metadata.placements = part.placements
                self._apply_placements()
            case MembersUpdate():
                metadata.members = part.members
                if part.members != self._member_names:
                    self._change_members()

    def _update_item(self, update: ItemUpdate) -> None:
        metadata, item_filter = self.metadata, self.stack.item_filter
        item = metadata.items.rows[update.item]
        metadata.update_item(item, update.title, update.categories, update.parent, update.attributes)
        was_available = item_filter.is_available(item)
        item_filter.update_item(item, update.available, update.expires)
        item_filter.set_banned([item], metadata.is_in_categories(item, self.rules.exclude_categories))
        self._notify_item_update(item, embedding=update.embedding, was_available=was_available)

    def _notify_item_update(
        self,
        item: int,
        members: Iterable[Member] | None = None,
        embedding: tuple[float, ...] = (),
        was_available: bool = True,
    ) -> None:
        """Pass the catalog's entry for `item` to `members`, by default all."""
        metadata, stack = self.metadata, self.stack
        category_ids = metadata.categories_by_item.get(item, [])
        entry = Item(
            title=metadata.titles.get(item),
            categories=[metadata.categories.names[category_id] for category_id in category_ids],
            category_numbers=category_ids,
            available=stack.item_filter.is_available(item),
            taken=bool(stack.members.trending.has_events(item)),
            embedding=embedding,
            was_available=was_available,
        )
        stack.members.notify(lambda member: member.update_item(item, entry), members)

    def _apply_rules(self, members: Iterable[Member] | None = None) -> None:
        """Apply `metadata.rules` to the stack and to `members`, by default all."""
        stack = self.stack
        rules = self.rules = Rules(**self.metadata.rules)
        stack.item_filter.catalogue_only = -1 if rules.catalogue_only is None else int(rules.catalogue_only)
        stack.history.interactions.set_rules(rules.repeats, rules.seen_days)
        stack.members.notify(lambda member: member.update_rules(rules), members)
        if rules.repeats or rules.seen_days or stack.repeats_allowed:
            stack.allow_repeats(members)

    def _apply_placements(self) -> None:
        self.placements = {name: Placement(**fields) for name, fields in self.metadata.placements.items()}

    def _restore_model(self, arrays: Arrays) -> None:
        """Restore the stack, and pass the catalog, event types and rules to the members that it lacked."""
        metadata = self.metadata
        check_range(metadata.fits_capacity(*self.capacities), "a user's or an item's index in the catalog")
        if metadata.members not in (None, self._member_names):
            self._rebuild_stack()
        super()._restore_model(arrays)
        if added_members := self.stack.members.added:
            for item in sorted(metadata.titles.keys() | metadata.categories_by_item.keys()):
                self._notify_item_update(item, added_members)
            self.stack.members.notify(lambda member: member.update_types(metadata.event_types), added_members)
        self._apply_rules(added_members)
        self._apply_placements()

    def _change_members(self) -> None:
        """Restore the current state into a stack with `metadata.members`."""
        arrays = self.stack.snapshot("model.")
        self._rebuild_stack()
        is_empty = len(self.metadata.users.names) == len(self.metadata.items.names) == 1
        if is_empty:  # Restoring would start new features at 0, instead of at their random initial weights.
            self._apply_rules()
        else:
            self._restore_model(arrays)

    def _rebuild_stack(self) -> None:
        self._member_names = self.metadata.members or ()
        self.model = Stack(self._settings.with_members(filter(self._is_installed, self._member_names)))
        self.model.reserve(*self.capacities)

    def _is_installed(self, member_name: str) -> bool:
        """A replayed log can name a member that has since been removed from the settings and uninstalled."""
        try:
            resolve_member_class(*self._settings.with_members([member_name]).members)
        except UserError as error:
            logging.getLogger("ripieno").warning("Continuing without the member %s. %s", member_name, error)
            return False
        return True
