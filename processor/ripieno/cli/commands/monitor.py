"""The `monitor` command."""

import contextlib
import time
from typing import Annotated

import typer

from ripieno import terminal
from ripieno.cli.options import DeploymentOptions

REFRESH_INTERVAL_SECONDS = 0.25


def monitor(
    deployment: DeploymentOptions,
    until: Annotated[
        int | None,
        typer.Option(
            min=0, metavar="N", help="Print the summary and exit once N events have been evaluated."
        ),
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the summary as JSON; without --until, each new one.")
    ] = False,
) -> None:
    """Watch recall, throughput and each stage's lag."""
    from ripieno.cli.display import views
    from ripieno.kafka.client.clients import check_reachable
    from ripieno.kafka.health.status_monitor import StatusMonitor

    settings = deployment.load_settings()
    check_reachable(settings)
    # Without --until, Ctrl-C is the normal exit. With it, an interruption must give a non-zero exit code.
    interrupt_context = contextlib.suppress(KeyboardInterrupt) if until is None else contextlib.nullcontext()
    summary = None
    with interrupt_context, StatusMonitor(settings) as status_monitor, views.open_live_view() as show_status:
        while until is None or not summary or summary["events"] < until:
            time.sleep(REFRESH_INTERVAL_SECONDS)
            status = status_monitor.get_status()
            if until is not None or not as_json:
                show_status(status, [f"App {settings.app} at {settings.brokers}"])
            elif status["summary"] not in (None, summary):
                terminal.print_json(status["summary"])
            summary = status["summary"]
    if summary and until is not None:
        views.print_summary(summary, as_json)
