"""Parses the lines of a chunk's orders: their categories, weights and products."""

import zlib
from typing import NamedTuple

import numpy as np

from streamnb import limits
from streamnb._jit.arrays import Array, compute_bounds
from streamnb.errors import AmbiguousValueError, InvalidEventError
from streamnb.features.columns import Column, RowErrors, reject_rows
from streamnb.features.encoder import FeatureEncoder
from streamnb.features.order_changes import NO_PRODUCT
from streamnb.features.vocabulary import UNKNOWN_CODE, CodeMap
from streamnb.parsing.extraction_plan import ExtractionPlan, OrderSelectors
from streamnb.parsing.id_hashes import is_null_marker
from streamnb.parsing.selectors import Fields
from streamnb.settings import OutcomeEventSettings

PRODUCT_VARIABLE = "the line's product"
_MAX_AMOUNT = 1e15  # sums of quantities stay finite


class ParsedLines(NamedTuple):
    """With a ledger, a line whose product has an id and no category is kept, as UNKNOWN_CODE."""

    bounds: Array
    categories: Array
    weights: Array
    products: Array  # these two are empty without a ledger
    quantities: Array
    # For each order:
    listed_counts: Array
    usable_counts: Array
    capped_counts: Array
    has_product: Array
    unknown_products: Array  # the code of a product that the catalogue lacks, or UNKNOWN_CODE


class LineParser:
    """Use it inside a VocabularyTransaction."""

    def __init__(self, plan: ExtractionPlan, encoder: FeatureEncoder) -> None:
        self._plan, self._events, self._encoder = plan, plan.events, encoder
        self._product_hashes = CodeMap(
            encoder.schema.get_vocabulary(
                plan.product_name if plan.has_catalogue else PRODUCT_VARIABLE
            ),
            _hash_product,
        )
        # In an experiment report, a product that the catalogue lacks is still a sale.
        self._unlisted_category = UNKNOWN_CODE
        if plan.has_catalogue and isinstance(plan.events, OutcomeEventSettings):
            (self._unlisted_category,) = encoder.schema.categories.add_values([" unlisted"])

    def parse(
        self, part: OrderSelectors, fields: Fields, signs: Array, errors: RowErrors
    ) -> ParsedLines:
        events, encoder, line_errors = self._events, self._encoder, dict[int, InvalidEventError]()
        sizes, lines, weights = np.ones(len(fields), np.int64), fields, signs
        if part.lines:
            sizes, lines = fields.get_lines(part.lines)
            weights = np.repeat(signs, sizes)
        bounds, column = compute_bounds(sizes), lines.get_column(part.product)
        codes = encoder.encode_event_column(self._plan.product_name, column, line_errors)
        categories, quantities = encoder.find_categories(codes), weights
        if self._unlisted_category:
            is_unlisted = (categories == UNKNOWN_CODE) & (codes != UNKNOWN_CODE)
            categories[is_unlisted] = self._unlisted_category
        capped_counts = unknown_products = np.zeros(len(sizes), np.int64)
        if part.weight:
            column = lines.get_column(part.weight)
            amounts = column.parse_numbers(str(events.weight), events.decimal_mark, line_errors)
            amounts = np.nan_to_num(amounts, nan=1.0).clip(-_MAX_AMOUNT, _MAX_AMOUNT)
            amounts = np.where(weights < 0, np.abs(amounts), amounts)
            quantities = weights * amounts
            weights = weights * amounts.clip(-events.max_weight, events.max_weight)
            if (is_capped := (weights != quantities) & (categories != UNKNOWN_CODE)).any():
                capped_counts = _count_by_order(is_capped, bounds)
        elif part.quantity:
            units = self._parse_units(lines.get_column(part.quantity), line_errors)
            weights = np.where(units < 0, -np.abs(weights), weights)
            quantities = weights * np.abs(units).clip(1, _MAX_AMOUNT)
            if isinstance(events, OutcomeEventSettings):  # a refund of any unit lowers the revenue
                weights = quantities
        removed_counts, removed_units = np.zeros(len(sizes), np.int64), None
        if part.remaining:
            column = lines.get_column(part.remaining)
            amounts = column.parse_numbers(str(events.remaining), events.decimal_mark, line_errors)
            is_removed = (amounts == 0) & (weights > 0)
            if (
                events.refund_lines
                and (is_reduced := (amounts >= 0) & (amounts < quantities)).any()
            ):
                removed_units = np.where(is_reduced, quantities - amounts, 0)
                quantities = quantities - removed_units
                weights = np.where(is_reduced, np.minimum(weights, quantities), weights)
            weights, removed_counts = weights * ~is_removed, _count_by_order(is_removed, bounds)
        for line, error in sorted(line_errors.items()):
            errors.setdefault(int(np.searchsorted(bounds, line, "right")) - 1, error)
        max_lines = limits.MAX_ORDER_LINES
        reject_rows(errors, sizes > max_lines, f"the order has more than {max_lines:,} lines")

        products = self._hash_products(part, lines, codes)
        if not events.ledger_key:
            quantities = quantities[:0]
        usable_counts, has_product, all_lines = sizes, sizes > 0, (bounds, categories, products)
        if not (is_kept := (categories != UNKNOWN_CODE) & (weights != 0)).all():
            usable_counts = _count_by_order(is_kept, bounds)
            has_product = _count_by_order(codes != UNKNOWN_CODE, bounds) > 0
            unknown_products = np.zeros(len(sizes), np.int64)
            unknown_lines = np.flatnonzero((codes != UNKNOWN_CODE) & (categories == UNKNOWN_CODE))
            unknown_products[np.searchsorted(bounds, unknown_lines, "right") - 1] = codes[
                unknown_lines
            ]
            if events.ledger_key:
                is_kept |= (products != NO_PRODUCT) & (weights != 0)
                products, quantities = products[is_kept], quantities[is_kept]
            bounds = compute_bounds(is_kept)[bounds]
            categories, weights = categories[is_kept], weights[is_kept]
        counts = sizes - removed_counts, usable_counts, capped_counts, has_product, unknown_products
        parsed = ParsedLines(bounds, categories, weights, products, quantities, *counts)
        if removed_units is None or not events.ledger_key:
            return parsed
        return _insert_removed_units(parsed, removed_units, *all_lines)

    def _parse_units(self, column: Column, errors: RowErrors) -> Array:
        """An invalid quantity is 1, since the line counts without it. An ambiguous one is not."""
        events, all_errors = self._events, dict[int, InvalidEventError]()
        units = column.parse_numbers(str(events.quantity), events.decimal_mark, all_errors)
        errors |= {row: e for row, e in all_errors.items() if isinstance(e, AmbiguousValueError)}
        return np.nan_to_num(units, nan=1.0)

    def _hash_products(self, part: OrderSelectors, lines: Fields, codes: Array) -> Array:
        if not self._events.ledger_key:
            return np.empty(0, np.int32)
        if part.product_id:  # an invalid one is unknown, since the line counts without it
            column = lines.get_column(part.product_id)
            codes = self._encoder.encode_event_column(PRODUCT_VARIABLE, column, {})
        elif not self._plan.has_catalogue:
            return np.full(len(codes), NO_PRODUCT, np.int32)
        return self._product_hashes.map_codes(codes)


def _insert_removed_units(
    lines: ParsedLines, units: Array, bounds: Array, categories: Array, products: Array
) -> ParsedLines:
    """Start each order with weightless lines of its removed `units`, which its refunds then match.

    Otherwise, a refund that the order already reflects would reduce another line of its product.
    """
    indexes = np.flatnonzero(units)
    starts = lines.bounds[bounds.searchsorted(indexes, "right") - 1]
    return lines._replace(
        bounds=lines.bounds + compute_bounds(units > 0)[bounds],
        categories=np.insert(lines.categories, starts, categories[indexes]),
        weights=np.insert(lines.weights, starts, 0),
        products=np.insert(lines.products, starts, products[indexes]),
        quantities=np.insert(lines.quantities, starts, units[indexes]),
    )


def _hash_product(text: str) -> int:
    return NO_PRODUCT if is_null_marker(text) else zlib.crc32(text.encode()) >> 1 | 1


def _count_by_order(mask: Array, bounds: Array) -> Array:
    return np.diff(compute_bounds(mask)[bounds])
