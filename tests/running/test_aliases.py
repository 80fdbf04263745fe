"""Renaming or merging categories keeps their history, with no log and no rebuild."""

import pytest

from streamnb import Learner
from streamnb.errors import ConfigError
from tests.lifecycles import CUSTOM_SETTINGS
from tests.support import MODEL, get_probabilities

ALIASES = {"RED": "WINE", "WHITE": "WINE", "SOFT DRINKS": "POP", "POP": "SODA"}
EVENTS = [
    {"age": age, "category": category}
    for age, category in [
        ("old", "RED"),
        ("old", "WHITE"),
        ("young", "SOFT DRINKS"),
        ("young", "RED"),
    ]
    * 10
]
RENAMED = {"RED": "WINE", "WHITE": "WINE", "SOFT DRINKS": "SODA"}
COUNTS = {("old", "WINE"): 20, ("young", "SODA"): 10, ("young", "WINE"): 10}


@pytest.mark.parametrize("scorer", ["blend", "naive", "joint", "popularity"])
def test_scores_equal_those_of_events_with_the_new_names(scorer):
    aliased, renamed = Learner(**MODEL, aliases=ALIASES), Learner(**MODEL)
    aliased.observe_many(EVENTS)
    renamed.observe_many([event | {"category": RENAMED[event["category"]]} for event in EVENTS])
    scores = [learner.score({"age": "young"}, scorer=scorer) for learner in (aliased, renamed)]
    assert get_probabilities(scores[0]) == pytest.approx(get_probabilities(scores[1]))
    assert [score.category for score in aliased.score(scorer=scorer, exclude=["RED"])] == ["SODA"]


@pytest.mark.parametrize("command", [("migrate", "--apply"), ("consume", "--until-end")])
def test_aliases_apply_to_stored_counts_without_the_log_and_can_be_removed(cli, command):
    cli.configure(file={"path": "log.jsonl"}).write_file("log.jsonl", [])
    cli.run_successfully("learn", cli.write_file("history.jsonl", EVENTS))
    (cli.directory / "history.jsonl").unlink()
    assert cli.configure(model=MODEL | {"aliases": ALIASES}).get_counts("age") == COUNTS
    cli.run_successfully(*command)
    cli.run_successfully("snapshots", "export", "model.streamnb")
    for path in ("snapshots", "model.streamnb"):
        assert Learner.load(cli.directory / path).factor("age").counts() == COUNTS
    cli.configure(model=MODEL).run_successfully(*command)
    assert len(Learner.load(cli.directory / "snapshots").factor().counts()) == 3


def test_a_refund_may_name_the_new_category():
    learner = Learner(**MODEL, aliases=ALIASES, **CUSTOM_SETTINGS)
    for kind, names in (("purchase", ["RED", "SOFT DRINKS"]), ("refund", ["SODA"])):
        learner.observe({"kind": kind, "order": 1, "items": [{"category": name} for name in names]})
    assert learner.factor().counts() == {("WINE",): 1}


@pytest.mark.parametrize("aliases", [{"a": "b", "b": "a"}, {"a": ""}, "a", {"a": ["b"]}])
def test_invalid_aliases_are_rejected(aliases):
    with pytest.raises(ConfigError, match="aliases"):
        Learner("category", aliases=aliases)


def test_check_suggests_an_alias_for_a_category_that_the_catalogue_renamed(cli):
    cli.configure(model={"target": "category"}, lookups=[{"file": "products.csv", "key": "sku"}])
    cli.write_file("products.csv", "sku,category\n1,SOFT DRINKS\n2,SOFT DRINKS\n3,BREAD\n4,BREAD\n")
    cli.run_successfully("learn", cli.write_file("history.csv", "sku\n1\n3\n"))
    cli.write_file("products.csv", "sku,category\n1,SODA\n2,SODA\n3,BREAD\n4,CAKE\n")
    assert 'aliases = {"SOFT DRINKS" = "SODA"}' in cli.run_successfully("check").out
    cli.configure(model={"target": "category", "aliases": {"SOFT DRINKS": "SODA"}})
    assert "aliases" not in cli.run_successfully("check").out
