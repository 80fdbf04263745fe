"""The interface of a partitioned log.

A stream id identifies a partition, and changes when its topic is deleted and recreated. Any method
may raise ServiceUnavailableError.
"""

from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple, Protocol, runtime_checkable

from streamnb.errors import DataError, LogGapError
from streamnb.parsing.records import RecordBatch
from streamnb.state.progress import Cursor


class OffsetRange(NamedTuple):
    first: int
    end: int  # the last stable offset, which excludes open transactions


class FetchResult(NamedTuple):
    stream_id: str
    start: int  # the log has no record between this offset and the first of `records`
    records: RecordBatch


class PartitionGapError(LogGapError):
    """A partition cannot be read from the requested cursor, but can be from `resume_offset`."""

    def __init__(self, stream_id: str, resume_offset: int, cause: str) -> None:
        super().__init__(
            f"{cause} To keep the existing counts and continue from offset {resume_offset}, run"
            " `streamnb consume --accept-gap`."
        )
        self.stream_id, self.resume_offset, self.cause = stream_id, resume_offset, cause


def create_replacement_error(stream_id: str, name: str) -> PartitionGapError:
    cause = (
        f"{name} was deleted and recreated, or rotated, and may repeat orders that were learned."
    )
    return PartitionGapError(stream_id, 0, cause)


class CorruptPartitionError(DataError):
    """The next records of a partition cannot be read."""

    def __init__(self, stream_id: str, message: str) -> None:
        super().__init__(message)
        self.stream_id = stream_id


class LogReader(Protocol):
    """Reads assigned partitions. Call these methods from one thread."""

    def assign(self, stream_ids: Collection[str]) -> None:
        """Replace the assignment, outside any consumer group."""

    def take_assignment(self) -> set[str] | None:
        """Return the assignment if it is new since the last call. Its streams are paused."""

    def seek(self, stream_id: str, cursor: Cursor) -> None:
        """Resume a stream at `cursor`."""

    def pause(self, stream_id: str) -> None:
        """Stop fetching a stream until its next seek."""

    def poll(self, timeout: float) -> Iterable[FetchResult]:
        """Wait up to `timeout` seconds for records, which are never those of a replacement stream.

        May raise PartitionGapError or CorruptPartitionError.
        """


class EventLog(LogReader, Protocol):
    """Only `list_partitions`, `get_offset_ranges` and `find_offsets` are thread-safe."""

    def list_partitions(self) -> dict[str, str]:
        """Return the partition names by stream id, in topic and partition order."""

    def get_offset_ranges(self) -> dict[str, OffsetRange]: ...

    def find_offsets(self, timestamp: float) -> dict[str, int]:
        """Return each stream's first offset at or after `timestamp`, or else its end offset."""

    def join_group(self, group: str) -> None:
        """Share the partitions with the other members of a consumer group."""

    def get_cached_end_offsets(self) -> dict[str, int]:
        """Return the last known end offsets of the running streams, without a request."""

    def commit_offsets(self, offsets: dict[str, int]) -> None:
        """Publish checkpointed offsets for lag monitors. They are never read back."""

    def close(self) -> None: ...


@runtime_checkable
class RotatingLog(Protocol):
    """A log whose replaced streams may still be readable."""

    def read_remainder(self, stream_id: str, cursor: Cursor) -> Iterator[RecordBatch]:
        """Yield the records of a replaced stream from `cursor`, if they can be found."""
