"""Kafka client factories that share one connection configuration, and Kafka error handling."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from confluent_kafka import Consumer, KafkaError, KafkaException, Producer
from confluent_kafka.admin import AdminClient

from ripieno.errors import UserError
from ripieno.kafka.client import tokens
from ripieno.settings import Settings
from ripieno.settings.kafka import KafkaSettings
from ripieno_common.protocol import cluster
from ripieno_common.protocol.cluster import REQUEST_TIMEOUT_SECONDS as REQUEST_TIMEOUT_SECONDS
from ripieno_common.protocol.cluster import is_permanent_error

MAX_MESSAGE_BYTES = 4 << 20

_SEND_BUFFER_KIB = 64 << 10
_FULL_BUFFER_WAIT_SECONDS = 0.005


class KafkaUnreachableError(UserError):
    """A Kafka request failed with a possibly transient error, such as a timeout."""


class RegistryUnavailableError(Exception):
    """A schema could not be fetched or compiled. The message that needs it may be valid."""


class RestartRequiredError(Exception):
    """The worker has failed in a way that a process restart can recover from."""


class DataLossError(UserError):
    """Kafka no longer has records that the pipeline needs."""

    def __init__(self, description: str) -> None:
        super().__init__(
            f"{description} Retention removed the records, or the topic was deleted. Ripieno does not skip "
            "records: reprocess the remaining input under another --app, or after `ripieno reset`."
        )


def build_client_config(settings: Settings) -> dict[str, Any]:
    """Return the librdkafka properties shared by all clients. They contain secrets, so never log them."""
    kafka = settings.kafka
    transport = "SSL" if kafka.uses_tls else "PLAINTEXT"
    config = {
        "bootstrap.servers": settings.brokers,
        "security.protocol": f"SASL_{transport}" if kafka.username or kafka.uses_tokens else transport,
        "ssl.ca.location": kafka.ca_file and str(kafka.ca_file),
        "ssl.certificate.location": kafka.cert_file and str(kafka.cert_file),
        "ssl.key.location": kafka.key_file and str(kafka.key_file),
        "ssl.key.password": kafka.key_password and kafka.key_password.get_secret_value(),
        **_build_sasl_config(kafka),
        "client.id": settings.app,
        "allow.auto.create.topics": False,
        "reconnect.backoff.max.ms": 1000,
        # With librdkafka's default, a transactional producer can hang indefinitely after a full outage.
        "metadata.recovery.strategy": "none",
        "socket.nagle.disable": True,
        "socket.timeout.ms": cluster.BROKER_TIMEOUT_SECONDS * 1000,
        "socket.connection.setup.timeout.ms": cluster.BROKER_TIMEOUT_SECONDS * 1000,
        # librdkafka would log every failed connection attempt. Ripieno reports an outage once.
        "log_level": 7 if "debug" in kafka.client else 0,
    }
    overrides = {key: value.get_secret_value() for key, value in kafka.client.items()}
    return {key: value for key, value in config.items() if value is not None} | overrides


def _build_sasl_config(kafka: KafkaSettings) -> dict[str, Any]:
    def get_oauth_token(_: object) -> tuple[str, float, str, dict[str, str]]:
        return *tokens.get_token(kafka), kafka.username or "ripieno", kafka.sasl_extensions

    if kafka.uses_tokens:
        return {"sasl.mechanism": "OAUTHBEARER", "oauth_cb": get_oauth_token}
    return {
        "sasl.mechanism": kafka.username and kafka.sasl_mechanism,
        "sasl.username": kafka.username,
        "sasl.password": kafka.password and kafka.password.get_secret_value(),
    }


def create_admin_client(settings: Settings) -> AdminClient:
    return AdminClient(build_client_config(settings))


class Sender:
    """An idempotent producer that preserves order, retries indefinitely and raises delivery errors.

    `properties` overrides the librdkafka configuration, for example to set a delivery timeout.
    """

    def __init__(self, settings: Settings, properties: Mapping[str, Any] = {}) -> None:
        self._errors: list[KafkaError] = []
        self._sent_count = 0
        errors = self._errors

        def on_delivery(error: KafkaError | None, _: object) -> None:
            if error:
                errors.append(error)

        defaults = {
            "enable.idempotence": True,
            "message.timeout.ms": 0,
            "message.max.bytes": MAX_MESSAGE_BYTES,
            "queue.buffering.max.kbytes": _SEND_BUFFER_KIB,
            "partitioner": "murmur2_random",
            "linger.ms": 0,
            "delivery.report.only.error": True,
            "on_delivery": on_delivery,
        }
        self.producer = Producer(defaults | build_client_config(settings) | dict(properties))

    def describe_backlog(self) -> str | None:
        """Return a description of the unacknowledged messages that changes with progress, or None."""
        self.producer.poll(0)  # `len(producer)` also counts events that have not been polled.
        pending_count = len(self.producer)
        return f"awaiting delivery of message {self._sent_count - pending_count}" if pending_count else None

    def send(self, topic: str, key: bytes | None, value: bytes | None, **options: Any) -> None:
        """Queue a record, blocking while the send buffer is full. `options` go to `Producer.produce`."""
        while True:
            try:
                self.producer.produce(topic, value, key, **options)
                self._sent_count += 1
                return
            except BufferError:
                self.raise_if_failed(_FULL_BUFFER_WAIT_SECONDS)

    def raise_if_failed(self, timeout_seconds: float = 0) -> None:
        """Poll for up to `timeout_seconds`, and raise the first delivery error as a `KafkaException`."""
        self.producer.poll(timeout_seconds)
        if self._errors:
            raise KafkaException(self._errors[0])

    def flush(self) -> None:
        """Block until all queued records are acknowledged, or raise the first delivery error."""
        while self.producer.flush(_FULL_BUFFER_WAIT_SECONDS):
            self.raise_if_failed()
        self.raise_if_failed()


def create_consumer(settings: Settings, properties: Mapping[str, Any] = {}) -> Consumer:
    """Return a `read_committed` consumer without auto-commit. `properties` overrides its configuration."""
    defaults = {
        "group.id": f"{settings.app}.reader",
        "enable.auto.commit": False,
        "isolation.level": "read_committed",
        "auto.offset.reset": "earliest",
        "fetch.wait.max.ms": 100,
        "fetch.queue.backoff.ms": 20,
    }
    return Consumer(defaults | build_client_config(settings) | dict(properties))


def check_reachable(settings: Settings, timeout_seconds: float = cluster.CONNECT_TIMEOUT_SECONDS) -> None:
    """Raise a `UserError` that names the cause unless a broker responds within `timeout_seconds`."""
    try:
        if settings.kafka.uses_tokens:
            tokens.get_token(settings.kafka)
        cluster.connect_admin_client(build_client_config(settings), timeout_seconds)
    except tokens.TokenUnavailableError as token_error:
        raise KafkaUnreachableError(str(token_error)) from None
    except KafkaException as exception:
        code, cause = exception.args[0].code(), _redact_secrets(exception.args[0], settings)
        if code == KafkaError._INVALID_ARG:
            raise UserError(f"Invalid kafka settings: {cause}") from None
        if code in cluster.AUTH_ERROR_CODES:
            raise UserError(f"Authentication with Kafka at {settings.brokers} failed: {cause}") from None
        raise KafkaUnreachableError(
            f"Cannot reach Kafka at {settings.brokers} ({cause}). "
            "Check --brokers and the kafka settings, or start a local broker with `ripieno broker`."
        ) from None


@contextmanager
def translate_kafka_errors(operation: str) -> Iterator[None]:
    """Convert a `KafkaException` to `UserError` if it is permanent, else to `KafkaUnreachableError`.

    `operation` is a verb phrase for the error message, such as "create a topic".
    """
    try:
        yield
    except KafkaException as exception:
        error = exception.args[0]
        error_type = UserError if is_permanent_error(error) else KafkaUnreachableError
        raise error_type(f"Kafka request to {operation} failed: {error.str()}") from None


def get_error_message(error: Exception) -> str:
    return error.args[0].str() if isinstance(error, KafkaException) else str(error)


def _redact_secrets(error: KafkaError, settings: Settings) -> str:
    """Return the text of `error` with passwords and quoted `kafka.client` values masked."""
    kafka, text = settings.kafka, error.str()
    for secret in filter(None, (kafka.password, kafka.key_password)):
        text = text.replace(secret.get_secret_value(), "***")
    for value in kafka.client.values():
        text = text.replace(f'"{value.get_secret_value()}"', '"***"')
    return text
