"""Computes what a ledger entry adds to the counts, and emits the difference between two entries."""

from typing import NamedTuple

import numpy as np

from streamnb._jit.arrays import Array, cast_int
from streamnb._jit.decorators import jit_inline, jit_nogil
from streamnb._jit.hash_index import ABSENT
from streamnb._jit.structs import KernelStruct
from streamnb.features.order_batch import CORRECTION, LINES_ONLY, REFUND
from streamnb.features.order_changes import NO_PRODUCT
from streamnb.features.vocabulary import UNKNOWN_CODE
from streamnb.state.ledger.baskets import emit_basket_changes, list_baskets
from streamnb.state.ledger.output import emit_row, get_record_flags
from streamnb.state.ledger.table import (
    NEEDS_PURCHASE,
    PURCHASED,
    REFUNDED,
    SUBTRACTS_UNMATCHED,
    UNDONE_EVENT,
    find_state,
    get_codes,
    get_lines,
)


class Contribution(NamedTuple):
    weights: Array  # for each line of the entry's records
    refund_count: int
    unmatched_count: int
    not_applied_count: int  # full refunds whose purchase is unknown
    left_out_count: int


@jit_inline
def is_same_product(line: Array, other: Array) -> bool:
    """Compare two line types by product id or, unless both have one, by category."""
    if line["product"] != NO_PRODUCT and other["product"] != NO_PRODUCT:
        return bool(line["product"] == other["product"])
    return bool(line["category"] == other["category"])


@jit_nogil
def compute_contribution(table: KernelStruct, chain: Array) -> Contribution:
    """Apply the entry's refunds to its purchases. Their order of arrival does not matter."""
    records, line_types = table.records, table.line_types
    line_count = 0
    for index in chain:
        line_count += records[index]["line_count"]
    lines, weights = np.empty(line_count, np.int32), np.zeros(line_count)
    remaining = np.full(line_count, np.nan)  # the quantity of each purchased line
    state = find_state(table, chain)
    state_kind = REFUNDED if state == ABSENT else records[state]["kind"]
    if state_kind >= UNDONE_EVENT:
        return Contribution(weights, 0, 0, 0, 0)
    end = 0
    for index in chain:
        for number in get_lines(table, index):
            line = line_types[number]
            lines[end], weights[end] = number, line["weight"] * (line["category"] != UNKNOWN_CODE)
            if records[index]["kind"] == PURCHASED and line["quantity"] > 0:
                remaining[end] = line["quantity"]
            end += 1
    refund_count = unmatched_count = not_applied_count = left_out_count = end = 0
    for index in chain:
        record = records[index]
        start, end = end, end + record["line_count"]
        if record["kind"] != REFUNDED:
            continue
        if record["flags"] & NEEDS_PURCHASE and state_kind != PURCHASED:
            weights[start:end], left_out_count = 0, left_out_count + 1
            continue
        if start == end and state_kind != PURCHASED:
            not_applied_count += 1
            continue
        refund_count, is_unmatched = refund_count + 1, False
        for line in range(line_count if start == end else 0):
            if remaining[line] > 0:
                remaining[line] = weights[line] = 0
        for line in range(start, end):
            is_matched = _refund_line(line_types, lines[line], lines, remaining, weights)
            if is_matched or (
                state_kind == PURCHASED and not record["flags"] & SUBTRACTS_UNMATCHED
            ):
                weights[line] = 0
            is_unmatched |= not is_matched
        unmatched_count += is_unmatched
    return Contribution(weights, refund_count, unmatched_count, not_applied_count, left_out_count)


@jit_nogil
def _refund_line(
    line_types: Array, number: int, lines: Array, remaining: Array, weights: Array
) -> bool:
    """Lower the purchased lines that match the line type `number`. Return whether any does."""
    quantity, is_matched = -line_types[number]["quantity"], False
    for line in range(len(lines)):
        if remaining[line] >= 0 and is_same_product(line_types[lines[line]], line_types[number]):
            refunded, is_matched = min(quantity, remaining[line]), True
            quantity, remaining[line] = quantity - refunded, remaining[line] - refunded
            if remaining[line] < 1e-9 * line_types[lines[line]]["quantity"]:  # a rounding error
                remaining[line] = 0
            weights[line] = min(weights[line], remaining[line])
            if quantity <= 0:
                break
    return is_matched


@jit_nogil
def _emit_records(
    output: KernelStruct,
    table: KernelStruct,
    chain: Array,
    weights: Array,
    last_flags: int,
    extra_flags: int,
) -> None:
    end = 0
    for index in chain:
        lines = get_lines(table, index)
        start, end, categories = end, end + len(lines), np.empty(len(lines), np.int32)
        for line, number in enumerate(lines):
            categories[line] = table.line_types[number]["category"]
        flags = get_record_flags(output, table, index)
        if index == chain[-1] and last_flags != ABSENT:
            flags = flags & ~(REFUND | CORRECTION) | last_flags
        flags |= extra_flags
        codes, time = get_codes(table, index), table.times[index]
        emit_row(output, codes, time, cast_int(flags), categories, weights[start:end])


@jit_nogil
def emit_difference(
    output: KernelStruct, table: KernelStruct, old_chain: Array, new_chain: Array, last_flags: int
) -> bool:
    """Emit the orders that turn one entry's contribution into another's, and tally them.

    The last record of `new_chain` is emitted with `last_flags`, unless that is ABSENT. Returns
    whether further lines of that record may be emitted with EXTENDS.
    """
    old, new = compute_contribution(table, old_chain), compute_contribution(table, new_chain)
    tallies = output.tallies[0]
    tallies["refunds"] += new.refund_count - old.refund_count
    tallies["unmatched_refunds"] += new.unmatched_count - old.unmatched_count
    tallies["refunds_not_applied"] += new.not_applied_count - old.not_applied_count
    tallies["left_out"] += new.left_out_count - old.left_out_count
    for weight in new.weights:
        tallies["lines"] += (weight > 0) - cast_int(weight < 0)
    if not len(old_chain) and last_flags == 0:  # a new order
        row_count = output.row_count
        _emit_records(output, table, new_chain, new.weights, last_flags, cast_int(0))
        return bool(output.row_count > row_count)
    old_baskets = list_baskets(table, old_chain, old.weights)
    new_baskets = list_baskets(table, new_chain, new.weights)
    is_extension = len(old_chain) > 0 and old_chain[0] == new_chain[0]
    for line, weight in enumerate(old.weights):
        tallies["lines"] -= (weight > 0) - cast_int(weight < 0)
        old.weights[line] = -weight
        if is_extension:
            new.weights[line] -= weight
    if not is_extension:
        _emit_records(output, table, old_chain, old.weights, cast_int(ABSENT), cast_int(LINES_ONLY))
    _emit_records(output, table, new_chain, new.weights, last_flags, cast_int(LINES_ONLY))
    head = emit_basket_changes(output, table, old_baskets, new_baskets, is_extension)
    return bool(head == new_chain[-1])
