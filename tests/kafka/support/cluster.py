"""A local Kafka cluster for tests."""

from concurrent.futures import ThreadPoolExecutor

from confluent_kafka import KafkaException
from confluent_kafka.admin import AdminClient

from ripieno.local.broker import Broker, generate_cluster_id
from ripieno.local.processes import find_free_port
from tests.kafka.support.deployment import wait_until

BROKER_COUNT = 3


class Cluster:
    """Three brokers on loopback, with replication factor 3. `properties` overrides their configuration."""

    def __init__(self, directory, properties={}):  # noqa: B006
        ports = {node_id: find_free_port() for node_id in range(1, BROKER_COUNT + 1)}
        cluster_id = generate_cluster_id()
        common_properties = {
            "controller.quorum.voters": ",".join(
                f"{node_id}@127.0.0.1:{port}" for node_id, port in ports.items()
            ),
            "default.replication.factor": BROKER_COUNT,
            "offsets.topic.replication.factor": BROKER_COUNT,
            "transaction.state.log.replication.factor": BROKER_COUNT,
            "min.insync.replicas": 2,
            "transaction.state.log.min.isr": 2,
            # Several partitions, so that every broker coordinates some groups and transactions.
            "offsets.topic.num.partitions": BROKER_COUNT,
            "transaction.state.log.num.partitions": BROKER_COUNT,
        } | properties
        self.brokers = [
            Broker(
                directory / str(node_id), None, (), common_properties | {"node.id": node_id}, cluster_id, port
            )
            for node_id, port in ports.items()
        ]
        self.address = ",".join(broker.address for broker in self.brokers)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        """Start the stopped brokers, and wait until all replicas are in sync.

        They start concurrently, since none becomes ready without a controller quorum.
        """
        with ThreadPoolExecutor(BROKER_COUNT) as pool:
            list(pool.map(Broker.start, [broker for broker in self.brokers if not broker.pid]))
        admin = AdminClient({"bootstrap.servers": self.address, "log_level": 0})

        def is_in_sync():
            try:
                metadata = admin.list_topics(timeout=2)
            except KafkaException:
                return False
            partitions = [
                partition for topic in metadata.topics.values() for partition in topic.partitions.values()
            ]
            return len(metadata.brokers) == BROKER_COUNT and all(
                len(partition.isrs) == len(partition.replicas) for partition in partitions
            )

        wait_until(is_in_sync, 180)

    def kill(self):
        for broker in self.brokers:
            broker.kill()
