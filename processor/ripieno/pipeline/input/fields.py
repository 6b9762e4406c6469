"""Validation of untrusted JSON, one field at a time. Invalid input raises only `InvalidMessageError`.

A `field` parameter is the name of the field in error messages.
"""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

import msgspec

from ripieno.pipeline.blocks.entries import Entry, Impression
from ripieno_common.protocol import limits

MAX_REASON_LENGTH = 200
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MILLISECOND = timedelta(milliseconds=1)
_UNIX_TIME_PATTERN = re.compile(r"(?![0-9]{8}$)-?[0-9]{1,30}(\.[0-9]{1,30})?")
"""A Unix time as text. Exactly eight digits are excluded: they are an ISO 8601 date."""


class InvalidMessageError(Exception):
    """An invalid message, which becomes a dead letter.

    `reason` is truncated to `MAX_REASON_LENGTH` ASCII characters. It must not quote the message, since it
    reaches heartbeats and the log, which erasure does not cover.
    """

    def __init__(self, reason: str) -> None:
        self.reason = reason.encode("ascii", "replace").decode()[:MAX_REASON_LENGTH]
        super().__init__(self.reason)


def parse_json(data: bytes, max_bytes: int = limits.MAX_MESSAGE_BYTES) -> Any:
    """Decode `data`: UTF-8 JSON of at most `max_bytes` bytes and `MAX_NESTING_DEPTH` levels."""
    if len(data) > max_bytes:
        raise InvalidMessageError(f"the message is over {max_bytes} bytes")
    try:
        value = msgspec.json.decode(data.removeprefix(b"\xef\xbb\xbf"))
        is_too_deep = data.count(b"{") + data.count(b"[") > limits.MAX_NESTING_DEPTH and _is_too_deep(value)
    except RecursionError:
        is_too_deep = True
    except UnicodeError:
        raise InvalidMessageError("not JSON: the text is not UTF-8") from None
    except msgspec.DecodeError as error:
        cause = "it starts like a Schema Registry message" if data.startswith(b"\0") else error
        raise InvalidMessageError(f"not JSON: {cause}") from None
    if is_too_deep:
        raise InvalidMessageError(f"the message is nested more than {limits.MAX_NESTING_DEPTH} levels deep")
    return value


def parse_json_object(data: bytes, max_bytes: int = limits.MAX_MESSAGE_BYTES) -> dict[str, Any]:
    """Decode `data` as `parse_json` does, and require a JSON object."""
    if type(value := parse_json(data, max_bytes)) is not dict:
        raise InvalidMessageError("the message is not a JSON object")
    return value


def parse_json_leniently(data: bytes) -> Any:
    """Decode `data` that `parse_json` may reject, to find out whether it is a withdrawal.

    It accepts any size, NaN (as null), huge numbers, invalid Unicode and control characters, so the result
    must not enter the log unchecked. Returns None if `data` does not have the structure of JSON.
    """
    try:
        return json.loads(
            data.decode("utf-8-sig", "replace"),
            strict=False,
            parse_int=_parse_any_integer,
            parse_constant=lambda _: None,
        )
    except (ValueError, RecursionError):
        return None


def _parse_any_integer(text: str) -> int | float:
    """Python refuses to convert thousands of digits to an integer."""
    return int(text) if len(text) <= limits.MAX_NAME_LENGTH else float(text)


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(limits.MAX_NESTING_DEPTH + 1):
        if not (containers := [node for node in level if type(node) in (dict, list)]):
            return False
        level = [
            child for parent in containers for child in (parent.values() if type(parent) is dict else parent)
        ]
    return True


def parse_optional_name(value: Any, field: str, max_length: int = limits.MAX_NAME_LENGTH) -> str | None:
    """Return an id or label of at most `max_length` characters, or None if `value` is null or blank.

    `42`, `42.0` and `"42"` are equivalent.
    """
    if type(value) is not str:
        if value is None:
            return None
        if type(value) is float and value.is_integer() and abs(value) < limits.MAX_EXACT_FLOAT:
            value = int(value)
        if type(value) is not int:
            raise InvalidMessageError(f"{field} must be a string or an exact integer")
        value = str(value)
    if len(value) > max_length:
        raise InvalidMessageError(f"{field} is over {max_length} characters")
    return value if value.strip(limits.PADDING_CHARACTERS) else None


def parse_required_name(value: Any, field: str) -> str:
    if (parsed := parse_optional_name(value, field)) is None:
        raise InvalidMessageError(f"{field} is missing")
    return parsed


def parse_optional_id(value: Any, field: str) -> str | None:
    """Return a user, visitor or item id, or None if `value` is missing or a placeholder like `undefined`."""
    parsed = parse_optional_name(value, field)
    return None if parsed is None or limits.is_placeholder(parsed) else parsed


def parse_required_id(value: Any, field: str) -> str:
    """Return a user, visitor or item id. Reject a `value` that is missing or a placeholder."""
    if limits.is_placeholder(parsed := parse_required_name(value, field)):
        raise InvalidMessageError(f"{field} is a placeholder for a missing id, such as undefined or null")
    return parsed


def parse_timestamp_ms(value: Any, field: str, allow_any_unit: bool = False) -> int:
    """Return `value` in Unix ms, from Unix seconds, Unix milliseconds or ISO 8601 (UTC by default).

    The unit is inferred from the magnitude. `allow_any_unit` adds microseconds and nanoseconds.
    """
    if type(value) is str and _UNIX_TIME_PATTERN.fullmatch(value):
        value = float(value) if "." in value else int(value)
    if type(value) in (int, float):
        # Clamp to prevent overflow. No caller accepts a time at either bound.
        value = max(-1, min(value, limits.MAX_TIME_MS * 1_000_000))
        if value < limits.MIN_UNIX_TIME_MS:
            return round(value * 1000)
        if value < limits.MIN_UNIX_TIME_US or not allow_any_unit:
            return round(value)
        return round(value / (1000 if value < limits.MIN_UNIX_TIME_NS else 1_000_000))
    try:
        parsed = datetime.fromisoformat(value)
    except (TypeError, ValueError):
        raise InvalidMessageError(f"{field} is not Unix seconds, Unix milliseconds or ISO 8601") from None
    return (parsed.replace(tzinfo=parsed.tzinfo or UTC) - _EPOCH) // _MILLISECOND


def parse_event_time(value: Any, record_ms: int, allow_any_unit: bool = False) -> int:
    """Return an event's `ts` in Unix ms, given the record timestamp `record_ms`.

    Returns `record_ms` if `value` is missing or more than `MAX_CLOCK_SKEW_MS` after it. Rejects a time before
    1970, or more than `MAX_CLOCK_LEAD_MS` after `record_ms`.
    """
    time_ms = record_ms if value is None or value == "" else parse_timestamp_ms(value, "ts", allow_any_unit)
    if time_ms < 0:
        raise InvalidMessageError("ts is before 1970")
    if time_ms > record_ms + limits.MAX_CLOCK_LEAD_MS:
        raise InvalidMessageError("ts is in the future, more than a day after the record timestamp")
    if time_ms > limits.MAX_TIME_MS:
        raise InvalidMessageError("ts is in the future, after the year 9999")
    return time_ms if time_ms <= record_ms + limits.MAX_CLOCK_SKEW_MS else record_ms


def parse_deletion_time(value: Any, record_ms: int) -> int | None:
    """Return the `ts` of a `forget` in Unix ms, or None if missing or invalid: it must not block erasure."""
    try:
        return None if value is None else parse_event_time(value, record_ms)
    except InvalidMessageError:
        return None


def parse_amount(value: Any, field: str) -> float | None:
    """Return `value` as a float of magnitude at most `MAX_NUMERIC_VALUE`, or None if it is missing.

    Numeric strings are accepted, since many trackers and databases encode money as text.
    """
    if value is None or value == "":
        return None
    with suppress(ValueError, OverflowError):
        if type(value) in (int, float, str) and abs(number := float(value)) <= limits.MAX_NUMERIC_VALUE:
            return number
    raise InvalidMessageError(f"{field} must be a number of magnitude at most {limits.MAX_NUMERIC_VALUE:g}")


def parse_impression(items: Any, placement: Any, variant: Any) -> Impression:
    """Return the impression of the id list `items`, with the optional labels `placement` and `variant`."""
    if type(items) is not list or len(items) > limits.MAX_IMPRESSION_ITEMS:
        raise InvalidMessageError(f"items must be a list of at most {limits.MAX_IMPRESSION_ITEMS} ids")
    return Impression(
        tuple(parse_required_id(item, "an item") for item in items),
        parse_optional_name(placement, "placement", limits.MAX_LABEL_LENGTH),
        parse_optional_name(variant, "variant", limits.MAX_LABEL_LENGTH),
    )


def count_input_bytes(entries: Iterable[Entry]) -> int:
    """Return the serialized size of `entries`, as counted against `codec.MAX_INPUT_BYTES`."""
    return len(msgspec.msgpack.encode([msgspec.structs.astuple(entry) for entry in entries]))
