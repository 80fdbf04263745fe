"""The types that declare a route and its handler."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import msgspec
from starlette.types import Scope

from streamnb_kafka.http.metrics import Metrics
from streamnb_kafka.http.model_source import ModelSource

type Response = tuple[bytes, list[tuple[bytes, bytes]]]  # the body and the headers
type Handler = Callable[[Request], Awaitable[Response]]
_encode_json = msgspec.json.Encoder().encode


class Request(msgspec.Struct):
    source: ModelSource
    metrics: Metrics
    scope: Scope
    body: bytes


class Operation(NamedTuple):
    """A route's OpenAPI description. Its summary is the handler's docstring."""

    operation_id: str
    response_type: Any  # `str` means text/plain
    error_statuses: tuple[int, ...] = ()  # besides those of access checks and input validation
    body_type: Any = None
    query_type: Any = None


class Route(NamedTuple):
    handler: Handler
    method: str
    path: str  # in Starlette's syntax
    access_level: int
    operation: Operation | None = None  # None omits the route from the OpenAPI document
    is_monitoring: bool = False  # and so also served by a process that answers no queries


class RouteTable(list[Route]):
    def add(
        self,
        method: str,
        path: str,
        access_level: int,
        operation: Operation | None = None,
        is_monitoring: bool = False,
    ) -> Callable[[Handler], Handler]:
        """Return a decorator that appends a route for its handler."""

        def register_handler(handler: Handler) -> Handler:
            self.append(Route(handler, method, path, access_level, operation, is_monitoring))
            return handler

        return register_handler


def encode_response(value: object) -> Response:
    return _encode_json(value), [(b"content-type", b"application/json")]
