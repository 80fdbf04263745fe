"""The scorer table, the caches of a read view, and the `joint` scorer's sums."""

import math
import random
import tracemalloc
from typing import get_args

import numpy as np
import pytest
from msgspec.structs import replace

from streamnb import Learner
from streamnb.scoring.query import Options, ScorerName
from streamnb.scoring.scorer import SCORING_METHODS, Scorer
from streamnb.scoring.term_table import MAX_CACHED_CELLS
from tests.support import SAMPLE_EVENTS, get_probabilities

CUSTOMER_COUNT, CATEGORY_COUNT = 20_000, 500


@pytest.fixture(scope="module")
def large_learner():
    learner = Learner("category", ["customer"])
    learner.observe_many(
        {"customer": number, "category": number % CATEGORY_COUNT}
        for number in range(CUSTOMER_COUNT)
    )
    return learner


def test_every_scorer_name_has_a_class():
    assert set(get_args(ScorerName)) == SCORING_METHODS.keys()


def test_scorers_that_share_a_read_view_use_their_own_blends():
    learner = Learner("category", ["age"])
    learner.observe_many(SAMPLE_EVENTS)
    first, query = learner.scorer, {"age": "young"}
    second, fitted_scores = Scorer(first.model, first.blend), first.score(query, Options())
    assert second.score(query, Options()) == fitted_scores
    second.set_blend(replace(first.blend, shrinkage=np.full((1, 2), 1e12)))
    assert second.score(query, Options())[0].probability == pytest.approx(3 / 5)
    assert first.score(query, Options()) == fitted_scores
    assert fitted_scores[0].probability > 0.7


def test_batch_larger_than_the_row_cache_has_correct_scores(large_learner):
    assert CUSTOMER_COUNT * CATEGORY_COUNT > 2 * MAX_CACHED_CELLS
    queries = [{"customer": number} for number in range(CUSTOMER_COUNT)]
    table = large_learner.score_many(queries, top=1, scorer="naive").to_arrow().to_pydict()
    assert table["category"] == [str(number % CATEGORY_COUNT) for number in range(CUSTOMER_COUNT)]
    assert table["probability"] == pytest.approx([2 / (CATEGORY_COUNT + 1)] * CUSTOMER_COUNT)


@pytest.mark.parametrize("traits", [{}, {"customer": "unseen"}])
def test_joint_sums_out_a_trait_in_bounded_memory(large_learner, traits):
    large_learner.score({"customer": 1}, scorer="joint", explain=True)  # compile the kernels
    tracemalloc.start()
    try:
        (score,) = large_learner.score(traits, top=1, scorer="joint", explain=True)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert score.probability == pytest.approx(1 / CATEGORY_COUNT)
    dense_bytes = 8 * CUSTOMER_COUNT * CATEGORY_COUNT
    assert peak_bytes < dense_bytes / 20


def test_joint_sums_do_not_depend_on_the_order_of_codes():
    rng = random.Random(0)
    events = [
        {"customer": number, "category": "abc"[number % 3], "weight": 10 ** rng.uniform(-12, 1)}
        for number in range(3_000)
    ]
    totals = {
        name: math.fsum(event["weight"] for event in events[i::3]) for i, name in enumerate("abc")
    }
    expected = {name: total / math.fsum(totals.values()) for name, total in totals.items()}
    results = []
    for _ in range(3):
        rng.shuffle(events)
        learner = Learner("category", ["customer"], weight="weight")
        learner.observe_many(events)
        results.append(get_probabilities(learner.score(scorer="joint")))
    assert results[0] == results[1] == results[2] == pytest.approx(expected, rel=1e-14, abs=0)
