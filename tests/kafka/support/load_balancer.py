"""A simulated load balancer that sends requests at a fixed rate to the servers that pass `/readyz`."""

import itertools
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException

from tests.web.http_helpers import send_request

PROBE_INTERVAL_SECONDS = 0.25


def _get_http_status(port, target):
    try:
        return send_request(port, target).status
    except (OSError, HTTPException):
        return None


class LoadBalancer:
    """Sends round-robin requests, and retries on the next server after a connection error.

    `counts` has the numbers of "succeeded", "failed" and "retried" requests.
    """

    def __init__(self, deployment, request_interval_seconds=0.02):
        self._deployment, self._request_interval_seconds = deployment, request_interval_seconds
        self.counts, self.ready_ports = Counter(), []
        self._stop_event, self._pool = threading.Event(), ThreadPoolExecutor(2)

    def __enter__(self):
        self._probe_servers()
        self._futures = [self._pool.submit(loop) for loop in (self._run_probe_loop, self._run_request_loop)]
        return self

    def __exit__(self, *_):
        self._stop_event.set()
        for future in self._futures:
            future.result()

    def _probe_servers(self):
        ports = [server.port for server in self._deployment.get_running_workers("server")]
        self.ready_ports = [port for port in ports if _get_http_status(port, "/readyz") == 200]

    def _run_probe_loop(self):
        while not self._stop_event.wait(PROBE_INTERVAL_SECONDS):
            self._probe_servers()

    def _run_request_loop(self):
        for request_index in itertools.count():
            if self._stop_event.wait(self._request_interval_seconds):
                return
            status, ready_ports = None, self.ready_ports
            for attempt in range(len(ready_ports)):
                self.counts["retried"] += bool(attempt)
                port = ready_ports[(request_index + attempt) % len(ready_ports)]
                if status := _get_http_status(port, f"/recommendations/{request_index % 300}"):
                    break
            self.counts["succeeded" if status == 200 else "failed"] += 1
