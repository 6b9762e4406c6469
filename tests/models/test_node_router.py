"""Routing of events to nodes, tested through the clusterer stage."""

import json

import numpy as np
import pytest

from ripieno.checks.logs import START_MS, generate_clustered_log
from ripieno.checks.pipeline import InMemoryPipeline, build_settings
from ripieno.errors import UserError
from ripieno.pipeline.blocks.codec import Block
from ripieno.pipeline.blocks.entries import AliasUser, ForgetUser, InputEvent
from ripieno.pipeline.blocks.packing import pack_entries
from ripieno.pipeline.blocks.parts import RoutedEvents
from ripieno.pipeline.stages.clusterer import Clusterer


def route_log(log, preset, **model_settings):
    """Route `log`, and return the multiplicities and voters by event, and each user's last message."""
    settings = build_settings(preset, model=model_settings)
    output = Clusterer(settings).step([Block(0, pack_entries(log, settings.events))])
    routed_parts = [part for part in output.block.parts if isinstance(part, RoutedEvents)]
    multiplicities, voters = (
        np.hstack([getattr(part, name) for part in routed_parts]).T for name in ("multiplicities", "voters")
    )
    last_messages = {key.decode(): value and json.loads(value) for key, value in output.messages}
    return multiplicities, voters, last_messages


def write_memberships_file(directory, **memberships):
    path = directory / "memberships.jsonl"
    path.write_text(
        "\n".join(json.dumps({"user": user, "memberships": row}) for user, row in memberships.items())
    )
    return path


def test_instance_bagging_samples_per_event_and_all_nodes_vote():
    multiplicities, voters, _ = route_log(generate_clustered_log(2000, user_count=1), "instance-bagging")
    assert (multiplicities.mean(), multiplicities.var()) == pytest.approx((1, 1), abs=0.05)
    assert voters.all()


def test_user_bagging_samples_once_per_user():
    log = [InputEvent(f"u{user}", item, START_MS) for item in "ab" for user in range(1000)]
    multiplicities, voters, _ = route_log(log, "user-bagging")
    assert (multiplicities[:1000] == multiplicities[1000:]).all() and (multiplicities == voters).all()
    assert multiplicities.mean() == pytest.approx(0.632, abs=0.02)
    assert route_log(log, "user-bagging", nodes=2)[1].any(axis=1).all()


@pytest.mark.parametrize(
    ("nodes", "overlap", "expected_count"), [(8, 0.5, 4), (8, 0.7, 6), (4, 0.01, 1), (64, 1, 64)]
)
def test_event_is_routed_to_previously_assigned_top_nodes(nodes, overlap, expected_count):
    log = [InputEvent("user", f"i{index}", START_MS + index) for index in range(200)]
    multiplicities, voters, _ = route_log(log, "default", nodes=nodes, overlap=overlap)
    assert set(multiplicities.sum(axis=1)) == {expected_count}
    assert (multiplicities[1:] == voters[:-1]).all()


@pytest.mark.parametrize(
    ("rule", "overlap", "expected_nodes"),
    [("top", 0.25, [2]), ("top", 0.5, [0, 2]), ("uniform", 1, [2]), ("uniform", 0.5, [0, 2, 3])],
)
def test_overlap_rules_with_precomputed_memberships(tmp_path, rule, overlap, expected_nodes):
    path = write_memberships_file(tmp_path, u0=[0.2, 0.05, 0.6, 0.15])
    model = {"memberships": path, "overlap_rule": rule, "overlap": overlap}
    multiplicities, _, last_messages = route_log(
        generate_clustered_log(50, user_count=1), "cluster-bagging", **model
    )
    assert last_messages == {
        "u0": {"user": "u0", "memberships": [0.2, 0.05, 0.6, 0.15], "nodes": expected_nodes, "seq": 0}
    }
    assert multiplicities.sum(axis=0).tolist() == [50 * (node in expected_nodes) for node in range(4)]


def test_missing_memberships_fall_back_to_user_bagging(tmp_path):
    path, log = write_memberships_file(tmp_path, other=[1, 0, 0, 0], u1=None), generate_clustered_log(200)
    assert (
        route_log(log, "cluster-bagging", memberships=path)[2] == route_log(log, "user-bagging", nodes=4)[2]
    )


def test_precomputed_memberships_are_flagged_and_deleted_with_user(tmp_path):
    path = write_memberships_file(tmp_path, secret=[1, 0], u0=[0, 1])
    pipeline = InMemoryPipeline(
        build_settings("cluster-bagging", model={"memberships": path}), [ForgetUser("secret")]
    )
    assert pipeline.get_summary()["hindsight"]
    assert b"secret" not in pipeline.create_snapshots()["clusterer", 0]["metadata"].tobytes()


def test_inconsistent_membership_lengths_are_rejected(tmp_path):
    path = write_memberships_file(tmp_path, a=[1, 0], b=[1, 0, 0])
    with pytest.raises(UserError, match="memberships"):
        route_log([], "cluster-bagging", memberships=path)


def test_aliased_user_inherits_visitor_nodes():
    log = [
        InputEvent("visitor", "a", START_MS),
        AliasUser("user", "visitor"),
        InputEvent("user", "b", START_MS),
    ]
    multiplicities, voters, _ = route_log(log, "default", nodes=16)
    assert (multiplicities[1] == voters[0]).all()


def test_online_nmf_recovers_synthetic_clusters():
    _, _, last_messages = route_log(
        generate_clustered_log(60_000, user_count=200), "default", nodes=4, overlap=0.25
    )
    counts = np.zeros((4, 4), int)
    for user, message in last_messages.items():
        counts[int(user[1:]) % 4, message["nodes"]] += 1
    assert sorted(counts.argmax(axis=1)) == [0, 1, 2, 3]
    assert counts.max(axis=1).sum() >= 190


def test_nmf_rescaling_preserves_memberships():
    settings = build_settings(model={"overlap": 0.25})
    reference, scaled = Clusterer(settings), Clusterer(settings)
    scaled.model.node_router.nmf.increment = 0.99e12
    for clusterer in (reference, scaled):
        clusterer.step([Block(0, pack_entries(generate_clustered_log(500), settings.events))])
    assert scaled.model.node_router.nmf.increment < 2
    np.testing.assert_allclose(
        scaled.model.node_router.memberships, reference.model.node_router.memberships, atol=0.01
    )


def test_alias_without_history_does_not_split_event_batch():
    log = generate_clustered_log(1500)
    entries = [
        entry for event in log for entry in (AliasUser(event.user, f"visit-{event.user}", START_MS), event)
    ]
    settings = build_settings("default")
    parts = Clusterer(settings).step([Block(0, pack_entries(entries, settings.events))]).block.parts
    batches = [(part.seq, len(part.events)) for part in parts if isinstance(part, RoutedEvents)]
    assert batches == [(0, 1024), (1024, 476)]
    assert (
        InMemoryPipeline(settings, entries).get_published_lists()
        == InMemoryPipeline(settings, log).get_published_lists()
    )
