"""Execution of a stage's steps on a dedicated thread, synchronized with reads from the event loop."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

from ripieno.pipeline.stages.stage import Stage

T = TypeVar("T")


class StageThread:
    """Runs a stage's steps on one thread, and schedules reads so that they see a consistent state.

    Between steps a read runs immediately. During a step it is queued until the step calls `serve_reads`.
    """

    def __init__(self, stage: Stage, name: str) -> None:
        self.stage = stage
        self._executor = ThreadPoolExecutor(1, name)
        self._step_future: Future[None] | None = None
        self._is_read_only, self._read_lock = False, threading.Lock()
        self._pending_reads: deque[tuple[Callable[[Any], Any], Future[Any]]] = deque()

    @property
    def is_busy(self) -> bool:
        return self._step_future is not None and not self._step_future.done()

    async def run_step(self, step_function: Callable[..., None], *arguments: Any) -> None:
        """Run `step_function(*arguments)` on the stage thread, then serve the queued reads."""
        self._step_future = self._executor.submit(step_function, *arguments)
        # Shielded: a block popped from the joiner must be processed even if the caller is cancelled.
        await asyncio.shield(asyncio.wrap_future(self._step_future))
        self.serve_reads()

    async def read(self, fn: Callable[[Any], T]) -> T:
        """Return `fn(stage)`, evaluated while no step is modifying the stage."""
        future: Future[T] = Future()
        self._pending_reads.append((fn, future))
        # Yield once, so that concurrent requests run consecutively while the model is in the CPU cache.
        await asyncio.sleep(0)
        if self._is_read_only or not self.is_busy:
            self.serve_reads()
        return future.result() if future.done() else await asyncio.wrap_future(future)

    def serve_reads(self) -> None:
        """Run the queued reads on the calling thread. The stage's state must be consistent."""
        with self._read_lock:
            for _ in range(len(self._pending_reads)):
                fn, future = self._pending_reads.popleft()
                if future.set_running_or_notify_cancel():
                    try:
                        future.set_result(fn(self.stage))
                    except Exception as error:
                        future.set_exception(error)

    @contextmanager
    def allow_concurrent_reads(self) -> Iterator[None]:
        """Let reads run immediately while the step only copies the state or waits for Kafka."""
        self._is_read_only = True
        self.serve_reads()
        try:
            yield
        finally:
            with self._read_lock:
                self._is_read_only = False

    def wait_for_step(self) -> None:
        if self._step_future:
            self._step_future.result()

    def close(self) -> None:
        self.serve_reads()
        self._executor.shutdown(wait=False)
