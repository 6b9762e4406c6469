"""The `replay` command."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import typer

from ripieno import terminal
from ripieno.cli.options import DeploymentOptions, SourceOptions
from ripieno.errors import UserError

if TYPE_CHECKING:
    from ripieno.settings import Settings
    from ripieno_producers.logs import Log
    from ripieno_producers.sending.replay import ReplayResult


@dataclass(frozen=True, kw_only=True)
class PacingOptions:
    """Options that limit the replay rate. With neither, events are sent as fast as possible."""

    rate: Annotated[float | None, typer.Option(metavar="N", help="Send N events per second.")] = None
    speed: Annotated[
        float | None, typer.Option(metavar="X", help="Send at X times the speed of the log's timestamps.")
    ] = None

    def __post_init__(self) -> None:
        if self.rate is not None and self.speed is not None:
            raise UserError("Give --rate or --speed, not both.")
        if not all(value is None or 0 < value < math.inf for value in (self.rate, self.speed)):
            raise UserError("--rate and --speed take a number above 0.")


def send_log(
    log: "Log",
    settings: "Settings",
    pacing: PacingOptions,
    on_progress: Callable[[int, int], None],
    should_resend: bool = False,
) -> "ReplayResult":
    """Send `log` to the events topic of the app in `settings`, at the rate that `pacing` allows.

    `on_progress` is called with the completed and total counts. `should_resend` also sends the events that an
    earlier replay has sent.
    """
    from ripieno.kafka.client.clients import build_client_config
    from ripieno_common.protocol.topics import DEFAULT_REPLICATION_FACTOR
    from ripieno_producers.sending.replay import replay_log

    return replay_log(
        log,
        build_client_config(settings),
        settings.app,
        rate=pacing.rate,
        speed=pacing.speed,
        should_resend=should_resend,
        create_topics=settings.kafka.create_topics,
        replication_factor=settings.kafka.replication or DEFAULT_REPLICATION_FACTOR,
        topic_config=settings.kafka.topic_config,
        on_progress=on_progress,
    )


def replay(
    source: SourceOptions,
    pacing: PacingOptions,
    deployment: DeploymentOptions,
    again: Annotated[bool, typer.Option("--again", help="Also resend events that were sent before.")] = False,
) -> None:
    """Send a log to the events topic, in time order.

    As fast as possible unless paced. An interrupted replay resumes, and nothing is sent twice.
    """
    from ripieno.kafka.client.clients import check_reachable

    settings = deployment.load_settings()
    log = source.load_log(settings)
    check_reachable(settings)
    try:
        with terminal.show_progress("Sending", len(log.events)) as update_progress:
            result = send_log(
                log, settings, pacing, lambda done, total: update_progress(done=done, total=total), again
            )
    except KeyboardInterrupt:
        terminal.print_message(
            "Interrupted. To resume, run the command again" + (" without --again." if again else ".")
        )
        raise
    print(f"Sent {result.sent_count:,} events to {settings.app}.events.")
    if result.already_sent_count:
        print(f"{result.already_sent_count:,} had been sent before; --again sends them once more.")
