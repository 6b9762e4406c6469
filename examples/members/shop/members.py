"""An example of a custom member. Run it with examples/members on PYTHONPATH:

ripieno evaluate synthetic --config examples/members/margin.toml
"""

from typing import ClassVar

import numpy as np

from ripieno.members import (
    Candidates,
    Event,
    History,
    Item,
    Links,
    Member,
    ModelSettings,
    Proposals,
    Query,
    kernel,
    per_item,
)

MARGINS = {"Cooking": 0.45, "Travel": 0.4, "Music": 0.1}
"""Profit margin by category, as a fraction of the price."""
DEFAULT_MARGIN = 0.25
DECAY_FACTOR = 0.999


class Margin(Member):
    """Retrieves the items with the highest recent profit, and provides each candidate's margin as a feature.

    earned(i) = Σ weight · margin(i) · 0.999^(events since),  over the events of item i
    """

    NAME = "margin"
    SOURCES: ClassVar = {"earned": 0.1}
    FEATURES = ("margin",)

    def __init__(self, settings: ModelSettings, history: History) -> None:
        super().__init__(settings, history)
        self.margins = per_item(np.float32)
        self.earners = Links(width=64, rows=1)
        """A single row with the top 64 items by `earned`."""

    def update_item(self, item: int, described: Item) -> None:
        self.margins[item] = max(
            (MARGINS.get(category, DEFAULT_MARGIN) for category in described.categories), default=0
        )

    @kernel
    def learn(self, event: Event, query: Query) -> None:
        self.earners.fade(0, DECAY_FACTOR)
        if self.margins[event.item]:
            self.earners.add(0, event.item, event.weight * self.margins[event.item])

    @kernel
    def propose(self, query: Query, proposals: Proposals) -> None:
        self.earners.propose(0, proposals, self.source, 1.0)

    @kernel
    def describe(self, query: Query, candidates: Candidates) -> None:
        for index in range(candidates.size):
            candidates.features[self.feature, index] = (
                self.margins[candidates.items[index]] / DEFAULT_MARGIN - 1
            )
