"""The basket scorer's terms for the factors without the customer: the blend's, over orders."""

import math
from typing import ClassVar

import numpy as np

from streamnb._jit.arrays import Array
from streamnb._jit.decorators import jit_with_gil
from streamnb._jit.structs import KernelStruct
from streamnb.features.keys import PRIOR_KEY
from streamnb.features.schema import FeatureSchema
from streamnb.scoring.basket.inputs import SEGMENT, SEGMENT_SIZE, TREND
from streamnb.scoring.blend import TERM_PROVIDERS, Blend
from streamnb.scoring.factor_terms import CountTerms
from streamnb.scoring.term_table import TermLayout
from streamnb.scoring.terms import NO_FACTOR, Term, ValueBatch, ValueTermProvider
from streamnb.state.aggregated_counts import AggregatedCounts
from streamnb.state.orders.reading import sum_order_row

_SIZE_PRIOR_ORDERS = 10.0


class OrderSizeTerms(ValueTermProvider):
    """The log ratio of a value's mean order size to that of all orders, in a row's first cell."""

    default_weights: ClassVar = {"order_size": 0.0}

    def fill_rows(self, counts: AggregatedCounts, values: ValueBatch, rows: Array) -> None:
        _fill_size_rows(counts.struct, values.keys, rows)


class BasketTerms:
    def __init__(self, schema: FeatureSchema, blend: Blend) -> None:
        self.layout, self._blend = TermLayout(schema, [*TERM_PROVIDERS, OrderSizeTerms]), blend
        self._indexes, terms = self.layout.get_indexes(blend.terms), self.layout.terms
        is_count = [term.name in CountTerms.default_weights for term in blend.terms]
        self._is_count = np.array(is_count, bool)
        self._size_indexes = self.layout.get_indexes(
            Term("order_size", term.factor)
            for term in blend.terms
            if term.factor != NO_FACTOR and term.name in CountTerms.default_weights
        )
        # For each term: the row of the inputs to which it adds.
        self.input_rows = np.array([TREND if t.factor == NO_FACTOR else SEGMENT for t in terms])
        self.input_rows[[term.name == "order_size" for term in terms]] = SEGMENT_SIZE

    def compute_weights(self, is_present: Array) -> Array:
        """Return the blend's weights. A factor's order size has the weight of its counts."""
        weights, blend_weights = (
            np.zeros(len(self.input_rows)),
            self._blend.compute_weights(is_present),
        )
        weights[self._indexes] = blend_weights
        np.add.at(weights, self._size_indexes, blend_weights[self._is_count])
        return weights


@jit_with_gil
def _fill_size_rows(order_sum: KernelStruct, keys: Array, rows: Array) -> None:
    all_orders = sum_order_row(order_sum, PRIOR_KEY)
    mean_size = max(all_orders.categories / max(all_orders.orders, 1e-300), 1.0)
    for value in range(len(keys)):
        totals = sum_order_row(order_sum, keys[value])
        size = (totals.categories / mean_size + _SIZE_PRIOR_ORDERS) / (
            totals.orders + _SIZE_PRIOR_ORDERS
        )
        rows[value, 0, 0] = math.log(size)
