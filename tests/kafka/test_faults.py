"""Runs of the fault injection suite with one fault of each type."""

import pytest

from tests.kafka import faults
from tests.kafka.support.cluster import Cluster

FAULT_TYPE_COUNT = len(faults.FaultInjector(None, []).get_fault_types())


def assert_faults_preserve_results(brokers, app, directory):
    fault_counts, _, totals, differences = faults.run_fault_suite(
        brokers, app, directory, FAULT_TYPE_COUNT, concurrency=5
    )
    assert len(fault_counts) == FAULT_TYPE_COUNT
    assert totals["lists"] > 2000 and totals["requests"]
    assert not any(differences.values()), differences


def test_faults_preserve_results_on_one_broker(broker, app, tmp_path):
    assert_faults_preserve_results([broker], app, tmp_path)


@pytest.mark.slow
def test_faults_preserve_results_on_three_brokers(kafka_installed, app, tmp_path):
    with Cluster(tmp_path / "kafka") as cluster:
        assert_faults_preserve_results(cluster.brokers, app, tmp_path)
