"""The counts of a shard: a row for each key, with a cell for each category that occurred."""

import copy
from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from streamnb._jit.arrays import Array, compute_bounds
from streamnb._jit.decorators import jit_nogil
from streamnb.features.keys import PRIOR_KEY, TREND_FACTOR, get_key_code, get_key_factor, pack_key
from streamnb.features.order_batch import InactiveFactors, OrderBatch
from streamnb.features.schema import FeatureSchema
from streamnb.features.vocabulary import UNKNOWN_CODE
from streamnb.state.code_mapping import CodeReader, CodeWriter
from streamnb.state.component import StateComponent
from streamnb.state.sparse_table import (
    CELL,
    add_table_rows,
    copy_table,
    count_allocated_cells,
    count_orders,
    count_used_cells,
    create_table,
    get_landmark,
    get_row_keys,
    read_table_rows,
)

# The cells that a table may gain between `preallocate_copy` and `copy`.
COPY_HEADROOM_CELLS = 50_000


class CountRows(NamedTuple):
    """Row i has the cells from bounds[i] up to bounds[i + 1], in no particular order."""

    bounds: Array
    categories: Array
    cumulative: Array
    decayed: Array  # sums of weight * 2 ** (time / half_life - landmark)


class CountTable(StateComponent):
    """`struct` is the sparse table, for kernels."""

    stored_fields: ClassVar[tuple[str, ...]] = ("landmark", "prior", "trend", "factors")
    is_exportable = True

    def __init__(self, schema: FeatureSchema, landmark: int = 0, cell_capacity: int = 64) -> None:
        super().__init__(schema)
        self.half_life = schema.half_life
        self.struct = create_table(landmark, cell_capacity)
        self._copy_buffer = np.empty(0, CELL)

    @property
    def keys(self) -> Array:
        """The key of each row, in insertion order."""
        return get_row_keys(self.struct)

    @property
    def landmark(self) -> int:
        return get_landmark(self.struct)

    @property
    def allocated_cell_count(self) -> int:
        return count_allocated_cells(self.struct)

    @property
    def cell_count(self) -> int:
        return count_used_cells(self.struct)

    def reset(self, landmark: int, cell_capacity: int = 1_024) -> None:
        self.struct = create_table(landmark, cell_capacity)

    def read_rows(self, keys: Array) -> CountRows:
        """Return the row of each key. That of a missing key is empty."""
        return CountRows(*read_table_rows(self.struct, keys))

    def add_rows(self, keys: Array, rows: CountRows) -> None:
        """Add `rows`, which must use this table's landmark. ABSENT keys are skipped."""
        add_table_rows(self.struct, keys, *rows)

    def add_table_rows(self, other: CountTable, keys: Array) -> None:
        """Add the rows of `keys` in `other`, which may have another landmark."""
        rows, doublings = other.read_rows(keys), np.clip(other.landmark - self.landmark, -3000, 500)
        self.add_rows(keys, rows._replace(decayed=np.ldexp(rows.decayed, doublings)))

    def get_category_codes(self) -> Array:
        return self.read_rows(np.array([PRIOR_KEY])).categories

    def update(self, orders: OrderBatch, inactive_factors: InactiveFactors) -> None:
        self.add_lines(self.schema.keys.encode_orders(orders, inactive_factors), orders)

    def add_lines(self, keys: Array, orders: OrderBatch) -> None:
        """Add the lines of row i of `orders` to each of the rows keys[:, i]."""
        lines = orders.bounds, orders.categories, orders.weights
        count_orders(self.struct, keys, *lines, orders.times, self.half_life)

    def preallocate_copy(self) -> None:
        """Allocate and pre-fault the next copy's cells. Call this without the model's lock."""
        cell_count = self.allocated_cell_count + COPY_HEADROOM_CELLS
        self._copy_buffer = np.ones(cell_count * CELL.itemsize, np.uint8).view(CELL)

    def copy(self) -> Self:
        buffer, self._copy_buffer = self._copy_buffer, np.empty(0, CELL)
        duplicate = copy.copy(self)
        duplicate.struct = copy_table(self.struct, buffer)
        return duplicate

    def serialize_rows(
        self, writer: CodeWriter, keys: Array, stored_keys: Array
    ) -> dict[str, Array]:
        rows = self.read_rows(keys)
        categories = writer.write_categories(rows.categories)
        order = _argsort_cells(rows.bounds, categories, len(writer.categories) + 1)
        return {
            "keys": stored_keys,
            "sizes": np.diff(rows.bounds),
            "categories": categories[order],
            "counts": rows.cumulative[order],
            "recents": rows.decayed[order],
        }

    def deserialize_rows(self, reader: CodeReader, keys: Array, rows: Mapping[str, Array]) -> None:
        bounds, categories = (
            compute_bounds(rows["sizes"]),
            reader.read_categories(rows["categories"]),
        )
        self.add_rows(keys, CountRows(bounds, categories, rows["counts"], rows["recents"]))

    def serialize(self, writer: CodeWriter) -> dict[str, Any]:
        serialize_rows = partial(self.serialize_rows, writer)
        keys = self.keys[np.argsort(get_key_factor(self.keys), kind="stable")]
        factor_starts = np.searchsorted(
            get_key_factor(keys), np.arange(TREND_FACTOR, len(self.schema.factors))
        )
        prior_keys, trend_keys, *factor_keys = np.split(keys, factor_starts)
        factors = [
            serialize_rows(keys, writer.write_traits(self.schema.keys.decode(factor, keys), traits))
            for factor, (traits, keys) in enumerate(
                zip(self.schema.factors, factor_keys, strict=True)
            )
        ]
        return {
            "landmark": self.landmark,
            "prior": serialize_rows(prior_keys, np.empty((len(prior_keys), 0), np.int32)),
            "trend": serialize_rows(trend_keys, get_key_code(trend_keys)[:, None]),
            "factors": factors,
        }

    def deserialize(self, fields: Mapping[str, Any], reader: CodeReader) -> None:
        add_stored_rows = partial(self.deserialize_rows, reader)
        stored = dict(zip(reader.stored_settings.all_factors, fields["factors"], strict=True))
        cell_count = sum(
            len(stored[traits]["counts"]) for traits in stored.keys() & reader.retained_factors
        )
        # Untouched capacity uses no memory, and avoids a reallocation later.
        self.reset(fields["landmark"], 64 + 3 * cell_count)
        prior, prior_row_count = fields["prior"], len(fields["prior"]["sizes"])
        add_stored_rows(np.full(prior_row_count, PRIOR_KEY), prior)
        add_stored_rows(pack_key(TREND_FACTOR, fields["trend"]["keys"][:, 0]), fields["trend"])
        for factor, traits in enumerate(self.schema.factors):
            if traits in reader.retained_factors:
                codes = reader.read_traits(stored[traits]["keys"], traits)
                add_stored_rows(self.schema.keys.encode(factor, codes), stored[traits])
            elif len(traits) == 1:  # a new trait is unknown in every earlier line
                add_stored_rows(np.full(prior_row_count, pack_key(factor, UNKNOWN_CODE)), prior)


@jit_nogil
def _argsort_cells(bounds: Array, categories: Array, category_count: int) -> Array:
    """Return the indexes that sort each row's cells by category, by a two-pass counting sort."""
    category_starts = np.zeros(category_count + 1, np.int64)
    for category in categories:
        category_starts[category + 1] += 1
    for category in range(category_count):
        category_starts[category + 1] += category_starts[category]
    cells, rows = np.empty(len(categories), np.int32), np.empty(len(categories), np.int32)
    for row in range(len(bounds) - 1):
        for cell in range(bounds[row], bounds[row + 1]):
            index = category_starts[categories[cell]]
            cells[index], rows[index] = cell, row
            category_starts[categories[cell]] += 1
    order, row_starts = np.empty(len(categories), np.int32), bounds.copy()
    for index in range(len(cells)):
        order[row_starts[rows[index]]] = cells[index]
        row_starts[rows[index]] += 1
    return order
