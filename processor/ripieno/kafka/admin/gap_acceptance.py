"""Operator acceptance of input gaps, which lets intake resume after Kafka has lost input records."""

import time

import msgspec

from ripieno.errors import UserError
from ripieno.kafka.client import clients
from ripieno.kafka.client.topics import TopicNames
from ripieno.kafka.health.heartbeats import GapAcceptance
from ripieno.kafka.health.status_monitor import StatusMonitor
from ripieno.kafka.intake.gaps import InputGap
from ripieno.settings import Settings


def get_open_gaps(monitor: StatusMonitor) -> list[InputGap]:
    """Return the unaccepted gaps in intake's heartbeat. Raise `UserError` if intake is down."""
    status = monitor.get_status()
    if status["stages"][0]["state"] == "down":
        raise UserError("Cannot list the input gaps: intake is not running. Start it, then retry.")
    return msgspec.convert(status["gaps"], list[InputGap])


def accept_gaps(settings: Settings, monitor: StatusMonitor, gaps: list[InputGap]) -> None:
    """Publish an acceptance of `gaps` and block until `monitor` shows that intake has applied it.

    Raise `UserError` after `REQUEST_TIMEOUT_SECONDS`.
    """
    sender = clients.Sender(settings, {"message.timeout.ms": int(clients.REQUEST_TIMEOUT_SECONDS * 1000)})
    with clients.translate_kafka_errors("publish the gap acceptance"):
        value = msgspec.json.encode(GapAcceptance(gaps))
        sender.send(TopicNames(settings.app).heartbeats, GapAcceptance.KEY, value)
        sender.flush()
    deadline, gap_ids = time.monotonic() + clients.REQUEST_TIMEOUT_SECONDS, {gap.id for gap in gaps}
    while any(gap["id"] in gap_ids for gap in monitor.get_status()["gaps"]):
        if time.monotonic() > deadline:
            raise UserError(
                f"Intake did not apply the gap acceptance within {clients.REQUEST_TIMEOUT_SECONDS:g} s. "
                "Check `ripieno monitor`, then retry."
            )
        time.sleep(0.1)
