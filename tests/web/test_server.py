"""Tests of the HTTP server: probes, authorization, error responses and metrics."""

import asyncio

import pytest
from prometheus_client.parser import text_string_to_metric_families

from ripieno.errors import UserError
from ripieno.settings.loading import load_settings
from ripieno.web.server import serve_http
from tests.web import shared_model
from tests.web.http_helpers import STAGE_STATUS, FakeHost, run_server, send_request

TOKEN = "correct-horse-battery-staple"
READ_PATHS = ("/recommendations/1", "/recommendations", "/similar/1", "/history/1")
PROTECTED_PATHS = (*READ_PATHS, "/", "/status", "/metrics", "/openapi.json")
PUBLIC_PATHS = ("/healthz", "/readyz", "/static/dashboard.js")


def get_status_codes(port, paths, **headers):
    return {send_request(port, path, headers).status for path in paths}


def scrape_metrics(port):
    """Return the samples of `/metrics`, keyed by name and then label values in label order."""
    families = text_string_to_metric_families(send_request(port, "/metrics").body.decode())
    return {
        (sample.name, *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in families
        for sample in family.samples
    }


def test_recovering_ranker_is_alive_but_not_ready():
    host = FakeHost()
    with run_server(host) as port:
        assert get_status_codes(port, ["/healthz", "/", "/status", "/metrics"]) == {200}
        assert get_status_codes(port, ["/readyz", *READ_PATHS]) == {503}
        assert send_request(port, READ_PATHS[0]).headers["Retry-After"] == "1"
        host.runner = shared_model.get_runner()
        assert get_status_codes(port, [*PUBLIC_PATHS, *PROTECTED_PATHS]) == {200}


def test_other_roles_serve_only_probes_and_metrics():
    with run_server(FakeHost(shared_model.get_runner(), "nodes")) as port:
        assert get_status_codes(port, ["/healthz", "/readyz", "/metrics"]) == {200}
        assert get_status_codes(port, ["/", *READ_PATHS]) == {404}
        assert "and /metrics. Use a ranker." in send_request(port, "/").json["error"]


def test_token_protects_all_data_routes():
    with run_server(FakeHost(shared_model.get_runner()), TOKEN) as port:
        assert get_status_codes(port, PUBLIC_PATHS) == {200}
        assert get_status_codes(port, [*PROTECTED_PATHS, f"/status?token={TOKEN}", "/healthz/x"]) == {401}
        for invalid_header in (
            "",
            "Bearer",
            TOKEN,
            f"Basic {TOKEN}",
            f"Bearer {TOKEN[:-1]}",
            f"Bearer {TOKEN}é",
        ):
            assert get_status_codes(port, PROTECTED_PATHS, Authorization=invalid_header) == {401}
        assert get_status_codes(
            port, PROTECTED_PATHS, Authorization=f"bearer {TOKEN}", Host="shop.example"
        ) == {200}


def test_host_header_must_be_loopback_without_token():
    with run_server(FakeHost(shared_model.get_runner())) as port:
        for name in ("localhost", f"LocalHost:{port}", "127.0.0.1:9", f"[::1]:{port}"):
            assert get_status_codes(port, PROTECTED_PATHS, Host=name) == {200}
        for name in (f"shop.example:{port}", "localhost.example", "127.0.0.1.example", ""):
            assert get_status_codes(port, PROTECTED_PATHS, Host=name) == {403}
            assert get_status_codes(port, PUBLIC_PATHS, Host=name) == {200}


def test_errors_are_json_with_security_headers(caplog):
    host = FakeHost(shared_model.get_runner())
    with run_server(host) as port:
        host.current_status = None
        responses = [
            send_request(port, "/static/..%2Fserver.py"),
            send_request(port, "/healthz", method="POST"),
            send_request(port, "/status"),
        ]
    assert [response.status for response in responses] == [404, 405, 500]
    for response in responses:
        assert list(response.json) == ["error"]
        assert "default-src 'none'" in response.headers["Content-Security-Policy"]
    assert "/status failed" in caplog.text


def test_metrics_include_recall_lag_and_requests():
    host, summary = FakeHost(shared_model.get_runner()), shared_model.get_runner().get_summary()
    down_stage = STAGE_STATUS | {"role": "nodes", "instance": 2, "lag": 12, "state": "down"}
    host.current_status["stages"][1] = down_stage
    host.current_status["summary"] = summary | {"rate_limited": 5, "backfilled": 6}
    with run_server(host) as port:
        get_status_codes(port, ["/recommendations/ada", "/recommendations/bob", "/ada"])
        actual = scrape_metrics(port)
    expected = {
        ("ripieno_recall", "ripieno", "recall", "overall"): summary["recall"],
        ("ripieno_recall", "ripieno", "trending", "recent"): summary["recent"]["baseline"],
        ("ripieno_events_total", "ripieno"): summary["events"],
        ("ripieno_rate_limited_total", "ripieno"): 5,
        ("ripieno_backfilled_total", "ripieno"): 6,
        ("ripieno_stage_lag_blocks", "ripieno", "2", "nodes"): 12,
        ("ripieno_stage_stuck", "ripieno", "2", "nodes"): 1,
        ("ripieno_stage_stuck", "ripieno", "0", "intake"): 0,
        ("ripieno_input_lag_messages", "ripieno"): 7,
        ("ripieno_worker_blocks_total", "ripieno", "ranker"): 41,
        ("ripieno_worker_ready", "ripieno", "ranker"): 1,
        ("ripieno_http_request_seconds_count", "/recommendations/{user}", "200"): 2,
        ("ripieno_http_request_seconds_count", "other", "404"): 1,
    }
    assert {key: actual.get(key) for key in expected} == expected


def test_address_in_use_raises_user_error():
    with run_server(FakeHost()) as port:
        settings = load_settings(overrides={"http.address": f"127.0.0.1:{port}"}, use_environment=False)
        with pytest.raises(UserError, match=f"Cannot serve HTTP at 127.0.0.1:{port}"):
            asyncio.run(serve_http(FakeHost(), settings))
