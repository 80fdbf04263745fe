"""Decoded values, re-encoded as MessagePack so that kernels can scan them.

A Python object for each value costs more than counting it, so events are packed while their
objects are still in the CPU cache.
"""

from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from typing import Any

import numpy as np
from msgspec import msgpack

from streamnb._jit import msgpack_scan as scan
from streamnb._jit.arrays import Array, compute_bounds
from streamnb._jit.hash_index import add_keys, create_index
from streamnb.errors import InvalidEventError
from streamnb.normalization.values import normalize_value

PACKING_ERRORS = (TypeError, ValueError, OverflowError, RecursionError)
# Extension types: the reason why a value is invalid, and a Decimal. A number is never packed as a
# string, to which decimal_mark would apply.
_ERROR_EXTENSION, _DECIMAL_EXTENSION = 1, 113


def _convert_unsupported(value: Any) -> Any:
    try:
        return float(value) if isinstance(value, float | np.floating) else normalize_value(value)
    except InvalidEventError as error:
        return msgpack.Ext(_ERROR_EXTENSION, error.reason.encode())


def _decode_extension(code: int, payload: memoryview) -> Any:
    text = bytes(payload).decode(errors="replace")
    if code == _DECIMAL_EXTENSION:
        with suppress(ArithmeticError):  # a MessagePack event can contain any extension
            return Decimal(text)
    return InvalidEventError(text)


pack_value = msgpack.Encoder(
    enc_hook=_convert_unsupported,
    decimal_format=lambda value: msgpack.Ext(_DECIMAL_EXTENSION, str(value).encode()),
).encode
_unpack_value = msgpack.Decoder(ext_hook=_decode_extension).decode


def make_packable(value: Any) -> Any:
    """Return `value`, or a substitute if it cannot be packed, such as an integer of 65 bits."""
    try:
        pack_value(value)
    except PACKING_ERRORS:
        return _convert_unsupported(value)
    return value


def pack_list(items: list[Any], make_item_packable: Callable[[Any], Any] = make_packable) -> bytes:
    try:
        return pack_value(items)
    except PACKING_ERRORS:
        return pack_value(list(map(make_item_packable, items)))


def join_lists(packed_lists: list[bytes]) -> tuple[Array, Array, Array]:
    """Return a buffer of the lists, and the first item's position and the item count of each."""
    buffer = b"".join([bytes([scan.NIL]), *packed_lists, bytes(scan.PADDING_BYTES)])
    packed = np.frombuffer(buffer, np.uint8)
    positions = 1 + compute_bounds(np.array(list(map(len, packed_lists)), np.int64))[:-1]
    return packed, *scan.read_list_headers(packed, positions)


def group_hashes(hashes: Array) -> tuple[Array, Array]:
    """Return the index of each distinct hash's first occurrence, and the group of each hash."""
    groups = add_keys(create_index(), hashes & 2**63 - 1)  # -1 is not a valid key
    return np.flatnonzero(np.diff(np.maximum.accumulate(groups), prepend=-1)), groups


class PackedValues:
    """The values at `positions` in a buffer."""

    def __init__(self, packed: Array, positions: Array) -> None:
        self.packed, self.positions = packed, positions

    @classmethod
    def from_list(cls, values: list[Any]) -> PackedValues:
        packed, starts, counts = join_lists([pack_list(values)])
        return cls(packed, scan.find_fields(packed, starts, counts, scan.NO_KEYS)[0])

    def __len__(self) -> int:
        return len(self.positions)

    def unpack(self, indexes: Array | None = None) -> list[Any]:
        """Return Python objects: [] for a container, and InvalidEventError for an invalid value."""
        positions = self.positions if indexes is None else self.positions[indexes]
        values: list[Any] = _unpack_value(scan.gather_values(self.packed, positions).data)
        return values
