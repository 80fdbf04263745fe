"""Vectorizes `parse_timestamp`.

Texts that differ only in their clock share a template, and each template is parsed once, so that
every format costs about the same.
"""

import math
from functools import lru_cache
from zoneinfo import ZoneInfo

import numpy as np

from streamnb._jit.arrays import Array, cast_int
from streamnb._jit.decorators import jit_inline, jit_no_alloc
from streamnb._jit.hash_index import mix_hash
from streamnb._jit.msgpack_scan import NIL, get_value_size
from streamnb.errors import InvalidEventError
from streamnb.features.packed_values import PackedValues, group_hashes
from streamnb.normalization import timestamps

_IRREGULAR, _NULL, _NUMBER, _DATETIME, _TEXT = range(5)
# The rows of the table that the kernel writes. Without a clock, both of its bounds are _END.
_KIND, _TEMPLATE, _MICROSECONDS, _START, _CLOCK_START, _CLOCK_END, _END, _HOURS = range(8)
_ZERO, _COLON, _DOT, _COMMA, _SPACE, _EQUALS, _A, _M, _P = b"0:., =amp"


def parse_regular_timestamps(
    values: PackedValues, zone: ZoneInfo, day_first: bool | None
) -> tuple[Array, Array]:
    """Return the timestamps, and the indexes of the values that require `parse_timestamp`."""
    table, seconds = np.zeros((8, len(values)), np.int64), np.full(len(values), math.nan)
    _scan_times(values.packed, values.positions, table)
    kinds = table[_KIND]
    if len(rows := np.flatnonzero(kinds == _NUMBER)):
        seconds[rows] = _convert_numbers(np.array(values.unpack(rows), np.float64), zone)
    if len(rows := np.flatnonzero(kinds == _DATETIME)):
        seconds[rows] = [value.timestamp() for value in values.unpack(rows)]
    if len(rows := np.flatnonzero(kinds == _TEXT)):
        first_indexes, groups = group_hashes(table[_TEMPLATE, rows])
        text = values.packed.data
        templates = table[_START:, rows[first_indexes]].T.tolist()
        bases = [
            _parse_template(bytes(text[start:left]), bytes(text[right:end]), hours, zone, day_first)
            for start, left, right, end, hours in templates
        ]
        seconds[rows] = (np.array(bases)[groups] * 1e6 + table[_MICROSECONDS, rows]) / 1e6
    is_plausible = (seconds >= timestamps.MIN_EPOCH_SECONDS) & (
        seconds < timestamps.MAX_EPOCH_SECONDS
    )
    return seconds, np.flatnonzero(~is_plausible & (kinds != _NULL))


def _convert_numbers(numbers: Array, zone: ZoneInfo) -> Array:
    seconds = numbers.copy()
    for _ in range(3):
        seconds[seconds >= timestamps.MIN_SUBSECOND_NUMBER] /= 1000
    # Compact times, as in 202603010915 and 20260301091500, and days.
    is_minutes = (numbers >= 19e10) & (numbers < 21e10)
    is_compact = is_minutes | (numbers >= 19e12) & (numbers < 21e12)
    is_day = numbers < timestamps.MIN_EPOCH_SECONDS
    if len(rows := np.flatnonzero(is_compact | is_day)):
        scales = np.where(is_day, 1e6, np.where(is_minutes, 100, 1))[rows]
        days, clocks = np.divmod((numbers[rows] * scales).clip(-1), 1e6)
        hours, minutes, remainders = clocks // 10_000, clocks // 100 % 100, clocks % 100
        distinct_days, groups = np.unique(days, return_inverse=True)
        bases = np.array([_parse_day(day, zone) for day in distinct_days.tolist()])[groups]
        is_valid = (hours < 24) & (minutes < 60) & (remainders < 60) & (numbers[rows] % 1 == 0)
        seconds[rows] = np.where(is_valid, bases + hours * 3600 + minutes * 60 + remainders, np.nan)
    return seconds


@lru_cache(maxsize=2**14)
def _parse_day(number: float, zone: ZoneInfo) -> float:
    try:
        date = timestamps.format_date(timestamps.parse_timestamp(number, zone), zone)
    except InvalidEventError:
        return math.nan
    return _parse_template(f"{date} ".encode(), b"", 24, zone, None)


@lru_cache(maxsize=2**16)
def _parse_template(
    prefix: bytes, suffix: bytes, hours: int, zone: ZoneInfo, day_first: bool | None
) -> float:
    """Return the timestamp for the earliest clock, or NaN unless the clock can be added to it.

    `hours` is 12 with AM or PM, 24 without, negative with dots for colons, and 0 for no clock.
    """

    def parse_with_clock(clock: bytes) -> float:
        clock = clock.replace(b":", b".") if hours < 0 else clock
        return timestamps.parse_timestamp((prefix + clock + suffix).decode(), zone, day_first)

    try:
        if not hours:
            return parse_with_clock(b"")
        first = parse_with_clock(b"12:00:00" if abs(hours) == 12 else b"00:00:00")
        last = parse_with_clock(b"%d:59:59" % (abs(hours) - 1))
    except ValueError:
        return math.nan
    # They differ by another amount on the day of a clock change.
    return first if last - first == abs(hours) * 3600 - 1 else math.nan


@jit_inline
def _is_digit(byte: int) -> bool:
    return _ZERO <= byte <= _ZERO + 9


@jit_inline
def _read_pair(packed: Array, index: int, end: int) -> int:
    """Return the number of the two digits at `index`, or 99 if there are not exactly two."""
    is_pair = index + 2 <= end and _is_digit(packed[index]) and _is_digit(packed[index + 1])
    if not is_pair or (index + 2 < end and _is_digit(packed[index + 2])):
        return 99
    return int((packed[index] - _ZERO) * 10 + packed[index + 1] - _ZERO)


@jit_no_alloc
def _scan_clock(packed: Array, start: int, end: int, table: Array, row: int) -> None:
    """Find the first clock, which follows a date or has colons, and store it if it is valid."""
    index = start + 1
    while index < end and packed[index] != _COLON:
        if packed[index] == _DOT and index >= start + 10:
            break
        index += 1
    if index >= end or not _is_digit(packed[index - 1]):
        return
    left, separator, hour = index - 1, packed[index], cast_int(packed[index - 1] - _ZERO)
    if left > start and _is_digit(packed[left - 1]):
        left, hour = left - 1, hour + 10 * cast_int(packed[left - 1] - _ZERO)
    minute, second, right, nanoseconds = _read_pair(packed, index + 1, end), 0, index + 3, 0
    if right < end and packed[right] == separator:
        second, right = _read_pair(packed, right + 1, end), right + 3
        if right + 1 < end and packed[right] in (_DOT, _COMMA) and _is_digit(packed[right + 1]):
            right, scale = right + 1, 100_000_000
            while right < end and _is_digit(packed[right]):
                nanoseconds += cast_int(packed[right] - _ZERO) * scale
                right, scale = right + 1, scale // 10
    elif separator == _DOT or (right < end and packed[right] in (_DOT, _COMMA)):
        return
    following, hours = right, 24
    while following < end and (packed[following] == _SPACE or packed[following] > 127):
        following += 1
    is_meridiem = following + 1 < end and packed[following] | 0x20 in (_A, _P)
    if is_meridiem and packed[following + 1] | 0x20 in (_M, _DOT):
        hour, hours = hour % 12 if hour <= 12 else cast_int(99), 12
    if hour < 24 and minute < 60 and second < 60:
        table[_CLOCK_START, row], table[_CLOCK_END, row] = left, right
        table[_HOURS, row] = -hours if separator == _DOT else hours
        table[_MICROSECONDS, row] = (hour * 3600 + minute * 60 + second) * 1_000_000
        table[_MICROSECONDS, row] += (nanoseconds + 500) // 1000


@jit_no_alloc
def _scan_times(packed: Array, positions: Array, table: Array) -> None:
    for row in range(len(positions)):
        position = positions[row]
        marker, end = packed[position], position + get_value_size(packed, position)
        if marker == NIL:
            table[_KIND, row] = _NULL
        elif 0xCA <= marker <= 0xD3:
            table[_KIND, row] = _NUMBER
        elif 0xD6 <= marker <= 0xD7 and packed[position + 1] == 0xFF:
            table[_KIND, row] = _DATETIME
        elif 0xA0 <= marker < 0xC0 or marker == 0xD9:
            start = index = position + 1 + (marker == 0xD9)
            dot_count = 0
            while index < end and (_is_digit(packed[index]) or packed[index] == _DOT):
                dot_count, index = dot_count + (packed[index] == _DOT), index + 1
            if index == end and dot_count <= 1 and 1 < end - start <= 19:
                table[_KIND, row] = _NUMBER
                continue
            table[_KIND, row], table[_START, row] = _TEXT, start
            table[_CLOCK_START, row] = table[_CLOCK_END, row] = end
            _scan_clock(packed, start, end, table, row)
            template, index = table[_HOURS, row], table[_CLOCK_END, row]
            for earlier in range(start, table[_CLOCK_START, row]):
                template = mix_hash(template + 1, packed[earlier])
            template = mix_hash(template, 256)
            while index < end:
                # `parse_timestamp` ignores Go's monotonic clock, which follows " m=".
                is_reading = packed[index + 1] == _M and packed[index + 2] == _EQUALS
                if is_reading and packed[index] == _SPACE and index + 2 < end:
                    break
                template, index = mix_hash(template, packed[index]), index + 1
            table[_TEMPLATE, row], table[_END, row] = template, index
