"""JSON response types and HTTP errors."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import Annotated, Any, TypedDict

import msgspec
from aiohttp import web
from msgspec import Meta

from ripieno.pipeline.serving.status import Status


class AppStatus(Status):
    """The app's status, and the readiness of the worker that responds."""

    app: str
    preset: str
    ready: Annotated[bool, Meta(description="Whether this worker can rank lists now.")]
    standby: Annotated[bool, Meta(description="Whether other rankers are assigned all partitions.")]


class ProbeResponse(TypedDict):
    """The body of a successful liveness or readiness probe."""

    role: str
    status: str


class ErrorResponse(TypedDict):
    """The body of an error response."""

    error: str


class HttpError(Exception):
    """An error that is returned to the client as an `ErrorResponse` with `reason` and the HTTP `status`."""

    def __init__(self, reason: str, status: int = HTTPStatus.BAD_REQUEST) -> None:
        super().__init__(reason)
        self.status = status


def build_json_response(
    value: Any, status: int = HTTPStatus.OK, headers: Mapping[str, str] = {}
) -> web.Response:
    """Return a response with `value` encoded as JSON, the HTTP `status` and additional `headers`."""
    body = msgspec.json.encode(value)
    return web.Response(body=body, status=status, headers=headers, content_type="application/json")
