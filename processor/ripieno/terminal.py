"""Terminal output. Results go to stdout and diagnostics to stderr; untrusted text is escaped on both."""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Protocol

from rich.console import Console

if TYPE_CHECKING:
    from rich.progress import Progress

stdout_console = Console(markup=False, highlight=False, emoji=False)
stderr_console = Console(markup=False, highlight=False, emoji=False, stderr=True)

# Control characters, line separators, bidirectional controls, and surrogates, which cannot be encoded.
_UNPRINTABLE_PATTERN = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_unprintable(text: object) -> str:
    """Return `text` as one line, with control characters written as escapes such as `\\x1b`."""
    return _UNPRINTABLE_PATTERN.sub(lambda match: ascii(match[0])[1:-1], str(text))


def print_message(message: object, style: str | None = None) -> None:
    """Print `message` to stderr in the Rich `style`, escaping control characters except newlines."""
    stderr_console.print(
        "\n".join(map(escape_unprintable, str(message).split("\n"))), style=style, soft_wrap=True
    )


def print_json(value: Any) -> None:
    """Print `value` to stdout as one line of JSON, and flush."""
    print(json.dumps(value), flush=True)


class _StderrLogHandler(logging.Handler):
    """A log handler that escapes control characters and prints warnings and errors in yellow."""

    def emit(self, record: logging.LogRecord) -> None:
        print_message(self.format(record), "yellow" if record.levelno >= logging.WARNING else None)


def configure_logging(prefix: str = "") -> None:
    """Log to stderr with `prefix` before each message: Ripieno from INFO, other libraries from WARNING."""
    logging.basicConfig(format=f"{prefix}%(message)s", handlers=[_StderrLogHandler()], force=True)
    for package in ("ripieno", "ripieno_producers"):
        logging.getLogger(package).setLevel(logging.INFO)


class ProgressCallback(Protocol):
    """The callback that updates a progress bar."""

    def __call__(self, count: int = 1, *, done: int | None = None, total: int | None = None) -> None:
        """Advance the bar by `count`, or set it to `done` if given. `total` changes its length."""


@contextmanager
def show_progress(description: str, total: int | None = None) -> Iterator[ProgressCallback]:
    """Show a progress bar labelled `description`, and yield the callback that updates it.

    `total` is the number of steps, or None if unknown. The bar is removed on exit, and is drawn only if
    stderr is a terminal.
    """
    from rich import progress as rich_progress

    count = rich_progress.TextColumn("{task.completed:,.0f}")
    columns = (
        rich_progress.BarColumn(),
        rich_progress.TaskProgressColumn(),
        count,
        rich_progress.TimeRemainingColumn(),
    )
    with _create_progress(*columns) as bar:
        task = bar.add_task(escape_unprintable(description), total=total)

        def update_progress(count: int = 1, *, done: int | None = None, total: int | None = None) -> None:
            bar.update(task, advance=count if done is None else None, completed=done, total=total)

        yield update_progress


@contextmanager
def show_spinner(description: str) -> Iterator[None]:
    """Show a spinner with `description` and the elapsed time, if stderr is a terminal."""
    from rich import progress as rich_progress

    with _create_progress(rich_progress.SpinnerColumn(), rich_progress.TimeElapsedColumn()) as spinner:
        spinner.add_task(escape_unprintable(description), total=None)
        yield


def _create_progress(*columns: Any) -> "Progress":
    from rich.progress import Progress, TextColumn

    return Progress(
        TextColumn("{task.description}", markup=False),
        *columns,
        console=stderr_console,
        transient=True,
        refresh_per_second=4,
        redirect_stdout=False,
        disable=not stderr_console.is_terminal,
    )
