"""Tests for reading logs: formats, value parsing, row filters and error messages."""

import gzip
import json
from datetime import UTC, datetime

import pandas as pd
import polars as pl
import pytest
import xlsxwriter
from hypothesis import given, settings
from hypothesis import strategies as st

from ripieno.pipeline.blocks.entries import InputEvent
from ripieno.pipeline.input.messages import decode_event
from ripieno_common.errors import SourceError
from ripieno_common.protocol import wire
from ripieno_common.protocol.limits import PLACEHOLDER_IDS
from ripieno_common.tabular import times
from ripieno_producers.logs import EVENT_SCHEMA, LogOptions, events_of, read_log
from ripieno_producers.reading.formats import source_files
from tests.producers.sample_events import EVENTS, get_event_tuples, render_lines

LARGE_ID = "-8845298781299428018"
CANONICAL_CSV = f"""user_id,item_id,rating,timestamp
17850,Café,4.5,1700000300
007,{LARGE_ID},3,1700000100
17850,"A, 1",5,1700000100
"""
EXPECTED_ROWS = [
    ("007", LARGE_ID, 1700000100000, None, None, 3.0),
    ("17850", "A, 1", 1700000100000, None, None, 5.0),
    ("17850", "Café", 1700000300000, None, None, 4.5),
]
HEADER, _, BODY = CANONICAL_CSV.partition("\n")
ROWS = [(17850, "Café", 4.5, 1700000300), ("007", LARGE_ID, 3, 1700000100), (17850.0, "A, 1", 5, 1700000100)]
JSON_OBJECTS = [dict(zip(("user", "item", "rating", "ts"), row, strict=True)) for row in ROWS]


def replace_separator(separator, text=CANONICAL_CSV):
    return text.replace(",", separator).replace(f'"A{separator} 1"', "A, 1")


EQUIVALENT_FILES = {
    "clean": CANONICAL_CSV,
    "gzip": gzip.compress(CANONICAL_CSV.encode()),
    "byte-order mark": "\ufeff" + CANONICAL_CSV,
    "crlf": CANONICAL_CSV.replace("\n", "\r\n"),
    "cr": CANONICAL_CSV.replace("\n", "\r"),
    "tabs": replace_separator("\t"),
    "semicolons and decimal commas": replace_separator(";").replace("4.5", "4,5"),
    "sep line": "sep=;\n" + replace_separator(";"),
    "movielens": replace_separator("::", BODY),
    "no header": BODY,
    "no header, under a title": "Orders\n\n" + BODY,
    "no header, grouped digits": replace_separator(";", BODY).replace("1700000", "1.700.000."),
    "header in words": "Customer ID, Stock Code ,RATING,Invoice Date\n" + BODY,
    "playlists": "playlist_id,track_id,rating,added_at\n" + BODY,
    "recbole": "user_id:token,item_id:token,rating:float,timestamp:float\n" + BODY,
    "title": "Orders, by customer\nExported:,today\n\n" + CANONICAL_CSV,
    "empty rows": f"\n{HEADER}\n\n  \n{BODY},,,\n\n",
    "trailing separator": CANONICAL_CSV.replace("\n", ",\n"),
    "trailing separator on rows alone": f"{HEADER}\n" + BODY.replace("\n", ",\n"),
    "space after separator": CANONICAL_CSV.replace(",", ", ").replace("A,  1", "A, 1"),
    "float ids": CANONICAL_CSV.replace("17850", "17850.0", 1),
    "exponents": CANONICAL_CSV.replace("17850", "1.785E+04", 1).replace("1700000300", "1.7000003e9"),
    "decomposed accents": CANONICAL_CSV.replace("é", "e\u0301"),
    "code fence": f"```csv\n{CANONICAL_CSV}```\n",
    "json lines": "\n".join(map(json.dumps, JSON_OBJECTS)),
    "json array": json.dumps(JSON_OBJECTS, indent=1),
}


@pytest.mark.parametrize("content", EQUIVALENT_FILES.values(), ids=EQUIVALENT_FILES)
def test_format_variants_parse_identically(read_content, content):
    log = read_content(content)
    assert (log.events.schema, log.events.rows(), log.left_out) == (EVENT_SCHEMA, EXPECTED_ROWS, {})


def test_parquet_and_frames_match_csv(tmp_path):
    frame = pl.read_csv(CANONICAL_CSV.encode(), schema_overrides={"user_id": pl.String})
    frame = frame.with_columns(
        pl.from_epoch("timestamp").dt.replace_time_zone("UTC").dt.convert_time_zone("Asia/Tokyo")
    )
    frame.write_parquet(tmp_path / "log")
    assert read_log(tmp_path / "log").events.rows() == EXPECTED_ROWS
    assert events_of(frame.lazy()).events.rows() == EXPECTED_ROWS
    assert events_of(frame.clear()).events.rows() == []


def test_pandas_frame_is_read_without_pyarrow():
    frame = pd.DataFrame(
        {
            "user": pd.array([int(LARGE_ID), None, 7], "Int64"),
            "item": pd.Categorical(["a", "b", "c"]),
            "type": ["view", "view", None],
            "time": pd.to_datetime([1700000001, 1700000002, 1700000003], unit="s", utc=True).tz_convert(
                "Asia/Tokyo"
            ),
        }
    )
    rows = events_of(frame).events.drop("id", "rating").rows()
    assert rows == [(LARGE_ID, "a", 1700000001000, "view"), ("7", "c", 1700000003000, None)]


def test_workbook_data_sheet_is_detected(tmp_path):
    def write_workbook(*sheets):
        with xlsxwriter.Workbook(
            path := tmp_path / "log.xlsx", {"default_date_format": "dd/mm/yy"}
        ) as workbook:
            workbook.add_worksheet("Notes").write(0, 0, "Read me")
            for name in sheets:
                sheet = workbook.add_worksheet(name)
                sheet.write(0, 1, "Orders")
                sheet.write_row(2, 1, HEADER.split(","))
                for row_index, (*row, seconds) in enumerate(ROWS, 3):
                    sheet.write_row(
                        row_index, 1, [*row, datetime.fromtimestamp(seconds, UTC).replace(tzinfo=None)]
                    )
        return path

    assert read_log(write_workbook("2023")).events.rows() == EXPECTED_ROWS
    with pytest.raises(SourceError, match=r"'2023', '2024'\. Choose with --sheet"):
        read_log(write_workbook("2023", "2024"))
    assert read_log(write_workbook("2023", "2024"), LogOptions(sheet="2024")).events.rows() == EXPECTED_ROWS


@pytest.mark.parametrize(
    ("content", "options", "expected_pairs"),
    [
        ("u,i\nb,2\na,1\n", {"user_col": "U", "item_col": "i"}, [("b", "2"), ("a", "1")]),
        ("1,2\n1,3\n", {}, [("1", "2"), ("1", "3")]),
        ("2 b\n1 a\n", {}, [("2", "b"), ("1", "a")]),
        ("u2,i2\nu1,i1\n", {}, [("u2", "i2"), ("u1", "i1")]),
        ("bob,tea\nann,tea\n", {}, [("bob", "tea"), ("ann", "tea")]),
        ("bob,tea\nann,jam\n", {"header": False}, [("bob", "tea"), ("ann", "jam")]),
        ("2,b,5\n1,a,4\n", {"user_col": "2", "item_col": "1"}, [("b", "2"), ("a", "1")]),
        ("user,item,ts\nb,2,9\na,1,8\n", {"time_col": "none"}, [("b", "2"), ("a", "1")]),
        ("user,item,birth_date\nb,2,1990-01-01\na,1,1980-01-01\n", {}, [("b", "2"), ("a", "1")]),
        ('user,item\nb,12" vinyl\na,7" vinyl\n', {}, [("b", '12" vinyl'), ("a", '7" vinyl')]),
        ('user\titem\nb\t"Heroes" live\na\tLow\n', {}, [("b", '"Heroes" live'), ("a", "Low")]),
        ('user,item\nb,"two\nlines"\na,1.10\n', {}, [("b", "two\nlines"), ("a", "1.10")]),
        ('{"a":{"id":18446744073709551615},"item":1.5}', {"user_col": "a.id"}, [(str(2**64 - 1), "1.5")]),
        (f'{{"user":{LARGE_ID},"item":1}}\n{{"user":2.0,"item":1}}', {}, [(LARGE_ID, "1"), ("2", "1")]),
    ],
)
def test_untimed_log_preserves_row_order(read_content, content, options, expected_pairs):
    log = read_content(content, **options)
    assert (log.events.select("user", "item").rows(), log.timed) == (expected_pairs, False)


@pytest.mark.parametrize(
    "content",
    [
        "b,2024-01-02T10:00:00Z,214536502,0\na,2024-01-01T10:00:00Z,214536500,0\n",
        "user,item,bought\nb,1,2 Jan 2024 10:00\na,1,1 Jan 2024 10:00\n",
        "user,item,Date,Time\nb,1,2024-01-02,10:00:00\na,1,2024-01-01,10:00:00\n",
        "b,1,view,1704189600\na,1,cart,1704103200\n",
    ],
)
def test_time_column_is_inferred_from_values(read_content, content):
    assert read_content(content).events.select("user", "ts").rows() == [
        ("a", 1704103200000),
        ("b", 1704189600000),
    ]


def test_dropped_rows_are_counted_once(read_content):
    valid_rows = "".join(f"u,{index},5,{1700000000 + index}\n" for index in range(20))
    invalid_rows = {
        "repeated header": HEADER,
        "no user": "NULL,1,5,",
        "no item": "u,,5,1",
        "no time": "u,1,5,",
        "unreadable time": "u,1,5,soon",
        "time before 1970": "u,1,5,-1",
        "time in the future": "u,1,5,4102444800",
        "no rating": "u,1,,1700000000",
        "unreadable rating": "u,1,good,1700000000",
        "rating below 4": "u,1,2,1700000000",
        "user over 512 characters": "u" * 513 + ",1,5,1700000000",
        "totals": "Total,,99,",
    }
    log = read_content(f"{HEADER}\n{valid_rows}" + "\n".join(invalid_rows.values()), min_rating=4, limit=7)
    assert log.events["item"].to_list() == list("0123456")
    assert log.left_out == dict.fromkeys(invalid_rows, 1)


TITLES = ["Intro", '"Unfinished', "Coda", "Coda", 'Remix 7"']


@pytest.mark.parametrize("titles", [TITLES, ['7" single', *TITLES]])
def test_unbalanced_quotes_do_not_merge_rows(read_content, titles):
    content = render_lines("{user},{item},{title},{ts}", "user,item,title,ts", title=[*titles, *"abcdefg"])
    assert get_event_tuples(read_content(content.replace(",", "\t"))) == EVENTS
    quoted = render_lines('"{user}"\t"{item}"\t{title}\t{ts}', '"user"\t"item"\ttitle\tts', title=titles)
    assert get_event_tuples(read_content(quoted)) == EVENTS
    with pytest.raises(SourceError, match=r"Line [34], .*Unfinished.* opens a quote"):
        read_content(content)


@pytest.mark.parametrize("separator", ",\t")
def test_multiline_cells_are_parsed(read_content, separator):
    reviews = ['"Good.\nWarm, light, dry, cheap"', "Fine", '"Bad\n\nreally"']
    content = render_lines("{user},{item},{ts},{review}", "user,item,ts,review", review=reviews)
    log = read_content(content.replace(",", separator))
    assert (get_event_tuples(log), log.left_out) == (EVENTS, {})


@pytest.mark.parametrize("time_template", ["{ts}", "{time:%d/%m/%Y %H:%M}"])
@pytest.mark.parametrize("outlier", ["0", "2023", "1970-01-01 00:00:00"])
def test_implausible_times_are_dropped(read_content, time_template, outlier):
    log = read_content(
        render_lines("{user},{item}," + time_template, "user,item,ts") + f"1,2,{outlier}\n3,4,{outlier}\n"
    )
    assert (get_event_tuples(log), log.left_out) == (EVENTS, {"unreadable time": 2})


def test_negative_quantities_are_dropped(read_content):
    content = render_lines("{user},{item},{qty}", "user,item,Qty", qty=["2", "-1", "0", "(3)", "", "-0.5"])
    assert read_content(content).left_out == {"negative quantity": 6}
    assert read_content(content, quantity_col="none").left_out == {}
    assert events_of({"user": [1, 2], "item": [1, 1], "quantity": [-1, 1]}).events["user"].item() == "2"


@pytest.mark.parametrize("placeholder", [*sorted(PLACEHOLDER_IDS), " Undefined", "[object Object]"])
def test_placeholder_ids_are_dropped(placeholder):
    log = events_of({"user": [placeholder, "u1", "u1"], "item": ["i1", placeholder, "i1"]})
    assert log.left_out == {"no user": 1, "no item": 1}


def test_forget_drops_earlier_rows_of_user_and_aliases():
    log = events_of(
        [
            {"user": "anon", "item": "1", "ts": 1},
            {"user": "a", "type": "Alias", "previous": "anon", "ts": 2},
            {"user": "a", "item": "2", "ts": 3},
            {"user": "b", "item": "3", "ts": 3},
            {"user": "a", "item": "4", "type": "forget", "ts": 4},
            {"user": "a", "item": "5", "ts": 5},
        ]
    )
    assert log.events["item"].to_list() == ["3", "5"]
    assert log.left_out == {"forget or alias": 2, "user forgotten later": 2}


def test_event_types_normalize_to_most_frequent_variant(read_content):
    log = read_content("user,item,event\na,1,VIEW\na,2,view\na,3,view\na,4,View.\na,5,Buy\n")
    assert log.events["type"].to_list() == ["view"] * 4 + ["Buy"]


def test_order_number_is_not_inferred_as_event_id(read_content):
    assert read_content("id,user,item\n1,a,x\n2,a,y\n2,a,y\n").events["id"].to_list() == ["1", "2", "2"]
    assert read_content("id,user,item\n1,a,x\n1,a,y\n").events["id"].to_list() == [None, None]


ORDERS_CSV = """user,item,Quantity,Country,date
a,1,6,United Kingdom,2024-01-01
a,POST,1,France,2024-01-02
a,3,-2,Trinidad and Tobago,2024-01-03
a,4,1.0,,2024-01-04
"""


@pytest.mark.parametrize(
    ("condition", "expected_items"),
    [
        ("quantity>0", "1 POST 4"),
        ("Quantity = 1", "POST 4"),
        ("item!=post,3", "1 4"),
        ("Quantity > 0 AND item <> 'POST'", "1 4"),
        ("Country=Trinidad and Tobago", "3"),
        ('Country == "United Kingdom", France', "1 POST"),
        ("Country!=", "1 POST 3"),
        ("item!~^[A-Z]", "1 3 4"),
        ("date<2024-01-03T00:00:00Z", "1 POST"),
    ],
)
def test_where_filters_rows(read_content, condition, expected_items):
    log = read_content(ORDERS_CSV, where=(condition,), quantity_col="none")
    assert log.events["item"].to_list() == expected_items.split()
    assert sum(log.left_out.values()) == 4 - len(expected_items.split())


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "is empty"),
        (HEADER, {}, "has no rows"),
        (CANONICAL_CSV, {"min_rating": 6}, r"Every row was skipped \(rating below 6: 3\)"),
        (
            CANONICAL_CSV,
            {"user_col": "buyer"},
            "--user-col: there is no column 'buyer'. The columns are 'user_id', ",
        ),
        ("left,right\n1,2\n", {}, "--user-col"),
        ("user,item\n1,2\n", {"min_rating": 4}, "--rating-col"),
        (
            "customer_id,household_id,item\n1,2,3\n",
            {},
            "'customer_id', 'household_id'. Choose with --user-col",
        ),
        ("user,item,paid,sent\n1,2,2024-01-01,2024-01-02\n", {}, "Choose with --time-col"),
        ("1700000000,1,2\n", {}, "ids or times"),
        ("user,item,time\n1,2,03/04/2024\n", {}, "'03/04/2024' .* --day-first or --month-first"),
        ("user,item,time\n1,2,noon\n", {}, "'noon' .* --time-format"),
        ("user,item\n8.8453E+18,2\n", {}, "saved as a rounded number"),
        ("user,item\n" + "".join(f"{digit}845298781299420000,1\n" for digit in "123"), {}, "rounded number"),
        ("user,item\n1,2\n1,a,b\n1,3\n", {}, "'1 a b' has more cells"),
        ("user,item\n1,2\n1,a,,b\n1,3\n", {}, "has more cells"),
        ('user,item\n1,"2\n3,4\n', {}, "quote"),
        (CANONICAL_CSV.encode("cp1252"), {}, "--encoding cp1252"),
        (CANONICAL_CSV.encode("utf-16"), {}, "--encoding utf-16"),
        (CANONICAL_CSV, {"encoding": "klingon"}, "not a known encoding"),
        (gzip.compress(CANONICAL_CSV.encode())[:-9], {}, "corrupt"),
        (b"PAR1 cut short", {}, "corrupt"),
        (b"PK\x03\x04", {}, "cannot be decompressed"),
        ('{"user":1,"item":2}\n\n{"user":Nil}', {}, "Line 3 is not valid JSON"),
        ('// note\n{"user":1,"item":2}', {}, "Line 1 is not valid JSON"),
        pytest.param('{"a":' * 100_000 + "1" + "}" * 100_000, {}, "nested more than 32", id="deep"),
        pytest.param("\n".join(f'{{"k{index}":1}}' for index in range(4200)), {}, "4,096 columns", id="wide"),
        ('{"user":[1],"item":2}', {"user_col": "user"}, "single values"),
        (ORDERS_CSV, {"where": ("Quantity",)}, "must be a column"),
        (ORDERS_CSV, {"where": ("item=1 or item=2",)}, "must be a column"),
        (ORDERS_CSV, {"where": ("Quantity>many",)}, "neither a number nor a date"),
        (ORDERS_CSV, {"where": ("item~(",)}, "regular expression"),
        ("\x1b[2J,b\n1,2\n", {}, r"\\x1b"),
    ],
)
def test_error_message_includes_file_and_cause(read_content, content, options, message):
    with pytest.raises(SourceError, match=rf"log\[1\]: .*{message}"):
        read_content(content, **options)


def test_explicit_encoding_is_used(read_content):
    assert read_content(CANONICAL_CSV.encode("utf-16"), encoding="utf-16").events.rows() == EXPECTED_ROWS


def test_missing_and_oversized_files_are_rejected(read_content, tmp_path, monkeypatch):
    with pytest.raises(SourceError, match="No such file"):
        read_log(tmp_path / "missing")
    monkeypatch.setattr(source_files, "MAX_BYTES", 1000)
    with pytest.raises(SourceError, match="exceeds the limit of"):
        read_content(gzip.compress(CANONICAL_CSV.encode() * 100))


def test_rounded_float_ids_are_rejected():
    with pytest.raises(SourceError, match="rounded"):
        events_of({"user": [float(LARGE_ID)], "item": [1]})


FUZZ_TOKENS = [
    *',;\t\n\n"{}[]: ',
    "::",
    "user",
    "item",
    "ts",
    "1",
    "2.5",
    "2024-01-31",
    '"user":',
    "é",
    "\0",
    "",
]


@settings(max_examples=150)
@given(st.sampled_from(["", "user,item,ts\n", '{"']), st.lists(st.sampled_from(FUZZ_TOKENS), max_size=30))
def test_fuzzed_text_parses_or_raises_source_error(tmp_path_factory, prefix, tokens):
    (path := tmp_path_factory.getbasetemp() / "fuzzed").write_text(prefix + "".join(tokens), "utf-8")
    try:
        log = read_log(path)
    except SourceError as error:
        assert str(error).startswith(str(path))
    else:
        assert log.events.schema == EVENT_SCHEMA


NAME_STRATEGY = (
    st.none() | st.text(max_size=4) | st.sampled_from(["forget", "alias", "é" * 512, "é" * 513, ',"id":null'])
)
TIME_STRATEGY = st.integers(-1, 2000) | st.integers(10**11 - 2, 10**11 + 2) | st.integers(0, 2 * 10**12)


@settings(max_examples=40)
@given(
    st.lists(
        st.tuples(NAME_STRATEGY, NAME_STRATEGY, TIME_STRATEGY, NAME_STRATEGY, NAME_STRATEGY),
        min_size=1,
        max_size=12,
    )
)
def test_events_round_trip_through_intake_decoder(rows):
    frame = pl.DataFrame(rows, dict(list(EVENT_SCHEMA.items())[:5]), orient="row")
    log = events_of(frame, LogOptions(time_format="milliseconds", id_col="id"))
    events = log.add_user_kinds(log.events)
    messages = wire.encode_events(events).drop("value").cast(pl.Binary).rows()
    decoded = [decode_event(key, value, times.get_current_time_ms()) for key, value in messages]
    assert decoded == [[InputEvent(*row[:5], user_kind=row[-1])] for row in events.rows()]
    assert messages[:1] == wire.encode_events(events[:1]).drop("value").cast(pl.Binary).rows()
