"""The cost for each byte of irregular files and events, relative to the same orders when clean."""

import base64
import json
import random
import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from itertools import batched
from typing import NamedTuple

from kafka.record.default_records import DefaultRecordBatchBuilder

from scripts.benchmarks.harness import print_header, print_row
from streamnb.features import time_columns
from streamnb.files.input_file import InputFile
from streamnb.progress import ignore_progress
from streamnb.spec.sources import Source
from streamnb.state.shard import Shard
from streamnb_kafka.config import build_config
from streamnb_kafka.connectors.record_batches import iter_batch_headers, read_batches
from streamnb_kafka.context import AppContext
from streamnb_kafka.operations.file_ingest import ingest_file
from streamnb_kafka.replay.source_files import open_event_file

ORDER_COUNT, ROUND_COUNT = 100_000, 5
MODEL = {"target": "category", "traits": ["age", "city"], "timezone": "Europe/Berlin"}
ISO_FORMAT = "%Y-%m-%dT%H:%M:%SZ"


class Order(NamedTuple):
    key: int
    time: datetime
    traits: dict
    categories: list

    def list_items(self, name="category", **fields):
        return [{name: category, "quantity": 1, **fields} for category in self.categories]


class Input(NamedTuple):
    encode: Callable  # from orders to the text of a file, or to (value, headers) records
    events: dict


def generate_orders(count):
    rng, start = random.Random(0), datetime(2026, 1, 1, tzinfo=UTC)
    return [
        Order(
            index + 1,
            start + timedelta(365) * index / count,
            {"age": f"age {rng.randrange(8)}", "city": f"city {rng.randrange(50)}"},
            [f"category {rng.randrange(300)}" for _ in range(rng.randint(1, 4))],
        )
        for index in range(count)
    ]


def create_csv(time_format=ISO_FORMAT, edit_cells=lambda cells, order, line: {}, **events):
    def encode(orders):
        lines = []
        for order in orders:
            texts = dict(
                zip(("date", "clock"), order.time.strftime(time_format).split("|"), strict=False)
            )
            for line, category in enumerate(order.categories):
                cells = {"order": order.key, "status": "paid", "quantity": 1, "title": "Kite"}
                cells |= texts | order.traits | {"category": category}
                cells |= edit_cells(cells, order, line)
                lines.append(",".join(map(str, cells.values())))
        return "\n".join([",".join(cells), *lines])

    settings = {"order": "order", "time": "date", "weight": "quantity"}
    return Input(encode, settings | {"type": "status", "types": {"paid": 1}} | events)


def create_json(build_event, group_events=list, separator="\n", **events):
    def encode(orders):
        return separator.join(map(json.dumps, group_events(map(build_event, orders))))

    return Input(encode, events)


def create_groups(key, size):
    return lambda events: [{key: group} for group in batched(events, size, strict=False)]


def build_order(order):
    return {"id": order.key, **order.traits, "items": order.list_items()}


def build_segment_event(order):
    event = {"event": "Order Completed", "messageId": f"message-{order.key}"}
    properties = {"order_id": order.key, "products": order.list_items(), **order.traits}
    return event | {"timestamp": order.time.strftime(ISO_FORMAT), "properties": properties}


def build_ga4_event(order, has_pairs=False):
    event = {"event_name": "purchase", "event_timestamp": int(order.time.timestamp() * 1e6)}
    event |= {
        "ecommerce": {"transaction_id": order.key},
        "items": order.list_items("item_category"),
    }
    if not has_pairs:
        return event | order.traits
    parameters = {f"parameter_{index}": "value" for index in range(12)}
    empty_value = dict.fromkeys(["string_value", "int_value", "float_value", "double_value"])
    return event | {
        name: [{"key": k, "value": empty_value | {"string_value": v}} for k, v in values.items()]
        for name, values in (("event_params", parameters), ("user_properties", order.traits))
    }


def build_shopify_event(order, is_mixed=False):
    event = {"id": order.key, "created_at": order.time.strftime(ISO_FORMAT)}
    if is_mixed and order.key % 10 == 0:
        items = [{"quantity": 1, "line_item": item} for item in order.list_items()]
        return event | {"order_id": order.key - 1, "refund_line_items": items, "transactions": []}
    if is_mixed and order.key % 10 == 1:
        return event | {"order_id": order.key, "status": "open", "line_items": order.list_items()}
    return event | {"test": False, "line_items": order.list_items(), **order.traits}


def build_change(order, encode_row=dict):
    source = {"ts_ms": int(order.time.timestamp() * 1e3), "table": "orders"}
    return {"before": None, "after": encode_row(build_order(order)), "op": "c", "source": source}


def encode_document(row):
    return json.dumps(row | {"_id": {"$oid": f"{row['id']:024x}"}})


def build_connect_event(order, type_name=None):
    fields = [{"field": name, "type": "string"} for name in ("age", "city", "items")]
    fields.append({"field": "day", "type": "int32", "name": type_name})
    day = int(order.time.timestamp()) // (86_400 if type_name else 1)
    return {"schema": {"fields": fields}, "payload": build_order(order) | {"day": day}}


def create_cloudevents(mode):
    def encode(orders):
        for order in orders:
            data, text = build_order(order), json.dumps(build_order(order)).encode()
            attributes = {"specversion": "1.0", "id": f"event-{order.key}", "source": "/shop"}
            attributes |= {"type": "order.placed", "time": order.time.strftime(ISO_FORMAT)}
            if mode == "binary":
                yield text, [(f"ce_{key}", value.encode()) for key, value in attributes.items()]
            else:
                data = base64.b64encode(text).decode() if mode == "data_base64" else data
                yield json.dumps(attributes | {mode: data}).encode(), []

    return Input(encode, {"preset": "cloudevents", "lines": "items"})


def edit_some_orders(**cells):
    return lambda _, order, line: cells if order.key % 10 == 0 else {}


TIME_FORMATS = {
    "JavaScript times": "%a %b %d %Y %H:%M:%S GMT+0100 (Central European Standard Time)",
    "Java times": "%a %b %d %H:%M:%S CET %Y",
    "Go times": "%Y-%m-%d %H:%M:%S.%f +0100 CET m=+%S.%f",
    "US times, order inferred": "%m/%d/%Y %I:%M:%S %p",
    "compact times": "%Y%m%d%H%M%S",
}
CSV_INPUTS = {
    **{name: create_csv(time_format) for name, time_format in TIME_FORMATS.items()},
    "date and time columns": create_csv("%Y-%m-%d|%H:%M:%S", time="date + clock"),
    "null markers": create_csv(edit_cells=edit_some_orders(age="NULL", city="\\N")),
    "stray quotes": create_csv(edit_cells=edit_some_orders(title='"Best of')),
    "first-row fields": create_csv(
        edit_cells=lambda _, order, line: {"status": ""} if line else {}
    ),
}
CLEAN_JSON = create_json(build_order, lines="items")
SEGMENT, CLOUDEVENTS = (
    create_json(build_segment_event, preset="segment"),
    create_cloudevents("data"),
)
DEBEZIUM_SETTINGS = {"preset": "debezium", "lines": "items"}
CONNECT_SETTINGS = {"preset": "connect", "lines": "items", "time": "day"}
# By name: the clean input and the irregular one.
CASES = {
    **{name: (create_csv(), irregular) for name, irregular in CSV_INPUTS.items()},
    "accounting negatives": tuple(
        create_csv(edit_cells=edit_some_orders(quantity=text)) for text in ("-1", "(1)")
    ),
    "concatenated pages": (
        CLEAN_JSON,
        create_json(build_order, create_groups("orders", 250), "", lines="items"),
    ),
    "filters": (CLEAN_JSON, create_json(build_order, lines="items", exclude={"age": "age 1"})),
    "Segment batches": (
        SEGMENT,
        create_json(build_segment_event, create_groups("batch", 20), preset="segment"),
    ),
    "GA4 key-value arrays": (
        create_json(build_ga4_event, preset="ga4"),
        create_json(lambda order: build_ga4_event(order, True), preset="ga4"),
    ),
    "Shopify refunds and fulfillments": (
        create_json(build_shopify_event, preset="shopify"),
        create_json(lambda order: build_shopify_event(order, True), preset="shopify"),
    ),
    "MongoDB documents": (
        create_json(build_change, **DEBEZIUM_SETTINGS),
        create_json(lambda order: build_change(order, encode_document), **DEBEZIUM_SETTINGS),
    ),
    "Connect dates": (
        create_json(build_connect_event, **CONNECT_SETTINGS),
        create_json(lambda o: build_connect_event(o, "io.debezium.time.Date"), **CONNECT_SETTINGS),
    ),
    "CloudEvents in headers": (CLOUDEVENTS, create_cloudevents("binary")),
    "CloudEvents in base64": (CLOUDEVENTS, create_cloudevents("data_base64")),
}


def run_benchmark(harness):
    orders = generate_orders(harness.apply_scale(ORDER_COUNT))
    print_header("input | clean, MB per CPU second | irregular | cost for each byte")
    for name in filter(harness.is_selected, CASES):
        workloads = [prepare_workload(harness, source, orders) for source in CASES[name]]
        rounds = [[measure() for measure in workloads] for _ in range(ROUND_COUNT)]
        clean_rate, rate = map(max, zip(*rounds, strict=True))
        print_row(name, clean_rate / 1e6, rate / 1e6, f"{clean_rate / rate:.2f}x")


def prepare_workload(harness, source, orders):
    """Return a function that reads and counts the input, and returns the bytes per CPU second."""
    directory, content = harness.create_project(MODEL), source.encode(orders)
    context = AppContext(build_config({"model": MODEL, "events": source.events}, directory))
    path, is_file = directory / "input", isinstance(content, str)
    path.write_bytes(content.encode() if is_file else encode_record_batches(content))

    def measure_rate():
        for cached in (time_columns._parse_template, time_columns._parse_day):
            cached.cache_clear()  # as in a new process
        started_at, config = time.process_time(), context.build_history_config()
        pipeline = context.create_pipeline(context.build_configured_spec())
        if is_file:
            file, config = open_event_file(pipeline.parsers, InputFile(path), config)
        source = Source("file" if is_file else "partition", "input", "", parser_config=config)
        pipeline = pipeline._replace(spec=pipeline.spec.put_sources({"input": source}))
        tallies = pipeline.model.put_shard(Shard(pipeline.model.schema, "input")).tallies
        if is_file:
            list(ingest_file(pipeline, file, "input", False, ignore_progress))
        else:
            data = path.read_bytes()
            for records in read_batches(data, iter_batch_headers(data), 0):
                pipeline.ingest("input", records)
        assert tallies.orders > 0.75 * len(orders), tallies
        assert not tallies.refused, tallies
        return path.stat().st_size / (time.process_time() - started_at)

    return measure_rate


def encode_record_batches(records):
    batches = []
    for index, group in enumerate(batched(records, 500, strict=False)):
        builder = DefaultRecordBatchBuilder(2, 0, False, -1, -1, -1, 2**24)
        for offset, (value, headers) in enumerate(group):
            builder.append(offset, 0, None, value, headers)
        batches.append((500 * index).to_bytes(8) + builder.build()[8:])  # with its base offset
    return b"".join(batches)
