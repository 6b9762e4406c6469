"""Tests of the local broker, and of the discovery of Java and Kafka."""

import psutil
import pytest
from confluent_kafka import Consumer, Producer, TopicPartition

from ripieno.errors import UserError
from ripieno.local.broker import Broker
from ripieno.local.distribution import KafkaUnavailableError, find_jars, find_java


def install_script(directory, name, script):
    (directory / name).write_text(f"#!/bin/sh\n{script}\n")
    (directory / name).chmod(0o755)


@pytest.fixture
def empty_home(monkeypatch, tmp_path):
    """Point PATH, HOME and the cache at an empty directory, so that neither Java nor Kafka is found."""
    for name in ("PATH", "HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    for name in ("JAVA_HOME", "KAFKA_HOME"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path


def test_messages_survive_broker_kill(broker, app):
    producer = Producer({"bootstrap.servers": broker.address, "log_level": 0})
    producer.produce(app, b"kept")
    assert producer.flush(60) == 0
    broker.kill()
    assert broker.pid is None
    broker.start()
    consumer = Consumer({"bootstrap.servers": broker.address, "group.id": app})
    consumer.assign([TopicPartition(app, 0, 0)])
    assert consumer.poll(60).value() == b"kept"
    consumer.close()


def test_broker_listens_on_loopback_only(broker):
    sockets = psutil.Process(broker.pid).net_connections()
    hosts = {connection.laddr.ip for connection in sockets if connection.status == psutil.CONN_LISTEN}
    assert hosts == {"127.0.0.1"}


def test_port_or_directory_in_use_is_rejected(broker, tmp_path):
    with pytest.raises(UserError, match="--port"):
        Broker(tmp_path, int(broker.address.rpartition(":")[2])).start()
    with pytest.raises(UserError, match="Another broker is using"):
        Broker(broker.directory).start()


def test_missing_or_old_java_is_reported(empty_home):
    with pytest.raises(KafkaUnavailableError, match="Java 17 or later, and there is none"):
        find_java()
    install_script(empty_home, "java", """echo 'openjdk version "1.8.0_402"' >&2""")
    with pytest.raises(KafkaUnavailableError, match="is Java 8"):
        find_java()


def test_missing_or_failing_maven_is_reported(empty_home):
    with pytest.raises(KafkaUnavailableError, match="needs Maven"):
        find_jars()
    install_script(empty_home, "mvn", "echo '[ERROR] offline'; exit 1")
    # The second attempt checks that the first left no partial download in the cache.
    for _ in range(2):
        with pytest.raises(KafkaUnavailableError, match="could not fetch Apache Kafka: offline"):
            find_jars()


def test_kafka_home_is_used_when_set(empty_home, monkeypatch):
    monkeypatch.setenv("KAFKA_HOME", str(empty_home))
    libs = empty_home / "libs"
    libs.mkdir()
    (libs / "kafka_2.13-3.9.0.jar").touch()
    with pytest.raises(KafkaUnavailableError, match="no Apache Kafka 4"):
        find_jars()
    (libs / "kafka_2.13-4.0.1.jar").touch()
    assert find_jars() == libs
