"""Decoding of events in a custom message schema, using the field paths of an `InputTopic`."""

from collections.abc import Iterable
from typing import Any

from ripieno.pipeline.blocks.codec import MAX_ENTRIES, MAX_INPUT_BYTES
from ripieno.pipeline.blocks.entries import AliasUser, Entry, ForgetUser, Impression, InputEvent, SkippedInput
from ripieno.pipeline.input import fields
from ripieno.pipeline.input.fields import InvalidMessageError
from ripieno.pipeline.input.paths import (
    MessageFilter,
    MessageView,
    MissingFieldError,
    compile_paths,
    extract_id_from_key,
)
from ripieno.settings.inputs import InputTopic
from ripieno_common.protocol.limits import (
    ALIAS_TYPE,
    DAY_MS,
    FORGET_TYPE,
    IMPRESSION_TYPE,
    MAX_FAN_OUT,
    MAX_IMPRESSION_ITEMS,
    normalize_event_type,
)
from ripieno_common.protocol.user_kinds import VISITOR_USER, get_default_kind, infer_field_kinds

Headers = Iterable[tuple[str, Any]] | dict[str, Any] | None

NEW_KEY_HEADER, OLD_KEY_HEADER = "__debezium.newkey", "__debezium.oldkey"
"""Debezium emits a primary key change as a delete and a create, identified only by these headers."""
EPOCH_DAY_RANGE = range(3652, 100_000)
"""Days since 1970, from 1980 on: Debezium's DATE encoding. As Unix seconds, all are before 1970-01-03."""
COMPACT_DATE_RANGE = range(19_700_101, 21_000_101)
"""Dates encoded as the integer YYYYMMDD."""


def _parse_mapped_time(value: Any, record_ms: int) -> int:
    """Return `value` in Unix ms, reading integers in the two date ranges as dates, not as Unix seconds."""
    if type(value) is int:
        if value in EPOCH_DAY_RANGE:
            value *= DAY_MS
        elif value in COMPACT_DATE_RANGE:
            value = str(value)
    return fields.parse_event_time(value, record_ms, allow_any_unit=True)


def _merge_impressions(entries: list[Entry]) -> list[Entry]:
    """Return `entries` with impressions merged if they share user, timestamp, id, placement and variant."""
    impressions: dict[Any, Impression] = {}
    merged_entries = []
    for entry in entries:
        if type(entry) is InputEvent and (impression := entry.impression):
            merge_key = entry.user, entry.ts, entry.id, impression.placement, impression.variant
            merged = impressions.setdefault(merge_key, impression)
            if merged is not impression:
                merged.items += impression.items
                if len(merged.items) > MAX_IMPRESSION_ITEMS:
                    raise InvalidMessageError(f"the impression has over {MAX_IMPRESSION_ITEMS} items")
                continue
        merged_entries.append(entry)
    return merged_entries


def _infer_path_kinds(topic: InputTopic) -> list[int | None]:
    """Return the user kind of each path in `topic.user`, or None if it is unknown."""
    kinds = infer_field_kinds(topic.user, topic.previous)
    has_aliases = topic.previous != InputTopic.model_fields["previous"].default or topic.auto_alias
    has_aliases |= ALIAS_TYPE in map(normalize_event_type, (topic.types or {}).values())
    # A topic with logins has visitors. If no path is theirs, they share the paths of the accounts.
    return [None] * len(kinds) if has_aliases and VISITOR_USER not in kinds else kinds


class EventMapper:
    """Decoder for a mapped topic of events. A message with an array yields an event per element."""

    def __init__(self, topic: InputTopic) -> None:
        self._topic = topic
        self._since_ms = topic.since_ms or 0
        self._array_paths = compile_paths(topic.array_paths)
        self._user_paths = compile_paths(topic.user)
        self._user_kinds = _infer_path_kinds(topic)
        self._item_paths = compile_paths(topic.item)
        self._ts_paths = compile_paths(topic.ts)
        self._type_paths = compile_paths(topic.type)
        self._id_paths = compile_paths(topic.id)
        self._previous_paths = compile_paths(topic.previous)
        types = topic.types or {}
        self._type_map = {
            normalize_event_type(source_type): target_type for source_type, target_type in types.items()
        } | types
        self._element_id_paths = [path for path in self._id_paths if path.is_element_relative]
        self._value_paths = compile_paths(topic.value)
        self._quantity_paths = compile_paths(topic.quantity)
        self._placement_paths = compile_paths(topic.placement)
        self._variant_paths = compile_paths(topic.variant)
        self._filter = MessageFilter(topic.where, topic.unless)

    def __call__(
        self, key: bytes | None, value: bytes | None, record_ms: int, headers: Headers = None
    ) -> list[Entry]:
        """Return the entries of one record, at least one. Raise `InvalidMessageError` if it is invalid.

        Args:
            key: Unused.
            value: The JSON message, or None for a tombstone, which is skipped.
            record_ms: The record's timestamp in Unix ms, and the default event time.
            headers: The record's Kafka headers, which identify Debezium's key changes.
        """
        header_values = dict(headers or ())
        # Change data capture (CDC) topics emit a tombstone after each delete.
        if value is None or OLD_KEY_HEADER in header_values:
            return [SkippedInput("filter")]
        view = MessageView(fields.parse_json(value))
        if type(view.message) is not dict and (
            type(view.message) is not list or self._topic.array_paths != {""}
        ):
            raise InvalidMessageError("the message is not a JSON object")
        entries = self._build_entries(view, record_ms)
        if NEW_KEY_HEADER in header_values:
            entries = [self._map_key_change(entry, header_values[NEW_KEY_HEADER]) for entry in entries]
        if len(entries) > 1 and (
            len(entries) > MAX_ENTRIES or fields.count_input_bytes(entries) > MAX_INPUT_BYTES
        ):
            raise InvalidMessageError(
                f"the message expands to over {MAX_ENTRIES} entries or {MAX_INPUT_BYTES} bytes; split it"
            )
        return entries or [SkippedInput("filter")]

    def _build_entries(self, view: MessageView, record_ms: int) -> list[Entry]:
        """Return the entries of all array elements that pass the filter.

        An element that lacks a required field is counted as skipped. Its `MissingFieldError` is raised only
        if the message yields no entry.
        """
        entries: list[Entry] = []
        missing_errors: list[MissingFieldError] = []
        last_alias = None
        for element_index, element in enumerate(self._get_elements(view)):
            view.element = element
            if not self._filter.matches_message(view):
                continue
            if (
                self._topic.auto_alias
                and (alias := self._build_alias(view, record_ms))
                and alias != last_alias
            ):
                entries.append(last_alias := alias)
            try:
                entry = self._build_entry(view, element_index, record_ms)
                if entry is not None and entry != last_alias:
                    entries.append(entry)
            except MissingFieldError as error:
                missing_errors.append(error)
        entries = _merge_impressions(entries)
        if missing_errors and not entries:
            raise missing_errors[0]
        return [*entries, SkippedInput("incomplete", len(missing_errors))] if missing_errors else entries

    def _get_elements(self, view: MessageView) -> list[Any]:
        """Return the array's elements. A missing or empty array gives `[None]`, so other paths apply."""
        array = view.get_first_value(self._array_paths)
        if type(array) is str and array.startswith("["):
            array = fields.parse_json(array.encode())
        if type(array) is not list:
            return [array]
        if len(array) > MAX_FAN_OUT:
            raise InvalidMessageError(f"the array has over {MAX_FAN_OUT} elements; split the message")
        return array or [None]

    def _build_entry(self, view: MessageView, element_index: int, record_ms: int) -> Entry | None:
        """Return the entry of the current element, or None if it is excluded, as by `types` or `since`."""
        event_type = fields.parse_optional_name(view.get_first_value(self._type_paths), "type")
        if event_type is None:
            event_type = self._topic.default_type
            if event_type is None and self._topic.types is not None:
                raise MissingFieldError("type is missing")
        elif self._topic.types is not None and not (
            event_type := self._type_map.get(event_type)
            or self._type_map.get(normalize_event_type(event_type))
        ):
            return None
        # `forget` and `alias` use the record timestamp, so that a wrong client clock cannot block an erasure.
        normalized_type = event_type and normalize_event_type(event_type)
        if normalized_type == FORGET_TYPE:
            return (
                ForgetUser(view.get_required_id(self._user_paths, "user"), record_ms)
                if record_ms >= self._since_ms
                else None
            )
        if normalized_type == ALIAS_TYPE:
            view.get_required_id(self._user_paths, "user")
            return self._build_alias(view, record_ms)

        ts = _parse_mapped_time(view.get_first_value(self._ts_paths), record_ms)
        if ts < self._since_ms:
            return None
        event_id = view.get_first_id(self._id_paths, "id")
        if normalized_type == IMPRESSION_TYPE:
            return self._build_impression(view, ts, event_id)
        if (
            element_index
            and event_id is not None
            and event_id != view.get_first_id(self._element_id_paths, "id")
        ):
            # Two elements can be equal, such as order lines of one product, and neither is a redelivery.
            event_id = f"{event_id}#{element_index}"
        user = view.get_required_id(self._user_paths, "user")
        item = view.get_required_id(self._item_paths, "item")
        value = fields.parse_amount(view.get_first_value(self._value_paths), "value") or 0.0
        if value:
            quantity = fields.parse_amount(view.get_first_value(self._quantity_paths), "quantity")
            if quantity is not None:
                value = fields.parse_amount(value * quantity, "value") or 0.0
        user_kind = self._get_user_kind(view, user, get_default_kind(ts, record_ms))
        return InputEvent(user, item, ts, event_type, event_id, value, user_kind=user_kind)

    def _get_user_kind(self, view: MessageView, user: str, default: int) -> int:
        """Return the kind of `user` according to the paths at which `view` has it, or else `default`."""
        if user in map(view.get_value, self._previous_paths):  # Some sites copy the anonymous id to the user.
            return VISITOR_USER
        for path, kind in zip(self._user_paths, self._user_kinds, strict=True):
            if view.get_first_id([path], "user") is not None:
                return default if kind is None else kind
        return default

    def _build_impression(self, view: MessageView, ts: int, event_id: str | None) -> InputEvent:
        if type(items := view.get_first_value(self._item_paths)) is not list:
            items = [view.get_required_id(self._item_paths, "item")]
        impression = fields.parse_impression(
            items, view.get_first_value(self._placement_paths), view.get_first_value(self._variant_paths)
        )
        return InputEvent.from_impression(
            view.get_required_id(self._user_paths, "user"), ts, impression, event_id
        )

    def _build_alias(self, view: MessageView, record_ms: int) -> AliasUser | None:
        user = view.get_first_id(self._user_paths, "user")
        previous = view.get_first_id(self._previous_paths, "previous")
        if user is None or previous is None or previous == user or record_ms < self._since_ms:
            return None
        return AliasUser(user, previous, record_ms)

    def _map_key_change(self, entry: Entry, new_key: Any) -> Entry:
        """Convert the `forget` of a primary key change into an alias to `new_key`, and skip any other entry.

        The row was not deleted, so the user's history must be retained.
        """
        if type(entry) is ForgetUser and type(new_key) is bytes:
            user = extract_id_from_key(new_key, self._user_paths, "the new key")
            if user is not None and user != entry.user:
                return AliasUser(user, entry.user, entry.ts, is_key_change=True)
        return SkippedInput("filter")
