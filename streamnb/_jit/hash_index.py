"""An open-addressing hash index that numbers 64-bit keys in insertion order."""

import numpy as np
from numba import int64

from streamnb._jit.arrays import Array, cast_int, ensure_capacity
from streamnb._jit.decorators import jit_inline, jit_no_alloc, jit_nogil
from streamnb._jit.structs import KernelStruct, allocate_struct, define_array, define_struct

ABSENT = -1  # as a key, it is skipped; as a result, the key is not in the index

HASH_INDEX = define_struct(slots=define_array(np.int32), keys=define_array(np.int64), size=int64)


@jit_inline
def mix_hash(state: int, word: int) -> int:
    """Mix `word` into a 64-bit hash. Stored id hashes depend on this function."""
    mixed = np.uint64(state ^ word)  # unsigned, because signed overflow is undefined
    mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
    return cast_int(mixed ^ (mixed >> np.uint64(29)))


@jit_nogil
def create_index() -> KernelStruct:
    index = allocate_struct(HASH_INDEX)
    index.slots = np.full(64, ABSENT, np.int32)
    index.keys = np.empty(32, np.int64)
    index.size = 0
    return index


@jit_inline
def find_slot(slots: Array, keys: Array, key: int) -> int:
    """Return the slot that contains `key`, or the free slot where it would be inserted."""
    mask = len(slots) - 1
    slot = mix_hash(0, key) >> 16 & mask
    while slots[slot] != ABSENT and keys[slots[slot]] != key:
        slot = (slot + 1) & mask
    return slot


@jit_nogil
def find_key(index: KernelStruct, key: int) -> int:
    """Return the number of `key`, or ABSENT."""
    return cast_int(index.slots[find_slot(index.slots, index.keys, key)])


@jit_nogil
def find_keys(index: KernelStruct, keys: Array) -> Array:
    numbers = np.empty(len(keys), np.int32)
    for row, key in enumerate(keys):
        numbers[row] = find_key(index, key)
    return numbers


@jit_nogil
def add_key(index: KernelStruct, key: int) -> int:
    """Return the number of `key`, inserting it if it is new."""
    number = find_key(index, key)
    if number != ABSENT:
        return number
    number = cast_int(index.size)
    index.keys = ensure_capacity(index.keys, number + 1)
    index.keys[number] = key
    index.size += 1
    first_unindexed = number
    # A small index keeps a load factor of 1/8, so that a lookup rarely probes twice.
    if index.size * (2 if index.size > 4_096 else 8) > len(index.slots):
        index.slots = np.full(2 * len(index.slots), ABSENT, np.int32)
        first_unindexed = 0
    slots, keys = index.slots, index.keys
    for key_number in range(first_unindexed, index.size):
        slots[find_slot(slots, keys, keys[key_number])] = key_number
    return number


@jit_no_alloc
def _find_existing_keys(
    slots: Array, keys: Array, requested_keys: Array, numbers: Array, start: int
) -> int:
    """Fill `numbers` from `start`, and return the row of the first new key."""
    for row in range(start, len(requested_keys)):
        if row and requested_keys[row] == requested_keys[row - 1]:  # common within an order
            numbers[row] = numbers[row - 1]
        elif requested_keys[row] != ABSENT:
            numbers[row] = slots[find_slot(slots, keys, requested_keys[row])]
            if numbers[row] == ABSENT:
                return row
    return len(requested_keys)


@jit_nogil
def add_keys(index: KernelStruct, keys: Array) -> Array:
    """Return the number of each key, inserting the new ones."""
    numbers, row = np.full(len(keys), ABSENT, np.int32), cast_int(0)
    while True:
        row = _find_existing_keys(index.slots, index.keys, keys, numbers, row)
        if row == len(keys):
            return numbers
        numbers[row] = add_key(index, keys[row])


@jit_nogil
def get_keys(index: KernelStruct) -> Array:
    """Return the keys in insertion order. Later insertions do not modify the result."""
    keys: Array = index.keys[: index.size]
    return keys
