import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamnb import Factor, Variable

CELLS = list(itertools.product("ab", "xyz"))


@given(st.lists(st.sampled_from(CELLS), min_size=1, max_size=40))
def test_probabilities_equal_the_running_average_after_every_observation(observations):
    factor = Factor([Variable("one", "ab"), Variable("two", "xyz")])
    expected = dict.fromkeys(CELLS, 0.0)
    for count, observed in enumerate(observations, 1):
        factor.observe(one=observed[0], two=observed[1])
        expected = {
            cell: (p * (count - 1) + (cell == observed)) / count for cell, p in expected.items()
        }
        assert {tuple(values.values()): p for values, p in factor.entries()} == pytest.approx(
            expected
        )
        assert factor.sum() == pytest.approx(1)


def test_an_invalid_value_leaves_the_factor_unchanged():
    factor = Factor([Variable("city"), Variable("toss", ["heads", "tails"])])
    factor.observe(city="Oslo", toss="heads")
    before = factor.table()
    with pytest.raises(ValueError, match="toss cannot be 'edge'"):
        factor.observe(city="Rome", toss="edge")
    assert factor.table() == before
    assert factor.variables[0].values == ["Oslo"]


def test_omitted_variables_are_marginalized():
    factor = Factor([Variable("city"), Variable("toss")])
    for city, toss in [("Oslo", "heads"), ("Oslo", "tails"), ("Rome", "heads"), ("Rome", "heads")]:
        factor.observe(city=city, toss=toss)
    assert factor.value_for(toss="heads") == 3 / 4
    assert factor.value_for(city="Rome", toss="tails") == 0
