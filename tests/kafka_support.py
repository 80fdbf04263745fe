"""Controls a real broker through confluent-kafka, which shares no code with kafka-python."""

import json
import os
import subprocess
import uuid
from contextlib import contextmanager, suppress

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewPartitions, NewTopic
from kafka.record.default_records import DefaultRecordBatchBuilder
lazy from testcontainers.core.container import DockerContainer

from scripts.servers import KAFKA_VERSION, Kafka, find_free_port, wait_until
from streamnb_kafka.connectors.record_batches import iter_batch_headers, read_batches


def build_record_batch(values, headers):
    """Return a RecordBatch as a fetch gives it. `headers` has each record's (name, value) pairs."""
    builder = DefaultRecordBatchBuilder(2, 0, False, -1, -1, -1, 2**30)
    for offset, (value, pairs) in enumerate(zip(values, headers, strict=False)):
        builder.append(offset, 1_700_000_000_000, None, value, pairs)
    data = bytes(builder.build())
    return next(read_batches(data, iter_batch_headers(data), 0))


def is_docker_running():
    with suppress(OSError, subprocess.TimeoutExpired):
        return subprocess.run(["docker", "info"], capture_output=True, timeout=20).returncode == 0
    return False


@contextmanager
def run_kafka():
    """Yield the address of a broker: TEST_KAFKA if set, or else a new container or process."""
    if servers := os.environ.get("TEST_KAFKA"):  # such as one that scripts/broker started
        yield servers
    elif is_docker_running():
        port = find_free_port()
        container = DockerContainer(f"apache/kafka:{KAFKA_VERSION}").with_bind_ports(port, port)
        settings = Kafka.get_common_settings(1) | {
            "node.id": 0,
            "controller.quorum.voters": "0@localhost:9093",
            "listeners": f"PLAINTEXT://:{port},CONTROLLER://:9093",
            "advertised.listeners": f"PLAINTEXT://127.0.0.1:{port}",
            "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT",
        }
        for key, value in settings.items():
            container.with_env(f"KAFKA_{key.upper().replace('.', '_')}", str(value))
        with container:
            wait_until(lambda: b"Kafka Server started" in b"".join(container.get_logs()), "Kafka")
            yield f"127.0.0.1:{port}"
    else:
        with Kafka() as kafka:
            yield kafka.servers


class Broker:
    def __init__(self, servers):
        self.servers = servers
        self.client_settings = {"bootstrap.servers": servers, "log_level": 0}
        self.admin = AdminClient(self.client_settings)

    def create_topic(self, partition_count=1, name=None, **settings):
        """Create a topic, and wait until each partition has a leader."""
        topic = Topic(self, name or f"purchases-{uuid.uuid4().hex[:12]}")
        request = NewTopic(topic.name, partition_count, config=settings)
        self.admin.create_topics([request])[topic.name].result()
        topic.wait_for_partitions(partition_count)
        return topic

    def create_producer(self, **settings):
        defaults = {"linger.ms": 5, "enable.idempotence": True, "message.max.bytes": 2**24}
        return Producer(self.client_settings | defaults | settings)


class Topic:
    def __init__(self, broker, name):
        self.broker, self.name, self.partition_count = broker, name, 0

    @property
    def settings(self):
        """The [kafka] table, with short timeouts so that a killed worker is detected quickly."""
        client = {
            "session_timeout_ms": 3_000,
            "heartbeat_interval_ms": 300,
            "metadata_max_age_ms": 500,
            "fetch_max_wait_ms": 50,
        }
        return {"bootstrap_servers": self.broker.servers, "topics": [self.name], "client": client}

    def wait_for_partitions(self, count):
        def count_leaders():
            metadata = self.broker.admin.list_topics(timeout=30).topics.get(self.name)
            partitions = metadata.partitions.values() if metadata else ()
            return sum(partition.leader >= 0 for partition in partitions)

        wait_until(lambda: count_leaders() == count, f"{count} partitions", interval_seconds=0.02)
        self.partition_count = count

    def send(
        self, events, partition=None, producer=None, key=None, time=0, headers=None, **settings
    ):
        """Send to `partition`, or round-robin. `time` is seconds, or a function of the event.

        `headers` has the (name, value) pairs of each event.
        """
        producer = producer or self.broker.create_producer(**settings)
        for index, event in enumerate(events):
            value = event if event is None or isinstance(event, bytes) else json.dumps(event)
            destination = index % self.partition_count if partition is None else partition
            timestamp_ms = int(1000 * (time(event) if callable(time) else time))
            pairs = headers[index] if headers else []
            producer.produce(
                self.name, value, key, destination, timestamp=timestamp_ms, headers=pairs
            )
            if index % 50_000 == 49_999:
                producer.flush()
        assert producer.flush(60) == 0

    def send_transaction(self, events, commit=True, **options):
        producer = self.broker.create_producer(**{"transactional.id": uuid.uuid4().hex})
        producer.init_transactions()
        producer.begin_transaction()
        self.send(events, producer=producer, **options)
        if commit:
            producer.commit_transaction()
        else:
            producer.abort_transaction()

    def read_events(self):
        """Return the JSON value of every record."""
        settings = {"group.id": "reference", "enable.partition.eof": True}
        consumer = Consumer(self.broker.client_settings | settings)
        indexes = range(self.partition_count)
        consumer.assign([TopicPartition(self.name, index, OFFSET_BEGINNING) for index in indexes])
        events, finished_partitions = [], set()
        while len(finished_partitions) < self.partition_count:
            for message in consumer.consume(10_000, 1.0):
                if not message.error():
                    events.append(json.loads(message.value()))
                elif message.error().code() == KafkaError._PARTITION_EOF:
                    finished_partitions.add(message.partition())
        consumer.close()
        return events

    def delete_records_before(self, offset, partition=0):
        """Advance the log start offset, as retention does."""
        futures = self.broker.admin.delete_records([TopicPartition(self.name, partition, offset)])
        for future in futures.values():
            future.result()

    def set_partition_count(self, count):
        self.broker.admin.create_partitions([NewPartitions(self.name, count)])[self.name].result()
        self.wait_for_partitions(count)

    def recreate(self):
        partition_count = self.partition_count
        self.broker.admin.delete_topics([self.name])[self.name].result()
        self.wait_for_partitions(0)
        self.partition_count = self.broker.create_topic(partition_count, self.name).partition_count
