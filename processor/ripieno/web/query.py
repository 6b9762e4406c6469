"""Parsing of a request's path, query string and JSON body into a msgspec struct."""

from typing import Any, Generic, TypeVar

import msgspec
from aiohttp import web

from ripieno.errors import UserError
from ripieno.pipeline.input import fields
from ripieno.pipeline.serving.parameters import Parameter, get_parameters
from ripieno.web.responses import HttpError

QueryT = TypeVar("QueryT", bound=msgspec.Struct)

MAX_URL_BYTES = 65_536
MAX_BODY_BYTES = 1 << 20

_MAX_QUOTED_LENGTH = 40


class QueryParser(Generic[QueryT]):
    """A parser that derives its parameters, types and limits from the fields of `query_type`."""

    def __init__(self, query_type: type[QueryT]) -> None:
        self._query_type = query_type
        self.parameters = {parameter.name: parameter for parameter in get_parameters(query_type)}
        self._names_by_keyword = {parameter.keyword: name for name, parameter in self.parameters.items()}
        self._required_names = [name for name, parameter in self.parameters.items() if parameter.is_required]

    def parse_request(self, request: web.Request, body: bytes = b"") -> QueryT:
        """Parse the URL of `request` and the JSON object in `body`, or raise `HttpError`.

        An empty value is treated as absent, since forms and URL templates send one for an unset field.
        """
        texts_by_name: dict[str, list[str]] = {}
        for name, text in (*request.match_info.items(), *request.query.items()):
            self._get_parameter(name)
            if text:
                texts_by_name.setdefault(name, []).append(text)
        for name, value in _parse_body(body).items() if body else ():
            parameter = self._get_parameter(self._names_by_keyword.get(name, name))
            if type(value) is list and not parameter.is_repeated:
                raise HttpError(parameter.error_message)
            if value not in (None, ""):
                texts = value if type(value) is list else [value]
                texts_by_name.setdefault(parameter.name, []).extend(
                    _to_query_text(parameter, element) for element in texts
                )
        values = {}
        for name, texts in texts_by_name.items():
            parameter = self.parameters[name]
            values[parameter.keyword] = _convert_value(parameter, texts)
        for name in self._required_names:
            if name not in texts_by_name:
                raise HttpError(f"{name} is missing.")
        return self._query_type(**values)

    def _get_parameter(self, name: str) -> Parameter:
        if name not in self.parameters:
            allowed = ", ".join(self.parameters)
            raise HttpError(f"There is no parameter {name[:_MAX_QUOTED_LENGTH]!r} here. Use {allowed}.")
        return self.parameters[name]


def _parse_body(body: bytes) -> dict[str, Any]:
    try:
        return fields.parse_json_object(body, MAX_BODY_BYTES)
    except fields.InvalidMessageError as error:
        raise HttpError(f"Invalid request body: {error.reason}.") from None


def _to_query_text(parameter: Parameter, value: Any) -> str:
    """Convert `value` from a JSON body to its query-string form."""
    if type(value) is bool and not parameter.is_text:
        return str(value).lower()
    try:
        return value if type(value) is str else fields.parse_required_name(value, "")
    except fields.InvalidMessageError:
        raise HttpError(parameter.error_message) from None


def _convert_value(parameter: Parameter, texts: list[str]) -> object:
    """Convert and validate `texts`: a list for a repeated `parameter`, and otherwise a single value."""
    try:
        # Invalid UTF-8 arrives as lone surrogates, which no id contains and JSON cannot encode.
        "".join(texts).encode()
        values = parameter.convert_values(texts)
    except (UnicodeError, UserError):
        raise HttpError(parameter.error_message) from None
    if not parameter.is_repeated:
        if values.count(values[0]) < len(values):
            raise HttpError(f"{parameter.name} has two different values.")
        return values[0]
    if parameter.max_count and len(values) > parameter.max_count:
        raise HttpError(f"{parameter.name} may be given at most {parameter.max_count} times.")
    return values
