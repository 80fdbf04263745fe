"""Validates a shard. Kernels do not check bounds, so this runs before any of them."""

import math
from typing import Any

import numpy as np

from streamnb._jit.arrays import Array
from streamnb.features.keys import MAX_KEY_CODE
from streamnb.features.vocabulary import ERASED_CODE
from streamnb.normalization.timestamps import MAX_TIMESTAMP
from streamnb.state.ledger import lifecycle, table
from streamnb.state.open_order import CATEGORY, LAST_ROW_SIZE
from streamnb.state.orders.changes import ORDER_CELL
from streamnb.storage import format_v1 as v1
from streamnb.storage import format_v2 as v2


def validate_shard(shard: v2.Shard) -> None:
    """Raise ValueError that names the first field with an invalid shape or value."""
    traits, category_count = (*shard.model.traits, *shard.model.time_traits), len(shard.categories)
    factors = [*((trait,) for trait in traits), *shard.model.factors]
    _check_range("the length of values", len(shard.values), len(traits), len(traits))
    value_counts = dict(zip(traits, map(len, shard.values), strict=True))
    for trait in {trait for factor in factors for trait in factor} - set(traits):
        raise ValueError(f"model.factors contains {trait!r}, which is not a trait")
    max_keys = [[value_counts[trait] for trait in factor] for factor in factors]
    _check_table("", shard, max_keys, category_count, min_category=1)
    if shard.order_counts:
        customer_count = value_counts.get(shard.model.customer or "", 0)
        _check_order_counts(shard.order_counts, max_keys, customer_count, category_count)
    max_codes = np.array(list(value_counts.values()))
    _check_orders("sample", shard.sample, max_codes, category_count)
    if uniform := shard.uniform_sample:
        _check_orders("uniform_sample.orders", uniform.orders, max_codes, category_count)
        _check_integers("uniform_sample.priorities", uniform.priorities, uniform.orders.times.shape)
    pending_count = shard.jump.times.size
    _check_orders("held", shard.held, max_codes, category_count, pending_count)
    _check_times("jump.times", shard.jump.times, pending_count)
    _check_range("jump.times[0]", shard.jump.times[:1], 0, MAX_TIMESTAMP)
    _check_integers("jump.flags", shard.jump.flags, (pending_count,), 0, 1)
    _check_range("jump.order_count", shard.jump.order_count, 0, 2**62)
    for ledger in filter(None, (shard.ledger, shard.row_orders)):
        _check_ledger(ledger, max_codes, category_count, pending_count)
    clock = shard.clock
    bounds = {clock.latest, clock.floor, clock.max_seen} - {-math.inf} | {clock.earliest} - {
        math.inf
    }
    _check_range("clock", [*clock.first, *clock.recent, *bounds], 0, MAX_TIMESTAMP)
    _check_range("clock.purchase_count", clock.purchase_count, len(clock.recent), 2**62)
    _check_integers("open_codes", shard.open_codes, (len(traits),), ERASED_CODE, max_codes)
    _check_integers("older_ids", shard.older_ids, (shard.older_ids.size,))
    _check_integers("newer_ids", shard.newer_ids, (shard.newer_ids.size,))
    _check_integers("last_row", shard.last_row, (LAST_ROW_SIZE,))
    _check_range(f"last_row[{CATEGORY}]", shard.last_row[CATEGORY], 0, category_count)


def _check_table(
    prefix: str,
    table: v2.Shard | v2.Adjustments,
    max_keys: list[list[int]],
    category_count: int,
    min_category: int,
) -> None:
    _check_range(f"the length of {prefix}factors", len(table.factors), len(max_keys), len(max_keys))
    _check_range(f"{prefix}landmark", table.landmark, -(2**60), 2**60)
    _check_range(f"the row count of {prefix}prior", table.prior.sizes.size, 0, 1)
    _check_rows(f"{prefix}prior", table.prior, [], category_count, min_category)
    _check_rows(f"{prefix}trend", table.trend, [MAX_KEY_CODE], category_count, min_category)
    for index, (rows, keys) in enumerate(zip(table.factors, max_keys, strict=True)):
        _check_rows(f"{prefix}factors[{index}]", rows, keys, category_count, min_category)


def _check_order_counts(
    counts: v2.OrderCounts, max_keys: list[list[int]], customer_count: int, category_count: int
) -> None:
    _check_table("adjustments.", counts.adjustments, max_keys, category_count, ORDER_CELL)
    recency, pairs, categories = counts.recency, counts.co_purchases, counts.open_categories
    _check_range("a landmark of order_counts", [recency.landmark, pairs.landmark], -(2**60), 2**60)
    _check_range("the row count of recency.prior", recency.prior.sizes.size, 0, 1)
    _check_rows("recency.prior", recency.prior, [], category_count, ORDER_CELL)
    _check_rows("recency.rows", recency.rows, [customer_count], category_count, ORDER_CELL)
    _check_rows("co_purchases.rows", pairs.rows, [category_count], category_count, ORDER_CELL)
    _check_integers("open_categories", categories, (categories.size,), 1, category_count)
    _check_range("a step of open_categories", np.diff(categories), 1, category_count)
    _check_times("open_time", np.array([counts.open_time]), 1)


def _check_rows(
    name: str, rows: v1.Rows, max_keys: list[int], category_count: int, min_category: int
) -> None:
    row_count, cell_count = rows.sizes.size, rows.counts.size
    _check_integers(f"{name}.keys", rows.keys, (row_count, len(max_keys)), 0, np.array(max_keys))
    _check_integers(f"{name}.sizes", rows.sizes, (row_count,), 0, category_count + 1 - min_category)
    _check_range(f"the sum of {name}.sizes", rows.sizes.sum(), cell_count, cell_count)
    _check_integers(
        f"{name}.categories", rows.categories, (cell_count,), min_category, category_count
    )
    _check_floats(f"{name}.counts", rows.counts, cell_count)
    _check_floats(f"{name}.recents", rows.recents, cell_count)


def _check_orders(
    name: str, orders: v2.Orders, max_codes: Array, category_count: int, pending_count: int = 0
) -> None:
    row_count, line_count = orders.times.size, orders.weights.size
    shape = row_count, len(max_codes)
    _check_integers(f"{name}.codes", orders.codes, shape, ERASED_CODE, max_codes)
    _check_integers(f"{name}.flags", orders.flags, (row_count,), 0, 2**16 - 1)
    _check_integers(f"{name}.order_keys", orders.order_keys, (row_count,))
    _check_integers(f"{name}.bounds", orders.bounds, (row_count + 1,), 0, line_count)
    _check_range(f"{name}.bounds[0]", orders.bounds[0], 0, 0)
    _check_range(f"{name}.bounds[-1]", orders.bounds[-1], line_count, line_count)
    _check_range(f"a step of {name}.bounds", np.diff(orders.bounds), 0, line_count)
    _check_integers(f"{name}.categories", orders.categories, (line_count,), 1, category_count)
    _check_floats(f"{name}.weights", orders.weights, line_count)
    _check_times(f"{name}.times", orders.times, row_count, pending_count)


def _check_ledger(
    ledger: v2.Ledger, max_codes: Array, category_count: int, pending_count: int
) -> None:
    record_count, line_count, type_count = ledger.keys.size, ledger.lines.size, ledger.weights.size
    _check_integers("ledger.counters", ledger.counters, (lifecycle.COUNTER_COUNT,))
    for name, low, high in (
        ("keys", -math.inf, math.inf),
        ("line_count", 0, line_count),
        ("day", 0, 2**30),
        ("epoch", 0, 2**30),
        ("kind", 0, table.KIND_COUNT - 1),
        ("flags", 0, 2**16 - 1),
    ):
        _check_integers(f"ledger.{name}", getattr(ledger, name), (record_count,), low, high)
    _check_range("the sum of ledger.line_count", ledger.line_count.sum(), line_count, line_count)
    _check_times("ledger.times", ledger.times, record_count, pending_count)
    _check_times("ledger.version", ledger.version, record_count)
    shape = int(np.count_nonzero(ledger.kind <= table.UNMATCHED)), len(max_codes)
    _check_integers("ledger.codes", ledger.codes, shape, ERASED_CODE, max_codes)
    _check_integers("ledger.lines", ledger.lines, (line_count,), 0, type_count - 1)
    _check_integers("ledger.categories", ledger.categories, (type_count,), 0, category_count)
    _check_integers("ledger.products", ledger.products, (type_count,), 0, 2**31 - 1)
    _check_floats("ledger.weights", ledger.weights, type_count)
    _check_floats("ledger.quantities", ledger.quantities, type_count)


def _check_times(name: str, times: Array, length: int, pending_count: int = 0) -> None:
    """A negative time is the placeholder of a pending row."""
    _check_floats(name, times, length)
    _check_range(name, times[~np.isnan(times)], -pending_count, MAX_TIMESTAMP)


def _check_integers(
    name: str, array: Array, shape: tuple[int, ...], low: float = -math.inf, high: Any = math.inf
) -> None:
    if array.shape != shape or array.dtype.kind != "i":
        raise ValueError(f"{name} is {array.dtype}{array.shape}, expected int64{shape}")
    _check_range(name, array, low, high)


def _check_floats(name: str, array: Array, length: int) -> None:
    if array.shape != (length,) or array.dtype != np.float64:
        raise ValueError(f"{name} is {array.dtype}{array.shape}, expected float64({length},)")
    if np.isinf(array).any():
        raise ValueError(f"{name} contains an infinity, expected finite numbers")


def _check_range(name: str, values: Any, low: float, high: Any) -> None:
    values, high = np.broadcast_arrays(np.atleast_1d(values), high)
    if not (is_valid := (low <= values) & (values <= high)).all():
        value, limit = values[~is_valid][0], high[~is_valid][0]
        raise ValueError(f"{name} contains {value}, expected {low} to {limit}")
