"""State stored by release 0.2.0 loads without loss. test_format_models.py checks its lists and summaries."""

import json
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest

from ripieno import Recommender
from ripieno.kafka.backup.positions import InputProgress
from ripieno.kafka.checkpoints import snapshots
from ripieno.kafka.intake import log
from ripieno.pipeline import formats
from ripieno.pipeline.blocks import arms, codec, entries, parts
from ripieno.settings import Settings
from ripieno_producers.sending.journal import JournalRecord
from tests.formats.shop import (
    FORMAT_2,
    assert_contains,
    assert_no_value_lost,
    assert_same_lists,
    read_metadata,
)

SHOP, EXPECTED = FORMAT_2.shop, FORMAT_2.expected["default"]
LAST_TS = SHOP["learned"][-1]["ts"]
ALIASES = {message["previous"]: message["user"] for message in SHOP["learned"] if "previous" in message}


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    return FORMAT_2.extract_model("default", tmp_path_factory.mktemp("format-2"))


@pytest.fixture
def recommender(model_path):
    return Recommender.load(model_path)


def count_newly_skipped(recommender, reason):
    return recommender.summary()["skipped_by"][reason] - EXPECTED["summary"]["skipped_by"][reason]


def get_placement_row(summary, placement):
    (row,) = (row for row in summary["placements"] if row["placement"] == placement)
    return row


def read_settings(path):
    with np.load(path) as archive:
        return json.loads(archive["settings"].tobytes())


@pytest.mark.parametrize("name", ["default", "thesis", "backup"])
def test_every_metadata_field_and_setting_is_preserved(name, tmp_path):
    """Each field of the metadata is non-default in `default` or in `thesis`, which write.py asserts."""
    path, resaved_path = FORMAT_2.extract_model(name, tmp_path), tmp_path / "resaved"
    Recommender.load(path).save(resaved_path)
    assert_no_value_lost(read_metadata(resaved_path), read_metadata(path))
    assert_no_value_lost(read_settings(resaved_path), read_settings(path))


def test_every_type_of_request_gives_same_response(recommender):
    """Carts are only similar: 0.2.0 weighted a cart's items by their indices."""
    actual, expected, cart_overlaps = {}, {}, []
    for method, argument, keywords, response in EXPECTED["requests"]:
        actual_response = getattr(recommender, method)(argument, **keywords)
        if method == "for_cart":
            cart_overlaps += [item in actual_response["items"] for item in response["items"]]
        else:
            request = f"{method}({argument!r}, **{keywords})"
            actual[request], expected[request] = actual_response, response
    assert len(expected) == 240 and np.mean(cart_overlaps) > 0.9
    assert_same_lists(actual, expected)


def test_baseline_starts_from_trending_counts(recommender, model_path):
    with np.load(model_path) as archive:
        item_stats, seq = (
            archive[f"ranker/model.stack.members.trending.{key}"] for key in ("records", "seq")
        )
    baseline, half_lives = recommender._runner.ranker.model.stack.baseline, np.array([30, 200, 2000, 20_000])
    expected = item_stats[:, :4] * 0.5 ** ((seq - item_stats[:, 7:]) / half_lives)
    actual = np.exp(baseline.scores - baseline.clock * np.log(2) / half_lives)
    assert expected.max() > 1
    np.testing.assert_allclose(actual, expected, rtol=0.02, atol=1e-9)


def test_dislike_without_stored_time_is_lifted_except_by_backfill(recommender):
    dislike = next(message for message in reversed(SHOP["learned"]) if message["type"] == "dislike")
    user, item = dislike["user"], dislike["item"]
    for ts, expected_items in ((LAST_TS - 30 * 86_400_000, []), (LAST_TS, [item])):
        recommender.learn(user, item, ts, "purchase")
        assert recommender.recommend(user, candidates=[item], repeats=True)["items"] == expected_items


def test_event_ids_are_preserved(recommender):
    recommender.learn(**next(message for message in SHOP["learned"] if message.get("id") == "e7"))
    assert count_newly_skipped(recommender, "duplicate") == 1


def test_erasures_are_preserved(recommender):
    recommender.learn("erased", "1", LAST_TS)
    assert (count_newly_skipped(recommender, "forgotten"), recommender.history("erased")) == (1, [])
    recommender.learn("erased", "2", LAST_TS + 1000)
    assert recommender.history("erased") == ["2"]


def test_aliases_are_preserved(recommender):
    recommender.alias("other", previous=ALIASES["anon-0"])
    assert count_newly_skipped(recommender, "alias_of_account") == 1

    assert recommender.history(ALIASES["anon-1"])
    recommender.forget("anon-1")
    assert recommender.history(ALIASES["anon-1"]) == []

    recommender.learn("anon-2", "1", LAST_TS)
    recommender.forget(ALIASES["anon-2"])
    assert recommender.history("anon-2") == []


def test_erasing_shared_device_keeps_its_remaining_account(recommender):
    """The only record that `tablet` was shared is the digest of an account that has been erased."""
    recommender.forget("tablet")
    assert recommender.history("remaining") == ["40"]


def test_dropped_item_stays_withdrawn(recommender):
    dropped = SHOP["withdrawn"][0]
    assert recommender.similar(dropped) is None
    recommender.learn("buyer", dropped, LAST_TS)
    assert recommender.recommend("stranger", candidates=[dropped, "1"])["items"] == ["1"]


def test_event_is_attributed_to_open_impression(recommender):
    assert_contains(get_placement_row(recommender.summary(), "offers"), {"lists": 1, "clicked": 0})
    recommender.learn("undecided", "21", LAST_TS + 47 * 3_600_000, "purchase", value=12.5)
    expected = {"users": 1, "lists": 1, "clicked": 1, "value": 12.5, "events": {"purchase": 1}}
    assert_contains(get_placement_row(recommender.summary(), "offers"), expected)


def test_block_with_every_part_is_decoded():
    block = codec.decode_block(FORMAT_2.read_bytes("block"))
    parts_by_type = {type(part): part for part in block.parts}
    assert (block.number, len(parts_by_type)) == (4, 21)
    arm = arms.Arm(
        placement="home",
        variant="plain",
        last_impression_time=1,
        user_count=2,
        sums=arms.ArmTotals(impression_count=3, click_count=4, value=5.5, event_counts={"buy": 6}),
        squared_sums=arms.ArmTotals(impression_count=7, click_count=8, value=9.5, event_counts={"buy": 10}),
        impression_click_product_sum=11,
        evicted_count=12,
    )
    for part in (
        entries.ItemUpdate(
            item="a",
            title="Tea",
            categories=("Drinks",),
            available=False,
            expires=5000,
            parent="p",
            attributes={"price": 2.5, "tags": ("x",)},
            embedding=(0.5,),
        ),
        entries.UserUpdate(user="u", attributes={"age": 31.0, "country": "PT"}, ts=6000),
        entries.ForgetUser(user="u", ts=7000, message_ts=6500),
        entries.ErasureRecord(digest="ab", records_before=7001, events_before=6501),
        entries.AliasUser(user="u", previous="v", ts=8000),
        entries.RulesUpdate(
            list_length=12,
            repeats=True,
            seen_days=30.0,
            idle_days=90.0,
            exclude_categories=("Adult",),
            catalogue_only=False,
            placement="home",
        ),
        entries.MembersUpdate(members=("nodes", "trending")),
        entries.PlacementsUpdate(placements={"home": {"n": 5, "variants": {}}}),
        entries.SkippedInput(reason="type", count=3, event_types=("scroll",) * 3),
        parts.IdsAssigned(users={"u": 1, "v": 2}, items=["a", "b"], user_row_count=3, item_row_count=4),
        parts.EventTypesUpdate(names=["buy"]),
        parts.UsersMerged(user=1, visitor=2),
        parts.ClusterStats(sizes=[5], items=[[1, 2]]),
        parts.SummarySections(sections={"clusters": []}),
        parts.ArmsUpdate(arms={0: arm, 1: None}),
    ):
        assert parts_by_type[type(part)] == part

    events = parts_by_type[entries.EventBatch]
    assert (events.user, events.item) == (["u", "v"], ["a", ""])
    assert (events.type, events.id) == (["buy", None], [None, "e"])
    assert (events.ts.tolist(), events.weight.tolist()) == ([1000, 2000], [3, 1])
    assert (events.marks_seen.tolist(), events.value.tolist()) == ([True, False], [2.5, 0])
    assert events.impression == [
        None,
        entries.Impression(items=("a", "b"), placement="home", variant="plain", window_ms=9000),
    ]

    routed = parts_by_type[parts.RoutedEvents]
    assert (routed.seq, routed.multiplicities.tolist(), routed.voters.tolist()) == (
        7,
        [[2, 0]],
        [[False, True]],
    )
    expected = {"time": 1, "watermark": 2, "user": 3, "item": 4, "weight": 5, "trend": 6, "type": 7}
    expected |= {"marks_seen": True, "updates_global_model": False, "is_backfill": True}
    assert {name: routed.events[name][0] for name in expected} == expected

    assert parts_by_type[parts.UsersDeleted].users.tolist() == [2]
    assert parts_by_type[parts.ItemsDropped].items.tolist() == [3]
    votes = parts_by_type[parts.NodeVotes]
    assert (votes.sizes.tolist(), votes.items.tolist(), votes.scores.tolist()) == (
        [[0, 1]] * 2,
        [1, 2],
        [3, 4],
    )

    predictions = parts_by_type[parts.Predictions]
    expected = {"seq": 1, "user": 2, "item": 3, "type": 4, "gap_category": 5, "is_scored": True}
    assert {name: predictions.tests[name][0] for name in expected} == expected
    assert predictions.tests["baseline_hit_mask"].tolist() == [1, 0]
    assert predictions.lists.ravel().tolist() == list(range(40))
    assert [predictions.scorer_names[index] for index in np.argmax(predictions.hits, 1)] == [
        "trending_30",
        "nodes",
    ]


def test_envelope_is_decoded():
    data = FORMAT_2.read_bytes("envelope")
    envelope = log.decode_envelope(data)
    assert_no_value_lost(msgspec.to_builtins(envelope), msgspec.msgpack.decode(data[1:]))
    assert (envelope.block_number, envelope.event_count, envelope.instance) == (4, 2, 3)
    assert envelope.fragment == log.Fragment(index=5, count=6, checksum=7)
    assert (envelope.intake.offset, envelope.intake.input_offsets) == (14, {"shop.events": {0: 9}})
    log.check_immutable_settings(log.resolve_resume_settings(Settings(), envelope), envelope)


def test_snapshot_marker_is_decoded():
    table = SimpleNamespace(items=lambda *_, **__: [(b"m", FORMAT_2.read_bytes("marker"))])
    (marker,) = snapshots.list_manifests(table)
    assert (marker.barrier, marker.resume_offset, marker.first_page_offset) == (4, 5, 6)
    assert (marker.platform_fingerprint, marker.format) == ("0.2.0 x86-64", 2)
    assert marker.arrays == [snapshots.ArrayMetadata(name="rows", dtype="<i8", shape=(2,), checksums=[99])]


def test_backup_input_positions_are_decoded(tmp_path):
    with np.load(FORMAT_2.extract_model("backup", tmp_path)) as archive:
        data = archive["intake"].tobytes()
    progress = msgspec.json.decode(formats.upgrade_backup_progress(data, 2), type=InputProgress)
    assert_no_value_lost(msgspec.to_builtins(progress), json.loads(data))
    assert (progress.app, progress.dead_letter_count) == ("stopped", 1)


def test_replay_record_is_decoded():
    data = FORMAT_2.read_bytes("replay")
    record = msgspec.json.decode(data, type=JournalRecord)
    assert_no_value_lost(msgspec.to_builtins(record), json.loads(data))
    assert (record.sent, record.planned, record.offsets) == (2, 3, [4])
