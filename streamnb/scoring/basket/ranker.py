"""Ranks categories with the basket scorer."""

import numpy as np

from streamnb._jit.arrays import Array
from streamnb._jit.decorators import jit_no_alloc, jit_nogil, jit_vectorized, jit_with_gil
from streamnb._jit.hash_index import ABSENT
from streamnb._jit.structs import KernelStruct, allocate_struct, define_array, define_struct
from streamnb._jit.vector_math import ZERO
from streamnb.features.vocabulary import UNKNOWN_CODE
from streamnb.scoring.basket import inputs
from streamnb.scoring.basket.candidates import estimate_chances, load_inputs, select_best
from streamnb.scoring.basket.cart import load_cart
from streamnb.scoring.basket.evidence import (
    BATCH_WIDTH,
    EVIDENCE,
    load_customer,
    load_segments,
)
from streamnb.scoring.basket.fit import apply_network
from streamnb.scoring.ranker import (
    CATEGORY_INDEX,
    RANKER,
    Ranker,
    Selection,
    WeightCache,
    find_query_rows,
    find_weights,
    mark_omitted,
    select_top,
)
from streamnb.scoring.term_table import ZERO_ROW, TermTable

# With more listable categories, the network gets the best ones by a cheap estimate: this many, or
# more for a long list.
MAX_EXHAUSTIVE_CATEGORIES, MIN_CANDIDATES, CANDIDATES_PER_RESULT = 512, 320, 16

_BASKET_RANKER = define_struct(
    ranker=RANKER,
    evidence=EVIDENCE,
    network_rows=define_array(np.int64, 2),
    network_weights=define_array(np.float32, 3),
    scores=define_array(np.float32),
    sums=define_array(np.float32, 2),
    candidates=define_array(np.int64),
    candidate_shares=define_array(np.float64),
)


class BasketRanker(Ranker):
    """`table` has no rows for the customer's factors, which `evidence` reads for each query."""

    def __init__(
        self,
        table: TermTable,
        weights: WeightCache,
        selection: Selection,
        shares: Array,
        evidence: KernelStruct,
        networks: tuple[Array, Array],
    ) -> None:
        super().__init__(table, weights, selection, shares)
        self._basket_struct = _create_basket_ranker(self._struct, evidence, *networks)

    def _rank_from(
        self, codes: Array, cart: Array, start: int, results: Array, probabilities: Array
    ) -> tuple[int, bool]:
        return _rank_queries(self._basket_struct, codes, cart, start, results, probabilities)

    def _cache_values(self, codes: Array) -> None:
        if (column := self.counts.schema.customer_column) != ABSENT:
            codes = codes.copy()
            codes[:, column] = UNKNOWN_CODE
        super()._cache_values(codes)


@jit_with_gil
def _create_basket_ranker(
    ranker: KernelStruct, evidence: KernelStruct, network_rows: Array, network_weights: Array
) -> KernelStruct:
    basket, count = allocate_struct(_BASKET_RANKER), len(ranker.shares)
    basket.ranker, basket.evidence = ranker, evidence
    basket.network_rows, basket.network_weights = network_rows, network_weights
    basket.scores, basket.sums = (
        np.empty(count, np.float32),
        np.empty((2, BATCH_WIDTH + 16), np.float32),
    )
    basket.candidates, basket.candidate_shares = np.empty(count, np.int64), np.empty(count)
    return basket


@jit_vectorized
def _mask_scores(scores: Array, is_listed: Array, shares: Array, by_lift: bool) -> None:
    for index in range(len(scores) * by_lift):
        scores[index] /= shares[index]
    for index in range(len(scores)):
        scores[index] = max(scores[index], np.float32(1e-30)) if is_listed[index] else ZERO


@jit_nogil
def _list_candidates(basket: KernelStruct, mode: int, top: int, is_exhaustive: bool) -> Array:
    ranker, evidence, candidates = basket.ranker, basket.evidence, basket.candidates
    count, target_count = len(candidates), max(MIN_CANDIDATES, CANDIDATES_PER_RESULT * top)
    if is_exhaustive or count <= MAX_EXHAUSTIVE_CATEGORIES:
        is_allowed, count = ranker.is_allowed, 0
        for index in range(len(is_allowed)):
            candidates[count] = index
            count += is_allowed[index]
    else:
        values, scores = evidence.values, basket.scores
        estimate_chances(values, evidence.lifts, mode, evidence.prior_orders, scores)
        _mask_scores(scores, ranker.is_listed, values[inputs.SHARE], ranker.by_lift)
        count = select_best(scores, target_count, candidates)
    selected: Array = candidates[:count]
    return selected


@jit_no_alloc
def _compact_selection(candidates: Array, shares: Array, is_listed: Array, output: Array) -> None:
    for position in range(len(candidates)):
        index = candidates[position]
        output[position], is_listed[position] = shares[index], is_listed[index]


@jit_no_alloc
def _expand_probabilities(candidates: Array, probabilities: Array) -> None:
    """Move each probability from its candidate's position to its index, and zero the others."""
    position = len(candidates) - 1
    for index in range(len(probabilities) - 1, -1, -1):
        is_candidate = position >= 0 and candidates[position] == index
        probabilities[index] = probabilities[position] if is_candidate else 0.0
        position -= is_candidate


@jit_with_gil
def _rank_queries(
    basket: KernelStruct,
    codes: Array,
    cart: Array,
    start: int,
    results: Array,
    probabilities: Array,
) -> tuple[int, bool]:
    """Like the function of this name for the other scorers."""
    ranker, evidence = basket.ranker, basket.evidence
    personal_factors = evidence.personal_factors
    cart_mode = inputs.HAS_CART * load_cart(evidence.cart_cache, cart, evidence.values)
    column = personal_factors[0] if len(personal_factors) else ABSENT
    for query in range(start, len(codes)):
        query_codes, customer, mode = codes[query], UNKNOWN_CODE, cart_mode
        if column != ABSENT:
            customer, query_codes[column] = query_codes[column], UNKNOWN_CODE
        has_rows = find_query_rows(ranker, query_codes)
        if column != ABSENT:
            query_codes[column] = customer
        if not has_rows:
            return query, False
        mark_omitted(ranker, query_codes, cart)
        if load_customer(evidence, query_codes, ranker.withheld_factor):
            ranker.block_starts[column], mode = ZERO_ROW + 1, mode | inputs.HAS_CUSTOMER
        weights, has_weights = find_weights(ranker)
        if not has_weights:
            return query, True
        if column != ABSENT and not mode & inputs.HAS_CUSTOMER:
            query_codes[column] = UNKNOWN_CODE
        load_segments(evidence, ranker.table.matrix, ranker.rows, weights)
        query_results = results[query]
        candidates = _list_candidates(basket, mode, len(query_results), len(probabilities) > 0)
        output = probabilities[query] if len(probabilities) else ranker.probabilities
        for first in range(0, len(candidates), BATCH_WIDTH):
            batch, logits = candidates[first : first + BATCH_WIDTH], evidence.logits
            width = load_inputs(evidence, mode, batch)
            rows, network = basket.network_rows[mode], basket.network_weights[mode]
            apply_network(rows, network, evidence.inputs, logits, basket.sums, width)
            for position in range(len(batch)):
                output[first + position] = logits[position]
        shares = basket.candidate_shares
        _compact_selection(candidates, ranker.shares, ranker.is_listed, shares)
        select_top(
            output[: len(candidates)], shares, ranker.is_listed, ranker.by_lift, query_results
        )
        for rank in range(min(len(query_results), len(candidates))):
            if query_results[rank, CATEGORY_INDEX] != ABSENT:
                query_results[rank, CATEGORY_INDEX] = candidates[
                    int(query_results[rank, CATEGORY_INDEX])
                ]
        if len(probabilities):
            _expand_probabilities(candidates, output)
    return len(codes), True
