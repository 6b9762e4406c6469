"""Every item of a cart contributes to its list, whatever its position or its index."""

import random

import pytest

from ripieno import Recommender
from ripieno.checks.logs import MINUTE_MS, START_MS

CART = [f"item{index}" for index in range(100)]


@pytest.mark.parametrize("member", ["item_neighbours", "user_neighbours"])
def test_first_and_last_items_of_large_cart_contribute(member):
    recommender = Recommender(settings={"model.nodes": 1, "model.members": ["trending", member]})
    orders = [[item] for item in CART]
    orders += [[*CART[:3], "first"], [*CART[-3:], "last"]] * 4 + [["bestseller"], ["runner-up"]] * 20
    for user, items in enumerate(orders):
        for item in items:
            recommender.learn(user, item, START_MS + user * 90 * MINUTE_MS)
    response = recommender.for_cart(CART, 2, explain=True)
    assert set(response["items"]) == {"first", "last"}
    assert recommender.for_cart(random.Random(0).sample(CART, len(CART)), 2, explain=True) == response


def test_large_cart_does_not_overflow_proposals():
    recommender = Recommender(settings={"model.nodes": 1, "model.members": ["item_neighbours"]})
    orders = [
        [item, *(f"{item}/{order}/{line}" for line in range(10))] for item in CART for order in range(4)
    ]
    orders += [[max(CART), "complement"]] * 8
    for user, items in enumerate(orders):
        for item in items:
            recommender.learn(user, item, START_MS + user * 90 * MINUTE_MS)
    history_response = recommender.for_history(CART)
    assert recommender.for_cart(CART, 1)["items"] == ["complement"]
    assert recommender.for_history(CART) == history_response


def test_cart_without_events_retrieves_by_every_title():
    recommender = Recommender(settings={"model.nodes": 1, "rules.catalogue_only": True})
    for word in ("kettle", "tent", "lamp", "rope", "stove"):
        for size in ("small", "large"):
            recommender.set_item(f"{size} {word}", title=word)
    response = recommender.for_cart(["small kettle", "small lamp", "small stove"], 3)
    assert set(response["items"]) == {"large kettle", "large lamp", "large stove"}
