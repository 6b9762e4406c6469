"""Options and table output shared by the research commands."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from ripieno import terminal

PlotsOption = Annotated[
    Path | None, typer.Option("--plots", metavar="DIR", help="Write plots to this directory.")
]
SeedOption = Annotated[int, typer.Option(metavar="N", min=0, max=2**31, help="The random seed.")]


def create_fraction_option(help: str, max_value: float = 1.0) -> Any:
    """Return a Typer option with the text `help` that accepts a number from 0 to `max_value`."""
    return typer.Option(metavar="X", min=0, max=max_value, help=help)


def print_table(
    title: str, headings: Sequence[str], rows: Iterable[Sequence[object]], text_column_count: int
) -> None:
    """Print `title` and a table of `rows` under `headings` to stdout.

    The first `text_column_count` columns are left-aligned and may wrap; the others are right-aligned numbers.
    """
    from rich import box
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, heading in enumerate(headings):
        is_text = index < text_column_count
        table.add_column(
            heading, justify="left" if is_text else "right", no_wrap=not is_text, overflow="fold"
        )
    for row in rows:
        table.add_row(*map(terminal.escape_unprintable, row))
    terminal.stdout_console.print(terminal.escape_unprintable(title), style="bold")
    terminal.stdout_console.print(table, "")
