"""The order keys and event ids of closed sources, which later ones read like a lookup table."""

from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from streamnb._jit.arrays import Array
from streamnb._jit.hash_index import ABSENT, add_keys, create_index, find_keys
from streamnb._jit.structs import KernelStruct
from streamnb.features.order_batch import NO_ID
from streamnb.features.schema import FeatureSchema
from streamnb.state.clock import Clock
from streamnb.state.deduplication import EventIdWindow
from streamnb.state.ledger import table as tables
from streamnb.state.ledger.component import OrderLedger, RowOrderLedger
from streamnb.state.pending_orders import PendingOrders
from streamnb.state.shard import Shard


class ImportedOrders:
    """A later source's entry for an order replaces an earlier one's."""

    def __init__(self, schema: FeatureSchema) -> None:
        self._schema, self._ids = schema, create_index()
        self.offsets: list[tuple[str, int]] = []  # the source id and end offset of each shard
        self.last_key, self.has_ids = NO_ID, False
        self._id_spans: list[tuple[float, float]] = []

    @cached_property
    def table(self) -> KernelStruct:
        return tables.create_table(len(self._schema.traits))

    @cached_property
    def row_order_table(self) -> KernelStruct:
        return tables.create_table(len(self._schema.traits))

    def add_shard(self, source_id: str, end: int, shard: Shard, is_file: bool) -> None:
        self.offsets.append((source_id, end))
        if last_key := (ledger := shard.get_component(OrderLedger)).get_last_key():
            resolve_times = shard.get_component(PendingOrders).resolve_times
            ledger.append_entries_to(self.table, resolve_times)
            if (row_orders := shard.get_component(RowOrderLedger)).get_last_key():
                row_orders.append_entries_to(self.row_order_table, resolve_times)
        self.last_key = last_key
        if len(ids := shard.get_component(EventIdWindow).get_ids()):
            add_keys(self._ids, ids)
            clock, self.has_ids = shard.get_component(Clock), True
            is_dated = is_file and clock.earliest <= clock.max_seen_time
            self._id_spans.append(
                (clock.earliest, clock.max_seen_time) if is_dated else (0, np.inf)
            )

    def match_ids(self, ids: Array, times: Array) -> Array:
        """Return whether each event is known. At a time that no file covers, its id was reused."""
        if not self.has_ids:
            return np.zeros(len(ids), bool)
        starts, ends = np.array(sorted([(-np.inf, -np.inf), *self._id_spans])).T
        is_later = times > np.maximum.accumulate(ends)[np.searchsorted(starts, times, "right") - 1]
        is_match: Array = (find_keys(self._ids, ids) != ABSENT) & (ids != NO_ID) & ~is_later
        return is_match

    def match_keys(self, keys: Array) -> Array:
        return tables.contains_keys(self.table, keys)


class EarlierOrders(NamedTuple):
    """What a source must not count again."""

    files: ImportedOrders
    log: ImportedOrders  # of the same partition, before a gap or a rotation


def count_shared_orders(shards: Iterable[Shard], other_shards: Iterable[Shard]) -> int:
    """Return the number of order keys that have purchased lines in both groups of shards."""
    keys = []
    for group in (shards, other_shards):
        digests = [shard.get_component(OrderLedger).compute_digests() for shard in group]
        keys.append(np.concatenate([[NO_ID], *(d.keys[d.products != 0] for d in digests)]))
    return len(np.intersect1d(keys[0], keys[1])) - 1
