"""User aliases and deletions, including deletions that must persist when the input is replayed."""

import pytest

from ripieno.checks.logs import START_MS
from ripieno.checks.pipeline import InMemoryPipeline, build_settings
from ripieno.pipeline.blocks.codec import Block
from ripieno.pipeline.blocks.entries import AliasUser, ErasureRecord, ForgetUser, InputEvent, UserUpdate
from ripieno.pipeline.blocks.packing import pack_entries
from ripieno.pipeline.stages.clusterer import Clusterer

SETTINGS = build_settings()
LATER_MS = START_MS + 1000


def make_event(user, item, time_ms=START_MS):
    return InputEvent(user, item, time_ms)


def get_histories_after_restart(entries, *users):
    """Process `entries` with a restart before the last, and return each of `users`' history as a string."""
    ranker = InMemoryPipeline(SETTINGS, entries[:-1]).restart().feed_entries(entries[-1:]).ranker
    return ["".join(ranker.service.get_history(user)) for user in users]


def test_alias_merges_histories():
    pipeline = InMemoryPipeline(
        SETTINGS,
        [
            make_event("x", "d"),
            make_event("u", "a"),
            make_event("v", "b"),
            make_event("v", "c"),
            AliasUser("u", "v"),
        ],
    )
    assert (pipeline.ranker.service.get_history("u"), pipeline.ranker.service.get_history("v")) == (
        ["c", "b", "a"],
        [],
    )
    assert (pipeline.recommend("u"), pipeline.get_tombstones()) == (["d"], ["v"])


def test_account_cannot_be_aliased_as_visitor():
    log = [
        make_event("cookie", "a"),
        AliasUser("ann", "cookie"),
        make_event("bob", "b"),
        AliasUser("bob", "ann"),
    ]
    assert get_histories_after_restart(log, "ann", "bob") == ["a", "b"]
    assert get_histories_after_restart([*log, ForgetUser("bob")], "ann", "bob") == ["a", ""]
    assert InMemoryPipeline(SETTINGS, log).get_summary()["skipped_by"] == {"alias_of_account": 1}


@pytest.mark.parametrize("user_id", ["ann", "phone", "laptop"])
def test_deleting_account_or_device_deletes_all_linked_ids(user_id):
    log = [
        make_event("phone", "a"),
        AliasUser("ann", "phone"),
        AliasUser("ann", "laptop"),
        make_event("laptop", "b"),
        ForgetUser(user_id),
    ]
    assert get_histories_after_restart(log, "ann", "phone", "laptop") == ["", "", ""]
    metadata_bytes = InMemoryPipeline(SETTINGS, log).create_snapshots()["clusterer", 0]["metadata"].tobytes()
    assert not any(deleted_id in metadata_bytes for deleted_id in (b"ann", b"phone", b"laptop"))


SHARED_DEVICE_LOG = [
    make_event("ann", "a"),
    make_event("bob", "b"),
    AliasUser("ann", "device"),
    AliasUser("bob", "device"),
    make_event("device", "c"),
]


@pytest.mark.parametrize(
    ("extra_entries", "expected"),
    [
        ([ForgetUser("device")], ["a", "b", ""]),
        ([ForgetUser("ann")], ["", "b", ""]),
        ([ForgetUser("ann"), ForgetUser("device")], ["", "b", ""]),
        ([ForgetUser("device"), AliasUser("bob", "device"), ForgetUser("device")], ["a", "b", ""]),
        ([ForgetUser("device"), AliasUser("cy", "ann")], ["a", "b", ""]),
    ],
)
def test_deleting_shared_device_preserves_accounts(extra_entries, expected):
    assert get_histories_after_restart(SHARED_DEVICE_LOG + extra_entries, "ann", "bob", "device") == expected


def test_device_stays_shared_after_first_account_is_deleted():
    log = [
        AliasUser("ann", "device"),
        ForgetUser("ann"),
        make_event("bob", "b"),
        AliasUser("bob", "device"),
        ForgetUser("device"),
    ]
    assert get_histories_after_restart(log, "bob") == ["b"]


PRE_DELETION_LOG = [
    make_event("cookie", "a"),
    AliasUser("ann", "cookie", START_MS),
    UserUpdate("ann", {"age": 3.0}, START_MS),
    make_event("ann", "b"),
]


def test_entries_dated_before_deletion_are_skipped():
    pipeline = InMemoryPipeline(SETTINGS, [*PRE_DELETION_LOG, ForgetUser("ann", LATER_MS)])
    pipeline.restart().feed_entries(PRE_DELETION_LOG)
    assert pipeline.ranker.model.metadata.users.rows == {}
    assert pipeline.get_summary()["skipped_by"] == {"forgotten": len(PRE_DELETION_LOG)}
    assert pipeline.feed_entries([make_event("ann", "c", LATER_MS)]).ranker.service.get_history("ann") == [
        "c"
    ]


def test_replayed_deletion_uses_its_original_timestamp():
    log = [
        make_event("ann", "a", START_MS + 5),
        ForgetUser("ann", LATER_MS, message_ts=START_MS),
        make_event("ann", "b", START_MS + 4),
    ]
    assert get_histories_after_restart([*log, make_event("ann", "c", START_MS + 6)], "ann") == ["c"]


def test_deletion_records_apply_to_replay_without_forget_entry():
    block = Block(0, pack_entries([*PRE_DELETION_LOG, ForgetUser("ann", START_MS)], SETTINGS.events))
    deletion_records = [
        part for part in Clusterer(SETTINGS).step([block]).block.parts if isinstance(part, ErasureRecord)
    ]
    assert len(deletion_records) == 2 and "ann" not in repr(deletion_records)
    assert (
        InMemoryPipeline(SETTINGS, [*deletion_records, *PRE_DELETION_LOG]).ranker.model.metadata.users.rows
        == {}
    )


def test_replayed_deletion_preserves_newer_attributes():
    deletion = ForgetUser("ann", START_MS)
    deletion_records = Clusterer(SETTINGS).step([Block(0, [deletion])]).block.parts
    replay = InMemoryPipeline(
        SETTINGS, [*deletion_records, UserUpdate("ann", {"age": 4.0}, LATER_MS), deletion]
    )
    assert list(replay.ranker.model.metadata.users.rows) == ["ann"]
