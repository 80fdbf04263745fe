"""The ASGI application: Starlette's router and CORS middleware around raw ASGI endpoints."""

from collections.abc import Awaitable

import msgspec
from starlette import routing
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import Message, Receive, Scope, Send

from streamnb import limits
from streamnb.errors import EmptyModelError, QueryError
from streamnb.scoring.query import Query, convert_validation_error
from streamnb_kafka.http.auth import AccessPolicy
from streamnb_kafka.http.metrics import Metrics
from streamnb_kafka.http.model_source import ModelSource
from streamnb_kafka.http.route_table import Request, Response, Route, encode_response
from streamnb_kafka.http.routes import (
    DASHBOARD_PATH,
    DECIDE_PATH,
    ROUTES,
    SCORE_PATH,
    render_dashboard,
)
from streamnb_kafka.http.schemas import Batch, HttpError, Problem

_SECURITY_HEADERS = [(b"x-content-type-options", b"nosniff"), (b"cache-control", b"no-store")]
_HEADERS_BY_STATUS = {401: [(b"www-authenticate", b"Bearer")], 503: [(b"retry-after", b"1")]}


class App:
    """Serves every route or, without `serves_queries`, only the monitoring routes."""

    def __init__(self, access: AccessPolicy, source: ModelSource, serves_queries: bool) -> None:
        self._metrics, routes = Metrics(source), []
        self._direct_endpoints: dict[str, Endpoint] = {}  # by path; they skip the router
        for route in ROUTES:
            if serves_queries or route.is_monitoring:
                endpoint = Endpoint(route, access, source, self._metrics)
                routes.append(routing.Route(route.path, endpoint, methods=[route.method]))
                if route.path in (SCORE_PATH, DECIDE_PATH):
                    self._direct_endpoints[route.path] = endpoint
        self._router = routing.Router(routes, redirect_slashes=False)
        self._cors = CORSMiddleware(
            self._dispatch_request,
            allow_origins=access.allowed_origins,
            allow_methods=sorted({route.method for route in ROUTES}),
            allow_headers=["Authorization"],
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        def count_and_send(message: Message) -> Awaitable[None]:
            if status := message.get("status"):
                self._metrics.response_counts[status] += 1
            return send(message)

        # Other origins bypass the middleware, which would reject their preflights in plain text.
        origin = dict(scope["headers"]).get(b"origin")
        if origin and self._cors.is_allowed_origin(origin.decode("latin-1")):
            await self._cors(scope, receive, count_and_send)
        else:
            await self._dispatch_request(scope, receive, count_and_send)

    async def _dispatch_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] == "POST" and (endpoint := self._direct_endpoints.get(scope["path"])):
            await endpoint(scope, receive, send)
            return
        scope["app"] = self  # makes the router raise HTTPException, instead of sending plain text
        try:
            await self._router(scope, receive, send)
        except HTTPException as error:
            problem = Problem("There is no such route. /openapi.json lists the routes.", "path")
            allow_headers = []
            if methods := (error.headers or {}).get("Allow"):
                problem = Problem(f"This route allows {methods}, not {scope['method']}.", "method")
                allow_headers = [(b"allow", methods.encode())]
            body, headers = encode_response(problem)
            await _send_response(send, error.status_code, (body, headers + allow_headers))


class Endpoint(msgspec.Struct, frozen=True):
    """The ASGI application of one route: checks access, reads the body and calls the handler."""

    route: Route
    access: AccessPolicy
    source: ModelSource
    metrics: Metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = self.route
        try:
            self.access.check_request(dict(scope["headers"]), route.access_level)
            body = await _read_body(receive) if route.method == "POST" else b""
            request = Request(self.source, self.metrics, scope, body)
            status, response = 200, await route.handler(request)
        except Exception as error:
            status, problem = _translate_error(error, route)
            # The dashboard contains no data, and has the form that asks for the token.
            is_sign_in = route.path == DASHBOARD_PATH and problem.field == "Authorization"
            body, headers = render_dashboard() if is_sign_in else encode_response(problem)
            response = body, headers + _HEADERS_BY_STATUS.get(status, [])
        await _send_response(send, status, response)


async def _read_body(receive: Receive) -> bytes:
    body, has_more = b"", True
    while has_more:
        message = await receive()
        body, has_more = body + message.get("body", b""), message.get("more_body", False)
        if len(body) > limits.MAX_BODY_BYTES:
            limit = f"{limits.MAX_BODY_BYTES // limits.MIB} MiB"
            raise HttpError(413, f"body: exceeds {limit}. Send smaller batches.", "body")
    return body


def _translate_error(error: Exception, route: Route) -> tuple[int, Problem]:
    """Return the status and body for an expected `error`. Re-raise any other."""
    match error:
        case HttpError():
            return error.status, error.problem
        case QueryError():
            return 409 if error.is_model_specific else 400, Problem(str(error), error.field)
        case msgspec.ValidationError():
            body_type = route.operation and route.operation.body_type
            body_type = Query if body_type in (None, Batch) else body_type
            return _translate_error(convert_validation_error(error, body_type), route)
        case msgspec.DecodeError() | UnicodeError() | RecursionError():
            return 400, Problem(f"body: not valid JSON: {error}", "body")
        case EmptyModelError():
            return 503, Problem(str(error))
    raise error


async def _send_response(send: Send, status: int, response: Response) -> None:
    body, headers = response
    headers = [*headers, *_SECURITY_HEADERS, (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})
