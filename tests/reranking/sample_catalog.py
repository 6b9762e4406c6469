"""A sample catalog with variants and attributes, and a recommender trained on it."""

from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from ripieno import Recommender
from ripieno.checks.logs import generate_clustered_log

FIRST_COLD_ITEM_INDEX = 1200
"""Items with this index or higher have no events."""
ITEMS = {
    f"i{index}": {
        "title": f"Item {index}",
        "categories": [("Bags", "Lamps", "Mugs", "Tents")[index % 4]],
        "parent": f"p{index % 4}-{index // 32}",
        "attributes": {
            "price": index * 37 % 200 + 0.5,
            "brand": ("Acme", "Birch", "Cove")[index % 3] if index % 100 else "Rare",
            "regions": [["PT"], ["PT", "ES"], ["NA"], [], ["ES"]][index % 5],
            "sale": index % 7 == 0,
        },
    }
    for index in range(1500)
}
EVENTS = generate_clustered_log(4000, user_count=80, item_count=FIRST_COLD_ITEM_INDEX)
_TEMPORARY_DIRECTORY = TemporaryDirectory()


def get_item_field(item, name):
    return ITEMS[item].get(name) or ITEMS[item]["attributes"][name]


def get_user_items(user):
    return [event.item for event in EVENTS if event.user == user]


@cache
def _train_and_save_model():
    recommender = Recommender(settings={"model.nodes": 1})
    for item, fields in ITEMS.items():
        recommender.set_item(item, **fields)
    for event in EVENTS:
        recommender.learn(event.user, event.item, event.ts)
    recommender.save(path := Path(_TEMPORARY_DIRECTORY.name, "model"))
    return path


def load_recommender(**placements):
    """Return a new copy of the trained recommender with `placements`. A test can mutate it."""
    return Recommender.load(_train_and_save_model(), placements=placements)
