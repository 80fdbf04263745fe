"""The kernels of CountTable.

Each row is a small open-addressing hash table in one contiguous block of `cells`, so memory is
proportional to the cells in use. A cell has a cumulative and a forward-decayed count.
"""

import math

import numpy as np
from numba import int64

from streamnb._jit.arrays import Array, cast_int, ensure_capacity
from streamnb._jit.decorators import jit_inline, jit_no_alloc, jit_nogil
from streamnb._jit.hash_index import ABSENT, HASH_INDEX, add_keys, create_index, find_key, get_keys
from streamnb._jit.intrinsics import prefetch
from streamnb._jit.structs import KernelStruct, allocate_struct, define_array, define_struct

CELL = np.dtype([("category", "i4"), ("cumulative", "f8"), ("decayed", "f8")])
_ROW = np.dtype([("start", "i8"), ("size", "i4"), ("capacity", "i4")])
EMPTY = -1
# Decay weights double with each half-life after the landmark, which moves before they overflow.
_MAX_DOUBLINGS = 256
_HASH_MULTIPLIER = 40_503  # odd, so categories below a row's capacity never collide
_PREFETCH_DISTANCE = np.uint64(12)

SPARSE_TABLE = define_struct(
    index=HASH_INDEX,
    rows=define_array(_ROW),
    cells=define_array(CELL),
    allocated_count=int64,
    # By log2 of capacity: the first free block. Its first `cumulative` links to the next one.
    free_blocks=define_array(np.int64),
    landmark=int64,
)


@jit_nogil
def create_table(landmark: int, cell_capacity: int) -> KernelStruct:
    table = allocate_struct(SPARSE_TABLE)
    table.index = create_index()
    table.rows = np.empty(32, _ROW)
    table.cells = np.empty(cell_capacity, CELL)
    table.allocated_count = 0
    table.free_blocks = np.full(32, EMPTY, np.int64)
    table.landmark = landmark
    return table


@jit_nogil
def get_row_keys(table: KernelStruct) -> Array:
    return get_keys(table.index)


@jit_nogil
def get_landmark(table: KernelStruct) -> int:
    return cast_int(table.landmark)


@jit_nogil
def count_allocated_cells(table: KernelStruct) -> int:
    return cast_int(table.allocated_count)


@jit_nogil
def count_used_cells(table: KernelStruct) -> int:
    cell_count = 0
    for header in table.rows[: table.index.size]:
        cell_count += header["size"]
    return cell_count


@jit_inline
def _get_first_probe(header: Array, category: int) -> int:
    return cast_int(header["start"] + (category * _HASH_MULTIPLIER & header["capacity"] - 1))


@jit_inline
def _find_cell(cells: Array, start: int, capacity: int, category: int) -> int:
    """Return the cell of `category`, the free cell where it belongs, or EMPTY in a full row."""
    slot = category * _HASH_MULTIPLIER
    for _ in range(capacity):
        index = start + (slot & (capacity - 1))
        if cells[index]["category"] == category or cells[index]["category"] == EMPTY:
            return index
        slot += 1
    return EMPTY


@jit_nogil
def _compact_cells(table: KernelStruct, required_count: int) -> None:
    """Move all rows to a new array with `required_count` spare cells, dropping the free blocks."""
    headers, old_cells = table.rows[: table.index.size], table.cells
    for header in headers:
        required_count += header["capacity"]
    cells, allocated_count = np.empty(required_count * 5 // 4, CELL), 0
    for header in headers:
        for index in range(header["capacity"]):
            cells[allocated_count + index] = old_cells[header["start"] + index]
        header["start"] = allocated_count
        allocated_count += header["capacity"]
    table.cells, table.allocated_count = cells, allocated_count
    table.free_blocks.fill(EMPTY)


@jit_nogil
def _ensure_row_capacity(table: KernelStruct, row: int, size: int) -> None:
    """Rehash `row` into a larger block if it cannot hold `size` cells."""
    old_capacity, power = table.rows[row]["capacity"], 0
    while size > (1 << power) - (1 << power) // 32 * 2:
        power += 1
    capacity = 1 << power
    if capacity <= old_capacity:
        return
    start = table.free_blocks[power]
    if start == EMPTY:
        if table.allocated_count + capacity > len(table.cells):
            _compact_cells(table, capacity)
        start = table.allocated_count
        table.allocated_count += capacity
    else:
        table.free_blocks[power] = int(table.cells[start]["cumulative"])
    cells, old_start = table.cells, table.rows[row]["start"]
    for index in range(start, start + capacity):
        cell = cells[index]
        cell["category"], cell["cumulative"], cell["decayed"] = EMPTY, 0.0, 0.0
    for index in range(old_start, old_start + old_capacity):
        if cells[index]["category"] != EMPTY:
            cells[_find_cell(cells, start, capacity, cells[index]["category"])] = cells[index]
    if old_capacity:
        old_power = int(math.log2(old_capacity))
        cells[old_start]["cumulative"] = table.free_blocks[old_power]
        table.free_blocks[old_power] = old_start
    table.rows[row]["start"], table.rows[row]["capacity"] = start, capacity


@jit_nogil
def _insert_rows(table: KernelStruct, keys: Array) -> Array:
    """Return the row of each key, creating empty rows for new keys."""
    old_row_count = table.index.size
    rows = add_keys(table.index, keys)
    table.rows = headers = ensure_capacity(table.rows, table.index.size)
    for row in range(old_row_count, table.index.size):
        headers[row]["start"], headers[row]["size"], headers[row]["capacity"] = 0, 0, 0
    return rows


@jit_nogil
def _insert_cell(table: KernelStruct, row: int, category: int) -> None:
    _ensure_row_capacity(table, row, table.rows[row]["size"] + 1)
    header = table.rows[row]
    header["size"] += 1
    index = _find_cell(table.cells, header["start"], header["capacity"], category)
    table.cells[index]["category"] = category


@jit_no_alloc
def _add_to_existing_cells(
    headers: Array,
    cells: Array,
    rows: Array,
    groups: Array,
    categories: Array,
    cumulative: Array,
    decayed: Array,
    start: int,
    stop: int,
) -> int:
    """Add line i to the row rows[groups[i]]. Return the first line that has no cell, or `stop`."""
    for line in range(np.uint64(start), np.uint64(stop)):
        future_line = min(line + _PREFETCH_DISTANCE, np.uint64(stop - 1))
        row = rows[np.uint32(groups[future_line])]
        if row != ABSENT:
            prefetch(cells, _get_first_probe(headers[np.uint32(row)], categories[future_line]))
        row = rows[np.uint32(groups[line])]
        if row == ABSENT:
            continue
        header, category = headers[np.uint32(row)], categories[line]
        capacity = header["capacity"]
        cell = cells[np.uint64(_get_first_probe(header, category))] if capacity else cells[0]
        if cell["category"] != category or not capacity:
            index = _find_cell(cells, header["start"], capacity, category)
            if index == EMPTY or cells[index]["category"] == EMPTY:
                return cast_int(line)
            cell = cells[index]
        cell["cumulative"] += cumulative[line]
        cell["decayed"] += decayed[line]
    return stop


@jit_nogil
def _add_lines(
    table: KernelStruct,
    rows: Array,
    groups: Array,
    categories: Array,
    cumulative: Array,
    decayed: Array,
    start: int,
    stop: int,
) -> None:
    while True:
        start = _add_to_existing_cells(
            table.rows, table.cells, rows, groups, categories, cumulative, decayed, start, stop
        )
        if start == stop:
            return
        _insert_cell(table, rows[groups[start]], categories[start])


@jit_nogil
def _expand_bounds(bounds: Array) -> Array:
    """Return the index of the range that contains each line."""
    groups = np.empty(bounds[-1], np.int32)
    for group in range(len(bounds) - 1):
        for line in range(bounds[group], bounds[group + 1]):
            groups[line] = group
    return groups


@jit_nogil
def count_orders(
    table: KernelStruct,
    keys: Array,
    bounds: Array,
    categories: Array,
    weights: Array,
    times: Array,
    half_life: float,
) -> None:
    """Add the lines of order i to each row keys[:, i]. A NaN time has a decayed weight of 0."""
    factor_rows = _insert_rows(table, keys.ravel()).reshape(keys.shape)
    groups, decayed = _expand_bounds(bounds), np.zeros(len(weights))
    start, time, decay_weight = cast_int(0), math.nan, 0.0
    for order in range(len(times)):
        if math.isnan(times[order]):
            continue
        if times[order] != time:
            time = times[order]
            half_lives = math.floor(time / half_life)
            if half_lives - table.landmark > _MAX_DOUBLINGS:
                stop = cast_int(bounds[order])
                for rows in factor_rows:
                    _add_lines(table, rows, groups, categories, weights, decayed, start, stop)
                _move_landmark(table, half_lives)
                start = stop
            mantissa = 2.0 ** (time / half_life - half_lives)
            decay_weight = math.ldexp(mantissa, max(half_lives - table.landmark, -2000))
        for line in range(bounds[order], bounds[order + 1]):
            decayed[line] = weights[line] * decay_weight
    for rows in factor_rows:
        _add_lines(table, rows, groups, categories, weights, decayed, start, bounds[-1])


@jit_nogil
def _move_landmark(table: KernelStruct, landmark: int) -> None:
    cells, halvings = table.cells, min(landmark - table.landmark, 3000)
    for index in range(table.allocated_count):
        cells[index]["decayed"] = math.ldexp(cells[index]["decayed"], -halvings)
    table.landmark = landmark


@jit_nogil
def add_table_rows(
    table: KernelStruct,
    keys: Array,
    bounds: Array,
    categories: Array,
    cumulative: Array,
    decayed: Array,
) -> None:
    rows, groups = _insert_rows(table, keys), _expand_bounds(bounds)
    for index, row in enumerate(rows):
        if row != ABSENT:
            _ensure_row_capacity(table, row, bounds[index + 1] - bounds[index])
    _add_lines(table, rows, groups, categories, cumulative, decayed, cast_int(0), bounds[-1])


@jit_nogil
def read_table_rows(table: KernelStruct, keys: Array) -> tuple[Array, Array, Array, Array]:
    rows, bounds = np.empty(len(keys), np.int64), np.zeros(len(keys) + 1, np.int64)
    headers, cells = table.rows, table.cells
    for index in range(len(keys)):
        rows[index] = find_key(table.index, keys[index])
        size = 0 if rows[index] == ABSENT else headers[rows[index]]["size"]
        bounds[index + 1] = bounds[index] + size
    categories = np.empty(bounds[-1], np.int32)
    cumulative, decayed = np.empty(bounds[-1]), np.empty(bounds[-1])
    cell_count = 0
    for row in rows:
        if row != ABSENT:
            start = headers[row]["start"]
            for index in range(start, start + headers[row]["capacity"]):
                cell = cells[index]
                if cell["category"] != EMPTY:
                    categories[cell_count] = cell["category"]
                    cumulative[cell_count] = cell["cumulative"]
                    decayed[cell_count] = cell["decayed"]
                    cell_count += 1
    return bounds, categories, cumulative, decayed


@jit_nogil
def copy_table(table: KernelStruct, buffer: Array) -> KernelStruct:
    """Return a copy of `table`, which uses `buffer` for its cells if that is large enough."""
    duplicate, cell_count = create_table(table.landmark, 0), table.allocated_count
    duplicate.index.slots, duplicate.index.size = table.index.slots.copy(), table.index.size
    duplicate.index.keys = table.index.keys[: table.index.size].copy()
    duplicate.rows = table.rows[: table.index.size].copy()
    cells = buffer if cell_count <= len(buffer) else np.empty(max(cell_count, 1), CELL)
    old_cells = table.cells
    for index in range(cell_count):
        cells[index] = old_cells[index]
    duplicate.cells, duplicate.allocated_count = cells, cell_count
    return duplicate
