"""One HTTP connection, with the limits that uvicorn lacks.

uvicorn times out only between a response and the next byte, buffers headers of any size, and keeps
every accepted connection open. These attributes and callbacks extend its httptools protocol.
"""

import asyncio
import resource
from contextlib import suppress
from functools import cache
from itertools import chain
from operator import attrgetter
from time import monotonic

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from streamnb import limits
from streamnb_kafka.http.route_table import encode_response
from streamnb_kafka.http.schemas import Problem

# Exceeds the idle timeout of load balancers, so they never reuse a connection that is closing.
KEEP_ALIVE_SECONDS = 75
RESERVED_DESCRIPTORS = 256  # for the log, the store and lookup files


@cache
def reserve_connection_limit() -> int:
    """Raise the soft limit on file descriptors if needed, and return the connections it allows."""
    required = limits.MAX_CONNECTIONS + RESERVED_DESCRIPTORS
    original_limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft, hard = (required if n == resource.RLIM_INFINITY else n for n in original_limits)
    if soft < required:
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, required), original_limits[1]))
            soft = min(hard, required)
    return min(limits.MAX_CONNECTIONS, max(soft - RESERVED_DESCRIPTORS, soft // 2))


class LimitedConnection(HttpToolsProtocol):
    """At the connection limit, a new connection replaces the least recently active one."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._active_at, self._timeout = monotonic(), limits.REQUEST_TIMEOUT_SECONDS
        self._header_bytes = 0  # received since the last complete header block or body part
        self._is_header_too_large = False
        if len(self.connections) >= reserve_connection_limit():
            evicted = min(self.connections, key=attrgetter("_active_at"))
            self.connections.remove(evicted)
            evicted.transport.abort()
        super().connection_made(transport)
        self._timer = self.loop.call_later(self._timeout, self._enforce_timeout)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def _enforce_timeout(self) -> None:
        """Abort the connection if it has timed out. A timer for each request would cost more."""
        if (remaining_seconds := self._active_at + self._timeout - monotonic()) <= 0:
            self.transport.abort()
        else:
            delay = min(remaining_seconds, limits.REQUEST_TIMEOUT_SECONDS)
            self._timer = self.loop.call_later(delay, self._enforce_timeout)

    # These run for each request, so they call the base class directly: super() is slower.
    def data_received(self, data: bytes | memoryview) -> None:
        self._header_bytes += len(data)
        HttpToolsProtocol.data_received(self, data)
        if self._header_bytes > limits.MAX_HEADER_BYTES:
            self._reject_large_header()

    def on_message_begin(self) -> None:
        self._active_at, self._timeout = monotonic(), limits.REQUEST_TIMEOUT_SECONDS
        HttpToolsProtocol.on_message_begin(self)

    def on_headers_complete(self) -> None:
        if self._header_bytes > limits.MAX_HEADER_BYTES and (  # which may include body bytes
            sum(map(len, chain([self.url], *self.headers))) > limits.MAX_HEADER_BYTES
        ):
            self._is_header_too_large = True
            raise ValueError  # stops the parser, after which uvicorn calls send_400_response
        self._header_bytes = 0
        HttpToolsProtocol.on_headers_complete(self)

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        HttpToolsProtocol.on_body(self, body)

    def on_message_complete(self) -> None:
        self._timeout = KEEP_ALIVE_SECONDS  # also for a client that does not read its response
        HttpToolsProtocol.on_message_complete(self)

    def on_response_complete(self) -> None:
        """Omit uvicorn's keep-alive timer, which `_enforce_timeout` replaces."""
        if self.pipeline or self.flow.read_paused:
            HttpToolsProtocol.on_response_complete(self)

    def send_400_response(self, msg: str) -> None:
        if self._is_header_too_large:
            self._reject_large_header()
        else:
            super().send_400_response(msg)

    def _reject_large_header(self) -> None:
        """Send 431, and discard further input: closing at once would reset the connection."""
        if self.parser is None or self.transport.is_closing():
            return
        self.parser = None  # type: ignore[assignment]
        if self.cycle and not self.cycle.response_complete:  # trailers, or a pipelined request
            self.transport.abort()
            return
        limit = f"{limits.MAX_HEADER_BYTES // 1_024} KiB"
        problem = Problem(f"headers: exceed {limit}. Send a shorter URL and headers.", "headers")
        body, headers = encode_response(problem)
        headers = [*headers, (b"content-length", b"%d" % len(body)), (b"connection", b"close")]
        header_lines = (b"%s: %s\r\n" % header for header in headers)
        self.transport.write(b"".join([STATUS_LINE[431], *header_lines, b"\r\n", body]))
        self.transport.write_eof()
