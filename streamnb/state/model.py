"""A model is the sum of its shards. It owns the lock that separates readers from the writer."""

import itertools
import math
import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import Any

import numpy as np
from msgspec.structs import replace

from streamnb import limits
from streamnb.errors import EmptyModelError
from streamnb.features.order_batch import OrderBatch
from streamnb.features.schema import FeatureSchema
from streamnb.normalization.timestamps import format_timestamp
from streamnb.settings import ModelSettings
from streamnb.state.aggregated_counts import AggregatedCounts
from streamnb.state.clock import MAX_JUMP_HALF_LIVES
from streamnb.state.component import StateComponent
from streamnb.state.count_table import CountTable
from streamnb.state.imported_orders import ImportedOrders
from streamnb.state.orders.changes import join_baskets
from streamnb.state.orders.component import OrderCounts
from streamnb.state.progress import Tallies
from streamnb.state.shard import Shard, TableKind
from streamnb.state.shard_group import ShardGroup


class ReadView:
    """One consistent state of a model, valid within the `model.read()` block that returned it.

    Blocks share a view until the model changes, so values in `cache` never need invalidation.
    """

    def __init__(
        self,
        schema: FeatureSchema,
        shards: Mapping[str, Shard],
        closed: ShardGroup,
        open_shards: list[Shard],
    ) -> None:
        self.schema, self.shards = schema, shards
        self._closed, self._open = closed, ShardGroup(open_shards)
        self.cache: dict[object, Any] = {}

    @cached_property
    def tallies(self) -> Tallies:
        return Tallies.sum([self._closed.tallies, self._open.tallies])

    @cached_property
    def line_count(self) -> int:
        count = self._closed.line_count + self._open.line_count
        # Returns of single units can outnumber the lines, and a category with a count has a line.
        return max(count, 0) or (self.tallies.refunds and len(self.counts.category_codes))

    def list_components[Component: StateComponent](self, kind: type[Component]) -> list[Component]:
        return [shard.get_component(kind) for shard in self.shards.values()]

    def list_tables(self, kind: TableKind = TableKind.LINES) -> list[CountTable]:
        """Return tables whose sum is that of all shards, without the pending orders."""
        return self._closed.sum_tables(kind) + self._open.list_tables(kind)

    @cached_property
    def confirmed_now(self) -> float:
        """The latest clock time of any shard, or -inf."""
        return max(self._closed.now, self._open.now)

    @cached_property
    def _pending_batches(self) -> list[OrderBatch]:
        return self._closed.pending_batches + self._open.pending_batches

    @cached_property
    def now(self) -> float:
        """`confirmed_now`, or the median time of the pending orders if no clock has started."""
        if self.confirmed_now > -math.inf:
            return self.confirmed_now
        batches = [orders.times.tolist() for orders in self._pending_batches]
        times = sorted(itertools.filterfalse(math.isnan, itertools.chain(*batches)))
        return float(times[(len(times) - 1) // 2]) if times else -math.inf

    @cached_property
    def latest_time(self) -> float:
        """The latest effective time of any order that is not an outlier, or -inf."""
        return max(self.now, self._closed.latest_time, self._open.latest_time)

    def assign_provisional_times(self, pending_orders: OrderBatch) -> OrderBatch:
        """Return the orders with `now` for each time that is a jump for the whole model."""
        horizon = self.latest_time + MAX_JUMP_HALF_LIVES * self.schema.half_life
        times = np.where(pending_orders.times <= horizon, pending_orders.times, self.now)
        return replace(pending_orders, times=times)

    @cached_property
    def counts(self) -> AggregatedCounts:
        """The sum of all count tables and pending orders."""
        tables = self.list_tables()
        if orders := self._provisional_orders:
            tables.append(CountTable(self.schema))
            tables[-1].update(orders, ())
        return AggregatedCounts(self.schema, tables, self.now)

    @cached_property
    def _provisional_orders(self) -> OrderBatch | None:
        batches = self._pending_batches
        return self.assign_provisional_times(OrderBatch.concatenate(batches)) if batches else None

    @cached_property
    def uncounted_orders(self) -> OrderCounts | None:
        """The counts of the pending orders, and the pairs of each shard's last order."""
        baskets = self._closed.open_baskets + self._open.open_baskets
        if not (baskets or self._provisional_orders):
            return None
        counts = OrderCounts(self.schema)
        counts.co_purchases.add_baskets(join_baskets(baskets))
        if self._provisional_orders:
            counts.update(self._provisional_orders, ())
            counts.close_basket()
        return counts

    def list_order_tables(self, kind: TableKind) -> list[CountTable]:
        """Like `list_tables`, with `uncounted_orders`."""
        tables = self.list_tables(kind)
        if (self._provisional_orders or kind is TableKind.CO_PURCHASES) and self.uncounted_orders:
            tables.append(self.uncounted_orders.tables[kind - TableKind.ORDER_ADJUSTMENTS])
        return tables

    @cached_property
    def order_counts(self) -> AggregatedCounts:
        """Like `counts`, with the orders that contain a category instead of its lines."""
        return self.counts.add_adjustments(self.list_order_tables(TableKind.ORDER_ADJUSTMENTS))

    def check_not_empty(self) -> None:
        if not len(self.counts.category_codes):
            raise EmptyModelError(
                "Nothing learned yet. Run `streamnb learn` or `streamnb consume` first."
            )

    @cached_property
    def latest_time_text(self) -> str | None:
        return format_timestamp(self.latest_time) if math.isfinite(self.latest_time) else None


class _ReadContext:
    """A reusable context manager. A generator-based one would add a microsecond to each query."""

    __slots__ = ("_acquire", "_release", "view")

    def __init__(self, lock: threading.RLock, view: ReadView) -> None:
        self._acquire, self._release, self.view = lock.acquire, lock.release, view

    def __enter__(self) -> ReadView:
        self._acquire()
        return self.view

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._release()


class Model:
    """Thread-safe. `read` and `apply` blocks exclude other threads, and may be nested."""

    def __init__(
        self,
        settings: ModelSettings,
        value_limit: int = limits.MAX_DISTINCT_VALUES,
        aliases: Mapping[str, str] = {},
    ) -> None:
        self._lock, self.settings = threading.RLock(), settings
        self.schema = FeatureSchema(settings, value_limit, self._lock, aliases)
        self._shards: dict[str, Shard] = {}
        self._closed, self._open_shards = ShardGroup([]), list[Shard]()
        self._read_context = _ReadContext(self._lock, self._create_view())
        self.change_count = 0  # for detecting a change without the lock
        # A cache for the thread that modifies shards, by partition name.
        self.imported: dict[str, ImportedOrders] = {}

    def _create_view(self) -> ReadView:
        return ReadView(self.schema, self._shards, self._closed, self._open_shards)

    def _set_shards(self, shards: Mapping[str, Shard]) -> None:
        # A fixed order of summation gives the same floating-point result in every process.
        self._shards = dict(sorted(shards.items()))
        self._open_shards = [shard for shard in self._shards.values() if not shard.is_closed]
        closed_shards = [shard for shard in self._shards.values() if shard.is_closed]
        if closed_shards != self._closed.shards:
            self._closed = ShardGroup(closed_shards)

    def read(self) -> AbstractContextManager[ReadView]:
        return self._read_context

    @contextmanager
    def apply(self) -> Iterator[Mapping[str, Shard]]:
        """Yield the shards by source id for modification, and then replace the view."""
        with self._lock:
            try:
                yield self._shards
            finally:
                self._read_context.view = self._create_view()
                self.change_count += 1

    def put_shard(self, shard: Shard) -> Shard:
        """Add `shard`, or replace the one with its source id."""
        with self.apply() as shards:
            self._set_shards({**shards, shard.source_id: shard})
        return shard

    def drop_shard(self, source_id: str) -> None:
        with self.apply() as shards:
            self._set_shards({key: shard for key, shard in shards.items() if key != source_id})

    def get_shard(self, source_id: str) -> Shard:
        """Return a shard without the lock. Only the thread that modifies it may use it."""
        return self._shards[source_id]

    def find_shard(self, source_id: str) -> Shard | None:
        """Like `get_shard`, but returns None if the model has no such shard."""
        return self._shards.get(source_id)

    def get_offsets(self) -> dict[str, int]:
        """Return the next offset of each shard, by source id."""
        return {source_id: shard.cursor.offset for source_id, shard in self._shards.items()}

    @property
    def line_count(self) -> int:
        """The lines learned, minus refunded lines."""
        with self.read() as view:
            return view.line_count

    def get_tallies(self) -> Tallies:
        with self.read() as view:
            return replace(view.tallies)
