"""Converts terms and weights to probabilities, and selects the top categories."""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np
from msgspec import Struct
from numba import boolean, int64

from streamnb._jit.arrays import Array, ensure_capacity
from streamnb._jit.decorators import jit_inline, jit_no_alloc, jit_nogil, jit_with_gil
from streamnb._jit.hash_index import ABSENT, HASH_INDEX, add_key, create_index, find_key, mix_hash
from streamnb._jit.structs import KernelStruct, allocate_struct, define_array, define_struct
from streamnb.features.keys import pack_key
from streamnb.scoring.term_table import TERM_TABLE, ZERO_ROW, TermTable, find_rows, withhold_rows
from streamnb.state.aggregated_counts import CUMULATIVE, TABLE_SUM, read_row

MAX_CACHED_PATTERNS = 4_096
# A cache miss also loads the values of the next queries, within these limits.
MAX_PREFETCH_QUERIES, MAX_PREFETCH_CELLS = 128, 250_000
# The columns of a result. The category index of an unused result is ABSENT.
CATEGORY_INDEX, PROBABILITY, LIFT = range(3)
NO_CART, _NO_PROBABILITIES = np.empty(0, np.int64), np.empty((0, 0))
NOTHING_WITHHELD = -2

WEIGHT_CACHE = define_struct(index=HASH_INDEX, values=define_array(np.float64))
RANKER = define_struct(
    table=TERM_TABLE,
    weights=WEIGHT_CACHE,
    base=define_array(np.float64),
    shares=define_array(np.float64),
    is_allowed=define_array(np.bool_),
    is_listed=define_array(np.bool_),  # the same for the current query
    withheld_factor=int64,
    by_lift=boolean,
    excluding_trait=int64,
    line_sum=TABLE_SUM,
    block_starts=define_array(np.int64),
    rows=define_array(np.int64),
    purchases=define_array(np.float64, 2),
    probabilities=define_array(np.float64),
)


class Selection(Struct):
    """Which categories a result lists, and in which order."""

    top: int
    is_allowed: Array  # by category index
    by_lift: bool
    excluding_trait: int  # omit the categories that this trait column's value bought; or ABSENT
    line_sum: KernelStruct  # the line counts, which say what it bought


class WeightCache:
    """The weights by term for each pattern, which is a mask of the factors that a query has."""

    def __init__(self, compute_weights: Callable[[Array], Array]) -> None:
        self.compute_weights, self.struct = compute_weights, _create_weight_cache()


class Ranker:
    """Applies one scorer and one selection to one state of the counts.

    Its methods replace each code of a value that has no counts with UNKNOWN_CODE.
    """

    def __init__(
        self, table: TermTable, weights: WeightCache, selection: Selection, shares: Array
    ) -> None:
        """`shares` are the probabilities for a query without evidence."""
        self.table, self.counts, self._weights = table, table.counts, weights
        schema, self.shares = self.counts.schema, shares
        self.base = np.empty(len(shares))  # the log score before any term
        self._block_starts = np.empty(len(schema.factors), np.int64)
        arrays = selection.line_sum, shares, self.base, self._block_starts, selection.is_allowed
        self._struct = _create_ranker(
            table.struct, weights.struct, *arrays, selection.by_lift, selection.excluding_trait
        )
        # The buffers of `rank_one`.
        self.codes = np.empty((1, len(schema.traits)), np.int32)
        self._results = np.empty((1, min(selection.top, len(shares)), 3))

    def rank_one(self, codes: list[int], cart: Array) -> list[list[float]]:
        """Return the results of one query. `self.codes` keeps its codes until the next call."""
        self.codes[0] = codes
        self.fill_results(self.codes, cart, self._results, _NO_PROBABILITIES)
        return self._results.tolist()[0]

    def score_query(self, codes: list[int], cart: Array) -> Array:
        """Like `compute_probabilities` for one query, followed by a 0 for the index ABSENT.

        The next call overwrites the result.
        """
        self.codes[0], (padded, probabilities) = codes, self._probability_buffers
        self.fill_results(self.codes, cart, self._results, probabilities)
        return padded

    @cached_property
    def _probability_buffers(self) -> tuple[Array, Array]:
        padded = np.zeros(len(self.base) + 1)
        return padded, padded[None, :-1]

    def rank_many(self, codes: Array, cart: Array) -> Array:
        """Return the results by query and rank."""
        results = np.empty((len(codes), *self._results.shape[1:]))
        self.fill_results(codes, cart, results, _NO_PROBABILITIES)
        return results

    def compute_probabilities(
        self, codes: Array, cart: Array = NO_CART, withheld_factor: int = NOTHING_WITHHELD
    ) -> Array:
        """Return the probabilities by query and category index, without modifying `codes`.

        That of a category which the selection does not allow may be 0.
        `withheld_factor` is a joint factor whose terms do not apply, or NO_FACTOR for the trends.
        """
        probabilities, results = (
            np.empty((len(codes), len(self.base))),
            np.empty((len(codes), 0, 3)),
        )
        if withheld_factor == NOTHING_WITHHELD:
            self.fill_results(codes.copy(), cart, results, probabilities)
            return probabilities
        _withhold_factor(self._struct, withheld_factor)
        try:
            self.fill_results(codes.copy(), cart, results, probabilities)
        finally:
            _withhold_factor(self._struct, NOTHING_WITHHELD)
        return probabilities

    def compute_last_weights(self) -> Array:
        """Return the weights by term of the last query."""
        return self._weights.compute_weights(self._block_starts != ZERO_ROW)

    def fill_results(self, codes: Array, cart: Array, results: Array, probabilities: Array) -> None:
        """Fill `results`, and `probabilities` unless it is empty, for each row of `codes`.

        `cart` has distinct category indexes, which no result lists.
        """
        query, has_rows = self._rank_from(codes, cart, 0, results, probabilities)
        while query < len(codes):
            if has_rows:
                _add_weights(self._weights.struct, self._block_starts, self.compute_last_weights())
            else:
                query_cells = len(self._block_starts) * len(self.base)
                prefetch_count = min(MAX_PREFETCH_CELLS // query_cells, MAX_PREFETCH_QUERIES)
                self._cache_values(codes[query : query + 1 + prefetch_count])
            query, has_rows = self._rank_from(codes, cart, query, results, probabilities)

    def _rank_from(
        self, codes: Array, cart: Array, start: int, results: Array, probabilities: Array
    ) -> tuple[int, bool]:
        return _rank_queries(self._struct, codes, cart, start, results, probabilities)

    def _cache_values(self, codes: Array) -> None:
        self.table.add_values(codes)


@jit_with_gil
def _withhold_factor(ranker: KernelStruct, factor: int) -> None:
    ranker.withheld_factor = factor


@jit_with_gil
def _create_weight_cache() -> KernelStruct:
    weights = allocate_struct(WEIGHT_CACHE)
    weights.index, weights.values = create_index(), np.empty(0)
    return weights


@jit_with_gil
def _create_ranker(
    table: KernelStruct,
    weights: KernelStruct,
    line_sum: KernelStruct,
    shares: Array,
    base: Array,
    block_starts: Array,
    is_allowed: Array,
    by_lift: bool,
    excluding_trait: int,
) -> KernelStruct:
    for index in range(len(base)):
        base[index] = math.log(shares[index])
    ranker = allocate_struct(RANKER)
    ranker.table, ranker.weights, ranker.base, ranker.shares = table, weights, base, shares
    ranker.is_allowed, ranker.by_lift, ranker.excluding_trait = is_allowed, by_lift, excluding_trait
    ranker.block_starts, ranker.rows = block_starts, np.empty(len(table.locations), np.int64)
    ranker.purchases, ranker.probabilities = np.zeros((2, len(base))), np.empty(len(base))
    ranker.is_listed, ranker.withheld_factor = is_allowed.copy(), NOTHING_WITHHELD
    ranker.line_sum = line_sum
    return ranker


@jit_inline
def _hash_pattern(block_starts: Array) -> int:
    state = 1
    for factor in range(len(block_starts)):
        state = mix_hash(state, 2 * factor + (block_starts[factor] != ZERO_ROW))
    return state & 0x7FFFFFFFFFFFFFFF  # never ABSENT


@jit_with_gil
def _add_weights(weights: KernelStruct, block_starts: Array, values: Array) -> None:
    if weights.index.size == MAX_CACHED_PATTERNS:
        weights.index = create_index()
    start = add_key(weights.index, _hash_pattern(block_starts)) * len(values)
    weights.values = ensure_capacity(weights.values, start + len(values))
    for term in range(len(values)):
        weights.values[start + term] = values[term]


@jit_no_alloc
def _compute_softmax(
    matrix: Array, rows: Array, weights: Array, base: Array, shares: Array, output: Array
) -> None:
    """Fill `output` with the probabilities, or with `shares` if every score is -inf."""
    width = len(base)
    for index in range(width):
        output[index] = base[index]
    for term in range(len(rows)):
        if rows[term] != ZERO_ROW and weights[term] != 0:
            row, weight = matrix[rows[term] * width :], weights[term]
            for index in range(width):
                output[index] += weight * row[index]
    maximum, total = -math.inf, 0.0
    for index in range(width):
        maximum = max(maximum, output[index])
    for index in range(width):
        output[index] = shares[index] if maximum == -math.inf else math.exp(output[index] - maximum)
        total += output[index]
    for index in range(width):
        output[index] /= total


@jit_no_alloc
def select_top(
    probabilities: Array, shares: Array, is_listed: Array, by_lift: bool, results: Array
) -> None:
    """Fill `results` by an insertion sort, in which the lower category index wins a tie."""
    sort_column, count, top = LIFT if by_lift else PROBABILITY, 0, len(results)
    for index in range(len(probabilities) if top else 0):
        value = probabilities[index] / shares[index] if by_lift else probabilities[index]
        is_in_top = count < top or value > results[top - 1, sort_column]
        if is_in_top and is_listed[index]:
            rank, count = min(count, top - 1), min(count + 1, top)
            while rank > 0 and results[rank - 1, sort_column] < value:
                for column in range(3):
                    results[rank, column] = results[rank - 1, column]
                rank -= 1
            results[rank, CATEGORY_INDEX], results[rank, PROBABILITY] = index, probabilities[index]
            results[rank, LIFT] = probabilities[index] / shares[index]
    for rank in range(count, top):
        results[rank, CATEGORY_INDEX] = ABSENT


@jit_inline
def find_query_rows(ranker: KernelStruct, codes: Array) -> bool:
    """Fill `block_starts` and `rows`, or return False if a value is not cached."""
    if not find_rows(ranker.table, codes, ranker.block_starts, ranker.rows):
        return False
    if ranker.withheld_factor != NOTHING_WITHHELD:
        withhold_rows(ranker.table, ranker.withheld_factor, ranker.block_starts, ranker.rows)
    return True


@jit_inline
def find_weights(ranker: KernelStruct) -> tuple[Array, bool]:
    """Return the weights for `block_starts`, and whether they are cached."""
    pattern = find_key(ranker.weights.index, _hash_pattern(ranker.block_starts))
    return ranker.weights.values[max(pattern, 0) * len(ranker.rows) :], pattern != ABSENT


@jit_nogil
def mark_omitted(ranker: KernelStruct, codes: Array, cart: Array) -> None:
    """Fill `is_listed` for one query."""
    is_listed, is_allowed, trait = ranker.is_listed, ranker.is_allowed, ranker.excluding_trait
    for index in range(len(is_listed)):
        is_listed[index] = is_allowed[index]
    if trait != ABSENT and codes[trait] > 0:
        read_row(ranker.line_sum, pack_key(trait, codes[trait]), ABSENT, ranker.purchases)
        bought = ranker.purchases[CUMULATIVE]
        for index in range(len(is_listed)):
            is_listed[index] &= bought[index] == 0
    for index in cart:
        is_listed[index] = False


@jit_with_gil
def _rank_queries(
    ranker: KernelStruct,
    codes: Array,
    cart: Array,
    start: int,
    results: Array,
    probabilities: Array,
) -> tuple[int, bool]:
    """Stop at a query whose rows or weights are not cached. Return it, and whether it has rows."""
    for query in range(start, len(codes)):
        if not find_query_rows(ranker, codes[query]):
            return query, False
        weights, has_weights = find_weights(ranker)
        if not has_weights:
            return query, True
        output = probabilities[query] if len(probabilities) else ranker.probabilities
        shares = ranker.shares
        _compute_softmax(ranker.table.matrix, ranker.rows, weights, ranker.base, shares, output)
        mark_omitted(ranker, codes[query], cart)
        select_top(output, shares, ranker.is_listed, ranker.by_lift, results[query])
    return len(codes), True
