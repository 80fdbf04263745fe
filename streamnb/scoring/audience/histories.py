"""Sums every customer's counts for one category, in one pass over the tables."""

from typing import NamedTuple

import numpy as np

from streamnb._jit.arrays import Array
from streamnb._jit.decorators import jit_nogil
from streamnb._jit.structs import KernelStruct
from streamnb.features.keys import get_key_code, get_key_factor
from streamnb.state.aggregated_counts import compute_scale
from streamnb.state.count_table import CountTable
from streamnb.state.model import Model
from streamnb.state.orders.changes import ORDER_CELL

_ROWS_PER_LOCK = 20_000  # so that queries and ingestion wait only milliseconds


class Histories(NamedTuple):
    """By customer code."""

    orders: Array
    decayed_orders: Array
    categories: Array  # summed over the orders
    counts: Array  # of the orders with the category
    decayed_counts: Array
    affinities: Array  # summed over `categories`
    undecayed_counts: Array  # even in a model with a half_life


def sum_histories(
    model: Model,
    tables: list[CountTable],
    now: float,
    is_target: Array,
    affinities: Array,
    customer_count: int,
) -> Histories:
    """`is_target` and `affinities` are by category code."""
    sums = np.zeros((customer_count, len(Histories._fields)))
    column, is_decayed = model.schema.customer_column, model.settings.half_life is not None
    # An order that arrives meanwhile must not add its negative adjustments without its lines.
    for table in reversed(tables):
        with model.read():
            row_count = len(table.keys)
        for start in range(0, row_count, _ROWS_PER_LOCK):
            with model.read():
                scale = compute_scale(table.landmark, now / table.half_life)
                rows = start, min(start + _ROWS_PER_LOCK, row_count)
                _add_rows(
                    table.struct, *rows, column, scale, is_decayed, is_target, affinities, sums
                )
    return Histories(*sums.clip(0).T.copy())


@jit_nogil
def _add_rows(
    table: KernelStruct,
    start: int,
    stop: int,
    column: int,
    scale: float,
    is_decayed: bool,
    is_target: Array,
    affinities: Array,
    sums: Array,
) -> None:
    keys, headers, cells = table.index.keys, table.rows, table.cells
    for row in range(start, stop):
        code, first = get_key_code(keys[row]), headers[row]["start"]
        if get_key_factor(keys[row]) != column or not 0 < code < len(sums):
            continue
        orders = decayed_orders = categories = count = decayed_count = affinity = 0.0
        for index in range(first, first + headers[row]["capacity"]):
            category, decayed = cells[index]["category"], cells[index]["decayed"] * scale
            value = decayed if is_decayed else cells[index]["cumulative"]
            orders, decayed_orders = orders + value, decayed_orders + decayed
            if ORDER_CELL < category < len(is_target):
                categories, affinity = categories + value, affinity + value * affinities[category]
                if is_target[category]:
                    count, decayed_count = count + value, decayed_count + decayed
                    sums[code, -1] += cells[index]["cumulative"]
        for position, value in enumerate(
            (orders, decayed_orders, categories, count, decayed_count, affinity)
        ):
            sums[code, position] += value
