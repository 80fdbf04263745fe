"""Kafka topics as an EventLog. `KafkaReader.poll` turns fetched bytes into record batches."""

import math
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

from kafka import ConsumerRebalanceListener, errors
from kafka.structs import OffsetAndMetadata

from streamnb.errors import ServiceUnavailableError
from streamnb.state.progress import Cursor
from streamnb_kafka.connectors import kafka_internals
from streamnb_kafka.connectors.event_log import (
    CorruptPartitionError,
    FetchResult,
    OffsetRange,
    PartitionGapError,
    create_replacement_error,
)
from streamnb_kafka.connectors.kafka_clients import KafkaClientFactory
from streamnb_kafka.connectors.kafka_offsets import fetch_offset_ranges, find_record_offsets
from streamnb_kafka.connectors.kafka_topics import KafkaTopics, format_partition
from streamnb_kafka.connectors.record_batches import CorruptBatchError

JOIN_TIMEOUT_SECONDS = 2.0  # with a shorter timeout, a group may rebalance indefinitely
# A fetch has only its topic's name. So after a pause in which the topic could have been
# deleted, recreated and refilled, the id is checked before the records are used.
MAX_UNCHECKED_PAUSE_SECONDS = 0.15


class KafkaReader:
    """A LogReader on one consumer, which connects on first use. Not thread-safe."""

    def __init__(self, topics: KafkaTopics) -> None:
        self._topics, self._clients = topics, topics.clients
        self._consumer: Any = None
        self._running: dict[Any, str] = {}  # the stream id of each unpaused TopicPartition
        self._new_assignment: list[Any] | None = None
        self._fetched_at: dict[str, float] = {}  # by topic name
        self._assigned_streams: set[str] = set()  # as last returned by `take_assignment`

    def _ensure_consumer(self, group: str | None = None) -> Any:
        self._consumer = self._consumer or self._clients.create_consumer(group)
        return self._consumer

    def poll(self, timeout: float) -> Iterator[FetchResult]:
        fetched = self._poll_fetches(timeout)
        topic_names, now = {partition.topic for partition in fetched}, time.monotonic()
        earliest = min((self._fetched_at.get(name, -math.inf) for name in topic_names), default=now)
        if now - earliest > MAX_UNCHECKED_PAUSE_SECONDS:
            self._topics.refresh_partitions()
        self._fetched_at |= dict.fromkeys(topic_names, now)
        for partition, fetches in fetched.items():
            if (stream_id := self._running.get(partition)) is None:
                continue
            if stream_id not in self._topics.partitions:
                raise create_replacement_error(stream_id, format_partition(partition))
            try:
                for fetch in fetches:
                    start = fetch.start
                    for records in fetch.read_records():
                        yield FetchResult(stream_id, start, records)
                        start = records.end.offset
            except CorruptBatchError as error:
                raise CorruptPartitionError(
                    stream_id,
                    f"{format_partition(partition)} cannot be read: {error}. If this recurs after a"
                    " restart, delete the records up to the end of that batch, and run `streamnb"
                    " consume --accept-gap`.",
                ) from error

    def _poll_fetches(self, timeout: float) -> dict[Any, list[kafka_internals.RawFetch]]:
        with self._clients.translate_errors():
            try:
                return kafka_internals.poll_fetches(self._consumer, timeout)
            except errors.OffsetOutOfRangeError as error:
                partition, offset = next(iter(error.args[0].items()))
                raise self._create_gap_error(partition, requested_offset=offset) from error
            except errors.LogTruncationError as error:
                partition, divergent = next(iter(error.divergent_offsets.items()))
                offset = divergent.offset if divergent else None
                raise self._create_gap_error(partition, divergent_offset=offset) from error

    def _create_gap_error(
        self,
        partition: Any,
        requested_offset: int | None = None,
        divergent_offset: int | None = None,
    ) -> PartitionGapError:
        """Distinguish a recreated topic, deletion by retention, and truncation."""
        name = format_partition(partition)
        if (stream_id := self._running.get(partition)) is None:
            raise ServiceUnavailableError(f"{name} was reassigned to another worker.")
        if (available := self.get_offset_ranges().get(stream_id)) is None:
            return create_replacement_error(stream_id, name)
        if requested_offset is not None and requested_offset < available.first:
            cause = (
                f"There is a gap in {name}: retention removed {available.first - requested_offset}"
                f" records that were not learned, from offset {requested_offset} to"
                f" {available.first}."
            )
            return PartitionGapError(stream_id, available.first, cause)
        end = available.end if divergent_offset is None else divergent_offset
        cause = f"{name} was truncated to offset {end}, which removed records that were learned."
        return PartitionGapError(stream_id, end, cause)

    def assign(self, stream_ids: Collection[str]) -> None:
        partitions = [self._topics.partitions[stream_id] for stream_id in stream_ids]
        self._ensure_consumer().assign(partitions)
        self._record_assignment(partitions)

    def _record_assignment(self, partitions: Collection[Any]) -> None:
        self._running = {}
        for partition in partitions:
            self._consumer.pause(partition)
            kafka_internals.seek_with_epoch(self._consumer, partition, Cursor())
        self._new_assignment = list(partitions)

    def take_assignment(self) -> set[str] | None:
        is_recreated = not self._assigned_streams <= self._topics.partitions.keys()
        if is_recreated and self._new_assignment is None:  # a rebalance need not follow
            partitions = self._topics.partitions.values()
            self._record_assignment(self._consumer.assignment().intersection(partitions))
        if (assignment := self._new_assignment) is None:
            return None
        listed = self._topics.refresh_partitions().items()
        stream_ids = {stream_id for stream_id, partition in listed if partition in assignment}
        if len(stream_ids) < len(assignment):
            raise ServiceUnavailableError("Kafka's metadata lacks an assigned partition.")
        if self._new_assignment is assignment:  # otherwise, another rebalance has just completed
            self._new_assignment = None
        self._assigned_streams = stream_ids
        return stream_ids

    def seek(self, stream_id: str, cursor: Cursor) -> None:
        partition = self._topics.partitions.get(stream_id)
        if partition in self._consumer.assignment():  # otherwise, a new assignment is pending
            kafka_internals.seek_with_epoch(self._consumer, partition, cursor)
            self._consumer.resume(partition)
            self._running[partition] = stream_id

    def pause(self, stream_id: str) -> None:
        for partition, running_id in list(self._running.items()):
            if running_id == stream_id:
                self._running.pop(partition, None)
                if partition in self._consumer.assignment():
                    self._consumer.pause(partition)

    def get_offset_ranges(self) -> dict[str, OffsetRange]:
        with self._clients.translate_errors():
            partitions = self._topics.refresh_partitions()
            return fetch_offset_ranges(self._ensure_consumer(), partitions)

    def find_offsets(self, timestamp: float) -> dict[str, int]:
        with self._clients.translate_errors():
            partitions = self._topics.refresh_partitions()
            return find_record_offsets(self, self._ensure_consumer(), partitions, timestamp)

    def close(self) -> None:
        if self._consumer:
            with suppress(errors.KafkaError):
                self._consumer.close(autocommit=False, timeout_ms=2_000)


class KafkaLog(KafkaReader, ConsumerRebalanceListener):  # type: ignore[misc]
    """Adds group membership, and makes offset lookups thread-safe by using a second consumer."""

    def __init__(self, clients: KafkaClientFactory) -> None:
        super().__init__(KafkaTopics(clients))
        self._lookup_reader, self._lookup_lock = KafkaReader(self._topics), threading.Lock()
        self._is_group_member = False

    def list_partitions(self) -> dict[str, str]:
        partitions = self._topics.refresh_partitions().items()
        return {stream_id: format_partition(partition) for stream_id, partition in partitions}

    def get_offset_ranges(self) -> dict[str, OffsetRange]:
        with self._lookup_lock:
            return self._lookup_reader.get_offset_ranges()

    def find_offsets(self, timestamp: float) -> dict[str, int]:
        with self._lookup_lock:
            return self._lookup_reader.find_offsets(timestamp)

    def join_group(self, group: str) -> None:
        self._ensure_consumer(group).subscribe(self._topics.names, listener=self)
        self._is_group_member = True

    # These run on the client's I/O thread, where an exception is fatal, so they do no I/O.
    def on_partitions_assigned(self, assigned: Collection[Any]) -> None:
        self._record_assignment(assigned)

    def on_partitions_revoked(self, revoked: Collection[Any]) -> None:
        self._running = {}

    def poll(self, timeout: float) -> Iterator[FetchResult]:
        if self._is_group_member:
            with self._clients.translate_errors():
                if kafka_internals.join_group_if_needed(self._consumer, JOIN_TIMEOUT_SECONDS):
                    return
        yield from super().poll(timeout)

    def get_cached_end_offsets(self) -> dict[str, int]:
        ends = {}
        for partition, stream_id in list(self._running.items()):
            with suppress(AssertionError, KeyError, errors.KafkaError):  # revoked concurrently
                ends[stream_id] = self._consumer.highwater(partition)
        return {stream_id: end for stream_id, end in ends.items() if end is not None}

    def commit_offsets(self, offsets: dict[str, int]) -> None:
        commits = {
            partition: OffsetAndMetadata(offsets[stream_id], "", -1)
            for partition, stream_id in self._running.items()
            if stream_id in offsets
        }
        if commits and self._is_group_member:
            with suppress(errors.KafkaError):
                self._consumer.commit(commits, timeout_ms=1_000)

    def close(self) -> None:
        super().close()
        self._lookup_reader.close()
        self._topics.close()
