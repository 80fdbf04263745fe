"""The `naive` scorer: naive Bayes with additive smoothing."""

import math
from typing import ClassVar

import numpy as np

from streamnb._jit.arrays import Array
from streamnb._jit.decorators import jit_with_gil
from streamnb._jit.hash_index import add_key, create_index
from streamnb._jit.structs import KernelStruct
from streamnb.features.keys import PRIOR_KEY, get_key_code, get_key_factor, pack_key
from streamnb.features.schema import FeatureSchema
from streamnb.features.vocabulary import UNKNOWN_CODE
from streamnb.scoring.blend import Blend
from streamnb.scoring.explain import ExplainedQuery, set_reasons, split_scores
from streamnb.scoring.method import ScoringMethod
from streamnb.scoring.query import Score
from streamnb.scoring.terms import ValueBatch, ValueTermProvider
from streamnb.state.aggregated_counts import CUMULATIVE, AggregatedCounts, read_row
from streamnb.state.count_table import CountTable

DEFAULT_SMOOTHING = 1.0


class LikelihoodTerms(ValueTermProvider):
    """log p(value | category). A trait's pseudo-counts are for the numerator and denominator."""

    default_weights: ClassVar = {"likelihood": 1.0}

    def list_factors(self) -> range:
        return range(len(self.schema.traits))

    def fill_rows(self, counts: AggregatedCounts, values: ValueBatch, rows: Array) -> None:
        _fill_likelihood_rows(counts.struct, values.keys, values.counts, values.pseudo_counts, rows)


class NaiveMethod(ScoringMethod):
    provider_types = (LikelihoodTerms,)

    def __init__(self, schema: FeatureSchema, blend: Blend) -> None:
        super().__init__(schema, blend)
        self._indexed_row_counts: dict[CountTable, int] = {}
        # For each trait: 1, and its number of distinct values.
        self._smoothing_multipliers, self._value_index = (
            np.zeros((len(schema.traits), 2)),
            create_index(),
        )

    def compute_pseudo_counts(self, counts: AggregatedCounts, smoothing: float | None) -> Array:
        # A table only appends rows, so the index outlives read views until a table is removed.
        indexed_row_counts = self._indexed_row_counts
        if not indexed_row_counts or not indexed_row_counts.keys() <= set(counts.tables):
            indexed_row_counts.clear()
            self._smoothing_multipliers[:], self._value_index = (1, 0), create_index()
        for table in counts.tables:
            if len(keys := table.keys) > (start := indexed_row_counts.get(table, 0)):
                _count_new_values(self._value_index, keys[start:], self._smoothing_multipliers)
                indexed_row_counts[table] = len(keys)
        return self._smoothing_multipliers * (DEFAULT_SMOOTHING if smoothing is None else smoothing)

    def explain_scores(self, query: ExplainedQuery, scores: list[Score]) -> None:
        set_reasons(scores, contributions := split_scores(query))
        ranker = query.ranker
        log_joints, evidence = ranker.base[query.category_indexes], 1.0
        for item in contributions:
            log_joints += item.log_scores
            known_lines = ranker.counts.count_known_lines(item.factor)
            evidence *= item.total / max(known_lines, item.total)
        for score, log_joint in zip(scores, log_joints, strict=True):
            score.joint = math.exp(log_joint)
            score.evidence_ratio = score.joint / evidence if evidence else None


@jit_with_gil
def _count_new_values(index: KernelStruct, keys: Array, multiples: Array) -> None:
    for key in keys:
        trait, size = get_key_factor(key), index.size
        if 0 <= trait < len(multiples) and get_key_code(key) != UNKNOWN_CODE:
            multiples[trait, 1] += add_key(index, key) == size


@jit_with_gil
def _fill_likelihood_rows(
    table_sum: KernelStruct, keys: Array, counts: Array, pseudo_counts: Array, rows: Array
) -> None:
    population = np.empty(counts.shape[1:])
    for value in range(len(keys)):
        trait = get_key_factor(keys[value])
        if trait >= len(pseudo_counts):  # the remaining values are of joint factors
            break
        if value == 0 or trait != get_key_factor(keys[value - 1]):
            read_row(table_sum, PRIOR_KEY, pack_key(trait, UNKNOWN_CODE), population)
        for index in range(rows.shape[2]):
            count = counts[value, CUMULATIVE, index] + pseudo_counts[trait, 0]
            total = max(population[CUMULATIVE, index] + pseudo_counts[trait, 1], count)
            rows[value, 0, index] = math.log(count / total) if count else -math.inf
