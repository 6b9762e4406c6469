"""Content-based filtering by the words of item titles."""

import re
import zlib
from typing import ClassVar

import numpy as np

from ripieno.compute.kernel import kernel
from ripieno.compute.state import aligned_zeros
from ripieno.compute.vectors import ONE, ZERO, float32, pad_to_lanes
from ripieno.models.event import Event
from ripieno.models.members.member import Item
from ripieno.models.members.metadata.content_similarity_model import (
    POSITION_DECAY,
    PROFILE_ITEM_COUNT,
    ContentSimilarityModel,
)
from ripieno.models.tables.candidates import Candidates
from ripieno.models.tables.history import History, Query
from ripieno.models.tables.inverted_index import TOKENS_PER_ITEM
from ripieno.models.tables.proposals import Proposals
from ripieno.settings.model import ModelSettings

_TOKEN_COUNT = 2**16
_WORD_PATTERN = re.compile(r"[^\W\d_]{2,}")
_MAX_POSTINGS_PER_TOKEN = 512
"""Maximum number of items that `find_candidates` reads per token."""
_PRIOR_TRANSITION_COUNT, _PRIOR_MATCH_COUNT = float32(10), float32(2)


class TitleTfIdfModel(ContentSimilarityModel):
    """The vector space model over the hashed words of titles, with binary term frequency.

        weight(w)             = log(1 + items / items with w) · P(next item has w | last item has w)
        similarity_to_last(i) = √(0.4 Σ weight(w)),  over the words w that i shares with the last item

    The conditional probability is learned, and weights a word for a product type above one for a colour.
    `similarity_to_recent` sums under the root over the last 5 items, with a decay of 0.7 per position. It
    retrieves the newest items that share a word with the user's last item.
    """

    NAME = "words"
    SOURCES: ClassVar = {"words": 0.3}

    def __init__(self, settings: ModelSettings, history: History) -> None:
        super().__init__(settings, history, _TOKEN_COUNT)
        self.transition_counts = aligned_zeros(np.float32, _TOKEN_COUNT, 2)
        """Per token: transitions from an item that has it, and those of them whose next item has it too."""
        self._profile = aligned_zeros(np.float32, _TOKEN_COUNT, 2)
        """Token weights of the last item and of the recent items. All zeros between calls."""

    def update_item(self, item: int, described: Item) -> None:
        words = _WORD_PATTERN.findall((described.title or "").casefold()) if described.available else []
        if self.active or words:
            self.activate()
            self.postings.set_tokens(
                item, [1 + zlib.crc32(word.encode()) % (_TOKEN_COUNT - 1) for word in words]
            )

    def find_candidates(self, item: int) -> np.ndarray:
        candidates, size = np.empty(TOKENS_PER_ITEM * _MAX_POSTINGS_PER_TOKEN, np.uint32), 0
        for token in filter(None, self.postings.tokens[item].tolist()):
            size += self.postings.read_postings(token, candidates[size : size + _MAX_POSTINGS_PER_TOKEN])
        return np.unique(candidates[:size])

    @kernel
    def propose(self, query: Query, proposals: Proposals) -> None:
        for token in self.postings.tokens[query.items[0]]:
            if token:
                self._propose_newest_items(token, self._compute_token_weight(token), proposals)

    @kernel
    def describe(self, query: Query, candidates: Candidates) -> None:
        tokens, profile, scale = self.postings.tokens, self._profile, float32(0.4)
        for position, item in enumerate(query.items[:PROFILE_ITEM_COUNT]):
            for token in tokens[item]:
                weight = scale * self._compute_token_weight(token)
                profile[token, 0] += weight * (position == 0)
                profile[token, 1] += weight
            scale *= POSITION_DECAY
        for index in range(pad_to_lanes(candidates.size)):
            last_similarity = recent_similarity = ZERO
            for token in tokens[candidates.items[index]]:
                last_similarity += profile[token, 0]
                recent_similarity += profile[token, 1]
            candidates.features[self.feature, index] = np.sqrt(last_similarity)
            candidates.features[self.feature + 1, index] = np.sqrt(recent_similarity)
        for item in query.items[:PROFILE_ITEM_COUNT]:
            for token in tokens[item]:
                profile[token] = 0

    @kernel
    def learn(self, event: Event, query: Query) -> None:
        tokens = self.postings.tokens
        self.event_counts[event.item] += 1
        if tokens[event.item, 0] and query.items[0] != event.item:
            for token in tokens[query.items[0]]:
                self.transition_counts[token, 0] += 1
                self.transition_counts[token, 1] += self._has_token(event.item, token)

    @kernel
    def _has_token(self, item: int, token: int) -> bool:
        has_token = False
        for item_token in self.postings.tokens[item]:
            has_token |= item_token == token
        return has_token

    @kernel
    def _compute_token_weight(self, token: int) -> float:
        """Return the IDF of `token` times its smoothed transition probability, or 0 for the padding token."""
        if not token:
            return ZERO
        idf = np.log(ONE + float32(self.postings.item_count / max(self.postings.posting_counts[token], 1)))
        return (
            idf
            * (self.transition_counts[token, 1] + _PRIOR_MATCH_COUNT)
            / (self.transition_counts[token, 0] + _PRIOR_TRANSITION_COUNT)
        )

    @kernel
    def _compute_cosines(self, item: int, others: np.ndarray, out: np.ndarray) -> None:
        tokens, squared_weights, squared_norm = self.postings.tokens, self._profile[:, 0], float32(1e-9)
        for token in tokens[item]:
            squared_weights[token] = self._compute_token_weight(token) ** 2
            squared_norm += squared_weights[token]
        for index, other_item in enumerate(others):
            dot_product, other_squared_norm = ZERO, float32(1e-9)
            for token in tokens[other_item]:
                dot_product += squared_weights[token]
            for token in tokens[other_item, : TOKENS_PER_ITEM * (dot_product > 0)]:
                other_squared_norm += self._compute_token_weight(token) ** 2
            out[index] = dot_product / np.sqrt(squared_norm * other_squared_norm)
        for token in tokens[item]:
            squared_weights[token] = 0
