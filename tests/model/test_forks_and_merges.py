"""Learners that share a history, and learners that are added together."""

import copy
import os
import traceback

import pytest

from streamnb import Learner
from streamnb.errors import ConflictError
from tests.store_support import find_files_with
from tests.support import count_lines

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
ORDERS = [{"customer": name, "category": "toys"} for name in ("ann-secret", "bob-secret", "cy")]


def observe_lines(learner, category, count):
    for _ in range(count):  # most of them stay in the buffer
        learner.observe({"category": category})


def run_in_child(function):
    if (pid := os.fork()) == 0:
        try:
            function()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0


@pytest.mark.parametrize("is_saved_before_fork", [True, False])
def test_every_line_of_a_parent_and_its_descendants_counts_once(tmp_path, is_saved_before_fork):
    observe_lines(learner := Learner("category"), "inherited", 10)
    if is_saved_before_fork:
        learner.save(tmp_path)

    def observe_and_save(category, count):
        observe_lines(learner, category, count)
        learner.save(tmp_path)

    def run_child():
        observe_lines(learner, "child", 200)
        run_in_child(lambda: observe_and_save("grandchild", 7))
        observe_and_save("child", 1)

    run_in_child(run_child)
    run_in_child(lambda: observe_and_save("sibling", 100))
    observe_and_save("parent", 3)
    expected = {"inherited": 10, "child": 201, "grandchild": 7, "sibling": 100, "parent": 3}
    assert Learner.load(tmp_path).factor().counts() == {(k,): v for k, v in expected.items()}


def test_a_child_that_saves_last_does_not_hide_its_parents_later_lines(tmp_path):
    observe_lines(learner := Learner("category"), "inherited", 10)
    read_end, write_end = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            os.read(read_end, 1)
            observe_lines(learner, "child", 1)
            learner.save(tmp_path)
        finally:
            os._exit(0)
    try:
        observe_lines(learner, "parent", 100)
        learner.save(tmp_path)
    finally:
        os.write(write_end, b"x")
        os.waitpid(pid, 0)
        os.close(read_end)
        os.close(write_end)
    assert Learner.load(tmp_path).observations == 111


@pytest.mark.parametrize("line_count", [3, 5, 8])
def test_a_clone_that_was_not_forked_is_refused(tmp_path, line_count):
    Learner("category").save(tmp_path)
    learner, clone = Learner.load(tmp_path), Learner.load(tmp_path)
    clone._source.source_ids = copy.copy(learner._source.source_ids)
    observe_lines(learner, "toys", 5)
    learner.save(tmp_path)
    observe_lines(clone, "books", line_count)
    for _ in range(2):
        with pytest.raises(ConflictError, match="clone"):
            clone.save(tmp_path)
    assert Learner.load(tmp_path).factor().counts() == {("toys",): 5}


def test_a_learner_continues_in_a_store_that_was_created_from_its_export(tmp_path):
    observe_lines(learner := Learner("category"), "toys", 5)
    learner.export(tmp_path / "file")
    Learner.load(tmp_path / "file").save(tmp_path / "store")
    observe_lines(learner, "toys", 2)
    learner.save(tmp_path / "store")
    assert Learner.load(tmp_path / "store").observations == 7


def learn_store(cli, name, events, *commands, **tables):
    """Learn `events` from a file log into a new store, run `commands`, and load the model."""
    events = [event | {"store": name} for event in events]
    log = {"path": cli.write_file(f"{name}.jsonl", events)}
    model = {"target": "category", "traits": ["customer"]}
    cli.configure(model=model, file=log, snapshots={"url": name}, **tables).consume()
    for command in commands:
        cli.run_successfully(*command.split())
    return Learner.load(cli.directory / name)


def get_customers(learner):
    return {customer for customer, _ in learner.factor("customer").counts()}


@pytest.mark.parametrize("is_erased_on_left", [True, False])
def test_an_erasure_applies_to_the_other_operand_and_to_later_orders(cli, is_erased_on_left):
    erased = learn_store(cli, "a", ORDERS, "erase customer=ann-secret")
    (other := Learner("category", ["customer"])).observe_many(ORDERS)
    merged = erased + other if is_erased_on_left else other + erased
    merged.observe_many(ORDERS)
    assert merged.factor("customer").counts() == count_lines(ORDERS[1:] * 3, "customer")
    assert (merged.observations, len(get_customers(other))) == (9, 3)


def test_erasures_with_different_salts_apply_to_counts_saves_and_exports(cli):
    left = learn_store(cli, "a", ORDERS, "erase customer=ann-secret")
    merged = left + learn_store(cli, "b", ORDERS, "erase customer=bob-secret")
    assert (get_customers(merged), merged.observations) == ({"cy"}, 6)
    merged.save((output := cli.directory / "output") / "store")
    merged.export(output / "file")
    for name in ("store", "file"):
        (third := Learner("category", ["customer"])).observe_many(ORDERS)
        assert get_customers(third + Learner.load(output / name)) == {"cy"}
    assert find_files_with(output, "-secret") == []


def test_digests_of_both_salts_apply_to_later_orders_and_to_replays(cli):
    (left := Learner("category", ["customer"])).observe_many(ORDERS)
    left.save(cli.directory / "a")
    cli.configure(snapshots={"url": "a"}).run_successfully("erase", "customer=ann-secret")
    right = learn_store(cli, "b", ORDERS, "erase customer=bob-secret", "undo customer=cy --apply")
    (merged := Learner.load(cli.directory / "a") + right).observe_many(ORDERS)
    assert merged.factor("customer").counts() == {("cy", "toys"): 2}
    merged.save(cli.directory / "merged")
    cli.configure(snapshots={"url": "merged"})
    assert cli.run_json("snapshots", "verify")["records_recomputed"] == 3


def test_a_merged_store_replays_with_the_undos_and_lookups_of_its_right_operand(cli):
    catalogue = cli.write_file("products.csv", "product,category\n1,books\n")
    orders = [order | {"product": 1} for order in ORDERS]
    lookups = [{"file": catalogue, "key": "product"}]
    right = learn_store(cli, "b", orders, "undo customer=cy --apply", lookups=lookups)
    (left := Learner("category", ["customer"])).observe_many(ORDERS)
    (left + right).save(cli.directory / "merged")
    cli.configure(snapshots={"url": "merged"})
    assert cli.get_counts() == {("toys",): 3, ("books",): 2}
    assert cli.run_json("snapshots", "verify")["records_recomputed"] == 3
