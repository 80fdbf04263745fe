"""Idle, slow and oversized requests must not affect other clients, the log or the store."""

import json
import resource
import socket
import subprocess
from contextlib import ExitStack
from functools import partial

import pytest
import urllib3

from scripts.servers import wait_until
from streamnb import limits
from streamnb_kafka.http.server import bind_socket, run_server
from tests.support import SAMPLE_EVENTS

REQUEST_START = b"POST / HTTP/1.1\r\nHost: localhost\r\n"
COMPLETE_REQUEST = REQUEST_START + b"Content-Length: 2\r\n\r\n{}"


async def respond_after_body(scope, receive, send):
    while (await receive()).get("more_body"):
        pass
    await send({"type": "http.response.start", "status": 204})
    await send({"type": "http.response.body"})


@pytest.fixture
def address():
    with bind_socket("127.0.0.1", 0) as listener, run_server(respond_after_body, listener):
        yield listener.getsockname()


def read_until_closed(connection):
    with connection.makefile("rb") as file:
        try:
            return file.read()
        except ConnectionResetError:
            return b""


@pytest.mark.parametrize(
    "sent", [b"", REQUEST_START, COMPLETE_REQUEST[:-1], COMPLETE_REQUEST + REQUEST_START]
)
def test_an_incomplete_request_times_out(address, sent, monkeypatch):
    monkeypatch.setattr(limits, "REQUEST_TIMEOUT_SECONDS", 0.3)
    with socket.create_connection(address, timeout=30) as connection:
        connection.sendall(sent)
        assert read_until_closed(connection).count(b" 204 ") == sent.count(COMPLETE_REQUEST)


def test_an_idle_keep_alive_connection_times_out(address, monkeypatch):
    monkeypatch.setattr(limits, "REQUEST_TIMEOUT_SECONDS", 1.0)
    monkeypatch.setattr("streamnb_kafka.http.connection.KEEP_ALIVE_SECONDS", 1.5)
    with socket.create_connection(address, timeout=30) as connection:
        connection.sendall(COMPLETE_REQUEST * 2)
        assert read_until_closed(connection).count(b" 204 ") == 2


def test_a_keep_alive_connection_outlasts_the_request_timeout(address, monkeypatch):
    monkeypatch.setattr(limits, "REQUEST_TIMEOUT_SECONDS", 1.0)
    with socket.create_connection(address, timeout=30) as connection:
        for _ in range(2):
            connection.sendall(COMPLETE_REQUEST)
            assert connection.recv(1_000).startswith(b"HTTP/1.1 204")
            with socket.create_connection(address, timeout=30) as idle_connection:
                assert read_until_closed(idle_connection) == b""


@pytest.mark.parametrize("size", [limits.MAX_HEADER_BYTES, 30 * limits.MIB])
@pytest.mark.parametrize(
    "template", [REQUEST_START + b"X: %s\r\n\r\n", b"GET /%s HTTP/1.1\r\nHost: localhost\r\n\r\n"]
)
def test_a_large_header_or_url_gets_431(address, template, size):
    with socket.create_connection(address, timeout=30) as connection:
        connection.sendall(template % (b"x" * size))
        head, _, body = read_until_closed(connection).partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 431")
    assert json.loads(body)["field"] == "headers"


def test_a_header_below_the_limit_is_accepted_with_a_large_body(address):
    options = {"headers": {"X": "x" * (limits.MAX_HEADER_BYTES - 1_000)}, "body": bytes(limits.MIB)}
    with urllib3.HTTPConnectionPool(*address, retries=False) as pool:
        assert [pool.request("POST", "/", **options).status for _ in range(2)] == [204, 204]


def test_idle_connections_leave_descriptors_for_queries_the_log_and_the_store(cli, monkeypatch):
    cli.configure(file={"path": cli.write_file("log.jsonl", SAMPLE_EVENTS)}, snapshots={"every": 1})
    limit_descriptors = partial(resource.setrlimit, resource.RLIMIT_NOFILE, (256, 256))
    monkeypatch.setattr(
        subprocess, "Popen", partial(subprocess.Popen, preexec_fn=limit_descriptors)
    )
    server = cli.serve("run")
    server.wait_for_lines(5)
    address = "127.0.0.1", urllib3.util.parse_url(server.url).port
    with ExitStack() as stack:
        connections = [
            stack.enter_context(socket.create_connection(address, timeout=5)) for _ in range(600)
        ]
        assert server.score()["observations"] == 5
        assert read_until_closed(connections[0]) == b""
        cli.write_file("log.jsonl", SAMPLE_EVENTS, "a")
        wait_until(lambda: cli.run_json("status")["observations"] == 10, "a checkpoint", 30)
    assert "Too many open files" not in server.process.log()
