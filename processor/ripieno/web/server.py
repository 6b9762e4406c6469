"""A worker's HTTP server: probes and metrics for every role, and the API and dashboard for serving roles."""

import asyncio
import logging
from functools import partial
from http import HTTPStatus
from importlib.resources import files
from time import perf_counter

from aiohttp import hdrs, web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from ripieno.errors import UserError
from ripieno.pipeline.serving.host import Host, NotReadyError
from ripieno.pipeline.topology import SERVING_ROLES
from ripieno.settings import Settings
from ripieno.web import access, metrics, openapi
from ripieno.web.api import ENDPOINTS
from ripieno.web.query import MAX_BODY_BYTES, MAX_URL_BYTES
from ripieno.web.responses import AppStatus, ErrorResponse, HttpError, ProbeResponse, build_json_response

_INDEX_PAGE = "index.html"
_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_PUBLIC_ROUTES = ("/healthz", "/readyz", "/static/")
"""Exempt from authorization, since they expose no data. Probes and the token form need them."""
_ERROR_HEADERS: dict[int, dict[str, str]] = {
    HTTPStatus.UNAUTHORIZED: {hdrs.WWW_AUTHENTICATE: 'Bearer realm="ripieno"'},
    HTTPStatus.SERVICE_UNAVAILABLE: {hdrs.RETRY_AFTER: "1"},
}
_SHUTDOWN_TIMEOUT_SECONDS = 1.0
_MAX_HEARTBEAT_AGE_SECONDS = 2.5
"""A peer's heartbeat must be more recent than this for the worker to report that it is on standby."""

logger = logging.getLogger("ripieno.http")
# Do not log malformed requests: the client already gets a 400, and the text may contain the token.
logger.addFilter(lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError)))


async def serve_http(host: Host, settings: Settings) -> None:
    """Serve `host` at `settings.http.address` until cancelled. Raise `UserError` if binding fails."""
    runner = web.AppRunner(
        _HttpService(host, settings).app,
        logger=logger,
        access_log=None,
        max_line_size=MAX_URL_BYTES,
        shutdown_timeout=_SHUTDOWN_TIMEOUT_SECONDS,
    )
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, settings.http.host, settings.http.port).start()
        except OSError as error:
            raise UserError(f"Cannot serve HTTP at {settings.http.address}: {error.strerror}.") from None
        await asyncio.Future()
    finally:
        await runner.cleanup()


class _HttpService:
    """The aiohttp application and route handlers for one `Host`."""

    def __init__(self, host: Host, settings: Settings) -> None:
        self._host, self._settings, self._start_time = host, settings, perf_counter()
        self._metrics = metrics.MetricsCollector(host, settings.app)
        self._static_files = {
            file.name: file.read_bytes() for file in (files(__package__) / "static").iterdir()
        }
        routes: dict[str, Handler] = {
            "/healthz": self._handle_healthz,
            "/readyz": self._handle_readyz,
            "/metrics": self._handle_metrics,
        }
        api_routes: dict[str, Handler] = {}
        if host.role in SERVING_ROLES:
            routes |= {"/": self._handle_static, "/static/{name}": self._handle_static}
            routes |= {"/status": self._handle_status, "/openapi.json": self._handle_openapi}
            for endpoint in ENDPOINTS:
                # An id may contain any character, including a slash or a newline.
                id_paths = (
                    [f"{endpoint.path}/{{{endpoint.path_parameter}:(?s:.*)}}"]
                    if endpoint.path_parameter
                    else []
                )
                api_routes |= dict.fromkeys(
                    (endpoint.path, *id_paths), partial(endpoint.handle_request, host)
                )
        self.app = web.Application(middlewares=[self._dispatch_request], client_max_size=MAX_BODY_BYTES)
        self.app.add_routes(web.get(path, handler) for path, handler in (routes | api_routes).items())
        self.app.add_routes(web.post(path, handler) for path, handler in api_routes.items())

    @web.middleware
    async def _dispatch_request(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Authorize `request`, run `handler`, convert errors to responses, and record the latency."""
        start_time, resource = perf_counter(), request.match_info.route.resource
        route = resource.canonical if resource else "other"
        try:
            if not route.startswith(_PUBLIC_ROUTES):
                access.authorize_request(request, self._settings.http)
            response = await handler(request)
        except HttpError as http_error:
            response = self._build_error_response(route, http_error.status, str(http_error))
        except NotReadyError as not_ready_error:
            response = self._build_error_response(route, HTTPStatus.SERVICE_UNAVAILABLE, str(not_ready_error))
        except web.HTTPClientError as error:
            response = self._build_error_response(
                route, error.status, f"{error.reason}. {self._format_route_hint()}"
            )
            if isinstance(error, web.HTTPMethodNotAllowed):
                response.headers[hdrs.ALLOW] = ", ".join(sorted(error.allowed_methods))
        except Exception:
            logger.exception("%s failed.", route)
            response = self._build_error_response(
                route, HTTPStatus.INTERNAL_SERVER_ERROR, "Internal error. See the worker's log."
            )
        response.headers.update(access.SECURITY_HEADERS)
        self._metrics.observe_request(route, response.status, perf_counter() - start_time)
        return response

    def _build_error_response(self, route: str, status: int, reason: str) -> web.Response:
        response = build_json_response(ErrorResponse(error=reason), status, _ERROR_HEADERS.get(status, {}))
        if route == "/" and status == HTTPStatus.UNAUTHORIZED:
            # Return the dashboard page with the 401, so that it can prompt for the token.
            response.body, response.content_type = self._static_files[_INDEX_PAGE], _MEDIA_TYPES["html"]
        return response

    def _format_route_hint(self) -> str:
        if self._host.role in SERVING_ROLES:
            return "See /openapi.json for the available endpoints."
        return f"This {self._host.role} worker serves only /healthz, /readyz and /metrics. Use a ranker."

    async def _handle_healthz(self, request: web.Request) -> web.Response:
        return build_json_response(ProbeResponse(role=self._host.role, status="alive"))

    async def _handle_readyz(self, request: web.Request) -> web.Response:
        if not self._host.is_ready():
            raise NotReadyError(
                f"This {self._host.role} worker is on standby, recovering, stopping or stale."
            )
        return build_json_response(ProbeResponse(role=self._host.role, status="ready"))

    async def _handle_metrics(self, request: web.Request) -> web.Response:
        return web.Response(
            body=self._metrics.render_metrics(), headers={hdrs.CONTENT_TYPE: metrics.CONTENT_TYPE}
        )

    async def _handle_status(self, request: web.Request) -> web.Response:
        settings, status, is_ready = self._settings, self._host.get_status(), self._host.is_ready()
        # A heartbeat older than this process may come from the process that it replaces.
        max_age_seconds = min(perf_counter() - self._start_time, _MAX_HEARTBEAT_AGE_SECONDS)
        peer_liveness = [
            row["state"] in ("running", "waiting") and row["age"] is not None and row["age"] < max_age_seconds
            for row in status["stages"]
            if row["role"] == self._host.role
        ]
        is_standby = not is_ready and bool(peer_liveness) and all(peer_liveness)
        return build_json_response(
            AppStatus(app=settings.app, preset=settings.preset, ready=is_ready, standby=is_standby, **status)
        )

    async def _handle_openapi(self, request: web.Request) -> web.Response:
        return build_json_response(
            openapi.build_openapi_document(needs_token=self._settings.http.token is not None)
        )

    async def _handle_static(self, request: web.Request) -> web.Response:
        if (name := request.match_info.get("name", _INDEX_PAGE)) not in self._static_files:
            raise web.HTTPNotFound
        media_type = _MEDIA_TYPES[name.rpartition(".")[2]]
        return web.Response(body=self._static_files[name], content_type=media_type, charset="utf-8")
