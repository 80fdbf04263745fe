"""Training examples: a model's recent orders, with terms from the counts that preceded them."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from streamnb._jit.arrays import Array
from streamnb._jit.hash_index import ABSENT
from streamnb.features.keys import TREND_FACTOR, pack_key, select_factor_keys
from streamnb.features.order_batch import NEAR_CUT, OrderBatch
from streamnb.features.vocabulary import UNKNOWN_CODE
from streamnb.features.whole_orders import join_rows
from streamnb.scoring.term_table import TermLayout, TermTable
from streamnb.state.aggregated_counts import CUMULATIVE, AggregatedCounts
from streamnb.state.count_table import CountTable
from streamnb.state.model import Model
from streamnb.state.sample import OrderSample, take_recent_orders
from streamnb.state.shard import TableKind
from streamnb.training.sample_order import merge_samples

# A block's counts exclude that block and the previous one. So if each event is one line, the other
# lines of its order cannot leak into its terms.
MAX_BLOCK_ORDERS, MIN_BLOCK_COUNT = 64, 32
# Subtracting the sample leaves a rounding error in a category that has no earlier line.
MIN_CATEGORY_LINES = 1e-6


class Block(NamedTuple):
    rows: Array  # by term and order: the row in `matrix`
    matrix: Array
    log_prior: Array
    purchases: Array  # by order and category index: the weight of the lines


def read_samples(
    model: Model, kinds: Iterable[TableKind]
) -> tuple[list[OrderBatch], dict[TableKind, list[CountTable]]]:
    """Return each shard's sample, and the tables of each kind, which later orders may change."""
    with model.read() as view:
        samples = [sample.get_orders() for sample in view.list_components(OrderSample)]
        return samples, {kind: view.list_tables(kind) for kind in kinds}


def copy_rows[Table: CountTable](
    model: Model, tables: list[CountTable], keys: Array, target: Table, orders: OrderBatch
) -> Table:
    """Fill the empty `target` with the summed rows of `keys`, at a landmark that suits `orders`."""
    target.reset(int(np.nanmax(orders.times, initial=0) // target.half_life))
    for table in tables:
        with model.read():
            target.add_table_rows(table, keys)
    return target


def copy_factor_rows(model: Model, tables: list[CountTable], orders: OrderBatch) -> CountTable:
    """Return the sum of the rows that the terms of `orders` read."""
    schema = model.schema
    keys = [
        schema.keys.encode_orders(orders).ravel(),
        pack_key(np.arange(len(schema.traits)), UNKNOWN_CODE),
    ]
    with model.read():
        keys += [select_factor_keys(table.keys, TREND_FACTOR) for table in tables]
    distinct_keys = np.setdiff1d(np.concatenate(keys), ABSENT)
    return copy_rows(model, tables, distinct_keys, CountTable(schema), orders)


def get_block_size(order_count: int) -> int:
    return min(max(order_count // MIN_BLOCK_COUNT, 1), MAX_BLOCK_ORDERS)


class TrainingDataset:
    """Copies the count rows that it needs, so the model is locked only briefly."""

    def __init__(self, model: Model, max_orders: int) -> None:
        self._model, schema = model, model.schema
        samples, tables = read_samples(model, [TableKind.LINES])
        orders = _merge_rows(take_recent_orders(merge_samples(schema, samples)))
        self.orders = orders = orders.slice(max(len(orders) - max_orders, 0), len(orders))
        self._initial_table = copy_factor_rows(model, tables[TableKind.LINES], orders)
        self._initial_table.update(replace(orders, weights=-orders.weights), ())

    def iter_blocks(
        self, layout: TermLayout, shrinkages: list[Array], stride: int = 1
    ) -> Iterator[list[Block]]:
        """For every `stride`-th block of orders, yield its terms under each of `shrinkages`."""
        size = get_block_size(len(self.orders))
        table, counted_end = self._initial_table.copy(), 0
        for start in range(0, len(self.orders), size * stride):
            orders = self.orders.slice(start, min(start + size, len(self.orders)))
            if start - size > counted_end:
                table.update(self.orders.slice(counted_end, start - size), ())
                counted_end = start - size
            now = np.sort(orders.times)[len(orders) // 2]
            counts = AggregatedCounts(table.schema, [table], -math.inf if math.isnan(now) else now)
            indexes = counts.get_category_indexes(orders.categories)
            is_known = np.append(counts.prior[CUMULATIVE], 0)[indexes] > MIN_CATEGORY_LINES
            is_known &= np.repeat(orders.flags & NEAR_CUT == 0, orders.sizes)
            if not is_known.any():
                continue
            purchases = np.zeros((len(orders), len(counts.category_codes)), np.float32)
            cells = np.repeat(np.arange(len(orders)), orders.sizes)[is_known], indexes[is_known]
            np.add.at(purchases, cells, orders.weights[is_known])
            log_prior, blocks = np.log(counts.shares).astype(np.float32), []
            for shrinkage in shrinkages:
                term_table = TermTable(layout, counts, shrinkage)
                with self._model.read():
                    rows, matrix = term_table.gather_rows(orders.codes.copy())
                blocks.append(Block(rows.T, matrix.astype(np.float32), log_prior, purchases))
            yield blocks


def _merge_rows(orders: OrderBatch) -> OrderBatch:
    """Merge adjacent rows with the same traits and time into one order."""
    times = np.nan_to_num(orders.times)
    differs = (orders.codes[1:] != orders.codes[:-1]).any(axis=1) | (times[1:] != times[:-1])
    starts = np.flatnonzero(np.append(True, differs)[: len(orders)])
    return replace(join_rows(orders, starts), flags=orders.flags[starts] & NEAR_CUT)
