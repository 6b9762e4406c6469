"""Soft user clusters, by incremental non-negative matrix factorization."""

import numpy as np

from ripieno.compute.kernel import kernel
from ripieno.compute.state import State, aligned_zeros, per_item
from ripieno.compute.vectors import float32
from ripieno.models.event import Event
from ripieno.models.tables.recent_items import RecentItems, count_items

_HISTORY_LENGTH = 20
_INCREMENT_GROWTH = float32(2 ** (1 / 10_000))
"""Gives the weights a half-life of 10,000 events."""

_ITEM_PRIOR, _USER_PRIOR = float32(0.01), float32(1)
_RESCALE_THRESHOLD = 1e12
"""The `increment` above which all weights are rescaled, to prevent float32 overflow."""


class OnlineNmf(State):
    """Factorizes the user-item matrix into memberships and item weights under KL divergence, by online EM.

    Each event runs one E step over its user's recent items, starting from the user's current memberships, and
    adds the responsibilities to the clusters' item weights. The weights decay exponentially, so clusters
    track drift while keeping their identity. The cost per event is constant. `inertia`, in [0, 1), is the
    fraction of a user's memberships that an event leaves unchanged.
    """

    DERIVED = ("inertia",)

    def __init__(self, cluster_count: int, inertia: float) -> None:
        self.recent_items = RecentItems(_HISTORY_LENGTH)
        self.item_weights = per_item(np.float32, cluster_count)
        self.inertia = inertia
        self.cluster_totals = aligned_zeros(np.float32, cluster_count)
        self.increment = 1.0
        """The weight of one event. Increasing it decays all earlier weights in constant time."""
        self._affinities = aligned_zeros(np.float32, cluster_count)
        self._responsibilities = aligned_zeros(np.float32, cluster_count)

    def repair_values(self, prefix: str = "") -> list[str]:
        """A lost `increment` is estimated from the totals, which are its geometric series."""
        repaired_keys = super().repair_values(prefix)
        self.increment = self.increment or max(1.0, self.cluster_totals.sum() * (_INCREMENT_GROWTH - 1))
        return repaired_keys

    @kernel
    def learn_event(self, event: Event, memberships: np.ndarray) -> None:
        """Train on `event`, and update its user's `memberships` in place."""
        self.recent_items.push_front(event.user, event.item)
        items = self.recent_items.get_view(event.user).items
        items = items[: count_items(items)]
        self._run_em_step(items, memberships, self.increment * event.weight / float32(len(items)))
        self.increment *= _INCREMENT_GROWTH
        if self.increment > _RESCALE_THRESHOLD:
            self._rescale_weights()

    @kernel
    def _run_em_step(self, items: np.ndarray, memberships: np.ndarray, item_increment: float) -> None:
        """Distribute `item_increment` over the clusters for each of `items`, and update `memberships`."""
        affinities = self._affinities
        responsibilities = self._responsibilities
        cluster_count = len(memberships)
        for cluster in range(cluster_count):
            affinities[cluster] = (
                memberships[cluster] * self.increment / (self.cluster_totals[cluster] + self.increment)
            )
            responsibilities[cluster] = 0
        prior = _ITEM_PRIOR * self.increment
        for item in items:
            weights, likelihood = self.item_weights[item], np.float32(0)
            for cluster in range(cluster_count):
                likelihood += affinities[cluster] * (weights[cluster] + prior)
            scale = np.float32(1) / likelihood
            for cluster in range(cluster_count):
                responsibility = affinities[cluster] * (weights[cluster] + prior) * scale
                responsibilities[cluster] += responsibility
                weights[cluster] += item_increment * responsibility
        for cluster in range(cluster_count):
            self.cluster_totals[cluster] += item_increment * responsibilities[cluster]
            estimate = (responsibilities[cluster] + _USER_PRIOR) / (len(items) + cluster_count * _USER_PRIOR)
            memberships[cluster] = estimate + self.inertia * (memberships[cluster] - estimate)

    @kernel
    def _rescale_weights(self) -> None:
        """Divide all weights by `increment` and reset it to 1. Negligible weights become 0."""
        for cluster in range(len(self.cluster_totals)):
            self.cluster_totals[cluster] /= self.increment
        for weights in self.item_weights:
            for cluster in range(len(weights)):
                rescaled = weights[cluster] / self.increment
                weights[cluster] = rescaled if rescaled > 1 / _RESCALE_THRESHOLD else 0
        self.increment = 1

    def find_representative_items(self, max_count: int) -> list[list[int]]:
        """Return each cluster's top `max_count` items, by both frequency in it and specificity to it."""
        weights = np.asarray(self.item_weights) / self.increment
        scores = weights * weights / (weights.sum(axis=1, keepdims=True) + 1)
        top_items = np.argpartition(-scores, max_count, axis=0)[:max_count]
        return [
            sorted((item for item in items if column[item] > 0), key=lambda item: -column[item])
            for items, column in zip(top_items.T.tolist(), scores.T, strict=True)
        ]
