"""Answers queries from a model that another thread may be updating.

`view.counts` is the sum of the model's shards. A query is encoded as trait codes.
The ranker adds the weighted rows of the scorer's terms to the log prior, and selects the top
categories. Rankers and rows are cached in the read view.
"""

from collections.abc import Mapping
from typing import Any, cast

from streamnb._jit.arrays import Array
from streamnb._jit.hash_index import ABSENT
from streamnb.features.encoder import FeatureEncoder
from streamnb.scoring.basket.method import BasketMethod
from streamnb.scoring.blend import Blend
from streamnb.scoring.diagnostics import report_unknown_categories, report_unseen_value
from streamnb.scoring.explain import ExplainedQuery
from streamnb.scoring.joint import JointMethod
from streamnb.scoring.method import BlendMethod, PopularityMethod, ScoringMethod, get_ranker
from streamnb.scoring.naive import NaiveMethod
from streamnb.scoring.query import Answer, Options, Score, ScorerName
from streamnb.scoring.ranker import CATEGORY_INDEX, NO_CART, Ranker
from streamnb.scoring.selection import find_cart
from streamnb.state.model import Model, ReadView

SCORING_METHODS: dict[ScorerName, type[ScoringMethod]] = {
    "basket": BasketMethod,
    "blend": BlendMethod,
    "naive": NaiveMethod,
    "joint": JointMethod,
    "popularity": PopularityMethod,
}


class Scorer:
    """Thread-safe. `as_of` supplies the time traits, in place of the current time."""

    def __init__(
        self,
        model: Model,
        blend: Blend | None = None,
        encoder: FeatureEncoder | None = None,
        as_of: float | None = None,
    ) -> None:
        self.model, self.schema, self.as_of = model, model.schema, as_of
        self.encoder = encoder or FeatureEncoder(model.schema)
        self.generation: int | None = None
        self._default_name: ScorerName = "basket" if model.settings.customer else "blend"
        self._methods: dict[ScorerName, ScoringMethod] = {}
        self.set_blend(blend or Blend.create_unfitted(model.schema))

    def set_blend(self, blend: Blend) -> None:
        methods = {
            name: method_type(self.schema, blend)
            for name, method_type in SCORING_METHODS.items()
            if method_type.is_fitted or name not in self._methods
        }
        with self.model.read():  # no query is in progress
            self.blend, self._methods = blend, self._methods | methods

    @property
    def basket_method(self) -> BasketMethod:
        return cast(BasketMethod, self._methods["basket"])

    def get_scorer_name(self, options: Options) -> ScorerName:
        return options.scorer or (self._default_name if options.cart is None else "basket")

    def get_method(self, options: Options) -> ScoringMethod:
        return self._methods[self.get_scorer_name(options)]

    def get_ranker(self, view: ReadView, options: Options) -> Ranker:
        return get_ranker(view, self.get_method(options), self.encoder, options)

    def find_cart(self, ranker: Ranker, options: Options) -> Array:
        return find_cart(ranker.counts, self.encoder, options.cart) if options.cart else NO_CART

    def score(self, traits: Mapping[str, Any], options: Options) -> list[Score]:
        """Return the top categories. Raises EmptyModelError, or QueryError for an invalid query."""
        with self.model.read() as view:
            codes = self.encoder.encode_query(traits, self.as_of)
            return self._rank_categories(self.get_ranker(view, options), codes, options)

    def answer(self, traits: Mapping[str, Any], options: Options, strict: bool = True) -> Answer:
        """Like `score`, with diagnostics. Unless `strict`, traits outside the model are ignored."""
        ignored: list[str] = []
        with self.model.read() as view:
            codes = self.encoder.encode_query(traits, self.as_of, None if strict else ignored)
            ranker = self.get_ranker(view, options)
            scores = self._rank_categories(ranker, codes, options)
            answer = Answer(scores, view.line_count, [], ignored, [], [], view.latest_time_text)
            answer.scorer, answer.generation = self.get_scorer_name(options), self.generation
            if (seen_codes := ranker.codes.tolist()[0]) != codes:
                for column, code in enumerate(codes):
                    if code != seen_codes[column]:
                        report_unseen_value(answer, view.counts, self.encoder, traits, column)
            if options.among or options.exclude or options.cart:
                report_unknown_categories(answer, view.counts, self.encoder, options)
            if (trait := options.exclude_bought) and not codes[self.schema.trait_columns[trait]]:
                answer.notes.append(f"exclude_bought omitted nothing: the query has no {trait}.")
            return answer

    def _rank_categories(self, ranker: Ranker, codes: list[int], options: Options) -> list[Score]:
        cart = self.find_cart(ranker, options)
        results, names = ranker.rank_one(codes, cart), ranker.counts.categories
        scores = [
            Score(names[int(index)], probability, lift)
            for index, probability, lift in results
            if index != ABSENT
        ]
        if options.explain:
            indexes = [int(result[CATEGORY_INDEX]) for result in results[: len(scores)]]
            self.get_method(options).explain_scores(ExplainedQuery(ranker, cart, indexes), scores)
        return scores
