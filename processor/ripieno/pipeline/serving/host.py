"""The interface of a running worker to in-process services, such as the HTTP server."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from ripieno.pipeline.serving.status import Status

T = TypeVar("T")


class NotReadyError(Exception):
    """The worker has no readable stage: it is on standby or still recovering."""


class Host(Protocol):
    """A running worker. Call its methods only from the worker's event loop."""

    role: str

    def is_ready(self) -> bool:
        """Return whether the worker can serve requests or, in a role without the API, is processing."""

    def get_staleness_seconds(self) -> float | None:
        """Return the seconds since the served model was last known to be current, or None without one."""

    def get_counters(self) -> dict[str, float]:
        """Return monotonic counters since process start, such as `blocks`, `events` and `checkpoints`."""

    async def read(self, fn: Callable[[Any], T]) -> T:
        """Return `fn(stage)`, run between the stage's processing slices, or raise `NotReadyError`."""

    def get_status(self) -> Status:
        """Return the latest status of the app across all workers."""
