"""The order ledger, through the Python API. Each expected value is a hand calculation."""

import random

import pytest

from streamnb import Learner
from streamnb.errors import ConflictError
from streamnb.parsing.records import ByteSpans, RecordBatch
from streamnb.state.ledger.component import OrderLedger
from streamnb.storage.compare import find_first_difference
from tests.lifecycles import CUSTOM_SETTINGS, PRESETS, START_TIME, OrderGenerator
from tests.support import get_only_shard, get_probabilities

DAY_SECONDS = 86_400
ROW_SETTINGS = {"order": "order", "time": "time", "weight": "units"}


def create_event(kind, order, *categories, day=0, **fields):
    items = [item if isinstance(item, dict) else {"category": item} for item in categories]
    time = START_TIME + day * DAY_SECONDS
    return {"kind": kind, "order": order, "time": time, "items": items, **fields}


def create_row(order, category, day=0, **fields):
    return {"order": order, "category": category, "time": START_TIME + day * DAY_SECONDS, **fields}


def create_change(op, before, after, day):
    before, after = (row and {"id": row[0], "category": row[1]} for row in (before, after))
    source = {"ts_ms": (START_TIME + day * DAY_SECONDS) * 1_000}
    return {"op": op, "before": before, "after": after, "source": source}


def learn(events, settings=CUSTOM_SETTINGS, **more_settings):
    learner = Learner("category", ["age"], **settings | more_settings)
    assert learner.observe_many(events) == []
    return learner


def get_counts(learner):
    return {category: count for (category,), count in learner.factor().counts().items()}


def test_a_refund_reverses_the_traits_and_the_decayed_weight_of_its_purchase():
    events = [create_event("purchase", day, "a", day=day, age="old") for day in range(4)]
    events += [create_event("purchase", 9, "b", day=3), create_event("refund", 0, "a", day=3)]
    learner = learn(events, half_life="1d", time_traits=["weekday"])
    # The weights of days 1 to 3 remain: 2 + 4 + 8, against 8.
    assert get_probabilities(learner.score(scorer="popularity")) == pytest.approx(
        {"a": 14 / 22, "b": 8 / 22}
    )
    assert sum(learner.factor("age").counts().values()) == pytest.approx(get_counts(learner)["a"])
    assert len(learner.factor("weekday").counts()) == 4


@pytest.mark.parametrize("reverse", [False, True])
def test_the_order_of_arrival_of_a_lifecycle_does_not_matter(reverse):
    events = [
        create_event("purchase", 1, "a", "b", "b"),
        create_event("purchase", 1, "b", "b", "c", day=1),
        create_event("refund", 1, "b", day=2),
        create_event("purchase", 2, "d"),
        create_event("refund", 2, day=1),
    ]
    learner = learn(events[::-1] if reverse else events)
    assert get_counts(learner) == {"b": 1, "c": 1}
    tallies = learner.tallies
    assert (tallies.lines, tallies.orders, tallies.refunds) == (2, 2, 2)
    assert (tallies.unmatched_refunds, tallies.refunds_not_applied) == (0, 0)


def test_a_refund_takes_no_more_than_its_order_has():
    events = [create_event("purchase", order, "a", "b") for order in (1, 2)]
    events += [create_event("refund", 1, "a", "a", "c"), create_event("refund", 1, "a", day=1)]
    learner = learn([create_event("purchase", 3, "c"), *events])
    assert (get_counts(learner), learner.tallies.unmatched_refunds) == ({"a": 1, "b": 2, "c": 1}, 1)


def test_an_unmatched_refund_subtracts_what_it_names_and_is_counted():
    learner = learn([create_event("purchase", 1, "a", "a"), create_event("refund", 7, "a")])
    assert (get_counts(learner), learner.tallies.unmatched_refunds) == ({"a": 1}, 1)


def test_a_redelivered_refund_counts_once_and_a_repeated_purchase_does_not_revert_it():
    purchase, refund = (
        create_event("purchase", 1, "a", "a", "a"),
        create_event("refund", 1, "a", day=1),
    )
    learner = learn([purchase, refund, refund, purchase | {"time": START_TIME + 2 * DAY_SECONDS}])
    assert (get_counts(learner), learner.tallies.duplicates) == ({"a": 2}, 2)


def test_a_refund_needs_only_the_product_id():
    lines = [{"product_id": 1, "category": "a"}, {"product_id": 2, "category": "b"}]
    events = [create_event("purchase", 1, *lines), create_event("refund", 1, {"product_id": "2"})]
    assert get_counts(learn(events)) == {"a": 1}


@pytest.mark.parametrize(
    ("refunded", "expected", "line_count"), [(80, 10, 1), (96, 4, 1), (100, 0, 0)]
)
def test_a_partial_refund_of_a_capped_line_leaves_the_capped_remainder(
    refunded, expected, line_count
):
    events = [
        create_event(kind, 1, {"category": "a", "units": units})
        for kind, units in (("purchase", 100), ("refund", refunded))
    ]
    learner = learn(events, weight="units")
    assert (get_counts(learner).get("a", 0), learner.observations) == (expected, line_count)


def test_a_capped_weight_is_tallied_and_logged(caplog):
    learner = learn([create_row(1, "a", units=250.5), create_row(2, "a", units=3)], ROW_SETTINGS)
    assert (get_counts(learner), learner.tallies.capped_lines) == ({"a": 13}, 1)
    assert "units exceeds max_weight" in caplog.text


@pytest.mark.parametrize(
    "marker", [None, "", "(not set)", "null", "NULL", "undefined", "N/A", "#N/A", "NaN"]
)
def test_a_null_marker_is_no_identity(marker):
    assert get_counts(learn([create_event("purchase", marker, "a")] * 3)) == {"a": 3}


def test_with_restates_false_each_event_adds_its_lines():
    events = [create_event("purchase", 1, "a"), create_event("purchase", 1, "b")]
    assert get_counts(learn(events)) == {"b": 1}
    learner = learn(events, restates=False)
    assert (get_counts(learner), learner.tallies.orders) == ({"a": 1, "b": 1}, 1)


def test_an_event_of_a_lesser_type_does_not_replace_the_purchase():
    events = [create_event("purchase", 1, "a"), create_event("cart", 1, "b", day=1)]
    assert get_counts(learn(events, types={"purchase": 1, "cart": 0.5})) == {"a": 1, "b": 0.5}


def test_an_order_key_may_combine_fields():
    events = [
        create_event("purchase", 1, "a", store=store) for store in ("north", "south", "north")
    ]
    assert get_counts(learn(events, order="store + order")) == {"a": 2}


@pytest.mark.parametrize("seed", range(5))
def test_the_rows_of_an_order_share_traits_in_any_sequence(seed):
    rows = [create_row(1, "a", age="old"), create_row(1, "b"), create_row(1, "a", units=-1)]
    rows += [create_row(1, "a"), create_row(2, "a", age="young"), create_row(2, "a")]
    random.Random(seed).shuffle(rows)
    learner = learn(rows, ROW_SETTINGS)
    assert learner.factor("age").counts() == {("old", "a"): 1, ("old", "b"): 1, ("young", "a"): 2}
    assert learner.tallies.orders == 2


def test_a_row_that_returns_another_purchase_subtracts_what_it_names():
    rows = [create_row(1, "a", units=3), create_row(2, "b"), create_row(2, "a", units=-1)]
    assert get_counts(learn(rows, ROW_SETTINGS)) == {"a": 2, "b": 1}


def test_a_key_that_is_reused_much_later_is_another_order():
    rows = [create_row(1, "a", age="old"), create_row(2, "a"), create_row(1, "b", day=30)]
    learner = learn(rows, ROW_SETTINGS)
    assert (learner.factor("age").counts(), learner.tallies.orders) == ({("old", "a"): 1}, 3)


def test_a_cancellation_that_precedes_its_order_takes_nothing_from_another():
    order = {"created_at": "2026-03-01", "line_items": [{"category": "a"}]}
    cancellation = order | {"id": 2, "cancel_reason": "customer", "cancelled_at": "2026-03-02"}
    learner = learn([order | {"id": 1}, cancellation, order | {"id": 2}], {"preset": "shopify"})
    assert (get_counts(learner), learner.tallies.unmatched_refunds) == ({"a": 1}, 0)


def test_beyond_the_window_a_changelog_keeps_only_keys_and_times():
    changes = [create_change("c", None, (row, "old"), 0) for row in (1, 2)]
    changes += [create_change("c", None, (row, "new"), row / 2) for row in range(3, 600)]
    learner = learn(changes, {"preset": "debezium"}, half_life="100d")
    before, ledger = get_counts(learner), get_only_shard(learner).serialize().fields["ledger"]
    assert len(ledger["keys"]) == 599
    assert 240 <= len(ledger["lines"]) <= 240 + 128  # 120 days, and the clock lags by two blocks
    learner.observe_many(
        [create_change("r", None, (1, "old"), 299), create_change("d", (2, "old"), None, 299)]
    )
    assert get_counts(learner) == pytest.approx(before | {"old": before["old"] / 2})


def test_beyond_the_window_other_orders_are_forgotten_and_wrong_timestamps_expire_nothing():
    days = [9_000 if 100 <= order < 110 else order / 10 for order in range(500)]
    events = [create_event("purchase", order, "a", day=day) for order, day in enumerate(days)]
    counts = [
        len(
            get_only_shard(learn(events, ledger_window=window))
            .get_component(OrderLedger)
            .list_keys()
        )
        for window in ("120d", "10d")
    ]
    assert counts[0] == 500
    assert 110 <= counts[1] <= 110 + 128


def test_a_refund_reverses_the_effective_time_of_an_order_with_a_wrong_timestamp():
    events = [create_event("purchase", order, "a", day=order / 10) for order in range(60)]
    events[20:20] = [create_event("purchase", "wrong", "a", "b", day=5_000)]
    learner = learn(events[:21], half_life="2d")  # it is pending when the chunk ends
    learner.observe_many([*events[21:], create_event("refund", "wrong", day=6)])
    expected = learn(events[:20] + events[21:], half_life="2d")
    assert get_counts(learner) == pytest.approx(get_counts(expected))


def test_the_record_key_identifies_a_database_row():
    learner = Learner("category", preset="debezium")
    events = [{"op": "c", "after": {"category": "a"}}] * 3 + [{"op": "d", "before": None}]
    records = RecordBatch.from_events(
        events, learner._source._get_offset(learner._source.source_id)
    )
    records.keys = ByteSpans.from_values([b'{"line": %d}' % number for number in (1, 2, 1, 2)])
    learner._source._pipeline.ingest(learner._source.source_id, records)
    assert (get_counts(learner), learner.tallies.duplicates) == ({"a": 1}, 1)


def test_a_loaded_learner_continues_its_orders(tmp_path):
    learn([create_event("purchase", order, "a", "b", age="old") for order in (1, 2, 3)]).save(
        tmp_path
    )
    learner = Learner.load(tmp_path)
    learner.observe_many([create_event("purchase", 1, "c", day=1), create_event("refund", 2, "a")])
    learner.save(tmp_path)
    learner = Learner.load(tmp_path)
    learner.observe_many(
        [create_event("refund", 2, day=2), create_event("purchase", 1, "c", day=1)]
    )
    assert get_counts(learner) == {"a": 1, "b": 1, "c": 1}
    assert learner.factor("age").counts() == {("old", "a"): 1, ("old", "b"): 1}


def test_an_export_has_no_ledger_and_a_stream_without_keys_has_none_either(tmp_path):
    learn([create_event("purchase", 1, "a")]).export(tmp_path / "model")
    for learner in (Learner.load(tmp_path / "model"), learn([{"category": "a"}], {})):
        assert get_only_shard(learner).serialize().fields["ledger"] is None


def test_learners_with_the_same_order_cannot_be_added():
    learners = [learn([create_event("purchase", order, "a")]) for order in (1, 2, 1)]
    assert (learners[0] + learners[1]).observations == 2
    with pytest.raises(ConflictError, match="1 of the same orders"):
        learners[0] + learners[2]


def create_random_rows(rng):
    for index in range(3_000):
        day = index / 50 + rng.choice([0] * 20 + [-3, 900])
        row = create_row(rng.randrange(index // 4, index // 4 + 3), rng.choice("abc"), day)
        yield row | {"age": rng.choice(["old", None]), "units": rng.choice([1, 1, 1, 2, -1])}


@pytest.mark.parametrize("preset", [*PRESETS, "rows", "rows with ids"])
def test_a_shard_does_not_depend_on_chunks_or_on_compaction(preset, monkeypatch):
    rng = random.Random(preset)
    if preset in PRESETS:
        generator = OrderGenerator(preset, rng, lambda: {"age": rng.choice(["old", None])})
        steps = [rng.choice([3_000] * 400 + [40 * DAY_SECONDS]) for _ in range(3_000)]
        events = [generator.create_action(seconds).event for seconds in steps]
        settings = {"preset": preset} | PRESETS[preset][0]
    else:
        events = list(create_random_rows(rng))
        settings = ROW_SETTINGS | ({"id": "order"} if "ids" in preset else {})
    settings |= {"half_life": "5d", "ledger_window": "1d"}
    expected, chunked = get_only_shard(learn(events, settings)).serialize(), learn([], settings)
    monkeypatch.setattr(
        "streamnb.state.ledger.component.has_garbage", lambda *_: rng.random() < 0.3
    )
    while events:
        chunked.observe_many(events[: (size := rng.randint(1, 30))])
        del events[:size]
    actual = get_only_shard(chunked).serialize()
    actual.source_id = expected.source_id
    assert find_first_difference(expected, actual) is None


def create_shopify_order(day, *lines, **fields):
    items = [{"category": category, "current_quantity": count} for category, count in lines]
    times = {"created_at": START_TIME, "updated_at": START_TIME + day * DAY_SECONDS}
    return {"id": 1, "line_items": items, **times, **fields}


def test_a_line_that_a_shopify_edit_removed_is_reversed_and_not_reported_as_skipped():
    learner = learn([create_shopify_order(0, ("toys", 1), ("books", 3))], {"preset": "shopify"})
    learner.observe(create_shopify_order(1, ("toys", 0), ("books", 2)))
    assert (get_counts(learner), learner.tallies.skipped_lines) == ({"books": 1}, 0)
    learner.observe(create_shopify_order(2, ("toys", 0), ("books", 0)))
    assert (learner.observations, learner.tallies.refused) == (0, 0)


@pytest.mark.parametrize(("purchase_day", "cancellation_day"), [(4_000, 1), (0, -9_000)])
def test_a_wrong_timestamp_does_not_outrank_a_cancellation(purchase_day, cancellation_day):
    purchase = create_shopify_order(purchase_day, ("toys", 1))
    cancellation = create_shopify_order(cancellation_day, ("toys", 0), cancel_reason="fraud")
    other = create_shopify_order(0, ("books", 1), id=2)
    learner = learn([other, purchase, cancellation, purchase], {"preset": "shopify"})
    assert get_counts(learner) == {"books": 1}


def test_a_null_marker_is_no_product():
    toys, books = ({"product_id": "(not set)", "category": name} for name in ("toys", "books"))
    events = [create_event("purchase", 1, toys, books), create_event("refund", 1, books)]
    assert get_counts(learn(events)) == {"toys": 1}


def test_an_unchanged_order_with_a_corrected_timestamp_outranks_an_earlier_state():
    versions = [(4_000, "toys"), (2, "toys"), (1, "books")]
    events = [create_event("purchase", 1, category, day=day) for day, category in versions]
    assert get_counts(learn(events)) == {"toys": 1}
