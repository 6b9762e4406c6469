"""Request options on every endpoint: `where`, `candidates`, `repeats`, and `user` in item queries."""

import copy
import random
from collections import Counter

import polars as pl
import pytest

from ripieno import Recommender
from ripieno.errors import UserError
from ripieno_common.options import LogOptions
from ripieno_common.tabular.conditions import evaluate_condition
from tests.reranking.sample_catalog import EVENTS, ITEMS, get_item_field, get_user_items, load_recommender

UNCAPPED_PLACEMENT = {"at_most": {"parent": 100}}
ENDPOINTS = {
    "user": lambda recommender, **options: recommender.recommend("u1", **options),
    "new_user": lambda recommender, **options: recommender.recommend("nobody", **options),
    "history": lambda recommender, **options: recommender.for_history(["i1", "i5"], **options),
    "cart": lambda recommender, **options: recommender.for_cart(["i1", "i6"], **options),
    "similar": lambda recommender, **options: recommender.similar("i1", **options),
}
parametrize_endpoints = pytest.mark.parametrize("endpoint", ENDPOINTS.values(), ids=ENDPOINTS)


@pytest.fixture(scope="module")
def read_only_recommender():
    return load_recommender(all=UNCAPPED_PLACEMENT)


def get_matching_items(recommender, *where):
    """Return the items among the first 1,000 that match all `where` conditions."""
    return set(recommender.recommend("nobody", where=where, candidates=list(ITEMS)[:1000])["items"])


@parametrize_endpoints
def test_selective_filter_returns_full_list_of_distinct_parents(read_only_recommender, endpoint):
    response = endpoint(read_only_recommender, where=["price<20", "regions=es"], explain=True)
    assert len({get_item_field(item, "parent") for item in response["items"]}) == 20
    assert all(
        get_item_field(item, "price") < 20 and "ES" in get_item_field(item, "regions")
        for item in response["items"]
    )
    assert response["scores"] == sorted(response["scores"], reverse=True)
    assert [explanation["item"] for explanation in response["explanations"]] == response["items"]
    assert endpoint(read_only_recommender, where="price<20 and regions=ES")["items"] == response["items"]


@pytest.mark.parametrize(
    ("condition", "predicate"),
    [
        ("price=37.50,74.5", lambda item: get_item_field(item, "price") in (37.5, 74.5)),
        ("Price >= 150.5", lambda item: get_item_field(item, "price") >= 150.5),
        ("regions!=PT", lambda item: "PT" not in get_item_field(item, "regions")),
        ("regions=NA", lambda item: get_item_field(item, "regions") == ["NA"]),
        ("regions=", lambda item: not get_item_field(item, "regions")),
        ("sale=true", lambda item: get_item_field(item, "sale")),
        ("category=bags,MUGS", lambda item: get_item_field(item, "categories")[0] in ("Bags", "Mugs")),
        ("parent=p1-0", lambda item: get_item_field(item, "parent") == "p1-0"),
        ("title~^Item 9.$", lambda item: len(item) == 3 and item[1] == "9"),
    ],
)
def test_condition_selects_exactly_matching_items(read_only_recommender, condition, predicate):
    expected = set(filter(predicate, list(ITEMS)[:1000]))
    assert get_matching_items(read_only_recommender, condition) == expected != set()


def test_condition_semantics_match_file_filter():
    values = ["7", "12.5", "Tea", "tea, green", None, "2026-03-01", "2025-12-31T23:00:00Z"]
    recommender, frame = Recommender(), pl.DataFrame({"x": values})
    for item, value in enumerate(values):
        recommender.set_item(item, attributes={"x": value})
    for condition in ("x<10", "x=TEA,7.0", 'x="tea, green"', "x!=", "x<>tea", "x!~^[Tt]", "x>2026-01-01"):
        rows = frame[2:] if "2026" in condition else frame
        expected = {
            str(values.index(x)) for x in rows.filter(evaluate_condition(rows, condition, LogOptions()))["x"]
        }
        assert set(recommender.recommend("u", where=condition)["items"]) == expected != set(), condition


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"where": "prise<5"}, "No item has the attribute 'prise'. There are .*'price'"),
        ({"where": "price"}, "must be a column or an attribute"),
        ({"where": "price<5 or brand=Acme"}, "must be a column or an attribute"),
        ({"where": "price<cheap"}, "neither a number nor a date"),
        ({"where": "brand~("}, "not a regular expression"),
        ({"where": " and ".join(["price<5"] * 17)}, "at most 16 conditions"),
        ({"where": "brand=" + "x" * 1024}, "at most 1024 characters"),
        ({"candidates": range(1001)}, "at most 1000 candidates"),
        ({"repeats": "sometimes"}, "repeats must be"),
        ({"placement": "hme"}, "no placement 'hme'. Choose from all"),
        ({"placement": "all", "variant": "b"}, "no variant 'b'"),
    ],
)
def test_invalid_request_is_rejected_without_side_effects(read_only_recommender, options, reason):
    expected = read_only_recommender.recommend("u1", where="price<50")
    with pytest.raises(UserError, match=reason):
        read_only_recommender.recommend("u1", **options)
    assert read_only_recommender.recommend("u1", where="price<50") == expected


def test_cached_conditions_and_caps_track_catalog_updates():
    recommender = load_recommender(capped={"at_most": {"brand": 3}, "where": "price<60"})
    rng = random.Random(0)
    for update_count in (1, 40, 1500):
        for index in rng.sample(range(2500), update_count):
            attributes = {"price": rng.randrange(200), "brand": rng.choice("ABCDEFGH")}
            recommender.set_item(f"i{index}", parent=f"i{rng.randrange(900)}", attributes=attributes)
            recommender.learn("u2", f"i{rng.randrange(2600)}", EVENTS[-1].ts)
        reloaded = copy.deepcopy(recommender)
        for options in (
            {"placement": "capped"},
            {"where": f"price>{update_count % 190}"},
            {"where": "brand="},
        ):
            assert recommender.recommend("u1", 50, **options) == reloaded.recommend("u1", 50, **options)


def test_conditions_are_correct_after_cache_eviction(read_only_recommender):
    for bound in range(500):
        items = read_only_recommender.recommend("u1", 3, where=f"price>{bound / 3:.2f}")["items"]
        assert min(get_item_field(item, "price") for item in items) > bound / 3 - 0.01


def test_categories_are_case_insensitive(read_only_recommender):
    assert read_only_recommender.recommend("u1", categories="bAGS") == read_only_recommender.recommend(
        "u1", categories="Bags"
    )
    recommender = Recommender(settings={"rules.exclude_categories": ["adult"]})
    for item, category in {"a": "Adult", "b": "Toys"}.items():
        recommender.set_item(item, categories=[category])
    assert recommender.recommend("u")["items"] == ["b"]


def test_similar_and_cart_exclude_sibling_variants(read_only_recommender):
    siblings = {item for item in ITEMS if get_item_field(item, "parent") == get_item_field("i1", "parent")}
    assert siblings & set(read_only_recommender.similar("i1", placement="all")["items"])
    for response in (
        read_only_recommender.similar("i1", 100),
        read_only_recommender.for_cart(["i1", "i2"], 100),
    ):
        assert len(response["items"]) == 100 and not siblings & set(response["items"])


def test_parent_item_is_grouped_with_its_variants():
    recommender = Recommender()
    for item, parent in {"bag": None, "red": "bag", "blue": "bag", "mug": None}.items():
        recommender.set_item(item, parent=parent)
    assert len(recommender.recommend("u")["items"]) == 2
    assert recommender.similar("bag")["items"] == ["mug"]


@parametrize_endpoints
def test_all_candidates_are_ranked_with_unknown_ids_last(read_only_recommender, endpoint):
    known_items = [*list(ITEMS)[:700:2], *list(ITEMS)[900:], *get_user_items("u1")[:5]]
    response = endpoint(
        read_only_recommender, candidates=["new-2", *known_items, "new-1", "new-2"], explain=True
    )
    assert Counter(response["items"]) == Counter({*known_items, "new-1", "new-2"})
    assert response["items"][-2:] == ["new-2", "new-1"]
    assert response["scores"] == sorted(response["scores"], reverse=True)
    assert endpoint(read_only_recommender, candidates=[])["items"] == []


def test_candidates_are_personalized_and_filtered():
    recommender, candidates = load_recommender(), list(ITEMS)[:200]
    for user in ("u1", "u2"):
        top_items = recommender.recommend(user, 10, candidates=candidates)["items"]
        assert sum(int(item[1:]) % 4 == int(user[1]) for item in top_items) >= 8
    recommender.set_item("i3", available=False)
    recommender.learn("u1", "i4", type="dislike")
    recommender.learn("u2", "outside")
    mixed_candidates = ["x", "y", "outside", "i3", "i4", "i5", "i6"]
    response = recommender.recommend("u1", candidates=mixed_candidates, exclude=["i6", "y"])
    assert response["items"] == ["i5", "outside", "x"]
    assert recommender.recommend("u1", candidates=mixed_candidates, where="price>180")["items"] == ["i5"]


def test_repeats_option_includes_excludes_or_restricts():
    recommender, interaction_counts = load_recommender(all=UNCAPPED_PLACEMENT), Counter(get_user_items("u1"))
    frequent_item, disliked_item = "i801", interaction_counts.most_common(1)[0][0]
    for _ in range(9):
        recommender.learn("u1", frequent_item, EVENTS[-1].ts)
    recommender.learn("u1", disliked_item, EVENTS[-1].ts, type="dislike")
    repeat_items = recommender.recommend("u1", 100, repeats="only", placement="all")["items"]
    assert repeat_items[0] == frequent_item
    assert set(repeat_items) == {frequent_item, *interaction_counts} - {disliked_item}
    mixed_items = set(recommender.recommend("u1", 100, repeats=True)["items"])
    assert mixed_items & interaction_counts.keys() and mixed_items - interaction_counts.keys()
    assert disliked_item not in mixed_items
    assert not interaction_counts.keys() & recommender.recommend("u1", 100)["items"]
    assert recommender.recommend("nobody", repeats="only")["items"] == []


def test_repeats_option_overrides_rules_and_respects_seen_types():
    recommender = Recommender(settings={"rules.repeats": True, "events.seen_types": ["purchase"]})
    recommender.learn("ann", "tea", type="purchase")
    recommender.learn("ann", "jam", type="view")
    lists = [recommender.recommend("ann", repeats=repeats)["items"] for repeats in (None, False, "only")]
    assert list(map(set, lists)) == [{"tea", "jam"}, {"jam"}, {"tea"}]


@pytest.mark.parametrize("endpoint_name", ["history", "cart", "similar"])
def test_user_parameter_excludes_seen_items_and_personalizes(read_only_recommender, endpoint_name):
    def request_items(**options):
        return ENDPOINTS[endpoint_name](read_only_recommender, n=40, **options)["items"]

    users = [f"u{index}" for index in range(1, 40, 4)]
    assert any(set(request_items()) & set(get_user_items(user)) for user in users)
    assert not any(set(request_items(user=user)) & set(get_user_items(user)) for user in users)
    assert request_items(user="nobody") == request_items()

    def count_mugs(user):
        candidates = [f"i{index}" for index in range(200, 240)]
        response = ENDPOINTS[endpoint_name](read_only_recommender, n=8, user=user, candidates=candidates)
        top_items = response["items"]
        return sum(get_item_field(item, "categories") == ["Mugs"] for item in top_items)

    assert sum(count_mugs(f"u{index}") for index in range(2, 40, 4)) > sum(map(count_mugs, users))


def test_response_has_list_id_and_known_flag(read_only_recommender):
    user_response = read_only_recommender.recommend("u1")
    unknown_user_response = read_only_recommender.recommend("nobody")
    assert (user_response["known"], unknown_user_response["known"]) == (True, False)
    assert (user_response["placement"], user_response["variant"]) == (None, None)
    assert read_only_recommender.similar("i1", user="u1")["known"]
    assert (
        user_response["list"]
        == read_only_recommender.recommend("u1")["list"]
        != read_only_recommender.recommend("u1", 5)["list"]
    )
