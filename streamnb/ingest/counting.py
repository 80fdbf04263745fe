"""Turns filtered rows into the orders that change the counts, through any ledger."""

import math
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from streamnb._jit.arrays import Array
from streamnb.features import order_changes as changes
from streamnb.features.keys import RECENCY_FACTOR, RECENCY_TRAITS
from streamnb.features.order_batch import (
    CORRECTION,
    FLAGS_DTYPE,
    LINES_ONLY,
    ORDER_ONLY,
    REFUND,
    InactiveFactors,
    OrderBatch,
)
from streamnb.features.schema import FeatureSchema
from streamnb.ingest.filters import FilteredRows
from streamnb.normalization.timestamps import DAY_SECONDS
from streamnb.spec.sources import Source
from streamnb.spec.timeline import Segment
from streamnb.state.imported_orders import EarlierOrders, ImportedOrders
from streamnb.state.ledger.component import OrderLedger, RowOrderLedger
from streamnb.state.ledger.lifecycle import LedgerInput
from streamnb.state.ledger.operations import LedgerRules
from streamnb.state.pending_orders import TimeRules
from streamnb.state.shard import Shard

_UNLIMITED_DAYS = 10**7


class ResolvedRows(NamedTuple):
    orders: OrderBatch  # for `shard.count_orders`
    changes: OrderBatch  # the same, before database rows are assembled into orders
    origins: Array | None  # the filtered row of each of `changes`, or None if they correspond


def resolve_rows(
    shard: Shard,
    source: Source,
    segment: Segment,
    rows: FilteredRows,
    earlier: EarlierOrders,
    has_catalogue: bool,
) -> ResolvedRows:
    """Return the orders that change the counts, and tally them."""
    parsed, config = rows.parsed, segment.parser_config
    is_sampled_by_time = bool(source.kind != "partition" and config.events.time)
    rules = TimeRules(config.max_time, source.created_at, is_sampled_by_time)
    orders = replace(parsed.orders, times=np.fmin(parsed.effective_times, parsed.orders.times))
    if not parsed.changes:
        shard.tallies.lines += int(np.sign(orders.weights).sum())
        shard.tallies.orders += int(np.count_nonzero(orders.flags == 0))
        shard.tallies.refunds += int(np.count_nonzero(orders.flags == REFUND))
        orders = replace(orders, times=shard.assign_times(orders, rules))
        return ResolvedRows(orders, orders, None)
    # Rows that add nothing, whatever their time, do not advance the clock.
    times = orders.times.copy()
    is_timed = ~parsed.is_empty & (rows.conditions & (changes.UNDONE | changes.BEFORE_CUTOVER) == 0)
    times[is_timed] = shard.assign_times(orders.filter(is_timed), rules)
    ledger_rules = _create_ledger_rules(shard.schema, source, segment, earlier.files, has_catalogue)
    row_changes, has_row_orders = parsed.changes, bool(config.events.row and config.events.order)
    if has_row_orders:  # a row that moves to another order has changed, even if its line has not
        salts = np.repeat(orders.order_keys & 2**31 - 1, orders.sizes).astype(np.int32)
        row_changes = row_changes._replace(products=row_changes.products ^ salts)
    arrays = orders.codes, times, orders.flags, orders.bounds, orders.categories, orders.weights
    orders, origins, tallies = shard.get_component(OrderLedger).apply_changes(
        LedgerInput(*arrays, *row_changes, parsed.orders.times, rows.conditions),
        earlier.files.table,
        earlier.log.table,
        ledger_rules,
    )
    shard.tallies.add(tallies)
    orders.order_keys = parsed.orders.order_keys[origins]
    if not has_row_orders:
        return ResolvedRows(orders, orders, origins)
    # An update that moves a row to another order subtracts it from the order of its old state.
    is_moved = parsed.changes.operations[origins] == changes.UPDATE
    is_moved &= np.roll(parsed.changes.operations, 1)[origins] == changes.RETRACT_PREVIOUS
    is_moved &= orders.weights[orders.bounds[:-1]] < 0
    orders.order_keys[is_moved] = parsed.orders.order_keys[origins[is_moved] - 1]
    lines = orders.filter(orders.flags & ORDER_ONLY == 0)
    return ResolvedRows(_assemble_orders(shard, lines, earlier, ledger_rules), orders, origins)


def _assemble_orders(
    shard: Shard, rows: OrderBatch, earlier: EarlierOrders, rules: LedgerRules
) -> OrderBatch:
    """Return the signed database `rows`, each followed by the change of the order that has it."""
    flags, keys = rows.flags & ~FLAGS_DTYPE(LINES_ONLY), rows.order_keys
    additions = changes.OrderChanges(
        np.full(len(rows), changes.ADD, np.uint8),
        keys,
        keys,
        np.full(len(rows.weights), changes.NO_PRODUCT, np.int32),
        rows.weights,
    )
    arrays = rows.codes, rows.times, flags, rows.bounds, rows.categories, rows.weights
    # Without versions, the rows of a key are one order, however far apart they are.
    versions, conditions = np.full(len(rows), math.nan), np.zeros(len(rows), np.uint8)
    orders, origins, _ = shard.get_component(RowOrderLedger).apply_changes(
        LedgerInput(*arrays, *additions, versions, conditions),
        earlier.files.row_order_table,
        earlier.log.row_order_table,
        rules._replace(adds_lines=True, keeps_keys=False, repeats_files=False),
    )
    is_order = orders.flags & LINES_ONLY == 0
    orders = replace(orders, flags=orders.flags | ORDER_ONLY | CORRECTION).filter(is_order)
    both = OrderBatch.concatenate([replace(rows, flags=flags | LINES_ONLY), orders])
    return both.take(np.argsort(np.append(np.arange(len(rows)), origins[is_order]), kind="stable"))


def _create_ledger_rules(
    schema: FeatureSchema,
    source: Source,
    segment: Segment,
    imported: ImportedOrders,
    has_catalogue: bool,
) -> LedgerRules:
    config, is_file = segment.parser_config, source.kind == "file"
    events = config.events
    is_export = is_file or (events.has_partial_orders and not (events.id or events.row))
    has_event_ids = imported.has_ids and events.id not in (None, events.ledger_key)
    return LedgerRules(
        is_file=is_file,
        continues_predecessors=source.kind == "python",
        window_days=_UNLIMITED_DAYS if is_file else math.ceil(events.ledger_window / DAY_SECONDS),
        keeps_keys=is_file or events.is_changelog,
        has_line_lists=bool(events.lines),
        adds_lines=not events.replaces_orders,
        has_catalogue=has_catalogue,
        is_cancellation_final=not events.row,
        # An export may list a cancelled order without its purchase.
        subtracts_unmatched_cancellation=not (events.restates and is_export),
        repeats_files=not (events.replaces_orders or has_event_ids) and config.since is None,
        deduplicates_lines=not events.replaces_orders and events.id == events.ledger_key,
        last_file_key=imported.last_key,
        addition_count=len(segment.additions),
        time_trait_count=len(schema.settings.time_traits),
        canonical_categories=schema.map_aliases(config.aliases),
    )


def list_inactive_factors(schema: FeatureSchema, segment: Segment) -> InactiveFactors:
    """An absent trait is parsed as unknown, but a joint factor must skip the orders before it."""
    min_ages = {
        traits: age
        for age, factors in reversed(list(enumerate(reversed(segment.additions), 1)))
        for traits in factors
    }
    min_ages |= dict.fromkeys(segment.absent_factors, 0)
    joint_factors = [
        (schema.factors.index(traits), age)
        for traits, age in min_ages.items()
        if len(traits) > 1 and traits in schema.factors
    ]
    if RECENCY_TRAITS in min_ages:
        return [*joint_factors, (RECENCY_FACTOR, min_ages[RECENCY_TRAITS])]
    return joint_factors
