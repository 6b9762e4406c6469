"""Tests for column role inference, its plausibility checks and its report."""

import pytest

from ripieno_common.errors import SourceError
from ripieno_producers.logs import events_of
from tests.producers.sample_events import EVENTS, get_event_tuples, render_lines

COORDINATES = ["30.2359", "-97.7951", "47.6101"]
INFERABLE_FILES = {
    "a line number beside a sku": render_lines(
        "{user},{line_number},{item},{ts}", "customer,Item #,SKU,ts", line_number="121"
    ),
    "a customer id for each order": render_lines(
        "o{row_number},{user},{item},{ts}", "customer_id,customer_unique_id,item,ts"
    ),
    "the type first": render_lines("{event_type},{user},{item},{ts}", event_type=["star", "read"]),
    "the year last": render_lines("{user},{item},{time:%a %b %d %H:%M:%S +0000 %Y}", "user,item,added"),
    "a Unix time in a column named created": render_lines("{user},{item},{ts}", "user,item,created"),
    "a row number with a header": render_lines("{row_number},{user},{item},{ts}", ",user,item,ts"),
}


@pytest.mark.parametrize("content", INFERABLE_FILES.values(), ids=INFERABLE_FILES)
def test_column_roles_are_inferred(read_content, content):
    assert get_event_tuples(read_content(content)) == EVENTS


AMBIGUOUS_FILES = {
    "row numbers": (render_lines("{row_number},{user},{item},{ts}"), "1 looks like row numbers"),
    "row numbers with gaps": (
        render_lines("{row_number}{row_number},{user},{item},{ts}"),
        "1 looks like row numbers",
    ),
    "row numbers as items": (render_lines("{user},{row_number},{item},{ts}"), "2 looks like row numbers"),
    "two words": (render_lines("{channel},{user},{item},{ts}", channel=["web", "app"]), "1 contains only 2"),
    "a rating before the item": (
        render_lines("{user},{stars},{item},{ts}", stars="45345"),
        "2 contains only small",
    ),
    "a latitude": (
        render_lines("{user},{time:%F %T},{latitude},{latitude},{item}", latitude=COORDINATES),
        "3 contains fractions",
    ),
    "a flag named member": (
        render_lines("{flag},{user},{item}", "member,card,item", flag=["yes", "no"]),
        "'member' contains only 2.*--user-col",
    ),
    "lines named item": (
        render_lines("{user},{line_number}0,{item}", "customer,Item,Material", line_number="12312"),
        "'Item' looks like order line numbers.*--item-col",
    ),
    "rows named item_id": (
        render_lines("{user},{row_number},{item}", "user,item_id,product_id"),
        "'item_id' looks like row numbers",
    ),
    "an unknown time format": (
        render_lines("{user},{item},{time:%Hh%M le %d %m %Y}", "user,item,date_vue"),
        "--time-format",
    ),
    "times rounded": (render_lines("{user},{item},{ts:.5E}", "user,item,ts"), "rounded number"),
}


@pytest.mark.parametrize(("content", "message"), AMBIGUOUS_FILES.values(), ids=AMBIGUOUS_FILES)
def test_implausible_inferred_column_is_rejected(read_content, content, message):
    with pytest.raises(SourceError, match=message):
        read_content(content)


def test_explicit_option_or_id_name_skips_plausibility_check(read_content):
    content, _ = AMBIGUOUS_FILES["row numbers"]
    assert get_event_tuples(read_content(content, user_col="2", item_col="3")) == EVENTS
    assert read_content(content, user_col="1", item_col="3").events["user"].n_unique() == 12
    for user, item in (("user_id", "item_id"), ("customer", "item")):
        assert len(events_of({user: ["ann", "bob"] * 10, item: range(20), "price": [1.5] * 20}).events) == 20


def test_zero_column_is_not_inferred_as_time(read_content):
    assert not read_content(render_lines("{user},{item},play,{row_number},0")).timed


def test_log_sorted_by_user_is_accepted(read_content):
    rows = [
        f"{user},i{index % 97},a{index % 89}\n" for user in "abcdefghijklmnopqrst" for index in range(1000)
    ]
    assert read_content("".join(rows)).events["user"].n_unique() == 20


@pytest.mark.parametrize(
    ("content", "expected_types"),
    [
        (render_lines("{user},{item},{ts},{name}", name=["Slow Loris", "muse"]), {None}),
        (
            render_lines("{user},{item},{ts},{event_type}", event_type=["pv", "tap", "Dislike"]),
            {"pv", "tap", "Dislike"},
        ),
        (render_lines("{user},{item},{event_type}", "user,item,feedback_type", event_type="ab"), {"a", "b"}),
        (render_lines("{user},{item},{event_type}", "user,item,user_activity", event_type=["buy"]), {"buy"}),
        (render_lines("{user},{item},{event_type}", "user,item,payment", event_type=["buy now"]), {None}),
        (render_lines("{user},{item},track,Product Viewed", "user,item,type,event"), {"Product Viewed"}),
    ],
    ids=range(6),
)
def test_type_column_is_inferred(read_content, content, expected_types):
    assert set(read_content(content).events["type"]) == expected_types


def test_report_lists_assigned_columns(read_content):
    log = read_content(render_lines("{item},{user},{ts},x{row_number}"))
    assert log.columns == {"user": (("1", "94"),), "item": (("2", "702"),), "time": (("3", "1706735100"),)}
    assert log.report("it") == [
        "Read 12 events from it.",
        "  user     column 1, such as '94'",
        "  item     column 2, such as '702'",
        "  time     column 3, such as '1706735100'",
        "  not used '4'",
        "Time range: 2024-01-31 21:05:00 to 2024-02-01 08:05:00 UTC.",
    ]


def test_wide_table_error_lists_candidate_columns():
    with pytest.raises(SourceError, match=r"'Line SKU code'.* and 251 more"):
        events_of({"user": [1]} | {f"field {index}": [1] for index in range(299)} | {"Line SKU code": [1]})


VISITS_CSV = """session_id,anonymous_id,user_id,item,type,ts
5,,undefined,a,,1
5,,5,b,,2
6,v,,c,,3
6,,NA,d,,4
,null,,e,,5
"""


def test_missing_user_falls_back_to_visitor_or_session_id(read_content):
    log = read_content(VISITS_CSV)
    assert log.events["user"].to_list() == ["sessionid:5", "5", "v", "sessionid:6"]
    assert log.left_out == {"no user": 1}
    assert read_content(VISITS_CSV, user_col="user_id").left_out == {"no user": 4}
    assert read_content(VISITS_CSV, user_col="user_id,anonymous_id").events["user"].to_list() == ["5", "v"]


def test_forget_drops_linked_session_rows(read_content):
    assert read_content(VISITS_CSV + ",,5,,FORGET,6\n").events["item"].to_list() == ["c", "d"]


@pytest.mark.parametrize("guest_id", ["0", "-1", "Guest"])
def test_shared_guest_id_requires_explicit_option(read_content, guest_id):
    content = render_lines(
        "{customer},m{row_number},{item}",
        "customer_id,mail,item",
        customer=[guest_id, guest_id, "31", guest_id, "32"],
    )
    with pytest.raises(SourceError, match=f"--guest-id={guest_id}.*--guest-id=none"):
        read_content(content)
    assert read_content(content, guest_id=guest_id).left_out == {"no user": 8}
    assert read_content(content, guest_id="none").events["user"].n_unique() == 3
    assert (
        read_content(content, guest_id=guest_id, user_col="customer_id,mail").events["user"].n_unique() == 10
    )


def test_zero_based_user_id_is_not_guest_id():
    assert events_of({"user": [0, 0, 0, 1, 2] * 9, "item": range(45)}).events["user"].n_unique() == 3
