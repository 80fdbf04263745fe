"""What all basket queries share, for one state of the order counts."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from streamnb._jit.arrays import Array
from streamnb._jit.hash_index import ABSENT
from streamnb.features.keys import PRIOR_KEY
from streamnb.scoring.blend import Blend
from streamnb.state.aggregated_counts import CUMULATIVE, DECAYED, AggregatedCounts
from streamnb.state.orders.reading import sum_order_row

_MIN_SHARE = 1e-9


class Population(NamedTuple):
    shares: Array  # of the orders that contain each category
    bounded_shares: Array  # the same, strictly between 0 and 1
    long_term_trends: Array  # the log ratio of the decayed share to that
    # Converts a count to distinct orders. It is below 1 where one order can have several aliases.
    order_scales: Array
    prior_orders: float  # the orders of similar customers that a customer's counts start from
    has_single_lines: bool


def describe_population(
    counts: AggregatedCounts, blend: Blend, alias_scales: Mapping[str, float]
) -> Population:
    scales = np.ones(len(counts.category_codes) + 1, np.float32)  # the last element is for ABSENT
    if alias_scales:
        codes = [counts.schema.categories.codes.get(name, 0) for name in alias_scales]
        scales[counts.get_category_indexes(np.array(codes))] = list(alias_scales.values())
    totals, prior = sum_order_row(counts.struct, PRIOR_KEY), counts.prior * scales[:-1]
    order_count = max(totals.orders, prior[CUMULATIVE].max())
    shares = np.maximum(prior[CUMULATIVE] / order_count, _MIN_SHARE)
    mean_size, prior_orders = float(shares.sum()), 1.0
    if (column := counts.schema.customer_column) != ABSENT:
        prior_orders = math.sqrt(blend.shrinkage[column, CUMULATIVE] * len(shares) / mean_size)
    trends = np.log((prior[DECAYED] + 1) / (totals.decayed_orders * shares + 1))
    bounded_shares = np.minimum(shares, 1 - 0.5 / (max(order_count, 1) + 1))
    return Population(
        shares, bounded_shares, trends, scales[:-1], prior_orders, mean_size < 1 + 1e-6
    )
