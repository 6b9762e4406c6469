"""Helpers that run the HTTP server on a thread of the test process, and send requests to it."""

import asyncio
import http.client
import json
import socket
import threading
from contextlib import closing, contextmanager, suppress
from typing import NamedTuple

from ripieno.local.processes import find_free_port
from ripieno.pipeline.serving.host import NotReadyError
from ripieno.pipeline.serving.status import build_status
from ripieno.settings.loading import load_settings
from ripieno.web.server import serve_http
from tests.kafka.support.deployment import wait_until

STAGE_STATUS = {"instance": 0, "block": 40, "lag": 0, "state": "running", "age": 0.1}
DEAD_LETTER = {
    "reason": "user is missing",
    "topic": "clicks",
    "partition": 2,
    "offset": 9,
    "ts": None,
    "excerpt": None,
}


class HttpResponse(NamedTuple):
    """A fully read HTTP response."""

    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


def send_request(port, target, headers=(), method="GET", body=None):
    """Request `target` verbatim, which higher-level clients would normalize. Non-bytes `body` is JSON."""
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        connection.request(method, target, data, headers=dict(headers))
        response = connection.getresponse()
        return HttpResponse(response.status, response.headers, response.read())


def is_listening(port):
    with socket.socket() as probe_socket:
        return probe_socket.connect_ex(("127.0.0.1", port)) == 0


def is_ready(port):
    return is_listening(port) and send_request(port, "/readyz").status == 200


class FakeHost:
    """A `Host` that is ready only if it has a `runner`. Tests set `current_status` in place of Kafka."""

    def __init__(self, runner=None, role="ranker"):
        self.runner, self.role = runner, role
        stages = [STAGE_STATUS | {"role": "intake"}, STAGE_STATUS | {"role": "nodes"}]
        self.current_status = build_status(runner and runner.get_summary(), 1234.5, 7, stages)

    def is_ready(self):
        return self.runner is not None

    def get_staleness_seconds(self):
        return 0.25 if self.is_ready() else None

    def get_counters(self):
        return {"blocks": 41}

    async def read(self, reader):
        if not self.is_ready():
            raise NotReadyError("It is recovering.")
        return reader(self.runner.ranker)

    def get_status(self):
        return self.current_status


@contextmanager
def run_server(host, token=None, port=None):
    """Serve `host` on a background thread, with an optional `token`, and yield the loopback port."""
    port = port or find_free_port()
    settings = load_settings(
        overrides={"http.address": f"127.0.0.1:{port}", "http.token": token}, use_environment=False
    )
    loop = asyncio.new_event_loop()
    task = loop.create_task(serve_http(host, settings))

    def run_loop():
        with closing(loop), suppress(asyncio.CancelledError):
            loop.run_until_complete(task)

    thread = threading.Thread(target=run_loop)
    thread.start()
    try:
        wait_until(lambda: is_listening(port), 10)
        yield port
    finally:
        loop.call_soon_threadsafe(task.cancel)
        thread.join()
