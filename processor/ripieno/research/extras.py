"""Imports of the optional dependencies in the `research` extra."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from ripieno.errors import UserError


@contextmanager
def translate_import_errors(feature_name: str) -> Iterator[None]:
    """Convert `ModuleNotFoundError` to a `UserError` that says how to install what `feature_name` needs."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise UserError(
            f"{feature_name} needs {error.name}, which comes with the research extra: "
            "pip install 'ripieno[research]'."
        ) from None


def import_optional(module_name: str, feature_name: str) -> ModuleType:
    """Import `module_name`, or raise a `UserError` that names `feature_name` if it is not installed."""
    with translate_import_errors(feature_name):
        return importlib.import_module(module_name)
