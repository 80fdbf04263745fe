"""A new blend term needs one provider and one registration."""

import math
from contextlib import contextmanager
from typing import ClassVar

import msgpack
import numpy as np
import pytest

from streamnb import Learner
from streamnb.errors import UnsupportedFormatError
from streamnb.scoring.blend import TERM_PROVIDERS
from streamnb.scoring.terms import NO_FACTOR, SharedTermProvider, Term, ValueTermProvider
from streamnb.state.aggregated_counts import CUMULATIVE
from tests.support import get_probabilities

QUERY = {"customer": 1}


class BoughtBeforeTerms(ValueTermProvider):
    default_weights: ClassVar = {"bought_before": 0.0}

    def fill_rows(self, counts, values, rows):
        rows[:, 0] = values.counts[:, CUMULATIVE] > 0


class FirstCategoryTerms(SharedTermProvider):
    default_weights: ClassVar = {"first_category": 1.0}

    def list_factors(self):
        return [NO_FACTOR]

    def fill_rows(self, counts, rows):
        rows[0, 0, 0] = 1


@contextmanager
def register_provider(provider_type):
    TERM_PROVIDERS.append(provider_type)
    try:
        yield
    finally:
        TERM_PROVIDERS.pop()


def train_learner():
    """Each customer buys three of twelve categories, at random."""
    rng, learner = np.random.default_rng(0), Learner("category", ["customer"])
    customers = rng.integers(150, size=2_000)
    categories = (customers + rng.integers(3, size=len(customers))) % 12
    rows = zip(customers.tolist(), categories.tolist(), strict=True)
    learner.observe_many({"customer": customer, "category": name} for customer, name in rows)
    return learner


def get_weights(learner, has_customer=True):
    blend = learner.scorer.blend
    weights = blend.compute_weights(np.array([has_customer]))
    return dict(zip(blend.terms, weights, strict=True))


def store_learner(learner, directory):
    """Save and export `learner`. Return the format versions of the snapshot and the export."""
    learner.save(directory / "store")
    learner.export(directory / "export")
    (snapshot_path,) = (directory / "store" / "snapshots").iterdir()
    return [msgpack.unpackb(path.read_bytes())[1] for path in (snapshot_path, directory / "export")]


def test_registered_value_term_is_fitted_scored_and_explained():
    baseline = get_probabilities(train_learner().score(QUERY, top=12))
    with register_provider(BoughtBeforeTerms):
        learner = train_learner()
        scores, weights = learner.score(QUERY, top=12, explain=True), get_weights(learner)
        shrinkage = learner.scorer.blend.shrinkage[0, CUMULATIVE]
    assert weights[Term("bought_before", 0)] > 0.5
    assert get_probabilities(scores) != pytest.approx(baseline, rel=0.01)

    # The formula of docs/scorers.md. Without times, the decayed counts equal the cumulative ones.
    factor, names = learner.factor("customer"), [score.category for score in scores]
    lines = np.array([factor.counts().get(("1", name), 0) for name in names])
    shares = np.array([factor.value_for(category=name) for name in names])
    pseudo_counts = shrinkage * np.sqrt(shares) / np.sqrt(shares).mean()
    log_ratios = np.log((lines + pseudo_counts) / (lines.sum() * shares + pseudo_counts))
    count_weight = weights[Term("cumulative", 0)] + weights.get(Term("decayed", 0), 0)
    lifts = np.exp(count_weight * log_ratios + weights[Term("bought_before", 0)] * (lines > 0))
    lifts /= shares @ lifts
    assert [score.probability for score in scores] == pytest.approx(shares * lifts)
    assert [score.reasons[0].effect for score in scores] == pytest.approx(np.log(lifts))


def test_registered_shared_term_applies_to_a_query_without_traits():
    with register_provider(FirstCategoryTerms):
        learner = train_learner()
        (score,) = learner.score(among=["0"], explain=True)
        weight = get_weights(learner, has_customer=False)[Term("first_category", NO_FACTOR)]
    assert 0.01 < abs(weight) < 0.5  # the term is uninformative, so the fit reduces its weight
    (reason,) = score.reasons
    share = learner.factor().value_for(category="0")
    odds = share / (1 - share) * math.exp(weight)
    assert score.probability == pytest.approx(odds / (1 + odds))
    assert (reason.traits, reason.effect) == ({}, pytest.approx(math.log(score.lift)))


@pytest.mark.parametrize("path", ["store", "export"])
def test_registered_term_is_stored_and_never_dropped(tmp_path, path):
    with register_provider(BoughtBeforeTerms):
        learner = train_learner()
        assert store_learner(learner, tmp_path) == [2, 2]
        loaded = Learner.load(tmp_path / path)
        assert get_weights(loaded) == get_weights(learner)
        assert loaded.score(QUERY, explain=True) == learner.score(QUERY, explain=True)
    with (
        register_provider(FirstCategoryTerms),
        pytest.raises(UnsupportedFormatError, match="lacks: bought_before"),
    ):
        Learner.load(tmp_path / path)


def test_built_in_terms_load_after_a_registration(tmp_path):
    learner = train_learner()
    assert store_learner(learner, tmp_path) == [2, 2]
    expected = learner.score(QUERY)
    with register_provider(FirstCategoryTerms):
        assert Learner.load(tmp_path / "export").score(QUERY) == expected


def test_providers_are_called_per_batch_of_misses_and_not_for_cached_queries(monkeypatch):
    batch_sizes, fill_rows = [], BoughtBeforeTerms.fill_rows

    def record_batch(self, counts, values, rows):
        batch_sizes.append(len(values.keys))
        fill_rows(self, counts, values, rows)

    with register_provider(BoughtBeforeTerms):
        learner, queries = train_learner(), [{"customer": number} for number in range(100)]
        learner.score()
        monkeypatch.setattr(BoughtBeforeTerms, "fill_rows", record_batch)
        assert learner.score_many(queries) == [learner.score(query) for query in queries]
    assert batch_sizes == [100]


def test_failed_provider_call_leaves_no_unfilled_rows_in_the_cache(monkeypatch):
    with register_provider(BoughtBeforeTerms):
        expected, learner = train_learner().score(QUERY), train_learner()
        learner.score()
        with monkeypatch.context() as patch:
            patch.setattr(BoughtBeforeTerms, "fill_rows", lambda *arguments: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                learner.score(QUERY)
        assert learner.score(QUERY) == expected


def test_duplicate_term_name_is_rejected():
    with register_provider(TERM_PROVIDERS[0]), pytest.raises(ValueError, match="trend_days"):
        Learner("category")
