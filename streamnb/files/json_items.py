"""Splits concatenated JSON values into records, without decoding them.

A top-level array supplies its items, and so does the list under `list_key` in a top-level object,
which is then a wrapper. Any other top-level value is a record.
"""

from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np

from streamnb import limits
from streamnb._jit.arrays import Array
from streamnb._jit.decorators import jit_no_alloc, jit_nogil
from streamnb.errors import InvalidEventError
from streamnb.parsing.decoders import TOO_LARGE_REASON
from streamnb.parsing.records import ByteSpans, RecordBatch

_SPACE, _QUOTE, _BACKSLASH, _COMMA, _COLON, _LINE_FEED = b' "\\,:\n'
_OPEN_OBJECT, _CLOSE_OBJECT, _OPEN_LIST = b"{}["
_BRACKET_BIT = 0x20  # [ and { differ by that bit, as do ] and }
_OUTSIDE_LIST, _IN_READ_LIST, _IN_SKIPPED_LIST = range(3)
_INCOMPLETE = -1
_MAX_SKIPPED_KEYS = 16


class JsonSplitter:
    def __init__(self, list_key: bytes = b"") -> None:
        """`list_key` includes its quotes."""
        self._list_key = np.frombuffer(list_key, np.uint8)
        self._remainder, self._depth, self._mode = b"", 0, _OUTSIDE_LIST
        self.skipped_keys: set[bytes] = set()  # of the wrappers' other lists of objects

    def add_block(self, block: bytes) -> ByteSpans:
        """Return the records that end in `block`."""
        text = self._remainder + block
        items, keys, byte_count, self._depth, self._mode = _find_items(
            np.frombuffer(text, np.uint8), self._list_key, self._depth, self._mode
        )
        self._remainder = text[byte_count:]
        if len(self.skipped_keys) < _MAX_SKIPPED_KEYS:
            self.skipped_keys.update(text[start:end] for start, end in keys.tolist())
        return ByteSpans(text, items[:, 0].copy(), items[:, 1] - items[:, 0])

    def read_records(self, blocks: Iterable[bytes]) -> Iterator[RecordBatch]:
        """Raises InvalidEventError if the text is truncated, or a record is too large."""
        offset = 0
        for block in chain(blocks, [b"\n"]):
            if len(spans := self.add_block(block)):
                yield RecordBatch.from_events(spans, offset)
            offset += len(spans)
            if len(self._remainder) > limits.MAX_EVENT_BYTES:
                raise InvalidEventError(f"after item {offset:,}, {TOO_LARGE_REASON} or malformed")
        if self._remainder or self._depth or self._mode != _OUTSIDE_LIST:
            raise InvalidEventError(
                f"the JSON is malformed, or ends in the middle of a value, after item {offset:,}"
            )


@jit_nogil
def _find_items(
    text: Array, list_key: Array, depth: int, mode: int
) -> tuple[Array, Array, int, int, int]:
    """Return the bounds of the complete records, those of the keys of skipped lists, the index at
    which to continue, and there the number of open wrapper objects and the mode."""
    items, keys = np.empty((len(text), 2), np.int64), np.empty((_MAX_SKIPPED_KEYS, 2), np.int64)
    item_count = key_count = wrapper_key_count = 0
    object_start = -1  # of the top-level object, until it is known to be a wrapper
    index = _skip_separators(text, 0)
    while index < len(text):
        byte, end = text[index], index + 1
        is_closing = byte | _BRACKET_BIT == _CLOSE_OBJECT
        if mode != _OUTSIDE_LIST and is_closing:
            mode = _OUTSIDE_LIST
        elif mode == _OUTSIDE_LIST and depth and is_closing:
            depth -= 1
            if depth == 0 and object_start >= 0:
                items[item_count, 0], items[item_count, 1] = object_start, end
                item_count += 1
                object_start, key_count = -1, wrapper_key_count
        elif mode == _OUTSIDE_LIST and depth:
            key_end = _find_value_end(text, index)
            value = len(text) if key_end == _INCOMPLETE else _skip_separators(text, key_end)
            first_item = _skip_separators(text, value + 1)
            if first_item >= len(text) and (value >= len(text) or text[value] == _OPEN_LIST):
                break
            end = value + 1
            if text[value] == _OPEN_OBJECT:
                depth += 1
            elif text[value] | _BRACKET_BIT == _CLOSE_OBJECT:  # a malformed key without a value
                end = value
            elif text[value] != _OPEN_LIST:
                end = _find_value_end(text, value)
            elif _is_key(text, index, key_end, list_key):
                mode, object_start = _IN_READ_LIST, -1
            else:
                mode = _IN_SKIPPED_LIST
                if text[first_item] == _OPEN_OBJECT and key_count < _MAX_SKIPPED_KEYS:
                    keys[key_count, 0], keys[key_count, 1] = index, key_end
                    key_count += 1
        elif mode == _OUTSIDE_LIST and byte == _OPEN_LIST:
            mode = _IN_READ_LIST
        elif mode == _OUTSIDE_LIST and byte == _OPEN_OBJECT and len(list_key):
            depth, object_start, wrapper_key_count = 1, index, key_count
        else:
            end = _find_value_end(text, index)
            if end != _INCOMPLETE and mode != _IN_SKIPPED_LIST:
                items[item_count, 0], items[item_count, 1] = index, end
                item_count += 1
        if end == _INCOMPLETE:
            break
        index = _skip_separators(text, end)
    if object_start >= 0:
        return items[:item_count], keys[:wrapper_key_count], object_start, 0, _OUTSIDE_LIST
    return items[:item_count], keys[:key_count], index, depth, mode


@jit_no_alloc
def _skip_separators(text: Array, start: int) -> int:
    """Skip white space, commas, colons, and the bytes of a byte order mark."""
    for index in range(start, len(text)):
        byte = text[index]
        is_mark = byte == 0xEF or byte == 0xBB or byte == 0xBF
        if byte > _SPACE and byte != _COMMA and byte != _COLON and not is_mark:
            return index
    return len(text)


@jit_no_alloc
def _is_key(text: Array, start: int, end: int, key: Array) -> bool:
    is_equal = end - start == len(key)
    for index in range(len(key)):
        is_equal = is_equal and text[start + index] == key[index]
    return is_equal


@jit_no_alloc
def _find_value_end(text: Array, start: int) -> int:
    """Return the index after the value at `start`, or _INCOMPLETE."""
    index, depth = start, 0
    while index < len(text):
        byte = text[index]
        is_bracket = byte | _BRACKET_BIT == _OPEN_OBJECT or byte | _BRACKET_BIT == _CLOSE_OBJECT
        if not depth and index > start and (is_bracket or byte == _COMMA or byte < _SPACE):
            return index  # the end of a number, a literal or malformed text
        if byte == _QUOTE:
            index += 1
            # A stray quote ends with its line, so that a second one cannot merge the items between.
            while index < len(text) and text[index] != _QUOTE and text[index] != _LINE_FEED:
                index += 2 if text[index] == _BACKSLASH else 1
        elif is_bracket:
            depth += 1 if byte | _BRACKET_BIT == _OPEN_OBJECT else -1
        index += 1
        if depth <= 0 and (is_bracket or byte == _QUOTE) and index <= len(text):
            return index
    return _INCOMPLETE
