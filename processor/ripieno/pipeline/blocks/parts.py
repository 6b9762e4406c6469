"""The block parts that stages produce. In these, users and items are indices, and index 0 is reserved."""

from typing import Any

import numpy as np

from ripieno.pipeline.blocks.arms import Arm
from ripieno.pipeline.blocks.entries import Part


class IdsAssigned(Part, tag="Named"):
    """New ids, before their first use. Items get their indices from `Vocabulary.add_names`, in order."""

    users: dict[str, int]
    items: list[str]
    user_row_count: int
    item_row_count: int
    """With `user_row_count`, the number of rows that the models need from now on."""


class EventTypesUpdate(Part, tag="Types"):
    """The names of the event types that have a code. `Event.type` is a position in `names`, from 1."""

    names: list[str]

    def find_reassigned_codes(self, previous_names: list[str]) -> list[int]:
        """Return the codes that belonged to another type in `previous_names`."""
        return [code for code, name in enumerate(previous_names, 1) if name != self.names[code - 1]]


class RoutedEvents(Part, tag="Routed"):
    """A `RoutedBatch`, whose first event has the sequence number `seq`."""

    seq: int
    events: np.ndarray
    multiplicities: np.ndarray
    voters: np.ndarray


class UsersMerged(Part, tag="Joined"):
    """The history of `visitor` moves to `user`. A `UsersDeleted` for the visitor follows."""

    user: int
    visitor: int


class UsersDeleted(Part, tag="Forgotten"):
    """All state of `users` is erased, and their indices can be reused."""

    users: np.ndarray


class ItemsDropped(Part, tag="Dropped"):
    """Withdrawn `items` that are in no history. Their indices can be reused."""

    items: np.ndarray


class ClusterStats(Part, tag="Clusters"):
    """For each node, its user count and its most representative items."""

    sizes: list[int]
    items: list[list[int]]


class NodeVotes(Part, tag="Voted"):
    """A sender's `Votes` for one `RoutedEvents`."""

    sizes: np.ndarray
    items: np.ndarray
    scores: np.ndarray


class Predictions(Part, tag="Predictions"):
    """A ranker's `BatchResults` for one `RoutedEvents`, without the published lists."""

    tests: np.ndarray
    lists: np.ndarray
    hits: np.ndarray
    scorer_names: list[str]
    """The columns of `hits`."""


class SummarySections(Part, tag="Report"):
    """The sections of the summary that need the ranker's state."""

    sections: dict[str, Any]


class ArmsUpdate(Part, tag="Outcomes"):
    """The experiment arms that a block has changed, by id. None marks a deleted arm."""

    arms: dict[int, Arm | None]


DerivedPart = (
    IdsAssigned
    | EventTypesUpdate
    | RoutedEvents
    | UsersMerged
    | UsersDeleted
    | ItemsDropped
    | ClusterStats
    | NodeVotes
    | Predictions
    | SummarySections
    | ArmsUpdate
)
