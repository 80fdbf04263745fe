"""Scores an order as a promotion box would have: on the home page, in the cart, for discovery."""

import numpy as np

from streamnb._jit.arrays import Array
from streamnb._jit.hash_index import ABSENT
from streamnb.evaluation.ranking_metrics import OrderFigures, RankingAccumulator
from streamnb.features.keys import pack_key
from streamnb.features.schema import FeatureSchema
from streamnb.features.vocabulary import UNKNOWN_CODE
from streamnb.scoring.query import Options
from streamnb.scoring.scorer import Scorer
from streamnb.state.model import ReadView
from streamnb.state.orders.reading import add_order_row
from streamnb.training.basket.examples import draw_cart

SCORER_NAMES = ("basket", "blend", "buy_again", "popularity")
# By JSON key: the title.
PLACEMENTS = {
    "orders": "home page",
    "cart": "with a cart",
    "anonymous_cart": "with a cart, anonymous",
    "discovery": "discovery",
}
_BASKET_OPTIONS, _BLEND_OPTIONS = Options(scorer="basket"), Options(scorer="blend")
_BASKET, _BLEND, _BUY_AGAIN, _POPULARITY = range(4)
_CART_SEED = 2**40  # so that these are not the carts that the scorer was trained on


class PlacementEvaluator:
    def __init__(self, schema: FeatureSchema) -> None:
        self._schema, self._order_count = schema, 0
        self._accumulators = {key: RankingAccumulator(SCORER_NAMES) for key in PLACEMENTS}

    def evaluate_order(
        self, view: ReadView, scorer: Scorer, codes: Array, categories: Array, blend: Array
    ) -> None:
        """`codes` is one query, and `blend` its prediction. `categories` are codes."""
        column, accumulators = self._schema.customer_column, self._accumulators
        customer = int(codes[0, column]) if column != ABSENT else UNKNOWN_CODE
        self._order_count = cluster = self._order_count + 1
        if customer > UNKNOWN_CODE:
            cluster = int(self._schema.vocabularies[column].get_checksums()[customer])
        pairs = dict(
            zip(
                categories.tolist(),
                view.counts.get_category_indexes(categories).tolist(),
                strict=True,
            )
        )
        bought = np.array(sorted(set(pairs.values()) - {ABSENT}), np.int64)
        new_count = sum(index == ABSENT for index in pairs.values())
        scores, is_listed = np.zeros((len(SCORER_NAMES), len(blend))), np.ones(len(blend), bool)
        if not len(blend):
            accumulators["orders"].add(cluster, scores, is_listed, bought, new_count)
            return
        ranker, own_counts = (
            scorer.get_ranker(view, _BASKET_OPTIONS),
            np.zeros(len(blend), np.float32),
        )
        if customer > UNKNOWN_CODE:
            add_order_row(
                ranker.counts.struct, pack_key(column, customer), own_counts, own_counts[:0]
            )
        scores[_BASKET], scores[_BLEND] = ranker.compute_probabilities(codes)[0], blend
        scores[_BUY_AGAIN], scores[_POPULARITY] = own_counts + ranker.shares, ranker.shares
        accumulators["orders"].add(cluster, scores, is_listed, bought, new_count)
        if (is_own := own_counts > 1e-6).any():
            accumulators["discovery"].add(cluster, scores, ~is_own, bought, new_count)
        if not len(cart := draw_cart(bought, _CART_SEED + self._order_count)):
            return
        is_listed[cart] = False
        scores[_BASKET] = ranker.compute_probabilities(codes, cart)[0]
        accumulators["cart"].add(cluster, scores, is_listed, bought, new_count)
        if column != ABSENT:
            (codes := codes.copy())[0, column] = UNKNOWN_CODE
            scores[_BASKET], scores[_BUY_AGAIN] = (
                ranker.compute_probabilities(codes, cart)[0],
                ranker.shares,
            )
            scores[_BLEND] = scorer.get_ranker(view, _BLEND_OPTIONS).compute_probabilities(codes)[0]
            accumulators["anonymous_cart"].add(cluster, scores, is_listed, bought, new_count)

    def compute_figures(self) -> dict[str, dict[str, OrderFigures]]:
        """Return the figures by placement and scorer."""
        return {key: item.compute_figures() for key, item in self._accumulators.items()}
