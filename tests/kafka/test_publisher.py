"""Transactional publishing: fencing, batching, retries and message size limits."""

import json
import time

import msgspec
import pytest
from confluent_kafka import KafkaError, KafkaException

from ripieno.kafka.client import clients
from ripieno.kafka.stage import metrics, publisher
from ripieno.kafka.stage.publisher import Publisher
from ripieno.pipeline import topology
from ripieno.pipeline.serving.responses import build_response
from ripieno.settings.model import MAX_NODES
from ripieno.settings.rules import MAX_LIST_LENGTH
from ripieno_common.protocol import limits
from ripieno_common.protocol.cluster import make_timeout_error
from tests.kafka.support.deployment import Deployment


def test_replay_and_zombie_publisher_cannot_overwrite_tombstone(broker, app, tmp_path):
    with Deployment(broker.address, app, tmp_path) as deployment:
        ranker_role = next(
            role for role in topology.build_roles(deployment.settings) if role.name == "ranker"
        )
        block_messages = [[(b"ann", b"first")], [(b"ann", b"second")], [(b"ann", None)]]

        zombie_publisher = Publisher(deployment.settings, ranker_role, 0)
        zombie_publisher.publish_block(0, block_messages[0])
        zombie_publisher.flush()
        for _ in ("takes over", "replays from the start"):
            successor = Publisher(deployment.settings, ranker_role, 0)
            for block, messages in enumerate(block_messages):
                successor.publish_block(block, messages)
            successor.flush()
        zombie_publisher.publish_block(1, block_messages[1])
        with pytest.raises(KafkaException, match=r"(?i)fenced"):
            zombie_publisher.flush()

        records = deployment.read_topic(deployment.names.recommendations, "read_uncommitted")
        assert [record.value() for record in records] == [b"first", b"second", None]


def test_lagging_blocks_share_transaction(broker, app, tmp_path, monkeypatch):
    monkeypatch.setattr(publisher, "_BATCH_LINGER_SECONDS", 60)
    with Deployment(broker.address, app, tmp_path) as deployment:
        ranker_role = next(
            role for role in topology.build_roles(deployment.settings) if role.name == "ranker"
        )
        ranker_publisher = Publisher(deployment.settings, ranker_role, 0)
        for block, is_lagging in enumerate([True, True, False, False]):
            ranker_publisher.publish_block(block, [(b"ann", b"list")], is_lagging=is_lagging)
            ranker_publisher.flush() if not is_lagging else time.sleep(0.1)
        # Each commit marker occupies one offset.
        assert [record.offset() for record in deployment.read_topic(deployment.names.recommendations)] == [
            0,
            1,
            2,
            4,
        ]


def test_largest_list_and_summary_fit_message_limit(make_deployment):
    name = "\x01" * limits.MAX_NAME_LENGTH  # JSON escapes each of these characters as six bytes.
    largest_response = build_response(
        name, [name] * MAX_LIST_LENGTH, [0.123456] * MAX_LIST_LENGTH, 2**62, 2**62
    )
    summary = {"events": 7, "clusters": [{"item": name}] * 5 * MAX_NODES, "members": {"trending": 0.5}}
    with make_deployment() as deployment:
        names, sender = deployment.names, clients.Sender(deployment.settings)
        for _ in range(8):
            sender.send(names.recommendations, name.encode(), msgspec.json.encode(largest_response))
        sender.send(names.metrics, None, metrics.encode_summary(summary))
        sender.flush()
        assert len(deployment.read_topic(names.recommendations)) == 8
        assert [json.loads(record.value()) for record in deployment.read_topic(names.metrics)] == [
            summary | {"clusters": []}
        ]


@pytest.mark.parametrize("is_committed", [False, True])
def test_commit_timeout_is_resolved_by_new_producer(make_deployment, monkeypatch, is_committed):
    with make_deployment() as deployment:
        ranker_publisher = Publisher(deployment.settings, topology.build_roles(deployment.settings)[2], 0)

        def call_with_timeout_error(call, *arguments):
            if arguments or is_committed:
                call(*arguments)
            if not arguments:
                monkeypatch.undo()
                raise make_timeout_error("no answer")

        monkeypatch.setattr(ranker_publisher, "_retry_transaction_call", call_with_timeout_error)
        for block, value in enumerate((b"first", b"second")):
            ranker_publisher.publish_block(block, [(b"ann", value)])
            ranker_publisher.flush()
        assert deployment.wait_for_recommendations(2) == [(b"ann", b"first"), (b"ann", b"second")]


def test_transaction_calls_share_retry_budget(make_deployment):
    with make_deployment() as deployment:
        ranker_publisher = Publisher(deployment.settings, topology.build_roles(deployment.settings)[2], 0)
        failures = []

        class TimeoutProducer:
            def __getattr__(self, name, producer=ranker_publisher._sender.producer):
                def call_with_timeout_error(*arguments):
                    if name == "commit_transaction" or len(failures) < 3:
                        failures.append(name)
                        raise KafkaException(KafkaError(KafkaError._TIMED_OUT, retriable=True))
                    getattr(producer, name)(*arguments)

                should_time_out = name in ("send_offsets_to_transaction", "commit_transaction")
                return call_with_timeout_error if should_time_out else getattr(producer, name)

        ranker_publisher._sender.producer = TimeoutProducer()
        ranker_publisher.publish_block(0, [(b"ann", b"list")])
        ranker_publisher.flush()
        assert failures == ["send_offsets_to_transaction"] * 3 + ["commit_transaction"] * 2
        assert deployment.wait_for_recommendations(1) == [(b"ann", b"list")]
