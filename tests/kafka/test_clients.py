"""Client configuration, TLS and SASL connections, and redaction of secrets."""

import pytest
from pydantic import ValidationError

from ripieno.errors import UserError
from ripieno.kafka.client import clients
from ripieno.local.processes import find_free_port
from ripieno.settings import Settings
from tests.kafka.support.deployment import FAST_SETTINGS, ROLES, Deployment, make_events

SECRET = "hunter2-hunter2"


def make_sasl_settings(secure_broker, mechanism="PLAIN", **overrides):
    kafka = {
        "ca_file": secure_broker.ca_file,
        "username": secure_broker.username,
        "password": secure_broker.password,
        "sasl_mechanism": mechanism,
    }
    return Settings(brokers=secure_broker.broker.get_address("SASL_SSL"), kafka=kafka | overrides)


def test_password_enables_tls_by_default():
    def get_security_protocol(**kafka):
        return clients.build_client_config(Settings(kafka=kafka))["security.protocol"]

    assert get_security_protocol() == "PLAINTEXT"
    assert get_security_protocol(tls=True) == "SSL"
    assert get_security_protocol(username="u", password=SECRET) == "SASL_SSL"
    assert get_security_protocol(username="u", password=SECRET, tls=False) == "SASL_PLAINTEXT"


def test_client_properties_pass_through_and_are_redacted():
    settings = Settings(kafka={"client": {"linger": {"ms": 7}, "client.rack": SECRET}})
    assert clients.build_client_config(settings).items() >= {"linger.ms": "7", "client.rack": SECRET}.items()
    assert SECRET not in repr(settings) + settings.model_dump_json()


@pytest.mark.parametrize("key", ["sasl.password", "security.protocol", "enable.idempotence"])
def test_reserved_client_properties_are_rejected(key):
    with pytest.raises(ValidationError, match=r"sets .* itself") as exc_info:
        Settings(kafka={"client": {key: SECRET}})
    assert SECRET not in str(exc_info.value)


@pytest.mark.parametrize("key", ["no.such.key", "compression.codec"])
def test_invalid_property_error_omits_value(key):
    with pytest.raises(UserError, match=key) as exc_info:
        clients.check_reachable(
            Settings(brokers=f"127.0.0.1:{find_free_port()}", kafka={"client": {key: SECRET}})
        )
    assert SECRET not in str(exc_info.value)


def test_unreachable_broker_error_includes_address():
    address = f"127.0.0.1:{find_free_port()}"
    with pytest.raises(clients.KafkaUnreachableError, match=f"Cannot reach Kafka at {address}"):
        clients.check_reachable(Settings(brokers=address), timeout_seconds=0.5)


@pytest.mark.parametrize("mechanism", ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"])
def test_sasl_accepts_valid_password_and_redacts_invalid_one(secure_broker, mechanism):
    clients.check_reachable(make_sasl_settings(secure_broker, mechanism), timeout_seconds=30)
    with pytest.raises(UserError, match=r"Authentication with Kafka at .* failed") as exc_info:
        clients.check_reachable(
            make_sasl_settings(secure_broker, mechanism, password=SECRET), timeout_seconds=30
        )
    assert SECRET not in str(exc_info.value)


def test_untrusted_certificate_is_rejected(secure_broker):
    with pytest.raises(UserError, match="certificate verify failed"):
        clients.check_reachable(make_sasl_settings(secure_broker, ca_file=None), timeout_seconds=30)


def test_pipeline_supports_tls_sasl_and_all_compression_codecs(secure_broker, app, tmp_path):
    overrides = FAST_SETTINGS | {
        "kafka.ca_file": secure_broker.ca_file,
        "kafka.username": secure_broker.username,
        "kafka.password": secure_broker.password,
        "kafka.sasl_mechanism": "SCRAM-SHA-512",
    }
    address = secure_broker.broker.get_address("SASL_SSL")
    with Deployment(address, app, tmp_path, overrides, relay=True) as deployment:
        codecs = zip(ROLES, ("lz4", "snappy", "zstd", "gzip", "lz4"), strict=True)
        workers = [
            deployment.add_worker(role, {"kafka.client.compression.type": codec}) for role, codec in codecs
        ]
        deployment.send_messages(make_events(100))
        assert (
            deployment.wait_for_summary(100)["events"] == len(deployment.wait_for_recommendations(100)) == 100
        )
        assert not any(secure_broker.password in worker.read_output() for worker in workers)
