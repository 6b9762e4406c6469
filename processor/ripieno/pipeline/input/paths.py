"""Dotted field paths into the JSON messages of a mapped topic, and filters on them."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from ripieno.pipeline.input import fields
from ripieno.pipeline.input.fields import InvalidMessageError
from ripieno.settings.inputs import ARRAY_MARKER

FilterConditions = Mapping[str, Iterable[Any]]


class MissingFieldError(InvalidMessageError):
    """A required field is missing.

    The element is skipped; the message is rejected if it has no other entry.
    """


class FieldPath(NamedTuple):
    """A parsed path. `segments` start at the array element if `is_element_relative`, else at the message."""

    is_element_relative: bool
    segments: tuple[str, ...]


def compile_paths(paths: Iterable[str]) -> list[FieldPath]:
    """Parse dotted `paths`, such as `user.id` or `products[].sku`."""
    return [
        FieldPath(ARRAY_MARKER in path, tuple(filter(None, path.rpartition(ARRAY_MARKER)[2].split("."))))
        for path in paths
    ]


def _resolve_path(value: Any, segments: tuple[str, ...], parse_json: Callable[[bytes], Any]) -> Any:
    """Return the value at `segments`, or None if absent.

    Strings with embedded JSON are decoded on the way, by `parse_json`.
    """
    for segment in segments:
        if type(value) is str and value.startswith(("{", "[")):
            value = parse_json(value.encode(errors="replace"))
        if type(value) is dict:
            value = value.get(segment)
        elif type(value) is list and segment.isdecimal() and int(segment) < len(value):
            value = value[int(segment)]
        else:
            return None
    return value


class MessageView:
    """Field access to a decoded message and to `element`, the current element of its array.

    `parse_json` decodes JSON that is embedded in a string.
    """

    def __init__(self, message: Any, parse_json: Callable[[bytes], Any] = fields.parse_json) -> None:
        self.message, self._parse_json = message, parse_json
        self.element: Any = None
        # Paths outside the array are resolved once, which keeps the cost linear in the message size.
        self._cache: dict[FieldPath, Any] = {}

    def get_value(self, path: FieldPath) -> Any:
        if path.is_element_relative:
            return _resolve_path(self.element, path.segments, self._parse_json)
        if path not in self._cache:
            self._cache[path] = _resolve_path(self.message, path.segments, self._parse_json)
        return self._cache[path]

    def get_first_value(self, paths: list[FieldPath]) -> Any:
        """Return the first value at `paths` that is neither null nor an empty string, or None."""
        for path in paths:
            if (value := self.get_value(path)) is not None and value != "":
                return value
        return None

    def get_first_id(self, paths: list[FieldPath], field: str) -> str | None:
        """Return the first id at `paths` that is not missing or a placeholder like `undefined`, or None."""
        for path in paths:
            if (parsed_id := fields.parse_optional_id(self.get_value(path), field)) is not None:
                return parsed_id
        return None

    def get_required_id(self, paths: list[FieldPath], field: str) -> str:
        """Return the result of `get_first_id`, or raise `MissingFieldError` for `field` if there is none."""
        if (parsed_id := self.get_first_id(paths, field)) is None:
            raise MissingFieldError(f"{field} is missing, or a placeholder such as undefined")
        return parsed_id

    def has_value_in(self, path: FieldPath, values: set[str | None]) -> bool:
        return _normalize_filter_value(self.get_value(path)) in values


class MessageFilter:
    """Passes a message that matches every `where` condition and no `unless` condition."""

    def __init__(self, where: FilterConditions, unless: FilterConditions) -> None:
        self._conditions = [
            (path, set(map(_normalize_filter_value, values)), should_match)
            for conditions, should_match in ((where, True), (unless, False))
            for path, values in zip(compile_paths(conditions), conditions.values(), strict=True)
        ]

    def matches_message(self, view: MessageView) -> bool:
        return all(
            view.has_value_in(path, values) == should_match for path, values, should_match in self._conditions
        )


def extract_id_from_key(key: bytes, paths: list[FieldPath], field: str) -> str | None:
    """Return the id in a Debezium record `key`, or None.

    The key is a JSON object of the primary key columns, so the last segment of each of `paths` is looked up,
    at the top level and under `payload`. `field` names the key in errors.
    """
    names = [segment for path in paths for segment in path.segments[-1:]]
    key_paths = [FieldPath(False, segments) for name in names for segments in ((name,), ("payload", name))]
    return MessageView(fields.parse_json(key)).get_first_id(key_paths, field)


def _normalize_filter_value(value: Any) -> str | None:
    """Return `value` as a string for comparison: `1` equals `"1"` and `1.0`, and null equals `""`."""
    if type(value) in (dict, list):
        return None
    if type(value) is bool:
        return str(value).lower()
    return "" if value is None else str(int(value) if type(value) is float and value.is_integer() else value)
