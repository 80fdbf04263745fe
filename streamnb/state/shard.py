"""Everything learned from one source, together with the offset that it reaches.

Invariant: a shard depends only on its log and its spec, never on how the log was chunked.
"""

import copy
from collections.abc import Collection
from enum import IntEnum
from typing import Any, cast

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from streamnb._jit.arrays import Array
from streamnb.features.keys import RECENCY_TRAITS
from streamnb.features.order_batch import InactiveFactors, OrderBatch
from streamnb.features.schema import FeatureSchema
from streamnb.settings import ModelSettings
from streamnb.spec.erasure_list import ErasureList
from streamnb.state.clock import Clock
from streamnb.state.code_mapping import CodeReader, CodeWriter
from streamnb.state.component import StateComponent
from streamnb.state.count_table import CountTable
from streamnb.state.deduplication import EventIdWindow
from streamnb.state.ledger.component import OrderLedger, RowOrderLedger
from streamnb.state.open_order import OpenOrder
from streamnb.state.orders.component import OrderCounts
from streamnb.state.orders.estimate import estimate_order_counts
from streamnb.state.pending_orders import PendingOrders, TimeRules
from streamnb.state.progress import Cursor, RejectionRun, Tallies
from streamnb.state.sample import OrderSample

# The order of this list determines the canonical numbering of values, so append to it.
COMPONENT_TYPES: list[type[StateComponent]] = [
    CountTable,
    Clock,
    OrderSample,
    PendingOrders,
    OpenOrder,
    EventIdWindow,
    OrderLedger,
    RowOrderLedger,
    OrderCounts,
]
_LOG_RULES = TimeRules()


class TableKind(IntEnum):
    """An index into the result of `Shard.list_tables`."""

    LINES, ORDER_ADJUSTMENTS, RECENCY, CO_PURCHASES = range(4)


class SerializedShard(Struct):
    """A shard in a canonical form that is independent of any process's codes."""

    source_id: str
    settings: ModelSettings
    cursor: Cursor
    tallies: Tallies
    rejection_run: RejectionRun
    categories: list[str]
    values: list[list[str]]  # for each trait
    fields: dict[str, Any]  # the `stored_fields` of all components

    def get_trait_values(self) -> dict[str, list[str]]:
        return dict(zip(self.settings.all_traits, self.values, strict=True))


class Shard:
    """Not thread-safe. In a model, access it within `model.read()` or `model.apply()`."""

    def __init__(self, schema: FeatureSchema, source_id: str, start: int = 0) -> None:
        self.schema, self.source_id = schema, source_id
        self.cursor, self.tallies, self.rejection_run = Cursor(start), Tallies(), RejectionRun()
        self.is_closed = False  # set if its source has ended, after which it must not change
        self._components = {kind: kind(schema) for kind in COMPONENT_TYPES}

    def get_component[Component: StateComponent](self, kind: type[Component]) -> Component:
        return cast(Component, self._components[kind])

    def list_tables(self) -> list[CountTable]:
        return [self.get_component(CountTable), *self.get_component(OrderCounts).tables]

    def add_orders(self, orders: OrderBatch, rules: TimeRules = _LOG_RULES) -> None:
        """Count orders that need no filtering."""
        self.tallies.lines += int(np.sign(orders.line_weights).sum())
        self.count_orders(replace(orders, times=self.assign_times(orders, rules)))

    def assign_times(self, rows: OrderBatch, rules: TimeRules) -> Array:
        """Return an effective time for each row, or a placeholder after an unconfirmed jump."""
        clock, pending = self.get_component(Clock), self.get_component(PendingOrders)
        clock.is_file = rules.max_time is not None
        self.get_component(OrderSample).is_by_time = rules.is_sampled_by_time
        times, convert_times = pending.assign_times(rows, clock, rules)
        if convert_times:
            self.get_component(OrderLedger).replace_times(convert_times)
            self.get_component(RowOrderLedger).replace_times(convert_times)
        return times

    def count_orders(self, orders: OrderBatch, inactive_factors: InactiveFactors = ()) -> None:
        """Count orders with the times from `assign_times`. One with a placeholder is pending."""
        orders = self.get_component(PendingOrders).add_and_take_confirmed(orders)
        self.update_components(orders, inactive_factors)

    def update_components(self, orders: OrderBatch, inactive_factors: InactiveFactors = ()) -> None:
        """Pass orders that have effective times to every component."""
        if len(orders):
            for component in self._components.values():
                component.update(orders, inactive_factors)

    def get_time_span(self) -> tuple[float, float] | None:
        """Return the earliest and latest order time without outliers, or None if undated."""
        clock, pending = self.get_component(Clock), self.get_component(PendingOrders)
        return clock.get_time_span() or clock.get_time_span(pending.times)

    def rewind_rejections(self) -> None:
        """Move the cursor back before the final run of rejections, which changed no component."""
        if (run := self.rejection_run).rejected_count:
            self.tallies.refused -= run.rejected_count - run.skipped_event_count
            self.tallies.skipped_lines -= run.skipped_line_count
            self.tallies.ignored -= run.ignored_count
            self.cursor, self.rejection_run = Cursor(run.start), RejectionRun()

    def clear(self) -> None:
        """Remove everything that was counted. The cursor and the tallies of events remain."""
        self._components = {kind: kind(self.schema) for kind in COMPONENT_TYPES}
        self.tallies.lines = 0

    def copy(self) -> Shard:
        duplicate = copy.copy(self)
        duplicate.tallies = replace(self.tallies)
        duplicate._components = {kind: part.copy() for kind, part in self._components.items()}
        return duplicate

    def reset_unexportable_components(self) -> None:
        for kind in self._components:
            if not kind.is_exportable:
                self._components[kind] = kind(self.schema)

    def serialize(self) -> SerializedShard:
        components = self._components.values()
        category_codes = [component.get_extra_category_codes() for component in components]
        category_codes.append(self.get_component(CountTable).get_category_codes())
        writer, fields = CodeWriter(self.schema, np.concatenate(category_codes)), dict[str, Any]()
        for component in components:
            fields |= component.serialize(writer)
        return SerializedShard(
            self.source_id,
            self.schema.settings,
            self.cursor,
            replace(self.tallies),
            self.rejection_run,
            writer.categories,
            writer.list_values(),
            fields,
        )

    @classmethod
    def deserialize(
        cls,
        serialized: SerializedShard,
        schema: FeatureSchema,
        erasures: ErasureList,
        reset_factors: Collection[tuple[str, ...]] = (),
    ) -> Shard:
        """Restore a shard under `schema`, without the values in `erasures`.

        A component or factor that `serialized` lacks starts empty, as do `reset_factors`.
        Missing order counts are estimated.
        """
        settings = serialized.settings
        retained_factors = set(settings.all_factors) & set(schema.factors)
        if settings.customer == schema.settings.customer:
            retained_factors.add(RECENCY_TRAITS)
        retained_factors -= set(reset_factors)
        reader = CodeReader(
            schema, settings, serialized.categories, serialized.values, erasures, retained_factors
        )
        shard = cls(schema, serialized.source_id)
        shard.cursor, shard.rejection_run = serialized.cursor, serialized.rejection_run
        shard.tallies = replace(serialized.tallies)
        for component in shard._components.values():
            if serialized.fields.keys() >= set(component.stored_fields):
                component.deserialize(serialized.fields, reader)
                component.erase()
        if not serialized.fields.get("order_counts"):
            lines, sample = shard.get_component(CountTable), shard.get_component(OrderSample)
            counts = estimate_order_counts(lines, sample.get_orders(), shard.tallies)
            shard._components[OrderCounts] = counts
        return shard
