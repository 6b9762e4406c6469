"""Mapped inputs in Avro, Protobuf and JSON Schema, as Confluent's serializers write them."""

import json
import signal
import subprocess
import sys
from datetime import UTC, datetime

import pytest
from confluent_kafka.schema_registry import (
    Schema,
    SchemaReference,
    SchemaRegistryClient,
    topic_subject_name_strategy,
)
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.json_schema import JSONSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from google.protobuf import descriptor_pb2, message_factory

from ripieno.kafka.client.clients import RegistryUnavailableError
from ripieno.kafka.intake import logged_settings
from ripieno.kafka.intake.log import IntakeState
from ripieno.kafka.registry import protobuf
from ripieno.kafka.registry.registry import SchemaRegistry
from ripieno.local.processes import find_free_port
from ripieno.pipeline.blocks.entries import EventBatch, ItemUpdate
from ripieno.pipeline.input.fields import InvalidMessageError
from ripieno.settings import Settings
from ripieno.settings.kafka import KafkaSettings
from tests.kafka.support.intake import read_log_parts, run_intake, wait_for_logged_items
from tests.kafka.support.registry import run_registry

ORDER_TIME = datetime(2024, 3, 1, 12, tzinfo=UTC)
TOPIC_NAME_STRATEGY = {"subject.name.strategy": topic_subject_name_strategy}
MAPPING = {"topic": "", "user": "customer", "item": "lines[].sku", "ts": "at", "type": "kind"}
LINE_PROTO = 'syntax = "proto3"; package shop; message Line { string sku = 1; bool gift = 2; }'
ORDER_PROTO = """syntax = "proto3"; package shop;
import "shop/line.proto"; import "google/protobuf/timestamp.proto";
message Other { int32 number = 1; }
message Shop {
  message Order {
    enum Kind { VIEW = 0; PURCHASE = 1; }
    int64 customer = 1; repeated Line lines = 2; google.protobuf.Timestamp at = 3; Kind kind = 4;
  }
}"""
ORDER_MESSAGE_INDEXES = bytes([4, 2, 0])
"""Zigzag-encoded message indexes of `Shop.Order`: the count 2, then 1 and 0."""


@pytest.fixture(scope="module")
def order_class(tmp_path_factory):
    """Return the Protobuf message class for `Shop.Order`, as a producer would generate it."""
    directory = tmp_path_factory.mktemp("protos")
    (directory / "shop").mkdir()
    (directory / "shop" / "line.proto").write_text(LINE_PROTO)
    (directory / "order.proto").write_text(ORDER_PROTO)
    options = ["-I.", "--descriptor_set_out=out", "--include_imports", "order.proto"]
    subprocess.run([sys.executable, "-m", "grpc_tools.protoc", *options], cwd=directory, check=True)
    files = descriptor_pb2.FileDescriptorSet.FromString((directory / "out").read_bytes()).file
    return message_factory.GetMessages(files)["shop.Shop"].Order


def test_protobuf_fills_enum_and_bool_defaults_but_not_numbers(order_class):
    decode = protobuf.create_decoder(ORDER_PROTO, {"shop/line.proto": LINE_PROTO})
    data = order_class(lines=[{"sku": "a"}], at=ORDER_TIME).SerializeToString()
    assert decode(ORDER_MESSAGE_INDEXES + data) == {
        "lines": [{"sku": "a", "gift": False}],
        "at": "2024-03-01T12:00:00Z",
        "kind": "VIEW",
    }
    assert decode(b"\0\x08\x07") == {"number": 7}


def test_protobuf_resolves_built_in_imports_and_rejects_path_traversal():
    names = "confluent/meta", "confluent/type/decimal", "google/type/money"
    imports = "".join(f'import "{name}.proto";' for name in names)
    decode = protobuf.create_decoder(
        f'syntax = "proto3"; {imports} message A {{ google.type.Money price = 1; }}', {}
    )
    assert decode(b"\0\x0a\x02\x10\x05") == {"price": {"units": "5"}}
    with pytest.raises(ValueError, match="outside the source directory"):
        protobuf.create_decoder(ORDER_PROTO, {"../line.proto": LINE_PROTO})


def test_killed_protoc_raises_os_error(monkeypatch):
    monkeypatch.setattr(subprocess, "run", lambda command, **_: subprocess.CompletedProcess(command, -9))
    with pytest.raises(OSError, match="signal 9"):
        protobuf.create_decoder(LINE_PROTO, {})


def test_registry_outage_affects_only_schema_encoded_messages():
    registry = SchemaRegistry(
        KafkaSettings(
            registry_url=f"http://127.0.0.1:{find_free_port()}",
            registry_username="u",
            registry_password="hunter2",
        )
    )
    assert [registry.to_json(value) for value in (None, b"{}")] == [None, b"{}"]
    with pytest.raises(InvalidMessageError, match="has no valid schema id"):
        registry.to_json(b"\0\0")
    with pytest.raises(RegistryUnavailableError) as exc_info:
        registry.to_json(b"\0\0\0\0\1{}")
    assert "hunter2" not in str(exc_info.value)


def test_intake_without_config_inherits_registry_url():
    url = "https://registry.invalid"
    logged_values = logged_settings.get_explicit_settings(Settings(kafka={"registry_url": url}))
    merged, _ = logged_settings.merge_settings(Settings(), IntakeState(0, {}, settings=logged_values))
    assert merged.kafka.registry_url == url


@pytest.mark.slow
def test_all_formats_are_decoded_without_loss_during_registry_outage(
    make_deployment, app, tmp_path, order_class
):
    with run_registry(tmp_path) as (url, process):
        client, topic = SchemaRegistryClient({"url": url}), f"{app}-orders"
        line_schema = {"type": "record", "name": "Line", "fields": [{"name": "sku", "type": "string"}]}
        fields = {
            "customer": ["null", "long"],
            "lines": {"type": "array", "items": "Line"},
            "at": {"type": "long", "logicalType": "timestamp-millis"},
            "kind": {"type": "enum", "name": "Kind", "symbols": ["VIEW", "PURCHASE"]},
        }
        order_schema = {
            "type": "record",
            "name": "Order",
            "fields": [{"name": field_name, "type": field_type} for field_name, field_type in fields.items()],
        }
        client.register_schema("avro-line", Schema(json.dumps(line_schema), "AVRO"))
        avro_serializer = AvroSerializer(
            client,
            Schema(json.dumps(order_schema), "AVRO", [SchemaReference("Line", "avro-line", 1)]),
            conf=TOPIC_NAME_STRATEGY,
        )
        json_schema = {
            "$schema": "http://json-schema.org/draft-07/schema#",
            "title": "Order",
            "type": "object",
        }
        json_serializer = JSONSerializer(json.dumps(json_schema), client, conf=TOPIC_NAME_STRATEGY)
        client.register_schema("proto-line", Schema(LINE_PROTO, "PROTOBUF"))
        proto_id = client.register_schema(
            "proto-order",
            Schema(ORDER_PROTO, "PROTOBUF", [SchemaReference("shop/line.proto", "proto-line", 1)]),
        )

        def make_order(sku, timestamp=ORDER_TIME):
            return {"customer": 42, "lines": [{"sku": sku}], "at": timestamp, "kind": "VIEW"}

        avro_value = avro_serializer(make_order("avro"), SerializationContext("avro", MessageField.VALUE))
        json_value = json_serializer(
            make_order("json", ORDER_TIME.isoformat()), SerializationContext("json", MessageField.VALUE)
        )
        protobuf_value = (
            b"\0"
            + proto_id.to_bytes(4)
            + ORDER_MESSAGE_INDEXES
            + order_class(**make_order("proto")).SerializeToString()
        )

        inputs = [MAPPING | {"topic": topic}]
        with make_deployment({"kafka.registry_url": url, "inputs": inputs}) as deployment:
            deployment.create_topic(topic)
            plain_value = make_order("plain", ORDER_TIME.isoformat())
            deployment.send_messages(
                [avro_value, avro_value[:7], b"\0\0\0\x77\x77", json_value, plain_value], topic
            )
            with run_intake(deployment):
                assert wait_for_logged_items(deployment, 3) == ["avro", "json", "plain"]
                process.send_signal(signal.SIGSTOP)
                deployment.send_messages([avro_value, protobuf_value, plain_value], topic)
                deployment.wait_until(
                    lambda: deployment.monitor.get_status()["stages"][0]["state"] == "stalled"
                )
                assert "proto" not in wait_for_logged_items(deployment, 3)
                process.send_signal(signal.SIGCONT)
                assert wait_for_logged_items(deployment, 6)[3:] == ["avro", "proto", "plain"]
            parts = [part for part in read_log_parts(deployment) if isinstance(part, EventBatch)]
            actual = {
                row for part in parts for row in zip(part.user, part.type, part.ts.tolist(), strict=True)
            }
            assert actual == {("42", "VIEW", ORDER_TIME.timestamp() * 1000)}
            reasons = [
                dict(dead_letter.headers())["reason"].decode()
                for dead_letter in deployment.read_topic(deployment.names.dead_letters)
            ]
            assert reasons == [
                f"the message does not match schema {int.from_bytes(avro_value[1:5])}",
                "the registry has no schema 30583",
            ]

        products_topic = f"{app}-products"
        key_serializer = AvroSerializer(client, json.dumps(line_schema), conf=TOPIC_NAME_STRATEGY)
        with make_deployment(
            {"kafka.registry_url": url, "inputs": [{"topic": products_topic, "kind": "items", "item": "sku"}]}
        ) as deployment:
            deployment.create_topic(products_topic)
            deployment.send_messages(
                [None],
                products_topic,
                key=key_serializer({"sku": "tent"}, SerializationContext("sku", MessageField.KEY)),
            )
            with run_intake(deployment):
                deployment.wait_until(
                    lambda: (
                        ItemUpdate("tent", available=False)
                        in [part for part in read_log_parts(deployment) if isinstance(part, ItemUpdate)]
                    )
                )

        with pytest.raises(RegistryUnavailableError, match="returned HTTP 404"):
            SchemaRegistry(KafkaSettings(registry_url=f"{url}/mistyped")).to_json(avro_value)
