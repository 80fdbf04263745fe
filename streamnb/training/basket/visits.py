"""Fits how a returning customer's chance to place the next order depends on their order counts."""

import numpy as np

from streamnb._jit.arrays import Array
from streamnb._jit.hash_index import ABSENT
from streamnb._jit.structs import KernelStruct
from streamnb.features.keys import PRIOR_KEY, pack_key
from streamnb.features.vocabulary import UNKNOWN_CODE
from streamnb.scoring.basket.fit import DEFAULT_VISIT_WEIGHTS
from streamnb.state.aggregated_counts import AggregatedCounts
from streamnb.state.model import Model
from streamnb.state.orders.reading import sum_order_row

PRIOR_ORDERS, ITERATIONS = 10.0, 200


class VisitHistory:
    """For each order of a customer: their share of all customers' counts of each kind."""

    def __init__(self, model: Model, has_recency: bool) -> None:
        self._model, self._column, self._has_recency = (
            model,
            model.schema.customer_column,
            has_recency,
        )
        self._totals, self._shares = np.zeros(3), list[Array]()

    def start_block(self, counts: AggregatedCounts, recency_sum: KernelStruct) -> None:
        if self._column != ABSENT:
            everyone, anonymous = (
                sum_order_row(counts.struct, key)
                for key in (PRIOR_KEY, pack_key(self._column, UNKNOWN_CODE))
            )
            self._totals[0] = sum_order_row(recency_sum, PRIOR_KEY).orders
            self._totals[1] = everyone.decayed_orders - anonymous.decayed_orders
            self._totals[2] = everyone.orders - anonymous.orders

    def add_orders(self, codes: Array, histories: Array) -> None:
        if self._column != ABSENT:
            histories = histories[codes[:, self._column] > UNKNOWN_CODE]
            histories = np.fmin(
                histories, histories[:, 2:]
            )  # a wrong time inflates a decayed count
            self._shares.append(histories / np.maximum(np.maximum(self._totals, histories), 1e-300))

    def fit_weights(self) -> tuple[Array, float]:
        """Return the `visit_weights`, by expectation maximization, and the `returning_share`."""
        prior = np.array(DEFAULT_VISIT_WEIGHTS)
        if not sum(map(len, self._shares)):
            return prior, 1.0
        shares = np.concatenate(self._shares) * [self._has_recency, 1, 1]
        with self._model.read() as view:
            customer_count = len(view.counts.list_keys(self._column))
        is_new = shares[:, 2] == 0
        customer_counts = np.maximum(customer_count - is_new[::-1].cumsum()[::-1], 1)
        shares, weights = np.column_stack([shares, 1 / customer_counts])[~is_new], np.full(4, 0.25)
        for _ in range(ITERATIONS):
            parts = shares * weights
            weights = (parts / parts.sum(axis=1, keepdims=True)).sum(axis=0) + PRIOR_ORDERS * prior
            weights /= weights.sum()
        recent = is_new[len(is_new) // 2 :]
        return weights, float(1 - recent.sum() / (len(recent) + 1))
