"""Runs an ASGI application on a dedicated thread."""

import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from starlette.types import ASGIApp

from streamnb.errors import ConfigError
from streamnb_kafka.http.connection import KEEP_ALIVE_SECONDS, LimitedConnection

# The longest that the poll thread keeps the GIL while a query waits for it.
SWITCH_INTERVAL_SECONDS = 0.0005


def bind_socket(host: str, port: int) -> socket.socket:
    """Return a listening socket, or raise ConfigError."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host.strip("[]"), port), family=family, backlog=2_048)
    except OSError as error:
        raise ConfigError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Choose another --port or --host."
        ) from error


@contextmanager
def run_server(app: ASGIApp, server_socket: socket.socket) -> Iterator[None]:
    """Serve `app` within the block. On exit, requests in progress are completed first."""
    config = uvicorn.Config(
        app,
        loop="uvloop",
        http=LimitedConnection,
        ws="none",
        interface="asgi3",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=3,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([server_socket],), name="http", daemon=True)
    thread.start()
    previous_interval = sys.getswitchinterval()
    sys.setswitchinterval(SWITCH_INTERVAL_SECONDS)
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()
        sys.setswitchinterval(previous_interval)
