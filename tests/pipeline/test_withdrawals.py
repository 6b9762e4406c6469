"""A withdrawal takes effect whatever else is wrong with it, on every input path."""

import json

import pytest

from ripieno import Recommender
from ripieno.errors import UserError
from ripieno.pipeline.blocks.entries import ItemUpdate, SkippedInput
from ripieno.pipeline.input.messages import InvalidMessageError, build_decoders, decode_item
from ripieno.settings import Settings
from ripieno_common.errors import SourceError
from ripieno_producers.reading.catalog import read_items

INVALID_FIELDS = {
    "expires": b'"expires": "soon"',
    "title": b'"title": ["a"]',
    "long title": b'"title": "' + b"x" * 3000 + b'"',
    "categories": b'"categories": [{"id": 1}]',
    "parent": b'"parent": [1]',
    "attributes": b'"attributes": {"size": {"eu": 42}}',
    "embedding": b'"embedding": "x"',
    "NaN": b'"attributes": {"price": NaN}',
    "float overflow": b'"embedding": [1e999]',
    "long integer": b'"expires": ' + b"9" * 5000,
    "Latin-1": b'"title": "caf\xe9"',
    "surrogate": b'"title": "\\ud83d"',
    "control character": b'"title": "a\nb"',
    "size": b'"description": "' + b"x" * 300_000 + b'"',
    "depth": b'"more": ' + b"[" * 40 + b"]" * 40,
}
ITEM_MAPPING = {
    "topic": "shop",
    "kind": "items",
    "attributes": {"size": "attributes.size", "brand": "details.brand"},
    "deleted": {"op": "d"},
    "unless": {"store": "other"},
}


def build_mapped_decoder(*mappings):
    return build_decoders(Settings(inputs=mappings))["shop"]


@pytest.mark.parametrize("field", INVALID_FIELDS.values(), ids=INVALID_FIELDS)
@pytest.mark.parametrize(
    "decode", [decode_item, build_mapped_decoder(ITEM_MAPPING)], ids=["topic", "mapping"]
)
def test_message_withdraws_despite_invalid_field(decode, field):
    assert decode(b"k", b'{%s, "available": false}' % field, 0) == [ItemUpdate("k", available=False)]
    with pytest.raises(InvalidMessageError):
        decode(b"k", b'{%s, "available": true}' % field, 0)


def test_withdrawal_keeps_its_valid_fields():
    message = {"title": "Mug", "expires": "", "categories": ["a"], "parent": "p", "available": False}
    assert decode_item(b"k", json.dumps(message).encode(), 0) == [
        ItemUpdate("k", "Mug", ("a",), available=False, parent="p")
    ]


@pytest.mark.parametrize("withdrawal", [b'"available": 0', b'"available": "Out of stock"', b'"op": "d"'])
@pytest.mark.parametrize("field", [b'"details": "{broken"', INVALID_FIELDS["NaN"]])
def test_mapping_withdraws_the_filtered_item_by_its_id(withdrawal, field):
    decode = build_mapped_decoder(ITEM_MAPPING)
    message = b'"item": 7, %s, %s' % (field, withdrawal)
    assert decode(None, b"{%s}" % message, 0) == [ItemUpdate("7", available=False)]
    try:
        assert decode(None, b'{"store": "other", %s}' % message, 0) == [SkippedInput("filter")]
    except InvalidMessageError as error:
        assert "not JSON" in error.reason


def test_withdrawal_applies_if_another_mapping_rejects_the_message():
    decode = build_mapped_decoder({"topic": "shop"}, ITEM_MAPPING)
    assert decode(b"k", b'{"available": false}', 0) == [
        ItemUpdate("k", available=False),
        SkippedInput("incomplete"),
    ]
    with pytest.raises(InvalidMessageError, match="user is missing"):
        decode(b"k", b'{"available": true}', 0)


@pytest.mark.parametrize(
    ("column", "cell"),
    [("expires", "soon"), ("embedding", "[1 nan]"), ("parent", "1.2E+17"), ("category", "x" * 600)],
    ids=lambda value: value[:9],
)
def test_file_withdraws_despite_invalid_cell(column, cell, tmp_path):
    path, notes = tmp_path / "items.csv", []
    path.write_text(f"item_id,title,available,{column}\na,Mug,yes,\nb,Cup,no,{cell}\n")
    items = read_items(path, add_note=notes.append)
    assert items.select("item", "title", "available").rows() == [("a", "Mug", True), ("b", None, False)]
    assert any("withdrawn" in note for note in notes)
    path.write_text(f"item_id,title,available,{column}\na,Mug,no,\nb,Cup,yes,{cell}\n")
    with pytest.raises(SourceError):
        read_items(path)


@pytest.mark.parametrize(
    "arguments",
    [
        {"expires": ""},
        {"title": b"bytes"},
        {"categories": [None]},
        {"embedding": 5},
        {"attributes": {"price": object()}},
        {"attributes": {(1, 2): 3}},
    ],
    ids=lambda arguments: next(iter(arguments)),
)
def test_set_item_withdraws_despite_invalid_argument(arguments):
    recommender = Recommender(settings={"model.nodes": 1})
    recommender.learn("ann", "tea")
    with pytest.raises(UserError):
        recommender.set_item("tea", **arguments)
    assert recommender.recommend("bob")["items"] == ["tea"]
    recommender.set_item("tea", available=False, **arguments)
    assert recommender.recommend("bob")["items"] == []
