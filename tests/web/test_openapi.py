"""Tests that the OpenAPI document matches the server's paths, parameters and responses."""

import re
from pathlib import Path
from urllib.parse import urlencode

import jsonschema
import openapi_spec_validator
import pytest

from ripieno.web import openapi
from tests.web import shared_model
from tests.web.http_helpers import DEAD_LETTER, FakeHost, run_server, send_request

SPEC = openapi.build_openapi_document(needs_token=True)
AUTH_HEADERS = {"Authorization": "Bearer secret"}
REFERENCE_PATH = Path(__file__).parents[2] / "docs" / "http.md"


def forbid_additional_properties(schema):
    """Return a copy of `schema` that rejects undeclared properties at every level."""
    if not isinstance(schema, dict):
        return schema
    extra = {"additionalProperties": False} if "properties" in schema else {}
    return {key: forbid_additional_properties(value) for key, value in schema.items()} | extra


def validate_response(response, operation):
    """Validate `response` against the schema in `operation`, and return its status code."""
    content_spec = operation["responses"][str(response.status)]["content"][
        response.headers.get_content_type()
    ]
    if "$ref" in content_spec["schema"]:
        jsonschema.validate(
            response.json,
            content_spec["schema"] | {"components": forbid_additional_properties(SPEC["components"])},
        )
    return response.status


def build_example_query(parameter):
    """Return a valid query that sets the OpenAPI `parameter`."""
    name, schema = parameter["name"], parameter["schema"]
    special_cases = {
        "where": {"where": "item!=1"},
        "placement": {"placement": "home"},
        "repeats": {"repeats": "only"},
    }
    special_cases["variant"] = {"placement": "home", "variant": "b"}
    return special_cases.get(name) or {
        name: {"boolean": "true", "integer": schema.get("maximum")}.get(schema["type"], "1")
    }


def test_spec_is_valid_and_served():
    openapi_spec_validator.validate(SPEC)
    with run_server(FakeHost(), "secret") as port:
        assert send_request(port, "/openapi.json", AUTH_HEADERS).json == SPEC


@pytest.mark.parametrize("path", SPEC["paths"])
def test_responses_match_spec(path):
    operation, host = SPEC["paths"][path]["get"], FakeHost(shared_model.get_runner())
    host.current_status["dead_letters"]["recent"] = [DEAD_LETTER]
    parameters = [parameter for parameter in operation.get("parameters", ()) if parameter["in"] == "query"]
    required = {parameter["name"]: "1" for parameter in parameters if parameter.get("required")}
    queries = [required, *(required | build_example_query(parameter) for parameter in parameters)]
    targets = [f"{re.sub('{.*}', '1', path)}?{urlencode(query)}" for query in queries]
    with run_server(host, "secret") as port:
        for target in targets:
            assert validate_response(send_request(port, target, AUTH_HEADERS), operation) == 200
        for query in queries if (post := SPEC["paths"][path].get("post")) else ():
            assert validate_response(send_request(port, path, AUTH_HEADERS, "POST", query), post) == 200
        is_public = operation.get("security") == []
        assert validate_response(send_request(port, targets[0]), operation) == (200 if is_public else 401)
        host.runner = None
        expected = 503 if "503" in operation["responses"] else 200
        assert validate_response(send_request(port, targets[0], AUTH_HEADERS), operation) == expected


def test_docs_list_every_path_parameter_and_metric():
    with run_server(FakeHost(shared_model.get_runner())) as port:
        metrics = re.findall(r"# TYPE (ripieno_\w+)", send_request(port, "/metrics").body.decode())
    parameters = [
        parameter["name"]
        for path in SPEC["paths"].values()
        for parameter in path["get"].get("parameters", ())
    ]
    text = REFERENCE_PATH.read_text()
    assert [name for name in (*SPEC["paths"], *parameters, *metrics) if f"`{name}" not in text] == []
