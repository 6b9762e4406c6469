"""Bearer tokens for SASL OAUTHBEARER, cached and shared by all clients in a process, including Faust's."""

import base64
import threading
import time
import urllib.request
from http.client import HTTPException
from typing import NamedTuple
from urllib.error import HTTPError
from urllib.parse import quote_plus, urlencode

import msgspec

from ripieno.errors import UserError
from ripieno.kafka.client import tls
from ripieno.settings.kafka import AWS_MSK_IAM, KafkaSettings

_REQUEST_TIMEOUT_SECONDS = 5
_REFRESH_LIFETIME_FRACTION = 0.5
"""Fraction of a token's lifetime for which it is cached. librdkafka refreshes at 0.8 of the remainder."""
_DEFAULT_LIFETIME_SECONDS = 300
_PERMANENT_STATUS_CODES = (400, 401, 403, 404, 405)


class TokenUnavailableError(UserError):
    """A token request failed with a possibly transient error."""


class Token(NamedTuple):
    """A bearer token and its expiry time in Unix seconds. `repr` omits the secret value."""

    value: str
    expiry_time: float

    def __repr__(self) -> str:
        return f"Token(expires={self.expiry_time})"


class _TokenResponse(msgspec.Struct):
    """The JSON body of an OAuth token response. `expires_in` is in seconds."""

    access_token: str
    expires_in: float = _DEFAULT_LIFETIME_SECONDS


_cache_lock = threading.Lock()
_token_cache: dict[tuple[object, ...], tuple[Token, float]] = {}


def get_token(kafka: KafkaSettings) -> Token:
    """Return the cached token, refreshing it when due.

    If the refresh fails, return the cached token until it expires, and then raise `UserError`.
    """
    cache_key = kafka.token_url, kafka.token_scope, kafka.username, kafka.password, kafka.aws_region
    with _cache_lock:
        cached_token, refresh_time = _token_cache.get(cache_key, (Token("", 0), 0.0))
        if (now := time.time()) < refresh_time:
            return cached_token
        try:
            new_token = (
                _generate_msk_token(kafka)
                if kafka.sasl_mechanism == AWS_MSK_IAM
                else _fetch_oauth_token(kafka)
            )
        except UserError:
            if time.time() < cached_token.expiry_time:
                return cached_token
            raise
        _token_cache[cache_key] = new_token, now + _REFRESH_LIFETIME_FRACTION * (new_token.expiry_time - now)
        return new_token


def _fetch_oauth_token(kafka: KafkaSettings) -> Token:
    """Request a token with the client credentials grant (RFC 6749, section 4.4)."""
    assert kafka.token_url and kafka.username and kafka.password
    form = {"grant_type": "client_credentials"} | ({"scope": kafka.token_scope} if kafka.token_scope else {})
    credentials = ":".join(map(quote_plus, (kafka.username, kafka.password.get_secret_value())))
    request = urllib.request.Request(
        kafka.token_url, urlencode(form).encode(), {"Accept": "application/json"}
    )
    request.add_unredirected_header(
        "Authorization", f"Basic {base64.b64encode(credentials.encode()).decode()}"
    )
    request_time = time.time()
    try:
        with urllib.request.urlopen(
            request, timeout=_REQUEST_TIMEOUT_SECONDS, context=tls.create_issuer_context(kafka)
        ) as response:
            token_response = msgspec.json.decode(response.read(), type=_TokenResponse, strict=False)
    except HTTPError as error:
        # The response body may echo the client secret, so it is never read.
        error.close()
        if error.code in _PERMANENT_STATUS_CODES:
            raise UserError(
                f"kafka.token_url returned HTTP {error.code}. "
                "Check token_url, token_scope, username and password."
            ) from None
        raise TokenUnavailableError(f"kafka.token_url returned HTTP {error.code}.") from None
    except (OSError, HTTPException) as error:
        raise TokenUnavailableError(
            f"Cannot reach kafka.token_url ({getattr(error, 'reason', type(error).__name__)})."
        ) from None
    except msgspec.DecodeError:
        raise TokenUnavailableError("The response from kafka.token_url has no access token.") from None
    return Token(token_response.access_token, request_time + token_response.expires_in)


def _generate_msk_token(kafka: KafkaSettings) -> Token:
    """Return an Amazon MSK IAM token, signed with the default AWS credentials."""
    try:
        from aws_msk_iam_sasl_signer import MSKAuthTokenProvider
    except ImportError:
        raise UserError(f"{AWS_MSK_IAM} needs the aws extra: pip install '.[aws]'") from None
    try:
        value, expires_ms = MSKAuthTokenProvider.generate_auth_token(kafka.aws_region)
    except AttributeError:  # The signer does not check for missing credentials.
        raise TokenUnavailableError(
            "Found no AWS credentials in the environment, a profile or an IAM role."
        ) from None
    except Exception as error:  # Exception types vary by credential provider.
        raise TokenUnavailableError(f"Cannot get AWS credentials ({type(error).__name__}).") from None
    return Token(value, expires_ms / 1000)
