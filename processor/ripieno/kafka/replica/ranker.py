"""Loading of a ranker replica, with the model settings read from the app's log."""

from typing import TYPE_CHECKING, Any, cast

from ripieno.errors import UserError
from ripieno.kafka.client import clients, topics
from ripieno.kafka.intake import log
from ripieno.kafka.intake.log import IntakeState
from ripieno.kafka.replica.replica import Replica, fetch_inboxes, retry_on_offset_out_of_range
from ripieno.pipeline import topology
from ripieno.pipeline.topology import NO_USERS_INSTANCE, RANKER
from ripieno.settings import Settings

if TYPE_CHECKING:
    from ripieno.pipeline.stages.ranker import Ranker


class AppNotStartedError(UserError):
    """The app's log topic is missing or empty."""


def read_last_block(settings: Settings) -> tuple[int, IntakeState]:
    """Return the log's last block number and intake's state at that block, or raise `AppNotStartedError`."""
    log_layout = topics.get_topic_layout(
        clients.create_admin_client(settings), [topics.TopicNames(settings.app).log]
    )
    last_envelope = log.read_log_end(settings)[0] if log_layout else None
    if last_envelope is None or last_envelope.intake is None:
        raise AppNotStartedError(
            f"The app {settings.app} has no log at {settings.brokers}. Start it with `ripieno run`."
        )
    return last_envelope.block_number, last_envelope.intake


def apply_log_settings(settings: Settings) -> Settings:
    """Return `settings` with `model` and `rankers` taken from the log.

    `model.memberships` is unchanged, since the log stores only the file's checksum.
    """
    _, state = read_last_block(settings)
    model_settings: dict[str, Any] = {
        key.removeprefix("model."): value for key, value in state.immutable_settings.items()
    }
    ranker_count = model_settings.pop("rankers")
    members = log.get_logged_members(state)
    model_settings["members"] = settings.model.members if members is None else members
    model_settings["memberships"] = settings.model.memberships
    return settings.model_copy(
        update={"model": type(settings.model)(**model_settings), "rankers": ranker_count}
    )


def load_replica(settings: Settings) -> Replica:
    """Return a replica of ranker 0 at its newest snapshot."""
    roles = topology.build_roles(settings)
    role = next(role for role in roles if role.name == RANKER)
    return Replica(settings, role, roles, 0, role.create_stage(NO_USERS_INSTANCE))


def load_current_ranker(settings: Settings) -> "Ranker":
    """Return a ranker that has processed all complete blocks currently in its inbox."""
    clients.check_reachable(settings)
    settings = apply_log_settings(settings)

    def fetch_replica() -> Replica:
        fetch_inboxes(settings, [replica := load_replica(settings)])
        return replica

    replica = retry_on_offset_out_of_range(fetch_replica)
    for _ in replica.replay_blocks():
        pass
    return cast("Ranker", replica.stage)
