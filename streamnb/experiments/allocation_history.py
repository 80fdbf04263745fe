"""The decisions under one allocation, in memory that grows only with the visitors."""

import math
from collections.abc import Iterator
from typing import IO

import numpy as np

from streamnb._jit.arrays import Array
from streamnb._jit.decorators import jit_nogil
from streamnb._jit.hash_index import ABSENT

# `visitor` is a hash until `index_visitors` replaces it with an index.
DECISION = np.dtype(
    [("visitor", "i8"), ("customer", "i8"), ("time", "f8"), ("category", "i4"), ("arm", "i4")]
)
_BLOCK_DECISIONS = 2**19


def sort_distinct_values(hashes: Array) -> Array:
    """Return the distinct values. Unlike np.unique, it sorts in place and builds no hash table."""
    hashes.sort()
    distinct: Array = hashes[np.append(True, hashes[1:] != hashes[:-1])[: len(hashes)]]
    return distinct


def search_sorted(sorted_values: Array, values: Array) -> Array:
    """Like `searchsorted`, by a merge, which makes far fewer cache misses."""
    return _merge_sorted(sorted_values, values := np.ascontiguousarray(values), np.argsort(values))


@jit_nogil
def _merge_sorted(sorted_values: Array, values: Array, sort_indexes: Array) -> Array:
    indexes, index = np.empty(len(values), np.int64), 0
    for row in sort_indexes:
        value = values[row]
        while index < len(sorted_values) and sorted_values[index] < value:
            index += 1
        indexes[row] = index
    return indexes


def find_sorted_indexes(sorted_values: Array, values: Array) -> Array:
    """Return the index of each of `values`, or ABSENT."""
    if not len(sorted_values):
        return np.full(len(values), ABSENT)
    indexes = search_sorted(sorted_values, values)
    return np.where(sorted_values.take(indexes, mode="clip") == values, indexes, ABSENT)


class AllocationHistory:
    """`file` holds the decisions. After `index_visitors`, each array has an element per visitor."""

    def __init__(self, shares: dict[str, float], file: IO[bytes]) -> None:
        self.shares, self._file = shares, file
        self.start, self.last_time = math.inf, -math.inf
        self.visitors = np.empty(0, np.int64)  # sorted hashes
        self.first_times, self.arms = np.empty(0), np.empty(0, np.uint8)  # indexes into `shares`

    def add_decisions(self, decisions: Array) -> None:
        self.start = min(self.start, float(decisions["time"].min()))
        self.last_time = max(self.last_time, float(decisions["time"].max()))
        self._file.write(decisions.data)

    def iter_decisions(self) -> Iterator[Array]:
        """Yield blocks, each of which the next one overwrites."""
        self._file.seek(0)
        block = np.empty(_BLOCK_DECISIONS, DECISION)
        while byte_count := self._file.readinto(block):  # type: ignore[attr-defined]
            yield block[: byte_count // DECISION.itemsize]

    def index_visitors(self) -> None:
        """Call this once, after the last `add_decisions`."""
        parts = [self.visitors]
        for decisions in self.iter_decisions():
            parts.append(sort_distinct_values(decisions["visitor"].copy()))
            if sum(map(len, parts)) > 2 * len(parts[0]):
                parts = [sort_distinct_values(np.concatenate(parts))]
        self.visitors, parts = sort_distinct_values(np.concatenate(parts)), []
        self.first_times = np.full(len(self.visitors), math.inf)
        self.arms = np.zeros(len(self.visitors), np.uint8)
        for decisions in self.iter_decisions():
            decisions["visitor"] = indexes = search_sorted(self.visitors, decisions["visitor"])
            np.minimum.at(self.first_times, indexes, decisions["time"].copy())
            self.arms[indexes] = decisions["arm"]
            self._file.seek(-decisions.nbytes, 1)
            self._file.write(decisions.data)

    def find_visitors(self, hashes: Array) -> Array:
        """Return the index of each visitor, or ABSENT."""
        return find_sorted_indexes(self.visitors, hashes)
