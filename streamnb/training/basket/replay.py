"""The order counts as they were before each order of the sample."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from streamnb._jit.arrays import Array
from streamnb._jit.hash_index import ABSENT
from streamnb.features.keys import PRIOR_KEY
from streamnb.features.order_batch import OrderBatch
from streamnb.features.vocabulary import UNKNOWN_CODE
from streamnb.features.whole_orders import assemble_orders
from streamnb.state.aggregated_counts import AggregatedCounts, compute_scale
from streamnb.state.clock import MEDIAN_COUNT
from streamnb.state.count_table import CountRows, CountTable
from streamnb.state.model import Model
from streamnb.state.orders.changes import (
    ORDER_CELL,
    Baskets,
    OpenBasket,
    derive_changes,
    join_baskets,
)
from streamnb.state.orders.co_purchases import CoPurchaseTable
from streamnb.state.orders.component import OrderCounts
from streamnb.state.orders.recency import RecencyTable
from streamnb.state.sample import take_recent_orders
from streamnb.state.shard import TableKind
from streamnb.training.dataset import copy_factor_rows, copy_rows, get_block_size, read_samples
from streamnb.training.sample_order import merge_samples

# With fewer of the sample's orders in the recency table, `customer` was set only lately.
_MIN_RECENCY_COVERAGE = 0.8


class ReplayBlock(NamedTuple):
    counts: AggregatedCounts  # before the block
    presences: OrderBatch  # the changes of the order counts
    keys: Array  # by factor and order
    recency_keys: Array
    query_times: Array  # the model's current time before each order, or 0 if it has none


class OrderReplay:
    """Copies the rows that the sample reads, and subtracts the sample from them."""

    def __init__(self, model: Model, max_orders: int) -> None:
        schema = self._schema = model.schema
        samples, tables = read_samples(model, TableKind)
        with model.read() as view:
            open_baskets = [counts.open_basket for counts in view.list_components(OrderCounts)]
        orders = take_recent_orders(merge_samples(schema, list(map(assemble_orders, samples))))
        orders = orders.slice(max(len(orders) - max_orders, 0), len(orders))
        orders = replace(orders, flags=np.zeros_like(orders.flags))
        self.presences = derive_changes(
            orders, OpenBasket(), len(schema.categories.texts)
        ).presences
        self.has_baskets = bool((self.presences.sizes > 1).any())
        self._model, self._tables = model, tables
        self._open_baskets = join_baskets(open_baskets)

    def rewind(self) -> None:
        """Set the tables to their state before the first order."""
        model, schema, tables, orders = self._model, self._schema, self._tables, self.presences
        order_tables = tables[TableKind.LINES] + tables[TableKind.ORDER_ADJUSTMENTS]
        self.order_table = copy_factor_rows(model, order_tables, orders)
        self._keys = schema.keys.encode_orders(orders)
        _subtract_orders(self.order_table, self._keys, orders)

        self._recency_keys = np.full((2, len(orders)), ABSENT)
        if (column := schema.customer_column) != ABSENT:
            self._recency_keys[0, orders.codes[:, column] != UNKNOWN_CODE] = PRIOR_KEY
            is_known = orders.codes[:, column] > UNKNOWN_CODE
            self._recency_keys[1, is_known] = schema.keys.encode(
                column, orders.codes[is_known][:, [column]]
            )
        keys = np.setdiff1d(self._recency_keys, ABSENT)
        self.recency_table = copy_rows(
            model, tables[TableKind.RECENCY], keys, RecencyTable(schema), orders
        )
        counted = self.recency_table.read_rows(np.array([PRIOR_KEY])).cumulative.sum()
        expected = np.count_nonzero(self._recency_keys[0] != ABSENT)
        self.has_recency = bool(counted >= _MIN_RECENCY_COVERAGE * expected)
        _subtract_orders(self.recency_table, self._recency_keys, orders)

        keys = np.unique(orders.categories).astype(np.int64)
        self.pair_table = copy_rows(
            model, tables[TableKind.CO_PURCHASES], keys, CoPurchaseTable(schema), orders
        )
        self.pair_table.is_bounded = False
        self.pair_table.add_baskets(self._open_baskets)
        baskets = _list_baskets(orders)
        self.pair_table.add_baskets(baskets._replace(signs=-baskets.signs))

    def iter_blocks(self) -> Iterator[ReplayBlock]:
        """The caller adds each order to `order_table` and `recency_table` in turn."""
        orders, size = self.presences, get_block_size(len(self.presences))
        times = np.nan_to_num(orders.times)
        query_times = times[np.maximum(np.arange(len(orders)) - (MEDIAN_COUNT + 1) // 2, 0)]
        for start in range(0, len(orders), size):
            rows = slice(start, min(start + size, len(orders)))
            block, now = orders.slice(rows.start, rows.stop), query_times[start] or -math.inf
            counts = AggregatedCounts(self._schema, [self.order_table], now)
            keys = (
                np.ascontiguousarray(keys[:, rows]) for keys in (self._keys, self._recency_keys)
            )
            yield ReplayBlock(counts, block, next(keys), next(keys), query_times[rows])
            self.pair_table.add_baskets(_list_baskets(block))


def _list_baskets(presences: OrderBatch) -> Baskets:
    is_category = presences.categories != ORDER_CELL
    bounds = np.append(0, is_category.cumsum())[presences.bounds]
    return Baskets(
        bounds, presences.categories[is_category], np.ones(len(presences)), presences.times
    )


def _subtract_orders(table: CountTable, keys: Array, orders: OrderBatch) -> None:
    """Subtract, and zero what is only a rounding error, which would reveal a later purchase."""
    table.add_lines(keys, replace(orders, weights=np.zeros_like(orders.weights)))
    before = table.read_rows(row_keys := table.keys)
    table.add_lines(keys, replace(orders, weights=-orders.weights))
    after = table.read_rows(row_keys)  # the same cells, in the same order
    for old, new in zip(before[2:], after[2:], strict=True):
        new *= np.abs(new) <= 1e-11 * np.abs(old)
        new *= -1
    table.add_rows(row_keys, after)
    start_time = np.nanmin(orders.times, initial=np.nanmax(orders.times, initial=0))
    _remove_corrections(table, 2 * compute_scale(-table.landmark, -start_time / table.half_life))


def _remove_corrections(table: CountTable, max_weight: float) -> None:
    """Replace each count that orders with a decayed weight up to `max_weight` cannot have given.

    The sample lacks refunds and edits, so those remain after it is subtracted. The replacement
    has the mean decayed weight of the other counts.
    """

    def is_invalid(cumulative: Array, decayed: Array) -> Array:
        return (cumulative < 0) | (decayed < 0) | (decayed > max_weight * cumulative)

    bounds, categories, *cell_counts = table.read_rows(keys := table.keys)
    rows, counts = np.repeat(np.arange(len(keys)), np.diff(bounds)), np.array(cell_counts)
    totals = np.array([np.bincount(rows, values, len(keys)) for values in counts], np.float64)
    is_dropped = is_invalid(*counts) & (categories != ORDER_CELL)
    is_changed = is_invalid(*totals) | (np.bincount(rows, is_dropped, len(keys)) > 0)
    is_valid = ~is_dropped & (categories != ORDER_CELL)
    mean_weight = math.fsum(counts[1, is_valid]) / max(math.fsum(counts[0, is_valid]), 1)
    multipliers = np.array([[1], [mean_weight]])
    # A remainder can dwarf the other counts, so a cell is zeroed before it gets its new value.
    is_zeroed = is_dropped | (is_changed[rows] & (categories == ORDER_CELL))
    replacements = multipliers * counts[0].clip(0) * is_dropped
    table.add_rows(keys, CountRows(bounds, categories, *(-counts * is_zeroed)))
    table.add_rows(keys, CountRows(bounds, categories, *replacements))
    totals = np.where(is_invalid(*totals), multipliers * totals[0].clip(0), totals)
    totals -= [np.bincount(rows, cells, len(keys)) for cells in counts * ~is_zeroed + replacements]
    codes = np.full(len(keys), ORDER_CELL, np.int32)
    table.add_rows(keys, CountRows(np.arange(len(keys) + 1), codes, *(totals * is_changed)))
