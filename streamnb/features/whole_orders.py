"""Joins the rows of each order, wherever they are in a batch."""

import numpy as np
from msgspec.structs import replace

from streamnb._jit.arrays import Array
from streamnb.features.order_batch import (
    CONTINUES,
    CORRECTION,
    FLAGS_DTYPE,
    NO_ID,
    ORDER_ONLY,
    REFUND,
    OrderBatch,
)
from streamnb.normalization.timestamps import DAY_SECONDS


def find_first_rows(orders: OrderBatch) -> Array:
    """Return, for each row, the first row of its order. Rows of a key a day apart are separate."""
    rows = np.arange(len(orders))
    first_rows: Array = np.maximum.accumulate(rows * (orders.flags & CONTINUES == 0))
    keyed = np.flatnonzero(orders.order_keys != NO_ID)
    keyed = keyed[np.lexsort((orders.times[keyed], orders.order_keys[keyed]))]
    if len(keyed):
        keys, times = orders.order_keys[keyed], orders.times[keyed]
        is_first = np.append(True, (keys[1:] != keys[:-1]) | (np.diff(times) >= DAY_SECONDS))
        starts = np.flatnonzero(is_first)
        first_rows[keyed] = np.minimum.reduceat(keyed, starts)[is_first.cumsum() - 1]
    return first_rows


def assemble_orders(orders: OrderBatch) -> OrderBatch:
    """Return a row for each order of these purchases, with the traits of its earliest row."""
    first_rows = find_first_rows(orders)
    rows = np.lexsort((orders.times, first_rows))
    return join_rows(orders.take(rows), np.flatnonzero(np.diff(first_rows[rows], prepend=-1)))


def gather_orders(orders: OrderBatch) -> OrderBatch:
    """Move each later row of a purchase behind its first, with the rows that the ledger added."""
    is_purchase = orders.flags & (REFUND | CORRECTION) == 0
    rows, targets = np.flatnonzero(is_purchase), np.arange(len(orders))
    targets[rows] = rows[find_first_rows(orders.filter(is_purchase))]
    is_later = targets != np.arange(len(orders))
    if not (is_later & (orders.flags & CONTINUES == 0)).any():
        return orders
    has_lines = orders.flags & ORDER_ONLY == 0
    targets = targets[np.maximum.accumulate(np.arange(len(orders)) * has_lines)]
    flags = orders.flags | is_later * FLAGS_DTYPE(CONTINUES)
    return replace(orders, flags=flags).take(np.argsort(targets, kind="stable"))


def join_rows(orders: OrderBatch, starts: Array) -> OrderBatch:
    """Return a row for each of `starts`, with the lines of the rows up to the next one."""
    return replace(
        orders,
        codes=orders.codes[starts],
        times=orders.times[starts],
        flags=np.zeros_like(orders.flags[starts]),
        bounds=np.append(orders.bounds[starts], orders.bounds[-1]),
        order_keys=np.zeros(len(starts), np.int64),
    )
