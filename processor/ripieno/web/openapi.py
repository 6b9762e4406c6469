"""Generation of the OpenAPI document for the HTTP API."""

from importlib.metadata import version
from typing import Any

import msgspec

from ripieno.pipeline.serving.parameters import Parameter
from ripieno.pipeline.serving.responses import (
    HistoryResponse,
    PlacementsResponse,
    RecommendationResponse,
    SearchResponse,
)
from ripieno.web.api import ENDPOINTS, Endpoint
from ripieno.web.query import MAX_BODY_BYTES, MAX_URL_BYTES
from ripieno.web.responses import AppStatus, ErrorResponse, ProbeResponse

JsonObject = dict[str, Any]

_SCHEMA_NAMES = {
    RecommendationResponse: "List",
    HistoryResponse: "History",
    SearchResponse: "Found",
    PlacementsResponse: "Placements",
    AppStatus: "Status",
    ProbeResponse: "Probe",
    ErrorResponse: "Error",
}
"""Part of the public API: generated clients name their types after these."""
_REF_TEMPLATE = "#/components/schemas/{name}"
_PLAIN_TEXT_CONTENT = {"text/plain": {"schema": {"type": "string"}}}
_ERROR_DESCRIPTIONS = {
    "400": "A parameter, a placement or an attribute is unknown, malformed or out of range.",
    "401": "The token is missing or wrong.",
    "403": "No token is set, and the Host header does not name loopback.",
    "404": "The item is unknown.",
    "503": "The worker is on standby, recovering, stopping or stale.",
}


def build_openapi_document(needs_token: bool) -> JsonObject:
    """Return the OpenAPI 3.1 document. `needs_token` declares bearer authentication as required."""
    paths = {}
    for endpoint in ENDPOINTS:
        paths[endpoint.path] = _build_endpoint_operation(endpoint, in_path=False)
        if endpoint.path_parameter:
            paths[f"{endpoint.path}/{{{endpoint.path_parameter}}}"] = _build_endpoint_operation(
                endpoint, in_path=True
            )
    paths |= {
        "/status": _build_operation(
            "status", "The summary, lag and dead letters of the app.", _build_json_content(AppStatus)
        ),
        "/metrics": _build_operation("metrics", "Prometheus metrics.", _PLAIN_TEXT_CONTENT),
        "/healthz": _build_operation(
            "healthz", "The process is alive.", _build_json_content(ProbeResponse), ()
        )
        | {"security": []},
        "/readyz": _build_operation(
            "readyz", "The worker can serve recommendations.", _build_json_content(ProbeResponse), ("503",)
        )
        | {"security": []},
    }
    post_operations = {
        endpoint.path: {"post": _build_post_operation(paths[endpoint.path])}
        for endpoint in ENDPOINTS
        if endpoint.response_type is RecommendationResponse
    }
    description = (
        "Requests never modify the model. "
        f"A URL is limited to {MAX_URL_BYTES:,} bytes, and a body to {MAX_BODY_BYTES:,} bytes."
    )
    return {
        "openapi": "3.1.0",
        "info": {"title": "Ripieno", "version": version("ripieno"), "description": description},
        "paths": {
            path: {"get": operation} | post_operations.get(path, {}) for path, operation in paths.items()
        },
        "security": [{"token": []}] if needs_token else [],
        "components": {
            "schemas": _build_schemas(),
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _build_operation(
    operation_id: str, summary: str, content: JsonObject, error_statuses: tuple[str, ...] = ("401", "403")
) -> JsonObject:
    responses = {
        status: {"description": _ERROR_DESCRIPTIONS[status], "content": _build_json_content(ErrorResponse)}
        for status in error_statuses
    }
    return {
        "operationId": operation_id,
        "summary": summary,
        "responses": {"200": {"description": summary, "content": content}} | responses,
    }


def _build_endpoint_operation(endpoint: Endpoint, in_path: bool) -> JsonObject:
    """Build the GET operation of `endpoint`, with its path parameter in the path if `in_path` is true."""
    path_parameter = endpoint.path_parameter
    operation_id = endpoint.path.removeprefix("/") + (f"_for_{path_parameter}" if in_path else "")
    error_statuses = tuple(
        status for status in _ERROR_DESCRIPTIONS if status != "404" or path_parameter == "item"
    )
    parameters = [
        _build_parameter(parameter, in_path and parameter.name == path_parameter)
        for parameter in endpoint.parser.parameters.values()
    ]
    return _build_operation(
        operation_id, endpoint.summary, _build_json_content(endpoint.response_type), error_statuses
    ) | {"parameters": parameters}


def _build_post_operation(get_operation: JsonObject) -> JsonObject:
    """Build the POST equivalent of `get_operation`, which takes its parameters as a JSON object."""
    parameters = get_operation["parameters"]
    post_operation = {key: value for key, value in get_operation.items() if key != "parameters"}
    schema = {
        "type": "object",
        "properties": {
            parameter["name"]: parameter["schema"] | {"description": parameter["description"]}
            for parameter in parameters
        },
        "required": [parameter["name"] for parameter in parameters if parameter["required"]],
        "additionalProperties": False,
    }
    too_large_response = {
        "413": {"description": "The body is too large.", "content": _build_json_content(ErrorResponse)}
    }
    return post_operation | {
        "operationId": f"{get_operation['operationId']}_by_post",
        "requestBody": {"content": {"application/json": {"schema": schema}}},
        "responses": get_operation["responses"] | too_large_response,
    }


def _build_parameter(parameter: Parameter, in_path: bool) -> JsonObject:
    return {
        "name": parameter.name,
        "in": "path" if in_path else "query",
        "required": in_path or parameter.is_required,
        "description": parameter.description,
        "schema": parameter.build_schema(),
    }


def _build_schemas() -> JsonObject:
    _, schemas = msgspec.json.schema_components(_SCHEMA_NAMES, ref_template=_REF_TEMPLATE)
    for response_type, name in _SCHEMA_NAMES.items():
        schemas[name] = schemas.pop(response_type.__name__) | {"title": name}
    return schemas


def _build_json_content(response_type: type) -> JsonObject:
    return {"application/json": {"schema": {"$ref": _REF_TEMPLATE.format(name=_SCHEMA_NAMES[response_type])}}}
