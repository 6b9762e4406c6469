"""Routing of events to nodes: instance bagging, user bagging and cluster bagging, with two overlap rules."""

import numpy as np

from ripieno.compute.kernel import kernel
from ripieno.compute.random import draw_poisson, draw_uniform, splitmix
from ripieno.compute.state import State, aligned_zeros, per_user
from ripieno.models.event import MAX_BATCH_EVENTS, read_event
from ripieno.models.routing.online_nmf import OnlineNmf
from ripieno.settings.model import ModelSettings


@kernel
def has_positive_value(row: np.ndarray) -> bool:
    return max(row) > 0


class NodeRouter(State):
    """Maintains each user's cluster memberships and assigned nodes, and routes their events accordingly."""

    DERIVED = (
        "key",
        "uses_instance_bagging",
        "uses_user_bagging",
        "uses_clusters",
        "nodes_per_user",
        "min_membership",
        "is_reassigned",
        "event_memberships",
    )

    def __init__(self, settings: ModelSettings) -> None:
        has_precomputed_memberships = settings.memberships is not None
        self.key = splitmix(settings.seed, -1)
        self.uses_instance_bagging = settings.routing == "instance-bagging"
        self.uses_user_bagging = settings.routing == "user-bagging" or has_precomputed_memberships
        self.uses_clusters = (
            settings.routing == "clusters" and settings.nodes > 1 and not has_precomputed_memberships
        )
        self.nodes_per_user = max(1, int(settings.overlap * settings.nodes + 0.5))
        self.min_membership = settings.overlap / settings.nodes if settings.overlap_rule == "uniform" else 0.0
        self.nmf = OnlineNmf(settings.nodes, settings.inertia)
        self.memberships = per_user(np.float32, settings.nodes)
        """All zeros until the user's first event, unless precomputed memberships are written before it."""
        self.assignments = per_user(np.bool_, settings.nodes)
        """For each user and node, whether the user is assigned to the node."""
        self.is_reassigned = aligned_zeros(np.bool_, MAX_BATCH_EVENTS)
        """For each event of the last batch, whether its user's assignments changed."""
        self.event_memberships = aligned_zeros(np.float32, MAX_BATCH_EVENTS, settings.nodes)
        """For each event of the last batch, its user's memberships after it."""

    def repair_values(self, prefix: str = "") -> list[str]:
        """A user who is left without memberships is assigned again, like a new user."""
        if repaired_keys := super().repair_values(prefix):
            self.assignments[~self.memberships.any(axis=1)] = False
        return repaired_keys

    @kernel
    def merge_user(self, user: int, visitor: int) -> None:
        if not has_positive_value(self.assignments[user]) and not has_positive_value(self.memberships[user]):
            for node in range(self.assignments.shape[1]):
                self.memberships[user, node] = self.memberships[visitor, node]

    @kernel
    def route_events(
        self, seq: int, events: np.ndarray, multiplicities: np.ndarray, voters: np.ndarray
    ) -> None:
        """Route a batch of events, and update their users' memberships and assignments.

        Args:
            seq: The sequence number of the first event.
            events: An `EVENT_DTYPE` array of at most `MAX_BATCH_EVENTS`.
            multiplicities: Output, by node and event: how many times the node trains on the event. The
                assignments that it uses are those from before the event.
            voters: Output, by node and event: whether the user is assigned to the node after the event.
        """
        for event_index in range(len(events)):
            event = read_event(seq, events, event_index)
            memberships, assignments = self.memberships[event.user], self.assignments[event.user]
            is_reassigned, should_train = not has_positive_value(assignments), event.trend > 0
            if is_reassigned:
                self._assign_new_user(event.user, splitmix(self.key, event.seq))
            for node in range(len(assignments)):
                multiplicity = (
                    draw_poisson(splitmix(splitmix(self.key, event.seq), node))
                    if self.uses_instance_bagging
                    else assignments[node]
                )
                multiplicities[node, event_index] = multiplicity * should_train
            if self.uses_clusters and should_train:
                self.nmf.learn_event(event, memberships)
                is_reassigned |= self._apply_overlap_rule(memberships, assignments)
            for node in range(len(assignments)):
                voters[node, event_index] = assignments[node]
                self.event_memberships[event_index, node] = memberships[node]
            self.is_reassigned[event_index] = is_reassigned

    @kernel
    def _assign_new_user(self, user: int, key: int) -> None:
        """Initialize the assignments of `user`, from precomputed memberships or at random from `key`.

        Under user bagging, a user whose Poisson draws are all 0 is still assigned to one node.
        """
        memberships, assignments = self.memberships[user], self.assignments[user]
        if has_positive_value(memberships):
            self._apply_overlap_rule(memberships, assignments)
            return
        for node in range(len(assignments)):
            assignments[node] = self.uses_instance_bagging or draw_poisson(splitmix(key, node)) > 0
        assignments[key % len(assignments)] |= not has_positive_value(assignments)
        uses_bagging = self.uses_instance_bagging or self.uses_user_bagging
        for node in range(len(assignments)):
            memberships[node] = assignments[node] if uses_bagging else draw_uniform(splitmix(key, node))
        scale = 1 / sum(memberships)
        for node in range(len(assignments)):
            memberships[node] *= scale
        if not uses_bagging:
            self._apply_overlap_rule(memberships, assignments)

    @kernel
    def _apply_overlap_rule(self, memberships: np.ndarray, assignments: np.ndarray) -> bool:
        """Update a user's `assignments` from their `memberships`, and return whether any changed.

        The node with the highest membership is always assigned.
        """
        has_changed = False
        for node in range(len(assignments)):
            membership, rank = memberships[node], 0
            for other_node in range(len(assignments)):
                rank += (memberships[other_node] > membership) | (
                    (memberships[other_node] == membership) & (other_node < node)
                )
            is_assigned = (
                (rank == 0 or membership > self.min_membership)
                if self.min_membership
                else rank < self.nodes_per_user
            )
            has_changed |= is_assigned != assignments[node]
            assignments[node] = is_assigned
        return has_changed
