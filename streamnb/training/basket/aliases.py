"""Measures how often an order has several names that aliases merge into one category."""

import numpy as np

from streamnb.features.order_batch import OrderBatch
from streamnb.features.schema import FeatureSchema


def measure_alias_scales(schema: FeatureSchema, presences: OrderBatch) -> dict[str, float]:
    """Return the distinct orders per counted one, for each category where that is below 1."""
    if not schema.aliases:
        return {}
    canonical = np.arange(code_count := len(schema.categories.texts))
    canonical[: len(schema.canonical_categories)] = schema.canonical_categories
    codes = canonical[presences.categories]
    cells = np.unique(np.repeat(np.arange(len(presences)), presences.sizes) * code_count + codes)
    counted, distinct = (np.bincount(each % code_count) for each in (codes, cells))
    merged = np.flatnonzero(distinct < counted)
    scales = (distinct[merged] / counted[merged]).tolist()
    return dict(sorted(zip(schema.categories.decode(merged), scales, strict=True)))
