"""The blend's terms for each factor."""

from typing import ClassVar

import numpy as np

from streamnb._jit.arrays import Array
from streamnb._jit.decorators import jit_with_gil
from streamnb._jit.structs import KernelStruct
from streamnb.features.keys import PRIOR_KEY, get_key_factor, pack_key
from streamnb.features.schema import FeatureSchema
from streamnb.features.vocabulary import UNKNOWN_CODE
from streamnb.scoring.terms import (
    SharedTermProvider,
    ValueBatch,
    ValueTermProvider,
    compute_shrinkage_weights,
    fill_log_ratios,
)
from streamnb.state.aggregated_counts import (
    CUMULATIVE,
    DECAYED,
    AggregatedCounts,
    add_row,
    read_row,
)

KNOWN_SHRINKAGE = 2.0  # in lines per category


class CountTerms(ValueTermProvider):
    """A value's counts, against the lines in which the factor's first trait is known."""

    default_weights: ClassVar = {"cumulative": 1.0, "decayed": 0.0}

    def __init__(self, schema: FeatureSchema) -> None:
        super().__init__(schema)
        first_traits = schema.get_columns(traits[0] for traits in schema.factors)
        self._unknown_keys = pack_key(np.array(first_traits, np.int64), UNKNOWN_CODE)

    def is_useful(self, name: str, magnitude: float) -> bool:
        # Later values may need "cumulative". With a half_life, "decayed" duplicates it.
        return name == "cumulative" or (magnitude > 0 and self.schema.settings.half_life is None)

    def fill_rows(self, counts: AggregatedCounts, values: ValueBatch, rows: Array) -> None:
        batch = values.keys, values.counts, values.pseudo_counts
        _fill_count_rows(counts.struct, counts.prior, self._unknown_keys, *batch, rows)


class KnownTraitTerms(SharedTermProvider):
    """The lines in which a trait is known, against all lines. A joint factor's row is zero."""

    default_weights: ClassVar = {"known": 1.0}

    def is_useful(self, name: str, magnitude: float) -> bool:
        return magnitude > 1e-4

    def fill_rows(self, counts: AggregatedCounts, rows: Array) -> None:
        _fill_known_rows(counts.struct, counts.prior, len(self.schema.traits), rows)


@jit_with_gil
def _fill_count_rows(
    table_sum: KernelStruct,
    prior: Array,
    unknown_keys: Array,
    keys: Array,
    counts: Array,
    shrinkage: Array,
    rows: Array,
) -> None:
    shrinkage_weights, population = compute_shrinkage_weights(prior), np.empty_like(prior)
    for value in range(len(keys)):
        factor = get_key_factor(keys[value])
        if value == 0 or factor != get_key_factor(keys[value - 1]):
            read_row(table_sum, PRIOR_KEY, unknown_keys[factor], population)
        for kind in (CUMULATIVE, DECAYED):
            observed, row = counts[value, kind], rows[value, kind]
            fill_log_ratios(
                observed, population[kind], shrinkage[factor, kind], shrinkage_weights, row
            )


@jit_with_gil
def _fill_known_rows(table_sum: KernelStruct, prior: Array, trait_count: int, rows: Array) -> None:
    shrinkage_weights, counts = compute_shrinkage_weights(prior), np.zeros_like(prior)
    for trait in range(trait_count):
        add_row(table_sum, pack_key(trait, UNKNOWN_CODE), 1.0, counts)
        if counts.any():  # otherwise the trait is always known, and the prior need not be read
            read_row(table_sum, PRIOR_KEY, pack_key(trait, UNKNOWN_CODE), counts)
            known_lines, all_lines = counts[CUMULATIVE], prior[CUMULATIVE]
            if known_lines.sum() != all_lines.sum():
                fill_log_ratios(
                    known_lines, all_lines, KNOWN_SHRINKAGE, shrinkage_weights, rows[trait, 0]
                )
            counts.fill(0.0)
