"""Failover while one of three brokers stays unavailable."""

import os
import signal
import time
from contextlib import suppress

import pytest
from confluent_kafka import ElectionType, KafkaException

from ripieno.kafka.client import clients
from tests.kafka.support.cluster import Cluster
from tests.kafka.support.deployment import Deployment, make_events

pytestmark = pytest.mark.slow

KAFKA_DEFAULT_TIMEOUTS = {"broker.session.timeout.ms": 9000, "broker.heartbeat.interval.ms": 2000}


@pytest.mark.parametrize("failure_signal", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "silent"])
def test_pipeline_survives_loss_of_any_broker(kafka_installed, tmp_path, failure_signal):
    """SIGSTOP simulates a lost machine: the broker's connections stay open but never respond."""
    overrides = {"kafka.checkpoint_events": 100, "model.nodes": 2}
    with (
        Cluster(tmp_path / "kafka", KAFKA_DEFAULT_TIMEOUTS) as cluster,
        Deployment(cluster.address, "shop", tmp_path, overrides, relay=True) as deployment,
    ):
        workers, sent_count = deployment.start_workers(), 0

        def send_and_verify_blocks(block_count=3):
            nonlocal sent_count
            # Each block ends in a checkpoint, which must finish before the next.
            for _ in range(block_count):
                deployment.send_messages(make_events(100, sent_count))
                sent_count += 100
                deployment.wait_for_summary(sent_count)
            assert len(deployment.wait_for_recommendations(sent_count, 90)) == sent_count

        send_and_verify_blocks()
        for broker in cluster.brokers:
            os.kill(broker.pid, failure_signal)
            failure_time = time.monotonic()
            send_and_verify_blocks(1)
            print(f"{failure_signal.name}: the next lists came after {time.monotonic() - failure_time:.0f} s")
            send_and_verify_blocks()
            broker.kill()
            cluster.start()
            admin = clients.create_admin_client(deployment.settings)
            with suppress(KafkaException):
                admin.elect_leaders(ElectionType.PREFERRED).result()
        send_and_verify_blocks()
        assert all(worker.is_alive() for worker in workers), deployment.get_diagnostics()
        assert not any("intake is waiting" in worker.read_output() for worker in workers), (
            deployment.get_diagnostics()
        )
