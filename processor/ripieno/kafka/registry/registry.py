"""Transcoding of Avro, Protobuf and JSON Schema messages to plain JSON, for input mappings."""

import io
import json
from collections.abc import Callable
from http import HTTPStatus
from importlib import import_module
from typing import Any, TypeVar

import fastavro
import msgspec
from confluent_kafka.schema_registry import Schema, SchemaRegistryClient, SchemaRegistryError

from ripieno.errors import UserError
from ripieno.kafka.client.clients import RegistryUnavailableError
from ripieno.kafka.registry import protobuf
from ripieno.pipeline.input.fields import InvalidMessageError
from ripieno.settings.kafka import KafkaSettings
from ripieno_common.protocol.limits import MAX_MESSAGE_BYTES

T = TypeVar("T")
Transcoder = Callable[[bytes], bytes]

_HEADER_BYTES = 5
"""Size of the wire format header: the magic byte 0 and a 4-byte schema id."""
_SCHEMA_NOT_FOUND = HTTPStatus.NOT_FOUND, 40403
"""The HTTP status and the registry error code for an unknown schema id."""
_REQUEST_TIMEOUT_SECONDS = 3
_MAX_CACHED_SCHEMAS = 10_000

_encode_json = msgspec.json.Encoder(decimal_format="number").encode


class SchemaRegistry:
    """A schema registry client that caches a JSON transcoder for each schema id."""

    def __init__(self, kafka: KafkaSettings) -> None:
        import_module("grpc_tools")  # Fail early: without protoc, every Protobuf schema would appear invalid.
        config: dict[str, Any] = {
            "url": kafka.registry_url,
            "ssl.ca.location": kafka.registry_ca_file and str(kafka.registry_ca_file),
            "timeout": _REQUEST_TIMEOUT_SECONDS,
            "max.retries": 0,
        }
        if kafka.registry_password:
            config["basic.auth.user.info"] = (
                f"{kafka.registry_username}:{kafka.registry_password.get_secret_value()}"
            )
        try:
            self._client = SchemaRegistryClient(config)
        except OSError as error:
            raise UserError(f"Cannot use kafka.registry_ca_file: {error.strerror}") from None
        self._transcoders: dict[int, Transcoder | str] = {}
        """By schema id. A string is the error message for an unusable schema."""

    def to_json(self, value: bytes | None) -> bytes | None:
        """Return `value` as JSON. A value that is oversized or lacks the magic byte is returned unchanged.

        Raise `InvalidMessageError` if the message is invalid, and `RegistryUnavailableError` if its schema is
        temporarily unavailable.
        """
        if value is None or not value.startswith(b"\0") or len(value) > MAX_MESSAGE_BYTES:
            return value
        schema_id = int.from_bytes(value[1:_HEADER_BYTES], signed=True)
        if len(value) < _HEADER_BYTES or schema_id < 1:
            raise InvalidMessageError("the message is not JSON and has no valid schema id")
        if schema_id not in self._transcoders:
            if len(self._transcoders) >= _MAX_CACHED_SCHEMAS:
                self._transcoders.clear()
            self._transcoders[schema_id] = self._load_transcoder(schema_id)
        if isinstance(transcoder := self._transcoders[schema_id], str):
            raise InvalidMessageError(transcoder)
        try:
            return transcoder(value[_HEADER_BYTES:])
        except Exception:  # Exception types vary by library, and their text may quote the payload.
            raise InvalidMessageError(f"the message does not match schema {schema_id}") from None

    def _load_transcoder(self, schema_id: int) -> Transcoder | str:
        """Return a transcoder for `schema_id`, or an error message if the schema is unusable.

        An unknown id raises `InvalidMessageError` and is not cached, since it may be registered later.
        """
        schema = self._call_registry(
            self._client.get_schema, schema_id, not_found_message=f"the registry has no schema {schema_id}"
        )
        imports: dict[str, str] = {}
        self._collect_references(schema, imports, set())
        schema_type, schema_text = schema.schema_type or "AVRO", schema.schema_str or ""
        try:
            return _TRANSCODER_FACTORIES[schema_type](schema_text, imports)
        except OSError as error:
            raise RegistryUnavailableError(f"Cannot compile schema {schema_id}: {error.strerror}.") from None
        except Exception:
            return f"schema {schema_id} cannot be parsed as {schema_type}"

    def _collect_references(self, schema: Schema, imports: dict[str, str], visited: set[str]) -> None:
        """Add the transitive references of `schema` to `imports`, by name and in dependency order."""
        for reference in schema.references or ():
            if (name := reference.name or "") not in visited:
                visited.add(name)
                referenced_schema = self._call_registry(
                    self._client.get_version, reference.subject, reference.version, True
                ).schema
                self._collect_references(referenced_schema, imports, visited)
                imports[name] = referenced_schema.schema_str or ""

    def _call_registry(self, request: Callable[..., T], *arguments: Any, not_found_message: str = "") -> T:
        """Return `request(*arguments)`, or raise `RegistryUnavailableError`.

        If `not_found_message` is given, an unknown schema raises `InvalidMessageError` with that text.
        """
        try:
            return request(*arguments)
        except SchemaRegistryError as error:
            # A 404 without the registry's error code indicates a wrong URL.
            if not_found_message and (error.http_status_code, error.error_code) == _SCHEMA_NOT_FOUND:
                raise InvalidMessageError(not_found_message) from None
            raise RegistryUnavailableError(
                f"kafka.registry_url returned HTTP {error.http_status_code}."
            ) from None
        except Exception as error:  # The client propagates HTTP library errors and response parsing errors.
            raise RegistryUnavailableError(
                f"Cannot use kafka.registry_url ({type(error).__name__}: {error})."
            ) from None


def _create_avro_transcoder(schema_text: str, imports: dict[str, str]) -> Transcoder:
    named_schemas: dict[str, Any] = {}
    for imported_text in imports.values():
        fastavro.parse_schema(json.loads(imported_text), named_schemas)
    schema = fastavro.parse_schema(json.loads(schema_text), named_schemas)
    return lambda data: _encode_json(fastavro.schemaless_reader(io.BytesIO(data), schema, None))


def _create_protobuf_transcoder(schema_text: str, imports: dict[str, str]) -> Transcoder:
    decode = protobuf.create_decoder(schema_text, imports)
    return lambda data: _encode_json(decode(data))


_TRANSCODER_FACTORIES: dict[str, Callable[[str, dict[str, str]], Transcoder]] = {
    "AVRO": _create_avro_transcoder,
    "PROTOBUF": _create_protobuf_transcoder,
    "JSON": lambda *_: bytes,  # The producer has already validated the payload against the schema.
}
