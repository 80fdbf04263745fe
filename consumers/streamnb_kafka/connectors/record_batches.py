"""Locates the records in fetched bytes, by Kafka's record batch format (magic 2).

Every length is checked against the buffer before it is used, because kernels check no bounds.
"""

import struct
from collections.abc import Iterable, Iterator
from typing import Any

import cramjam
import crc32c
import numpy as np

from streamnb import limits
from streamnb._jit.arrays import Array
from streamnb._jit.decorators import jit_no_alloc
from streamnb.errors import DataError, InvalidEventError
from streamnb.normalization.timestamps import MAX_TIMESTAMP
from streamnb.parsing.record_headers import read_varint
from streamnb.parsing.records import NULL_SIZE, ByteSpans, RecordBatch
from streamnb.state.progress import Cursor

# Base offset, length, leader epoch, CRC, attributes, last offset delta, base timestamp, maximum
# timestamp, producer id and record count. The magic, producer epoch and sequence are skipped.
_HEADER = struct.Struct(">qiixIhiqqq6xi")
_LENGTH_END, _MAGIC_POSITION, _CRC_END = 12, 16, 21  # byte positions in the header
_CODEC_MASK, _APPEND_TIME_FLAG, _TRANSACTION_FLAG, _CONTROL_FLAG = 0x07, 0x08, 0x10, 0x20
_ABORT_KEY = b"\x08\x00\x00\x00\x00"  # a control record's key length, version 0 and type 0
_STREAM_CODECS: dict[int, Any] = {1: cramjam.gzip, 3: cramjam.lz4, 4: cramjam.zstd}
_SNAPPY_CODEC, _XERIAL_MAGIC, _XERIAL_HEADER_BYTES = 2, b"\x82SNAPPY\x00", 16
_MIN_RECORD_BYTES = 7
_TARGET_OUTPUT_BYTES = 2 * limits.MIB
# Of one undecodable batch. It is below the rejection limit, so that the batch stops nothing.
_MAX_REJECTED_RECORDS = 100
# The columns of the batch table that the kernel reads.
_START, _END, _COUNT, _OFFSET, _LAST_DELTA, _TIME, _IS_APPEND_TIME = range(7)
# The rows of the span table that the kernel writes.
_KEY_START, _KEY_SIZE, _VALUE_START, _VALUE_SIZE, _HEADERS_START, _HEADERS_SIZE = range(6)

type LocatedHeader = tuple[int, tuple[int, ...]]  # a batch's byte position, and its _HEADER fields


class CorruptBatchError(DataError):
    """Fetched bytes are not a valid record batch."""


def iter_batch_headers(data: bytes) -> Iterator[LocatedHeader]:
    """Yield the header of each complete batch. A broker may truncate the last batch of a fetch."""
    position = 0
    while position + _MAGIC_POSITION < len(data):
        if (magic := data[position + _MAGIC_POSITION]) != 2:
            raise CorruptBatchError(
                f"a batch has magic {magic}, expected 2: formats older than Kafka 0.11 are"
                " unsupported"
            )
        if position + _HEADER.size > len(data):
            return
        header = _HEADER.unpack_from(data, position)
        offset, size, last_delta = header[0], _LENGTH_END + header[1], header[5]
        if size < _HEADER.size or last_delta < 0 or not 0 <= offset < 2**62:
            raise _create_batch_error(offset, "has an invalid length or offset")
        if position + size > len(data):
            return
        yield position, header
        position += size


def get_end_cursor(located_header: LocatedHeader) -> Cursor:
    offset, _, epoch, _, _, last_delta, *_ = located_header[1]
    return Cursor(offset + last_delta + 1, epoch)


def read_batches(
    data: bytes,
    headers: Iterable[LocatedHeader],
    start: int,
    aborted: Iterable[tuple[int, int]] = (),
) -> Iterator[RecordBatch]:
    """Yield the committed records from offset `start`, about _TARGET_OUTPUT_BYTES at a time.

    `aborted` has the first offset and producer id of each aborted transaction. An intact batch that
    cannot be decompressed becomes rejected records. Raises CorruptBatchError for any other fault.
    """
    view, pending_aborts, aborting = memoryview(data), sorted(aborted, reverse=True), set()
    rows: list[tuple[int, ...]] = []
    bodies: list[Any] = []
    end: tuple[int, int] | None = None
    size, is_compressed = 0, False

    def take_records(end: tuple[int, int]) -> RecordBatch:
        nonlocal rows, bodies, is_compressed
        records = _build_records(data, rows, bodies if is_compressed else [], end)
        rows, bodies, is_compressed = [], [], False
        return records.take_from(start)

    for position, header in headers:
        offset, length, epoch, crc, flags, last_delta, time, max_time, producer, count = header
        body_start, body_end = position + _HEADER.size, position + _LENGTH_END + length
        if crc32c.crc32c(view[position + _CRC_END : body_end]) != crc:
            raise _create_batch_error(offset, "has an invalid checksum")
        previous_end, end = end, (offset + last_delta + 1, epoch)
        while pending_aborts and pending_aborts[-1][0] < end[0]:
            aborting.add(pending_aborts.pop()[1])
        body: Any = view[body_start:body_end]
        if flags & _CONTROL_FLAG:
            # The key follows one byte each of length, attributes, time delta and offset delta.
            if count and body[4:9] == _ABORT_KEY:
                aborting.discard(producer)
        elif count and end[0] > start and not (flags & _TRANSACTION_FLAG and producer in aborting):
            if flags & _CODEC_MASK:
                try:
                    body, is_compressed = _decompress_body(body, flags & _CODEC_MASK), True
                except InvalidEventError as error:
                    if previous_end:
                        yield take_records(previous_end)
                    yield _build_rejected_records((position, header), error).take_from(start)
                    size, end = 0, None
                    continue
            if not 0 < count <= len(body) // _MIN_RECORD_BYTES:
                raise _create_batch_error(offset, f"has an invalid record count, {count}")
            if is_append_time := flags & _APPEND_TIME_FLAG:
                time = max_time
            rows.append((body_start, body_end, count, offset, last_delta, time, is_append_time))
            bodies.append(body)
            size += len(body)
        if size >= _TARGET_OUTPUT_BYTES:
            yield take_records(end)
            size, end = 0, None
    if end:
        yield take_records(end)


def _build_rejected_records(located_header: LocatedHeader, error: InvalidEventError) -> RecordBatch:
    """Reject the last offsets of a batch whose records cannot be located."""
    offset, *_, count = located_header[1]
    end = get_end_cursor(located_header)
    rejected_count = min(max(count, 1), end.offset - offset, _MAX_REJECTED_RECORDS)
    subject = "the record batch" if count <= rejected_count else f"a batch of {count:,} records"
    offsets = np.arange(end.offset - rejected_count, end.offset)
    errors = dict.fromkeys(offsets.tolist(), InvalidEventError(f"{subject} {error.reason}"))
    nulls, times = ByteSpans.from_values([None] * rejected_count), np.full(rejected_count, np.nan)
    return RecordBatch(nulls, offsets, end, times, errors, keys=nulls, headers=nulls)


def _create_batch_error(offset: int, problem: str) -> CorruptBatchError:
    return CorruptBatchError(f"the batch at offset {offset} {problem}")


def _build_records(
    data: bytes, rows: list[tuple[int, ...]], bodies: list[Any], end: tuple[int, int]
) -> RecordBatch:
    """Locate the records in the concatenated `bodies`, or if there are none, in `data`."""
    table = np.array(rows, np.int64).reshape(-1, 7)
    if bodies:
        data, body_sizes = b"".join(bodies), np.array([len(body) for body in bodies])
        table[:, _END] = body_sizes.cumsum()
        table[:, _START] = table[:, _END] - body_sizes
    count = int(table[:, _COUNT].sum())
    offsets, times = np.empty(count, np.int64), np.empty(count)
    spans = np.empty((6, count), np.int64)
    malformed = _locate_records(np.frombuffer(data, np.uint8), table, offsets, times, spans)
    if malformed >= 0:
        raise _create_batch_error(table[malformed, _OFFSET], "has a malformed record")
    keys = ByteSpans(data, spans[_KEY_START], spans[_KEY_SIZE])
    values = ByteSpans(data, spans[_VALUE_START], spans[_VALUE_SIZE])
    headers = ByteSpans(data, spans[_HEADERS_START], spans[_HEADERS_SIZE])
    return RecordBatch(values, offsets, Cursor(*end), times, keys=keys, headers=headers)


def _decompress_body(body: memoryview, codec: int) -> Any:
    """Decompress into a bounded buffer, or raise InvalidEventError."""
    capacity, limit = max(16 * len(body), 2**16), limits.MAX_DECOMPRESSED_BATCH_BYTES
    while True:
        output = np.empty(min(capacity, limit), np.uint8)
        try:
            if codec == _SNAPPY_CODEC:
                return output[: _decompress_snappy(body, output)].data
            if codec not in _STREAM_CODECS:
                raise InvalidEventError(f"has an unknown compression type, {codec}")
            return output[: _STREAM_CODECS[codec].decompress_into(body, output)].data
        except BufferError:
            pass
        except (cramjam.DecompressionError, OSError) as error:
            if "failed to write whole buffer" not in str(error):
                raise InvalidEventError("cannot be decompressed") from error
        if capacity >= limit:
            raise InvalidEventError(f"decompresses to more than {limit // limits.MIB} MiB")
        capacity *= 8


def _decompress_snappy(body: memoryview, output: Array) -> int:
    """Return the decompressed size, or raise BufferError if it exceeds `output`.

    Java producers write length-prefixed blocks (Xerial framing), and librdkafka one raw block.
    """
    blocks, position, size = [body], _XERIAL_HEADER_BYTES, 0
    if body[: len(_XERIAL_MAGIC)] == _XERIAL_MAGIC:
        blocks = []
        while position < len(body):
            length = int.from_bytes(body[position : position + 4])
            blocks.append(body[position + 4 : position + 4 + length])
            position += 4 + length
    for block in blocks:
        if size + cramjam.snappy.decompress_raw_len(block) > len(output):
            raise BufferError
        size += cramjam.snappy.decompress_raw_into(block, output[size:].data)
    return size


@jit_no_alloc
def _locate_records(data: Array, table: Array, offsets: Array, times: Array, spans: Array) -> int:
    """Write each record's offset, time and spans. Return the first malformed batch, or -1."""
    row, previous_offset = 0, -1
    for batch in range(len(table)):
        position, batch_end = table[batch, _START], table[batch, _END]
        for _ in range(table[batch, _COUNT]):
            length, position = read_varint(data, position, batch_end)
            if not 0 < length <= batch_end - position:
                return batch
            end = position + length
            time_delta, position = read_varint(data, position + 1, end)
            offset_delta, position = read_varint(data, position, end)
            key_size, position = read_varint(data, position, end)
            if not NULL_SIZE <= key_size <= end - position:
                return batch
            spans[_KEY_START, row], spans[_KEY_SIZE, row] = position, key_size
            size, position = read_varint(data, position + max(key_size, 0), end)
            offset = table[batch, _OFFSET] + offset_delta
            if (
                position > end
                or not NULL_SIZE <= size <= end - position
                or not 0 <= offset_delta <= table[batch, _LAST_DELTA]
                or offset <= previous_offset
            ):
                return batch
            time_ms = table[batch, _TIME] + (0 if table[batch, _IS_APPEND_TIME] else time_delta)
            times[row] = time_ms / 1000 if 0 <= time_ms < MAX_TIMESTAMP * 1000 else np.nan
            offsets[row], spans[_VALUE_START, row], spans[_VALUE_SIZE, row] = offset, position, size
            position += max(size, 0)
            spans[_HEADERS_START, row], spans[_HEADERS_SIZE, row] = position, end - position
            row, position, previous_offset = row + 1, end, offset
        if position != batch_end:
            return batch
    return -1
