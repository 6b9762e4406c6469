"""Item-to-item transition counts from users' histories."""

from typing import ClassVar

import numpy as np

from ripieno.compute.kernel import kernel
from ripieno.compute.simd import LANES
from ripieno.compute.vectors import ONE, float32
from ripieno.models.event import Event
from ripieno.models.members.member import Member
from ripieno.models.tables.history import History, Query
from ripieno.models.tables.links import Links
from ripieno.models.tables.proposals import Proposals
from ripieno.settings.model import ModelSettings

_WINDOW_SIZE = 5
_POSITION_DECAY = float32(0.75)
_LINK_DECAY = float32(0.997)
"""Decay factor of an item's outgoing links, applied each time that one is incremented."""


class TransitionModel(Member):
    """Sequential rules (Ludewig and Jannach 2018): a Markov chain that also counts non-adjacent pairs.

        link(a, i) = Σ √weight / d,  over the occurrences of i at distance d ≤ 5 after a
        score(i)   = Σ 0.75^k link(a, i),  over the user's recent items a at position k < 5

    The reserved item 0 is the predecessor of every user's first item.
    """

    NAME = "transitions"
    SOURCES: ClassVar = {"transitions_last": 0.3, "transitions": 0.3}
    USES_TIME = False

    def __init__(self, settings: ModelSettings, history: History) -> None:
        super().__init__(settings, history)
        self.links = Links(3 * LANES)

    def support(self, causes: np.ndarray, items: np.ndarray, ties: np.ndarray) -> None:
        self.links.accumulate_weights(causes, items, True, ties)

    @kernel
    def propose(self, query: Query, proposals: Proposals) -> None:
        scale = ONE
        for position in range(max(min(query.size, _WINDOW_SIZE), 1)):
            self.links.propose(query.items[position], proposals, self.source + (position > 0), scale)
            scale *= _POSITION_DECAY

    @kernel
    def learn(self, event: Event, query: Query) -> None:
        for position in range(max(min(query.size, _WINDOW_SIZE), not event.is_backfill)):
            if query.items[position] != event.item:
                self.links.fade(query.items[position], _LINK_DECAY)
                self.links.add(
                    query.items[position], event.item, np.sqrt(event.weight) / float32(1 + position)
                )
