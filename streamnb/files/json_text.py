"""Splits JSON Lines into records, without decoding them."""

from collections.abc import Iterable, Iterator

import numpy as np

from streamnb import limits
from streamnb.parsing.records import NULL_SIZE, ByteSpans, RecordBatch


def split_complete_lines(text: bytes, first_offset: int) -> tuple[RecordBatch, int]:
    """Return a record for each complete line, and their byte count. A blank line is null."""
    buffer = np.frombuffer(text, np.uint8)
    ends = np.flatnonzero(buffer == ord("\n"))
    starts = np.append(0, ends + 1)
    sizes = ends - starts[:-1]
    for row in np.flatnonzero(buffer[starts[:-1]] <= ord(" ")).tolist():
        if not text[starts[row] : ends[row]].strip():
            sizes[row] = NULL_SIZE
    spans = ByteSpans(text, starts[:-1], sizes)
    return RecordBatch.from_events(spans, first_offset), int(starts[-1])


def read_json_lines(blocks: Iterable[bytes]) -> Iterator[RecordBatch]:
    remainder, offset = b"", 0
    for block in blocks:
        records, byte_count = split_complete_lines(remainder + block, offset)
        # An oversized line is truncated to a length that is still rejected.
        remainder = records.events.buffer[byte_count : byte_count + limits.MAX_EVENT_BYTES + 1]
        offset = records.end.offset
        yield records
    if remainder:
        yield split_complete_lines(remainder + b"\n", offset)[0]
