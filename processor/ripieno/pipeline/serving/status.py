"""The status of an app across all workers, as used by `/status`, the metrics and the dashboards."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypedDict

from msgspec import Meta

StageState = Literal["running", "waiting", "recovering", "stalled", "down"]

GapCause = Literal["dropped", "recreated", "missing"]

_GAP_MESSAGES: dict[GapCause, str] = {
    "dropped": "has lost records that were never consumed. Run `ripieno accept-gaps` to skip them",
    "recreated": "was deleted and recreated. Run `ripieno accept-gaps` to consume it from the start",
    "missing": "is missing or not readable. Restore the topic or its ACLs, or remove it from the settings",
}

SUMMARY_KEYS = frozenset(
    {"events", "users", "items", "scored", "recall", "skipped", "skipped_by", "hindsight"}
    | {"overall", "recent", "baselines", "curve", "members", "stackers", "splits", "types"}
    | {"clusters", "placements", "rate_limited", "backfilled"}
)
"""The keys that readers of a summary require. Add a key here when a reader starts to depend on it."""

STUCK_STATES: tuple[StageState, ...] = ("down", "stalled")
"""States reported as `stuck`. A stage that is only waiting for such a stage is not stuck."""


class StageStatus(TypedDict):
    """Progress and health of one stage instance."""

    role: str
    instance: int
    block: int
    lag: Annotated[int, Meta(description="Blocks behind the head of the log.")]
    state: StageState
    age: Annotated[float | None, Meta(description="Seconds since its last heartbeat.")]


class DeadLetter(TypedDict):
    """A rejected input record."""

    reason: str
    topic: str
    partition: int
    offset: int
    ts: Annotated[int | None, Meta(description="Rejection time in Unix ms. Null until it has been fetched.")]
    excerpt: Annotated[
        str | None, Meta(description="Prefix of the record value. Null until it has been fetched.")
    ]


class DeadLetters(TypedDict):
    """The total count of rejected records, and the most recent ones."""

    count: int
    recent: list[DeadLetter]


class Gap(TypedDict):
    """An input topic that is paused because of data loss."""

    topic: str
    cause: GapCause
    id: str


class Status(TypedDict):
    """The response of `/status`."""

    summary: Annotated[dict[str, Any] | None, Meta(description="The last message on the metrics topic.")]
    events_per_second: float
    input_lag: Annotated[int, Meta(description="Unconsumed messages on the input topics.")]
    input_lag_known: Annotated[bool, Meta(description="False if neither intake nor Kafka reports the lag.")]
    unreachable_since: Annotated[
        int | None, Meta(description="While Kafka is unreachable, the time of its last response in Unix ms.")
    ]
    stages: list[StageStatus]
    stuck: Annotated[str | None, Meta(description="The first stage that is down or stalled.")]
    dead_letters: DeadLetters
    gaps: Annotated[list[Gap], Meta(description="Input topics paused because Kafka has lost records.")]


def build_status(
    summary: dict[str, Any] | None,
    events_per_second: float,
    input_lag: int,
    stages: Sequence[StageStatus] = (),
    dead_letters: DeadLetters | None = None,
    gaps: Sequence[Gap] = (),
) -> Status:
    """Return a `Status` with `stuck` derived from `stages`, a known input lag, and Kafka reachable."""
    return Status(
        summary=summary,
        events_per_second=events_per_second,
        input_lag=input_lag,
        input_lag_known=True,
        unreachable_since=None,
        stages=list(stages),
        stuck=next(
            (_format_stage_name(stage, stages) for stage in stages if stage["state"] in STUCK_STATES), None
        ),
        dead_letters=dead_letters or DeadLetters(count=0, recent=[]),
        gaps=list(gaps),
    )


def format_gap_message(topic: str, cause: GapCause) -> str:
    """Return a message that describes the `cause` of the gap in `topic`, and its remedy."""
    return f"{topic} {_GAP_MESSAGES[cause]}."


def _format_stage_name(stage: StageStatus, stages: Sequence[StageStatus]) -> str:
    has_multiple_instances = sum(other["role"] == stage["role"] for other in stages) > 1
    return f"{stage['role']} {stage['instance']}" if has_multiple_instances else stage["role"]
