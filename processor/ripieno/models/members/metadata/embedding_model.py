"""Content-based filtering by externally computed item embeddings, such as those of text or images."""

import math
from functools import lru_cache
from typing import ClassVar

import numpy as np

from ripieno.compute.kernel import kernel
from ripieno.compute.random import fill_normal
from ripieno.compute.simd import LANES
from ripieno.compute.state import aligned_zeros, per_item
from ripieno.compute.vectors import ONE, ZERO, add_scaled, dot, dot_rows, fill_row, float32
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

_EMBEDDING_WIDTH = 4 * LANES
_LSH_BITS = 8
"""Bits per hash. `np.packbits` in `update_item` requires 8."""
_NORM_TOLERANCE = 1e-3
"""Maximum deviation of a stored vector's squared norm from 1. Rounding to float32 causes far less."""


class EmbeddingModel(ContentSimilarityModel):
    """Cosine similarity of embeddings, with locality-sensitive hashing (Charikar 2002) for retrieval.

        similarity_to_last(i)   = x(last item) · x(i)
        similarity_to_recent(i) = 0.5 Σ 0.7^k x(a) · x(i),  over the user's items a at position k < 5

    x is the embedding at unit length, reduced by a random projection if it exceeds `_EMBEDDING_WIDTH`. A
    token is the sign bits of `_LSH_BITS` random projections. It retrieves the newest items that share a token
    with the user's last item.
    """

    NAME = "embeddings"
    SOURCES: ClassVar = {"embeddings": 0.3}

    def __init__(self, settings: ModelSettings, history: History) -> None:
        super().__init__(settings, history, 1 + (TOKENS_PER_ITEM << _LSH_BITS))
        self.vectors = per_item(np.float32, _EMBEDDING_WIDTH)
        self._profile = aligned_zeros(np.float32, _EMBEDDING_WIDTH)

    def update_item(self, item: int, described: Item) -> None:
        vector = np.array(described.embedding, float)
        if not (self.active or vector.any()):
            return
        self.activate()
        # Scaling by a power of two is exact, and keeps the squares below from underflowing.
        vector = np.ldexp(vector, -math.frexp(np.abs(vector).max(initial=0))[1])
        if len(vector) > _EMBEDDING_WIDTH:
            vector = np.einsum("i,io", vector, _build_projection(len(vector), _EMBEDDING_WIDTH))
        vector = np.pad(vector, (0, _EMBEDDING_WIDTH - len(vector)))
        self.vectors[item] = vector = vector / (np.sqrt(np.square(vector).sum()) or 1)
        signs = (
            np.einsum("i,io", vector, _build_projection(_EMBEDDING_WIDTH, TOKENS_PER_ITEM * _LSH_BITS)) > 0
        )
        tokens = 1 + np.packbits(signs).astype(int) + (np.arange(TOKENS_PER_ITEM) << _LSH_BITS)
        self.postings.set_tokens(item, tokens.tolist() if vector.any() else [])

    def repair_values(self, prefix: str = "") -> list[str]:
        """Also restore unit length, which 0.2.0 lost for tiny embeddings. An infinity keeps its sign."""
        squared_norms = np.einsum("ij,ij->i", self.vectors, self.vectors, dtype=float)
        items = np.flatnonzero((squared_norms != 0) & ~(np.abs(squared_norms - 1) < _NORM_TOLERANCE))
        vectors = np.nan_to_num(self.vectors[items]).astype(float)
        norms = np.linalg.norm(vectors, axis=1, keepdims=True)
        self.vectors[items] = vectors / np.where(norms > 0, norms, 1)
        return [f"{prefix}vectors"] * bool(len(items)) + super().repair_values(prefix)

    def find_candidates(self, item: int) -> np.ndarray:
        return np.flatnonzero(self.postings.tokens[:, 0]).astype(np.uint32)

    @kernel
    def propose(self, query: Query, proposals: Proposals) -> None:
        for token in self.postings.tokens[query.items[0]]:
            self._propose_newest_items(token, ONE, proposals)

    @kernel
    def describe(self, query: Query, candidates: Candidates) -> None:
        items, size, scale = candidates.items, candidates.size, float32(0.5)
        fill_row(self._profile, _EMBEDDING_WIDTH, ZERO)
        for item in query.items[:PROFILE_ITEM_COUNT]:
            add_scaled(self._profile, self.vectors[item], _EMBEDDING_WIDTH, scale)
            scale *= POSITION_DECAY
        dot_rows(
            self.vectors[query.items[0]], self.vectors, 0, items, size, candidates.features[self.feature]
        )
        dot_rows(self._profile, self.vectors, 0, items, size, candidates.features[self.feature + 1])

    @kernel
    def learn(self, event: Event, query: Query) -> None:
        self.event_counts[event.item] += 1

    @kernel
    def _compute_cosines(self, item: int, others: np.ndarray, out: np.ndarray) -> None:
        for index, other_item in enumerate(others):
            out[index] = dot(self.vectors[item], self.vectors[other_item], _EMBEDDING_WIDTH)


@lru_cache(4)
def _build_projection(input_size: int, output_size: int) -> np.ndarray:
    """Return a deterministic Gaussian random matrix of shape (`input_size`, `output_size`)."""
    matrix = np.empty((input_size, output_size), np.float32)
    fill_normal(matrix.ravel(), input_size, 1.0)
    return matrix
