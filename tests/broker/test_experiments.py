"""Experiments with a real broker."""

import random
import time
import uuid
from contextlib import closing

from scripts.servers import Kafka, wait_until
from streamnb_kafka.config import load_config
from streamnb_kafka.connectors.decision_topic import TopicSink
from streamnb_kafka.connectors.kafka_clients import KafkaClientFactory
from tests.experiment_join import Order, assert_report_equals_join
from tests.kafka_support import Broker, Topic

CATEGORIES = ["toys", "books", "games", "kites"]


def configure(cli, topic, decision_topic, **decisions):
    return cli.configure(
        model={"target": "category", "traits": ["customer"], "customer": "customer"},
        events={
            "order": "order",
            "lines": "items",
            "type": "kind",
            "types": {"purchase": 1, "refund": -1},
            "revenue": "total",
        },
        kafka=topic.settings,
        snapshots={"every": "1s"},
        boxes={
            "home": {
                "promotions": cli.write_file("offers.csv", "\n".join(["category", *CATEGORIES])),
                "explore": 0.2,
            }
        },
        experiment={"name": "spring", "arms": {"basket": 0.5, "popularity": 0.25, "none": 0.25}},
        decisions={"topic": decision_topic, **decisions},
    )


class Storefront:
    """Asks any server for each decision, and remembers the responses and the final orders."""

    def __init__(self, topic):
        self._topic, self._rng = topic, random.Random(0)
        self._producer, self.decisions, self.orders = topic.broker.create_producer(), [], []

    def simulate_visits(self, servers, count):
        for _ in range(count):
            number = self._rng.randrange(120)
            visitor, customer = f"cookie-{number}", f"c{number // 2}" if number % 3 else None
            body = {"box": "home", "visitor": visitor, "traits": {"customer": customer}}
            decision = self._rng.choice(servers).request("POST", "/v1/decide", json=body).json()
            time.sleep(0.002)  # the logs have millisecond timestamps
            self.decisions.append(
                decision | {"time": time.time(), "visitor": visitor, "customer": customer}
            )
            if self._rng.random() < 0.5:
                self._send_order(None if customer else visitor, customer)

    def _send_order(self, visitor, customer):
        rng, key = self._rng, uuid.uuid4().hex
        categories, total = rng.sample(CATEGORIES, 2), rng.randrange(20, 90)
        items = [{"category": name} for name in categories]
        event = {"order": key, "kind": "purchase", "items": items, "total": total}
        events = [event | {"visitor": visitor, "customer": customer}] * rng.choice([1, 1, 2])
        if refunded_count := rng.choice([0, 0, 1, 2]):
            events.append(event | {"kind": "refund", "items": items[:refunded_count], "total": 10})
        if refunded_count < 2:
            remaining = categories[refunded_count:], total - 10 * refunded_count
            self.orders.append(Order(time.time(), *remaining, visitor, customer))
        partition = rng.randrange(self._topic.partition_count)
        self._topic.send(events, partition, self._producer, key, time.time())
        time.sleep(0.002)


def test_two_servers_and_a_worker_run_an_experiment_through_a_restart(cli, broker):
    topic, log = broker.create_topic(3), Topic(broker, f"decisions-{uuid.uuid4().hex}")
    configure(cli, topic, log.name)
    assert f"{log.name} will be created" in cli.run_successfully("check").out
    worker, storefront = cli.start("consume"), Storefront(topic)
    servers = [cli.serve(ready=False) for _ in range(2)]
    storefront.simulate_visits(servers, 250)
    wait_until(lambda: all("scores" in server.score() for server in servers), "the model")
    servers[0].stop()
    worker.kill()
    storefront.simulate_visits(servers[1:], 50)
    worker, servers[0] = cli.start("consume"), cli.serve()
    storefront.simulate_visits(servers, 250)
    for server in servers:
        server.stop()

    report, decisions = cli.run_json("experiment", "report"), storefront.decisions
    assert_report_equals_join(report, decisions, storefront.orders)
    early_count = sum("by value alone" in " ".join(item["notes"]) for item in decisions)
    warning = (
        f"{early_count} decisions were made by value alone, because their server had no model."
    )
    assert (report["warnings"], report["dropped_decisions"]) == ([warning] * bool(early_count), 0)
    assert len({(item["visitor"], item["arm"]) for item in decisions}) == len(
        {item["visitor"] for item in decisions}
    )
    assert any(item["probability"] for item in decisions)
    log.wait_for_partitions(1)
    fields = ("decision_id", "arm", "visitor", "category", "probability", "propensity")
    logged, returned = (
        sorted([item[name] for name in fields] for item in items)
        for items in (log.read_events(), decisions)
    )
    assert logged == returned
    log.delete_records_before(10)
    assert "deleted 10 records" in cli.run_json("experiment", "report")["warnings"][-1]


def test_decisions_continue_through_an_outage_and_the_report_shows_the_drops(cli):
    with Kafka() as kafka:
        topic = Broker(kafka.servers).create_topic()
        topic.send([{"kind": "purchase", "items": [{"category": "toys"}]}])
        server = configure(cli, topic, "decisions", buffer_mib=0.02).serve("run")
        server.wait_for_lines(1)

        def request_decisions(visitors):
            for visitor in visitors:
                body = {"box": "home", "visitor": visitor}
                decision = server.request("POST", "/v1/decide", json=body).json()
                assert (decision["category"] is None) == (decision["arm"] == "none")

        def is_buffer_empty():
            return b"streamnb_buffered_decisions 0.0" in server.request("GET", "/metrics").data

        request_decisions(range(10))
        wait_until(is_buffer_empty, "the first decisions")
        kafka.kill(0)
        request_decisions(range(10, 300))
        wait_until(lambda: "log is not being written" in server.process.log(), "the warning")
        kafka.start(0)
        wait_until(is_buffer_empty, "the buffered decisions")
        report = cli.run_json("experiment", "report")
        server.stop()
    visitor_count = sum(arm["visitors"] for arm in report["arms"].values())
    assert 60 < visitor_count == 300 - report["dropped_decisions"] < 120
    assert sum(arm["decisions"] for arm in report["arms"].values()) == visitor_count


def test_another_client_reads_each_record_of_several_batches(cli, topic):
    config = load_config(configure(cli, topic, "unused").directory / "streamnb.toml")
    texts = [f"{number} " * (number % 97 if number % 1_000 else 30_000) for number in range(5_000)]
    with closing(TopicSink(KafkaClientFactory(config), topic.name)) as sink:
        for part in (texts[:1], texts[1:]):
            sink.write_records([f'"{text}"'.encode() for text in part])
    assert topic.read_events() == texts
