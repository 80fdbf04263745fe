"""Row order and wrong timestamps change no score, stop no worker and widen no undo."""

import random
import time

import pytest

from streamnb import Learner
from tests.support import get_probabilities

START_TIME, DAY_SECONDS = 1_750_000_000, 86_400
MODEL = {"target": "category", "traits": ["age", "customer"]}
FILE_LOG = {"path": "log.jsonl"}


def create_orders(count, seconds, category="toys", start=0):
    times = (START_TIME + start + index * seconds for index in range(count))
    return [{"category": category, "age": "old", "customer": "ann", "at": at} for at in times]


def create_seasonal_rows(row_count, resolution):
    rng, rows = random.Random(0), []
    while len(rows) < row_count:
        share, customer = len(rows) / row_count, rng.randrange(40)
        at = (START_TIME + int(share * 400 * DAY_SECONDS)) // resolution * resolution
        order = {"order": len(rows), "at": at, "customer": customer, "age": f"age {customer % 3}"}
        for _ in range(rng.randint(1, 3)):
            names = ["skis", "tents", f"habit {customer % 5}"]
            rows.append(order | {"category": rng.choices(names, [1 - share, share, 1])[0]})
    return rows


def load_learner(cli):
    return Learner.load(cli.directory / cli.tables.get("snapshots", {"url": "snapshots"})["url"])


@pytest.mark.parametrize(
    ("row_count", "resolution", "model", "events"),
    [
        (2_000, 1, {}, {}),
        (2_000, DAY_SECONDS, {"half_life": "10d"}, {"order": "order"}),
        (70_000, DAY_SECONDS, {}, {}),
    ],
)
def test_the_row_order_of_a_dated_file_changes_no_score(cli, row_count, resolution, model, events):
    rows = create_seasonal_rows(row_count, resolution)
    rows += [
        rows[0] | {"order": -days, "at": START_TIME + days * DAY_SECONDS} for days in (9_000, 9_001)
    ]
    answers = []
    for index, variant in enumerate([rows, rows[::-1], random.Random(1).sample(rows, len(rows))]):
        cli.configure(
            model=MODEL | model, events=events | {"time": "at"}, snapshots={"url": f"store{index}"}
        )
        cli.run_successfully("learn", cli.write_file("orders.jsonl", variant))
        answers.append(load_learner(cli).answer({"customer": 7, "age": "age 1"}))
    expected = get_probabilities(answers[0].scores)
    assert expected["tents"] > 3 * expected["skis"]
    for answer in answers[1:]:  # the fit amplifies the rounding errors of a short half-life
        tolerance = 1e-4 if model else 1e-6
        assert get_probabilities(answer.scores) == pytest.approx(expected, abs=tolerance)
        assert answer.as_of == answers[0].as_of


def test_a_newest_first_table_ranks_like_an_oldest_first_one():
    rows, scores = create_seasonal_rows(30_000, 1), []
    for variant in (rows, rows[::-1]):
        (learner := Learner(**MODEL, time="at")).observe_many(variant)
        scores.append(get_probabilities(learner.score({"customer": 7})))
    assert scores[1] == pytest.approx(scores[0], abs=0.005)


@pytest.mark.parametrize("source", ["file", "log"])
@pytest.mark.parametrize("days", [20 * 365, 300, 90, -3_000])
@pytest.mark.parametrize("index", [0, 1_000, 3_000])
def test_a_few_wrong_timestamps_do_not_move_the_clock(cli, source, days, index):
    if (source, days, index) == ("log", 300, 0):
        index = 200  # at the very start of a log, plausible times are all the evidence there is
    orders = create_orders(3_000, 60)
    orders[index:index] = create_orders(8, 1, "wrong", days * DAY_SECONDS)
    cli.configure(model=MODEL | {"half_life": "30d"}, events={"time": "at"})
    if source == "file":
        cli.run_successfully("learn", cli.write_file("orders.jsonl", orders))
    else:
        cli.configure(file=FILE_LOG).write_file("log.jsonl", orders)
        cli.consume()
    learner = load_learner(cli)
    assert learner.answer().as_of.startswith("2025-06-17T17:0")
    # Two days of decay leave 97.6% of 3,000.
    assert learner.factor().counts()["toys",] == pytest.approx(2_929, abs=1)
    assert learner.factor().counts().get(("wrong",), 0) <= 8 * 2**3


def test_a_time_selects_each_record_by_its_own_time(cli):
    orders = create_orders(300, 1)
    orders[10]["at"], orders[290]["at"] = START_TIME + 3_000, START_TIME + 5
    cli.configure(model=MODEL, events={"time": "at"}, file=FILE_LOG)
    for start in range(0, 300, 100):
        cli.write_file("log.jsonl", orders[start : start + 100], "a")
        cli.consume()
    assert cli.run_json("score", "--at", START_TIME + 250)["observations"] == 250
    assert cli.run_json("replay", "--until", START_TIME + 100)["observations"] == 100
    assert (
        cli.run_json("undo", "--from", START_TIME + 250, "--until", START_TIME + 400)[
            "observations"
        ]
        == 251
    )
    assert cli.run_json("undo", "--from", START_TIME + 250, "--apply")["observations"] == 250
    assert cli.run_json("snapshots", "verify")["ok"]


@pytest.mark.parametrize("history_first", [True, False])
def test_outliers_in_the_history_or_the_log_decide_no_cutover(cli, history_first):
    history = create_orders(100, 3_600) + create_orders(2, 1, start=90 * DAY_SECONDS)
    log = create_orders(200, 60, "books", start=5 * DAY_SECONDS)
    log[0:0], log[100:100] = create_orders(1, 1, "late", 77), create_orders(5, 60, "late", 7_777)
    cli.configure(model=MODEL, events={"time": "at"}, file=FILE_LOG)
    cli.write_file("history.jsonl", history)
    cli.write_file("log.jsonl", log)
    for command in [("learn", "history.jsonl"), ("consume", "--until-end")][
        :: 1 if history_first else -1
    ]:
        cli.run_successfully(*command)
    assert cli.get_counts() == {("toys",): 102, ("books",): 200, ("late",): 6}


def test_evaluate_reads_a_file_in_time_order_and_without_undone_orders(cli):
    rows = create_seasonal_rows(300, 1)
    cli.configure(model=MODEL, events={"time": "at"})
    results = [
        cli.run_json(
            "evaluate",
            cli.write_file("orders.jsonl", sorted(rows, key=lambda row: sign * row["at"])),
        )
        for sign in (1, -1)
    ]
    assert results[0] == results[1]
    cli.run_successfully("learn", "orders.jsonl")
    cli.run_successfully("undo", "age=age 1", "--apply")
    expected = sum(row["age"] != "age 1" for row in rows)
    assert cli.run_json("evaluate", "orders.jsonl")["order_count"] == expected
    assert "own inputs" in cli.run_expecting_error(
        "evaluate", cli.write_file("new.jsonl", rows), "--report", "new.jsonl"
    )


@pytest.mark.parametrize("names", [["history.csv", "daily.csv"], ["daily.csv"]])
def test_a_file_with_only_a_future_time_does_not_move_the_clock(cli, names):
    now = time.time()
    rows = "".join(f"{now - 60 * minute:.0f},toys\n" for minute in range(100))
    cli.write_file("history.csv", f"time,category\n{rows}")
    cli.write_file("daily.csv", f"time,category\n{now + 1e9:.0f},books\n")
    cli.configure(model={"target": "category", "half_life": "180d"}, events={"time": "time"})
    cli.run_successfully("learn", *names)
    for command in (["learn", "history.csv"], ["rebuild", "--apply"]):
        cli.run_successfully(*command)
        assert cli.get_counts() == pytest.approx({("toys",): 100, ("books",): 1}, rel=0.01)
