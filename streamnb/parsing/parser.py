"""Parses a chunk of records into orders, and a status for each record."""

import math
from collections.abc import Collection, Sequence

import numpy as np

from streamnb._jit.arrays import Array, compute_bounds
from streamnb.errors import InvalidEventError
from streamnb.features.columns import RowErrors, parse_joined_timestamps, reject_rows
from streamnb.features.encoder import FeatureEncoder
from streamnb.features.lookups import Lookup
from streamnb.features.order_batch import CORRECTION, FLAGS_DTYPE, NO_ID, REFUND, OrderBatch
from streamnb.features.order_changes import (
    ADD,
    CANCEL,
    RESTATE,
    RETRACT_PREVIOUS,
    SUBTRACT,
    UPDATE,
    OrderChanges,
)
from streamnb.features.schema import FeatureSchema
from streamnb.features.vocabulary import UNKNOWN_CODE, VocabularyTransaction
from streamnb.parsing.decoders import EventDecoder
from streamnb.parsing.event_types import EVENT_TYPE_VARIABLE, EventTypes
from streamnb.parsing.extraction_plan import REFUND_PART, ExtractionPlan
from streamnb.parsing.framing import extract_payloads
from streamnb.parsing.id_hashes import hash_ids, hash_spans
from streamnb.parsing.line_parser import PRODUCT_VARIABLE, LineParser, ParsedLines
from streamnb.parsing.packed_fields import PackedFields
from streamnb.parsing.parsed_orders import (
    STATUS_ACCEPTED,
    STATUS_IGNORED,
    STATUS_NOT_APPLIED,
    STATUS_REJECTED,
    STATUS_SKIPPED,
    ParsedOrders,
    ParseResult,
)
from streamnb.parsing.records import ByteSpans, RecordBatch
from streamnb.parsing.schemas import SchemaSource
from streamnb.parsing.selectors import Fields, FieldSelector, select_rows
from streamnb.settings import EventSettings
lazy from streamnb.parsing.outcomes import parse_outcomes
lazy from streamnb.parsing.tables import TableFields, convert_to_dicts, has_nested_events


class EventParser:
    """`absent_traits` were added to the model after these records, and are parsed as unknown."""

    def __init__(
        self,
        schema: FeatureSchema,
        events: EventSettings,
        lookups: Sequence[Lookup] = (),
        absent_traits: Collection[str] = (),
        registry: SchemaSource | None = None,
    ) -> None:
        self._settings, self._events = schema.settings, events
        self.plan = plan = ExtractionPlan(schema.settings, events, lookups, absent_traits)
        self.encoder = FeatureEncoder(schema, lookups, events.decimal_mark)
        self._decoder = EventDecoder(plan.shape, events, registry)
        self._absent_columns = schema.get_columns(set(absent_traits) & set(schema.traits))
        self._line_parser = LineParser(plan, self.encoder)
        names = [
            EVENT_TYPE_VARIABLE,
            PRODUCT_VARIABLE,
            plan.product_name,
            *self.encoder.input_names,
        ]
        self.transaction = VocabularyTransaction(map(schema.get_vocabulary, names))
        self._types = EventTypes(plan, self.encoder)

    def parse(self, records: RecordBatch) -> ParseResult:
        """Parse `records`, and add the values of those that are not rejected to the vocabularies.

        Raises LimitExceededError, and adds nothing, if a vocabulary would exceed its limit.
        """
        fields, errors, null_rows = self.decode(records)
        times = np.full(len(records), math.nan) if records.times is None else records.times
        record_keys = np.full(len(records), NO_ID)
        if self._events.row and records.keys is not None:
            record_keys = hash_spans(records.keys)
        owners = None  # the record of each event, if some record is a batch
        if self._events.batch and isinstance(fields, PackedFields):
            fields, owners = fields.split_batches(self._events.batch)
        if owners is None:
            return self._parse_atomically(fields, times, record_keys, errors, null_rows, owners)
        errors = {int(owners.searchsorted(row)): error for row, error in errors.items()}
        null_rows = owners.searchsorted(null_rows).tolist()
        arguments = times[owners], record_keys[owners], errors, null_rows, owners
        return self._parse_atomically(fields, *arguments).group_by_record(owners, len(records))

    def _parse_atomically(
        self,
        fields: Fields,
        times: Array,
        record_keys: Array,
        errors: RowErrors,
        null_rows: list[int],
        owners: Array | None,
    ) -> ParseResult:
        with self.transaction:
            error_count = len(errors)
            result = self._parse_events(fields, times, record_keys, errors, null_rows)
            if len(errors) == error_count:
                return result
            if owners is not None:  # a batch is rejected as a whole
                null_rows = np.flatnonzero(np.isin(owners, owners[list(errors)])).tolist()
            if self.transaction.rollback() or owners is not None:
                # Stage again, without the values of the records that were just rejected.
                retry = self._parse_events(fields, times, record_keys, dict(errors), null_rows)
                result = result._replace(parsed=retry.parsed)
        return result

    def decode(self, records: RecordBatch) -> tuple[Fields, RowErrors, list[int]]:
        """Return the fields, the errors of undecodable records, and the null rows."""
        fields: Fields
        events = records.events
        if not isinstance(events, ByteSpans | list) and has_nested_events(events, self._events):
            events = convert_to_dicts(events, self.plan.shape.children)
        if isinstance(events, ByteSpans):
            events = extract_payloads(records, self._events.format)
        if isinstance(events, ByteSpans | list):
            fields, errors, null_rows = self._decoder.decode(events, records.headers)
        else:
            fields, errors, null_rows = TableFields(events, self._settings.timezone), {}, []
        if records.errors:
            for row in np.flatnonzero(np.isin(records.offsets, list(records.errors))).tolist():
                errors[row] = records.errors[records.offsets[row]]
        return fields, errors, null_rows

    def _parse_events(
        self,
        fields: Fields,
        times: Array,
        record_keys: Array,
        errors: RowErrors,
        null_rows: list[int],
    ) -> ParseResult:
        """Parse the rows that are not in `errors` or `null_rows`, and add to `errors`."""
        types = self._types.classify_rows(fields, errors, null_rows)
        statuses = self._types.statuses[types]
        statuses[list(errors)] = STATUS_REJECTED
        parts = []
        for root, weights in self._types.weights.items():
            rows, part_errors = np.flatnonzero(weights[types]), dict[int, InvalidEventError]()
            if root == REFUND_PART and not len(rows):
                continue
            selected = select_rows(fields, rows)
            parsed, part_statuses = self._parse_orders(
                root, selected, rows, types[rows], times[rows], record_keys[rows], part_errors
            )
            parts.append(parsed)
            if part_statuses.any():
                statuses[rows] = np.maximum(statuses[rows], part_statuses)
            for index, error in part_errors.items():
                is_blank = selected.is_blank(index)
                statuses[rows[index]] = STATUS_IGNORED if is_blank else STATUS_REJECTED
                if not is_blank:
                    errors.setdefault(int(rows[index]), error)
        parsed = ParsedOrders.merge(parts)
        if len(parts) > 1:
            _resolve_updates(parsed, statuses)
        if statuses.any():
            is_valid = np.isin(statuses[parsed.rows], (STATUS_ACCEPTED, STATUS_SKIPPED))
            parsed = parsed if is_valid.all() else parsed.take(np.flatnonzero(is_valid))
        return ParseResult(parsed, statuses, errors, self._find_truncations(fields, types, times))

    def _find_truncations(self, fields: Fields, types: Array, times: Array) -> dict[int, float]:
        if not len(rows := np.flatnonzero((self._types.actions == "truncate")[types])):
            return {}
        times = times[rows]
        if selectors := next(iter(self.plan.parts.values())).time:
            own_times = self._parse_times(self._events.time, fields.take(rows), selectors, {})
            times = np.where(np.isnan(own_times), times, own_times)
        return dict(zip(rows.tolist(), times.tolist(), strict=True))

    def _parse_orders(
        self,
        root: str,
        fields: Fields,
        rows: Array,
        types: Array,
        times: Array,
        record_keys: Array,
        errors: RowErrors,
    ) -> tuple[ParsedOrders, Array]:
        """Return the orders under `root`, and the status of each one that is not in `errors`."""
        events, part, signs = self._events, self.plan.parts[root], self._types.weights[root][types]
        lines, is_update = (
            self._line_parser.parse(part, fields, signs, errors),
            self._types.is_update[types],
        )
        flags = np.where(is_update, CORRECTION, (signs < 0) * REFUND).astype(FLAGS_DTYPE)
        if part.weight or part.quantity:  # a negative quantity is a return
            return_counts = np.diff(compute_bounds(lines.weights < 0)[lines.bounds])
            flags[(flags == 0) & (return_counts > 0)] = CORRECTION
            flags[~is_update & (return_counts == np.diff(lines.bounds)) & (return_counts > 0)] = (
                REFUND
            )
        order_keys, id_hashes = _hash_fields(fields, part.order), _hash_fields(fields, part.id)
        if root == REFUND_PART and events.id == events.order:
            id_hashes = order_keys

        changes, is_empty, lacks_product = None, lines.usable_counts == 0, ~lines.has_product
        is_restated = np.zeros(len(rows), bool)
        if events.ledger_key:
            keys = (
                _hash_fields(fields, part.row)
                if part.row
                else order_keys
                if part.order
                else id_hashes
            )
            changes = self._create_changes(root, types, flags, keys, record_keys, lines)
            is_tracked, is_subtracted = changes.keys != NO_ID, changes.operations == SUBTRACT
            is_restated = is_tracked & ~is_subtracted & events.replaces_orders
            # The ledger knows the lines of a cancellation and of a full refund, and the categories
            # of refunded products. An edit may leave an order without lines.
            is_full = lacks_product & (lines.listed_counts == 0 if part.lines else True)
            is_refundable = is_tracked & is_subtracted & (is_full | (np.diff(lines.bounds) > 0))
            is_resolved = is_refundable | (is_restated & ((signs < 0) | is_update))
            if part.state and (is_stateless := lacks_product & is_update & (signs > 0)).any():
                is_stateless &= ~fields.has_container(part.state)
                reject_rows(errors, is_stateless, f"the update has no {root}; capture whole rows")
            is_empty &= ~is_resolved
            lacks_product &= ~(is_resolved | (is_restated & events.is_changelog))
        statuses = np.zeros(len(rows), np.uint8)
        if (is_edit := (self._types.actions == "edit")[types]).any():
            statuses[is_edit & (~is_restated | (lines.listed_counts == 0))] = STATUS_IGNORED
            is_empty &= statuses == 0
            lacks_product &= statuses == 0
        if is_empty.any():
            subject = f"{events.lines} has no line with a" if part.lines else "the event has no"
            is_rejected = lacks_product & (signs > 0) & ~self._types.is_replacement[types]
            reject_rows(errors, is_rejected, f"{subject} {self.plan.product_name}")
            is_unusable = (lines.unknown_products != UNKNOWN_CODE) | ~lines.has_product
            statuses[is_empty & is_unusable & ~is_update] = STATUS_SKIPPED
            statuses[lacks_product & (signs < 0) & ~self._types.is_replacement[types]] = (
                STATUS_NOT_APPLIED
            )

        if part.time:
            event_times = self._parse_times(events.time, fields, part.time, errors)
            times = np.where(np.isnan(event_times), times, event_times)
        if self._settings.half_life:
            lacks_timestamp = np.isnan(times) & (order_keys == NO_ID)
            reject_rows(errors, lacks_timestamp, "the event has no time, which half_life needs")
        effective_times = times
        if part.order_time and (is_later := (flags > 0) | is_restated).any():
            # A refund, a correction or a restatement has the decayed weight of its original order.
            order_times = self._parse_times(events.order_time, fields, part.order_time, errors)
            effective_times = np.where(is_later & (order_times < times), order_times, times)
        columns = {name: fields.get_column(selector) for name, selector in part.inputs.items()}
        trait_times = np.where(flags & REFUND, math.nan, effective_times)  # refunds have none
        codes = self.encoder.encode_event_traits(columns, trait_times, errors)
        codes[:, self._absent_columns] = UNKNOWN_CODE
        ids = purchase_ids = id_hashes
        if self.plan.type and events.id:  # salted by type, because a refund may reuse an id
            ids, purchase_ids = (
                np.where(id_hashes != NO_ID, id_hashes ^ salts, NO_ID)
                for salts in (self._types.salts[root][types], self._types.purchase_salts[root])
            )
        skipped_counts = np.maximum(lines.listed_counts - lines.usable_counts, is_empty)
        if changes:
            skipped_counts *= is_empty | (signs > 0)
        shared_keys = order_keys if events.has_partial_orders else np.zeros_like(order_keys)
        parsed = ParsedOrders(
            OrderBatch(
                codes, times, flags, lines.bounds, lines.categories, lines.weights, shared_keys
            ),
            changes,
            rows,
            ids,
            purchase_ids,
            order_keys,
            is_empty,
            skipped_counts,
            lines.capped_counts,
            lines.unknown_products * (skipped_counts > 0),
            effective_times,
            parse_outcomes(part, fields, events, signs, self._types.weights[root])
            if part.visitor
            else np.empty((len(rows), 0)),
        )
        return parsed, statuses

    def _create_changes(
        self,
        root: str,
        types: Array,
        flags: Array,
        keys: Array,
        record_keys: Array,
        lines: ParsedLines,
    ) -> OrderChanges:
        events, signs = self._events, self._types.weights[root][types]
        operations = np.where(flags & REFUND, SUBTRACT, RESTATE if events.replaces_orders else ADD)
        if events.is_changelog and root != REFUND_PART:
            operations = np.where(signs < 0, CANCEL, RESTATE)
        elif len(self._types.weights[root]) > 2:
            # Events of a lesser type, such as a cart, are not versions of the purchase.
            is_lesser = (signs > 0) & (signs < self._types.weights[root].max()) & (keys != NO_ID)
            keys = np.where(is_lesser, keys ^ self._types.salts[root][types], keys)
        operations[(self._types.actions == "cancel")[types] & (signs < 0)] = CANCEL
        if (is_update := self._types.is_update[types]).any():
            operations[is_update] = np.where(signs < 0, RETRACT_PREVIOUS, UPDATE)[is_update]
            is_tracked = ~is_update | self._types.is_replacement[types]
            keys, record_keys = keys * is_tracked, record_keys * is_tracked
            operations[~is_tracked] = ADD
        row_keys = np.where(record_keys != NO_ID, _combine_hashes(record_keys, keys), keys)
        return OrderChanges(
            operations.astype(np.uint8), row_keys, keys, lines.products, lines.quantities
        )

    def _parse_times(
        self, name: str | None, fields: Fields, selectors: list[FieldSelector], errors: RowErrors
    ) -> Array:
        columns, zone = list(map(fields.get_column, selectors)), self._settings.zone
        if time_format := self._events.time_format:
            columns[0] = columns[0].convert_time_format(str(name), time_format, errors)
        return parse_joined_timestamps(columns, str(name), zone, self._events.day_first, errors)


def _resolve_updates(parsed: ParsedOrders, statuses: Array) -> None:
    """Give both rows of each update the key of the new one, or not apply an incomplete update."""
    if changes := parsed.changes:
        previous = np.flatnonzero(changes.operations == RETRACT_PREVIOUS)
        is_tracked = changes.keys[previous + 1] != NO_ID
        for keys in (changes.keys, changes.file_keys):
            keys[previous] = keys[previous + 1]
        parsed.is_empty[previous[is_tracked]] = parsed.skipped_lines[previous[is_tracked]] = 0
        is_incomplete = parsed.is_empty[previous] & (
            parsed.unknown_products[previous] == UNKNOWN_CODE
        )
        rows = parsed.rows[previous[is_incomplete]]
        statuses[rows] = np.maximum(statuses[rows], STATUS_NOT_APPLIED)


def _hash_fields(fields: Fields, selectors: list[FieldSelector]) -> Array:
    """Return one hash over several fields, or NO_ID where the last of them is unknown."""
    combined = np.zeros(len(fields), np.int64)
    for column in map(fields.get_column, selectors):
        hashes = column.expand_to_rows(hash_ids(column.values))
        combined = np.where(hashes == NO_ID, NO_ID, _combine_hashes(combined, hashes))
    return combined


def _combine_hashes(first: Array, second: Array) -> Array:
    combined: Array = first * 0x100000001B3 + second
    return combined
