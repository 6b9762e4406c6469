"""The `ripieno` CLI. Commands import heavy modules lazily, so that `--help` is fast."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from ripieno import terminal
from ripieno.errors import USER_ERROR_EXIT_CODE, UserError


def main() -> None:
    """Run the command given in `sys.argv`."""
    from ripieno.cli.app import app

    # The models' matrices are small, so more BLAS threads would only compete with other roles for cores.
    for library in ("OMP", "OPENBLAS", "MKL"):
        os.environ.setdefault(f"{library}_NUM_THREADS", "1")
    # Raise KeyboardInterrupt on SIGTERM too, so that cleanup runs as it does on Ctrl-C.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.default_int_handler)
    terminal.configure_logging()
    with exit_on_user_error():
        app(prog_name="ripieno")


@contextmanager
def exit_on_user_error(prefix: str = "") -> Iterator[None]:
    """Print a user, source or file error after `prefix`, and exit with `USER_ERROR_EXIT_CODE`."""
    from ripieno_common.errors import SourceError

    try:
        yield
    except (UserError, SourceError) as user_error:
        terminal.print_message(f"{prefix}Error: {user_error}", "red")
        sys.exit(USER_ERROR_EXIT_CODE)
    except OSError as error:
        if error.filename is None:
            raise
        terminal.print_message(f"{prefix}Error: Cannot use {error.filename}: {error.strerror}.", "red")
        sys.exit(USER_ERROR_EXIT_CODE)
