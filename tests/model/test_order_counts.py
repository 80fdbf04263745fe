"""Order counts equal a count over the final orders, and obey the rules of a shard."""

import random
from collections import defaultdict

import pytest

from streamnb import Learner, limits
from streamnb.state.orders import co_purchases
from streamnb.state.orders.component import OrderCounts
from streamnb.state.orders.estimate import estimate_order_counts
from streamnb.state.sample import OrderSample
from streamnb.storage.backends import open_store
from streamnb.storage.compare import find_first_difference
from streamnb.storage.erasure import erase_values
from streamnb.storage.repository import SnapshotRepository
from tests.lifecycles import PRESETS, START_TIME, OrderGenerator, fold_actions
from tests.order_counts import (
    ALL_ORDERS,
    DAY_SECONDS,
    Order,
    assert_order_counts,
    count_orders,
    get_model,
    read_order_counts,
    read_pairs,
)

ROW_SETTINGS = {"order": "order", "time": "time", "weight": "units"}


def create_learner(**events):
    traits = ["age", "customer"]
    return Learner("category", traits, factors=[traits], customer="customer", **events)


def create_traits(rng):
    return {"age": rng.choice(["young", "old", None]), "customer": f"c{rng.randrange(6)}"}


def learn_in_chunks(events, rng, settings):
    learner, start = create_learner(**settings), 0
    while start < len(events):
        learner.observe_many(events[start : (start := start + rng.choice([1, 2, 7, 50]))])
    return learner


def get_shard(learner):
    with get_model(learner).read() as view:
        (shard,) = view.shards.values()
    return shard


def assert_exact(events, orders, rng, settings):
    """Also checks that the shard does not depend on the chunks."""
    (whole := create_learner(**settings)).observe_many(events)
    assert_order_counts(whole, orders)
    expected, actual = (
        get_shard(each).serialize() for each in (whole, learn_in_chunks(events, rng, settings))
    )
    actual.source_id = expected.source_id
    assert find_first_difference(actual, expected) is None
    return whole


def generate_rows(rng, order_count=80, seconds_per_row=0):
    """Return rows of one line, in which orders are interleaved and refunded, and the orders."""
    rows, orders = [], []
    for number in range(order_count):
        traits, time = create_traits(rng), START_TIME + 3_000 * number
        lines = [
            (rng.choice("abcdefg"), rng.choice([0.3, 1, 1, 4])) for _ in range(rng.randint(1, 7))
        ]
        position, is_adjacent = number, rng.random() < 0.6
        refunded = [line for line in lines[1:] if rng.random() < 0.2]
        for index, (category, units) in enumerate(lines + [(c, -units) for c, units in refunded]):
            position += 1e-3 if is_adjacent else 2 * rng.random()
            row = {"order": number, "category": category, "units": units, **traits}
            rows.append((position, row | {"time": time + index * seconds_per_row}))
        remaining = defaultdict(float)
        for category, units in lines + [(c, -units) for c, units in refunded]:
            remaining[category] += units
        orders.append(
            Order(traits, {name for name, units in remaining.items() if units > 1e-9}, time)
        )
    return [row for _, row in sorted(rows, key=lambda item: item[0])], orders


def test_a_category_counts_once_in_an_order_whatever_its_lines_and_weights():
    learner = Learner("category", lines="items", weight="units")
    learner.observe(
        {"items": [{"category": "a", "units": 3}, {"category": "a"}, {"category": "b"}]}
    )
    learner.observe({"items": [{"category": "a", "units": 0.5}]})
    assert read_order_counts(get_model(learner)) == {(ALL_ORDERS,): 2, ("a",): 2, ("b",): 1}
    assert learner.factor().counts() == {("a",): 4.5, ("b",): 1}


def test_orders_of_one_line_need_no_further_cells():
    learner = Learner("category", ["age"])
    learner.observe_many({"age": row % 3, "category": row % 5} for row in range(100))
    assert [table.cell_count for table in get_shard(learner).list_tables()] == [5 + 15, 0, 0, 0]
    assert read_order_counts(get_model(learner))[ALL_ORDERS,] == 100


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("preset", PRESETS)
def test_counts_follow_edits_refunds_and_redeliveries(preset, seed):
    rng = random.Random(seed)
    generator = OrderGenerator(preset, rng, lambda: create_traits(rng))
    actions = [generator.create_action() for _ in range(300)]
    orders = [
        Order(state.traits, {category for _, category in state.list_remaining_lines()}, state.time)
        for state in fold_actions(actions).values()
    ]
    settings = {"preset": preset} | PRESETS[preset][0]
    assert_exact([action.event for action in actions], orders, rng, settings)


@pytest.mark.parametrize("seconds_per_row", [0, 20])
@pytest.mark.parametrize("seed", range(4))
def test_the_rows_of_an_order_count_as_one_order_wherever_they_are(seed, seconds_per_row):
    rows, orders = generate_rows(rng := random.Random(seed), seconds_per_row=seconds_per_row)
    if seconds_per_row:  # a refund of a category takes its first row first, which moves the time
        rows = [row for row in rows if row["units"] > 0]
        for row in rows:
            orders[row["order"]].categories.add(row["category"])
    assert_exact(rows, orders, rng, ROW_SETTINGS)
    rng.shuffle(rows)
    assert_exact(rows, orders, rng, ROW_SETTINGS)


def test_rows_of_one_key_a_day_apart_are_separate_orders():
    days_and_categories = [(0, "a"), (0, "b"), (3, "a"), (3, "c"), (0.5, "c")]
    traits = {"age": "old", "customer": "c1"}
    rows = [
        {"order": 1, "time": START_TIME + day * DAY_SECONDS, "category": category, **traits}
        for day, category in days_and_categories
    ]
    orders = [
        Order(traits, {"a", "b", "c"}, START_TIME),
        Order(traits, {"a", "c"}, START_TIME + 3 * DAY_SECONDS),
    ]
    assert_exact(rows, orders, random.Random(0), ROW_SETTINGS)


@pytest.mark.parametrize("seed", range(4))
def test_database_rows_form_orders_through_updates_moves_and_deletes(seed, tmp_path):
    rng, rows, events = random.Random(seed), {}, []
    traits = [create_traits(rng) for _ in range(25)]
    for number in range(400):
        order = rng.randrange(len(traits))
        after = {"id": number, "order_id": order, "category": rng.choice("abcde"), **traits[order]}
        operation, before = rng.choice("cccudr") if rows else "c", None
        if operation != "c":
            before = rows.pop(rng.choice(list(rows)))
            after = {"u": after | {"id": before["id"]}, "d": None, "r": before}[operation]
        rows |= {after["id"]: after} if after else {}
        source = {"ts_ms": START_TIME * 1_000}
        events.append({"op": operation, "before": before, "after": after, "source": source})
    orders = [
        Order(
            values,
            {row["category"] for row in rows.values() if row["order_id"] == order},
            START_TIME,
        )
        for order, values in enumerate(traits)
    ]
    settings = {"preset": "debezium", "order": "order_id"}
    assert_exact(events, orders, rng, settings)
    (first := create_learner(**settings)).observe_many(events[:200])
    first.save(tmp_path)
    (second := Learner.load(tmp_path)).observe_many(events[200:])
    assert_order_counts(second, orders)


def test_an_order_does_not_keep_the_traits_of_a_deleted_row():
    rows = [
        {"id": number, "order_id": 1, "category": category, "age": "old", "customer": customer}
        for number, (customer, category) in enumerate([("ann", "a"), ("bob", "b")])
    ]
    events = [*({"op": "c", "after": row} for row in rows), {"op": "d", "before": rows[1]}]
    events = [event | {"ts_ms": START_TIME * 1_000} for event in events]
    orders = [Order({"age": "old", "customer": "ann"}, {"a"}, START_TIME)]
    assert_exact(events, orders, random.Random(0), {"preset": "debezium", "order": "order_id"})


def test_a_refund_without_an_order_key_subtracts_its_categories_and_no_order():
    learner = create_learner(lines="items", type="kind", types={"buy": 1, "refund": -1})
    traits = {"age": "old", "customer": "c1"}
    for kind, names in (("buy", "aab"), ("buy", "bc"), ("refund", "aab")):
        learner.observe({"kind": kind, "items": [{"category": name} for name in names], **traits})
    assert read_order_counts(get_model(learner)) == {(ALL_ORDERS,): 2, ("b",): 1, ("c",): 1}


def test_counts_merge_continue_after_a_load_and_survive_an_export(tmp_path):
    rows, orders = generate_rows(random.Random(0))
    even, odd, first = (create_learner(**ROW_SETTINGS) for _ in range(3))
    even.observe_many([row for row in rows if row["order"] % 2 == 0])
    odd.observe_many([row for row in rows if row["order"] % 2])
    assert_order_counts(even + odd, orders)
    first.observe_many(rows[:101])
    first.save(tmp_path / "store")
    (second := Learner.load(tmp_path / "store")).observe_many(rows[101:])
    assert_order_counts(second, orders)
    second.export(tmp_path / "export")
    assert_order_counts(exported := Learner.load(tmp_path / "export"), orders)
    with get_model(exported).read() as view:
        assert not any(len(c.open_basket.categories) for c in view.list_components(OrderCounts))


def test_an_erased_customer_has_no_order_counts_and_no_audience(tmp_path):
    rows, orders = generate_rows(random.Random(0))
    (learner := create_learner(**ROW_SETTINGS)).observe_many(rows)
    learner.save(tmp_path)
    erase_values(SnapshotRepository(open_store(tmp_path)), {"customer": ["c3"]})
    for order in (order for order in orders if order.traits["customer"] == "c3"):
        order.traits["customer"] = None
    assert_order_counts(loaded := Learner.load(tmp_path), orders)
    assert sorted(row.customer for row in loaded.rank_customers("a")) == [
        "c0",
        "c1",
        "c2",
        "c4",
        "c5",
    ]


def test_a_large_order_has_a_bounded_symmetric_set_of_pairs_in_any_line_order():
    names, results = [f"k{number}" for number in range(500)], []
    for ordered_names in (names, names[::-1]):
        learner = Learner("category", lines="items")
        learner.observe({"items": [{"category": name} for name in ordered_names]})
        results.append(read_pairs(get_model(learner)))
    pairs = {pair for pair in results[0] if ALL_ORDERS not in pair}
    assert results[0] == results[1]
    assert len(pairs) == 500 * limits.CO_PURCHASE_PARTNERS
    assert pairs == {(second, first) for first, second in pairs}


def test_a_full_pair_table_keeps_its_strong_pairs_whatever_the_chunks(monkeypatch):
    monkeypatch.setattr(limits, "CO_PURCHASE_CELLS", 2_000)
    monkeypatch.setattr(co_purchases, "_CHECK_INTERVAL_CELLS", 256)
    rng, events = random.Random(0), []
    for number in range(2_000):
        names = rng.sample(range(300), 4) if number % 10 else ["bread", "butter"]
        items = [{"category": name} for name in names]
        events.append({"items": items, "time": START_TIME + 600 * number})
    settings = {"lines": "items", "time": "time"}
    (whole := create_learner(**settings)).observe_many(events)
    pairs = read_pairs(get_model(whole))
    assert 1_000 < len(pairs) < 2_000 + 256 + 16
    assert pairs["bread", "butter"] == pytest.approx(200 / 2**0.5, rel=1e-4)
    assert read_pairs(get_model(learn_in_chunks(events, rng, settings))) == pairs


@pytest.mark.parametrize("sampled_count", [0, 100, 2_000])
def test_estimated_counts_are_exact_for_the_sample_and_close_for_earlier_orders(sampled_count):
    rng = random.Random(0)
    baskets = [(create_traits(rng), rng.choices("abcdefghijklmnopqrst", k=4)) for _ in range(2_000)]
    learner = create_learner(lines="items", time="time")
    learner.observe_many(
        traits | {"items": [{"category": name} for name in names], "time": START_TIME + number}
        for number, (traits, names) in enumerate(baskets)
    )
    shard = get_shard(learner)
    sample = shard.get_component(OrderSample).get_orders().slice(2_000 - sampled_count, 2_000)
    with (model := get_model(learner)).apply():
        shard._components[OrderCounts] = estimate_order_counts(
            shard.list_tables()[0], sample, shard.tallies
        )
    expected = count_orders([Order(traits, set(names)) for traits, names in baskets], "age")
    actual = read_order_counts(model, "age")
    assert actual == pytest.approx(expected, rel=1e-9 if sampled_count == 2_000 else 0.2)
    assert actual["old", ALL_ORDERS] == pytest.approx(expected["old", ALL_ORDERS])
