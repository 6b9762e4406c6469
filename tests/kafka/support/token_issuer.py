"""An OAuth token endpoint on loopback. It issues unsigned JWTs, which Kafka's default validator accepts."""

import base64
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote_plus

SECRET = "correct horse:battery+staple"


def _encode_jwt_segment(fields):
    return base64.urlsafe_b64encode(json.dumps(fields).encode()).decode().rstrip("=")


class _TokenHandler(BaseHTTPRequestHandler):
    """Handler for the client credentials grant. Its error body echoes the secret, to test redaction."""

    def do_POST(self):
        issuer, now = self.server, time.time()
        form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
        credentials = base64.b64decode(self.headers["Authorization"].removeprefix("Basic ")).decode()
        client_id, secret = map(unquote_plus, credentials.split(":"))
        if issuer.error_status or secret != SECRET or form["grant_type"] != ["client_credentials"]:
            status, body = issuer.error_status or 401, {"error": f"{secret} is wrong"}
        else:
            claims = {
                "sub": client_id,
                "iat": now - 1,
                "exp": now + issuer.lifetime_seconds,
                "scope": form.get("scope", []),
            }
            issuer.issued_tokens.append(
                f"{_encode_jwt_segment({'alg': 'none'})}.{_encode_jwt_segment(claims)}."
            )
            status = 200
            body = {"access_token": issuer.issued_tokens[-1], "expires_in": issuer.lifetime_seconds}
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


class TokenIssuer(ThreadingHTTPServer):
    """A token server on a background thread. Set `error_status` to an HTTP status to simulate an outage."""

    def __init__(self, lifetime_seconds=3600):
        super().__init__(("127.0.0.1", 0), _TokenHandler)
        self.lifetime_seconds, self.issued_tokens, self.error_status = lifetime_seconds, [], None
        self.url = f"http://127.0.0.1:{self.server_port}/token"
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def get_auth_settings(self, client_id="shop"):
        """Return the `kafka` settings that authenticate as `client_id` with this issuer."""
        return {
            "sasl_mechanism": "OAUTHBEARER",
            "token_url": self.url,
            "username": client_id,
            "password": SECRET,
        }
