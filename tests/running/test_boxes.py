import json
import re
from pathlib import Path

import pytest

from scripts.servers import find_free_port, wait_until
from streamnb_kafka import open_decider
from tests.support import SAMPLE_EVENTS, CliHarness

BOXES = {"home": {"promotions": "promotions.csv"}}
PROMOTIONS = 'category,value,product\ntoys,1,train\nbooks,1,atlas\n"kites, red",2,kite\n'
EXPERIMENT = {"name": "spring", "arms": {"naive": 0.5, "none": 0.5}}


def configure(cli, **tables):
    cli.write_file("promotions.csv", PROMOTIONS)
    return cli.configure(**{"boxes": BOXES} | tables)


def post_decision(server, **fields):
    return server.request("POST", "/v1/decide", json={"box": "home"} | fields)


@pytest.fixture(scope="module")
def sample_cli(tmp_path_factory):
    cli = CliHarness(tmp_path_factory.mktemp("boxes"))
    catalogue = cli.write_file("products.csv", "sku,category\n1,toys\n2,books\n")
    configure(cli, experiment=EXPERIMENT, lookups=[{"file": catalogue, "key": "sku"}])
    events = [event | {"sku": 1 + (event["category"] == "books")} for event in SAMPLE_EVENTS]
    cli.run_successfully("learn", cli.write_file("events.jsonl", events))
    yield cli
    cli.close()


@pytest.fixture(scope="module")
def server(sample_cli):
    return sample_cli.serve()


def test_http_the_cli_and_python_return_the_same_body(sample_cli, server):
    visitor = next(
        n for n in range(99) if post_decision(server, visitor=n).json()["arm"] == "naive"
    )
    body = post_decision(server, traits={"age": "young"}, visitor=visitor).json()
    assert body | {"decision_id": None} == {
        "decision_id": None,
        "arm": "naive",
        "category": "toys",
        "promotion": {"product": "train"},
        "probability": pytest.approx(18 / 23),
        "propensity": 1.0,
        "generation": server.score()["generation"],
        "notes": [],
    }
    del body["decision_id"]
    assert body.items() < sample_cli.run_json("decide", "age=young", "--visitor", visitor).items()
    with open_decider(sample_cli.directory / "streamnb.toml") as decider:
        decision = decider.decide("home", {"age": "young"}, visitor=visitor)
    assert {name: getattr(decision, name) for name in body} == body
    assert not list(sample_cli.directory.glob("decisions*"))


def test_a_cart_may_have_product_ids_and_a_name_may_have_a_comma(sample_cli, server):
    assert post_decision(server, cart=[1], traits=None).json()["category"] == "books"
    options = "--cart", "1", "--shown", "kites, red", "--shown", "books"
    assert sample_cli.run_successfully("decide", *options).out.startswith("kites, red\n  product")


@pytest.mark.parametrize(
    ("body", "status", "field"),
    [
        ({}, 400, "box"),
        ({"box": "hom"}, 409, "box"),
        ({"box": "home", "vistor": "a"}, 400, "vistor"),
        ({"box": "home", "visitor": ["a"]}, 400, "visitor"),
        ({"box": "home", "shown": "toys"}, 400, "shown"),
        ({"box": "home", "cart": [{}]}, 400, "cart[0]"),
        ({"box": "home", "traits": []}, 400, "traits"),
    ],
)
def test_an_invalid_request_names_its_field(server, body, status, field):
    response = server.request("POST", "/v1/decide", json=body)
    assert (response.status, response.json()["field"]) == (status, field)
    assert field != "vistor" or "Did you mean 'visitor'" in response.json()["error"]


def test_a_server_reports_an_invalid_promotions_file_and_keeps_the_old_one(sample_cli, server):
    sample_cli.write_file("promotions.csv", "name\ntrain\n")
    try:
        problems = wait_until(
            lambda: server.request("GET", "/v1/model").json()["problems"], "the problem"
        )
        assert "promotions.csv has no column 'category'" in problems[0]
        assert post_decision(server).json()["category"] == "toys"
        assert b'promotions_invalid{box="home"} 1' in server.request("GET", "/metrics").data
        assert "no column" in sample_cli.run_expecting_error("serve", "--port", 0)
    finally:
        sample_cli.write_file("promotions.csv", PROMOTIONS)


@pytest.mark.parametrize("command", ["serve", "run"])
def test_a_box_is_filled_with_no_model_and_no_kafka(cli, command):
    kafka = {"bootstrap_servers": f"127.0.0.1:{find_free_port()}", "topics": ["purchases"]}
    kafka["client"] = {"bootstrap_timeout_ms": 200}
    configure(cli, kafka=kafka, decisions={"topic": "decisions", "buffer_mib": 0.001})
    cli.environment = {"STREAMNB_SERVE_SCORE_TOKEN": "secret"}
    server, headers = cli.serve(command, ready=False), {"Authorization": "Bearer secret"}
    assert post_decision(server).status == 401
    for _ in range(20):
        response = server.request("POST", "/v1/decide", json={"box": "home"}, headers=headers)
        assert response.json()["category"] == "kites, red"
    wait_until(lambda: "log is not being written" in server.process.log(), "the warning")
    metrics = server.request("GET", "/metrics", headers=headers).data
    counts = re.findall(
        rb"^streamnb_(?:dropped|buffered)_decisions\w* (\d+)", metrics, re.MULTILINE
    )
    assert list(map(int, counts)) == [15, 5]
    server.stop()
    assert "20 decisions could not be logged" in server.process.log()


def test_the_cli_decides_from_a_corrupt_store_and_logs_unless_told_not_to(cli):
    configure(cli, decisions={"path": "logs/decisions.jsonl"})
    cli.run_successfully("learn", cli.write_file("events.jsonl", SAMPLE_EVENTS))
    assert cli.run_json("decide", "--no-log")["category"] == "toys"
    for path in filter(Path.is_file, (cli.directory / "snapshots").rglob("*")):
        path.write_bytes(b"corrupt")
    decision = cli.run_json("decide", "age=old", "--visitor", "v")
    assert (decision["category"], decision["generation"]) == ("kites, red", None)
    record = json.loads((cli.directory / "logs" / "decisions.jsonl").read_text())
    assert (record["decision_id"], record["visitor"]) == (decision["decision_id"], "v")
    assert record["without_model"]
    assert "old" not in record.values()


def test_check_describes_the_boxes_and_the_log(cli):
    boxes = {"home": BOXES["home"] | {"exclude": ["toyz"]}}
    configure(cli, boxes=boxes, decisions={"path": "promotions.csv/decisions.jsonl"})
    cli.run_successfully("learn", cli.write_file("events.jsonl", SAMPLE_EVENTS))
    result = json.loads(cli.run("check", "--json").out)
    assert "The box home has 3 promotions, and can show 3 now." in result["passed"]
    assert "Nobody has bought 'kites, red'" in result["notes"][0]
    assert "excludes 'toyz'" in result["notes"][1]
    assert "cannot be written" in result["problems"][0]


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"boxes": BOXES["home"]}, "as in [boxes.home]"),
        ({"boxes": {"home": BOXES["home"] | {"explore": 5}}}, "explore"),
        ({"boxes": {"home": BOXES["home"] | {"excludes": []}}}, "Did you mean 'exclude'"),
        ({"boxes": {"a": BOXES["home"], "b": BOXES["home"]}}, "Pass --box"),
        ({"boxes": None}, "No box is configured"),
        ({"boxes": None, "experiment": EXPERIMENT}, "require a box"),
        ({"decisions": {}}, "either topic or path"),
        ({"decisions": {"topic": "decisions"}}, "requires [kafka]"),
        ({"decisions": {"topic": "a"}, "kafka": {"topics": ["a"]}}, "another use"),
        ({"decisions": {"path": "a"}, "file": {"path": "./a"}}, "another use"),
        ({"events": {"revenue": "a", "line_revenue": "b"}}, "Remove one"),
    ],
)
def test_invalid_settings_name_the_remedy(cli, tables, message):
    assert message in configure(cli, **tables).run_expecting_error("decide")
