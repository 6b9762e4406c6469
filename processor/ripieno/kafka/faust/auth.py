"""Credentials for Faust's consumer, built from the same settings as the librdkafka clients."""

import asyncio
import logging

import faust
from aiokafka.abc import AbstractTokenProvider
from faust.auth import OAuthCredentials
from faust.types.auth import CredentialsT

from ripieno.errors import UserError
from ripieno.kafka.client import tls, tokens
from ripieno.settings.kafka import KafkaSettings


class _TokenProvider(AbstractTokenProvider):
    """Adapter from the shared token cache to aiokafka's OAUTHBEARER interface."""

    def __init__(self, kafka: KafkaSettings) -> None:
        self._kafka = kafka

    async def token(self) -> str:
        try:
            return (await asyncio.to_thread(tokens.get_token, self._kafka)).value
        except UserError as error:
            raise ConnectionError(str(error)) from None  # aiokafka retries after a ConnectionError.

    def extensions(self) -> dict[str, str]:
        return self._kafka.sasl_extensions


def build_credentials(kafka: KafkaSettings) -> CredentialsT | None:
    """Return Faust's SASL or TLS credentials, or None for an unauthenticated plaintext connection."""
    ssl_context = tls.create_broker_context(kafka)
    if kafka.uses_tokens:
        return OAuthCredentials(oauth_cb=_TokenProvider(kafka), ssl_context=ssl_context)
    if kafka.password:
        return faust.SASLCredentials(
            username=kafka.username,
            password=kafka.password.get_secret_value(),
            mechanism=kafka.sasl_mechanism,
            ssl_context=ssl_context,
        )
    return faust.SSLCredentials(ssl_context) if ssl_context else None


class ConnectionErrorHandler(logging.Handler):
    """A logging handler that captures aiokafka's last connection error.

    aiokafka's exception omits the cause, such as an invalid certificate, which appears only in its log.
    """

    def __init__(self) -> None:
        super().__init__(logging.ERROR)
        self.last_message = ""
        self._logger = logging.getLogger("aiokafka")
        if not self._logger.isEnabledFor(logging.ERROR):
            self._logger.setLevel(logging.ERROR)
            self._logger.propagate = False
        self._logger.addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        if str(record.msg).startswith("Unable connect"):
            self.last_message = record.getMessage()

    def close(self) -> None:
        self._logger.removeHandler(self)
        super().close()
