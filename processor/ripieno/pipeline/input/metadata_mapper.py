"""Decoding of item and user metadata in a custom message schema, such as a table's change stream."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from ripieno.pipeline.blocks.entries import Entry, SkippedInput
from ripieno.pipeline.input import fields
from ripieno.pipeline.input.fields import InvalidMessageError
from ripieno.pipeline.input.paths import MessageFilter, MessageView, compile_paths, extract_id_from_key
from ripieno.settings.inputs import ITEM_FIELDS, InputTopic
from ripieno_common.tabular.columns import AVAILABILITY_VALUES, normalize_name


class MetadataMapper:
    """Converts a message to the schema of the app's items or users topic, and validates it with `decode`."""

    def __init__(self, topic: InputTopic, decode: Callable[[bytes, bytes | None, int], list[Entry]]) -> None:
        self._decode, self._id_field = decode, "item" if topic.kind == "items" else "user"
        self._id_paths = compile_paths(getattr(topic, self._id_field))
        self._field_paths = {name: compile_paths(getattr(topic, name)) for name in ITEM_FIELDS}
        self._attribute_paths = {name: compile_paths(paths) for name, paths in topic.attributes.items()}
        self._filter = MessageFilter(topic.where, topic.unless)
        self._not_deleted_filter = MessageFilter({}, topic.deleted)

    def __call__(
        self, key: bytes | None, value: bytes | None, record_ms: int, headers: Any = None
    ) -> list[Entry]:
        """Return the record's update, or a skip if it is filtered.

        See `messages.Decoder`; `headers` is unused.
        """
        if value is None or value.strip() == b"null":
            return self._decode(self._extract_key_id(key), None, record_ms)
        try:
            return self._map_message(key, MessageView(fields.parse_json_object(value)), record_ms)
        except InvalidMessageError:
            if self._id_field == "item" and (withdrawn_id := self._find_withdrawn_id(key, value)):
                return self._decode(withdrawn_id, None, record_ms)
            raise

    def _map_message(self, key: bytes | None, view: MessageView, record_ms: int) -> list[Entry]:
        if not self._filter.matches_message(view):
            return [SkippedInput("filter")]
        encoded_id = self._extract_id(key, view)
        if not self._not_deleted_filter.matches_message(view):
            return self._decode(encoded_id, None, record_ms)
        message = {
            attribute: view.get_first_value(paths) for attribute, paths in self._attribute_paths.items()
        }
        if self._id_field == "item":
            item_fields = {field: view.get_first_value(paths) for field, paths in self._field_paths.items()}
            message = item_fields | {
                "available": _parse_availability(item_fields["available"]),
                "attributes": message,
            }
        return self._decode(encoded_id, msgspec.json.encode(message), record_ms)

    def _find_withdrawn_id(self, key: bytes | None, value: bytes) -> bytes | None:
        """Return the id of the item that the invalid message `value` withdraws, or None."""
        view = MessageView(fields.parse_json_leniently(value), fields.parse_json_leniently)
        if type(view.message) is not dict or not self._filter.matches_message(view):
            return None
        available = _parse_availability(view.get_first_value(self._field_paths["available"]))
        is_withdrawn = available is False or not self._not_deleted_filter.matches_message(view)
        return self._extract_id(key, view) if is_withdrawn else None

    def _extract_id(self, key: bytes | None, view: MessageView) -> bytes:
        """Return the id in the message `view`, or else in the record `key`. It may be invalid UTF-8."""
        message_id = view.get_first_id(self._id_paths, self._id_field)
        return message_id.encode(errors="surrogatepass") if message_id else self._extract_key_id(key)

    def _extract_key_id(self, key: bytes | None) -> bytes:
        """Return the id in the record `key`, which is plain text, a JSON string or a JSON object."""
        if key and key.lstrip()[:1] == b'"':
            return fields.parse_required_name(fields.parse_json(key), "the key").encode()
        if key and key.lstrip()[:1] == b"{":
            key = (extract_id_from_key(key, self._id_paths, "the key") or "").encode()
        if not key:
            raise InvalidMessageError(f"{self._id_field} is missing from both the message and its key")
        return key


def _parse_availability(value: Any) -> Any:
    """Convert a stock count or a label such as `in stock` to a bool, as in an items file.

    Other values are returned unchanged.
    """
    if type(value) is not str:
        return value > 0 if type(value) in (int, float) else value
    with suppress(ValueError):
        return float(value) > 0
    return AVAILABILITY_VALUES.get(normalize_name(value), value)
