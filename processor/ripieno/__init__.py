"""A real-time recommender for Kafka."""

from typing import TYPE_CHECKING, Any

from ripieno.errors import UserError

if TYPE_CHECKING:
    from ripieno.recommender import Recommender

__all__ = ["Recommender", "UserError"]


def __getattr__(name: str) -> Any:
    # Imported lazily: the models take about a second to import, which would slow down `ripieno --help`.
    if name == "Recommender":
        from ripieno.recommender import Recommender

        return Recommender
    raise AttributeError(f"module 'ripieno' has no attribute {name!r}")
