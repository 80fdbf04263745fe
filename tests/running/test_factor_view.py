import random
from collections import Counter, defaultdict

import pytest

from streamnb import Learner
from streamnb_kafka.operations import factor_view
from streamnb_kafka.operations.factor_view import FactorOptions, FactorRow, build_factor_view

EVENT_TYPES = {"type": "type", "types": {"purchase": 1, "refund": -1}}


def create_learner(events, **settings):
    learner = Learner("category", ["age", "customer"], factors=[["age", "customer"]], **settings)
    assert learner.observe_many(events) == []
    return learner


@pytest.fixture(scope="module")
def events_and_model():
    """About 800 customers in two shards. A refund may be in another shard than its purchase."""
    rng = random.Random(1)
    events = [
        {
            "age": rng.choice(["young", "old", None]),
            "customer": f"C{rng.randrange(800)}",
            "category": rng.choices(["books", "kites", "toys"], [2, 1, 4])[0],
            "type": rng.choices(["purchase", "refund"], [4, 1])[0],
        }
        for _ in range(6_000)
    ]
    first, second = (create_learner(events[start::2], **EVENT_TYPES) for start in (0, 1))
    return events, (first + second).scorer.model


def compute_expected_rows(events, traits, search):
    counts = defaultdict(Counter)
    for event in events:
        values = tuple(event[trait] for trait in traits)
        if all(values) and (not search or any(search.lower() in v.lower() for v in values)):
            counts[values][event["category"]] += EVENT_TYPES["types"][event["type"]]
    rows = [
        FactorRow(list(values), (+row).total(), [(+row)["toys"], (+row)["books"]])
        for values, row in counts.items()
        if +row  # unary plus removes the counts that are not positive
    ]
    return sorted(rows, key=lambda row: (row.values != [search], -row.total, row.values))


@pytest.mark.parametrize("traits", [[], ["customer"], ["age", "customer"]], ids=str)
@pytest.mark.parametrize("search", ["", "c", "C7", "OLD"])
@pytest.mark.parametrize("row_count", [0, 7, 500])
def test_rows_equal_the_largest_of_a_group_by(
    events_and_model, monkeypatch, traits, search, row_count
):
    events, model = events_and_model
    monkeypatch.setattr(factor_view, "SLICE_ROW_COUNT", 100)
    view = build_factor_view(model, traits, FactorOptions(search, row_count, columns=2))
    assert (view.traits, view.categories) == (traits, ["toys", "books"])
    assert view.rows == compute_expected_rows(events, traits, search)[:row_count]


def test_rows_are_ordered_by_decayed_counts_if_the_model_has_a_half_life():
    early = {"customer": "early", "category": "toys", "at": "2026-01-01"}
    late = {"customer": "late", "category": "toys", "at": "2026-01-03"}
    model = create_learner([early] * 6 + [late] * 2, time="at", half_life="1d").scorer.model
    first, second = build_factor_view(model, ["customer"], FactorOptions()).rows
    assert (first.values, first.counts) == (["late"], [first.total])
    assert second.total / first.total == pytest.approx(6 / 4 / 2)  # after two half-lives
    assert build_factor_view(model, ["customer"], FactorOptions(rows=1)).rows == [first]


def test_the_lock_is_released_between_slices(events_and_model, monkeypatch):
    _, model = events_and_model
    read_model, lock_states = model.read, []

    def record_lock_state():
        lock_states.append(model._lock.locked())
        return read_model()

    monkeypatch.setattr(factor_view, "SLICE_ROW_COUNT", 10)
    monkeypatch.setattr(model, "read", record_lock_state)
    build_factor_view(model, ["customer"], FactorOptions())
    assert len(lock_states) > 75
    assert not any(lock_states)
