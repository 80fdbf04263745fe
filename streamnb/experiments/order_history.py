"""Collects the results of an ingest pipeline for an experiment report."""

import math
from datetime import datetime, time

import numpy as np

from streamnb._jit.arrays import Array
from streamnb.experiments import final_orders as final
from streamnb.experiments.allocation_history import find_sorted_indexes, sort_distinct_values
from streamnb.experiments.final_orders import Lines, Orders, Rows, reduce_rows
from streamnb.features import order_changes as changes
from streamnb.features.order_batch import NO_ID, ORDER_ONLY, REFUND, InactiveFactors, OrderBatch
from streamnb.features.schema import FeatureSchema
from streamnb.features.vocabulary import ERASED_CODE, UNKNOWN_CODE
from streamnb.ingest.pipeline import IngestResult
from streamnb.normalization.timestamps import DAY_SECONDS
from streamnb.parsing.outcomes import hash_identifiers
from streamnb.settings import EventSettings
from streamnb.state.pending_orders import TimeRules
from streamnb.state.shard import Shard

_KINDS = np.full(changes.UPDATE + 1, final.STATE, np.uint8)  # by operation
_KINDS[[changes.ADD, changes.SUBTRACT]] = final.ADDITION, final.REFUND
_KINDS[[changes.RETRACT_PREVIOUS, changes.CANCEL]] = final.PREVIOUS_STATE, final.CANCELLATION
_UNCOUNTED = changes.UNDONE | changes.BEFORE_CUTOVER
_NO_KEYS = np.empty(0, np.int64)


class UncountedShard(Shard):
    """Filters and resolves orders as usual, at their own times, and counts nothing."""

    def assign_times(self, rows: OrderBatch, rules: TimeRules) -> Array:
        return rows.times

    def count_orders(self, orders: OrderBatch, inactive_factors: InactiveFactors = ()) -> None:
        """Do nothing: a report needs only the pipeline's results."""


class OrderHistory:
    """Keeps the orders from `start` on. Its pipeline must have OutcomeEventSettings."""

    def __init__(self, schema: FeatureSchema, start: float) -> None:
        # An order's rows may span a day, and a time may be only a date.
        self._schema, self._since = schema, start - DAY_SECONDS
        keys, floats, kinds = _NO_KEYS, np.empty(0), np.empty(0, np.uint8)
        self._rows = [
            Rows(keys, keys, kinds, floats, floats, floats, keys, keys, floats, kinds > 0)
        ]
        self._lines = [Lines(keys, np.empty(0, np.int32), floats)]
        self._row_count = self.undated_count = 0
        self._file_keys, self._earlier_order_keys = [_NO_KEYS], [_NO_KEYS]
        self.erased_visitors = [_NO_KEYS]  # those on an order of an erased customer
        self.earliest_time = math.inf

    def add_result(self, result: IngestResult, events: EventSettings, is_file: bool) -> None:
        (parsed, conditions), (_, output, origins) = result.rows, result.resolved
        rows, outcomes, column = parsed.orders, parsed.outcomes, self._schema.customer_column
        is_erased = (rows.codes[:, [column]] if column >= 0 else rows.codes) == ERASED_CODE
        self.erased_visitors.append(outcomes["visitor"][is_erased.any(axis=1)])
        self.earliest_time = float(np.fmin.reduce(rows.times, initial=self.earliest_time))
        self.undated_count += int(np.count_nonzero(np.isnan(output.times) & (output.flags == 0)))
        kinds = np.where(rows.flags & REFUND, final.REFUND, final.ADDITION).astype(np.uint8)
        keys = order_keys = np.zeros(len(rows), np.int64)
        if parsed.changes:
            keys = self._select_keys(parsed.changes, is_file)
            kinds = np.where(keys == NO_ID, kinds, _KINDS[parsed.changes.operations])
        if events.row:
            order_keys = parsed.order_keys
            self._earlier_order_keys.append(np.unique(order_keys[rows.times < self._since]))

        is_sale = outcomes["is_sale"] & (conditions & _UNCOUNTED == 0)
        origins = np.arange(len(rows)) if origins is None else origins
        is_line = (
            is_sale[origins] & (output.flags & ORDER_ONLY == 0) & (output.times >= self._since)
        )
        lines, origins = output.filter(is_line), origins[is_line]
        is_kept = is_sale & ~(rows.times < self._since)
        is_kept[origins] = True
        owners = np.repeat((self._row_count + np.cumsum(is_kept) - 1)[origins], lines.sizes)
        self._lines.append(Lines(owners, lines.categories, lines.weights))
        order_times = np.full(len(rows), math.inf)
        is_purchase = (lines.flags & REFUND == 0) | (keys[origins] == NO_ID)
        np.minimum.at(order_times, origins[is_purchase], lines.times[is_purchase])
        weights = rows.weights.clip(0) * (rows.categories != UNKNOWN_CODE)
        kept_rows = Rows(
            keys,
            order_keys,
            kinds,
            rows.times,
            order_times,
            np.bincount(np.repeat(np.arange(len(rows)), rows.sizes), weights, len(rows)),
            outcomes["visitor"],
            rows.codes[:, column].clip(0) if column >= 0 else np.zeros_like(keys),
            outcomes["amount"],
            outcomes["is_line_amount"],
        )
        self._rows.append(Rows(*(array[is_kept] for array in kept_rows)))
        self._row_count += int(np.count_nonzero(is_kept))

    def _select_keys(self, row_changes: changes.OrderChanges, is_file: bool) -> Array:
        """As in the ledger, a row that a file has is identified without its record key."""
        keys, file_keys = row_changes.keys, row_changes.file_keys
        if is_file:
            self._file_keys.append(keys[keys != NO_ID])
        elif (keys != file_keys).any():
            if len(self._file_keys) > 1:
                self._file_keys = [sort_distinct_values(np.concatenate(self._file_keys))]
            is_imported = find_sorted_indexes(self._file_keys[0], file_keys) >= 0
            return np.where(is_imported, file_keys, keys)
        return keys

    def take_orders(self) -> Orders:
        """Remove the rows, and return the orders that still have a line."""
        rows = Rows(*map(np.concatenate, zip(*self._rows, strict=True)))
        lines = Lines(*map(np.concatenate, zip(*self._lines, strict=True)))
        del self._rows[1:], self._lines[1:]
        schema = self._schema
        if schema.customer_column >= 0:
            codes, indexes = np.unique(rows.customers, return_inverse=True)
            texts = schema.vocabularies[schema.customer_column].decode(codes)
            rows.customers[:] = hash_identifiers(text or None for text in texts)[indexes]
        canonical = np.arange(len(schema.categories.texts))
        canonical[: len(schema.canonical_categories)] = schema.canonical_categories
        lines.categories[:] = canonical[lines.categories]
        orders = reduce_rows(rows, lines, np.concatenate(self._earlier_order_keys))
        # An order in the same second or on the same date as a decision counts as following it.
        orders.times[:] += max(self._find_resolution(orders.times) - 1e-4, 0)
        return orders

    def _find_resolution(self, times: Array) -> float:
        if not (times == np.floor(times)).all():
            return 0.0
        zone, distinct_times = self._schema.settings.zone, np.unique(times[np.isfinite(times)])
        is_date = (datetime.fromtimestamp(t, zone).time() == time() for t in distinct_times)
        return DAY_SECONDS if all(is_date) else 1.0
