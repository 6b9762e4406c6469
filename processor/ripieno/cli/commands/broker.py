"""The `broker` command."""

import contextlib
import time
from pathlib import Path
from typing import Annotated

import typer

from ripieno import terminal


def broker(
    port: Annotated[int, typer.Option(min=1, max=65535, metavar="N", help="The port on 127.0.0.1.")] = 9092,
    directory: Annotated[
        Path | None,
        typer.Option(
            "--dir",
            metavar="DIR",
            help="The directory that keeps topics between runs. By default, under your user data directory.",
        ),
    ] = None,
) -> None:
    """Run a local Apache Kafka until stopped.

    Needs Java 17 or later, and either KAFKA_HOME or Maven, which fetches Kafka once.
    """
    from platformdirs import user_data_path

    from ripieno.local.broker import Broker

    local_broker = Broker(directory or user_data_path("ripieno") / f"broker-{port}", port)
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
        with terminal.show_spinner("Starting Kafka"):
            stack.enter_context(local_broker)
        terminal.print_message(
            f"Kafka is ready at {local_broker.address}, with its data in {local_broker.directory}. "
            "Ctrl-C stops it."
        )
        while local_broker.pid:
            time.sleep(0.2)
        terminal.print_message(f"Kafka has stopped. Its log is {local_broker.log_file}.", "red")
        raise typer.Exit(1)
