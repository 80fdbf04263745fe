"""Reduces the rows that the ingest pipeline counted to each order's final state.

The ledger has decided how each row changed the lines. This adds the revenue and the identities.
"""

import math
from typing import NamedTuple

import numpy as np

from streamnb._jit.arrays import Array, mix_hashes
from streamnb.errors import ConfigError
from streamnb.features.order_batch import NO_ID
from streamnb.normalization.timestamps import DAY_SECONDS
from streamnb.parsing.outcomes import sum_known_amounts

MIN_WEIGHT = 1e-9  # a smaller sum is a rounding error
CATEGORY_BITS = 20  # of a key that combines an index with a category code
STATE, ADDITION, REFUND, PREVIOUS_STATE, CANCELLATION = range(5)  # the kinds of row


class Rows(NamedTuple):
    keys: Array  # in the ledger, or NO_ID
    order_keys: Array  # only for a database row that is part of an order
    kinds: Array
    times: Array
    order_times: Array  # the earliest time of the purchased lines that it changed, or infinity
    weights: Array  # the sum of the positive ones that it lists
    visitors: Array  # hashes, as are the customers
    customers: Array
    amounts: Array
    is_line_amount: Array


class Lines(NamedTuple):
    owners: Array  # the index of a row, an entry or an order
    categories: Array
    weights: Array


class Orders(NamedTuple):
    """A refund without an order key is a row too, with a count of 0 and a negative amount."""

    times: Array
    visitors: Array
    customers: Array
    counts: Array
    amounts: Array  # NaN if unknown
    lines: Lines  # the net weight of each category in each order


def reduce_rows(rows: Rows, lines: Lines, earlier_order_keys: Array) -> Orders:
    """Return the orders that still have a line, except those that began before these rows."""
    (entries, sorted_rows), kinds = _number_entries(rows), rows.kinds
    entry_count = int(entries.max(initial=-1)) + 1
    deltas = np.bincount(lines.owners, lines.weights, len(kinds))
    has_added = np.bincount(lines.owners, lines.weights > 0, len(kinds)) > 0
    lines = _sum_lines(lines._replace(owners=entries[lines.owners]))
    is_live = np.bincount(lines.owners, lines.weights > 0, entry_count) > 0
    # The ledger subtracts an update's previous state only if it lacks the row's insertion.
    is_earlier = (kinds == PREVIOUS_STATE) & (deltas < 0)
    earlier_order_keys = np.append(earlier_order_keys, rows.order_keys[is_earlier])
    is_earlier |= (rows.order_keys != NO_ID) & np.isin(rows.order_keys, earlier_order_keys)
    is_live[entries[is_earlier]] = False
    is_purchase = ((kinds == STATE) | ((kinds == ADDITION) & has_added)) & is_live[entries]
    is_unlinked = (rows.keys == NO_ID) & (deltas < 0) & ~is_live[entries]
    is_current = is_purchase & ~_find_replaced(rows, entries, sorted_rows, is_purchase, deltas)
    selected = np.flatnonzero(is_purchase | is_unlinked)
    selected = selected[np.argsort(np.nan_to_num(rows.times[selected]), kind="stable")]
    current = selected[(is_current | is_unlinked)[selected]]

    # Database rows with one order key are one order. Any other entry is an order of its own.
    groups = _select_last(entries[selected], rows.order_keys[selected], entry_count, NO_ID)
    groups = np.where(groups == NO_ID, mix_hashes(np.arange(entry_count)), groups)
    is_kept, entry_orders = np.zeros(entry_count, bool), np.full(entry_count, -1)
    is_kept[entries[selected]] = True
    groups, entry_orders[is_kept] = np.unique(groups[is_kept], return_inverse=True)
    count, row_orders = len(groups), entry_orders[entries]
    lines = Lines(*(array[is_kept[lines.owners]] for array in lines))
    lines = lines._replace(owners=entry_orders[lines.owners])

    times, counts = np.full(count + 1, math.inf), np.ones(count, np.int64)
    np.minimum.at(times, row_orders, rows.order_times)  # -1 selects the extra element
    counts[row_orders[is_unlinked]] = np.where(kinds[is_unlinked] == REFUND, 0, -1)
    amounts = _compute_amounts(rows, row_orders, selected, current, count)
    amounts[counts <= 0] = -np.abs(amounts[counts <= 0])
    refunds = np.flatnonzero((kinds == REFUND) & (row_orders >= 0) & ~is_unlinked)
    _subtract_refunds(
        amounts,
        np.bincount(row_orders[current], rows.weights[current], count),
        np.bincount(lines.owners, lines.weights.clip(0), count),
        *_group_refunds(rows, refunds, row_orders[refunds], -deltas[refunds]),
    )
    visitors, customers = (
        _select_last(row_orders[selected], hashes[selected], count, NO_ID)
        for hashes in (rows.visitors, rows.customers)
    )
    return Orders(times[:-1], visitors, customers, counts, amounts, lines)


def _number_entries(rows: Rows) -> tuple[Array, Array]:
    """Return each row's ledger entry, and the row indexes by entry and then by time."""
    sorted_rows = np.lexsort((times := np.nan_to_num(rows.times), rows.keys))
    keys, times = rows.keys[sorted_rows], times[sorted_rows]
    is_first = (keys != np.append(NO_ID, keys[:-1])[: len(keys)]) | (keys == NO_ID)
    # As in the ledger, a further line that is a day after the previous one is a new order.
    added = np.flatnonzero(rows.kinds[sorted_rows] == ADDITION)
    is_first[added[1:]] |= (np.diff(times[added]) >= DAY_SECONDS) & (np.diff(keys[added]) == 0)
    entries = np.empty(len(keys), np.int64)
    entries[sorted_rows] = np.cumsum(is_first) - 1
    return entries, sorted_rows


def _find_replaced(
    rows: Rows, entries: Array, sorted_rows: Array, is_purchase: Array, deltas: Array
) -> Array:
    """Return the mask of the rows that precede a state, or a repetition of a file's rows."""
    indexes, positions = np.arange(len(entries)), np.empty(len(entries), np.int64)
    positions[sorted_rows], is_replaced = indexes, np.zeros(len(entries), bool)
    is_repetition = (rows.kinds == ADDITION) & (deltas < rows.weights - 1e-6)
    for is_replacement, ranks in ((rows.kinds == STATE, positions), (is_repetition, indexes)):
        selected, last_ranks = np.flatnonzero(is_replacement & is_purchase), np.full_like(ranks, -1)
        np.maximum.at(last_ranks, entries[selected], ranks[selected])
        is_replaced |= ranks < last_ranks[entries]
    return is_replaced


def _sum_lines(lines: Lines) -> Lines:
    """Return the net weight of each pair of an owner and a category, unless it is 0."""
    keys, indexes = np.unique(lines.owners << CATEGORY_BITS | lines.categories, return_inverse=True)
    sums = np.bincount(indexes, lines.weights, len(keys))
    keys, sums = keys[np.abs(sums) > MIN_WEIGHT], sums[np.abs(sums) > MIN_WEIGHT]
    return Lines(keys >> CATEGORY_BITS, (keys & 2**CATEGORY_BITS - 1).astype(np.int32), sums)


def _select_last(groups: Array, values: Array, count: int, missing: float) -> Array:
    """Return each group's last value that is not `missing`."""
    is_known = ~np.isnan(values) if math.isnan(missing) else values != missing
    last, result = np.full(count, -1), np.full(count, missing, values.dtype)
    np.maximum.at(last, groups[is_known], np.flatnonzero(is_known))
    result[last >= 0] = values[last[last >= 0]]
    return result


def _combine_amounts(rows: Rows, groups: Array, totals: Array, lines: Array, count: int) -> Array:
    """Return each group's sum of line amounts among the rows `lines`, or else its last total."""
    totals, lines = totals[~rows.is_line_amount[totals]], lines[rows.is_line_amount[lines]]
    sums = sum_known_amounts(groups[lines], rows.amounts[lines], count)
    last_totals = _select_last(groups[totals], rows.amounts[totals], count, math.nan)
    return np.where(np.isnan(sums), last_totals, sums)


def _compute_amounts(
    rows: Rows, row_orders: Array, selected: Array, current: Array, count: int
) -> Array:
    """Return each order's value before refunds. Raises ConfigError if totals look like lines."""
    amounts = _combine_amounts(rows, row_orders, selected, current, count)
    totals = current[~rows.is_line_amount[current] & ~np.isnan(rows.amounts[current])]
    orders = row_orders[totals]
    repeated_count = np.count_nonzero(np.bincount(orders) > 1)
    differing_count = len(np.unique(orders[rows.amounts[totals] != amounts[orders]]))
    if 2 * differing_count > repeated_count > 0:
        raise ConfigError(
            "[events] revenue must be the whole order's value, and it differs between the rows of"
            f" {differing_count:,} orders. If it is each line's value, set line_revenue instead."
        )
    return amounts


def _group_refunds(
    rows: Rows, refunds: Array, orders: Array, weights: Array
) -> tuple[Array, Array, Array]:
    """Return the order, amount and weight of each refund, whose rows have one order and time.

    A row that reversed no weight, such as a duplicate, has no amount.
    """
    _, time_indexes = np.unique(rows.times[refunds], return_inverse=True, equal_nan=False)
    keys, indexes = np.unique(orders << 32 | time_indexes, return_inverse=True)
    groups, applied = np.zeros(len(rows.keys), np.int64), refunds[weights > 0]
    groups[refunds] = indexes
    amounts = np.abs(_combine_amounts(rows, groups, applied, applied, len(keys)))
    return keys >> 32, amounts, np.bincount(indexes, weights.clip(0), len(keys))


def _subtract_refunds(
    amounts: Array,
    purchased_weights: Array,
    net_weights: Array,
    orders: Array,
    refund_amounts: Array,
    refund_weights: Array,
) -> None:
    """Subtract each refund's own amount and, for the other refunded lines, their share by weight.

    The first three arrays are by order, and the others by refund.
    """
    is_valued = ~np.isnan(refund_amounts)
    valued_amounts, valued_weights = (
        np.bincount(orders[is_valued], values[is_valued], len(amounts))[orders]
        for values in (refund_amounts, refund_weights)
    )
    purchased = purchased_weights[orders].clip(MIN_WEIGHT)
    refunded_weights = purchased - net_weights[orders]
    valued_amounts[refunded_weights < 1e-6] = 0  # an edit has removed the refunded lines
    shares = (refunded_weights - valued_weights).clip(0) / purchased
    amounts[orders] = (amounts[orders] * (1 - shares) - valued_amounts).clip(0)
