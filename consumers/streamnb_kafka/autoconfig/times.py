"""Finds the time of the purchase, and the order of the day and the month in it."""

import math
import re
from collections import Counter
from contextlib import suppress
from typing import NamedTuple
from zoneinfo import ZoneInfo

from streamnb.errors import AmbiguousValueError, ConfigError, InvalidEventError
from streamnb.normalization.time_text import infer_day_first
from streamnb.normalization.timestamps import DAY_SECONDS, parse_timestamp
from streamnb_kafka.autoconfig.dependencies import RowPairs
from streamnb_kafka.autoconfig.profile import MAX_INVALID_SHARE, FieldProfile, Fields

_UTC = ZoneInfo("UTC")
_MAX_PARSED_VALUES = 500
_MIN_TIMESTAMP, _MAX_TIMESTAMP = 3e8, 5e9
_TIME_CONCEPTS = "date clock created calendar order event message id"
_TIME_OF_DAY = re.compile(
    r"((1899|1900|1970)-\S+[T ])?\d\d?:\d\d(:\d\d(\.\d+)?)?( ?[ap]\.?m\.?)?", re.IGNORECASE
)
_TIME_IN_TEXT = re.compile(r"[T ]\d\d?:\d\d.*")
_MIDNIGHT_IN_TEXT = re.compile(r"[^:]*([T ]0?0:00(:00(\.0+)?)?(Z|\+00:00)?)?")
_DATE_LIKE = re.compile(r".*\d[-/. 年]\w+[-/. 月]+\d.*|[3-5]\d{4}([.,]\d+)?")


class TimeFields(NamedTuple):
    fields: Fields  # a date, and possibly a time of day
    day_first: bool | None

    def list_days(self) -> list[str]:
        """Return a text for each row that is equal for the rows of one day."""
        date = self.fields[0]
        days = {value: _TIME_IN_TEXT.sub("", value) for value in date.counts}
        for value in date.numbers:
            days[value] = str(_parse_time(value, None) // DAY_SECONDS)
        return [days.get(value, value) for value in date.values]


def _parse_time(value: str, day_first: bool | None) -> float:
    """Return NaN for an unknown time, and infinity for an invalid one."""
    with suppress(InvalidEventError):
        timestamp = parse_timestamp(value, _UTC, day_first)
        if math.isnan(timestamp) or _MIN_TIMESTAMP < timestamp < _MAX_TIMESTAMP:
            return timestamp
    return math.inf


def _sample_values(field: FieldProfile) -> Counter[str]:
    return Counter(list(field.counts.elements())[:: 1 + field.present_count // _MAX_PARSED_VALUES])


def _compute_invalid_share(field: FieldProfile, day_first: bool | None) -> float:
    """Return the share among the known times, or 1 if there is none."""
    counts = Counter[bool]()
    for value, count in _sample_values(field).items():
        if not math.isnan(timestamp := _parse_time(value, day_first)):
            counts[timestamp == math.inf] += count
    return counts[True] / counts.total() if counts else 1.0


def has_times(field: FieldProfile) -> bool:
    """Return whether most values are dates. A number is one only if the name says so."""
    if field.numbers and not field.has_any("date clock created"):
        return False
    return any(_compute_invalid_share(field, day_first) < 0.5 for day_first in (True, False))


def find_time(fields: Fields, customer: FieldProfile | None) -> Fields:
    """Return the date of the purchase, followed by its time of day if that is a separate field."""

    def is_purchase_date(field: FieldProfile) -> bool:
        if not field.has_only(f"{_TIME_CONCEPTS} payment unknown"):
            return False
        is_named = field.has_any("date") and not field.has_any("unknown")
        if not (has_times(field) or (is_named and field.compute_match_share(_DATE_LIKE) > 0.5)):
            return False
        # A date with an unlisted name may be that of the customer's registration.
        is_customer_date = customer and field.has_any("unknown") and not field.has_any("order")
        return not (customer and is_customer_date and _is_constant_by(customer, field))

    dates = sorted(
        (field for field in fields if field.coverage > 0.1 and is_purchase_date(field)),
        key=lambda f: (
            f.has_any("payment"),
            not has_times(f),
            f.has_any("unknown"),
            not f.has_any("date clock created"),
            -round(f.coverage, 1),
            f.has_any("id"),
            len(f.path),
            not f.has_any("order created event"),
            -f.distinct_count,
        ),
    )
    if not dates or dates[0].compute_match_share(_MIDNIGHT_IN_TEXT) < 1:
        return dates[:1]
    clocks = [
        field
        for field in fields
        if field.has_only(f"{_TIME_CONCEPTS} unknown" if field.has_any("clock") else _TIME_CONCEPTS)
        and field.compute_match_share(_TIME_OF_DAY) > 0.99
    ]
    return [dates[0], *sorted(clocks, key=lambda f: (f.has_any("unknown"), -f.distinct_count))[:1]]


def _is_constant_by(customer: FieldProfile, field: FieldProfile) -> bool:
    return RowPairs(customer.values).determines(field.values)


def resolve_day_first(date: FieldProfile, requested: bool | None) -> bool | None:
    """Return `[events] day_first`. Raises ConfigError if no setting, or either, reads `date`."""
    choices = (True, False) if requested is None else (requested,)
    shares = {day_first: _compute_invalid_share(date, day_first) for day_first in choices}
    best = min(shares, key=shares.__getitem__)
    if shares[best] > MAX_INVALID_SHARE:
        invalid = max(_sample_values(date), key=lambda v: _parse_time(v, best) == math.inf)
        raise ConfigError(
            f"{date.selector!r} cannot be read as the time: {shares[best]:.0%} of its values, such"
            f" as {invalid!r:.40}, are invalid or have another format than the rest. Correct them,"
            ' or pass --time with another field, or --time "" to learn without a time.'
        )
    if requested is not None or shares[True] != shares[False]:
        return best
    ambiguous_values = list(filter(_is_ambiguous, _sample_values(date)))
    if not ambiguous_values:
        return None
    # A few rows can decide the order, and the sampled values may lack them.
    if len(votes := set(map(infer_day_first, date.counts)) - {None}) == 1:
        return votes.pop()
    raise ConfigError(
        f"The dates in {date.selector!r}, such as {ambiguous_values[0]!r:.40}, could have the day"
        " or the month first. Pass --day-first or --month-first."
    )


def _is_ambiguous(value: str) -> bool:
    try:
        parse_timestamp(value, _UTC)
    except InvalidEventError as error:
        return isinstance(error, AmbiguousValueError)
    return False
