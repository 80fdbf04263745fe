"""Each order counts once, in its latest state, through restarts, undos and other repairs."""

import random
from itertools import starmap

import pytest

from streamnb import Learner
from tests.lifecycles import PRESETS, OrderGenerator, count_order_lines, fold_actions
from tests.order_counts import Order, assert_order_counts
from tests.simulation import skip_fitting

FACTORS = [(), ("age",), ("customer",), ("age", "customer")]
HALF_LIFE_SECONDS = 86_400


def normalize_counts(counts, total):
    return {cell: count / total for cell, count in counts.items() if count > 1e-9 * total}


class LifecycleRun:
    def __init__(self, cli, preset, seed):
        self.cli, self.rng = cli, random.Random(f"{preset} {seed}")
        self.half_life, self.has_catalogue = HALF_LIFE_SECONDS * (seed % 2) or None, seed % 4 < 3
        self.generator = OrderGenerator(preset, self.rng, self.create_traits, self.has_catalogue)
        self.actions, self.offset = [], 0  # the actions that count, with their offsets
        self.customers, self.undone_ids, self.erased_customers = {}, set(), set()
        model = {"target": "category", "traits": ["age", "customer"], "factors": [FACTORS[-1]]}
        model["customer"] = "customer"
        cli.configure(
            model=model | ({"half_life": self.half_life} if self.half_life else {}),
            events={"preset": preset} | PRESETS[preset][0],
            file={"path": "log.jsonl"},
            lookups=[{"file": "products.csv", "key": "product_id"}] * self.has_catalogue or None,
        )
        self.write_catalogue()

    def create_traits(self):
        return {
            "age": self.rng.choice(["young", "old", None]),
            "customer": f"c{self.rng.randrange(9)}",
        }

    def write_catalogue(self):
        rows = "".join(f"{product},{name}\n" for product, name in self.generator.catalogue.items())
        self.cli.write_file("products.csv", f"product_id,category\n{rows}")

    def consume_actions(self):
        """Each run of the command is a restart."""
        actions = [self.generator.create_action() for _ in range(self.rng.randint(5, 40))]
        self.actions += enumerate(actions, self.offset)
        self.offset += len(actions)
        self.customers |= {action.order_id: action.traits["customer"] for action in actions}
        self.cli.write_file("log.jsonl", [action.event for action in actions], "a")
        self.cli.consume()

    def change_catalogue(self):
        if self.has_catalogue:
            catalogue = self.generator.catalogue
            catalogue[self.rng.choice(list(catalogue))] = f"category {self.rng.randrange(7)}"
            del catalogue[self.rng.choice(list(catalogue))]
            self.write_catalogue()
            self.cli.consume()

    def undo_customer(self):
        customer = self.rng.choice(self.actions)[1].traits["customer"]
        if customer not in self.erased_customers and self.cli.get_counts("customer").keys() & {
            (customer, f"category {index}") for index in range(7)
        }:
            self.cli.run_successfully("undo", f"customer={customer}", "--apply")
            self.undone_ids |= {key for key, value in self.customers.items() if value == customer}

    def undo_last_events(self):
        start = self.offset - self.rng.randint(1, 5)
        self.cli.run_successfully(
            "undo", "--offsets", f"log.jsonl={start}..{self.offset}", "--apply"
        )
        self.actions = [(offset, action) for offset, action in self.actions if offset < start]
        self.generator.redeliverable = [a for _, a in self.actions if a.name != "redeliver"]

    def erase_customer(self):
        self.erased_customers.add(customer := self.create_traits()["customer"])
        self.cli.run_successfully("erase", f"customer={customer}")

    def rotate_log(self):
        """The records before it can no longer be undone or verified."""
        (self.cli.directory / "log.jsonl").rename(self.cli.directory / f"log.jsonl.{self.offset}")
        self.cli.write_file("log.jsonl", [{"rotated_at": self.offset, "op": "", "kind": ""}])
        self.cli.consume("--accept-gap", "--skip-bad-events")

    def check_counts(self):
        states = fold_actions(action for _, action in self.actions)
        orders = [order for order_id, order in states.items() if order_id not in self.undone_ids]
        for order in orders:
            if order.traits.get("customer") in self.erased_customers:
                order.traits = order.traits | {"customer": None}
        learner = Learner.load(self.cli.directory / "snapshots")
        assert learner.observations == sum(count_order_lines(orders).values())
        whole_orders = [
            Order(order.traits, {name for _, name in order.list_remaining_lines()}, order.time)
            for order in orders
        ]
        assert_order_counts(learner, whole_orders)
        actual = [learner.factor(*traits).counts() for traits in FACTORS]
        expected = [
            count_order_lines(orders, *traits, half_life=self.half_life) for traits in FACTORS
        ]
        if self.half_life:  # decayed counts have one common scale
            actual, expected = (
                [normalize_counts(counts, sum(factors[0].values())) for counts in factors]
                for factors in (actual, expected)
            )
        assert actual == [pytest.approx(counts, rel=1e-6) for counts in expected]


def run_lifecycles(cli, preset, seed, step_count=8):
    run = LifecycleRun(cli, preset, seed)
    repairs = [run.change_catalogue, run.undo_customer, run.undo_last_events, run.erase_customer]
    with skip_fitting():
        for _ in range(step_count):
            run.consume_actions()
            run.check_counts()
            run.rng.choice(repairs)()
            run.check_counts()
        assert cli.run_json("snapshots", "verify")["records_recomputed"] == run.offset


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("preset", PRESETS)
def test_counts_equal_the_latest_state_of_each_order(cli, preset, seed):
    run_lifecycles(cli, preset, seed)


@pytest.mark.parametrize("preset", PRESETS)
def test_orders_continue_through_rotations_of_the_log(cli, preset):
    run = LifecycleRun(cli, preset, seed=1)
    with skip_fitting():
        for _ in range(5):
            run.consume_actions()
            run.rotate_log()
            run.check_counts()
        run.consume_actions()
        assert cli.run_json("snapshots", "verify")["records_recomputed"] > 0


@pytest.mark.parametrize(
    ("undone_day", "expected"), [(6, {"books"}), (2, {"toys", "books", "games"})]
)
def test_an_undo_reverts_a_truncate_only_if_it_selects_its_time(cli, undone_day, expected):
    def create_change(day, category):
        row = {"op": "c", "after": {"id": day, "category": category}} if category else {"op": "t"}
        return row | {"source": {"ts_ms": f"2026-01-0{day} 12:00"}}

    changes = starmap(create_change, [(1, "toys"), (2, None), (3, "books"), (6, "games")])
    log = {"path": cli.write_file("events.jsonl", list(changes))}
    cli.configure(model={"target": "category"}, events={"preset": "debezium"}, file=log)
    cli.consume()
    period = "--from", f"2026-01-0{undone_day} 00:00", "--until", f"2026-01-0{undone_day} 23:00"
    cli.run_successfully("undo", *period, "--apply")
    assert {category for (category,) in cli.get_counts()} == expected
