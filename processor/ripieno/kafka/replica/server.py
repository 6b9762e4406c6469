"""The `server` role: a read-only ranker replica that consumes the ranker's inbox and serves requests."""

import asyncio
import gc
import logging
import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from confluent_kafka import KafkaError, KafkaException, Message, TopicPartition

from ripieno.errors import UserError
from ripieno.kafka.client import clients, topics
from ripieno.kafka.replica import ranker
from ripieno.kafka.replica.replica import OffsetOutOfRangeError
from ripieno.kafka.stage.stage_thread import StageThread
from ripieno.pipeline.serving.host import NotReadyError
from ripieno.settings import Settings

T = TypeVar("T")

RESET_CHECK_INTERVAL_SECONDS = 2.0
_POLL_TIMEOUT_SECONDS = 0.1
_CONSUME_BATCH_SIZE = 64
_TRANSIENT_ERRORS = (clients.KafkaUnreachableError, ranker.AppNotStartedError, KafkaException)

logger = logging.getLogger("ripieno")


class _Follower:
    """A ranker replica and the consumer of its inbox. The constructor blocks while it loads a snapshot."""

    def __init__(self, settings: Settings, counters: Counter[str]) -> None:
        from ripieno.pipeline.warmup import compile_kernels

        self._counters, self._log_topic = counters, topics.TopicNames(settings.app).log
        self._admin = clients.create_admin_client(settings)
        self._layout = topics.get_topic_layout(self._admin, [self._log_topic])
        settings = ranker.apply_log_settings(settings)
        compile_kernels(settings, include_attributes=True)
        if not counters["recoveries"]:  # On a reload, freezing would keep the previous replica in memory.
            gc.freeze()  # A garbage collection that traverses Numba's objects delays requests by 100 ms.
        self.replica = ranker.load_replica(settings)
        self.thread = StageThread(self.replica.stage, "server")
        self._consumer = clients.create_consumer(settings, {"auto.offset.reset": "error"})
        self._consumer.assign(
            [TopicPartition(*self.replica.inbox_partition, self.replica.joiner.next_offset)]
        )

    @property
    def is_caught_up(self) -> bool:
        """Whether replay has reached the inbox's initial end offset. Until then erased users may remain."""
        return (
            self.replica.last_block >= 0 and self.replica.joiner.next_offset >= self.replica.catch_up_offset
        )

    async def consume_batch(self) -> None:
        if records := await asyncio.to_thread(self._fetch_records):
            await self.thread.run_step(self._apply_records, records)

    def is_app_reset(self) -> bool:
        """Return whether the log topic was deleted or recreated, which a consumer would not report."""
        with suppress(UserError):
            return topics.get_topic_layout(self._admin, [self._log_topic]) != self._layout
        return False

    def close(self) -> None:
        self._consumer.close()

    def _fetch_records(self) -> list[Message]:
        if (first_record := self._consumer.poll(_POLL_TIMEOUT_SECONDS)) is None:
            return []
        records = [first_record, *self._consumer.consume(_CONSUME_BATCH_SIZE, 0)]
        for error in filter(None, (record.error() for record in records)):
            if error.code() == KafkaError._AUTO_OFFSET_RESET:
                raise OffsetOutOfRangeError(
                    f"The replica's offset in {self.replica.inbox_partition[0]} is out of range."
                )
            if error.fatal() or clients.is_permanent_error(error):
                raise KafkaException(error)
        return [record for record in records if not record.error()]

    def _apply_records(self, records: list[Message]) -> None:
        for record in records:
            self.replica.add_record(record)
            for joined_block, _ in self.replica.replay_blocks(self.thread.serve_reads):
                self._counters.update(blocks=1, events=joined_block.envelope.event_count)


class ReplicaServer:
    """The `RoleRunner` of the `server` role.

    Once it has caught up, it keeps serving during Kafka or pipeline outages, preferring stale lists to
    errors. During a reload, the previous replica serves until the new one has caught up.
    """

    def __init__(self, settings: Settings, counters: Counter[str]) -> None:
        self._settings, self._counters = settings, counters
        self._active_follower: _Follower | None = None
        self._last_error_message = ""

    def is_ready(self) -> bool:
        return self._active_follower is not None

    def get_last_block(self) -> int:
        return self._active_follower.replica.last_block if self._active_follower else -1

    async def read(self, fn: Callable[[Any], T]) -> T:
        if self._active_follower is None:
            raise NotReadyError("This server is loading the model, or waiting for the app to start.")
        return await self._active_follower.thread.read(fn)

    async def run(self, stop_event: asyncio.Event) -> None:
        while not stop_event.is_set():
            try:
                await self._run_follower(stop_event)
            except (UserError, KafkaException) as error:
                if not (self._active_follower or isinstance(error, _TRANSIENT_ERRORS)):
                    raise
                if self._last_error_message != (error_message := clients.get_error_message(error)):
                    self._last_error_message = error_message
                    action = "reload" if self._active_follower else "retry loading"
                    logger.warning("server will %s the model. %s", action, error_message)
                await asyncio.sleep(_POLL_TIMEOUT_SECONDS if isinstance(error, OffsetOutOfRangeError) else 1)

    async def _run_follower(self, stop_event: asyncio.Event) -> None:
        """Load a new replica, activate it once it has caught up, and consume its inbox until stopped."""
        follower = await _run_in_daemon_thread(
            _Follower, self._settings, self._counters, stop_event=stop_event
        )
        if follower is None:
            return
        self._counters["recoveries"] += 1
        reset_task = asyncio.create_task(_wait_for_app_reset(follower, stop_event))
        try:
            while not stop_event.is_set():
                if follower is not self._active_follower and follower.is_caught_up:
                    self._active_follower, self._last_error_message = follower, ""
                    logger.info("server is serving from block %d.", follower.replica.last_block)
                if reset_task.done() and reset_task.result():
                    raise OffsetOutOfRangeError("The app has been reset.")
                await follower.consume_batch()
        finally:
            reset_task.cancel()
            follower.thread.close()
            await _run_in_daemon_thread(follower.close, stop_event=stop_event)


async def _wait_for_app_reset(follower: _Follower, stop_event: asyncio.Event) -> bool:
    while not stop_event.is_set():
        await asyncio.sleep(RESET_CHECK_INTERVAL_SECONDS)
        if await _run_in_daemon_thread(follower.is_app_reset, stop_event=stop_event):
            return True
    return False


async def _run_in_daemon_thread(fn: Callable[..., T], *arguments: Any, stop_event: asyncio.Event) -> T | None:
    """Return `fn(*arguments)` from a daemon thread, or None as soon as `stop_event` is set.

    Unlike with `asyncio.to_thread`, a call that is blocked on Kafka does not delay shutdown.
    """
    thread_future: Future[T] = Future()

    def run() -> None:
        if thread_future.set_running_or_notify_cancel():
            try:
                thread_future.set_result(fn(*arguments))
            except Exception as error:
                thread_future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    result_future: asyncio.Future[Any] = asyncio.wrap_future(thread_future)
    stop_future: asyncio.Future[Any] = asyncio.ensure_future(stop_event.wait())
    try:
        await asyncio.wait([result_future, stop_future], return_when=asyncio.FIRST_COMPLETED)
        return result_future.result() if result_future.done() else None
    finally:
        result_future.cancel()
        stop_future.cancel()
