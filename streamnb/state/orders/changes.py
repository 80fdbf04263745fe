"""Derives from a batch of rows how each order count changes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from streamnb._jit.arrays import Array, compute_bounds
from streamnb._jit.decorators import jit_inline, jit_nogil
from streamnb.features.order_batch import (
    EXTENDS,
    FLAGS_DTYPE,
    LINES_ONLY,
    ORDER_ONLY,
    REFUND,
    RETRACTION,
    OrderBatch,
)
from streamnb.features.vocabulary import UNKNOWN_CODE

ORDER_CELL = UNKNOWN_CODE  # the cell with which a row sums to its number of orders
_MIN_WEIGHT = 1e-9  # a smaller net weight of a category is a rounding error


class Cells(NamedTuple):
    """The lines of an OrderBatch, with at most one for each category of a row."""

    bounds: Array
    categories: Array
    weights: Array


class Baskets(NamedTuple):
    """Orders as sets of categories. Order i has those from bounds[i] up to bounds[i + 1]."""

    bounds: Array
    categories: Array
    signs: Array  # -1 if the order is subtracted
    times: Array


class OpenBasket(NamedTuple):
    """The last order, which the next row may extend."""

    categories: Array = np.empty(0, np.int32)
    time: float = math.nan


def join_baskets(baskets: Sequence[OpenBasket]) -> Baskets:
    bounds = compute_bounds(np.array([len(basket.categories) for basket in baskets], np.int64))
    categories = np.concatenate([np.empty(0, np.int32), *(item.categories for item in baskets)])
    return Baskets(bounds, categories, np.ones(len(baskets)), np.array([b.time for b in baskets]))


class OrderCountChanges(NamedTuple):
    """Both batches have a row for each input row, and most of those are empty."""

    adjustments: OrderBatch  # the order counts minus the line counts
    presences: OrderBatch  # the order counts
    baskets: Baskets  # the complete ones with several categories
    open_basket: OpenBasket


def derive_changes(
    orders: OrderBatch, open_basket: OpenBasket, category_count: int
) -> OrderCountChanges:
    *arrays, baskets, open_basket = _derive_changes(
        orders.codes,
        orders.times,
        orders.flags,
        sum_cells(orders.bounds, orders.categories, orders.weights, np.empty(0), category_count),
        open_basket,
        category_count,
    )
    orders = replace(orders, flags=orders.flags & ~FLAGS_DTYPE(ORDER_ONLY))
    adjustments, presences = (replace(orders, **cells._asdict()) for cells in arrays)
    return OrderCountChanges(adjustments, presences, baskets, open_basket)


@jit_nogil
def sum_cells(
    bounds: Array, categories: Array, weights: Array, order_cells: Array, category_count: int
) -> Cells:
    """Sum each row by category, and omit zeros. `order_cells` has a value by row, or is empty."""
    sums, capacity, end = np.zeros(category_count), len(weights) + len(order_cells) + 1, 0
    cells = Cells(np.zeros(len(bounds), np.int64), np.empty(capacity, np.int32), np.empty(capacity))
    for row in range(len(bounds) - 1):
        for line in range(bounds[row], bounds[row + 1]):
            sums[categories[line]] += weights[line]
        for line in range(bounds[row], bounds[row + 1]):
            category = categories[line]
            cells.categories[end], cells.weights[end] = category, sums[category]
            end, sums[category] = end + (abs(sums[category]) > _MIN_WEIGHT), 0.0
        if len(order_cells) and order_cells[row]:
            cells.categories[end], cells.weights[end], end = ORDER_CELL, order_cells[row], end + 1
        cells.bounds[row + 1] = end
    return Cells(cells.bounds, cells.categories[:end], cells.weights[:end])


@jit_nogil
def _derive_changes(
    codes: Array,
    times: Array,
    flags: Array,
    cells: Cells,
    open_basket: OpenBasket,
    category_count: int,
) -> tuple[Cells, Cells, Baskets, OpenBasket]:
    gains, order_cells, baskets, open_basket = _track_orders(
        times, flags, cells, open_basket, category_count
    )
    bounds, excess = cells.bounds.copy(), gains.copy()
    for row in range(len(flags)):
        for line in range(cells.bounds[row], cells.bounds[row + 1]):
            excess[line] -= 0.0 if flags[row] & ORDER_ONLY else cells.weights[line]
            order_cells[row] -= gains[line]
        if _is_replaced(codes, times, flags, row):  # only the difference reaches the tables
            bounds[row + 1] = bounds[row]
            order_cells[row + 1], order_cells[row] = order_cells[row + 1] + order_cells[row], 0.0
    adjustments = sum_cells(bounds, cells.categories, excess, order_cells, category_count)
    presences = sum_cells(bounds, cells.categories, gains, order_cells, category_count)
    return adjustments, presences, baskets, open_basket


@jit_inline
def _is_replaced(codes: Array, times: Array, flags: Array, row: int) -> bool:
    """Return whether `row` retracts an order, and the next one adds it with the same keys."""
    if row + 1 == len(flags) or flags[row] != flags[row + 1] + RETRACTION:
        return False
    is_same = times[row] == times[row + 1] or (
        math.isnan(times[row]) and math.isnan(times[row + 1])
    )
    for column in range(codes.shape[1]):
        is_same &= codes[row, column] == codes[row + 1, column]
    return bool(is_same)


@jit_nogil
def _track_orders(
    times: Array, flags: Array, cells: Cells, open_basket: OpenBasket, category_count: int
) -> tuple[Array, Array, Baskets, OpenBasket]:
    """Return the change of the order count for each cell and for each row, and the baskets."""
    bounds, categories, weights = cells
    gains, order_gains, row_count = np.zeros(len(weights)), np.zeros(len(flags)), len(flags)
    members = np.empty(len(open_basket.categories) + len(weights), np.int32)
    member_bounds = np.zeros(row_count + 2, np.int64)
    signs, basket_times = np.ones(row_count + 1), np.full(row_count + 1, open_basket.time)
    # Basket `count` is the open one. Its categories have the current `stamp`.
    stamps, stamp, count, end = np.zeros(category_count, np.int32), 1, 0, 0
    for category in open_basket.categories:
        members[end], stamps[category], end = category, stamp, end + 1
    for row in range(row_count):
        if flags[row] & LINES_ONLY or bounds[row] == bounds[row + 1]:
            continue
        direction, sign, shared_count = -1 if flags[row] & RETRACTION else 1, -1, 0
        for line in range(bounds[row], bounds[row + 1]):
            sign = 1 if weights[line] > 0 else sign
            shared_count += weights[line] > 0 and stamps[categories[line]] == stamp
        # A refund that names no known order may be partial, so the order and its pairs remain.
        is_unmatched = sign < 0 and flags[row] & REFUND > 0
        is_discarded, size = False, end - member_bounds[count]
        if not flags[row] & EXTENDS:
            # If the open order is retracted, its pairs are never counted.
            is_discarded = direction < 0 and shared_count == size == bounds[row + 1] - bounds[row]
            is_discarded &= times[row] == basket_times[count]
            count += size > 1 and not is_discarded
            end = member_bounds[count] = end if size > 1 and not is_discarded else end - size
            stamp, order_gains[row] = stamp + 1, direction * sign * (not is_unmatched)
            signs[count], basket_times[count] = direction * sign, times[row]
        for line in range(bounds[row], bounds[row + 1]):
            category, presence = categories[line], 1 if weights[line] > 0 else -1
            if stamps[category] != stamp:
                gains[line] = direction * presence
                if presence == sign and not (is_discarded or is_unmatched):
                    members[end], stamps[category], end = category, stamp, end + 1
        if direction < 0 or sign < 0:  # nothing extends a subtraction
            size = end - member_bounds[count]
            count += size > 1
            end = member_bounds[count] = end if size > 1 else end - size
            stamp, signs[count], basket_times[count] = stamp + 1, 1, math.nan
    start = member_bounds[count]
    baskets = Baskets(
        member_bounds[: count + 1], members[:start], signs[:count], basket_times[:count]
    )
    return gains, order_gains, baskets, OpenBasket(members[start:end].copy(), basket_times[count])
