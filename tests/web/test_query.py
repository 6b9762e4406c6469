"""Tests that a parameter's parsing, error message and schema all derive from its struct field."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Annotated, Literal

import pytest
from msgspec import Meta
from yarl import URL

from ripieno.pipeline.serving.request import Name, Request
from ripieno.web.query import QueryParser
from ripieno.web.responses import HttpError


class ExtendedRequest(Request, frozen=True):
    """A request type with repeated, union-typed and optional parameters."""

    where: Annotated[Sequence[Name], Meta(max_length=2, description="Conditions.")] = ()
    repeats: Annotated[bool | Literal["only"] | None, Meta(description="Items from the history.")] = None
    placement: Annotated[Name | None, Meta(description="A named request.")] = None


PARSER = QueryParser(ExtendedRequest)


def parse_query(query, **path_parameters):
    return PARSER.parse_request(SimpleNamespace(match_info=path_parameters, query=URL(f"/?{query}").query))


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("", ExtendedRequest()),
        ("where=a<1&where=b&category=7&n=5", ExtendedRequest(where=["a<1", "b"], categories=["7"], n=5)),
        ("repeats=False&placement=null", ExtendedRequest(repeats=False, placement="null")),
        ("repeats=only", ExtendedRequest(repeats="only")),
    ],
)
def test_text_is_converted_to_field_type(query, expected):
    assert parse_query(query) == expected


@pytest.mark.parametrize(
    ("query", "path_parameters", "reason"),
    [
        ("repeats=often", {}, "repeats must be true or false or only."),
        ("where=a&where=b&where=c", {}, "where may be given at most 2 times."),
        ("", {"placement": "\udcff"}, "placement must be UTF-8 text of at most 512 characters."),
    ],
)
def test_error_message_is_derived_from_field_type(query, path_parameters, reason):
    with pytest.raises(HttpError) as exc_info:
        parse_query(query, **path_parameters)
    assert str(exc_info.value) == reason


def test_schemas_include_limits():
    schemas = {name: parameter.build_schema() for name, parameter in PARSER.parameters.items()}
    assert schemas["n"] == {"type": "integer", "minimum": 1, "maximum": 100}
    assert schemas["explain"] == {"type": "boolean", "default": False}
    assert schemas["repeats"] == {"anyOf": [{"type": "boolean"}, {"enum": ["only"]}]}
    assert schemas["where"] == {"type": "array", "items": {"type": "string", "maxLength": 512}, "maxItems": 2}
