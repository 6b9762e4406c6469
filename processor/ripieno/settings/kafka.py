"""Settings of the Kafka connection, topics and checkpoints."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, SecretStr, field_validator, model_validator

from ripieno.settings.http import is_loopback
from ripieno.settings.section import Section
from ripieno_common.protocol.topics import TUNABLE_KEYS, parse_topic_prefix

AWS_MSK_IAM = "AWS_MSK_IAM"

_TLS_KEYS = ("ssl.endpoint.identification.algorithm", "ssl.cipher.suites", "ssl.crl.location")
"""The `ssl.*` client properties that can also be applied to Faust's consumer."""
_BOOLEAN_STRINGS = {"True": "true", "False": "false"}
_INTEGER_PATTERN = re.compile(r"(-1|[0-9]{1,18})?")
# Key prefixes that `client` rejects. The security and address properties would not reach Faust's consumer,
# and the delivery guarantees depend on the others.
_RESERVED_KEYS = (
    "security.protocol",
    "sasl.",
    "ssl.ca.",
    "ssl.certificate.",
    "ssl.key",
    "bootstrap.servers",
    "metadata.broker.list",
    "group.id",
    "group.instance.id",
    "transactional.id",
    "enable.idempotence",
    "enable.auto.",
    "auto.offset.reset",
    "isolation.level",
    "acks",
    "request.required.acks",
    "message.timeout.ms",
    "delivery.",
)


class KafkaSettings(Section):
    """Connection and authentication for all clients, topic creation, and checkpoint intervals."""

    tls: bool | None = None
    """Encrypt connections. If unset, TLS is enabled when a certificate or credentials are given."""
    ca_file: Path | None = None
    """PEM file of the CAs that sign the brokers' certificates. If unset, the system's CAs are used."""
    cert_file: Path | None = None
    """PEM client certificate, for brokers that require mutual TLS."""
    key_file: Path | None = None
    """PEM private key of `cert_file`."""
    key_password: SecretStr | None = None
    """Password of `key_file`."""
    sasl_mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER", "AWS_MSK_IAM"] = "PLAIN"
    """SASL authentication mechanism."""
    username: str | None = Field(None, coerce_numbers_to_str=True)
    """SASL user name, or OAuth client id."""
    password: SecretStr | None = None
    """SASL password, or OAuth client secret. Set it in a file or an environment variable, never on a command
    line."""
    token_url: str | None = None
    """For `OAUTHBEARER`, the issuer's token endpoint."""
    token_scope: str | None = None
    """OAuth scope requested from `token_url`."""
    sasl_extensions: dict[str, str] = Field(default_factory=dict)
    """SASL extensions sent with the token, such as Confluent's `logicalCluster`."""
    aws_region: str | None = Field(None, pattern=r"^[a-z0-9-]+$")
    """For `AWS_MSK_IAM`, the cluster's region."""
    registry_url: str | None = None
    """URL of a Confluent-compatible schema registry, for mapped inputs in Avro, Protobuf or JSON Schema."""
    registry_ca_file: Path | None = None
    """PEM file of the CAs that sign the registry's certificate. Not needed for a public CA."""
    registry_username: str | None = Field(None, coerce_numbers_to_str=True)
    """The registry's user name or API key."""
    registry_password: SecretStr | None = None
    """The registry's password or API secret."""
    client: dict[str, SecretStr] = Field(default_factory=dict)
    """Additional librdkafka properties. The TLS properties also apply to Faust's consumer."""
    follows: str | None = Field(None, min_length=1)
    """Another app whose events, items and users topics are also consumed, for example to evaluate a new
    model."""
    create_topics: bool = True
    """Create missing topics, and reconfigure those that have the broker's default settings."""
    topic_config: dict[str, str] = Field(default_factory=dict)
    """[Topic settings](deploying/kafka.md#topic-settings) that override Ripieno's. An empty value omits the
    setting."""
    replication: int | None = Field(None, ge=1, le=32)
    """Replication factor of created topics. If unset, the cluster's default applies."""
    output_partitions: int = Field(1, ge=1, le=1024)
    """Partition count with which the recommendations and memberships topics are created."""
    session_seconds: float = Field(8, ge=1, le=300)
    """Consumer group session timeout, after which an unresponsive worker's partitions are reassigned. By
    default, brokers reject less than 6."""
    checkpoint_events: int = Field(100_000, ge=1)
    """Events between checkpoints, per 100 MB of the largest stage's state."""
    checkpoint_seconds: float = Field(300, gt=0)
    """Maximum delay between new input and a checkpoint, per 100 MB of the largest stage's state."""

    @property
    def uses_tls(self) -> bool:
        is_implied = bool(self.ca_file or self.cert_file or self.username or self.uses_tokens)
        return is_implied if self.tls is None else self.tls

    @property
    def uses_tokens(self) -> bool:
        return self.sasl_mechanism in ("OAUTHBEARER", AWS_MSK_IAM)

    @field_validator("client", mode="before")
    @classmethod
    def _validate_client_properties(cls, raw_value: Any) -> Any:
        if not isinstance(raw_value, Mapping):
            return raw_value
        properties = dict(_flatten_table(raw_value))
        if reserved := [key for key in properties if key.startswith(_RESERVED_KEYS)]:
            raise ValueError(
                f"Ripieno sets {reserved[0]} itself, from `brokers` and the other kafka settings"
            )
        if unsupported := [key for key in properties if key.startswith("ssl.") and key not in _TLS_KEYS]:
            raise ValueError(
                f"Faust's consumer does not support {unsupported[0]}, only {', '.join(_TLS_KEYS)}"
            )
        return properties

    @field_validator("topic_config", mode="before")
    @classmethod
    def _validate_topic_config(cls, raw_value: Any) -> Any:
        if not isinstance(raw_value, Mapping):
            return raw_value
        config = {
            key: _BOOLEAN_STRINGS.get(str(value), str(value)) for key, value in _flatten_table(raw_value)
        }
        for key, value in config.items():
            name = key.partition(".")[2] if parse_topic_prefix(key) else key
            if name == "cleanup.policy":
                raise ValueError("cleanup.policy cannot be overridden: the delivery guarantees depend on it")
            if key == "max.message.bytes":
                raise ValueError("max.message.bytes must be set per topic, as in events.max.message.bytes")
            if name in (*TUNABLE_KEYS, "max.message.bytes") and not _INTEGER_PATTERN.fullmatch(value):
                raise ValueError(f'{key} must be an integer, or "" to omit it')
        return config

    @field_validator("token_url", "registry_url")
    @classmethod
    def _validate_url(cls, url: str | None) -> str | None:
        if url is not None:
            parts = urlsplit(url)
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
                raise ValueError("must start with https:// or http:// and a host")
            if "@" in parts.netloc:
                raise ValueError("must not contain credentials. Use the username and password settings")
        return url

    @model_validator(mode="after")
    def _validate_sasl_settings(self) -> Self:
        is_oauth, is_iam = self.sasl_mechanism == "OAUTHBEARER", self.sasl_mechanism == AWS_MSK_IAM
        if is_oauth != bool(self.token_url) or (is_oauth and not self.username):
            raise ValueError(
                'sasl_mechanism = "OAUTHBEARER", token_url, username and password must be set together'
            )
        if is_iam != bool(self.aws_region) or (is_iam and self.username):
            raise ValueError(
                f'sasl_mechanism = "{AWS_MSK_IAM}" and aws_region must be set together, without username'
            )
        if (self.token_scope or self.sasl_extensions) and not is_oauth:
            raise ValueError('token_scope and sasl_extensions require sasl_mechanism = "OAUTHBEARER"')
        for name, url in (
            ("token_url", self.token_url),
            ("registry_url", self.registry_password and self.registry_url),
        ):
            parts = urlsplit(url or "https:")
            if parts.scheme == "http" and self.tls is not False and not is_loopback(parts.hostname or ""):
                raise ValueError(f"{name} would receive a secret in the clear. Use https, or set tls = false")
        return self

    @model_validator(mode="after")
    def _validate_paired_settings(self) -> Self:
        if (self.username is None) != (self.password is None):
            raise ValueError("username and password must be set together")
        if (self.registry_username is None) != (self.registry_password is None):
            raise ValueError("registry_username and registry_password must be set together")
        if (self.cert_file is None) != (self.key_file is None):
            raise ValueError("cert_file and key_file must be set together")
        if self.tls is False and (self.ca_file or self.cert_file):
            raise ValueError("ca_file and cert_file require TLS, but tls is false")
        return self


def _flatten_table(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str | SecretStr]]:
    """Yield the dotted keys and string values of `table`. TOML parses `linger.ms = 5` as nested tables."""
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from _flatten_table(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value if isinstance(value, SecretStr) else str(value)
