"""What was served stays counted when the file log is rotated, or a lookup table changes."""

import os
import shutil
from contextlib import ExitStack
from itertools import count

import pytest

from streamnb_kafka.config import load_config
from streamnb_kafka.context import AppContext
from streamnb_kafka.http.model_source import ModelSource
from streamnb_kafka.runtime.status import CONSUME, RUN, SERVE
from streamnb_kafka.runtime.worker import Worker, WorkerOptions

OLD_CATALOGUE = "sku,category\n1,toys\n2,books\n"
NEW_CATALOGUE = "sku,category\n1,games\n3,kites\n"  # 1 is changed, 2 removed and 3 added
EACH_PRODUCT = [{"sku": 1}, {"sku": 2}, {"sku": 3}]


@pytest.fixture
def cli(cli):
    cli.write_file("log.jsonl", "")
    return cli.configure(file={"path": "log.jsonl"}, snapshots={"every": "1000d"})


@pytest.fixture
def catalogue_cli(cli):
    return cli.configure(
        lookups=[{"file": cli.write_file("skus.csv", OLD_CATALOGUE), "key": "sku"}]
    )


@pytest.fixture
def start_worker(cli):
    """Start a worker that a test steps by hand. Each reading of its clock is 3 seconds later."""
    with ExitStack() as stack:

        def start(role=RUN, accept_gaps=False):
            context = AppContext(load_config(cli.directory / "streamnb.toml"))
            options = WorkerOptions(accept_gaps=accept_gaps, clock=count(step=3).__next__)
            worker = Worker(context, stack.enter_context(context.connect_log()), role, options)
            worker.start()
            poll_to_end(worker)
            return worker

        yield start


def poll_to_end(worker):
    for _ in range(3):
        worker.poll_once(0)


def run_until_idle(*workers):
    for worker in workers * 2:
        worker.run_maintenance()
        poll_to_end(worker)


def count_served_lines(worker):
    return ModelSource(lambda: worker.status).get_scorer().model.line_count


def append_orders(cli, category, order_count, name="log.jsonl"):
    cli.write_file(name, [{"category": category, "n": n} for n in range(order_count)], "a")


def get_category_counts(cli):
    return {category: total for (category,), total in cli.get_counts().items()}


def rename_log(path):
    path.rename(path.with_name("log.jsonl.1"))


def copy_and_truncate_log(path):
    shutil.copy(path, path.with_name("log-20260301.jsonl"))
    path.write_text("")


def delete_log(path):
    path.unlink()


@pytest.mark.parametrize("accept_gaps", [True, False])
@pytest.mark.parametrize("rotate_log", [rename_log, copy_and_truncate_log, delete_log])
def test_a_rotation_keeps_unsaved_and_unread_lines(cli, start_worker, rotate_log, accept_gaps):
    append_orders(cli, "toys", 100)
    workers = [start_worker(role, accept_gaps) for role in (RUN, RUN, SERVE)]
    append_orders(cli, "books", 50)
    rotate_log(cli.directory / "log.jsonl")
    append_orders(cli, "games", 10)
    run_until_idle(*workers)
    assert list(map(count_served_lines, workers)) == [160 if accept_gaps else 150] * 3
    if not accept_gaps:
        assert get_category_counts(cli) == {"toys": 100, "books": 50}
        assert "--accept-gap" in cli.run_json("status")["problems"][0]
    cli.consume("--accept-gap")
    run_until_idle(*workers)
    assert get_category_counts(cli) == {"toys": 100, "books": 50, "games": 10}
    assert [worker.status.list_problems() for worker in workers] == [[]] * 3
    assert list(map(count_served_lines, workers)) == [160] * 3


@pytest.mark.parametrize("new_content", ["", '{"category": "toys", "n": 0}\n'])
def test_a_truncation_without_a_copy_keeps_what_any_worker_served(cli, start_worker, new_content):
    append_orders(cli, "toys", 100)
    behind = start_worker(accept_gaps=True)
    append_orders(cli, "books", 50)
    ahead = start_worker(accept_gaps=True)
    cli.write_file("log.jsonl", new_content)
    for worker in (behind, ahead):
        poll_to_end(worker)
    append_orders(cli, "games", 10)
    cli.consume()
    assert get_category_counts(cli) == {"toys": 100 + bool(new_content), "books": 50, "games": 10}


def test_a_renamed_file_is_read_until_the_new_one_has_a_line(cli, start_worker):
    append_orders(cli, "toys", 1)
    worker = start_worker(accept_gaps=True)
    (cli.directory / "log.jsonl").rename(cli.directory / "archived")
    cli.write_file("log.jsonl", "")
    run_until_idle(worker)
    append_orders(cli, "books", 2, "archived")
    run_until_idle(worker)
    assert count_served_lines(worker) == 3
    append_orders(cli, "games", 4)
    run_until_idle(worker)
    assert count_served_lines(worker) == 7


def test_a_rotation_while_no_worker_runs_keeps_the_rest_of_the_old_file(cli):
    append_orders(cli, "toys", 100)
    cli.consume()
    append_orders(cli, "books", 50)
    append_orders(cli, "unrelated", 500, "log.jsonl.0")
    rename_log(cli.directory / "log.jsonl")
    append_orders(cli, "games", 10)
    assert "--accept-gap" in cli.run_expecting_error("consume", "--until-end")
    assert get_category_counts(cli) == {"toys": 100, "books": 50}
    cli.consume("--accept-gap")
    assert get_category_counts(cli) == {"toys": 100, "books": 50, "games": 10}


def test_a_catalogue_change_applies_from_the_end_of_the_log(catalogue_cli, start_worker):
    cli = catalogue_cli
    cli.write_file("log.jsonl", EACH_PRODUCT)
    worker = start_worker(CONSUME)
    cli.write_file("skus.csv", NEW_CATALOGUE)
    cli.write_file("log.jsonl", EACH_PRODUCT * 10, "a")  # not yet read when the change is published
    worker.run_maintenance()
    cli.write_file("log.jsonl", EACH_PRODUCT * 100, "a")
    poll_to_end(worker)
    assert worker.status.counters.skipped_line_count == 101
    assert worker.try_checkpoint(is_final=True) is None
    assert get_category_counts(cli) == {"toys": 11, "books": 11, "kites": 110, "games": 100}
    assert cli.run_json("snapshots", "verify")["records_recomputed"] == 333


def test_the_served_count_never_drops_during_a_catalogue_change(catalogue_cli, start_worker):
    catalogue_cli.write_file("log.jsonl", [{"sku": 2}])
    worker, server = start_worker(CONSUME), start_worker(SERVE)
    catalogue_cli.write_file("log.jsonl", [{"sku": 2, "padding": "x" * 500_000}] * 9, "a")
    poll_to_end(server)
    catalogue_cli.write_file("skus.csv", NEW_CATALOGUE)
    worker.run_maintenance()
    server.run_maintenance()
    server.poll_once(0)
    assert server.status.live.model.line_count < count_served_lines(server) == 10
    poll_to_end(server)
    assert (server.status.superseded, count_served_lines(server)) == (None, 10)


@pytest.mark.parametrize(("log_age", "category"), [(60, "toys"), (-60, "games")])
def test_a_restart_after_a_catalogue_change_drops_no_product(
    catalogue_cli, start_worker, log_age, category
):
    cli = catalogue_cli
    cli.write_file("log.jsonl", EACH_PRODUCT)
    start_worker()  # it never checkpoints, as if it crashed
    changed_at = (cli.directory / cli.write_file("skus.csv", NEW_CATALOGUE)).stat().st_mtime
    os.utime(cli.directory / "log.jsonl", (changed_at - log_age,) * 2)
    cli.consume()
    assert get_category_counts(cli) == {category: 1, "books": 1, "kites": 1}


def test_later_changes_apply_to_records_that_no_checkpoint_has_passed(catalogue_cli, start_worker):
    cli = catalogue_cli
    cli.write_file("log.jsonl", [{"sku": 1}])
    cli.consume()
    cli.write_file("log.jsonl", [{"sku": 2}, {"sku": 3}, {"sku": 4}, {"product": 4}], "a")
    for catalogue in (NEW_CATALOGUE, "sku,category\n4,tents\n"):
        cli.write_file("skus.csv", catalogue)
        start_worker()
    cli.configure(events={"paths": {"sku": "sku | product"}}).run_successfully("migrate", "--apply")
    cli.consume()
    assert get_category_counts(cli) == {"toys": 1, "books": 1, "kites": 1, "tents": 2}
    assert cli.run_json("snapshots", "verify")["records_recomputed"] == 5


def test_a_removed_customer_keeps_the_traits_that_were_served(cli, start_worker):
    cli.configure(
        lookups=[{"file": cli.write_file("ages.csv", "who,age\nann,old\n"), "key": "who"}]
    )
    orders = [{"who": who, "category": "toys"} for who in ("ann", "bob")]
    cli.write_file("log.jsonl", orders)
    start_worker()
    cli.write_file("ages.csv", "who,age\nbob,young\n")
    cli.consume()
    cli.write_file("log.jsonl", orders, "a")
    cli.consume()
    assert cli.get_counts("age") == {("old", "toys"): 1, ("young", "toys"): 2}


def test_learn_uses_its_catalogue_only_for_its_own_file(catalogue_cli, start_worker):
    cli = catalogue_cli
    cli.write_file("skus.csv", NEW_CATALOGUE)
    cli.write_file("log.jsonl", [{"sku": 3}])
    worker = start_worker()
    cli.configure(lookups=[{"file": cli.write_file("old.csv", OLD_CATALOGUE), "key": "sku"}])
    cli.run_successfully("learn", cli.write_file("history.csv", "age,sku\nold,2\n"))
    run_until_idle(worker)
    cli.write_file("log.jsonl", [{"sku": 3}], "a")
    run_until_idle(worker)
    assert worker.try_checkpoint() is None
    assert get_category_counts(cli) == {"books": 1, "kites": 2}
    assert cli.run_json("snapshots", "verify")["records_recomputed"] == 3
