"""Converts counts to the inputs of a network, and to the estimate that the network corrects.

`raw` and `inputs` have the same rows. A column is one category of a query, or one customer of an
audience. The row numbers and the formulas are part of the snapshot format.
"""

import numpy as np

from streamnb._jit.arrays import Array
from streamnb._jit.decorators import jit_compatible, jit_inline, jit_vectorized
from streamnb._jit.vector_math import HALF, ONE, ZERO, compute_exp, compute_log, f32
from streamnb.features.schema import FeatureSchema

# A mode says which evidence there is, and each has its own network.
ANONYMOUS, HAS_CUSTOMER, HAS_CART = 0, 1, 2
LONG_TERM = 4 | HAS_CUSTOMER  # for audiences: any order of the next weeks, at any place and hour
MODES = (ANONYMOUS, HAS_CUSTOMER, HAS_CART, HAS_CUSTOMER | HAS_CART, LONG_TERM)

(
    SHARE,  # of all orders that contain the category
    TREND,  # the blend's weighted terms over the order counts: those without a factor,
    SEGMENT,  # and those of the factors without the customer
    SEGMENT_SIZE,  # the log ratio of those factors' order size to the mean
    CART_MEAN,  # of the chance of the category, given each category in the cart
    CART_MAX,
    CART_ROOT,  # the mean of its square root
    CART_SIZE,
    CART_PRIOR,  # the mean share of that chance which popularity supplies
    TOPIC_LIFT,
    CUSTOMER_SIZE,  # the categories of the customer's orders, summed
    RECENT_COUNT,
    RECENT_ORDERS,
    REPEAT_COUNT,  # an input only
    PERSONAL_START,
) = range(15)
# From PERSONAL_START, the customer's factor has these rows, and then each joint factor with it.
COUNT, DECAYED_COUNT, ORDERS, DECAYED_ORDERS, PERSONAL_ROWS = range(5)
NOT_GIVEN = -1.0  # as ORDERS of a joint factor

_MIN_RECENT_COUNT = f32(2.0**-30)  # 90 days ago
_MAX_PROBABILITY, _MIN_PROBABILITY = f32(1 - 1e-6), f32(1e-12)
_PRIOR_ORDERS = f32(3)  # moves a decayed or joint share towards the customer's cumulative one
_MIN_CART_LIFT = f32(0.1)


def list_personal_factors(schema: FeatureSchema) -> list[int]:
    """Return the customer's factor, and the joint factors that contain it."""
    return [
        index for index, traits in enumerate(schema.factors) if schema.settings.customer in traits
    ]


def count_rows(schema: FeatureSchema) -> int:
    return PERSONAL_START + PERSONAL_ROWS * len(list_personal_factors(schema))


def list_mode_rows(mode: int, row_count: int) -> list[int]:
    """Return the rows that have a value in `mode`."""
    if mode == LONG_TERM:
        customer_rows = range(PERSONAL_START, PERSONAL_START + PERSONAL_ROWS)
        return [SHARE, TREND, TOPIC_LIFT, CUSTOMER_SIZE, REPEAT_COUNT, *customer_rows]
    rows = list(range(TOPIC_LIFT if mode & HAS_CART else CART_MEAN))
    return [*rows, *range(TOPIC_LIFT, row_count)] if mode & HAS_CUSTOMER else rows


@jit_compatible
def is_constant_row(row: int) -> bool:
    """Return whether `row` is the same for all categories of a query."""
    if row >= PERSONAL_START:
        return (row - PERSONAL_START) % PERSONAL_ROWS >= ORDERS
    return row in (SEGMENT_SIZE, CART_SIZE, CART_PRIOR, CUSTOMER_SIZE, RECENT_ORDERS)


@jit_inline
def _shrink_share(count: float, orders: float, prior: float, prior_orders: float) -> float:
    share = (max(count, ZERO) + prior_orders * prior) / (max(orders, ZERO) + prior_orders)
    return min(share, _MAX_PROBABILITY)


@jit_vectorized
def clear_rows(values: Array, start: int, stop: int) -> None:
    for row in range(start, stop):
        target = values[row]
        for index in range(len(target)):
            target[index] = ZERO


@jit_vectorized
def _fill_logs(target: Array, source: Array, addend: float, width: int) -> None:
    for column in range(width):
        target[column] = compute_log(max(source[column] + f32(addend), _MIN_PROBABILITY))


@jit_vectorized
def _fill_shares(
    target: Array, counts: Array, orders: Array, priors: Array, prior_orders: float, width: int
) -> None:
    for k in range(width):
        target[k] = _shrink_share(counts[k], orders[k], priors[k], f32(prior_orders))


@jit_vectorized
def _fill_ages(target: Array, recent_counts: Array, width: int) -> None:
    """Convert a count with a short half-life to about the log of the half-lives since."""
    for column in range(width):
        age = -compute_log(min(max(recent_counts[column], ZERO), f32(8)) + _MIN_RECENT_COUNT)
        target[column] = compute_log(ONE + max(age, ZERO) * f32(2)) + min(age, ZERO)


@jit_vectorized
def _fill_cart_lifts(target: Array, chances: Array, shares: Array, width: int) -> None:
    for column in range(width):
        target[column] = compute_log(chances[column] / shares[column] + _MIN_CART_LIFT)


@jit_vectorized
def _fill_cart_inputs(raw: Array, inputs: Array, width: int) -> None:
    shares, priors, roots, means = raw[SHARE], raw[CART_PRIOR], raw[CART_ROOT], raw[CART_MEAN]
    squares, mean_inputs, prior_inputs = inputs[CART_SIZE], inputs[CART_MEAN], inputs[CART_PRIOR]
    for column in range(width):
        mean_inputs[column] = compute_log(means[column] / shares[column] + priors[column])
    for column in range(width):
        squares[column] = roots[column] * roots[column]
    _fill_cart_lifts(inputs[CART_ROOT], squares, shares, width)
    _fill_cart_lifts(inputs[CART_MAX], raw[CART_MAX], shares, width)
    _fill_logs(inputs[CART_SIZE], raw[CART_SIZE], 0.0, 1)
    _fill_logs(prior_inputs, priors, 0.0, 1)


@jit_vectorized
def _fill_customer_inputs(
    raw: Array,
    inputs: Array,
    width: int,
    row_count: int,
    total_width: int,
    prior_orders: float,
    shares: Array,
) -> None:
    """Also fills `shares` with the customer's shrunk share of orders with the category."""
    priors, sizes, orders = inputs[TOPIC_LIFT], inputs[CUSTOMER_SIZE], raw[PERSONAL_START + ORDERS]
    lifts, all_shares, totals = raw[TOPIC_LIFT], raw[SHARE], raw[CUSTOMER_SIZE]
    for column in range(width):
        priors[column] = all_shares[column] * HALF * (ONE + lifts[column])
    for column in range(total_width):
        sizes[column] = compute_log((max(totals[column], ZERO) + ONE) / (orders[column] + ONE))
    _fill_shares(shares, raw[PERSONAL_START + COUNT], orders, priors, prior_orders, width)
    _fill_logs(inputs[TOPIC_LIFT], lifts, 0.05, width)
    _fill_logs(inputs[REPEAT_COUNT], raw[PERSONAL_START + COUNT], 1.0, width)
    for start in range(PERSONAL_START, row_count, PERSONAL_ROWS):
        cumulative, decayed = shares, inputs[start + DECAYED_ORDERS]
        if start > PERSONAL_START:
            cumulative = inputs[start + ORDERS]
            counts = raw[start + COUNT]
            _fill_shares(cumulative, counts, raw[start + ORDERS], shares, _PRIOR_ORDERS, width)
        counts, orders = raw[start + DECAYED_COUNT], raw[start + DECAYED_ORDERS]
        _fill_shares(decayed, counts, orders, cumulative, _PRIOR_ORDERS, width)
        _fill_logs(inputs[start + COUNT], cumulative, 0.0, width)
        _fill_logs(inputs[start + DECAYED_COUNT], decayed, 0.0, width)
        _fill_logs(inputs[start + ORDERS], raw[start + ORDERS], 2.0, total_width)
        _fill_logs(inputs[start + DECAYED_ORDERS], orders, 1.0, total_width)


@jit_vectorized
def fill_inputs(
    raw: Array,
    inputs: Array,
    logits: Array,
    width: int,
    mode: int,
    prior_orders: float,
    has_single_lines: bool,
) -> None:
    """Fill `inputs`, and `logits` with buy-again or popularity, times the lifts of the rest.

    `prior_orders` moves a customer's shares towards those of similar customers. Except in
    LONG_TERM, a constant row is filled only in its first column.
    """
    for row in (TREND, SEGMENT, SEGMENT_SIZE):
        source, target = raw[row], inputs[row]
        for column in range(width):
            target[column] = source[column]
    _fill_logs(inputs[SHARE], raw[SHARE], 0.0, width)
    shares, cart_weight = raw[SHARE], ZERO
    if mode & HAS_CUSTOMER:
        row_count = PERSONAL_START + PERSONAL_ROWS if mode == LONG_TERM else len(raw)
        total_width = width if mode == LONG_TERM else 1
        _fill_customer_inputs(raw, inputs, width, row_count, total_width, prior_orders, logits)
        _fill_ages(inputs[RECENT_COUNT], raw[RECENT_COUNT], width)
        _fill_ages(inputs[RECENT_ORDERS], raw[RECENT_ORDERS], 1)
        shares = raw[REPEAT_COUNT]
        for column in range(width):
            shares[column] = logits[column]
    if mode & HAS_CART:
        _fill_cart_inputs(raw, inputs, width)
        cart_weight = HALF if mode & HAS_CUSTOMER else ONE
    trends, segments, cart_lifts = raw[TREND], raw[SEGMENT], inputs[CART_MEAN]
    for column in range(width):
        logits[column] = trends[column] + segments[column] + cart_weight * cart_lifts[column]
    if has_single_lines:  # the probabilities sum to 1, so a lift multiplies them and not the odds
        for column in range(width):
            share = min(shares[column] * compute_exp(logits[column]), _MAX_PROBABILITY)
            logits[column] = compute_log(max(share / (ONE - share), _MIN_PROBABILITY))
    else:
        for column in range(width):
            logits[column] += compute_log(shares[column] / (ONE - shares[column]))


def create_buffers(row_count: int, width: int) -> tuple[Array, Array, Array]:
    """Return `raw`, `inputs` and `logits`."""
    raw, inputs = np.zeros((2, row_count, width), np.float32)
    return raw, inputs, np.zeros(width, np.float32)
