"""Request authorization and browser security headers."""

import hmac
from functools import lru_cache
from http import HTTPStatus

from aiohttp import hdrs, web

from ripieno.settings.http import HttpSettings, is_loopback
from ripieno.web.responses import HttpError

SECURITY_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
"""Set on every response. Requiring Trusted Types makes the browser refuse to parse strings as HTML."""


def authorize_request(request: web.Request, settings: HttpSettings) -> None:
    """Raise `HttpError` unless `request` is authorized.

    If `settings` has a token, the request must carry it as a bearer token (otherwise 401). If not, its Host
    header must be localhost or a loopback address (otherwise 403).
    """
    if settings.token is not None:
        scheme, _, request_token = request.headers.get(hdrs.AUTHORIZATION, "").partition(" ")
        token = settings.token.get_secret_value()
        if not (
            scheme.lower() == "bearer"
            and request_token.isascii()
            and hmac.compare_digest(request_token, token)
        ):
            raise HttpError("Send the token as `Authorization: Bearer TOKEN`.", HTTPStatus.UNAUTHORIZED)
    elif not _is_loopback_host_header(request.headers.get(hdrs.HOST, "localhost")):
        # Prevents DNS rebinding: a site could resolve its name to 127.0.0.1 and read the API as same-origin.
        raise HttpError(
            "Without a token, the Host header must be localhost or a loopback address. "
            "To serve under another name, set http.token.",
            HTTPStatus.FORBIDDEN,
        )


@lru_cache(maxsize=16)
def _is_loopback_host_header(header: str) -> bool:
    return is_loopback(header[1:].partition("]")[0] if header.startswith("[") else header.partition(":")[0])
