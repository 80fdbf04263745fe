"""Reads a model's order counts, and computes the expected ones from whole orders."""

import math
from collections import Counter, defaultdict
from itertools import permutations
from typing import NamedTuple

import numpy as np
import pytest

from streamnb.features.keys import PRIOR_FACTOR, PRIOR_KEY, select_factor_keys
from streamnb.scoring.query import Options
from streamnb.state.shard import TableKind

ALL_ORDERS = "(orders)"  # in place of a category
DAY_SECONDS = 86_400


class Order(NamedTuple):
    traits: dict
    categories: set
    time: float | None = None


def iter_cells(tables, keys, now, is_decayed):
    """Yield the position in `keys`, the category code and the count of each cell."""
    for table in tables:
        rows = table.read_rows(keys)
        counts = rows.cumulative
        if is_decayed and len(counts):
            counts = rows.decayed * 2.0 ** (table.landmark - now / table.half_life)
        positions = np.repeat(np.arange(len(keys)), np.diff(rows.bounds))
        yield from zip(positions.tolist(), rows.categories.tolist(), counts.tolist(), strict=True)


def drop_zeros(counts):
    return {cell: count for cell, count in counts.items() if abs(count) > 1e-9}


def read_order_counts(model, *traits, is_decayed=False, is_recent=False):
    """Return the orders by the values of `traits`, and then a category or ALL_ORDERS."""
    schema, counts = model.schema, Counter()
    with model.read() as view:
        tables = (
            view.list_order_tables(TableKind.RECENCY) if is_recent else view.order_counts.tables
        )
        keys, factor = np.array([PRIOR_KEY]), schema.find_factor(traits)
        if factor != PRIOR_FACTOR:
            keys = np.unique(np.concatenate([select_factor_keys(t.keys, factor) for t in tables]))
        codes = schema.keys.decode(factor, keys)
        for row, category, count in iter_cells(tables, keys, view.now, is_decayed or is_recent):
            if codes[row].all():
                values = [
                    schema.get_vocabulary(t).texts[c]
                    for t, c in zip(traits, codes[row], strict=True)
                ]
                counts[*values, ALL_ORDERS] += count
                counts[*values, schema.categories.texts[category]] += count * (category > 0)
    return drop_zeros(counts)


def count_orders(orders, *traits, now=None, half_life=None):
    counts = Counter()
    for order in orders:
        values = [order.traits.get(trait) for trait in traits]
        for category in (
            [*order.categories, ALL_ORDERS] if order.categories and None not in values else ()
        ):
            counts[*values, category] += 2 ** ((order.time - now) / half_life) if half_life else 1
    return drop_zeros(counts)


def read_pairs(model):
    """Return the co-purchase weights by two categories, of which the second may be ALL_ORDERS."""
    names, weights = [ALL_ORDERS, *model.schema.categories.texts[1:]], Counter()
    with model.read() as view:
        tables = view.list_order_tables(TableKind.CO_PURCHASES)
        for first, second, weight in iter_cells(tables, np.arange(len(names)), view.now, False):
            weights[names[first], names[second]] += weight
    return drop_zeros(weights)


def count_pairs(orders):
    weights = defaultdict(float)
    for order in (order for order in orders if len(order.categories) > 1):
        for first, second in permutations([*order.categories, ALL_ORDERS], 2):
            weights[first, second] += (first != ALL_ORDERS) / math.sqrt(len(order.categories))
    return drop_zeros(weights)


def get_model(learner):
    return learner.prepare_scorer(Options(scorer="popularity")).model


def assert_order_counts(learner, orders):
    """Compare every factor, both kinds of count, the customer's recency and the pairs."""
    model = get_model(learner)
    with model.read() as view:
        now, half_life = view.now, model.schema.half_life
    for traits in [(), *model.schema.factors]:
        assert read_order_counts(model, *traits) == pytest.approx(count_orders(orders, *traits))
        if math.isfinite(now):
            expected = count_orders(orders, *traits, now=now, half_life=half_life)
            assert read_order_counts(model, *traits, is_decayed=True) == pytest.approx(
                expected, abs=1e-8
            )
    if (customer := model.settings.customer) and math.isfinite(now):
        expected = count_orders(orders, customer, now=now, half_life=3 * DAY_SECONDS)
        assert read_order_counts(model, customer, is_recent=True) == pytest.approx(
            expected, abs=1e-8
        )
    assert read_pairs(model) == pytest.approx(count_pairs(orders), rel=2e-4)
