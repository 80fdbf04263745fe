"""The wheel and deploy/. Container commands run as plain processes, without a Docker engine."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from contextlib import suppress
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from scripts.servers import S3, find_free_port, require_program, wait_until
from tests.support import Server, is_ready, write_config

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
TOKENS = {"STREAMNB_SERVE_SCORE_TOKEN": "score", "STREAMNB_SERVE_ADMIN_TOKEN": "admin"}
SCORE_HEADERS = {"Authorization": "Bearer score"}
MANIFESTS = list(yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text()))
PANEL_QUERIES = [
    target["expr"].replace("$__rate_interval", "1m")
    for panel in json.loads((DEPLOY / "grafana.json").read_text())["panels"]
    for target in panel["targets"]
]
UNPRIVILEGED = {"user": 65_534, "group": 65_534, "extra_groups": []} if os.geteuid() == 0 else {}
IMAGE_ENVIRONMENT = {"HOME": "/nonexistent", "NUMBA_CPU_NAME": "generic", **TOKENS}


def run_program(*command, **options):
    """Assert that the command succeeds, and return its stdout and stderr."""
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


def bind_to_loopback(arguments, port):
    return [*(text.replace("0.0.0.0", "127.0.0.1") for text in arguments), "--port", str(port)]


def test_compose_file_is_valid():
    command = require_program("docker-compose"), "-f", DEPLOY / "compose.yaml", "config", "--quiet"
    run_program(*command, env=os.environ | TOKENS)


def test_alert_rules_and_dashboard_queries_are_valid(tmp_path):
    rules = [{"record": f"panel_{i}", "expr": query} for i, query in enumerate(PANEL_QUERIES)]
    path = tmp_path / "panels.yaml"
    path.write_text(json.dumps({"groups": [{"name": "panels", "rules": rules}]}))
    run_program(require_program("promtool"), "check", "rules", DEPLOY / "alerts.yaml", path)


@pytest.mark.parametrize("manifest", MANIFESTS, ids=lambda manifest: manifest["kind"])
def test_kubernetes_manifest_is_valid(manifest):
    kubernetes_validate.validate(manifest, kubernetes_validate.utils.latest_version(), strict=True)


def test_image_uses_required_python_version():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    versions = re.findall(r"^FROM python:([\d.]+)", (DEPLOY / "Dockerfile").read_text(), re.M)
    assert {f">={version}" for version in versions} == {project["requires-python"]}


def ensure_unprivileged_python(directory):
    """Return this interpreter, or a copy in `directory` if it is in a private home directory."""
    python = Path(sys.executable).resolve()
    with suppress(PermissionError):
        if subprocess.run([python, "-I", "-c", ""], cwd="/", **UNPRIVILEGED).returncode == 0:
            return python
    prefix = Path(sys.base_prefix).resolve()
    shutil.copytree(prefix, directory, ignore=shutil.ignore_patterns("site-packages", "test"))
    return directory / python.relative_to(prefix)


def build_image(directory):
    """Run the Dockerfile's steps in `directory`, and return the environment of a container."""
    venv = directory / "opt"
    pip, wheel_directory = (sys.executable, "-m", "pip"), directory / "wheels"
    run_program(*pip, "wheel", "--no-deps", "--wheel-dir", wheel_directory, ROOT)
    python = ensure_unprivileged_python(directory / "python")
    run_program(python, "-m", "venv", "--without-pip", venv)
    install_options = "--only-binary", ":all:", "--constraint", ROOT / "constraints.txt"
    install_command = *pip, "--python", venv / "bin/python", "install", *install_options
    run_program(*install_command, *wheel_directory.iterdir(), env=os.environ | {"PYTHONPATH": ""})
    environment = IMAGE_ENVIRONMENT | {"PATH": f"{venv}/bin:/usr/bin:/bin"}
    output = run_program(
        *(venv / "bin/python", "-I", DEPLOY / "compile_kernels.py"),
        cwd=directory,
        env=environment | {"NUMBA_CACHE_DIR": str(venv / "kernels")},
    )
    for expected_text in ("Compiling kernels", "Learned 100,000 lines", "naive Bayes"):
        assert expected_text in output
    shutil.copy(DEPLOY / "entrypoint", venv / "bin")
    config_path = shutil.copy(DEPLOY / "streamnb.toml", directory)
    run_program("chmod", "-R", "a+rX", directory)
    return environment | {"STREAMNB_CONFIG": str(config_path)}


@pytest.fixture
def image_directory():
    """A directory whose parents, unlike those of tmp_path, every user can traverse."""
    with tempfile.TemporaryDirectory() as name:
        yield Path(name)


def test_image_runs_compose_services_unprivileged_without_compiling(topic, image_directory):
    environment = build_image(image_directory)
    (data_directory := image_directory / "data").mkdir()
    data_directory.chmod(0o777)
    environment |= {
        "TMPDIR": str(data_directory),
        "STREAMNB_KAFKA_BOOTSTRAP_SERVERS": topic.broker.servers,
        "STREAMNB_KAFKA_TOPICS": topic.name,
        "STREAMNB_SNAPSHOTS_URL": str(data_directory / "snapshots"),
    }
    options = {"env": environment, "cwd": data_directory, **UNPRIVILEGED}
    services = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
    commands = {
        name: [argument.replace("purchases", topic.name) for argument in service.get("command", ())]
        for name, service in services.items()
    }
    assert "streamnb 0." in run_program("entrypoint", "--version", **options)
    run_program("entrypoint", *commands["first-shoppers"], **options)
    port = find_free_port()
    processes = [
        subprocess.Popen(["entrypoint", *command], stderr=subprocess.PIPE, text=True, **options)
        for command in (bind_to_loopback(commands["streamnb"], port), commands["shoppers"])
    ]

    def get_line_count():
        response = Server(port, None).request(
            "POST", "/v1/score", json={"explain": True}, headers=SCORE_HEADERS
        )
        return response.json().get("observations", 0)

    try:
        wait_until(lambda: is_ready(port), "the server")
        wait_until(lambda: get_line_count() > 101_000, "lines from the continuous producer")
    finally:
        for process in processes:
            process.terminate()
        logs = [process.communicate()[1] for process in processes]
    assert [process.returncode for process in processes] == [0, 0], logs
    assert "Compiling" not in logs[0]
    assert "Compiling" not in run_program("entrypoint", "consume", "--until-end", **options)
    assert "Compiling" not in run_program("entrypoint", "score", **options)


def start_deployment(cli, manifest):
    """Start the manifest's container command, and check its probes."""
    (container,), port = manifest["spec"]["template"]["spec"]["containers"], find_free_port()
    server = Server(port, cli.start(*bind_to_loopback(container["args"], port)))
    wait_until(lambda: is_ready(port), manifest["metadata"]["name"])
    for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
        assert server.request("GET", container[probe]["httpGet"]["path"]).status == 200
    return server


def test_deployments_pass_probes_and_export_every_referenced_metric(cli, broker):
    promtool = require_program("promtool")
    expressions = " ".join([(DEPLOY / "alerts.yaml").read_text(), *PANEL_QUERIES])
    referenced_metrics = set(re.findall(r"streamnb_\w+", expressions))
    assert len(referenced_metrics) > 10
    topic, config = broker.create_topic(2), tomllib.loads(MANIFESTS[0]["data"]["streamnb.toml"])

    def scrape_metric_names():
        responses = [server.request("GET", "/metrics", headers=SCORE_HEADERS) for server in servers]
        worker_text, server_text = (response.data.decode() for response in responses)
        run_program(promtool, "check", "metrics", input=server_text)
        return set(re.findall(r"^streamnb_\w+", worker_text + server_text, re.MULTILINE))

    with S3() as s3:
        config["boxes"] = {"home": {"promotions": cli.write_file("promotions.csv", "category\n")}}
        config |= {"kafka": topic.settings, "decisions": {"path": "decisions.jsonl"}}
        write_config(cli.directory, **config)
        cli.environment = TOKENS | s3.environment
        servers = [start_deployment(cli, manifest) for manifest in MANIFESTS[1:3]]
        cli.start("produce", "--topic", topic.name, "--generated", "--count", 0, "--rate", 50)
        wait_until(
            lambda: referenced_metrics <= scrape_metric_names(), "every metric", interval_seconds=1
        )
        for server in servers:
            server.stop()
