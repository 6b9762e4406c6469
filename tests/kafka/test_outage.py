"""Client behaviour across broker restarts and invalid broker responses."""

from concurrent.futures import Future

from confluent_kafka import OFFSET_INVALID
from confluent_kafka.admin import AdminClient, ListOffsetsResultInfo

from ripieno.kafka.client.partitions import PartitionAdmin
from ripieno.kafka.stage.publisher import Publisher
from ripieno.pipeline import topology
from tests.kafka.support.deployment import Deployment, make_events, wait_until


def test_admin_and_publisher_survive_broker_restart(broker, app, tmp_path):
    with Deployment(broker.address, app, tmp_path) as deployment:
        partition_admin, topic = PartitionAdmin(deployment.settings), deployment.names.events
        deployment.send_messages(make_events(5))
        assert partition_admin.get_offset_range(topic) == range(5)
        publisher = Publisher(deployment.settings, topology.build_roles(deployment.settings)[2], 0)
        publisher.publish_block(0, [(b"ann", b"before")])
        publisher.flush()
        broker.restart()
        publisher.publish_block(1, [(b"ann", b"after")])
        wait_until(lambda: publisher.last_published_block == 1, 30)
        assert partition_admin.get_offset_range(topic) == range(5)
        partition_admin.delete_records(topic, 0, 2)
        assert partition_admin.get_offset_range(topic) == range(2, 5)


def test_invalid_offset_response_is_retried(broker, app, tmp_path, monkeypatch):
    with Deployment(broker.address, app, tmp_path) as deployment:
        deployment.send_messages(make_events(5))
        partition_admin, partition_key = PartitionAdmin(deployment.settings), (deployment.names.events, 0)
        list_offsets, invalid_response = AdminClient.list_offsets, Future()
        invalid_response.set_result(ListOffsetsResultInfo(OFFSET_INVALID, -1, -1))

        def return_invalid_offset_once(_, offset_specs, **__):
            monkeypatch.setattr(AdminClient, "list_offsets", list_offsets)
            return dict.fromkeys(offset_specs, invalid_response)

        monkeypatch.setattr(AdminClient, "list_offsets", return_invalid_offset_once)
        assert partition_admin.get_end_offsets([partition_key]) == {partition_key: 5}
