"""Tests for reading item and user files."""

import polars as pl
import pytest

from ripieno.pipeline.blocks.entries import ItemUpdate, UserUpdate
from ripieno.pipeline.input.messages import iter_metadata_entries
from ripieno_common.errors import SourceError
from ripieno_producers.logs import LogOptions, events_of
from ripieno_producers.reading.catalog import read_items, read_users


@pytest.fixture
def write_file(tmp_path):
    def write_text(text, encoding="utf-8"):
        (path := tmp_path / str(len(list(tmp_path.iterdir())))).write_text(text, encoding)
        return path

    return write_text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("7::Café, Le (1999)::Action|Western\n", "latin-1"),
        ("7|Café, Le (1999)|01-Jan-1999||http://example.org|0|1" + "|0" * 16 + "|1\n", "latin-1"),
        ('movieId,title,genres\n7,"Café, Le (1999)",Action|Western\n', "utf-8"),
        ("Name;ID;Tags\nold;7;\nCafé, Le (1999);7.0;Action, Western\n;;\nTotal;;\n", "utf-8"),
        ('sku,name,department,category\n7,"Café, Le (1999)",Action,Western\nTotal,,,\n', "utf-8"),
        ("id,title,genres\n7,\"Café, Le (1999)\",\"['Action', 'Western']\"\n", "utf-8"),
        ('{"item":7,"title":"Café, Le (1999)","categories":["Action","Western","Action"]}', "utf-8"),
    ],
)
def test_item_file_layouts_are_parsed(write_file, text, encoding):
    assert read_items(write_file(text, encoding))[:, :5].rows() == [
        ("7", "Café, Le (1999)", ["Action", "Western"], True, None)
    ]


@pytest.mark.parametrize(
    "text",
    [
        "7::F::25::10::02139\n",
        "7|25|F|10|02139\n",
        "Customer ID,age,gender,occupation,zip\n,years,,,\n7,25.0,F,10,02139\n",
    ],
)
def test_user_file_layouts_are_parsed(write_file, text):
    assert read_users(write_file(text)).to_dicts() == [
        {"user": "7", "age": 25.0, "gender": "F", "occupation": "10", "zip": "02139"}
    ]


def test_digit_grouping_is_inferred_per_column(write_file):
    assert read_users(write_file("id;income\n1;45.000\n2;1.800,25\n"))["income"].to_list() == [45000, 1800.25]
    assert read_users(write_file("id;income\n1;45,000\n2;1,800.25\n"))["income"].to_list() == [45000, 1800.25]


def test_side_data_converts_to_update_entries(write_file):
    items = write_file(
        'code,category,in_stock,expires\n007,"Home, Garden",0,2030-01-01\n2,,Yes,\n3,,,1970-01-02\n'
    )
    users = write_file("id,age,country,huge\na,31.5,PT,1e300\nb,,,\n")
    options = LogOptions(item_col="code", items=items, users=users)
    assert list(iter_metadata_entries(events_of(pl.DataFrame({"user": [1], "code": [2]}), options))) == [
        ItemUpdate("007", None, ("Home, Garden",), False, 1893456000000),
        ItemUpdate("2"),
        ItemUpdate("3", expires=86_400_000),
        UserUpdate("a", {"age": 31.5, "country": "PT", "huge": "1e300"}),
        UserUpdate("b", {}),
    ]


@pytest.mark.parametrize(
    ("text", "categories"),
    [
        ("item_id:token\tclass:token_seq\n1\tWar Film-Noir\n", ["War", "Film-Noir"]),
        ("item,category\n1,Bed &amp; Bath;Kids&#39; R&D;Tools\n", ["Bed & Bath", "Kids' R&D", "Tools"]),
        ('{"item":1,"categories":["Bed &amp; Bath",null]}', ["Bed & Bath"]),
    ],
)
def test_categories_split_only_at_separators(write_file, text, categories):
    assert read_items(write_file(text))["categories"].to_list() == [categories]


@pytest.mark.parametrize(
    "text",
    [
        "sku,item_group_id,brand,price,regions,zip\n7,bag,Acme,12.50 USD,PT|ES,007\n8,,,3 USD,,\n",
        "sku;Parent SKU;brand;price;regions;zip\n7;bag;Acme;12,50 €;PT, ES;007\n8;;;3 €;;\n",
        '{"item":7,"parent":"bag","attributes":{"brand":"Acme","price":12.5,"regions":["PT","ES"],"zip":"007"}}\n'
        '{"item":8,"attributes":{"price":3}}',
    ],
)
def test_unassigned_columns_become_attributes(write_file, text):
    first, second = iter_metadata_entries(
        events_of({"user": [1], "item": [7]}, LogOptions(items=write_file(text)))
    )
    attributes = {"brand": "Acme", "price": 12.5, "regions": ("PT", "ES"), "zip": "007"}
    assert (first.parent, first.attributes) == ("bag", attributes)
    assert (second.parent, second.attributes) == (None, {"price": 3})


def test_date_and_numeric_attributes_are_normalized(write_file):
    items = read_items(write_file("id;added;price\n1;31.01.2026;12,5\n2;01.02.2026 09:30;7\n3;;#DIV/0!\n"))
    assert items["attributes"].struct.unnest().rows() == [
        ("2026-01-31", "12.5"),
        ("2026-02-01T09:30:00.000Z", "7"),
        (None, "#DIV/0!"),
    ]


def test_ambiguous_and_dropped_attributes_are_reported(write_file):
    notes, names = [], ",".join(f"x{number}" for number in range(300))
    items = read_items(
        write_file(f'id,price,{names}\n1,"1,234"{",a" * 300}\n2,5{",a" * 300}\n'), add_note=notes.append
    )
    assert len(items["attributes"].struct.fields) == 256
    assert "'1,234'" in notes[1] and "kept as text" in notes[1]
    assert "Dropped the attributes 'x255'" in notes[-1]


def test_log_notes_describe_side_data(write_file):
    items = write_file("sku,name,shelf\na,A,x\n(not set),B,y\n")
    users = write_file("id,age\n1,30\nundefined,9\n")
    log = events_of({"user": [1], "item": [2]}, LogOptions(items=items, users=users))
    assert log.notes == (
        f"Read 1 item from {items}, with ids in 'sku', such as 'a'.",
        "Skipped 1 row of the items file: no item.",
        "Items have title from 'name'; no categories, since no column is named like category, genre or tags; "
        "the attributes 'shelf'.",
        "None of these items occurs in the log, which has ids such as '2'.",
        f"Read 1 user from {users}, with ids in 'id', such as '1'.",
        "Skipped 1 row of the users file: no user.",
    )


def test_id_only_files_are_accepted(write_file):
    log = events_of(
        {"user": [1], "item": [2]}, LogOptions(items=write_file("item\n2\n"), users=write_file("user\n1\n"))
    )
    assert list(iter_metadata_entries(log)) == [ItemUpdate("2"), UserUpdate("1", {})]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("title,genre\nA,B\n", "Name it item_id"),
        ("item,available\n1,maybe\n", "'maybe' in the column 'available' is neither"),
        ("item,expires\n1,never\n", "'never' .* cannot be parsed"),
        (f"item,title\n{'1' * 513},A\n", "more than 512 characters in its id"),
        (f"item,title,tags\n1,A,{'|'.join(map(str, range(257)))}\n", "more than 256 categories"),
    ],
    ids=range(5),
)
def test_invalid_items_are_rejected(write_file, text, message):
    with pytest.raises(SourceError, match=message):
        read_items(write_file(text))


@pytest.mark.parametrize("text", ['"[0.5, -1e-3]"', "[ 0.5 -0.001]", '"0.5,-0.001"'])
def test_embedding_is_parsed_and_excluded_from_attributes(text, tmp_path):
    path = tmp_path / "items.csv"
    path.write_text(f"item,Embedding\na,{text}\nb,\n")
    items = read_items(path)
    assert items["embedding"].to_list() == [[0.5, -0.001], None] and "attributes" not in items.columns
    path.write_text("item,embedding\na,[0.5 ... 0.1]\n")
    with pytest.raises(SourceError, match="lists of finite numbers"):
        read_items(path)
