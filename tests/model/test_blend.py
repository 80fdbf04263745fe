"""The blend is never significantly worse than popularity or naive Bayes."""

import math
from itertools import islice

import numpy as np
import pandas as pd
import pytest

from streamnb import Learner
from streamnb.features.order_batch import OrderBatch
from streamnb.spec.erasure_list import ErasureList
from streamnb.state.sample import OrderSample
from streamnb.state.shard import Shard
from streamnb_kafka import synthetic_shoppers as shoppers
from tests.support import SAMPLE_EVENTS, get_only_shard, get_probabilities

TOLERANCE_NATS = 0.03
CATEGORY_COUNT, TEST_ROW_COUNT = 8, 3_000
# The arguments of `generate_tables`.
DATASETS = {
    "tiny": (40, [1, 1, 0]),
    "small": (400, [1, 0.5, 0, 0]),
    "noise only": (3_000, [0] * 20),
    "one signal among noise": (3_000, [1] + [0] * 30),
    "duplicated": (3_000, [1, 0.5], 15),
    "hundreds of weak traits": (4_000, [0.12] * 200),
    "many strong traits": (6_000, [1.5] * 8),
    "one dominant trait": (6_000, [6, 1, 0.5]),
}


def generate_tables(training_row_count, strengths, copy_count=1):
    """Return training and test rows, with copies of conditionally independent traits."""
    rng, row_count = np.random.default_rng(0), training_row_count + TEST_ROW_COUNT
    categories = rng.choice(CATEGORY_COUNT, row_count, p=rng.dirichlet([3] * CATEGORY_COUNT))
    columns = {"category": categories}
    for number, strength in enumerate(strengths):
        logits = strength * rng.normal(size=(CATEGORY_COUNT, 5))[categories]
        values = (logits + rng.gumbel(size=(row_count, 5))).argmax(axis=1)
        columns |= {f"t{number}_{copy}": values for copy in range(copy_count)}
    table = pd.DataFrame(columns)
    return table[:training_row_count], table[training_row_count:]


def compute_log_loss(learner, table, traits, scorer):
    rows = zip(learner.score_many(table[traits], scorer=scorer), table["category"], strict=True)
    probabilities = [get_probabilities(scores).get(str(category), 0) for scores, category in rows]
    assert np.count_nonzero(probabilities) > 0.9 * len(table)
    return -np.log(np.maximum(probabilities, 1e-9)).mean()


def get_fitted_blend(learner):
    blend = learner.scorer.blend
    assert blend.line_count == learner.observations
    assert blend.approximations, "the optimizer did not run"
    return blend


@pytest.mark.parametrize("dataset", DATASETS)
def test_log_loss_is_within_tolerance_of_baselines_for_any_subset_of_traits(dataset):
    training_table, test_table = generate_tables(*DATASETS[dataset])
    traits = list(training_table.columns[1:])
    learner = Learner("category", traits)
    learner.observe_many(training_table)
    get_fitted_blend(learner)
    for subset in (traits, traits[:1], traits[1:2], traits[1:], traits[::2], traits[:3]):
        blend_loss, *baseline_losses = (
            compute_log_loss(learner, test_table, subset, scorer)
            for scorer in ("blend", "naive", "popularity")
        )
        assert blend_loss < min(baseline_losses) + TOLERANCE_NATS, subset


# Adjacent events with equal traits form one order, and two orders are too few for the optimizer.
@pytest.mark.parametrize(("rows", "is_fitted"), [(range(5), False), ([3, 0, 2, 1, 4], True)])
def test_blend_of_few_orders_is_close_to_naive(rows, is_fitted):
    learner = Learner("category", ["age"])
    learner.observe_many([SAMPLE_EVENTS[row] for row in rows])
    assert bool(learner.scorer.blend.approximations) == is_fitted
    probabilities = get_probabilities(learner.score({"age": "young"}))
    assert probabilities["toys"] == pytest.approx(18 / 23, abs=0.03)


def test_other_lines_of_an_order_do_not_leak_into_the_fit():
    """A visitor buys one category ten times, which predicts nothing unless the visitor returns."""
    categories = np.random.default_rng(0).integers(CATEGORY_COUNT, size=600)

    def fit_gains(visitor_count):
        learner = Learner("category", ["visitor", "line"])
        learner.observe_many(
            {"visitor": visitor, "line": line, "category": categories[visitor]}
            for visitor in np.arange(600) % visitor_count
            for line in range(10)
        )
        return dict(zip(learner.traits, get_fitted_blend(learner).gains, strict=True))

    assert max(fit_gains(visitor_count=600).values()) < 0.01
    # Five of six orders are by returning visitors, and each could gain log(CATEGORY_COUNT).
    assert fit_gains(visitor_count=100)["visitor"] > math.log(CATEGORY_COUNT) / 2


def test_divergence_from_true_distribution_is_small_with_the_joint_factor():
    baskets = list(islice(shoppers.generate_baskets(), 5_000))
    learner = Learner("category", shoppers.TRAITS, factors=[["age", "sex"]], lines="items")
    learner.observe_many(baskets)
    get_fitted_blend(learner)
    expected = np.array(
        [shoppers.CATEGORY_WEIGHTS[basket["age"], basket["sex"]] for basket in baskets]
    )
    expected = expected / expected.sum(axis=1, keepdims=True)

    def compute_divergence(queries, expected):
        rows = map(get_probabilities, learner.score_many(queries))
        actual = [[row[name] for name in shoppers.CATEGORIES] for row in rows]
        return (expected * np.log(expected / actual)).sum(axis=1).mean()

    assert compute_divergence(baskets, expected) < 0.001
    is_male = [basket["sex"] == "male" for basket in baskets]
    male_average = expected[is_male].mean(axis=0, keepdims=True)
    assert compute_divergence([{"sex": "male"}], male_average) < 0.005


def test_fit_follows_the_season_and_is_deterministic():
    rng = np.random.default_rng(0)
    days = np.sort(rng.uniform(0, 200, 20_000))
    is_sunscreen = rng.random(len(days)) < np.where(days > 185, 0.7, 0.1)
    categories = np.where(is_sunscreen, "sunscreen", "soup")
    table = pd.DataFrame({"time": 1.7e9 + 86_400 * days, "category": categories})
    from_table, from_dicts = Learner("category", time="time"), Learner("category", time="time")
    from_table.observe_many(table)
    from_dicts.observe_many(table.to_dict("records"))
    get_fitted_blend(from_table)
    assert get_probabilities(from_table.score())["sunscreen"] == pytest.approx(0.7, abs=0.08)
    assert from_table.score() == from_dicts.score()


def generate_regimes(row_count, rng):
    """Undated rows in four runs, as in a sorted file. Each run has its own class balance.

    Ten traits copy a weak signal, and in each run a different trait is decisive.
    """
    runs = np.arange(row_count) * 4 // row_count
    categories = (rng.random(row_count) < np.array([0.2, 0.4, 0.6, 0.97])[runs]).astype(int)
    weak = np.where(rng.random(row_count) < 0.7, categories, 1 - categories)
    columns = {f"weak{copy}": weak for copy in range(10)}
    columns |= {f"strong{run}": np.where(runs == run, categories, 2) for run in range(4)}
    return pd.DataFrame(columns | {"category": categories})


@pytest.mark.parametrize("row_count", [4_000, 60_000])
def test_an_undated_table_is_fitted_on_all_of_its_parts(row_count):
    table = generate_regimes(row_count, rng := np.random.default_rng(0))
    learner = Learner("category", traits := list(table.columns[:-1]))
    learner.observe_many(table)
    test_table = generate_regimes(2_000, rng)
    blend_loss, naive_loss = (
        compute_log_loss(learner, test_table, traits, name) for name in ("blend", "naive")
    )
    assert blend_loss < min(naive_loss / 2, 0.02)
    assert learner.scorer.blend.compute_weights(np.ones(len(traits), bool)).min() >= 0


def test_the_sample_of_undated_orders_does_not_depend_on_chunks_or_restarts():
    table = pd.DataFrame({"category": np.arange(30_000) // 100})
    (whole := Learner("category")).observe_many(table)
    expected = get_only_shard(whole).serialize()
    (first := Learner("category")).observe_many(table[:12_345])
    schema = first.scorer.schema
    shard = Shard.deserialize(get_only_shard(first).serialize(), schema, ErasureList())
    codes = schema.categories.add_values([str(name) for name in table["category"][12_345:]])
    for chunk in np.array_split(codes, 7):
        zeros, bounds = np.zeros(len(chunk), np.int64), np.arange(len(chunk) + 1)
        no_traits, flags = np.empty((len(chunk), 0), np.int32), zeros.astype(np.uint16)
        shard.add_orders(
            OrderBatch(no_traits, zeros + np.nan, flags, bounds, chunk, zeros + 1.0, zeros)
        )
    np.testing.assert_equal(
        shard.serialize().fields["uniform_sample"], expected.fields["uniform_sample"]
    )
    sampled = shard.get_component(OrderSample).get_orders().categories
    tenths = np.bincount([int(name) // 30 for name in schema.categories.decode(sampled)])
    assert tenths == pytest.approx([819] * 10, rel=0.2)
