"""Open return visits, each with the candidates from its start, so that a whole visit can be one label."""

import numpy as np

from ripieno.compute.kernel import kernel
from ripieno.compute.simd import LANES, equal_mask, load, lowest_set_bit, store
from ripieno.compute.state import ITEM, USER, Arrays, State, aligned_zeros, check_range
from ripieno.compute.user_hooks import replace_user
from ripieno.compute.vectors import MASKED_SCORE, ZERO, fill_row, float32, pad_to_lanes
from ripieno.models.event import Event
from ripieno.models.ranking.head import Label
from ripieno.models.ranking.stackers import LEVEL_1_NAMES
from ripieno.models.tables.candidates import MAX_FEATURE, Candidates
from ripieno.models.tables.history import VISIT_TIMEOUT_MS
from ripieno.models.tables.proposals import Proposals

_SLOT_COUNT = 2 * LANES
_MAX_LEVEL_1_SCORE = 1e15
"""Above any score from valid features, and low enough that a squared gradient is finite."""


class VisitBuffer(State):
    """A ring buffer. A new visit replaces the oldest only if that has ended, so a busy site is sampled."""

    def __init__(self, max_features: int, source_count: int, max_candidates: int) -> None:
        self.write_index = 0
        """The slot of the oldest visit."""
        self.users = aligned_zeros(USER, _SLOT_COUNT)
        self.last_event_times = aligned_zeros(np.int64, _SLOT_COUNT)
        self.candidate_counts = aligned_zeros(np.uint16, _SLOT_COUNT)
        self.items = aligned_zeros(ITEM, _SLOT_COUNT, max_candidates)
        self.target_weights = aligned_zeros(np.float32, _SLOT_COUNT, max_candidates)
        """The weight of the visit's last event on each candidate, or 0."""
        self.features = aligned_zeros(np.float32, _SLOT_COUNT, max_features, max_candidates)
        self.contributions = aligned_zeros(np.float32, _SLOT_COUNT, source_count, max_candidates)
        """Each source's fraction of each candidate's pre-ranking score."""

    def can_restore(self, arrays: Arrays, prefix: str) -> bool:
        """Return whether `arrays` has a buffer under `prefix` with this one's feature and source counts."""
        return all(
            np.shape(arrays.get(prefix + name, ())) == array.shape
            for name, array in (("features", self.features), ("contributions", self.contributions))
        )

    def validate(self, user_capacity: int, item_capacity: int) -> None:
        super().validate(user_capacity, item_capacity)
        check_range(0 <= self.write_index < _SLOT_COUNT, "the visit buffer's write_index")
        check_range(self.candidate_counts.max() <= self.items.shape[1], "a visit's candidate count")

    def repair_values(self, prefix: str = "") -> list[str]:
        """Also discard the visits with invalid features, which release 0.2.0 could buffer."""
        limits = np.full((self.features.shape[1], 1), MAX_FEATURE)
        limits[: len(LEVEL_1_NAMES)] = _MAX_LEVEL_1_SCORE
        is_invalid = ~(np.abs(self.features) <= limits).all(axis=(1, 2))
        for _, array in self.iter_saved_fields():
            array[is_invalid] = 0
        return [f"{prefix}features"] * bool(is_invalid.any()) + super().repair_values(prefix)

    @kernel
    def forget(self, users: np.ndarray) -> None:
        for user in users:
            for slot, slot_user in enumerate(self.users):
                if slot_user == user:
                    self.users[slot] = self.last_event_times[slot] = self.candidate_counts[slot] = 0
                    self.items[slot] = self.target_weights[slot] = 0
                    self.features[slot] = self.contributions[slot] = 0

    @kernel
    def merge_user(self, user: int, visitor: int) -> None:
        replace_user(self.users, visitor, user)

    @kernel
    def has_capacity(self, now: int) -> bool:
        """Return whether the oldest slot is empty, or its visit has timed out by `now`."""
        slot = self.write_index
        return not self.candidate_counts[slot] or now - self.last_event_times[slot] > VISIT_TIMEOUT_MS

    @kernel
    def load_oldest_visit(self, candidates: Candidates, targets: np.ndarray) -> Label:
        """Load the oldest visit into `candidates`, and return its label, which is written to `targets`.

        If the user interacted with no candidate, the label's weight is 0 and nothing is loaded.
        """
        slot = self.write_index
        total_weight = float32(sum(self.target_weights[slot]))
        if total_weight > 0:
            size = candidates.size = self.candidate_counts[slot]
            _copy_features(self.features[slot], candidates.feature_count, size, candidates.features)
            for index in range(pad_to_lanes(size)):
                candidates.prerank_scores[index] = ZERO if index < size else MASKED_SCORE
            for offset in range(0, size, LANES):
                store(targets, offset, load(self.target_weights[slot], offset) / total_weight)
        return Label(targets=targets, weight=total_weight)

    @kernel
    def open_visit(self, event: Event, proposals: Proposals, candidates: Candidates) -> None:
        """Replace the oldest visit by the one that `event` starts, for which `candidates` were ranked."""
        slot, self.write_index = self.write_index, (self.write_index + 1) % _SLOT_COUNT
        self.users[slot], self.last_event_times[slot] = event.user, event.now
        self.candidate_counts[slot] = candidates.size
        for index in range(self.items.shape[1]):
            self.items[slot, index] = candidates.items[index] * (index < candidates.size)
        fill_row(self.target_weights[slot], self.target_weights.shape[1], ZERO)
        _copy_features(candidates.features, candidates.feature_count, candidates.size, self.features[slot])
        for source, contributions in enumerate(self.contributions[slot]):
            for index in range(candidates.size):
                contributions[index] = proposals.get_contribution(source, candidates.slots[index])

    @kernel
    def record_event(self, event: Event) -> None:
        """Add `event` to the label of its user's visit, if that is buffered and has not timed out."""
        for slot_offset in range(0, _SLOT_COUNT, LANES):
            user_mask = equal_mask(self.users, slot_offset, event.user)
            while user_mask:
                slot, user_mask = slot_offset + lowest_set_bit(user_mask), user_mask & user_mask - 1
                if event.now - self.last_event_times[slot] <= VISIT_TIMEOUT_MS:
                    self.last_event_times[slot] = event.now
                    for offset in range(0, self.candidate_counts[slot], LANES):
                        item_mask = equal_mask(self.items[slot], offset, event.item)
                        if item_mask:
                            self.target_weights[slot, offset + lowest_set_bit(item_mask)] = event.weight


@kernel
def _copy_features(features: np.ndarray, row_count: int, size: int, out: np.ndarray) -> None:
    for row in range(row_count):
        for offset in range(0, size, LANES):
            store(out[row], offset, load(features[row], offset))
