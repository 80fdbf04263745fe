"""Parses timestamps and durations. A timestamp is a float of seconds since the Unix epoch."""

import math
import re
import time
from datetime import UTC, date, datetime, timedelta
from functools import lru_cache
from typing import Any
from zoneinfo import ZoneInfo

from streamnb.errors import AmbiguousValueError, ConfigError, InvalidEventError
from streamnb.normalization.time_text import parse_datetime, parse_free_form
from streamnb.normalization.values import UNKNOWN, normalize_value

QUARTER_HOUR_SECONDS = 900.0
HOUR_SECONDS = 3_600.0
DAY_SECONDS = 24 * HOUR_SECONDS
MAX_TIMESTAMP = 253_370_764_800.0  # the start of the year 9999
# The range, from 1973 to 2286, of a time that is written as a number.
MIN_EPOCH_SECONDS, MAX_EPOCH_SECONDS = 1e8, 1e10
MIN_SUBSECOND_NUMBER = 1e11  # any such time, in milliseconds or a smaller unit
_EPOCH_DAYS = range(10_957, 30_000)  # from 2000 to 2052, in days since 1970
# What Unix, Go, .NET, SQL Server and spreadsheets write for a time that is not set.
_ZERO_TIMES = [
    datetime(*date, tzinfo=UTC).timestamp()
    for date in ((1970, 1, 1), (1, 1, 1), (1900, 1, 1), (1899, 12, 30))
]

_UNIT_SECONDS = {
    "ms": 0.001,
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60.0),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), HOUR_SECONDS),
    **dict.fromkeys(("d", "day", "days"), DAY_SECONDS),
    **dict.fromkeys(("w", "week", "weeks"), 7 * DAY_SECONDS),
    **dict.fromkeys(("y", "year", "years"), 365 * DAY_SECONDS),
}
_DURATION_PART = re.compile(r"\s*(\d+(?:\.\d+)?)\s*([a-z]+)\s*")
_COMPACT_DATE = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d(\d{4}|\d{6})?")
_NUMBER = re.compile(r"/Date\((\d+)(?:[+-]\d{4})?\)/|(-?[0-9]+(?:[.,][0-9]+)?)")  # .NET's, or plain
_ZERO_DATE = re.compile(r"0000-00-00|00[./]00[./]0000")
_RELATIVE_DAY = re.compile(
    r"(?:last )?(today|yesterday|[a-z]+day|mon|tue|wed|thu|fri|sat|sun)\b(.*)"
)
_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")


def parse_duration(duration: str | float | timedelta) -> float:
    """Return the seconds in "30s", "180 days" or "1h30m". A number is in seconds."""
    if isinstance(duration, timedelta):
        seconds = duration.total_seconds()
    elif isinstance(duration, str):
        text = duration.lower()
        parts = [] if _DURATION_PART.sub("", text) else _DURATION_PART.findall(text)
        seconds = sum(float(count) * _UNIT_SECONDS.get(unit, math.nan) for count, unit in parts)
    else:
        seconds = duration
    if not 0 < seconds < math.inf:
        raise ConfigError(f'{duration!r} is not a duration. Use the form "30s", "12h" or "180d".')
    return float(seconds)


def parse_timestamp(value: Any, zone: ZoneInfo, day_first: bool | None = None) -> float:
    """Return the timestamp, or NaN if unknown. A time without a UTC offset is in `zone`."""
    seconds = _convert_to_seconds(value, zone, day_first)
    if not any(abs(seconds - zero) < DAY_SECONDS for zero in _ZERO_TIMES):
        return _check_range(seconds, value)
    return math.nan


def _check_range(seconds: float, value: Any) -> float:
    if seconds < 0 or seconds >= MAX_TIMESTAMP:
        raise InvalidEventError("is not a time between 1970 and 9998", value)
    return seconds


def _convert_to_seconds(value: Any, zone: ZoneInfo, day_first: bool | None) -> float:
    if not (isinstance(value, datetime) and value == value):  # pandas' NaT is unequal to itself
        if (text := normalize_value(value)) == UNKNOWN or _ZERO_DATE.match(text):
            return math.nan
        if (number := _NUMBER.fullmatch(text)) and not _COMPACT_DATE.fullmatch(text):
            return _convert_number(float(number[1] or number[2].replace(",", ".")), zone, value)
        value = parse_datetime(text, zone, day_first)
    local: datetime = value if value.tzinfo else value.replace(tzinfo=zone)
    return local.timestamp()


def _convert_number(number: float, zone: ZoneInfo, value: Any) -> float:
    if number == 0 or number in _ZERO_TIMES:
        return number
    if number.is_integer() and int(number) in _EPOCH_DAYS:
        return (datetime(1970, 1, 1, tzinfo=zone) + timedelta(number)).timestamp()
    if _EPOCH_DAYS.stop <= number < 60_000:
        reason = "looks like a spreadsheet's day number; format the column as a date"
        raise AmbiguousValueError(reason, value)
    for _ in range(3):  # milli-, micro- or nanoseconds
        number /= 1000 if number >= MIN_SUBSECOND_NUMBER else 1
    if not MIN_EPOCH_SECONDS <= number < MAX_EPOCH_SECONDS:
        raise InvalidEventError("is not a plausible time; use a date, or a Unix timestamp", value)
    return number


def format_date(seconds: float, zone: ZoneInfo) -> str:
    """Return the ISO date of a midnight in `zone` or in UTC, and otherwise the local time."""
    if math.isnan(seconds):
        return UNKNOWN
    local, utc = (datetime.fromtimestamp(seconds, z).replace(tzinfo=None) for z in (zone, UTC))
    return str(utc if seconds % DAY_SECONDS == 0 else local).removesuffix(" 00:00:00")


def parse_time_expression(
    expression: str | float | date, zone: ZoneInfo, now: float | None = None
) -> float:
    """Parse a timestamp, or a relative time: "2h ago", "yesterday 15:00", "friday" or "9:30"."""
    now = time.time() if now is None else now
    try:
        text = expression.strip().lower() if isinstance(expression, str) else ""
        today = datetime.fromtimestamp(now, zone).replace(hour=0, minute=0, second=0, microsecond=0)
        if text == "now":
            return now
        if text.endswith(" ago"):
            return max(now - parse_duration(text.removesuffix(" ago")), 0.0)
        if re.fullmatch(r"\d\d?(:\d\d){0,2} ?[ap]m|\d\d?(:\d\d){1,2}", text):
            text = f"today {text}"
        if (relative := _RELATIVE_DAY.fullmatch(text)) and not re.search(r"\d{4}", text):
            day = today - timedelta(_count_days_since(relative[1], today, text.startswith("last")))
            time_text = relative[2].replace("noon", "12:00").strip()
            expression = parse_free_form(time_text, zone, day) if time_text else day
        if math.isnan(seconds := _check_range(_convert_to_seconds(expression, zone, None), None)):
            raise ValueError(expression)
    except ValueError as error:
        cause = "is ambiguous" if isinstance(error, AmbiguousValueError) else "is not a time"
        raise ConfigError(
            f'{expression!r} {cause}. Use the form "2027-01-05 14:30", "friday 9:00" or "2h ago".'
        ) from error
    return seconds


def parse_absolute_time(setting: str, value: str | float | date, zone: ZoneInfo) -> float:
    """Like `parse_time_expression`, but raise ConfigError for a time that depends on the clock."""
    timestamp = parse_time_expression(value, zone)
    if timestamp != parse_time_expression(value, zone, now=1e9):
        raise ConfigError(f"{setting} = {value!r} is a relative time. Use a date and time.")
    return timestamp


def extend_to_end_of_day(timestamp: float, value: Any, zone: ZoneInfo) -> float:
    """Return the next midnight if `value`, which denotes `timestamp`, is a date without a time."""
    local, text = datetime.fromtimestamp(timestamp, zone), normalize_value(value)
    is_epoch = text.replace(".", "", 1).isdigit() and not _COMPACT_DATE.fullmatch(text)
    if is_epoch or ":" in text or local.hour or local.minute or local.second:
        return timestamp
    return (local + timedelta(days=1)).timestamp()


def _count_days_since(name: str, today: datetime, excludes_today: bool) -> int:
    if name in ("today", "yesterday"):
        return int(name == "yesterday")
    weekday = [day[:3] for day in _WEEKDAYS].index(name[:3])
    return (today.weekday() - weekday) % 7 or 7 * excludes_today


def format_timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


@lru_cache(maxsize=2**16)
def get_calendar_traits(quarter_hour: float, zone: ZoneInfo) -> dict[str, str]:
    """Return the time traits. In every current zone, they are constant within a quarter hour."""
    local = datetime.fromtimestamp(quarter_hour * QUARTER_HOUR_SECONDS, zone)
    weekday = _WEEKDAYS[local.weekday()]
    return {"hour": str(local.hour), "weekday": weekday, "month": str(local.month)}
