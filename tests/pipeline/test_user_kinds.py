"""An alias merges a visitor, and never a customer from imported history."""

import json
import pickle
import time

import polars as pl
import pytest

from ripieno import Recommender
from ripieno.checks.logs import START_MS
from ripieno.checks.pipeline import InMemoryPipeline, build_settings
from ripieno.pipeline.blocks.entries import AliasUser, InputEvent
from ripieno.pipeline.input.event_mapper import EventMapper
from ripieno.settings.inputs import InputTopic
from ripieno_common.protocol.limits import DAY_MS
from ripieno_common.protocol.user_kinds import ACCOUNT_USER, LATE_USER, VISITOR_USER


def is_merged_by_alias(recommender, previous):
    """Send an alias of `previous`, and assert that its history either moves entirely or stays private."""
    history = recommender.history(previous)
    recommender.alias(user := f"account-of-{previous}", previous)
    actual = recommender.history(user), recommender.history(previous)
    assert history and actual in [(history, []), ([], history)]
    return bool(actual[0])


def import_history(**columns):
    recommender = Recommender()
    recommender.learn_frame(pl.DataFrame(columns).with_columns(item=pl.lit("tent"), ts=START_MS))
    return recommender


@pytest.mark.parametrize(
    ("columns", "is_merged", "is_merged_after_live_event"),
    [
        ({"customer_id": ["x"]}, False, False),
        ({"user_id": ["x", None], "anonymous_id": ["y", "y"]}, False, False),
        ({"user_id": ["y", None], "anonymous_id": ["x", "x"]}, True, True),
        ({"user_id": ["x", None], "anonymous_id": ["x", "x"]}, False, False),
        ({"session_id": ["x"]}, True, True),
        ({"user": ["x"]}, False, True),
    ],
)
def test_column_decides_whether_imported_id_is_merged(columns, is_merged, is_merged_after_live_event):
    assert is_merged_by_alias(import_history(**columns), "x") == is_merged
    recommender = import_history(**columns)
    recommender.learn("x", "mat")
    assert is_merged_by_alias(recommender, "x") == is_merged_after_live_event


def test_imported_customer_survives_restart_and_erasure_of_aliasing_user():
    recommender = pickle.loads(pickle.dumps(import_history(user=["c-1", "anon-7"])))
    assert is_merged_by_alias(recommender, "anon-7") and not is_merged_by_alias(recommender, "c-1")
    recommender.forget("account-of-c-1")
    assert recommender.history("c-1") == ["tent"]
    assert recommender.summary()["skipped_by"] == {"alias_of_account": 1}


def test_reused_row_does_not_inherit_kind():
    recommender = import_history(customer_id=["c-1"])
    recommender.forget("c-1")
    recommender.learn("x", "mat")
    assert is_merged_by_alias(recommender, "x")


def test_events_sent_late_protect_only_idle_ids():
    recommender, now_ms = Recommender(), int(time.time() * 1000)
    for day in range(100, 2, -1):
        users = ["a", "b", "c", *["idle"] * (day > 50), *["returning"] * (day % 14 == 0)]
        for user in users:
            recommender.learn(user, f"item-{day}", now_ms - day * DAY_MS)
    recommender.learn("declared", "tent", user_kind="account")
    assert [is_merged_by_alias(recommender, user) for user in ("idle", "declared", "returning")] == [
        False,
        False,
        True,
    ]


@pytest.mark.parametrize(("user_kind", "is_key_change"), [(VISITOR_USER, False), (ACCOUNT_USER, True)])
def test_live_visitor_and_changed_key_are_merged_after_long_absence(user_kind, is_key_change):
    log = [
        InputEvent("x", "tent", START_MS, user_kind=user_kind),
        *(InputEvent(f"u{day}", "mat", START_MS + day * DAY_MS) for day in range(100)),
        AliasUser("ann", "x", is_key_change=is_key_change),
    ]
    assert InMemoryPipeline(build_settings(), log).ranker.service.get_history("ann") == ["tent"]


@pytest.mark.parametrize(
    ("mapping", "message", "expected"),
    [
        ({"user": ["uid", "cookie"]}, {"uid": "x", "cookie": "y"}, ACCOUNT_USER),
        ({"user": ["uid", "cookie"]}, {"uid": "undefined", "cookie": "y"}, VISITOR_USER),
        ({"user": ["uid", "aid"], "previous": "aid"}, {"uid": "x", "aid": "y"}, ACCOUNT_USER),
        ({"user": ["uid", "aid"], "previous": "aid"}, {"uid": "x", "aid": "x"}, VISITOR_USER),
        ({"user": "session.customer_id"}, {"session": {"customer_id": "x"}}, ACCOUNT_USER),
        ({"user": "customer_id", "previous": "old_id"}, {"customer_id": "x"}, LATE_USER),
        ({}, {"user": "x"}, LATE_USER),
    ],
)
def test_mapped_path_decides_user_kind(mapping, message, expected):
    value = json.dumps(message | {"item": "tent", "ts": START_MS}).encode()
    (event,) = EventMapper(InputTopic(topic="shop", **mapping))(None, value, START_MS + 3 * DAY_MS)
    assert event.user_kind == expected
