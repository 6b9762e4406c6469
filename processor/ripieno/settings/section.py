"""The base class and validators shared by all settings sections."""

from pydantic import BaseModel, BeforeValidator, ConfigDict

ONE_OR_MANY = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else (value,))
"""Accepts a single value as a sequence of length 1."""


class Section(BaseModel):
    """An immutable settings table that rejects unknown keys.

    Errors omit the input, which may be a secret. Attribute docstrings are rendered into docs/settings.md.
    """

    model_config = ConfigDict(
        use_attribute_docstrings=True,
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        hide_input_in_errors=True,
    )
