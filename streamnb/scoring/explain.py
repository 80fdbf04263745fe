"""Gives the reasons for the scores of a ranker's last query."""

import math
from typing import NamedTuple

import numpy as np

from streamnb._jit.arrays import Array
from streamnb.features.keys import PRIOR_KEY
from streamnb.features.vocabulary import UNKNOWN_CODE
from streamnb.scoring.query import Reason, Score
from streamnb.scoring.ranker import NO_CART, Ranker
from streamnb.scoring.term_table import ZERO_ROW
from streamnb.scoring.terms import NO_FACTOR
from streamnb.state.orders.reading import sum_order_row

MIN_EFFECT_NATS = -50.0  # for a value that rules a category out, because JSON has no infinity


class ExplainedQuery(NamedTuple):
    ranker: Ranker
    cart: Array
    category_indexes: list[int]  # of the scores


class Contribution(NamedTuple):
    """The part of one factor, of the trends or of the cart. An array has an element per score."""

    factor: int
    traits: dict[str, str]
    counts: Array
    total: float
    effects: Array = np.empty(0)
    log_scores: Array = np.empty(0)  # the weighted sum of the terms
    cart: list[str] | None = None


def _describe_factor(query: ExplainedQuery, factor: int) -> Contribution:
    """Return the values and the counts, of lines or of orders, without an effect."""
    counts, schema = query.ranker.counts, query.ranker.counts.schema
    key, traits = PRIOR_KEY, {}
    if factor != NO_FACTOR:
        codes = query.ranker.codes[:, schema.get_columns(schema.factors[factor])]
        values = zip(schema.factors[factor], codes[0], strict=True)
        traits = {trait: schema.get_vocabulary(trait).texts[code] for trait, code in values}
        key = schema.keys.find_key(query.ranker.codes[0], factor)
    totals, cells = counts.sum_rows(np.array([key]), np.array(query.category_indexes, np.int64))
    total = sum_order_row(counts.struct, key).orders if counts.has_orders else float(totals[0])
    return Contribution(factor, traits, cells[0], total)


def split_scores(query: ExplainedQuery) -> list[Contribution]:
    """For fixed weights: an effect is a factor's terms, relative to the average category."""
    ranker, indexes = query.ranker, query.category_indexes
    (rows,), matrix = ranker.table.gather_rows(ranker.codes)
    weights = ranker.compute_last_weights()
    factors = np.array([term.factor for term in ranker.table.layout.terms], np.int64)
    is_active, contributions = (rows != ZERO_ROW) & (weights != 0), []
    for factor in np.unique(factors[is_active]).tolist():
        terms = is_active & (factors == factor)
        log_scores = weights[terms] @ matrix[rows[terms]]
        average = np.log(ranker.shares @ np.exp(log_scores))
        effects = np.maximum(log_scores - average, MIN_EFFECT_NATS)[indexes]
        contribution = _describe_factor(query, factor)
        contributions.append(contribution._replace(effects=effects, log_scores=log_scores[indexes]))
    return contributions


def withhold_evidence(query: ExplainedQuery) -> list[Contribution]:
    """For fitted weights: an effect is the log ratio of the probabilities with it and without."""
    ranker, cart, indexes = query
    schema, codes = ranker.counts.schema, ranker.codes

    def convert_to_logs(probabilities: Array) -> Array:
        logs: Array = np.log(np.maximum(probabilities[0, indexes], math.exp(MIN_EFFECT_NATS)))
        return logs

    logs, contributions = convert_to_logs(ranker.compute_probabilities(codes, cart)), []
    for factor in range(NO_FACTOR, len(schema.factors)):
        if factor != NO_FACTOR and not codes[0, schema.get_columns(schema.factors[factor])].all():
            continue
        if NO_FACTOR < factor < len(schema.traits):
            other_codes = codes.copy()
            other_codes[0, factor] = UNKNOWN_CODE
            probabilities = ranker.compute_probabilities(other_codes, cart)
        else:
            probabilities = ranker.compute_probabilities(codes, cart, factor)
        effects = logs - convert_to_logs(probabilities)
        if effects.any() or NO_FACTOR < factor < len(schema.traits):
            contributions.append(_describe_factor(query, factor)._replace(effects=effects))
    if len(cart) and ranker.counts.has_orders:
        effects = logs - convert_to_logs(ranker.compute_probabilities(codes, NO_CART))
        names = [ranker.counts.categories[index] for index in cart]
        contributions.append(
            _describe_factor(query, NO_FACTOR)._replace(effects=effects, cart=names)
        )
    return contributions


def set_reasons(scores: list[Score], contributions: list[Contribution]) -> None:
    """Give each score its reasons, by descending absolute effect."""
    for rank, score in enumerate(scores):
        total_effect = sum(abs(float(item.effects[rank])) for item in contributions) or 1.0
        reasons = []
        for item in contributions:
            effect, count = float(item.effects[rank]), float(item.counts[rank])
            share = abs(effect) / total_effect
            reasons.append(Reason(item.traits, effect, share, count, item.total, item.cart))
        score.reasons = sorted(reasons, key=lambda reason: -reason.share)
