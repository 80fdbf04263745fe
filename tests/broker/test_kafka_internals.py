"""The contract between connectors/kafka_internals.py and kafka-python's private API."""

import ast
import inspect
import json
import logging
import socket
import sys
import threading
from contextlib import closing
from operator import attrgetter
from pathlib import Path

import pytest
from kafka import KafkaConsumer, KafkaProducer, TopicPartition, errors
from kafka.consumer.fetcher import Fetcher
from kafka.net.manager import KafkaConnectionManager
from kafka.protocol.parser import KafkaProtocol
from kafka.record import MemoryRecords, MemoryRecordsBuilder

from scripts.servers import find_free_port, wait_until
from streamnb.errors import ServiceUnavailableError
from streamnb_kafka.config import load_config
from streamnb_kafka.connectors import kafka_internals
from streamnb_kafka.connectors.kafka_clients import KafkaClientFactory
from streamnb_kafka.connectors.kafka_internals import FrameReceiver
from tests.support import SAMPLE_EVENTS

# The undocumented attributes that kafka_internals reads, overrides or replaces, by owner.
PRIVATE_ATTRIBUTES = {
    "consumer": [
        "_client._manager._build_transport",
        "_client._manager._connect",
        "_client._manager.maybe_raise_auth_failure",
        "_coordinator.need_rejoin",
        "_coordinator.poll",
        "_fetcher.PartitionRecords",
        "_fetcher._group_list_offset_requests",
        "_fetcher.config",
        "_fetcher.send_fetches",
        "_subscription.position",
        "_subscription.seek",
    ],
    "connection": [
        "connected",
        "init_future.exception",
        "parser._max_frame_size",
        "parser._process_response",
        "parser._validate_frame_size",
        "parser.receive_bytes",
        "transport._sock",
        "transport._sock_recv",
    ],
    "records": ["_buffer"],
    "producer": ["_accumulator._batches", "_accumulator._tp_lock", "_sender.force_close"],
    "future": ["_produce_future"],
    "builder": [
        "_builder._batch_size",
        "_builder._buffer",
        "_builder._last_offset",
        "_builder._num_records",
        "_closed",
        "_next_offset",
    ],
}


def create_factory(cli, settings):
    cli.configure(kafka=settings)
    return KafkaClientFactory(load_config(cli.directory / "streamnb.toml"))


def poll_first_records(consumer, topic):
    consumer.assign([partition := TopicPartition(topic.name, 0)])
    consumer.seek(partition, 0)
    return wait_until(lambda: consumer.poll(timeout_ms=500), "records", interval_seconds=0)[
        partition
    ]


def get_connection(consumer):
    return next(conn for conn in list(consumer._manager._conns.values()) if conn.connected)


def find_offsets_by_time(consumer, partitions, timestamp_ms):
    entries = consumer.offsets_for_times(dict.fromkeys(partitions, timestamp_ms), 30_000)
    return {partition: entry and entry.offset for partition, entry in entries.items()}


def collect_library_callables():
    """Return each function and class in kafka-python's modules and classes, by owner and name."""
    modules = [module for name, module in sys.modules.items() if name.split(".")[0] == "kafka"]
    members = [member for module in modules for member in vars(module).values()]
    classes = [member for member in members if inspect.isclass(member)]
    return {
        (id(owner), name): member
        for owner in [*modules, *classes, Fetcher.PartitionRecords]
        for name, member in vars(owner).items()
        if callable(member)
    }


def test_every_private_attribute_in_use_is_listed_and_exists(topic):
    paths = [path for owner_paths in PRIVATE_ATTRIBUTES.values() for path in owner_paths]
    used_names = {
        node.attr
        for node in ast.walk(ast.parse(Path(kafka_internals.__file__).read_text()))
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self"
        if node.attr.startswith("_") and not node.attr.startswith("__")
    }
    assert {"_sock_recv"} < used_names <= {name for path in paths for name in path.split(".")}
    topic.send(SAMPLE_EVENTS)
    with (
        closing(KafkaConsumer(bootstrap_servers=topic.broker.servers)) as consumer,
        closing(KafkaProducer(bootstrap_servers=topic.broker.servers)) as producer,
    ):
        poll_first_records(consumer, topic)
        connection, records = get_connection(consumer), MemoryRecords(b"")
        owners = {"consumer": consumer, "connection": connection, "records": records}
        owners |= {"producer": producer, "future": producer.send(topic.name, b"{}")}
        owners["builder"] = MemoryRecordsBuilder(2, 0, 1_000)
        for owner, owner_paths in PRIVATE_ATTRIBUTES.items():
            attrgetter(*owner_paths)(owners[owner])


def test_hooks_apply_to_the_streamnb_consumer_and_to_nothing_else(cli, topic, frame_sizes):
    topic.send(SAMPLE_EVENTS * 2_000)
    callables_before = collect_library_callables()
    with closing(create_factory(cli, topic.settings).create_consumer()) as consumer:
        (fetch,) = poll_first_records(consumer, topic)
        (records,) = fetch.read_records()
        assert list(map(json.loads, records.events.to_list())) == SAMPLE_EVENTS * 2_000
        assert max(frame_sizes) > fetch.bytes_read > 10_000 * 35

        with closing(KafkaConsumer(bootstrap_servers=topic.broker.servers)) as stock_consumer:
            stock_records = poll_first_records(stock_consumer, topic)
            assert [json.loads(record.value) for record in stock_records[:5]] == SAMPLE_EVENTS
            assert type(stock_consumer._manager) is KafkaConnectionManager
            assert stock_consumer._fetcher.PartitionRecords is Fetcher.PartitionRecords
            assert "_sock_recv" not in vars(get_connection(stock_consumer).transport)
            assert "receive_bytes" not in vars(get_connection(stock_consumer).parser)
    callables = collect_library_callables()
    assert all(callables[key] is member for key, member in callables_before.items())
    # This also detects a patch that was made at import time, or by an earlier test.
    assert not any("streamnb" in str(getattr(c, "__module__", "")) for c in callables.values())


def test_a_failed_connection_adds_no_log_handler_and_leaves_no_thread(cli, caplog):
    logger, handler_lists = logging.getLogger("kafka"), []
    observer = logging.Handler()
    observer.emit = lambda record: handler_lists.append(list(logger.handlers))
    client = {"bootstrap_timeout_ms": 300, "client_id": "unreachable"}
    address = f"127.0.0.1:{find_free_port()}"
    factory = create_factory(cli, {"bootstrap_servers": address, "client": client})
    caplog.set_level(logging.WARNING, "kafka")
    logger.addHandler(observer)
    expected_handlers = list(logger.handlers)
    try:
        for create in (factory.create_admin, factory.create_consumer, factory.create_producer):
            with pytest.raises(ServiceUnavailableError, match="cannot be reached"):
                create()
    finally:
        logger.removeHandler(observer)
    assert handler_lists
    assert all(handlers == expected_handlers for handlers in handler_lists)
    assert not [thread for thread in threading.enumerate() if "unreachable" in thread.name]


@pytest.fixture
def sender_and_receiver():
    sender, connection = socket.socketpair()
    with sender, connection:
        connection.setblocking(False)
        yield sender, FrameReceiver(connection, KafkaProtocol(receive_message_max_bytes=100))


@pytest.mark.parametrize("packet_size", [1, 3, 7, 1_000])
def test_frames_are_reassembled_from_packets_of_any_size(sender_and_receiver, packet_size):
    sender, receiver = sender_and_receiver
    bodies, received_bodies = [b"first", b"", b"x" * 100], []
    stream = b"".join(len(body).to_bytes(4) + body for body in bodies)
    for start in range(0, len(stream), packet_size):
        sender.sendall(stream[start : start + packet_size])
        while (result := receiver.receive_frames()) != ([], None):
            frames, error = result
            assert error is None
            received_bodies += [bytes(frame.read()) for frame in frames]
    assert received_bodies == bodies


@pytest.mark.parametrize(
    ("data", "message"),
    [(b"\0\0\0\x65", "length: 101"), (b"\xff" * 4, "length: -1"), (b"\0\0\0\2x", "disconnected")],
)
def test_an_invalid_or_incomplete_frame_ends_the_connection(sender_and_receiver, data, message):
    sender, receiver = sender_and_receiver
    sender.sendall(data)
    sender.close()
    frames, error = receiver.receive_frames()
    assert (frames, type(error)) == ([], errors.KafkaConnectionError)
    assert message in str(error)


@pytest.mark.parametrize(
    ("look_up_offsets", "expected_offset"),
    [
        (lambda consumer, partitions: consumer.beginning_offsets(partitions, 30_000), 0),
        (lambda consumer, partitions: consumer.end_offsets(partitions, 30_000), 3),
        (lambda consumer, partitions: find_offsets_by_time(consumer, partitions, 2_000), 1),
    ],
    ids=["beginning", "end", "time"],
)
def test_offset_lookup_waits_for_the_leader_of_a_new_partition(
    cli, broker, look_up_offsets, expected_offset
):
    topic = broker.create_topic(1)
    factory = create_factory(cli, topic.settings | {"client": {"metadata_max_age_ms": 600_000}})
    old_partition, new_partition = TopicPartition(topic.name, 0), TopicPartition(topic.name, 1)
    with closing(factory.create_consumer()) as consumer:
        consumer.end_offsets([old_partition])  # caches metadata that lacks the new partition
        topic.set_partition_count(2)
        topic.send([1, 2, 3], partition=1, time=lambda seconds: seconds)
        offsets = look_up_offsets(consumer, [old_partition, new_partition])
    assert offsets[new_partition] == expected_offset
