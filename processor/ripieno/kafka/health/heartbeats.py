"""Heartbeats, in which each stage instance reports its progress to the status monitors."""

import time
from typing import ClassVar

import msgspec

from ripieno.kafka.client.clients import Sender
from ripieno.kafka.client.topics import TopicNames
from ripieno.kafka.intake.gaps import InputGap
from ripieno.kafka.intake.log import DeadLetter
from ripieno.pipeline.serving.status import StageState
from ripieno.settings import Settings

BUSY_INTERVAL_SECONDS = 0.2
IDLE_INTERVAL_SECONDS = 1.0


class Heartbeat(
    msgspec.Struct,
    omit_defaults=True,
    rename={
        "instance_count": "instances",
        "dead_letter_count": "dead_letters",
        "recent_dead_letters": "recent",
    },
):
    """The progress of one instance. Only intake sets `input_lag`, `gaps` and the dead-letter fields."""

    role: str
    instance: int
    instance_count: int
    block: int = -1
    """Number of the last block processed, or -1."""
    state: StageState = "down"
    state_bytes: int = 0
    input_lag: int = 0
    dead_letter_count: int = 0
    recent_dead_letters: list[DeadLetter] = []
    gaps: list[InputGap] = []


class GapAcceptance(msgspec.Struct):
    """An operator's acceptance of the gaps in intake's heartbeat. It is sent on the heartbeats topic."""

    KEY: ClassVar[bytes] = b"accepted"
    gaps: list[InputGap]


class HeartbeatSender:
    """Rate-limited producer of one instance's heartbeats."""

    def __init__(
        self, settings: Settings, sender: Sender, role: str, instance: int, instance_count: int
    ) -> None:
        self._sender, self._topic = sender, TopicNames(settings.app).heartbeats
        self.heartbeat = Heartbeat(role, instance, instance_count)
        self._last_send_time = 0.0

    def send_heartbeat(self, block: int, state: StageState, force: bool = False) -> None:
        """Send a heartbeat with `block` and `state` if `force` is true or the interval has elapsed.

        The interval is `BUSY_INTERVAL_SECONDS` if either value has changed, else `IDLE_INTERVAL_SECONDS`.
        """
        heartbeat, now = self.heartbeat, time.monotonic()
        has_changed = (block, state) != (heartbeat.block, heartbeat.state)
        interval_seconds = BUSY_INTERVAL_SECONDS if has_changed else IDLE_INTERVAL_SECONDS
        if force or now - self._last_send_time >= interval_seconds:
            heartbeat.block, heartbeat.state, self._last_send_time = block, state, now
            self._sender.send(self._topic, None, msgspec.json.encode(heartbeat), partition=0)
