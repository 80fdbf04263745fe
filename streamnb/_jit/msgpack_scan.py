"""Kernels that locate values in MessagePack written by msgspec. They never read event bytes.

A buffer starts with a nil, which represents every missing value, and ends with PADDING_BYTES.
"""

import numpy as np

from streamnb._jit.arrays import Array, cast_int
from streamnb._jit.decorators import jit_inline, jit_no_alloc, jit_nogil
from streamnb._jit.hash_index import mix_hash
from streamnb._jit.intrinsics import copy_bytes, load_word

NIL, EMPTY_LIST, LIST32 = 0xC0, 0x90, 0xDD
NIL_POSITION = 0
PADDING_BYTES = 48  # so that any short value can be loaded in whole words
NO_KEYS = np.zeros(1, np.int64)  # as `key_sizes`: the items are values, not structs

# Tables by a value's first byte: its fixed size, the size of its count, and the unit of the count.
_BYTES, _ITEMS, _PAIRS = range(3)
_FIXED_SIZES = np.ones(256, np.int64)
_FIXED_SIZES[0xA0:0xC0] = range(1, 33)
_FIXED_SIZES[0xC4:0xCC] = [2, 3, 5, 3, 4, 6, 5, 9]  # binaries, extensions and floats
_FIXED_SIZES[0xCC:0xD4] = [2, 3, 5, 9, 2, 3, 5, 9]  # integers
_FIXED_SIZES[0xD4:0xE0] = [3, 4, 6, 10, 18, 2, 3, 5, 3, 5, 3, 5]  # fixext, strings and containers
_COUNT_SIZES, _COUNT_UNITS = np.zeros(256, np.int64), np.zeros(256, np.int64)
_COUNT_SIZES[0xC4:0xCA], _COUNT_SIZES[0xD9:0xE0] = [1, 2, 4, 1, 2, 4], [1, 2, 4, 2, 4, 2, 4]
_COUNT_UNITS[0x90:0xA0] = _COUNT_UNITS[0xDC:0xDE] = _ITEMS
_COUNT_UNITS[0x80:0x90] = _COUNT_UNITS[0xDE:0xE0] = _PAIRS
# The total size if the first byte determines it, and otherwise 0.
_SIZES = np.where((_COUNT_SIZES == 0) & (_COUNT_UNITS == _BYTES), _FIXED_SIZES, 0).astype(np.uint8)


@jit_inline
def is_container(packed: Array, position: int) -> bool:
    return bool(_COUNT_UNITS[packed[position]] != _BYTES)


@jit_inline
def _read_count(packed: Array, position: int) -> int:
    marker = packed[position]
    count: int = (marker & 0x0F) * (0x80 <= marker < 0xA0)
    for index in range(_COUNT_SIZES[marker]):
        count = count << 8 | packed[position + 1 + index]
    return count


@jit_inline
def get_value_size(packed: Array, position: int) -> int:
    size = cast_int(_SIZES[packed[position]])
    if size:
        return size
    remaining_count = 1
    while remaining_count and position + size < len(packed) - PADDING_BYTES:
        marker, count = packed[position + size], _read_count(packed, position + size)
        size += _FIXED_SIZES[marker] + count * (_COUNT_UNITS[marker] == _BYTES)
        remaining_count += count * _COUNT_UNITS[marker] - 1
    return max(min(size, len(packed) - PADDING_BYTES - position), 0)


@jit_inline
def load_value_word(packed: Array, position: int, size: int, index: int) -> int:
    """Return 8-byte word `index` of a value, with the bytes after the value shifted out."""
    word: int = load_word(packed, position + 8 * index) << 8 * max(8 * index + 8 - size, 0)
    return word


@jit_nogil
def hash_values(packed: Array, positions: Array) -> Array:
    """Return a hash of each value's bytes. Stored id hashes depend on this function."""
    hashes = np.empty(len(positions), np.int64)
    for row, position in enumerate(positions):
        size, state = get_value_size(packed, position), 1
        for index in range((size + 7) // 8):
            state = mix_hash(mix_hash(state, load_value_word(packed, position, size, index)), 0)
        hashes[row] = state
    return hashes


@jit_nogil
def read_list_headers(packed: Array, positions: Array) -> tuple[Array, Array]:
    """Return the position of the first item and the item count of each list. Nil has no items."""
    starts, counts = np.empty(len(positions), np.int64), np.empty(len(positions), np.int64)
    for row in range(len(positions)):
        starts[row] = positions[row] + _FIXED_SIZES[packed[positions[row]]]
        counts[row] = _read_count(packed, positions[row])
    return starts, counts


@jit_nogil
def find_fields(packed: Array, starts: Array, counts: Array, key_sizes: Array) -> Array:
    """Return the value positions, by field and row, in runs of `counts` structs or nils."""
    positions = np.full((len(key_sizes), counts.sum()), NIL_POSITION, np.int64)
    _scan_structs(packed, starts, counts, key_sizes, positions)
    return positions


@jit_no_alloc
def _scan_structs(
    packed: Array, starts: Array, counts: Array, key_sizes: Array, positions: Array
) -> None:
    row, max_position = 0, len(packed) - PADDING_BYTES - 1
    for run in range(len(starts)):
        position = starts[run]
        for _ in range(counts[run]):
            is_nil = key_sizes[0] and packed[position] == NIL
            position += _FIXED_SIZES[packed[position]] if key_sizes[0] else 0
            for field in range(0 if is_nil else len(key_sizes)):
                positions[field, row] = position = min(position + key_sizes[field], max_position)
                position += get_value_size(packed, position)
            row += 1


@jit_nogil
def gather_values(packed: Array, positions: Array) -> Array:
    """Return the values at `positions` as one list, with an empty list for each container."""
    end = 5
    for position in positions:
        end += get_value_size(packed, position)
    output = np.empty(end, np.uint8)
    output[0], end = LIST32, 5
    for index in range(4):
        output[1 + index] = len(positions) >> 24 - 8 * index & 0xFF
    for position in positions:
        size = 1 if is_container(packed, position) else get_value_size(packed, position)
        copy_bytes(output, end, packed, position, size)
        if is_container(packed, position):
            output[end] = EMPTY_LIST
        end += size
    return output[:end]
