"""The basket scorer, on shoppers whose true probabilities are known."""

import math

import numpy as np
import pytest
from msgspec.structs import replace

from streamnb import Learner
from streamnb.errors import ConfigError, QueryError
from streamnb.scoring.basket import ranker as basket_ranker
from streamnb.scoring.basket.fit import HIDDEN_UNITS, BasketFit, Network, apply_network
from streamnb.scoring.basket.inputs import HAS_CUSTOMER, LONG_TERM, PERSONAL_START, is_constant_row
from streamnb.scoring.quadratic import solve_non_negative
from streamnb.storage.backends import open_store
from streamnb.storage.repository import SnapshotRepository
from tests.bounds_checks import run_with_bounds_checks
from tests.habitual_shoppers import (
    CUSTOMER_COUNT,
    NAMES,
    START_TIME,
    create_learner,
    generate_shop,
    train_learner,
)
from tests.support import SAMPLE_EVENTS, get_probabilities

CUSTOMERS = [{"customer": f"c{number}"} for number in range(CUSTOMER_COUNT)]


def predict_categories(learner):
    """Return the probabilities by customer and NAMES."""
    rows = map(get_probabilities, learner.score_many(CUSTOMERS, top=100))
    return np.array([[row.get(name, 0) for name in NAMES] for row in rows])


def compute_buy_again(events, prior_orders=4):
    counts, orders = np.zeros((CUSTOMER_COUNT, len(NAMES))), np.zeros((CUSTOMER_COUNT, 1))
    for event in events:
        orders[customer := int(event["customer"][1:])] += 1
        counts[customer] += np.isin(NAMES, [item["category"] for item in event["items"]])
    shares = counts.sum(axis=0) / orders.sum()
    return (counts + prior_orders * shares) / (orders + prior_orders)


def compute_error(probabilities):
    """Return the root mean squared error of the next order's probabilities."""
    _, chances, rates = generate_shop()
    return math.sqrt(np.average(((probabilities - chances) ** 2).mean(axis=1), weights=rates))


def get_probability(category, traits=None, **options):
    return train_learner().score(traits, among=[category], **options)[0].probability


def test_probabilities_are_closer_to_the_truth_than_buy_again_and_calibrated():
    events, chances, rates = generate_shop()
    probabilities = predict_categories(train_learner())
    assert compute_error(probabilities) < 0.99 * min(
        compute_error(compute_buy_again(events, m)) for m in (2, 4, 8)
    )
    bins, weights = np.digitize(probabilities, [0.01, 0.03, 0.1, 0.3, 0.5]).ravel(), rates[:, None]
    errors = np.bincount(bins, (weights * (probabilities - chances)).ravel())
    assert np.abs(errors).sum() < 0.05 * (weights * chances).sum()
    assert get_probability("bag", CUSTOMERS[0]) > 0.98  # it is three lines of every order


@pytest.mark.parametrize("order_count", [1, 5, 30, 200, 1_000])
def test_with_few_orders_it_is_about_as_good_as_buy_again(order_count):
    events = generate_shop()[0][:order_count]
    (learner := create_learner()).observe_many(events)
    assert compute_error(predict_categories(learner)) < 1.05 * compute_error(
        compute_buy_again(events)
    )


def test_a_customer_borrows_from_similar_ones():
    """Among the categories that they never bought, a customer prefers those of their group."""
    rows = train_learner().score_many(CUSTOMERS, top=1, among=NAMES, exclude_bought="customer")
    is_own_group = [
        int(row[0].category[1:]) % 4 == number % 4 for number, row in enumerate(rows) if row
    ]
    assert np.mean(is_own_group) > 0.65  # a quarter by chance


def test_recency_separates_customers_with_equal_counts():
    """Everyone buys soap in every fourth order, so it is unlikely right after a purchase."""
    learner = Learner("category", ["customer"], customer="customer", lines="items", time="time")
    learner.observe_many(
        {
            "customer": customer,
            "time": START_TIME + 86_400 * (5 * visit + customer / 40),
            "items": [
                {"category": "milk"},
                {"category": "tea" if (visit + customer) % 4 else "soap"},
            ],
        }
        for visit in range(40)
        for customer in range(200)
    )
    # Customer 101 bought it more recently than anyone in training had before an order.
    rows = learner.score_many([{"customer": number} for number in (0, 1, 2, 101)], among=["soap"])
    assert [row[0].probability for row in rows] == pytest.approx([1, 0, 0, 0], abs=0.2)


@pytest.mark.parametrize(
    "traits", [{"region": "south"}, {"member": "south"}, {"region": "south", "member": "south"}]
)
@pytest.mark.parametrize("customer", [{}, CUSTOMERS[7]])
def test_any_subset_of_correlated_traits_gives_their_evidence_once(traits, customer):
    assert get_probability("ice", traits | customer) == pytest.approx(0.3, abs=0.07)


def test_lift_divides_by_the_share_of_orders():
    events = generate_shop()[0]
    share = np.mean([{"category": "ice"} in event["items"] for event in events])
    (score,) = train_learner().score({"region": "south"}, among=["ice"])
    assert score.lift == pytest.approx(score.probability / share)
    assert get_probability("ice") == pytest.approx(share, abs=0.02)


@pytest.mark.parametrize("traits", [{}, CUSTOMERS[4]])
def test_a_cart_is_evidence_and_is_never_listed(traits):
    assert (
        get_probability("sauce", traits, cart=["k00"])
        > 0.4
        > get_probability("sauce", {}, cart=["k01"])
    )
    for scorer in ("basket", "blend", "naive", "popularity"):
        scores = train_learner().score(traits, top=100, cart=["bag", "k00", "bag"], scorer=scorer)
        assert {score.category for score in scores} == {*NAMES[1:], "sauce", "ice"}


def test_an_unknown_cart_item_is_reported_and_ignored():
    learner = train_learner()
    answer = learner.answer(cart=["K00", "k01", "kite"])
    assert answer.scores == learner.score(cart=("k01",)) == learner.score(cart=np.array(["k01"]))
    assert answer.unknown_categories == ["K00", "kite"]
    assert answer.notes == ["K00 was never bought, but k00 was. Case matters."]
    for cart in ("k01", [["k01"]], ["k01"] * 1_001):
        with pytest.raises(QueryError, match="cart"):
            learner.score(cart=cart)


def test_a_cart_item_has_the_co_purchases_of_its_aliases():
    (learner := create_learner(aliases={"k00": "pasta"})).observe_many(generate_shop()[0])
    assert learner.score(cart=["k00"]) == learner.score(cart=["pasta"])
    assert learner.score(cart=["pasta"], among=["sauce"])[0].probability > 0.4


def test_an_order_with_several_aliases_of_a_category_counts_once(tmp_path):
    """The aliases are set after the fit. k00 and sauce are mostly in the same orders."""
    train_learner().save(tmp_path)
    repository, aliases = (
        SnapshotRepository(open_store(tmp_path)),
        {"k00": "pasta", "sauce": "pasta"},
    )
    spec = repository.get_live_generation().spec
    spec = replace(spec, parser_config=replace(spec.parser_config, aliases=aliases))
    learner = Learner.from_model(
        spec, repository.load_model(spec), repository.find_latest_blend(spec), None
    )
    events = generate_shop()[0]
    share = np.mean(
        [any(item["category"] in aliases for item in event["items"]) for event in events]
    )
    (score,) = learner.score(among=["pasta"])
    assert (score.probability, score.lift) == pytest.approx((share, 1), rel=0.1)
    rows = learner.score_many(events[-2_000:], among=["pasta"])
    assert np.mean([row[0].probability for row in rows]) == pytest.approx(share, rel=0.1)


def test_the_cart_cache_changes_no_score():
    learner, carts = train_learner(), [["k00", "k01"], ["k01"], ["k02", "k00", "ice"]]
    expected = [learner.score(cart=cart) for cart in carts]
    with learner.scorer.model.apply():  # discards the cache
        pass
    assert [learner.score(cart=cart) for cart in carts[::-1]] == expected[::-1]


def test_exclude_bought_says_when_it_has_no_value():
    notes = [
        train_learner().answer(traits, exclude_bought="customer").notes
        for traits in ({}, CUSTOMERS[0])
    ]
    assert notes == [["exclude_bought omitted nothing: the query has no customer."], []]


def test_basket_is_the_default_only_with_a_customer_or_a_cart():
    (learner := Learner("category", ["age"])).observe_many(SAMPLE_EVENTS)
    names = [learner.answer(**options).scorer for options in ({}, {"cart": []}, {"cart": ["toys"]})]
    assert [*names, train_learner().answer().scorer] == ["blend", "basket", "basket", "basket"]
    # An order of one line contains a category with the probability of its share.
    basket, blend = (learner.score({"age": "old"}, scorer=name) for name in ("basket", "blend"))
    assert get_probabilities(basket) == pytest.approx(get_probabilities(blend), rel=1e-4)
    with pytest.raises(ConfigError, match="customer names 'agee', which is not a trait"):
        Learner("category", ["age"], customer="agee")


def test_an_unseen_customer_is_anonymous():
    answer = train_learner().answer({"customer": "nobody", "region": "south"})
    assert answer.unseen == ["customer"]
    assert answer.scores == train_learner().score({"region": "south"})


def test_the_fit_is_deterministic_and_stored(tmp_path):
    events, queries = generate_shop()[0], CUSTOMERS[:20]
    expected = train_learner().score_many(queries, cart=["k00"])
    assert expected == [train_learner().score(query, cart=["k00"]) for query in queries]
    learner = create_learner()
    learner.scorer.schema.categories.add_values(NAMES[::-1])  # other codes
    for start in range(0, len(events), 999):
        learner.observe_many(events[start : start + 999])
    learner.save(tmp_path / "store")
    learner.export(tmp_path / "export")
    for each in (learner, Learner.load(tmp_path / "store"), Learner.load(tmp_path / "export")):
        assert each.score_many(queries, cart=["k00"]) == expected


@pytest.mark.parametrize("scorer", ["basket", "blend"])
def test_an_effect_is_what_withholding_the_evidence_changes(scorer):
    traits, options = (
        CUSTOMERS[4] | {"region": "south", "member": "south"},
        {"scorer": scorer, "cart": ["k00"]},
    )
    for score in train_learner().score(
        traits, among=["ice", "k04", "sauce"], explain=True, **options
    ):
        effects = {
            (*reason.traits, *(reason.cart or ())): reason.effect for reason in score.reasons
        }
        for trait in traits:
            without = get_probability(score.category, traits | {trait: None}, **options)
            assert effects[trait,] == pytest.approx(math.log(score.probability / without), abs=1e-6)
        assert abs(effects["member",]) < 0.15  # "region" says the same
        if scorer == "basket":
            without = get_probability(score.category, traits)
            assert effects["k00",] == pytest.approx(math.log(score.probability / without), abs=1e-6)


def test_a_reason_counts_orders():
    events = [event for event in generate_shop()[0] if event["region"] == "south"]
    (score,) = train_learner().score({"region": "south"}, among=["bag"], explain=True)
    (reason,) = (reason for reason in score.reasons if reason.traits)
    assert (reason.count, reason.total) == (len(events), len(events))


def check_large_catalogue():
    """Scoring only candidates gives the top of the complete ranking, under every option."""
    rng = np.random.default_rng(0)
    learner = Learner(
        "category",
        ["customer", "store"],
        factors=[["customer", "store"]],
        customer="customer",
        lines="items",
        time="time",
    )
    learner.observe_many(
        {
            "customer": (customer := number % 150),
            "store": number % 7,
            "time": START_TIME + 900 * number,
            "items": [
                {"category": int(n + 10 * customer * (n % 2)) % 1_500}
                for n in rng.zipf(1.3, 30 if number % 50 else 900)
            ],
        }
        for number in range(600)
    )
    queries = [{"customer": 3, "store": 1}, {"customer": 70}, {}]
    assert len(learner.score(top=10_000)) > 2 * basket_ranker.MAX_EXHAUSTIVE_CATEGORIES
    for options in (
        {},
        {"cart": [2, 4]},
        {"exclude_bought": "customer"},
        {"among": [8, 999]},
        {"among": []},
    ):
        complete = learner.score_many(queries, top=10_000, **options)
        assert learner.score_many(queries, top=5, **options) == [row[:5] for row in complete]
    assert len(learner.score(queries[0], top=3, cart=[2], rank_by="lift", explain=True)) == 3
    assert len(learner.rank_customers(2, top=1_000)) == 150


def test_a_large_catalogue_is_ranked_as_if_every_category_were_scored():
    check_large_catalogue()


def test_the_basket_kernels_stay_within_their_arrays():
    run_with_bounds_checks(__name__, "check_large_catalogue")


@pytest.mark.parametrize("mode", [HAS_CUSTOMER, LONG_TERM])
def test_the_forward_pass_equals_a_matrix_product(mode):
    rng, row_count = np.random.default_rng(0), PERSONAL_START + 4
    rows = np.array([0, 1, 3, 9, 10, 11, 14, 15, 16])
    weights = rng.normal(size=(HIDDEN_UNITS + 1, len(rows) + 2)) / 3
    values, logits = (
        rng.normal(size=(row_count, 64)).astype(np.float32),
        rng.normal(size=64).astype(np.float32),
    )
    for row in filter(is_constant_row, range(row_count * (mode != LONG_TERM))):
        values[row] = values[row, 0]
    units = weights[:, :-2] @ values[rows].clip(-1, 2) + weights[:, [-2]]
    units[:-1] = units[:-1].clip(0)
    expected = 1 / (1 + np.exp(-logits - weights[:, -1] @ units))
    network = Network(mode, rows, weights, np.tile([[-1.0], [2.0]], len(rows)))
    packed_rows, packed_weights = BasketFit([network]).pack_networks(row_count)
    apply_network(
        packed_rows[mode], packed_weights[mode], values, logits, np.empty((2, 64), np.float32), 64
    )
    assert logits == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("seed", range(20))
def test_the_non_negative_solution_meets_the_optimality_conditions(seed):
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(40, 5)) @ rng.normal(size=(5, 30))  # strongly correlated
    hessian, linear_term = features.T @ features + np.eye(30), features.T @ rng.normal(size=40)
    weights = solve_non_negative(hessian, linear_term)
    gradient = hessian @ weights - linear_term
    assert min(weights.min(), gradient.min()) > -1e-7
    assert weights * gradient == pytest.approx(0, abs=1e-7)
