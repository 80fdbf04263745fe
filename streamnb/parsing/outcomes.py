"""Parses the fields of an order that only experiment reports read."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from streamnb._jit.arrays import Array
from streamnb.errors import InvalidEventError
from streamnb.parsing.extraction_plan import OrderSelectors
from streamnb.parsing.id_hashes import normalize_identifier
from streamnb.parsing.selectors import Fields, FieldSelector
from streamnb.settings import EventSettings

# `amount` is NaN if it is missing or invalid. `is_sale` is false for an event such as a page view.
OUTCOME = np.dtype([("visitor", "i8"), ("amount", "f8"), ("is_line_amount", "?"), ("is_sale", "?")])
_MAX_AMOUNT = 1e15  # squares of sums stay finite


def parse_outcomes(
    part: OrderSelectors, fields: Fields, events: EventSettings, signs: Array, type_weights: Array
) -> Array:
    """Return an OUTCOME for each row, whose `signs` are among `type_weights`.

    An invalid value never rejects a row, since learning does not read it.
    """

    def parse_amounts(source: Fields, selector: FieldSelector) -> Array:
        amounts = source.get_column(selector).parse_numbers("revenue", events.decimal_mark, {})
        return np.where(np.abs(amounts) < _MAX_AMOUNT, amounts, math.nan)

    outcomes, column = np.zeros(len(fields), OUTCOME), fields.get_column(part.visitor or ())
    texts = [
        None if value is None else _normalize_visitor(value) for value in column.values.unpack()
    ]
    outcomes["visitor"] = column.expand_to_rows(hash_identifiers(texts))
    purchase_weight, refund_weight = type_weights.max(), max(-type_weights.min(), 1)
    outcomes["is_sale"] = (signs >= purchase_weight) | (
        -signs >= min(purchase_weight, refund_weight)
    )
    outcomes["amount"], outcomes["is_line_amount"] = math.nan, bool(part.line_revenue)
    if part.line_revenue and part.lines:
        sizes, lines = fields.get_lines(part.lines)
        amounts = parse_amounts(lines, part.line_revenue)
        if part.remaining:
            is_purchase = np.repeat(signs > 0, sizes)
            amounts[is_purchase & (parse_amounts(lines, part.remaining) == 0)] = 0
        rows = np.repeat(np.arange(len(sizes)), sizes)
        outcomes["amount"] = sum_known_amounts(rows, amounts, len(sizes))
    elif selector := part.line_revenue or part.revenue:
        outcomes["amount"] = parse_amounts(fields, selector)
    return outcomes


def sum_known_amounts(groups: Array, amounts: Array, group_count: int) -> Array:
    """Return the sum of each group's amounts, or NaN if none of them is known."""
    is_known = ~np.isnan(amounts)
    sums = np.bincount(groups[is_known], amounts[is_known], group_count)
    return np.where(np.bincount(groups[is_known], minlength=group_count), sums, math.nan)


def hash_identifiers(texts: Iterable[str | None]) -> Array:
    """Return a hash of each canonical id, valid within this process. That of None is NO_ID."""
    hashes: Array = np.fromiter(map(hash, texts), np.int64) ^ hash(None)
    return hashes


def _normalize_visitor(value: Any) -> str | None:
    try:
        return normalize_identifier(value)
    except InvalidEventError:
        return None
