"""The fitted parameters of the basket scorer, and the forward pass of its networks."""

import numpy as np
from msgspec import Struct, field

from streamnb._jit.arrays import Array
from streamnb._jit.decorators import jit_vectorized
from streamnb._jit.hash_index import ABSENT
from streamnb._jit.vector_math import ONE, ZERO, compute_exp
from streamnb.scoring.basket.inputs import LONG_TERM, MODES, is_constant_row
from streamnb.state.aggregated_counts import AggregatedCounts

HIDDEN_UNITS = 16
TOPIC_COUNT, MAX_TOPIC_LEVEL = 16, 127
# The shares of returning customers' orders that follow their recent, decayed and cumulative order
# counts, and that follow nothing.
DEFAULT_VISIT_WEIGHTS = (0.0, 0.5, 0.4, 0.1)
_MAX_LOGIT = np.float32(14)  # so that no probability rounds to 1
_GROUP_SIZE = 4  # the inputs that the forward pass adds at once


class Network(Struct):
    """Adds a linear unit and a layer of rectified units to the logit of `inputs.fill_inputs`."""

    mode: int
    inputs: Array  # row numbers
    # By unit, of which the last is the linear one: the input weights, the bias, the output weight.
    weights: Array
    # The lowest and the highest value of each input in training. A network cannot extrapolate.
    bounds: Array


class BasketFit(Struct, frozen=True):
    networks: list[Network] = []  # a mode without one uses the uncorrected estimate
    topic_categories: list[str] = []
    # By topic and category: the square root of p(topic | category), in MAX_TOPIC_LEVEL steps.
    topic_levels: Array = field(default_factory=lambda: np.zeros((TOPIC_COUNT, 0), np.int64))
    topic_shares: Array = field(default_factory=lambda: np.full(TOPIC_COUNT, 1 / TOPIC_COUNT))
    visit_weights: Array = field(default_factory=lambda: np.array(DEFAULT_VISIT_WEIGHTS))
    returning_share: float = 1.0  # of the orders that have a customer
    aliases: dict[str, str] = {}  # at the fit
    alias_scales: dict[str, float] = {}  # by category: its `Population.order_scales`, if not 1

    def find_invalid_field(self) -> str | None:
        if self.topic_levels.shape != (TOPIC_COUNT, len(self.topic_categories)):
            return "topic_levels"
        if self.topic_shares.shape != (TOPIC_COUNT,):
            return "topic_shares"
        if self.visit_weights.shape != (len(DEFAULT_VISIT_WEIGHTS),):
            return "visit_weights"
        for network in self.networks:
            shape = HIDDEN_UNITS + 1, network.inputs.size + 2
            if network.mode not in MODES or network.weights.shape != shape:
                return "networks"
            if network.bounds.shape != (2, network.inputs.size):
                return "networks"
        return None

    def pack_networks(self, row_count: int) -> tuple[Array, Array]:
        """Return the `rows` and `weights` of `apply_network` by mode.

        The rows that vary by column end at an ABSENT. The constant ones follow, up to another.
        The bounds follow the weights of the units.
        """
        width = row_count + 2 * _GROUP_SIZE
        rows = np.full((max(MODES) + 1, width), ABSENT)
        weights = np.zeros((len(rows), HIDDEN_UNITS + 3, width + 2), np.float32)
        for network in self.networks:
            input_rows = network.inputs.clip(0, row_count - 1)
            is_constant = np.array(
                [is_constant_row(row) and network.mode != LONG_TERM for row in input_rows.tolist()],
                bool,
            )
            varying_count = int(np.count_nonzero(~is_constant))
            padded_count = -(-varying_count // _GROUP_SIZE) * _GROUP_SIZE
            positions = np.where(
                is_constant, padded_count + is_constant.cumsum(), (~is_constant).cumsum() - 1
            )
            rows[network.mode, :padded_count] = 0
            rows[network.mode, positions] = input_rows
            weights[network.mode][:-2, [*positions, -2, -1]] = network.weights
            weights[network.mode, -2:] = [[-np.inf], [np.inf]]
            weights[network.mode][-2:, positions] = network.bounds
        return rows, weights


def convert_topic_levels(levels: Array) -> Array:
    """Return p(topic | category)."""
    chances: Array = levels**2 + 0.1
    chances /= chances.sum(axis=0)
    return chances


def build_topics(
    levels: Array, shares: Array, category_codes: Array, counts: AggregatedCounts
) -> tuple[Array, Array]:
    """Return p(topic | category) by topic and category index, and p(topic).

    `levels` has a column for each of `category_codes`. Any other category favours no topic.
    """
    indexes, shares = counts.get_category_indexes(category_codes), shares.astype(np.float32)
    topics = np.repeat(shares[:, None], len(counts.category_codes), axis=1)
    topics[:, indexes[indexes != ABSENT]] = convert_topic_levels(levels[:, indexes != ABSENT])
    return topics, shares


@jit_vectorized
def apply_network(
    rows: Array, weights: Array, inputs: Array, logits: Array, sums: Array, width: int
) -> None:
    """Correct `logits`, and convert them to probabilities. `sums` is two rows of scratch space."""
    column_count = width
    for position, row in enumerate(rows):
        if row == ABSENT:
            column_count = 1
            continue
        values, low, high = inputs[row], weights[-2, position], weights[-1, position]
        for column in range(column_count):
            values[column] = min(max(values[column], low), high)
    for unit in range(
        0, (HIDDEN_UNITS + 1) * (rows[0] != ABSENT), 2
    ):  # two units share their loads
        a, b = weights[unit], weights[min(unit + 1, HIDDEN_UNITS)]
        a_sums, b_sums, a_bias, b_bias, end = sums[0], sums[1], a[-2], b[-2], 0
        while rows[end] != ABSENT:
            end += _GROUP_SIZE
        for position in range(end + 1, len(rows)):
            if rows[position] == ABSENT:
                break
            a_bias += a[position] * inputs[rows[position], 0]
            b_bias += b[position] * inputs[rows[position], 0]
        for k in range(width):
            a_sums[k], b_sums[k] = a_bias, b_bias
        for i in range(0, end, _GROUP_SIZE):
            r0, r1, r2, r3 = (
                inputs[rows[i]],
                inputs[rows[i + 1]],
                inputs[rows[i + 2]],
                inputs[rows[i + 3]],
            )
            a0, a1, a2, a3, b0, b1, b2, b3 = (
                a[i],
                a[i + 1],
                a[i + 2],
                a[i + 3],
                b[i],
                b[i + 1],
                b[i + 2],
                b[i + 3],
            )
            for k in range(width):
                x0, x1, x2, x3 = r0[k], r1[k], r2[k], r3[k]
                a_sums[k] = a_sums[k] + a0 * x0 + a1 * x1 + a2 * x2 + a3 * x3
                b_sums[k] = b_sums[k] + b0 * x0 + b1 * x1 + b2 * x2 + b3 * x3
        floor, a_output, b_output = ZERO, a[-1], b[-1]
        if unit == HIDDEN_UNITS:
            floor, b_output = np.float32(-np.inf), ZERO
        for k in range(width):
            logits[k] += a_output * max(a_sums[k], floor) + b_output * max(b_sums[k], ZERO)
    for column in range(width):
        logits[column] = ONE / (ONE + compute_exp(-min(logits[column], _MAX_LOGIT)))
