"""Generates the OpenAPI document from the routes, and the types that validate their requests."""

from importlib.metadata import version
from typing import Any

import msgspec
from starlette.routing import compile_path

from streamnb_kafka.http.auth import PUBLIC
from streamnb_kafka.http.route_table import Operation, Route
from streamnb_kafka.http.schemas import Problem

_ERROR_DESCRIPTIONS = {
    400: "The request is invalid. `field` is the path of the invalid part.",
    401: "A bearer token is required.",
    403: "The token or the Host header does not permit this request.",
    404: "The model has no such factor.",
    409: "The request is well formed, but this model cannot answer it.",
    413: "The body is too large.",
    503: "No model is learned or loaded yet.",
}


def build_document(routes: list[Route]) -> dict[str, Any]:
    paths: dict[str, Any] = {}
    schemas: dict[str, Any] = {}
    for route in routes:
        if route.operation:
            _, path, path_parameters = compile_path(route.path)
            described = _describe_operation(route, route.operation, list(path_parameters), schemas)
            paths.setdefault(path, {})[route.method.lower()] = described
    security_schemes = {"token": {"type": "http", "scheme": "bearer"}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "streamnb", "version": version("streamnb")},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": security_schemes},
    }


def _describe_operation(
    route: Route, operation: Operation, path_parameters: list[str], schemas: dict[str, Any]
) -> dict[str, Any]:
    """Return the OpenAPI operation object, and add the components it references to `schemas`."""

    def describe_content(content_type: Any) -> dict[str, Any]:
        [schema], components = msgspec.json.schema_components(
            [content_type], ref_template="#/components/schemas/{name}"
        )
        schemas.update(components)
        return {"text/plain" if content_type is str else "application/json": {"schema": schema}}

    summary, statuses = route.handler.__doc__, {403, *operation.error_statuses}
    result: dict[str, Any] = {"operationId": operation.operation_id, "summary": summary}
    result["security"] = []
    if route.access_level != PUBLIC:
        statuses.add(401)
        result["security"] = [{"token": []}, {}]  # on loopback, tokens are optional
    if operation.body_type:
        statuses |= {400, 413}
        result["requestBody"] = {"required": True, "content": describe_content(operation.body_type)}
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in path_parameters
    ]
    if query_type := operation.query_type:
        statuses.add(400)
        fields = msgspec.json.schema(query_type)["$defs"][query_type.__name__]["properties"]
        parameters += [{"name": name, "in": "query", "schema": fields[name]} for name in fields]
    responses = {
        200: {"description": summary, "content": describe_content(operation.response_type)}
    }
    problem = describe_content(Problem)
    for status in sorted(statuses):
        responses[status] = {"description": _ERROR_DESCRIPTIONS[status], "content": problem}
    return result | {"responses": responses} | ({"parameters": parameters} if parameters else {})
