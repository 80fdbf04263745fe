"""Fits topics to the customers' order counts, by expectation maximization.

A topic is a distribution over categories, and a customer is a mixture of topics.
"""

from typing import NamedTuple

import numpy as np

from streamnb._jit.arrays import Array, compute_bounds
from streamnb._jit.decorators import jit_reduction
from streamnb._jit.hash_index import ABSENT
from streamnb._jit.vector_math import ZERO
from streamnb.scoring.basket.fit import MAX_TOPIC_LEVEL, TOPIC_COUNT, BasketFit
from streamnb.state.aggregated_counts import AggregatedCounts
from streamnb.state.count_table import CountTable

MAX_CELLS, MAX_CATEGORIES, ITERATIONS = 300_000, 16_384, 20
_CUSTOMER_PRIOR, _POPULARITY_SHARE = 0.05, 0.05  # in each topic


class Topics(NamedTuple):
    """The arguments of `build_topics`."""

    levels: Array = BasketFit().topic_levels
    shares: Array = BasketFit().topic_shares
    category_codes: Array = np.empty(0, np.int64)


def fit_topics(counts: AggregatedCounts, table: CountTable, customer_keys: Array) -> Topics:
    """`table` is the only one of `counts`. The last of `customer_keys` are used first."""
    bounds, categories, cumulative, _ = table.read_rows(customer_keys[::-1])
    customers = np.repeat(np.arange(len(customer_keys)), np.diff(bounds))
    indexes = counts.get_category_indexes(categories)
    is_used = (indexes != ABSENT) & (cumulative > 0.01)
    is_used &= np.isin(indexes, np.argsort(-counts.shares, kind="stable")[:MAX_CATEGORIES])
    # The order of a row's cells depends on this process's codes.
    cells = np.flatnonzero(is_used)
    cells = cells[np.lexsort((cumulative[cells], indexes[cells], customers[cells]))][:MAX_CELLS]
    if not len(cells):
        return Topics()
    used_indexes, columns = np.unique(indexes[cells], return_inverse=True)
    weights = np.sqrt(cumulative[cells]).astype(np.float32)
    bounds, popularity = (
        compute_bounds(np.bincount(customers[cells])),
        np.bincount(columns, weights),
    )
    prior = (_POPULARITY_SHARE / TOPIC_COUNT * popularity[:, None]).astype(np.float32)
    sums = (
        np.random.default_rng(0).gamma(2, size=(len(prior), TOPIC_COUNT)).astype(np.float32) * prior
    )
    mixtures = np.ones((len(bounds) - 1, TOPIC_COUNT), np.float32)
    for _ in range(ITERATIONS):
        topics, sums = sums / sums.sum(axis=0), np.zeros_like(sums)
        _assign_purchases(
            bounds, columns, weights, topics, mixtures, sums, np.empty(TOPIC_COUNT, np.float32)
        )
        sums = sums * topics + prior
    # A category with few buyers says little about its topics.
    shares = sums.sum(axis=0, dtype=np.float64) / sums.sum(dtype=np.float64)
    chances = (sums + shares) / (sums.sum(axis=1, keepdims=True) + 1)
    levels = np.rint(np.sqrt(chances.T) * MAX_TOPIC_LEVEL).astype(np.int64)
    return Topics(levels, shares, counts.category_codes[used_indexes])


@jit_reduction
def _assign_purchases(
    bounds: Array,
    columns: Array,
    weights: Array,
    topics: Array,
    mixtures: Array,
    sums: Array,
    votes: Array,
) -> None:
    """Update `mixtures`, and add to `sums` each topic's purchases, divided by `topics`."""
    for customer in range(len(mixtures)):
        mixture = mixtures[customer]
        for topic in range(TOPIC_COUNT):
            votes[topic] = ZERO
        for cell in range(bounds[customer], bounds[customer + 1]):
            chances, column_sums, total = topics[columns[cell]], sums[columns[cell]], ZERO
            for topic in range(TOPIC_COUNT):
                total += mixture[topic] * chances[topic]
            scale = weights[cell] / total
            for topic in range(TOPIC_COUNT):
                votes[topic] += scale * chances[topic]
                column_sums[topic] += scale * mixture[topic]
        for topic in range(TOPIC_COUNT):
            mixture[topic] = mixture[topic] * votes[topic] + np.float32(_CUSTOMER_PRIOR)
