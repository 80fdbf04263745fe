"""Fits the basket scorer on a model's sample, by predicting each order from those before it."""

from collections import defaultdict

import numpy as np

from streamnb import limits
from streamnb._jit.arrays import Array
from streamnb._jit.hash_index import ABSENT
from streamnb.features.keys import pack_key
from streamnb.features.vocabulary import UNKNOWN_CODE
from streamnb.scoring.basket import inputs
from streamnb.scoring.basket.evidence import create_evidence
from streamnb.scoring.basket.fit import BasketFit, Network, build_topics
from streamnb.scoring.basket.population import describe_population
from streamnb.scoring.basket.terms import BasketTerms
from streamnb.scoring.blend import Blend
from streamnb.scoring.term_table import ZERO_ROW, TermTable
from streamnb.scoring.terms import Term
from streamnb.state.aggregated_counts import AggregatedCounts
from streamnb.state.model import Model
from streamnb.training.basket.aliases import measure_alias_scales
from streamnb.training.basket.examples import (
    LABEL,
    LOGIT,
    WEIGHT,
    BlockQueries,
    BlockUpdates,
    build_examples,
)
from streamnb.training.basket.network import train_network
from streamnb.training.basket.replay import OrderReplay, ReplayBlock
from streamnb.training.basket.topics import Topics, fit_topics
from streamnb.training.basket.visits import VisitHistory

# Bounds on orders x categories x factors for time, and on orders x inputs for memory.
MAX_CELLS, MAX_INPUTS, MIN_ORDERS = 1.2e8, 200_000, 256
MIN_PURCHASES = 50  # a network with fewer is not trained
TOPIC_FITS = 3  # during the replay, so that topics never include the order that they predict
# The shares of the training queries that have no trait besides the customer, and a random subset.
NO_TRAIT_SHARE, SOME_TRAIT_SHARE = 0.2, 0.15
MAX_WEIGHT_PATTERNS = 1_024
_MAX_FLOAT16 = float(np.finfo(np.float16).max)


def fit_basket(model: Model, blend: Blend) -> BasketFit:
    """Without a customer or an order of several categories, the result is the blend's."""
    schema, row_count = model.schema, inputs.count_rows(model.schema)
    with model.read() as view:
        order_cells = max(len(view.counts.category_codes), 1) * (2 + len(schema.factors) / 4)
    max_orders = min(MAX_CELLS / order_cells, MAX_INPUTS / row_count)
    replay = OrderReplay(model, int(np.clip(max_orders, MIN_ORDERS, limits.SAMPLE_ORDERS)))
    if not (len(replay.presences) and (replay.has_baskets or schema.settings.customer)):
        return BasketFit(aliases=schema.aliases)
    replay.rewind()
    builder = _ExampleBuilder(model, blend, replay)
    for block in replay.iter_blocks():
        builder.add_block(block)
    networks = []
    for mode in inputs.MODES:
        parts = builder.examples.pop(mode, [])
        if sum(part[:, LABEL].sum(dtype=np.float64) for part in parts) >= MIN_PURCHASES:
            examples = np.concatenate(parts, dtype=np.float32)
            parts.clear()
            bounds = np.array([examples.min(axis=0), examples.max(axis=0)], np.float64)[:, :LOGIT]
            networks.append(Network(mode, builder.mode_rows[mode], train_network(examples), bounds))
    now = float(np.nanmax(replay.presences.times, initial=0))
    topics = builder.fit_topics(AggregatedCounts(schema, [replay.order_table], now))
    names = schema.categories.decode(topics.category_codes)
    return BasketFit(
        networks,
        names,
        topics.levels,
        topics.shares,
        *builder.visits.fit_weights(),
        aliases=schema.aliases,
        alias_scales=builder.alias_scales,
    )


class _ExampleBuilder:
    def __init__(self, model: Model, blend: Blend, replay: OrderReplay) -> None:
        schema, self._model, self._blend, self._replay = model.schema, model, blend, replay
        self._terms, self._rng = BasketTerms(schema, blend), np.random.default_rng(0)
        self._weights: dict[bytes, Array] = {}
        self._factor_terms = self._terms.layout.get_indexes(
            Term("order_size", factor) for factor in range(len(schema.factors))
        )
        self._customer_keys = np.empty(0, np.int64)
        if (column := schema.customer_column) != ABSENT:
            codes = replay.presences.codes[:, column].astype(np.int64)
            codes = codes[np.sort(np.unique(codes, return_index=True)[1])]
            self._customer_keys = pack_key(column, codes[codes > UNKNOWN_CODE])
        self._topics, self._topic_fit_count, self._order_count = Topics(), 0, 0
        unused = () if replay.has_recency else (inputs.RECENT_COUNT, inputs.RECENT_ORDERS)
        self.mode_rows = {
            mode: np.setdiff1d(
                inputs.list_mode_rows(mode, inputs.count_rows(schema)), unused
            ).astype(np.int64)
            for mode in inputs.MODES
        }
        self.examples: dict[int, list[Array]] = defaultdict(list)
        self.alias_scales = measure_alias_scales(schema, replay.presences)
        self.visits = VisitHistory(model, replay.has_recency)

    def fit_topics(self, counts: AggregatedCounts) -> Topics:
        return fit_topics(counts, self._replay.order_table, self._customer_keys)

    def add_block(self, block: ReplayBlock) -> None:
        """Collect the examples of `block`, and add it to the replay's tables."""
        counts, orders, replay = block.counts, block.presences, self._replay
        if self._order_count * TOPIC_FITS >= self._topic_fit_count * len(replay.presences):
            self._topics, self._topic_fit_count = self.fit_topics(counts), self._topic_fit_count + 1
        first_order, self._order_count = self._order_count, self._order_count + len(orders)
        if not len(counts.category_codes):
            replay.order_table.add_lines(block.keys, orders)
            replay.recency_table.add_lines(block.recency_keys, orders)
            return
        population = describe_population(counts, self._blend, self.alias_scales)
        recency_sum = counts.sum_other_tables([replay.recency_table], is_decayed=True)[0]
        pair_sum = counts.sum_other_tables([replay.pair_table])[0]
        input_rows, topics = self._terms.input_rows, build_topics(*self._topics, counts)
        evidence = create_evidence(counts, recency_sum, pair_sum, population, input_rows, topics)
        self.visits.start_block(counts, recency_sum)
        keys = block.keys.T.copy(), block.recency_keys.T.copy()
        lines = orders.bounds, orders.categories, orders.weights
        half_lives = replay.order_table.half_life, replay.recency_table.half_life
        updates = BlockUpdates(*keys, *lines, orders.times, *half_lives)
        table = TermTable(self._terms.layout, counts, self._blend.shrinkage)
        with self._model.read():  # for the joint index
            codes, rows, matrix = self._create_queries(table, orders.codes)
            weights = self._list_weights(rows[:, self._factor_terms] != ZERO_ROW)
            queries = BlockQueries(
                first_order,
                codes,
                block.query_times,
                matrix.ravel(),
                rows,
                weights,
                population.long_term_trends,
            )
            examples, modes, histories = build_examples(evidence, queries, updates)
        self.visits.add_orders(orders.codes, histories)
        for mode, mode_rows in self.mode_rows.items():
            if len(selected := examples[modes == mode]):
                columns = selected[:, [*mode_rows, LOGIT, LABEL, WEIGHT]].clip(
                    -_MAX_FLOAT16, _MAX_FLOAT16
                )
                self.examples[mode].append(columns.astype(np.float16, order="C"))

    def _create_queries(self, table: TermTable, codes: Array) -> tuple[Array, Array, Array]:
        """Omit traits at random. Return the codes, and the result of `gather_rows`."""
        draws, column = self._rng.random((len(codes), 1)), table.counts.schema.customer_column
        is_omitted = (draws < NO_TRAIT_SHARE + SOME_TRAIT_SHARE) & (
            self._rng.random(codes.shape[1]) < 0.5
        )
        query_codes = np.where(is_omitted | (draws < NO_TRAIT_SHARE), np.int32(UNKNOWN_CODE), codes)
        if column != ABSENT:
            query_codes[:, column] = UNKNOWN_CODE
        rows, matrix = table.gather_rows(query_codes)
        if column != ABSENT:
            query_codes[:, column] = codes[:, column]
        return query_codes, rows, matrix

    def _list_weights(self, is_present: Array) -> Array:
        """Return the weights of each query, without its customer and with."""
        patterns = np.stack([is_present, is_present])
        if (column := self._model.schema.customer_column) != ABSENT:
            patterns[1, :, column] = True
        weights = np.empty((2, len(is_present), len(self._terms.input_rows)))
        for index in np.ndindex(weights.shape[:2]):
            pattern = patterns[index]
            if len(self._weights) >= MAX_WEIGHT_PATTERNS and pattern.tobytes() not in self._weights:
                pattern = patterns[index[0]].any(axis=0)  # an absent factor has zero rows anyway
            if pattern.tobytes() not in self._weights:
                self._weights[pattern.tobytes()] = self._terms.compute_weights(pattern)
            weights[index] = self._weights[pattern.tobytes()]
        return weights
