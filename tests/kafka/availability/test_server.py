"""Availability of the read-only `server` role, and of recommendations during partial outages."""

import re
import time

import pytest

from ripieno.kafka.admin.reset import reset_app
from ripieno.kafka.client.partitions import PartitionAdmin
from ripieno.kafka.intake.intake import MAX_IN_FLIGHT_BLOCKS
from ripieno.local.broker import Broker
from ripieno.local.processes import find_free_port
from ripieno.pipeline.blocks.codec import MAX_ENTRIES
from tests.kafka.support import reference
from tests.kafka.support.deployment import ROLES, Deployment, make_events
from tests.kafka.support.load_balancer import LoadBalancer
from tests.web.http_helpers import is_listening, is_ready, send_request


def get_staleness_seconds(worker):
    metrics = send_request(worker.port, "/metrics").body
    return float(re.search(rb"^ripieno_staleness_seconds\S* (\S+)", metrics, re.M)[1])


def test_server_matches_ranker_after_replay_snapshot_or_reload(make_deployment):
    """Covers a server that replays from offset 0, one that loads a snapshot, and one that must reload."""
    with make_deployment({"kafka.checkpoint_events": 300, "model.nodes": 2}) as deployment:
        first_server, paused_server = deployment.start_workers(["server", "server"])
        deployment.wait_until(lambda: is_listening(first_server.port))
        assert [
            send_request(first_server.port, path).status for path in ("/readyz", "/recommendations/1")
        ] == [503, 503]

        values = list(reference.add_impressions(reference.load_synthetic_shop(deployment, 3000)))
        deployment.start_workers()
        deployment.wait_until(lambda: first_server.is_ready() and paused_server.is_ready())
        paused_server.pause()
        partition_admin = PartitionAdmin(deployment.settings)
        inbox = deployment.names.add_prefix("ranker-inbox")
        end_offsets = []
        for start in range(0, len(values), 500):
            deployment.send_messages(values[start : start + 500])
            deployment.wait_for_summary(start // 2 + 1)
            end_offsets.append(partition_admin.get_offset_range(inbox).stop)
        deployment.wait_until(lambda: partition_admin.get_offset_range(inbox).start > end_offsets[0])
        # The log's model settings override this one.
        late_server = deployment.add_worker("server", {"model.nodes": 9})
        paused_server.resume()
        assert send_request(paused_server.port, "/recommendations/1").status == 200
        deployment.wait_until(late_server.is_ready)
        _, differences = reference.compare_with_reference(deployment)
        assert not any(differences.values()), differences
        assert "will reload the model" in paused_server.read_output()
        assert [
            send_request(late_server.port, path).status for path in ("/", "/status", "/openapi.json")
        ] == [200] * 3

        # After SIGTERM, the server fails its readiness probe but still serves requests.
        late_server.process.terminate()
        deployment.wait_until(lambda: not late_server.is_ready())
        assert [
            send_request(late_server.port, path).status for path in ("/readyz", "/recommendations/1")
        ] == [503, 200]
        assert late_server.process.wait() == 0


def test_evaluator_outage_does_not_block_recommendations(broker, app, tmp_path):
    overrides = {"kafka.session_seconds": 3, "model.nodes": 1}
    event_count = (MAX_IN_FLIGHT_BLOCKS + 2) * MAX_ENTRIES
    with Deployment(broker.address, app, tmp_path, overrides, relay=True) as deployment:
        deployment.start_workers(ROLES[:-1])
        deployment.send_messages(make_events(event_count))
        assert len(deployment.wait_for_recommendations(event_count, 90)) == event_count
        deployment.add_worker("evaluator")
        assert deployment.wait_for_summary(event_count)["events"] == event_count


@pytest.mark.slow
def test_server_reloads_model_after_reset(make_deployment):
    with make_deployment({"model.nodes": 2}) as deployment:
        server, workers = deployment.add_worker("server"), deployment.start_workers()
        deployment.send_messages(make_events(200))
        deployment.wait_until(
            lambda: server.is_ready() and send_request(server.port, "/recommendations").json["seq"] == 199
        )
        for worker in workers:
            worker.stop()
        reset_app(deployment.settings)
        deployment.delete_topic(deployment.names.events)
        assert send_request(server.port, "/history/1").json["items"]
        deployment.wait_until(deployment.start_workers()[0].is_ready)
        deployment.send_messages([{"user": "new", "item": "a"}])
        deployment.wait_until(lambda: send_request(server.port, "/history/new").json["items"] == ["a"])
        assert not send_request(server.port, "/history/1").json["items"]
        time.sleep(6)
        deployment.wait_until(lambda: get_staleness_seconds(server) < 5)


@pytest.mark.slow
def test_no_request_fails_during_kills_and_rolling_restart(kafka_installed, tmp_path):
    with Broker(tmp_path / "kafka") as broker, Deployment(broker.address, "shop", tmp_path) as deployment:
        values = iter(reference.load_synthetic_shop(deployment, 3000))

        def send_and_verify_events():
            """Send 100 more messages, and wait until every server's `seq` has advanced."""
            seq = deployment.monitor.get_status()["summary"]["events"]
            deployment.send_messages(next(values) for _ in range(100))
            deployment.wait_for_summary(seq + 90)
            for server in deployment.get_running_workers("server"):
                deployment.wait_until(
                    lambda port=server.port: (
                        is_ready(port) and send_request(port, "/recommendations").json["seq"] > seq
                    )
                )

        def add_http_worker(role):
            return deployment.add_worker(role, {"http.address": f"127.0.0.1:{find_free_port()}"})

        workers = [add_http_worker(role) for role in (*ROLES, "server", "server")]
        deployment.send_messages(next(values) for _ in range(1000))
        deployment.wait_for_summary(900)
        send_and_verify_events()
        with LoadBalancer(deployment) as balancer:
            for index, worker in enumerate(workers[:-1]):
                worker.kill()
                workers[index] = add_http_worker(worker.role)
                send_and_verify_events()

            (ranker,), server = deployment.get_running_workers("ranker"), workers[-1]
            max_stale_server = deployment.add_worker("server", {"http.max_stale_seconds": 15})
            deployment.wait_until(max_stale_server.is_ready)
            deployment.workers.remove(max_stale_server)  # Exclude it from the load balancer.
            try:
                broker.kill()
                deployment.wait_until(
                    lambda: get_staleness_seconds(server) > 16 and get_staleness_seconds(ranker) > 16
                )
                assert is_ready(ranker.port) and send_request(ranker.port, "/recommendations/1").status == 200
                assert [
                    send_request(max_stale_server.port, path).status for path in ("/readyz", "/history/1")
                ] == [503, 503]
                broker.start()
                workers = [
                    worker if worker.is_alive() else add_http_worker(worker.role) for worker in workers
                ]
                send_and_verify_events()
                deployment.wait_until(lambda: is_ready(max_stale_server.port))
            finally:
                max_stale_server.kill()

            retry_count = balancer.counts["retried"]
            for worker in workers:
                worker.stop()
                successor = add_http_worker(worker.role)
                send_and_verify_events()
                deployment.wait_until(
                    lambda new_worker=successor: (
                        new_worker.role != "server" or new_worker.port in balancer.ready_ports
                    )
                )
        print(balancer.counts)
        assert balancer.counts["succeeded"] > 100
        assert (balancer.counts["failed"], balancer.counts["retried"]) == (0, retry_count)
        _, differences = reference.compare_with_reference(deployment)
        assert not any(differences.values()), differences
