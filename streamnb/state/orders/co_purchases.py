"""How often two categories are in one order, in a table of bounded size.

The row of category a has the weight of each category that was bought with it. Its ORDER_CELL has
the weight that a category in all of those orders would have.
"""

import math
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from streamnb import limits
from streamnb._jit.arrays import Array, compute_bounds
from streamnb._jit.decorators import jit_nogil
from streamnb._jit.hash_index import mix_hash
from streamnb.state.code_mapping import CodeReader, CodeWriter
from streamnb.state.count_table import CountRows, CountTable
from streamnb.state.orders.changes import ORDER_CELL, Baskets
from streamnb.state.sparse_table import count_orders

# The size is checked after every so many written cells, so that chunking cannot affect it.
_CHECK_INTERVAL_CELLS = 2**17
_WEIGHT_UNIT = 2.0**-14  # multiples of this add and subtract without rounding


class CoPurchaseTable(CountTable):
    """A row's key is the code of its category."""

    written_count, is_bounded = 0, True

    def add_baskets(self, baskets: Baskets) -> None:
        sizes = np.diff(baskets.bounds)
        if not len(sizes) or sizes.max() < 2:
            return
        cell_counts = sizes * np.minimum(sizes, limits.CO_PURCHASE_PARTNERS + 1)
        totals = self.written_count + compute_bounds(cell_counts)
        checks = (np.flatnonzero(np.diff(totals // _CHECK_INTERVAL_CELLS)) + 1).tolist()
        checksums = self.schema.categories.get_checksums()
        for index, (start, stop) in enumerate(pairwise([0, *checks, len(sizes)])):
            cell_count = int(totals[stop] - totals[start])
            arguments = _list_pairs(baskets, start, stop, checksums, cell_count)
            count_orders(self.struct, *arguments, self.half_life)
            # Counting after every batch compiles the kernel with the first basket, not mid-stream.
            is_full = self.is_bounded and self.cell_count > limits.CO_PURCHASE_CELLS
            if is_full and index < len(checks):
                self._drop_weak_pairs()
        self.written_count = int(totals[-1])

    def _drop_weak_pairs(self) -> None:
        """Keep the stronger half, by decayed weight if the orders are dated."""
        keys = self.keys
        bounds, categories, cumulative, decayed = self.read_rows(keys)
        strengths = decayed if decayed.any() else cumulative
        is_kept = (strengths > max(np.median(strengths), 0)) | (categories == ORDER_CELL)
        self.reset(self.landmark, 64 + 2 * int(is_kept.sum()))
        cells = categories[is_kept], cumulative[is_kept], decayed[is_kept]
        self.add_rows(keys, CountRows(compute_bounds(is_kept)[bounds], *cells))

    def serialize(self, writer: CodeWriter) -> dict[str, Any]:
        numbers = writer.write_categories(self.keys)
        order = np.argsort(numbers)
        rows = self.serialize_rows(writer, self.keys[order], numbers[order, None])
        return {"landmark": self.landmark, "rows": rows, "written_count": self.written_count}

    def deserialize(self, fields: Mapping[str, Any], reader: CodeReader) -> None:
        rows, self.written_count = fields["rows"], fields["written_count"]
        self.reset(fields["landmark"], 64 + 3 * len(rows["counts"]))
        keys = reader.read_categories(rows["keys"][:, 0]).astype(np.int64)
        self.deserialize_rows(reader, keys, rows)


@jit_nogil
def _shuffle_by_content(categories: Array, checksums: Array) -> Array:
    """Return `categories` in a pseudorandom order that depends only on their names."""
    salt, gap = 0, 1
    for category in categories:
        salt += checksums[category]
    shuffled, ranks = categories.copy(), np.empty(len(categories), np.int64)
    for index, category in enumerate(categories):
        ranks[index] = mix_hash(mix_hash(salt, 0), checksums[category])
    while gap < len(ranks) // 3:
        gap = 3 * gap + 1
    while gap:  # Shell sort, which compiles much faster than np.argsort
        for end in range(gap, len(ranks)):
            rank, category, index = ranks[end], shuffled[end], end
            while index >= gap and ranks[index - gap] > rank:
                ranks[index], shuffled[index] = ranks[index - gap], shuffled[index - gap]
                index -= gap
            ranks[index], shuffled[index] = rank, category
        gap //= 3
    return shuffled


@jit_nogil
def _list_pairs(
    baskets: Baskets, start: int, stop: int, checksums: Array, cell_count: int
) -> tuple[Array, Array, Array, Array, Array]:
    """Return the arguments of `count_orders`, with a row for each category of these baskets.

    In a large order, the categories form a ring, and each is paired with its nearest neighbours.
    """
    row_count = baskets.bounds[stop] - baskets.bounds[start]
    keys, bounds = np.empty((1, row_count), np.int64), np.zeros(row_count + 1, np.int64)
    partners, weights = np.empty(cell_count, np.int32), np.empty(cell_count)
    times, row, end = np.empty(row_count), 0, 0
    for basket in range(start, stop):
        members = baskets.categories[baskets.bounds[basket] : baskets.bounds[basket + 1]]
        size = len(members)
        partner_count = min(size - 1, limits.CO_PURCHASE_PARTNERS)
        if partner_count < size - 1:
            members = _shuffle_by_content(members, checksums)
        weight = baskets.signs[basket] / math.sqrt(max(size, 1))
        pair_weight = round(weight / _WEIGHT_UNIT) * _WEIGHT_UNIT
        order_weight = (
            round(weight * partner_count / max(size - 1, 1) / _WEIGHT_UNIT) * _WEIGHT_UNIT
        )
        for member in range(size):
            other = member - partner_count // 2
            other += size * (other < 0)
            for _ in range(partner_count + 1):
                partners[end] = ORDER_CELL if other == member else members[other]
                weights[end] = order_weight if other == member else pair_weight
                end, other = end + 1, (other + 1) * (other + 1 < size)
            keys[0, row], times[row], bounds[row + 1] = members[member], baskets.times[basket], end
            row += 1
    return keys, bounds, partners, weights, times
