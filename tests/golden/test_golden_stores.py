"""Stores and exports that release 21466b2 wrote in format 1 must open and continue unchanged.

generate_v1.py describes the cases. These tests use only interfaces that were public in that
release, and run on temporary copies. None connects to a broker.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from streamnb import Learner
from streamnb_kafka.replay import learner_at
from tests.golden.model_state import (
    append_file,
    copy_case,
    get_model_state,
    get_state_without_blend,
)

GOLDEN_DIRECTORY = Path(__file__).parent / "v1"
CASE_NAMES = ("duplicate_window", "file_log", "kafka", "learned_files")
EXPECTED = {
    name: json.loads((GOLDEN_DIRECTORY / name / "expected.json").read_bytes())
    for name in CASE_NAMES
}
NAMED_SNAPSHOTS = [(case, name) for case in CASE_NAMES for name in EXPECTED[case]["named"]]
EXPIRED_MODIFICATION_TIME = 1_000_000_000  # in 2001, before every retention period


def flatten_json(value, path=()):
    """Return the scalars and empty containers of a JSON value, keyed by their paths."""
    if not (isinstance(value, dict | list) and value):
        return {path: repr(value) if isinstance(value, dict | list) else value}
    children = value.items() if isinstance(value, dict) else enumerate(value)
    return {
        leaf_path: leaf
        for key, child in children
        for leaf_path, leaf in flatten_json(child, (*path, key)).items()
    }


def is_redefined(path):
    """The release split the blend's terms by factor, and did not withhold each trait."""
    return path[:2] == ("explanations", "blend") and path[-1] in ("effect", "share")


def assert_json_close(actual, expected):
    actual, expected = (
        {path: leaf for path, leaf in flatten_json(value).items() if not is_redefined(path)}
        for value in (actual, expected)
    )
    assert actual == {
        path: pytest.approx(leaf, rel=1e-9, abs=1e-12) if isinstance(leaf, float) else leaf
        for path, leaf in expected.items()
    }


def select_fields(actual, expected):
    """Return the fields of `actual` that `expected` has: a later release may add others."""
    return {name: actual[name] for name in expected}


def get_count_changes(before, after, *traits):
    old, new = before.factor(*traits).counts(), after.factor(*traits).counts()
    changes = {cell: new.get(cell, 0) - old.get(cell, 0) for cell in old | new}
    return {cell: change for cell, change in changes.items() if change}


def get_values(learner, *traits):
    """Return the values of the first of `traits` that have counts, or else the categories."""
    return {cell[0] for cell in learner.factor(*traits).counts()}


class GoldenCase:
    """A temporary copy of one case."""

    def __init__(self, name, parent_directory):
        self.directory = copy_case(GOLDEN_DIRECTORY / name, parent_directory / name)
        self.expected = EXPECTED[name]

    def run_json(self, *arguments):
        environment = {
            name: value for name, value in os.environ.items() if not name.startswith("STREAMNB_")
        }
        result = subprocess.run(
            [sys.executable, "-m", "streamnb_kafka", *arguments, "--json"],
            cwd=self.directory,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=600,
        )
        assert result.returncode == 0, result.stderr.decode()
        return json.loads(result.stdout)

    def load_learner(self, snapshot=None):
        return Learner.load(self.directory / "snapshots", snapshot)

    def append_unlearned_input(self):
        for path in (self.directory / "unlearned").iterdir():
            append_file(path, self.directory / path.name)

    def assert_state(self, learner, expected_state):
        """Compare counts and scores, with the blend's only if `expected_state` has them."""
        has_blend = "blend" in expected_state["scores"]
        get_state = get_model_state if has_blend else get_state_without_blend
        assert_json_close(get_state(learner, self.expected["probe"]), expected_state)


@pytest.fixture
def case(case_name, tmp_path):
    return GoldenCase(case_name, tmp_path)


@pytest.mark.parametrize("case_name", CASE_NAMES)
def test_live_model_has_recorded_counts_and_scores(case):
    case.assert_state(case.load_learner(), case.expected["live"])


@pytest.mark.parametrize(("case_name", "snapshot_name"), NAMED_SNAPSHOTS)
def test_named_snapshot_has_recorded_counts_and_scores(case, snapshot_name):
    case.assert_state(case.load_learner(snapshot_name), case.expected["named"][snapshot_name])


@pytest.mark.parametrize("case_name", CASE_NAMES)
def test_export_has_recorded_counts_and_scores(case):
    case.assert_state(Learner.load(case.directory / "model.streamnb"), case.expected["export"])


@pytest.mark.parametrize("path", ["snapshots", "model.streamnb"])
@pytest.mark.parametrize("case_name", CASE_NAMES)
def test_basket_scores_a_model_that_has_no_order_counts(case, path):
    learner = Learner.load(case.directory / path)
    for query in case.expected["probe"]["queries"]:
        scores = learner.score(query, top=100, scorer="basket")
        assert {score.category for score in scores} == get_values(learner)
        assert all(0 < score.probability < 1 for score in scores)
        assert learner.score(query, cart=[scores[0].category])[0].category != scores[0].category
    case.assert_state(learner, case.expected["live" if path == "snapshots" else "export"])


@pytest.mark.parametrize("case_name", CASE_NAMES)
def test_new_export_of_store_equals_recorded_export(case):
    case.load_learner().export(case.directory / "new.streamnb")
    case.assert_state(Learner.load(case.directory / "new.streamnb"), case.expected["export"])


@pytest.mark.parametrize("case_name", ["file_log"])
def test_replay_to_time_uses_stored_blend_and_exclusions(case):
    expected = case.expected["learner_at"]
    learner = learner_at(expected["time"], case.directory / "streamnb.toml")
    # The replay reads the later records too, since one of them could have an earlier time.
    tallies = expected["state"]["counts"]["tallies"] | {"refused": 3, "ignored": 10, "left_out": 15}
    counts = expected["state"]["counts"] | {"tallies": tallies}
    case.assert_state(learner, expected["state"] | {"counts": counts})


@pytest.mark.parametrize("case_name", ["file_log"])
def test_replay_snapshot_takes_time_traits_from_its_stored_time(case):
    learner = case.load_learner("replayed")
    (score,) = learner.score({}, top=1, scorer="naive", explain=True)
    assert case.expected["learner_at"]["time"].startswith("2024-03-09T")
    assert [reason.traits for reason in score.reasons] == [{"weekday": "saturday"}]


@pytest.mark.parametrize("case_name", ["file_log", "kafka"])
def test_snapshots_list_has_recorded_summaries(case):
    summaries, expected = case.run_json("snapshots", "list"), case.expected["snapshots_list"]
    assert [select_fields(summary, expected[0]) for summary in summaries] == expected


@pytest.mark.parametrize("case_name", ["file_log", "kafka", "learned_files"])
def test_snapshots_show_has_recorded_settings(case):
    expected = dict(case.expected["snapshots_show"])
    shown = case.run_json("snapshots", "show")
    assert len(shown["amendments"]) == len(expected.pop("amendments"))  # human-readable text
    assert shown["model"].pop("customer") is None
    assert select_fields(shown, expected) == expected


@pytest.mark.parametrize("case_name", ["file_log", "kafka", "learned_files"])
def test_dead_letters_have_recorded_offsets_and_reasons(case):
    listing, expected = case.run_json("dead-letters"), case.expected["dead_letters"]
    fields = ("source", "offset", "reason")  # these reasons are stored, not formatted on reading
    assert listing["total"] == expected["total"] > 0
    assert listing["reasons"] == expected["reasons"]
    assert [select_fields(letter, fields) for letter in listing["latest"]] == [
        select_fields(letter, fields) for letter in expected["latest"]
    ]


@pytest.mark.parametrize("case_name", ["duplicate_window", "file_log", "learned_files"])
def test_verify_recomputes_stored_shards_from_inputs(case):
    result, expected = case.run_json("snapshots", "verify"), case.expected["verify"]
    assert (result["ok"], result["problems"]) == (True, [])
    # The release skipped march.csv, because its lookup table had lost a row.
    added_count = 42 if case.directory.name == "learned_files" else 0
    assert result["records_recomputed"] == expected["records_recomputed"] + added_count > 0
    assert any("0.1.0 learned them, so only the totals" in text for text in result["not_checked"])


@pytest.mark.parametrize("case_name", ["file_log"])
@pytest.mark.parametrize("is_store_expired", [False, True])
def test_worker_continues_file_log(case, is_store_expired):
    """The new rows: one of the open order, a duplicate, one by an erased customer, a new order."""
    before = case.load_learner()
    for path in case.directory.rglob("*") if is_store_expired else ():
        os.utime(path, (EXPIRED_MODIFICATION_TIME, EXPIRED_MODIFICATION_TIME))
    case.append_unlearned_input()

    assert case.run_json("consume", "--until-end")["events"] == 4

    after = case.load_learner()
    assert get_count_changes(before, after) == {("music",): 1, ("garden",): 1, ("toys",): 3}
    # The open order supplies `dee`, and the erased `guest` is not learned.
    assert get_count_changes(before, after, "customer") == {("dee", "music"): 1, ("cy", "toys"): 3}
    assert after.tallies.orders == before.tallies.orders + 2
    assert after.tallies.duplicates == before.tallies.duplicates + 1
    # The two new timestamps confirm the jump only together with the pending order's.
    assert before.answer(scorer="naive").as_of.startswith("2024-03")
    assert after.answer(scorer="naive").as_of.startswith("2024-09")
    case.assert_state(after, case.expected["after_continuation"])
    for name, expected_state in case.expected["named"].items():
        case.assert_state(case.load_learner(name), expected_state)
    # The new records are compared bit for bit, and the totals from offset 0.
    verification = case.run_json("snapshots", "verify")
    assert verification["records_recomputed"] == case.expected["verify"]["records_recomputed"] + 4


@pytest.mark.parametrize("case_name", ["duplicate_window"])
def test_worker_drops_ids_from_both_halves_of_duplicate_window(case):
    before = case.load_learner()
    case.append_unlearned_input()

    assert case.run_json("consume", "--until-end")["events"] == 3

    after = case.load_learner()
    assert (after.observations, after.tallies.duplicates) == (before.observations + 1, 2)
    case.assert_state(after, case.expected["after_continuation"])


@pytest.mark.parametrize("case_name", ["learned_files"])
def test_learn_skips_known_file_and_continues_grown_file(case):
    case.append_unlearned_input()

    result = case.run_json("learn", "march.csv", "april.csv")

    assert [file["outcome"] for file in result["files"]] == ["already learned", "grew"]
    assert "Erika" not in get_values(case.load_learner(), "customer")
    case.assert_state(case.load_learner(), case.expected["after_continuation"])


@pytest.mark.parametrize("case_name", ["file_log", "learned_files"])
def test_rebuild_keeps_undos_and_erasures_and_can_be_reverted(case):
    previous_name = case.run_json("rebuild", "--apply", "--accept-loss")["applied"]["previous"]

    rebuilt = case.load_learner()
    assert not any(category.startswith("undone") for category in get_values(rebuilt))
    assert get_values(rebuilt, "customer").isdisjoint({"bot", "guest", "Erika"})
    if case.directory.name == "file_log":
        case.assert_state(rebuilt, case.expected["after_rebuild"])
    else:  # the release left a cancelled order in the counts of its weekday
        state = get_state_without_blend(rebuilt, case.expected["probe"])
        weekdays = (factors := state["counts"]["factors"]).pop("weekday|category")
        expected = case.expected["after_rebuild"]["counts"]["factors"]
        assert_json_close(factors, select_fields(expected, factors))
        assert sum(weekdays.values()) == pytest.approx(sum(factors["category"].values()))

    case.run_json("snapshots", "switch", previous_name)

    case.assert_state(case.load_learner(), case.expected["live"])


@pytest.mark.parametrize("case_name", ["file_log"])
def test_switch_to_stored_generation_reverts_last_undo_but_not_erasure(case):
    result = case.run_json("snapshots", "switch", case.expected["previous_generation"])

    learner = case.load_learner()
    assert result["undos_reverted"] == 1
    assert {name for name in get_values(learner) if "undone" in name} == {"undone by offsets"}
    assert "guest" not in get_values(learner, "customer")
    case.assert_state(learner, case.expected["after_switch_back"])


@pytest.mark.parametrize(
    ("case_name", "snapshot_name"), [("file_log", "without-bob"), ("kafka", "rebuilt")]
)
def test_switch_applies_stored_candidate_snapshot(case, snapshot_name):
    case.run_json("snapshots", "switch", snapshot_name)

    expected_state = case.expected["named"][snapshot_name]
    assert expected_state["counts"] != case.expected["live"]["counts"]
    case.assert_state(case.load_learner(), expected_state)
