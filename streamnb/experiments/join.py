"""Attributes orders to the visitors of one allocation."""

import math
from typing import NamedTuple

import numpy as np

from streamnb._jit.arrays import Array
from streamnb._jit.hash_index import ABSENT
from streamnb.experiments.allocation_history import (
    AllocationHistory,
    find_sorted_indexes,
    search_sorted,
    sort_distinct_values,
)
from streamnb.experiments.final_orders import CATEGORY_BITS, MIN_WEIGHT, Orders
from streamnb.features.order_batch import NO_ID
from streamnb.normalization.timestamps import DAY_SECONDS


class JoinResult(NamedTuple):
    order_visitors: Array  # for each order: its visitor's index, or ABSENT
    converted_visitors: Array  # those who bought a category after it was shown to them
    decision_counts: Array  # by arm
    shown_counts: Array  # the same, of those with a category
    early_count: int  # the orders that a visitor placed in the day before their first decision
    lacks_anonymous_orders: bool  # there are visitors with no customer, and none has an order


def join_orders(
    history: AllocationHistory, is_included: Array, orders: Orders, end: float, categories: Array
) -> JoinResult:
    """Join the decisions and the orders before `end`, of the visitors in the mask `is_included`.

    An order belongs to the visitor whose id it carries, or else to that of its customer's latest
    decision, or else to the visitor whose id is its customer's. It must not precede that visitor's
    first decision. `categories` has the model's code for each category code of the decisions.
    """
    visitors = np.full(len(orders.times), ABSENT, np.int64)
    is_early = np.zeros(len(visitors), bool)
    for candidates in (
        history.find_visitors(orders.visitors),
        _find_latest_visitors(history, orders),
        history.find_visitors(orders.customers),
    ):
        is_match = (visitors == ABSENT) & (candidates != ABSENT)
        delays = orders.times - history.first_times[candidates]
        is_early |= is_match & (delays < 0) & (delays > -DAY_SECONDS)
        visitors[is_match & (delays >= 0)] = candidates[is_match & (delays >= 0)]
    early_count = int(np.count_nonzero(is_early & (visitors == ABSENT)))
    visitors[~is_included[visitors] | (orders.times >= end)] = ABSENT

    is_joined = visitors[orders.lines.owners] != ABSENT
    line_orders = orders.lines.owners[is_joined]
    keys = visitors[line_orders] << CATEGORY_BITS | orders.lines.categories[is_joined]
    pairs, line_pairs = np.unique(keys, return_inverse=True)
    shown_times = np.full(len(pairs), math.inf)  # the first, for each bought pair
    is_buyer, is_anonymous = np.zeros_like(is_included), is_included.copy()
    is_buyer[visitors[line_orders]] = True
    counts = np.zeros((2, len(history.shares)), np.int64)
    for decisions in history.iter_decisions():
        is_counted = is_included[decisions["visitor"]] & (decisions["time"] < end)
        is_anonymous[decisions["visitor"][decisions["customer"] != NO_ID]] = False
        is_shown = is_counted & (decisions["category"] > 0)
        for row, mask in enumerate((is_counted, is_shown)):
            counts[row] += np.bincount(decisions["arm"][mask], minlength=counts.shape[1])
        shown = decisions[is_shown & is_buyer[decisions["visitor"]]]
        keys = shown["visitor"] << CATEGORY_BITS | categories[shown["category"]]
        indexes = find_sorted_indexes(pairs, keys)
        np.minimum.at(shown_times, indexes[indexes != ABSENT], shown["time"][indexes != ABSENT])
    weights = orders.lines.weights[is_joined] * (
        orders.times[line_orders] >= shown_times[line_pairs]
    )
    is_conversion = np.bincount(line_pairs, weights, len(shown_times)) > MIN_WEIGHT
    return JoinResult(
        visitors,
        np.unique(pairs[is_conversion] >> CATEGORY_BITS),
        counts[0],
        counts[1],
        early_count,
        bool(is_anonymous.any() and not (is_anonymous & is_buyer).any()),
    )


def _find_latest_visitors(history: AllocationHistory, orders: Orders) -> Array:
    """Return the visitor of the last decision before each order for its customer, or ABSENT."""
    result = np.full(len(orders.times), ABSENT, np.int64)
    if not len(rows := np.flatnonzero(orders.customers != NO_ID)):
        return result
    sorted_times, buyers = np.sort(orders.times[rows]), sort_distinct_values(orders.customers[rows])

    def compute_keys(customers: Array, times: Array) -> Array:
        keys: Array = customers << 32 | sorted_times.searchsorted(times)
        return keys

    keys = compute_keys(find_sorted_indexes(buyers, orders.customers[rows]), orders.times[rows])
    rows, keys = rows[np.argsort(keys)], np.sort(keys)
    # For each order: the latest decision since its customer's previous order.
    latest_times, visitors = np.full(len(rows), -math.inf), np.full(len(rows), ABSENT)
    for decisions in history.iter_decisions():
        customers = find_sorted_indexes(buyers, decisions["customer"])
        decisions, customers = decisions[customers != ABSENT], customers[customers != ABSENT]
        order_indexes = search_sorted(keys, compute_keys(customers, decisions["time"]))
        has_order = (order_indexes < len(keys)) & (
            keys.take(order_indexes, mode="clip") >> 32 == customers
        )
        decisions, order_indexes = decisions[has_order], order_indexes[has_order]
        np.maximum.at(latest_times, order_indexes, decisions["time"].copy())
        is_latest = decisions["time"] == latest_times[order_indexes]
        visitors[order_indexes[is_latest]] = decisions["visitor"][is_latest]
    # An order with no decision since the customer's previous order has that order's visitor.
    is_source = (visitors != ABSENT) | (np.diff(keys >> 32, prepend=-1) != 0)
    result[rows] = visitors[np.maximum.accumulate(np.arange(len(rows)) * is_source)]
    return result
