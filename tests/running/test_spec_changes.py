"""Combinations of spec changes. None may silently lose an order or restore an undone one."""

import json

import pytest

from scripts.servers import wait_until
from streamnb.storage.erasure import erase_values
from streamnb_kafka.config import load_config
from streamnb_kafka.context import AppContext
from streamnb_kafka.operations.candidate import build_candidate
from streamnb_kafka.operations.rebuild import plan_rebuild
from streamnb_kafka.replay.replayer import Replayer
from tests.support import SAMPLE_EVENTS, count_lines

FILE_LOG = {"path": "log.jsonl"}
CUSTOMER_MODEL = {"target": "category", "traits": ["customer"]}
DAILY_ORDERS = [
    {"age": "old", "category": f"day {day}", "at": f"2026-03-0{day}"} for day in range(1, 10)
]
CUSTOMER_ORDERS = [
    {"customer": name, "category": "toys"} for name in ("ann-secret", "bot", "bob", "bot")
]


def is_in_store(cli, text):
    files = (path for path in (cli.directory / "snapshots").rglob("*") if path.is_file())
    return any(text.encode() in path.read_bytes() for path in files)


def test_an_undo_filters_a_newest_first_file_by_order_time(cli):
    cli.configure(events={"time": "at"}).run_successfully(
        "learn", cli.write_file("a.jsonl", DAILY_ORDERS[::-1])
    )
    assert cli.get_counts(options=["--at", "2026-03-08"]) == count_lines(DAILY_ORDERS[:7])
    cli.run_successfully("undo", "--from", "2026-03-09", "--apply")
    cli.run_successfully("undo", "--from", "2026-03-04", "--until", "2026-03-06", "--apply")
    assert cli.get_counts() == count_lines(DAILY_ORDERS[:3] + DAILY_ORDERS[5:8])


def test_a_cutover_cannot_move_and_leave_orders_in_neither_source(cli):
    cli.write_file("log.jsonl", DAILY_ORDERS[2:])
    cli.configure(events={"time": "at"}, history={"until": "2026-03-03"}, file=FILE_LOG)
    cli.run_successfully("learn", cli.write_file("a.jsonl", DAILY_ORDERS[:6]))
    assert "--replace" in cli.configure(history={"until": "2026-03-06"}).run_expecting_error(
        "consume"
    )
    cli.run_successfully("learn", "--replace", "a.jsonl")
    cli.consume()
    assert cli.get_counts() == count_lines(DAILY_ORDERS)
    cli.configure(history={"until": "2026-03-04"})
    assert "later cutover" in cli.run_expecting_error("learn", "--replace", "a.jsonl")


def test_a_fully_ignored_log_is_parsed_again_after_types_is_corrected(cli):
    cli.write_file("log.jsonl", [event | {"type": "buy"} for event in SAMPLE_EVENTS])
    cli.configure(events={"type": "type", "types": {"by": 1}}, file=FILE_LOG)
    cli.run_successfully("learn", cli.write_file("a.jsonl", [SAMPLE_EVENTS[0] | {"type": "by"}]))
    assert "are ignored: buy" in cli.run("check").out
    cli.consume()
    assert cli.configure(events={"type": "type", "types": {"buy": 1}}).consume()["lines"] == 5


def test_isolated_rejections_do_not_stop_the_worker(cli):
    cli.write_file("log.jsonl", [*DAILY_ORDERS[:3], "invalid"] * 30_000)
    cli.configure(events={"time": "at"}, history={"until": "2027-01-01"}, file=FILE_LOG)
    assert cli.consume()["refused"] == 30_000
    cli.write_file("log.jsonl", ["invalid"], "a")
    assert cli.consume()["refused"] == 1


def test_files_with_the_same_name_are_distinguished_by_path(cli):
    for year in ("2025", "2026"):
        (cli.directory / year).mkdir()
        cli.write_file(f"{year}/a.csv", f"age,category\nold,{year}\n")
        cli.configure().run_successfully("learn", "--add", f"{year}/a.csv")
    assert "Pass the path" in cli.run_expecting_error("undo", "--file", "a.csv")
    cli.run_successfully(
        "learn", "--replace", cli.write_file("2026/a.csv", "age,category\nold,corrected\n")
    )
    assert cli.get_counts() == {("2025",): 1, ("corrected",): 1}
    cli.run_successfully("undo", "--file", "2026/a.csv", "--apply")
    assert cli.get_counts() == {("2025",): 1}


def test_a_repeated_export_requires_add(cli):
    rows = "age,category,at\n" + "".join(f"old,toys,{1_700_000_001 + n}\n" for n in range(100))
    cli.configure(events={"time": "at"}).run_successfully(
        "learn", cli.write_file("a.csv", "Monday\n" + rows)
    )
    assert "same orders" in cli.run_expecting_error(
        "learn", cli.write_file("b.csv", "Tuesday\n" + rows)
    )
    assert cli.run_json("learn", "--add", "b.csv")["observations"] == 200


@pytest.mark.parametrize("indexes", [[2], [2, 3], [3, 2]])
def test_a_cancelled_order_in_an_export_counts_as_nothing(cli, indexes):
    order = {"created_at": "2026-03-01", "line_items": [{"category": "toys"}]}
    orders = [order | {"id": 1}, order | {"id": 2}, order | {"id": 3, "cancel_reason": "fraud"}]
    orders = [*orders[:2], *([*orders, order | {"id": 3}][number] for number in indexes)]
    cli.configure(model={"target": "category"}, events={"preset": "shopify"})
    cli.run_successfully("learn", cli.write_file("orders.json", json.dumps({"orders": orders})))
    assert cli.get_counts() == {("toys",): 2}


def test_a_rebuild_that_rejects_old_events_is_not_applied(cli):
    cli.write_file("log.jsonl", SAMPLE_EVENTS)
    cli.configure(file=FILE_LOG).consume()
    cli.configure(events={"paths": {"category": "kind"}}).run_successfully("migrate", "--apply")
    assert "5 refused" in cli.run_expecting_error("rebuild", "--apply")
    assert cli.get_counts() == count_lines(SAMPLE_EVENTS)


def test_an_undo_survives_a_replaced_file_and_blocks_an_older_rebuild(cli):
    cli.configure(model=CUSTOMER_MODEL).run_successfully(
        "learn", cli.write_file("a.jsonl", CUSTOMER_ORDERS)
    )
    cli.run_successfully("rebuild", "--name", "older")
    cli.run_successfully("undo", "customer=bot", "--apply")
    assert "latest undo" in cli.run_expecting_error("snapshots", "switch", "older")
    assert (
        cli.run_json("learn", "--replace", cli.write_file("a.jsonl", CUSTOMER_ORDERS[1:]))[
            "observations"
        ]
        == 1
    )


def test_an_undo_by_a_new_trait_applies_to_earlier_records_in_a_rebuild(cli):
    cli.write_file("log.jsonl", CUSTOMER_ORDERS)
    cli.configure(model={"target": "category"}, file=FILE_LOG).consume()
    cli.configure(model=CUSTOMER_MODEL).run_successfully("migrate", "--apply")
    cli.write_file("log.jsonl", CUSTOMER_ORDERS, "a")
    cli.consume()
    assert cli.run_json("undo", "customer=bot", "--apply")["observations"] == 6
    assert cli.run_json("snapshots", "verify")["ok"]
    assert cli.run_json("rebuild")["observations"] == 4


def test_a_switch_to_the_live_spec_is_rejected(cli):
    cli.write_file("log.jsonl", SAMPLE_EVENTS)
    cli.configure(file=FILE_LOG).consume()
    assert "replay --until" in cli.run_expecting_error("snapshots", "switch", "latest")


def test_appending_a_different_tail_preserves_named_snapshots(cli):
    cli.configure().run_successfully("learn", cli.write_file("a.jsonl", SAMPLE_EVENTS))
    cli.run_successfully("snapshots", "name", "latest", "short")
    cli.run_successfully(
        "learn", cli.write_file("a.jsonl", [*SAMPLE_EVENTS, {"category": "kites"}])
    )
    previous = cli.run_json("snapshots", "switch", "short")["previous"]
    cli.run_successfully(
        "learn", cli.write_file("a.jsonl", [*SAMPLE_EVENTS, {"category": "games"}])
    )
    assert (
        cli.get_counts()["games",]
        == cli.get_counts(options=["--snapshot", previous])["kites",]
        == 1
    )


def test_an_erasure_applies_to_a_concurrent_rebuild_and_a_renamed_trait(cli):
    cli.write_file("log.jsonl", CUSTOMER_ORDERS)
    cli.configure(model=CUSTOMER_MODEL, file=FILE_LOG).consume()

    context = AppContext(load_config(cli.directory / "streamnb.toml"))
    with Replayer(context) as replayer:
        plan, _ = plan_rebuild(replayer)
        erase_values(context.repository, {"customer": ["ann-secret"]})
        assert build_candidate(replayer, plan).line_count == len(CUSTOMER_ORDERS)
    assert not is_in_store(cli, "ann-secret")
    cli.configure(model=CUSTOMER_MODEL | {"traits": ["who"]}, events={"paths": {"who": "customer"}})
    cli.run_successfully("rebuild", "--apply")
    assert not is_in_store(cli, "ann-secret")


def test_verify_agrees_after_an_erasure_and_a_dropped_trait(cli):
    cli.write_file(
        "log.jsonl", [CUSTOMER_ORDERS[2] | {"order": 1}, CUSTOMER_ORDERS[0] | {"order": 2}]
    )
    cli.configure(model=CUSTOMER_MODEL, events={"order": "order"}, file=FILE_LOG).consume()
    cli.run_successfully("erase", "customer=ann-secret")
    cli.configure(model={"target": "category"}).run_successfully("migrate", "--apply")
    assert cli.run_json("snapshots", "verify")["records_recomputed"] == 2


def test_an_undo_of_an_erased_customer_excludes_every_row_of_the_order(cli):
    cli.write_file(
        "log.jsonl", [CUSTOMER_ORDERS[2] | {"order": 1}, CUSTOMER_ORDERS[0] | {"order": 2}]
    )
    cli.configure(model=CUSTOMER_MODEL, events={"order": "order"}, file=FILE_LOG).consume()
    cli.run_successfully("erase", "customer=ann-secret")
    cli.write_file("log.jsonl", [{"order": 2, "category": "toys"}], "a")
    cli.run_successfully("undo", "customer=ann-secret", "--apply")
    cli.consume()
    assert cli.get_counts() == {("toys",): 1}
    assert cli.run_json("snapshots", "verify")["records_recomputed"] == 3


def test_a_running_worker_reloads_a_catalogue_after_a_migration(cli):
    cli.write_file("log.jsonl", [{"sku": 1}])
    lookups = [{"file": cli.write_file("skus.csv", "sku,category\n1,toys\n"), "key": "sku"}]
    server = cli.configure(file=FILE_LOG, lookups=lookups, snapshots={"every": "1s"}).serve("run")
    server.wait_for_lines(1)
    cli.configure(model=CUSTOMER_MODEL).run_successfully("migrate", "--apply")
    cli.write_file("skus.csv", "2,books\n", "a")
    wait_until(lambda: "lookup table has changed" in server.process.log(), "the catalogue", 30)
    wait_until(
        lambda: (
            cli.write_file("log.jsonl", [{"sku": 2}], "a") and len(server.score()["scores"]) == 2
        ),
        "the new product",
        30,
    )


def test_no_output_overwrites_an_input_and_stray_files_are_ignored(cli):
    cli.configure().run_successfully("learn", cli.write_file("a.csv", "age,category\nold,toys\n"))
    cli.write_file("snapshots/snapshots/Thumbs.db", "")
    assert cli.run_json("snapshots", "show")["observations"] == 1
    assert "own inputs" in cli.run_expecting_error("factors", "age", "--output", "a.csv")
    assert "own inputs" in cli.run_expecting_error("snapshots", "export", "streamnb.toml")
    assert "is a directory" in cli.run_expecting_error("snapshots", "export", ".")
    assert "no/a.csv cannot be written" in cli.run_expecting_error(
        "factors", "age", "--output", "no/a.csv"
    )


def test_a_migration_reports_a_changed_cutover_and_its_preview_writes_nothing(cli):
    cli.write_file("log.jsonl", DAILY_ORDERS)
    cli.configure(events={"time": "at"}, file=FILE_LOG).consume()
    cli.configure(history={"until": "2026-03-01"})
    paths = sorted((cli.directory / "snapshots").rglob("*"))
    assert cli.run_json("migrate")["changes"] == [
        "[history] until: null is now 2026-03-01T00:00:00Z"
    ]
    assert sorted((cli.directory / "snapshots").rglob("*")) == paths
    assert cli.run_json("migrate", "--apply")["applied"]
    assert cli.run_json("migrate")["changes"] == []


def test_one_migration_can_add_a_trait_and_parse_trailing_rejections_again(cli):
    renamed = {"age": "old", "customer": "ann", "kind": "kites"}
    cli.write_file("log.jsonl", [*SAMPLE_EVENTS, renamed])
    assert cli.configure(file=FILE_LOG).consume()["refused"] == 1
    model = {"target": "category", "traits": ["age", "customer"]}
    cli.configure(model=model, events={"paths": {"category": "category | kind"}})
    cli.run_successfully("migrate", "--apply")
    assert cli.consume()["events"] == 1
    assert cli.get_counts("customer") == {("ann", "kites"): 1}
    assert cli.run_json("snapshots", "verify")["records_recomputed"] == 6


def test_an_applied_replay_still_applies_to_a_replacing_file_and_a_rebuild(cli):
    cli.configure(events={"time": "at"})
    cli.run_successfully("learn", cli.write_file("a.jsonl", DAILY_ORDERS))
    previous = cli.run_json("replay", "--until", "2026-03-05", "--apply")["applied"]["previous"]
    assert cli.run_json("rebuild")["observations"] == 4
    cli.run_successfully("learn", "--replace", cli.write_file("a.jsonl", DAILY_ORDERS[1:]))
    assert cli.get_counts() == count_lines(DAILY_ORDERS[1:4])
    assert cli.run_json("snapshots", "switch", previous)["undos_reverted"]
    assert cli.get_counts() == count_lines(DAILY_ORDERS)


def test_a_file_with_rejections_and_only_excluded_orders_replaces_nothing(cli):
    cli.configure(events={"time": "at"}, history={"until": "2026-03-09"})
    cli.run_successfully("learn", cli.write_file("a.jsonl", DAILY_ORDERS))
    cli.write_file("a.jsonl", [DAILY_ORDERS[0] | {"at": "invalid"}, DAILY_ORDERS[8]])
    assert "nothing was learned" in cli.run_expecting_error("learn", "--replace", "a.jsonl")
    assert cli.get_counts() == count_lines(DAILY_ORDERS[:8])


def test_a_rebuild_that_lost_a_file_is_applied_only_with_accept_loss(cli):
    for name, category in (("kept.csv", "toys"), ("deleted.csv", "books")):
        cli.configure().run_successfully(
            "learn", cli.write_file(name, f"age,category\nold,{category}\n")
        )
    (cli.directory / "deleted.csv").unlink()
    assert "deleted.csv: all 1 events" in cli.run_expecting_error("rebuild", "--apply")
    assert cli.get_counts() == {("toys",): 1, ("books",): 1}
    cli.run_successfully("rebuild", "--apply", "--accept-loss")
    assert cli.get_counts() == {("toys",): 1}


def test_a_new_trait_is_unknown_in_old_files(cli):
    cli.configure().run_successfully("learn", cli.write_file("old.csv", "age,category\nold,toys\n"))
    cli.configure(model={"target": "category", "traits": ["age", "store"]})
    cli.run_successfully("rebuild", "--apply")
    cli.run_successfully("learn", cli.write_file("new.csv", "age,store,category\nold,north,toys\n"))
    assert cli.get_counts("age") == {("old", "toys"): 2}
    assert cli.get_counts("store") == {("north", "toys"): 1}
