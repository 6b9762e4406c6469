"""Custom members: loading, conformance checks, and adding or removing them on a running app."""

import json
import os
import shutil
from pathlib import Path
from typing import ClassVar

import msgspec
import numpy as np
import pytest

from ripieno import Recommender
from ripieno.checks import check_member
from ripieno.checks.logs import MIXED_EVENT_SETTINGS, generate_mixed_log
from ripieno.checks.pipeline import InMemoryPipeline, build_settings
from ripieno.errors import UserError
from ripieno.kafka.checkpoints.snapshots import SnapshotManifest
from ripieno.members import USER, Member, kernel, per_item
from ripieno.pipeline.blocks.entries import MembersUpdate
from ripieno.settings.model import MEMBERS
from tests.cli.process_helpers import run_cli
from tests.kafka.support import reference
from tests.kafka.support.deployment import FAST_SETTINGS, ROLES, Deployment

THIS_MODULE, MARGIN_MEMBER = __name__, "shop.members:Margin"


@pytest.fixture
def example_directory(tmp_path, monkeypatch):
    """Copy the example outside the repository, and make it importable and the working directory."""
    directory = shutil.copytree(Path(__file__).parents[1] / "examples/members", tmp_path / "members")
    monkeypatch.syspath_prepend(directory)
    monkeypatch.setenv("PYTHONPATH", str(directory), prepend=os.pathsep)
    monkeypatch.chdir(directory)
    return directory


class LatestItemMember(Member):
    """A valid member that proposes the last event's item. Base class of the faulty members below."""

    NAME = "latest"
    SOURCES: ClassVar = {"latest": 0.1}

    def __init__(self, settings, history):
        super().__init__(settings, history)
        self.item = self._item = 0
        self.last_users = per_item(USER)

    @kernel
    def learn(self, event, query):
        self.item = self._item = event.item

    @kernel
    def propose(self, query, proposals):
        proposals.add_one(self.source, self.item, 1.0)


class UnsavedStateMember(LatestItemMember):
    @kernel
    def propose(self, query, proposals):
        proposals.add_one(self.source, self._item, 1.0)


class MutatingReadMember(LatestItemMember):
    @kernel
    def propose(self, query, proposals):
        proposals.add_one(self.source, self.item, 1.0)
        self.item //= 2


class UserRetainingMember(LatestItemMember):
    @kernel
    def learn(self, event, query):
        self.last_users[event.item] = event.user


class OutOfBoundsMember(LatestItemMember):
    @kernel
    def learn(self, event, query):
        self.last_users[event.item + len(self.last_users)] = 0


class UncompiledMember(LatestItemMember):
    def learn(self, event, query):
        pass


class DuplicateSourceMember(LatestItemMember):
    SOURCES: ClassVar = {"transitions": 0.1}


@pytest.mark.parametrize("member", [MARGIN_MEMBER, f"{THIS_MODULE}:LatestItemMember"])
def test_valid_member_passes_checks(member, example_directory):
    check_member(member)


@pytest.mark.parametrize(
    ("member", "error", "message"),
    [
        ("UnsavedStateMember", AssertionError, "A restart changes"),
        ("MutatingReadMember", AssertionError, "Requests change the training results"),
        ("UserRetainingMember", AssertionError, "last_users retains data of a deleted user"),
        ("OutOfBoundsMember", IndexError, "out of bounds"),
        ("UncompiledMember", TypeError, "UncompiledMember.learn needs the decorator @kernel"),
    ],
)
def test_checks_detect_faulty_member(member, error, message):
    with pytest.raises(error, match=message):
        check_member(f"{THIS_MODULE}:{member}")


@pytest.mark.parametrize(
    ("members", "message"),
    [
        (["trendy"], "must be one of nodes, .*, or package.module:Class"),
        (["venv.__main__:Member"], "or package.module:Class"),
        (["no_such_shop:Margin"], "No module named 'no_such_shop'.*PYTHONPATH"),
        (["pathlib:Path"], "not a subclass"),
        (["ripieno.members:Member"], "needs a NAME"),
        (
            [f"{THIS_MODULE}:LatestItemMember", f"{THIS_MODULE}:UnsavedStateMember"],
            "two members have the NAME latest",
        ),
        (
            ["transitions", f"{THIS_MODULE}:DuplicateSourceMember"],
            "two sources or scores have the name transitions",
        ),
    ],
)
def test_invalid_member_raises_user_error(members, message):
    with pytest.raises(UserError, match=message):
        Recommender(settings={"model.members": members})


def test_member_updates_apply_at_log_position_across_restarts(example_directory):
    log = generate_mixed_log()
    initial_members = ("nodes", "transitions")
    extended_members = (*MEMBERS, MARGIN_MEMBER)
    log = [
        MembersUpdate(initial_members),
        *log[:500],
        MembersUpdate(extended_members),
        *log[500:900],
        MembersUpdate(initial_members),
        *log[900:],
    ]
    uninterrupted = InMemoryPipeline(
        build_settings(model={"members": initial_members, "nodes": 1}, events=MIXED_EVENT_SETTINGS), log
    )
    restarted = InMemoryPipeline(
        build_settings(model={"members": extended_members, "nodes": 1}, events=MIXED_EVENT_SETTINGS)
    )
    for start in range(0, len(log), 251):
        restarted.feed_entries(log[start : start + 251]).restart()
        if start == 502:
            stack = restarted.ranker.model.stack
            catalog_items = list(restarted.ranker.model.metadata.categories_by_item)
            assert np.all(stack.members.by_name["margin"].margins[catalog_items] == 0.25)
            assert stack.members.by_name["content"].inverse_norms[catalog_items].all()
            assert stack.members.by_name["margin"].earners.weights.any()
    assert restarted.get_results() == uninterrupted.get_results()


def test_example_member_runs_in_evaluate(example_directory):
    result = run_cli("evaluate", "synthetic", "--limit", "3000", "--config", "margin.toml", "--json")
    assert json.loads(result.stdout)["members"]["earned"] > 0.05


def test_example_member_is_added_and_removed_on_kafka(example_directory, broker, app, tmp_path):
    with Deployment(
        broker.address, app, tmp_path, FAST_SETTINGS | {"kafka.checkpoint_events": 10**6}
    ) as deployment:
        values = reference.load_synthetic_shop(deployment, 3000)
        deployment.send_messages(values[:1000])
        deployment.start_workers()
        assert "earned" not in deployment.wait_for_summary(950)["members"]
        deployment.wait_until_caught_up()
        deployment.stop_workers()
        # A graceful shutdown checkpoints at the last block, so no block needs to be replayed.
        (manifest_record,) = (
            record
            for record in deployment.read_topic(f"{app}.ranker-snapshots")
            if record.key().startswith(b"m")
        )
        last_block = max(row["block"] for row in deployment.monitor.get_status()["stages"])
        manifest = msgspec.msgpack.decode(manifest_record.value()[1:], type=SnapshotManifest)
        assert manifest.barrier == last_block

        for members, start in (([*MEMBERS, MARGIN_MEMBER], 1000), (list(MEMBERS), 2000)):
            for role in ROLES:
                deployment.add_worker(role, {"model.members": members})
            deployment.send_messages(values[start : start + 1000])
            summary = deployment.wait_for_summary(start + 950)
            assert ("earned" in summary["members"]) == (MARGIN_MEMBER in members)
            deployment.wait_until_caught_up()
            deployment.stop_workers()
        seqs = [json.loads(value)["seq"] for _, value in deployment.wait_for_recommendations(0) if value]
        assert seqs == list(range(deployment.wait_for_summary(0)["events"]))
