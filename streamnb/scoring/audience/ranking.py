"""Combines each customer's chance to buy a category in one order with their forecast orders."""

import math

import numpy as np

from streamnb._jit.arrays import Array
from streamnb._jit.hash_index import ABSENT
from streamnb.errors import QueryError, format_suggestion
from streamnb.normalization.timestamps import DAY_SECONDS
from streamnb.scoring.audience.histories import Histories, sum_histories
from streamnb.scoring.audience.query import Audience, AudienceQuery, CustomerScore
from streamnb.scoring.audience.visits import forecast_visits
from streamnb.scoring.basket import inputs
from streamnb.scoring.basket.fit import apply_network
from streamnb.scoring.basket.inputs import LONG_TERM, PERSONAL_START
from streamnb.scoring.basket.method import BasketMethod
from streamnb.scoring.basket.population import Population
from streamnb.scoring.scorer import Scorer
from streamnb.scoring.selection import find_cart
from streamnb.state.model import ReadView
from streamnb.state.orders.recency import RECENCY_HALF_LIFE_DAYS
from streamnb.state.shard import TableKind

_BATCH_CUSTOMERS = 4_096
_MIN_COUNT = 1e-9  # a smaller one is a rounding error


def rank_customers(scorer: Scorer, query: AudienceQuery) -> Audience:
    """Raises EmptyModelError, or QueryError if the query or the model is unsuitable."""
    model, schema, method = scorer.model, scorer.schema, scorer.basket_method
    period = query.parse_period()
    with model.read() as view:
        index, counts = _find_category(scorer, view, query), view.order_counts
        population, (topics, topic_shares) = method.get_population(view), method.get_topics(counts)
        recency_tables, as_of = view.list_order_tables(TableKind.RECENCY), view.latest_time_text
        spans = filter(None, (shard.get_time_span() for shard in view.shards.values()))
        history = counts.now - min((start for start, _ in spans), default=counts.now)
        names = schema.vocabularies[schema.customer_column].texts
    affinities = np.append((topics[:, index] / topic_shares) @ topics, 1)[counts.category_indexes]
    arguments = counts.now, counts.category_indexes == index, affinities, len(names)
    histories = sum_histories(model, list(counts.tables), *arguments)
    recent_orders = sum_histories(model, recency_tables, *arguments).decayed_orders
    codes = np.flatnonzero(histories.categories > _MIN_COUNT)
    histories = Histories(*(values[codes] for values in histories))

    visit_counts = np.stack(
        [
            np.minimum(recent_orders[codes], histories.orders),
            histories.decayed_orders,
            histories.orders,
            np.ones(len(codes)),
        ]
    )
    half_lives = (
        RECENCY_HALF_LIFE_DAYS * DAY_SECONDS,
        schema.half_life,
        schema.settings.half_life or math.inf,
        math.inf,
    )
    probabilities = np.empty(0)
    if len(codes):
        visits = forecast_visits(visit_counts, np.array(half_lives), method.fit, history, period)
        chances = _compute_order_chances(method, population, index, histories)
        # The purchases are negative binomial: both the orders and the chance are uncertain.
        means = visits.means * chances
        dispersions = visits.dispersions * chances + means / (1 + histories.counts) + 1e-12
        probabilities = -np.expm1(-means / dispersions * np.log1p(dispersions))
    if query.never_bought:
        is_new = histories.undecayed_counts < _MIN_COUNT
        codes, probabilities = codes[is_new], probabilities[is_new]
    customers = _select_top(names, codes, probabilities.astype(np.float32), int(query.top))
    expected = math.fsum(customer.probability for customer in customers)
    return Audience(
        counts.categories[index], customers, expected, len(codes), period / DAY_SECONDS, as_of
    )


def _find_category(scorer: Scorer, view: ReadView, query: AudienceQuery) -> int:
    """Return the category's index, after checking that the model has customers and times."""
    if scorer.schema.customer_column == ABSENT:
        message = "an audience needs the trait that identifies a buyer. Set [model] customer."
        raise QueryError("customer", message, is_model_specific=True)
    view.check_not_empty()
    if view.now == -math.inf:
        message = "the orders have no times. Set [events] time, and learn them again."
        raise QueryError("within", message, is_model_specific=True)
    if not len(indexes := find_cart(view.counts, scorer.encoder, [query.category], "category")):
        name = scorer.encoder.normalize_query_value("category", query.category)
        hint = format_suggestion(name, view.counts.categories)
        raise QueryError("category", f"{name!r} was never bought. {hint}", is_model_specific=True)
    return int(indexes[0])


def _compute_order_chances(
    method: BasketMethod, population: Population, index: int, histories: Histories
) -> Array:
    """Return the chance that one order of each customer contains the category at `index`."""
    raw, values, logits = inputs.create_buffers(
        PERSONAL_START + inputs.PERSONAL_ROWS, _BATCH_CUSTOMERS
    )
    raw[inputs.SHARE], raw[inputs.TREND] = (
        population.bounded_shares[index],
        population.long_term_trends[index],
    )
    scale = population.order_scales[index]
    columns = {
        inputs.TOPIC_LIFT: (histories.affinities + 1) / (histories.categories + 1),
        inputs.CUSTOMER_SIZE: histories.categories,
        PERSONAL_START + inputs.COUNT: histories.counts * scale,
        PERSONAL_START + inputs.DECAYED_COUNT: histories.decayed_counts * scale,
        PERSONAL_START + inputs.ORDERS: histories.orders,
        PERSONAL_START + inputs.DECAYED_ORDERS: histories.decayed_orders,
    }
    rows, weights = (by_mode[LONG_TERM] for by_mode in method.networks)
    chances, sums = np.empty(len(histories.orders)), np.empty((2, _BATCH_CUSTOMERS), np.float32)
    for start in range(0, len(chances), _BATCH_CUSTOMERS):
        count = min(_BATCH_CUSTOMERS, len(chances) - start)
        for row, column in columns.items():
            raw[row, :count] = column[start : start + count]
        parameters = population.prior_orders, population.has_single_lines
        inputs.fill_inputs(raw, values, logits, _BATCH_CUSTOMERS, LONG_TERM, *parameters)
        apply_network(rows.clip(max=len(raw) - 1), weights, values, logits, sums, _BATCH_CUSTOMERS)
        chances[start : start + count] = logits[:count]
    return chances


def _select_top(
    names: list[str], codes: Array, probabilities: Array, top: int
) -> list[CustomerScore]:
    """Order equal probabilities by name."""
    if 0 < top < len(codes):
        is_top = probabilities >= np.partition(probabilities, -top)[-top]
        codes, probabilities = codes[is_top], probabilities[is_top]
    texts = list(map(names.__getitem__, codes.tolist())) if top else []
    by_name = np.array(sorted(range(len(texts)), key=texts.__getitem__), np.int64)
    order = by_name[np.argsort(-probabilities[by_name], kind="stable")[:top]]
    customers = map(texts.__getitem__, order.tolist())
    return list(map(CustomerScore, customers, probabilities[order].tolist(), strict=True))
