"""Stall detection for a stage worker, using a Kafka client that is independent of Faust's."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import NamedTuple

from ripieno.kafka.client import clients
from ripieno.kafka.client.partitions import PartitionAdmin
from ripieno.kafka.client.topics import TopicNames
from ripieno.pipeline.topology import Role
from ripieno.settings import Settings

CHECK_INTERVAL_SECONDS = 2.0
STALL_TIMEOUT_SECONDS = 60.0
"""Added to the session timeout. A broker failover, or a rebalance during a checkpoint, can take this long."""

logger = logging.getLogger("ripieno")


class WorkerProgress(NamedTuple):
    """A sample of what a worker is waiting for. Each description changes whenever the worker progresses."""

    stall_reason: str | None
    """Description of the condition that blocks all instances, if any."""
    idle_offsets: dict[int, int]
    """The next inbox offset of each idle instance, by partition."""
    pending_writes: list[str]
    """Descriptions of the writes that Kafka has not yet acknowledged."""


class Watchdog:
    """Fails a worker that has pending work but makes no progress while Kafka is reachable.

    Waiting for an upstream stage is not a stall.
    """

    def __init__(self, settings: Settings, role: Role) -> None:
        self._role, self._inbox_topic = role, TopicNames(settings.app).get_inbox_topic(role)
        self._partition_admin = PartitionAdmin(settings, CHECK_INTERVAL_SECONDS)
        self._stall_timeout_seconds = settings.kafka.session_seconds + STALL_TIMEOUT_SECONDS
        self.is_connected = True

    async def run(self, get_progress: Callable[[], WorkerProgress]) -> None:
        """Poll `get_progress`, and raise `RestartRequiredError` if a stall reason outlasts the timeout."""
        stall_start_times: dict[str, float] = {}
        while True:
            await asyncio.sleep(CHECK_INTERVAL_SECONDS)
            try:
                stall_reasons = await self._find_stall_reasons(get_progress())
            except clients.KafkaUnreachableError as error:
                if self.is_connected:
                    logger.warning("%s is waiting for Kafka. %s", self._role.name, error)
                self.is_connected, stall_start_times = False, {}
                continue
            self.is_connected, now = True, time.monotonic()
            stall_start_times = {reason: stall_start_times.get(reason, now) for reason in stall_reasons}
            for reason, start_time in stall_start_times.items():
                if now - start_time > self._stall_timeout_seconds:
                    raise clients.RestartRequiredError(
                        f"No progress for {now - start_time:.0f} s "
                        f"(timeout {self._stall_timeout_seconds:g} s): {reason}."
                    )

    async def _find_stall_reasons(self, progress: WorkerProgress) -> list[str]:
        partition_keys = [(self._inbox_topic, partition) for partition in progress.idle_offsets or [0]]
        end_offsets = await asyncio.to_thread(self._partition_admin.get_end_offsets, partition_keys)
        lag_reasons = [
            f"idle at offset {offset} of {self._inbox_topic} partition {partition}, with unconsumed records"
            for partition, offset in progress.idle_offsets.items()
            if end_offsets[self._inbox_topic, partition] > offset
        ]
        return ([progress.stall_reason] if progress.stall_reason else lag_reasons) + progress.pending_writes
