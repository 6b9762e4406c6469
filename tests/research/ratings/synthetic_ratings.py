"""Synthetic ratings with a known effect for each member to learn."""

import numpy as np
import polars as pl

USER_COUNT, ITEM_COUNT, NOISE_STD = 90, 60, 0.3


def generate_ratings(seed=0):
    """Return frames of ratings, items and users.

    Ratings have user and item biases, a sex-by-genre interaction, and a bias for each of a user's four
    sessions.
    """
    rng = np.random.default_rng(seed)
    user, item = np.nonzero(rng.random((USER_COUNT, ITEM_COUNT)) < 0.5)
    session = rng.integers(4, size=len(user))
    rating = (
        3
        + rng.normal(0, 0.4, USER_COUNT)[user]
        + rng.normal(0, 0.4, ITEM_COUNT)[item]
        + np.where(user % 2 == item % 2, 0.5, -0.5)
        + rng.normal(0, 0.4, (USER_COUNT, 4))[user, session]
        + rng.normal(0, NOISE_STD, len(user))
    )
    ts = 1_600_000_000_000 + session * 10**9 + rng.integers(20_000, size=len(user))
    ratings = pl.DataFrame({"user": user.astype(str), "item": item.astype(str), "rating": rating, "ts": ts})
    items = pl.DataFrame(
        [
            {"item": str(item_id), "categories": [["drama", "farce"][item_id % 2]]}
            for item_id in range(ITEM_COUNT)
        ]
    )
    users = pl.DataFrame(
        [
            {"user": str(user_id), "sex": "FM"[user_id % 2], "age": 20 + user_id % 2 * 30}
            for user_id in range(USER_COUNT)
        ]
    )
    return ratings, items, users
