import hashlib
import json
import math
import multiprocessing
import threading
import time
from collections import Counter
from datetime import UTC, date, datetime
from pathlib import Path
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from scripts.servers import wait_until
from streamnb import Decider, Learner, StreamnbError
from streamnb.decisions import log as log_module
from streamnb.decisions.choice import choose_promotion
from streamnb.decisions.log import DecisionLog, FileSink
from streamnb.decisions.promotions import read_promotions
from streamnb.decisions.schemas import DecisionRecord
from streamnb.decisions.settings import BoxSettings, parse_experiment
from streamnb.errors import ConfigError, InputFileError, QueryError
from streamnb.settings import ModelSettings

# By popularity, the probabilities are 0.5, 0.3 and 0.2, so books have the highest expected value.
EVENTS = [{"category": name} for name in ["toys"] * 5 + ["books"] * 3 + ["games"] * 2]
PROMOTIONS = "category,value,banner\ntoys,1,t\nbooks,2,b\ngames,2,g\nkites,9,k\n"
EXPERIMENT = {"name": "spring", "arms": {"basket": 0.5, "popularity": 0.3, "none": 0.2}}


@pytest.fixture
def create_decider(tmp_path):
    deciders = []

    def create(promotions=PROMOTIONS, learner=None, experiment=None, log=None, **box):
        if learner is None:
            (learner := Learner("category", ["age"])).observe_many(EVENTS)
        (path := tmp_path / "promotions.csv").write_text(promotions)
        deciders.append(Decider(learner, {"home": {"promotions": path, **box}}, experiment, log))
        return deciders[-1]

    yield create
    for decider in deciders:
        decider.close()


def read_records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize(
    ("box", "request_fields", "expected"),
    [
        ({}, {}, "books"),
        ({"exclude": ["BOOKS"]}, {}, "toys"),
        ({"promotions": "category,banner\nKites,K\nkites,k"}, {"cart": ["kites"]}, None),
        ({}, {"shown": ["books", "toys"]}, "games"),
        ({}, {"cart": ["books", "toys", "games"]}, "kites"),
        ({}, {"cart": ["Kites"], "shown": ["games", "toys", "books", "games"]}, "toys"),
        ({"exclude": ["kites"]}, {"cart": ["books", "toys", "games"], "shown": ["toys"]}, None),
    ],
)
def test_the_best_eligible_category_is_chosen(create_decider, box, request_fields, expected):
    decision = create_decider(**box).decide("home", **request_fields)
    assert (decision.category, decision.propensity, decision.arm) == (expected, 1.0, None)
    assert decision.promotion == (expected and {"banner": expected[0]})


@pytest.mark.parametrize("category_count", [30, 900])
@pytest.mark.parametrize("cart", [None, ["c3"]])
def test_a_decision_equals_the_best_product_of_score_and_value(
    create_decider, category_count, cart
):
    rng, learner = np.random.default_rng(0), Learner("c", ["who"], customer="who", lines="items")
    learner.observe_many(
        {"who": n % 20, "items": [{"c": f"c{(n % 20 + k) % category_count}"} for k in categories]}
        for n, categories in enumerate(rng.zipf(1.1, (2_000, 4)).tolist())
    )
    values = {f"c{index}": rng.uniform(1, 5) for index in range(0, category_count, 3)}
    rows = "".join(f"{name},{value}\n" for name, value in values.items())
    decider = create_decider(f"category,value\n{rows}", learner)
    for traits in [{}, *({"who": customer} for customer in range(20))]:
        scores = learner.score(traits, top=10_000, cart=cart)
        best = max(scores, key=lambda score: score.probability * values.get(score.category, 0))
        decision = decider.decide("home", traits, cart=cart)
        assert (decision.category, decision.probability) == (best.category, best.probability)


@given(
    st.lists(
        st.tuples(st.sampled_from([0, 0.1, 0.2]), st.integers(0, 2), st.booleans()), max_size=6
    ),
    st.sampled_from([0.0, 0.25, 1.0]),
)
def test_a_propensity_is_the_share_of_draws_that_give_its_promotion(promotions, explore):
    probabilities, values, is_omitted = np.array([(0.0, 1, False), *promotions]).T.copy()
    arguments = probabilities, np.arange(len(values)), values, np.flatnonzero(is_omitted), explore
    choices = Counter(choose_promotion(*arguments, (step + 0.5) / 1_680) for step in range(1_680))
    assert not any(is_omitted[index] for index, _, _ in choices)
    for (_, _, propensity), count in choices.items():
        assert propensity == pytest.approx(count / 1_680)


def test_logged_propensities_match_observed_frequencies(create_decider, tmp_path):
    decider = create_decider(log=tmp_path / "log.jsonl", explore=0.3)
    for _ in range(20_000):
        decider.decide("home", shown=["games"])
    decider.close()
    records = read_records(tmp_path / "log.jsonl")
    counts = Counter((record["category"], round(record["propensity"], 9)) for record in records)
    assert counts.keys() == {("books", 0.8), ("toys", 0.1), ("kites", 0.1)}
    assert len({record["decision_id"] for record in records}) == 20_000
    for (_, propensity), count in counts.items():
        assert abs(count - 20_000 * propensity) < 6 * math.sqrt(20_000 * propensity)


def test_an_empty_model_decides_by_value_until_it_learns(create_decider):
    decider = create_decider(learner=(learner := Learner("category", ["age"])), exclude=["kites"])
    decisions = [decider.decide("home", {"age": "old"}) for _ in range(60)]
    observed = {(item.category, item.probability, item.propensity) for item in decisions}
    assert observed == {("books", None, 0.5), ("games", None, 0.5)}
    assert "by value alone" in decisions[0].notes[0]
    learner.observe({"category": "Toys"})
    assert (decider.decide("home").category, decider.decide("home").notes) == ("Toys", [])


def test_promotions_exclusions_and_carts_follow_aliases(create_decider):
    (learner := Learner("category", aliases={"novels": "books"})).observe_many(EVENTS)
    promotions = "category,value\nnovels,2\ntoys,1\n"
    assert create_decider(promotions, learner).decide("home").category == "books"
    assert create_decider(promotions, learner, exclude=["books"]).decide("home").category == "toys"
    assert create_decider(promotions, learner).decide("home", cart=["novels"]).category == "toys"


def test_a_promotion_runs_from_its_start_to_its_end(create_decider, monkeypatch):
    (learner := Learner("category", timezone="Europe/Berlin")).observe_many(EVENTS)
    rows = [
        "toys,,,1,always",
        "toys,2027-03-20,2027-03-28,1,spring",
        "toys,2027-03-25 12:00,,0,low",
    ]
    decider = create_decider("\n".join(["category,start,end,value,name", *rows]), learner)
    for text, name in [
        ("2027-03-19 23:59", "always"),
        ("2027-03-20 00:00", "spring"),
        ("2027-03-28 23:59", "spring"),  # the day on which summer time begins
        ("2027-03-29 00:00", "always"),
    ]:
        now = datetime.fromisoformat(text).replace(tzinfo=ZoneInfo("Europe/Berlin")).timestamp()
        monkeypatch.setattr(time, "time", lambda now=now: now)
        assert decider.decide("home").promotion == {"name": name}


def test_a_changed_file_is_reloaded_and_an_invalid_one_is_not(create_decider, tmp_path, caplog):
    decider, path = create_decider(), tmp_path / "promotions.csv"
    for break_file in (lambda: path.write_text("category,value\ntoys,much\n"), path.unlink):
        break_file()
        assert "previous version" in wait_until(lambda: decider.decide("home").notes, "a note")[0]
        assert decider.decide("home").category == "books"
        path.write_text(PROMOTIONS)
        wait_until(lambda: not decider.decide("home").notes, "the valid file")
    assert "promotions.csv, line 2: value is not a number: 'much'" in caplog.text
    path.write_text("category\ngames\n")
    wait_until(lambda: decider.decide("home").category == "games", "the new promotion")


def read_text_promotions(tmp_path, text, **box):
    (path := tmp_path / "promotions").write_text(text)
    return read_promotions(path, BoxSettings("", **box), ModelSettings("department"))


@pytest.mark.parametrize(
    ("text", "box"),
    [
        ("category,start,end,value,name\ntoys,2027-02-13,2027-02-14,1.5,train\nTotal,,,1.5,\n", {}),
        (
            "Offers\n\nDepartment;Start Date;END;Value;name\n;;;;\n"
            " toys;13.02.2027;14.02.2027;1,50 €;train",
            {},
        ),
        (
            "Aisle\tFrom\tend\tvalue\tname\ntoys\t2/13/2027\tFeb 14, 2027\t$1.50\ttrain\n",
            {"columns": {"category": "aisle", "start": "From"}},
        ),
        (
            '[{"category": "toys", "start": "2027-02-13", "end": "2027-02-15T00:00:00Z",'
            ' "value": 1.5, "name": "train"}]',
            {},
        ),
    ],
)
def test_representations_of_a_promotions_file_are_equal(tmp_path, text, box):
    start, end = (datetime(2027, 2, day, tzinfo=UTC).timestamp() for day in (13, 15))
    expected = [("toys", start, end, 1.5, {"name": "train"})]
    assert read_text_promotions(tmp_path, text, **box) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [("9999-12-31", math.inf), ("31.12.9999", math.inf), ("1798761600000", 1_798_761_600)],
)
def test_an_end_may_be_a_sentinel_or_an_epoch_time(tmp_path, text, expected):
    assert read_text_promotions(tmp_path, f"category,Valid until\ntoys,{text}\n")[0].end == expected


def test_typed_columns_of_a_parquet_file_pass_through_as_json(tmp_path):
    table = pa.table({"category": [7], "end": [date(2027, 2, 14)], "added": [date(2027, 1, 1)]})
    parquet.write_table(table, path := tmp_path / "promotions.parquet")
    end = datetime(2027, 2, 15, tzinfo=UTC).timestamp()
    expected = [("7", -math.inf, end, 1.0, {"added": "2027-01-01"})]
    assert read_promotions(path, BoxSettings(""), ModelSettings("category")) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("product,value\ntrain,1\n", "no column 'department'"),
        ("category,name\ntoys,a\n,b\n", "line 3: category is blank"),
        ("category,end\ntoys,01/02/2027\n", "line 2: end could have the day or the month first"),
        ("category,start,end\ntoys,2027-02-02,2027-02-01\n", "line 2: end is not after start"),
        ("category,value\ntoys,#N/A\n", "line 2: value is a spreadsheet's error"),
        ("category,value,value\ntoys,1,2\n", "promotions: Several columns"),
        ("category,value\ntoys,-1\n", "line 2: value is -1"),
        ("category,value\ntoys,1,2\n", "line 2: the row has 3 cells"),
        ('{"category": "toys"}\n{"category"\n', "line 2: the row is not a JSON object"),
    ],
)
def test_an_invalid_promotions_file_names_the_cause(tmp_path, text, message):
    with pytest.raises(InputFileError, match=message):
        read_text_promotions(tmp_path, text)


def test_an_arm_is_the_documented_hash_whatever_the_order_of_the_shares(create_decider):
    reversed_arms = dict(reversed(EXPERIMENT["arms"].items()))
    first, second = (
        create_decider(experiment=EXPERIMENT | {"arms": arms})
        for arms in (EXPERIMENT["arms"], reversed_arms)
    )
    for visitor in range(300):
        fraction = int(hashlib.sha256(b"spring:%d" % visitor).hexdigest()[:16], 16) / 2**64
        expected = "basket" if fraction < 0.5 else "none" if fraction < 0.7 else "popularity"
        decision = first.decide("home", visitor=visitor)
        assert decision.arm == second.decide("home", visitor=f" {visitor}").arm == expected
        assert (decision.category is None) == (expected == "none")


def test_a_request_outside_the_period_or_without_a_visitor_has_no_arm(create_decider):
    for period in ({"start": "2999-01-01"}, {"end": date(2020, 1, 1)}):
        assert create_decider(experiment=EXPERIMENT | period).decide("home", visitor=1).arm is None
    decision = create_decider(experiment=EXPERIMENT).decide("home", visitor="undefined")
    assert (decision.arm, decision.category) == (None, "books")
    assert "no visitor" in decision.notes[0]


@pytest.mark.parametrize(
    ("fields", "field"),
    [
        ({"box": "hom"}, "box"),
        ({"traits": {"aeg": 1}}, "aeg"),
        ({"cart": "toys"}, "cart"),
        ({"shown": ["toys"] * 1_001}, "shown"),
    ],
)
def test_an_invalid_request_names_its_field_in_every_arm(create_decider, fields, field):
    decider = create_decider(experiment=EXPERIMENT)
    for visitor in range(20):
        with pytest.raises(QueryError) as caught:
            decider.decide(**{"box": "home", "visitor": visitor} | fields)
        assert caught.value.field == field


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"arms": {"baskets": 0.5, "none": 0.5}}, "Did you mean 'basket'"),
        ({"arms": {"basket": 80, "none": 20}}, "a sum of 1"),
        ({"arms": {"basket": 1, "none": 0}}, "two or more"),
        ({"control": "blend"}, "not an arm"),
        ({"start": "yesterday"}, "relative time"),
        ({"start": "2027-02-02", "end": "2027-02-01"}, "not after"),
    ],
)
def test_invalid_experiment_settings_name_the_cause(settings, message):
    with pytest.raises(ConfigError, match=message):
        parse_experiment(EXPERIMENT | settings, ZoneInfo("UTC"))


def create_record(number):
    return DecisionRecord(str(number), 1.0, "home", "spring", *[None] * 6, 1.0, None)


class ControlledSink:
    def __init__(self):
        self.records, self.failure_count, self.is_released = [], 1, threading.Event()

    def write_records(self, records):
        self.is_released.wait()
        if self.failure_count:
            self.failure_count -= 1
            raise RuntimeError("A library failed.")
        self.records += map(json.loads, records)

    def close(self):
        pass


def test_a_blocked_sink_delays_nothing_and_its_drops_are_logged_later(monkeypatch):
    monkeypatch.setattr(log_module, "RETRY_INTERVAL_SECONDS", 0)
    sink = ControlledSink()
    (log := DecisionLog(lambda: sink, buffer_mib=0.01)).start()
    for number in range(1_000):
        log.append(create_record(number))
    kept_count = log.buffered_count
    assert 40 < kept_count == 1_000 - log.dropped_count < 70
    sink.is_released.set()
    wait_until(lambda: len(sink.records) > kept_count, "the buffer and the drops")
    log.append(create_record("last"))
    log.close()
    *decisions, drops, last = sink.records
    assert [record["decision_id"] for record in decisions] == list(map(str, range(kept_count)))
    assert (drops["dropped"], drops["experiment"]) == (1_000 - kept_count, "spring")
    assert (last["decision_id"], log.error) == ("last", None)


def test_an_unwritable_log_fails_no_decision(create_decider, tmp_path, caplog):
    decider = create_decider(log=tmp_path / "promotions.csv" / "log.jsonl")
    assert decider.decide("home").category == "books"
    decider.close()
    assert "1 decisions could not be logged" in caplog.text


def test_a_file_sink_ends_a_torn_line_and_reports_a_full_disk(tmp_path):
    (path := tmp_path / "log.jsonl").write_bytes(b'{"torn')
    for record in (b"1", b"2"):
        FileSink(path).write_records([record])
    assert path.read_bytes() == b'{"torn\n1\n2\n'
    with pytest.raises(StreamnbError, match="No space left"):
        FileSink(Path("/dev/full")).write_records([b"1"])


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_forked_processes_log_their_own_decisions_once(create_decider, tmp_path):
    decider = create_decider(log=tmp_path / "log.jsonl")
    decider.decide("home", visitor="parent")
    for visitor in ("first", "second"):
        context = multiprocessing.get_context("fork")
        process = context.Process(target=decider.decide, args=["home"], kwargs={"visitor": visitor})
        process.start()
        process.join()
    decider.close()
    with pytest.raises(StreamnbError, match="closed"):
        decider.decide("home")
    records = read_records(tmp_path / "log.jsonl")
    assert sorted(record["visitor"] for record in records) == ["first", "parent", "second"]
    assert len({record["decision_id"] for record in records}) == 3
