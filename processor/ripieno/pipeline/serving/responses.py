"""Response types, from which the OpenAPI schemas are derived, and functions that build them."""

from typing import Annotated, Any, NotRequired, TypedDict

import numpy as np
from msgspec import Meta, msgpack
from numpy.typing import ArrayLike
from xxhash import xxh3_64_hexdigest

SCORE_DECIMALS = 6
_ROUNDING_SCALE = np.array(10.0**SCORE_DECIMALS, np.float64)
"""An array, so that float32 scores are promoted to float64."""

Titles = Annotated[dict[str, str], Meta(description="Titles by item id. Items without a title are omitted.")]


class Explanation(TypedDict):
    """The contributions to one recommended item."""

    item: str
    members: Annotated[dict[str, float], Meta(description="Each member's share of the contribution.")]
    because: Annotated[list[str], Meta(description="The user's history items that contributed to it.")]


class RecommendationResponse(TypedDict):
    """A ranked list, with the schema of a message on the recommendations topic."""

    user: NotRequired[str]
    item: NotRequired[str]
    items: Annotated[list[str], Meta(description="Best first.")]
    scores: list[float]
    seq: Annotated[int, Meta(description="Sequence number of the last event learned, or -1.")]
    ts: Annotated[int, Meta(description="The model's event-time watermark, in Unix ms.")]
    placement: NotRequired[str | None]
    variant: NotRequired[Annotated[str | None, Meta(description="Null without variants, or without a user.")]]
    known: NotRequired[Annotated[bool, Meta(description="Whether the user has a history.")]]
    explanations: NotRequired[list[Explanation]]
    titles: NotRequired[Titles]
    list: NotRequired[Annotated[str, Meta(description="List id, to include in the `shown` event.")]]


class HistoryResponse(TypedDict):
    """The items that a user has interacted with."""

    user: str
    items: Annotated[list[str], Meta(description="Newest first.")]
    titles: NotRequired[Titles]


class SearchResponse(TypedDict):
    """The items that match a search text."""

    items: Annotated[list[str], Meta(description="Matching item ids. An exact id match comes first.")]
    titles: NotRequired[Titles]


class PlacementsResponse(TypedDict):
    """The configured placements."""

    placements: Annotated[
        dict[str, dict[str, float]], Meta(description="By placement, each variant's fraction of the users.")
    ]


def build_response(
    user: str | None, items: list[str], scores: list[float], seq: int, ts: int
) -> RecommendationResponse:
    """Return a response whose key order is that of the published message.

    Args:
        user: User id, or None to omit the key.
        items: Item ids, best first.
        scores: One score per item, from `round_scores`.
        seq: Sequence number of the last event learned.
        ts: Event-time watermark, in Unix ms.
    """
    response: RecommendationResponse = {
        "user": user or "",
        "items": items,
        "scores": scores,
        "seq": seq,
        "ts": ts,
    }
    if user is None:
        del response["user"]
    return response


def add_tracking_fields(
    response: RecommendationResponse, placement: str | None, variant: str | None
) -> RecommendationResponse:
    """Add `placement`, `variant` and the list id, which a `shown` event repeats, to `response` in place."""
    response["placement"], response["variant"] = placement, variant
    response["list"] = compute_list_id(
        response.get("user"), response["items"], response["seq"], placement, variant
    )
    return response


def compute_list_id(
    user: str | None, items: list[str], seq: int, placement: str | None, variant: str | None
) -> str:
    """Return a deterministic hash of the arguments, so that all rankers give a list the same id."""
    return xxh3_64_hexdigest(msgpack.encode((user, items, seq, placement, variant)))


def round_scores(scores: ArrayLike) -> list[Any]:
    """Return `scores`, a vector or a matrix, as lists rounded to `SCORE_DECIMALS` decimals."""
    # Vectorized, which is faster than calling `round` on each score.
    scaled = np.multiply(scores, _ROUNDING_SCALE)
    return np.divide(np.rint(scaled, scaled), _ROUNDING_SCALE, scaled).tolist()
