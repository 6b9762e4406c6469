"""Entry point of the supervisor's child processes: `python -m ripieno.local.role NAME FD`.

The settings arrive on the socket FD, so that no secret appears in the arguments. The child imports its
modules while it waits for them. The message of a `UserError` is sent back on the same socket.
"""

import logging
import sys
from functools import partial
from importlib import import_module
from multiprocessing.connection import Connection

from ripieno import terminal
from ripieno.errors import USER_ERROR_EXIT_CODE, UserError
from ripieno.pipeline.topology import INTAKE, SERVER

COMPILER_ROLE = "kernels"
"""The name of the child that fills the cache of compiled kernels and then exits."""


def _run_compiler(connection: Connection) -> None:
    from ripieno.pipeline.warmup import compile_kernels

    settings, _ = connection.recv()
    compile_kernels(settings)


def _run_worker(role: str, connection: Connection) -> None:
    from ripieno.kafka.client.clients import KafkaUnreachableError
    from ripieno.kafka.worker import run_role
    from ripieno.web.server import serve_http

    if role not in (INTAKE, SERVER):
        for module_name in ("ripieno.kafka.faust.stage_runner", "ripieno.pipeline.runner"):
            import_module(module_name)
    settings, log_level = connection.recv()
    logging.getLogger("ripieno").setLevel(log_level)
    try:
        run_role(role, settings, [partial(serve_http, settings=settings)])
    except KafkaUnreachableError as error:
        # The preflight checks reached the brokers, so this is an outage. Exit code 1 causes a restart.
        sys.exit(str(error))


def main(role: str, file_descriptor: str) -> None:
    """Run `role` with the settings received on the socket `file_descriptor`."""
    terminal.configure_logging()
    connection = Connection(int(file_descriptor))
    try:
        if role == COMPILER_ROLE:
            _run_compiler(connection)
        else:
            _run_worker(role, connection)
    except UserError as error:
        connection.send(str(error))
        sys.exit(USER_ERROR_EXIT_CODE)


if __name__ == "__main__":
    main(*sys.argv[1:])
