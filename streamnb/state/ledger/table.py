"""The storage of a ledger: append-only records, and an index from each key to its last record.

An order's entry is a chain of records, back to one that has the FIRST flag. A change appends
records, and at most adds lines to the very last one. So a copy can share the arrays.
"""

from typing import NamedTuple

import numpy as np
from numba import int64

from streamnb._jit.arrays import Array, cast_int, ensure_capacity
from streamnb._jit.decorators import jit_inline, jit_nogil
from streamnb._jit.hash_index import (
    ABSENT,
    HASH_INDEX,
    add_key,
    add_keys,
    create_index,
    find_slot,
    mix_hash,
)
from streamnb._jit.structs import KernelStruct, allocate_struct, define_array, define_struct

# Record kinds. Their values are part of the snapshot format.
PURCHASED = 0
REFUNDED = 1  # the lines that a refund named, or none for a full refund
UNMATCHED = 2  # lines that were subtracted from an order whose contribution is unknown
CANCELLED = 3
EXPIRED = 4  # the order counts, and its contribution is no longer known
UNDONE_EVENT = 5
UNDONE_ORDER = 6  # excluded by its trait values
KIND_COUNT = 7

# Record flags
FIRST = 1
KEEPS_KEY = 2  # the key outlives the ledger window
IMPORTED = 4  # it is a copy from the ledger of a file
SUBTRACTS_UNMATCHED = 8  # a refund of an order whose other lines may be in another shard
NO_TREND = 16
REPEATS_FILE = 32  # it replaced the same rows of an earlier file
NEEDS_PURCHASE = 64  # a refund that subtracts nothing without its purchase
ADDITION_SHIFT = 8  # the high byte has the number of factor additions that preceded the record
ADDITION_MASK = 0xFF << ADDITION_SHIFT

RECORD = np.dtype(
    [
        ("version", "f8"),  # the event's own time
        ("line_start", "i8"),
        ("line_count", "i4"),
        ("code_row", "i4"),  # row 0 has only unknown values
        ("previous", "i4"),  # the key's previous record, even if this one is FIRST
        ("day", "i4"),  # when it was written, in event time and in units of written records
        ("epoch", "i4"),
        ("kind", "u1"),
        ("flags", "u2"),
    ]
)
# A stored line is the number of a line type, because most lines repeat.
LINE_TYPE = np.dtype([("category", "i4"), ("product", "i4"), ("weight", "f8"), ("quantity", "f8")])

LEDGER_TABLE = define_struct(
    slots=define_array(np.int32),
    keys=define_array(np.int64),
    times=define_array(np.float64),  # effective times
    records=define_array(RECORD),
    codes=define_array(np.int32),
    lines=define_array(np.int32),
    line_types=define_array(LINE_TYPE),
    type_index=HASH_INDEX,
    key_count=int64,
    record_count=int64,
    code_row_count=int64,
    line_count=int64,
    trait_count=int64,
)


class TableArrays(NamedTuple):
    keys: Array
    times: Array
    records: Array
    codes: Array
    lines: Array
    line_types: Array


@jit_nogil
def wrap_arrays(
    keys: Array, times: Array, records: Array, codes: Array, lines: Array, line_types: Array
) -> KernelStruct:
    """Return a table without an index. It can only be compacted."""
    table = allocate_struct(LEDGER_TABLE)
    table.slots, table.type_index = np.full(64, ABSENT, np.int32), create_index()
    table.keys, table.times, table.records = keys, times, records
    table.codes, table.lines, table.line_types = codes.ravel(), lines, line_types
    table.key_count, table.record_count, table.line_count = 0, len(keys), len(lines)
    table.code_row_count, table.trait_count = codes.shape
    return table


def create_arrays(trait_count: int) -> TableArrays:
    codes, lines = np.zeros((1, trait_count), np.int32), np.empty(0, np.int32)
    keys, records = np.empty(0, np.int64), np.empty(0, RECORD)
    return TableArrays(keys, np.empty(0), records, codes, lines, np.empty(0, LINE_TYPE))


def create_table(trait_count: int) -> KernelStruct:
    return wrap_arrays(*create_arrays(trait_count))


@jit_nogil
def get_arrays(table: KernelStruct) -> TableArrays:
    """Return views for `wrap_arrays`. Later changes to `table` do not affect their entries."""
    count, shape = table.record_count, (table.code_row_count, table.trait_count)
    return TableArrays(
        table.keys[:count],
        table.times[:count],
        table.records[:count],
        table.codes[: shape[0] * shape[1]].reshape(shape),
        table.lines[: table.line_count],
        table.line_types[: table.type_index.size or len(table.line_types)],
    )


@jit_nogil
def replace_times(table: KernelStruct, times: Array) -> None:
    table.times = times


@jit_nogil
def find_head(table: KernelStruct, key: int) -> int:
    """Return the last record of `key`, or ABSENT."""
    return cast_int(table.slots[find_slot(table.slots, table.keys, key)])


@jit_nogil
def contains_keys(table: KernelStruct, keys: Array) -> Array:
    is_present = np.empty(len(keys), np.bool_)
    for index, key in enumerate(keys):
        is_present[index] = find_head(table, key) != ABSENT
    return is_present


@jit_nogil
def list_chain(table: KernelStruct, head: int) -> Array:
    """Return the records of the entry that ends at `head`, the oldest first."""
    records, length, index = table.records, 0, head
    while index != ABSENT:
        length += 1
        index = ABSENT if records[index]["flags"] & FIRST else records[index]["previous"]
    chain, index = np.empty(length, np.int64), head
    for position in range(length - 1, -1, -1):
        chain[position], index = index, records[index]["previous"]
    return chain


@jit_nogil
def find_state(table: KernelStruct, chain: Array) -> int:
    """Return the last record of `chain` that is not a subtraction, or ABSENT."""
    for index in chain[::-1]:
        if table.records[index]["kind"] != REFUNDED and table.records[index]["kind"] != UNMATCHED:
            return cast_int(index)
    return ABSENT


@jit_inline
def get_lines(table: KernelStruct, index: int) -> Array:
    record = table.records[index]
    lines: Array = table.lines[record["line_start"] : record["line_start"] + record["line_count"]]
    return lines


@jit_inline
def get_codes(table: KernelStruct, index: int) -> Array:
    start = table.records[index]["code_row"] * table.trait_count
    codes: Array = table.codes[start : start + table.trait_count]
    return codes


@jit_inline
def _hash_line(category: int, product: int, weight: float, quantity: float) -> int:
    """Return an even hash, which is never ABSENT."""
    state = mix_hash(category, cast_int(product) << 32)
    state = mix_hash(mix_hash(state, np.float64(weight).view(np.int64)), 0)  # type: ignore[arg-type]
    return mix_hash(state, np.float64(quantity).view(np.int64)) & ~1  # type: ignore[arg-type]


@jit_nogil
def add_line_type(
    table: KernelStruct, category: int, product: int, weight: float, quantity: float
) -> int:
    number = add_key(table.type_index, _hash_line(category, product, weight, quantity))
    table.line_types = ensure_capacity(table.line_types, number + 1)
    line = table.line_types[number]
    line["category"], line["product"] = category, product
    line["weight"], line["quantity"] = weight, quantity
    return number


@jit_nogil
def add_line_types(
    table: KernelStruct, categories: Array, products: Array, weights: Array, quantities: Array
) -> Array:
    """Return the type number of each line."""
    hashes, next_number = np.empty(len(categories), np.int64), table.type_index.size
    for i in range(len(categories)):
        hashes[i] = _hash_line(categories[i], products[i], weights[i], quantities[i])
    numbers = add_keys(table.type_index, hashes)
    for i in range(len(categories)):
        if numbers[i] == next_number:
            add_line_type(table, categories[i], products[i], weights[i], quantities[i])
            next_number += 1
    return numbers


@jit_nogil
def _grow_index(table: KernelStruct) -> None:
    slots, keys = np.full(2 * len(table.slots), ABSENT, np.int32), table.keys
    for index in range(table.record_count):
        slots[find_slot(slots, keys, keys[index])] = index
    table.slots = slots


@jit_nogil
def append_lines(table: KernelStruct, lines: Array) -> None:
    """Add `lines` to the last record."""
    start = table.line_count
    if start + len(lines) > len(table.lines):
        table.lines = ensure_capacity(table.lines, start + len(lines))
    stored = table.lines
    for index in range(len(lines)):
        stored[start + index] = lines[index]
    table.line_count += len(lines)
    table.records[table.record_count - 1]["line_count"] += len(lines)


@jit_nogil
def append_record(
    table: KernelStruct,
    key: int,
    kind: int,
    flags: int,
    time: float,
    version: float,
    day: int,
    epoch: int,
    codes: Array,
    lines: Array,
) -> int:
    """Make a new record the last of `key`, and return it. Empty `codes` mean unknown values."""
    index = cast_int(table.record_count)
    if index >= min(len(table.keys), len(table.times)):
        table.keys = ensure_capacity(table.keys, index + 1)
        table.times = ensure_capacity(table.times, index + 1)
        table.records = ensure_capacity(table.records, index + 1)
    slots, keys, record = table.slots, table.keys, table.records[index]
    slot = find_slot(slots, keys, key)
    record["previous"], record["kind"], record["version"] = slots[slot], kind, version
    record["flags"] = flags | FIRST if slots[slot] == ABSENT else flags
    record["day"], record["epoch"], record["code_row"] = day, epoch, 0
    record["line_start"], record["line_count"] = table.line_count, 0
    table.key_count += slots[slot] == ABSENT
    keys[index], table.times[index], slots[slot] = key, time, index
    table.record_count += 1
    if len(codes):
        start, record["code_row"] = table.code_row_count * len(codes), table.code_row_count
        if start + len(codes) > len(table.codes):
            table.codes = ensure_capacity(table.codes, start + len(codes))
        stored = table.codes
        for column in range(len(codes)):
            stored[start + column] = codes[column]
        table.code_row_count += 1
    append_lines(table, lines)
    if 2 * table.key_count > len(slots):
        _grow_index(table)
    return index
