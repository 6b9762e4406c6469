"""Workarounds for defects in faust-streaming 0.15.3. Each has a test that fails without it."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import Any, cast

import faust
from faust.transport.drivers import aiokafka
from faust.types import TP, Message, StreamT, TopicT

from ripieno.kafka.client.clients import RestartRequiredError
from ripieno.kafka.faust.table import PageStore, PageTable

FETCH_WAIT_MS = 100
_METADATA_MAX_AGE_MS = 2000
_STOP_TIMEOUT_SECONDS = 3.0


class _TruthyPartitionSet(set[TP]):
    """A partition set that is truthy even when empty.

    aiokafka treats an empty set as all partitions, and Faust then discards the fetched records.
    """

    def __bool__(self) -> bool:
        return True


class ConsumerThread(aiokafka.AIOKafkaConsumerThread):
    """Faust's consumer thread, with a shorter maximum fetch wait."""

    async def on_start(self) -> None:
        await super().on_start()
        # Faust hard-codes 1.5 s, and a fetch of idle partitions delays the busy ones for that long.
        self._ensure_consumer()._fetcher._fetch_max_wait_ms = FETCH_WAIT_MS


class Consumer(aiokafka.Consumer):
    """Faust's consumer, with inbox partitions resumed only by `seek_and_resume`."""

    def _new_consumer_thread(self) -> ConsumerThread:
        return ConsumerThread(self, loop=self.loop, beacon=self.beacon)

    def _reset_state(self) -> None:
        super()._reset_state()
        self._active_partitions = _TruthyPartitionSet()

    def resume_partitions(self, tps: Iterable[TP]) -> None:
        """Resume only the changelog partitions in `tps`.

        Faust resumes an inbox and then clears the agents' queues, which loses records.
        """
        super().resume_partitions(
            {topic_partition for topic_partition in tps if self._is_changelog_tp(topic_partition)}
        )

    async def seek_and_resume(self, offsets: dict[TP, int]) -> None:
        """Seek each partition to its offset in `offsets`, then resume it."""
        await self.seek_wait(offsets)
        super().resume_partitions(set(offsets))

    def is_in_group(self) -> bool:
        """Return whether the consumer is a group member, or raise `RestartRequiredError` on a fatal error.

        Faust never checks this, so after a fatal group error it stays alive but idle.
        """
        client = self._thread._consumer
        coordinator = client and client._coordinator
        if not coordinator:
            return False
        if coordinator._pending_exception or coordinator._coordination_task.done():
            raise RestartRequiredError(f"Fatal consumer group error: {coordinator._pending_exception!r}")
        return bool(coordinator.generation > 0 and coordinator.coordinator_id is not None)

    def verify_event_path(self, now: float, tp: TP) -> None:
        """Do nothing. Faust's check only logs, and crashes if a partition temporarily has no position."""

    def on_buffer_full(self, tp: TP) -> None:
        """Do nothing, since a full queue already blocks the fetcher.

        Faust would also pause the partition and later resume it, even during a rebalance.
        """


class Transport(aiokafka.Transport):
    """The aiokafka transport with the patched `Consumer`."""

    Consumer = Consumer


class FailFastStore(PageStore):
    """A `PageStore` that reports write errors during recovery to `App.on_failure`."""

    def apply_changelog_batch(self, *arguments: Any, **options: Any) -> None:
        """Apply the batch and report any error, such as a full disk. Faust would only log it and hang."""
        try:
            super().apply_changelog_batch(*arguments, **options)
        except Exception as error:
            self.app.on_failure(error)  # type: ignore[attr-defined]
            raise


class Table(PageTable):
    """A `PageTable` backed by a `FailFastStore`."""

    store_type = FailFastStore


class App(faust.App):
    """A Faust app that calls `on_failure` after any fatal error, and `on_recovered` after each rebalance."""

    on_failure: Callable[[BaseException], None]
    on_recovered: Callable[[], None]

    def __init__(self, name: str, **settings: Any) -> None:
        # `env`: Faust lets generic environment variables such as BROKER_URL override its arguments. Metadata
        # age: a starting broker may omit a topic, which stays unassigned until the next refresh.
        super().__init__(name, env={}, consumer_metadata_max_age_ms=_METADATA_MAX_AGE_MS, **settings)

    def add_partition_agents(
        self, topic: TopicT, process_record: Callable[[Message], Awaitable[None]]
    ) -> None:
        """Register one agent per partition of `topic`, which awaits `process_record` for each record."""

        async def consume_stream(stream: StreamT[bytes]) -> None:
            try:
                async for event in stream.events():
                    await process_record(event.message)
            except asyncio.CancelledError:
                pass  # Faust would restart the agent, and the event loop would never close.
            except Exception as error:
                # Faust would restart the agent and skip the failed record.
                self.on_failure(error)

        self.agent(topic, name=self.conf.id, isolated_partitions=True)(consume_stream)

    def _new_transport(self) -> Transport:
        return Transport(self.conf.broker_consumer, self)

    def on_rebalance_end(self) -> None:
        """Call `on_recovered`. Faust's `on_recover` hook runs before its queues and offsets are final."""
        super().on_rebalance_end()
        self.on_recovered()

    def _crash(self, reason: BaseException) -> None:
        """Report the crash of any Faust service, after which the process would stay alive but idle."""
        self.on_failure(reason)
        super()._crash(reason)

    async def leave_group(self) -> None:
        """Stop the app and its consumer thread.

        After a crash `stop` is a no-op, and the consumer thread would remain a group member.
        """
        for service in (self, cast(Consumer, self.consumer)._thread):
            with suppress(Exception):
                await asyncio.wait_for(service.stop(), _STOP_TIMEOUT_SECONDS)
