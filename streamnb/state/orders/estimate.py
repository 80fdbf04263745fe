"""Order counts for a shard that was stored with only line counts."""

import numpy as np
from msgspec.structs import replace

from streamnb._jit.arrays import compute_bounds
from streamnb._jit.hash_index import ABSENT
from streamnb.features.keys import PRIOR_KEY
from streamnb.features.order_batch import OrderBatch
from streamnb.features.whole_orders import assemble_orders
from streamnb.state.count_table import CountRows, CountTable
from streamnb.state.orders.changes import ORDER_CELL, derive_changes
from streamnb.state.orders.component import OrderCounts
from streamnb.state.progress import Tallies

_PRIOR_LINES = 10.0  # moves a category's orders per line towards the mean of all categories


def estimate_order_counts(lines: CountTable, sample: OrderBatch, tallies: Tallies) -> OrderCounts:
    """Count the orders of `sample` exactly, and convert the other lines at the same ratios."""
    schema, counts, sample = lines.schema, OrderCounts(lines.schema), assemble_orders(sample)
    prior = lines.read_rows(np.array([PRIOR_KEY]))
    category_count, total = len(schema.categories.texts), float(np.sort(prior.cumulative).sum())
    if total <= 0 or not tallies.orders:
        return counts
    changes = derive_changes(sample, counts.open_basket, category_count)
    counts.co_purchases.add_baskets(changes.baskets)
    counts.open_basket = changes.open_basket
    weights, presences = (
        np.bincount(batch.categories, batch.weights, category_count)
        for batch in (sample, changes.presences)
    )
    presences[ORDER_CELL], sample_weight = 0, float(sample.weights.sum())
    mean_ratio = presences.sum() / sample_weight if len(sample) else min(tallies.lines / total, 1)
    ratios = (presences + _PRIOR_LINES * mean_ratio) / (weights + _PRIOR_LINES)
    orders_per_line = max(tallies.orders - len(sample), 0) / max(total - sample_weight, 1e-9)
    orders_per_line = min(orders_per_line or mean_ratio, mean_ratio)
    if (
        not len(changes.adjustments.weights)
        and mean_ratio == 1
        and (len(sample) or orders_per_line == 1)
    ):
        return counts  # each order is one line

    earlier, keys = lines.copy(), lines.keys
    sample_keys = schema.keys.encode_orders(sample)
    sample_keys[~np.isin(sample_keys, keys)] = ABSENT  # of a joint factor that was added later
    earlier.add_lines(sample_keys, replace(sample, weights=-sample.weights))
    bounds, categories, *kinds = earlier.read_rows(keys)
    rows = np.repeat(np.arange(len(keys)), np.diff(bounds))
    # Name order makes the sums independent of this process's codes.
    order = np.lexsort((schema.categories.get_checksums()[categories], rows))
    categories, kinds = categories[order], [values[order].clip(0) for values in kinds]
    cells = [values * (ratios[categories] - 1) for values in kinds]
    order_cells = [
        np.bincount(rows, values * (orders_per_line - ratios[categories]), len(keys))
        for values in kinds
    ]
    counts.adjustments = table = CountTable(schema, earlier.landmark, 64 + 2 * len(categories))
    table.add_rows(keys, CountRows(bounds, categories, *cells))
    row_bounds = compute_bounds(np.ones(len(keys), np.int64))
    table.add_rows(
        keys, CountRows(row_bounds, np.full(len(keys), ORDER_CELL, np.int32), *order_cells)
    )
    table.add_lines(sample_keys, changes.adjustments)
    return counts
