"""A broker that requires a client certificate and an OAuth token, and grants exactly the documented ACLs."""

import re
import subprocess
import time
from pathlib import Path

import pytest
from confluent_kafka import admin

from ripieno.errors import UserError
from ripieno.kafka.admin.reset import reset_app
from ripieno.kafka.backup.backup import create_backup
from ripieno.kafka.backup.restore import restore_backup
from ripieno.kafka.client import clients
from ripieno.kafka.client.partitions import PartitionAdmin
from ripieno.kafka.intake import erasures, segment_roller
from ripieno.local.broker import Broker
from ripieno.settings.loading import load_settings
from ripieno_producers import synthetic
from ripieno_producers.sending.replay import replay_log
from tests.kafka.support.deployment import FAST_SETTINGS, Deployment, make_events
from tests.kafka.support.token_issuer import SECRET, TokenIssuer
from tests.web.http_helpers import send_request

pytestmark = pytest.mark.slow

DOCS_PATH = Path(__file__).parents[3] / "docs" / "operations.md"
PLACEHOLDER_VALUES = {"APP": "shop", "OTHER": "old", "YOURS": "clicks"}
TOKEN_LIFETIME_SECONDS = 30


def iter_documented_acls(column, principal):
    """Yield ACL bindings for `principal` from the docs' ACL table. `column` is 0 (writer) or 1 (reader)."""
    rows = re.findall(
        r"^\| (Topic|Group|Transactional id) \| (.*?) \|(.*?)\|(.*?)\|$", DOCS_PATH.read_text(), re.M
    )
    for resource_type, names, *operations in rows:
        for name in re.findall(r"`(\S+)`", names):
            name = re.sub("[A-Z]+", lambda match: PLACEHOLDER_VALUES[match[0]], name)
            for operation in re.findall(r"\w+", operations[column]):
                yield admin.AclBinding(
                    resource_type.upper().replace(" ", "_"),
                    name.rstrip("*"),
                    "PREFIXED" if name.endswith("*") else "LITERAL",
                    f"User:{principal}",
                    "*",
                    re.sub("(?<=.)([A-Z])", r"_\1", operation).upper(),
                    "ALLOW",
                )


@pytest.fixture(scope="module")
def acl_broker(kafka_installed, tmp_path_factory):
    directory = tmp_path_factory.mktemp("acl-kafka")

    def run_openssl(command):
        subprocess.run(["openssl", *command.split()], cwd=directory, check=True, capture_output=True)

    # A minimal CA certificate, without the key usage extension that Python's default context requires.
    run_openssl("req -x509 -newkey rsa:2048 -nodes -keyout ca.key -out ca.pem -subj /CN=authority")
    (directory / "names").write_text("subjectAltName=IP:127.0.0.1")
    for name, key_options in (("broker", "-nodes"), ("shop", "-passout pass:hunter2")):
        run_openssl(f"req -newkey rsa:2048 {key_options} -keyout {name}.key -out {name}.csr -subj /CN={name}")
        signing_options = "-CA ca.pem -CAkey ca.key -CAcreateserial -extfile names"
        run_openssl(f"x509 -req -in {name}.csr {signing_options} -out {name}.pem")
    (directory / "both.pem").write_text(
        (directory / "broker.key").read_text() + (directory / "broker.pem").read_text()
    )
    module = "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule"
    properties = {
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": "both.pem",
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": "ca.pem",
        "listener.name.sasl_ssl.ssl.client.auth": "required",
        "sasl.enabled.mechanisms": "OAUTHBEARER",
        "listener.name.sasl_ssl.oauthbearer.sasl.jaas.config": f"{module} required "
        'unsecuredLoginStringClaim_sub="broker" unsecuredValidatorRequiredScope="kafka";',
        "connections.max.reauth.ms": 3_600_000,  # Connections then close when their token expires.
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": "User:ANONYMOUS",
    }
    with Broker(directory, protocols=["SASL_SSL"], properties=properties) as broker:
        client = admin.AdminClient({"bootstrap.servers": broker.address})
        acls = [*iter_documented_acls(0, "shop"), *iter_documented_acls(1, "reader")]
        for future in client.create_acls(acls).values():
            future.result()
        del client
        yield broker


def build_auth_overrides(broker, issuer, client_id="shop", **overrides):
    files = {"ca_file": "ca.pem", "cert_file": "shop.pem", "key_file": "shop.key"}
    kafka = issuer.get_auth_settings(client_id) | {
        name: str(broker.directory / file) for name, file in files.items()
    }
    kafka |= {"key_password": "hunter2", "token_scope": "kafka", "sasl_extensions": {"pool": "a"}} | overrides
    return {"brokers": broker.get_address("SASL_SSL")} | {
        f"kafka.{key}": value for key, value in kafka.items()
    }


@pytest.mark.parametrize(
    "invalid_overrides",
    [{"token_scope": "other"}, {"cert_file": None, "key_file": None, "key_password": None}],
)
def test_authentication_requires_certificate_and_token(acl_broker, invalid_overrides):
    with TokenIssuer() as issuer:
        clients.check_reachable(
            load_settings(overrides=build_auth_overrides(acl_broker, issuer), use_environment=False), 30
        )
        with pytest.raises(UserError, match=r"Authentication with Kafka at .* failed") as exc_info:
            clients.check_reachable(
                load_settings(
                    overrides=build_auth_overrides(acl_broker, issuer, **invalid_overrides),
                    use_environment=False,
                ),
                30,
            )
    assert not any(secret in str(exc_info.value) for secret in (SECRET, *issuer.issued_tokens))


def test_documented_acls_suffice_across_token_expiry(acl_broker, tmp_path, monkeypatch):
    with Deployment(acl_broker.address, "old", tmp_path / "old") as source_app:
        source_app.create_topic("clicks")
        source_app.send_messages(make_events(100), "clicks")
        source_app.send_messages([b'{"age": 30}'], source_app.names.users, key="deleted-user")
        source_app.send_messages([*make_events(100), {"user": "deleted-user", "type": "forget"}])
    app_overrides = FAST_SETTINGS | {
        "model.nodes": 2,
        "kafka.checkpoint_events": 200,
        "kafka.follows": "old",
        "inputs": [{"topic": "clicks"}],
    }
    with TokenIssuer(TOKEN_LIFETIME_SECONDS) as issuer:
        writer_overrides = app_overrides | build_auth_overrides(acl_broker, issuer)
        reader_overrides = app_overrides | build_auth_overrides(acl_broker, issuer, "reader")
        with Deployment(acl_broker.address, "shop", tmp_path, writer_overrides) as deployment:
            settings = deployment.settings
            workers = [*deployment.start_workers(), deployment.add_worker("server", reader_overrides)]
            replay_log(synthetic.generate(300), clients.build_client_config(settings), "shop")
            event_count = deployment.wait_for_summary(500)["events"]

            partition_admin, start_time = PartitionAdmin(settings), time.monotonic()
            while time.monotonic() < start_time + TOKEN_LIFETIME_SECONDS:
                deployment.send_messages(make_events(200, event_count))
                event_count = deployment.wait_for_summary(event_count + 200)["events"]
                time.sleep(1)
            assert partition_admin.get_offset_range("shop.log").start > 0
            record_count = event_count + 1  # Includes one tombstone.
            assert len(deployment.wait_for_recommendations(record_count)) == record_count
            deployment.wait_until(
                lambda: send_request(workers[-1].port, "/recommendations").json.get("seq") == event_count - 1
            )
            assert all(worker.is_alive() for worker in workers), deployment.get_diagnostics()

            issuer.error_status = 503
            time.sleep(TOKEN_LIFETIME_SECONDS + 5)
            assert send_request(workers[-1].port, "/recommendations").status == 200
            issuer.error_status = None
            deployment.send_messages(make_events(200, event_count))
            event_count = deployment.wait_for_summary(event_count + 200)["events"]
            assert all(worker.is_alive() for worker in workers), deployment.get_diagnostics()

            monkeypatch.setattr(segment_roller, "ROLL_INTERVAL_SECONDS", 0)
            erasures.clear_erased_attributes(settings, "old.users")
            segment_roller.roll_segments(settings, ["old.users", "shop.recommendations"])
            assert source_app.read_topic("old.users")[-1].value() is None
            assert create_backup(settings, tmp_path / "file") == event_count
            deployment.stop_workers()
            assert "shop.log" in reset_app(settings).topics_to_delete
            assert restore_backup(settings, tmp_path / "file").event_count == event_count
            logs = "".join(worker.read_output() for worker in workers)
            assert not any(secret in logs for secret in (SECRET, "hunter2", *issuer.issued_tokens))
            assert "authorization" not in logs.lower()

            with pytest.raises(UserError, match=r"(?i)authorization"):
                PartitionAdmin(
                    load_settings(overrides=reader_overrides, use_environment=False)
                ).delete_records("shop.log", 0, 1)
