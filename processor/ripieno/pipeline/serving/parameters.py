"""Request parameters derived from struct fields: conversion, validation and JSON schema."""

from collections.abc import Sequence
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

import msgspec
from msgspec import inspect
from msgspec.structs import FieldInfo

from ripieno.errors import UserError


class Parameter:
    """One request parameter, built from a struct `field` annotated as `request.py` describes."""

    def __init__(self, field: FieldInfo) -> None:
        self.keyword = field.name
        """The Python keyword argument."""
        self.name = field.encode_name
        """The URL query parameter."""
        self.is_required = field.required
        outer_type, *_, meta = get_args(field.type)
        self.description: str = meta.description
        self.is_repeated = any(
            get_origin(value_type) is Sequence for value_type in (outer_type, *get_args(outer_type))
        )
        self.max_count: int | None = meta.max_length if self.is_repeated else 1
        self._default, self._value_types = field.default, _flatten_types(field.type)
        self.is_text = all(
            isinstance(_get_type_info(value_type), inspect.StrType) for value_type in self._value_types
        )
        self.error_message = f"{self.name} must be {' or '.join(map(_describe_type, self._value_types))}."
        # msgspec caches type information for structs, but would analyze a bare type on every call.
        self._wrapper_structs: list[Any] = [
            msgspec.defstruct("Values", [("values", list[value_type])], array_like=True)  # type: ignore[valid-type]
            for value_type in self._value_types
        ]

    def convert_values(self, values: list[Any]) -> list[Any]:
        """Return `values` converted to the first of the parameter's types that accepts them all.

        Strings are coerced to any type. Raises `UserError` if no type accepts them.
        """
        for wrapper in self._wrapper_structs:
            try:
                return msgspec.convert([values], wrapper, strict=False).values
            except msgspec.ValidationError:
                continue
        raise UserError(self.error_message)

    def build_schema(self) -> dict[str, Any]:
        """Return the parameter's JSON schema. It omits null, which a URL cannot express."""
        alternatives = [msgspec.json.schema(alternative) for alternative in self._value_types]
        for alternative in alternatives:
            alternative.pop("description", None)
        schema = alternatives[0] if len(alternatives) == 1 else {"anyOf": alternatives}
        if self.is_repeated:
            count_limit = {"maxItems": self.max_count} if self.max_count else {}
            return {"type": "array", "items": schema} | count_limit
        return schema if self.is_required or self._default is None else schema | {"default": self._default}


@cache
def get_parameters(request_type: type[msgspec.Struct]) -> tuple[Parameter, ...]:
    """Return a `Parameter` for each field of `request_type`, in declaration order."""
    return tuple(map(Parameter, msgspec.structs.fields(request_type)))


def _flatten_types(annotation: Any) -> list[Any]:
    """Return the non-null types that a single value of `annotation` can have, with their constraints."""
    bare_type = get_args(annotation)[0] if get_origin(annotation) is Annotated else annotation
    if get_origin(bare_type) in (Union, UnionType, Sequence):
        return [value_type for argument in get_args(bare_type) for value_type in _flatten_types(argument)]
    return [] if bare_type is NoneType else [annotation]


def _get_type_info(value_type: Any) -> inspect.Type:
    info = inspect.type_info(value_type)
    return info.type if isinstance(info, inspect.Metadata) else info


def _describe_type(value_type: Any) -> str:
    """Return a description of the valid values of `value_type`, for error messages."""
    match _get_type_info(value_type):
        case inspect.StrType(max_length=int(maximum)):
            return f"UTF-8 text of at most {maximum} characters"
        case inspect.IntType(ge=int(minimum), le=int(maximum)):
            return f"an integer from {minimum} to {maximum}"
        case inspect.BoolType():
            return "true or false"
        case inspect.LiteralType(values=literals):
            return " or ".join(map(str, literals))
    raise TypeError(
        f"Unsupported parameter type {value_type}: "
        "expected str with max_length, int with ge and le, bool or Literal."
    )
