"""Intake, run in a thread without downstream stages and verified through the log that it writes."""

import json
import time

import pytest
from confluent_kafka import Producer, TopicPartition

from ripieno.errors import UserError
from ripieno.kafka.client import clients
from ripieno.kafka.client.partitions import PartitionAdmin
from ripieno.kafka.intake import inputs, intake, log, logged_settings
from ripieno.kafka.worker import run_preflight_checks
from ripieno.pipeline import formats
from ripieno.pipeline.blocks import codec
from ripieno.pipeline.blocks.entries import (
    AliasUser,
    ForgetUser,
    InputEvent,
    ItemUpdate,
    MembersUpdate,
    RulesUpdate,
)
from ripieno.settings import Settings
from tests.kafka.support.deployment import make_events, wait_until
from tests.kafka.support.intake import StubStatusMonitor, read_log_parts, run_intake, wait_for_logged_items

EPOCH_MS = 1_600_000_000_000


def test_inputs_merge_by_event_time_after_items(make_deployment, app, monkeypatch):
    monkeypatch.setattr(inputs, "MAX_BUFFERED_RECORDS", 0)  # Forces partitions to be paused and resumed.
    clicks_topic, start_index = f"{app}-clicks", 3000
    mapping = {
        "topic": clicks_topic,
        "user": "user",
        "item": "item",
        "ts": "ts",
        "since": "2020-09-13T13:16:40Z",
    }
    with make_deployment({"inputs": [mapping]}) as deployment:
        deployment.create_topic(clicks_topic, 6)
        stream = [{"user": "u", "item": str(index), "ts": EPOCH_MS + index * 1000} for index in range(20_000)]
        deployment.send_messages(stream[:start_index])
        for partition in range(6):
            deployment.send_messages(stream[partition::6], clicks_topic, partition=partition)
        deployment.send_messages([{"title": "Late to arrive"}], deployment.names.items, key="0")
        with run_intake(deployment):
            assert wait_for_logged_items(deployment, len(stream)) == [event["item"] for event in stream]
        assert [type(part) for part in read_log_parts(deployment)[:3]] == [
            MembersUpdate,
            RulesUpdate,
            ItemUpdate,
        ]


def test_untimed_messages_do_not_delay_their_partition(make_deployment, app, monkeypatch):
    monkeypatch.setattr(inputs, "MAX_BUFFERED_RECORDS", 0)  # A partition then buffers 2 * MAX_ENTRIES.
    topic = f"{app}-history"
    stream = [{"user": "u", "item": str(index), "ts": EPOCH_MS + index * 1000} for index in range(900)]
    alias, untimed_event = {"user": "u", "type": "alias", "previous": "v"}, {"user": "u", "item": "untimed"}
    mixed = [alias, alias, {"user": "w", "type": "forget"}, untimed_event, untimed_event, b"{", None]
    with make_deployment({"inputs": [{"topic": topic}]}) as deployment:
        deployment.create_topic(topic, 3)
        for partition, (index, untimed) in enumerate(
            [(10, mixed * 3), (0, [alias] * 5000), (99, [alias] * 5000)]
        ):
            events = stream[partition::3]
            deployment.send_messages([*events[:index], *untimed, *events[index:]], topic, partition=partition)
        deployment.send_messages([{"user": "u", "item": "live"}] * 5)
        with run_intake(deployment):
            expected = [event["item"] for event in stream]
            expected[30:30] = ["untimed"] * 6
            assert wait_for_logged_items(deployment, len(expected) + 5) == [*expected, *["live"] * 5]


def test_invalid_records_are_dead_lettered(make_deployment, app):
    oversized_value = b"x" * 20_000_000
    invalid_values = [b"{", b"\xff\x00", None, b"[" * 100_000, b'{"user": [], "item": NaN}', oversized_value]
    make_deployment().create_topic(f"{app}.events", **{"max.message.bytes": "50000000"})
    with make_deployment() as deployment:
        deployment.send_messages(invalid_values)
        deployment.send_messages([b"{}"], key=oversized_value)
        deployment.send_messages(make_events(1))
        with run_intake(deployment):
            assert wait_for_logged_items(deployment, 1) == ["0"]
        dead_letters = deployment.read_topic(deployment.names.dead_letters)
        headers = [dict(dead_letter.headers()) for dead_letter in dead_letters]
        assert [dead_letter.value() for dead_letter in dead_letters[:5]] == invalid_values[:5]
        assert [int(record_headers["offset"]) for record_headers in headers] == list(range(7))
        assert all(
            record_headers["reason"] and record_headers["topic"] == deployment.names.events.encode()
            for record_headers in headers
        )
        assert int(headers[5]["cut_from_bytes"]) == len(oversized_value)
        wait_until(lambda: deployment.monitor.get_status()["dead_letters"]["count"] == 7, 10)


def test_mapping_receives_record_headers(make_deployment, app):
    mapping = {"topic": f"{app}-customers", "user": "before.id", "type": "op", "types": {"d": "forget"}}
    with make_deployment({"inputs": [mapping]}) as deployment:
        deployment.create_topic(mapping["topic"])
        headers = {"__debezium.newkey": '{"id":2}'}
        deployment.send_messages([{"op": "d", "before": {"id": 1}}], mapping["topic"], headers=headers)
        with run_intake(deployment):
            aliases = wait_until(
                lambda: [part for part in read_log_parts(deployment) if type(part) is AliasUser], 30
            )
        assert [(alias.user, alias.previous) for alias in aliases] == [("2", "1")]


def test_aborted_transactions_are_skipped(make_deployment, app):
    with make_deployment() as deployment:
        producer = Producer(deployment.config | {"transactional.id": app})
        producer.init_transactions()
        for event, end_transaction in zip(
            make_events(2), (producer.abort_transaction, producer.commit_transaction), strict=True
        ):
            producer.begin_transaction()
            producer.produce(deployment.names.events, json.dumps(event))
            producer.flush()
            end_transaction()
        with run_intake(deployment):
            assert wait_for_logged_items(deployment, 1) == ["1"]


def test_intake_applies_backpressure_and_commits_offsets(make_deployment, monkeypatch):
    monkeypatch.setattr(intake, "MAX_IN_FLIGHT_BLOCKS", 3)
    monitor, max_consumed_count = StubStatusMonitor(finished_block=-1), 2 * codec.MAX_ENTRIES
    with make_deployment() as deployment:
        deployment.send_messages(make_events(5000))
        with run_intake(deployment, monitor):
            wait_until(
                lambda: 5000 - max_consumed_count <= deployment.monitor.get_status()["input_lag"] < 5000, 30
            )
            assert log.read_log_end(deployment.settings)[0].block_number == 2
            monitor.finished_block = 100
            wait_for_logged_items(deployment, 5000)
        consumer = clients.create_consumer(deployment.settings, {"group.id": deployment.names.input_group})
        wait_until(
            lambda: consumer.committed([TopicPartition(deployment.names.events, 0)])[0].offset == 5000, 10
        )


def test_zombie_writer_is_fenced(make_deployment):
    with make_deployment() as deployment, run_intake(deployment):
        deployment.send_messages(make_events(10))
        wait_for_logged_items(deployment, 10)
        sender = clients.Sender(deployment.settings, {"delivery.report.only.error": False})
        zombie_writer = intake.LogWriter(deployment.settings, sender)
        deployment.send_messages(make_events(10, 10))
        wait_for_logged_items(deployment, 20)
        zombie_writer.append_block(
            [InputEvent("u", "from a zombie writer", EPOCH_MS)],
            zombie_writer.state.input_offsets,
            is_barrier=False,
        )
        sender.flush()
        deployment.send_messages(make_events(10, 20))
        assert zombie_writer.is_fenced
        assert wait_for_logged_items(deployment, 30) == [str(index) for index in range(30)]


def test_read_log_end_retries_after_concurrent_deletion(make_deployment, monkeypatch):
    with make_deployment() as deployment:
        with run_intake(deployment):
            for index in range(3):
                deployment.send_messages(make_events(1, index))
                wait_for_logged_items(deployment, index + 1)
        log_end, get_offset_range = log.read_log_end(deployment.settings), PartitionAdmin.get_offset_range
        PartitionAdmin(deployment.settings).delete_records(deployment.names.log, 0, log_end[1] - 1)
        for stale_ranges in ([range(2)], [range(1, 2)]):
            monkeypatch.setattr(
                PartitionAdmin,
                "get_offset_range",
                lambda *arguments, ranges=stale_ranges: (
                    ranges.pop() if ranges else get_offset_range(*arguments)
                ),
            )
            assert log.read_log_end(deployment.settings) == log_end


def test_app_retains_initial_model_defaults(make_deployment):
    initial_settings = {"iterations": 3, "shortlist": 2048, "votes": 64, "candidates": 128}
    with (
        make_deployment({f"model.{name}": value for name, value in initial_settings.items()}) as deployment,
        run_intake(deployment),
    ):
        deployment.send_messages(make_events(1))
        wait_for_logged_items(deployment, 1)
    run_preflight_checks(settings := make_deployment().settings)
    model = log.resolve_resume_settings(settings, log.read_log_end(settings)[0]).model
    for name, value in initial_settings.items():
        assert getattr(model, name) == value != getattr(settings.model, name)
    with pytest.raises(UserError, match=r"model.votes was 64, and is now 32"):
        run_preflight_checks(make_deployment({"model.votes": 32}).settings)


def test_rules_are_mutable_and_model_settings_immutable(make_deployment):
    for index, length in enumerate((20, 20, 5)):
        with make_deployment({"rules.list_length": length}) as deployment, run_intake(deployment):
            deployment.send_messages(make_events(1, index))
            wait_for_logged_items(deployment, index + 1)
    assert [part.list_length for part in read_log_parts(deployment) if isinstance(part, RulesUpdate)] == [
        20,
        5,
    ]
    for name, value in {"model.seed": 9, "model.nodes": 2, "rankers": 2}.items():
        with pytest.raises(UserError, match=f"{name} was .*, and is now {value}.*another --app"):
            run_preflight_checks(make_deployment({name: value}).settings)
    deployment.send_messages([b""], deployment.names.log, key=bytes([formats.BLOCKS + 1]))
    with pytest.raises(UserError, match="Upgrade Ripieno"):
        run_preflight_checks(deployment.settings)


def test_follower_app_reads_source_app_input(make_deployment, app):
    with (
        make_deployment() as source_app,
        make_deployment({"app": f"{app}-next", "kafka.follows": app}) as follower_app,
    ):
        source_app.send_messages(make_events(3))
        source_app.send_messages([{"title": "Known to both"}], source_app.names.items, key="0")
        with run_intake(follower_app):
            assert wait_for_logged_items(follower_app, 3) == ["0", "1", "2"]
        assert read_log_parts(follower_app)[2].title == "Known to both"


def test_future_timestamp_is_clamped_to_wall_clock(make_deployment):
    with make_deployment() as deployment:
        future_ms = int(time.time() * 1000) + 50 * 60_000
        deployment.send_messages(
            [{"user": "u", "item": "1"}, {"user": "u", "type": "forget"}], timestamp=future_ms
        )
        start_ms = int(time.time() * 1000)
        with run_intake(deployment):
            wait_until(lambda: isinstance(([None, *read_log_parts(deployment)])[-1], ForgetUser), 30)
        event_batch, forget = read_log_parts(deployment)[-2:]
        assert start_ms <= event_batch.ts[0] <= forget.ts <= time.time() * 1000


def test_intake_without_config_inherits_logged_settings(make_deployment, app):
    clicks_topic, source_app = f"{app}-clicks", make_deployment({"app": f"{app}-first"})
    config = {
        "rules.exclude_categories": ["Adult"],
        "events.weights": {"view": 2},
        "inputs": [
            {"topic": clicks_topic, "user": "who", "unless": {"bot": True}, "since": "2020-01-01T00:00:00"}
        ],
        "kafka.follows": source_app.settings.app,
        "model.members": ["trending"],
    }
    with source_app, make_deployment(config) as deployment:
        deployment.create_topic(clicks_topic)
        with run_intake(deployment):
            settings_parts = wait_until(lambda: read_log_parts(deployment), 30)
        source_app.send_messages([{"user": "u", "item": "1", "type": "view"}])
        deployment.send_messages([{"who": "u", "type": "forget"}], clicks_topic)
        with run_intake(make_deployment()):
            wait_until(lambda: len(read_log_parts(deployment)) == len(settings_parts) + 2, 30)
        event_batch, forget = read_log_parts(deployment)[len(settings_parts) :]
        assert (event_batch.weight.tolist(), forget.user) == ([2], "u")

        deployment.send_messages([{"who": "u", "item": "no longer read"}], clicks_topic)
        deployment.send_messages(make_events(1))
        with run_intake(make_deployment({"inputs": [], "rules.exclude_categories": []})):
            assert wait_for_logged_items(deployment, 2) == ["1", "0"]
        assert [
            part.exclude_categories for part in read_log_parts(deployment) if isinstance(part, RulesUpdate)
        ] == [("Adult",), ()]


def test_format_1_log_retains_rules_and_requires_inputs():
    state = log.IntakeState(0, {}, {"ripieno.events": {0: 1}, "orders": {0: 1}}, rules={"list_length": 5})
    with pytest.raises(UserError, match="has been reading orders"):
        logged_settings.merge_settings(Settings(), state)
    assert logged_settings.merge_settings(Settings(inputs=[]), state)[0].rules.list_length == 5


def test_format_1_log_retains_members():
    state = log.IntakeState(0, {"model.members": ["nodes", "trending"]}, rules={"list_length": 5})
    assert logged_settings.merge_settings(Settings(), state)[0].model.members == ("nodes", "trending")


def test_intake_exits_on_heartbeat_timeout(make_deployment, monkeypatch):
    monkeypatch.setattr(intake, "STALL_TIMEOUT_SECONDS", 3)
    stale_monitor = StubStatusMonitor(heartbeat_age=60)
    with (
        make_deployment() as deployment,
        run_intake(deployment, stale_monitor) as intake_future,
        pytest.raises(clients.RestartRequiredError),
    ):
        intake_future.result(30)


def test_missing_input_topic_is_reported(make_deployment):
    deployment = make_deployment({"inputs": [{"topic": "mistyped", "user": "user", "item": "item"}]})
    with (
        deployment,
        run_intake(deployment) as intake_future,
        pytest.raises(UserError, match="mistyped does not exist"),
    ):
        intake_future.result(30)
