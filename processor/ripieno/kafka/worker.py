"""The worker process, which runs one role until a shutdown signal or a fatal error."""

import asyncio
import gc
import logging
import math
import os
import signal
import sys
import threading
from collections import Counter
from collections.abc import Callable, Coroutine, Sequence
from contextlib import closing
from typing import Any, Protocol, TypeVar

from confluent_kafka import KafkaException

from ripieno.errors import UserError
from ripieno.kafka.admin import provision
from ripieno.kafka.client import clients
from ripieno.kafka.health.status_monitor import StatusMonitor
from ripieno.kafka.intake import log, logged_settings
from ripieno.kafka.replica.server import ReplicaServer
from ripieno.pipeline import topology
from ripieno.pipeline.serving.host import Host, NotReadyError
from ripieno.pipeline.topology import INTAKE, RANKER, SERVER, SERVING_ROLES, Role
from ripieno.settings import Settings
from ripieno.settings.model import MEMBERS
from ripieno_common.errors import quote_value

T = TypeVar("T")
Service = Callable[[Host], Coroutine[Any, Any, None]]

SHUTDOWN_TIMEOUT_SECONDS = 15.0
"""Time allowed for a graceful shutdown, which can hang during an outage. A forced exit loses no data."""
_GIL_SWITCH_INTERVAL_SECONDS = 0.001

logger = logging.getLogger("ripieno")


class RoleRunner(Protocol):
    """The interface of a role's main loop: intake, a Faust stage runner or a replica server."""

    def is_ready(self) -> bool: ...

    def get_last_block(self) -> int:
        """Return the number of the last block applied to the state that `read` exposes, or -1."""

    async def read(self, fn: Callable[[Any], T]) -> T:
        """Return `fn(stage)`, or raise `NotReadyError` if no stage is available."""

    async def run(self, stop_event: asyncio.Event) -> None:
        """Run the role until `stop_event` is set."""


class Worker:
    """The `Host` implementation that exposes a role to the services in its process, such as HTTP."""

    def __init__(
        self,
        role: str,
        settings: Settings,
        runner: RoleRunner,
        monitor: StatusMonitor,
        counters: Counter[str],
    ) -> None:
        self.role, self.get_status = role, monitor.get_status
        self._runner, self._monitor, self._counters = runner, monitor, counters
        self._max_stale_seconds = settings.http.max_stale_seconds or math.inf
        self.is_draining = False

    def is_ready(self) -> bool:
        return self._runner.is_ready() and not self.is_draining and not self._exceeds_max_staleness()

    def get_staleness_seconds(self) -> float | None:
        if self.role not in SERVING_ROLES or not self._runner.is_ready():
            return None
        return self._monitor.get_staleness_seconds(self._runner.get_last_block())

    async def read(self, fn: Callable[[Any], T]) -> T:
        if self._exceeds_max_staleness():
            raise NotReadyError(
                f"This {self.role}'s model is older than "
                f"http.max_stale_seconds ({self._max_stale_seconds:g} s)."
            )
        return await self._runner.read(fn)

    def _exceeds_max_staleness(self) -> bool:
        return (self.get_staleness_seconds() or 0) > self._max_stale_seconds

    def get_counters(self) -> dict[str, float]:
        return dict(self._counters)


def run_preflight_checks(
    settings: Settings, roles: Sequence[Role] | None = None, is_writer: bool = True
) -> None:
    """Validate `settings` and the broker connection, raising `UserError` on failure.

    If `is_writer`, also validate and create the topics of `roles` (default: the standard topology).
    """
    if not settings.model.votes:
        raise UserError("model.votes = 0 (vote on every item) is valid only in `evaluate`. Use 1 or more.")
    if custom_members := [member for member in settings.model.members if member not in MEMBERS]:
        from ripieno.models.members.member import resolve_member_classes

        resolve_member_classes(custom_members)  # An invalid member name must never be written to the log.
    logged_settings.get_explicit_settings(settings)
    clients.check_reachable(settings)
    if is_writer:
        provision.ensure_topics(settings, roles)


def run_role(
    role_name: str, settings: Settings, services: Sequence[Service] = (), roles: Sequence[Role] | None = None
) -> None:
    """Run the role `role_name` and its `services` until SIGINT or SIGTERM.

    `roles` replaces the standard topology. A restart can recover from any failure except a `UserError`.
    """
    should_compile = roles is None and role_name not in (INTAKE, SERVER)
    role_names = [INTAKE, *(role.name for role in roles or topology.build_roles(settings)), SERVER]
    if role_name not in role_names:
        raise UserError(f"Unknown role {quote_value(role_name)}. Expected one of: {', '.join(role_names)}.")
    for library in ("faust", "mode", "aiokafka", "ripieno.kafka.faust.workarounds"):
        # These log every retry and rebalance. Real failures surface as exceptions or via the watchdog.
        logging.getLogger(library).setLevel(logging.INFO if logger.isEnabledFor(logging.DEBUG) else 100)
    sys.setswitchinterval(_GIL_SWITCH_INTERVAL_SECONDS)
    try:
        run_preflight_checks(settings, roles, is_writer=role_name != SERVER)
        if role_name != SERVER:  # A server reads all model settings from the log.
            settings = log.resolve_resume_settings(settings, log.read_log_end(settings)[0])
        if should_compile:
            from ripieno.pipeline.warmup import compile_kernels  # Deferred: intake does not need Numba.

            # Compilation holds the GIL, so it must finish before the consumer group expects heartbeats.
            compile_kernels(settings, include_attributes=role_name == RANKER)
        asyncio.run(_run_worker(role_name, settings, services, roles or topology.build_roles(settings)))
    except (clients.RestartRequiredError, KafkaException) as error:
        raise SystemExit(
            f"{role_name} is exiting and needs a restart. {clients.get_error_message(error)}"
        ) from None


async def _run_worker(
    role_name: str, settings: Settings, services: Sequence[Service], roles: Sequence[Role]
) -> None:
    """Run the role and its services until a shutdown signal or the first task failure."""
    stop_event, counters = asyncio.Event(), Counter(blocks=0, events=0, checkpoints=0)
    loop, host = asyncio.get_running_loop(), None

    def request_shutdown() -> None:
        """Schedule the shutdown. A ready server first fails its readiness probe and drains its traffic."""
        should_drain = role_name == SERVER and host is not None and host.is_ready()
        if host and should_drain:
            host.is_draining = True
        loop.call_later(settings.http.drain_seconds if should_drain else 0, stop_event.set)

    for signal_number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(signal_number, request_shutdown)
    with closing(StatusMonitor(settings, 0 if role_name == INTAKE else 0.5, roles)) as monitor:
        runner: RoleRunner
        if role_name == INTAKE:
            runner = _IntakeRunner(settings, monitor, counters)
        elif role_name == SERVER:
            runner = ReplicaServer(settings, counters)
        else:
            from ripieno.kafka.faust.stage_runner import FaustStageRunner

            role = next(role for role in roles if role.name == role_name)
            runner = FaustStageRunner(settings, role, roles, counters)
        gc.freeze()
        host = Worker(role_name, settings, runner, monitor, counters)
        runner_task = asyncio.create_task(runner.run(stop_event))
        service_tasks = [asyncio.create_task(service(host)) for service in services]
        for task in (runner_task, *service_tasks):
            task.add_done_callback(lambda task: stop_event.set() if _has_failed(task) else None)
        await stop_event.wait()
        _schedule_forced_exit(SHUTDOWN_TIMEOUT_SECONDS)
        try:
            await runner_task
            for task in filter(_has_failed, service_tasks):
                task.result()
        finally:
            for task in service_tasks:
                task.cancel()
            await asyncio.gather(*service_tasks, return_exceptions=True)


class _IntakeRunner:
    """Adapter that runs the blocking `Intake` loop in a thread, as a `RoleRunner`."""

    def __init__(self, settings: Settings, monitor: StatusMonitor, counters: Counter[str]) -> None:
        from ripieno.kafka.intake.intake import Intake

        self._intake = Intake(settings, monitor, counters)

    def is_ready(self) -> bool:
        return self._intake.is_ready()

    def get_last_block(self) -> int:
        return -1

    async def read(self, fn: Callable[[Any], T]) -> T:
        raise NotReadyError("An intake worker has no stage to read.")

    async def run(self, stop_event: asyncio.Event) -> None:
        thread_stop_event = threading.Event()
        stop_task = asyncio.create_task(stop_event.wait())
        stop_task.add_done_callback(lambda _: thread_stop_event.set())
        await asyncio.to_thread(self._intake.run, thread_stop_event)


def _has_failed(task: asyncio.Task[None]) -> bool:
    return task.done() and not task.cancelled() and task.exception() is not None


def _schedule_forced_exit(delay_seconds: float) -> None:
    """Exit with status 1 after `delay_seconds`, even if Faust's or blocked Kafka threads are still alive."""
    timer = threading.Timer(delay_seconds, os._exit, [1])
    timer.daemon = True
    timer.start()
