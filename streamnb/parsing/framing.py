"""Separates each record's payload from the schema id that a registry's serializer adds to it.

The id is in a Kafka header, or else in a prefix of the value, which its first byte identifies.
"""

import zlib
from collections.abc import Iterator
from contextlib import suppress
from operator import add
from typing import Literal, NamedTuple
from uuid import UUID

import numpy as np

from streamnb import limits
from streamnb._jit.arrays import Array, compute_bounds
from streamnb.parsing.record_headers import find_header_values
from streamnb.parsing.records import NULL_SIZE, ByteSpans, RecordBatch

# "id" and "guid" are Confluent's, and Apicurio 3 also writes "id". The next three are Apicurio's.
type IdType = Literal["id", "guid", "8-byte id", "globalId", "contentId", "Glue id"]

_ID_MAGIC, _GUID_MAGIC, _GLUE_MAGIC, _GLUE_ZLIB = 0, 1, 3, 5
_ID_SIZE, _LONG_ID_SIZE, _GUID_SIZE, _GLUE_SIZE = 5, 9, 17, 18  # of each prefix
_MAX_COMPRESSION_RATIO = 128  # this bounds the memory of a chunk
_INVALID_PAYLOAD = b"\xff"  # an unterminated varint, which no format accepts
_CONFLUENT_HEADER, _APICURIO_TYPE_HEADER = "__value_schema_id", "apicurio.protobuf.type"


class SchemaKey(NamedTuple):
    id_type: IdType
    id: int | UUID
    topic: str  # an id is unique only within the schema context of the topic's subject


class Frame(NamedTuple):
    key: SchemaKey
    # For an id in a header: the header data that selects a Protobuf message type.
    message_selector: bytes | None = None


class FramedEvents(ByteSpans):
    """Payloads. The frame of a row is `frames[frame_indexes[row]]`, or None if it has no id."""

    def __init__(self, payloads: ByteSpans, frames: list[Frame | None], frame_indexes: Array):
        super().__init__(payloads.buffer, payloads.starts, payloads.sizes)
        self.frames, self.frame_indexes = frames, frame_indexes

    def __getitem__(self, rows: slice | Array) -> FramedEvents:
        return FramedEvents(super().__getitem__(rows), self.frames, self.frame_indexes[rows])


def extract_payloads(records: RecordBatch, event_format: str) -> ByteSpans:
    """Return the values of `records` without framing, as FramedEvents if they need a schema."""
    if event_format in ("avro", "protobuf"):
        return split_frames(records)
    values: ByteSpans = records.events
    return strip_prefixes(values) if event_format == "json" else values


def strip_prefixes(values: ByteSpans) -> ByteSpans:
    """Return the payloads of JSON values, which are decoded without their schemas."""
    return _remove_prefixes(values, _measure_prefixes(values))


def split_frames(records: RecordBatch) -> FramedEvents:
    """Return each record's payload and frame. An id in a header takes precedence."""
    values, topic = records.events, records.topic
    frames: list[Frame | None] = [None]
    frame_indexes, prefix_sizes = np.zeros(len(values), np.int64), _measure_prefixes(values)

    def add_frames(rows: Array, encoded_ids: list[bytes], source: str | None) -> None:
        indexes = dict.fromkeys(encoded_ids, 0)
        for encoded in indexes:
            indexes[encoded] = len(frames)
            frames.append(_parse_frame(encoded, source, topic))
        frame_indexes[rows] = list(map(indexes.__getitem__, encoded_ids))

    for rows, encoded_ids, source in _iter_header_ids(records.headers):
        add_frames(rows, encoded_ids, source)
        prefix_sizes[rows] = 0
    rows = np.flatnonzero(prefix_sizes)
    prefixes = ByteSpans(values.buffer, values.starts[rows], prefix_sizes[rows])
    add_frames(rows, prefixes.to_list(), None)
    return FramedEvents(_remove_prefixes(values, prefix_sizes), frames, frame_indexes)


def _iter_header_ids(headers: ByteSpans | None) -> Iterator[tuple[Array, list[bytes], str]]:
    """Yield the rows that have each kind of id header, its values, and the kind."""
    if headers is None:
        return
    for id_type in ("contentId", "globalId"):
        ids = find_header_values(headers, f"apicurio.value.{id_type}")
        if len(rows := np.flatnonzero(ids.sizes == 8)):
            type_names = find_header_values(headers[rows], _APICURIO_TYPE_HEADER)
            encoded_ids = map(add, ids[rows].to_list(), type_names.to_list(), strict=True)
            yield rows, list(encoded_ids), id_type
    ids = find_header_values(headers, _CONFLUENT_HEADER)
    if len(rows := np.flatnonzero(ids.sizes != NULL_SIZE)):
        yield rows, ids[rows].to_list(), _CONFLUENT_HEADER


def _parse_frame(encoded: bytes, source: str | None, topic: str) -> Frame | None:
    """Parse a prefix if `source` is None, or else the value of that kind of header."""
    if source in ("contentId", "globalId"):
        id_type: IdType = "contentId" if source == "contentId" else "globalId"
        return Frame(SchemaKey(id_type, int.from_bytes(encoded[:8]), topic), encoded[8:])
    if source is None and len(encoded) == _GLUE_SIZE:
        return Frame(SchemaKey("Glue id", UUID(bytes=encoded[2:]), topic))
    if source is None and len(encoded) == _LONG_ID_SIZE:
        return Frame(SchemaKey("8-byte id", int.from_bytes(encoded[1:]), topic))
    if len(encoded) >= (size := _GUID_SIZE) and encoded[0] == _GUID_MAGIC:
        key = SchemaKey("guid", UUID(bytes=encoded[1:size]), topic)
    elif len(encoded) >= (size := _ID_SIZE) and encoded[0] == _ID_MAGIC:
        key = SchemaKey("id", int.from_bytes(encoded[1:size]), topic)
    else:
        return None
    return Frame(key, encoded[size:] if source else None)


def _read_bytes_at(values: ByteSpans, index: int) -> Array:
    """Return byte `index` of each value. It is arbitrary for a value that is shorter."""
    data = np.frombuffer(values.buffer or b"\0", np.uint8)
    return data.take(values.starts + index, mode="clip")


def _measure_prefixes(values: ByteSpans) -> Array:
    """Return the size of each value's prefix, or 0."""
    magic, sizes = _read_bytes_at(values, 0), np.zeros(len(values), np.int64)
    if magic.min(initial=255) > _GLUE_MAGIC:
        return sizes
    second = _read_bytes_at(values, 1)
    sizes[magic == _ID_MAGIC], sizes[magic == _GUID_MAGIC] = _ID_SIZE, _GUID_SIZE
    sizes[(magic == _GLUE_MAGIC) & ((second == 0) | (second == _GLUE_ZLIB))] = _GLUE_SIZE
    # Registries count from 1, so four zero bytes are the high half of an 8-byte id.
    first_bytes = magic | second
    for index in range(2, _ID_SIZE):
        first_bytes |= _read_bytes_at(values, index)
    if not first_bytes.all():
        sizes[(first_bytes == 0) & (_read_bytes_at(values, _ID_SIZE) != ord("{"))] = _LONG_ID_SIZE
    sizes[sizes > values.sizes] = 0
    return sizes


def _remove_prefixes(values: ByteSpans, prefix_sizes: Array) -> ByteSpans:
    """Return the payloads. One that cannot be decompressed becomes an invalid payload."""
    if not prefix_sizes.any():
        return values
    buffer, starts, sizes = values.buffer, values.starts + prefix_sizes, values.sizes - prefix_sizes
    rows = np.flatnonzero(prefix_sizes == _GLUE_SIZE)
    if len(rows := rows[_read_bytes_at(values[rows], 1) == _GLUE_ZLIB]):
        compressed = ByteSpans(buffer, starts[rows], sizes[rows]).to_list()
        payloads = list(map(_decompress_payload, compressed))
        sizes[rows] = list(map(len, payloads))
        starts[rows] = len(buffer) + compute_bounds(sizes[rows])[:-1]
        buffer = b"".join([buffer, *payloads])
    return ByteSpans(buffer, starts, sizes)


def _decompress_payload(compressed: bytes) -> bytes:
    max_size = min(_MAX_COMPRESSION_RATIO * len(compressed), limits.MAX_EVENT_BYTES) + 1
    decompressor = zlib.decompressobj()
    with suppress(zlib.error):
        payload = decompressor.decompress(compressed, max_size)
        if decompressor.eof:
            return payload
    return _INVALID_PAYLOAD
