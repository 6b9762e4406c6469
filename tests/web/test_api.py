"""Tests of the recommendation API over HTTP."""

from urllib.parse import quote, urlencode

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from ripieno.pipeline.serving.request import Request
from ripieno.web.query import MAX_URL_BYTES
from tests.web import shared_model
from tests.web.http_helpers import FakeHost, run_server, send_request


@pytest.fixture(scope="module")
def port():
    with run_server(FakeHost(shared_model.get_runner())) as port:
        yield port


@pytest.fixture(scope="module")
def get_json(port):
    def get_json(path, status=200, **query):
        response = send_request(port, f"{path}?{urlencode(query, doseq=True)}")
        assert response.status == status, response.body
        return response.json

    return get_json


@pytest.fixture(scope="module")
def ranker():
    return shared_model.get_runner().ranker


def test_response_matches_topic_schema(get_json, ranker):
    response = get_json(f"/recommendations/{shared_model.get_most_active_user()}")
    assert list(response) == ["user", "items", "scores", "seq", "ts", "placement", "variant", "list", "known"]
    assert response == ranker.service.recommend(shared_model.get_most_active_user(), Request())
    assert len(set(response["items"])) == 20
    assert response["scores"] == sorted(response["scores"], reverse=True)


def test_unknown_user_and_empty_history_get_trending_list(get_json):
    trending = get_json("/recommendations/unknown-user")["items"]
    assert len(trending) == 20
    assert trending != get_json(f"/recommendations/{shared_model.get_most_active_user()}")["items"]
    for query in ({}, {"user": ""}, {"history": "unknown-item"}, {"cart": "unknown-item"}):
        assert get_json("/recommendations", **query)["items"] == trending


def test_item_order_affects_history_but_not_cart(get_json):
    items = get_json("/recommendations", n=3)["items"]
    assert get_json("/recommendations", history=items) != get_json("/recommendations", history=items[::-1])
    cart = get_json("/recommendations", cart=items)
    assert cart == get_json("/recommendations", cart=items[::-1])
    assert len(set(cart["items"]) - set(items)) == 20


@pytest.mark.parametrize("route", ["user", "history", "cart", "item"])
def test_every_route_applies_filters(get_json, route):
    path = "/similar" if route == "item" else "/recommendations"
    if route == "user":
        route_query = {route: shared_model.get_most_active_user()}
    else:
        route_query = {route: get_json("/recommendations")["items"][0]}
    top_items = get_json(path, n=5, **route_query)["items"]
    assert len(top_items) == 5
    assert len(set(get_json(path, n=5, exclude=top_items, **route_query)["items"]) - set(top_items)) == 5

    categories_by_item = dict(shared_model.get_log().items.select("item", "categories").iter_rows())
    category = categories_by_item[top_items[0]][0]
    filtered_items = get_json(path, n=3, category=[category, "no such thing"], **route_query)["items"]
    assert [category in categories_by_item[item] for item in filtered_items] == [True] * 3
    assert get_json(path, category="no such thing", **route_query)["items"] == []


def test_explanations_reference_members_and_history_items(get_json):
    user = shared_model.get_most_active_user()
    response = get_json(f"/recommendations/{user}", explain="true", titles="True")
    explained_items = [explanation["item"] for explanation in response["explanations"]]
    assert explained_items == get_json(f"/recommendations/{user}")["items"]
    assert all(
        sum(explanation["members"].values()) == pytest.approx(1, abs=0.01)
        for explanation in response["explanations"]
    )
    explanation_items = {item for explanation in response["explanations"] for item in explanation["because"]}
    assert explanation_items
    assert explanation_items <= set(get_json(f"/history/{user}")["items"])
    titles = dict(shared_model.get_log().items.select("item", "title").iter_rows())
    assert {item: titles[item] for item in explanation_items}.items() <= response["titles"].items()


@pytest.mark.parametrize("name", shared_model.EDGE_CASE_IDS, ids=lambda name: name[:12])
def test_edge_case_id_works_in_path_and_query(get_json, name):
    for escaped in (quote(name, safe=""), quote(name, safe="/+,;")):
        assert get_json(f"/history/{escaped}") == {"user": name, "items": [name]}
        assert get_json(f"/recommendations/{escaped}")["user"] == name
        assert get_json(f"/similar/{escaped}")["item"] == name
    assert get_json("/history", user=name)["items"] == [name]


def test_post_accepts_query_parameters_as_json(port, get_json):
    query = {
        "user": shared_model.get_most_active_user(),
        "cart": [1, 2],
        "where": "item!=3",
        "n": 7,
        "explain": True,
        "repeats": False,
    }
    response = send_request(port, "/recommendations", (), "POST", query)
    assert response.json == get_json("/recommendations", **query)
    response = send_request(port, "/similar/1?n=2", (), "POST", {"category": None})
    assert response.json == get_json("/similar/1", n=2)
    max_length_ids = [f"{index:x>512}" for index in range(1000)]
    for candidates in (max_length_ids, []):
        response = send_request(port, "/recommendations", (), "POST", {"candidates": candidates})
        assert response.json["items"] == candidates


@pytest.mark.parametrize(
    ("body", "status", "expected_message"),
    [
        (b"n=3", 400, "not JSON"),
        (b"[" * 100_000, 400, "nested more than"),
        ([], 400, "not a JSON object"),
        ({"size": 3}, 400, "no parameter 'size'"),
        ({"n": [3]}, 400, "n must be"),
        ({"user": True}, 400, "user must be"),
        ({"cart": [{"id": 1}]}, 400, "cart must be"),
        ({"candidates": ["a"] * 1001}, 400, "at most 1000"),
        (b" " * (2**20 + 1), 413, "1,048,576 bytes"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_body_returns_specific_error(port, body, status, expected_message):
    response = send_request(port, "/recommendations", (), "POST", body)
    assert (response.status, expected_message in response.json["error"]) == (status, True)


def test_item_search_matches_id_and_title_words(get_json, ranker):
    assert get_json("/items", q="17 ")["items"][0] == "17"
    words = " ".join(reversed(ranker.service.get_title("17").upper().split()))
    assert get_json("/items", q=words, titles=True)["titles"]["17"] == ranker.service.get_title("17")
    assert get_json("/items", q=" ")["items"] == get_json("/items", q="no such thing")["items"] == []


def test_prometheus_exports_placement_metrics(port):
    families = text_string_to_metric_families(send_request(port, "/metrics").body.decode())
    values = {
        (
            sample.name.removeprefix("ripieno_placement_"),
            sample.labels.get("measure"),
            sample.labels.get("bound"),
        ): sample.value
        for family in families
        for sample in family.samples
        if sample.labels.get("variant") == "b"
    }
    expected = {"lists_total": 200, "click_rate": 0.5, "value": 1000, "events_total": 100}
    assert {name: values[name, None, None] for name in expected} == expected
    assert (
        0 < values["difference", "click_rate", "low"] < values["difference", "click_rate", "estimate"] == 0.4
    )


def test_requests_do_not_mutate_model(get_json, ranker):
    before = {name: array.copy() for name, array in ranker.snapshot().items()}
    get_json("/recommendations/new-user", exclude=["1", "new"], category="new")
    get_json(f"/recommendations/{shared_model.get_most_active_user()}", explain=1, n=100)
    get_json("/recommendations", history=["1", "new", "2"])
    get_json("/recommendations", cart=["1", "new", "2"], explain=1)
    get_json("/similar/new", status=404)
    np.testing.assert_equal(ranker.snapshot(), before)


@pytest.mark.parametrize(
    ("target", "expected_message"),
    [
        *(
            (f"/recommendations/1?n={n}", "from 1 to 100")
            for n in ("0", "101", "-1", "1.5", "ten", "null", "9" * 5000)
        ),
        ("/recommendations/1?n=1&n=2", "two different values"),
        ("/recommendations/1?user=2", "two different values"),
        ("/recommendations/1?explain=maybe", "true or false"),
        ("/recommendations/1?categories=a", "no parameter 'categories'"),
        ("/recommendations/1?where=colour%3Dred", "No item has the attribute 'colour'"),
        ("/recommendations/1?" + "where=item%3D1&" * 17, "at most 16 times"),
        ("/similar/1?placement=nowhere", "no placement 'nowhere'"),
        ("/recommendations?history=a&cart=a", "only one of"),
        ("/recommendations/" + "x" * 513, "at most 512 characters"),
        ("/recommendations?exclude=a&exclude=" + "x" * 513, "exclude must be UTF-8 text of at most 512"),
        ("/similar/", "item is missing"),
        ("/history", "user is missing"),
    ],
    ids=lambda text: text[:40],
)
def test_invalid_request_returns_specific_error(port, target, expected_message):
    response = send_request(port, target)
    assert response.status == 400
    assert expected_message in response.json["error"]


@pytest.mark.parametrize(
    ("name", "max_count"), {"history": 1000, "cart": 100, "exclude": 1000, "category": 100}.items()
)
def test_repeated_parameter_limit_is_enforced(get_json, name, max_count):
    uuids = [f"{index:036}" for index in range(max_count + 1)]
    get_json("/recommendations", **{name: uuids[:max_count]})
    assert f"at most {max_count} times" in get_json("/recommendations", status=400, **{name: uuids})["error"]


def test_empty_values_are_ignored_and_equal_duplicates_accepted(get_json):
    response = get_json("/recommendations/1", n="", category="", explain="", cart="")
    assert response == get_json("/recommendations/1")
    response = get_json("/recommendations/1", user="1", n=[3, 3], explain=["TRUE", "1"])
    assert (len(response["items"]), len(response["explanations"])) == (3, 3)


def test_oversized_url_is_rejected_and_not_logged(port, caplog):
    response = send_request(port, "/recommendations?user=" + "x" * MAX_URL_BYTES)
    assert response.status == 400
    assert str(MAX_URL_BYTES).encode() in response.body
    assert not caplog.records
