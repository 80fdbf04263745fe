"""Copies entries between ledger tables, without the records that were replaced or have expired.

The result depends only on the entries, and not on when the table was last compacted.
"""

import numpy as np

from streamnb._jit.arrays import Array, cast_int
from streamnb._jit.decorators import jit_inline, jit_nogil
from streamnb._jit.hash_index import ABSENT
from streamnb._jit.structs import KernelStruct
from streamnb.state.ledger.table import (
    ADDITION_MASK,
    EXPIRED,
    FIRST,
    KEEPS_KEY,
    PURCHASED,
    RECORD,
    UNMATCHED,
    TableArrays,
    add_line_types,
    append_record,
    find_state,
    list_chain,
)


@jit_inline
def is_expired(records: Array, head: int, min_day: int, min_epoch: int) -> bool:
    return bool(records[head]["day"] < min_day or records[head]["epoch"] < min_epoch)


@jit_nogil
def has_garbage(table: KernelStruct, min_count: int, min_day: int, min_epoch: int) -> bool:
    """Return whether the table has `min_count` records, many of them replaced or expired."""
    count = table.record_count
    if count < min_count:
        return False
    return 4 * count > 5 * table.key_count or is_expired(
        table.records, count // 4, min_day, min_epoch
    )


@jit_nogil
def find_retained_state(table: KernelStruct, head: int) -> int:
    """Return the record whose key, time and kind outlive an expired entry, or ABSENT."""
    state = find_state(table, list_chain(table, head))
    if state == ABSENT or not table.records[state]["flags"] & KEEPS_KEY:
        return ABSENT
    is_empty = table.records[state]["kind"] == PURCHASED and not table.records[state]["line_count"]
    return ABSENT if is_empty else state


@jit_nogil
def compact_table(table: KernelStruct, min_day: int, min_epoch: int) -> TableArrays:
    """Return the current records in the order in which they were written."""
    records, count = table.records, table.record_count
    is_head, is_kept = np.ones(count, np.bool_), np.zeros(count, np.bool_)
    states = np.full(count, ABSENT, np.int32)
    for index in range(count - 1, -1, -1):
        if is_head[index] and is_expired(records, index, min_day, min_epoch):
            states[index] = find_retained_state(table, index)
            is_kept[index] = states[index] != ABSENT
        elif is_head[index]:
            is_kept[index] = True
        previous = records[index]["previous"]
        if previous != ABSENT:
            is_head[previous] = False
            is_kept[previous] = (
                is_kept[index] and states[index] == ABSENT and not records[index]["flags"] & FIRST
            )
    indexes = np.flatnonzero(is_kept)
    return gather_records(table, indexes, states[indexes], cast_int(len(table.line_types)))


@jit_nogil
def gather_records(
    table: KernelStruct, indexes: Array, states: Array, type_count: int
) -> TableArrays:
    """Copy the records `indexes`. One with a retained state in `states` becomes what remains of it.

    Line types are numbered by first use if `type_count` is the table's, and with 0 are repeated.
    """
    old_records, old_lines, old_codes = table.records, table.lines, table.codes
    old_keys, old_times, width, end = table.keys, table.times, table.trait_count, table.line_count
    records, keys = np.empty(len(indexes), RECORD), np.empty(len(indexes), np.int64)
    times, line_count, code_row_count = np.empty(len(indexes)), 0, 1
    for row, index in enumerate(indexes):
        source = index if states[row] == ABSENT else states[row]
        records[row], keys[row], times[row] = (
            old_records[source],
            old_keys[index],
            old_times[source],
        )
        record = records[row]
        if states[row] != ABSENT:
            record["kind"] = EXPIRED if record["kind"] == PURCHASED else record["kind"]
            record["flags"] = FIRST | KEEPS_KEY | record["flags"] & ADDITION_MASK
            record["day"], record["epoch"] = old_records[index]["day"], old_records[index]["epoch"]
            record["line_count"] = 0
        # If `table` is a copy, the original may since have added lines to the last record.
        record["line_count"] = min(record["line_count"], end - record["line_start"])
        line_count += record["line_count"]
        code_row_count += record["kind"] <= UNMATCHED
    lines, codes = np.empty(line_count, np.int32), np.zeros((code_row_count, width), np.int32)
    numbers, types = (
        np.full(type_count, ABSENT, np.int32),
        np.empty(type_count or line_count, np.int32),
    )
    line_count, code_row_count, used_count = 0, 1, 0
    for record in records:
        start, record["line_start"] = record["line_start"], line_count
        for line in range(start, start + record["line_count"]):
            number = old_lines[line]
            lines[line_count] = numbers[number] if type_count else ABSENT
            if lines[line_count] == ABSENT:
                lines[line_count], types[used_count], used_count = (
                    used_count,
                    number,
                    used_count + 1,
                )
                if type_count:
                    numbers[number] = lines[line_count]
            line_count += 1
        has_codes = record["kind"] <= UNMATCHED
        for column in range(width * has_codes):
            codes[code_row_count, column] = old_codes[record["code_row"] * width + column]
        record["code_row"], code_row_count = code_row_count * has_codes, code_row_count + has_codes
    return TableArrays(keys, times, records, codes, lines, table.line_types[types[:used_count]])


@jit_nogil
def append_arrays(target: KernelStruct, arrays: TableArrays) -> None:
    """Append gathered records to `target`. Their entries replace those with the same keys."""
    keys, times, records, codes, lines, types = arrays
    numbers = add_line_types(
        target,
        types["category"].copy(),
        types["product"].copy(),
        types["weight"].copy(),
        types["quantity"].copy(),
    )
    lines = numbers[lines]
    for index, record in enumerate(records):
        append_record(
            target,
            keys[index],
            cast_int(record["kind"]),
            cast_int(record["flags"]),
            times[index],
            record["version"],
            cast_int(record["day"]),
            cast_int(record["epoch"]),
            codes[record["code_row"]][: codes.shape[1] * (record["kind"] <= UNMATCHED)],
            lines[record["line_start"] : record["line_start"] + record["line_count"]],
        )
