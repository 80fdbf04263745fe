"""The `basket` scorer as a scoring method."""

from functools import cached_property

import numpy as np

from streamnb._jit.arrays import Array
from streamnb._jit.structs import KernelStruct
from streamnb.features.schema import FeatureSchema
from streamnb.scoring.basket.evidence import create_evidence
from streamnb.scoring.basket.fit import BasketFit, build_topics
from streamnb.scoring.basket.inputs import count_rows
from streamnb.scoring.basket.population import Population, describe_population
from streamnb.scoring.basket.ranker import BasketRanker
from streamnb.scoring.basket.terms import BasketTerms
from streamnb.scoring.blend import Blend
from streamnb.scoring.method import BlendMethod
from streamnb.scoring.ranker import Ranker, Selection
from streamnb.scoring.term_table import TermTable
from streamnb.state.aggregated_counts import AggregatedCounts
from streamnb.state.model import ReadView
from streamnb.state.shard import TableKind


class BasketMethod(BlendMethod):
    def __init__(self, schema: FeatureSchema, blend: Blend) -> None:
        super().__init__(schema, blend)
        self._schema, self._terms = schema, BasketTerms(schema, blend)
        self.layout, self.fit = self._terms.layout, blend.basket or BasketFit()
        self._topic_cache: tuple[Array, tuple[Array, Array]] | None = None

    @cached_property
    def networks(self) -> tuple[Array, Array]:
        return self.fit.pack_networks(count_rows(self._schema))

    def get_counts(self, view: ReadView) -> AggregatedCounts:
        return view.order_counts

    def compute_weights(self, is_present: Array) -> Array:
        return self._terms.compute_weights(is_present)

    def get_topics(self, counts: AggregatedCounts) -> tuple[Array, Array]:
        """Return the result of `build_topics`, which is valid while the categories are the same."""
        if not (self._topic_cache and np.array_equal(self._topic_cache[0], counts.category_codes)):
            codes = self._schema.categories.codes
            known = np.array([codes.get(name, 0) for name in self.fit.topic_categories], np.int64)
            topics = build_topics(self.fit.topic_levels, self.fit.topic_shares, known, counts)
            self._topic_cache = counts.category_codes, topics
        return self._topic_cache[1]

    def get_population(self, view: ReadView) -> Population:
        if (self, Population) not in view.cache:
            scales = self.fit.alias_scales if self.fit.aliases == self._schema.aliases else {}
            view.cache[self, Population] = describe_population(
                view.order_counts, self._blend, scales
            )
        population: Population = view.cache[self, Population]
        return population

    def _get_evidence(self, view: ReadView) -> KernelStruct:
        if self not in view.cache:
            counts, population = view.order_counts, self.get_population(view)
            recency_sum, pair_sum = (
                counts.sum_other_tables(view.list_order_tables(kind), kind is TableKind.RECENCY)[0]
                for kind in (TableKind.RECENCY, TableKind.CO_PURCHASES)
            )
            view.cache[self] = create_evidence(
                counts,
                recency_sum,
                pair_sum,
                population,
                self._terms.input_rows,
                self.get_topics(counts),
            )
        return view.cache[self]

    def create_ranker(
        self, view: ReadView, table: TermTable, selection: Selection, smoothing: float | None
    ) -> Ranker:
        shares, evidence = self.get_population(view).shares, self._get_evidence(view)
        return BasketRanker(table, self.weights, selection, shares, evidence, self.networks)
