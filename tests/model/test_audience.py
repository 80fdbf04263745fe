"""Audiences, on shoppers whose true probabilities are known."""

from collections import Counter
from datetime import timedelta

import numpy as np
import pytest

from streamnb import Learner
from streamnb.errors import EmptyModelError, QueryError
from tests.habitual_shoppers import (
    CUSTOMER_COUNT,
    NAMES,
    create_learner,
    generate_shop,
    train_learner,
)
from tests.support import SAMPLE_EVENTS


def predict_buyers(learner, days):
    """Return the predicted and the true probabilities, by customer with an order and NAMES."""
    events, chances, rates = generate_shop()
    customers = sorted({int(event["customer"][1:]) for event in events})
    audiences = [dict(learner.rank_customers(name, CUSTOMER_COUNT, f"{days}d")) for name in NAMES]
    predicted = np.array(
        [[audience[f"c{number}"] for audience in audiences] for number in customers]
    )
    return predicted, -np.expm1(-days * rates[:, None] * chances)[customers]


@pytest.mark.parametrize("days", [2, 30, 120])
def test_probabilities_are_calibrated_for_any_period(days):
    predicted, expected = predict_buyers(train_learner(), days)
    bins = np.digitize(predicted, [0.003, 0.01, 0.03, 0.1, 0.3, 0.5, 0.7]).ravel()
    errors = np.bincount(bins, (predicted - expected).ravel())
    assert np.abs(errors).sum() < 0.05 * (predicted + expected).sum()
    assert np.corrcoef(predicted.ravel(), expected.ravel())[0, 1] > 0.8


def test_a_model_with_a_half_life_predicts_as_many_buyers():
    (learner := create_learner(half_life="90d")).observe_many(generate_shop()[0])
    predicted, expected = predict_buyers(learner, 30)
    assert predicted.sum() == pytest.approx(expected.sum(), rel=0.1)


def test_a_frequent_shopper_ranks_higher():
    """Every order has a bag, so only the rate matters."""
    rates = generate_shop()[2]
    best = [
        int(row.customer[1:]) for row in train_learner().rank_customers("bag", 30, timedelta(3))
    ]
    assert rates[best].min() > np.quantile(rates, 0.75)


def test_never_bought_lists_exactly_the_other_customers_in_order():
    events = generate_shop()[0]
    buyers = {event["customer"] for event in events if {"category": "k01"} in event["items"]}
    rows = train_learner().rank_customers("k01", top=10_000, never_bought=True)
    assert {row.customer for row in rows} == {event["customer"] for event in events} - buyers
    assert rows == sorted(rows, key=lambda row: (-row.probability, row.customer))
    assert train_learner().rank_customers("k01", top=7, never_bought=True) == rows[:7]
    assert train_learner().rank_customers("k01", top=0) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"category": "suace"}, "category: 'suace' was never bought. Did you mean 'sauce'"),
        ({"category": "ice", "within": 30}, 'within: it is 30 seconds.*as in "30d"'),
        ({"category": "ice", "within": "soon"}, "within: "),
        ({"category": "ice", "top": -1}, "top: "),
    ],
)
def test_an_invalid_request_names_its_field(arguments, message):
    with pytest.raises(QueryError, match=message):
        train_learner().rank_customers(**arguments)


def test_an_audience_needs_a_customer_orders_and_times():
    with pytest.raises(QueryError, match=r"Set \[model\] customer"):
        Learner("category", ["age"]).rank_customers("toys")
    learner = Learner("category", ["age"], customer="age")
    with pytest.raises(EmptyModelError):
        learner.rank_customers("toys")
    learner.observe_many(SAMPLE_EVENTS)
    with pytest.raises(QueryError, match=r"Set \[events\] time"):
        learner.rank_customers("toys")


@pytest.mark.parametrize("has_key", [True, False])
def test_refunds_and_edits_do_not_distort_the_forecast(has_key):
    """A return without a key takes only a bag, and one with a key takes everything."""
    events = []
    for number, event in enumerate(generate_shop()[0]):
        events.append(event := event | {"kind": "buy", "order": number})
        if number % (20 if has_key else 4) == 0:
            events.append(
                event | {"kind": "refund"} | ({} if has_key else {"items": event["items"][-1:]})
            )
    events += [events[-2] | {"kind": "buy", "customer": "c0"}] * has_key
    learner = create_learner(type="kind", types={"buy": 1, "refund": -1}, order="order" * has_key)
    learner.observe_many(events)
    assert learner.scorer.blend.basket.visit_weights[0] < 0.1  # these shoppers have no bursts
    actual, expected = (
        sum(p for _, p in each.rank_customers("k01", 1_000)) for each in (learner, train_learner())
    )
    assert actual == pytest.approx(expected, rel=0.08)


def test_an_old_purchase_is_still_a_purchase_under_a_half_life():
    learner = Learner("category", ["customer"], customer="customer", time="time", half_life="7d")
    rows = [
        ("ann", "tea", 0),
        ("cy", "tea", 0),
        *(
            (name, "tea" if name == "dan" else "jam", day)
            for day in range(250)
            for name in ("ann", "bob", "dan")
        ),
    ]
    learner.observe_many(
        {"customer": c, "category": k, "time": 1.7e9 + 86_400 * d} for c, k, d in rows
    )
    assert [row.customer for row in learner.rank_customers("tea", never_bought=True)] == ["bob"]
    assert [
        score.category for score in learner.score({"customer": "cy"}, exclude_bought="customer")
    ] == ["jam"]


def test_a_large_customer_who_has_left_is_not_in_the_top():
    events = generate_shop()[0]
    departed = [event | {"customer": "departed"} for event in events[:3_000:20]]
    (learner := create_learner()).observe_many(sorted(events + departed, key=lambda e: e["time"]))
    assert len(departed) > max(Counter(event["customer"] for event in events).values())
    assert "departed" not in dict(learner.rank_customers("bag", top=300))
