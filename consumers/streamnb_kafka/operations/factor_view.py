"""The largest rows of a factor, for `streamnb factors` and GET /v1/factors/."""

import heapq
from collections.abc import Sequence
from itertools import chain
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct

from streamnb._jit.arrays import Array
from streamnb.features.keys import PRIOR_FACTOR, select_factor_keys
from streamnb.features.vocabulary import Vocabulary
from streamnb.state.aggregated_counts import CUMULATIVE
from streamnb.state.model import Model

# The model's lock is released after this many rows, so that queries and ingestion continue.
SLICE_ROW_COUNT = 2_048
_NO_COLUMNS = np.empty(0, np.int64)


class FactorOptions(Struct, forbid_unknown_fields=True):
    search: Annotated[
        str, Meta(description="Return only rows with a value that contains this.", max_length=200)
    ] = ""
    rows: Annotated[int, Meta(description="The row count, largest first.", ge=0, le=500)] = 50
    columns: Annotated[
        int, Meta(description="The category count, largest first.", ge=0, le=1_000)
    ] = 50


class FactorRow(Struct):
    values: list[str]
    total: float
    counts: list[float]


class FactorView(Struct):
    traits: list[str]
    categories: list[str]
    shares: Annotated[list[float], Meta(description="Each category's share of all lines.")]
    rows: list[FactorRow]


def build_factor_view(model: Model, traits: Sequence[str], options: FactorOptions) -> FactorView:
    """Return the largest rows and categories of the factor over `traits`, ignoring the target.

    A value equal to `options.search` is first. Rows with equal totals are in value order.
    Raises QueryError if the model has no such factor.
    """
    schema, search = model.schema, options.search.strip()
    factor = schema.find_factor([trait for trait in traits if trait != schema.settings.target])
    names = [] if factor == PRIOR_FACTOR else list(schema.factors[factor])
    vocabularies = list(map(schema.get_vocabulary, names))
    keys, codes = _find_matching_rows(model, factor, vocabularies, search)
    selected = _select_largest_rows(model, keys, codes, vocabularies, search, options.rows)
    with model.read() as view:  # the model may have changed, so read all results from one state
        columns = np.argsort(-view.counts.prior[CUMULATIVE], kind="stable")[: options.columns]
        totals, counts = view.counts.sum_rows(np.array(list(selected), np.int64), columns)
        categories = schema.categories.decode(view.counts.category_codes[columns])
        shares = view.counts.shares[columns].tolist()
    rows = map(FactorRow, selected.values(), totals.tolist(), counts.tolist(), strict=True)
    ordered = sorted(rows, key=lambda row: (row.values != [search], -row.total, row.values))
    return FactorView(names, categories, shares, [row for row in ordered if row.total])


def _find_matching_rows(
    model: Model, factor: int, vocabularies: list[Vocabulary], search: str
) -> tuple[Array, Array]:
    """Return the keys and codes of the rows with no unknown value and one containing `search`."""
    with model.read() as view:  # keys are append-only, so they can be read after the block
        table_keys = [table.keys for table in view.counts.tables]
    factor_keys = [select_factor_keys(keys, factor) for keys in table_keys]
    keys = np.sort(np.concatenate([np.empty(0, np.int64), *factor_keys]))
    keys = keys[np.diff(keys, prepend=-1) != 0]  # np.unique takes 0.7 s for a million keys
    codes = model.schema.keys.decode(factor, keys)
    is_match, folded = np.full(len(keys), not search), search.casefold()
    for column, vocabulary in enumerate(vocabularies if search else ()):
        code_matches = np.array([folded in text.casefold() for text in vocabulary.texts])
        is_match |= code_matches[codes[:, column]]
    is_match &= codes.all(axis=1)
    return keys[is_match], codes[is_match]


def _select_largest_rows(
    model: Model,
    keys: Array,
    codes: Array,
    vocabularies: list[Vocabulary],
    search: str,
    row_count: int,
) -> dict[int, list[str]]:
    """Return the values, by key, of the first `row_count` rows in `build_factor_view`'s order."""
    largest: list[tuple[Any, ...]] = []  # (-total, *values, key)
    exact_code = vocabularies[0].codes.get(search) if len(vocabularies) == 1 else None
    for start in range(0, len(keys) if row_count else 0, SLICE_ROW_COUNT):
        part = slice(start, start + SLICE_ROW_COUNT)
        with model.read() as view:
            totals, _ = view.counts.sum_rows(keys[part], _NO_COLUMNS)
        if exact_code:
            totals[(codes[part, 0] == exact_code) & (totals > 0)] = np.inf
        min_total = -largest[-1][0] if len(largest) == row_count else 0.0
        rows = np.flatnonzero((totals >= min_total) & (totals > 0))
        values = map(Vocabulary.decode, vocabularies, codes[part][rows].T, strict=True)
        candidates = zip((-totals[rows]).tolist(), *values, keys[part][rows].tolist(), strict=True)
        largest = heapq.nsmallest(row_count, chain(largest, candidates))
    return {key: values for _, *values, key in largest}
