import math
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamnb.errors import AmbiguousValueError, ConfigError, InvalidEventError
from streamnb.features.columns import Column
from streamnb.features.packed_values import PackedValues
from streamnb.normalization.timestamps import parse_duration, parse_time_expression, parse_timestamp
from streamnb.normalization.values import normalize_value, parse_number

BERLIN = ZoneInfo("Europe/Berlin")
NOON = datetime(2024, 3, 15, 11, tzinfo=UTC).timestamp()  # a Friday, in Berlin


@pytest.mark.parametrize(
    ("text", "representations"),
    [
        ("3", [3, 3.0, "3", "3.0", " 3 ", np.int8(3), np.float32(3), b"3"]),
        ("true", [True, "True", "TRUE", np.True_]),
        ("", [None, math.nan, "", "  ", pd.NA, pd.NaT, "NaN"]),
        ("", ["NULL", "null", "\\N", "#N/A", "n/a", "(not set)", "None", "undefined", "<NA>"]),
        ("", ["__debezium_unavailable_value"]),
        ("none", ["none"]),
        ("007", ["007"]),
        ("12345678901234567890123", [12345678901234567890123, "12345678901234567890123"]),
        ("é", ["e\u0301", "é"]),
        ("NA", ["NA"]),
    ],
)
def test_all_representations_have_one_canonical_form(text, representations):
    assert set(map(normalize_value, representations)) == {text}


@pytest.mark.parametrize("text", ["1234.5", "1,234.50", "1.234,5", "$1,234.50", "1 234,50 €"])
def test_numbers_may_have_separators_and_currency_symbols(text):
    assert parse_number(text) == 1234.5


@pytest.mark.parametrize("text", ["-1.5", "\u22121.5", "(1.5)", "1.5-", "($1.50)", "-₹1.5", "1,5-"])
def test_accounting_negatives_are_negative(text):
    assert parse_number(text) == -1.5


def parse_column(values, zone=BERLIN, day_first=None):
    errors = {}
    column = Column(PackedValues.from_list(values))
    return column.parse_timestamps("time", zone, day_first, errors).tolist(), errors


def test_an_ambiguous_comma_requires_decimal_mark():
    with pytest.raises(AmbiguousValueError, match="decimal_mark"):
        parse_number("1,234")
    assert (parse_number("1,234", "."), parse_number("1,234", ",")) == (1234, 1.234)


@pytest.mark.parametrize(
    "value",
    [
        "2024-03-15T11:00:00Z",
        "2024-03-15T12:00:00+01:00",
        "2024-03-15 12:00",
        "15.03.2024 12:00",
        *("3/15/2024 12:00 PM", "15 Mar 2024 12:00", "2024-03-15 11:00:00 UTC", "20240315120000"),
        *(int(NOON), NOON * 1e3, str(int(NOON * 1e6)), int(NOON) * 10**9),
        *("2024-03-15 12:00 GMT+0100", "2024-03-15 06:00 UTC-05:00", "2024-03-15 12:00 GMT+1"),
        "Fri Mar 15 2024 12:00:00 GMT+0100 (Central European Standard Time)",  # JavaScript
        *("Fri, 15 Mar 2024 11:00:00 GMT", "3/15/2024, 12:00:00\u202fPM"),
        *("Fri Mar 15 12:00:00 CET 2024", "Fri Mar 15 04:00:00 PDT 2024"),  # Java
        *("2024-03-15T12:00+01:00[Europe/Berlin]", "2024-03-15T11:00Z[UTC]"),
        *("2024-03-15 12:00:00 +0100 CET m=+0.001", "2024-03-15 14:00:00 +0300 +03"),  # Go
        *("2024-03-15 12:00:00+01", "2024-03-15 12:00:00.0000000 +01:00", "Mar 15 2024 12:00PM"),
        *("15-MAR-24 12.00.00.000000 PM +01:00", "2024-03-15-12.00.00.000000"),  # Oracle, Db2
        *("2024-03-15 07:00:00.000 America/New_York", "15-MAR-24 11.00.00 AM EUROPE/LONDON"),
        *("202403151200", 202403151200, f"/Date({NOON * 1e3:.0f})/", "2024年3月15日 12:00"),
        *("2024-03-15 11:00 (UTC)", "2024-03-15 06:00 (EST)", "2024-03-15 06:00 (GMT-05:00)"),
        *("Fri 15/03/2024 12:00", "12:00 15/03/2024", "15. 3. 2024 12:00"),
    ],
)
def test_common_timestamp_formats_are_parsed(value):
    assert parse_timestamp(value, BERLIN) == NOON
    assert parse_column([value]) == ([NOON], {})


@pytest.mark.parametrize(
    "pattern",
    [
        *("%Y-%m-%dT%H:%M:%S.%f%z", "%Y-%m-%d %H:%M", "%m/%d/%Y %I:%M:%S %p", "%Y%m%d%H%M%S"),
        *("%a %b %d %H:%M:%S %Z %Y", "%d-%b-%y %I.%M.%S.%f %p", "%m.%d.%Y", "%Y%m%d", "%H:%M %x"),
    ],
)
def test_a_column_of_times_equals_strptime_across_clock_changes(pattern):
    starts = [datetime(2024, month, day, tzinfo=UTC) for month, day in ((3, 30), (10, 26))]
    times = [start + timedelta(0, 997.25 * index) for start in starts for index in range(250)]
    times = [time.astimezone(BERLIN) for time in times]
    texts = [time.strftime(pattern) for time in times]
    if "%Z" in pattern:
        expected = [math.floor(time.timestamp()) for time in times]
    else:
        parsed = [datetime.strptime(text, pattern) for text in texts]
        expected = [time.replace(tzinfo=time.tzinfo or BERLIN).timestamp() for time in parsed]
    assert parse_column(texts, day_first=False) == (expected, {})


@given(
    st.sampled_from(["2024-03-31", "31.03.2024", "Mar 31 2024", "20240331", "1970-01-01", ""]),
    st.lists(
        st.from_regex(r"[ T]?[0-9]{1,2}([:.]?[0-9]{2}){0,3}( ?[AP]M|Z|\+01:00)?", fullmatch=True)
    ),
)
def test_a_column_of_times_equals_its_values_parsed_singly(date, clocks):
    texts = [date + clock for clock in clocks]
    seconds, errors = parse_column(texts)
    for row, text in enumerate(texts):
        try:
            expected = parse_timestamp(text, BERLIN)
        except InvalidEventError:
            assert row in errors
        else:
            assert seconds[row] == pytest.approx(expected, abs=1e-6, nan_ok=True)


@pytest.mark.parametrize(
    "value", [0, "0", "0000-00-00 00:00:00", "0001-01-01T00:00:00Z", "1970-01-01 01:00", "NULL"]
)
def test_a_zero_time_is_unknown(value):
    assert math.isnan(parse_timestamp(value, BERLIN))
    seconds, errors = parse_column([value])
    assert math.isnan(seconds[0])
    assert not errors


def test_days_since_1970_are_a_local_date():
    midnight = datetime(2024, 3, 15, tzinfo=BERLIN).timestamp()
    assert parse_column([19_797, "19797"]) == ([midnight, midnight], {})


def test_an_abbreviation_of_several_zones_is_that_of_the_model():
    with pytest.raises(AmbiguousValueError, match="timezone"):
        parse_timestamp("Fri Mar 15 19:00:00 CST 2024", BERLIN)
    assert parse_timestamp("Fri Mar 15 19:00:00 CST 2024", ZoneInfo("Asia/Shanghai")) == NOON


def test_an_ambiguous_date_requires_day_first():
    with pytest.raises(AmbiguousValueError, match="day_first"):
        parse_timestamp("01/02/2024", BERLIN)
    for day_first, month, day in ((True, 2, 1), (False, 1, 2)):
        expected = datetime(2024, month, day, tzinfo=BERLIN).timestamp()
        assert parse_timestamp("01/02/2024", BERLIN, day_first) == expected


@pytest.mark.parametrize(
    "value",
    [
        "March",
        "12:00",
        "soon",
        True,
        -5,
        "2024-03-15 12:00 XYZ",
        math.inf,
        7,
        2024,
        45_000,
        240315,
        5e10,
        "01 02 2024",
    ],
)
def test_an_incomplete_or_invalid_timestamp_is_rejected(value):
    with pytest.raises(InvalidEventError):
        parse_timestamp(value, BERLIN)
    assert list(parse_column([value])[1]) == [0]


@pytest.mark.parametrize(
    ("expression", "hours"),
    [
        ("now", 0),
        ("2h ago", -2),
        ("yesterday 15:00", -21),
        ("9:30", -2.5),
        ("Wednesday", -60),
        ("last friday noon", -168),
    ],
)
def test_time_expressions_are_relative_to_now(expression, hours):
    assert parse_time_expression(expression, BERLIN, now=NOON) == NOON + 3600 * hours


def test_durations_are_parsed_as_seconds():
    durations = ("30s", "1h30m", "2 days", 5)
    assert list(map(parse_duration, durations)) == [30, 5400, 172_800, 5]
    with pytest.raises(ConfigError, match="not a duration"):
        parse_duration("3 fortnights")
