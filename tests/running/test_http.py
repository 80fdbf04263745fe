import json
import subprocess
import sys
from pathlib import Path
from urllib.parse import quote

import pytest

from scripts.servers import wait_until
from streamnb_kafka.http.server import SWITCH_INTERVAL_SECONDS, bind_socket, run_server
from tests.support import SAMPLE_EVENTS, CliHarness

TOKENS = {
    "STREAMNB_SERVE_SCORE_TOKEN": "storefront-secret",
    "STREAMNB_SERVE_ADMIN_TOKEN": "admin-secret",
}
ALLOWED_ORIGIN, FOREIGN_ORIGIN = "https://shop.example", "https://other.example"


def learn_events(cli, events, file_name="events.jsonl"):
    cli.run_successfully("learn", cli.write_file(file_name, events))


@pytest.fixture(scope="module")
def sample_cli(tmp_path_factory):
    """A store that has learned SAMPLE_EVENTS."""
    cli = CliHarness(tmp_path_factory.mktemp("sample"))
    learn_events(cli.configure(serve={"allow_origins": [f"{ALLOWED_ORIGIN}/"]}), SAMPLE_EVENTS)
    yield cli
    cli.close()


@pytest.fixture(scope="module")
def server(sample_cli):
    return sample_cli.serve()


def test_http_and_the_cli_return_the_same_answer(sample_cli, server):
    options = {"top": 1, "among": ["toys", "kites"], "scorer": "naive", "explain": True}
    answer = server.score({"age": "young"}, **options)
    command = "score age=young --top 1 --among toys,kites --scorer naive --explain"
    assert answer == sample_cli.run_json(*command.split())
    assert answer["scores"][0]["probability"] == pytest.approx(18 / 23)
    assert answer["unknown_categories"] == ["kites"]


def test_an_unknown_trait_is_ignored_over_http_and_an_error_in_the_cli(sample_cli, server):
    answer = server.score({"age": "ancient", "hat": "red"})
    assert (answer["unseen"], answer["ignored"], answer["observations"]) == (["age"], ["hat"], 5)
    assert "no such trait" in sample_cli.run_expecting_error("score", "hat=red")


def test_a_batch_equals_its_single_queries(server):
    queries = [{"traits": {"age": age}, "top": 1} for age in ("young", "old")]
    response = server.request("POST", "/v1/score/batch", json={"queries": queries})
    assert response.json()["answers"] == [server.score(**query) for query in queries]


def test_admin_routes_describe_the_factors_and_the_model(server):
    factor = server.request("GET", "/v1/factors/age?search=OL").json()
    assert (factor["categories"], factor["shares"]) == (["toys", "books"], [0.6, 0.4])
    assert factor["rows"] == [{"values": ["old"], "total": 3, "counts": [1, 2]}]
    assert server.request("GET", "/v1/factors").json() == [["age"]]
    model = server.request("GET", "/v1/model").json()
    assert (model["traits"], model["categories"], model["observations"]) == ({"age": 2}, 2, 5)
    assert model["problems"] == model["refusals"] == []
    assert b'streamnb_model_tally{kind="lines"} 5' in server.request("GET", "/metrics").data


@pytest.mark.parametrize(
    ("path", "body", "status", "field"),
    [
        ("", b"{", 400, "body"),
        ("", b'{"traits": {"age": "\xff"}}', 400, "body"),
        ("", b'{"top": -1}', 400, "top"),
        ("", b'{"topp": 1}', 400, "topp"),
        ("", b'{"traits": {"age": ' + b"[" * 100_000, 400, "traits[...]"),
        ("", b'{"scorer": "best"}', 400, "scorer"),
        ("", b'{"exclude_bought": "hat"}', 409, "exclude_bought"),
        ("", b" " * (2**20 + 1), 413, "body"),
        ("/batch", json.dumps({"queries": [{}] * 1_001}).encode(), 400, "queries"),
        ("/batch", b'{"queries": [{}, {"top": "x"}]}', 400, "queries[1].top"),
        ("/batch", b'{"queries": [{"exclude_bought": "x"}]}', 409, "queries[0].exclude_bought"),
        ("/", b"{}", 404, "path"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_invalid_post_names_its_field(server, path, body, status, field):
    response = server.request("POST", f"/v1/score{path}", body=body)
    assert (response.status, response.json()["field"]) == (status, field)


@pytest.mark.parametrize(
    ("method", "path", "status", "field", "allowed_methods"),
    [
        ("GET", "/healthz/", 404, "path", None),
        ("GET", "/v1/factors/hat", 404, "traits", None),
        ("GET", "/v1/factors/age?rows=501", 400, "rows", None),
        ("GET", "/v1/factors/age?rows=1&rows=2", 400, "query", None),
        ("GET", "/v1/score", 405, "method", "POST"),
        ("DELETE", "/v1/model", 405, "method", "GET, HEAD"),
    ],
)
def test_an_invalid_url_or_method_returns_json(
    server, method, path, status, field, allowed_methods
):
    response = server.request(method, path)
    assert (response.status, response.json()["field"]) == (status, field)
    assert response.json()["error"]
    assert response.headers.get("allow") == allowed_methods


@pytest.mark.parametrize("path", ["/", "/healthz", "/v1/factors/age", "/missing"])
def test_head_returns_the_headers_of_get_including_the_security_headers(server, path):
    get, head = (server.request(method, path) for method in ("GET", "HEAD"))
    assert (head.status, int(head.headers["content-length"])) == (get.status, len(get.data))
    assert head.headers["x-content-type-options"] == "nosniff"
    assert head.headers["cache-control"] == "no-store"
    assert ("content-security-policy" in head.headers) == (path == "/")


def test_foreign_hosts_and_proxied_requests_are_denied_by_default(server):
    def get_status(headers):
        return server.request("POST", "/v1/score", json={}, headers=headers).status

    hosts = "localhost:1", "[::1]", "other.example", "localhost.other.example"
    assert [get_status({"Host": host}) for host in hosts] == [200, 200, 403, 403]
    assert get_status({"X-Forwarded-For": "10.0.0.1"}) == 401
    assert get_status({"Host": "other.example", "Origin": ALLOWED_ORIGIN}) == 403


def send_preflight(server, origin):
    headers = {
        "Origin": origin,
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization, content-type",
    }
    return server.request("OPTIONS", "/v1/score", headers=headers)


@pytest.mark.parametrize(
    ("origin", "expected_header", "preflight_status"),
    [(ALLOWED_ORIGIN, ALLOWED_ORIGIN, 200), (FOREIGN_ORIGIN, None, 405)],
)
def test_only_a_configured_origin_gets_cors_headers(
    server, origin, expected_header, preflight_status
):
    responses = [
        server.request("POST", path, body=body, headers={"Origin": origin})
        for path, body in [("/v1/score", b"{}"), ("/v1/score", b"{"), ("/missing", b"{}")]
    ]
    responses.append(send_preflight(server, origin))
    assert [response.status for response in responses] == [200, 400, 404, preflight_status]
    for response in responses:
        assert response.headers.get("access-control-allow-origin") == expected_header


def test_metrics_count_each_response_once(server):
    def read_counts():
        lines = server.request("GET", "/metrics").data.decode().splitlines()
        samples = dict(line.rsplit(" ", 1) for line in lines)
        names = [f'streamnb_http_responses_total{{status="{status}"}}' for status in (200, 404)]
        return [float(samples.get(name, 0)) for name in [*names, "streamnb_query_seconds_count"]]

    success_count, not_found_count, query_count = read_counts()
    server.score()
    server.request("POST", "/v1/score", json={}, headers={"Origin": ALLOWED_ORIGIN})
    send_preflight(server, ALLOWED_ORIGIN)
    server.request("GET", "/missing")
    # The fourth success is the first request for /metrics.
    assert read_counts() == [success_count + 4, not_found_count + 1, query_count + 2]


def test_openapi_lists_each_operation_and_its_statuses(server):
    paths = server.request("GET", "/openapi.json").json()["paths"]
    assert {
        f"{method} {path}": (operation["operationId"], " ".join(operation["responses"]))
        for path, operations in paths.items()
        for method, operation in operations.items()
    } == {
        "post /v1/score": ("score", "200 400 401 403 409 413 503"),
        "post /v1/score/batch": ("score_batch", "200 400 401 403 409 413 503"),
        "post /v1/audience": ("audience", "200 400 401 403 409 413 503"),
        "post /v1/decide": ("decide", "200 400 401 403 409 413"),
        "get /v1/model": ("model", "200 401 403 503"),
        "get /v1/factors": ("factors", "200 401 403 503"),
        "get /v1/factors/{traits}": ("factor", "200 400 401 403 404 503"),
        "get /healthz": ("health", "200 403"),
        "get /readyz": ("ready", "200 403 503"),
        "get /metrics": ("metrics", "200 401 403"),
    }


def test_responses_conform_to_the_openapi_document(sample_cli, server):
    program = Path(sys.executable).with_name("schemathesis")
    options = "--seed=1", "--max-examples=60", "--checks=all"
    command = [program, "run", f"{server.url}/openapi.json", *options]
    result = subprocess.run(command, cwd=sample_cli.directory, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("argument", ["--help", "score"])
def test_commands_without_a_server_do_not_import_starlette(sample_cli, argument):
    command = [sys.executable, "-X", "importtime", "-m", "streamnb_kafka", argument]
    result = subprocess.run(command, cwd=sample_cli.directory, capture_output=True, check=True)
    assert b"streamnb_kafka.cli.main" in result.stderr
    assert b"starlette" not in result.stderr


def test_factor_paths_accept_escaped_names_and_return_the_largest_rows(cli):
    traits = ["a/b", "c,d", "é ?%", "customer"]
    cli.configure(model={"target": "category", "traits": traits, "factors": [["a/b", "customer"]]})
    event = dict.fromkeys([*traits, "category"], "x")
    learn_events(cli, [event | {"customer": name} for name in [*range(600), *["largest"] * 2]])
    server = cli.serve()
    for trait in traits:
        path = f"/v1/factors/{quote(trait, safe='')}"
        assert server.request("GET", path).json()["traits"] == [trait]
    for path in ("a%2Fb,customer", "customer/a%2Fb", "a%2Fb%2Ccustomer"):
        factor = server.request("GET", f"/v1/factors/{path}?rows=1").json()
        assert factor["rows"] == [{"values": ["x", "largest"], "total": 2, "counts": [2]}]


def test_tokens_are_required_beyond_loopback_and_enforced_on_loopback(cli):
    learn_events(cli.configure(), SAMPLE_EVENTS)
    error = cli.run_expecting_error("serve", "--host", "0.0.0.0", "--port", 0)
    assert "requires bearer tokens" in error
    cli.environment = TOKENS
    server = cli.serve()

    def get_statuses(method, path):
        tokens = "", "wrong", *TOKENS.values()
        all_headers = [{"Authorization": f"Bearer {token}"} for token in tokens]
        return [server.request(method, path, body=b"{}", headers=h).status for h in all_headers]

    assert get_statuses("POST", "/v1/score") == [401, 401, 200, 200]
    assert get_statuses("GET", "/metrics") == [401, 401, 200, 200]
    for path in ("/v1/factors/age", "/v1/model", "/"):
        assert get_statuses("GET", path) == [401, 401, 403, 200]
    assert get_statuses("GET", "/readyz") == [200] * 4
    assert server.request("GET", "/v1/model").headers["www-authenticate"] == "Bearer"
    server.stop()
    log = server.process.log()
    assert not any(token in log for token in TOKENS.values())
    assert {json.loads(line)["level"] for line in log.splitlines()} == {"info"}


def test_serve_waits_for_a_model_follows_the_store_and_survives_its_outage(cli):
    server = cli.configure().serve(ready=False)
    wait_until(lambda: "Nothing learned" in server.score()["error"], "the empty store to be read")
    assert server.request("GET", "/readyz").status == 503
    response = server.request("POST", "/v1/score", json={})
    assert (response.status, response.headers["retry-after"]) == (503, "1")
    learn_events(cli, SAMPLE_EVENTS)
    server.wait_for_lines(5)
    pinned_server = cli.serve("serve", "--snapshot", "latest")
    store_directory, moved_directory = cli.directory / "snapshots", cli.directory / "moved"
    store_directory.rename(moved_directory)
    wait_until(lambda: server.score().get("stale"), "a stale answer")
    assert server.score()["observations"] == 5
    moved_directory.rename(store_directory)
    learn_events(cli, SAMPLE_EVENTS[:2], "more.jsonl")
    server.wait_for_lines(7)
    wait_until(lambda: not server.score()["stale"], "a fresh answer")
    assert pinned_server.score()["observations"] == 5


def test_run_serves_while_learning_and_checkpoints_on_sigterm(cli):
    cli.write_file("log.jsonl", "")
    server = cli.configure(file={"path": "log.jsonl"}, snapshots={"every": "1h"}).serve("run")
    for expected_count in (5, 10):
        cli.write_file("log.jsonl", SAMPLE_EVENTS, "a")
        server.wait_for_lines(expected_count)

    def append_event_and_check_quality():
        cli.write_file("log.jsonl", SAMPLE_EVENTS[:1], "a")
        return b'streamnb_live_log_loss{scorer="blend"}' in server.request("GET", "/metrics").data

    wait_until(append_event_and_check_quality, "the live quality metrics")
    line_count = len((cli.directory / "log.jsonl").read_text().splitlines())
    server.wait_for_lines(line_count)
    server.stop()
    assert cli.run_json("score")["observations"] == line_count


def test_consume_serves_only_the_monitoring_routes(cli):
    cli.write_file("log.jsonl", SAMPLE_EVENTS)
    server = cli.configure(file={"path": "log.jsonl"}).serve("consume")
    assert b"streamnb_events_total" in server.request("GET", "/metrics").data
    assert server.request("POST", "/v1/score", json={}).status == 404
    assert server.request("GET", "/v1/model").status == 404


def test_the_switch_interval_is_restored_when_the_server_stops():
    async def handle_request(scope, receive, send):
        pass

    original_interval = sys.getswitchinterval()
    with bind_socket("127.0.0.1", 0) as server_socket, run_server(handle_request, server_socket):
        assert sys.getswitchinterval() == pytest.approx(SWITCH_INTERVAL_SECONDS)
    assert sys.getswitchinterval() == original_interval > SWITCH_INTERVAL_SECONDS
