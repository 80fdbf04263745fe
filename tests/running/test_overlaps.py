"""Files and the log that contain the same orders."""

import pyarrow as pa
import pytest
from pyarrow import parquet

from streamnb import Learner
from tests.lifecycles import CUSTOM_SETTINGS, START_TIME
from tests.support import get_probabilities

MODEL = {"target": "category"}
FILE_LOG = {"path": "log.jsonl"}


def write_rows(cli, name, rows, header="order,time,category"):
    return cli.write_file(
        name, "".join(f"{','.join(map(str, row))}\n" for row in [[header], *rows])
    )


def create_rows(orders, categories=("toys", "books")):
    return [(order, START_TIME + 601 * order, name) for order in orders for name in categories]


def create_event(kind, order, *categories, delay=0):
    items = [{"category": name} for name in categories]
    return {"kind": kind, "order": order, "time": START_TIME + 601 * order + delay, "items": items}


def get_counts(cli):
    counts = Learner.load(cli.directory / "snapshots").factor().counts()
    return {category: count for (category,), count in counts.items()}


@pytest.fixture
def cli(cli):
    return cli.configure(model=MODEL, events={"order": "order", "time": "time"})


def test_a_later_export_replaces_the_orders_that_it_repeats(cli):
    cli.run_successfully("learn", write_rows(cli, "a.csv", create_rows(range(30))))
    rows = create_rows(range(20, 29)) + create_rows([29], ["games"]) + create_rows(range(30, 40))
    (result,) = cli.run_json("learn", write_rows(cli, "b.csv", rows))["files"]
    assert (result["tallies"]["orders"], result["tallies"]["duplicates"]) == (10, 19)
    assert get_counts(cli) == {"toys": 39, "books": 39, "games": 1}
    assert cli.run_json("snapshots", "verify")["records_recomputed"] == 99
    cli.run_successfully("rebuild", "--apply")
    assert get_counts(cli) == {"toys": 39, "books": 39, "games": 1}


def test_a_file_that_starts_in_the_middle_of_an_order_continues_it(cli):
    rows = create_rows(range(4))
    cli.run_successfully(
        "learn", write_rows(cli, "a.csv", rows[:5]), write_rows(cli, "b.csv", rows[5:])
    )
    assert get_counts(cli) == {"toys": 4, "books": 4}


@pytest.mark.parametrize("events", [{"order": "order"}, {"id": "order"}])
def test_removing_or_replacing_a_file_keeps_the_orders_that_a_later_one_has(cli, events):
    cli.configure(events=events | {"time": "time"})
    for name, orders in (("a.csv", range(20)), ("b.csv", range(10, 30)), ("c.csv", range(25, 35))):
        cli.run_successfully("learn", write_rows(cli, name, create_rows(orders, ["toys"])))
    assert get_counts(cli) == {"toys": 35}
    cli.run_successfully(
        "learn", "--replace", write_rows(cli, "a.csv", create_rows(range(5), ["toys"]))
    )
    assert get_counts(cli) == {"toys": 30}
    cli.run_successfully("undo", "--file", "b.csv", "--apply")
    assert get_counts(cli) == {"toys": 15}
    assert cli.run_json("snapshots", "verify")["ok"]


def test_keys_and_ids_that_restart_in_each_period_are_other_orders(cli):
    for events in ({"order": "order"}, {"id": "order"}):
        cli.configure(events=events | {"time": "time"}, snapshots={"url": next(iter(events))})
        for month in range(2):
            rows = [(order, START_TIME + month * 3e6 + order, "toys") for order in range(30)]
            cli.run_successfully("learn", write_rows(cli, f"{month}.csv", rows))
        assert cli.get_counts() == {("toys",): 60}


@pytest.mark.parametrize("shared_count", [2, 30])
def test_a_key_that_two_stores_both_use_is_refused(cli, shared_count):
    cli.run_successfully("learn", write_rows(cli, "north.csv", create_rows(range(30), ["toys"])))
    write_rows(cli, "south.csv", create_rows(range(shared_count), ["books"]))
    assert "store + receipt" in cli.run_expecting_error("learn", "south.csv")
    assert get_counts(cli) == {"toys": 30}


@pytest.mark.parametrize("events", [{"time": "time"}, {}])
@pytest.mark.parametrize("orders", [range(80, 150), range(-50, 20), range(-10, 110)])
def test_an_overlap_without_keys_is_refused(cli, events, orders):
    cli.configure(events=events).run_successfully(
        "learn", write_rows(cli, "a.csv", create_rows(range(100)))
    )
    assert "overlaps a.csv" in cli.run_expecting_error(
        "learn", write_rows(cli, "b.csv", create_rows(orders))
    )
    cli.run_successfully("learn", write_rows(cli, "c.csv", create_rows(range(100, 130))))
    assert get_counts(cli) == {"toys": 130, "books": 130}


@pytest.mark.parametrize("note", ["text", ["nested"], b"\xff", None])
def test_an_overlap_of_undated_parquet_files_is_refused(cli, note):
    for name, rows in (("a", range(100)), ("b", range(80, 150)), ("c", range(100, 130))):
        table = pa.Table.from_pylist([{"row": n, "category": "toys", "note": note} for n in rows])
        parquet.write_table(table, cli.directory / f"{name}.parquet")
    cli.configure(events={}).run_successfully("learn", "a.parquet")
    assert "overlaps a.parquet" in cli.run_expecting_error("learn", "b.parquet")
    cli.run_successfully("learn", "c.parquet")
    assert get_counts(cli) == {"toys": 130}


def test_many_closed_shards_give_the_counts_and_scores_of_one(cli):
    model = MODEL | {"traits": ["order"], "half_life": "1d"}
    rows = [(n % 7, START_TIME + 5_000 * n, f"c{n % 5}") for n in range(120)]
    names = [write_rows(cli, f"{n}.csv", rows[n : n + 20]) for n in range(0, 120, 20)]
    learners = []
    for url, files in (("many", names), ("one", [write_rows(cli, "all.csv", rows)])):
        cli.configure(model=model, events={"time": "time"}, snapshots={"url": url})
        cli.run_successfully("learn", *files)
        learners.append(Learner.load(cli.directory / url))
    many, one = learners
    assert many.factor("order").counts() == pytest.approx(one.factor("order").counts())
    scores = [get_probabilities(each.score({"order": 3}, scorer="naive")) for each in learners]
    assert scores[0] == pytest.approx(scores[1])


def test_other_orders_of_the_same_period_need_no_key(cli):
    cli.configure(events={"time": "time"})
    for name, start in (("north.csv", 0), ("south.csv", 1)):
        cli.run_successfully("learn", write_rows(cli, name, create_rows(range(start, 100, 2))))
    assert get_counts(cli) == {"toys": 100, "books": 100}


@pytest.mark.parametrize("history_first", [True, False])
@pytest.mark.parametrize("has_cutover", [True, False])
def test_the_log_changes_the_orders_of_an_export(cli, history_first, has_cutover):
    history = {"order": "order", "time": "time"} | (
        {"until": START_TIME + 601 * 10} if has_cutover else {}
    )
    cli.configure(events=CUSTOM_SETTINGS, history=history, file=FILE_LOG)
    write_rows(cli, "export.csv", create_rows(range(10)))
    events = [create_event("purchase", order, "toys", "books") for order in range(7, 12)]
    events += [
        create_event("refund", 0, delay=10**5),
        create_event("refund", 1, "toys", delay=10**5),
    ]
    cli.write_file("log.jsonl", [*events, create_event("purchase", 2, "games", delay=10**5)])
    for command in [("learn", "export.csv"), ("consume", "--until-end")][
        :: 1 if history_first else -1
    ]:
        cli.run_successfully(*command)
    assert get_counts(cli) == {"toys": 9, "books": 10, "games": 1}
    assert cli.run_json("snapshots", "verify")["records_recomputed"] == 28
    if not has_cutover:
        cli.run_successfully("undo", "--file", "export.csv", "--apply")
        assert get_counts(cli) == {"toys": 4, "books": 5, "games": 1}  # one refund is unmatched


def test_a_learned_file_cannot_become_the_log_or_the_reverse(cli):
    events = [{"category": "toys", "number": number} for number in range(10)]
    cli.configure(events={}).run_successfully("learn", cli.write_file("log.jsonl", events))
    cli.write_file("log.jsonl", [{"category": "books"}], "a")
    assert "undo --file log.jsonl" in cli.configure(file=FILE_LOG).run_expecting_error(
        "consume", "--until-end"
    )
    cli.run_successfully("undo", "--file", "log.jsonl", "--apply")
    cli.consume()
    assert "count twice" in cli.run_expecting_error("learn", cli.write_file("copy.jsonl", events))
    assert get_counts(cli) == {"toys": 10, "books": 1}


def test_a_refund_skips_a_joint_factor_that_was_added_after_its_purchase(cli):
    traits, model = {"age": "old", "sex": "f"}, MODEL | {"traits": ["age", "sex"]}
    cli.configure(model=model, events=CUSTOM_SETTINGS, file=FILE_LOG)
    cli.write_file(
        "log.jsonl", [create_event("purchase", order, "toys") | traits for order in range(5)]
    )
    cli.consume()
    cli.configure(model=model | {"factors": [["age", "sex"]]}).run_successfully(
        "migrate", "--apply"
    )
    events = [create_event("purchase", order, "toys") | traits for order in (0, 5, 6, 7)]
    cli.write_file(
        "log.jsonl", [*events, create_event("refund", 0), create_event("refund", 5)], "a"
    )
    cli.consume()
    assert cli.get_counts("age") == {("old", "toys"): 6}
    assert cli.get_counts("age", "sex") == {("old", "f", "toys"): 2}
    assert cli.run_json("snapshots", "verify")["records_recomputed"] == 11
