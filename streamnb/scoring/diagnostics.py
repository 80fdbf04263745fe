"""Reports the values and categories of a query that the model has no counts for."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from streamnb._jit.hash_index import ABSENT
from streamnb.features.encoder import FeatureEncoder
from streamnb.scoring.query import Answer, Options
from streamnb.scoring.selection import find_cart, find_categories
from streamnb.state.aggregated_counts import AggregatedCounts


def report_unseen_value(
    answer: Answer,
    counts: AggregatedCounts,
    encoder: FeatureEncoder,
    traits: Mapping[str, Any],
    column: int,
) -> None:
    trait, vocabulary = counts.schema.traits[column], counts.schema.vocabularies[column]
    answer.unseen.append(trait)
    text = encoder.normalize_query_value(trait, traits.get(trait))
    if variant := vocabulary.find_case_variant(text):
        keys = counts.schema.keys.encode(column, np.array([[vocabulary.codes[variant]]]))
        if counts.sum_rows(keys, np.empty(0, np.int64))[0].any():
            answer.notes.append(f"{trait}={text} is unseen, but {variant} is known. Case matters.")


def report_unknown_categories(
    answer: Answer, counts: AggregatedCounts, encoder: FeatureEncoder, options: Options
) -> None:
    unknown_items = [
        item for item in options.cart or () if not len(find_cart(counts, encoder, [item]))
    ]
    for field, names in (
        ("among", options.among),
        ("exclude", options.exclude),
        ("cart", unknown_items),
    ):
        indexes = find_categories(counts, encoder, field, names) if names else {}
        for name in (name for name, index in indexes.items() if index == ABSENT):
            if field == "among" or (field == "cart" and name not in (options.among or ())):
                answer.unknown_categories.append(name)
            if variant := counts.schema.categories.find_case_variant(name):
                answer.notes.append(f"{name} was never bought, but {variant} was. Case matters.")
