"""A range of undecoded records from one partition or file."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from streamnb._jit.arrays import Array, compute_bounds
from streamnb.errors import InvalidEventError
from streamnb.state.progress import Cursor

NULL_SIZE = -1


class ByteSpans:
    """Encoded events in one buffer. A null record has the size NULL_SIZE."""

    def __init__(self, buffer: bytes, starts: Array, sizes: Array) -> None:
        self.buffer, self.starts, self.sizes = buffer, starts, sizes

    @classmethod
    def from_values(cls, values: Sequence[bytes | None]) -> ByteSpans:
        sizes = np.array([NULL_SIZE if value is None else len(value) for value in values], np.int64)
        buffer = b"".join(value or b"" for value in values)
        return cls(buffer, compute_bounds(np.maximum(sizes, 0))[:-1], sizes)

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, rows: slice | Array) -> ByteSpans:
        return ByteSpans(self.buffer, self.starts[rows], self.sizes[rows])

    def to_list(self) -> list[bytes]:
        buffer, ends = self.buffer, (self.starts + np.maximum(self.sizes, 0)).tolist()
        return [buffer[start:end] for start, end in zip(self.starts.tolist(), ends, strict=True)]


class RecordBatch(Struct):
    """Ingesting these records advances a shard to `end`, which may be beyond the last offset."""

    events: Any  # ByteSpans, a list of Python objects, or an Arrow record batch
    offsets: Array
    end: Cursor
    times: Array | None = None  # the log's timestamps, if it has any
    errors: dict[int, InvalidEventError] = {}  # by offset: framing errors of the source
    start_cursor: Cursor | None = None  # valid for every offset here, if `end` is not
    keys: ByteSpans | None = None  # the log's record keys, if it has any
    headers: ByteSpans | None = None  # each Kafka record's encoded header section
    topic: str = ""

    @classmethod
    def from_events(cls, events: Any, start: int) -> RecordBatch:
        end = start + len(events)
        return cls(events, np.arange(start, end), Cursor(end))

    def __len__(self) -> int:
        return len(self.offsets)

    def _slice_rows(self, rows: slice, end: Cursor) -> RecordBatch:
        columns = {
            name: column[rows]
            for name in ("events", "offsets", "times", "keys", "headers")
            if (column := getattr(self, name)) is not None
        }
        return replace(self, end=end, **columns)

    def take_before(self, offset: int) -> RecordBatch:
        if offset >= self.end.offset:
            return self
        end = replace(self.start_cursor or self.end, offset=offset)
        return self._slice_rows(slice(int(np.searchsorted(self.offsets, offset))), end)

    def take_from(self, offset: int) -> RecordBatch:
        if not len(self) or offset <= self.offsets[0]:
            return self
        return self._slice_rows(slice(int(np.searchsorted(self.offsets, offset)), None), self.end)

    def split(self, size: int) -> Iterator[RecordBatch]:
        """Yield parts of about equal length, each with at most `size` records."""
        remaining = self
        for part_count in range(-(-len(self) // size), 1, -1):
            boundary = int(remaining.offsets[len(remaining) // part_count])
            yield remaining.take_before(boundary)
            remaining = remaining.take_from(boundary)
        yield remaining
