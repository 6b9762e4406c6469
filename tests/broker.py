"""Kafka broker fixtures, and the hooks that turn skips into failures in CI."""

import os
import subprocess
import uuid
from typing import NamedTuple

import pytest
from confluent_kafka import admin

from ripieno.local.broker import Broker
from ripieno.local.distribution import KafkaUnavailableError, find_jars, find_java


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_skips_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_skips_in_ci((yield))


def _fail_skips_in_ci(report):
    if report.skipped and os.environ.get("CI", "").lower() in ("true", "1"):
        report.outcome = "failed"
        report.longrepr = f"In CI nothing may be skipped: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def kafka_installed():
    """Skip the test unless Java and the Kafka jars are available."""
    try:
        find_java()
        find_jars()
    except KafkaUnavailableError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def broker(kafka_installed, tmp_path_factory):
    """The broker shared by all tests. A test that kills it must restart it."""
    shared_broker = Broker(tmp_path_factory.mktemp("kafka"))
    shared_broker.start()
    yield shared_broker
    shared_broker.kill()


@pytest.fixture
def app():
    """A unique app name."""
    return f"test-{uuid.uuid4().hex[:12]}"


class SecureBrokerInfo(NamedTuple):
    """A broker with TLS and SASL listeners, and the credentials for it."""

    broker: Broker
    ca_file: str
    username: str = "shop"
    password: str = "correct-horse-battery"


@pytest.fixture(scope="session")
def secure_broker(kafka_installed, tmp_path_factory):
    """A broker with SSL, SASL_SSL and SASL_PLAINTEXT listeners, and PLAIN, SCRAM-SHA-256 and -512."""
    directory = tmp_path_factory.mktemp("secure-kafka")
    openssl_command = (
        "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out ca.pem -subj /CN=localhost"
    )
    san_arguments = ["-addext", "subjectAltName=IP:127.0.0.1,DNS:localhost"]
    subprocess.run([*openssl_command.split(), *san_arguments], cwd=directory, check=True, capture_output=True)
    (directory / "server.pem").write_text(
        (directory / "key.pem").read_text() + (directory / "ca.pem").read_text()
    )

    username, password = SecureBrokerInfo._field_defaults.values()
    properties = {
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": "server.pem",
        "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512",
    }
    security_package = "org.apache.kafka.common.security"
    plain = f'{security_package}.plain.PlainLoginModule required user_{username}="{password}";'
    scram = f"{security_package}.scram.ScramLoginModule required;"
    jaas_configs = {"plain": plain, "scram-sha-256": scram, "scram-sha-512": scram}
    for listener in ("sasl_ssl", "sasl_plaintext"):
        for mechanism, jaas_config in jaas_configs.items():
            properties[f"listener.name.{listener}.{mechanism}.sasl.jaas.config"] = jaas_config

    tls_broker = Broker(directory, protocols=("SSL", "SASL_SSL", "SASL_PLAINTEXT"), properties=properties)
    tls_broker.start()
    client = admin.AdminClient({"bootstrap.servers": tls_broker.address})
    for mechanism in (admin.ScramMechanism.SCRAM_SHA_256, admin.ScramMechanism.SCRAM_SHA_512):
        info = admin.ScramCredentialInfo(mechanism, 4096)
        credential = admin.UserScramCredentialUpsertion(username, info, password.encode())
        client.alter_user_scram_credentials([credential])[username].result()
    del client
    yield SecureBrokerInfo(tls_broker, str(directory / "ca.pem"))
    tls_broker.kill()
