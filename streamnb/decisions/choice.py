"""Chooses among a box's running promotions. These functions are pure."""

from collections.abc import Collection, Sequence
from typing import Any, cast

import numpy as np

from streamnb._jit.arrays import Array
from streamnb._jit.decorators import jit_with_gil

NONE_OMITTED = np.empty(0, np.int64)
_OMITTED = -1.0


def list_omitted_indexes(count: int, in_cart: Collection[int], shown: Sequence[int]) -> Array:
    """Return the ineligible indexes of `count` promotions. `shown` has the oldest first.

    If every promotion outside the cart was shown, the least recently shown one is eligible.
    """
    omitted = {*in_cart, *shown}
    if len(omitted) == count:
        latest_first = [index for index in dict.fromkeys(reversed(shown)) if index not in in_cart]
        omitted.difference_update(latest_first[-1:])
    return np.fromiter(omitted, np.int64, len(omitted)) if omitted else NONE_OMITTED


@jit_with_gil
def choose_promotion(
    probabilities: Array, indexes: Array, values: Array, omitted: Array, explore: float, draw: float
) -> tuple[int, float, float]:
    """Return a promotion that is not in `omitted`, its probability, and its propensity.

    Promotion i has `values[i]` and `probabilities[indexes[i]]`. The best has the highest product
    or, if all products are 0, the highest value. Tied ones are equally likely. With the chance
    `explore`, every eligible one is. `draw` is uniform in [0, 1).
    """
    scores, has_scores = np.empty(len(values)), False
    for index in range(len(values)):
        scores[index] = probabilities[indexes[index]] * values[index]
    for index in omitted:
        scores[index] = _OMITTED
    for score in scores:
        has_scores |= bool(score > 0)
    best_score, best_count, eligible_count = 0.0, 0, len(values) - len(omitted)
    for index in range(len(values)):
        if not has_scores and scores[index] != _OMITTED:
            scores[index] = values[index]
        if scores[index] > best_score:
            best_score, best_count = scores[index], 0
        best_count += scores[index] == best_score
    if draw < explore:
        min_score, rank = 0.0, min(int(draw / explore * eligible_count), eligible_count - 1)
    else:
        rank = min(int((draw - explore) / (1 - explore) * best_count), best_count - 1)
        min_score = best_score
    chosen = -1
    while rank >= 0:
        chosen += 1
        rank -= scores[chosen] >= min_score
    greedy_chance = (1 - explore) / best_count if scores[chosen] == best_score else 0.0
    return chosen, probabilities[indexes[chosen]], greedy_chance + explore / eligible_count


def choose_by_value(
    values: Array, omitted: Array, explore: float, draw: float
) -> tuple[int, float]:
    """Like `choose_promotion` without probabilities. It never waits for the compiler."""
    choose = cast(Any, choose_promotion).py_func
    index, _, propensity = choose(
        np.zeros(1), np.zeros(len(values), np.int64), values, omitted, explore, draw
    )
    return index, float(propensity)
