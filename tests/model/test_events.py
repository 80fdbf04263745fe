import json

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamnb import Learner, limits
from streamnb.features.schema import FeatureSchema
from streamnb.parsing.parsed_orders import STATUS_ACCEPTED, STATUS_IGNORED, STATUS_REJECTED
from streamnb.parsing.parser import EventParser
from streamnb.parsing.records import ByteSpans, RecordBatch
from streamnb.parsing.selectors import format_path, get_field_value, parse_selector
from streamnb.settings import parse_event_settings, parse_model_settings
from tests.support import MODEL, get_probabilities

VALID_EVENT = b'{"age": "old", "category": "toys"}'
TYPE_SETTINGS = {"type": "type", "types": {"buy": 1, "view": 0.25, "refund": -1}}


def parse_values(values, **settings):
    """Return the status of each record, and the age and category of each line."""
    schema = FeatureSchema(parse_model_settings(MODEL))
    records = RecordBatch.from_events(ByteSpans.from_values(values), 0)
    result = EventParser(schema, parse_event_settings(settings)).parse(records)
    orders = result.parsed.orders
    ages = schema.vocabularies[0].decode(orders.codes[:, 0].repeat(orders.sizes))
    categories = schema.categories.decode(orders.categories)
    return result.statuses.tolist(), list(zip(ages, categories, strict=True))


def train_learner(events, traits=("age",), **settings):
    learner = Learner("category", traits, **settings)
    learner.observe_many(events)
    return learner


JSON_FRAGMENTS = [
    VALID_EVENT,
    VALID_EVENT + VALID_EVENT,
    VALID_EVENT + b"\n" + VALID_EVENT,
    VALID_EVENT[:-1],
    b'"x": 1}',
    b'{"a": {}',
    b'{"a": "}',
    b'{"}',
    b"{",
    b"}",
    b"",
    b" ",
    b"null",
    b"[]",
    None,
]


@given(st.lists(st.sampled_from(JSON_FRAGMENTS), max_size=6))
def test_the_status_of_a_json_record_is_independent_of_its_neighbours(values):
    statuses, orders = parse_values(values)
    expected = {VALID_EVENT: STATUS_ACCEPTED, None: STATUS_IGNORED, b"null": STATUS_IGNORED}
    assert statuses == [expected.get(value, STATUS_REJECTED) for value in values]
    assert orders == [("old", "toys")] * values.count(VALID_EVENT)


@given(st.lists(st.binary(max_size=12) | st.just(msgpack.packb(json.loads(VALID_EVENT)))))
def test_invalid_messagepack_does_not_affect_adjacent_records(values):
    assert parse_values(values, format="msgpack")[1] == [
        ("old", "toys") for value in values if len(value) > 12
    ]


@pytest.mark.parametrize("encode", [lambda event: json.dumps(event).encode(), msgpack.packb])
def test_all_representations_of_a_number_are_one_value(encode):
    values = [encode({"age": age, "category": "a"}) for age in (3, 3.0, "3", "007", float("nan"))]
    _, orders = parse_values(values, format="msgpack" if encode is msgpack.packb else "json")
    assert [age for age, _ in orders] == ["3", "3", "3", "007", ""]


def test_a_bom_a_registry_header_and_whitespace_are_skipped():
    values = [
        b"\xef\xbb\xbf" + VALID_EVENT,
        b"\0\0\0\0\7" + VALID_EVENT,
        b" \n" + VALID_EVENT + b"\r\n",
    ]
    assert parse_values(values)[0] == [STATUS_ACCEPTED] * 3


def test_a_limit_rejects_only_the_event_that_exceeds_it():
    def create_nested_event(depth):
        return VALID_EVENT[:-1] + b', "x": ' + b"[" * depth + b"]" * depth + b"}"

    large = VALID_EVENT[:-1] + b', "x": "' + b"[" * limits.MAX_EVENT_BYTES + b'"}'
    bracketed = VALID_EVENT[:-1] + b', "x": "' + b"[" * 5_000 + b'"}'
    statuses, _ = parse_values(
        [
            create_nested_event(150),
            create_nested_event(200),
            create_nested_event(10**5),
            large,
            bracketed,
        ]
    )
    assert statuses == [STATUS_ACCEPTED, *[STATUS_REJECTED] * 3, STATUS_ACCEPTED]
    orders = [
        json.dumps({"items": [{"category": "a"}] * size}).encode() for size in (10_000, 10_001)
    ]
    assert parse_values(orders, lines="items")[0] == [STATUS_ACCEPTED, STATUS_REJECTED]


def test_selectors_read_nested_keys_and_alternatives():
    events = [
        {"user": {"age": "old"}},
        {"user": [], "a.b": "young"},
        {"user": None},
        {"user": "text"},
    ]
    values = [
        json.dumps(event | {"cart": {"items": [{"of": {"kind": "toys"}}, {}]}}).encode()
        for event in events
    ]
    statuses, orders = parse_values(
        values, lines="cart.items", paths={"age": r"user.age | a\.b", "category": "of.kind"}
    )
    assert (statuses, orders) == (
        [STATUS_ACCEPTED, STATUS_ACCEPTED, STATUS_ACCEPTED, STATUS_REJECTED],
        [("old", "toys"), ("young", "toys"), ("", "toys")],
    )


@pytest.mark.parametrize(
    ("event", "expected"),
    [
        ({"user": {"age": 0}, "age": 1}, 0),
        ({"user": {"age": None}, "age": 1}, 1),
        ({"user": "text", "age": ""}, ""),
        ({"user": [{"age": 2}]}, None),
    ],
)
def test_get_field_value_returns_the_first_path_that_is_not_null(event, expected):
    assert get_field_value(event, parse_selector("user.age | age")) == expected


def test_lines_may_be_scalars():
    _, lines = parse_values(
        [b'{"purchases": ["a", 2, null]}'], lines="purchases", paths={"category": "."}
    )
    assert lines == [("", "a"), ("", "2")]


def test_one_invalid_line_rejects_the_order():
    values = [
        json.dumps({"items": items}).encode()
        for items in ([{"category": "a"}, {"category": {}}], "a", [], [{"category": "b"}])
    ]
    assert parse_values(values, lines="items") == (
        [STATUS_REJECTED, STATUS_REJECTED, STATUS_REJECTED, STATUS_ACCEPTED],
        [("", "b")],
    )


def test_an_event_of_another_type_may_have_any_shape():
    value = b'{"type": "page", "items": 5, "age": {}}'
    assert parse_values([value], lines="items", **TYPE_SETTINGS)[0] == [STATUS_IGNORED]


def test_weights_come_from_the_type_and_a_capped_field():
    lines = [("buy", 3), ("buy", 89_638), ("view", None), ("refund", -2), ("buy", -1), ("buy", 0)]
    learner = train_learner(
        [{"type": kind, "units": units, "category": "a"} for kind, units in lines],
        weight="units",
        max_weight=5,
        **TYPE_SETTINGS,
    )
    assert learner.factor().counts() == {("a",): 3 + 5 + 0.25 - 2 - 1}
    assert (learner.observations, learner.tallies.skipped_lines) == (1, 1)


def test_a_refund_subtracts_in_whichever_order_or_shard_it_arrives():
    def learn_type(kind, *categories):
        return train_learner(
            [{"type": kind, "age": "old", "category": category} for category in categories],
            **TYPE_SETTINGS,
        )

    for learner in (
        learn_type("refund", "a", "never") + learn_type("buy", "a", "a", "b"),
        learn_type("buy", "b", "a", "a") + learn_type("refund", "never", "a"),
    ):
        assert learner.factor("age").counts() == {("old", "a"): 1, ("old", "b"): 1}
        for scorer in ("blend", "naive", "joint", "popularity"):
            assert get_probabilities(learner.score({"age": "old"}, scorer=scorer)) == pytest.approx(
                {"a": 0.5, "b": 0.5}
            )


def test_a_refund_with_no_items_is_counted_as_not_applied():
    learner = train_learner(
        [{"type": "buy", "items": [{"category": "a"}]}, {"type": "refund"}],
        lines="items",
        **TYPE_SETTINGS,
    )
    tallies = learner.tallies
    assert (learner.observations, tallies.refunds_not_applied, tallies.refused) == (1, 1, 0)


def test_a_late_refund_subtracts_its_decayed_purchase_except_from_time_factors():
    purchases = [
        {"type": "buy", "category": "a", "at": f"2024-01-01T09:00:0{second}Z"}
        for second in (0, 0, 1, 2)
    ]
    refund = {
        "type": "refund",
        "category": "a",
        "at": "2024-01-31T17:00:00Z",
        "placed": purchases[0]["at"],
    }
    settings = {
        "time": "at",
        "order_time": "placed",
        "time_traits": ["hour"],
        "half_life": "30d",
        **TYPE_SETTINGS,
    }
    learner = train_learner([*purchases, refund], [], **settings)
    assert learner.factor("hour").counts() == pytest.approx({("9", "a"): 4}, rel=1e-5)
    assert learner.factor().counts() == pytest.approx({("a",): 3}, rel=1e-5)


def test_a_retry_counts_once_and_its_refund_is_no_duplicate():
    kinds = ["buy", "buy", "refund", "refund"]
    events = [{"type": kind, "id": 7, "category": "a"} for kind in kinds] + [
        {"type": "buy", "category": "a"}
    ] * 2
    learner = train_learner(events, id="id", **TYPE_SETTINGS)
    assert (learner.observations, learner.tallies.duplicates) == (2, 2)


@pytest.mark.parametrize("split_index", range(5))
def test_rows_that_share_an_order_share_its_traits_and_its_id(split_index):
    rows = [
        ("1", "old", "a"),
        ("1", None, "a"),
        ("2", None, "b"),
        ("1", "old", "a"),
        ("1", None, "a"),
    ]
    events = [dict(zip(("order", "age", "category"), row, strict=True)) for row in rows]
    learner = train_learner(events[:split_index], order="order", id="order")
    learner.observe_many(events[split_index:])
    assert learner.factor("age").counts() == {("old", "a"): 2}
    assert (learner.tallies.orders, learner.tallies.duplicates) == (2, 2)


def test_debezium_changes_apply_unless_the_old_row_is_incomplete():
    old, young = {"age": "old", "category": "a"}, {"age": "young", "category": "b"}
    changes = [
        ("r", None, old),
        ("c", None, old),
        ("c", None, old),
        ("u", old, young),
        ("d", old, None),
        ("u", None, young),
        ("d", {"id": 1}, None),
    ]
    events = [dict(zip(("op", "before", "after"), change, strict=True)) for change in changes]
    for variant in (events, [{"schema": {}, "payload": event} for event in events]):
        learner = train_learner(variant, preset="debezium", paths={"age": "after.age"})
        assert learner.factor("age").counts() == {("old", "a"): 1, ("young", "b"): 1}
        assert learner.tallies.refunds_not_applied == 2


def test_ids_are_compared_in_canonical_form_and_unknown_ids_never_match():
    ids = [3, "3", 3.0, "3.0", " 3", "order-7", "order-7 ", "03", "NaN", "NaN", " ", " "]
    learner = train_learner([{"id": value, "category": "a"} for value in ids], id="id")
    assert (learner.observations, learner.tallies.duplicates) == (7, 5)


def test_an_immediately_redelivered_order_counts_once():
    order = {"id": 1, "items": [{"category": "a"}]}
    assert train_learner([order, order], lines="items", id="id", order="id").observations == 1


def test_a_correction_has_the_decayed_weight_of_its_order():
    row = {"category": "a", "placed": 1.7e9}
    events = [{"op": "c", "ts_ms": 1.7e9 + 86_400 * day, "after": row} for day in (0, 3, 3, 3)]
    events.append(events[-1] | {"op": "u", "before": row, "after": row | {"category": "b"}})
    learner = train_learner(events, preset="debezium", order_time="placed", half_life="1d")
    assert get_probabilities(learner.score(scorer="popularity")) == pytest.approx(
        {"a": 24 / 25, "b": 1 / 25}
    )


@pytest.mark.parametrize("null_count", [2, 4, 1_000])
def test_null_records_do_not_truncate_the_next_event(null_count):
    assert parse_values([*[None] * null_count, VALID_EVENT]) == (
        [*[STATUS_IGNORED] * null_count, STATUS_ACCEPTED],
        [("old", "toys")],
    )


@pytest.mark.parametrize("name", ['size 12"', "a\\b", "a\nb", "a|b", "a + b", "a\\.b"])
def test_a_field_name_may_contain_any_character(name):
    event = {name: "old", "category": "toys"}
    for settings, encode in (({}, json.dumps), ({"format": "msgpack"}, msgpack.packb)):
        value = encode(event) if settings else encode(event).encode()
        paths = {"age": format_path((name,))}
        assert parse_values([value], paths=paths, **settings)[1] == [("old", "toys")]
    learner = Learner("category", ["age"], paths=paths)
    learner.observe(event)
    assert learner.factor("age").counts() == {("old", "toys"): 1}
