"""Maps packed values to codes in a kernel. Only a new representation is normalized in Python."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import int64

from streamnb import limits
from streamnb._jit.arrays import Array, cast_int, ensure_capacity
from streamnb._jit.decorators import jit_inline, jit_no_alloc, jit_nogil
from streamnb._jit.hash_index import mix_hash
from streamnb._jit.intrinsics import load_word
from streamnb._jit.msgpack_scan import get_value_size, is_container, load_value_word
from streamnb._jit.structs import KernelStruct, allocate_struct, define_array, define_struct
from streamnb.errors import InvalidEventError
from streamnb.features.packed_values import PackedValues
from streamnb.normalization.values import UNKNOWN, normalize_event_value

INVALID_CODE = -1
_FREE = -1
# By value size: the bits of three words that belong to the value.
_MASKS = (255 * np.tri(25, 24, -1, np.uint8)).view(np.int64)
_MAX_VALUE_BYTES = 8 * limits.MAX_VALUE_CHARACTERS

# An entry is a code, a word count, and those words. A slot contains the index of an entry.
_TABLE = define_struct(
    slots=define_array(np.int64), entries=define_array(np.int64), end=int64, size=int64
)


class ValueCache:
    """New entries are provisional until `commit`. It is not thread-safe."""

    def __init__(self) -> None:
        self._table: KernelStruct = None
        self._uncommitted_start: int | None = None

    @property
    def is_modified(self) -> bool:
        return self._uncommitted_start is not None

    def get_codes(self, values: PackedValues, encode: Callable[[list[str]], Array]) -> Array:
        """Return a code or INVALID_CODE for each value. `encode` gets the uncached ones."""
        self._table = table = self._table or _create_table()
        codes, new_rows, new_entries = _find_codes(table, values.packed, values.positions)
        if len(new_rows):
            if self._uncommitted_start is None:
                self._uncommitted_start = int(new_entries[0])
            texts = list(map(_try_normalize, values.unpack(new_rows)))
            new_codes = encode([text or UNKNOWN for text in texts])
            new_codes[[row for row, text in enumerate(texts) if text is None]] = INVALID_CODE
            _assign_codes(table, new_entries, new_codes, codes)
        return codes

    def commit(self) -> None:
        self._uncommitted_start = None

    def rollback(self) -> None:
        if self._uncommitted_start is not None:
            _truncate_entries(self._table, self._uncommitted_start)
            self._uncommitted_start = None


def _try_normalize(value: Any) -> str | None:
    try:
        return normalize_event_value(value)
    except InvalidEventError:
        return None


@jit_nogil
def _create_table() -> KernelStruct:
    table = allocate_struct(_TABLE)
    table.slots, table.entries = np.full(256, _FREE, np.int64), np.empty(256, np.int64)
    table.end = table.size = 0
    return table


@jit_inline
def _probe_slots(slots: Array, entries: Array, entry: int, content: int) -> int:
    """Return the first slot in the probe sequence of `entry` that contains `content`."""
    slot = 1
    for index in range(entries[entry + 1]):
        slot = mix_hash(slot, entries[entry + 2 + index])
    while slots[slot & len(slots) - 1] != content:
        slot += 1
    return slot & len(slots) - 1


@jit_nogil
def _insert_entry(table: KernelStruct, packed: Array, position: int, slot: int, code: int) -> None:
    size = get_value_size(packed, position)
    entry, word_count = table.end, (size + 7) // 8
    table.end += 2 + word_count
    table.entries = entries = ensure_capacity(table.entries, table.end)
    entries[entry], entries[entry + 1] = code, word_count
    for index in range(word_count):
        entries[entry + 2 + index] = load_value_word(packed, position, size, index)
    table.slots[slot] = entry
    table.size += 1
    # A small table keeps a load factor of 1/8, so that a lookup rarely probes twice.
    if table.size * (2 if table.size > 8_192 else 8) > len(table.slots):
        table.slots = slots = np.full(2 * len(table.slots), _FREE, np.int64)
        entry = 0
        while entry < table.end:
            slots[_probe_slots(slots, entries, entry, _FREE)] = entry
            entry += 2 + entries[entry + 1]


@jit_nogil
def _truncate_entries(table: KernelStruct, start: int) -> None:
    """Remove the entries from `start`. No earlier entry's probe sequence crosses their slots."""
    slots, entries, entry = table.slots, table.entries, start
    while entry < table.end:
        slots[_probe_slots(slots, entries, entry, entry)] = _FREE
        table.size -= 1
        entry += 2 + entries[entry + 1]
    table.end = start


@jit_no_alloc
def _find_cached_codes(
    slots: Array, entries: Array, packed: Array, positions: Array, codes: Array, start: int
) -> tuple[int, int]:
    """Fill `codes` from `start`. Returns the row of the first uncached value, and its free slot."""
    mask = len(slots) - 1
    for row in range(start, len(codes)):
        position = positions[row]
        size = get_value_size(packed, position)
        if size <= 24:  # the rows of one order repeat its traits
            previous, differs = positions[row - (row > 0)], row == 0
            for index in range(3):
                word = load_word(packed, position + 8 * index)
                differs |= (word ^ load_word(packed, previous + 8 * index)) & _MASKS[size, index]
            if not differs:
                codes[row] = codes[row - 1]
                continue
        word_count, slot = (size + 7) >> 3, 1
        for index in range(word_count):
            slot = mix_hash(slot, load_value_word(packed, position, size, index))
        while True:
            slot &= mask
            entry = slots[slot]
            if entry == _FREE:
                return row, slot
            differs = entries[entry + 1] ^ word_count
            for index in range(0 if differs else word_count):
                word = load_value_word(packed, position, size, index)
                differs |= entries[entry + 2 + index] ^ word
            if not differs:
                break
            slot += 1
        codes[row] = entries[entry]
    return len(codes), 0


@jit_nogil
def _find_codes(table: KernelStruct, packed: Array, positions: Array) -> tuple[Array, Array, Array]:
    """Return the codes, with -2 - n for new value n, and each new value's first row and entry."""
    codes = np.empty(len(positions), np.int32)
    new_rows, new_entries = np.empty(len(codes), np.int64), np.empty(len(codes), np.int64)
    row, new_count = cast_int(0), cast_int(0)
    while True:
        row, slot = _find_cached_codes(table.slots, table.entries, packed, positions, codes, row)
        if row == len(codes):
            return codes, new_rows[:new_count], new_entries[:new_count]
        position = positions[row]
        if is_container(packed, position) or get_value_size(packed, position) > _MAX_VALUE_BYTES:
            codes[row] = INVALID_CODE
            row += 1
        else:
            new_rows[new_count], new_entries[new_count] = row, table.end
            _insert_entry(table, packed, position, slot, -2 - new_count)
            new_count += 1


@jit_nogil
def _assign_codes(table: KernelStruct, new_entries: Array, new_codes: Array, codes: Array) -> None:
    for index in range(len(new_entries)):
        table.entries[new_entries[index]] = new_codes[index]
    for row in range(len(codes)):
        if codes[row] < INVALID_CODE:
            codes[row] = new_codes[-2 - codes[row]]
