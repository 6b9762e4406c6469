"""The members of a stack: their creation, activation and hooks, and their part of a snapshot."""

from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, cast

import numpy as np

from ripieno.compute.dispatch import MethodTable
from ripieno.compute.state import Arrays, State
from ripieno.models.event import PROTOTYPE_EVENT
from ripieno.models.members.member import Member, resolve_member_classes
from ripieno.models.members.node_ensemble import NodeEnsemble
from ripieno.models.members.popularity_model import PopularityModel
from ripieno.models.ranking.features import FeatureLayout
from ripieno.models.tables.candidates import Candidates
from ripieno.models.tables.history import History, Query
from ripieno.models.tables.proposals import Proposals
from ripieno.settings.model import MEMBERS, ModelSettings

_REQUIRED_CLASSES: dict[str, type[Member]] = {cls.NAME: cls for cls in (NodeEnsemble, PopularityModel)}


class MemberSet(State):
    """The members that `settings.members` names, by name. They all read `history`.

    Two members exist even if they are not named: `nodes` receives the votes, and `trending` fills short
    lists. The stackers get features only from the named members.
    """

    def __init__(self, settings: ModelSettings, history: History) -> None:
        self._configured_classes = resolve_member_classes(settings.members)
        classes = _REQUIRED_CLASSES | self._configured_classes
        names = dict.fromkeys([*(name for name in MEMBERS if name in classes), *classes])
        self.by_name = {name: classes[name](settings, history) for name in names}
        self.nodes = cast(NodeEnsemble, self.by_name[NodeEnsemble.NAME])
        self.trending = cast(PopularityModel, self.by_name[PopularityModel.NAME])
        self.feature_layout = FeatureLayout(list(self.by_name.values()))
        self.custom_sources = np.flatnonzero(
            [_is_custom(member) for member in self.by_name.values() for _ in member.SOURCES]
        )
        """The sources whose scores are validated. Those of the built-in members are bounded by design."""
        self.added: list[Member] = []
        """The members that the restored snapshot lacked, and that therefore start empty."""
        self.uses_time = False
        """Whether any active member has `USES_TIME`."""

        self.propose = MethodTable("propose", Query(), Proposals(0))
        self.propose_for_cart = MethodTable("propose", Query(), Proposals(0))
        """The members with `FOR_CARTS`, whose query is the whole cart."""
        self.propose_for_cart_item = MethodTable("propose", Query(), Proposals(0))
        """The other members. They read a query as a sequence, so each cart item is a query of its own."""
        self.describe = MethodTable("describe", Query(), Candidates(0, 0))
        self.learn = MethodTable("learn", PROTOTYPE_EVENT, Query())
        self.trending.activate()
        for name, member in self.by_name.items():
            if name in self._configured_classes and not member.WAITS:
                member.activate()
            for table in (self.propose, self.describe, self.learn):
                table.compile_method(member)  # Inactive members too, so that activating one causes no stall.
        self._register_active(self.by_name.values())

    def notify(self, hook: Callable[[Member], None], members: Iterable[Member] | None = None) -> None:
        """Call `hook` on each of `members`, by default all, and register those that it activates."""
        for member in self.by_name.values() if members is None else members:
            was_inactive = member.WAITS and not member.active
            hook(member)
            if was_inactive and member.active:
                self._register_active([member])

    def before_read(self, user: int) -> None:
        """Call the members' `before_read` hooks, before a list is ranked on request for `user`."""
        for hook in self._before_read_hooks:
            hook(user)

    def activate_stored(self, arrays: Arrays, prefix: str, stored_features: Sequence[str]) -> None:
        """Activate the members that are active in the snapshot `arrays`. Call this before `restore`.

        Feature rows are assigned in the order of `stored_features`, which is the order of activation.
        """
        for name, member in self.by_name.items():
            was_active = arrays.get(f"{prefix}{name}.active")
            if was_active and member.WAITS:
                member.activate()
            if was_active is None or bool(was_active) != member.active:
                self.added.append(member)
        names = dict.fromkeys([*(feature.partition(".")[0] for feature in stored_features), *self.by_name])
        self._register_active(self.by_name[name] for name in names if name in self.by_name)

    def restore(self, arrays: Arrays, prefix: str = "") -> None:
        initial_values: dict[str, Any] = {f"{prefix}{member.NAME}": None for member in self.added}
        super().restore(ChainMap(initial_values, cast(dict[str, Any], arrays)), prefix)

    def repair_values(self, prefix: str = "") -> list[str]:
        """Skip custom members: they may store NaN on purpose, and a restart must not change their output."""
        members = (member for member in self.active if not _is_custom(member))
        return [key for member in members for key in member.repair_values(f"{prefix}{member.NAME}.")]

    def find_discarded_keys(self, arrays: Arrays, prefix: str = "") -> Iterator[str]:
        """Yield the keys of the members that were removed, or that `restore` reset."""
        reset_names = {member.NAME for member in self.added if f"{prefix}{member.NAME}.active" in arrays}
        restored_names = self._configured_classes.keys() - reset_names
        for key in arrays:
            if key.startswith(prefix) and key.removeprefix(prefix).partition(".")[0] not in restored_names:
                yield key

    def iter_saved_fields(self) -> Iterator[tuple[str, Any]]:
        return iter(self.by_name.items())

    _iter_fields = iter_saved_fields

    def _iter_saved_scalars(self) -> Iterator[tuple[str, Any]]:
        return iter(())

    def _register_active(self, members: Iterable[Member]) -> None:
        """Assign feature rows to those of `members` that are newly active, and rebind the method tables."""
        for member in members:
            if member.active and member.NAME in self._configured_classes and not member.feature:
                self.feature_layout.assign_rows(member)
        self.active = [member for member in self.by_name.values() if member.active]
        self.uses_time = any(member.USES_TIME for member in self.active)
        self.propose.bind(self.active)
        self.propose_for_cart.bind(member for member in self.active if member.FOR_CARTS)
        self.propose_for_cart_item.bind(member for member in self.active if not member.FOR_CARTS)
        self.describe.bind(member for member in self.active if member.feature)
        self.learn.bind(self.active)
        self._before_read_hooks = [
            member.before_read for member in self.active if type(member).before_read is not Member.before_read
        ]


def _is_custom(member: Member) -> bool:
    return f"{type(member).__module__}:{type(member).__name__}" not in MEMBERS.values()
