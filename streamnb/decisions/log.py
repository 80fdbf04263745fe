"""The decision log: a bounded buffer, which a background thread writes to a sink."""

import logging
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import msgspec

from streamnb import limits
from streamnb.decisions.periodic_task import PeriodicTask
from streamnb.decisions.schemas import DecisionRecord, DropRecord
from streamnb.errors import OutputFileError
from streamnb.spec.sources import generate_id

logger = logging.getLogger("streamnb")

WRITE_INTERVAL_SECONDS, RETRY_INTERVAL_SECONDS, CLOSE_TIMEOUT_SECONDS = 0.2, 1.0, 10.0
_MAX_BATCH_RECORDS = 10_000
_encode_json = msgspec.json.Encoder().encode


class DecisionSink(Protocol):
    def write_records(self, records: list[bytes]) -> None:
        """Raises StreamnbError, after which any of `records` may have been written."""

    def close(self) -> None: ...


class FileSink:
    """Appends whole lines with one system call, so that several processes can share the file."""

    def __init__(self, path: Path) -> None:
        self._path = path.absolute()

    def write_records(self, records: list[bytes]) -> None:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("a+b", buffering=0) as file:  # reopened, for log rotation
                last_byte = os.pread(file.fileno(), 1, max(file.tell() - 1, 0))
                separator = [] if last_byte in b"\n" else [b""]  # after an incomplete line
                text = b"\n".join([*separator, *records, b""])
                if file.write(text) < len(text):
                    raise OutputFileError(f"{self._path} cannot be written: the disk is full.")
        except OSError as error:
            raise OutputFileError(f"{self._path} cannot be written: {error.strerror}.") from error

    def close(self) -> None:
        """Do nothing: the file is open only during a write."""


class DecisionLog:
    """Thread-safe. `append` never waits for the sink, which is opened in the background."""

    def __init__(
        self, open_sink: Callable[[], DecisionSink], buffer_mib: float = limits.DECISION_BUFFER_MIB
    ) -> None:
        self._open_sink, self._max_bytes = open_sink, buffer_mib * limits.MIB
        self._task = PeriodicTask("decision log", self._write_buffer, WRITE_INTERVAL_SECONDS)
        self._is_closing = False
        self._reset_state()

    def _reset_state(self) -> None:
        """After a fork, the parent keeps its records and its connection."""
        self._lock, self._records, self._byte_count = threading.Lock(), list[bytes](), 0
        self._sink: DecisionSink | None = None
        self._drops: dict[str | None, DropRecord] = {}  # by experiment, until they are buffered
        self._retry_at, self.dropped_count = 0.0, 0
        self.error: Exception | None = None  # of the last write

    @property
    def buffered_count(self) -> int:
        return len(self._records)

    def start(self) -> None:
        self._task.ensure_started(self._reset_state)

    def append(self, record: DecisionRecord) -> None:
        encoded = _encode_json(record)
        with self._lock:
            if self._byte_count < self._max_bytes:
                self._records.append(encoded)
                self._byte_count += len(encoded)
                return
            if (name := record.experiment) not in self._drops:
                self._drops[name] = DropRecord(generate_id(), record.time, name, 0)
            self._drops[name].dropped += 1
            self.dropped_count += 1

    def _write_buffer(self) -> None:
        if not self._records or (time.monotonic() < self._retry_at and not self._is_closing):
            return
        try:
            self._sink = self._sink or self._open_sink()
            while self._write_batch(self._sink):
                pass
        except Exception as error:  # the thread must survive any error of a library
            if type(error) is not type(self.error):
                logger.warning("The decision log is not being written. %s Retrying.", error)
            self.error = error.with_traceback(None)
            self._close_sink()
            self._retry_at = time.monotonic() + RETRY_INTERVAL_SECONDS
        else:
            if self.error:
                logger.info("Recovered: the decision log is being written again.")
            self.error = None

    def _write_batch(self, sink: DecisionSink) -> bool:
        """Write the oldest records, and return whether more should be written at once."""
        batch = self._records[:_MAX_BATCH_RECORDS]
        sink.write_records(batch)
        with self._lock:
            drops = list(map(_encode_json, self._drops.values()))
            self._records[: len(batch)], self._drops = drops, {}
            self._byte_count += sum(map(len, drops)) - sum(map(len, batch))
        should_continue = bool(drops) or len(batch) == _MAX_BATCH_RECORDS or self._is_closing
        return should_continue and bool(self._records)

    def _close_sink(self) -> None:
        sink, self._sink = self._sink, None
        if sink:
            sink.close()

    def close(self) -> None:
        """Write the buffer, waiting up to CLOSE_TIMEOUT_SECONDS, and log how much of it is lost."""
        self._is_closing = True
        self._task.stop(CLOSE_TIMEOUT_SECONDS)
        if lost_count := len(self._records) + sum(drop.dropped for drop in self._drops.values()):
            logger.warning("%s decisions could not be logged.", f"{lost_count:,}")
        self._close_sink()
