"""The chance of each category given a category in the cart, cached for one state of the counts."""

import numpy as np
from numba import int64

from streamnb._jit.arrays import Array, ensure_capacity
from streamnb._jit.decorators import jit_nogil, jit_vectorized
from streamnb._jit.hash_index import ABSENT
from streamnb._jit.structs import KernelStruct, allocate_struct, define_array, define_struct
from streamnb._jit.vector_math import ZERO, f32
from streamnb.scoring.basket import inputs
from streamnb.state.aggregated_counts import TABLE_SUM
from streamnb.state.orders.reading import add_order_row

MAX_CACHED_PARTNERS = 2_000_000
_PRIOR_WEIGHT = 1.0  # of popularity, in co-purchase weights: about three orders
_PARTNER = np.dtype([("index", "u4"), ("chance", "f4"), ("root", "f4")])
_ITEM = np.dtype([("start", "i8"), ("end", "i8"), ("prior_share", "f8")])

CART_CACHE = define_struct(
    pair_sum=TABLE_SUM,
    order_scales=define_array(np.float32),  # see Population
    items=define_array(_ITEM),  # by category index. The start is ABSENT until it is cached.
    partners=define_array(_PARTNER),
    partner_count=int64,
    weights=define_array(np.float32),  # by category index; zero between calls
)


@jit_nogil
def create_cart_cache(pair_sum: KernelStruct, order_scales: Array) -> KernelStruct:
    cache, category_count = allocate_struct(CART_CACHE), len(order_scales)
    cache.pair_sum, cache.order_scales = pair_sum, order_scales
    cache.items, cache.partners = np.empty(category_count, _ITEM), np.empty(0, _PARTNER)
    cache.weights = np.zeros(category_count, np.float32)
    _evict_items(cache)
    return cache


@jit_nogil
def _evict_items(cache: KernelStruct) -> None:
    cache.partner_count = 0
    for item in cache.items:
        item["start"] = ABSENT


@jit_nogil
def _cache_item(cache: KernelStruct, index: int) -> None:
    if cache.partner_count > MAX_CACHED_PARTNERS:
        _evict_items(cache)
    pair_sum, weights, start = cache.pair_sum, cache.weights, cache.partner_count
    own_code = pair_sum.category_codes[index]
    total = add_order_row(pair_sum, own_code, weights, weights[:0]).order_cell
    for code in range(pair_sum.alias_count):
        if pair_sum.category_indexes[code] == index and code != own_code:
            total += add_order_row(pair_sum, code, weights, weights[:0]).order_cell
    scale, weights[index] = 1 / (max(total, 0.0) + _PRIOR_WEIGHT), 0
    cache.partners = ensure_capacity(cache.partners, start + len(weights) + 1)
    cache.partner_count += _drain_weights(
        weights, cache.order_scales, scale, cache.partners[start:]
    )
    item = cache.items[index]
    item["start"], item["end"], item["prior_share"] = (
        start,
        cache.partner_count,
        _PRIOR_WEIGHT * scale,
    )


@jit_vectorized
def _drain_weights(weights: Array, order_scales: Array, scale: float, partners: Array) -> int:
    """List the positive `weights` as chances, and zero all of them. Return how many there are."""
    count = 0
    for index in range(len(weights)):
        partners[count]["index"] = index
        count += weights[index] > 0
    for position in range(count):
        partner = partners[position]
        partner["chance"] = weights[partner["index"]] * order_scales[partner["index"]] * f32(scale)
        partner["root"] = np.sqrt(partner["chance"])
    for index in range(len(weights)):
        weights[index] = ZERO
    return count


@jit_vectorized
def _add_partners(partners: Array, share: float, values: Array) -> None:
    means, maxima = values[inputs.CART_MEAN], values[inputs.CART_MAX]
    roots = values[inputs.CART_ROOT]
    for position in range(len(partners)):
        partner = partners[position]
        index, chance = partner["index"], partner["chance"]
        means[index] += f32(share) * chance
        maxima[index] = max(maxima[index], chance)
        roots[index] += f32(share) * partner["root"]


@jit_nogil
def load_cart(cache: KernelStruct, cart: Array, values: Array) -> bool:
    """Fill the cart's rows of `values`, given category indexes. Return whether there are any."""
    if not len(cart):
        return False
    inputs.clear_rows(values, inputs.CART_MEAN, inputs.CART_ROOT + 1)
    prior_share = 0.0
    for index in cart:
        item = cache.items[index]
        if item["start"] == ABSENT:
            _cache_item(cache, index)
        _add_partners(cache.partners[item["start"] : item["end"]], 1 / len(cart), values)
        prior_share += item["prior_share"] / len(cart)
    values[inputs.CART_SIZE, 0], values[inputs.CART_PRIOR, 0] = len(cart), prior_share
    return True
