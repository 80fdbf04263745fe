"""Packs the selected Kafka headers of each record as a struct, like any other object field."""

import numpy as np

from streamnb._jit.arrays import Array
from streamnb._jit.decorators import jit_no_alloc
from streamnb._jit.msgpack_scan import LIST32, NIL
from streamnb.parsing.event_shape import EventShape
from streamnb.parsing.record_headers import find_header_values
from streamnb.parsing.records import ByteSpans

_FIXED_TEXT, _TEXT8, _BINARY32, _MAP16 = 0xA0, 0xD9, 0xC6, 0xDE
_MAX_PREFIX_BYTES = 5


def pack_headers(headers: ByteSpans, shape: EventShape) -> tuple[bytes, Array]:
    """Return a packed list of structs, and the position of each relative to the first.

    A record with none of these headers has a nil. Only the size of each key is significant.
    """
    columns = [find_header_values(headers, name) for name in shape.children]
    starts = np.array([column.starts for column in columns])
    sizes = np.array([column.sizes for column in columns])
    sizes[[child.is_container for child in shape.children.values()]] = -1
    struct_size = int(shape.key_sizes.sum()) + _MAX_PREFIX_BYTES * (len(columns) + 1)
    output = np.zeros(sizes.clip(0).sum() + len(headers) * struct_size, np.uint8)
    bounds, data = np.zeros(len(headers) + 1, np.int64), np.frombuffer(headers.buffer, np.uint8)
    _write_structs(data, starts, sizes, shape.key_sizes, output, bounds)
    return b"".join([bytes([LIST32]), len(headers).to_bytes(4), output[: bounds[-1]]]), bounds[:-1]


@jit_no_alloc
def _write_structs(
    data: Array, starts: Array, sizes: Array, key_sizes: Array, output: Array, bounds: Array
) -> None:
    position = 0
    for row in range(len(bounds) - 1):
        has_value = False
        for field in range(len(key_sizes)):
            has_value |= sizes[field, row] >= 0
        output[position] = _MAP16 if has_value else NIL
        position += 3 if has_value else 1
        for field in range(len(key_sizes) * has_value):
            start, size, bits = starts[field, row], sizes[field, row], 0
            position += key_sizes[field]
            for index in range(size):
                bits |= data[start + index]
            # Other bytes may not be valid UTF-8, which is checked when they are normalized.
            if size < 0:
                output[position] = NIL
            elif size < 32 and bits < 128:
                output[position] = _FIXED_TEXT + size
            elif size < 256 and bits < 128:
                output[position], output[position + 1], position = _TEXT8, size, position + 1
            else:
                output[position] = _BINARY32
                for index in range(4):
                    output[position + 1 + index] = size >> 24 - 8 * index & 0xFF
                position += 4
            for index in range(size):
                output[position + 1 + index] = data[start + index]
            position += 1 + max(size, 0)
        bounds[row + 1] = position
