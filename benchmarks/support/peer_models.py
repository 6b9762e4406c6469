"""Adapters that run other recommender libraries as an online system would. They need the `peers` extra."""

import random
from array import array
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from implicit.cpu.als import AlternatingLeastSquares
from river import optim, reco
from rtrec.models import SLIM
from scipy.sparse import csr_matrix

from ripieno.models.records import CUTOFF

RankingFunction = Callable[[Sequence[Any]], list[Sequence[int]]]


class Peer:
    """Base class of the adapters. Users and items are numbered from 0, in order of first appearance."""

    def __init__(self, rankings: dict[str, RankingFunction]) -> None:
        self.rankings = rankings
        """Functions from queries to ranked lists, by name. They are called before the next refit."""

    def build_query(self, user: int) -> Any:
        """Return the current list of `user`, or the state needed to compute it later."""
        raise NotImplementedError

    def learn_event(self, user: int, item: int, timestamp_seconds: float) -> None:
        raise NotImplementedError

    def refit(self) -> None:
        pass


class Als(Peer):
    """implicit's ALS, refitted periodically, with the user folded in for each list.

    A new user gets the recently popular items. Item factors are constant between refits, so batched and
    single calls return the same lists, up to rounding.
    """

    RECENT_EVENT_COUNT = 1000
    CONFIDENCE = np.float32(3)
    """Stored as the matrix values. implicit's `alpha` is equivalent, but copies the matrix on each call."""

    def __init__(self) -> None:
        super().__init__(
            {
                "implicit ALS, a call for each list": self._rank_individually,
                "implicit ALS, lists in batches": self._rank_batch,
            }
        )
        self._pairs: set[tuple[int, int]] = set()
        self._users, self._items, self._event_items = array("i"), array("i"), array("i")
        self._histories: dict[int, array[int]] = defaultdict(lambda: array("i"))
        self._fitted_item_count = 0

    def build_query(self, user: int) -> tuple[np.ndarray, int]:
        return np.array(self._histories[user]), len(self._event_items)

    def learn_event(self, user: int, item: int, timestamp_seconds: float) -> None:
        self._event_items.append(item)
        if (user, item) not in self._pairs:
            self._pairs.add((user, item))
            self._users.append(user)
            self._items.append(item)
            self._histories[user].append(item)

    def refit(self) -> None:
        interactions = csr_matrix(
            (np.full(len(self._items), self.CONFIDENCE), (np.array(self._users), np.array(self._items)))
        )
        self._model = AlternatingLeastSquares(
            factors=32, regularization=10, iterations=8, num_threads=1, random_state=0
        )
        self._model.fit(interactions, show_progress=False)
        self._fitted_item_count = interactions.shape[1]

    def _rank_individually(self, queries: Sequence[tuple[np.ndarray, int]]) -> list[Sequence[int]]:
        return [self._rank_batch([query])[0] for query in queries]

    def _rank_batch(self, queries: Sequence[tuple[np.ndarray, int]]) -> list[Sequence[int]]:
        fitted_histories = [history[history < self._fitted_item_count] for history, _ in queries]
        fold_in_lists = iter(self._fold_in([history for history in fitted_histories if history.size]))
        return [
            next(fold_in_lists) if history.size else self._rank_by_popularity(*query)
            for history, query in zip(fitted_histories, queries, strict=True)
        ]

    def _fold_in(self, histories: list[np.ndarray]) -> list[list[int]]:
        if not histories:
            return []
        items, row_offsets = np.concatenate(histories), np.cumsum([0, *map(len, histories)], dtype=np.int32)
        interactions = csr_matrix(
            (np.full(items.size, self.CONFIDENCE), items, row_offsets),
            shape=(len(histories), self._fitted_item_count),
        )
        lists, _ = self._model.recommend(range(len(histories)), interactions, CUTOFF, recalculate_user=True)
        return lists.tolist()

    def _rank_by_popularity(self, history: np.ndarray, event_count: int) -> list[int]:
        recent_items = np.array(
            self._event_items[max(0, event_count - self.RECENT_EVENT_COUNT) : event_count]
        )
        items, counts = np.unique(recent_items[~np.isin(recent_items, history)], return_counts=True)
        return items[np.argsort(-counts)[:CUTOFF]].tolist()


class Slim(Peer):
    """rtrec's SLIM. A refit covers the items with new interactions; lists use the user's current history."""

    def __init__(self) -> None:
        super().__init__({"rtrec SLIM": list})
        # The L1 penalty scales with the user count, and its default zeroes most weights on a sparse log.
        self._model = SLIM(max_value=1, l1_ratio=0.0001, nn_feature_selection=50)
        self._fitted_item_count = 0

    def build_query(self, user: int) -> list[int]:
        model, interactions = self._model, self._model.interactions
        if not (self._fitted_item_count and interactions.get_user_items(user)):
            return interactions.get_hot_items(CUTOFF, user)
        if self._fitted_item_count <= interactions.max_item_id:
            # rtrec expects a refit after every new item. Until then, such an item has no weights.
            self._fitted_item_count = interactions.max_item_id + 1
            model.model.item_similarity.resize(self._fitted_item_count, self._fitted_item_count)
        return model.recommend(user, top_k=CUTOFF)

    def learn_event(self, user: int, item: int, timestamp_seconds: float) -> None:
        self._model.add_interactions([(user, item, timestamp_seconds, 1.0)], record_interactions=True)

    def refit(self) -> None:
        self._model._fit_recorded(progress_bar=False)
        self._fitted_item_count = self._model.interactions.max_item_id + 1


class BiasedMf(Peer):
    """River's BiasedMF. It predicts ratings, so an event has target 1 and a random negative has target 0."""

    def __init__(self) -> None:
        super().__init__({"River BiasedMF": list})
        self._model = reco.BiasedMF(10, optim.SGD(0.05), optim.SGD(0.05), seed=0)
        self._rng = random.Random(0)
        self._items: set[Hashable] = set()
        self._seen: dict[int, set[int]] = defaultdict(set)

    def build_query(self, user: int) -> list[Any]:
        return self._model.rank(user, self._items - self._seen[user])[:CUTOFF]

    def learn_event(self, user: int, item: int, timestamp_seconds: float) -> None:
        self._items.add(item)
        self._seen[user].add(item)
        self._model.learn_one(user, item, 1)
        self._model.learn_one(user, self._rng.randrange(len(self._items)), 0)
