"""Rewrites CSV text with stray quotes or ragged rows into regular rows, for Arrow to parse."""

import numpy as np

from streamnb import limits
from streamnb._jit.arrays import Array
from streamnb._jit.decorators import jit_no_alloc, jit_nogil

# The columns of the row descriptions. STRAY_CELL numbers the last cell with a stray quote, from 1.
ROW_START, CELL_COUNT, LINE_COUNT, STRAY_CELL = range(4)
MAX_QUOTED_BYTES = limits.MAX_EVENT_BYTES

_QUOTE, _SPACE, _LINE_FEED, _RETURN = b'" \n\r'
_MAX_RESCAN_BYTES = 16_384  # of a row before its quote, so that the time stays linear
_STRAY, _INCOMPLETE = -1, -2


@jit_nogil
def repair_rows(
    text: Array, separator: int, min_width: int, max_width: int, is_final: bool
) -> tuple[Array, Array, int]:
    """Return the rewritten rows, a description of each, and the number of bytes consumed.

    `text` must end with a line break. A row of `min_width` to `max_width` cells, apart from
    trailing blank ones, is cut to `min_width` cells. Any other becomes an empty line. A blank row
    has a CELL_COUNT of 0.
    """
    output, rows = np.empty(3 * len(text), np.uint8), np.empty((len(text), 4), np.int32)
    index = size = row_count = 0
    while index < len(text):
        row_start, output_start, output_end = index, size, size
        cell_count = used_count = stray_cell = 0
        line_count, byte = 1, separator
        while byte == separator:
            cell_count += 1
            start, is_stray = index, False
            while text[start] == _SPACE:
                start += 1
            if text[start] == _QUOTE:
                end = _find_quoted_end(text, start, row_start, separator, min_width, is_final)
                if end == _INCOMPLETE:
                    return output[:output_start], rows[:row_count], row_start
                is_stray, index = end == _STRAY, start
                used_count = used_count if end == start + 2 else cell_count
                for position in range(start, end):
                    line_count += _is_line_end(text, position)
                    output[size + position - start] = text[position]
                if not is_stray:
                    size += end - start
                    index = end
            if is_stray:  # the cell is enclosed in quotes, and its own are doubled
                output[size], stray_cell = _QUOTE, cell_count
                size += 1
            byte = text[index]
            while byte != separator and byte != _LINE_FEED and byte != _RETURN:
                output[size] = byte
                size += 1
                if byte > _SPACE:
                    used_count = cell_count
                if is_stray and byte == _QUOTE:
                    output[size] = _QUOTE
                    size += 1
                index += 1
                byte = text[index]
            if is_stray:
                output[size] = _QUOTE
                size += 1
            output_end = size if cell_count == min_width else output_end
            output[size] = separator
            index += 1
            size += 1
        index += not _is_line_end(text, index - 1)
        cell_count = min(cell_count, max(used_count, min_width)) if used_count else 0
        size = output_end if min_width <= cell_count <= max_width else output_start
        output[size] = _LINE_FEED
        rows[row_count, ROW_START], rows[row_count, CELL_COUNT] = row_start, cell_count
        rows[row_count, LINE_COUNT], rows[row_count, STRAY_CELL] = line_count, stray_cell
        size += 1
        row_count += 1
    return output[:size], rows[:row_count], index


@jit_no_alloc
def _is_line_end(text: Array, index: int) -> bool:
    """Return whether the byte at `index` is the last one of a line break."""
    if text[index] == _RETURN:
        return bool(index + 1 == len(text) or text[index + 1] != _LINE_FEED)
    return bool(text[index] == _LINE_FEED)


@jit_no_alloc
def _find_quoted_end(
    text: Array, start: int, row_start: int, separator: int, width: int, is_final: bool
) -> int:
    """Return the index after the quote that closes the one at `start`, _STRAY or _INCOMPLETE."""
    index, limit = start + 1, min(len(text), start + MAX_QUOTED_BYTES)
    is_multiline = has_separator = is_prose = False
    while index < limit and (text[index] != _QUOTE or text[index + 1] == _QUOTE):
        if text[index] == separator:  # prose has a space after every comma
            is_prose = text[index + 1] == _SPACE and (is_prose or not has_separator)
            has_separator = True
        is_multiline |= text[index] == _LINE_FEED or text[index] == _RETURN
        index += 1 + (text[index] == _QUOTE)
    if index >= limit:
        return _STRAY if is_final or limit < len(text) else _INCOMPLETE
    after = index + 1
    while text[after] == _SPACE:
        after += 1
    if text[after] != separator and text[after] != _LINE_FEED and text[after] != _RETURN:
        return index + 1 if has_separator and not is_multiline else _STRAY
    if is_multiline and has_separator and not is_prose and start - row_start < _MAX_RESCAN_BYTES:
        return _STRAY if _are_lines_rows(text, row_start, after, separator, width) else index + 1
    return index + 1


@jit_no_alloc
def _are_lines_rows(text: Array, start: int, last: int, separator: int, width: int) -> bool:
    """Return whether the lines from `start` through that of `last` are rows, if quotes are text.

    That requires 3 in 4 of the non-empty lines to have the cell count of the first.
    """
    line_count = row_count = first_count = 0
    cell_count, line_start = 1, start
    for index in range(start, len(text)):
        cell_count += text[index] == separator
        if text[index] == _LINE_FEED or text[index] == _RETURN:
            if index > line_start:
                first_count = first_count or cell_count
                line_count += 1
                row_count += cell_count == first_count
            if index >= last:
                break
            cell_count, line_start = 1, index + 1
    return width <= first_count <= width + 1 and 4 * row_count >= 3 * line_count
