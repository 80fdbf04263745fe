"""Emits the whole orders that a ledger change retracts and adds, for the order counts."""

from typing import NamedTuple

import numpy as np

from streamnb._jit.arrays import Array, cast_int
from streamnb._jit.decorators import jit_nogil
from streamnb._jit.hash_index import ABSENT
from streamnb._jit.structs import KernelStruct
from streamnb.features.order_batch import CORRECTION, ORDER_ONLY, RETRACTION
from streamnb.normalization.timestamps import DAY_SECONDS
from streamnb.state.ledger.output import emit_row, get_record_flags
from streamnb.state.ledger.table import PURCHASED, get_codes, get_lines


class Baskets(NamedTuple):
    """An entry's orders. Rows a day apart are separate, as are its unmatched subtractions."""

    heads: Array  # for each order: the record that has its traits and its time
    numbers: Array  # for each line: its order, or ABSENT
    categories: Array
    weights: Array


@jit_nogil
def _sum_record_weights(table: KernelStruct, chain: Array, weights: Array) -> Array:
    """Return each record's weight, less that of the later purchases which subtract its traits.

    Such a purchase is a deleted database row.
    """
    sums, end = np.zeros(len(chain)), 0
    for position, index in enumerate(chain):
        for _ in range(table.records[index]["line_count"]):
            sums[position], end = sums[position] + weights[end], end + 1
        is_deletion = sums[position] < 0 and table.records[index]["kind"] == PURCHASED
        codes = get_codes(table, index)
        for earlier in range(position * is_deletion - 1, -1, -1):
            is_match, earlier_codes = sums[earlier] > 0, get_codes(table, chain[earlier])
            for column in range(len(codes)):
                is_match &= codes[column] == earlier_codes[column]
            amount = min(sums[earlier], -sums[position]) * is_match
            sums[earlier], sums[position] = sums[earlier] - amount, sums[position] + amount
    return sums


@jit_nogil
def list_baskets(table: KernelStruct, chain: Array, weights: Array) -> Baskets:
    """Group the lines of `chain`, which contribute `weights`."""
    record_weights = _sum_record_weights(table, chain, weights)
    heads, count, end = np.empty(len(chain), np.int64), 0, 0
    numbers, categories = np.full(len(weights), ABSENT), np.empty(len(weights), np.int32)
    for position, index in enumerate(chain):
        record, start = table.records[index], end
        has_positive = has_negative = False
        for line_type in get_lines(table, index):
            categories[end] = table.line_types[line_type]["category"]
            has_positive |= weights[end] > 0
            has_negative |= weights[end] < 0
            end += 1
        if not (has_positive or has_negative):
            continue
        number = 0
        while number < count:
            head = table.records[heads[number]]
            is_same_kind = (head["kind"] == PURCHASED) == (record["kind"] == PURCHASED)
            if is_same_kind and not abs(head["version"] - record["version"]) >= DAY_SECONDS:
                break
            number += 1
        # The earliest row is the head, whatever the order of arrival. Of equal ones, the last is.
        if number == count or (
            has_positive
            and record_weights[position] > 0
            and not record["version"] > table.records[heads[number]]["version"]
        ):
            heads[number], count = index, max(count, number + 1)
        for line in range(start, end):
            numbers[line] = number
    return Baskets(heads[:count], numbers, categories, weights.copy())


@jit_nogil
def _emit_basket(
    output: KernelStruct, table: KernelStruct, baskets: Baskets, number: int, flags: int
) -> None:
    head, weights = baskets.heads[number], baskets.weights.copy()
    for line in range(len(weights)):
        weights[line] *= baskets.numbers[line] == number
    flags |= get_record_flags(output, table, head) | ORDER_ONLY | CORRECTION
    emit_row(output, get_codes(table, head), table.times[head], flags, baskets.categories, weights)


@jit_nogil
def _is_unchanged(old: Baskets, new: Baskets, number: int) -> bool:
    """Compare an order of two entries, of which the new one has the old one's records."""
    is_same = number < min(len(old.heads), len(new.heads))
    is_same = is_same and old.heads[number] == new.heads[number]
    for line in range(len(new.weights) * is_same):
        was_member = line < len(old.weights) and old.numbers[line] == number
        if was_member != (new.numbers[line] == number):
            return False
        if was_member and old.weights[line] != new.weights[line]:
            return False
    return is_same


@jit_nogil
def emit_basket_changes(
    output: KernelStruct, table: KernelStruct, old: Baskets, new: Baskets, is_extension: bool
) -> int:
    """Return the head of the last order that is emitted, if a row can extend it, or ABSENT."""
    open_head = ABSENT
    for number in range(max(len(old.heads), len(new.heads))):
        if is_extension and _is_unchanged(old, new, number):
            continue
        if number < len(old.heads):
            _emit_basket(output, table, old, number, cast_int(RETRACTION))
        open_head = ABSENT
        if number < len(new.heads):
            _emit_basket(output, table, new, number, cast_int(0))
            open_head = new.heads[number]
    for weight in new.weights:
        open_head = ABSENT if weight < 0 else open_head
    return open_head
