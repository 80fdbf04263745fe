"""Collects the orders that an evaluation replays."""

import math

import numpy as np

from streamnb import limits
from streamnb._jit.arrays import Array
from streamnb.errors import ConfigError, LimitExceededError
from streamnb.features.order_batch import OrderBatch
from streamnb.features.schema import FeatureSchema
from streamnb.features.whole_orders import gather_orders
from streamnb.state.pending_orders import TimeRules
from streamnb.state.shard import Shard

_HISTORY_RULES = TimeRules(max_time=math.inf, is_sampled_by_time=True)


class OrderCollector:
    """Counts the orders before `since` at once, keeps the others, and drops those from `until`."""

    def __init__(
        self, schema: FeatureSchema, since: float | None = None, until: float | None = None
    ) -> None:
        if since is not None and until is not None and since >= until:
            raise ConfigError("The start of the evaluated period is not before its end. Swap them.")
        self.schema, self.since, self._until = schema, since, until
        self.history: dict[str, Shard] = {}  # by source id, as are the batches
        self.history_order_count = self._line_count = 0
        self._batches: dict[str, list[OrderBatch]] = {}
        self._sorted_ids: set[str] = set()

    def add_orders(self, source_id: str, orders: OrderBatch, is_file: bool = False) -> None:
        """A file's rows may be in any order, so they are sorted by time."""
        self._sorted_ids |= {source_id} if is_file else set()
        if self._until is not None:
            orders = orders.filter(~(orders.times >= self._until))
        if self.since is not None and (is_earlier := orders.times < self.since).any():
            if source_id not in self.history:
                self.history[source_id] = Shard(self.schema, f"history/{source_id}")
            self.history[source_id].add_orders(earlier := orders.filter(is_earlier), _HISTORY_RULES)
            self.history_order_count += len(gather_orders(earlier).starts)
            orders = orders.filter(~is_earlier)
        self._batches.setdefault(source_id, []).append(orders)
        self._line_count += len(orders.line_weights)
        if self._line_count > limits.MAX_EVALUATED_LINES:
            raise LimitExceededError(
                f"The input has more than {limits.MAX_EVALUATED_LINES:,} lines to evaluate. Use a"
                " shorter file, or --from and --until."
            )

    def take_orders(self) -> OrderBatch:
        """Remove the kept orders, and return them interleaved by time."""
        streams = []
        for source_id in sorted(self._batches):
            orders = gather_orders(OrderBatch.concatenate(self._batches.pop(source_id)))
            streams.append(_sort_by_time(orders) if source_id in self._sorted_ids else orders)
        return _merge_by_time(streams or [OrderBatch.create_empty(len(self.schema.traits))])


def _list_starts(orders: OrderBatch) -> Array:
    starts: Array = np.union1d([0], orders.starts)[: len(orders)]
    return starts


def _sort_by_time(orders: OrderBatch) -> OrderBatch:
    """Sort whole orders. One without a time stays after the one before it."""
    times = np.fmin.reduceat(orders.times, starts := _list_starts(orders))
    times = times[np.maximum.accumulate(np.where(np.isnan(times), 0, np.arange(len(times))))]
    times = np.repeat(np.nan_to_num(times), np.diff(starts, append=len(orders)))
    return orders if (np.diff(times) >= 0).all() else orders.take(np.argsort(times, kind="stable"))


def _merge_by_time(streams: list[OrderBatch]) -> OrderBatch:
    """Interleave whole orders by time, preserving the sequence within each stream."""
    if len(streams) == 1:
        return streams[0]
    sort_keys = []
    for orders in streams:
        times = np.maximum.accumulate(np.nan_to_num(orders.times[starts := _list_starts(orders)]))
        sort_keys.append(np.repeat(times, np.diff(starts, append=len(orders))))
    rows = np.argsort(np.concatenate(sort_keys), kind="stable")
    return OrderBatch.concatenate(streams).take(rows)
