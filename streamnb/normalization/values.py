"""The canonical form of a value, in whichever format it arrived; numbers; and bins."""

import math
import re
import unicodedata
from datetime import date, time
from decimal import Decimal
from enum import Enum
from itertools import pairwise
from typing import Any
from uuid import UUID

lazy import numpy as np

from streamnb import limits
from streamnb.errors import AmbiguousValueError, InvalidEventError

UNKNOWN = ""
MAX_EXACT_FLOAT = 2**53

# What databases, spreadsheets and programs write for a missing value, in lower case. NA is Namibia.
NULL_MARKERS = frozenset(
    (
        *(
            "null",
            "(null)",
            "<null>",
            "[null]",
            "\\n",
            "<nil>",
            "undefined",
            "(not set)",
            "(blank)",
        ),
        *("n/a", "#n/a", "<na>", "#null!", "#value!", "#ref!", "#name?", "#div/0!", "#num!"),
        "__debezium_unavailable_value",
    )
)
_CASED_NULL_MARKERS = ("NaN", "nan", "NaT", "None")  # Nan is a province, and "none" an answer
_MISSING_NUMBER_MARKERS = (UNKNOWN, "-", "na", "none")
_INTEGER_WITH_ZERO_FRACTION = re.compile(r"(-?(?:0|[1-9][0-9]*))\.0+")
_CURRENCY_AND_SPACING = re.compile(r"[$£¥\u20a0-\u20cf'\u2019\s]")
_NEGATIVE = re.compile(r"[\u2212\u2013](.+)|\((.+)\)|(.+)[-\u2212]")
_THOUSANDS_COMMAS = re.compile(r"[+-]?[1-9][0-9]{0,2}(,[0-9]{3})+(\.[0-9]*)?")
_DECIMAL_COMMA = re.compile(r"[+-]?([0-9]+|[1-9][0-9]{0,2}(\.[0-9]{3})+),[0-9]+")


def normalize_value(value: Any) -> str:
    """Return trimmed NFC text, in which 3, 3.0 and "3.0" are equal. A null marker is UNKNOWN."""
    if type(value) is str:
        return _normalize_text(value)
    if value is None or type(value).__name__ in ("NAType", "NaTType"):  # pandas' nulls
        return UNKNOWN
    if isinstance(value, Enum):
        return normalize_value(value.value)
    if isinstance(value, float):
        return str(int(value)) if value.is_integer() else _normalize_text(repr(float(value)))
    if isinstance(value, str | int | Decimal | UUID) or type(value).__name__ == "Interval":
        return _normalize_text(str(value))
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, bytes):
        return _normalize_text(value.decode(errors="surrogateescape"))
    if getattr(value, "ndim", None) == 0:  # a NumPy scalar
        return normalize_value(value.item())
    if isinstance(value, InvalidEventError):  # the placeholder for a malformed part of an event
        raise InvalidEventError(value.reason)
    raise InvalidEventError("is a list or an object, not a single value", value)


def normalize_event_value(value: Any) -> str:
    """Like `normalize_value`, but reject a float that several 64-bit ids round to."""
    if isinstance(value, float) and MAX_EXACT_FLOAT < abs(value) < 2**64:
        raise InvalidEventError("has lost digits as a float; read that column as text or integers")
    return normalize_value(value)


def _normalize_text(text: str) -> str:
    text = text.strip()
    if len(text) > limits.MAX_VALUE_CHARACTERS:
        raise InvalidEventError(f"is longer than {limits.MAX_VALUE_CHARACTERS:,} characters")
    if not text.isascii():
        try:
            text.encode()
        except UnicodeError:
            raise InvalidEventError("is not valid UTF-8") from None
        return unicodedata.normalize("NFC", text)
    if text.endswith("0") and (integer := _INTEGER_WITH_ZERO_FRACTION.fullmatch(text)):
        return integer[1]
    if (lower_text := text.lower()) in ("true", "false"):
        return lower_text
    return UNKNOWN if lower_text in NULL_MARKERS or text in _CASED_NULL_MARKERS else text


def parse_number(value: Any, decimal_mark: str | None = None) -> float:
    """Return a number, or NaN if unknown. Only text is subject to `decimal_mark`.

    Text may contain a currency symbol and thousands separators, and (1) and 1- are negative.
    """
    if isinstance(value, str) and decimal_mark == ",":
        value = value.replace(".", "").replace(",", ".")
    try:
        return float(value)
    except TypeError, ValueError, OverflowError:
        text = _CURRENCY_AND_SPACING.sub("", unicodedata.normalize("NFKC", normalize_value(value)))
    if text.lower() in _MISSING_NUMBER_MARKERS:
        return math.nan
    if negative := _NEGATIVE.fullmatch(text):
        text = "-" + "".join(negative.groups(""))
    is_grouped, is_decimal = _THOUSANDS_COMMAS.fullmatch(text), _DECIMAL_COMMA.fullmatch(text)
    if is_grouped and is_decimal and decimal_mark is None:
        reason = 'has a comma that could mark thousands or decimals; set decimal_mark = "." or ","'
        raise AmbiguousValueError(reason, value)
    if is_grouped:
        text = text.replace(",", "")
    elif is_decimal:
        text = text.replace(".", "").replace(",", ".")
    try:
        return float(text)
    except ValueError:
        raise InvalidEventError("is not a number", value) from None


class Bins:
    """The intervals around `edges`, closed on the left. The last label, for NaN, is UNKNOWN."""

    def __init__(self, edges: tuple[float, ...]) -> None:
        texts = list(map(normalize_value, edges))
        inner_labels = [f"[{low}, {high})" for low, high in pairwise(texts)]
        self.labels = [f"< {texts[0]}", *inner_labels, f">= {texts[-1]}", UNKNOWN]
        self._edges = np.array([*edges, math.nan])  # NumPy sorts NaN after infinity

    def find_indexes(self, numbers: Any) -> Any:
        """Return the index in `labels` of one number, or of each number of an array."""
        return self._edges.searchsorted(numbers, "right")
