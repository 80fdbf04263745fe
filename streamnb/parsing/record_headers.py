"""Finds values in the header sections of Kafka records.

A section is a count, and then each header's name and value, each after its size. The numbers are
zigzag varints. Every size is checked before it is used, because kernels check no bounds.
"""

import numpy as np

from streamnb._jit.arrays import Array
from streamnb._jit.decorators import jit_inline, jit_no_alloc
from streamnb.parsing.records import NULL_SIZE, ByteSpans


def find_header_values(headers: ByteSpans, name: str) -> ByteSpans:
    """Return the value of each record's last header named `name`.

    Its size is NULL_SIZE if the header is absent or null, or if the section is malformed.
    """
    starts, sizes = np.zeros(len(headers), np.int64), np.full(len(headers), NULL_SIZE)
    encoded_name = name.encode()
    if headers.sizes.max(initial=0) > len(encoded_name):
        _locate_values(
            np.frombuffer(headers.buffer, np.uint8),
            np.ascontiguousarray(headers.starts),
            np.ascontiguousarray(headers.sizes),
            np.frombuffer(encoded_name, np.uint8),
            starts,
            sizes,
        )
    return ByteSpans(headers.buffer, starts, sizes)


@jit_inline
def read_varint(data: Array, position: int, end: int) -> tuple[int, int]:
    """Return a zigzag varint and the position after it, which exceeds `end` if it is malformed."""
    value = shift = 0
    while position < end and shift < 64:
        byte = np.int64(data[position])
        value |= (byte & 0x7F) << shift  # type: ignore[assignment]
        position, shift = position + 1, shift + 7
        if byte < 0x80:
            return ((value >> 1) & 0x7FFFFFFFFFFFFFFF) ^ -(value & 1), position
    return 0, end + 1


@jit_no_alloc
def _locate_values(
    data: Array, starts: Array, sizes: Array, name: Array, value_starts: Array, value_sizes: Array
) -> None:
    for row in range(len(sizes)):
        end = starts[row] + sizes[row]
        remaining_count, position = read_varint(data, starts[row], end)
        value_start, value_size = 0, NULL_SIZE
        while remaining_count > 0:
            name_size, name_start = read_varint(data, position, end)
            if not 0 <= name_size <= end - name_start:
                break
            size, position = read_varint(data, name_start + name_size, end)
            if position > end or not NULL_SIZE <= size <= end - position:
                break
            if name_size == len(name):
                index = 0
                while index < name_size and data[name_start + index] == name[index]:
                    index += 1
                if index == name_size:
                    value_start, value_size = position, size
            remaining_count, position = remaining_count - 1, position + max(size, 0)
        if remaining_count == 0 and position == end:
            value_starts[row], value_sizes[row] = value_start, value_size
