"""The Faust app of a stage role: one agent per inbox partition, and a table for the snapshots."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeVar, cast

from aiokafka.errors import KafkaError as FaustClientError
from confluent_kafka import KafkaException
from faust.types import TP, Message

from ripieno.kafka.checkpoints.checkpointer import ChangelogContext
from ripieno.kafka.client import clients
from ripieno.kafka.client.clients import RestartRequiredError
from ripieno.kafka.client.topics import TopicNames
from ripieno.kafka.faust import workarounds
from ripieno.kafka.faust.auth import ConnectionErrorHandler, build_credentials
from ripieno.kafka.faust.table import PageStore, StateDirectory
from ripieno.kafka.health.heartbeats import BUSY_INTERVAL_SECONDS, HeartbeatSender
from ripieno.kafka.health.watchdog import Watchdog, WorkerProgress
from ripieno.kafka.intake import log
from ripieno.kafka.stage.instance import StageInstance, WorkerContext
from ripieno.kafka.stage.metrics import SummaryReporter
from ripieno.pipeline.serving.host import NotReadyError
from ripieno.pipeline.topology import RANKER, Role
from ripieno.settings import Settings
from ripieno_common.protocol.cluster import ATTEMPT_TIMEOUT_SECONDS

T = TypeVar("T")

MAX_QUEUED_RECORDS = 64
"""Capacity of an agent's input queue."""
_PAGES_PER_WRITE = 16
_MAX_FETCH_BYTES = 8 << 20

logger = logging.getLogger("ripieno")


class FaustStageRunner:
    """The `RoleRunner` of a stage role. It runs one `StageInstance` per assigned inbox partition."""

    def __init__(self, settings: Settings, role: Role, roles: Sequence[Role], counters: Counter[str]) -> None:
        self._settings, self._role, self._names = settings, role, TopicNames(settings.app)
        self._inbox_topic = self._names.get_inbox_topic(role)
        self._connection_error_handler = ConnectionErrorHandler()
        self._state_directory = StateDirectory(settings, role)
        self._context = WorkerContext(
            settings,
            role,
            roles,
            clients.Sender(settings),
            ChangelogContext(settings, role, counters),
            counters,
        )
        self._watchdog = Watchdog(settings, role)
        self._instances: dict[int, StageInstance] = {}
        self._loading_instances: dict[int, HeartbeatSender] = {}
        """Heartbeat senders of the instances that are assigned but not yet loaded, by partition."""
        self._generation = -1
        self._has_checked_settings = False
        self._assignment_lock = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()

    def is_ready(self) -> bool:
        instances = self._instances.values()
        if self._role.name == RANKER:
            # A recovered ranker can serve requests even while Kafka is unreachable.
            return any(instance.is_recovered for instance in instances)
        is_loaded = (
            bool(instances)
            and not self._loading_instances
            and all(instance.is_recovered for instance in instances)
        )
        return is_loaded and self._watchdog.is_connected

    def get_last_block(self) -> int:
        return min(
            (instance.last_block for instance in self._instances.values() if instance.is_recovered),
            default=-1,
        )

    async def read(self, fn: Callable[[Any], T]) -> T:
        """Return `fn(stage)` for a recovered instance, preferring an idle one, or raise `NotReadyError`."""
        recovered_instances = [instance for instance in self._instances.values() if instance.is_recovered]
        if not recovered_instances:
            raise NotReadyError(f"This {self._role.name} worker is on standby or recovering.")
        return await min(recovered_instances, key=lambda instance: instance.is_busy).read(fn)

    async def run(self, stop_event: asyncio.Event) -> None:
        """Run until `stop_event` is set, then checkpoint and leave the consumer group.

        The first failure of any background task is raised, without a final checkpoint.
        """
        self._error_future: asyncio.Future[BaseException] = asyncio.get_running_loop().create_future()
        self._app = self._build_app()
        for coroutine in (
            self._app.start(),
            self._run_heartbeat_loop(),
            self._run_cleanup_loop(),
            self._watchdog.run(self._get_progress),
        ):
            self._spawn_task(coroutine)
        stop_future: asyncio.Future[Any] = asyncio.ensure_future(stop_event.wait())
        try:
            await asyncio.wait([stop_future, self._error_future], return_when=asyncio.FIRST_COMPLETED)
            if self._error_future.done():
                raise self._handle_fatal_error(self._error_future.result())
            await self._stop_instances()
        finally:
            stop_event.set()
            for task in (stop_future, *self._tasks):
                task.cancel()
            await self._app.leave_group()
            self._connection_error_handler.close()

    def _build_app(self) -> workarounds.App:
        settings, kafka = self._settings, self._settings.kafka
        app = workarounds.App(
            self._names.add_prefix(self._role.name),
            loop=asyncio.get_running_loop(),
            broker=[f"kafka://{address.strip().split('://')[-1]}" for address in settings.brokers.split(",")],
            broker_client_id=settings.app,
            broker_credentials=build_credentials(kafka),
            broker_session_timeout=kafka.session_seconds,
            broker_heartbeat_interval=kafka.session_seconds / 8,
            broker_request_timeout=kafka.session_seconds + ATTEMPT_TIMEOUT_SECONDS,
            broker_check_crcs=False,
            consumer_max_fetch_size=_MAX_FETCH_BYTES // min(self._role.instance_count, 8),
            datadir=self._state_directory.path,
            key_serializer="raw",
            value_serializer="raw",
            stream_buffer_maxsize=MAX_QUEUED_RECORDS,
            stream_recovery_delay=0,
            stream_wait_empty=False,
            table_standby_replicas=0,
            topic_allow_declare=False,
            topic_disable_leader=True,
            web_enabled=False,
        )
        # Faust only consumes. All writes use librdkafka, which is idempotent and retries during outages.
        app.boot_strategy.enable_kafka_producer = False
        app.on_failure = self._report_failure
        app.on_recovered = lambda: self._spawn_task(self._load_instances())
        app.on_partitions_revoked.connect(self._on_revoked)
        app.on_partitions_assigned.connect(self._on_assigned)  # type: ignore[arg-type]
        # No offsets are committed, since each snapshot stores its resume offset.
        inbox, changelog = (
            app.topic(name, acks=False, key_type=bytes, value_type=bytes, allow_empty=True)
            for name in (self._inbox_topic, self._context.changelog.topic)
        )
        self._table = workarounds.Table(
            app, name="snapshots", changelog_topic=changelog, recovery_buffer_size=_PAGES_PER_WRITE
        )
        app.tables.add(self._table)
        app.add_partition_agents(inbox, self._process_record)
        return app

    async def _process_record(self, record: Message) -> None:
        if record.generation_id == self._generation and (instance := self._instances.get(record.partition)):
            await self._check_immutable_settings()
            await instance.process_record(record.offset, record.key or b"\0", record.value or b"")

    async def _check_immutable_settings(self) -> None:
        """Repeat the settings check until the log has a block, since it may have been empty at startup."""
        if not self._has_checked_settings:
            last_envelope, _ = await asyncio.to_thread(log.read_log_end, self._settings)
            log.check_immutable_settings(self._settings, last_envelope)
            self._has_checked_settings = last_envelope is not None

    async def _on_revoked(self, *_: Any, **__: Any) -> None:
        async with self._assignment_lock:
            await self._flush_instances()

    async def _on_assigned(self, _: Any, assigned: set[TP], **__: Any) -> None:
        """Close the revoked instances, and mark the newly assigned ones for loading.

        In-memory state is reused only in consecutive group generations. After a missed generation, another
        worker may have owned the partition.
        """
        generation = self._app.consumer_generation_id
        topics = self._inbox_topic, self._context.changelog.topic
        assigned_partitions = {
            index
            for index in range(self._role.instance_count)
            if all(TP(topic, index) in assigned for topic in topics)
        }
        retained_partitions = assigned_partitions if generation == self._generation + 1 else set()
        for partition in self._instances.keys() - retained_partitions:
            self._instances.pop(partition).close()
        self._generation, role = generation, self._role
        self._loading_instances = {
            partition: HeartbeatSender(
                self._settings, self._context.sender, role.name, partition, role.instance_count
            )
            for partition in assigned_partitions - self._instances.keys()
        }
        if not assigned_partitions:
            logger.info("This %s worker is on standby.", role.name)

    async def _load_instances(self) -> None:
        """Load the newly assigned instances and resume their inboxes, after Faust's table recovery."""
        async with self._assignment_lock:
            if self._app.rebalancing:
                return
            store = cast(PageStore, self._table.data)
            # Unassigned partitions are no longer updated, so they would retain users who are erased later.
            assigned_partitions = self._instances.keys() | self._loading_instances.keys()
            for partition in set(range(self._role.instance_count)) - assigned_partitions:
                store.delete_partition(partition)
            for partition in sorted(self._loading_instances):
                await self._check_immutable_settings()
                instance = await asyncio.to_thread(StageInstance, self._context, partition, store)
                logger.info(
                    "%s %d resumes from block %d.", self._role.name, partition, instance.last_block + 1
                )
                self._instances[partition] = instance
                self._context.counters["recoveries"] += 1
                del self._loading_instances[partition]
            self._state_directory.was_empty = False
            offsets = {
                TP(self._inbox_topic, partition): instance.joiner.next_offset
                for partition, instance in self._instances.items()
            }
            if not self._app.rebalancing:
                await cast(workarounds.Consumer, self._app.consumer).seek_and_resume(offsets)

    async def _run_heartbeat_loop(self) -> None:
        """Send heartbeats, publish the summary if this is the last role, and raise background errors."""
        reporter = (
            None
            if self._context.get_downstream_partitions()
            else SummaryReporter(self._settings, self._context.sender)
        )
        while True:
            self._context.sender.raise_if_failed()
            for heartbeat_sender in self._loading_instances.values():
                heartbeat_sender.send_heartbeat(-1, "recovering")
            for instance in list(self._instances.values()):
                instance.raise_if_failed()
                if reporter and instance.is_recovered:
                    await reporter.publish_summary(instance)
                instance.send_heartbeat()
            await asyncio.sleep(BUSY_INTERVAL_SECONDS / 2)

    async def _run_cleanup_loop(self) -> None:
        """Delete orphaned local state periodically.

        Cleanup at rebalance is not enough: a worker that has left the group holds its lock until it exits.
        """
        while True:
            await asyncio.sleep(self._settings.kafka.session_seconds)
            if not self._app.rebalancing:
                await asyncio.to_thread(self._state_directory.delete_orphaned_copies)

    def _get_progress(self) -> WorkerProgress:
        app, stall_reason = self._app, None
        if not cast(workarounds.Consumer, app.consumer).is_in_group():
            stall_reason = "not a member of the consumer group"
        elif app.rebalancing:
            recovered_offset = sum(filter(None, app.tables.recovery.active_offsets.values()))  # type: ignore[attr-defined]
            stall_reason = f"in rebalance {self._generation}, at changelog offset {recovered_offset}"
        instances, context = self._instances.values(), self._context
        backlogs = [writer.describe_backlog() for writer in (context.sender, context.changelog.sender)]
        backlogs += [instance.describe_backlog() for instance in instances]
        idle_offsets = {
            instance.index: instance.joiner.next_offset for instance in instances if not instance.is_busy
        }
        return WorkerProgress(stall_reason, idle_offsets, list(filter(None, backlogs)))

    async def _flush_instances(self) -> None:
        for instance in list(self._instances.values()):
            await asyncio.to_thread(instance.flush)

    async def _stop_instances(self) -> None:
        """Checkpoint and close every instance, and report it as down."""
        async with self._assignment_lock:
            self._generation = -1
            for instance in self._instances.values():
                instance.is_stopping = True
            while self._instances:
                _, instance = self._instances.popitem()
                await asyncio.to_thread(instance.save_final_checkpoint)
                instance.heartbeat_sender.send_heartbeat(instance.last_block, "down", force=True)
                instance.close()
            await asyncio.to_thread(self._context.sender.flush)

    def _handle_fatal_error(self, error: BaseException) -> BaseException:
        """Return the exception to raise for `error`, and delete the local state if it may be the cause.

        A `DataLossError` is final only if the worker started without local state. Otherwise a restart
        rebuilds the state from the changelog.
        """
        self._generation = -1
        if isinstance(error, FaustClientError | TimeoutError):
            cause = self._connection_error_handler.last_message
            return RestartRequiredError(f"Faust's connection to Kafka failed: {error!r}. {cause}".strip())
        if not isinstance(error, clients.KafkaUnreachableError | RestartRequiredError | KafkaException):
            self._state_directory.delete()
        if isinstance(error, clients.DataLossError) and not self._state_directory.was_empty:
            return RestartRequiredError("The local state was inconsistent with Kafka and has been deleted.")
        if type(error) is Exception:  # rocksdict raises plain `Exception`.
            return RestartRequiredError(f"RocksDB error in {self._state_directory.path}: {error}")
        return error

    def _spawn_task(self, coroutine: Coroutine[Any, Any, None]) -> None:
        def on_task_done(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()):
                self._report_failure(error)

        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(on_task_done)

    def _report_failure(self, error: BaseException) -> None:
        """Make `run` fail with `error`, unless an earlier error was reported. Thread-safe."""

        def set_error() -> None:
            if not self._error_future.done():
                self._error_future.set_result(error)

        self._error_future.get_loop().call_soon_threadsafe(set_error)
