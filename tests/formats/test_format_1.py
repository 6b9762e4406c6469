"""State stored by release 0.1.0 loads without loss. test_format_models.py checks its lists and summaries."""

from typing import ClassVar

import numpy as np
import pytest

from ripieno import Recommender
from ripieno.kafka.checkpoints import snapshots
from ripieno.kafka.intake import log
from ripieno.members import kernel
from ripieno.models.members.transition_model import TransitionModel
from ripieno.pipeline.blocks import codec, entries, parts
from ripieno.settings import Settings
from ripieno.settings.model import MEMBERS
from tests.formats.shop import FORMAT_1, assert_same_lists, get_lists

SHOP, EXPECTED = FORMAT_1.shop, FORMAT_1.expected["default"]
USERS = list(EXPECTED["lists"])
EVENTS = [message for message in SHOP["learned"] if "item" in message]
ALIASES = {message["previous"]: message["user"] for message in SHOP["learned"] if "previous" in message}
MODULE_NAME = __name__


class TransitionsWithFeature(TransitionModel):
    FEATURES = ("odd",)

    @kernel
    def describe(self, query, candidates):
        for index in range(candidates.size):
            candidates.features[self.feature, index] = candidates.items[index] % 2


class DuplicateTransitions(TransitionModel):
    NAME = "echo"
    SOURCES: ClassVar = {"echo_last": 0.3, "echo": 0.3}


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    return FORMAT_1.extract_model("default", tmp_path_factory.mktemp("format-1"))


def test_seen_items_rules_and_catalogue_are_preserved(model_path):
    recommender, bought = Recommender.load(model_path), {}
    for message in SHOP["learned"]:
        if message["type"] == "buy":
            bought.setdefault(ALIASES.get(message["user"], message["user"]), set()).add(message["item"])
        elif message["type"] == "forget":
            bought.pop(message["user"], None)
    now = recommender.recommend("stranger")["ts"]
    blocked = {
        item
        for item, fields in SHOP["items"].items()
        if not fields["available"] or "Adult" in fields["categories"] or fields.get("expires", now + 1) <= now
    }
    assert len(blocked) == 3
    genres = {fields["categories"][0] for fields in SHOP["items"].values()}
    for user, items in bought.items():
        recommended = {
            i for genre in genres for i in recommender.recommend(user, 100, categories=genre)["items"]
        }
        assert recommended == SHOP["items"].keys() - blocked - items
        assert len(recommender.recommend(user)["items"]) == SHOP["settings"]["rules.list_length"]
    ranker = recommender._runner.ranker
    assert all(ranker.service.get_title(item) == fields["title"] for item, fields in SHOP["items"].items())
    assert recommender._runner.clusterer.metadata.idle_days == SHOP["settings"]["rules.idle_days"]


def test_attributes_aliases_and_event_ids_are_preserved(model_path):
    recommender = Recommender.load(model_path)
    ranker = recommender._runner.ranker
    attributes = ranker.model.stack.members.by_name["demographics"].attributes
    forgotten = {message["user"] for message in SHOP["learned"] if message["type"] == "forget"}
    for user in SHOP["users"].keys() - forgotten:
        assert attributes[ranker.model.metadata.users.rows[user], 0] == SHOP["users"][user]["age"]

    recommender.learn(**EVENTS[10])
    assert (
        recommender.summary()["skipped_by"]["duplicate"] == EXPECTED["summary"]["skipped_by"]["duplicate"] + 1
    )
    for visitor, user in ALIASES.items():
        recommender.learn(visitor, "1", EVENTS[-3]["ts"])
        recommender.forget(user)
        recommender.summary()
        assert ranker.service.get_history(visitor) == ranker.service.get_history(user) == []


@pytest.mark.parametrize(
    ("members", "feature"),
    [
        ([*MEMBERS.keys() - {"transitions"}, f"{MODULE_NAME}:TransitionsWithFeature"], "transitions.odd"),
        ([*MEMBERS, f"{MODULE_NAME}:DuplicateTransitions"], "echo.echo.log"),
    ],
    ids=["feature", "member"],
)
def test_added_feature_starts_at_zero_weight_and_is_trained(members, feature, model_path):
    recommender = Recommender.load(model_path, members)
    assert_same_lists(get_lists(recommender, USERS), get_lists(Recommender.load(model_path), USERS))
    stack = recommender._runner.ranker.model.stack
    weights = stack.stackers.linear.scorer.weights.values.ravel()[
        stack.members.feature_layout.names[2:].index(feature) :
    ]
    assert weights[0] == 0
    assert FORMAT_1.measure_later_recall("default", recommender) >= FORMAT_1.get_min_later_recall("default")
    assert weights[0] != 0


def test_removing_member_preserves_other_weights(model_path, tmp_path):
    def get_weights(recommender):
        stack = recommender._runner.ranker.model.stack
        return dict(
            zip(
                stack.members.feature_layout.names[2:],
                stack.stackers.network.scorer.hidden_layer.values.tolist(),
                strict=False,
            )
        )

    recommender = Recommender.load(model_path, MEMBERS.keys() - {"user_neighbours"})
    original = get_weights(Recommender.load(model_path))
    assert get_weights(recommender) == {
        name: row for name, row in original.items() if "user_neighbours" not in name
    }
    recommender.save(tmp_path / "smaller")
    assert get_lists(Recommender.load(tmp_path / "smaller"), USERS) == get_lists(recommender, USERS)
    assert FORMAT_1.measure_later_recall("default", recommender) >= FORMAT_1.get_min_later_recall("default")
    assert "user_neighbours" not in recommender.summary()["members"]


def test_block_with_every_part_is_decoded():
    block = codec.decode_block(FORMAT_1.read_bytes("block"))
    parts_by_type = {type(part): part for part in block.parts}
    assert (block.number, len(parts_by_type)) == (4, 15)
    for part in (
        entries.ItemUpdate("a", "Tea", ("Drinks",), False, 5000),
        entries.UserUpdate("u", {"age": 31.0, "country": "PT"}),
        entries.ForgetUser("u"),
        entries.AliasUser("u", "v"),
        entries.RulesUpdate(12, True, 30.0, 90.0, ("Adult",)),
        entries.SkippedInput("type", 3),
        parts.IdsAssigned({"u": 1, "v": 2}, ["a", "b"], 3, 3),
        parts.UsersMerged(1, 2),
        parts.ClusterStats([5], [[1, 2]]),
        parts.SummarySections({"clusters": []}),
    ):
        assert parts_by_type[type(part)] == part
    events, routed, predictions = (
        parts_by_type[entries.EventBatch],
        parts_by_type[parts.RoutedEvents],
        parts_by_type[parts.Predictions],
    )
    assert (events.user, events.type, events.weight.tolist()) == (["u", "v"], ["buy", None], [1, 3])
    assert (routed.seq, routed.events["watermark"].tolist(), routed.multiplicities.tolist()) == (
        7,
        [1001, 2001],
        [[1, 0]],
    )
    assert (
        parts_by_type[parts.UsersDeleted].users.tolist()
        == parts_by_type[parts.NodeVotes].items.tolist()
        == [1, 2]
    )
    assert [predictions.scorer_names[index] for index in np.argmax(predictions.hits, 1)] == [
        "trending_30",
        "trending_200",
    ]


def test_envelope_and_marker_are_decoded():
    envelope = log.decode_envelope(FORMAT_1.read_bytes("envelope"))
    assert (envelope.block_number, envelope.is_barrier, envelope.intake.input_offsets) == (
        4,
        True,
        {"shop.events": {0: 9}},
    )
    log.check_immutable_settings(log.resolve_resume_settings(Settings(), envelope), envelope)
    table = type("Table", (), {"items": lambda *_, **__: [(b"m", FORMAT_1.read_bytes("marker"))]})
    (marker,) = snapshots.list_manifests(table())
    assert (marker.barrier, marker.resume_offset, marker.format, marker.arrays[0].checksums) == (
        4,
        5,
        1,
        [99],
    )
