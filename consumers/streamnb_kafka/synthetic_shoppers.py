"""Generates synthetic shoppers and their baskets.

The weights are from Kamil Ciemniewski's "Learning from data basics: the Naive Bayes model" (2016).
"""

import random
from collections.abc import Iterator
from itertools import accumulate, cycle
from typing import Any, NamedTuple

CATEGORIES = ("veggies", "snacks", "meat", "drinks", "beauty", "magazines")
TRAITS = ("age", "sex", "relation", "location")
SHOPPER_COUNT, BASKETS_PER_SHOPPER, LINES_PER_BASKET = 1_000, 5, 20
EXAMPLES = [
    dict(zip(TRAITS, values, strict=True))
    for values in (
        ("teens", "male", "single", "us"),
        ("young_adults", "male", "single", "asia"),
        ("adults", "female", "in_relationship", "europe"),
        ("elders", "female", "in_relationship", "canada"),
    )
]
# By age and sex: the weight of each of CATEGORIES.
CATEGORY_WEIGHTS = {
    ("teens", "female"): (1, 3, 1, 1, 9, 6),
    ("young_adults", "female"): (1, 3, 1, 1, 9, 6),
    ("adults", "female"): (4, 4, 2, 1, 6, 3),
    ("elders", "female"): (8, 1, 2, 1, 4, 1),
    ("teens", "male"): (1, 6, 4, 1, 1, 4),
    ("young_adults", "male"): (1, 4, 6, 6, 1, 1),
    ("adults", "male"): (1, 4, 6, 6, 1, 1),
    ("elders", "male"): (6, 2, 2, 2, 1, 1),
}
_SINGLE_WEIGHTS = {"teens": 7, "young_adults": 4, "adults": 8, "elders": 8}  # out of 10

CUSTOMER_COUNT, _BASKET_SIZES = 5_000, (2, 5, 3, 6)
_HABIT_CONCENTRATION = 16  # of a Dirichlet distribution: the lower, the more customers differ
_COMPLEMENT_RATE, _PAIRS = 0.7, {"meat": "veggies", "snacks": "drinks", "beauty": "magazines"}
_CONVERSION_RATE = 0.3  # of the visits to a shop without a box
PRICES = dict(zip(CATEGORIES, (3.0, 2.5, 6.0, 3.5, 5.0, 4.0), strict=True))
_COMPLEMENTS = _PAIRS | {second: first for first, second in _PAIRS.items()}


def _generate_traits(rng: random.Random) -> dict[str, str]:
    def choose(**weights: int) -> str:
        return rng.choices(list(weights), list(weights.values()))[0]

    age = choose(teens=5, young_adults=2, adults=2, elders=1)
    single_weight = _SINGLE_WEIGHTS[age]
    return {
        "age": age,
        "sex": choose(male=4, female=6),
        "relation": choose(single=single_weight, in_relationship=10 - single_weight),
        "location": choose(us=4, canada=3, europe=1, asia=2),
    }


def _format_basket(
    rng: random.Random, traits: dict[str, str], categories: list[str], lines_field: str
) -> dict[str, Any]:
    items = [{"category": category} for category in categories]
    return {"basket_id": f"{rng.getrandbits(48):012x}", **traits, lines_field: items}


def generate_baskets(seed: int | None = 0, lines_field: str = "items") -> Iterator[dict[str, Any]]:
    """Yield baskets indefinitely: those of SHOPPER_COUNT shoppers shuffled, then the next group."""
    rng = random.Random(seed)
    while True:
        visits = [_generate_traits(rng) for _ in range(SHOPPER_COUNT)] * BASKETS_PER_SHOPPER
        rng.shuffle(visits)
        for traits in visits:
            weights = CATEGORY_WEIGHTS[traits["age"], traits["sex"]]
            categories = rng.choices(CATEGORIES, weights, k=LINES_PER_BASKET)
            yield _format_basket(rng, traits, categories, lines_field)


class Visit(NamedTuple):
    traits: dict[str, str]
    tastes: dict[str, float]  # by category, in proportion to the customer's purchases
    basket: dict[str, Any]


def generate_visits(seed: int | None = 0) -> Iterator[Visit]:
    """Yield small baskets of CUSTOMER_COUNT customers, who have habits and rates of their own.

    The expected share of each category for an age and a sex is still that of CATEGORY_WEIGHTS.
    """
    rng, customers = random.Random(seed), []
    for number in range(1, CUSTOMER_COUNT + 1):
        traits = {"customer": f"c{number}", **_generate_traits(rng)}
        weights = CATEGORY_WEIGHTS[traits["age"], traits["sex"]]
        draws = [rng.gammavariate(_HABIT_CONCENTRATION * w / sum(weights), 1) for w in weights]
        customers.append((traits, dict(zip(CATEGORIES, draws, strict=True))))
    rates = list(accumulate(rng.gammavariate(2, 1) for _ in customers))
    for size in cycle(_BASKET_SIZES):
        ((traits, tastes),) = rng.choices(customers, cum_weights=rates)
        categories = rng.choices(CATEGORIES, list(tastes.values()), k=size)
        for line in range(1, size):
            # A Metropolis step to the complement, which leaves the customer's shares unchanged.
            previous = categories[line - 1]
            is_accepted = rng.random() * tastes[previous] < tastes[_COMPLEMENTS[previous]]
            if rng.random() < _COMPLEMENT_RATE:
                categories[line] = _COMPLEMENTS[previous] if is_accepted else previous
        yield Visit(traits, tastes, _format_basket(rng, traits, categories, "items"))


def generate_customer_baskets(seed: int | None = 0) -> Iterator[dict[str, Any]]:
    return (visit.basket for visit in generate_visits(seed))


def simulate_response(visit: Visit, shown: str | None, rng: random.Random) -> dict[str, Any] | None:
    """Return the order, if any, of a visit on which the box shows the category `shown`."""
    items = visit.basket["items"] if rng.random() < _CONVERSION_RATE else []
    interest = visit.tastes[shown] / sum(visit.tastes.values()) if shown else 0.0
    items = [*items, {"category": shown}] if rng.random() < interest else items
    total = sum(PRICES[item["category"]] for item in items)
    return visit.basket | {"items": items, "total": total} if items else None


def generate_line_events(seed: int | None = 0) -> Iterator[dict[str, Any]]:
    """Yield the same purchases, with one event for each line."""
    for basket in generate_baskets(seed):
        for item in basket.pop("items"):
            yield basket | item
