"""Kafka and S3 servers on loopback, for the demo, tests and benchmarks. Standard library only."""

import argparse
import base64
import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
import uuid
from pathlib import Path

KAFKA_VERSION = "4.4.0"
CACHE_DIRECTORY = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "streamnb"
# slf4j-simple has the version of the slf4j-api that Kafka depends on.
POM = f"""<project><modelVersion>4.0.0</modelVersion>
<groupId>streamnb</groupId><artifactId>broker</artifactId><version>1</version><dependencies>
<dependency><groupId>org.apache.kafka</groupId><artifactId>kafka_2.13</artifactId>
<version>{KAFKA_VERSION}</version></dependency>
<dependency><groupId>org.slf4j</groupId><artifactId>slf4j-simple</artifactId>
<version>1.7.36</version></dependency>
</dependencies></project>"""
INSTALL_INSTRUCTIONS = {
    "chromium": "Install Chromium (on Debian: sudo apt-get install chromium).",
    "docker-compose": "Install Docker Compose, or micromamba so that scripts/test installs it.",
    "java": "Install Java (on Debian: sudo apt-get install default-jre-headless).",
    "mvn": "Install Maven (on Debian: sudo apt-get install maven).",
    "openssl": "Install OpenSSL (on Debian: sudo apt-get install openssl).",
    "promtool": "Install Prometheus (on Debian: sudo apt-get install prometheus).",
    "weed": "Install SeaweedFS, or micromamba so that scripts/test installs it.",
}
_allocated_ports = set()


class MissingProgramError(Exception):
    """A required program is not installed. Outside CI, tests/conftest.py skips the test."""


def require_program(name):
    """Return the path of a program on the PATH or in scripts/setup's tools directory."""
    path = shutil.which(name) or shutil.which(name, path=CACHE_DIRECTORY / "tools/bin")
    if path is None:
        raise MissingProgramError(f"{name} is not on the PATH. {INSTALL_INSTRUCTIONS[name]}")
    return path


def find_free_port():
    """Return a port below the ephemeral range, so that it is still free after a restart."""
    while True:
        port = 20_000 + int.from_bytes(os.urandom(2)) % 12_000
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            if port not in _allocated_ports:
                _allocated_ports.add(port)
                return port


def wait_until(condition, description, timeout_seconds=120, interval_seconds=0.1):
    """Poll `condition` and return its first truthy result, or raise TimeoutError."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Timed out after {timeout_seconds} s waiting for {description}.")
        time.sleep(interval_seconds)
    return result


def fetch_kafka_jars():
    """Download Kafka unless it is cached, and return its class path."""
    jar_directory = CACHE_DIRECTORY / f"kafka-{KAFKA_VERSION}"
    if not jar_directory.is_dir():
        maven = require_program("mvn")
        print(f"Fetching Apache Kafka {KAFKA_VERSION} from Maven Central", file=sys.stderr)
        CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE_DIRECTORY) as directory:
            Path(directory, "pom.xml").write_text(POM)
            command = [maven, "-q", "-B", "dependency:copy-dependencies", "-DoutputDirectory=jars"]
            subprocess.run(command, cwd=directory, check=True, stdout=sys.stderr)
            with contextlib.suppress(OSError):  # a concurrent process has already cached them
                Path(directory, "jars").rename(jar_directory)
    return f"{jar_directory}/*"


class Server:
    """A context manager for a process per node and a temporary directory, removed on exit."""

    def __enter__(self):
        self.directory = Path(tempfile.mkdtemp(prefix="streamnb-server-"))
        self.processes = {}
        try:
            self._start_cluster()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for node in list(self.processes):
            self.kill(node)
        shutil.rmtree(self.directory, ignore_errors=True)

    def kill(self, node=0):
        process = self.processes.pop(node)
        process.kill()
        process.wait()

    def read_log(self, node=0):
        """Return the node's output. Raise RuntimeError if its process has exited."""
        text = (self.directory / f"{node}.log").read_text(errors="replace")
        if (exit_code := self.processes[node].poll()) is not None:
            raise RuntimeError(
                f"{type(self).__name__} node {node} exited with code {exit_code}:\n{text[-3000:]}"
            )
        return text

    def _spawn_node(self, node, command):
        with (self.directory / f"{node}.log").open("w") as log:
            self.processes[node] = subprocess.Popen(
                command, stdout=log, stderr=log, stdin=subprocess.DEVNULL, cwd=self.directory
            )


class Kafka(Server):
    """`listeners` maps extra listener names to protocols. `ports[node][name]` is their port."""

    def __init__(self, nodes=1, port=None, listeners=None, properties=None, format_options=()):
        self.nodes = range(nodes)
        self._protocols = {"PLAINTEXT": "PLAINTEXT", "CONTROLLER": "PLAINTEXT", **(listeners or {})}
        self.ports = [{name: find_free_port() for name in self._protocols} for _ in self.nodes]
        self.ports[0]["PLAINTEXT"] = port or self.ports[0]["PLAINTEXT"]
        self.servers = ",".join(f"127.0.0.1:{ports['PLAINTEXT']}" for ports in self.ports)
        self._properties, self._format_options = properties or {}, format_options
        java = require_program("java")
        self._java_command = [java, "-Xmx1g", "-XX:+UseSerialGC", "-cp", fetch_kafka_jars()]

    def _start_cluster(self):
        cluster_id = base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
        for node in self.nodes:
            lines = (f"{key}={value}\n" for key, value in self._build_settings(node).items())
            (self.directory / f"{node}.properties").write_text("".join(lines))
            command = [*self._java_command, "-XX:TieredStopAtLevel=1", "kafka.tools.StorageTool"]
            command += ["format", f"--cluster-id={cluster_id}", f"--config={node}.properties"]
            command += self._format_options
            subprocess.run(command, cwd=self.directory, check=True, capture_output=True)
        self.start(*self.nodes)

    def start(self, *nodes):
        for node in nodes:
            self._spawn_node(node, [*self._java_command, "kafka.Kafka", f"{node}.properties"])
        wait_until(
            lambda: all("Kafka Server started" in self.read_log(node) for node in nodes), "Kafka"
        )

    def _build_settings(self, node):
        listeners = [f"{name}://127.0.0.1:{port}" for name, port in self.ports[node].items()]
        voters = (f"{voter}@127.0.0.1:{self.ports[voter]['CONTROLLER']}" for voter in self.nodes)
        return {
            "node.id": node,
            "controller.quorum.voters": ",".join(voters),
            "listeners": ",".join(listeners),
            "advertised.listeners": ",".join(listeners),
            "listener.security.protocol.map": ",".join(map(":".join, self._protocols.items())),
            "log.dirs": self.directory / f"data-{node}",
            **self.get_common_settings(len(self.nodes)),
            **self._properties,
        }

    @staticmethod
    def get_common_settings(replica_count):
        return {
            "process.roles": "broker,controller",
            "controller.listener.names": "CONTROLLER",
            "inter.broker.listener.name": "PLAINTEXT",
            "default.replication.factor": replica_count,
            "min.insync.replicas": min(replica_count, 2),
            "offsets.topic.replication.factor": replica_count,
            "offsets.topic.num.partitions": 3,
            "transaction.state.log.replication.factor": replica_count,
            "transaction.state.log.min.isr": min(replica_count, 2),
            "transaction.state.log.num.partitions": 3,
            "share.coordinator.state.topic.replication.factor": replica_count,
            "group.initial.rebalance.delay.ms": 0,
            "group.min.session.timeout.ms": 1000,
            "broker.heartbeat.interval.ms": 500,
            "broker.session.timeout.ms": 2000 if replica_count > 1 else 9000,
            "auto.create.topics.enable": "false",
            "log.retention.ms": -1,  # retention would delete records with old timestamps
        }


class S3(Server):
    """SeaweedFS with one bucket.

    `options` and `environment` have its endpoint and keys, so that a client does no discovery.
    """

    bucket = "models"

    def __init__(self):
        self._weed_path = require_program("weed")
        self._ports = {
            f"{service}.port{suffix}": find_free_port()
            for service in ("master", "volume", "filer", "s3")
            for suffix in ("", ".grpc")
        }
        self.endpoint = f"http://127.0.0.1:{self._ports['s3.port']}"
        self.options = {
            "endpoint": self.endpoint,
            "access_key_id": "local",
            "secret_access_key": "local-secret",
            "region": "us-east-1",
        }
        self.environment = {f"AWS_{key.upper()}": value for key, value in self.options.items()}

    def _start_cluster(self):
        identity = {
            "name": "local",
            "credentials": [{"accessKey": "local", "secretKey": "local-secret"}],
            "actions": ["Admin", "Read", "Write", "List"],
        }
        (self.directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
        options = [
            "-dir=.",
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
            "-s3",
            "-s3.config=s3.json",
            "-s3.port.iceberg=0",
            "-master.volumeSizeLimitMB=256",
            "-master.telemetry=false",
            "-volume.max=64",
            "-volume.minFreeSpace=0",
            *(f"-{option}={port}" for option, port in self._ports.items()),
        ]
        self._spawn_node(0, [self._weed_path, "server", *options])
        wait_until(self._try_create_bucket, "SeaweedFS", interval_seconds=0.5)

    def _try_create_bucket(self):
        """Return whether the bucket accepts a write and the S3 port accepts a connection."""
        self.read_log()
        url = f"http://127.0.0.1:{self._ports['filer.port']}/buckets/{self.bucket}/ready"
        request = urllib.request.Request(url, bytes(4096), method="PUT")
        try:
            urllib.request.urlopen(request, timeout=20).close()
            socket.create_connection(("127.0.0.1", self._ports["s3.port"]), 2).close()
        except OSError as error:
            if isinstance(error, urllib.error.HTTPError):
                error.close()
            return False
        return True


def main():
    parser = argparse.ArgumentParser("scripts/broker", description="Run Apache Kafka on loopback.")
    parser.add_argument("--port", type=int, default=9092, help="0 selects a free port")
    parser.add_argument("command", nargs="*", help="run this with the address appended, then stop")
    arguments = parser.parse_args()
    try:
        socket.create_server(("127.0.0.1", arguments.port)).close()
    except (OSError, OverflowError) as error:
        sys.exit(f"Cannot listen on --port {arguments.port}: {error}. Pass another port.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), Kafka(port=arguments.port) as kafka:
        print(f"Kafka {KAFKA_VERSION} is ready at {kafka.servers}", flush=True)
        if not arguments.command:
            kafka.processes[0].wait()
            kafka.read_log()  # raises, with the broker's last output
        with subprocess.Popen([*arguments.command, kafka.servers]) as process:
            try:
                sys.exit(process.wait())
            finally:
                process.terminate()
                process.wait()


if __name__ == "__main__":
    main()
