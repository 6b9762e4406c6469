"""Derivation of instance states from heartbeats."""

import pytest

from ripieno.kafka.health.heartbeats import Heartbeat
from ripieno.kafka.health.status_monitor import (
    HEARTBEAT_TIMEOUT_SECONDS,
    STALLED_THRESHOLD_SECONDS,
    HeartbeatTracker,
)
from ripieno.pipeline import topology
from ripieno.pipeline.serving.status import build_status
from ripieno.settings import Settings

LAST_BLOCKS = {"intake": [9], "clusterer": [9], "nodes": [9, 5], "ranker": [5], "evaluator": [5]}


@pytest.fixture
def tracker():
    return HeartbeatTracker(topology.build_roles(Settings()))


def record_heartbeats(tracker, timestamp, exclude=None):
    for role, blocks in LAST_BLOCKS.items():
        for instance, block in enumerate(blocks):
            if (role, instance) != exclude:
                tracker.record_heartbeat(Heartbeat(role, instance, len(blocks), block, "running"), timestamp)


def get_states(tracker, now):
    return [row["state"] for row in tracker.get_stage_statuses(now)]


def test_heartbeat_timeout_marks_node_down_and_downstream_waiting(tracker):
    record_heartbeats(tracker, 100)
    assert set(get_states(tracker, 100)) == {"running"}
    record_heartbeats(tracker, now := 101 + HEARTBEAT_TIMEOUT_SECONDS, exclude=("nodes", 1))
    assert get_states(tracker, now) == ["running", "running", "running", "down", "waiting", "waiting"]
    assert [row["lag"] for row in tracker.get_stage_statuses(now)] == [0, 0, 0, 4, 4, 4]


@pytest.mark.parametrize(
    ("down_instance", "expected_stuck"), [(None, None), (("nodes", 1), "nodes 1"), (("ranker", 0), "ranker")]
)
def test_stuck_stage_has_index_only_with_multiple_instances(tracker, down_instance, expected_stuck):
    record_heartbeats(tracker, 100)
    record_heartbeats(tracker, now := 101 + HEARTBEAT_TIMEOUT_SECONDS, exclude=down_instance)
    assert build_status(None, 0.0, 0, tracker.get_stage_statuses(now))["stuck"] == expected_stuck


def test_node_with_heartbeats_but_no_progress_is_stalled(tracker):
    record_heartbeats(tracker, 100)
    record_heartbeats(tracker, now := 101 + STALLED_THRESHOLD_SECONDS)
    assert get_states(tracker, now) == ["running", "running", "running", "stalled", "waiting", "waiting"]
