"""64-bit hashes of event ids and order keys. Snapshots store them, so they must never change."""

import re
from functools import cache
from typing import Any

import numpy as np

from streamnb._jit.arrays import Array
from streamnb._jit.decorators import jit_inline, jit_nogil
from streamnb._jit.hash_index import mix_hash
from streamnb._jit.intrinsics import load_word
from streamnb._jit.msgpack_scan import NIL, get_value_size, hash_values
from streamnb.errors import InvalidEventError
from streamnb.features.order_batch import NO_ID
from streamnb.features.packed_values import PackedValues
from streamnb.normalization.values import NULL_MARKERS, normalize_value
from streamnb.parsing.records import ByteSpans

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,19}")
# What producers write in place of a missing id, including what is a valid value of a trait.
_NULL_ID_MARKERS = (*NULL_MARKERS, "none", "nil", "unknown", "na", "(none)", "-")
_SPACE, _MINUS, _NINE = b" -9"


def hash_ids(values: PackedValues) -> Array:
    """Return the hash of each value's canonical form, or NO_ID if it is unknown or invalid."""
    hashes, is_canonical = _hash_values(values.packed, values.positions)
    if len(rows := np.flatnonzero(~is_canonical)):
        canonical = PackedValues.from_list(list(map(_normalize_id, values.unpack(rows))))
        hashes[rows] = _hash_values(canonical.packed, canonical.positions)[0]
    markers = _hash_null_markers()
    hashes[markers.take(markers.searchsorted(hashes), mode="clip") == hashes] = NO_ID
    return hashes


def is_null_marker(text: str) -> bool:
    return not text or text.lower() in _NULL_ID_MARKERS


def normalize_identifier(value: Any) -> str | None:
    """Return the canonical form of a visitor or customer id, or None for a null marker."""
    return None if is_null_marker(text := normalize_value(value)) else text


@cache
def _hash_null_markers() -> Array:
    texts = [change(text) for text in _NULL_ID_MARKERS for change in (str, str.upper, str.title)]
    values = PackedValues.from_list(texts)
    return np.sort(_hash_values(values.packed, values.positions)[0])


def hash_spans(spans: ByteSpans) -> Array:
    """Return the hash of each span's bytes, or NO_ID for one that is null or empty."""
    starts, sizes = np.ascontiguousarray(spans.starts), np.ascontiguousarray(spans.sizes)
    return _hash_spans(np.frombuffer(spans.buffer, np.uint8), starts, sizes)


@jit_nogil
def _hash_spans(data: Array, starts: Array, sizes: Array) -> Array:
    hashes = np.full(len(starts), NO_ID, np.int64)
    for row, start in enumerate(starts):
        end = start + sizes[row]
        for position in range(start, end - 7, 8):
            hashes[row] = mix_hash(hashes[row] + 1, load_word(data, position))
        for position in range(max(end - sizes[row] % 8, start), end):
            hashes[row] = mix_hash(hashes[row] + 1, data[position])
    return hashes


def _normalize_id(value: Any) -> int | str | None:
    try:
        text = normalize_value(value)
    except InvalidEventError:
        return None
    is_integer = _INTEGER.fullmatch(text) and -(2**63) <= int(text) < 2**64
    return int(text) if is_integer else text or None


@jit_inline
def _is_canonical(packed: Array, position: int, size: int) -> bool:
    """Return True for nil, an integer, or trimmed ASCII text that cannot be a number."""
    marker = packed[position]
    if marker < 0x80 or marker >= 0xE0 or marker == NIL or 0xCC <= marker <= 0xD3:
        return True
    if not (0xA6 <= marker < 0xC0 or marker == 0xD9):  # a shorter string may be TRUE or NaN
        return False
    start, end = position + 1 + (marker == 0xD9), position + size
    bits = non_numeric_count = 0
    for index in range(start, end):
        bits |= packed[index]
        non_numeric_count += not _MINUS <= packed[index] <= _NINE
    is_trimmed = min(packed[start], packed[end - 1]) > _SPACE
    return bool(bits < 0x80 and non_numeric_count > 0 and is_trimmed)


@jit_nogil
def _hash_values(packed: Array, positions: Array) -> tuple[Array, Array]:
    hashes, is_canonical = hash_values(packed, positions), np.empty(len(positions), np.bool_)
    for row, position in enumerate(positions):
        hashes[row] = NO_ID if packed[position] == NIL else hashes[row]
        is_canonical[row] = _is_canonical(packed, position, get_value_size(packed, position))
    return hashes, is_canonical
