"""The demo's two backends: a temporary Kafka broker with worker processes, and an in-process runner."""

import asyncio
import dataclasses
import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple, TypeVar

from ripieno import terminal
from ripieno.cli.commands.replay import PacingOptions, send_log
from ripieno.cli.recommendation_consumer import RecommendationConsumer
from ripieno.kafka.health.status_monitor import StatusMonitor
from ripieno.kafka.worker import run_preflight_checks
from ripieno.local import addresses
from ripieno.local.broker import Broker
from ripieno.local.processes import create_temporary_directory
from ripieno.local.supervisor import Supervisor
from ripieno.pipeline.serving.request import Request
from ripieno.pipeline.serving.status import Status, build_status
from ripieno.settings import Settings
from ripieno_producers.logs import Log

T = TypeVar("T")

_BATCH_SIZE = 1024
"""Maximum number of events that the in-process backend learns before it yields to the HTTP server."""


class Backend(NamedTuple):
    """The demo's interface to a running pipeline."""

    address_text: str
    get_status: Callable[[], Status]
    """Also raises any error from the background thread or a worker process."""
    get_latest_recommendation: Callable[[], Mapping[str, Any] | None]


@contextmanager
def start_kafka_backend(settings: Settings, log: Log, pacing: PacingOptions) -> Iterator[Backend]:
    """Start a temporary broker and all pipeline roles, and replay `log` at the rate that `pacing` allows.

    The broker, state directory and inputs in `settings` are overridden. All processes and data are removed on
    exit. Raises `KafkaUnavailableError` if Kafka cannot run on this machine.
    """
    with ExitStack() as stack:
        directory = stack.enter_context(create_temporary_directory("ripieno-demo-"))
        broker = Broker(directory / "kafka")
        overrides = {
            "brokers": broker.address,
            "state_dir": directory / "state",
            "kafka": Settings.model_fields["kafka"].default,
            "inputs": (),
        }
        settings = settings.model_copy(update=overrides)
        role_settings = stack.enter_context(addresses.assign_addresses(settings, addresses.PIPELINE_ROLES))
        # All data is temporary, so no graceful shutdown is needed.
        stack.callback(broker.kill)
        supervisor = Supervisor(role_settings, logging.WARNING)
        stack.callback(supervisor.stop, 0)
        broker.start()
        run_preflight_checks(settings)
        supervisor.poll()
        monitor = stack.enter_context(StatusMonitor(settings))
        consumer = stack.enter_context(RecommendationConsumer(settings, from_start=True))

        def replay_events(stop_event: threading.Event) -> None:
            def raise_if_stopped(done: int, total: int) -> None:
                if stop_event.is_set():
                    raise CancelledError

            send_log(log, settings, pacing, raise_if_stopped)

        raise_if_failed = stack.enter_context(_run_in_background(replay_events))

        def get_status() -> Status:
            raise_if_failed()
            supervisor.poll()
            if not broker.pid:
                broker.start()
            current_status = monitor.get_status()
            if current_status["summary"]:
                return current_status
            # Before the first summary, stages are still starting and must not be reported as stuck.
            return current_status | {"stuck": None, "stages": []}

        address_text = f"Dashboard http://{role_settings['ranker'].http.address}, Kafka {broker.address}"
        yield Backend(address_text, get_status, consumer.poll_latest)


@contextmanager
def start_in_process_backend(settings: Settings, log: Log, pacing: PacingOptions) -> Iterator[Backend]:
    """Learn `log` at the rate that `pacing` allows, and serve HTTP, on a background thread."""
    from ripieno.pipeline.warmup import compile_kernels
    from ripieno.web.server import serve_http

    with addresses.assign_addresses(settings, ["ranker"]) as role_settings:
        settings = role_settings["ranker"]
        with terminal.show_spinner("Loading the model"):
            compile_kernels(settings)
        host = _InProcessHost(settings, log, pacing)

        async def serve_and_learn(stop_event: threading.Event) -> None:
            tasks = asyncio.gather(serve_http(host, settings), host.learn_log())
            while not (stop_event.is_set() or tasks.done()):
                await asyncio.wait([tasks], timeout=0.1)
            tasks.cancel()
            with suppress(asyncio.CancelledError):
                await tasks

        with _run_in_background(
            lambda stop_event: asyncio.run(serve_and_learn(stop_event))
        ) as raise_if_failed:

            def get_status() -> Status:
                raise_if_failed()
                return host.get_status()

            yield Backend(
                f"Dashboard http://{settings.http.address}", get_status, lambda: host.latest_recommendation
            )


@contextmanager
def _run_in_background(target: Callable[[threading.Event], None]) -> Iterator[Callable[[], None]]:
    """Run `target` on a thread, passing it an event that is set on exit.

    Yields a function that re-raises the exception of `target`, if it has failed.
    """
    stop_event = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(target, stop_event)
        try:
            yield lambda: future.result() if future.done() else None
        finally:
            stop_event.set()


class _InProcessHost:
    """A `Host` backed by an in-process `Runner`. Learning and HTTP requests share one event loop."""

    role = "ranker"

    def __init__(self, settings: Settings, log: Log, pacing: PacingOptions) -> None:
        from ripieno.pipeline.runner import Runner
        from ripieno.pipeline.stages.stage import StageMode

        self._runner = Runner(settings, StageMode.PUBLISH)
        self._log, self._pacing = log, pacing
        self._summary: dict[str, Any] | None = None
        self._processed_count, self._events_per_second = 0, 0.0
        self._backlog_count = 0
        """The number of events that were due but did not fit into the last batch."""
        self.latest_recommendation: Mapping[str, Any] | None = None

    def is_ready(self) -> bool:
        return True

    def get_staleness_seconds(self) -> float:
        return 0.0

    def get_counters(self) -> dict[str, float]:
        return {"events": self._processed_count}

    async def read(self, reader: Callable[[Any], T]) -> T:
        return reader(self._runner.ranker)

    def get_status(self) -> Status:
        return build_status(
            self._summary,
            self._events_per_second if self._processed_count < len(self._log.events) else 0.0,
            self._backlog_count,
        )

    async def learn_log(self) -> None:
        """Feed the log to the runner in paced batches, refreshing the summary at most every 0.5 s."""
        log, start_time, last_report_seconds = self._log, time.monotonic(), 0.0
        event_count = len(log.events)
        while self._processed_count < event_count:
            elapsed_seconds = time.monotonic() - start_time
            due_count = self._count_due_events(elapsed_seconds) - self._processed_count
            events = log.events.slice(self._processed_count, min(due_count, _BATCH_SIZE))
            self._backlog_count = max(due_count - _BATCH_SIZE, 0)
            if len(events):
                self._runner.feed_log(dataclasses.replace(log, events=events))
                log = dataclasses.replace(log, items=None, users=None)
                self._processed_count += len(events)
                if elapsed_seconds >= last_report_seconds + 0.5 or self._processed_count == event_count:
                    last_report_seconds = elapsed_seconds
                    self._events_per_second = self._processed_count / (time.monotonic() - start_time)
                    self.latest_recommendation = self._runner.ranker.service.recommend(
                        events["user"][-1], Request()
                    )
                    self._summary = self._runner.get_summary()
            await asyncio.sleep(0.001 if len(events) == _BATCH_SIZE else 0.05)

    def _count_due_events(self, elapsed_seconds: float) -> int:
        """Return the number of events that a paced replay would have sent after `elapsed_seconds`."""
        timestamps = self._log.events["ts"]
        if self._pacing.speed:
            return timestamps.search_sorted(
                min(timestamps[0] + 1000 * elapsed_seconds * self._pacing.speed, timestamps[-1]), "right"
            )
        if self._pacing.rate:
            return int(min(elapsed_seconds * self._pacing.rate, len(timestamps)))
        return len(timestamps)
