"""Replay, verification, undo, erasure and migration, on the file log."""

import random
import threading

import pytest

from streamnb import Learner
from streamnb.state.pending_orders import PendingOrders
from streamnb.state.sample import OrderSample
from streamnb.storage.backends import open_store
from streamnb.storage.conversion import encode_shard
from streamnb.storage.repository import SnapshotRepository
from streamnb_kafka.config import load_config
from streamnb_kafka.context import AppContext
from streamnb_kafka.replay import learner_at
from streamnb_kafka.replay.point_in_time import save_replay
from streamnb_kafka.replay.replayer import Replayer, ReplayInterruptedError
from tests.support import count_lines, get_only_shard

MODEL = {"target": "category", "traits": ["age", "customer"], "factors": [["age", "customer"]]}
rng = random.Random(0)
# An order an hour, from 2024-01-01 00:00. On the third day, a bot buys only spam.
ORDERS = [
    {
        "age": rng.choice(["young", "old"]),
        "sex": rng.choice("mf"),
        "customer": "bot" if 48 <= hour < 72 else rng.choice(["ann-secret", "bob", "cy"]),
        "category": "spam" if 48 <= hour < 72 else rng.choice(["toys", "books"]),
        "at": 1_704_067_200 + 3_600 * hour,
    }
    for hour in range(96)
]
ORDERS_WITHOUT_BOT = ORDERS[:48] + ORDERS[72:]


@pytest.fixture
def cli(cli):
    cli.configure(model=MODEL, events={"time": "at"}, file={"path": "log.jsonl"})
    for day in range(4):
        cli.write_file("log.jsonl", ORDERS[24 * day : 24 * day + 24], "a")
        cli.consume()
        cli.run_successfully("snapshots", "name", "latest", f"day-{day + 1}")
    return cli


def read_store_bytes(cli):
    return b"".join(
        path.read_bytes() for path in (cli.directory / "snapshots").rglob("*") if path.is_file()
    )


def test_a_replay_reads_the_orders_before_a_time_and_leaves_the_live_model_unchanged(cli):
    assert cli.get_counts("age", options=["--at", "2024-01-02 06:00"]) == count_lines(
        ORDERS[:30], "age"
    )
    assert "2024-01-02T06:00:00Z" in cli.run_successfully("score", "--at", "2 Jan 2024 6am").err
    assert learner_at("2024-01-02 06:00", cli.directory / "streamnb.toml").observations == 30
    cli.write_file("log.jsonl", ORDERS[:5], "a")
    assert (
        cli.run_json("replay", "--offsets", "log.jsonl=99", "--name", "ahead")["observations"] == 99
    )
    assert [
        cli.run_json("score", *options)["observations"] for options in ([], ["--snapshot", "ahead"])
    ] == [96, 99]


def test_an_interrupted_replay_resumes(cli):
    cli.write_file("log.jsonl", ORDERS * 600, "a")
    context, stop, totals = (
        AppContext(load_config(cli.directory / "streamnb.toml")),
        threading.Event(),
        [],
    )
    with (
        Replayer(context, lambda completed, total: stop.set(), stop) as replayer,
        pytest.raises(ReplayInterruptedError, match="resume"),
    ):
        save_replay(replayer, None, {"log.jsonl": 50_000})
    with Replayer(context, lambda completed, total: totals.append(total)) as replayer:
        assert save_replay(replayer, None, {"log.jsonl": 50_000}).line_count == 50_000
    assert totals[0] < 40_000


def test_snapshots_are_listed_shown_and_compared(cli):
    assert [(item["names"], item["events"]) for item in cli.run_json("snapshots", "list")] == [
        ([f"day-{day}"], 24 * day) for day in (1, 2, 3, 4)
    ]
    details = cli.run_json("snapshots", "show", "day-2")
    assert (details["positions"], details["model"]["traits"]) == (
        {"log.jsonl": 48},
        MODEL["traits"],
    )
    difference = cli.run_json("snapshots", "diff", "day-2", "day-3")
    assert difference["categories"][0] == {
        "category": "spam",
        "share_before": 0,
        "share_after": pytest.approx(1 / 3),
        "lines_added": 24,
    }
    assert {item["category"] for item in difference["segments"]} == {"spam"}
    assert any(
        item["traits"]["customer"] == "bot" and item["after"] == "spam"
        for item in difference["best_changed"]
    )


def test_verify_names_the_first_cell_that_differs(cli):
    assert cli.run_json("snapshots", "verify")["records_recomputed"] == 96
    repository = SnapshotRepository(open_store(cli.directory / "snapshots"))
    (key,) = repository.find_snapshot("day-4").shards.values()
    stored = repository.read_shard(key)
    stored.fields["factors"][0]["counts"][0] += 1
    repository.store.put(str(key), encode_shard(stored))
    assert (
        f"the count of the cell age={ORDERS[0]['age']}, category=books is"
        in cli.run_expecting_error("snapshots", "verify")
    )
    repository.store.put(str(key), b"invalid")
    assert "checksum" in cli.run_expecting_error("snapshots", "verify", "day-1")


@pytest.mark.parametrize(
    "arguments",
    [
        ["--from", "2024-01-03", "--until", "2024-01-04"],
        ["customer=bot"],
        ["--offsets", "log.jsonl=48..72"],
    ],
)
def test_an_undo_requires_apply_and_then_applies_to_every_replay(cli, arguments):
    assert cli.run_json("undo", *arguments)["observations"] == 72
    assert cli.get_counts("age") == count_lines(ORDERS, "age")
    previous = cli.run_json("undo", *arguments, "--apply")["applied"]["previous"]
    cli.write_file("log.jsonl", ORDERS[:3], "a")
    cli.consume()
    assert cli.get_counts("age") == count_lines(ORDERS_WITHOUT_BOT + ORDERS[:3], "age")
    assert cli.get_counts("age", options=["--at", "2024-01-04 06:00"]) == count_lines(
        ORDERS_WITHOUT_BOT[:54] + ORDERS[:3], "age"
    )
    assert cli.run_json("snapshots", "verify")["records_recomputed"] == 99
    cli.run_successfully("snapshots", "switch", previous)
    cli.consume()
    assert cli.get_counts("age") == count_lines(ORDERS + ORDERS[:3], "age")


def test_an_applied_replay_excludes_later_records(cli):
    cli.run_successfully("replay", "--until", "2024-01-03", "--apply")
    cli.consume()
    assert cli.get_counts("age") == count_lines(ORDERS[:48], "age")


def test_an_imported_file_can_be_undone_entirely_or_in_part(cli):
    old_orders = [order | {"at": order["at"] - 10**7} for order in ORDERS]
    cli.run_successfully("learn", cli.write_file("old.jsonl", old_orders))
    cli.run_successfully("undo", "customer=bot", "--apply")
    assert cli.get_counts("age") == count_lines(ORDERS_WITHOUT_BOT * 2, "age")
    cli.run_successfully("undo", "--file", "old.jsonl", "--apply")
    assert cli.get_counts("age") == count_lines(ORDERS_WITHOUT_BOT, "age")


def test_an_erased_value_is_in_no_object_and_is_never_learned_again(cli):
    assert b"ann-secret" in read_store_bytes(cli)
    cli.run_successfully(
        "erase", "--file", cli.write_file("erased.csv", "Customer,when\nann-secret,today\n")
    )
    cli.write_file("log.jsonl", ORDERS[:24], "a")
    cli.consume()
    cli.run_successfully("replay", "--until", "2024-01-01 20:00")
    cli.run_successfully("rebuild", "--apply")
    assert b"ann-secret" not in read_store_bytes(cli)
    all_orders = ORDERS + ORDERS[:24]
    assert cli.get_counts("customer") == count_lines(
        [order for order in all_orders if order["customer"] != "ann-secret"], "customer"
    )
    assert cli.get_counts("age") == count_lines(all_orders, "age")
    assert all(cli.run_json("snapshots", "verify", name)["ok"] for name in ("day-2", "latest"))
    assert cli.run_json("score", "customer=ann-secret", "--snapshot", "day-1")["unseen"] == [
        "customer"
    ]


def test_an_erasure_rewrites_stored_lookups(cli):
    cli.write_file("customers.csv", "customer,tier\nann-secret,gold\nbob,tin\n")
    cli.configure(
        model=MODEL | {"traits": [*MODEL["traits"], "tier"]},
        lookups=[{"file": "customers.csv", "key": "customer"}],
    )
    cli.run_successfully("migrate", "--apply")
    cli.write_file("log.jsonl", ORDERS[:24], "a")
    cli.consume()
    assert cli.run_json("erase", "customer=ann-secret")["lookups_rewritten"] == 1
    cli.write_file("customers.csv", "cy,tin\n", "a")
    cli.consume()
    assert b"ann-secret" not in read_store_bytes(cli)
    assert "erased" in cli.run_json("snapshots", "verify")["not_checked"][0]


def test_adding_and_dropping_traits_keeps_all_other_counts(cli):
    cli.configure(
        model={"target": "category", "traits": ["age", "sex"], "factors": [["age", "sex"]]}
    )
    assert cli.run_json("migrate")["dropped"] == [["customer"], ["age", "customer"]]
    cli.run_successfully("migrate", "--apply")
    cli.write_file("log.jsonl", ORDERS[:10], "a")
    cli.consume()
    assert cli.get_counts("age") == count_lines(ORDERS + ORDERS[:10], "age")
    assert cli.get_counts("age", "sex") == count_lines(ORDERS[:10], "age", "sex")
    assert cli.run_json("snapshots", "verify")["records_recomputed"] == 106
    cli.configure(model=MODEL).run_successfully("migrate", "--apply")
    assert cli.get_counts("customer") == {}


def test_a_rebuild_leaves_the_live_model_unchanged_and_lists_lost_history(cli):
    cli.run_successfully("learn", cli.write_file("deleted.jsonl", [ORDERS[0] | {"at": 1e9}]))
    (cli.directory / "deleted.jsonl").unlink()
    cli.configure(model={"target": "sex", "traits": ["age"]})
    assert cli.run_json("rebuild", "--name", "by-sex")["lost"] == ["deleted.jsonl: all 1 events"]
    assert cli.run_json("score")["observations"] == 97
    previous = cli.run_json("snapshots", "switch", "by-sex")["previous"]
    assert {score["category"] for score in cli.run_json("score")["scores"]} == {"m", "f"}
    cli.run_successfully("snapshots", "switch", previous)
    assert cli.run_json("score")["observations"] == 97


def test_an_export_loads_without_a_store_and_contains_no_order(cli):
    cli.run_successfully("snapshots", "export", "model.streamnb", "--snapshot", "day-2")
    learner = Learner.load(cli.directory / "model.streamnb")
    assert learner.factor("age").counts() == count_lines(ORDERS[:48], "age")
    shard = get_only_shard(learner)
    assert not len(shard.get_component(OrderSample).get_orders())
    assert not len(shard.get_component(PendingOrders).orders)
