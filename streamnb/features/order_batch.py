"""Encoded orders in columnar form."""

from collections.abc import Collection, Sequence

import numpy as np
from msgspec import Struct

from streamnb._jit.arrays import Array, compute_bounds

# Bits of OrderBatch.flags
CONTINUES = 1  # a further row of the preceding order
REFUND = 2  # subtracts what it names, and does not affect the trend
CORRECTION = 4  # retracts or adds lines of an earlier order, at that order's time
# A row is a whole order and its lines, except with one of these. A negative one is subtracted.
EXTENDS = 8  # its lines belong to the last order
LINES_ONLY = 16  # it does not affect the order counts
ORDER_ONLY = 32  # it does not affect the line counts
RETRACTION = 64  # with ORDER_ONLY: it reverses the same row without this bit
NEAR_CUT = 128  # in a sample: other lines of its order may be elsewhere

# In the other bits, a correction has the number of factor additions since its order was counted.
AGE_SHIFT, MAX_AGE = 8, 31
FLAGS_DTYPE = np.uint16
NO_ID = 0  # the hash of a missing event id or order key

# Joint factors, or RECENCY_FACTOR, that were added to the model, each with the age from which it
# does not count a row.
type InactiveFactors = Collection[tuple[int, int]]


class OrderBatch(Struct):
    """Row i has the lines from bounds[i] up to bounds[i + 1]."""

    codes: np.ndarray  # int32, with a column for each trait
    times: np.ndarray  # NaN if unknown
    flags: np.ndarray
    bounds: np.ndarray  # int64, starting at 0
    categories: np.ndarray  # int32, for each line
    weights: np.ndarray  # for each line; negative to subtract
    order_keys: np.ndarray  # NO_ID, unless an order can have rows that are not adjacent

    def __len__(self) -> int:
        return len(self.times)

    @classmethod
    def create_empty(cls, trait_count: int) -> OrderBatch:
        codes, flags = np.empty((0, trait_count), np.int32), np.empty(0, FLAGS_DTYPE)
        lines = np.zeros(1, np.int64), np.empty(0, np.int32), np.empty(0)
        return cls(codes, np.empty(0), flags, *lines, np.empty(0, np.int64))

    @classmethod
    def concatenate(cls, batches: Sequence[OrderBatch]) -> OrderBatch:
        if len(batches) == 1:
            return batches[0]
        return cls(
            np.concatenate([batch.codes for batch in batches]),
            np.concatenate([batch.times for batch in batches]),
            np.concatenate([batch.flags for batch in batches]),
            compute_bounds(np.concatenate([batch.sizes for batch in batches])),
            np.concatenate([batch.categories for batch in batches]),
            np.concatenate([batch.weights for batch in batches]),
            np.concatenate([batch.order_keys for batch in batches]),
        )

    @property
    def sizes(self) -> Array:
        """The line count of each row."""
        sizes: Array = self.bounds[1:] - self.bounds[:-1]
        return sizes

    @property
    def line_weights(self) -> Array:
        """The weights that change the line counts."""
        is_line = self.flags & ORDER_ONLY == 0
        return self.weights if is_line.all() else self.weights[np.repeat(is_line, self.sizes)]

    @property
    def starts(self) -> Array:
        """The first row of each order."""
        return np.flatnonzero(self.flags & (CONTINUES | ORDER_ONLY) == 0)

    def list_purchased_categories(self) -> Array:
        """Return the category of each line that adds to the line counts."""
        lines = self.filter(self.flags & ORDER_ONLY == 0)
        categories: Array = lines.categories[lines.weights > 0]
        return categories

    def slice(self, start: int, stop: int) -> OrderBatch:
        """Return a view of the rows from `start` up to `stop`."""
        if start == 0 and stop == len(self):
            return self
        first_line, end_line = self.bounds[start], self.bounds[stop]
        return OrderBatch(
            self.codes[start:stop],
            self.times[start:stop],
            self.flags[start:stop],
            self.bounds[start : stop + 1] - first_line,
            self.categories[first_line:end_line],
            self.weights[first_line:end_line],
            self.order_keys[start:stop],
        )

    def find_lines(self, rows: Array) -> tuple[Array, Array]:
        """Return the bounds of a batch of `rows`, and the indexes of their lines."""
        sizes = self.sizes[rows]
        bounds = compute_bounds(sizes)
        return bounds, np.arange(bounds[-1]) + np.repeat(self.bounds[rows] - bounds[:-1], sizes)

    def take(self, rows: Array) -> OrderBatch:
        """Return a copy of the rows with these indexes."""
        bounds, lines = self.find_lines(rows)
        return OrderBatch(
            self.codes[rows],
            self.times[rows],
            self.flags[rows],
            bounds,
            self.categories[lines],
            self.weights[lines],
            self.order_keys[rows],
        )

    def filter(self, mask: Array) -> OrderBatch:
        """Return the rows where `mask` is true. If that is all of them, nothing is copied."""
        return self if mask.all() else self.take(np.flatnonzero(mask))
