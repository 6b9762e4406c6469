"""End-to-end tests of the pipeline on a real broker, with one process per role."""

import json

import pytest

from ripieno.errors import UserError
from ripieno.kafka.admin.reset import reset_app
from ripieno.kafka.client import topics
from ripieno.kafka.client.partitions import PartitionAdmin
from ripieno.kafka.health.status_monitor import StatusMonitor
from ripieno.pipeline.stages.clusterer import TICK_EVENTS
from ripieno.pipeline.warmup import compile_kernels
from ripieno_common.protocol import limits
from tests.kafka.support import reference
from tests.kafka.support.deployment import FAST_SETTINGS, ROLES, Deployment, make_events


def test_scaled_out_pipeline_matches_reference_across_restart(broker, app, tmp_path):
    """All workers restart mid-stream, after which the nodes and the ranker each have two workers."""
    overrides = FAST_SETTINGS | {"rankers": 2, "kafka.output_partitions": 3}
    with Deployment(broker.address, app, tmp_path, overrides) as deployment:
        compile_kernels(deployment.settings)
        values = reference.load_synthetic_shop(deployment, 12_000)
        deployment.send_messages(values[:8000])
        workers = deployment.start_workers()
        deployment.wait_for_summary(1)
        deployment.stop_workers()
        assert [worker.process.returncode for worker in workers] == [0] * len(ROLES), (
            deployment.get_diagnostics()
        )

        workers = deployment.start_workers([*ROLES, "nodes", "ranker"])
        deployment.wait_until(lambda: all(worker.is_ready() for worker in workers))
        # Each partition of the nodes' table remains only in the state directory of its current owner.
        state_directory = topics.get_state_directory(deployment.settings)
        deployment.wait_until(
            lambda: len(list(state_directory.glob("nodes-*/**/*.db"))) == deployment.settings.model.nodes
        )
        deployment.send_messages(values[8000:])
        list_count, differences = reference.compare_with_reference(deployment)
        assert list_count == 12_000
        assert not any(differences.values()), differences
        memberships = [record.value() for record in deployment.read_topic(deployment.names.memberships)]
        published_seqs = [json.loads(value)["seq"] for value in memberships if value]
        assert len(set(published_seqs)) == len(published_seqs) > 0

        # A worker's local state is also deleted if it exits after its partitions were reassigned.
        departing_worker, _ = deployment.get_running_workers("nodes")
        departing_worker.pause()
        deployment.wait_until(
            lambda: len(list(state_directory.glob("nodes-*/**/*.db"))) > deployment.settings.model.nodes
        )
        departing_worker.kill()
        deployment.wait_until(lambda: len(list(state_directory.glob("nodes-*/*/"))) == 1)


def test_checkpoints_delete_old_records_and_reset_deletes_derived_topics(broker, app, tmp_path):
    overrides = FAST_SETTINGS | {"kafka.checkpoint_seconds": 1}
    with Deployment(broker.address, app, tmp_path, overrides, relay=True) as deployment:
        settings, names = deployment.settings, deployment.names
        internal_topics = [
            topic.name
            for topic in topics.list_derived_topics(settings)
            if topic.name.endswith((".log", "-inbox"))
        ]
        deployment.start_workers()
        deployment.send_messages([*make_events(8000), {"user": "someone-to-forget", "item": "1"}])
        deployment.send_messages([{"user": "someone-to-forget", "type": "forget"}])
        deployment.wait_for_summary(8001)
        assert deployment.wait_for_recommendations(8002)[-1] == (b"someone-to-forget", None)

        # Without further input, checkpoints continue until the blocks that contain the user are deleted.
        deployment.wait_until(
            lambda: (
                not any(
                    b"someone" in record.value()
                    for topic in internal_topics
                    for record in deployment.read_topic(topic)
                )
            )
        )
        ranker_changelog = f"{app}.ranker-snapshots"
        deployment.wait_until(
            lambda: (
                sum(record.key().startswith(b"m") for record in deployment.read_topic(ranker_changelog)) == 2
            )
        )

        with StatusMonitor(settings) as new_monitor:
            assert new_monitor.get_status()["summary"]["events"] == 8001
        deployment.get_running_workers("nodes")[0].stop()
        deployment.wait_until(lambda: deployment.monitor.get_status()["stuck"] == "nodes 0")
        with pytest.raises(UserError, match="still running"):
            reset_app(settings)

        partition_admin, changelog = PartitionAdmin(settings), f"{app}.nodes-snapshots"
        partition_admin.delete_records(changelog, 1, partition_admin.get_offset_range(changelog, 1).stop)
        stateless_worker = deployment.add_worker("nodes", {"state_dir": str(tmp_path / "empty-state")})
        assert stateless_worker.process.wait(60) == 2
        assert "nodes 1 cannot recover" in stateless_worker.read_output()

        deployment.stop_workers()
        reset_app(settings)
        assert deployment.list_topics() == {"events", "items", "users", "replays", "erasures"}
        assert len(deployment.read_topic(names.events)) == 8002
        assert not topics.get_state_directory(settings).exists()


def test_many_nodes_with_max_length_titles_crash_no_worker(make_deployment):
    with make_deployment({"model.nodes": 48, "model.factors": 2, "rules.list_length": 1}) as deployment:
        title = json.dumps({"title": "\U0001f3b5" * limits.MAX_TEXT_LENGTH})
        for item in range(400):
            deployment.producer.produce(deployment.names.items, title, str(item))
        deployment.send_messages(
            {"user": str(index % 300), "item": str(index * 7 % 400)} for index in range(TICK_EVENTS)
        )
        workers = deployment.start_workers()
        clusters = deployment.wait_for_summary(TICK_EVENTS)["clusters"]
        titles = [item["title"] for cluster in clusters for item in cluster["items"]]
        assert len(titles) * 4 * limits.MAX_TEXT_LENGTH > 1 << 20
        assert set(titles) == {"\U0001f3b5" * 119 + "…"}
        assert all(worker.is_alive() for worker in workers)
