"""Decoders from input topic messages to log entries: the part of intake that is independent of Kafka."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import msgspec

from ripieno.errors import UserError
from ripieno.pipeline.blocks.entries import (
    AliasUser,
    Entry,
    ForgetUser,
    InputEvent,
    ItemAttributes,
    ItemUpdate,
    SkippedInput,
    UserUpdate,
)
from ripieno.pipeline.input import fields
from ripieno.pipeline.input.event_mapper import EventMapper, Headers
from ripieno.pipeline.input.fields import InvalidMessageError, count_input_bytes
from ripieno.pipeline.input.metadata_mapper import MetadataMapper
from ripieno.settings import Settings
from ripieno.settings.inputs import InputTopic
from ripieno_common.protocol import limits
from ripieno_common.protocol.limits import (
    ALIAS_TYPE,
    FORGET_TYPE,
    IMPRESSION_TYPE,
    MAX_CLOCK_LEAD_MS,
    MAX_CLOCK_SKEW_MS,
    MAX_NAME_LENGTH,
    MIN_UNIX_TIME_MS,
    MIN_UNIX_TIME_US,
    PADDING_CHARACTERS,
)
from ripieno_common.protocol.user_kinds import USER_KINDS_BY_NAME, get_default_kind

if TYPE_CHECKING:
    from ripieno_producers.logs import Log

__all__ = [
    "MAX_CLOCK_LEAD_MS",
    "Decoder",
    "InvalidMessageError",
    "build_decoders",
    "count_input_bytes",
    "decode_event",
    "decode_item",
    "decode_user",
    "iter_metadata_entries",
]

T = TypeVar("T")

_FILTERED = SkippedInput("filter")

Decoder = Callable[[bytes | None, bytes | None, int], list[Entry]]
"""Maps (key, value, record timestamp in Unix ms) to at least one entry, and no more than fit in a block.

Raises `InvalidMessageError` for an invalid message.
"""


def build_decoders(settings: Settings) -> dict[str, Decoder]:
    """Return a decoder for each input topic of `settings`, with the app's item and user topics first.

    Raises `UserError` if a topic would be consumed twice.
    """
    app = settings.app
    decoder_by_topic: dict[str, Decoder] = {
        f"{app}.items": decode_item,
        f"{app}.users": decode_user,
        f"{app}.events": decode_event,
    }
    for topic in dict.fromkeys(input_topic.topic for input_topic in settings.inputs):
        topic_inputs = [input_topic for input_topic in settings.inputs if input_topic.topic == topic]
        if topic in decoder_by_topic or len({input_topic.kind for input_topic in topic_inputs}) < len(
            topic_inputs
        ):
            raise UserError(
                f"inputs: the topic {topic} is already consumed, and would be learned twice. "
                "Remove the duplicate input."
            )
        decoder_by_topic[topic] = MappedTopicDecoder(topic_inputs)
    return decoder_by_topic


class MappedTopicDecoder:
    """Decoder that applies all of a topic's mappings, so one table can yield attributes and `forget`s."""

    def __init__(self, inputs: list[InputTopic]) -> None:
        metadata_decoders = {"items": decode_item, "users": decode_user}
        self._mappers: list[EventMapper | MetadataMapper] = [
            MetadataMapper(topic, metadata_decoders[topic.kind])
            if topic.kind in metadata_decoders
            else EventMapper(topic)
            for topic in inputs
        ]

    def __call__(
        self, key: bytes | None, value: bytes | None, record_ms: int, headers: Headers = None
    ) -> list[Entry]:
        """See `Decoder`. A withdrawal or `forget` applies even if another mapping rejects the message."""
        entries: list[Entry] = []
        errors: list[InvalidMessageError] = []
        for mapper in self._mappers:
            try:
                entries += mapper(key, value, record_ms, headers)
            except InvalidMessageError as error:
                errors.append(error)
        if not errors:
            return [entry for entry in entries if entry != _FILTERED] or [_FILTERED]
        if removals := list(filter(_is_removal, entries)):
            return [*removals, SkippedInput("incomplete")]
        raise errors[0]


def _is_removal(entry: Entry) -> bool:
    return type(entry) is ForgetUser or (type(entry) is ItemUpdate and not entry.available)


class _FastPathEvent(msgspec.Struct, gc=False, forbid_unknown_fields=True):
    """The message schema that `replay` writes. It is flat and needs no conversion, so one call decodes it."""

    user: str
    item: str
    ts: Annotated[int, msgspec.Meta(ge=MIN_UNIX_TIME_MS, lt=MIN_UNIX_TIME_US)]
    type: str | None = None
    id: str | None = None
    user_kind: str = ""


_INVALID_IDS, _NON_EVENT_TYPES = limits.PLACEHOLDER_IDS | {""}, {FORGET_TYPE, ALIAS_TYPE, ""}
_decode_fast_path = msgspec.json.Decoder(_FastPathEvent).decode


def decode_event(key: bytes | None, value: bytes | None, record_ms: int) -> list[Entry]:
    """Decode a message of the events topic: an interaction, impression, alias or `forget`. See `Decoder`."""
    if value is None:
        raise InvalidMessageError("the record value is null; expected a JSON object")
    # No field of a message this short can exceed MAX_NAME_LENGTH.
    if len(value) <= MAX_NAME_LENGTH:
        try:
            event = _decode_fast_path(value)
        except (msgspec.DecodeError, UnicodeError):
            pass
        else:
            user, item, event_type, event_id = event.user, event.item, event.type, event.id
            if (
                user.strip(PADDING_CHARACTERS).lower() not in _INVALID_IDS
                and item.strip(PADDING_CHARACTERS).lower() not in _INVALID_IDS
                and event.ts - MAX_CLOCK_SKEW_MS <= record_ms
                and (
                    event_type is None or event_type.strip(PADDING_CHARACTERS).lower() not in _NON_EVENT_TYPES
                )
                and (event_id is None or event_id.strip(PADDING_CHARACTERS))
            ):
                user_kind = USER_KINDS_BY_NAME.get(event.user_kind, get_default_kind(event.ts, record_ms))
                return [InputEvent(user, item, event.ts, event_type, event_id, user_kind=user_kind)]
    return [_parse_event(fields.parse_json_object(value), record_ms)]


def _parse_event(message: dict[str, Any], record_ms: int) -> Entry:
    event_type = fields.parse_optional_name(message.get("type"), "type")
    normalized_type = event_type and limits.normalize_event_type(event_type)
    if normalized_type == FORGET_TYPE:
        # Accept placeholder ids here, since a model trained by release 0.1.0 can contain them.
        user = fields.parse_required_name(message.get("user"), "user")
        return ForgetUser(user, record_ms, fields.parse_deletion_time(message.get("ts"), record_ms))
    user = fields.parse_required_id(message.get("user"), "user")
    if normalized_type == ALIAS_TYPE:
        previous = fields.parse_required_id(message.get("previous"), "previous")
        return SkippedInput("filter") if previous == user else AliasUser(user, previous, record_ms)
    is_impression = normalized_type == IMPRESSION_TYPE and ("items" in message or "item" not in message)
    item = "" if is_impression else fields.parse_required_id(message.get("item"), "item")
    ts = fields.parse_event_time(message.get("ts"), record_ms)
    event_id = fields.parse_optional_name(message.get("id"), "id")
    if is_impression:
        impression = fields.parse_impression(*map(message.get, ("items", "placement", "variant")))
        return InputEvent.from_impression(user, ts, impression, event_id)
    value = fields.parse_amount(message.get("value"), "value") or 0.0
    # An unknown `user_kind` is ignored, as an unknown field is.
    user_kind = USER_KINDS_BY_NAME.get(str(message.get("user_kind")), get_default_kind(ts, record_ms))
    return InputEvent(user, item, ts, event_type, event_id, value, user_kind=user_kind)


def decode_item(key: bytes | None, value: bytes | None, record_ms: int) -> list[Entry]:
    """Decode a message of the items topic. `key` is the item id; a null `value` withdraws the item.

    A withdrawal is never rejected for its metadata: an invalid field keeps its default.
    """
    item = _parse_key(key)
    try:
        message = None if value is None else _parse_nullable_object(value)
    except InvalidMessageError:
        message = fields.parse_json_leniently(value or b"")
        if type(message) is not dict or message.get("available") != 0:  # JSON's false equals 0.
            raise
        message = None
    if message is None:
        return [ItemUpdate(item, available=False)]
    if (available := message.get("available")) not in (None, True, False):
        raise InvalidMessageError("available must be true or false")
    update = ItemUpdate(item, available=available is None or bool(available))
    for name, parse_field in _ITEM_FIELD_PARSERS.items():
        try:
            if (raw_value := message.get(name)) is not None:
                setattr(update, name, parse_field(raw_value))
        except InvalidMessageError:
            if update.available:
                raise
    return [update]


def _parse_item_attributes(value: Any) -> ItemAttributes:
    if type(attributes := value or {}) is not dict:
        raise InvalidMessageError("attributes must be a JSON object")
    return _parse_attributes(attributes, _parse_item_attribute)


def _parse_embedding(numbers: Any) -> tuple[float, ...]:
    if type(numbers) is not list or not {*map(type, numbers)} <= {int, float}:
        raise InvalidMessageError("embedding must be a list of numbers")
    if (
        len(numbers) > limits.MAX_EMBEDDING_LENGTH
        or max(map(abs, numbers), default=0) > limits.MAX_NUMERIC_VALUE
    ):
        raise InvalidMessageError(
            f"embedding has over {limits.MAX_EMBEDDING_LENGTH} numbers, "
            f"or one of magnitude over {limits.MAX_NUMERIC_VALUE:g}"
        )
    return tuple(map(float, numbers))


def _parse_categories(value: Any) -> tuple[str, ...]:
    names = value if type(value) is list else [value]
    if len(names) > limits.MAX_CATEGORIES:
        raise InvalidMessageError(f"the item has over {limits.MAX_CATEGORIES} categories")
    return tuple(
        dict.fromkeys(filter(None, [fields.parse_optional_name(name, "a category") for name in names]))
    )


_ITEM_FIELD_PARSERS: dict[str, Callable[[Any], Any]] = {
    "title": lambda value: fields.parse_optional_name(value, "title", limits.MAX_TEXT_LENGTH),
    "expires": lambda value: max(0, min(fields.parse_timestamp_ms(value, "expires"), limits.MAX_TIME_MS)),
    "categories": _parse_categories,
    "parent": lambda value: fields.parse_optional_id(value, "parent"),
    "attributes": _parse_item_attributes,
    "embedding": _parse_embedding,
}
"""The parser of a non-null value, for each metadata field of `ItemUpdate`."""


def decode_user(key: bytes | None, value: bytes | None, record_ms: int) -> list[Entry]:
    """Decode a message of the users topic. `key` is the user id; a null `value` clears the attributes."""
    user = _parse_key(key)
    message = {} if value is None else _parse_nullable_object(value) or {}
    message.pop("user", None)
    return [UserUpdate(user, _parse_attributes(message, _parse_attribute), record_ms)]


def _parse_attributes(message: dict[str, Any], parse_value: Callable[[Any], T | None]) -> dict[str, T]:
    if len(message) > limits.MAX_ATTRIBUTES:
        raise InvalidMessageError(f"the message has over {limits.MAX_ATTRIBUTES} attributes")
    if any(len(name) > MAX_NAME_LENGTH for name in message):
        raise InvalidMessageError(f"an attribute's name is over {MAX_NAME_LENGTH} characters")
    return {
        name: value for name, raw_value in message.items() if (value := parse_value(raw_value)) is not None
    }


def _parse_item_attribute(value: Any) -> str | float | tuple[str, ...] | None:
    """Return a scalar attribute, or a list as a tuple of distinct strings. Return None if it is empty."""
    if type(value) is not list:
        return _parse_attribute(value)
    if len(value) > limits.MAX_ATTRIBUTE_VALUES:
        raise InvalidMessageError(f"an attribute has over {limits.MAX_ATTRIBUTE_VALUES} values")
    texts = (
        str(element).removesuffix(".0") if type(element) is float else element
        for element in map(_parse_attribute, value)
    )
    return tuple(dict.fromkeys(element for element in texts if type(element) is str)) or None


def _parse_attribute(value: Any) -> str | float | None:
    if type(value) is bool:
        return str(value).lower()
    if type(value) in (dict, list):
        raise InvalidMessageError("attributes must be flat: strings, numbers or booleans")
    if type(value) in (int, float):
        if abs(value) > limits.MAX_NUMERIC_VALUE:
            raise InvalidMessageError(f"an attribute's magnitude is over {limits.MAX_NUMERIC_VALUE:g}")
        return float(value)
    return fields.parse_optional_name(value, "an attribute", limits.MAX_TEXT_LENGTH)


def _parse_nullable_object(value: bytes) -> dict[str, Any] | None:
    """Return the JSON object in `value`, or None for `null`, which some serializers use as a tombstone."""
    return None if value.strip() == b"null" else fields.parse_json_object(value)


def _parse_key(key: bytes | None) -> str:
    try:
        text = (key or b"").decode()
    except UnicodeError:
        raise InvalidMessageError("the key is not UTF-8 text") from None
    if text.startswith("\0"):
        raise InvalidMessageError("the key is binary; expected UTF-8 text")
    return fields.parse_required_id(text, "the key")


def iter_metadata_entries(log: "Log") -> Iterator[Entry]:
    """Yield the item updates and then the user updates of `log`.

    They are encoded and decoded as in `replay`, so that in-process and Kafka runs get identical entries.
    """
    from ripieno_common.protocol import wire

    for frame, encode, decode in (
        (log.items, wire.encode_items, decode_item),
        (log.users, wire.encode_users, decode_user),
    ):
        if frame is not None:
            for key, value in encode(frame).iter_rows():
                yield from decode(key.encode(), value.encode(), 0)
