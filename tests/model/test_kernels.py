"""Compares each kernel with a reference implementation."""

from collections import defaultdict

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamnb import limits
from streamnb._jit.arrays import compute_bounds
from streamnb._jit.hash_index import add_keys, create_index
from streamnb.errors import InvalidEventError, LimitExceededError
from streamnb.evaluation.metrics import MetricAccumulator
from streamnb.features.packed_values import PackedValues
from streamnb.features.value_cache import INVALID_CODE
from streamnb.features.vocabulary import Vocabulary, VocabularyTransaction
from streamnb.files.json_items import JsonSplitter
from streamnb.normalization.values import normalize_event_value
from streamnb.parsing.id_hashes import hash_ids
from streamnb.state.deduplication import _create_window, _find_duplicates
from streamnb.state.sparse_table import count_orders, create_table, read_table_rows

scalars = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=40)
    | st.text("ab ", min_size=250, max_size=1_100)
)
nested_values = st.recursive(
    scalars | st.binary(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=25,
)


@given(st.lists(st.integers(0, 2**63 - 1) | st.integers(0, 20)))
def test_the_hash_index_numbers_keys_in_insertion_order(keys):
    numbers = {}
    assert add_keys(create_index(), np.array(keys, np.int64)).tolist() == [
        numbers.setdefault(key, len(numbers)) for key in keys
    ]


def encode_values(vocabulary, values):
    with VocabularyTransaction([vocabulary]):
        return vocabulary.stage_packed(PackedValues.from_list(values)).tolist()


@given(st.lists(nested_values))
def test_codes_decode_to_the_canonical_form(values):
    def try_normalize(value):
        try:
            return normalize_event_value(value)
        except InvalidEventError:
            return None

    vocabulary = Vocabulary("trait", 1_000)
    for _ in range(2):  # the second pass reads the cache
        codes = encode_values(vocabulary, values)
        texts = [None if code == INVALID_CODE else vocabulary.texts[code] for code in codes]
        assert texts == list(map(try_normalize, values))


def test_a_rollback_restores_the_vocabulary_and_its_cache():
    rng, vocabulary, expected = np.random.default_rng(0), Vocabulary("trait", 3_000), {}
    failure_count = 0
    for size in [50, 9_000, 200, 30_000, 1_000, 9_000, 1_000]:  # the large ones resize the cache
        values = rng.integers(10_000, size=size).tolist()
        try:
            codes = encode_values(vocabulary, values)
        except LimitExceededError:
            failure_count += 1
        else:
            assert codes == [expected.setdefault(value, len(expected) + 1) for value in values]
        assert vocabulary.texts[1:] == list(map(str, expected))
    assert failure_count == 3


def test_similar_values_have_distinct_codes_and_hashes():
    texts = [f"customer-{number:012}" for number in range(200_000)]
    vocabulary = Vocabulary("trait", 10**6)
    assert encode_values(vocabulary, texts) == list(range(1, len(texts) + 1))
    assert vocabulary.texts[1:] == texts
    assert len(set(hash_ids(PackedValues.from_list(texts)).tolist())) == len(texts)


@pytest.mark.parametrize("width", [3, 40, 5_000])
def test_the_sparse_table_equals_a_dict_of_counts(width):
    rng, table, expected = np.random.default_rng(width), create_table(0, 4), defaultdict(float)
    for _ in range(20):
        keys, bounds = rng.integers(30, size=(2, 200)), compute_bounds(rng.integers(6, size=200))
        categories = rng.integers(width, size=bounds[-1], dtype=np.int32)
        weights = rng.integers(-2, 9, bounds[-1]) / 4
        count_orders(table, keys, bounds, categories, weights, np.full(200, 10.0), 10.0)
        for order in range(200):
            for key in keys[:, order]:
                for line in range(bounds[order], bounds[order + 1]):
                    expected[key, categories[line]] += weights[line]
    bounds, categories, counts, decayed_counts = read_table_rows(table, np.arange(30))
    cells = zip(np.repeat(range(30), np.diff(bounds)), categories, strict=True)
    assert dict(zip(cells, counts, strict=True)) == expected
    assert (decayed_counts == 2 * counts).all()


def test_an_id_is_a_duplicate_within_the_window_and_expires_after_it():
    window, no_ids = limits.DUPLICATE_WINDOW_EVENTS, np.empty(0, np.int64)
    ids = np.r_[1 : 2 * window + 2, window + 2, 1]
    flags, last_row = np.zeros(len(ids), np.uint16), np.zeros(6, np.int64)
    statuses = _find_duplicates(
        _create_window(no_ids, no_ids), ids, flags, ids, last_row, False, window
    )
    assert np.flatnonzero(statuses).tolist() == [len(ids) - 2]


@given(
    st.lists(
        st.dictionaries(
            st.text('a"\\,]}', max_size=4), st.text('"\\,[{', max_size=4) | st.lists(st.integers())
        )
    ),
    st.integers(1, 30),
)
def test_json_array_items_are_independent_of_the_block_size(items, size):
    text = msgspec.json.format(msgspec.json.encode(items))
    blocks = (text[start : start + size] for start in range(0, len(text), size))
    batches = JsonSplitter().read_records(blocks)
    values = [value for records in batches for value in records.events.to_list()]
    assert list(map(msgspec.json.decode, values)) == items


def test_metrics_equal_a_hand_calculation():
    measure = MetricAccumulator()
    measure.add(np.array([0.3, 0.3, 0.1, 0.1, 0.1, 0.1]), np.array([0, 1, 5, -1]))
    figures = measure.compute_metrics()
    assert figures.log_loss == pytest.approx(-np.log([0.3, 0.3, 0.1, 1e-9]).mean())
    assert (figures.scored, figures.hit_at_1, figures.hit_at_5) == (4, 1 / 4, 2 / 4)
