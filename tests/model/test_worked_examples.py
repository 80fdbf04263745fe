import pytest

from streamnb import Learner
from streamnb_kafka.synthetic_shoppers import CATEGORIES, EXAMPLES
from tests.support import get_probabilities

# Kamil Ciemniewski, "Learning from data basics: the Naive Bayes model" (2016).
MARGINS = {
    "age": {
        "teens": (2608, 11348, 6283, 2632, 13907, 13322),
        "young_adults": (1025, 3676, 3678, 3670, 5173, 3578),
        "adults": (2675, 3828, 3460, 2819, 3892, 2226),
        "elders": (4558, 979, 1348, 995, 1660, 660),
    },
    "sex": {
        "male": (3954, 11325, 10851, 7300, 2368, 5902),
        "female": (6912, 8506, 3918, 2816, 22264, 13884),
    },
    "relation": {
        "single": (7722, 13091, 9317, 5998, 16318, 13054),
        "in_relationship": (3144, 6740, 5452, 4118, 8314, 6732),
    },
    "location": {
        "us": (4209, 7534, 5506, 3704, 9879, 7868),
        "canada": (2793, 5746, 4288, 3079, 6398, 5396),
        "europe": (1311, 2232, 1730, 1186, 2549, 2092),
        "asia": (2553, 4319, 3245, 2147, 5806, 4430),
    },
}
# For each of EXAMPLES: the top category, its joint probability and its probability.
PUBLISHED_SCORES = [
    ("snacks", 0.016252573282200262, 0.339849),
    ("meat", 0.0037455794492659757, 0.286527),
    ("beauty", 0.0012287311061725868, 0.324702),
    ("veggies", 0.002156365730474441, 0.427722),
]


def test_naive_reproduces_the_published_promotion_box_scores():
    learner = Learner("category", list(MARGINS))
    for column, category in enumerate(CATEGORIES):
        columns = [
            [value for value, counts in margin.items() for _ in range(counts[column])]
            for margin in MARGINS.values()
        ]
        learner.observe_many(
            dict(zip(MARGINS, values, strict=True), category=category)
            for values in zip(*columns, strict=True)
        )
    assert learner.observations == 100_000
    for traits, (category, joint, probability) in zip(EXAMPLES, PUBLISHED_SCORES, strict=True):
        (best,) = learner.score(traits, top=1, scorer="naive", smoothing=0, explain=True)
        assert (best.category, best.joint) == (category, pytest.approx(joint, rel=1e-9))
        assert best.probability == pytest.approx(probability, abs=1e-6)


def test_naive_reproduces_the_detectives_and_brutes_example():
    learner = Learner("Class", ["Tall", "Slim", "Smart"])
    for name, total, tall, slim, smart in (("Detective", 20, 10, 10, 15), ("Brute", 30, 25, 5, 5)):
        learner.observe_many(
            {"Class": name, "Tall": row < tall, "Slim": row < slim, "Smart": row < smart}
            for row in range(total)
        )
    traits = {"Tall": True, "Slim": "TRUE"}
    scores = learner.score(traits, scorer="naive", smoothing=0, explain=True)
    assert get_probabilities(scores) == pytest.approx({"Detective": 6 / 11, "Brute": 5 / 11})
    assert [score.evidence_ratio for score in scores] == pytest.approx([10 / 21, 25 / 63])
    factor = learner.factor("Slim")
    brute_count = factor.value_for(Class="Brute")
    assert factor.value_for(Slim=False, Class="Brute") / brute_count == pytest.approx(5 / 6)
