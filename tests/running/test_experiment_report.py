import gzip
import json
import random

import pytest

from tests.experiment_join import Order, assert_report_equals_join
from tests.lifecycles import PRESETS, START_TIME, OrderGenerator, fold_actions

MODEL = {"target": "category", "traits": ["customer", "age"], "customer": "customer"}
EVENTS = {
    "order": "order",
    "lines": "items",
    "time": "time",
    "type": "kind",
    "types": {"purchase": 1, "refund": -1, "view": 0.1},
    "revenue": "total",
}
ALLOCATION = "basket=0.5 none=0.5"


def configure(cli, events=EVENTS, **tables):
    defaults = {
        "model": MODEL,
        "events": events,
        "file": {"path": cli.write_file("orders.jsonl", "", "a")},
        "boxes": {"home": {"promotions": cli.write_file("promotions.csv", "category\ntoys\n")}},
        "experiment": {"name": "spring", "arms": {"basket": 0.5, "none": 0.5}},
        "decisions": {"path": "decisions.jsonl"},
    }
    return cli.configure(**defaults | tables)


def create_decision(seconds, visitor="v", arm="basket", category="toys", **fields):
    record = {"time": START_TIME + seconds, "experiment": "spring", "allocation": ALLOCATION}
    category = None if arm == "none" else category
    return (
        record | {"arm": arm, "visitor": visitor, "customer": None, "category": category} | fields
    )


def create_event(seconds, order, categories, total=None, kind="purchase", visitor="v", **fields):
    event = {"time": START_TIME + seconds, "order": order, "kind": kind, "total": total}
    items = [{"category": name} for name in categories.split()]
    return event | {"visitor": visitor, "items": items} | fields


def create_line(seconds, order, category, total=None, **fields):
    return create_event(seconds, order, "", total, category=category, **fields)


def run_report(cli, decisions, events, *options):
    cli.write_file("decisions.jsonl", decisions)
    cli.write_file("orders.jsonl", events)
    return cli.run_json("experiment", "report", *options)


def get_totals(report, arm="basket"):
    return tuple(report["arms"][arm][name] for name in ("orders", "revenue", "shown_bought"))


PURCHASE = create_event(10, 1, "toys books", 30)
LINES = {"lines": ""}
# By name: the changes to [events], the events, and their visitor's expected totals.
CASES = {
    "purchase": ({}, [PURCHASE], (1, 30, 1)),
    "redelivery": ({}, [PURCHASE, PURCHASE], (1, 30, 1)),
    "another category": ({}, [create_event(10, 1, "books", 5)], (1, 5, 0)),
    "page view": ({}, [create_event(10, 1, "toys", 30, "view")], (0, 0, 0)),
    "order before the decision": ({}, [create_event(-1, 1, "toys", 30)], (0, 0, 0)),
    "edit of an earlier order": ({}, [create_event(-1, 1, "books", 5), PURCHASE], (0, 0, 0)),
    "edit": ({}, [PURCHASE, create_event(20, 1, "books", 12)], (1, 12, 0)),
    "edit of the total": ({}, [PURCHASE, create_event(20, 1, "toys books", 25)], (1, 25, 1)),
    "edit without visitor and total": (
        {},
        [PURCHASE, create_event(20, 1, "toys", visitor=None)],
        (1, 30, 1),
    ),
    "same second": ({}, [create_event(0, 1, "toys", 30)], (1, 30, 1)),
    "same date": ({}, [PURCHASE | {"time": "2025-06-15"}], (1, 30, 1)),
    "removal from a cart": (
        {"types": {"purchase": 5, "refund": -5, "cart": 1, "uncart": -1}},
        [
            PURCHASE,
            create_event(20, 2, "toys", 8, "uncart"),
            create_event(20, 1, "books", 8, "uncart"),
        ],
        (1, 30, 1),
    ),
    "repeated refund total": (
        LINES,
        [create_line(10, 1, name, 90) for name in ("toys", "books", "games")]
        + [create_line(20, 1, name, 50, kind="refund") for name in ("books", "games")],
        (1, 40, 1),
    ),
    "line of an earlier order": (
        LINES,
        [create_line(-9, 1, "books"), create_line(9, 1, "toys", 5)],
        (0, 0, 0),
    ),
    "removed line": (
        {"revenue": "", "line_revenue": "price", "remaining": "left"},
        [
            PURCHASE
            | {
                "items": [
                    {"category": "toys", "price": 2, "left": 0},
                    {"category": "books", "price": 3},
                ]
            }
        ],
        (1, 3, 0),
    ),
    "late earlier version": ({}, [PURCHASE, create_event(5, 1, "books", 99)], (1, 30, 1)),
    "partial refund": ({}, [PURCHASE, *[create_event(20, 1, "toys", 8, "refund")] * 2], (1, 22, 0)),
    "refund of one unit": (
        {"quantity": "units"},
        [
            PURCHASE | {"items": [{"category": "toys", "units": 3}]},
            create_event(20, 1, "toys", None, "refund"),
        ],
        (1, 20, 1),
    ),
    "negative refund": ({}, [PURCHASE, create_event(20, 1, "books", -8, "refund")], (1, 22, 1)),
    "refund without amount": (
        {},
        [PURCHASE, create_event(20, 1, "toys", None, "refund")],
        (1, 15, 0),
    ),
    "refund before purchase": (
        {},
        [create_event(20, 1, "toys", 8, "refund"), PURCHASE],
        (1, 22, 0),
    ),
    "edit after a refund": (
        {},
        [PURCHASE, create_event(20, 1, "books", 8, "refund"), create_event(30, 1, "toys", 22)],
        (1, 22, 1),
    ),
    "full refund": ({}, [PURCHASE, create_event(20, 1, "", 1, "refund", None)], (0, 0, 0)),
    "refund of an unknown order": ({}, [create_event(20, 2, "toys", 8, "refund")], (0, 0, 0)),
    "refund without order key": (
        {"order": ""},
        [PURCHASE, create_event(20, 1, "toys", 8, "refund")],
        (1, 22, 0),
    ),
    "event id": ({"order": "", "id": "order"}, [PURCHASE, PURCHASE], (1, 30, 1)),
    "text amount": (
        {"decimal_mark": ","},
        [create_event(1, 1, "toys", "1.200,50 €"), create_event(2, 2, "toys", 0.5)],
        (2, 1201, 1),
    ),
    "repeated total": (
        LINES,
        [create_line(10, 1, "books", 30), create_line(10, 1, "toys", 30)],
        (1, 30, 1),
    ),
    "total on the first row": (
        LINES,
        [create_line(10, 1, "books", 30), create_line(10, 1, "toys", visitor=None)],
        (1, 30, 1),
    ),
    "reused receipt number": (
        LINES,
        [create_line(10, 1, "toys", 3), create_line(10**6, 1, "toys", 4)],
        (2, 7, 1),
    ),
    "line totals": (
        LINES | {"revenue": "", "line_revenue": "total"},
        [
            create_line(10, 1, "books", 5),
            create_line(10, 1, "toys", 5),
            create_line(10, 1, "games", 2),
            create_line(30, 1, "games", -2, kind="refund"),
        ],
        (1, 10, 1),
    ),
    "line totals in a list": (
        {"revenue": "", "line_revenue": "price"},
        [
            PURCHASE
            | {"items": [{"category": "toys", "price": 2}, {"category": "books", "price": "3.5"}]}
        ],
        (1, 5.5, 1),
    ),
    "part of a large quantity": (
        {"weight": "count"},
        [
            PURCHASE | {"items": [{"category": "toys", "count": 30}]},
            create_event(20, 1, "", None, "refund", items=[{"category": "toys", "count": 10}]),
        ],
        (1, 20, 1),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_an_order_counts_in_its_final_state(cli, name):
    settings, events, expected = CASES[name]
    report = run_report(configure(cli, EVENTS | settings), [create_decision(0.5)], events)
    assert get_totals(report) == pytest.approx(expected)


def test_line_values_in_revenue_are_an_error_that_names_line_revenue(cli):
    run_report(configure(cli, EVENTS | LINES), [create_decision(0)], [])
    cli.write_file("orders.jsonl", [create_line(9, 1, "books", 5), create_line(9, 1, "toys", 7)])
    assert "set line_revenue instead" in cli.run_expecting_error("experiment", "report")


def test_database_rows_with_one_order_key_are_one_order(cli):
    def create_change(seconds, operation, before, after):
        rows = (
            row and {"id": row[0], "category": row[1], "price": row[2], "order": 1, "visitor": "v"}
            for row in (before, after)
        )
        source = {"ts_ms": 1_000 * (START_TIME + seconds)}
        return dict(zip(("before", "after"), rows, strict=True), op=operation, source=source)

    rows = [(1, "toys", 5), (2, "books", 7), (3, "games", 9)]
    events = [create_change(10, "c", None, row) for row in rows]
    events += [
        create_change(20, "u", rows[1], (2, "books", 6)),
        create_change(30, "d", rows[2], None),
    ]
    earlier_row = create_change(40, "u", (9, "toys", 1), (9, "books", 1))  # its insertion is lost
    events.append(
        earlier_row | {key: earlier_row[key] | {"order": 2} for key in ("before", "after")}
    )
    configure(cli, {"preset": "debezium", "order": "order", "line_revenue": "price"})
    assert get_totals(run_report(cli, [create_decision(0)], events)) == (1, 11, 1)


@pytest.mark.parametrize("preset", PRESETS)
def test_random_lifecycles_equal_an_independent_join(cli, preset):
    rng = random.Random(preset)

    def create_traits():
        visitor = rng.choice([None, f"v{rng.randrange(60)}"])
        return {"customer": f"c{rng.randrange(40)}", "visitor": visitor, "total": rng.randrange(99)}

    generator = OrderGenerator(preset, rng, create_traits)
    actions = [generator.create_action() for _ in range(600)]
    decisions = []
    for _ in range(250):
        number, customer = rng.randrange(50), rng.choice([None, f"c{rng.randrange(40)}"])
        visitor, arm = f"{'cv'[number % 3 > 0]}{number}", ("basket", "none")[number % 2]
        seconds, category = rng.randrange(50_000, 360_000), f"category {rng.randrange(5)}"
        decisions.append(create_decision(seconds, visitor, arm, category, customer=customer))
    states = [action for action in actions if action.name in ("place", "edit")]
    visitors = {s.order_id: s.traits["visitor"] for s in states if s.traits["visitor"]}
    orders = [
        Order(
            order.time,
            [category for _, category in lines],
            order.traits["total"] * len(lines) / len(order.lines),
            visitors.get(order_id),
            order.traits["customer"],
        )
        for order_id, order in fold_actions(actions).items()
        if (lines := order.list_remaining_lines())
    ]
    configure(cli, {"preset": preset, "revenue": "total", **PRESETS[preset][0]})
    report = run_report(cli, decisions, [action.event for action in actions])
    assert_report_equals_join(report, decisions, orders)


def test_an_order_joins_by_its_visitor_then_by_its_customers_latest_decision(cli):
    decisions = [
        create_decision(0, "phone", customer="ann"),
        create_decision(20, "laptop", "none", customer="ann"),
        create_decision(0, "900"),
    ]
    events = [
        create_event(10, 1, "books", 1, visitor=None, customer="ann"),
        create_event(30, 2, "toys", 10, visitor="unassigned", customer="ann"),
        create_event(40, 3, "books", 100, visitor="phone", customer="ann"),
        create_event(50, 4, "toys", 1_000, visitor=None, customer=900),
        create_event(60, 5, "toys", 10_000, visitor=None),
    ]
    report = run_report(configure(cli), decisions, events)
    assert (get_totals(report), get_totals(report, "none")) == ((3, 1_101, 0.5), (1, 10, None))
    assert report["unjoined_orders"] == 1
    report = cli.run_json("experiment", "report", "--until", START_TIME + 15)
    assert (get_totals(report), report["arms"]["none"]["visitors"]) == ((1, 1, 0), 0)


def test_undone_orders_and_erased_customers_are_omitted(cli):
    decisions = [
        create_decision(0, "kept", customer="bob"),
        create_decision(0, "logged in", customer="ann"),
        create_decision(1, "logged in"),
        create_decision(0, "anonymous"),
        create_decision(0, "ann"),
    ]
    events = [
        create_event(10, 1, "books", 1, visitor="kept", customer="bob", age="old"),
        create_event(11, 2, "toys", 10, visitor="kept", customer="bob", age="test"),
        create_event(12, 3, "toys", 100, visitor="anonymous", customer="ann"),
    ]
    assert get_totals(run_report(configure(cli), decisions, events)) == (3, 111, 0.5)
    cli.consume()
    cli.run_successfully("undo", "age=test", "--apply")
    cli.run_successfully("erase", "customer=ann")
    report = cli.run_json("experiment", "report")
    assert get_totals(report) == (1, 1, 0)
    assert (report["arms"]["basket"]["visitors"], report["arms"]["basket"]["decisions"]) == (1, 1)


def test_learned_files_count_once_and_report_fields_can_be_added_later(cli):
    events = {"order": "order", "time": "time"}
    configure(cli, events, file=None).write_file("decisions.jsonl", [create_decision(0)])
    header, rows = "Order,Time,Customer,Age,Category,Total\n", []
    for order, category in enumerate(["toys", "toys", "books"]):
        rows.append(f"{order},{START_TIME + order + 1},v,,{category},{10**order}\n")
    for name, part in (("first.csv", rows[:2]), ("second.csv", rows[1:])):
        cli.run_successfully("learn", cli.write_file(name, "".join([header, *part])))
    report = cli.run_json("experiment", "report")
    assert (report["measure"], get_totals(report)) == ("orders", (3, None, 1))
    configure(cli, events | {"revenue": "total"}, file=None).run_successfully("check")
    assert get_totals(cli.run_json("experiment", "report")) == (3, 111, 1)
    assert get_totals(cli.run_json("experiment", "report", "second.csv")) == (2, 110, 1)


def test_changed_shares_give_separate_results(cli):
    earlier = {"allocation": "basket=0.9 none=0.1"}
    decisions = [
        create_decision(0, "early", **earlier),
        create_decision(1, "both", **earlier),
        create_decision(100, "both", "none"),
        create_decision(101, "late"),
        create_decision(102, "stale replica", **earlier),
        create_decision(200, "late"),
    ]
    visits = [(10, "early"), (11, "both"), (150, "early"), (151, "both"), (152, "late")]
    events = [create_event(t, t, "toys", 10**n, visitor=v) for n, (t, v) in enumerate(visits)]
    report = run_report(configure(cli), decisions, events)
    (other,) = report["other_results"]
    assert (get_totals(report), report["arms"]["none"]["visitors"]) == ((1, 10_000, 1), 0)
    assert (get_totals(other), other["arms"]["basket"]["share"]) == ((2, 11, 1), 0.9)
    assert "The shares were changed" in report["warnings"][0]


def test_problems_of_the_log_are_counted_and_shown(cli):
    drop = {"drop_id": "a", "time": START_TIME, "experiment": "spring", "dropped": 1_200}
    rotated = json.dumps(create_decision(0, "rotated")).encode()
    cli.write_file("decisions.jsonl.1.gz", gzip.compress(rotated))
    records = [create_decision(1, f"v{number}") for number in range(99)]
    records += [drop, drop, drop | {"drop_id": "b", "dropped": 34}, '{"torn', "", "[1]"]
    records += [create_decision(1, None, None), create_decision(1, "x", experiment="winter")]
    report = run_report(configure(cli), records, [create_event(5, 1, "toys", "?", visitor="v1")])
    assert (report["dropped_decisions"], report["unassigned_decisions"]) == (1_234, 1)
    assert (report["arms"]["basket"]["visitors"], report["sample_ratio_mismatch"]) == (100, True)
    text = " ".join(cli.run_successfully("experiment", "report").out.split())
    for expected in (
        "There is no valid result",
        "basket has 100.0% instead of 50.0%",
        "1,234 decisions were dropped",
        "2 records of the decision log are invalid",
        "1 of 1 orders have no valid revenue",
    ):
        assert expected in text


def test_a_winner_is_the_same_in_json_text_and_html(cli):
    rng, decisions, events = random.Random(0), [], []
    for number in range(4_000):
        arm, visitor = ("basket", "none")[number % 2], f"v{number}"
        decisions.append(create_decision(600 * number, visitor, arm, experiment="<b>"))
        total = rng.uniform(10, 30) * (1.2 if arm == "basket" else 1)
        events.append(create_event(600 * number + 60, number, "toys", total, visitor=visitor))
    configure(cli, experiment={"name": "<b>", "arms": {"basket": 0.5, "none": 0.5}})
    report = run_report(cli, decisions, events, "--report", "page.html")
    comparison = report["arms"]["basket"]["differences"]["revenue_per_visitor"]
    assert comparison["lift_interval"][0] < 0.2 < comparison["lift_interval"][1] < 0.25
    assert (report["winner"], report["warnings"]) == ("basket", [])
    assert report["interim_analyses"][-1]["lifts"] == {"basket": comparison}
    assert report["interim_analyses"][19]["visitors"] == pytest.approx(2_000, abs=1)
    page = (cli.directory / "page.html").read_text()
    text = " ".join(cli.run_successfully("experiment", "report").out.split())
    assert report["conclusion"] in page
    assert report["conclusion"] in text
    assert ("<b>" in page, "<polygon" in page, "days from the start" in page) == (False, True, True)
    error = cli.run_expecting_error("experiment", "report", "--report", "decisions.jsonl")
    assert "own inputs" in error


def test_a_report_needs_its_settings_and_times_but_no_decisions(cli):
    report = configure(cli).run_json("experiment", "report", "--report", "page.html")
    assert "no visitor has been assigned" in report["conclusion"]
    run_report(cli, [create_decision(0)], [PURCHASE])
    configure(cli, EVENTS | {"time": ""})
    assert "Set [events] time" in cli.run_expecting_error("experiment", "report")
    assert "[decisions]" in configure(cli, decisions=None).run_expecting_error(
        "experiment", "report"
    )


def test_line_revenue_counts_once_in_overlapping_files_and_the_log(cli):
    configure(cli, EVENTS | {"lines": "", "revenue": "", "line_revenue": "total"})
    rows = [create_line(10, 1, "toys", 20), create_line(10, 1, "books", 10)]
    corrected = [rows[0] | {"total": 25}, rows[1], create_line(50, 2, "toys", 100)]
    for name, events in (("first.jsonl", rows), ("second.jsonl", corrected)):
        cli.run_successfully("learn", cli.write_file(name, events))
    assert get_totals(run_report(cli, [create_decision(0)], corrected)) == (2, 135, 1)


def test_a_product_that_the_catalogue_lacks_is_a_sale(cli):
    configure(
        cli, lookups=[{"file": cli.write_file("skus.csv", "sku,category\n1,toys\n"), "key": "sku"}]
    )
    events = [
        PURCHASE | {"items": [{"sku": 2}]},
        create_event(10, 2, "", 20, items=[{"sku": 1}, {"sku": 3}]),
        create_event(20, 2, "", 5, "refund", items=[{"sku": 1}]),
    ]
    assert get_totals(run_report(cli, [create_decision(0)], events)) == (2, 45, 0)


def test_a_result_continues_after_a_change_of_shares_is_reverted(cli):
    stray = create_decision(5, "tester", allocation="basket=0.9 none=0.1")
    decisions = [
        create_decision(0, "first"),
        stray,
        create_decision(6, "tester"),
        create_decision(7),
    ]
    report = run_report(configure(cli), decisions, [PURCHASE])
    assert (report["arms"]["basket"]["visitors"], get_totals(report)) == (2, (1, 30, 0.5))


@pytest.mark.parametrize(
    ("decision", "event", "warning"),
    [
        ({}, {"visitor": "other"}, "Set [events] visitor"),
        ({}, {"time": START_TIME - 3_600}, "[model] timezone"),
        ({}, {"total": {"amount": 30}}, "so orders decide the winner"),
        ({"without_model": True}, {}, "1 decisions were made by value alone"),
        ({"experiment": "winter"}, {}, "these experiments: winter"),
    ],
)
def test_a_misconfiguration_gives_a_warning(cli, decision, event, warning):
    report = run_report(configure(cli), [create_decision(0, **decision)], [PURCHASE | event])
    assert [warning in text for text in report["warnings"]] == [True]


def test_check_finds_what_a_report_would_lack(cli):
    experiment = {"name": "spring", "arms": {"basket": 0.5, "none": 0.5}, "end": "2020-01-01"}
    configure(cli, EVENTS | {"revenue": "totl"}, experiment=experiment)
    cli.write_file("orders.jsonl", [PURCHASE])
    cli.write_file("promotions.csv", "category,last day\ntoys,2020-01-01\n")
    notes = " ".join(cli.run_json("check")["notes"])
    for expected in (
        "spring has ended",
        "1 of 1 sampled orders have no valid revenue",
        "'last day'",
    ):
        assert expected in notes
    assert "no valid visitor" not in notes
