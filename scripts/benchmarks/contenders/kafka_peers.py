"""Peers that count a topic's lines with confluent-kafka."""

import gc
import json
from collections import Counter
from datetime import datetime
from operator import attrgetter

import msgspec
import numpy as np
from confluent_kafka import OFFSET_BEGINNING, Consumer, Message, TopicPartition
from confluent_kafka.serialization import MessageField, SerializationContext
lazy from confluent_kafka.schema_registry import SchemaRegistryClient
lazy from confluent_kafka.schema_registry.avro import AvroDeserializer
lazy from confluent_kafka.schema_registry.protobuf import ProtobufDeserializer
lazy from river.naive_bayes import CategoricalNB

from scripts.benchmarks.contenders.measurement import Timer, hash_counts, run_contender
lazy from scripts.benchmarks.formats import compile_protobuf_class

MAX_VALUES, MAX_CATEGORIES = 4_096, 512
# librdkafka's fastest settings: no commits, no checksums and a large prefetch queue.
CONSUMER_SETTINGS = {
    "group.id": "peer",
    "enable.auto.commit": False,
    "enable.auto.offset.store": False,
    "fetch.queue.backoff.ms": 10,
    "fetch.wait.max.ms": 50,
    "queued.min.messages": 20_000,
}


def measure_consumer(config, event_count, process_batch):
    """Call `process_batch` with lists of record values, and return the resource usage."""
    (topic,), remaining_count = config["kafka"]["topics"], int(event_count)
    settings = CONSUMER_SETTINGS | {"bootstrap.servers": config["kafka"]["bootstrap_servers"]}
    gc.disable()
    timer = Timer()
    consumer = Consumer(settings)
    partitions = consumer.list_topics(topic).topics[topic].partitions
    consumer.assign([TopicPartition(topic, index, OFFSET_BEGINNING) for index in partitions])
    while remaining_count:
        if messages := consumer.consume(min(remaining_count, 2_000), 1.0):
            remaining_count -= len(messages)
            process_batch(list(map(Message.value, messages)))
    consumer.close()
    return timer.read_usage()


class Vocabulary(dict):
    def __missing__(self, value):
        self[value] = code = len(self)
        return code

    def encode_values(self, values):
        return np.fromiter(map(self.__getitem__, values), np.intp)


class DenseCounts:
    """One dense NumPy table per trait, updated a batch at a time."""

    def __init__(self, traits):
        self._categories = Vocabulary()
        self._values = {trait: Vocabulary() for trait in traits}
        self._tables = {trait: np.zeros(MAX_VALUES * MAX_CATEGORIES) for trait in traits}

    def add_batch(self, columns, categories, line_counts=None, weights=1.0):
        """`columns` has a value per event and trait. `categories` and `weights` are per line."""
        category_codes = self._categories.encode_values(categories)
        for (trait, table), column in zip(self._tables.items(), columns, strict=True):
            offsets = self._values[trait].encode_values(column) * MAX_CATEGORIES
            if line_counts is not None:
                offsets = offsets.repeat(line_counts)
            np.add.at(table, offsets + category_codes, weights)

    def compute_digest(self):
        return hash_counts(
            (trait, value, category, self._tables[trait][row * MAX_CATEGORIES + column])
            for trait, values in self._values.items()
            for value, row in values.items()
            for category, column in self._categories.items()
        )


def count_with_msgspec(config, event_count):
    """The tuned peer."""
    traits, has_baskets = config["model"]["traits"], "events" in config
    item_type = msgspec.defstruct("Item", [("category", str)], gc=False)
    fields = [(trait, str | int | None) for trait in traits]
    fields.append(("items", list[item_type]) if has_baskets else ("category", str))
    decoder = msgspec.json.Decoder(msgspec.defstruct("Event", fields, gc=False))
    counts, getters = DenseCounts(traits), list(map(attrgetter, traits))

    def process_batch(values):
        events = decoder.decode_lines(b"\n".join(values))
        columns = [map(getter, events) for getter in getters]
        if has_baskets:
            categories = [line.category for event in events for line in event.items]
            counts.add_batch(columns, categories, [len(event.items) for event in events])
        else:
            counts.add_batch(columns, map(attrgetter("category"), events))

    usage = measure_consumer(config, event_count, process_batch)
    return usage | {"digest": counts.compute_digest()}


def count_with_river(config, event_count):
    traits, model = config["model"]["traits"], CategoricalNB()

    def process_batch(values):
        for event in map(json.loads, values):
            features = {trait: event[trait] for trait in traits if event[trait] is not None}
            for line in event.get("items") or [event]:
                model.learn_one(features, line["category"])

    usage = measure_consumer(config, event_count, process_batch)
    digest = hash_counts(
        (trait, value, category, count)
        for trait, counts_by_value in model.feature_counts.items()
        for value, counts in counts_by_value.items()
        for category, count in counts.items()
    )
    return usage | {"digest": digest}


def count_segment_events(config, event_count):
    """Handle ids, refunds and timestamps. Like confluent-kafka's deserializer, it uses `json`."""
    traits, signs = config["model"]["traits"], {"Order Completed": 1.0, "Order Refunded": -1.0}
    counts, seen_keys, counts_by_day = DenseCounts(traits), set(), Counter()

    def process_batch(values):
        orders, weights = [], []
        for event in map(json.loads, values):
            sign = signs.get(event.get("event"))
            if sign and (key := (event["messageId"], sign)) not in seen_keys:
                seen_keys.add(key)
                counts_by_day[datetime.fromisoformat(event["timestamp"]).date()] += 1
                orders.append(event["properties"])
                weights += [sign] * len(event["properties"]["products"])
        columns = [[order.get(trait) for order in orders] for trait in traits]
        categories = [line["category"] for order in orders for line in order["products"]]
        counts.add_batch(columns, categories, [len(order["products"]) for order in orders], weights)

    usage = measure_consumer(config, event_count, process_batch)
    return usage | {"digest": counts.compute_digest()}


def count_registry_events(config, event_count):
    traits = config["model"]["traits"]
    client = SchemaRegistryClient({"url": config["registry"]["url"]})
    if config["events"]["format"] == "avro":
        deserialize, get_field = AvroDeserializer(client), dict.get
    else:
        deserialize = ProtobufDeserializer(compile_protobuf_class(), schema_registry_client=client)
        get_field = getattr
    context = SerializationContext(config["kafka"]["topics"][0], MessageField.VALUE)
    counts = DenseCounts(traits)

    def process_batch(values):
        events = [deserialize(value, context) for value in values]
        columns = [[get_field(event, trait) for event in events] for trait in traits]
        counts.add_batch(columns, [get_field(event, "category") for event in events])

    usage = measure_consumer(config, event_count, process_batch)
    return usage | {"digest": counts.compute_digest()}


if __name__ == "__main__":
    run_contender(globals())
