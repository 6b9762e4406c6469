"""The recommendation API. The routes and the OpenAPI document are both generated from `ENDPOINTS`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from typing import TYPE_CHECKING, Annotated, Any

from aiohttp import hdrs, web
from aiohttp.http import HttpProcessingError
from msgspec import Meta, Struct

from ripieno.errors import UserError
from ripieno.pipeline.serving.host import Host
from ripieno.pipeline.serving.request import Length, Name, Request
from ripieno.pipeline.serving.responses import (
    HistoryResponse,
    PlacementsResponse,
    RecommendationResponse,
    SearchResponse,
)
from ripieno.web.query import MAX_BODY_BYTES, QueryParser
from ripieno.web.responses import HttpError, build_json_response

if TYPE_CHECKING:
    from ripieno.pipeline.serving.service import RecommendationService
    from ripieno.pipeline.stages.ranker import Ranker

ResponseBody = Mapping[str, Any]

_USER_META = Meta(description="A user's id.")
_WithTitles = Annotated[bool, Meta(description="Add `titles` for the items in the response.")]


class ListQuery(Request, frozen=True, kw_only=True):
    """Parameters shared by the endpoints that return a ranked list."""

    titles: _WithTitles = False


class RecommendationsQuery(ListQuery, frozen=True):
    """Parameters of `/recommendations`."""

    history: Annotated[
        Sequence[Name], Meta(max_length=1000, description="The items of an anonymous visit, oldest first.")
    ] = ()
    cart: Annotated[Sequence[Name], Meta(max_length=100, description="Items in any order.")] = ()


class SimilarQuery(ListQuery, frozen=True):
    """Parameters of `/similar`."""

    item: Annotated[Name, Meta(description="An item's id.")]


class HistoryQuery(Struct, frozen=True):
    """Parameters of `/history`."""

    user: Annotated[Name, _USER_META]
    titles: _WithTitles = False


class ItemsQuery(Struct, frozen=True):
    """Parameters of `/items`."""

    q: Annotated[Name, Meta(description="An item's id, or words in its id or title.")]
    n: Annotated[Length, Meta(description="The maximum number of results.")] = 20
    titles: _WithTitles = False


class PlacementsQuery(Struct, frozen=True):
    """Parameters of `/placements`, which has none."""


@dataclass(frozen=True)
class Endpoint:
    """An API route, with its query parser, its handler and its OpenAPI metadata."""

    path: str
    parser: QueryParser[Any]
    handler: Callable[["RecommendationService", Any], ResponseBody]
    response_type: type
    summary: str
    path_parameter: str | None = None
    """The parameter that may also be given as a path segment, as in `/similar/{item}`."""

    async def handle_request(self, host: Host, request: web.Request) -> web.Response:
        """Parse `request`, run the handler on the model of `host`, and return the result as JSON.

        Raises `HttpError` for an invalid request, and `NotReadyError` if `host` cannot serve.
        """
        query = self.parser.parse_request(
            request, await _read_body(request) if request.method == hdrs.METH_POST else b""
        )

        def build_body(ranker: "Ranker") -> ResponseBody:
            body = self.handler(ranker.service, query)
            if getattr(query, "titles", False):
                return {**body, "titles": _collect_titles(ranker.service, body)}
            return body

        try:
            return build_json_response(await host.read(build_body))
        except UserError as error:
            raise HttpError(str(error)) from None


async def _read_body(request: web.Request) -> bytes:
    try:
        return await request.read()
    except web.HTTPRequestEntityTooLarge as error:
        raise HttpError(f"The body exceeds the limit of {MAX_BODY_BYTES:,} bytes.", error.status) from None
    except (web.RequestPayloadError, HttpProcessingError, ConnectionError):
        raise HttpError("The body is truncated, or does not match its declared encoding.") from None


def get_recommendations(service: "RecommendationService", query: RecommendationsQuery) -> ResponseBody:
    """Rank for the cart or the history in `query` if one is given, or else for its user, if any."""
    if query.cart and query.history:
        raise HttpError("Give only one of history and cart.")
    if query.cart:
        return service.recommend_for_cart(query.cart, query)
    if query.user and not query.history:
        return service.recommend(query.user, query)
    return service.recommend_for_history(query.history, query)


def get_similar_items(service: "RecommendationService", query: SimilarQuery) -> ResponseBody:
    """Rank the items related to `query.item`. Raise `HttpError` 404 if that item is unknown."""
    if (response := service.find_similar(query.item, query)) is None:
        raise HttpError(
            "Unknown item: it appears in no event and not in the catalogue.", HTTPStatus.NOT_FOUND
        )
    return response


def get_history(service: "RecommendationService", query: HistoryQuery) -> ResponseBody:
    """Return the latest items of `query.user`, newest first."""
    return HistoryResponse(user=query.user, items=service.get_history(query.user))


def search_items(service: "RecommendationService", query: ItemsQuery) -> ResponseBody:
    """Return up to `query.n` items whose id or title matches `query.q`."""
    catalog = service.model.metadata
    return SearchResponse(
        items=[catalog.items.names[item] for item in catalog.search_items(query.q, query.n)]
    )


def get_placements(service: "RecommendationService", query: PlacementsQuery) -> ResponseBody:
    """Return each placement's variants and their traffic shares."""
    return PlacementsResponse(
        placements={name: placement.shares for name, placement in service.placements.items()}
    )


ENDPOINTS = (
    Endpoint(
        "/recommendations",
        QueryParser(RecommendationsQuery),
        get_recommendations,
        RecommendationResponse,
        "A list ranked at request time. An unknown user gets trending items.",
        path_parameter="user",
    ),
    Endpoint(
        "/similar",
        QueryParser(SimilarQuery),
        get_similar_items,
        RecommendationResponse,
        "Items related to this one.",
        path_parameter="item",
    ),
    Endpoint(
        "/history",
        QueryParser(HistoryQuery),
        get_history,
        HistoryResponse,
        "The user's latest items, newest first.",
        path_parameter="user",
    ),
    Endpoint(
        "/items",
        QueryParser(ItemsQuery),
        search_items,
        SearchResponse,
        "Items by id or title. Scans the entire catalogue.",
    ),
    Endpoint(
        "/placements",
        QueryParser(PlacementsQuery),
        get_placements,
        PlacementsResponse,
        "The placements and their variants.",
    ),
)


def _collect_titles(service: "RecommendationService", body: ResponseBody) -> dict[str, str]:
    """Return the known titles, by item id, of the items in `body` and in its explanations."""
    explanation_items = [
        item for explanation in body.get("explanations", ()) for item in explanation["because"]
    ]
    return {
        item: title for item in (*body["items"], *explanation_items) if (title := service.get_title(item))
    }
