"""OAuth and MSK IAM tokens and TLS settings, for both librdkafka and Faust."""

import asyncio
import base64
import os
import time
from collections import Counter
from urllib.parse import parse_qs, urlsplit

import pytest
from pydantic import ValidationError

from ripieno.errors import UserError
from ripieno.kafka.client import clients, tokens
from ripieno.kafka.faust import stage_runner
from ripieno.kafka.faust.auth import build_credentials
from ripieno.local.processes import find_free_port
from ripieno.settings import Settings
from ripieno.settings.kafka import KafkaSettings
from tests.kafka.support.deployment import FAST_SETTINGS, Deployment
from tests.kafka.support.relay import build_relay_roles
from tests.kafka.support.token_issuer import SECRET, TokenIssuer

OAUTH_SETTINGS = {"sasl_mechanism": "OAUTHBEARER", "username": "shop", "password": SECRET}


def get_client_tokens(kafka):
    """Return the tokens that librdkafka and Faust obtain with the settings `kafka`."""
    config = clients.build_client_config(Settings(kafka=kafka))
    assert (config["security.protocol"], config["sasl.mechanism"]) == ("SASL_SSL", "OAUTHBEARER")
    assert "sasl.password" not in config
    return config["oauth_cb"](None)[0], asyncio.run(build_credentials(kafka).oauth_cb.token())


def test_token_is_cached_refreshed_and_survives_issuer_outage(monkeypatch):
    now = time.time()
    with TokenIssuer(lifetime_seconds=100) as issuer:
        kafka = KafkaSettings(**issuer.get_auth_settings())
        assert get_client_tokens(kafka) == (*issuer.issued_tokens, *issuer.issued_tokens)
        issuer.error_status = 503
        monkeypatch.setattr(tokens.time, "time", lambda: now + 80)
        assert tokens.get_token(kafka).value == issuer.issued_tokens[0]
        monkeypatch.setattr(tokens.time, "time", lambda: now + 150)
        with pytest.raises(clients.KafkaUnreachableError, match="returned HTTP 503"):
            clients.check_reachable(Settings(brokers=f"127.0.0.1:{find_free_port()}", kafka=kafka))
        issuer.error_status = None
        assert get_client_tokens(kafka) == (issuer.issued_tokens[1],) * 2


def test_wrong_client_secret_is_user_error_and_redacted():
    with TokenIssuer() as issuer, pytest.raises(UserError, match="returned HTTP 401") as exc_info:
        tokens.get_token(KafkaSettings(**issuer.get_auth_settings() | {"password": "hunter2"}))
    assert "hunter2" not in str(exc_info.value)
    assert not isinstance(exc_info.value, tokens.TokenUnavailableError)


@pytest.fixture
def isolated_aws_env(monkeypatch, tmp_path):
    """Hide the host's AWS configuration, disable instance metadata lookups, and clear the token cache."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path / "none"))
    monkeypatch.setattr(tokens, "_token_cache", {})


def test_both_clients_use_signed_msk_token(isolated_aws_env, monkeypatch):
    kafka = KafkaSettings(sasl_mechanism="AWS_MSK_IAM", aws_region="eu-west-1")
    with pytest.raises(UserError, match="no AWS credentials"):
        tokens.get_token(kafka)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "MADEUP")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "made-up")
    (token,) = set(get_client_tokens(kafka))
    query = parse_qs(urlsplit(base64.urlsafe_b64decode(token + "==").decode()).query)
    assert query["Action"] == ["kafka-cluster:Connect"]
    assert query["X-Amz-Credential"][0].endswith("/eu-west-1/kafka-cluster/aws4_request")
    assert 0 < tokens.get_token(kafka).expiry_time - time.time() <= int(query["X-Amz-Expires"][0])


@pytest.mark.parametrize(
    ("kafka", "message"),
    [
        (OAUTH_SETTINGS, "token_url, username and password must be set together"),
        ({"token_url": "https://issuer.invalid"}, "token_url, username and password must be set together"),
        (OAUTH_SETTINGS | {"token_url": "http://issuer.invalid"}, "in the clear"),
        (OAUTH_SETTINGS | {"token_url": "file:///token"}, "must start with https"),
        ({"registry_url": f"https://shop:{SECRET}@registry.invalid"}, "must not contain credentials"),
        (
            {
                "registry_url": "http://registry.invalid",
                "registry_username": "u",
                "registry_password": SECRET,
            },
            "in the clear",
        ),
        ({"sasl_mechanism": "AWS_MSK_IAM"}, "and aws_region must be set together"),
        ({"client": {"ssl.engine.id": SECRET}}, "does not support ssl.engine.id"),
    ],
)
def test_invalid_or_insecure_auth_settings_are_rejected(kafka, message):
    with pytest.raises(ValidationError, match=message) as exc_info:
        KafkaSettings(**kafka)
    assert SECRET not in str(exc_info.value)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_faust_applies_ssl_properties_and_reports_tls_error(secure_broker, app, tmp_path):
    """The broker's certificate is untrusted, so Faust fails if only librdkafka has verification disabled."""
    overrides = FAST_SETTINGS | {
        "kafka.tls": True,
        "kafka.client.enable.ssl.certificate.verification": "false",
    }
    with Deployment(
        secure_broker.broker.get_address("SSL"), app, tmp_path, overrides, relay=True
    ) as deployment:
        deployment.wait_until(deployment.add_worker("evaluator").is_ready)
        verifying_credentials = build_credentials(KafkaSettings(tls=True))
        with (
            pytest.MonkeyPatch.context() as patch,
            pytest.raises(clients.RestartRequiredError, match="certificate verify failed"),
        ):
            patch.setattr(stage_runner, "build_credentials", lambda _: verifying_credentials)
            roles = build_relay_roles(deployment.settings)
            asyncio.run(run_stage_runner(deployment.settings, roles))


async def run_stage_runner(settings, roles):
    await stage_runner.FaustStageRunner(settings, roles[1], roles, Counter()).run(asyncio.Event())
