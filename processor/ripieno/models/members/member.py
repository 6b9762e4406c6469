"""The `Member` base class, and the resolution of the names in `model.members` to classes."""

import pkgutil
import re
from collections.abc import Iterable, Mapping
from typing import ClassVar, NamedTuple

import numpy as np

from ripieno.compute.kernel import kernel
from ripieno.compute.state import State
from ripieno.errors import UserError
from ripieno.models.event import Event
from ripieno.models.tables.candidates import Candidates
from ripieno.models.tables.history import History, Query
from ripieno.models.tables.proposals import Proposals
from ripieno.settings.model import MEMBERS, ModelSettings
from ripieno.settings.rules import Rules

CONTENT_SUPPORT_WEIGHT = 2.0**-12
"""Scale of content-based `support`, small enough that collaborative evidence takes precedence."""


class Item(NamedTuple):
    """An item's catalogue metadata, as passed to `Member.update_item`."""

    title: str | None
    categories: list[str]
    category_numbers: list[int]
    """The index of each of `categories`, assigned from 1 in order of first appearance."""
    available: bool
    taken: bool
    """Whether any event has counted towards the item's popularity."""
    embedding: tuple[float, ...] = ()
    """Empty unless this update contains an embedding. The catalogue does not store embeddings."""
    was_available: bool = True
    """False if the item was withdrawn before this update."""


class Member(State):
    """Base class of the stack's models. A member retrieves items, computes ranking features, or both.

    Users and items are row indices from 1, and 0 means none. The numbers and arrays that `__init__` sets are
    saved automatically, and those from `per_user` and `per_item` grow automatically. Fields with a leading
    underscore are not saved, and are the only ones that `propose`, `describe` and `before_read` may write to,
    since these also serve requests.

    Overrides of `propose`, `describe` and `learn` need `@kernel`. The `update_*` hooks, `drop_type` and
    `allow_repeats` are also called on inactive members. Three more hooks are inherited from `State`:

    - `forget(users)`: erase all references to the array of indices `users`. Their `per_user` rows are zeroed
      afterwards.
    - `merge_user(user, visitor)`: transfer state to `user` from `visitor`, who is then deleted.
    - `drop_items(dropped)`: erase the items flagged in the boolean array `dropped`. The base method zeroes
      their `per_item` rows and their entries in `ITEM` arrays.

    Args:
        settings: The `model` section of the settings.
        history: All users' interactions, shared between members. Available as `self._history`; read-only.
    """

    NAME: ClassVar[str]
    """Unique key of the member's stored state and feature weights: letters, digits and underscores."""
    SOURCES: ClassVar[dict[str, float | None]] = {}
    """Maps each retrieval source's unique name to `scale` in the feature log(1 + score / scale).

    With a scale of None, the source's scores are not features of the stackers.
    """
    FEATURES: ClassVar[tuple[str, ...]] = ()
    """Names of the features that `describe` writes, in row order. Values should be of order 1."""
    SCORE: ClassVar[str | None] = None
    """A name in `FEATURES` that can rank candidates on its own. The summary reports its recall."""
    FOR_CARTS: ClassVar[dict[str, float]] = {}
    """The mixture weight of each source in cart recommendations, which bypass the stackers. Default 0.

    If it is set, `propose` gets the whole cart as one query. Otherwise it gets one query per cart item.
    """
    WAITS: ClassVar[bool] = False
    """Whether activation is lazy: no kernel runs and no array grows until a hook calls `activate`."""
    USES_TIME: ClassVar[bool] = True
    """Whether `propose` or `describe` depends on `query.now()`. If no member's do, rankings can be reused."""

    DERIVED = ("source", "feature")

    def __init__(self, settings: ModelSettings, history: History) -> None:
        self.active = False
        self.source = 0
        """Index of the member's first source in `Proposals`. The others follow in the order of `SOURCES`."""
        self.feature = 0
        """Row of the member's first feature in `Candidates.features`."""
        self._history = history
        self._capacities = 0, 0

    @property
    def is_active(self) -> bool:  # type: ignore[override]
        return self.active

    def activate(self) -> None:
        """Allocate the per-user and per-item rows and enable the member. Idempotent."""
        if not self.active:
            self.active = True
            self.reserve(*self._capacities)

    def reserve(self, user_capacity: int, item_capacity: int) -> None:
        """Grow to `user_capacity` and `item_capacity` rows, or defer that until activation."""
        self._capacities = user_capacity, item_capacity
        if self.active:
            super().reserve(user_capacity, item_capacity)

    @kernel
    def propose(self, query: Query, proposals: Proposals) -> None:
        """Retrieve items for one list.

        Args:
            query: The user (0 if anonymous), their recent `items[:size]`, newest first, and `now()`.
            proposals: Output. Call `add_one` or `add` with positive scores and the source index
                `self.source + k` for entry k of `SOURCES`. An item's scores within a source are summed.
        """

    @kernel
    def describe(self, query: Query, candidates: Candidates) -> None:
        """Compute the member's features for every candidate.

        Args:
            query: The same query as in the preceding `propose` call.
            candidates: Holds `items[:size]`. Write entry k of `FEATURES` for `items[index]` to
                `features[self.feature + k, index]`.
        """

    @kernel
    def learn(self, event: Event, query: Query) -> None:
        """Train on one interaction. Dislikes and rate-limited events are not passed here.

        Args:
            event: The interaction. Scale popularity counts by `event.trend`, from 0 to 1.
            query: The event's user as of immediately before the event.
        """

    def update_item(self, item: int, described: Item) -> None:
        """Handle a catalogue update of the item with index `item`. `described` is its current metadata.

        Catalogues are often sent again in full, so an update that repeats the last one should have no effect.
        """

    def update_user(self, user: int, attributes: Mapping[str, str | float]) -> None:
        """Replace all attributes of the user with index `user` by `attributes`, a map of name to value."""

    def update_rules(self, rules: Rules) -> None:
        """Handle a change of the business rules. `rules` is the complete new set."""

    def update_types(self, names: list[str]) -> None:
        """Handle a new event type. `names` lists the current types, and `Event.type` indexes it from 1."""

    def drop_type(self, event_type: int) -> None:
        """Erase the statistics of the code `event_type`, before `update_types` gives it to a new type."""

    def allow_repeats(self) -> None:
        """Handle the enabling of repeats: lists may now contain items that their user has interacted with."""

    def before_events(self) -> None:
        """Complete any work that the hooks above deferred. Called before the first event after an update."""

    def before_read(self, user: int) -> None:
        """Prepare for a request for `user` (0 if anonymous). `before_events` may not have run yet."""

    def support(self, causes: np.ndarray, items: np.ndarray, ties: np.ndarray) -> None:
        """Add the member's evidence for the explanation of a list.

        Args:
            causes: The user's recent items, newest first.
            items: The recommended items.
            ties: Output of shape (len(causes), len(items)), shared between members. Add the non-negative
                strength of association between each pair.
        """

    def nearest(self, item: int) -> list[int]:
        """Return additional candidates for `similar`: neighbours of `item` that `propose` may miss."""
        return []

    def similarity(self, item: int, others: np.ndarray) -> np.ndarray | None:
        """Return the similarity of `item` to each of `others`, from 0 to about 1, or None if undefined.

        `similar` ranks by the sum over all members.
        """
        return None


def resolve_member_class(qualified_name: str) -> type[Member]:
    """Return the class for `qualified_name`: a built-in member's name, or `package.module:Class`.

    Raises `UserError` if it cannot be imported, is not a `Member` subclass, or has no valid `NAME`.
    """
    try:
        member_class = pkgutil.resolve_name(MEMBERS.get(qualified_name, qualified_name))
    except (ImportError, AttributeError) as error:
        raise UserError(
            f"Cannot load the member {qualified_name}: {error}. Install its package, or put it on PYTHONPATH."
        ) from None
    if not (isinstance(member_class, type) and issubclass(member_class, Member)):
        raise UserError(f"{qualified_name} is not a subclass of ripieno.members.Member.")
    if not re.fullmatch(r"\w+", getattr(member_class, "NAME", "")):
        raise UserError(f"{qualified_name} needs a NAME of letters, digits and underscores.")
    return member_class


def resolve_member_classes(qualified_names: Iterable[str]) -> dict[str, type[Member]]:
    """Return the classes for `qualified_names` by `NAME`. Raises `UserError` if two classes share one."""
    classes_by_name: dict[str, type[Member]] = {}
    for member_class in map(resolve_member_class, qualified_names):
        if classes_by_name.setdefault(member_class.NAME, member_class) is not member_class:
            raise UserError(
                f"model.members: two members have the NAME {member_class.NAME}. Rename or remove one."
            )
    return classes_by_name
