"""The embedded log: an append-only JSON Lines file. An offset is a zero-based line number."""

import hashlib
import os
import re
import time
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np
from msgspec.structs import replace

from streamnb import limits
from streamnb._jit.arrays import Array
from streamnb.errors import ConfigError, ServiceUnavailableError
from streamnb.files.json_text import split_complete_lines
from streamnb.parsing.records import RecordBatch
from streamnb.state.progress import Cursor
from streamnb_kafka.connectors.event_log import (
    FetchResult,
    OffsetRange,
    PartitionGapError,
    create_replacement_error,
)

READ_BYTES = 2 * limits.MIB
CHECKSUM_BYTES = 4_096  # a cursor's checksum covers this many bytes before it
POLL_INTERVAL_SECONDS = 0.025

type FileStamp = tuple[int, int, int]  # inode, size, and modification time in nanoseconds
_NO_STAMP = (-1, -1, -1)


class FileLog:
    """An EventLog whose stream id is a hash of the first line, once that line is complete.

    `read_event_times` returns each record's event time, or NaN.
    """

    def __init__(self, path: Path, read_event_times: Callable[[RecordBatch], Array]) -> None:
        if not path.is_file():
            raise ConfigError(f"[file] path {path} is not a file. Create it, or correct the path.")
        self._path, self._read_event_times = path, read_event_times
        self._cursor: Cursor | None = None  # None while paused
        self._stream_id: str | None = None
        self._has_new_assignment = self._is_group_member = False
        self._held_file: BinaryIO | None = None  # the file that was last polled
        # Of the path and the held file, when a read last returned no records.
        self._exhausted_stamps: tuple[FileStamp, FileStamp] | None = None

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            message = f"{self._path} cannot be read: {error.strerror}."
            raise ServiceUnavailableError(message) from error

    @contextmanager
    def _open_file(self) -> Iterator[BinaryIO]:
        with self._translate_errors(), self._path.open("rb") as file:
            yield file

    def list_partitions(self) -> dict[str, str]:
        with self._open_file() as file:
            stream_id = _read_stream_id(file)
        return {stream_id: self._path.name} if stream_id else {}

    def _read_batch(self, stream_id: str, cursor: Cursor) -> RecordBatch:
        with self._open_file() as file:
            if (records := _read_lines(file, stream_id, cursor)) is None:
                raise self._create_rewrite_error(stream_id, cursor)
            return records

    def _read_next(self, stream_id: str, cursor: Cursor) -> RecordBatch | None:
        """Read from the log or, after a rotation, from its old file. Return None at a gap."""
        with self._translate_errors():
            remainder, is_replaced = None, False
            with suppress(FileNotFoundError), self._path.open("rb") as file:
                if (records := self._read_and_hold(file, stream_id, cursor)) is not None:
                    return records
                is_replaced = _read_stream_id(file) is not None
            if self._held_file:  # a new buffer, because the file may have been truncated
                with open(self._held_file.fileno(), "rb", closefd=False) as file:
                    remainder = _read_lines(file, stream_id, cursor)
            for path in () if remainder else list_rotated_paths(self._path):
                with suppress(OSError), path.open("rb") as file:
                    if (records := self._read_and_hold(file, stream_id, cursor)) is not None:
                        remainder = records
                if remainder:
                    break
        # Until the new file has a line, the producer may still append to the old one.
        return None if is_replaced and not remainder else remainder

    def _read_and_hold(self, file: BinaryIO, stream_id: str, cursor: Cursor) -> RecordBatch | None:
        """Keep `file` open if it has the stream, so that it is readable after it is moved."""
        if (records := _read_lines(file, stream_id, cursor)) is not None:
            self.close()
            self._held_file = os.fdopen(os.dup(file.fileno()), "rb", buffering=0)
        return records

    def read_remainder(self, stream_id: str, cursor: Cursor) -> Iterator[RecordBatch]:
        while records := self._read_next(stream_id, cursor):
            yield records
            cursor = records.end

    def _create_rewrite_error(self, stream_id: str, cursor: Cursor) -> PartitionGapError:
        cause = (
            f"{self._path.name} was truncated or modified before offset {cursor.offset}."
            " Continuing would learn all of its lines as new orders."
        )
        return PartitionGapError(stream_id, 0, cause)

    def _iter_batches(self, stream_id: str) -> Iterator[RecordBatch]:
        cursor = Cursor()
        while len(records := self._read_batch(stream_id, cursor)):
            yield records
            cursor = records.end

    def get_offset_ranges(self) -> dict[str, OffsetRange]:
        return {
            stream_id: OffsetRange(0, sum(map(len, self._iter_batches(stream_id))))
            for stream_id in self.list_partitions()
        }

    def find_offsets(self, timestamp: float) -> dict[str, int]:
        offsets = {}
        for stream_id in self.list_partitions():
            batches = self._iter_batches(stream_id)
            timed_batches = ((records, self._read_event_times(records)) for records in batches)
            offsets[stream_id] = find_first_offset_at(timestamp, timed_batches)
        return offsets

    def join_group(self, group: str) -> None:
        self._is_group_member = True  # no coordination: all workers write identical shards

    def assign(self, stream_ids: Collection[str]) -> None:
        self._stream_id, self._cursor = next(iter(stream_ids), None), None
        self._has_new_assignment = True

    def take_assignment(self) -> set[str] | None:
        is_waiting = self._is_group_member and self._cursor is None
        if is_waiting and self._stream_id not in (stream_ids := self.list_partitions()):
            self.assign(stream_ids)
        if not self._has_new_assignment:
            return None
        self._has_new_assignment = False
        return {self._stream_id} if self._stream_id else set()

    def seek(self, stream_id: str, cursor: Cursor) -> None:
        self._stream_id, self._cursor, self._exhausted_stamps = stream_id, cursor, None

    def pause(self, stream_id: str) -> None:
        self._cursor = None

    def poll(self, timeout: float) -> Iterable[FetchResult]:
        deadline, stream_id, cursor = time.monotonic() + timeout, self._stream_id, self._cursor
        while True:
            if stream_id and cursor and (stamps := self._read_stamps()) != self._exhausted_stamps:
                if records := self._read_next(stream_id, cursor):
                    self._cursor = replace(records.end, offset=max(cursor.offset, records.end.line))
                    return [FetchResult(stream_id, cursor.line, records)]
                if records is None or cursor.line < cursor.offset:
                    if (partitions := self.list_partitions()) and stream_id not in partitions:
                        raise create_replacement_error(stream_id, self._path.name)
                    raise self._create_rewrite_error(stream_id, cursor)
                self._exhausted_stamps = stamps
            if time.monotonic() >= deadline:
                return []
            time.sleep(POLL_INTERVAL_SECONDS)

    def _read_stamps(self) -> tuple[FileStamp, FileStamp]:
        held_stamp = _read_stamp(self._held_file.fileno()) if self._held_file else _NO_STAMP
        return _read_stamp(self._path), held_stamp

    def get_cached_end_offsets(self) -> dict[str, int]:
        """Estimate the end from the file size, because counting lines requires reading them."""
        if not (self._stream_id and (cursor := self._cursor) and cursor.byte):
            return {}
        file_size = max(_read_stamp(self._path)[1], cursor.byte)
        return {self._stream_id: int(cursor.line * file_size / cursor.byte)}

    def commit_offsets(self, offsets: dict[str, int]) -> None:
        """Do nothing: a file has no lag monitors."""

    def close(self) -> None:
        if self._held_file:
            self._held_file.close()
            self._held_file = None


def _read_stamp(file: Path | int) -> FileStamp:
    try:
        stat = os.fstat(file) if isinstance(file, int) else file.stat()
    except OSError:  # during a rotation; `list_partitions` reports a file that stays missing
        return _NO_STAMP
    return stat.st_ino, stat.st_size, stat.st_mtime_ns


def list_rotated_paths(path: Path) -> list[Path]:
    """Return the files beside a.jsonl with names such as a.jsonl.1 or a-20260301.jsonl."""
    pattern = re.compile(rf"{re.escape(path.stem)}({re.escape(path.suffix)})?[-._]\d")
    with suppress(OSError):
        return sorted(other for other in path.parent.iterdir() if pattern.match(other.name))
    return []


def _read_stream_id(file: BinaryIO) -> str | None:
    file.seek(0)
    first_line = file.readline(READ_BYTES)
    if not first_line.endswith(b"\n") and len(first_line) < READ_BYTES:
        return None
    return f"log-{hashlib.sha256(first_line).hexdigest()[:24]}"


def _read_lines(file: BinaryIO, stream_id: str, cursor: Cursor) -> RecordBatch | None:
    """Return the complete lines from `cursor.line`, which may precede `cursor.offset`.

    Returns None if `file` is another stream, or has other bytes before the cursor.
    """
    if _read_stream_id(file) != stream_id:
        return None
    file.seek(max(cursor.byte - CHECKSUM_BYTES, 0))
    preceding = file.read(min(cursor.byte, CHECKSUM_BYTES))
    if zlib.crc32(preceding) != cursor.checksum:
        return None
    text = _read_block(file)
    records, size = split_complete_lines(text, cursor.line)
    end_byte = file.tell() - (len(text) - size) if size else cursor.byte
    tail = (preceding + text[max(size - CHECKSUM_BYTES, 0) : size])[-CHECKSUM_BYTES:]
    end = replace(records.end, byte=end_byte, line=records.end.offset)
    return replace(records, start_cursor=cursor, end=replace(end, checksum=zlib.crc32(tail)))


def _read_block(file: BinaryIO) -> bytes:
    """Read READ_BYTES, or one longer line. Of an oversized line, keep only the start and end."""
    text = file.read(READ_BYTES)
    if len(text) == READ_BYTES and b"\n" not in text:
        text += file.readline(limits.MAX_EVENT_BYTES)
        while not text.endswith(b"\n") and (continuation := file.readline(READ_BYTES)):
            tail = (text[-CHECKSUM_BYTES:] + continuation)[-CHECKSUM_BYTES:]
            text = text[: limits.MAX_EVENT_BYTES + 1] + tail
    return text


def find_first_offset_at(timestamp: float, batches: Iterable[tuple[RecordBatch, Array]]) -> int:
    """Return the first offset whose time is at least `timestamp`, or else the end offset."""
    end = 0
    for records, times in batches:
        if len(rows := np.flatnonzero(times >= timestamp)):
            return int(records.offsets[rows[0]])
        end = records.end.offset
    return end


def has_cursor(path: Path, stream_id: str, cursor: Cursor) -> bool:
    """Return whether the file has the stream's first line, and the bytes before `cursor`."""
    with path.open("rb") as file:
        return cursor.byte > 0 and _read_lines(file, stream_id, cursor) is not None
