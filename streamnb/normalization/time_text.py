"""Parses a date or a time as programs, databases and people write it."""

import re
from collections.abc import Collection
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import cache, partial
from zoneinfo import ZoneInfo

import msgspec
lazy from dateutil import parser as dateutil_parser

from streamnb.errors import AmbiguousValueError, InvalidEventError

# A date with the year last, after an optional weekday or clock. It is also valid in RE2.
NUMERIC_DATE_PATTERN = (
    r"^(?P<prefix>[A-Za-z]+\.?,? |\d\d?:\d\d(?::\d\d)?(?: ?[AaPp][Mm])?,? )?"
    r"(?P<first>\d\d?)(?P<separator>[/.-]) ?(?P<second>\d\d?)[/.-] ?(?P<year>\d{4}|\d\d)"
    r"(?P<suffix>\D.*)?$"
)
_NUMERIC_DATE = re.compile(NUMERIC_DATE_PATTERN)
_COMPACT_HOUR = re.compile(r"20\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])([01]\d|2[0-3])")
_YEAR_FIRST = re.compile(r"\d{4}[-/. ]+\d\d?[-/. ]+\d|\d{8}")
_ZONE_NAME = re.compile(r"[ \[]([A-Za-z]+(?:/[A-Za-z][\w+-]*)+)\]?$")
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r" m=.*", ""),  # Go's monotonic clock
        (r"(:\d\d\S* ?[A-Z]*[+-]\d\d:?\d\d) ?\(.*\)$", r"\1"),  # JavaScript's zone description
        (r" ?\(([^()]*)\)$", r" \1"),
        (r"(?<=\d\d:\d\d)(?:(?<=[+-]\d\d:\d\d)|(Z))\[.*\]$", r"\1"),  # a zone after its offset
        (r"(?<=Z)\[.*\]$", ""),
        (r"(?i) ?(?:GMT|UTC) ?(?=[+-]\d)", " "),  # dateutil would invert the sign, as POSIX does
        (r"(:\d\d\S* ?[+-]\d\d:?\d\d) [\w+-]{2,5}$", r"\1"),  # Go's abbreviation after its offset
        (r"^(\S{8,}?)[ -](\d\d?)\.(\d\d)\.(\d\d)(?!\d)", r"\1 \2:\3:\4"),  # Oracle and Db2
        (r"^(\d{4}) ?[年년] ?(\d\d?) ?[月월] ?(\d\d?) ?[日일] ?", r"\1-\2-\3 "),
        (r"^((?:19|20)\d{6})(\d{4}|\d{6})$", r"\1T\2"),
    )
]
# The zones whose abbreviations are understood in any `timezone`.
_ABBREVIATED_ZONES = (
    *("America/New_York", "America/Chicago", "America/Denver", "America/Los_Angeles"),
    *("America/Anchorage", "Pacific/Honolulu", "Europe/Lisbon", "Europe/London", "Europe/Berlin"),
    *("Europe/Athens", "Europe/Moscow", "Africa/Johannesburg", "Asia/Hong_Kong", "Asia/Jakarta"),
    *("Asia/Tokyo", "Asia/Seoul", "Australia/Perth", "Australia/Adelaide", "Australia/Sydney"),
    *("Pacific/Auckland", "UTC"),
)


def infer_time_format(texts: Collection[str]) -> str | None:
    """Return the format of distinct `texts` that would each pass for a Unix time after 2033."""
    return "%Y%m%d%H" if len(texts) > 1 and all(map(_COMPACT_HOUR.fullmatch, texts)) else None


def infer_day_first(text: str) -> bool | None:
    """Return whether the day precedes the month, if only one order is valid for `text`."""
    if not (date := _NUMERIC_DATE.match(text.strip())):
        return None
    first, second = int(date["first"]), int(date["second"])
    return first > second if 0 < min(first, second) <= 12 < max(first, second) <= 31 else None


def parse_datetime(text: str, zone: ZoneInfo, day_first: bool | None) -> datetime:
    """Return a datetime, which is naive unless `text` has a zone. Raises InvalidEventError."""
    with suppress(msgspec.ValidationError):
        return msgspec.convert(text, datetime)
    rewritten, named_zone = _move_year_first(text, day_first), None
    for pattern, replacement in _REWRITES:
        rewritten = pattern.sub(replacement, rewritten)
    try:
        if name := _ZONE_NAME.search(rewritten):
            key = name[1].title() if name[1].isupper() else name[1]
            rewritten, named_zone = rewritten[: name.start()], ZoneInfo(key)
        parsed = _parse_complete_date(rewritten.strip(), zone)
    except AmbiguousValueError as error:
        raise AmbiguousValueError(error.reason, text) from None
    except ValueError, KeyError, OSError:
        raise InvalidEventError("is not a time", text) from None
    return parsed if parsed.tzinfo else parsed.replace(tzinfo=named_zone)


def _move_year_first(text: str, day_first: bool | None) -> str:
    if not (date := _NUMERIC_DATE.match(text)):
        return text
    first, second, year = int(date["first"]), int(date["second"]), int(date["year"])
    if day_first is None:
        if first != second and max(first, second) <= 12 and date["separator"] != ".":
            reason = "could have the day or the month first; set day_first = true or false"
            raise AmbiguousValueError(reason, text)
        day_first = second <= 12
    day, month = (first, second) if day_first else (second, first)
    if len(date["year"]) == 2:
        year += 2000 if year < 70 else 1900
    clock = date["prefix"] if ":" in (date["prefix"] or "") else ""
    return f"{year:04}-{month:02}-{day:02}{clock and ' '}{clock}{date['suffix'] or ''}"


def _parse_complete_date(text: str, zone: ZoneInfo) -> datetime:
    with suppress(ValueError):
        return datetime.fromisoformat(text)
    # dateutil supplies missing components and guesses an order, so different options detect both.
    parsed = parse_free_form(text, zone, datetime(2000, 1, 1))
    if parsed != parse_free_form(text, zone, datetime(2004, 3, 2), not _YEAR_FIRST.search(text)):
        raise ValueError(text)
    return parsed


def parse_free_form(
    text: str, zone: ZoneInfo, default: datetime, day_first: bool = False
) -> datetime:
    """Parse `text` with the components of `default` for those it lacks. Raises ValueError."""
    try:
        parsed = dateutil_parser.parse(
            text, default=default, dayfirst=day_first, tzinfos=partial(_find_zone, zone)
        )
        parsed.utcoffset()
    except (OverflowError, ArithmeticError) as error:
        raise ValueError(text) from error
    return parsed


def _find_zone(zone: ZoneInfo, abbreviation: str | None, offset: int | None) -> tzinfo | None:
    if offset is not None:
        return timezone(timedelta(seconds=offset))
    if abbreviation is None:
        return None
    if found := _map_abbreviations(zone).get(abbreviation):
        return found
    reason = "has an unknown or ambiguous zone abbreviation; set timezone to the zone that uses it"
    raise AmbiguousValueError(reason)


@cache
def _map_abbreviations(zone: ZoneInfo) -> dict[str | None, tzinfo]:
    def list_offsets(source: ZoneInfo) -> dict[str | None, tzinfo]:
        times = [datetime(2025, month, 15, tzinfo=UTC).astimezone(source) for month in (1, 7)]
        return {time.tzname(): timezone(time.utcoffset() or timedelta()) for time in times}

    offsets = dict[str | None, tzinfo]()
    for key in _ABBREVIATED_ZONES:
        offsets |= list_offsets(ZoneInfo(key))
    del offsets["CST"]  # also China's
    return offsets | list_offsets(zone)
