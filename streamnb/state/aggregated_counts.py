"""The sum of several count tables. A row is summed only when it is read.

Tables are added in a fixed order. A count is clamped at zero only after the sum, because a refund
may be in another shard than its purchase. A category index is a position in name order.
"""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numba import boolean, int64, types
from numba.typed import List

from streamnb._jit.arrays import Array
from streamnb._jit.decorators import jit_no_alloc, jit_nogil, jit_with_gil
from streamnb._jit.hash_index import ABSENT, find_key
from streamnb._jit.structs import KernelStruct, allocate_struct, define_array, define_struct
from streamnb.factor import Factor, Variable
from streamnb.features.keys import PRIOR_KEY, pack_key, select_factor_keys
from streamnb.features.schema import FeatureSchema
from streamnb.features.vocabulary import UNKNOWN_CODE
from streamnb.state.count_table import CountTable
from streamnb.state.sparse_table import EMPTY, SPARSE_TABLE

CUMULATIVE, DECAYED = 0, 1  # in a model with a half_life, both are the decayed count
_MIN_ORDERS_PER_LINE = 1e-6

TABLE_SUM = define_struct(
    tables=types.ListType(SPARSE_TABLE),
    scales=define_array(np.float64),  # by table: gives an order at `now` a decayed weight of 1
    category_indexes=define_array(np.int64),  # by category code; ABSENT if it has no count
    category_codes=define_array(np.int64),  # by category index
    alias_count=int64,  # every alias has a lower code
    has_half_life=boolean,
)


class AggregatedCounts:
    """Valid until a table changes. `struct` is for kernels, and `prior` has both kinds of count."""

    has_orders = False  # whether it counts orders instead of lines

    def __init__(self, schema: FeatureSchema, tables: Sequence[CountTable], now: float) -> None:
        self.schema, self.tables, self.now = schema, tables, now
        self.struct, self._scales = _sum_tables(tables, now, schema.settings.half_life is not None)
        self.category_codes, self.prior = _index_categories(
            self.struct, schema.categories.get_sorted_codes(), schema.canonical_categories
        )

    def add_adjustments(self, adjustments: Sequence[CountTable]) -> AggregatedCounts:
        """Return the order counts, which have the same category indexes as these line counts."""
        counts = AggregatedCounts.__new__(AggregatedCounts)
        counts.schema, counts.now, counts.category_codes = (
            self.schema,
            self.now,
            self.category_codes,
        )
        counts.tables, counts.prior = [*self.tables, *adjustments], np.empty_like(self.prior)
        counts.has_orders = True
        counts.struct, counts._scales = self.sum_other_tables(counts.tables)
        read_row(counts.struct, PRIOR_KEY, ABSENT, counts.prior)
        # An unmatched refund can leave a category with lines, and no order.
        np.maximum(counts.prior, self.prior * _MIN_ORDERS_PER_LINE, out=counts.prior)
        return counts

    def sum_other_tables(
        self, tables: Sequence[CountTable], is_decayed: bool = False
    ) -> tuple[KernelStruct, list[float]]:
        """Return a sum with these category indexes and this time, and the scale of each table."""
        is_decayed |= self.schema.settings.half_life is not None
        table_sum, scales = _sum_tables(tables, self.now, is_decayed)
        _copy_category_indexes(self.struct, table_sum)
        return table_sum, scales

    @cached_property
    def categories(self) -> list[str]:
        """The categories with a positive count, by category index."""
        return self.schema.categories.decode(self.category_codes)

    @cached_property
    def shares(self) -> Array:
        """Each category's share of all lines."""
        shares: Array = self.prior[CUMULATIVE] / self.prior[CUMULATIVE].sum()
        return shares

    @cached_property
    def category_indexes(self) -> Array:
        """By category code. The last element is ABSENT."""
        return np.append(_get_category_indexes(self.struct), ABSENT)

    def get_category_indexes(self, codes: Array) -> Array:
        """Return the index of each category code, or ABSENT if it has no count."""
        return self.category_indexes.take(codes, mode="clip")

    def sum_rows(self, keys: Array, indexes: Array) -> tuple[Array, Array]:
        """Return each key's total over all categories, and its counts at category `indexes`."""
        return _sum_rows(self.struct, keys, indexes, np.zeros_like(self.prior))

    def count_known_lines(self, trait_column: int) -> float:
        counts = np.empty_like(self.prior)
        read_row(self.struct, PRIOR_KEY, pack_key(trait_column, UNKNOWN_CODE), counts)
        return float(counts[CUMULATIVE].sum())

    def list_keys(self, factor: int) -> Array:
        keys = [select_factor_keys(table.keys, factor) for table in self.tables]
        return np.unique(np.concatenate(keys)) if keys else np.empty(0, np.int64)

    def read_cells(self, factor: int) -> tuple[Array, Array, Array]:
        """Return the trait codes, category index and count of each positive cell of `factor`.

        Cells in which a trait is unknown are omitted.
        """
        keys = self.list_keys(factor)
        codes = self.schema.keys.decode(factor, keys)
        keys, codes = keys[codes.all(axis=1)], codes[codes.all(axis=1)]
        cell_ids, counts = [np.empty(0, np.int64)], [np.empty(0)]
        category_count = len(self.category_codes)
        for table, scale in zip(self.tables, self._scales, strict=True):
            rows = table.read_rows(keys)
            indexes = self.get_category_indexes(rows.categories)
            ids = np.repeat(np.arange(len(keys)), np.diff(rows.bounds)) * category_count + indexes
            values = rows.decayed * scale if self.schema.settings.half_life else rows.cumulative
            cell_ids.append(ids[indexes != ABSENT])
            counts.append(values[indexes != ABSENT])
        ids, inverse = np.unique(np.concatenate(cell_ids), return_inverse=True)
        sums = np.bincount(inverse, np.concatenate(counts))
        key_rows, indexes = np.divmod(ids[sums > 0], category_count or 1)
        return codes[key_rows], indexes, sums[sums > 0]

    def build_columns(self, traits: Sequence[str]) -> tuple[dict[str, list[str]], Array]:
        """Return the factor over `traits` as a column for each trait and the target, and counts."""
        schema = self.schema
        factor = schema.find_factor(traits)
        codes, indexes, counts = self.read_cells(factor)
        columns = {
            trait: schema.get_vocabulary(trait).decode(
                codes[:, schema.factors[factor].index(trait)]
            )
            for trait in traits
        }
        columns[schema.settings.target] = schema.categories.decode(self.category_codes[indexes])
        return columns, counts

    def build_factor(self, traits: Sequence[str]) -> Factor:
        columns, counts = self.build_columns(traits)
        variables = [Variable(name, sorted(set(texts))) for name, texts in columns.items()]
        cells = zip(*columns.values(), strict=True)
        return Factor(variables, dict(sorted(zip(cells, counts.tolist(), strict=True))))


def _sum_tables(
    tables: Sequence[CountTable], now: float, has_half_life: bool
) -> tuple[KernelStruct, list[float]]:
    table_sum, now = _create_sum(len(tables), has_half_life), now if math.isfinite(now) else 0.0
    return table_sum, [_append_table(table_sum, t.struct, now / t.half_life) for t in tables]


@jit_with_gil
def _copy_category_indexes(source: KernelStruct, target: KernelStruct) -> None:
    target.category_indexes = source.category_indexes
    target.category_codes, target.alias_count = source.category_codes, source.alias_count


@jit_with_gil
def _create_sum(table_count: int, has_half_life: bool) -> KernelStruct:
    table_sum = allocate_struct(TABLE_SUM)
    table_sum.tables, table_sum.scales = List.empty_list(SPARSE_TABLE), np.empty(table_count)
    table_sum.has_half_life = has_half_life
    return table_sum


@jit_nogil
def compute_scale(landmark: int, half_lives: float) -> float:
    """Return the multiplier that gives an order at the time `half_lives` a decayed weight of 1."""
    whole_half_lives = math.floor(half_lives)
    doublings = max(min(landmark - whole_half_lives, 500), -3000)
    return math.ldexp(2.0 ** (whole_half_lives - half_lives), doublings)


@jit_with_gil
def _append_table(table_sum: KernelStruct, table: KernelStruct, half_lives: float) -> float:
    """Append `table`, and return the scale of its decayed counts at the time `half_lives`."""
    scale = compute_scale(table.landmark, half_lives)
    table_sum.scales[len(table_sum.tables)] = scale
    table_sum.tables.append(table)
    return scale


@jit_nogil
def get_row_cells(table: KernelStruct, key: int) -> Array:
    """Return the block of a row, in which some cells are EMPTY. That of a missing key is empty."""
    row, start, capacity = find_key(table.index, key), 0, 0
    if row != ABSENT:
        start, capacity = table.rows[row]["start"], table.rows[row]["capacity"]
    cells: Array = table.cells[start : start + capacity]
    return cells


@jit_nogil
def add_row(table_sum: KernelStruct, key: int, weight: float, output: Array) -> None:
    """Add `weight` times the unclamped row of `key` to output[CUMULATIVE] and output[DECAYED]."""
    for number in range(len(table_sum.tables)):
        cells = get_row_cells(table_sum.tables[number], key)
        _add_cells(cells, table_sum.category_indexes, weight, table_sum.scales[number], output)


@jit_no_alloc
def _add_cells(cells: Array, indexes: Array, weight: float, scale: float, output: Array) -> None:
    for cell in range(len(cells)):
        category = cells[cell]["category"]
        if EMPTY < category < len(indexes) and indexes[category] != ABSENT:
            output[CUMULATIVE, indexes[category]] += weight * cells[cell]["cumulative"]
            output[DECAYED, indexes[category]] += weight * cells[cell]["decayed"] * scale


@jit_nogil
def read_row(table_sum: KernelStruct, key: int, subtracted_key: int, output: Array) -> None:
    """Set `output` to the row of `key` minus that of `subtracted_key` (or ABSENT), clamped."""
    for index in range(output.shape[1]):
        output[CUMULATIVE, index] = output[DECAYED, index] = 0.0
    add_row(table_sum, key, 1.0, output)
    if subtracted_key != ABSENT:
        add_row(table_sum, subtracted_key, -1.0, output)
    primary = DECAYED if table_sum.has_half_life else CUMULATIVE
    for index in range(output.shape[1]):
        output[DECAYED, index] = max(output[DECAYED, index], 0.0)
        output[CUMULATIVE, index] = max(output[primary, index], 0.0)


@jit_with_gil
def _index_categories(
    table_sum: KernelStruct, sorted_codes: Array, canonical_codes: Array
) -> tuple[Array, Array]:
    """Give an index to each category with a positive count. Return their codes, and the prior."""
    table_sum.category_indexes = indexes = np.arange(len(sorted_codes))
    for code, canonical_code in enumerate(canonical_codes):
        indexes[code] = canonical_code
    prior_by_code = np.empty((2, len(sorted_codes)))
    read_row(table_sum, PRIOR_KEY, ABSENT, prior_by_code)
    codes, category_count = np.empty(len(sorted_codes), np.int64), 0
    for code in sorted_codes:
        indexes[code] = ABSENT
        if prior_by_code[CUMULATIVE, code] > 0 and code != UNKNOWN_CODE:
            codes[category_count], indexes[code] = code, category_count
            category_count += 1
    for code, canonical_code in enumerate(canonical_codes):
        indexes[code] = indexes[canonical_code]
    prior = np.empty((2, category_count))
    read_row(table_sum, PRIOR_KEY, ABSENT, prior)
    table_sum.category_codes, table_sum.alias_count = codes, len(canonical_codes)
    return codes[:category_count], prior


@jit_with_gil
def _get_category_indexes(table_sum: KernelStruct) -> Array:
    indexes: Array = table_sum.category_indexes
    return indexes


@jit_nogil
def _sum_rows(
    table_sum: KernelStruct, keys: Array, indexes: Array, scratch: Array
) -> tuple[Array, Array]:
    totals, counts = np.zeros(len(keys)), np.empty((len(keys), len(indexes)))
    primary = DECAYED if table_sum.has_half_life else CUMULATIVE
    for row, key in enumerate(keys):
        add_row(table_sum, key, 1.0, scratch)
        for column, index in enumerate(indexes):
            counts[row, column] = max(scratch[primary, index], 0.0)
        for table in table_sum.tables:
            cells = get_row_cells(table, key)
            totals[row] += _drain_cells(cells, table_sum.category_indexes, primary, scratch)
    return totals, counts


@jit_no_alloc
def _drain_cells(cells: Array, indexes: Array, primary: int, scratch: Array) -> float:
    """Return the sum of the positive scratch[primary] at the categories of `cells`; zero them."""
    total = 0.0
    for cell in range(len(cells)):
        category = cells[cell]["category"]
        if EMPTY < category < len(indexes) and indexes[category] != ABSENT:
            index = indexes[category]
            total += max(scratch[primary, index], 0.0)
            scratch[CUMULATIVE, index] = scratch[DECAYED, index] = 0.0
    return total
