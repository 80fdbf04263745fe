import math
import random
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamnb import Learner, limits
from streamnb.errors import (
    ConfigError,
    ConflictError,
    EmptyModelError,
    InputFileError,
    InvalidEventError,
    LimitExceededError,
    QueryError,
)
from streamnb.state.shard import Shard
from tests.support import SAMPLE_EVENTS, count_lines, get_probabilities

SCORERS = ["blend", "naive", "joint", "popularity"]
event_lists = st.lists(
    st.fixed_dictionaries(
        {"age": st.sampled_from(["young", "old", None]), "category": st.sampled_from("abc")}
    ),
    min_size=1,
)


def create_categorical_frame(rows):
    return pd.DataFrame(rows, dtype="category")


def train_learner(rows=SAMPLE_EVENTS, traits=("age",), **settings):
    learner = Learner(target="category", traits=traits, **settings)
    learner.observe_many(rows)
    return learner


@pytest.mark.parametrize(
    ("traits", "toys"),
    [
        ({}, 3 / 5),
        ({"age": "young"}, 18 / 23),
        ({"age": "old"}, 4 / 9),
        ({"age": "ancient"}, 3 / 5),
    ],
)
def test_naive_probabilities_equal_a_hand_calculation(traits, toys):
    assert get_probabilities(train_learner().score(traits, scorer="naive"))[
        "toys"
    ] == pytest.approx(toys)


def test_new_query_values_are_unseen_and_do_not_modify_the_model(tmp_path):
    learner = train_learner()
    learner.export(tmp_path / "before")
    assert all(
        learner.answer({"age": f"new {number}"}).unseen == ["age"] for number in range(1_000)
    )
    learner.export(tmp_path / "after")
    assert (tmp_path / "before").read_bytes() == (tmp_path / "after").read_bytes()
    assert len(learner.scorer.schema.vocabularies[0].texts) == 3


def test_a_case_variant_of_a_known_value_is_reported():
    assert train_learner().answer({"age": "Young"}).notes == [
        "age=Young is unseen, but young is known. Case matters."
    ]


def test_a_loaded_model_learns_a_new_category(tmp_path):
    train_learner().save(tmp_path)
    learner = Learner.load(tmp_path)
    learner.observe({"age": "old", "category": "games"})
    learner.save(tmp_path)
    scores = get_probabilities(Learner.load(tmp_path).score({"age": "young"}))
    assert (len(scores), sum(scores.values())) == (3, pytest.approx(1))


@given(event_lists, st.randoms())
def test_any_order_chunking_or_split_gives_the_same_counts(rows, rng):
    rng.shuffle(rows)
    split_index, incremental = rng.randint(0, len(rows)), Learner("category", ["age"])
    for row in rows[:split_index]:
        incremental.observe(row)
    for merged in (
        incremental + train_learner(rows[split_index:]),
        train_learner(rows[split_index:]) + incremental,
    ):
        assert merged.factor("age").counts() == count_lines(rows, "age")
        assert merged.score({"age": "old"}, scorer="naive") == train_learner(rows).score(
            {"age": "old"}, scorer="naive"
        )


def test_shared_history_and_different_models_do_not_merge(tmp_path):
    (learner := train_learner()).save(tmp_path)
    with pytest.raises(ConflictError, match="count twice"):
        learner + Learner.load(tmp_path)
    with pytest.raises(ConfigError, match="different models"):
        learner + train_learner(traits=["sex"])
    with pytest.raises(ConflictError, match="another model"):
        train_learner().save(tmp_path)


def test_an_unknown_trait_counts_for_the_prior_only():
    learner = train_learner(
        [
            *SAMPLE_EVENTS,
            *(
                {"category": "books"} | age
                for age in ({"age": None}, {"age": math.nan}, {"age": ""}, {})
            ),
        ]
    )
    assert learner.factor().counts() == {("books",): 6, ("toys",): 3}
    assert learner.factor("age").value_for(age="old", category="books") == 2 / 5
    books, toys = 6 / 9 * 3 / 4, 3 / 9 * 2 / 5
    assert get_probabilities(learner.score({"age": "old"}, scorer="naive"))[
        "books"
    ] == pytest.approx(books / (books + toys))


def test_scoring_an_empty_model_raises():
    with pytest.raises(EmptyModelError, match="Nothing learned yet"):
        Learner("category", ["age"]).score({"age": "old"})


@pytest.mark.parametrize("scorer", SCORERS)
def test_probabilities_are_identical_after_a_save_and_an_export(tmp_path, scorer):
    rng = random.Random(1)
    rows = [
        {
            "age": rng.choice("abc"),
            "sex": rng.choice("mf"),
            "category": rng.choice("uvwxyz"),
            "at": 1.7e9 + 3_000 * index,
        }
        for index in range(2_000)
    ]
    learner = train_learner(
        rows, ["age", "sex"], factors=[["age", "sex"]], time="at", half_life="20d"
    )
    expected = learner.score({"age": "a"}, scorer=scorer)
    learner.save(tmp_path / "store")
    learner.export(tmp_path / "file")
    assert [
        Learner.load(tmp_path / name).score({"age": "a"}, scorer=scorer)
        for name in ("store", "file")
    ] == [expected] * 2


@pytest.mark.parametrize(
    "table",
    [list, pd.DataFrame, pl.DataFrame, pa.Table.from_pylist, create_categorical_frame],
)
def test_tables_learn_and_score_as_dicts_do(table):
    rows = [*SAMPLE_EVENTS, {"age": None, "category": "toys"}]
    learner = train_learner(table(rows))
    assert learner.factor("age").counts() == count_lines(rows, "age")
    assert learner.score_many(table(rows), top=1) == [
        learner.score({"age": row["age"]}, top=1) for row in rows
    ]


def test_a_pandas_column_may_mix_types_and_its_header_any_case():
    frame = pd.DataFrame(
        {"AGE ": [3, "3.0", "007", None], "Category": "a", "other": [[], {}, 1, "x"]}
    )
    assert train_learner(frame).factor("age").counts() == {("3", "a"): 2, ("007", "a"): 1}


@pytest.mark.parametrize(
    ("event", "reason"),
    [
        ({"age": "old"}, "no category"),
        ({"category": " "}, "no category"),
        ({"category": "NaN"}, "no category"),
        ({"category": "toys", "age": ["old"]}, "age is a list"),
        ({"category": "toys", "age": "x" * 1_001}, "age is longer"),
        ("toys", "not an object"),
    ],
)
def test_an_invalid_event_raises_immediately_and_counts_nothing(event, reason):
    learner = train_learner()
    with pytest.raises(InvalidEventError, match=reason):
        learner.observe(event)
    assert learner.tallies == train_learner().tallies


def test_observe_takes_numpy_values_and_keeps_no_reference():
    learner, event = Learner("category", ["age"]), {"age": 2**70, "category": "toys"}
    learner.observe(event)
    event["age"] = np.int64(7)
    learner.observe(event)
    assert learner.factor("age").counts() == {(str(2**70), "toys"): 1, ("7", "toys"): 1}


def test_observe_many_returns_rejected_rows_and_raises_if_all_are_rejected():
    learner = train_learner()
    assert learner.observe_many([SAMPLE_EVENTS[0], {"age": "old"}]) == [
        (1, "the event has no category")
    ]
    with pytest.raises(InvalidEventError, match="No event could be learned"):
        learner.observe_many([{"Category": "toys"}])
    with pytest.raises(InputFileError, match="no column for 'age'"):
        learner.observe_many(pd.DataFrame({"agee": [1], "category": ["a"]}))


def test_the_joint_scorer_marginalizes_omitted_traits():
    rows = [
        row | {"sex": sex}
        for row, sex in zip(SAMPLE_EVENTS, ["m", "f", "m", None, "m"], strict=True)
    ]
    learner = train_learner(rows, ["age", "sex"], factors=[["sex", "age"]])
    assert get_probabilities(learner.score({"age": "old"}, scorer="joint")) == pytest.approx(
        {"books": 2 / 3, "toys": 1 / 3}
    )
    assert get_probabilities(learner.score({"age": "old", "sex": "m"}, scorer="joint")) == {
        "books": 0.5,
        "toys": 0.5,
    }
    assert get_probabilities(learner.score({"age": "old", "sex": "f"}, scorer="joint")) == {
        "toys": 0.6,
        "books": 0.4,
    }
    with pytest.raises(QueryError, match="no such factor"):
        train_learner(rows, ["age", "sex"]).score(scorer="joint")


def test_query_options_filter_and_order_without_changing_probabilities():
    learner = train_learner(
        [
            *SAMPLE_EVENTS,
            {"age": "old", "category": "atlases"},
            {"age": "old", "category": "zithers"},
        ]
    )

    def list_categories(**options):
        return [
            score.category for score in learner.score({"age": "young"}, scorer="naive", **options)
        ]

    assert list_categories() == ["toys", "books", "atlases", "zithers"]
    assert list_categories(among=["zithers", "books", "new"], exclude=["books"]) == ["zithers"]
    assert list_categories(among=[]) == list_categories(top=0) == []
    assert list_categories(exclude_bought="age") == ["books", "atlases", "zithers"]
    assert list_categories(rank_by="lift", min_support=0) == ["toys", "atlases", "zithers", "books"]
    assert list_categories(rank_by="lift", min_support=2) == ["toys", "books"]
    answer = learner.answer(among=["books", "new"], scorer="popularity")
    assert (list(answer.scores[0]), answer.unknown_categories) == (
        ["books", pytest.approx(2 / 7), pytest.approx(1)],
        ["new"],
    )
    for invalid_options in (
        {"top": -1},
        {"scorer": "best"},
        {"amung": []},
        {"smoothing": math.nan},
        {"among": "toys"},
    ):
        with pytest.raises(QueryError, match=next(iter(invalid_options))):
            learner.score(**invalid_options)
    with pytest.raises(QueryError, match="Did you mean 'age'"):
        learner.score({"agee": "old"})


def test_an_explanation_has_each_traits_share_and_counts():
    (best,) = train_learner().score({"age": "young"}, top=1, scorer="naive", explain=True)
    (reason,) = best.reasons
    assert (reason.traits, reason.share, reason.count, reason.total) == ({"age": "young"}, 1, 2, 2)
    assert reason.effect == pytest.approx(math.log(best.lift))


def test_bins_are_closed_on_the_left():
    learner = train_learner(
        [{"spend": spend, "category": "a"} for spend in (9.99, 10, "49,90", 50, None)],
        ["spend"],
        bins={"spend": [10, 50]},
    )
    assert learner.factor("spend").counts() == {
        ("< 10", "a"): 1,
        ("[10, 50)", "a"): 2,
        (">= 50", "a"): 1,
    }
    assert learner.score({"spend": 10}, explain=True)[0].reasons[0].traits == {"spend": "[10, 50)"}


def test_time_traits_follow_the_zone_and_are_filled_in_at_query_time(monkeypatch):
    rows = [
        {"at": "2024-07-01T02:30:00Z", "category": "night"},
        {"at": "2024-07-01 12:00", "category": "lunch"},
    ]
    learner = train_learner(
        rows, [], time="at", time_traits=["hour", "weekday", "month"], timezone="America/New_York"
    )
    assert learner.factor("hour").counts() == {("22", "night"): 1, ("12", "lunch"): 1}
    assert learner.factor("weekday").counts() == {("sunday", "night"): 1, ("monday", "lunch"): 1}
    monkeypatch.setattr("time.time", lambda: 1719801000 + 7 * 86_400)
    assert learner.score(scorer="naive") == learner.score(
        {"hour": 22, "weekday": "sunday", "month": 7}, scorer="naive"
    )


def test_a_query_waits_for_a_partially_applied_batch(monkeypatch):
    learner = Learner("category", ["age"], lines="items")
    order = {"age": "old", "items": [{"category": "a"}, {"category": "b"}, {"category": "b"}]}
    learner.observe_many([order])
    learner.answer({"age": "old"}, scorer="joint")  # compiles the kernels
    add_orders, futures = Shard.count_orders, []

    def add_orders_around_query(shard, orders, *arguments):
        add_orders(shard, orders.slice(0, 1), *arguments)
        futures.append(executor.submit(learner.answer, {"age": "old"}, scorer="joint"))
        wait(futures, timeout=0.2)  # a query that ignores the lock completes here
        add_orders(shard, orders.slice(1, len(orders)), *arguments)

    monkeypatch.setattr(Shard, "count_orders", add_orders_around_query)
    with ThreadPoolExecutor(1) as executor:
        learner.observe_many([order, {"age": "old", "items": [{"category": "a"}] * 2}])
    answer = futures[0].result()
    assert (answer.observations, get_probabilities(answer.scores)) == (8, {"a": 0.5, "b": 0.5})


@pytest.mark.parametrize("table", [list, pa.Table.from_pylist, create_categorical_frame])
def test_values_of_rejected_events_enter_no_vocabulary(monkeypatch, table):
    monkeypatch.setattr(limits, "MAX_CATEGORIES", 2)
    learner = Learner("category", ["age", "spend"], bins={"spend": [9]})
    rows = [{"age": f"age {index}", "category": f"c{index}", "spend": "x"} for index in range(5)]
    rows[3]["spend"] = "1"
    rows.append({"age": "age 5", "category": None, "spend": "10"})
    assert [row for row, _ in learner.observe_many(table(rows))] == [0, 1, 2, 4, 5]
    with pytest.raises(InvalidEventError):
        learner.observe(rows[0])
    schema = learner.scorer.schema
    texts = [vocabulary.texts[1:] for vocabulary in (schema.categories, *schema.vocabularies)]
    assert texts == [["c3"], ["age 3"], ["< 9"]]
    learner.observe(rows[0] | {"spend": 1})
    assert learner.factor("age").counts() == {("age 3", "c3"): 1, ("age 0", "c0"): 1}


@pytest.mark.parametrize("lines", [None, "items"])
@pytest.mark.parametrize("table", [None, list, pa.Table.from_pylist])
def test_the_category_limit_raises_at_its_event_and_keeps_earlier_ones(
    monkeypatch, tmp_path, table, lines
):
    monkeypatch.setattr(limits, "MAX_CATEGORIES", 5)
    learner, categories = Learner("category", ["age"], lines=lines), "abacdeafb"
    events = [{"age": name, "category": name, "items": [{"category": name}]} for name in categories]
    if table is None:
        for event in events[:7]:
            learner.observe(event)
    with pytest.raises(LimitExceededError, match="category has more than 5"):
        learner.observe_many(table(events)) if table else learner.observe(events[7])
    assert learner.answer({"age": "f"}).unseen == ["age"]
    learner.observe(events[8])
    learner.save(tmp_path)
    expected = {("a",): 3, ("b",): 2, ("c",): 1, ("d",): 1, ("e",): 1}
    assert Learner.load(tmp_path).factor().counts() == expected


def test_one_order_with_too_many_new_categories_raises(monkeypatch):
    monkeypatch.setattr(limits, "MAX_CATEGORIES", 3)
    learner = Learner("category", lines="items")
    learner.observe({"items": [{"category": "a"}, {"category": "b"}]})
    with pytest.raises(LimitExceededError):
        learner.observe({"items": [{"category": "c"}, {"category": "d"}]})
    assert learner.factor().counts() == {("a",): 1, ("b",): 1}


def test_pandas_series_and_intervals_are_accepted_and_rounded_ids_rejected():
    frame = pd.DataFrame({"age": pd.cut([5, 15], [0, 10, 20]), "category": ["a", "b"]})
    assert train_learner(frame).score(frame.iloc[1][["age"]], scorer="naive")[0].category == "b"
    rounded = pd.DataFrame({"age": [820982911946154501, None], "category": "a"})
    assert "lost digits" in Learner("category", ["age"]).observe_many(rounded)[0][1]
