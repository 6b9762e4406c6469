"""Decoding of mapped topics: Segment, Amazon Personalize, Debezium and custom schemas."""

import json
from pathlib import Path

import pytest
from msgspec.structs import replace
from pydantic import ValidationError

from ripieno.pipeline.blocks.codec import MAX_ENTRIES
from ripieno.pipeline.blocks.entries import (
    AliasUser,
    ForgetUser,
    Impression,
    InputEvent,
    ItemUpdate,
    SkippedInput,
    UserUpdate,
)
from ripieno.pipeline.input.event_mapper import EventMapper
from ripieno.pipeline.input.messages import InvalidMessageError, build_decoders
from ripieno.settings import Settings
from ripieno.settings.inputs import InputTopic
from ripieno.settings.loading import load_settings
from ripieno_common.protocol.user_kinds import ACCOUNT_USER

RECORD_TIME_MS = 1_800_000_000_000
EVENT_TIME_MS = 1_706_735_100_000
SKIPPED = [SkippedInput("filter")]


def make_account_event(*fields):
    return InputEvent(*fields, user_kind=ACCOUNT_USER)


def load_example_decoder(file_name, topic):
    decode = build_decoders(
        load_settings(config=Path(__file__).parents[2] / "examples" / file_name, use_environment=False)
    )[topic]
    return lambda message, *headers: decode(
        None, message and json.dumps(message).encode(), RECORD_TIME_MS, headers
    )


def map_message(message, record_ms=RECORD_TIME_MS, **mapping):
    return EventMapper(InputTopic(topic="shop", **mapping))(None, json.dumps(message).encode(), record_ms)


def test_segment_mapping():
    decode = load_example_decoder("segment.toml", "segment")
    visitor = {
        "anonymousId": "anon-7",
        "userId": None,
        "messageId": "m",
        "timestamp": "2024-01-31T21:05:00.000Z",
        "receivedAt": "2024-01-31T21:05:02.000Z",
        "context": {"library": {"name": "analytics.js"}},
    }
    identified_user = visitor | {"userId": "42"}
    products = {"order_id": "o", "products": [{"product_id": "a", "quantity": 1}, {"product_id": 2}]}

    view_message = {
        "type": "track",
        "event": "Product Viewed",
        "properties": {"product_id": "a", "sku": "G-32"},
    }
    assert decode(visitor | view_message) == [InputEvent("anon-7", "a", EVENT_TIME_MS, "view", "m")]
    assert decode(
        identified_user | {"type": "track", "event": "Order Completed", "properties": products}
    ) == [
        make_account_event("42", "a", EVENT_TIME_MS, "purchase", "m"),
        make_account_event("42", "2", EVENT_TIME_MS, "purchase", "m#1"),
    ]
    assert decode(identified_user | {"type": "identify", "traits": {"plan": "free"}}) == [
        AliasUser("42", "anon-7", RECORD_TIME_MS)
    ]
    assert decode(identified_user | {"type": "alias", "previousId": "old"}) == [
        AliasUser("42", "old", RECORD_TIME_MS)
    ]
    assert decode(identified_user | {"type": "track", "event": "User Deleted"}) == [
        ForgetUser("42", RECORD_TIME_MS)
    ]
    assert decode(visitor | {"type": "identify"}) == SKIPPED
    assert decode(identified_user | {"type": "page", "name": "Home"}) == SKIPPED
    assert (
        decode(identified_user | {"type": "track", "event": "Product List Viewed", "properties": products})
        == SKIPPED
    )
    with pytest.raises(InvalidMessageError, match="item is missing"):
        decode(identified_user | {"type": "track", "event": "Product Viewed"})


def test_element_without_item_is_skipped_individually():
    lines = [{"product_id": "a"}, {"name": "Postage"}, {"sku": "b"}, {"product_id": "undefined"}]
    order = {"event": "Order Completed", "userId": 1, "messageId": "m", "properties": {"products": lines}}
    assert load_example_decoder("segment.toml", "segment")(order) == [
        make_account_event("1", "a", RECORD_TIME_MS, "purchase", "m"),
        make_account_event("1", "b", RECORD_TIME_MS, "purchase", "m#2"),
        SkippedInput("incomplete", 2),
    ]


@pytest.mark.parametrize("placeholder", ["undefined", " NULL", "(not set)", "[object Object]"])
def test_placeholder_id_is_treated_as_missing(placeholder):
    decode = load_example_decoder("segment.toml", "segment")
    view_message = {"event": "Product Viewed", "properties": {"product_id": "a"}, "messageId": placeholder}
    assert decode(view_message | {"userId": placeholder, "anonymousId": "v"}) == [
        InputEvent("v", "a", RECORD_TIME_MS, "view")
    ]
    assert decode({"type": "identify", "userId": "42", "anonymousId": placeholder}) == SKIPPED
    assert decode({"type": "identify", "userId": placeholder, "anonymousId": "v"}) == SKIPPED
    with pytest.raises(InvalidMessageError, match="user is missing"):
        decode(view_message | {"userId": placeholder})
    with pytest.raises(InvalidMessageError, match="item is missing"):
        map_message({"user": 1, "item": placeholder})


def test_event_types_are_case_insensitive():
    def map_event_type(event_type, **mapping):
        return map_message({"user": 1, "item": 2, "previous": 3, "type": event_type}, **mapping)[0]

    assert (
        map_event_type("FORGET")
        == map_event_type("erase", types={"Erase": "Forget"})
        == ForgetUser("1", RECORD_TIME_MS)
    )
    assert map_event_type("Alias") == AliasUser("1", "3", RECORD_TIME_MS)
    assert [map_event_type(event_type, types={"a": "view", "A": "cart"}).type for event_type in "aA"] == [
        "view",
        "cart",
    ]


def test_personalize_mapping():
    decode = load_example_decoder("personalize.toml", "personalize-events")
    events = [
        {"eventType": "login", "sentAt": EVENT_TIME_MS // 1000},
        {
            "eventId": "e1",
            "eventType": "click",
            "itemId": "a",
            "sentAt": EVENT_TIME_MS // 1000,
            "impression": ["a", "b"],
        },
        {"eventType": "search", "sentAt": EVENT_TIME_MS // 1000},
        {
            "eventId": "e2",
            "eventType": "purchase",
            "properties": '{"itemId": "b"}',
            "sentAt": EVENT_TIME_MS / 1000 + 0.5,
        },
    ]
    request = {"trackingId": "t", "sessionId": "s", "eventList": events}
    assert decode(request | {"userId": "42"}) == [
        AliasUser("42", "s", RECORD_TIME_MS),
        make_account_event("42", "a", EVENT_TIME_MS, "view", "e1"),
        make_account_event("42", "b", EVENT_TIME_MS + 500, "purchase", "e2"),
    ]
    assert [event.user for event in decode(request)] == ["s", "s"]
    for index, expected_events in (
        (1, [make_account_event("42", "a", EVENT_TIME_MS, "view", "e1")]),
        (2, []),
    ):
        single_event_request = request | {"userId": "42", "eventList": [events[index]]}
        assert decode(single_event_request) == [AliasUser("42", "s", RECORD_TIME_MS), *expected_events]


@pytest.mark.parametrize("has_schema", [True, False])
def test_debezium_mapping(has_schema):
    def make_change_event(op, before=None, after=None):
        source = {"connector": "postgresql", "ts_ms": EVENT_TIME_MS + 5, "table": "order_lines"}
        payload = {"before": before, "after": after, "source": source, "op": op, "ts_ms": EVENT_TIME_MS + 9}
        return {"schema": {"type": "struct", "fields": []}, "payload": payload} if has_schema else payload

    decode_order_line, decode_customer = (
        load_example_decoder("debezium.toml", f"shop.public.{name}") for name in ("order_lines", "customers")
    )
    row = {"id": 9, "customer_id": 42, "product_id": 7, "status": "paid"}
    # Debezium encodes a `timestamp` column in microseconds, and a `timestamptz` as text.
    for created_at in (EVENT_TIME_MS * 1000, "2024-01-31T21:05:00.000000Z"):
        assert decode_order_line(make_change_event("c", after=row | {"created_at": created_at})) == [
            make_account_event("42", "7", EVENT_TIME_MS, "purchase", "9")
        ]
    assert decode_order_line(make_change_event("r", after=row)) == [
        make_account_event("42", "7", EVENT_TIME_MS + 5, "purchase", "9")
    ]
    assert decode_order_line(make_change_event("r", after=row | {"status": "cancelled"})) == SKIPPED
    assert (
        decode_order_line(make_change_event("u", row, row))
        == decode_order_line(make_change_event("d", row))
        == decode_order_line(None)
        == SKIPPED
    )
    assert decode_customer(make_change_event("d", {"id": 42})) == [ForgetUser("42", RECORD_TIME_MS)]
    assert decode_customer(make_change_event("u", {"id": 42}, {"id": 42})) == SKIPPED

    for day in (19753, 20240131):
        assert (
            decode_order_line(make_change_event("c", after=row | {"created_at": day}))[0].ts
            == EVENT_TIME_MS - EVENT_TIME_MS % 86_400_000
        )

    key_change, new_key = make_change_event("d", {"id": 42}), "__debezium.newkey"
    assert decode_customer(key_change, (new_key, b'{"id":43}')) == [
        AliasUser("43", "42", RECORD_TIME_MS, is_key_change=True)
    ]
    assert decode_customer(key_change, (new_key, b'{"schema":{},"payload":{"id":43}}')) == [
        AliasUser("43", "42", RECORD_TIME_MS, is_key_change=True)
    ]
    assert (
        decode_customer(key_change, (new_key, b'{"id":42,"shop":2}'))
        == decode_customer(key_change, (new_key, None))
        == SKIPPED
    )
    assert decode_order_line(make_change_event("c", after=row), ("__debezium.oldkey", b'{"id":8}')) == SKIPPED


@pytest.mark.parametrize("has_schema", [True, False])
def test_debezium_flattened_rows(has_schema):
    def decode_row(table, row):
        decode = load_example_decoder("debezium.toml", f"shop.public.{table}")
        return decode({"schema": {"type": "struct"}, "payload": row} if has_schema else row)

    row = {"id": 9, "customer_id": 42, "product_id": 7, "created_at": EVENT_TIME_MS * 1000}
    for extra_fields in ({}, {"__op": "c"}, {"__deleted": "false"}):
        assert decode_row("order_lines", row | extra_fields) == [
            make_account_event("42", "7", EVENT_TIME_MS, "purchase", "9")
        ]
    for extra_fields in ({"__op": "u"}, {"__deleted": "true"}, {"status": "cancelled"}):
        assert decode_row("order_lines", row | extra_fields) == SKIPPED
    assert decode_row("customers", {"id": 42, "__deleted": "true"}) == [ForgetUser("42", RECORD_TIME_MS)]
    assert decode_row("customers", {"id": 42, "__deleted": "false"}) == SKIPPED
    # A topic without `__deleted` cannot signal deletions, so its messages must be rejected, not skipped.
    with pytest.raises(InvalidMessageError, match="type is missing"):
        decode_row("customers", {"id": 42})


def test_product_table_maps_to_item_updates():
    decode = load_example_decoder("debezium-products.toml", "shop.public.products")
    row = {
        "id": 7,
        "name": "Red bag",
        "category": "Bags",
        "parent_id": 3,
        "stock": 2,
        "price": 12.5,
        "regions": ["PT"],
    }
    item_update = ItemUpdate(
        "7", "Red bag", ("Bags",), parent="3", attributes={"price": 12.5, "regions": ("PT",)}
    )
    assert decode({"op": "u", "after": row}) == [item_update]
    assert decode({"op": "c", "after": row}, ("__debezium.oldkey", b'{"id":6}')) == [item_update]
    for stock in (0, "0", False, "Out of stock"):
        assert decode({"op": "u", "after": row | {"stock": stock}}) == [replace(item_update, available=False)]
    for deletion in ({"op": "d", "before": {"id": 7}}, {"op": "u", "after": row | {"status": "archived"}}):
        assert decode(deletion) == [ItemUpdate("7", available=False)]
    with pytest.raises(InvalidMessageError, match="attributes must be flat"):
        decode({"op": "u", "after": row | {"price": {"scale": 2, "value": "BOI="}}})
    with pytest.raises(InvalidMessageError, match="item is missing"):
        decode({"op": "t"})


@pytest.mark.parametrize("key", [b"7", b'"7"', b'{"id":7}', b'{"schema":{},"payload":{"id":7}}'])
def test_tombstone_withdraws_keyed_item(key):
    decode = build_decoders(Settings(inputs=[{"topic": "products", "kind": "items", "item": "after.id"}]))[
        "products"
    ]
    assert decode(key, None, RECORD_TIME_MS) == [ItemUpdate("7", available=False)]


def test_customer_table_maps_to_attributes_and_deletions():
    base_input = {"topic": "customers", "user": ["after.id", "before.id"]}
    inputs = [
        base_input | {"kind": "users", "attributes": {"age": "after.age"}, "deleted": {"op": "d"}},
        base_input | {"type": "op", "types": {"d": "forget"}},
    ]
    decode = build_decoders(Settings(inputs=inputs))["customers"]
    assert decode(None, b'{"op":"c","after":{"id":1,"age":30,"mail":"x"}}', RECORD_TIME_MS) == [
        UserUpdate("1", {"age": 30}, RECORD_TIME_MS)
    ]
    assert decode(None, b'{"op":"d","before":{"id":1}}', RECORD_TIME_MS) == [
        UserUpdate("1", {}, RECORD_TIME_MS),
        ForgetUser("1", RECORD_TIME_MS),
    ]
    with pytest.raises(ValidationError, match='title has no meaning where kind = "events"'):
        InputTopic(topic="products", title="name")


def test_impression_merging_and_line_value():
    lines = [{"product_id": "a", "price": "2.5", "quantity": 3}, {"product_id": "b", "price": 4}]
    order = {"event": "Order Completed", "userId": 1, "properties": {"products": lines}}
    assert [event.value for event in load_example_decoder("segment.toml", "segment")(order)] == [7.5, 4]
    message = {
        "user": 1,
        "type": "shown",
        "placement": "home",
        "id": "m",
        "products": lines,
        "ids": ["a", "b"],
    }
    for path in ("products[].product_id", "ids[]", "ids"):
        assert map_message(message, item=path, id="id") == [
            InputEvent.from_impression("1", RECORD_TIME_MS, Impression(("a", "b"), "home"), "m")
        ]


def test_filter_compares_values_across_json_types():
    mapping = {"item": "lines[].sku", "where": {"shop": [1, "b"]}, "unless": {"lines[].gift": True}}
    lines = [{"sku": "x", "gift": True}, {"sku": "y", "gift": False}, {"sku": "z"}]
    assert [event.item for event in map_message({"user": 1, "shop": "1", "lines": lines}, **mapping)] == [
        "y",
        "z",
    ]
    assert map_message({"user": 1, "lines": lines}, **mapping) == SKIPPED


def test_arrays_of_ids_and_of_events():
    assert map_message({"to": [5], "skus": [1, 2]}, user="to.0", item="skus[]", default_type="buy") == [
        InputEvent("5", "1", RECORD_TIME_MS, "buy"),
        InputEvent("5", "2", RECORD_TIME_MS, "buy"),
    ]
    assert map_message([{"u": 1, "i": 2}], user="[].u", item="[].i") == [InputEvent("1", "2", RECORD_TIME_MS)]


def test_since_is_inclusive_lower_bound():
    since = "2024-01-31T21:05:00"
    assert map_message({"user": 1, "item": 2, "ts": EVENT_TIME_MS - 1}, since=since) == SKIPPED
    assert map_message({"user": 1, "item": 2, "ts": EVENT_TIME_MS}, EVENT_TIME_MS - 1000, since=since) == [
        InputEvent("1", "2", EVENT_TIME_MS)
    ]
    assert map_message({"user": 1, "type": "forget", "ts": 0}, since=since) == [
        ForgetUser("1", RECORD_TIME_MS)
    ]


def test_message_fan_out_is_limited_to_one_block():
    assert len(map_message({"user": 1, "skus": [1] * 1000}, item="skus[]")) == 1000 <= MAX_ENTRIES
    with pytest.raises(InvalidMessageError, match="over 1000 elements"):
        map_message({"user": 1, "skus": [1] * 1001}, item="skus[]")
    with pytest.raises(InvalidMessageError, match="bytes"):
        map_message({"user": "u" * 500, "skus": [1] * 1000}, item="skus[]")


@pytest.mark.parametrize("mapping", [{"item": "a[].b[]"}, {"item": "a[]", "user": "b[]"}, {"item": "a..b"}])
def test_invalid_path_is_rejected(mapping):
    with pytest.raises(ValidationError):
        InputTopic(topic="shop", **mapping)
