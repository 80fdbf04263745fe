"""Injects faults into three workers on a three-node Kafka cluster and an S3 server."""

import argparse
import json
import random
import signal
import socket
import socketserver
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from confluent_kafka import KafkaException

from scripts.servers import S3, Kafka
from tests.kafka_support import Broker
from tests.lifecycles import OrderGenerator, count_order_lines, fold_actions
from tests.support import CliHarness

FAULT_WEIGHTS = {
    "kill -9": 38,
    "SIGSTOP": 30,
    "store outage": 22,
    "broker kill": 6,
    "added partition": 4,
}
TRAITS = ["age", "customer"]
SUSPEND_SECONDS = 4.5  # longer than the workers' session timeout


class ChaosResult(NamedTuple):
    action_counts: dict[str, int]
    line_count: int
    checkpointed_line_count: int  # before the final, fault-free worker
    fault_counts: dict[str, int]


class OutageProxy(socketserver.ThreadingTCPServer):
    """Forwards connections to a local port. Until `outage_end`, it drops them, even mid-request."""

    daemon_threads = True

    def __init__(self, upstream_port):
        super().__init__(("127.0.0.1", 0), None)
        self.upstream_port, self.outage_end = upstream_port, 0.0
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def finish_request(self, request, address):
        with socket.create_connection(("127.0.0.1", self.upstream_port)) as upstream:
            threading.Thread(target=self._copy_bytes, args=(request, upstream), daemon=True).start()
            self._copy_bytes(upstream, request)

    def _copy_bytes(self, source, destination):
        with suppress(OSError):
            while (data := source.recv(65_536)) and time.monotonic() > self.outage_end:
                destination.sendall(data)
        for connection in (source, destination):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


def produce_actions(topic, stop, actions):
    """Send order lifecycles, and append them to `actions`. An order keeps its partition."""
    rng, partitions, partition_count = random.Random(0), {}, 0

    def create_traits():
        return {"age": rng.choice(["young", "old"]), "customer": f"c{rng.randrange(500)}"}

    generator = OrderGenerator("segment", rng, create_traits)
    producer = topic.broker.create_producer(**{"topic.metadata.refresh.interval.ms": 1_000})
    while not stop.wait(0.05):
        if partition_count < topic.partition_count:
            with suppress(KafkaException):  # the producer rejects a partition that it has not seen
                metadata = producer.list_topics(topic.name, timeout=1)
                partition_count = len(metadata.topics[topic.name].partitions)
        for _ in range(20 * (partition_count > 0)):
            action = generator.create_action(seconds=5)
            partition = partitions.setdefault(action.order_id, rng.randrange(partition_count))
            producer.produce(topic.name, json.dumps(action.event), partition=partition)
            actions.append(action)
        producer.poll(0)
    assert producer.flush(120) == 0


def inject_fault(fault, rng, worker, kafka, proxy, topic):
    match fault:
        case "kill -9":
            worker.kill()
            worker.wait()
        case "SIGSTOP":
            worker.send_signal(signal.SIGSTOP)
            threading.Timer(SUSPEND_SECONDS, worker.send_signal, [signal.SIGCONT]).start()
        case "store outage":
            proxy.outage_end = time.monotonic() + rng.uniform(0.5, 2.5)
        case "broker kill":
            kafka.kill(node := rng.choice(kafka.nodes))
            time.sleep(2.5)
            kafka.start(node)
        case "added partition":
            topic.set_partition_count(topic.partition_count + 1)


def restart_if_exited(cli, worker):
    """Only a worker that starts during an outage may exit by itself. A running one must retry."""
    if worker.poll() is None:
        return worker
    log = worker.log()
    failed_at_startup = "Reading " not in log and "Traceback" not in log
    was_killed = worker.returncode == -signal.SIGKILL
    assert was_killed or failed_at_startup, f"A worker exited with {worker.returncode}:\n{log}"
    return cli.start("consume")


def run_chaos(fault_count, seed=0):
    """Inject faults, and assert that every count then equals that of each order's latest state."""
    rng, stop, actions = random.Random(seed), threading.Event(), []
    # Each kind of fault occurs once, and the rest are random.
    random_faults = rng.choices(list(FAULT_WEIGHTS), list(FAULT_WEIGHTS.values()), k=fault_count)
    faults = [*FAULT_WEIGHTS, *random_faults][:fault_count]
    with ExitStack() as stack:
        kafka, s3 = stack.enter_context(Kafka(nodes=3)), stack.enter_context(S3())
        proxy = stack.enter_context(OutageProxy(int(s3.endpoint.rpartition(":")[2])))
        topic = Broker(kafka.servers).create_topic(4)
        cli = CliHarness(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        stack.callback(cli.close)
        store_options = s3.options | {"endpoint": proxy.url}
        cli.configure(
            model={"target": "category", "traits": TRAITS},
            events={"preset": "segment"},
            kafka=topic.settings,
            snapshots={"url": f"s3://{s3.bucket}/shop", "every": "1s", "options": store_options},
        )
        cli.consume()
        producer_thread = threading.Thread(target=produce_actions, args=(topic, stop, actions))
        producer_thread.start()
        stack.callback(stop.set)
        workers = [cli.start("consume") for _ in range(3)]
        for index, fault in enumerate(faults):
            time.sleep(rng.uniform(0.5, 3) if index else 10)
            inject_fault(fault, rng, rng.choice(workers), kafka, proxy, topic)
            workers = [restart_if_exited(cli, worker) for worker in workers]
        time.sleep(SUSPEND_SECONDS)
        stop.set()
        producer_thread.join()
        checkpointed_line_count = cli.run_json("status")["observations"]
        for worker in workers:
            worker.kill()
        cli.consume()
        assert len(topic.read_events()) == len(actions)
        orders = fold_actions(actions).values()
        for traits in ([], *([trait] for trait in TRAITS)):
            assert cli.get_counts(*traits) == count_order_lines(orders, *traits)
        assert cli.run_json("snapshots", "verify")["not_checked"] == []
        return ChaosResult(
            dict(Counter(action.name for action in actions)),
            sum(count_order_lines(orders).values()),
            checkpointed_line_count,
            dict(Counter(faults)),
        )


def main():
    parser = argparse.ArgumentParser("scripts/chaos")
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    result = run_chaos(arguments.faults, arguments.seed)
    print(
        f"Every count is exact: {result.line_count:,} lines remain of {result.action_counts}."
        f" {result.checkpointed_line_count:,} lines were checkpointed under {result.fault_counts}."
    )


if __name__ == "__main__":
    main()
