"""Tests for replaying a log into Kafka: idempotence, resumption, leases, pacing and errors."""

import json
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing
from dataclasses import replace
from itertools import chain
from socket import socket

import polars as pl
import pytest
from confluent_kafka import OFFSET_BEGINNING, Producer
from confluent_kafka.admin import AdminClient, ConfigResource, NewTopic

from ripieno.pipeline.blocks.entries import InputEvent
from ripieno.pipeline.input.messages import decode_event, decode_item, decode_user, iter_metadata_entries
from ripieno_common.errors import SourceError
from ripieno_producers.logs import Log, LogOptions, events_of, read_log
from ripieno_producers.sending import connection, journal
from ripieno_producers.sending.replay import replay_log
from ripieno_producers.synthetic import generate

SMALL_LOG = generate(300, 20, 30)
EVENTS_ONLY_LOG = Log(SMALL_LOG.events)


@pytest.fixture
def client_config(broker):
    return {"bootstrap.servers": broker.address}


@pytest.fixture
def admin(client_config):
    return AdminClient(client_config)


def consume_messages(client_config, topic):
    with closing(connection.ReplayConnection(client_config, "test")) as replay_connection:
        partition_count = replay_connection.describe_topic(topic)[1]
        with replay_connection.open_consumer(topic, [OFFSET_BEGINNING] * partition_count) as consumer:
            return list(chain.from_iterable(connection.iter_batches_until_eof(consumer)))


def decode_records(records, decode=decode_event):
    """Decode `records`. Side data is decoded with timestamp 0, as it is when read from a file."""
    return [
        decode(record.key(), record.value(), record.timestamp()[1] if decode is decode_event else 0)[0]
        for record in records
    ]


def consume_events(client_config, app):
    return decode_records(consume_messages(client_config, f"{app}.events"))


def to_input_events(log):
    return [InputEvent(*row, user_kind=log.user_kind) for row in log.events.drop("rating").iter_rows()]


def test_replay_sends_side_data_then_events(client_config, admin, app):
    progress_calls = []
    result = replay_log(
        SMALL_LOG, client_config, app, on_progress=lambda *counts: progress_calls.append(counts)
    )
    assert result == (300, 0, 300)
    assert (progress_calls[0], progress_calls[-1]) == ((0, 300), (300, 300))
    items, users, event_records = (
        consume_messages(client_config, f"{app}.{name}") for name in ("items", "users", "events")
    )
    assert decode_records(event_records) == to_input_events(SMALL_LOG)
    user_updates = [decode_user(record.key(), record.value(), 0)[0] for record in users]
    assert decode_records(items, decode_item) + user_updates == list(iter_metadata_entries(SMALL_LOG))
    assert [record.key().decode() for record in event_records] == SMALL_LOG.events["user"].to_list()
    assert json.loads(event_records[0].value()).keys() == {"user", "item", "ts", "type", "user_kind"}
    # Retention uses the record timestamp, so that must be the send time and not the event time.
    assert users[-1].timestamp() <= event_records[0].timestamp() > (1, SMALL_LOG.events["ts"].max())
    (config_future,) = admin.describe_configs([ConfigResource("topic", f"{app}.events")]).values()
    assert config_future.result()["retention.ms"].value == "-1"


def test_replay_is_idempotent_unless_resending(client_config, app):
    def make_limited_log(limit):
        return replace(events_of(SMALL_LOG.events, LogOptions(limit=limit)), items=SMALL_LOG.items)

    assert replay_log(make_limited_log(100), client_config, app) == (100, 0, 100)
    assert replay_log(make_limited_log(40), client_config, app) == (0, 40, 40)
    assert replay_log(SMALL_LOG, client_config, app) == (200, 100, 300)
    assert len(consume_messages(client_config, f"{app}.items")) == 30
    assert replay_log(EVENTS_ONLY_LOG, client_config, app, should_resend=True) == (300, 0, 300)
    assert consume_events(client_config, app) == to_input_events(SMALL_LOG) * 2


def test_appended_log_resumes_and_modified_log_is_rejected(client_config, app, tmp_path):
    path = tmp_path / "log.csv"
    SMALL_LOG.events[:200].write_csv(path)
    replay_log(read_log(path), client_config, app)
    with pytest.raises(SourceError, match="sent before with other options"):
        replay_log(read_log(path, LogOptions(where=(f"ts>{SMALL_LOG.events['ts'][0]}",))), client_config, app)
    with pytest.raises(SourceError, match="starts with the same event"):
        replay_log(Log(SMALL_LOG.events.gather_every(2)), client_config, app)
    SMALL_LOG.events.write_parquet(path)
    assert replay_log(read_log(path), client_config, app) == (100, 200, 300)
    assert consume_events(client_config, app) == to_input_events(SMALL_LOG)


def test_changed_side_data_and_deleted_topic_are_resent(client_config, admin, app):
    replay_log(SMALL_LOG, client_config, app)
    admin.delete_topics([f"{app}.events"])[f"{app}.events"].result()
    while f"{app}.events" in admin.list_topics().topics:
        time.sleep(0.05)
    unavailable_log = replace(SMALL_LOG, items=SMALL_LOG.items.with_columns(available=False))
    assert replay_log(unavailable_log, client_config, app) == (300, 0, 300)
    record_counts = [
        len(consume_messages(client_config, f"{app}.{name}")) for name in ("events", "items", "users")
    ]
    assert record_counts == [300, 60, 20]


SELF_KILLING_REPLAY_SCRIPT = """
import os, signal, sys
from ripieno_producers.logs import read_log
from ripieno_producers.sending.replay import replay_log
path, address, app, kill_at_count = sys.argv[1:]
def kill_process(sent_count, total_count):
    if sent_count >= int(kill_at_count):
        os.kill(os.getpid(), signal.SIGKILL)
replay_log(read_log(path), {"bootstrap.servers": address}, app, on_progress=kill_process)
"""


@pytest.mark.parametrize("partition_count", [1, 3])
def test_resume_after_sigkill_is_exactly_once(
    client_config, admin, app, tmp_path, monkeypatch, partition_count
):
    monkeypatch.setattr(journal, "LEASE_SECONDS", 0.5)
    # Every row is duplicated, so content alone cannot determine whether a message was sent.
    log = events_of(pl.concat([generate(40_000).events] * 2))
    log.events.write_parquet(path := tmp_path / "log.parquet")
    admin.create_topics([NewTopic(f"{app}.events", partition_count)])[f"{app}.events"].result()
    arguments = [path, client_config["bootstrap.servers"], app, "70000"]
    child = subprocess.run([sys.executable, "-c", SELF_KILLING_REPLAY_SCRIPT, *arguments])
    assert child.returncode == -signal.SIGKILL
    live_producer = Producer(client_config)
    live_producer.produce(f"{app}.events", b'{"user": "live", "item": "1"}', b"live")
    live_producer.flush()

    result = replay_log(log, client_config, app)
    assert 50_000 <= result.already_sent_count <= 70_000
    actual = [event for event in consume_events(client_config, app) if event.user != "live"]
    sort_key = (lambda event: 0) if partition_count == 1 else (lambda event: event.user)
    assert sorted(actual, key=sort_key) == sorted(to_input_events(log), key=sort_key)


def test_replay_without_user_kinds_is_resumed(client_config, app, monkeypatch):
    """Release 0.2.0 sent no `user_kind`."""

    def raise_interrupt(sent_count, total_count):
        if sent_count >= 20:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Log, "add_user_kinds", lambda log, events: events)
        replay_log(EVENTS_ONLY_LOG, client_config, app, rate=100, on_progress=raise_interrupt)
    assert 20 <= replay_log(EVENTS_ONLY_LOG, client_config, app).already_sent_count < 300
    assert [event.ts for event in consume_events(client_config, app)] == SMALL_LOG.events["ts"].to_list()


def test_keyboard_interrupt_releases_lease(client_config, app, monkeypatch):
    def raise_interrupt(sent_count, total_count):
        if sent_count >= 20:
            raise KeyboardInterrupt

    monkeypatch.setattr(journal, "LEASE_SECONDS", 3600)
    with pytest.raises(KeyboardInterrupt):
        replay_log(EVENTS_ONLY_LOG, client_config, app, rate=100, on_progress=raise_interrupt)
    assert 20 <= replay_log(EVENTS_ONLY_LOG, client_config, app).already_sent_count < 300
    assert consume_events(client_config, app) == to_input_events(EVENTS_ONLY_LOG)


def test_concurrent_replay_is_rejected(client_config, app):
    running, rejected = threading.Event(), threading.Event()

    def exit_when_rejected(sent_count, total_count):
        running.set()
        if rejected.is_set():
            sys.exit()

    def run_first_replay():
        with pytest.raises(SystemExit):
            replay_log(EVENTS_ONLY_LOG, client_config, app, rate=1, on_progress=exit_when_rejected)

    (thread := threading.Thread(target=run_first_replay)).start()
    try:
        assert running.wait(30)
        with pytest.raises(SourceError, match="Another replay"):
            replay_log(EVENTS_ONLY_LOG, client_config, app)
    finally:
        rejected.set()
        thread.join()
    actual = consume_events(client_config, app)
    assert actual == to_input_events(EVENTS_ONLY_LOG)[: len(actual)]


def test_replay_with_expired_lease_is_fenced(client_config, app, monkeypatch):
    monkeypatch.setattr(journal, "LEASE_SECONDS", 0.5)
    monkeypatch.setattr(journal, "LEASE_RENEWAL_SECONDS", 0.2)

    def run_competing_replay(sent_count, total_count):
        if sent_count >= 10:
            replay_log(EVENTS_ONLY_LOG, client_config, app)

    with pytest.raises(SourceError, match="Another replay"):
        replay_log(EVENTS_ONLY_LOG, client_config, app, rate=100, on_progress=run_competing_replay)
    assert replay_log(EVENTS_ONLY_LOG, client_config, app).sent_count == 0
    assert consume_events(client_config, app) == to_input_events(EVENTS_ONLY_LOG)


@pytest.mark.parametrize("pacing_options", [{"rate": 10}, {"speed": 600}])
def test_paced_events_are_not_sent_early(client_config, app, pacing_options):
    log = events_of(
        {"user": ["a"] * 6, "item": list("uvwxyz"), "ts": [1.7e9 + 60 * index for index in range(6)]}
    )
    send_times = {}
    replay_log(
        log,
        client_config,
        app,
        **pacing_options,
        on_progress=lambda sent_count, _: send_times.setdefault(sent_count, time.monotonic()),
    )
    assert all(
        send_time - send_times[0] >= (sent_count - 1) / 10 for sent_count, send_time in send_times.items()
    )
    assert consume_events(client_config, app) == to_input_events(log)


def test_replay_tolerates_broker_restart(broker, client_config, app):
    restart_thread = threading.Thread(target=lambda: (broker.kill(), broker.start()))

    def restart_midway(sent_count, total_count):
        if sent_count >= 50 and restart_thread.ident is None:
            restart_thread.start()

    try:
        replay_log(EVENTS_ONLY_LOG, client_config, app, rate=100, on_progress=restart_midway)
    finally:
        restart_thread.join()
    assert consume_events(client_config, app) == to_input_events(EVENTS_ONLY_LOG)


def test_replay_over_sasl_ssl(secure_broker, app):
    config = {
        "bootstrap.servers": secure_broker.broker.get_address("SASL_SSL"),
        "security.protocol": "SASL_SSL",
        "ssl.ca.location": secure_broker.ca_file,
        "sasl.mechanism": "SCRAM-SHA-512",
        "sasl.username": secure_broker.username,
        "sasl.password": secure_broker.password,
    }
    replay_log(EVENTS_ONLY_LOG, config, app)
    assert consume_events(config, app) == to_input_events(EVENTS_ONLY_LOG)


def test_disabled_topic_creation_reports_missing_topics(client_config, admin, app):
    with pytest.raises(SourceError, match=f"missing: {app}.events"):
        replay_log(EVENTS_ONLY_LOG, client_config, app, create_topics=False)
    assert not [name for name in admin.list_topics().topics if name.startswith(app)]


def test_topic_creation_error_includes_topic_name(client_config, app):
    with pytest.raises(SourceError, match=rf"(?i)create a topic: {app}\.events: .*replication factor"):
        replay_log(EVENTS_ONLY_LOG, client_config, app, replication_factor=3)


def test_delivery_error_is_reported(client_config, admin, app):
    topic = NewTopic(f"{app}.events", 1, config={"max.message.bytes": "20"})
    admin.create_topics([topic])[topic.topic].result()
    with pytest.raises(SourceError, match=r"(?i)stopped: .*too large"):
        replay_log(Log(EVENTS_ONLY_LOG.events[:1]), client_config, app)


def test_connection_error_includes_broker_address(monkeypatch):
    monkeypatch.setattr(connection, "CONNECT_TIMEOUT_SECONDS", 0.5)
    with socket() as non_listening_socket:
        non_listening_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{non_listening_socket.getsockname()[1]}"
        with pytest.raises(SourceError, match=f"Cannot reach Kafka at {address}"):
            replay_log(EVENTS_ONLY_LOG, {"bootstrap.servers": address}, "app")


@pytest.mark.parametrize(
    "options", [{"rate": 1, "speed": 1}, {"rate": 0}, {"rate": float("nan")}, {"speed": 2}]
)
def test_invalid_rate_or_speed_is_rejected(options):
    with pytest.raises(SourceError, match=f"--{next(iter(options))}"):
        replay_log(events_of({"user": [1], "item": [2]}), {}, "app", **options)
