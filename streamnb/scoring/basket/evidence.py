"""Reads the counts of one query into the rows of `inputs`, for every category."""

import math

import numpy as np
from numba import boolean, float64

from streamnb._jit.arrays import Array
from streamnb._jit.decorators import jit_nogil, jit_vectorized, jit_with_gil
from streamnb._jit.hash_index import ABSENT
from streamnb._jit.structs import KernelStruct, allocate_struct, define_array, define_struct
from streamnb._jit.vector_math import ONE, ZERO, add_scaled, compute_exp, f32, sum_values
from streamnb.features.keys import JOINT_INDEX, find_query_key, has_joint_values
from streamnb.scoring.basket import inputs
from streamnb.scoring.basket.cart import CART_CACHE, create_cart_cache
from streamnb.scoring.basket.inputs import PERSONAL_ROWS, PERSONAL_START
from streamnb.scoring.basket.population import Population
from streamnb.scoring.term_table import ZERO_ROW
from streamnb.state.aggregated_counts import (
    TABLE_SUM,
    AggregatedCounts,
)
from streamnb.state.orders.reading import add_order_row

BATCH_WIDTH = 512  # the columns that a network is applied to at once
_MIN_ORDERS = 1e-6  # fewer are a rounding error

EVIDENCE = define_struct(
    order_sum=TABLE_SUM,
    recency_sum=TABLE_SUM,
    cart_cache=CART_CACHE,
    order_scales=define_array(np.float32),
    scaled_indexes=define_array(np.int64),
    joint_index=JOINT_INDEX,
    personal_factors=define_array(np.int64),
    input_rows=define_array(np.int64),
    topics=define_array(np.float32, 2),
    topic_shares=define_array(np.float32),
    prior_orders=float64,
    has_single_lines=boolean,
    values=define_array(np.float32, 2),  # by row and category. A constant is in the first column.
    lifts=define_array(np.float32),  # of the trends and segments together, normalized
    bought=define_array(np.uint32),
    mixture=define_array(np.float32),
    raw=define_array(np.float32, 2),
    inputs=define_array(np.float32, 2),
    logits=define_array(np.float32),
)


def create_evidence(
    counts: AggregatedCounts,
    recency_sum: KernelStruct,
    pair_sum: KernelStruct,
    population: Population,
    input_rows: Array,
    topics: tuple[Array, Array],
) -> KernelStruct:
    schema, row_count = counts.schema, inputs.count_rows(counts.schema)
    values = np.zeros((row_count, len(population.shares)), np.float32)
    values[inputs.SHARE] = population.bounded_shares
    return _create_evidence(
        counts.struct,
        recency_sum,
        pair_sum,
        population.order_scales,
        np.flatnonzero(population.order_scales != 1),
        schema.keys.joint_index,
        np.array(inputs.list_personal_factors(schema), np.int64),
        input_rows,
        *topics,
        population.prior_orders,
        population.has_single_lines,
        values,
        *inputs.create_buffers(row_count, min(BATCH_WIDTH, values.shape[1] + 32)),
    )


@jit_with_gil
def _create_evidence(
    order_sum: KernelStruct,
    recency_sum: KernelStruct,
    pair_sum: KernelStruct,
    order_scales: Array,
    scaled_indexes: Array,
    joint_index: KernelStruct,
    personal_factors: Array,
    input_rows: Array,
    topics: Array,
    topic_shares: Array,
    prior_orders: float,
    has_single_lines: bool,
    values: Array,
    raw: Array,
    input_values: Array,
    logits: Array,
) -> KernelStruct:
    evidence = allocate_struct(EVIDENCE)
    evidence.order_sum, evidence.recency_sum = order_sum, recency_sum
    evidence.cart_cache = create_cart_cache(pair_sum, order_scales)
    evidence.order_scales, evidence.scaled_indexes = order_scales, scaled_indexes
    evidence.joint_index, evidence.personal_factors = joint_index, personal_factors
    evidence.input_rows, evidence.topics, evidence.topic_shares = input_rows, topics, topic_shares
    evidence.prior_orders, evidence.has_single_lines = prior_orders, has_single_lines
    evidence.values, evidence.raw, evidence.inputs, evidence.logits = (
        values,
        raw,
        input_values,
        logits,
    )
    evidence.lifts = np.zeros(values.shape[1], np.float32)
    evidence.bought, evidence.mixture = (
        np.empty(values.shape[1] + 1, np.uint32),
        topic_shares.copy(),
    )
    return evidence


@jit_nogil
def load_customer(evidence: KernelStruct, codes: Array, withheld_factor: int) -> bool:
    """Read the counts of the query's customer. Return whether there is one with an order."""
    values, factors, joint_index = evidence.values, evidence.personal_factors, evidence.joint_index
    if not len(factors) or codes[factors[0]] <= 0:
        return False
    for number, factor in enumerate(factors):
        start = PERSONAL_START + number * PERSONAL_ROWS
        inputs.clear_rows(values, start, start + inputs.ORDERS)
        is_given = number == 0 or (
            factor != withheld_factor and has_joint_values(joint_index, codes, factor)
        )
        key = find_query_key(joint_index, codes, factor) if is_given else ABSENT
        counts, decayed = values[start + inputs.COUNT], values[start + inputs.DECAYED_COUNT]
        totals = add_order_row(evidence.order_sum, key, counts, decayed)
        values[start + inputs.ORDERS, 0] = totals.orders if is_given else inputs.NOT_GIVEN
        values[start + inputs.DECAYED_ORDERS, 0] = totals.decayed_orders
        if number == 0:
            if totals.categories < _MIN_ORDERS:
                return False
            values[inputs.CUSTOMER_SIZE, 0] = totals.categories
            inputs.clear_rows(values, inputs.RECENT_COUNT, inputs.RECENT_COUNT + 1)
            recent = add_order_row(
                evidence.recency_sum, key, values[inputs.RECENT_COUNT], counts[:0]
            )
            values[inputs.RECENT_ORDERS, 0] = recent.orders
            topics, shares, lifts = (
                evidence.topics,
                evidence.topic_shares,
                values[inputs.TOPIC_LIFT],
            )
            _fill_topic_lifts(topics, shares, counts, evidence.bought, evidence.mixture, lifts)
        for index in evidence.scaled_indexes:
            counts[index] *= evidence.order_scales[index]
            decayed[index] *= evidence.order_scales[index]
    return True


@jit_vectorized
def _fill_topic_lifts(
    topics: Array, topic_shares: Array, counts: Array, bought: Array, mixture: Array, lifts: Array
) -> None:
    """Each purchase votes for its category's topics, beside one neutral vote."""
    count, total = 0, f32(1)
    for index in range(len(counts)):
        bought[count] = index
        count += counts[index] > 0
    for index in bought[:count]:
        total += counts[index]
    for topic in range(0, len(mixture), 4):
        t0, t1, t2, t3 = topics[topic], topics[topic + 1], topics[topic + 2], topics[topic + 3]
        s0 = s1 = s2 = s3 = ZERO
        for k in bought[:count]:
            s0, s1 = s0 + counts[k] * t0[k], s1 + counts[k] * t1[k]
            s2, s3 = s2 + counts[k] * t2[k], s3 + counts[k] * t3[k]
        for offset, votes in enumerate((s0, s1, s2, s3)):
            mixture[topic + offset] = (ONE + votes / topic_shares[topic + offset]) / total
    for index in range(len(counts)):
        lifts[index] = ZERO
    for topic in range(0, len(mixture), 4):
        t0, t1, t2, t3 = topics[topic], topics[topic + 1], topics[topic + 2], topics[topic + 3]
        w0, w1, w2, w3 = mixture[topic], mixture[topic + 1], mixture[topic + 2], mixture[topic + 3]
        for k in range(len(lifts)):
            lifts[k] = lifts[k] + w0 * t0[k] + w1 * t1[k] + w2 * t2[k] + w3 * t3[k]


@jit_nogil
def load_segments(evidence: KernelStruct, matrix: Array, rows: Array, weights: Array) -> None:
    """Sum the weighted terms, whose `rows` are in the flat `matrix` of a term table."""
    _sum_terms(evidence.values, evidence.lifts, evidence.input_rows, matrix, rows, weights)


@jit_vectorized
def _sum_terms(
    values: Array, lifts: Array, input_rows: Array, matrix: Array, rows: Array, weights: Array
) -> None:
    inputs.clear_rows(values, inputs.TREND, inputs.SEGMENT + 1)
    width, values[inputs.SEGMENT_SIZE, 0] = len(lifts), 0
    for term in range(len(rows)):
        if rows[term] != ZERO_ROW and weights[term] != 0:
            target = values[
                input_rows[term], : 1 if input_rows[term] == inputs.SEGMENT_SIZE else width
            ]
            add_scaled(target, matrix[rows[term] * width :], weights[term])
    shares, trends, segments = values[inputs.SHARE], values[inputs.TREND], values[inputs.SEGMENT]
    log_mean = ZERO
    for _ in range(100):  # it repeats only while the exponentials saturate
        for index in range(width):
            lifts[index] = shares[index] * compute_exp(trends[index] + segments[index] - log_mean)
        step = math.log(sum_values(lifts) / sum_values(shares))
        log_mean += f32(step)
        if abs(step) < 30:
            break
    for index in range(width):
        segments[index] -= log_mean
