"""Merges the shards' samples into a sequence that does not depend on a dated file's row order."""

import numpy as np

from streamnb import limits
from streamnb._jit.arrays import Array, compute_bounds, mix_hashes
from streamnb.features.order_batch import CONTINUES, OrderBatch
from streamnb.features.schema import FeatureSchema
from streamnb.features.vocabulary import Vocabulary, compute_checksums

# More rows of one time and one set of traits are several orders, as with dates and coarse traits.
_MAX_ORDER_ROWS = 64


def merge_samples(schema: FeatureSchema, samples: list[OrderBatch]) -> OrderBatch:
    """Sort whole orders by time. Undated ones go by their distance from the end of their sample."""
    samples = list(map(_drop_partial_time, samples))
    orders = OrderBatch.concatenate(samples)
    end_offsets = np.concatenate([np.arange(-len(sample), 0) for sample in samples])
    shards = np.repeat(np.arange(len(samples)), [len(sample) for sample in samples])
    starts = np.flatnonzero((orders.flags & CONTINUES == 0) | (np.diff(shards, prepend=-1) != 0))
    first_rows = np.repeat(starts, np.diff(starts, append=len(orders)))
    times = np.nan_to_num(orders.times)
    rows = np.lexsort((shards, end_offsets[first_rows], times))
    # Each row has a line, so no earlier time can be within the limit.
    rows = rows[times[rows] >= times[rows[-limits.SAMPLE_LINES :][:1]]]
    is_dated = ~np.isnan(orders.times[rows])
    dated = _sort_simultaneous_rows(schema, orders.take(rows[is_dated]))
    return OrderBatch.concatenate([orders.take(rows[~is_dated]), dated])


def _drop_partial_time(sample: OrderBatch) -> OrderBatch:
    """A full sample has only some rows of its earliest time, which depend on the row order."""
    if len(sample.weights) < limits.SAMPLE_LINES:
        return sample
    is_earliest = sample.times == sample.times.min()
    return sample.filter(~is_earliest) if is_earliest.mean() < 0.5 else sample


def _sort_simultaneous_rows(schema: FeatureSchema, orders: OrderBatch) -> OrderBatch:
    """Group the rows of each time by their traits, in an order that only their content decides."""
    trait_hashes = np.zeros(len(orders), np.int64)
    for vocabulary, codes in zip(schema.vocabularies, orders.codes.T, strict=True):
        trait_hashes = mix_hashes(trait_hashes + _hash_texts(vocabulary, codes.clip(0)))
    line_hashes = _hash_texts(schema.categories, orders.categories) + orders.weights.view(np.int64)
    row_hashes = np.diff(compute_bounds(mix_hashes(line_hashes))[orders.bounds])
    rows = np.lexsort((row_hashes, trait_hashes, orders.times))
    times, trait_hashes = orders.times[rows], trait_hashes[rows]
    sizes = np.diff(np.flatnonzero(_mark_changes(times, trait_hashes)), append=len(rows))
    parts = np.arange(len(rows)) - np.repeat(compute_bounds(sizes)[:-1], sizes)
    parts %= np.repeat(-(-sizes // _MAX_ORDER_ROWS), sizes)
    order_hashes = mix_hashes(mix_hashes(trait_hashes + parts))
    positions = np.lexsort((order_hashes, times))
    orders = orders.take(rows[positions])
    orders.flags[:] = CONTINUES * ~_mark_changes(times, order_hashes[positions])
    return orders


def _mark_changes(times: Array, hashes: Array) -> Array:
    is_changed: Array = np.diff(times, prepend=-1) != 0
    is_changed[1:] |= hashes[1:] != hashes[:-1]
    return is_changed


def _hash_texts(vocabulary: Vocabulary, codes: Array) -> Array:
    """Hash the values, because their codes depend on the order in which they first occurred."""
    distinct, indexes = np.unique(codes, return_inverse=True)
    return compute_checksums(vocabulary.decode(distinct))[indexes]
