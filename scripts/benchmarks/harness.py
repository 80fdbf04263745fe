"""The broker, topics, project directories and table output that all parts share."""

import tempfile
import time
import uuid
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path

from confluent_kafka import Producer
from confluent_kafka.admin import AdminClient, NewTopic

from scripts.benchmarks.processes import Interpreter
from scripts.servers import Kafka
from tests.support import write_config

SKIPPED = "skipped"
PRODUCER_SETTINGS = {
    "linger.ms": 50,
    "batch.size": 2**17,
    "enable.idempotence": True,
    "log_level": 3,
}


class Harness(ExitStack):
    def __init__(self, options):
        super().__init__()
        self.options, self.skipped_results = options, []
        directory = self.enter_context(tempfile.TemporaryDirectory(prefix="streamnb-bench-"))
        self.directory = Path(directory)

    def apply_scale(self, full_size):
        return max(int(full_size * self.options.scale), 1)

    def is_selected(self, case_name):
        return self.options.only in case_name

    def find_wabbit_interpreter(self, result_name):
        """Return Vowpal Wabbit's interpreter, or None after recording `result_name` as skipped."""
        if self.options.wabbit_python:
            return Interpreter(self.options.wabbit_python)
        self.skipped_results.append(result_name)
        return None

    @cached_property
    def bootstrap_servers(self):
        if self.options.bootstrap_servers:
            return self.options.bootstrap_servers
        return self.enter_context(Kafka(properties={"log.segment.delete.delay.ms": 1000})).servers

    @contextmanager
    def create_topic(self, records, partition_count=6, producer_settings=None):
        """Yield the name of a temporary topic that contains the (key, value) `records`."""
        admin = AdminClient({"bootstrap.servers": self.bootstrap_servers})
        topic = f"bench-{uuid.uuid4().hex}"
        admin.create_topics([NewTopic(topic, partition_count)])[topic].result()
        try:
            time.sleep(0.5 + partition_count / 100)  # for leader election
            self.produce_records(topic, records, producer_settings)
            yield topic
        finally:
            admin.delete_topics([topic])[topic].result()

    def produce_records(self, topic, records, producer_settings=None):
        producer = create_producer(self.bootstrap_servers, producer_settings)
        for record_count, (key, value) in enumerate(records, 1):
            producer.produce(topic, value, key)
            if record_count % 50_000 == 0:
                producer.flush()
        assert producer.flush() == 0

    def create_project(self, model, topic=None, **tables):
        """Return a new directory that contains a streamnb.toml."""
        directory = self.directory / uuid.uuid4().hex
        directory.mkdir()
        if topic:
            tables["kafka"] = {"bootstrap_servers": self.bootstrap_servers, "topics": [topic]}
        write_config(directory, model=model, **tables)
        return directory


def create_producer(bootstrap_servers, settings=None):
    settings = PRODUCER_SETTINGS | (settings or {})
    return Producer({"bootstrap.servers": bootstrap_servers, **settings})


def measure_best_seconds(*workloads, round_count=3):
    """Call the workloads in turn for `round_count` rounds, and return their minimum wall times."""
    best_seconds = [float("inf")] * len(workloads)
    for _ in range(round_count):
        for index, workload in enumerate(workloads):
            started_at = time.perf_counter()
            workload()
            best_seconds[index] = min(best_seconds[index], time.perf_counter() - started_at)
    return best_seconds


def print_row(*cells):
    texts = (cell if isinstance(cell, str) else f"{cell:,.0f}" for cell in cells)
    print(f"| {' | '.join(texts)} |", flush=True)


def print_header(columns):
    """Start a Markdown table. `columns` has the column names, separated by " | "."""
    print(f"\n| {columns} |\n|{'---|' * len(columns.split(' | '))}", flush=True)
