"""The rows of a set of terms for one state of the counts, computed on first use.

The matrix has a row of zeros, then the shared rows, then a block of rows for each cached value.
"""

from collections.abc import Iterable

import numpy as np
from numba import int64

from streamnb._jit.arrays import Array, ensure_capacity
from streamnb._jit.decorators import jit_nogil, jit_with_gil
from streamnb._jit.hash_index import ABSENT, HASH_INDEX, add_key, create_index, find_key
from streamnb._jit.structs import KernelStruct, allocate_struct, define_array, define_struct
from streamnb.features.keys import JOINT_INDEX, find_query_key
from streamnb.features.schema import FeatureSchema
from streamnb.features.vocabulary import UNKNOWN_CODE
from streamnb.scoring.terms import (
    NO_FACTOR,
    SharedTermProvider,
    Term,
    TermProvider,
    ValueBatch,
    ValueTermProvider,
)
from streamnb.state.aggregated_counts import CUMULATIVE, TABLE_SUM, AggregatedCounts, read_row

ZERO_ROW = 0  # the row of a term that does not apply to a query
MAX_CACHED_CELLS = 4_000_000
# The columns of a term's location. The row of a value's term is relative to the value's block.
_FACTOR, _ROW, _IS_SHARED = range(3)

type ProviderType = type[SharedTermProvider | ValueTermProvider]

TERM_TABLE = define_struct(
    table_sum=TABLE_SUM,
    joint_index=JOINT_INDEX,
    locations=define_array(np.int64, 2),
    category_count=int64,
    factor_count=int64,
    block_size=int64,
    index=HASH_INDEX,  # of the cached values' keys
    block_starts=define_array(np.int64),  # by key number; ZERO_ROW for a value with no counts
    matrix=define_array(np.float64),
    shared_row_count=int64,
    row_count=int64,
)


class TermLayout:
    """The terms of some providers, ordered by factor, and the location of each term's row."""

    def __init__(self, schema: FeatureSchema, provider_types: Iterable[ProviderType]) -> None:
        self.shared_providers: list[tuple[SharedTermProvider, slice]] = []
        self.value_providers: list[tuple[ValueTermProvider, slice]] = []
        self.shared_row_count, self.block_size = ZERO_ROW + 1, 0
        self.providers: dict[str, TermProvider] = {}  # by term name
        locations: dict[Term, tuple[int, bool]] = {}
        for provider in (kind(schema) for kind in provider_types):
            names = list(provider.default_weights)
            if duplicates := self.providers.keys() & names:
                raise ValueError(f"Two providers have the term names {duplicates}. Rename one.")
            self.providers |= dict.fromkeys(names, provider)
            terms = [Term(name, factor) for factor in provider.list_factors() for name in names]
            if isinstance(provider, SharedTermProvider):
                start = self.shared_row_count
                self.shared_row_count += len(terms)
                self.shared_providers.append((provider, slice(start, self.shared_row_count)))
                locations |= {term: (row, True) for row, term in enumerate(terms, start)}
            else:
                start, self.block_size = self.block_size, self.block_size + len(names)
                self.value_providers.append((provider, slice(start, self.block_size)))
                locations |= {term: (start + names.index(term.name), False) for term in terms}
        self.terms = sorted(locations, key=lambda term: term.factor)
        entries = [(term.factor, *locations[term]) for term in self.terms]
        self.locations = np.array(entries, np.int64).reshape(len(entries), 3)

    def get_indexes(self, terms: Iterable[Term]) -> Array:
        indexes = {term: index for index, term in enumerate(self.terms)}
        return np.array([indexes[term] for term in terms], np.int64)


class TermTable:
    """Reads the schema's joint index, so it belongs to a read view. `struct` is for kernels."""

    def __init__(self, layout: TermLayout, counts: AggregatedCounts, pseudo_counts: Array) -> None:
        self.layout, self.counts, self._pseudo_counts = layout, counts, pseudo_counts
        schema, category_count = counts.schema, len(counts.category_codes)
        factor_count, row_count = len(schema.factors), layout.shared_row_count
        matrix = np.zeros((row_count + factor_count * layout.block_size, category_count))
        for provider, rows in layout.shared_providers:
            name_count = len(provider.default_weights)
            provider.fill_rows(counts, matrix[rows].reshape(-1, name_count, category_count))
        sizes = factor_count, row_count, layout.block_size
        joint_index = schema.keys.joint_index
        self.struct = _create_table(counts.struct, joint_index, layout.locations, matrix, *sizes)

    def add_values(self, codes: Array) -> None:
        """Cache the rows of the queries in `codes`. This may evict those of all other queries."""
        try:
            keys, value_counts, blocks = _allocate_blocks(self.struct, codes)
            values = ValueBatch(keys, value_counts, self._pseudo_counts)
            for provider, rows in self.layout.value_providers if len(keys) else ():
                provider.fill_rows(self.counts, values, blocks[:, rows])
        except BaseException:
            _evict_values(self.struct)  # otherwise later queries would read unfilled rows
            raise

    def gather_rows(self, codes: Array) -> tuple[Array, Array]:
        """Return the row numbers by query and term, and the matrix. See `find_rows` for `codes`."""
        self.add_values(codes)
        return _gather_rows(self.struct, codes)


@jit_with_gil
def _create_table(
    table_sum: KernelStruct,
    joint_index: KernelStruct,
    locations: Array,
    matrix: Array,
    factor_count: int,
    shared_row_count: int,
    block_size: int,
) -> KernelStruct:
    table = allocate_struct(TERM_TABLE)
    table.table_sum, table.joint_index, table.locations = table_sum, joint_index, locations
    table.matrix, table.category_count = matrix.reshape(matrix.size), matrix.shape[1]
    table.factor_count, table.block_size = factor_count, block_size
    table.shared_row_count, table.block_starts = shared_row_count, np.empty(32, np.int64)
    _evict_values(table)
    return table


@jit_with_gil
def _evict_values(table: KernelStruct) -> None:
    table.index, table.row_count = create_index(), table.shared_row_count


@jit_with_gil
def _allocate_blocks(table: KernelStruct, codes: Array) -> tuple[Array, Array, Array]:
    """Index each uncached value. Return the key, counts and zeroed block of those with counts."""
    width, block_size = table.category_count, table.block_size
    if table.row_count * width > MAX_CACHED_CELLS:
        _evict_values(table)
    joint_index, index, first_row = table.joint_index, table.index, table.row_count
    keys, value_count = np.empty(table.factor_count * len(codes), np.int64), 0
    counts = np.empty((len(keys), 2, width))
    for factor in range(table.factor_count):
        for query in range(len(codes)):
            key = find_query_key(joint_index, codes[query], factor)
            if key != ABSENT and find_key(index, key) == ABSENT:
                read_row(table.table_sum, key, ABSENT, counts[value_count])
                number, start = add_key(index, key), ZERO_ROW
                if counts[value_count, CUMULATIVE].any():
                    keys[value_count], start = key, first_row + value_count * block_size
                    value_count += 1
                table.block_starts = ensure_capacity(table.block_starts, number + 1)
                table.block_starts[number] = start
    table.row_count += value_count * block_size
    table.matrix = ensure_capacity(table.matrix, table.row_count * width)
    blocks = table.matrix[first_row * width : table.row_count * width]
    blocks.fill(0.0)
    return keys[:value_count], counts[:value_count], blocks.reshape(value_count, block_size, width)


@jit_nogil
def find_rows(table: KernelStruct, codes: Array, block_starts: Array, rows: Array) -> bool:
    """Fill `block_starts` by factor and `rows` by term for one query, or return False on a miss.

    The code of a value with no counts becomes UNKNOWN_CODE.
    """
    joint_index, index, cached_starts = table.joint_index, table.index, table.block_starts
    for factor in range(len(block_starts)):
        key, start = find_query_key(joint_index, codes, factor), ZERO_ROW
        if key != ABSENT:
            number = find_key(index, key)
            if number == ABSENT:
                return False
            start = cached_starts[number]
        block_starts[factor] = start
        if start == ZERO_ROW and factor < len(codes):
            codes[factor] = UNKNOWN_CODE
    locations = table.locations
    for term in range(len(rows)):
        factor, rows[term] = locations[term, _FACTOR], locations[term, _ROW]
        if factor != NO_FACTOR and block_starts[factor] == ZERO_ROW:
            rows[term] = ZERO_ROW
        elif not locations[term, _IS_SHARED]:
            rows[term] += block_starts[factor]
    return True


@jit_nogil
def withhold_rows(table: KernelStruct, factor: int, block_starts: Array, rows: Array) -> None:
    """Change the result of `find_rows` so that the terms of `factor` do not apply."""
    if factor != NO_FACTOR:
        block_starts[factor] = ZERO_ROW
    for term in range(len(rows)):
        if table.locations[term, _FACTOR] == factor:
            rows[term] = ZERO_ROW


@jit_with_gil
def _gather_rows(table: KernelStruct, codes: Array) -> tuple[Array, Array]:
    rows = np.empty((len(codes), len(table.locations)), np.int64)
    block_starts = np.empty(table.factor_count, np.int64)
    for query in range(len(codes)):
        find_rows(table, codes[query], block_starts, rows[query])
    shape = table.row_count, table.category_count
    return rows, table.matrix[: shape[0] * shape[1]].reshape(shape)
