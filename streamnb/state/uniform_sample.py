"""A sample of undated orders, whose last rows may be atypical, as in a sorted file."""

from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from streamnb import limits
from streamnb._jit.arrays import Array
from streamnb.features.order_batch import CONTINUES, FLAGS_DTYPE, NEAR_CUT, NO_ID, OrderBatch

# Adjacent rows are sampled together. Without an order key, they may be the lines of one order.
RUN_ORDERS, MARGIN_ORDERS = 128, 16
MAX_PRIORITY = 2**31


class UniformSample(NamedTuple):
    """Has every order with a priority below `threshold`. A priority is a hash."""

    orders: OrderBatch
    priorities: Array = np.empty(0, np.int64)  # for each row
    threshold: int = MAX_PRIORITY
    seen_count: int = 0  # of orders

    def add_orders(self, orders: OrderBatch) -> UniformSample:
        numbers = self.seen_count - 1 + np.cumsum(orders.flags & CONTINUES == 0)
        keys = np.where(orders.order_keys == NO_ID, numbers // RUN_ORDERS, orders.order_keys)
        # Fibonacci hashing spreads the sampled runs evenly.
        priorities = (keys * -0x61C8864680B583EB >> 33) & (MAX_PRIORITY - 1)
        sample = self._replace(seen_count=int(numbers[-1]) + 1)
        if not (is_sampled := priorities < self.threshold).any():
            return sample
        is_near_cut = (numbers >= MARGIN_ORDERS) & (
            (numbers + MARGIN_ORDERS) % RUN_ORDERS < 2 * MARGIN_ORDERS
        )
        is_near_cut &= (orders.order_keys == NO_ID) & (orders.sizes == 1)
        orders = replace(orders, flags=orders.flags | is_near_cut * FLAGS_DTYPE(NEAR_CUT))
        return sample._replace(
            orders=OrderBatch.concatenate([self.orders, orders.filter(is_sampled)]),
            priorities=np.append(self.priorities, priorities[is_sampled]),
        ).truncate()

    def truncate(self) -> UniformSample:
        """Lower the threshold until the sample is within the order and line limits."""
        orders = self.orders
        if (
            len(orders.starts) <= limits.SAMPLE_ORDERS
            and len(orders.weights) <= limits.SAMPLE_LINES
        ):
            return self
        rows = np.argsort(self.priorities, kind="stable")
        is_over = np.cumsum(orders.flags[rows] & CONTINUES == 0) > limits.SAMPLE_ORDERS
        is_over |= np.cumsum(orders.sizes[rows]) > limits.SAMPLE_LINES
        # The first run stays, even if it exceeds a limit alone.
        threshold = int(max(self.priorities[rows[is_over.argmax()]], self.priorities[rows[0]] + 1))
        is_kept = self.priorities < threshold
        return UniformSample(
            orders.filter(is_kept), self.priorities[is_kept], threshold, self.seen_count
        )
