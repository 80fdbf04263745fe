"""Encodes traits and categories as codes, by the same rules for training and for queries."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from streamnb._jit.arrays import Array
from streamnb.errors import InvalidEventError, QueryError
from streamnb.features.columns import Column, RowErrors
from streamnb.features.lookups import Lookup, split_lookups
from streamnb.features.schema import FeatureSchema, create_unknown_trait_error
from streamnb.features.value_cache import INVALID_CODE
from streamnb.features.vocabulary import UNKNOWN_CODE
from streamnb.normalization.timestamps import QUARTER_HOUR_SECONDS, get_calendar_traits
from streamnb.normalization.values import (
    UNKNOWN,
    Bins,
    normalize_event_value,
    normalize_value,
    parse_number,
)

UNSEEN_CODE = -2


class FeatureEncoder:
    """The `encode_event_*` methods encode events, and require a VocabularyTransaction.

    The `encode_query*` methods modify nothing. Their result is UNKNOWN_CODE for a missing value and
    UNSEEN_CODE for a new one. They also accept a bin label for a binned trait.
    """

    def __init__(
        self, schema: FeatureSchema, lookups: Sequence[Lookup] = (), decimal_mark: str | None = None
    ) -> None:
        settings = schema.settings
        self.schema, self._decimal_mark, self._zone = schema, decimal_mark, settings.zone
        self._bins = {trait: Bins(edges) for trait, edges in settings.bins.items()}
        self._catalogue, self._lookups = split_lookups(lookups, settings.target)
        self._lookup_keys = [lookup.key for lookup in self._lookups]
        self._known_codes = {
            trait: (column, schema.vocabularies[column].codes)
            for trait, column in schema.trait_columns.items()
            if trait not in self._bins
        }
        self._has_derived_traits = bool(self._lookups or settings.time_traits)
        # For a lookup whose key an earlier lookup fills: the row for each code that can be filled.
        self._chained_rows = {
            lookup: np.array([*map(lookup.find_row, schema.get_vocabulary(lookup.key).texts), 0])
            for index, lookup in enumerate(self._lookups)
            if lookup.key in schema.trait_columns
            and any(lookup.key in earlier.names for earlier in self._lookups[:index])
        }

    @property
    def input_names(self) -> list[str]:
        """The names that a query may contain: the traits, and the keys of trait lookups."""
        return list(dict.fromkeys([*self.schema.traits, *self._lookup_keys]))

    def _fill_from_lookups(self, codes: Any, find_rows: Callable[[Lookup], Any]) -> None:
        """Replace unknown traits in `codes`, which has one code or one array for each trait."""
        columns = self.schema.trait_columns
        for lookup in self._lookups:
            rows = find_rows(lookup)
            if (chained_rows := self._chained_rows.get(lookup)) is not None:
                rows = np.maximum(rows, chained_rows.take(codes[columns[lookup.key]], mode="clip"))
            listed = lookup.codes[:, rows]
            for index, code in enumerate(listed.tolist() if listed.ndim == 1 else listed):
                if (column := columns.get(lookup.names[index])) is not None:
                    codes[column] += (codes[column] == UNKNOWN_CODE) * code

    def encode_event_column(self, name: str, column: Column, errors: RowErrors) -> Array:
        """Return the code of each row. An invalid row is unknown, and is recorded in `errors`."""
        if bins := self._bins.get(name):
            numbers = column.parse_numbers(name, self._decimal_mark, errors)
            indexes: Array = bins.find_indexes(numbers)
            used = np.flatnonzero(np.bincount(indexes))
            codes: Array = np.zeros(len(bins.labels), np.int32)
            codes[used] = self._stage_texts(name, [bins.labels[index] for index in used.tolist()])
            return codes.take(indexes)
        codes = self.schema.get_vocabulary(name).stage_packed(column.values)
        if len(codes) and codes.min() == INVALID_CODE:
            invalid = np.flatnonzero(codes == INVALID_CODE)
            column.parse_values(name, invalid, _raise_value_error, errors)
            codes[invalid] = UNKNOWN_CODE
        return column.expand_to_rows(codes)

    def _stage_texts(self, name: str, texts: list[str]) -> Array:
        return self.schema.get_vocabulary(name).stage_values(texts)

    def encode_event_traits(
        self, columns: Mapping[str, Column], times: Array, errors: RowErrors
    ) -> Array:
        """Return a row of trait codes for each of `times`. `columns` include the lookup keys."""
        inputs = {
            name: self.encode_event_column(name, column, errors) for name, column in columns.items()
        }
        if time_traits := self.schema.settings.time_traits:
            quarters, indexes = np.unique(
                np.nan_to_num(times // QUARTER_HOUR_SECONDS, nan=-1), return_inverse=True
            )
            calendars = [
                get_calendar_traits(quarter, self._zone) if quarter >= 0 else {}
                for quarter in quarters.tolist()
            ]
            for trait in time_traits:
                texts = [calendar.get(trait, UNKNOWN) for calendar in calendars]
                inputs[trait] = self._stage_texts(trait, texts)[indexes]
        codes = np.zeros((len(times), len(self.schema.traits)), np.int32)
        for name in inputs.keys() & self.schema.trait_columns.keys():
            codes[:, self.schema.trait_columns[name]] = inputs[name]
        self._fill_from_lookups(
            codes.T, lambda lookup: lookup.rows_by_code.map_codes(inputs[lookup.key])
        )
        return codes

    def find_categories(self, product_codes: Array) -> Array:
        """Return the category of each staged product. Without a catalogue, they are the same."""
        return self._catalogue.find_categories(product_codes) if self._catalogue else product_codes

    def encode_query_category(self, field: str, item: Any) -> int:
        """Return the category code of a product id or a category, or UNKNOWN_CODE."""
        codes = self.schema.categories.codes
        text = (
            item if type(item) is str and item in codes else self.normalize_query_value(field, item)
        )
        code = self._catalogue.find_category(text) if self._catalogue else UNKNOWN_CODE
        return code or codes.get(text, UNKNOWN_CODE)

    def encode_query(
        self, traits: Mapping[str, Any], as_of: float | None, ignored: list[str] | None = None
    ) -> list[int]:
        """Return a code for each trait of the schema.

        Omitted time traits come from `as_of`, or from the current time if that is None. A name
        that is not an input is appended to `ignored`, or raises QueryError if that is None.
        """
        columns = self.schema.trait_columns
        codes, known_codes = [UNKNOWN_CODE] * len(columns), self._known_codes
        for name, value in traits.items():
            try:  # a value that equals a canonical form needs no normalization
                column, codes_by_text = known_codes[name]
                codes[column] = UNKNOWN_CODE if value is None else codes_by_text[value]
            except KeyError, TypeError:
                if name in columns:
                    codes[columns[name]] = self._encode_query_value(name, value)
                elif name not in self._lookup_keys:
                    if ignored is None:
                        raise create_unknown_trait_error(name, self.schema.traits) from None
                    ignored.append(name)
        if self._has_derived_traits:
            self._derive_query_traits(codes, traits, as_of, self._find_query_row)
        return codes

    def encode_query_columns(
        self, columns: Mapping[str, Column], row_count: int, as_of: float | None
    ) -> Array:
        """Return the result of `encode_query` for each row. `columns` are by input name."""

        def map_column(column: Column, function: Callable[[Any], int]) -> Array:
            results = list(map(function, column.values.unpack()))
            return column.expand_to_rows(np.array(results, np.int32))

        def find_rows(lookup: Lookup, keys: Column | None) -> Any:
            if keys is None:
                return 0
            return map_column(keys, partial(self._find_query_row, lookup))

        codes = np.zeros((row_count, len(self.schema.traits)), np.int32)
        for trait in columns.keys() & self.schema.trait_columns.keys():
            encode = partial(self._encode_query_value, trait)
            codes[:, self.schema.trait_columns[trait]] = map_column(columns[trait], encode)
        self._derive_query_traits(codes.T, columns, as_of, find_rows)
        return codes

    def _derive_query_traits(
        self,
        codes: Any,
        inputs: Mapping[str, Any],
        as_of: float | None,
        find_rows: Callable[[Lookup, Any], Any],
    ) -> None:
        if self._lookups:
            self._fill_from_lookups(codes, lambda lookup: find_rows(lookup, inputs.get(lookup.key)))
        for trait in self.schema.settings.time_traits:
            if trait not in inputs:
                as_of = time.time() if as_of is None else as_of
                calendar = get_calendar_traits(as_of // QUARTER_HOUR_SECONDS, self._zone)
                column, codes_by_text = self._known_codes[trait]
                codes[column] = codes_by_text.get(calendar[trait], UNSEEN_CODE)

    def _find_query_row(self, lookup: Lookup, key: Any) -> int:
        return lookup.find_row(self.normalize_query_value(lookup.key, key))

    def _encode_query_value(self, trait: str, value: Any) -> int:
        text = self.normalize_query_value(trait, value)
        return self.schema.get_vocabulary(trait).codes.get(text, UNSEEN_CODE)

    def normalize_query_value(self, name: str, value: Any) -> str:
        """Return the canonical form or bin label of `value`. Raises QueryError for field `name`."""
        try:
            text, bins = normalize_value(value), self._bins.get(name)
            if bins is None or text in bins.labels:
                return text
            return bins.labels[int(bins.find_indexes(parse_number(value, self._decimal_mark)))]
        except InvalidEventError as error:
            raise QueryError(name, f"the value {error}") from None


def _raise_value_error(value: Any) -> None:
    normalize_event_value(value)
    raise InvalidEventError("is too long")  # before its whitespace is trimmed
