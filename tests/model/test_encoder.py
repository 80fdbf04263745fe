"""Single rows, batches of dicts and tables are encoded alike, in training and in queries."""

import math
import random
from datetime import UTC, datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from streamnb import Learner
from streamnb.errors import InvalidEventError
from streamnb.parsing.parser import EventParser
from streamnb.parsing.query_rows import encode_query_rows

TRAITS = ["size", "spend"]
SETTINGS = [
    {},
    {"decimal_mark": ","},
    {"time": "at", "time_traits": ["hour"], "timezone": "Asia/Kolkata", "weight": "units"},
    {"time": "at", "id": "at", "weight": "size", "decimal_mark": "."},
    {"lines": "items", "weight": "units"},
]
# For each field, groups of values that fit one Arrow column. The first value is valid.
TEXTS = ["a", " a", "3", "3.0", "3.50", "TRUE", "NaN", " ", "e\u0301", "é", "x" * 1_001]
DECIMALS = [Decimal("3.50"), Decimal("3.00"), Decimal("150.25")]
NUMBERS = [[3, -1, 100, 2**62], [3.5, 3.0, 1.505, math.nan, math.inf, 2.0**60], DECIMALS]
NUMBER_GROUPS = [["5", "1.500", "1,500", "$120", "n/a", "many"], *NUMBERS]
VALUE_GROUPS = {
    "size": [TEXTS, [True, False], *NUMBERS],
    "category": [TEXTS, *NUMBERS],
    "spend": NUMBER_GROUPS,
    "units": NUMBER_GROUPS,
    "at": [
        ["2024-03-15T11:00:00Z", "2024-03-15 12:40:00", "1969-12-31T00:00:00Z", "01/02/2024"],
        ["2024-03-15T11:00:00+01:00", "9999-06-01T00:00:00Z", "1710500400", "soon"],
        [1_710_500_400, 1_710_500_400_000, 20_240_315, -5],
    ],
}
PYTHON_VALUES = [2**70, np.float64(1.505), np.int8(3), "\ud800", b"a", ["a"], {}, Decimal("1E+3")]
PYTHON_VALUES += [datetime(2024, 1, 1, tzinfo=UTC), datetime(1960, 1, 1, tzinfo=UTC), pd.NaT]


def create_learner(settings):
    return Learner("category", TRAITS, bins={"spend": [4, 100]}, **settings)


def create_events(rng, count):
    """Return events that an Arrow table can represent."""
    groups = {name: rng.choice(groups) for name, groups in VALUE_GROUPS.items()}

    def create_fields(names):
        return {
            name: rng.choice([*groups[name], None] if rng.random() < 0.4 else groups[name][:1])
            for name in names
        }

    return [
        create_fields(groups)
        | {"items": [create_fields(["category", "units"]) for _ in range(rng.choice([0, 1, 2, 2]))]}
        for _ in range(count)
    ]


def get_state(learner):
    schema = learner.scorer.schema
    values = [set(vocabulary.texts) for vocabulary in (schema.categories, *schema.vocabularies)]
    factors = [learner.factor(*traits).counts() for traits in [(), *schema.factors]]
    return learner.observations, values, factors


def observe_singly(learner, events):
    rejections = []
    for row, event in enumerate(events):
        try:
            learner.observe(event)
        except InvalidEventError as error:
            rejections.append((row, str(error)))
    return rejections


def observe_batch(learner, events):
    """Return the rejections, or None if every event is rejected."""
    try:
        return learner.observe_many(events)
    except InvalidEventError:
        return None


def assert_same_training(settings, events, batch):
    """Return the number of accepted events."""
    single_learner, batch_learner = create_learner(settings), create_learner(settings)
    rejections = observe_singly(single_learner, events)
    expected = None if len(rejections) == len(events) else rejections
    assert observe_batch(batch_learner, batch) == expected
    assert get_state(batch_learner) == get_state(single_learner)
    return len(events) - len(rejections)


@pytest.mark.parametrize("settings", SETTINGS)
def test_single_events_batches_and_tables_learn_and_reject_alike(settings):
    rng, accepted_count = random.Random(1), 0
    for _ in range(12):
        events = create_events(rng, 25)
        accepted_count += assert_same_training(settings, events, events)
        assert_same_training(settings, events, pa.Table.from_pylist(events))
    assert 30 < accepted_count < 290


@pytest.mark.parametrize("settings", SETTINGS)
def test_observe_raises_exactly_when_observe_many_rejects(settings):
    line = {"category": "a", "units": 2}
    valid = {"size": 1.5, "spend": 1, "at": 1.7e9, "items": [line], **line}
    events = [
        valid | {name: value, "items": [line | {name: value}]}
        for name, groups in VALUE_GROUPS.items()
        for group in [*groups, PYTHON_VALUES, [None]]
        for value in group
    ]
    learner, expected_learner = create_learner(settings), create_learner(settings)
    is_rejected = [observe_batch(expected_learner, [event]) is None for event in events]
    assert [row for row, _ in observe_singly(learner, events)] == list(np.flatnonzero(is_rejected))
    assert get_state(learner) == get_state(expected_learner)
    assert 0 < sum(is_rejected) < len(events)


@pytest.mark.parametrize("settings", SETTINGS[:3])
def test_queries_have_the_codes_that_their_events_were_learned_with(settings):
    rng, compared_count = random.Random(2), 0
    for _ in range(12):
        learner, events = create_learner(settings), create_events(rng, 12)
        rows, learned_traits = [], []
        for event in events:
            single_learner = create_learner(settings)
            if not observe_singly(single_learner, [event]):
                learner.observe(event)
                rows.append({trait: event[trait] for trait in TRAITS})
                vocabularies = single_learner.scorer.schema.vocabularies[: len(TRAITS)]
                learned_traits.append([vocabulary.texts[-1] for vocabulary in vocabularies])
        encoder, as_of = learner.scorer.encoder, 1_710_500_400
        codes = [encoder.encode_query(row, as_of) for row in rows]
        vocabularies = encoder.schema.vocabularies
        for row_codes, texts in zip(codes, learned_traits, strict=True):
            assert row_codes[:2] == [
                vocabularies[0].codes[texts[0]],
                vocabularies[1].codes[texts[1]],
            ]
        assert encode_query_rows(encoder, rows, as_of).tolist() == codes
        assert encode_query_rows(encoder, pa.Table.from_pylist(rows), as_of).tolist() == codes
        compared_count += len(rows)
    assert compared_count > 50


@pytest.mark.parametrize("table", [list, pd.DataFrame])
def test_decimal_mark_applies_to_text_and_never_to_numbers(table):
    labels = {"1.500": ">= 100", "1,500": "< 4", 1.505: "< 4", np.float64(2.505): "< 4"}
    learner = create_learner({"decimal_mark": ","})
    rows = [{"size": None, "spend": value, "category": label} for value, label in labels.items()]
    learner.observe_many(table(rows))
    learner.observe_many([{"spend": Decimal("3.50"), "category": "< 4"}])
    assert learner.factor("spend").counts() == {(">= 100", ">= 100"): 1, ("< 4", "< 4"): 4}
    for value, label in {**labels, Decimal("3.50"): "< 4"}.items():
        assert learner.score({"spend": value}, scorer="naive", smoothing=0.01)[0].category == label


@pytest.mark.parametrize("settings", [SETTINGS[0], SETTINGS[2], SETTINGS[4]])
def test_plain_events_are_parsed_as_one_batch(monkeypatch, settings):
    parse, batch_sizes = EventParser.parse, []

    def record_batch_size(parser, records):
        batch_sizes.append(len(records))
        return parse(parser, records)

    monkeypatch.setattr(EventParser, "parse", record_batch_size)
    learner, line = create_learner(settings), {"category": "a", "units": 2}
    for size in ("small", 3, 3.5, None):
        learner.observe({"size": size, "at": "2024-03-15T11:00:00Z", "items": [line], **line})
    assert (learner.observations, batch_sizes) == (4, [2, 2])  # the first float causes a flush


def test_a_decimal_trait_has_one_canonical_form_in_observe_and_score():
    learner = Learner("category", ["size"])
    for size in (Decimal("3.50"), 2.5, Decimal("3.50")):
        learner.observe({"size": size, "category": "shoes"})
    assert learner.factor("size").counts() == {("3.50", "shoes"): 2, ("2.5", "shoes"): 1}
    assert learner.answer({"size": Decimal("3.50")}).unseen == []


def test_observe_raises_for_a_time_before_1970():
    with pytest.raises(InvalidEventError, match="at is not a time between 1970"):
        Learner("category", time="at").observe({"category": "toys", "at": "1969-12-31T00:00:00Z"})
