"""Selects the categories that a network is applied to, and computes their inputs."""

import numpy as np

from streamnb._jit.arrays import Array
from streamnb._jit.decorators import jit_no_alloc, jit_nogil, jit_vectorized
from streamnb._jit.intrinsics import reinterpret_bits
from streamnb._jit.structs import KernelStruct
from streamnb._jit.vector_math import ZERO, f32
from streamnb.scoring.basket import inputs
from streamnb.scoring.basket.inputs import HAS_CART, HAS_CUSTOMER, PERSONAL_START

_HISTOGRAM_SHIFT = 20  # a bin is an eighth of a doubling
_HISTOGRAM_SAMPLES = 1_024


@jit_vectorized
def estimate_chances(
    values: Array, lifts: Array, mode: int, prior_orders: float, scores: Array
) -> None:
    """Fill `scores` with a cheap and rough estimate of each category's probability."""
    for index in range(len(scores)):
        scores[index] = lifts[index]
    shares = values[inputs.SHARE]
    if mode & HAS_CUSTOMER:
        counts, decayed = values[PERSONAL_START], values[PERSONAL_START + inputs.DECAYED_COUNT]
        orders = (
            values[PERSONAL_START + inputs.ORDERS, 0]
            + values[PERSONAL_START + inputs.DECAYED_ORDERS, 0]
        )
        topic_lifts, scale = values[inputs.TOPIC_LIFT], f32(1 / (orders + prior_orders))
        prior_weight = f32(prior_orders / 2)
        for k in range(len(scores)):
            lift = max(counts[k] + decayed[k], ZERO) / shares[k] + prior_weight * (
                f32(1) + topic_lifts[k]
            )
            scores[k] *= lift * scale
    if mode & HAS_CART:
        means, maxima = values[inputs.CART_MEAN], values[inputs.CART_MAX]
        for k in range(len(scores)):
            scores[k] += (means[k] + f32(0.25) * maxima[k]) * np.sqrt(lifts[k] / shares[k])


@jit_nogil
def select_best(scores: Array, target_count: int, candidates: Array) -> int:
    """List the indexes of about `target_count` of the highest positive `scores`. Return how many.

    There are at least a quarter as many, unless that is more than all positive ones.
    """
    stride, histogram = max(len(scores) // _HISTOGRAM_SAMPLES, 1), np.zeros(2**11, np.int32)
    for index in range(0, len(scores), stride):
        histogram[reinterpret_bits(max(scores[index], ZERO)) >> _HISTOGRAM_SHIFT & 2**11 - 1] += (
            stride
        )
    level, count = len(histogram), 0
    while level > 0 and count < target_count:
        level, count = level - 1, count + histogram[level - 1]
    count = _list_above(
        scores, reinterpret_bits(np.int32(max(level << _HISTOGRAM_SHIFT, 1))), candidates
    )
    if 4 * count < target_count and level:  # the sampled scores were unlike the others
        return _list_above(scores, reinterpret_bits(np.int32(1)), candidates)
    return count


@jit_no_alloc
def _list_above(scores: Array, threshold: float, candidates: Array) -> int:
    count = 0
    for index in range(len(scores)):
        if scores[index] >= threshold:
            candidates[count], count = index, count + 1
    return count


@jit_vectorized
def _gather_columns(values: Array, raw: Array, mode: int, candidates: Array, width: int) -> None:
    count, first = len(candidates), candidates[0]
    is_range = candidates[-1] - first == count - 1
    for row in range(len(values) if mode & HAS_CUSTOMER else inputs.TOPIC_LIFT):
        if inputs.CART_MEAN <= row < inputs.TOPIC_LIFT and not mode & HAS_CART:
            continue
        source, target, start = values[row], raw[row], count
        if inputs.is_constant_row(row):
            start = 0
        elif is_range:
            source = source[first:]
            for column in range(count):
                target[column] = source[column]
        else:
            for column in range(count):
                target[column] = source[np.uint32(candidates[column])]
        value, rest = source[0], target[start:width]
        for column in range(len(rest)):
            rest[column] = value


@jit_nogil
def load_inputs(evidence: KernelStruct, mode: int, candidates: Array) -> int:
    """Fill the inputs and logits of up to BATCH_WIDTH ascending `candidates`.

    Returns the number of filled columns, which is a whole number of vectors.
    """
    width, raw = (len(candidates) + 31) // 32 * 32, evidence.raw
    _gather_columns(evidence.values, raw, mode, candidates, width)
    parameters = evidence.prior_orders, evidence.has_single_lines
    inputs.fill_inputs(
        raw, evidence.inputs, evidence.logits, width, mode, parameters[0], parameters[1]
    )
    return width
