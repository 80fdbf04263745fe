"""The presets, on events that have the fields of their makers' specifications."""

import base64
import json
import random
from collections import Counter

import pyarrow as pa
import pytest
from kafka.record.default_records import DefaultRecordBatchBuilder

from streamnb import Learner
from streamnb.errors import ConfigError, InputFileError, InvalidEventError
from streamnb.ingest.error_policy import ErrorPolicy
from streamnb.ingest.parser_cache import ParserCache
from streamnb.ingest.pipeline import IngestPipeline
from streamnb.parsing.plain_events import expand_event
from streamnb.settings import parse_event_settings, parse_model_settings
from streamnb.spec.model_spec import ModelSpec
from streamnb.spec.sources import ParserConfig, Source
from streamnb.state.model import Model
from streamnb.state.shard import Shard
from streamnb_kafka.connectors.record_batches import iter_batch_headers, read_batches

NOON = "2026-03-01T12:00:00Z"
NOON_MS = 1_772_366_400_000


def get_counts(learner, *traits):
    counts = learner.factor(*traits).counts()
    return {key if traits else key[0]: count for key, count in counts.items() if count > 1e-9}


def learn_records(records, traits=(), chunk_size=100, model_settings=None, **events):
    """Ingest events or (key, event, headers) as Kafka records. Return a learner and rejections."""
    builder = DefaultRecordBatchBuilder(2, 0, False, -1, -1, -1, 2**24)
    for offset, record in enumerate(records):
        key, event, headers = record if isinstance(record, tuple) else (None, record, {})
        builder.append(offset, NOON_MS, key, json.dumps(event).encode(), list(headers.items()))
    data = bytes(builder.build())
    settings = parse_model_settings(
        {"target": "category", "traits": traits} | (model_settings or {})
    )
    spec = ModelSpec(settings, ParserConfig(parse_event_settings(events)))
    spec, model = spec.put_sources({"log": Source("partition", "log", "log")}), Model(settings)
    model.put_shard(Shard(model.schema, "log"))
    parsers = ParserCache(model.schema, {}.__getitem__)
    pipeline, rejections = IngestPipeline(model, spec, parsers, ErrorPolicy(True)), []
    for batch in read_batches(data, iter_batch_headers(data), 0):
        for chunk in batch.split(chunk_size):
            rejections += [r for result in pipeline.ingest("log", chunk) for r in result.rejections]
    return Learner.from_model(spec, model, None, {}, None), rejections


def learn_each_way(events, traits=(), **settings):
    """Return a learner of the encoded events, after comparing it with two of the dicts."""
    learner, rejections = learn_records(events, traits, **settings)
    assert not rejections
    batched, single = (
        Learner("category", traits, **settings),
        Learner("category", traits, **settings),
    )
    batched.observe_many(events)
    for event in events:
        single.observe(event)
    for factor in ((), *((trait,) for trait in traits)):
        expected = get_counts(learner, *factor)
        assert get_counts(batched, *factor) == get_counts(single, *factor) == expected
    return learner


def create_shopify_line(category, quantity=1, **fields):
    return {"category": category, "quantity": quantity, **fields}


def create_shopify_order(order_id, *lines, hour=12, **fields):
    times = {"created_at": NOON, "updated_at": f"2026-03-01T{hour}:00:00Z", "cancelled_at": None}
    order = {"id": order_id, "test": False, "cancel_reason": None, "line_items": lines}
    return json.loads(json.dumps(order | times | fields))


def create_shopify_refund(order_id, *lines, hour=13, **fields):
    items = [{"quantity": quantity, "line_item": line} for quantity, line in lines]
    refund = {"id": 900 + hour, "order_id": order_id, "created_at": f"2026-03-01T{hour}:00:00Z"}
    return refund | {"refund_line_items": items, "transactions": []} | fields


TOYS, BOOKS = create_shopify_line("toys"), create_shopify_line("books", 3)
GAMES = create_shopify_line("games")
SHOPIFY_ORDER = create_shopify_order(1, TOYS, BOOKS)
TOYS_REFUND = create_shopify_refund(1, (1, TOYS))
AFTER_REFUND = create_shopify_order(1, TOYS | {"current_quantity": 0}, BOOKS, hour=13)
BOTH = {"toys": 1, "books": 1}


@pytest.mark.parametrize(
    ("later_events", "expected"),
    [
        ([TOYS_REFUND], {"books": 1}),
        ([TOYS_REFUND, TOYS_REFUND, AFTER_REFUND], {"books": 1}),
        ([AFTER_REFUND, TOYS_REFUND], {"books": 1}),
        ([create_shopify_refund(1, (2, BOOKS))] * 2, BOTH),
        ([create_shopify_refund(1, (q, BOOKS), hour=13 + q) for q in (1, 2)], {"toys": 1}),
        ([create_shopify_refund(1)], BOTH),  # of the shipping
        ([create_shopify_order(1, TOYS, BOOKS, hour=14, cancelled_at=NOON)], {}),
        ([create_shopify_order(1, TOYS, hour=14, cancel_reason="staff"), TOYS_REFUND], {}),
        (
            [
                create_shopify_refund(1, (1, GAMES)),
                create_shopify_order(1, hour=14, cancelled_at=NOON),
            ],
            {},
        ),
        ([create_shopify_order(2, TOYS, test=True)], BOTH),
        ([create_shopify_refund(2, (1, TOYS), transactions=[{"test": True}])], BOTH),
        ([{"id": 5, "order_id": 1, "status": "success", "line_items": [TOYS]}], BOTH),
        ([{"id": "c1", "token": "c1", "line_items": [TOYS | {"line_price": "9.50"}]}], BOTH),
        ([{"token": "t", "abandoned_checkout_url": "https://a", "line_items": [TOYS]}], BOTH),
        ([{"order_edit": {"id": 3, "order_id": 1, "line_items": {"additions": []}}}], BOTH),
    ],
)
def test_shopify_webhooks_leave_the_lines_that_the_customer_kept(later_events, expected):
    other = create_shopify_order(9, GAMES)
    learner = learn_each_way([other, SHOPIFY_ORDER, *later_events], preset="shopify")
    assert get_counts(learner) == expected | {"games": 1}


@pytest.mark.parametrize("settings", [{}, {"weight": "quantity"}])
def test_shuffled_shopify_webhooks_leave_each_order_in_its_last_state(settings):
    rng, events, expected = random.Random(0), [], Counter()
    for key in range(1, 300):
        lines = [
            create_shopify_line(rng.choice("abc"), quantity, current_quantity=quantity)
            for quantity in rng.choices([1, 2, 3], k=rng.randint(1, 4))
        ]
        history = [create_shopify_order(key, *lines)]
        for hour, line in enumerate(rng.choices(lines, k=rng.randrange(4)), 13):
            if units := rng.randint(0, line["current_quantity"]):
                line["current_quantity"] -= units
                history.append(create_shopify_refund(key, (units, dict(line)), hour=hour))
                history.append(create_shopify_order(key, *lines, hour=hour))
        if rng.random() < 0.2:
            history.append(create_shopify_order(key, *lines, hour=20, cancel_reason="fraud"))
            lines = []
        history += rng.choices(history, k=2)
        events += [history[0], *rng.sample(history, len(history))]
        for line in lines:
            units = line["current_quantity"]
            expected[line["category"]] += units if settings else units > 0
    learner, _ = learn_records(events, preset="shopify", **settings)
    assert get_counts(learner) == expected


def test_a_shopify_refund_may_precede_its_order_and_subtracts_units_from_a_weight():
    events = [create_shopify_refund(1, (2, BOOKS)), SHOPIFY_ORDER]
    assert get_counts(learn_each_way(events, preset="shopify", weight="quantity")) == BOTH


@pytest.mark.parametrize("is_refund_first", [False, True])
@pytest.mark.parametrize(("quantities", "refunded", "expected"), [((1, 1), 1, 1), ((1, 3), 2, 2)])
def test_a_refund_that_an_update_reflects_reduces_no_other_line(
    quantities, refunded, expected, is_refund_first
):
    first, second = (create_shopify_line("toys", quantity) for quantity in quantities)
    reduced = second | {"current_quantity": second["quantity"] - refunded}
    events = [create_shopify_order(1, first, reduced, hour=13)]
    events.insert(not is_refund_first, create_shopify_refund(1, (refunded, second)))
    events = [create_shopify_order(1, first, second), *events]
    assert get_counts(learn_each_way(events, preset="shopify")) == {"toys": expected}
    assert get_counts(learn_each_way(events, preset="shopify", weight="quantity")) == {
        "toys": expected
    }


@pytest.mark.parametrize("convert", [list, pa.Table.from_pylist])
def test_a_shopify_export_omits_cancelled_and_refunded_orders(convert):
    rows = [("#1", "paid", ""), ("#2", "refunded", ""), ("#3", "paid", NOON), ("#4", "pending", "")]
    names, fields = ("Name", "Financial Status", "Cancelled at"), {"Created at": NOON}
    learner = Learner("category", preset="shopify_export")
    learner.observe_many(convert([dict(zip(names, r, strict=True)) | fields | TOYS for r in rows]))
    assert get_counts(learner) == {"toys": 2}


def test_shopify_webhooks_change_the_orders_of_an_export(cli):
    rows = ["#1,11,paid,toys", "#1,,,books", "#2,12,refunded,toys", "#3,13,paid,toys", "#3,,,toys"]
    rows += ["#4,6.2E+12,paid,food", "#5,6.2E+12,refunded,food"]
    text = "Name,Id,Financial Status,category,Created at\n" + "".join(f"{r},{NOON}\n" for r in rows)
    events = [
        create_shopify_order(11, TOYS, BOOKS, GAMES, hour=14),
        create_shopify_order(12, TOYS, hour=14, cancel_reason="customer"),
        create_shopify_refund(13, (1, TOYS)),
        create_shopify_order(13, TOYS, TOYS, hour=15, cancel_reason="customer"),
    ]
    cli.configure(
        model={"target": "category"},
        events={"preset": "shopify"},
        history={"preset": "shopify_export", "until": "2026-03-01T12:00:01Z"},
        file={"path": cli.write_file("events.jsonl", events)},
    )
    cli.run_successfully("learn", cli.write_file("export.csv", text))
    cli.consume()
    assert cli.get_counts() == {(name,): 1 for name in ("toys", "books", "games", "food")}


def test_a_flat_table_has_the_filters_of_the_user_and_not_those_of_a_preset():
    row = {"id": 1, "created_at": NOON, "status": "paid", "test": False, "category": "toys"}
    table = pa.Table.from_pylist([row, row | {"id": 2, "test": True}])
    for settings in ({}, {"preset": "shopify", "lines": ""}):
        learner = Learner("category", exclude={"test": True}, **settings)
        learner.observe_many(table)
        assert get_counts(learner) == {"toys": 1}


def test_a_flag_of_one_line_does_not_apply_to_the_lines_below_it():
    table = pa.table({"o": [1] * 4, "category": list("abcd"), "returned": ["", "yes", "", ""]})
    for split_index in range(1, 5):
        learner = Learner("category", order="o", exclude={"returned": "yes"})
        learner.observe_many(
            pa.Table.from_batches(
                [*table[:split_index].to_batches(), *table[split_index:].to_batches()]
            )
        )
        assert get_counts(learner) == dict.fromkeys("acd", 1)


def test_an_encoded_column_leaves_the_other_headers_normalized():
    learner = Learner("category", ["age"], encoded=["items"], lines="items")
    learner.observe_many(pa.table({"Age": ["old"], "items": ['[{"category": "toys"}]']}))
    assert get_counts(learner, "age") == {("old", "toys"): 1}


def test_a_key_value_array_may_be_inside_a_line():
    event = {"items": [{"properties": [{"name": "kind", "value": "toys"}]}]}
    settings = {"paths": {"category": "properties.kind"}, "key_values": ["properties"]}
    assert get_counts(learn_each_way([event], lines="items", **settings)) == {"toys": 1}


def test_compact_hours_are_recognized_in_a_table_and_need_a_format_in_events():
    rows = [{"category": "a", "at": number} for number in (2018100109, 2018123109)]
    for events, settings in ((pa.Table.from_pylist(rows), {}), (rows, {"time_format": "%Y%m%d%H"})):
        learner = Learner("category", time_traits=["hour"], time="at", **settings)
        learner.observe_many(events)
        assert get_counts(learner, "hour") == {("9", "a"): 2}
    with pytest.raises(InvalidEventError, match="does not match time_format"):
        learner.observe({"category": "a", "at": 1772366400})


def test_an_envelope_may_be_base64():
    data = base64.b64encode(json.dumps(SHOPIFY_ORDER).encode()).decode()
    settings = {"preset": "shopify", "envelope": "message.data", "encoded": ["message.data"]}
    assert get_counts(learn_each_way([{"message": {"data": data}}], **settings)) == BOTH


def create_segment_event(name, order_id, *categories, **fields):
    properties = {"order_id": order_id, "products": [{"category": c} for c in categories]}
    event = {"event": name, "messageId": f"{name}{order_id}", "timestamp": NOON}
    return event | {"properties": properties} | fields


@pytest.mark.parametrize("name", ["Completed Order", "order_completed", "OrderCompleted"])
def test_a_type_matches_in_any_case_and_with_any_word_separator(name):
    events = [create_segment_event(name, 1, "toys"), create_segment_event("Cart Viewed", 2, "toys")]
    assert get_counts(learn_each_way(events, preset="segment")) == {"toys": 1}


def test_segment_orders_are_updated_and_cancelled():
    events = [
        *(create_segment_event("Order Completed", order, "toys") for order in (1, 2, 3)),
        create_segment_event("Order Updated", 1, "books"),
        create_segment_event("Order Cancelled", 2),
        create_segment_event("Cancelled Order", 3, "toys"),
    ]
    assert get_counts(learn_each_way(events, preset="segment")) == {"books": 1}


def test_a_segment_cancellation_is_whole_and_an_update_needs_a_key_and_lines():
    events = [create_segment_event("Order Completed", key, "toys") for key in (1, 2, None)]
    events[0]["properties"]["products"][0]["quantity"] = 2
    events += [
        create_segment_event("Order Cancelled", 1, "toys"),
        create_segment_event("Order Updated", 2),
        create_segment_event("Order Updated", None, "toys", batch="17"),
    ]
    assert get_counts(learn_each_way(events, preset="segment")) == {"toys": 2}


def test_the_events_of_a_batch_inherit_the_fields_that_they_lack():
    own, other = {"context": {"traits": {"age": "young"}}}, {"context": {"ip": "a"}}
    batch = [
        create_segment_event("Order Completed", 1, "toys", **own),
        {"type": "identify"},
        create_segment_event("Order Completed", 2, "books", **other),
    ]
    record = {"batch": batch, "context": {"traits": {"age": "old"}}}
    events = [{"batch": []}, record, create_segment_event("Order Completed", 3, "toys", **own)]
    learner = learn_each_way(events, ["age"], preset="segment")
    assert get_counts(learner, "age") == {("young", "toys"): 2, ("old", "books"): 1}
    expanded = expand_event(record, parse_event_settings({"preset": "segment"}))
    assert [event["context"]["traits"]["age"] for event in expanded] == ["young", "old", "old"]


def test_one_invalid_event_rejects_its_batch_and_no_other_record():
    valid = create_segment_event("Order Completed", 1, "toys")
    invalid = create_segment_event("Order Completed", 2, "toys", timestamp="soon")
    later = {"batch": [create_segment_event("Order Completed", 3, "books")]}
    events = [{"batch": []}, {"batch": [valid, invalid]}, [], later]
    learner, rejections = learn_records(events, preset="segment")
    assert [rejection.offset for rejection in rejections] == [1, 2]
    assert get_counts(learner) == {"books": 1}


def create_ga4_pairs(**values):
    return [
        {"key": key, "value": {"string_value": None, "int_value": None} | {kind: value}}
        for key, value in values.items()
        for kind in ["int_value" if isinstance(value, int) else "string_value"]
    ]


@pytest.mark.parametrize("as_table", [False, True])
def test_ga4_traits_are_read_from_key_value_arrays(as_table):
    events = [
        {
            "event_name": name,
            "event_timestamp": NOON_MS * 1000,
            "event_params": create_ga4_pairs(page="/", visits=visits),
            "user_properties": create_ga4_pairs(**properties),
            "ecommerce": {"transaction_id": "(not set)"},
            "items": [{"item_category": "toys"}, {"item_category": "(not set)"}],
        }
        for name, visits, properties in [
            ("page_view", 1, {"tier": "basic"}),
            ("purchase", 2, {}),
            ("purchase", 3, {"other": "x", "tier": "gold"}),
        ]
    ]
    learner = learn_each_way(events, ["tier", "visits"], preset="ga4")
    if as_table:
        learner = Learner("category", ["tier", "visits"], preset="ga4")
        learner.observe_many(pa.Table.from_pylist(events))
    assert get_counts(learner, "tier") == {("gold", "toys"): 1}
    assert get_counts(learner, "visits") == {("2", "toys"): 1, ("3", "toys"): 1}


@pytest.mark.parametrize("as_table", [False, True])
def test_a_ga4_measurement_protocol_request_has_several_events(as_table):
    events = [
        {"name": name, "params": {"transaction_id": key, "items": [{"item_category": "toys"}]}}
        for name, key in [("purchase", "a"), ("purchase", "b"), ("refund", "a")]
    ]
    request = {"user_properties": {"tier": {"value": "gold"}}, "events": events}
    learner = Learner("category", ["tier"], preset="ga4")
    requests = [request | {"timestamp_micros": NOON_MS * 1000}]
    learner.observe_many(pa.Table.from_pylist(requests) if as_table else requests)
    assert get_counts(learner, "tier") == {("gold", "toys"): 1}


def create_change(operation, key, before=None, after=None):
    event = {"op": operation, "before": before, "after": after, "source": {"ts_ms": NOON_MS}}
    return key and str(key).encode(), event, {}


@pytest.mark.parametrize("chunk_size", [1, 2, 100])
def test_a_debezium_truncate_removes_the_earlier_rows(chunk_size):
    def insert_row(key, category):
        return create_change("c", key, after={"id": key, "category": category})

    truncate = create_change("t", None)
    records = [insert_row(1, "games"), truncate, insert_row(2, "toys"), insert_row(3, "toys")]
    records += [truncate, insert_row(2, "books"), insert_row(3, "toys")]
    learner, _ = learn_records(records, chunk_size=chunk_size, preset="debezium")
    assert (get_counts(learner), learner.observations) == (BOTH, 2)


def test_debezium_documents_of_mongodb_are_json_text():
    def encode_document(*categories):
        document = {"_id": {"$oid": "65a1"}, "age": {"$numberLong": "30"}}
        created = {"created": {"$date": {"$numberLong": str(NOON_MS - 3_600_000)}}}
        return json.dumps(document | created | {"items": [{"category": c} for c in categories]})

    records = [create_change("c", key, after=encode_document("toys")) for key in (1, 2, 3)]
    records += [create_change("u", 1, after=encode_document("books")), create_change("d", 2)]
    records += [create_change("u", 3), create_change("c", 4, after="{")]
    settings = {"preset": "debezium", "lines": "items", "time": "created"}
    learner, rejections = learn_records(records, ["age"], **settings)
    assert get_counts(learner, "age") == {("30", "books"): 1, ("30", "toys"): 1}
    assert [rejection.error.reason for rejection in rejections] == [
        "the update has no after; capture whole rows",
        "category cannot be read, as an encoded field is not JSON or its base64",
    ]


def test_a_flattened_debezium_delete_removes_its_row():
    rows = [(1, "toys", "false"), (2, "toys", "false"), (1, "books", "false"), (2, None, "true")]
    events = [dict(zip(("id", "category", "__deleted"), row, strict=True)) for row in rows]
    assert get_counts(learn_each_way(events, preset="debezium_flattened")) == {"books": 1}


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("org.apache.kafka.connect.data.Date", 365, "1971-01-01"),
        ("io.debezium.time.Date", 20_513, "2026-03-01"),
        ("io.debezium.time.IsoDate", "2026-03-01Z", "2026-03-01"),
        ("io.debezium.time.MicroTimestamp", NOON_MS * 1000, "2026-03-01T12:00:00"),
        ("io.debezium.time.Timestamp", "2026-03-01", "2026-03-01"),
        ("org.apache.kafka.connect.data.Time", 3_661_000, "01:01:01"),
        ("io.debezium.time.NanoTime", 60 * 10**9, "00:01:00"),
        ("io.debezium.data.VariableScaleDecimal", {"scale": 2, "value": "B88="}, "19.99"),
    ],
)
def test_connect_logical_types_are_decoded(name, value, expected):
    schema = {"type": "struct", "fields": [{"field": "field", "name": name}]}
    event = {"schema": schema, "payload": {"field": value, "category": "toys"}}
    learner = learn_each_way([event], ["field"], preset="connect")
    assert get_counts(learner, "field") == {(expected, "toys"): 1}
    (expanded,) = expand_event(event, parse_event_settings({"preset": "connect"}))
    assert str(expanded["payload"]["field"]) == expected


@pytest.mark.parametrize("event_id", ["1", "order-1", "é" * 40, "x" * 300])
def test_a_cloudevent_counts_once_in_any_mode(event_id):
    attributes = {
        "id": event_id,
        "source": "/web",
        "type": "placed",
        "time": "2026-03-01T09:00:00Z",
    }
    headers = {f"ce_{name}": value.encode() for name, value in attributes.items()}
    data = {"id": 7, "category": "toys"}
    encoded = base64.b64encode(json.dumps(data).encode()).decode()
    records = [
        (None, data, headers),
        (None, data, headers),
        attributes | {"data": data},
        attributes | {"data_base64": encoded},
        attributes | {"id": "other", "data_base64": encoded},
        (None, data, headers | {"ce_source": b"/app"}),
        (None, data, headers | {"ce_id": b"3", "ce_type": b"viewed"}),
        (None, data, headers | {"ce_id": b"4", "ce_type": b"\xff"}),
    ]
    settings = {"preset": "cloudevents", "type": "$headers.ce_type | type", "types": {"placed": 1}}
    learner, rejections = learn_records(
        records, model_settings={"time_traits": ["hour"]}, **settings
    )
    assert get_counts(learner, "hour") == {("9", "toys"): 3}
    assert [rejection.offset for rejection in rejections] == [7]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"include": {"channel": "WEB"}}, {"a": 1}),
        ({"include": {"channel": ["web", ""]}}, {"a": 1, "c": 1}),
        ({"exclude": {"channel": "*"}}, {"c": 1}),
        ({"include": {"channel": "*"}, "exclude": {"tags[].name": "staff"}}, {"a": 1}),
        ({"type": "channel", "types": {"*": 1, "app": 0}}, {"a": 1}),
    ],
)
def test_filters_select_events_by_their_values(settings, expected):
    events = [
        {"category": "a", "channel": "web", "tags": []},
        {"category": "b", "channel": "app", "tags": [{"name": "new"}, {"name": "staff"}]},
        {"category": "c", "channel": "NULL"},
    ]
    assert get_counts(learn_each_way(events, **settings)) == expected
    learner = Learner("category", **settings)
    learner.observe_many(pa.Table.from_pylist(events))
    assert get_counts(learner) == expected


def test_a_filter_must_be_a_table_and_have_its_column():
    with pytest.raises(ConfigError, match="table of fields"):
        Learner("category", exclude="test")
    with pytest.raises(InputFileError, match="no column for 'chanel'"):
        Learner("category", exclude={"chanel": "app"}).observe_many(pa.table({"category": ["a"]}))


def test_a_quantity_gives_a_line_its_sign_and_no_weight():
    learner = Learner("category", quantity="units")
    learner.observe_many([{"category": "toys", "units": q} for q in (9, 0.35, "a few", 2, -0.5)])
    assert get_counts(learner) == {"toys": 3}
    with pytest.raises(InvalidEventError, match="decimal_mark"):
        learner.observe({"category": "toys", "units": "-1,250"})


def test_returned_units_may_outnumber_the_lines():
    learner = Learner("category", weight="quantity")
    learner.observe_many([{"category": "toys", "quantity": q} for q in (9, "(1)", "1-", "\u22121")])
    assert (get_counts(learner), learner.observations) == ({"toys": 6}, 1)


@pytest.mark.parametrize(
    "date", ["01.03.2026", 20260301, "2026-03-01 00:00:00", "2026-03-01T00:00:00+01:00", 20_513]
)
def test_a_time_may_be_in_several_fields(date):
    settings = {"time": "date + clock + zone", "timezone": "America/New_York"}
    learner = Learner("category", time_traits=["hour"], **settings)
    clocks = [("9:58:11", None), ("1899-12-30 09:00", None), ("6:30 AM", "PST"), ("14:00", "UTC")]
    learner.observe_many(
        [{"category": "a", "date": date, "clock": clock, "zone": zone} for clock, zone in clocks]
    )
    learner.observe({"category": "b", "clock": "10:00"})
    assert get_counts(learner, "hour") == {("9", "a"): 4}
    with pytest.raises(InvalidEventError, match="is not a time"):
        learner.observe({"category": "a", "date": date, "clock": "noonish"})
