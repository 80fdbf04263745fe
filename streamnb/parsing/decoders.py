"""Decodes a chunk of events. The result for an event is independent of its neighbours."""

import json
from collections.abc import Callable, Iterator, Mapping
from itertools import batched, pairwise
from typing import Any

import msgspec
import numpy as np

from streamnb import limits
from streamnb._jit.arrays import Array
from streamnb._jit.decorators import jit_no_alloc, jit_nogil
from streamnb._jit.intrinsics import copy_bytes
from streamnb._jit.msgpack_scan import LIST32
from streamnb.errors import InvalidEventError
from streamnb.features.columns import RowErrors
from streamnb.features.packed_values import PACKING_ERRORS, join_lists, pack_list
from streamnb.parsing.connect import decode_logical_types
from streamnb.parsing.event_shape import EventShape
from streamnb.parsing.framing import FramedEvents
from streamnb.parsing.header_fields import pack_headers
from streamnb.parsing.packed_fields import PackedFields
from streamnb.parsing.records import NULL_SIZE, ByteSpans
from streamnb.parsing.registry_decoders import SchemaDecoder
from streamnb.parsing.schemas import SchemaSource
from streamnb.parsing.selectors import HEADERS_KEY
from streamnb.settings import EventSettings

TOO_LARGE_REASON = f"the event is larger than {limits.MAX_EVENT_BYTES // limits.MIB} MiB"
_TOO_DEEP_REASON = f"the event is nested more than {limits.MAX_EVENT_NESTING} deep"
_OPEN, _CLOSE, _QUOTE, _BACKSLASH, _NEWLINE = b'{}"\\\n'
_OBJECT, _IRREGULAR, _TOO_DEEP, _SKIPPED = range(4)  # the kinds of JSON record
# The limits of a block, whose decoded objects should fit in the CPU cache.
_MAX_BLOCK_EVENTS, _MAX_BLOCK_BYTES = 128, 65_536
_DECODING_ERRORS = (*PACKING_ERRORS, msgspec.DecodeError)

# Structs, and the indexes of those that may instead be None or an InvalidEventError.
type _Block = tuple[list[Any], list[int]]


class PackedEvents(list[bytes]):
    """Events that are already packed structs of the decoder's shape."""

    def __getitem__(self, rows: Any) -> Any:
        return PackedEvents(super().__getitem__(rows))


class EventDecoder:
    def __init__(
        self, shape: EventShape, settings: EventSettings, registry: SchemaSource | None
    ) -> None:
        self._shape, self._settings = shape, settings
        # No event matches None, so each one then takes the lenient path.
        event_type = None if shape.has_unsupported_key else shape.struct
        self._json = msgspec.json.Decoder(event_type)
        self._msgpack = msgspec.msgpack.Decoder(event_type)
        self._schema_decoder = SchemaDecoder(shape, settings.format, registry)

    def decode(
        self, events: ByteSpans | list[Any], headers: ByteSpans | None = None
    ) -> tuple[PackedFields, RowErrors, list[int]]:
        """Return the fields, the errors and the null rows. Invalid and null rows are empty."""
        if isinstance(events, PackedEvents):
            packed_list = b"".join([bytes([LIST32]), len(events).to_bytes(4), *events])
            return PackedFields(*join_lists([packed_list]), self._shape), {}, []
        packed_lists, errors, null_rows, start = [], {}, [], 0
        is_encoded = isinstance(events, ByteSpans)
        decode_blocks: Any = self._decode_spans if is_encoded else self._convert_objects
        for structs, irregular_rows in decode_blocks(events):
            for row in irregular_rows:
                if structs[row] is None:
                    null_rows.append(start + row)
                elif isinstance(structs[row], InvalidEventError):
                    errors[start + row] = structs[row]
                else:
                    continue
                structs[row] = self._shape.empty_struct
            if self._settings.schema:
                decode_logical_types(structs, self._shape, self._settings)
            if self._shape.has_decoders:
                self._shape.decode_nested_values(structs)
            packed_lists.append(pack_list(structs, self._shape.make_packable))
            start += len(structs)
            structs.clear()  # so that the next block reuses the memory
        return self._join_fields(packed_lists, headers), errors, null_rows

    def _join_fields(self, packed_lists: list[bytes], headers: ByteSpans | None) -> PackedFields:
        header_shape = self._shape.children.get(HEADERS_KEY)
        if headers is None or header_shape is None or not header_shape.children:
            return PackedFields(*join_lists(packed_lists), self._shape)
        packed_headers, positions = pack_headers(headers, header_shape)
        packed, starts, counts = join_lists([*packed_lists, packed_headers])
        fields = PackedFields(packed, starts[:-1], counts[:-1], self._shape)
        fields.replace_objects(HEADERS_KEY, starts[-1] + positions)
        return fields

    def _convert_objects(self, events: list[Any]) -> Iterator[_Block]:
        for block in batched(events, _MAX_BLOCK_EVENTS, strict=False):
            try:
                yield self._shape.convert_mappings(block), []
            except ValueError:
                yield list(map(self._build_event, block)), list(range(len(block)))

    def _build_event(self, event: Any) -> Any:
        if isinstance(event, Mapping):
            return self._shape.build_struct(event)
        return None if event is None else InvalidEventError("the event is not an object", event)

    def _decode_spans(self, spans: ByteSpans) -> Iterator[_Block]:
        sizes = spans.sizes
        block_size = max(int(_MAX_BLOCK_BYTES * len(spans) / max(sizes.sum(), 1)), 8)
        bounds = [*range(0, len(spans), min(block_size, _MAX_BLOCK_EVENTS)), len(spans)]
        is_json = self._settings.format == "json"
        blocks = (self._decode_json if is_json else self._decode_binary)(spans, bounds)
        is_skipped = (sizes == NULL_SIZE) | (sizes > limits.MAX_EVENT_BYTES)
        skipped_rows = np.flatnonzero(is_skipped)[::-1].tolist()
        for (start, end), (structs, irregular_rows) in zip(pairwise(bounds), blocks, strict=True):
            while skipped_rows and skipped_rows[-1] < end:
                row = skipped_rows.pop()
                is_null = sizes[row] == NULL_SIZE
                structs[row - start] = None if is_null else InvalidEventError(TOO_LARGE_REASON)
                irregular_rows.append(row - start)
            yield structs, irregular_rows

    def _decode_binary(self, spans: ByteSpans, bounds: list[int]) -> Iterator[_Block]:
        for start, end in pairwise(bounds):
            if isinstance(block := spans[start:end], FramedEvents):
                yield self._schema_decoder.decode_structs(block)
            else:
                values = block.to_list()
                yield _decode_values(values, self._msgpack.decode, self._decode_lenient_msgpack)

    def _decode_json(self, spans: ByteSpans, bounds: list[int]) -> Iterator[_Block]:
        # Joined by newlines, records that start with { and end with } cannot merge, since "}\n{" is
        # valid only between values. So if the count is right, each record contained one value.
        buffer = np.frombuffer(spans.buffer, np.uint8)
        joined, line_bounds, kinds = _join_json(buffer, spans.starts, spans.sizes)
        text = joined.data
        pending_rows = np.flatnonzero((kinds != _OBJECT) & (kinds != _SKIPPED))[::-1].tolist()
        for start, end in pairwise(bounds):
            irregular_rows: list[int] = []
            try:
                structs = self._json.decode_lines(text[line_bounds[start] : line_bounds[end]])
            except _DECODING_ERRORS:
                structs = []
            if len(structs) != end - start:
                ranges = pairwise(line_bounds[start : end + 1].tolist())
                lines = [text[line_start:line_end] for line_start, line_end in ranges]
                structs, irregular_rows = _decode_values(
                    lines, self._json.decode, self._decode_lenient_json
                )
            while pending_rows and pending_rows[-1] < end:
                row = pending_rows.pop()
                irregular_rows.append(row - start)
                structs[row - start] = (
                    InvalidEventError(_TOO_DEEP_REASON)
                    if kinds[row] == _TOO_DEEP
                    else self._decode_lenient_json(spans[row : row + 1].to_list()[0])
                )
            yield structs, irregular_rows

    def _decode_lenient_json(self, encoded: Any) -> Any:
        try:  # unlike msgspec, this accepts the NaN that Python writes, and a byte order mark
            return self._build_event(json.loads(bytes(encoded).decode("utf-8-sig")))
        except _DECODING_ERRORS:
            return InvalidEventError("the event is not valid JSON", bytes(encoded[:80]))

    def _decode_lenient_msgpack(self, encoded: bytes) -> Any:
        try:
            return self._build_event(msgspec.msgpack.decode(encoded))
        except RecursionError:
            return InvalidEventError(_TOO_DEEP_REASON)
        except _DECODING_ERRORS:
            return InvalidEventError("the event is not valid MessagePack", encoded[:80])


def _decode_values(
    values: list[Any], decode: Callable[[Any], Any], fallback: Callable[[Any], Any]
) -> _Block:
    structs, irregular_rows, remaining = list[Any](), list[int](), iter(values)
    while len(structs) < len(values):
        try:
            structs.extend(map(decode, remaining))  # retains the results before an error
        except _DECODING_ERRORS:
            irregular_rows.append(len(structs))
            structs.append(fallback(values[len(structs)]))
    return structs, irregular_rows


@jit_no_alloc
def _is_too_deep(text: Array) -> bool:
    bracket_count = 0
    for index in range(len(text)):
        bracket_count += text[index] | 0x20 == _OPEN  # [ and { differ by that bit, as do ] and }
    depth, index, is_quoted = 0, 0, False
    while bracket_count > limits.MAX_EVENT_NESTING >= depth and index < len(text):
        if is_quoted:
            is_quoted = text[index] != _QUOTE
            index += text[index] == _BACKSLASH
        else:
            is_quoted = text[index] == _QUOTE
            depth += int(text[index] | 0x20 == _OPEN) - int(text[index] | 0x20 == _CLOSE)
        index += 1
    return depth > limits.MAX_EVENT_NESTING


@jit_nogil
def _join_json(buffer: Array, starts: Array, sizes: Array) -> tuple[Array, Array, Array]:
    """Return a line for each record, its bounds and its kind. Any kind but _OBJECT becomes {}."""
    joined = np.empty(np.maximum(sizes, 2).sum() + len(sizes), np.uint8)  # NULL_SIZE is negative
    bounds, kinds = np.zeros(len(sizes) + 1, np.int64), np.zeros(len(sizes), np.uint8)
    _copy_lines(buffer, starts, sizes, joined, bounds, kinds)
    return joined, bounds, kinds


@jit_no_alloc
def _copy_lines(
    buffer: Array, starts: Array, sizes: Array, joined: Array, bounds: Array, kinds: Array
) -> None:
    for row in range(len(sizes)):
        start, end, position = starts[row], starts[row] + sizes[row], bounds[row]
        while start < end and (buffer[start] == 32 or 9 <= buffer[start] <= 13):
            start += 1
        while start < end and (buffer[end - 1] == 32 or 9 <= buffer[end - 1] <= 13):
            end -= 1
        if sizes[row] == NULL_SIZE or sizes[row] > limits.MAX_EVENT_BYTES:
            kinds[row] = _SKIPPED
        elif end - start > 2 * limits.MAX_EVENT_NESTING and _is_too_deep(buffer[start:end]):
            kinds[row] = _TOO_DEEP
        elif end - start < 2 or buffer[start] != _OPEN or buffer[end - 1] != _CLOSE:
            kinds[row] = _IRREGULAR
        if kinds[row] == _OBJECT:
            copy_bytes(joined, position, buffer, start, end - start)
            position += end - start
        else:
            joined[position], joined[position + 1] = _OPEN, _CLOSE
            position += 2
        joined[position] = _NEWLINE
        bounds[row + 1] = position + 1
