"""Every use of kafka-python's private API. Hooks apply only to the clients created here.

The library has no public access to fetched bytes, and its record objects cost six microseconds
each, ten times the rest of ingestion. tests/broker/test_kafka_internals.py is the contract.
"""

import inspect
import socket
import ssl
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import kafka
import numpy as np
from kafka import errors
from kafka.consumer.fetcher import Fetcher
from kafka.net.compat import KafkaNetClient
from kafka.net.manager import KafkaConnectionManager
from kafka.net.selector import NetworkSelector
from kafka.record.util import encode_varint
from kafka.structs import OffsetAndMetadata

from streamnb import limits
from streamnb.errors import ConfigError
from streamnb.parsing.records import RecordBatch
from streamnb.state.progress import Cursor
from streamnb_kafka.connectors import record_batches

MAX_LOW_WATERMARK_BYTES = 2 * limits.MIB
LINGER_OPTIONS = {"fetch_min_bytes": 2 * limits.MIB, "fetch_max_wait_ms": 70}
_MAX_RECORD_OVERHEAD = 21
_SIZE_PREFIX_BYTES, _MAX_FRAME_BYTES = 4, 2**31 - 1


def create_client(client_class: Any, options: dict[str, Any]) -> Any:
    """Connect a client. A consumer's `poll` returns lists of RawFetch instead of records.

    On failure, stops the client's I/O thread, and adds each connection error as an exception note.
    """
    is_consumer = client_class is kafka.KafkaConsumer
    parameters = inspect.signature(Fetcher.PartitionRecords).parameters.keys()
    if not parameters >= {"fetch_offset", "records", "aborted_transactions", "on_drain"}:
        raise ConfigError(f"kafka-python {kafka.__version__} is incompatible. Install 3.0.13.")
    network: Any = None

    def create_network(**config: Any) -> Any:
        nonlocal network
        selector = NetworkSelector(**config)
        network = KafkaNetClient(selector, _ConnectionManager(selector, is_consumer, config))
        return network

    try:
        client = client_class(**options | {"kafka_client": create_network})
    except BaseException as error:
        if network:
            network.close()
            for cause in network._manager.startup_errors:
                error.add_note(str(cause))
        raise
    network._manager.is_starting = False
    if is_consumer:
        fetcher = client._fetcher
        fetcher.PartitionRecords = partial(RawFetch, client._subscription.position)
        fetcher._group_list_offset_requests = partial(_group_lookups_by_leader, fetcher)
    return client


def _group_lookups_by_leader(fetcher: Any, timestamps: dict[Any, int]) -> Any:
    """Raise StaleMetadata, which makes an offset lookup retry, if a partition has no known leader.

    The library omits such a partition, which a lookup by time reports as having no later record.
    """
    by_leader = Fetcher._group_list_offset_requests(fetcher, timestamps)
    if sum(map(len, by_leader.values())) < len(timestamps):
        raise errors.StaleMetadata
    return by_leader


class _ConnectionManager(KafkaConnectionManager):  # type: ignore[misc]
    def __init__(self, selector: Any, uses_frame_receiver: bool, config: dict[str, Any]) -> None:
        super().__init__(selector, **config)
        self._uses_frame_receiver, self.is_starting = uses_frame_receiver, True
        self.startup_errors: list[Exception] = []  # the library only logs these

    async def _build_transport(self, node: Any, **options: Any) -> Any:
        """Deliver bytes that arrive with a disconnect, such as the rejection of a password."""
        transport = await super()._build_transport(node, **options)
        receive = transport._sock_recv

        def receive_before_error() -> tuple[bytes, Exception | None]:
            data, error = receive()
            return data, None if data else error  # the next read reports the disconnect

        transport._sock_recv = receive_before_error
        return transport

    async def _connect(self, node: Any, connection: Any, **options: Any) -> None:
        await super()._connect(node, connection, **options)
        if connection.connected and self._uses_frame_receiver:
            # The I/O loop has not run since the last handshake response, so no frame is partial.
            receiver = FrameReceiver(connection.transport._sock, connection.parser)
            connection.transport._sock_recv = receiver.receive_frames
            connection.parser.receive_bytes = receiver.decode_frames
            # A broker sends a batch whole, so a lower limit would block the batch's partition.
            connection.parser._max_frame_size = _MAX_FRAME_BYTES
        elif self.is_starting and (error := connection.init_future.exception):
            self.startup_errors.append(error)

    def maybe_raise_auth_failure(self, node_id: Any) -> None:
        """Fail at once, where the library would retry a wrong password until its timeout."""
        for error in self.startup_errors if self.is_starting else ():
            if isinstance(error, errors.SaslAuthenticationFailedError):
                raise error
        super().maybe_raise_auth_failure(node_id)


class _Frame:
    """A response as a file object, whose body is read without a copy."""

    def __init__(self, buffer: memoryview) -> None:
        self._buffer, self._position = buffer, 0

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        self._position = position

    def read(self, size: int | None = None) -> bytes | memoryview:
        data = self._buffer[self._position :][:size]
        self._position += len(data)
        return data if size is None else bytes(data)


class FrameReceiver:
    """Receives each response of one connection directly into a buffer of its size.

    The library receives 4 KiB at a time, and copies every byte five times.
    """

    def __init__(self, connection: socket.socket, parser: Any) -> None:
        self._socket, self._parser = connection, parser
        self._is_tls, self._low_watermark = isinstance(connection, ssl.SSLSocket), 1
        self._size_prefix = memoryview(bytearray(_SIZE_PREFIX_BYTES))
        self._buffer = self._unfilled = self._size_prefix  # the prefix, then the frame

    def receive_frames(self) -> tuple[list[_Frame], Exception | None]:
        """Return the frames that are complete, and the error that ends the connection, if any."""
        frames: list[_Frame] = []
        try:
            # TLS buffers decrypted bytes that no selector reports, so read until it would block.
            while self._is_tls or not frames:
                if not (size := self._socket.recv_into(self._unfilled)):
                    return frames, None if frames else errors.KafkaConnectionError("disconnected")
                self._unfilled = self._unfilled[size:]
                if not self._unfilled and self._buffer is self._size_prefix:
                    frame_size = int.from_bytes(self._size_prefix, signed=True)
                    self._parser._validate_frame_size(frame_size)
                    self._buffer = self._unfilled = np.empty(frame_size, np.uint8).data
                if not self._unfilled:
                    frames.append(_Frame(self._buffer))
                    self._buffer = self._unfilled = self._size_prefix
        except BlockingIOError, InterruptedError, ssl.SSLWantReadError, ssl.SSLWantWriteError:
            pass
        except (OSError, errors.InvalidReceiveError) as error:
            return [], errors.KafkaConnectionError(error)
        if not self._is_tls:
            self._set_low_watermark()
        return frames, None

    def _set_low_watermark(self) -> None:
        """Wait for the rest of a frame, because waking for each packet costs more than reading."""
        is_in_frame = self._buffer is not self._size_prefix
        size = min(len(self._unfilled), MAX_LOW_WATERMARK_BYTES) if is_in_frame else 1
        if size != self._low_watermark:
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, size)
            self._low_watermark = size

    def decode_frames(self, frames: list[_Frame]) -> list[Any]:
        return [self._parser._process_response(frame) for frame in frames]


class RawFetch:
    """One partition's fetched bytes. Implements the library's PartitionRecords as one record."""

    def __init__(
        self, get_position: Any, fetch_offset: int, partition: Any, records: Any, **options: Any
    ) -> None:
        self.topic_partition, self.start = partition, fetch_offset
        self.next_fetch_offset, self.leader_epoch = fetch_offset, -1
        self._data: bytes = records._buffer or b""
        self.bytes_read = len(self._data)
        transactions = options["aborted_transactions"] or ()
        self._aborted = [(aborted.first_offset, aborted.producer_id) for aborted in transactions]
        self._headers: list[record_batches.LocatedHeader] = []
        self._error: record_batches.CorruptBatchError | None = None
        self._get_position, self._on_drain = get_position, options["on_drain"]
        self._is_drained = False

    def __bool__(self) -> bool:
        return not self._is_drained

    def take(self, max_records: int | None = None) -> list[RawFetch]:
        # An empty fetch must keep the position's epoch, which truncation detection requires.
        self.leader_epoch = self._get_position(self.topic_partition).leader_epoch
        try:
            self._headers.extend(record_batches.iter_batch_headers(self._data))
        except record_batches.CorruptBatchError as error:
            self._error = error  # deferred, because an exception here makes `poll` busy-loop
        if self._headers:
            end = record_batches.get_end_cursor(self._headers[-1])
            self.next_fetch_offset, self.leader_epoch = max(end.offset, self.start), end.epoch
        self.drain()
        return [self] if self._headers or self._error else []

    def drain(self) -> None:
        if not self._is_drained:
            self._is_drained = True
            self._on_drain(self)

    def read_records(self) -> Iterator[RecordBatch]:
        """Yield the committed records from `start`. May raise CorruptBatchError."""
        batches = record_batches.read_batches(self._data, self._headers, self.start, self._aborted)
        for records in batches:
            records.topic = self.topic_partition.topic
            yield records
        if self._error:
            raise self._error


def poll_fetches(consumer: Any, timeout: float) -> dict[Any, list[RawFetch]]:
    """Return fetches by partition, and prefetch, so that the broker works during ingestion.

    While records arrive, the broker lingers to fill a fetch, because each batch has a fixed cost
    and invalidates query caches. When idle, it waits longer and returns the first record at once.
    """
    fetches: dict[Any, list[RawFetch]] = consumer.poll(timeout_ms=timeout * 1000)
    options = LINGER_OPTIONS if fetches else consumer.config
    consumer._fetcher.config.update({key: options[key] for key in LINGER_OPTIONS})
    if fetches:
        consumer._fetcher.send_fetches()
    return fetches


def seek_with_epoch(consumer: Any, partition: Any, cursor: Cursor) -> None:
    """Unlike the public `seek`, keep the leader epoch, so that the client detects truncation."""
    consumer._subscription.seek(partition, OffsetAndMetadata(cursor.offset, "", cursor.epoch))


def join_group_if_needed(consumer: Any, timeout: float) -> bool:
    """Return whether a join was needed. Unlike `poll`, this returns on receiving the assignment."""
    if is_needed := bool(consumer._coordinator.need_rejoin()):
        consumer._coordinator.poll(timeout_ms=timeout * 1000)
    return is_needed


def send_values(producer: Any, topic: str, partition: int, values: list[bytes]) -> list[Any]:
    """Like `producer.send` for each value, but return only a future for each record batch.

    `send` takes about 23 microseconds for each record. The producer must linger until flushed.
    """
    futures, remaining, accumulator = [], values[::-1], producer._accumulator
    key = kafka.TopicPartition(topic, partition)
    while remaining:
        futures.append(future := producer.send(topic, remaining.pop(), partition=partition))
        with accumulator._tp_lock(key):
            batches = accumulator._batches[key]
            if batches and batches[-1].produce_future is future._produce_future:
                _fill_batch(batches[-1].records, remaining)
    return futures


def _fill_batch(records: Any, remaining: list[bytes]) -> None:
    """Move values from the end of `remaining` into an open batch, with its timestamp and no key."""
    if records._closed:
        return
    builder, offset = records._builder, records._next_offset
    buffer, max_size = builder._buffer, builder._batch_size - _MAX_RECORD_OVERHEAD
    while remaining and len(buffer) + len(remaining[-1]) < max_size:
        value = remaining.pop()
        # Attributes, timestamp delta, offset delta, a null key, the value, and no headers.
        body = b"\0\0%b\1%b%b\0" % (_encode_varint(offset), _encode_varint(len(value)), value)
        buffer += _encode_varint(len(body)) + body
        offset += 1
    records._next_offset = builder._num_records = offset
    builder._last_offset = offset - 1


@lru_cache(maxsize=2**14)
def _encode_varint(number: int) -> bytes:
    encode_varint(number, (encoded := bytearray()).append)
    return bytes(encoded)


def stop_producer(producer: Any) -> None:
    """Close `producer` at once. If a flush times out, its own `close` leaves it retrying."""
    producer._sender.force_close()
    producer._sender.join(1.0)
    with suppress(errors.KafkaError):
        producer.close(timeout=0)
