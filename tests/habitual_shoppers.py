"""Orders whose true probabilities are known, for the basket scorer and audiences."""

from functools import cache

import numpy as np

from streamnb import Learner

START_TIME, DAY_SECONDS = 1_750_000_000, 86_400
CUSTOMER_COUNT, GROUP_COUNT, DAY_COUNT = 600, 4, 300
NAMES = [f"k{number:02}" for number in range(40)]
SETTINGS = {"lines": "items", "time": "time", "customer": "customer"}


@cache
def generate_shop():
    """Return the events, and each customer's chance of each category and orders per day.

    A customer belongs to a group that prefers a quarter of the categories, and has habits of their
    own. "sauce" mostly follows k00, "ice" is for the south, and "member" copies "region".
    """
    rng, groups = np.random.default_rng(0), np.arange(CUSTOMER_COUNT) % GROUP_COUNT
    means = np.where(np.arange(len(NAMES)) % GROUP_COUNT == groups[:, None], 0.25, 0.03)
    chances, rates = rng.beta(4 * means, 4 * (1 - means)), rng.gamma(1.5, 0.04, CUSTOMER_COUNT)
    customers = np.repeat(np.arange(CUSTOMER_COUNT), rng.poisson(rates * DAY_COUNT))
    rng.shuffle(customers)
    events = []
    for customer, day in zip(
        customers, np.sort(rng.uniform(0, DAY_COUNT, len(customers))), strict=True
    ):
        names = [
            NAMES[index] for index in np.flatnonzero(rng.random(len(NAMES)) < chances[customer])
        ]
        region = rng.choice(["north", "south"]).item()
        names += ["sauce"] * (rng.random() < (0.8 if NAMES[0] in names else 0.03))
        names += ["ice"] * (rng.random() < (0.3 if region == "south" else 0.05))
        items = [{"category": name} for name in names + ["bag"] * 3]
        time = START_TIME + day * DAY_SECONDS
        events.append(
            {
                "customer": f"c{customer}",
                "region": region,
                "member": region,
                "items": items,
                "time": time,
            }
        )
    return events, chances, rates


def create_learner(**settings):
    return Learner("category", ["customer", "member", "region"], **SETTINGS | settings)


@cache
def train_learner():
    """The result is shared, so do not modify it."""
    (learner := create_learner()).observe_many(generate_shop()[0])
    return learner
