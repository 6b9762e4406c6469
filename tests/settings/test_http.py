"""Validation of the HTTP address and token."""

import pytest

from ripieno.errors import UserError
from ripieno.settings.loading import load_settings


def load_http_settings(address="127.0.0.1:8080", token=None):
    return load_settings(overrides={"http.address": address, "http.token": token}, use_environment=False).http


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.2", "localhost", "[::1]"])
def test_loopback_address_requires_no_token(host):
    http = load_http_settings(f"{host}:80")
    assert (http.host, http.port) == (host.strip("[]"), 80)


@pytest.mark.parametrize("host", ["0.0.0.0", "[::]", "0", "192.0.2.1", "shop.example", "localhost.example"])
def test_non_loopback_address_requires_token(host):
    with pytest.raises(UserError, match="RIPIENO_HTTP_TOKEN"):
        load_http_settings(f"{host}:80")
    assert load_http_settings(f"{host}:80", "secret\n").token.get_secret_value() == "secret"


@pytest.mark.parametrize(
    "address", ["8080", ":8080", "localhost", "::1:80", "localhost:65536", "http://a:80"]
)
def test_malformed_address_error_shows_format(address):
    with pytest.raises(UserError, match="HOST:PORT"):
        load_http_settings(address)


@pytest.mark.parametrize("token", ["open sesame", "sesame-é"])
def test_invalid_token_is_rejected_and_redacted(token):
    with pytest.raises(UserError, match="ASCII") as exc_info:
        load_http_settings(token=token)
    assert "sesame" not in str(exc_info.value)
