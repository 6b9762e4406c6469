"""Result files: path validation, atomic writes, and CSV with spreadsheet formulas escaped."""

import os
from pathlib import Path

import polars as pl

from ripieno.errors import UserError
from ripieno.pipeline.serving.spreadsheets import escape_formulas
from ripieno_common.files import atomic_write


def check_output_path(path: Path, *inputs: str | Path | None) -> None:
    """Create the parent of `path`. Raise `UserError` if `path` is unwritable or one of `inputs`.

    Call it before a long job, to fail early.
    """
    if path.is_dir():
        raise UserError(f"Output path {path} is a directory. Specify a file.")
    if path.exists() and any(
        Path(input_path).exists() and path.samefile(input_path) for input_path in inputs if input_path
    ):
        raise UserError(f"Output path {path} is one of this command's inputs. Specify another file.")
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise UserError(f"Output path {path} is not writable. Check its permissions.")


def format_csv(frame: pl.DataFrame) -> str:
    """Return `frame` as CSV text, with spreadsheet formulas escaped."""
    return escape_formulas(frame).write_csv()


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8 and without newline translation."""
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", newline="")
