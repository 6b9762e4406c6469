"""The stage topology: the roles, their instance counts, and the data flow between them."""

from collections.abc import Callable
from dataclasses import dataclass
from pkgutil import resolve_name

from ripieno.pipeline.stages.stage import Stage
from ripieno.settings import Settings

INTAKE, RANKER, SERVER = "intake", "ranker", "server"
SERVING_ROLES = (RANKER, SERVER)
"""The roles that serve the HTTP API. A server is a read replica of the ranker, not a stage."""
NO_USERS_INSTANCE = -1
"""The instance number of a ranker that trains like the others, but evaluates and publishes for no user."""


@dataclass(frozen=True)
class Role:
    """One kind of stage, which runs as `instance_count` instances."""

    name: str
    instance_count: int
    upstream_roles: tuple[str, ...]
    """Each instance reads all instances of these roles, in this order."""
    create_stage: Callable[[int], Stage]
    """Creates the stage with the given instance number. The first call may spend a minute compiling kernels.
    """
    output_topic: str | None = None
    """The public topic for the role's messages, without the app's prefix."""


def build_roles(settings: Settings) -> tuple[Role, ...]:
    """Return the roles downstream of intake for `settings`, in topological order."""

    def make_factory(class_path: str) -> Callable[[int], Stage]:
        # Imported lazily, so that a process loads Numba and a stage's kernels only if it runs that stage.
        return lambda instance: resolve_name(f"ripieno.pipeline.stages.{class_path}")(settings, instance)

    return (
        Role("clusterer", 1, (INTAKE,), make_factory("clusterer:Clusterer"), "memberships"),
        Role("nodes", settings.model.nodes, ("clusterer",), make_factory("node:Node")),
        Role(
            RANKER, settings.rankers, ("clusterer", "nodes"), make_factory("ranker:Ranker"), "recommendations"
        ),
        Role("evaluator", 1, (RANKER,), make_factory("evaluator:Evaluator")),
    )
