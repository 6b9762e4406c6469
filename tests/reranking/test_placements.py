"""Placements and their variants, in request responses and in published lists."""

import json
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ripieno import Recommender
from ripieno.checks.pipeline import InMemoryPipeline, build_settings
from ripieno.errors import UserError
from ripieno.pipeline.blocks.entries import PlacementsUpdate
from ripieno.pipeline.input.messages import decode_item
from ripieno.pipeline.serving.request import Request
from ripieno.settings.loading import load_settings
from ripieno.settings.placements import Placement
from tests.reranking.sample_catalog import (
    EVENTS,
    FIRST_COLD_ITEM_INDEX,
    ITEMS,
    get_item_field,
    get_user_items,
    load_recommender,
)

PLACEMENTS_TOML = """
[placements.home]
n = 12
where = ["price<100"]
at_most = { parent = 1, categories = 4, "size.eu" = 2 }
boost = [{ where = "brand=Acme", by = 1.5 }]
pin = [{ item = 22423, at = 1 }]
explore = 0.1
[placements.home.variants.old]
share = 0.9
[placements.home.variants.new]
at_most.brand = 2
[placements.bare]
"""


def load_placements(text, tmp_path, **overrides):
    (tmp_path / "shop.toml").write_text(text)
    return load_settings(config=tmp_path / "shop.toml", overrides=overrides, use_environment=False).placements


def test_placements_load_from_file_and_overrides(tmp_path):
    loaded = load_placements(
        PLACEMENTS_TOML, tmp_path, **{"placements.home.n": "6", "placements.cart.repeats": "only"}
    )
    home, new_variant = loaded["home"], loaded["home"].resolve_options("new")
    assert (home.n, home.pin[0].item, home.at_most["size.eu"]) == (6, "22423", 2)
    assert loaded["cart"].repeats == "only"
    assert (new_variant.n, new_variant.at_most, loaded["bare"]) == (6, {"brand": 2}, Placement())
    assert home.shares == pytest.approx({"old": 0.9, "new": 0.1})


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("[placements.a]\nwere = 'x<1'", "placements.a.were.*Did you mean where"),
        ("[placements.a]\nwhere = 'price'", "placements.a.where.*must be a column"),
        ("[placements.a]\nboost = [{ where = 'x~(', by = 2 }]", "not a regular expression"),
        ("[placements.a]\npin = [{ item = 'x', at = 0 }]", "placements.a.pin.0.at"),
        ("[placements.a.variants]\nb.share = 0.5\nc.share = 0.2", "add up to 1, not 0.7"),
        ("[placements.'a b']\nn = 1", "placements.a b"),
        ("rules.placement = 'mail'", r"no table \[placements.mail\]"),
    ],
)
def test_invalid_placement_error_names_the_setting(text, reason, tmp_path):
    with pytest.raises(UserError, match=reason):
        load_placements(text, tmp_path)


@pytest.fixture(scope="module")
def mutable_recommender():
    return load_recommender()


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    n=st.sampled_from([1, 12, 100]),
    max_price=st.sampled_from([3, 30, 999]),
    caps=st.dictionaries(st.sampled_from(["parent", "categories", "brand", "regions"]), st.integers(1, 30)),
    boost_factor=st.sampled_from([0.01, 1, 50]),
    explore=st.sampled_from([0, 0.3, 1]),
    is_similar_request=st.booleans(),
)
def test_list_satisfies_constraints_and_is_maximal(
    mutable_recommender, n, max_price, caps, boost_factor, explore, is_similar_request
):
    placement = Placement(
        n=n,
        where=f"price<{max_price}",
        at_most=caps,
        boost={"where": "sale=true", "by": boost_factor},
        explore=explore,
    )
    mutable_recommender._runner.feed_entries([PlacementsUpdate.from_placements({"p": placement})])
    response = (
        mutable_recommender.similar("i1", user="u1", placement="p")
        if is_similar_request
        else mutable_recommender.recommend("u1", placement="p")
    )
    limits, items = {"parent": 1} | caps, response["items"]

    def get_cap_groups(item):
        values = {name: get_item_field(item, name) for name in limits}
        return [
            (name, value)
            for name, field_value in values.items()
            for value in (field_value if type(field_value) is list else [field_value])
        ]

    counts = Counter(group for item in items for group in get_cap_groups(item))
    counts["parent", get_item_field("i1", "parent")] += is_similar_request
    excluded = {*get_user_items("u1"), "i1" if is_similar_request else ""}
    allowed = {item for item in ITEMS if get_item_field(item, "price") < max_price} - excluded
    assert len(set(items)) == len(items) <= n and set(items) <= allowed
    assert all(count <= limits[name] for (name, _), count in counts.items())
    assert response["scores"] == sorted(response["scores"], reverse=True)
    eligible_items = [
        item
        for item in allowed - set(items)
        if all(counts[group] < limits[group[0]] for group in get_cap_groups(item))
    ]
    assert len(items) == n or not eligible_items


def test_boost_multiplies_scores_and_applies_in_pre_ranking():
    base_placement = {"at_most": {"parent": 100}}
    recommender = load_recommender(
        plain=base_placement,
        **{
            f"by{boost_factor}": base_placement | {"boost": {"where": "brand=acme", "by": boost_factor}}
            for boost_factor in (2, 10**6)
        },
    )
    baseline, boosted = (
        recommender.recommend("u1", candidates=list(ITEMS)[:90], placement=name) for name in ("plain", "by2")
    )
    scores = dict(zip(baseline["items"], baseline["scores"], strict=True))
    expected = [
        scores[item] * (2 if get_item_field(item, "brand") == "Acme" else 1) for item in boosted["items"]
    ]
    assert boosted["scores"] == pytest.approx(expected, abs=2e-6)
    assert {
        get_item_field(item, "brand")
        for item in recommender.recommend("u1", 70, placement="by1000000")["items"]
    } == {"Acme"}


def test_pin_occupies_position_unless_ineligible():
    pins = [{"item": "i1400", "at": 3}, {"item": "i1499", "at": 1}, {"item": "unknown", "at": 2}]
    recommender = load_recommender(home={"n": 5, "pin": pins})

    def recommend_items(user="u1", **options):
        return recommender.recommend(user, placement="home", **options)["items"]

    baseline = recommender.recommend("u1", 3)["items"]
    assert recommend_items() == ["i1499", baseline[0], "i1400", *baseline[1:]]
    assert recommender.recommend("u1", placement="home", explain=True)["explanations"][0]["members"] == {
        "pin": 1
    }
    assert recommend_items(n=2) == ["i1499", baseline[0]]
    assert recommend_items(where="item=i1400,i1401") == ["i1401", "i1400"]
    recommender.learn("u2", "i1400", EVENTS[-1].ts)
    for filtered_items in (
        recommend_items(exclude="i1400"),
        recommend_items(where="price>1"),
        recommend_items(candidates=["i1", "i2"]),
        recommend_items("u2"),
    ):
        assert "i1400" not in filtered_items
    recommender.set_item("i1499", available=False)
    assert "i1499" not in recommend_items() and len(recommend_items()) == 5


def test_exploration_share_is_distributed_over_cold_items():
    recommender = load_recommender(home={"n": 10, "explore": 0.25, "where": "regions=PT"})
    recommender.learn("robot", "junk", EVENTS[-1].ts)
    user_counts = Counter(item for _, item in {(event.user, event.item) for event in EVENTS})
    exploration_counts, positions = Counter(), set()
    for user in range(400):
        response = recommender.recommend(f"u{user}", placement="home", explain=True)
        for position, explanation in enumerate(response["explanations"]):
            if "explore" in explanation["members"]:
                exploration_counts[explanation["item"]] += 1
                positions.add(position)
    assert exploration_counts.total() == pytest.approx(0.25 * 10 * 400, rel=0.05)
    assert positions == set(range(1, 10))
    assert all(
        "PT" in get_item_field(item, "regions") and user_counts[item] < 8 for item in exploration_counts
    )
    assert len({item for item in exploration_counts if int(item[1:]) >= FIRST_COLD_ITEM_INDEX}) > 90
    assert max(exploration_counts.values()) < 12


def test_request_filters_intersect_placement_filters():
    recommender = load_recommender(
        home={"n": 8, "where": "price<100", "category": ["Bags", "Mugs"], "exclude": ["i0"]}
    )
    response = recommender.recommend(
        "nobody", placement="home", where="price>80", categories=["Mugs", "Tents"]
    )
    assert (len(response["items"]), response["placement"]) == (8, "home")
    assert all(
        80 < get_item_field(item, "price") < 100 and get_item_field(item, "categories") == ["Mugs"]
        for item in response["items"]
    )
    assert recommender.recommend("nobody", placement="home", candidates=["i0", "i2"])["items"] == ["i2"]


def test_variant_assignment_is_stable_under_share_changes():
    users = [f"user-{index}" for index in range(6000)]

    def assign_variants(name="home", **shares):
        placement = Placement(variants={variant: {"share": share} for variant, share in shares.items()})
        return [placement.assign_variant(name, user) for user in users]

    initial_variants = assign_variants(a=0.6, b=0.3, c=0.1)
    assert [initial_variants.count(name) / len(users) for name in "abc"] == pytest.approx(
        [0.6, 0.3, 0.1], abs=0.02
    )
    assert (
        assign_variants(c=0.1, a=0.6, b=0.3)
        == initial_variants
        != assign_variants("cart", a=0.6, b=0.3, c=0.1)
    )
    new_variants = assign_variants(a=0.4, b=0.2, c=0.4)
    assert {new for old, new in zip(initial_variants, new_variants, strict=True) if old != new} == {"c"}


def test_assigned_variant_applies_to_all_endpoints():
    recommender = load_recommender(home={"n": 4, "variants": {"short": {"n": 2}, "long": {"n": 6}}})
    for user in ("u1", "u2", "u3", "u4", "nobody"):
        user_response = recommender.recommend(user, placement="home")
        similar_response = recommender.similar("i1", user=user, placement="home")
        assert user_response["variant"] == similar_response["variant"]
        assert (
            len(user_response["items"])
            == len(similar_response["items"])
            == {"short": 2, "long": 6}[user_response["variant"]]
        )
        assert len(recommender.recommend(user, placement="home", variant="long")["items"]) == 6
    anonymous = recommender.similar("i1", placement="home")
    assert (anonymous["variant"], len(anonymous["items"])) == (None, 4)


def test_placements_are_saved_and_overridable_on_load(tmp_path):
    recommender = Recommender(settings={"placements": {"home": {"n": 1}}})
    for item in "abc":
        recommender.learn("ann", item)
    recommender.save(tmp_path / "model")
    assert len(Recommender.load(tmp_path / "model").recommend("bob", placement="home")["items"]) == 1
    reconfigured = Recommender.load(tmp_path / "model", placements={"cart": {"n": 2}})
    assert len(reconfigured.recommend("bob", placement="cart")["items"]) == 2
    with pytest.raises(UserError, match="no placement 'home'"):
        reconfigured.recommend("bob", placement="home")


def build_catalog_entries():
    return [
        entry
        for item, fields in ITEMS.items()
        for entry in decode_item(item.encode(), json.dumps(fields).encode(), 0)
    ]


def test_published_lists_contain_one_item_per_parent():
    lists = InMemoryPipeline(
        build_settings(model={"nodes": 1}), [*build_catalog_entries(), *EVENTS[:300]]
    ).get_published_lists()
    assert {len({get_item_field(item, "parent") for item in message["items"]}) for message in lists} == {20}
    assert "placement" not in lists[0]


def test_published_lists_use_logged_placement_over_startup_config():
    mail = {
        "where": "price<50",
        "pin": {"item": "i1400", "at": 1},
        "variants": {"a": {"n": 30}, "b": {"n": 3}},
    }
    logged_settings = build_settings(
        model={"nodes": 1}, rules={"placement": "mail"}, placements={"mail": mail}
    )
    pipeline = InMemoryPipeline(logged_settings, [*build_catalog_entries(), *EVENTS[:200]])
    pipeline.roles = InMemoryPipeline(build_settings(model={"nodes": 1}, placements={"mail": {"n": 1}})).roles
    pipeline.restart().feed_entries(
        EVENTS[200:400], yield_callback=lambda: pipeline.recommend("u1", placement="mail")
    )
    for message in pipeline.get_published_lists():
        assert message["variant"] == logged_settings.placements["mail"].assign_variant(
            "mail", message["user"]
        )
        assert (message["placement"], message["items"][0]) == ("mail", "i1400")
        assert len(message["items"]) == {"a": 30, "b": 3}[message["variant"]]
        assert all(get_item_field(item, "price") < 50 for item in message["items"])
    assert pipeline.ranker.service.recommend("u1", Request(placement="mail"))["variant"] is None
