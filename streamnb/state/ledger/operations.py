"""What a purchase, an edit, a refund or a cancellation does to a ledger entry.

An operation takes the entry's records, `old`, and appends the new entry. It returns the order flags
with which to emit the last record, or else CHANGED, UNCHANGED or EQUIVALENT.
"""

import math
from typing import NamedTuple

import numpy as np

from streamnb._jit.arrays import Array, cast_int
from streamnb._jit.decorators import jit_inline, jit_nogil
from streamnb._jit.hash_index import ABSENT
from streamnb._jit.structs import KernelStruct
from streamnb.features import order_changes as changes
from streamnb.features.order_batch import CONTINUES, CORRECTION, REFUND
from streamnb.features.vocabulary import UNKNOWN_CODE
from streamnb.normalization.timestamps import DAY_SECONDS
from streamnb.state.ledger.contribution import is_same_product
from streamnb.state.ledger.table import (
    ADDITION_MASK,
    CANCELLED,
    EXPIRED,
    FIRST,
    IMPORTED,
    NEEDS_PURCHASE,
    NO_TREND,
    PURCHASED,
    REFUNDED,
    REPEATS_FILE,
    SUBTRACTS_UNMATCHED,
    UNDONE_EVENT,
    UNDONE_ORDER,
    UNMATCHED,
    add_line_type,
    append_record,
    find_state,
    get_codes,
    get_lines,
)

CHANGED, UNCHANGED, EQUIVALENT = ABSENT, -2, -3  # an equivalent entry has the same contribution
_MAX_VERSION_LAG_SECONDS = 365 * DAY_SECONDS


class LedgerRules(NamedTuple):
    is_file: bool  # its rows may be in any order
    continues_predecessors: bool  # their entries become its own, as after a restart
    window_days: int
    keeps_keys: bool  # an order may be sent again after the window
    has_line_lists: bool
    adds_lines: bool  # a purchase is a further line, and not the whole order
    has_catalogue: bool
    is_cancellation_final: bool  # an event of the same time does not revert it
    subtracts_unmatched_cancellation: bool
    repeats_files: bool  # a further line of an imported order is a copy of that order's rows
    deduplicates_lines: bool  # the event id is the order key
    last_file_key: int
    addition_count: int  # the factor additions that precede these rows
    time_trait_count: int  # they are the last traits
    canonical_categories: Array  # by category code, up to the last one that is an alias


class Change(NamedTuple):
    """One row, with the values that each record written for it gets."""

    key: int
    operation: int
    conditions: int
    order_flags: int
    time: float
    version: float
    codes: Array
    lines: Array  # line type numbers
    record_flags: int
    day: int
    epoch: int


@jit_inline
def get_kind(table: KernelStruct, index: int) -> int:
    return ABSENT if index == ABSENT else cast_int(table.records[index]["kind"])


@jit_nogil
def write_record(
    table: KernelStruct,
    change: Change,
    kind: int,
    flags: int,
    time: float,
    version: float,
    codes: Array,
    lines: Array,
) -> None:
    flags |= change.record_flags & ~ADDITION_MASK
    day, epoch = change.day, change.epoch
    append_record(table, change.key, kind, flags, time, version, day, epoch, codes, lines)


@jit_nogil
def write_change(
    table: KernelStruct, change: Change, kind: int, flags: int, time: float, codes: Array
) -> None:
    """Append a record with the change's version and, if `kind` has them, its lines."""
    has_lines = kind <= UNMATCHED
    flags |= change.record_flags | NO_TREND * (has_lines and change.order_flags & REFUND > 0)
    codes, lines = codes[: len(codes) * has_lines], change.lines[: len(change.lines) * has_lines]
    write_record(table, change, kind, flags, time, change.version, codes, lines)


@jit_nogil
def _copy_records(table: KernelStruct, change: Change, chain: Array) -> int:
    """Start an entry with copies of `chain`. Return FIRST if that is empty, or else 0."""
    first = cast_int(FIRST)
    for index in chain:
        record, codes = table.records[index], get_codes(table, index)
        kind, flags = cast_int(record["kind"]), record["flags"] & ~FIRST | first
        codes, lines = codes[: len(codes) * (kind <= UNMATCHED)], get_lines(table, index)
        write_record(
            table, change, kind, flags, table.times[index], record["version"], codes, lines
        )
        first = cast_int(0)
    return first


@jit_nogil
def _select_kinds(table: KernelStruct, chain: Array, first_kind: int, last_kind: int) -> Array:
    selected, count = np.empty(len(chain), np.int64), 0
    for index in chain:
        selected[count] = index
        count += first_kind <= table.records[index]["kind"] <= last_kind
    return selected[:count]


@jit_nogil
def _carry_subtractions(table: KernelStruct, change: Change, old: Array) -> int:
    """Start an entry with the subtractions of `old`. Return the flags for its next record."""
    subtractions = _select_kinds(table, old, cast_int(REFUNDED), cast_int(UNMATCHED))
    return _copy_records(table, change, subtractions)


@jit_nogil
def _list_purchases(table: KernelStruct, chain: Array) -> Array:
    return _select_kinds(table, chain, cast_int(PURCHASED), cast_int(PURCHASED))


@jit_nogil
def has_refunds(table: KernelStruct, chain: Array) -> bool:
    return len(_select_kinds(table, chain, cast_int(REFUNDED), cast_int(REFUNDED))) > 0


@jit_nogil
def _replace_time_traits(codes: Array, source: Array, rules: LedgerRules) -> Array:
    codes = codes.copy()
    for column in range(len(codes) - rules.time_trait_count, len(codes)):
        codes[column] = source[column] if len(source) else UNKNOWN_CODE
    return codes


@jit_nogil
def _resolve_lines(
    table: KernelStruct, lines: Array, purchases: Array, rules: LedgerRules
) -> Array:
    """Return `lines` without unknown products, unless `purchases` have their category."""
    resolved, count = np.empty(len(lines), np.int32), 0
    for number in lines:
        line = table.line_types[number]
        category = line["category"]
        for index in purchases[: len(purchases) * (category == UNKNOWN_CODE)]:
            for other in get_lines(table, index):
                if is_same_product(line, table.line_types[other]):
                    category = table.line_types[other]["category"]
        if category != UNKNOWN_CODE:
            resolved[count] = add_line_type(
                table, category, line["product"], line["weight"], line["quantity"]
            )
            count += 1
    return resolved[:count]


@jit_nogil
def _has_same_lines(table: KernelStruct, index: int, lines: Array, rules: LedgerRules) -> bool:
    """Compare products and quantities. A change of the catalogue alone is no difference."""
    stored = get_lines(table, index)
    if len(stored) != len(lines):
        return False
    for position in range(len(lines)):
        line, other = table.line_types[lines[position]], table.line_types[stored[position]]
        if not is_same_product(line, other) or line["quantity"] != other["quantity"]:
            return False
        if (line["weight"] == 0) != (other["weight"] == 0):  # one stands for removed units
            return False
        if line["category"] != other["category"] and not rules.has_catalogue:
            return False
    return True


@jit_inline
def _may_subtract(change: Change, rules: LedgerRules) -> bool:
    """Return whether a retraction without a purchase in the ledger subtracts what it names."""
    return rules.subtracts_unmatched_cancellation or change.conditions & changes.PRECEDES_LEDGER > 0


@jit_inline
def is_earlier(table: KernelStruct, change: Change, state: int, rules: LedgerRules) -> bool:
    """In a log, a very large difference means a wrong timestamp, so the later record wins."""
    lag = table.records[state]["version"] - change.version
    return bool(lag > 0 and (rules.is_file or lag < _MAX_VERSION_LAG_SECONDS))


@jit_inline
def _is_stale(table: KernelStruct, change: Change, state: int, rules: LedgerRules) -> bool:
    if get_kind(table, state) == CANCELLED and rules.is_cancellation_final:
        return not 0 < change.version - table.records[state]["version"] < _MAX_VERSION_LAG_SECONDS
    return bool(is_earlier(table, change, state, rules))


@jit_nogil
def restate_order(
    table: KernelStruct, change: Change, old: Array, rules: LedgerRules, tallies: Array
) -> int:
    state, purchases = find_state(table, old), _list_purchases(table, old)
    kind, is_new = get_kind(table, state), state == ABSENT
    is_new |= kind >= UNDONE_EVENT
    if not is_new and (kind == EXPIRED or _is_stale(table, change, state, rules)):
        tallies[0]["duplicates"] += len(change.lines) > 0
        return _apply_earlier_state(table, change, old, rules, tallies)
    lines = _resolve_lines(table, change.lines, purchases, rules)
    time, codes, order_flags = change.time, change.codes, change.order_flags
    if kind == PURCHASED:  # an order keeps its time, which in a file is the earliest
        if not (math.isnan(table.times[state]) or (rules.is_file and time < table.times[state])):
            time, codes = (
                table.times[state],
                _replace_time_traits(codes, get_codes(table, state), rules),
            )
        is_same = len(purchases) == 1 and _has_same_lines(table, state, lines, rules)
        lines = get_lines(table, state) if is_same else lines
        for column, code in enumerate(get_codes(table, state)):
            is_same &= code == codes[column]
        is_same &= time == table.times[state] or (
            math.isnan(time) and math.isnan(table.times[state])
        )
        tallies[0]["duplicates"] += is_same
        tallies[0]["edits"] += not is_same
        if is_same and not abs(change.version - table.records[state]["version"]) > 0:
            return UNCHANGED
        order_flags = EQUIVALENT if is_same else CHANGED
    elif not len(lines) and change.operation != changes.UPDATE:
        return UNCHANGED
    else:
        if change.operation == changes.UPDATE and not len(
            _select_kinds(table, old, cast_int(UNMATCHED), cast_int(UNMATCHED))
        ):
            order_flags &= ~CORRECTION  # the first state that has a line
        tallies[0]["orders"] += order_flags == 0 and len(lines) > 0
        tallies[0]["refunds"] += order_flags == REFUND
    flags = _carry_subtractions(table, change, old) | NO_TREND * (change.order_flags & REFUND > 0)
    is_kept = order_flags == EQUIVALENT
    flags |= table.records[state]["flags"] & ADDITION_MASK if is_kept else change.record_flags
    write_record(table, change, cast_int(PURCHASED), flags, time, change.version, codes, lines)
    return order_flags


@jit_nogil
def _apply_earlier_state(
    table: KernelStruct, change: Change, old: Array, rules: LedgerRules, tallies: Array
) -> int:
    """Use a late purchase to date its order, or to match what was subtracted without it."""
    state, retained, count = find_state(table, old), np.empty(len(old), np.int64), 0
    for index in _select_kinds(table, old, cast_int(REFUNDED), cast_int(UNMATCHED)):
        is_matched = get_kind(table, index) == UNMATCHED and change.operation == changes.RESTATE
        is_matched &= not change.version > table.records[index]["version"]
        tallies[0]["unmatched_refunds"] -= is_matched
        retained[count], count = index, count + (not is_matched)
    record, time, codes = table.records[state], table.times[state], get_codes(table, state)
    moves_time = rules.is_file and record["kind"] == PURCHASED and change.time < time
    if len(_list_purchases(table, old)) > 1 or (count == len(old) - 1 and not moves_time):
        return UNCHANGED
    if moves_time:
        time, codes = change.time, _replace_time_traits(codes, change.codes, rules)
    flags = record["flags"] & ~FIRST | _copy_records(table, change, retained[:count])
    kind, lines = cast_int(record["kind"]), get_lines(table, state)
    codes = codes[: len(codes) * (kind == PURCHASED)]
    write_record(table, change, kind, flags, time, record["version"], codes, lines)
    return CHANGED


@jit_nogil
def restore_expired_order(
    table: KernelStruct, change: Change, state: int, rules: LedgerRules
) -> None:
    """Take the lines that a retraction names as the order's contribution, at the order's time."""
    lines = change.lines.copy()
    for position, number in enumerate(lines):
        line = table.line_types[number]
        weight, quantity = -line["weight"], -line["quantity"]
        lines[position] = add_line_type(table, line["category"], line["product"], weight, quantity)
    codes = _replace_time_traits(change.codes, change.codes[:0], rules)
    time, version = table.times[state], table.records[state]["version"]
    flags = cast_int(FIRST | table.records[state]["flags"] & ADDITION_MASK)
    write_record(table, change, cast_int(PURCHASED), flags, time, version, codes, lines)


@jit_nogil
def retract_order(
    table: KernelStruct, change: Change, old: Array, rules: LedgerRules, tallies: Array
) -> int:
    """Apply a cancellation, or the state before an update, which only an unknown order needs."""
    state, is_cancellation = find_state(table, old), change.operation == changes.CANCEL
    kind, order_flags = get_kind(table, state), cast_int(CHANGED)
    if state != ABSENT and not is_cancellation:
        return UNCHANGED
    if kind == CANCELLED or (kind != ABSENT and is_earlier(table, change, state, rules)):
        tallies[0]["duplicates"] += 1
        return UNCHANGED
    if kind == EXPIRED:
        tallies[0]["refunds_not_applied"] += 1
        return UNCHANGED
    if not (is_cancellation or len(change.lines)):
        return UNCHANGED
    # A cancellation reverses the refunded lines too, so their refunds end.
    unmatched = _select_kinds(table, old, cast_int(UNMATCHED), cast_int(UNMATCHED))
    flags = _carry_subtractions(table, change, unmatched if is_cancellation else old)
    if kind == PURCHASED:
        tallies[0]["refunds"] += 1
    elif kind != ABSENT or not (_may_subtract(change, rules) or not is_cancellation):
        tallies[0]["left_out"] += 1
    elif len(change.lines):
        tallies[0]["refunds"] += is_cancellation
        tallies[0]["unmatched_refunds"] += 1
        write_change(table, change, cast_int(UNMATCHED), flags, change.time, change.codes)
        flags = cast_int(0)
    else:
        tallies[0]["refunds_not_applied"] += 1
    if is_cancellation:
        write_change(table, change, cast_int(CANCELLED), flags, change.time, change.codes)
    return order_flags


@jit_nogil
def undo_event(table: KernelStruct, change: Change, old: Array, rules: LedgerRules) -> int:
    """Record that an order is excluded. An undone edit or refund leaves the order as it was."""
    state, is_by_value = find_state(table, old), change.conditions & changes.UNDONE_BY_VALUE > 0
    is_restated = change.operation == changes.RESTATE or change.operation == changes.UPDATE
    if not (is_restated or change.operation == changes.ADD):
        return UNCHANGED
    if state == ABSENT:
        is_counted = change.operation == changes.UPDATE and not is_by_value
        if is_counted or change.conditions & (
            changes.BEFORE_CUTOVER | changes.ORDERED_BEFORE_CUTOVER
        ):
            return UNCHANGED
    elif get_kind(table, state) == UNDONE_EVENT:
        if not is_by_value:
            return UNCHANGED
    elif not (is_by_value and is_restated and get_kind(table, state) == PURCHASED) or _is_stale(
        table, change, state, rules
    ):
        return UNCHANGED
    kind, flags = (
        UNDONE_ORDER if is_by_value else UNDONE_EVENT,
        _carry_subtractions(table, change, old),
    )
    write_record(table, change, kind, flags, math.nan, math.nan, change.codes[:0], change.lines[:0])
    return CHANGED


@jit_inline
def _is_near(table: KernelStruct, index: int, change: Change) -> bool:
    """Return whether a record can be of the same purchase, and not of one that reused its key."""
    return not abs(table.records[index]["version"] - change.version) >= DAY_SECONDS


@jit_nogil
def _remove_repeated_records(
    table: KernelStruct, change: Change, old: Array, kind: int, rules: LedgerRules
) -> Array:
    """Return `old` without the imported records that rows of this `kind` and time repeat."""
    retained, count = np.empty(len(old), np.int64), 0
    for index in old:
        is_repeated = table.records[index]["flags"] & IMPORTED > 0 and rules.repeats_files
        is_repeated &= get_kind(table, index) == kind and _is_near(table, index, change)
        retained[count], count = index, count + (not is_repeated)
    return retained[:count]


@jit_nogil
def add_lines(
    table: KernelStruct, change: Change, old: Array, rules: LedgerRules, tallies: Array
) -> int:
    """Add a row to an order. Its rows share a trait or a time that only some of them have."""
    state = find_state(table, old)
    kind, lines = get_kind(table, state), _resolve_lines(table, change.lines, old[:0], rules)
    if not len(lines):
        return UNCHANGED
    is_imported = state != ABSENT and table.records[state]["flags"] & IMPORTED > 0
    if kind == CANCELLED or (kind == EXPIRED and is_imported and rules.repeats_files):
        tallies[0]["duplicates"] += 1
        return UNCHANGED
    is_continued = kind == PURCHASED and _is_near(table, state, change)
    time, version, codes, has_news = change.time, change.version, change.codes.copy(), False
    if is_continued:
        has_news = math.isnan(table.records[state]["version"]) and not math.isnan(version)
        if math.isnan(version):
            time, version = table.times[state], table.records[state]["version"]
        for column, code in enumerate(get_codes(table, state)):
            has_news |= code == UNKNOWN_CODE and codes[column] != UNKNOWN_CODE
            codes[column] = code if codes[column] == UNKNOWN_CODE else codes[column]
    retained = _select_kinds(table, old, cast_int(PURCHASED), cast_int(UNMATCHED))
    count = len(retained)
    retained = _remove_repeated_records(table, change, retained, cast_int(PURCHASED), rules)
    is_repeat = len(retained) < count
    is_repeat |= is_continued and table.records[state]["flags"] & REPEATS_FILE > 0
    flags = cast_int(0) if len(old) else cast_int(FIRST)
    if has_news or len(retained) < len(old):
        flags = _copy_records(table, change, retained)
        for index in range(table.record_count - len(retained), table.record_count):
            if (
                is_continued
                and get_kind(table, index) == PURCHASED
                and _is_near(table, index, change)
            ):
                _fill_unknown_values(table, index, time, version, codes)
    flags |= change.record_flags | REPEATS_FILE * is_repeat
    write_record(table, change, cast_int(PURCHASED), flags, time, version, codes, lines)
    tallies[0]["duplicates"] += is_repeat
    # The rows before this one may all have been refunds.
    order_flags = change.order_flags & ~(CONTINUES * (state == ABSENT and len(old) > 0))
    tallies[0]["orders"] += order_flags == 0 and not (is_continued or is_repeat)
    return cast_int(CORRECTION) if is_repeat else order_flags


@jit_nogil
def _fill_unknown_values(
    table: KernelStruct, index: int, time: float, version: float, codes: Array
) -> None:
    """Modify a record that the current operation appended, and that no copy can contain yet."""
    if math.isnan(table.records[index]["version"]):
        table.times[index], table.records[index]["version"] = time, version
    stored = get_codes(table, index)
    for column in range(len(codes)):
        stored[column] = codes[column] if stored[column] == UNKNOWN_CODE else stored[column]


@jit_nogil
def _resolve_aliases(
    table: KernelStruct, lines: Array, purchases: Array, rules: LedgerRules
) -> Array:
    """Give each refunded line the name under which its category was purchased."""
    canonical, lines = rules.canonical_categories, lines.copy()
    for position in range(len(lines) * (len(canonical) > 0)):
        line = table.line_types[lines[position]]
        named = category = line["category"]
        target, has_exact_match = canonical[named] if named < len(canonical) else named, False
        for index in purchases:
            for number in get_lines(table, index):
                bought = table.line_types[number]["category"]
                has_exact_match |= bought == named
                if (canonical[bought] if bought < len(canonical) else bought) == target:
                    category = bought
        if not has_exact_match:
            lines[position] = add_line_type(
                table, category, line["product"], line["weight"], line["quantity"]
            )
    return lines


@jit_nogil
def refund_lines(
    table: KernelStruct, change: Change, old: Array, rules: LedgerRules, tallies: Array
) -> int:
    state = find_state(table, old)
    lines = _resolve_aliases(table, change.lines, _list_purchases(table, old), rules)
    is_duplicate, is_repeat = get_kind(table, state) == CANCELLED, False
    for index in _select_kinds(table, old, cast_int(REFUNDED), cast_int(REFUNDED)):
        record = table.records[index]
        is_repeat |= record["flags"] & REPEATS_FILE > 0 and _is_near(table, index, change)
        # Without an id, a refund of the same lines at the same time is a redelivery.
        has_no_id = not change.conditions & changes.HAS_EVENT_ID or record["flags"] & IMPORTED > 0
        is_same_event = rules.has_line_lists and has_no_id and record["version"] == change.version
        if is_same_event or not len(lines):
            is_duplicate |= _has_same_lines(table, index, lines, rules)
    if is_duplicate:
        tallies[0]["duplicates"] += 1
        return UNCHANGED
    retained = _remove_repeated_records(table, change, old, cast_int(REFUNDED), rules)
    flags = cast_int(0) if len(old) else cast_int(FIRST)
    if len(retained) < len(old):
        flags, is_repeat = _copy_records(table, change, retained), True
    tallies[0]["duplicates"] += is_repeat
    tallies[0]["left_out"] += get_kind(table, state) == UNDONE_EVENT
    flags |= NO_TREND | REPEATS_FILE * is_repeat
    flags |= (
        SUBTRACTS_UNMATCHED * rules.adds_lines if _may_subtract(change, rules) else NEEDS_PURCHASE
    )
    time, version, flags = change.time, change.version, flags | change.record_flags
    write_record(table, change, cast_int(REFUNDED), flags, time, version, change.codes, lines)
    return CHANGED
