"""Shared test utilities: sample events, a CLI harness, and an independent group-by."""

import contextlib
import io
import json
import logging
import os
import signal
import subprocess
import sys
from collections import Counter
from typing import NamedTuple
from unittest import mock

import tomlkit
import urllib3

from scripts.servers import find_free_port, wait_until

# young bought toys twice; old bought toys once and books twice.
SAMPLE_EVENTS = [
    {"age": age, "category": category}
    for age, category in [
        ("young", "toys"),
        ("young", "toys"),
        ("old", "toys"),
        ("old", "books"),
        ("old", "books"),
    ]
]
MODEL = {"target": "category", "traits": ["age"]}


def write_config(directory, name="streamnb.toml", **tables):
    (directory / name).write_text(tomlkit.dumps(tables))


def count_lines(events, *traits, lines=None):
    """Count lines by `traits` and category, independently of the model."""
    return dict(
        Counter(
            (*(str(event[trait]) for trait in traits), line["category"])
            for event in events
            if all(event.get(trait) is not None for trait in traits)
            for line in (event[lines] if lines else [event])
        )
    )


def get_probabilities(scores):
    return {score.category: score.probability for score in scores}


def is_ready(port):
    try:
        return (
            urllib3.request("GET", f"http://127.0.0.1:{port}/readyz", retries=False).status == 200
        )
    except urllib3.exceptions.HTTPError:
        return False


class Result(NamedTuple):
    code: int
    out: str
    err: str


class CliHarness:
    """Runs commands in `directory`, with its own configuration and environment."""

    def __init__(self, directory):
        self.directory, self.tables, self.processes = directory, {}, []
        self.environment = {}

    def configure(self, **tables):
        self.tables = {
            key: table
            for key, table in ({"model": MODEL} | self.tables | tables).items()
            if table is not None
        }
        write_config(self.directory, **self.tables)
        return self

    def write_file(self, name, content, mode="w"):
        """Write text, bytes, or a list of events as JSON Lines, and return `name`."""
        if isinstance(content, list):
            content = "".join(
                f"{event if isinstance(event, str) else json.dumps(event)}\n" for event in content
            )
        with (self.directory / name).open(f"{mode}b") as file:
            file.write(content if isinstance(content, bytes) else content.encode())
        return name

    def run(self, *arguments):
        """Run a command in this process, which avoids a second of imports."""
        from streamnb_kafka.cli.main import run_command

        out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
        handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
        log_handlers, code = logging.root.handlers[:], 0
        try:
            with (
                contextlib.chdir(self.directory),
                mock.patch.multiple(
                    sys,
                    argv=["streamnb", *map(str, arguments)],
                    stdout=out,
                    stderr=err,
                    stdin=io.StringIO(),
                ),
                mock.patch.dict(os.environ, self.environment),
            ):
                run_command()
        except SystemExit as exit:
            code = exit.code or 0
        finally:
            logging.root.handlers[:] = log_handlers
            for number, handler in handlers.items():
                signal.signal(number, handler)
        return Result(code, *(stream.buffer.getvalue().decode() for stream in (out, err)))

    def run_successfully(self, *arguments):
        result = self.run(*arguments)
        assert result.code == 0, result.err
        return result

    def run_json(self, *arguments):
        return json.loads(self.run_successfully(*arguments, "--json").out)

    def run_expecting_error(self, *arguments):
        result = self.run(*arguments)
        assert result.code != 0, result.out
        return result.err

    def consume(self, *options):
        return self.run_json("consume", "--until-end", *options)

    def get_counts(self, *traits, options=()):
        entries = self.run_json("factors", *(traits or ["category"]), *options)["entries"]
        return {tuple(entry["values"].values()): entry["count"] for entry in entries}

    def start(self, *arguments):
        """Start a command as a subprocess, which is killed when the test ends."""
        path = self.directory / f"process-{len(self.processes)}.log"
        with path.open("w") as log:
            command = [sys.executable, "-m", "streamnb_kafka", *map(str, arguments)]
            process = subprocess.Popen(
                command,
                cwd=self.directory,
                env=os.environ | self.environment,
                stdout=log,
                stderr=log,
            )
        process.log = path.read_text
        self.processes.append(process)
        return process

    def serve(self, command="serve", *options, ready=True):
        port = find_free_port()
        server = Server(port, self.start(command, "--port", port, *options))
        wait_until(
            lambda: (
                (is_ready(port) if ready else server.is_healthy())
                or server.process.poll() is not None
            ),
            "the server",
        )
        assert server.process.poll() is None, server.process.log()
        return server

    def close(self):
        for process in self.processes:
            process.kill()
            process.wait()


class Server:
    def __init__(self, port, process):
        self.url, self.process = f"http://127.0.0.1:{port}", process

    def request(self, method, path, **options):
        with urllib3.PoolManager() as pool:
            return pool.request(method, self.url + path, retries=False, timeout=30, **options)

    def is_healthy(self):
        with contextlib.suppress(urllib3.exceptions.HTTPError):
            return self.request("GET", "/healthz").status == 200
        return False

    def score(self, traits=None, **options):
        return self.request("POST", "/v1/score", json={"traits": traits or {}, **options}).json()

    def wait_for_lines(self, observations, timeout_seconds=60):
        wait_until(
            lambda: self.score().get("observations") == observations,
            f"{observations} lines",
            timeout_seconds,
        )

    def stop(self):
        self.process.terminate()
        assert self.process.wait(60) == 0, self.process.log()


def get_only_shard(learner):
    with learner.scorer.model.read() as view:
        (shard,) = view.shards.values()
    return shard
