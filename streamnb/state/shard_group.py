"""Aggregates of several shards. Those of closed shards outlive a read view."""

import math
from collections.abc import Sequence
from functools import cached_property

from streamnb.features.order_batch import OrderBatch
from streamnb.state.clock import Clock
from streamnb.state.count_table import CountTable
from streamnb.state.orders.changes import OpenBasket
from streamnb.state.orders.component import OrderCounts
from streamnb.state.pending_orders import PendingOrders
from streamnb.state.progress import Tallies
from streamnb.state.shard import Shard, TableKind

# A query reads every table, so those of many closed shards are summed. A large one is not copied.
MIN_SUMMED_TABLES, MAX_SUMMED_CELLS = 3, 2_000_000


class ShardGroup:
    """Valid until one of `shards` changes."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        self.shards, self._summed_tables = shards, dict[TableKind, list[CountTable]]()

    @cached_property
    def tallies(self) -> Tallies:
        return Tallies.sum(shard.tallies for shard in self.shards)

    @cached_property
    def line_count(self) -> int:
        return sum(shard.tallies.lines for shard in self.shards)

    @cached_property
    def now(self) -> float:
        return max((shard.get_component(Clock).now for shard in self.shards), default=-math.inf)

    @cached_property
    def latest_time(self) -> float:
        times = (shard.get_component(Clock).latest_inlier for shard in self.shards)
        return max(times, default=-math.inf)

    @cached_property
    def pending_batches(self) -> list[OrderBatch]:
        batches = [shard.get_component(PendingOrders).orders for shard in self.shards]
        return [OrderBatch.concatenate(batches)] if (batches := list(filter(len, batches))) else []

    @cached_property
    def open_baskets(self) -> list[OpenBasket]:
        baskets = (shard.get_component(OrderCounts).open_basket for shard in self.shards)
        return [basket for basket in baskets if len(basket.categories) > 1]

    def list_tables(self, kind: TableKind) -> list[CountTable]:
        return [shard.list_tables()[kind] for shard in self.shards]

    def sum_tables(self, kind: TableKind) -> list[CountTable]:
        """Return tables with the same sum as `list_tables`."""
        if kind not in self._summed_tables:
            self._summed_tables[kind] = _sum_small_tables(self.list_tables(kind))
        return self._summed_tables[kind]


def _sum_small_tables(tables: list[CountTable]) -> list[CountTable]:
    small = [table for table in tables if table.allocated_cell_count <= MAX_SUMMED_CELLS]
    if len(small) < MIN_SUMMED_TABLES:
        return tables
    total = type(small[0])(small[0].schema, max(table.landmark for table in small))
    for table in small:
        total.add_table_rows(table, table.keys)
    return [total, *(table for table in tables if table.allocated_cell_count > MAX_SUMMED_CELLS)]
