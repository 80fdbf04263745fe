"""The most recent purchases of a shard, which the scorers are fitted on."""

import copy
from collections import deque
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from msgspec.structs import replace

from streamnb import limits
from streamnb._jit.arrays import Array, compute_bounds
from streamnb.features.order_batch import CONTINUES, CORRECTION, REFUND, InactiveFactors, OrderBatch
from streamnb.features.schema import FeatureSchema
from streamnb.features.vocabulary import ERASED_CODE
from streamnb.state.code_mapping import CodeReader, CodeWriter
from streamnb.state.component import StateComponent
from streamnb.state.uniform_sample import UniformSample

_MAX_BATCHES = 256


class OrderSample(StateComponent):
    """Retains whole batches, and truncates them only when read, which is rare.

    It has the last orders or, with `is_by_time`, those with the latest times in any row order.
    Undated orders are sampled uniformly.
    """

    stored_fields = ("sample", "uniform_sample")
    is_by_time = False

    def __init__(self, schema: FeatureSchema) -> None:
        super().__init__(schema)
        self._undated = UniformSample(OrderBatch.create_empty(len(schema.traits)))
        self._reset(self._undated.orders)

    def _reset(self, orders: OrderBatch) -> None:
        self._order_count, self._line_count = len(orders.starts), len(orders.weights)
        self._batches = deque([(orders, self._order_count)])
        self._is_truncated = True

    def get_orders(self) -> OrderBatch:
        """Return the sample, which does not depend on how the orders were batched."""
        undated = self._undated.orders.take(np.argsort(-self._undated.priorities, kind="stable"))
        return OrderBatch.concatenate([undated, self._get_dated_orders()])

    def _get_dated_orders(self) -> OrderBatch:
        orders = OrderBatch.concatenate([batch for batch, _ in self._batches])
        if self._is_truncated:
            return orders
        if not self.is_by_time:
            return take_recent_orders(orders)
        # Orders of the same time count as one, since their rows may be in any order.
        rows = np.argsort(orders.times, kind="stable")
        is_first = np.diff(orders.times[rows], prepend=-1) != 0
        bounds = compute_bounds(orders.sizes[rows])
        # The row that exceeds the line limit stays, or an earlier one could later take its lines.
        return orders.take(
            rows[_find_first_row(np.flatnonzero(is_first), bounds, is_covering=True) :]
        )

    def update(self, orders: OrderBatch, inactive_factors: InactiveFactors) -> None:
        if orders.flags.any():
            orders = orders.filter(orders.flags & (REFUND | CORRECTION) == 0)
            orders = replace(orders, flags=orders.flags & CONTINUES)
        orders = _anonymize_erased(orders)
        if (is_undated := np.isnan(orders.times)).any():
            self._undated = self._undated.add_orders(orders.filter(is_undated))
            orders = orders.filter(~is_undated)
        if not len(orders):
            return
        order_count = len(orders) - int(np.count_nonzero(orders.flags))
        self._batches.append((orders, order_count))
        self._order_count += order_count
        self._line_count += len(orders.weights)
        self._is_truncated = False
        while not self.is_by_time and (
            self._order_count - self._batches[0][1] > limits.SAMPLE_ORDERS
            or self._line_count - len(self._batches[0][0].weights) > limits.SAMPLE_LINES
        ):
            oldest, order_count = self._batches.popleft()
            self._order_count -= order_count
            self._line_count -= len(oldest.weights)
        is_full = self.is_by_time and self._line_count > 4 * limits.SAMPLE_LINES
        if is_full or len(self._batches) > _MAX_BATCHES:
            self._reset(self._get_dated_orders())

    def copy(self) -> Self:
        duplicate = copy.copy(self)
        duplicate._batches = self._batches.copy()
        return duplicate

    def serialize(self, writer: CodeWriter) -> dict[str, Any]:
        dated, undated = writer.write_orders(self._get_dated_orders()), self._undated._asdict()
        undated["orders"] = writer.write_orders(self._undated.orders)
        return {"sample": dated, "uniform_sample": undated}

    def deserialize(self, fields: Mapping[str, Any], reader: CodeReader) -> None:
        orders, undated = reader.read_orders(fields["sample"]), fields["uniform_sample"]
        if undated:
            self._undated = UniformSample(
                **undated | {"orders": reader.read_orders(undated["orders"])}
            )
        if (is_undated := np.isnan(orders.times)).any():  # format 1 has a single sample
            self._undated = self._undated.add_orders(orders.filter(is_undated))
        self._reset(orders.filter(~is_undated))

    def erase(self) -> None:
        self._undated = self._undated._replace(orders=_anonymize_erased(self._undated.orders))
        self._reset(_anonymize_erased(self._get_dated_orders()))


def take_recent_orders(orders: OrderBatch) -> OrderBatch:
    """Return a copy of the last rows that are within the sample's order and line limits."""
    return orders.take(np.arange(_find_first_row(orders.starts, orders.bounds), len(orders)))


def _find_first_row(starts: Array, bounds: Array, is_covering: bool = False) -> int:
    start_by_orders = starts[-limits.SAMPLE_ORDERS] if len(starts) >= limits.SAMPLE_ORDERS else 0
    start_by_lines = np.searchsorted(bounds, bounds[-1] - limits.SAMPLE_LINES) - is_covering
    return int(max(start_by_orders, start_by_lines))


def _anonymize_erased(orders: OrderBatch) -> OrderBatch:
    """Erase every trait of a row that has an erased value, as the others could identify it."""
    if orders.codes.min(initial=0) > ERASED_CODE:
        return orders
    has_erased = (orders.codes == ERASED_CODE).any(axis=1, keepdims=True)
    return replace(orders, codes=np.where(has_erased, np.int32(ERASED_CODE), orders.codes))
