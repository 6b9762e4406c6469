"""Long-term preferences, carts, anonymous histories, cold-start items and event types."""

import random

import numpy as np
import pytest

from ripieno import Recommender
from ripieno.checks.logs import MINUTE_MS, START_MS
from ripieno.errors import UserError

PRODUCT_TYPES = ["mug", "lamp", "sign", "bag", "candle", "clock"]
COLORS = ["red", "blue", "green", "black", "white"]
STYLES = ["retro", "plain", "floral", "spotty", "nordic", "rustic", "deco", "boho"]
TITLES = {
    f"{product_type}/{color}/{style}": f"{style.title()} {color} {product_type}"
    for product_type in PRODUCT_TYPES
    for color in COLORS
    for style in STYLES
}
ITEMS_BY_PRODUCT_TYPE = {
    product_type: [item for item in TITLES if item.startswith(product_type)] for product_type in PRODUCT_TYPES
}


def get_product_types(response):
    return [item.split("/")[0] for item in response["items"]]


def train_recommender(get_item_fields=lambda item: {}, **settings):
    """Return a recommender trained on orders with sorted lines, where each user buys one product type."""
    recommender, rng = Recommender(settings=settings), random.Random(0)
    for item in TITLES:
        recommender.set_item(item, **get_item_fields(item))
    for order in range(1500):
        user = rng.randrange(600)
        for item in sorted(rng.sample(ITEMS_BY_PRODUCT_TYPE[PRODUCT_TYPES[user % len(PRODUCT_TYPES)]], 4)):
            recommender.learn(f"u{user}", item, START_MS + 7 * order * MINUTE_MS)
    return recommender


NOW_MS = START_MS + 7 * 1500 * MINUTE_MS


def test_long_term_preferences_persist_after_identical_views():
    recommender = train_recommender()
    for user, product_type in (("ann", "bag"), ("bob", "sign")):
        for item in ITEMS_BY_PRODUCT_TYPE[product_type][:25]:
            recommender.learn(user, item, NOW_MS)
        for minute, item in enumerate(ITEMS_BY_PRODUCT_TYPE["mug"][:5]):
            recommender.learn(user, item, NOW_MS + (60 + minute) * MINUTE_MS)
    ann_types, bob_types = (get_product_types(recommender.recommend(user)) for user in ("ann", "bob"))
    assert ann_types.count("bag") >= 5 > ann_types.count("sign")
    assert bob_types.count("sign") >= 5 > bob_types.count("bag")


def test_cart_recommendations_ignore_line_order():
    cart = sorted(ITEMS_BY_PRODUCT_TYPE["lamp"])[18:22]
    response = train_recommender().for_cart(cart)
    assert get_product_types(response) == ["lamp"] * 20
    assert 6 <= sum(item < cart[0] for item in response["items"]) <= 14


def test_anonymous_history_receives_repeats():
    recommender, rng = Recommender(settings={"rules.repeats": True}), random.Random(0)
    for visit in range(1500):
        items = rng.sample(range(3000), 3)
        for step, item in enumerate([*items, *rng.choices(items, k=3)]):
            recommender.learn(visit, item, START_MS + 1000 * (6 * visit + step))
    visit = recommender.recommend(7, 3)["items"]
    assert sorted(recommender.for_history(visit, 3)["items"]) == sorted(visit)


def make_embedding(item):
    rng = np.random.default_rng(list(item.encode()))
    return np.eye(384)[PRODUCT_TYPES.index(item.split("/")[0])] + rng.normal(0, 0.03, 384)


@pytest.mark.parametrize(
    "get_item_fields",
    [
        lambda item: {"title": TITLES.get(item, "Retro red CANDLE, 2-pack")},
        lambda item: {"embedding": make_embedding(item)},
    ],
    ids=["title", "embedding"],
)
def test_cold_start_item_is_retrieved_by_metadata(get_item_fields):
    recommender = train_recommender(get_item_fields)
    recommender.set_item("candle/new", **get_item_fields("candle/new"))
    assert get_product_types(recommender.similar("candle/new", 5)) == ["candle"] * 5
    lists = [recommender.recommend(f"u{user}", 100)["items"] for user in range(600)]
    target_group_hits, control_group_hits = (
        [("candle/new" in items) for items in lists[index::6]] for index in (PRODUCT_TYPES.index("candle"), 0)
    )
    assert sum(target_group_hits) > 25 + sum(control_group_hits)


def test_title_update_replaces_indexed_tokens():
    recommender = Recommender()
    for item, title in [
        ("a", "tea pot"),
        ("b", "tea cup"),
        ("c", "tea bag"),
        ("d", "ink pot"),
        ("b", "ink pen"),
    ]:
        recommender.set_item(item, title)
    assert [recommender.similar(item, 1)["items"] for item in "bc"] == [["d"], ["a"]]


@pytest.mark.parametrize("embedding", [["1"], [[1.0]], [1e31], [0.0] * 8193, [float("nan")]], ids=range(5))
def test_invalid_embedding_is_rejected(embedding):
    with pytest.raises(UserError, match="embedding"):
        Recommender().set_item("a", embedding=embedding)


def test_event_type_predicts_repeat_interaction():
    """In training, an item with a `cart` event is always bought, and one with only a `view` never is."""
    recommender, rng = Recommender(settings={"rules.repeats": True}), random.Random(0)
    for visit in range(1200):
        events = list(zip(rng.sample(range(500), 2), rng.sample(["view", "cart"], 2), strict=True))
        events += [(item, "buy") for item, event_type in events if event_type == "cart"]
        for step, (item, event_type) in enumerate(events):
            recommender.learn(visit, item, START_MS + MINUTE_MS * (3 * visit + step), event_type)
    for user, types in enumerate([("cart", "view"), ("view", "cart")], 5000):
        for item, event_type in zip("12", types, strict=True):
            recommender.learn(user, item, START_MS + 3600 * MINUTE_MS, event_type)
        assert recommender.recommend(user, 1)["items"] == ["12"[types.index("cart")]]
