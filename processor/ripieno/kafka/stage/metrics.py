"""Publishing of the evaluator's summary to the metrics topic."""

import time
from typing import Any

import msgspec

from ripieno.kafka.client.clients import Sender
from ripieno.kafka.client.topics import TopicNames
from ripieno.kafka.stage.instance import StageInstance
from ripieno.settings import Settings

BUSY_INTERVAL_SECONDS = 1.0
IDLE_INTERVAL_SECONDS = 3.0
"""Interval for resending an unchanged summary, which supersedes any that a zombie writer has sent."""
MAX_SUMMARY_BYTES = 900_000


def encode_summary(summary: dict[str, Any]) -> bytes:
    """Return `summary` as JSON, emptying its largest sections until it fits `MAX_SUMMARY_BYTES`."""
    while len(value := msgspec.json.encode(summary)) > MAX_SUMMARY_BYTES:
        largest_section = max(summary, key=lambda name: len(msgspec.json.encode(summary[name])))
        summary = summary | {largest_section: type(summary[largest_section])()}
    return value


class SummaryReporter:
    """Rate-limited producer of the evaluator's summary."""

    def __init__(self, settings: Settings, sender: Sender) -> None:
        self._sender, self._topic = sender, TopicNames(settings.app).metrics
        self._last_seen_block = self._last_reported_block = -1
        self._last_send_time = 0.0
        self._encoded_summary = b""

    async def publish_summary(self, instance: StageInstance) -> None:
        """Send the summary of `instance` if one is due. Call this several times per second.

        A new summary is due every `BUSY_INTERVAL_SECONDS`, and at the end of a burst: when the instance is
        idle and its last block is unchanged since the previous call.
        """
        block, elapsed_seconds = instance.last_block, time.monotonic() - self._last_send_time
        is_burst_over, self._last_seen_block = block == self._last_seen_block and not instance.is_busy, block
        if block != self._last_reported_block and (is_burst_over or elapsed_seconds >= BUSY_INTERVAL_SECONDS):
            self._last_reported_block = block
            self._encoded_summary = encode_summary(await instance.read(lambda stage: stage.get_summary()))
        elif elapsed_seconds < IDLE_INTERVAL_SECONDS or not self._encoded_summary:
            return
        self._last_send_time = time.monotonic()
        self._sender.send(self._topic, None, self._encoded_summary, partition=0)
