"""Finds the parsed rows that are duplicates, undone, erased or on the other side of the cutover."""

from typing import NamedTuple

import numpy as np

from streamnb._jit.arrays import Array
from streamnb.errors import ConflictError
from streamnb.features import order_changes as changes
from streamnb.features.order_batch import NO_ID, OrderBatch
from streamnb.features.schema import FeatureSchema
from streamnb.features.vocabulary import ERASED_CODE, UNKNOWN_CODE
from streamnb.parsing.parsed_orders import ParsedOrders
from streamnb.spec.changes import Exclusion
from streamnb.spec.erasure_list import ErasureList
from streamnb.spec.model_spec import ModelSpec
from streamnb.spec.sources import UNBOUNDED
from streamnb.spec.timeline import Segment
from streamnb.state.clock import Clock
from streamnb.state.deduplication import EventIdWindow
from streamnb.state.imported_orders import EarlierOrders
from streamnb.state.ledger.component import OrderLedger
from streamnb.state.open_order import WAS_EXCLUDED, OpenOrder
from streamnb.state.shard import Shard

_UNDONE_ID_SALT = 0x5BD1E9955BD1E995


class FilteredRows(NamedTuple):
    parsed: ParsedOrders  # without erased values
    conditions: Array  # for the ledger, which also needs the undone and pre-cutover rows of a key


def filter_and_tally_rows(
    shard: Shard, spec: ModelSpec, segment: Segment, parsed: ParsedOrders, earlier: EarlierOrders
) -> FilteredRows:
    """Return the rows to count. Updates the shard's ids, and the tallies of the other rows."""
    orders, config, tallies = parsed.orders, segment.parser_config, shard.tallies
    events, open_order = config.events, shard.get_component(OpenOrder)
    if events.has_partial_orders:
        open_order.mark_continuations(orders, parsed.order_keys, ~parsed.is_empty)
    times = creation_times = orders.times
    if parsed.changes and events.is_changelog:
        is_restated = parsed.changes.operations == changes.RESTATE
        creation_times = np.where(is_restated, parsed.effective_times, times)
    if spec.sources[shard.source_id].kind == "file":
        times = creation_times  # an export has only each order's last state, which may be late
    own_times = shard.get_component(Clock).observe_times(times)
    conditions = _find_undone(shard, spec, segment, orders, own_times, creation_times)
    is_included = ~_find_duplicates(shard, spec, segment, parsed, conditions, earlier)
    is_left_out = conditions & changes.UNDONE > 0
    if config.until is not None:
        is_late = (parsed.effective_times if events.is_changelog else times) >= config.until
        is_left_out |= is_late
    if config.since is not None:
        conditions[times < config.since] |= changes.BEFORE_CUTOVER
        is_left_out |= times < config.since
        if events.replaces_orders:
            conditions[parsed.effective_times < config.since] |= changes.ORDERED_BEFORE_CUTOVER
    for codes in (orders.codes, open_order.codes):
        _mask_erased_values(shard.schema, spec.erasures, codes)

    # A row without lines changes only this tally, so that a run of such events can be read again.
    is_counted = is_included & ~is_left_out & ~parsed.is_empty
    tallies.skipped_lines += int(parsed.skipped_lines[is_counted | parsed.is_empty].sum())
    tallies.capped_lines += int(parsed.capped_lines[is_counted].sum())
    tallies.left_out += int(np.count_nonzero(is_included & is_left_out & ~parsed.is_empty))
    if parsed.changes:
        is_tracked = is_included & (parsed.changes.keys != NO_ID)
        is_tracked &= ~parsed.is_empty | (parsed.changes.operations == changes.RESTATE)
        is_counted |= is_tracked if config.until is None else is_tracked & ~is_late
        if events.id and events.id != events.ledger_key:
            conditions[parsed.ids != NO_ID] |= changes.HAS_EVENT_ID
        elif events.id:
            is_recorded = shard.get_component(EventIdWindow).contains_ids(parsed.purchase_ids)
            conditions[is_recorded] |= changes.PRECEDES_LEDGER
    if is_counted.all():
        return FilteredRows(parsed, conditions)
    return FilteredRows(parsed.take(np.flatnonzero(is_counted)), conditions[is_counted])


def _find_duplicates(
    shard: Shard,
    spec: ModelSpec,
    segment: Segment,
    parsed: ParsedOrders,
    conditions: Array,
    earlier: EarlierOrders,
) -> Array:
    events, ids = segment.parser_config.events, parsed.ids
    if not events.id:
        return np.zeros(len(ids), bool)
    # A corrected event may reuse the id of an undone one, so ids with undone values are salted.
    is_unrecorded = parsed.is_empty | (
        conditions & (changes.UNDONE | changes.UNDONE_BY_VALUE) == changes.UNDONE
    )
    for exclusion in spec.exclusions if events.id != events.ledger_key else ():
        if exclusion.start_offsets.get(shard.source_id, UNBOUNDED) <= segment.start:
            is_match = _match_values(shard.schema, spec.erasures, exclusion, parsed.orders)
            ids = np.where(is_match & (parsed.ids != NO_ID), parsed.ids ^ _UNDONE_ID_SALT, ids)
    ids = np.where(is_unrecorded, NO_ID, ids)
    is_duplicate = shard.get_component(EventIdWindow).find_duplicates(
        parsed.orders,
        ids,
        shard.get_component(OpenOrder),
        ids_are_ledger_keys=events.id == events.ledger_key,
        is_unbounded=spec.sources[shard.source_id].kind == "file",
    )
    is_imported = earlier.files.match_ids(ids, parsed.orders.times)
    shard.get_component(OrderLedger).count_imported(int(np.count_nonzero(is_imported)))
    is_duplicate |= is_imported | earlier.log.match_ids(ids, parsed.orders.times)
    shard.tallies.duplicates += int(np.count_nonzero(is_duplicate))
    return is_duplicate


def _find_undone(
    shard: Shard,
    spec: ModelSpec,
    segment: Segment,
    orders: OrderBatch,
    own_times: Array,
    creation_times: Array,
) -> Array:
    """Return the conditions of each row that concern undos."""
    schema, conditions = shard.schema, np.zeros(len(orders), np.uint8)
    last_row, by_value = (
        shard.get_component(OpenOrder).last_row,
        changes.UNDONE | changes.UNDONE_BY_VALUE,
    )
    for exclusion in segment.exclusions:
        matches = np.ones(len(orders), bool)
        if time_range := exclusion.time_ranges.get(shard.source_id):
            is_old = exclusion.format_version == 1
            times = np.fmin(own_times, creation_times) if is_old else own_times
            matches &= (time_range[0] <= times) & (times < time_range[1])
        for trait in exclusion.value_digests.keys() - schema.trait_columns.keys():
            raise ConflictError(
                f"An undo excludes orders by the trait {trait!r}, which the model no longer has, so"
                " its offsets cannot be replayed. Use a later time, or restore the trait."
            )
        if exclusion.value_digests:
            conditions[matches & _match_values(schema, spec.erasures, exclusion, orders)] |= (
                by_value
            )
        else:
            conditions[matches] |= changes.UNDONE
    if segment.exclusions and last_row[WAS_EXCLUDED]:
        # These rows inherited an erased value from the previous chunk's excluded open order.
        conditions[(orders.codes == ERASED_CODE).any(axis=1)] |= by_value
    if len(orders):
        last_row[WAS_EXCLUDED] = conditions[-1] & changes.UNDONE_BY_VALUE > 0
    events = segment.parser_config.events
    for exclusion in spec.exclusions if events.ledger_key else ():
        # A further row of an order may leave its traits blank.
        matches = _match_values(
            schema, spec.erasures, exclusion, orders, not events.replaces_orders
        )
        conditions[matches] |= changes.MATCHES_UNDO
    return conditions


def _match_values(
    schema: FeatureSchema,
    erasures: ErasureList,
    exclusion: Exclusion,
    orders: OrderBatch,
    matches_unknown: bool = False,
) -> Array:
    """Return whether each row has the exclusion's values. None does if it has no values."""
    traits = exclusion.value_digests.keys()
    matches = np.full(len(orders), bool(traits) and traits <= schema.trait_columns.keys())
    for trait in traits & schema.trait_columns.keys():
        vocabulary, codes = (
            schema.get_vocabulary(trait),
            orders.codes[:, schema.trait_columns[trait]],
        )
        is_listed = vocabulary.match_digests(erasures.salts, exclusion.value_digests[trait])
        matches &= is_listed[codes.clip(0)] | (matches_unknown & (codes <= UNKNOWN_CODE))
    return matches


def _mask_erased_values(schema: FeatureSchema, erasures: ErasureList, codes: Array) -> None:
    for trait in erasures.digests.keys() & schema.trait_columns.keys():
        is_erased = schema.get_vocabulary(trait).match_digests(
            erasures.salts, erasures.digests[trait]
        )
        column = codes[:, schema.trait_columns[trait]]
        column[is_erased[column.clip(0)]] = ERASED_CODE
