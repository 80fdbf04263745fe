"""Reads quantities and amounts: their decimal mark, the sign of a return, and the revenue."""

import math
import re
from collections import Counter

from streamnb.errors import ConfigError
from streamnb_kafka.autoconfig.profile import FieldProfile, Fields

_AMOUNT_CONCEPTS = "total price order product line payment unknown"
_QUANTITY_CONCEPTS = "quantity order product line total unknown"
_MIN_CHECKED_TOTALS = 5
# A mark is decimal unless exactly three digits follow it, and is not if it repeats.
_DECIMAL_EVIDENCE = {
    ".": re.compile(r"[^.]*\d\.(\d{1,2}|\d{4,})\D*|.*,\d{3}[.,]\d{3}\D*"),
    ",": re.compile(r"[^,]*\d,(\d{1,2}|\d{4,})\D*|.*\.\d{3}[.,]\d{3}\D*"),
}


def _is_quantity(field: FieldProfile) -> bool:
    return field.has_any("quantity") and field.has_only(_QUANTITY_CONCEPTS) and bool(field.numbers)


def _is_amount(field: FieldProfile) -> bool:
    is_named = field.has_any("total price") or field.concepts == {"order"}  # such as "Sales"
    return is_named and field.has_only(_AMOUNT_CONCEPTS) and bool(field.numbers)


def list_negative_rows(field: FieldProfile) -> set[int]:
    return {row for row, value in enumerate(field.values) if field.numbers.get(value, 0) < 0}


def find_signed_field(fields: Fields) -> FieldProfile | None:
    """Return the quantity or the amount whose negative values are returns."""
    signed_fields = [
        field
        for field in fields
        if _is_quantity(field) or (_is_amount(field) and not field.has_any("unknown"))
        if 0 < len(list_negative_rows(field)) <= field.present_count / 2
    ]
    return max(signed_fields, key=_is_quantity, default=None)


def infer_decimal_mark(fields: Fields) -> str | None:
    """Return the mark that nearly all unambiguous numbers have, or None."""
    votes = Counter[str]()
    for field in fields:
        if not field.has_any("id date clock personal") and field.numbers:
            for mark, pattern in _DECIMAL_EVIDENCE.items():
                votes[mark] += sum(1 for value in field.numbers if pattern.fullmatch(value))
    return next((mark for mark in votes if votes[mark] > 0.9 * votes.total()), None)


def choose_decimal_mark(fields: Fields, mark: str | None) -> str | None:
    """Return the setting that reading `fields` needs, given the sample's `mark`.

    Raises ConfigError if they need one and `mark` is None.
    """
    for field in fields:
        for value in field.numbers:
            if mark is None and "," in value:
                raise ConfigError(
                    f"The comma in {field.selector!r}, as in {value!r}, could mark thousands or"
                    " decimals. Pass --decimal-mark . or --decimal-mark ,"
                )
            if "," in value or (mark == "," and "." in value):
                return mark
    return None


def find_line_revenue(fields: Fields, decimal_mark: str | None) -> FieldProfile | None:
    """Return the only total that is the product of a line's quantity and its price."""
    quantities = [_list_numbers(field, decimal_mark) for field in filter(_is_quantity, fields)]
    amounts = {field: _list_numbers(field, decimal_mark) for field in filter(_is_amount, fields)}
    totals = {
        total
        for quantity in quantities
        for price in amounts
        for total in amounts
        if price.has_any("price") and _is_product(amounts[total], quantity, amounts[price])
    }
    return totals.pop() if len(totals) == 1 else None


def find_order_revenue(fields: Fields) -> FieldProfile | None:
    """Return the total of an order that has a list of lines, if it has only one."""
    totals = [
        field
        for field in filter(_is_amount, fields)
        if field.has_any("total") and field.has_only("total order price") and field.coverage > 0.9
    ]
    return totals[0] if len(totals) == 1 else None


def _list_numbers(field: FieldProfile, decimal_mark: str | None) -> list[float]:
    numbers = field.parse_numbers(decimal_mark)
    return [numbers.get(value, math.nan) for value in field.values]


def _is_product(totals: list[float], quantities: list[float], prices: list[float]) -> bool:
    matches = [
        math.isclose(total, quantity * price, abs_tol=0.011)
        for total, quantity, price in zip(totals, quantities, prices, strict=True)
        if quantity > 1 and price > 0
    ]
    return len(matches) >= _MIN_CHECKED_TOTALS and sum(matches) > 0.95 * len(matches)
