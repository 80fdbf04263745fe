"""Segment, Avro and Protobuf events, against confluent-kafka and its deserializers."""

import json
from datetime import UTC, datetime
from functools import cache
from itertools import cycle, islice

from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from msgspec.json import encode

from scripts.benchmarks.harness import print_header, print_row
from scripts.benchmarks.processes import compare_contenders
from scripts.benchmarks.streams import (
    WIDE_TRAITS,
    create_model_settings,
    load_basket_stream,
    load_wide_stream,
)
from tests.registry_server import RegistryServer, compile_proto

INTEGER_FIELDS = ("store_id", "household_id", "hour", "basket_id", "product_id", "quantity")
AVRO_TYPES = (
    dict.fromkeys([*WIDE_TRAITS, "category"], "string")
    | dict.fromkeys(INTEGER_FIELDS, "long")
    | {"sales_value": "double"}
)


@cache
def compile_protobuf_class():
    fields = "".join(
        f"{avro_type.replace('long', 'int64')} {name} = {number};"
        for number, (name, avro_type) in enumerate(AVRO_TYPES.items(), 1)
    )
    return compile_proto("bench_line", f"message Line {{ {fields} }}").Line


def generate_segment_records(order_count):
    """Of the orders, 1% are sent twice, 2% are refunded and 10% are followed by a page view."""
    for index, basket in enumerate(islice(cycle(load_basket_stream().events), order_count)):
        properties = {name: value for name, value in basket.items() if name != "items"}
        order = {
            "type": "track",
            "event": "Order Completed",
            "messageId": f"m-{index}",
            "timestamp": datetime.fromtimestamp(1.7e9 + index, UTC).isoformat(),
            "properties": properties | {"products": basket["items"]},
        }
        refund = order | {"event": "Order Refunded"}
        page_view = order | {"event": "Page Viewed", "properties": {"path": "/"}}
        for period, event in ((1, order), (100, order), (50, refund), (10, page_view)):
            if index % period == 0:
                yield str(basket["household_id"]), encode(event)


def generate_registry_records(event_format, registry_url, count):
    client = SchemaRegistryClient({"url": registry_url})
    context = SerializationContext(event_format, MessageField.VALUE)
    if event_format == "avro":
        fields = [
            {"name": name, "type": ["null", "string"] if avro_type == "string" else avro_type}
            for name, avro_type in AVRO_TYPES.items()
        ]
        schema = json.dumps({"type": "record", "name": "Line", "fields": fields})
        message_class, serialize = dict, AvroSerializer(client, schema)
    else:
        message_class = compile_protobuf_class()
        serialize = ProtobufSerializer(message_class, client)
    records = (
        (str(event["household_id"]), serialize(message_class(**event), context))
        for event in load_wide_stream().events[:50_000]
    )
    return islice(cycle(records), count)


def run_benchmark(harness):
    print_header("stream | events | streamnb, per CPU second | peer | ratio")
    with RegistryServer() as registry:
        for name in filter(harness.is_selected, ("segment", "avro", "protobuf")):
            if name == "segment":
                records = list(generate_segment_records(harness.apply_scale(400_000)))
                peer, tables = "count_segment_events", {"events": {"preset": name}}
            else:
                count = harness.apply_scale(1_000_000)
                records = list(generate_registry_records(name, registry.url, count))
                peer = "count_registry_events"
                tables = {"events": {"format": name}, "registry": {"url": registry.url}}
            contenders = ["product.consume_and_hash", f"kafka_peers.{peer}"]
            with harness.create_topic(records) as topic:
                model = create_model_settings(WIDE_TRAITS)
                directory = harness.create_project(model, topic, **tables)
                results = compare_contenders(contenders, directory, len(records))
            rate, peer_rate = (len(records) / result["cpu_seconds"] for result in results)
            print_row(name, len(records), rate, peer_rate, f"{rate / peer_rate:.1f}x")
