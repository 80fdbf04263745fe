"""Predicts each test order with `basket`, and with LightGBM on the same examples and inputs.

LightGBM is fitted whenever `basket` is. It reorders the 50 categories that `basket` ranks highest.
"""

from unittest import mock

import lightgbm
import numba
import numpy as np

from scripts.benchmarks.next_basket.datasets import LIST_LENGTH, select_top
from streamnb.evaluation.collector import OrderCollector
from streamnb.evaluation.placements import PlacementEvaluator
from streamnb.features.whole_orders import assemble_orders
from streamnb.scoring.basket import inputs
from streamnb.scoring.basket.candidates import load_inputs
from streamnb.scoring.query import Options
from streamnb.scoring.scorer import Scorer
from streamnb.state.shard import Shard
from streamnb.training.basket import optimizer
from streamnb.training.basket.examples import LABEL, LOGIT, WEIGHT
from streamnb.training.refit import refresh_blend

CANDIDATE_COUNT, LEAF_COUNTS, MAX_TREES = 50, (7, 15, 31, 63), 1_000
LIGHTGBM_SETTINGS = {
    "objective": "binary",
    "learning_rate": 0.05,
    "min_data_in_leaf": 100,
    "lambda_l2": 10,
    "verbose": -1,
}


@numba.njit
def read_inputs(evidence, mode, candidates):
    load_inputs(evidence, mode, candidates)
    columns = evidence.inputs[:, : len(candidates)].copy()
    for row in range(len(columns)):
        if inputs.is_constant_row(row):
            columns[row] = columns[row, 0]
    return columns.T, evidence.logits[: len(candidates)].copy()


def fit_trees(examples):
    """Choose the leaves and trees on the last fifth of the examples, and then fit all of them."""

    def create_dataset(rows):
        return lightgbm.Dataset(
            rows[:, :LABEL].copy(),
            rows[:, LABEL],
            weight=rows[:, WEIGHT],
            init_score=rows[:, LOGIT],
        )

    split, trials = len(examples) * 4 // 5, []
    for leaf_count in LEAF_COUNTS:
        settings = LIGHTGBM_SETTINGS | {"num_leaves": leaf_count}
        trees = lightgbm.train(
            settings,
            create_dataset(examples[:split]),
            MAX_TREES,
            [create_dataset(examples[split:])],
            callbacks=[lightgbm.early_stopping(20, verbose=False)],
        )
        trials.append(
            (trees.best_score["valid_0"]["binary_logloss"], trees.best_iteration, leaf_count)
        )
    _, tree_count, leaf_count = min(trials)
    return lightgbm.train(
        LIGHTGBM_SETTINGS | {"num_leaves": leaf_count}, create_dataset(examples), tree_count
    )


def refit_scorers(scorer, trees):
    """Refit as the product does. If that fits anything, replace `trees`, which is by mode."""
    example_sets, train_network = [], optimizer.train_network

    def record_examples(examples):
        example_sets.append(examples.copy())
        return train_network(examples)

    with mock.patch.object(optimizer, "train_network", record_examples):
        refresh_blend(scorer)
    for network, examples in zip(scorer.blend.basket.networks, example_sets, strict=False):
        if network.mode in (inputs.ANONYMOUS, inputs.HAS_CUSTOMER):
            trees[network.mode] = network.inputs, fit_trees(examples)


def encode_orders(dataset):
    """Return an empty model, and a row for each order of `dataset`."""
    learner = dataset.create_learner()
    collector = OrderCollector((model := learner._model).schema)
    learner._observe_events(dataset.lines, lambda orders: collector.add_orders("lines", orders))
    for source_id in model.get_offsets():
        model.drop_shard(source_id)
    return model, assemble_orders(collector.take_orders())


def predict_orders(dataset):
    """Return the rankings by scorer, and the product's own figures by placement."""
    model, orders = encode_orders(dataset)
    schema, scorer, trees = model.schema, Scorer(model), {}
    assert len(orders) == len(dataset.times)
    shard, placements = model.put_shard(Shard(schema, "lines")), PlacementEvaluator(schema)
    numbers = np.searchsorted(dataset.categories, schema.categories.texts)  # by category code
    rankings = {"basket": [], "blend": [], "LightGBM": []}
    with model.apply():
        shard.add_orders(orders.slice(0, dataset.test_orders[0]))
    for number in dataset.test_orders:
        order = orders.slice(number, number + 1)
        refit_scorers(scorer, trees)
        with model.read() as view:
            blend = scorer.get_ranker(view, Options(scorer="blend")).compute_probabilities(
                order.codes
            )[0]
            placements.evaluate_order(view, scorer, order.codes, order.categories, blend)
            ranker = scorer.get_ranker(view, Options(top=CANDIDATE_COUNT))
            results = ranker.rank_one(order.codes[0], np.empty(0, np.int64))
            best = np.array([int(index) for index, *_ in results])
            mode, candidates = int(ranker.codes[0, schema.customer_column] > 0), np.sort(best)
            columns, logits = read_inputs(view.cache[scorer.basket_method], mode, candidates)
            rows, booster = trees[mode]
            logits = logits + booster.predict(
                np.column_stack([columns[:, rows], logits]), raw_score=True, num_threads=1
            )
            ranked = best[:LIST_LENGTH], select_top(blend), candidates[select_top(logits)]
            for ranking, indexes in zip(rankings.values(), ranked, strict=True):
                ranking.append(numbers[view.counts.category_codes[indexes]])
        if dataset.learns_test_orders:
            with model.apply():
                shard.add_orders(order)
    return {name: np.array(rows) for name, rows in rankings.items()}, placements.compute_figures()
