"""Reads single rows of summed order tables, in time proportional to their cells."""

from typing import NamedTuple

import numpy as np

from streamnb._jit.arrays import Array
from streamnb._jit.decorators import jit_no_alloc, jit_nogil
from streamnb._jit.hash_index import ABSENT
from streamnb._jit.intrinsics import prefetch
from streamnb._jit.structs import KernelStruct
from streamnb.state.aggregated_counts import get_row_cells
from streamnb.state.orders.changes import ORDER_CELL

_CELLS_PER_CACHE_LINE = 3


class OrderTotals(NamedTuple):
    """In a model with a half_life, the cumulative totals are decayed too."""

    orders: float
    decayed_orders: float
    categories: float  # summed over the orders
    order_cell: float


@jit_no_alloc
def _scatter_cells(
    cells: Array, indexes: Array, scale: float, is_decayed: bool, counts: Array, decayed: Array
) -> tuple[float, float, float]:
    total = decayed_total = order_cell = 0.0
    for position in range(0, len(cells), _CELLS_PER_CACHE_LINE):
        prefetch(cells, position)
    last_code = np.uint32(len(indexes) - 1)
    for position in range(len(cells)):  # without a branch on the cell, which is unpredictable
        cell = cells[position]
        category, decayed_count = np.uint32(cell["category"]), cell["decayed"] * scale
        count = decayed_count if is_decayed else cell["cumulative"]
        total, decayed_total = total + count, decayed_total + decayed_count  # EMPTY cells have 0
        order_cell += count * (category == ORDER_CELL)
        index = indexes[min(category, last_code)]
        is_listed = (category <= last_code) & (index != ABSENT)
        target = np.uint32(max(index, 0))
        if len(counts):
            counts[target] += np.float32(count * is_listed)
        if len(decayed):
            decayed[target] += np.float32(decayed_count * is_listed)
    return total, decayed_total, order_cell


@jit_nogil
def add_order_row(table_sum: KernelStruct, key: int, counts: Array, decayed: Array) -> OrderTotals:
    """Add the unclamped row of `key` to two float32 arrays by category index, unless empty."""
    total = decayed_total = order_cell = 0.0
    indexes, is_decayed = table_sum.category_indexes, table_sum.has_half_life
    for number in range(len(table_sum.tables) * (key != ABSENT)):
        cells, scale = get_row_cells(table_sum.tables[number], key), table_sum.scales[number]
        sums = _scatter_cells(cells, indexes, scale, is_decayed, counts, decayed)
        total, decayed_total, order_cell = (
            total + sums[0],
            decayed_total + sums[1],
            order_cell + sums[2],
        )
    categories = max(total - order_cell, 0.0)
    return OrderTotals(max(total, 0.0), max(decayed_total, 0.0), categories, order_cell)


@jit_nogil
def sum_order_row(table_sum: KernelStruct, key: int) -> OrderTotals:
    no_counts = np.empty(0, np.float32)
    return add_order_row(table_sum, key, no_counts, no_counts)
