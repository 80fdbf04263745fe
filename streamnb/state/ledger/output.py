"""The growing batch of orders that a ledger emits."""

import numpy as np
from numba import int64

from streamnb._jit.arrays import Array, cast_int, ensure_capacity
from streamnb._jit.decorators import jit_nogil
from streamnb._jit.structs import KernelStruct, allocate_struct, define_array, define_struct
from streamnb.features.order_batch import AGE_SHIFT, CORRECTION, FLAGS_DTYPE, MAX_AGE, REFUND
from streamnb.features.vocabulary import UNKNOWN_CODE
from streamnb.state.ledger.table import (
    ADDITION_SHIFT,
    NO_TREND,
)
from streamnb.state.progress import Tallies

TALLIES = np.dtype([(name, "i8") for name in Tallies.__struct_fields__])
# The arrays of an OrderBatch that grows, and the tallies of the rows that produced it.
_OUTPUT = define_struct(
    codes=define_array(np.int32),
    times=define_array(np.float64),
    flags=define_array(FLAGS_DTYPE),
    bounds=define_array(np.int64),
    categories=define_array(np.int32),
    weights=define_array(np.float64),
    origins=define_array(np.int64),  # for each row: the input row that produced it
    origin=int64,  # the current input row
    row_count=int64,
    addition_count=int64,
    tallies=define_array(TALLIES),
)


@jit_nogil
def create_output(
    row_count: int, line_count: int, trait_count: int, addition_count: int
) -> KernelStruct:
    output = allocate_struct(_OUTPUT)
    output.addition_count = addition_count
    output.codes = np.empty(row_count * trait_count, np.int32)
    output.times, output.flags = np.empty(row_count), np.empty(row_count, FLAGS_DTYPE)
    output.categories, output.weights = np.empty(line_count, np.int32), np.empty(line_count)
    output.bounds, output.row_count = np.zeros(row_count + 1, np.int64), 0
    output.origins, output.origin = np.empty(row_count, np.int64), 0
    output.tallies = np.zeros(1, TALLIES)
    return output


@jit_nogil
def get_output(output: KernelStruct, trait_count: int) -> tuple[Array, ...]:
    """Return the tallies, the origins, and the fields of an OrderBatch except the keys."""
    row_count = output.row_count
    line_count = output.bounds[row_count]
    return (
        output.tallies,
        output.origins[:row_count],
        output.codes[: row_count * trait_count].reshape(row_count, trait_count),
        output.times[:row_count],
        output.flags[:row_count],
        output.bounds[: row_count + 1],
        output.categories[:line_count],
        output.weights[:line_count],
    )


@jit_nogil
def emit_row(
    output: KernelStruct, codes: Array, time: float, flags: int, categories: Array, weights: Array
) -> int:
    """Append the lines that have a category and a weight. Return the sum of their signs."""
    row = output.row_count
    start = end = output.bounds[row]
    if row >= len(output.times):
        output.times = ensure_capacity(output.times, row + 1)
        output.flags = ensure_capacity(output.flags, len(output.times))
        output.origins = ensure_capacity(output.origins, len(output.times))
        output.bounds = ensure_capacity(output.bounds, len(output.times) + 1)
        output.codes = ensure_capacity(output.codes, len(output.times) * len(codes))
    if start + len(weights) > len(output.weights):
        output.categories = ensure_capacity(output.categories, start + len(weights))
        output.weights = ensure_capacity(output.weights, start + len(weights))
    all_categories, all_weights, sign_sum = output.categories, output.weights, 0
    for line in range(len(weights)):
        if categories[line] != UNKNOWN_CODE and weights[line] != 0:
            all_categories[end], all_weights[end] = categories[line], weights[line]
            end, sign_sum = end + 1, sign_sum + (1 if weights[line] > 0 else -1)
    if end > start:
        all_codes = output.codes
        for column in range(len(codes)):
            all_codes[row * len(codes) + column] = codes[column]
        output.times[row], output.flags[row], output.bounds[row + 1] = time, flags, end
        output.origins[row] = output.origin
        output.row_count += 1
    return sign_sum


@jit_nogil
def get_record_flags(output: KernelStruct, table: KernelStruct, index: int) -> int:
    """Return the order flags with which a record's lines are corrected."""
    flags = table.records[index]["flags"]
    age = min(max(output.addition_count - (flags >> ADDITION_SHIFT), 0), MAX_AGE)
    return cast_int((REFUND if flags & NO_TREND else CORRECTION) | age << AGE_SHIFT)
