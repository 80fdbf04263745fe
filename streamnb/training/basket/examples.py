"""Builds each network's training examples, with the kernels that answer queries.

An example is a category of an order: each one that was bought, and a weighted sample of the others.
"""

from typing import NamedTuple

import numpy as np
from numba import int64

from streamnb._jit.arrays import Array, cast_int, ensure_capacity
from streamnb._jit.decorators import jit_nogil, jit_vectorized
from streamnb._jit.hash_index import ABSENT, mix_hash
from streamnb._jit.structs import KernelStruct, allocate_struct, define_array, define_struct
from streamnb._jit.vector_math import sum_values
from streamnb.scoring.basket import inputs
from streamnb.scoring.basket.candidates import estimate_chances, load_inputs
from streamnb.scoring.basket.cart import load_cart
from streamnb.scoring.basket.evidence import BATCH_WIDTH, load_customer, load_segments
from streamnb.scoring.basket.inputs import HAS_CART, HAS_CUSTOMER, LONG_TERM, MODES, PERSONAL_START
from streamnb.scoring.ranker import NOTHING_WITHHELD
from streamnb.state.aggregated_counts import compute_scale
from streamnb.state.sparse_table import count_orders

NEGATIVES_PER_ORDER = 28
# The columns of an example are the rows of the inputs, and then these, from the end.
LOGIT, LABEL, WEIGHT = -3, -2, -1

_EXAMPLES = define_struct(
    values=define_array(np.float32),
    modes=define_array(np.int8),
    count=int64,
    labels=define_array(np.int8),  # by category index
    scores=define_array(np.float32),
    candidates=define_array(np.int64),
    weights=define_array(np.float32),
)
_ABSENT_LABEL, _BOUGHT_LABEL, _CART_LABEL = range(3)


class BlockQueries(NamedTuple):
    """The queries that precede a block of orders."""

    first_order: int  # its number in the sample, which seeds the random choices
    codes: Array  # without the traits that a query omits
    times: Array
    matrix: Array  # of the term table, flat
    rows: Array  # by order and term
    weights: Array  # by whether the customer is known, order and term
    long_term_trends: Array


class BlockUpdates(NamedTuple):
    """The arguments with which `count_orders` adds a block to the tables."""

    keys: Array
    recency_keys: Array
    bounds: Array
    categories: Array
    weights: Array
    times: Array
    half_life: float
    recency_half_life: float


@jit_nogil
def build_examples(
    evidence: KernelStruct, queries: BlockQueries, updates: BlockUpdates
) -> tuple[Array, Array, Array]:
    """Return the examples and their modes. Each order is added to the tables after its examples.

    Also returns the recent, decayed and cumulative orders of each order's customer, or zeros.
    """
    examples, values = _create_examples(evidence.values.shape[1]), evidence.values
    order_sum, recency_sum = evidence.order_sum, evidence.recency_sum
    order_table, recency_table = order_sum.tables[0], recency_sum.tables[0]
    histories = np.zeros((len(queries.codes), 3))
    for order in range(len(queries.codes)):
        now, start, end = queries.times[order], updates.bounds[order], updates.bounds[order + 1]
        order_sum.scales[0] = compute_scale(order_table.landmark, now / updates.half_life)
        recency_sum.scales[0] = compute_scale(
            recency_table.landmark, now / updates.recency_half_life
        )
        has_customer = load_customer(evidence, queries.codes[order], cast_int(NOTHING_WITHHELD))
        if has_customer:
            histories[order, 0] = values[inputs.RECENT_ORDERS, 0]
            histories[order, 1] = values[PERSONAL_START + inputs.DECAYED_ORDERS, 0]
            histories[order, 2] = values[PERSONAL_START + inputs.ORDERS, 0]
        categories, weights = updates.categories[start:end], updates.weights[start:end]
        bought = _label_categories(examples.labels, order_sum.category_indexes, categories)
        _add_order_examples(examples, evidence, queries, order, bought, has_customer)
        for index in bought:
            examples.labels[index] = _ABSENT_LABEL
        bounds, times = np.zeros(2, np.int64), updates.times[order : order + 1]
        bounds[1] = end - start
        for table, keys, half_life in (
            (order_table, updates.keys, updates.half_life),
            (recency_table, updates.recency_keys, updates.recency_half_life),
        ):
            count_orders(
                table, keys[order].reshape(-1, 1), bounds, categories, weights, times, half_life
            )
    count, width = examples.count, len(values) + 3
    return examples.values[: count * width].reshape(count, width), examples.modes[:count], histories


@jit_nogil
def _create_examples(category_count: int) -> KernelStruct:
    examples = allocate_struct(_EXAMPLES)
    examples.values, examples.modes, examples.count = (
        np.empty(2**18, np.float32),
        np.empty(2**13, np.int8),
        0,
    )
    examples.labels = np.zeros(category_count, np.int8)
    examples.scores, examples.weights = (
        np.empty(category_count, np.float32),
        np.empty(category_count, np.float32),
    )
    examples.candidates = np.empty(category_count, np.int64)
    return examples


@jit_nogil
def _label_categories(labels: Array, indexes: Array, categories: Array) -> Array:
    """Label the categories that had been bought before the block, and return their indexes."""
    bought, count = np.empty(len(categories), np.int64), 0
    for category in categories:
        index = indexes[category] if category < len(indexes) else ABSENT
        if index != ABSENT and labels[index] == _ABSENT_LABEL:
            position, labels[index] = count, _BOUGHT_LABEL
            while position and bought[position - 1] > index:  # line order must not matter
                bought[position], position = bought[position - 1], position - 1
            bought[position], count = index, count + 1
    return bought[:count]


@jit_nogil
def _draw_number(seed: int, number: int) -> float:
    """Return a number in [0, 1)."""
    return float(mix_hash(mix_hash(seed + 1, 0), number) >> 20 & 2**24 - 1) / 2**24


@jit_nogil
def draw_cart(bought: Array, seed: int) -> Array:
    """Return some, and not all, of `bought`. Every such size is equally likely."""
    remaining = (
        1 + int(_draw_number(seed, cast_int(-1)) * (len(bought) - 1)) if len(bought) > 1 else 0
    )
    cart, count = np.empty(remaining, np.int64), 0
    for position in range(len(bought)):
        if _draw_number(seed, position) * (len(bought) - position) < remaining:
            cart[count], count, remaining = bought[position], count + 1, remaining - 1
    return cart


@jit_nogil
def _add_order_examples(
    examples: KernelStruct,
    evidence: KernelStruct,
    queries: BlockQueries,
    order: int,
    bought: Array,
    has_customer: bool,
) -> None:
    seed = queries.first_order + order
    cart, values = draw_cart(bought, seed), evidence.values
    has_cart = load_cart(evidence.cart_cache, cart, values)
    for customer_mode in range(1 + has_customer):
        load_segments(
            evidence, queries.matrix, queries.rows[order], queries.weights[customer_mode, order]
        )
        for mode in MODES:
            if mode & HAS_CUSTOMER != customer_mode or (mode & HAS_CART and not has_cart):
                continue
            for index in cart:
                examples.labels[index] = _CART_LABEL if mode & HAS_CART else _BOUGHT_LABEL
            if mode == LONG_TERM:  # the last of MODES
                for index in range(values.shape[1]):
                    values[inputs.TREND, index] = queries.long_term_trends[index]
                    values[inputs.SEGMENT, index] = 0
            estimate_chances(values, evidence.lifts, mode, evidence.prior_orders, examples.scores)
            phase = _draw_number(seed, -2 - mode)
            count = _sample_categories(
                examples.scores, examples.labels, phase, examples.candidates, examples.weights
            )
            for start in range(0, count, BATCH_WIDTH):
                _append_examples(examples, evidence, mode, start, min(start + BATCH_WIDTH, count))


@jit_vectorized
def _sample_categories(
    scores: Array, labels: Array, phase: float, candidates: Array, weights: Array
) -> int:
    """Take a systematic sample, by a flattened `scores`, and weight it by 1 / its chance."""
    for index in range(len(scores)):
        root = np.sqrt(max(scores[index], np.float32(1e-12)))
        scores[index] = root * np.sqrt(root)
    scale, count = NEGATIVES_PER_ORDER / sum_values(scores), 0
    floor = 0.1 * NEGATIVES_PER_ORDER / len(scores)
    for index in range(len(scores)):
        chance = 1.0 if labels[index] else min(scores[index] * scale + floor, 1.0)
        phase += chance
        if phase >= 1:
            phase -= 1
            candidates[count], weights[count] = index, 1 / chance
            count += labels[index] != _CART_LABEL
    return count


@jit_nogil
def _append_examples(
    examples: KernelStruct, evidence: KernelStruct, mode: int, start: int, stop: int
) -> None:
    candidates, columns = examples.candidates[start:stop], evidence.inputs
    load_inputs(evidence, mode, candidates)
    width, first = len(columns) + 3, examples.count
    examples.count += len(candidates)
    examples.values = ensure_capacity(examples.values, examples.count * width)
    examples.modes = ensure_capacity(examples.modes, examples.count)
    values, logits, labels, weights = (
        examples.values,
        evidence.logits,
        examples.labels,
        examples.weights,
    )
    examples.modes[first : examples.count] = mode
    for column, index in enumerate(candidates):
        end = (first + column + 1) * width
        for row in range(len(columns)):
            values[end - width + row] = columns[row, 0 if inputs.is_constant_row(row) else column]
        values[end + LOGIT], values[end + WEIGHT] = logits[column], weights[start + column]
        values[end + LABEL] = labels[index] == _BOUGHT_LABEL
