import random

import pytest

from streamnb import Learner
from streamnb.errors import InvalidEventError
from streamnb.storage.compare import find_first_difference
from tests.support import get_only_shard, get_probabilities

START_TIME, DAY_SECONDS = 1.7e9, 86_400


def create_events(purchases):
    """Convert pairs of category and days since START_TIME to events."""
    return [{"category": name, "time": START_TIME + days * DAY_SECONDS} for name, days in purchases]


def train_learner(purchases, half_life="1d"):
    learner = Learner("category", half_life=half_life, time="time")
    learner.observe_many(create_events(purchases))
    return learner


def get_shares(learner):
    return get_probabilities(learner.score(scorer="popularity"))


def test_line_weight_halves_after_each_half_life():
    learner = train_learner([("a", 0), ("b", 1)])
    assert get_shares(learner) == pytest.approx({"a": 1 / 3, "b": 2 / 3})
    purchases = [(random.Random(n).choice("abc"), n / 7 + n % 3) for n in range(300)]
    weights = dict.fromkeys("abc", 0.0)
    for category, days in purchases:
        weights[category] += 2**days
    total = sum(weights.values())
    expected = pytest.approx({name: weight / total for name, weight in weights.items()}, rel=1e-9)
    assert get_shares(train_learner(purchases)) == expected
    assert get_shares(train_learner(purchases[::2]) + train_learner(purchases[1::2])) == expected


def test_years_of_short_half_lives_do_not_overflow():
    purchases = [("ab"[hour % 2], hour / 24) for hour in range(5 * 365 * 24)]
    assert get_shares(train_learner(purchases, "1h")) == pytest.approx({"a": 1 / 3, "b": 2 / 3})


@pytest.mark.parametrize("index", [0, 1, 50, 100])
@pytest.mark.parametrize("days", [30_000, -15_000])
def test_one_outlier_timestamp_does_not_decay_the_other_orders(index, days):
    purchases, outlier = [("valid", n / 1_000) for n in range(100)], ("outlier", days)
    # Five one-line events of one order.
    one_shard = train_learner(purchases[:index] + [outlier] * 5 + purchases[index:])
    two_shards = train_learner(purchases) + train_learner([outlier])
    assert (one_shard.observations, two_shards.observations) == (105, 101)
    assert get_shares(one_shard)["valid"] > 0.9
    assert get_shares(two_shards)["valid"] > 0.9


def test_orders_of_a_confirmed_timestamp_jump_keep_their_times():
    purchases = [("a", n / 10) for n in range(50)] + [("b", 400), ("b", 401), ("c", 402)]
    assert get_shares(train_learner(purchases)) == pytest.approx({"a": 0, "b": 3 / 7, "c": 4 / 7})


def test_shard_is_identical_for_any_chunk_sizes():
    rng = random.Random(3)
    purchases = [(rng.choice("abc"), n + rng.choice([0, 0, 0, 0, -9, 900])) for n in range(700)]
    unchunked, chunked = train_learner(purchases), train_learner([])
    while purchases:
        chunk_size = rng.randint(1, 9)
        chunked.observe_many(create_events(purchases[:chunk_size]))
        del purchases[:chunk_size]
    assert chunked.observations == 700
    expected, actual = (get_only_shard(learner).serialize() for learner in (unchunked, chunked))
    actual.source_id = expected.source_id
    assert find_first_difference(expected, actual) is None


def test_half_life_rejects_an_event_without_a_time():
    with pytest.raises(InvalidEventError, match="no time"):
        train_learner([]).observe({"category": "a"})
