"""Passes a batch of rows through a ledger, and returns the orders that change the counts."""

import math
from typing import NamedTuple

import numpy as np

from streamnb import limits
from streamnb._jit.arrays import Array, cast_int
from streamnb._jit.decorators import jit_inline, jit_nogil
from streamnb._jit.hash_index import ABSENT
from streamnb._jit.structs import KernelStruct
from streamnb.features import order_changes as changes
from streamnb.features.order_batch import CONTINUES, EXTENDS, NO_ID, REFUND
from streamnb.features.vocabulary import UNKNOWN_CODE
from streamnb.normalization.timestamps import DAY_SECONDS
from streamnb.state.ledger import operations
from streamnb.state.ledger.compaction import (
    append_arrays,
    find_retained_state,
    gather_records,
    is_expired,
)
from streamnb.state.ledger.contribution import emit_difference, is_same_product
from streamnb.state.ledger.operations import (
    EQUIVALENT,
    UNCHANGED,
    Change,
    LedgerRules,
    get_kind,
)
from streamnb.state.ledger.output import create_output, emit_row
from streamnb.state.ledger.table import (
    ADDITION_SHIFT,
    EXPIRED,
    FIRST,
    IMPORTED,
    KEEPS_KEY,
    PURCHASED,
    REFUNDED,
    UNDONE_ORDER,
    add_line_types,
    append_lines,
    append_record,
    find_head,
    find_state,
    get_codes,
    get_lines,
    list_chain,
)

# Indexes into a ledger's counters. Their order is part of the snapshot format.
(
    DAY,  # the ledger's event time
    MIN_DAY,  # an entry that was last changed before this day, or this epoch, has expired
    MIN_EPOCH,
    WRITE_COUNT,
    BLOCK_DAY,  # the earliest day of the current block of writes
    OPEN_KEY,  # of the last record, if the next row may add lines to it
    EARLIER_LINE_COUNT,  # of the current order, before its current run of adjacent rows
    IMPORTED_COUNT,  # the rows that found their order or their id in a file
    COUNTER_COUNT,
) = range(9)
# Event time advances only if a whole block of writes is later, so wrong timestamps expire nothing.
_BLOCK_WRITES, _EPOCH_WRITES = 64, 4_096
_MAX_EPOCH_AGE = limits.LEDGER_ORDERS // _EPOCH_WRITES + 1
# A key with more than this is not an order, so its entry starts again.
_MAX_ENTRY_RECORDS, _MAX_ENTRY_LINES = 1_000, 2 * limits.MAX_ORDER_LINES
_NO_DAY = 2**30
_UNCOUNTED = changes.UNDONE | changes.BEFORE_CUTOVER | changes.ORDERED_BEFORE_CUTOVER


class LedgerInput(NamedTuple):
    """The arrays of an OrderBatch and of its OrderChanges, and two more for each row."""

    codes: Array
    times: Array
    flags: Array
    bounds: Array
    categories: Array
    weights: Array
    operations: Array
    keys: Array
    file_keys: Array
    products: Array
    quantities: Array
    versions: Array
    conditions: Array


@jit_nogil
def apply_changes(
    table: KernelStruct,
    counters: Array,
    imported: KernelStruct,
    earlier: KernelStruct,
    rows: LedgerInput,
    rules: LedgerRules,
) -> KernelStruct:
    """Return the output of `rows`.

    `imported` has the entries of the earlier files, and `earlier` those of the partition before a
    gap or a rotation.
    """
    shape = table.trait_count, rules.addition_count
    output = create_output(len(rows.keys), len(rows.weights), *shape)
    discarded, tallies = create_output(cast_int(0), cast_int(0), *shape), output.tallies
    lines = add_line_types(table, rows.categories, rows.products, rows.weights, rows.quantities)
    record_flags = KEEPS_KEY * rules.keeps_keys | min(rules.addition_count, 255) << ADDITION_SHIFT
    for row in range(len(rows.keys)):
        key, operation, flags = rows.keys[row], rows.operations[row], cast_int(rows.flags[row])
        start, end, version = rows.bounds[row], rows.bounds[row + 1], rows.versions[row]
        codes, time, conditions = rows.codes[row], rows.times[row], rows.conditions[row]
        own_day = _NO_DAY if math.isnan(version) else int(version / DAY_SECONDS)
        day = counters[DAY] if own_day == _NO_DAY else max(counters[DAY], own_day)
        epoch = counters[WRITE_COUNT] // _EPOCH_WRITES
        is_plain = end > start and not conditions & _UNCOUNTED and not flags & REFUND
        for line in range(start, end):
            is_plain &= rows.categories[line] != UNKNOWN_CODE and rows.weights[line] > 0
        is_plain &= operation <= changes.RESTATE
        if earlier.record_count and key != NO_ID and find_head(table, key) == ABSENT:
            _continue_entry(table, counters, earlier, key)
        output.origin = row
        if key == NO_ID:
            counters[OPEN_KEY] = NO_ID
            tallies[0]["unmatched_refunds"] += flags & REFUND > 0 and end > start
        elif (
            is_plain
            and key == counters[OPEN_KEY]
            and flags & CONTINUES
            and _is_same_row(table, codes, version, record_flags)
        ):
            append_lines(table, lines[start:end])
            flags |= EXTENDS
        elif is_plain and find_head(table, key) == ABSENT == find_head(
            imported, rows.file_keys[row]
        ):
            kind, first = cast_int(PURCHASED), record_flags | FIRST
            append_record(
                table, key, kind, first, time, version, day, epoch, codes, lines[start:end]
            )
            counters[OPEN_KEY] = key if operation == changes.ADD else NO_ID
            counters[EARLIER_LINE_COUNT] = 0
            _count_write(counters, own_day, rules.window_days)
        else:
            change = Change(
                key, cast_int(operation), cast_int(conditions), flags, time, version, codes,
                lines[start:end], record_flags, day, epoch,
            )  # fmt: skip
            if _apply_change(
                table, counters, imported, rows.file_keys[row], change, rules, output, discarded
            ):
                _count_write(counters, own_day, rules.window_days)
            continue
        row_count = output.row_count
        tallies[0]["lines"] += emit_row(
            output, codes, time, flags, rows.categories[start:end], rows.weights[start:end]
        )
        tallies[0]["orders"] += flags == 0 and output.row_count > row_count
        tallies[0]["refunds"] += flags == REFUND and output.row_count > row_count
    return output


@jit_inline
def _count_write(counters: Array, own_day: int, window_days: int) -> None:
    is_first = counters[WRITE_COUNT] % _BLOCK_WRITES == 0
    counters[BLOCK_DAY] = own_day if is_first else min(counters[BLOCK_DAY], own_day)
    counters[WRITE_COUNT] += 1
    if counters[WRITE_COUNT] % _BLOCK_WRITES == 0:
        counters[MIN_EPOCH] = max(counters[WRITE_COUNT] // _EPOCH_WRITES - _MAX_EPOCH_AGE, 0)
        if counters[BLOCK_DAY] != _NO_DAY:
            counters[DAY] = max(counters[DAY], counters[BLOCK_DAY])
            counters[MIN_DAY] = max(counters[MIN_DAY], counters[DAY] - window_days)


@jit_nogil
def _is_same_row(table: KernelStruct, codes: Array, version: float, flags: int) -> bool:
    """Return whether the last record has room, and these traits, this time and these flags."""
    if not table.record_count:
        return False
    index = table.record_count - 1
    record, stored = table.records[index], get_codes(table, index)
    is_same = record["version"] == version or (
        math.isnan(version) and math.isnan(record["version"])
    )
    for column in range(len(codes)):
        is_same &= stored[column] == codes[column]
    is_same &= record["flags"] & ~FIRST == flags
    return bool(is_same and record["line_count"] < limits.MAX_ORDER_LINES)


@jit_nogil
def _continue_entry(table: KernelStruct, counters: Array, earlier: KernelStruct, key: int) -> None:
    """Copy the entry that `earlier` has for `key`. It expires as if it preceded this source."""
    head = find_head(earlier, key)
    if head != ABSENT:
        chain = list_chain(earlier, head)
        entry = gather_records(earlier, chain, np.full(len(chain), ABSENT, np.int32), cast_int(0))
        for record in entry.records:
            record["epoch"] = 0
        append_arrays(table, entry)
        counters[OPEN_KEY] = NO_ID


@jit_nogil
def _load_entry(
    table: KernelStruct,
    counters: Array,
    imported: KernelStruct,
    file_key: int,
    change: Change,
    rules: LedgerRules,
) -> Array:
    """Return the records of the change's order, after copying them from a file if necessary."""
    head = find_head(table, change.key)
    if head != ABSENT and is_expired(table.records, head, counters[MIN_DAY], counters[MIN_EPOCH]):
        states = np.full(1, find_retained_state(table, head), np.int32)
        if states[0] != ABSENT:
            append_arrays(table, gather_records(table, np.full(1, head), states, cast_int(0)))
        head = ABSENT if states[0] == ABSENT else table.record_count - 1
    file_head = find_head(imported, file_key)
    if head == ABSENT and file_head != ABSENT:
        chain, flags = list_chain(imported, file_head), cast_int(IMPORTED | KEEPS_KEY)
        first_lines = get_lines(imported, chain[0])
        is_adjacent = file_key == rules.last_file_key and not counters[WRITE_COUNT]
        if is_adjacent and len(first_lines) and len(change.lines):
            # A file that starts in the middle of the previous file's last order continues it.
            first = imported.line_types[first_lines[0]]
            flags ^= IMPORTED * (not is_same_product(first, table.line_types[change.lines[0]]))
        flags = cast_int(0) if rules.continues_predecessors else flags
        entry = gather_records(imported, chain, np.full(len(chain), ABSENT, np.int32), cast_int(0))
        entry.keys.fill(change.key)
        for record in entry.records:
            record["flags"] = record["flags"] & ~IMPORTED | flags
            record["day"], record["epoch"] = change.day, change.epoch
        append_arrays(table, entry)
        counters[IMPORTED_COUNT] += 1
        head = table.record_count - 1
    chain, line_count = list_chain(table, head), 0
    for index in chain:
        line_count += table.records[index]["line_count"]
    return chain[: len(chain) * (len(chain) < _MAX_ENTRY_RECORDS and line_count < _MAX_ENTRY_LINES)]


@jit_nogil
def _repeats_earlier_line(table: KernelStruct, counters: Array, change: Change, old: Array) -> bool:
    """Return whether an earlier run of the order's rows has the product of this row."""
    kind, count = PURCHASED if change.operation == changes.ADD else REFUNDED, 0
    for index in old:
        count += table.records[index]["line_count"] * (not table.records[index]["flags"] & IMPORTED)
    if not change.order_flags & CONTINUES:
        counters[EARLIER_LINE_COUNT] = count
    remaining_count = counters[EARLIER_LINE_COUNT] * len(change.lines)
    for index in old:
        for number in get_lines(table, index):
            if remaining_count > 0 and not table.records[index]["flags"] & IMPORTED:
                line, remaining_count = table.line_types[change.lines[0]], remaining_count - 1
                if get_kind(table, index) == kind and is_same_product(
                    table.line_types[number], line
                ):
                    return True
    return False


@jit_nogil
def _apply_change(
    table: KernelStruct,
    counters: Array,
    imported: KernelStruct,
    file_key: int,
    change: Change,
    rules: LedgerRules,
    output: KernelStruct,
    discarded: KernelStruct,
) -> bool:
    """Apply any change, and return whether it wrote an entry."""
    operation, conditions = change.operation, change.conditions
    if conditions & changes.BEFORE_CUTOVER and find_head(imported, file_key) != ABSENT:
        counters[IMPORTED_COUNT] += 1
        return False
    counters[OPEN_KEY] = NO_ID
    old = _load_entry(table, counters, imported, file_key, change, rules)
    state = find_state(table, old)
    kind, is_retraction = (
        get_kind(table, state),
        operation in (changes.CANCEL, changes.RETRACT_PREVIOUS),
    )
    # The history files have counted these, so the entry only records what they added.
    is_in_history = (
        state == ABSENT and not is_retraction and conditions & changes.ORDERED_BEFORE_CUTOVER > 0
    )
    is_muted = is_in_history or conditions & changes.BEFORE_CUTOVER > 0
    target = discarded if is_muted else output
    is_purchase = not is_retraction and operation != changes.SUBTRACT
    is_open = False
    if conditions & changes.UNDONE:
        result = operations.undo_event(table, change, old, rules)
    elif kind == UNDONE_ORDER and (conditions & changes.MATCHES_UNDO or not is_purchase):
        target.tallies[0]["left_out"] += operation != changes.RETRACT_PREVIOUS
        return False
    elif rules.deduplicates_lines and _repeats_earlier_line(table, counters, change, old):
        target.tallies[0]["duplicates"] += 1
        return False
    elif is_retraction:
        is_current = state != ABSENT and not operations.is_earlier(table, change, state, rules)
        if kind == EXPIRED and is_current and len(change.lines):
            operations.restore_expired_order(table, change, state, rules)
            old = list_chain(table, table.record_count - 1)
            target.tallies[0]["unmatched_refunds"] += operation == changes.CANCEL
        result = operations.retract_order(table, change, old, rules, target.tallies)
    elif operation == changes.SUBTRACT:
        result = operations.refund_lines(table, change, old, rules, target.tallies)
    elif operation == changes.ADD:
        result = operations.add_lines(table, change, old, rules, target.tallies)
        counters[EARLIER_LINE_COUNT] *= len(old) > 0
        is_open = not (
            counters[EARLIER_LINE_COUNT] or is_muted or operations.has_refunds(table, old)
        )
    else:
        result = operations.restate_order(table, change, old, rules, target.tallies)
    output.tallies[0]["left_out"] += is_in_history and not conditions & (
        changes.UNDONE | changes.BEFORE_CUTOVER
    )
    if result != UNCHANGED and result != EQUIVALENT:
        new = list_chain(table, table.record_count - 1)
        if emit_difference(target, table, old, new, result) and is_open:
            counters[OPEN_KEY] = change.key
    return result != UNCHANGED
