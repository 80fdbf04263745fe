"""Resolves the options that name categories or traits."""

from collections.abc import Sequence

import numpy as np

from streamnb._jit.arrays import Array
from streamnb._jit.hash_index import ABSENT
from streamnb.errors import QueryError
from streamnb.features.encoder import FeatureEncoder
from streamnb.features.schema import create_unknown_trait_error
from streamnb.scoring.query import Options, Value
from streamnb.scoring.ranker import Selection
from streamnb.state.aggregated_counts import CUMULATIVE, AggregatedCounts


def create_selection(
    counts: AggregatedCounts, encoder: FeatureEncoder, options: Options
) -> Selection:
    """Raises QueryError if `exclude_bought` is not a trait, or a category name is invalid."""
    schema, trait = counts.schema, options.exclude_bought
    if trait is not None and trait not in schema.trait_columns:
        message = create_unknown_trait_error(trait, schema.traits).message
        raise QueryError("exclude_bought", message, is_model_specific=True)
    is_allowed = np.empty(len(counts.category_codes) + 1, bool)  # the last element is for ABSENT
    is_allowed.fill(options.among is None)
    if options.among:
        is_allowed[list(find_categories(counts, encoder, "among", options.among).values())] = True
    if options.exclude:
        excluded = find_categories(counts, encoder, "exclude", options.exclude)
        is_allowed[list(excluded.values())] = False
    if by_lift := options.rank_by == "lift":
        is_allowed[:-1] &= counts.prior[CUMULATIVE] >= options.min_support
    column = ABSENT if trait is None else schema.trait_columns[trait]
    return Selection(int(options.top), is_allowed[:-1], by_lift, column, counts.struct)


def find_categories(
    counts: AggregatedCounts, encoder: FeatureEncoder, field: str, names: Sequence[Value]
) -> dict[str, int]:
    """Return the category index, or ABSENT, by canonical name. `field` is for errors.

    A name that is no category may be a product id.
    """
    codes = counts.schema.categories.codes
    texts = [
        str(name) if name in codes else encoder.normalize_query_value(field, name) for name in names
    ]
    category_codes = [
        codes.get(text) or encoder.encode_query_category(field, text) for text in texts
    ]
    indexes = counts.get_category_indexes(np.array(category_codes, np.int64))
    return dict(zip(texts, indexes.tolist(), strict=True))


def find_cart(
    counts: AggregatedCounts, encoder: FeatureEncoder, cart: Sequence[Value], field: str = "cart"
) -> Array:
    """Return the distinct category indexes of the known items, in ascending order."""
    indexes = counts.category_indexes
    codes = [encoder.encode_query_category(field, item) for item in cart]
    known = {indexes.item(code) for code in codes if code < len(indexes)} - {ABSENT}
    return np.array(sorted(known), np.int64)
