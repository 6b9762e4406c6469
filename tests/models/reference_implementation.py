"""The thesis's models (section 3.2) in plain NumPy: a reference for the kernels' results and speed.

The four models differ only in how many times each node trains on an event, which the caller specifies.
"""

from collections import Counter, defaultdict

import numpy as np

TOP_K = 20


class ReferenceIsgd:
    """Incremental SGD matrix factorization for positive-only feedback.

    `initialize_user` and `initialize_item` map an id to its initial vector. By default it is normally
    distributed, with mean 0 and standard deviation 0.1.
    """

    def __init__(
        self,
        factors=160,
        iterations=8,
        learning_rate=0.1,
        regularization=0.4,
        seed=0,
        initialize_user=None,
        initialize_item=None,
    ):
        rng = np.random.default_rng(seed)

        def sample_vector(_):
            return rng.normal(0, 0.1, factors).astype(np.float32)

        self.iterations, self.learning_rate, self.regularization = iterations, learning_rate, regularization
        self.initialize_user = initialize_user or sample_vector
        self.initialize_item = initialize_item or sample_vector
        self.user_vectors = {}
        self.items, self.item_rows = [], {}
        self.item_vectors = np.empty((64, factors), np.float32)

    def learn_interaction(self, user, item):
        """Run `iterations` SGD steps toward a prediction of 1 for (`user`, `item`)."""
        if user not in self.user_vectors:
            self.user_vectors[user] = self.initialize_user(user)
        if item not in self.item_rows:
            if len(self.items) == len(self.item_vectors):
                self.item_vectors = np.concatenate([self.item_vectors, self.item_vectors])
            self.item_rows[item] = len(self.items)
            self.item_vectors[self.item_rows[item]] = self.initialize_item(item)
            self.items.append(item)
        p, q = self.user_vectors[user], self.item_vectors[self.item_rows[item]]
        for _ in range(self.iterations):
            error = 1 - p @ q
            p += self.learning_rate * (error * q - self.regularization * p)
            q += self.learning_rate * (error * p - self.regularization * q)

    def compute_votes(self, user, seen_items):
        """Return the scores of the `TOP_K` best items for `user` that are not in `seen_items`, by item."""
        if user not in self.user_vectors:
            return {}
        scores = 1 - np.abs(1 - self.item_vectors[: len(self.items)] @ self.user_vectors[user])
        scores[[self.item_rows[item] for item in seen_items if item in self.item_rows]] = -np.inf
        top_rows = np.argpartition(-scores, min(TOP_K, len(scores) - 1))[:TOP_K]
        votes = zip(top_rows.tolist(), scores[top_rows].tolist(), strict=True)
        return {self.items[row]: score for row, score in votes if score > -np.inf}


class ReferenceEnsemble:
    """A bagging ensemble of `nodes`, for example `[ReferenceIsgd(seed=node) for node in range(8)]`."""

    def __init__(self, nodes):
        self.nodes = nodes
        self.seen_items = defaultdict(set)

    def learn_interaction(self, user, item, multiplicities):
        """Train each node on (`user`, `item`) as many times as its element of `multiplicities`.

        A multiplicity is a Poisson draw, or 1 on the user's nodes and 0 elsewhere.
        """
        self.seen_items[user].add(item)
        for node, multiplicity in zip(self.nodes, multiplicities, strict=True):
            for _ in range(multiplicity):
                node.learn_interaction(user, item)

    def recommend(self, user, voters):
        """Return the `TOP_K` (item, sum of votes) pairs for `user`, from the nodes flagged in `voters`."""
        sums = Counter()
        for node, is_voter in zip(self.nodes, voters, strict=True):
            if is_voter:
                sums.update(node.compute_votes(user, self.seen_items[user]))
        return sums.most_common(TOP_K)


def compute_recall(ensemble, users, items, multiplicities, voters):
    """Return the prequential recall of `ensemble` on the events (`users`, `items`), excluding repeats.

    `multiplicities` and `voters` have one row per event, with the routing just before that event.
    """
    hit_count = scored_count = 0
    for user, item, event_multiplicities, event_voters in zip(
        users, items, multiplicities, voters, strict=True
    ):
        recommendations = dict(ensemble.recommend(user, event_voters))
        if item not in ensemble.seen_items[user]:
            hit_count, scored_count = hit_count + (item in recommendations), scored_count + 1
        ensemble.learn_interaction(user, item, event_multiplicities)
    return hit_count / scored_count
