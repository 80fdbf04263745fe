"""`snapshots backup` and `snapshots restore`, and the erasures that outlive them."""

import itertools
import shutil
from contextlib import suppress

import pytest

from scripts.servers import S3
from streamnb import Learner
from streamnb.storage.backends import open_store
from streamnb.storage.erasure import list_unfinished_erasures
from tests.store_support import (
    SimulatedKill,
    find_files_with,
    intercept_store,
    kill_at_write,
    open_repository,
    read_files,
    shift_clock,
)
from tests.support import count_lines

ORDERS = [
    {"customer": customer, "category": category}
    for customer, category in [("ann-secret", "toys"), ("bob", "books"), ("bob", "toys")]
]
WITHOUT_ANN = count_lines(ORDERS[1:], "customer")


@pytest.fixture
def cli(cli):
    cli.configure(
        model={"target": "category", "traits": ["customer", "tier"]},
        file={"path": cli.write_file("log.jsonl", ORDERS)},
        lookups=[
            {
                "file": cli.write_file(
                    "customers.csv", "customer,tier\nann-secret,gold\nbob,tin\n"
                ),
                "key": "customer",
            }
        ],
    )
    cli.consume()
    return cli


@pytest.fixture
def store(cli):
    return cli.directory / "snapshots"


@pytest.fixture
def backup(cli):
    cli.run_successfully("snapshots", "backup", "backup")
    return cli.directory / "backup"


def consume_more(cli):
    cli.write_file("log.jsonl", ORDERS, "a")
    cli.consume()


def test_a_lost_store_is_restored_with_its_history_and_continues(cli, store):
    cli.run_successfully("snapshots", "name", "latest", "first")
    cli.write_file("log.jsonl", ["{not json"], "a")
    consume_more(cli)
    assert cli.run_json("snapshots", "backup", "backup")["observations"] == 6
    shutil.rmtree(store)
    result = cli.run_json("snapshots", "restore", "backup")
    assert (result["observations"], result["switched"]) == (6, None)
    assert cli.run_json("score", "--snapshot", "first")["observations"] == 3
    assert cli.run_json("dead-letters")["total"] == 1
    consume_more(cli)
    assert cli.get_counts("customer") == count_lines(ORDERS * 3, "customer")
    assert cli.run_json("snapshots", "verify")["records_recomputed"] == 10
    assert cli.run_json("snapshots", "backup", "backup")["observations"] == 9


def test_a_store_with_deltas_and_snapshot_parts_is_restored(cli, store, backup):
    orders = [{"customer": f"c{index}", "category": "toys"} for index in range(200)]
    cli.run_successfully("learn", *(cli.write_file(f"{o['customer']}.jsonl", [o]) for o in orders))
    cli.run_successfully("snapshots", "name", "latest", "files")
    cli.run_successfully("snapshots", "backup", "backup")
    assert read_files(backup / "snapshot-parts")
    shutil.rmtree(store)
    cli.run_successfully("snapshots", "restore", "backup")
    assert cli.run_json("snapshots", "verify", "files")["records_recomputed"] == 203


def test_a_repeated_backup_copies_only_new_and_corrupt_objects(cli, backup):
    before = read_files(backup)
    assert cli.run_json("snapshots", "backup", "backup")["objects_copied"] == 0
    assert read_files(backup) == before
    consume_more(cli)
    assert cli.run_json("snapshots", "backup", "backup")["objects_copied"] == 2  # with a snapshot
    (lookup,) = (backup / "lookups").iterdir()
    for path in (lookup, max((backup / "generations").iterdir())):
        path.write_bytes(b"corrupt")
    assert cli.run_json("snapshots", "backup", "backup")["objects_copied"] == 1
    assert Learner.load(backup).observations == 6


def test_a_backup_loses_what_retention_deleted(cli, store, backup):
    with shift_clock(3 * 86_400):
        consume_more(cli.configure(snapshots={"max_age": "1d"}))
        cli.run_successfully("snapshots", "backup", "backup")
    for prefix in ("snapshots", "shards"):
        assert read_files(backup / prefix) == read_files(store / prefix)
    assert len(read_files(backup / "snapshots")) == 1


def test_a_corrupt_store_does_not_damage_its_backup(cli, store, backup):
    consume_more(cli)
    max(store.glob("shards/*/*/*")).write_bytes(b"corrupt")
    assert "checksum" in cli.run_expecting_error("snapshots", "backup", "backup")
    assert Learner.load(backup).observations == 3


def test_a_backup_starts_again_if_retention_deletes_its_shard(cli, store):
    (old_shard,) = store.glob("shards/*/*/*")
    consume_more(cli)
    new_shard = max(store.glob("shards/*/*/*"))
    staged = new_shard.rename(cli.directory / "staged")

    def move_worker(call, requested_store, key):
        if key.startswith("shards/") and staged.exists():
            staged.rename(new_shard)
            old_shard.unlink()
        return call()

    with intercept_store(move_worker, ["get"]):
        assert cli.run_json("snapshots", "backup", "backup")["observations"] == 6


def test_a_backup_that_is_killed_at_any_write_stays_a_valid_model(cli, backup):
    cli.run_successfully("learn", cli.write_file("history.jsonl", ORDERS[::-1]))
    cli.run_successfully("undo", "--offsets", "log.jsonl=0..1", "--apply")
    original = shutil.copytree(backup, cli.directory / "original")
    for write_number in itertools.count(1):
        shutil.rmtree(backup)
        shutil.copytree(original, backup)
        with suppress(SimulatedKill), kill_at_write(write_number):
            cli.run_successfully("snapshots", "backup", "backup")
            break
        assert Learner.load(backup).observations in (3, 5)
        assert cli.run_json("snapshots", "backup", "backup")["observations"] == 5
    assert write_number > 5


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("snapshots", "the store itself"),
        ("snapshots/../snapshots/inner", "the store itself"),
        (".", "the store itself"),
        ("other", "another model"),
        ("other-backup", "another model"),
        ("staging", "not a backup"),
        ("s3://key:hunter2@bucket/x", "password"),
        ("az://container/x?sig=hunter2", "query"),
    ],
)
def test_a_backup_refuses_a_url_that_is_not_its_own(cli, store, url, message):
    cli.configure(snapshots={"url": "other"}).consume()
    cli.run_successfully("snapshots", "backup", "other-backup")
    shutil.copytree(store, cli.directory / "staging")
    before = read_files(cli.configure(snapshots=None).directory)
    error = cli.run_expecting_error("snapshots", "backup", url)
    assert message in error
    assert "hunter2" not in error
    assert read_files(cli.directory) == before


def test_a_restore_refuses_a_url_without_a_backup(cli):
    assert "no complete backup" in cli.run_expecting_error("snapshots", "restore", "absent")
    assert not (cli.directory / "absent").exists()


def test_a_restore_rewinds_a_live_store_and_can_be_reverted(cli, backup):
    consume_more(cli)
    cli.run_successfully("learn", cli.write_file("history.jsonl", ORDERS[::-1]))
    switched = cli.run_json("snapshots", "restore", "backup")["switched"]
    assert (cli.run_json("score")["observations"], switched["dropped"]) == (3, ["history.jsonl"])
    cli.consume()
    assert cli.run_json("snapshots", "verify")["records_recomputed"] == 6
    cli.run_successfully("snapshots", "switch", switched["previous"])
    assert cli.run_json("score")["observations"] == 9


def test_a_running_worker_follows_a_restore_and_is_backed_up(cli, backup):
    cli.run_successfully("learn", cli.write_file("history.jsonl", ORDERS[::-1] * 10))
    (server := cli.serve("run")).wait_for_lines(33)
    assert cli.run_json("snapshots", "backup", "second")["observations"] == 33
    assert "To go back" in cli.run_successfully("snapshots", "restore", "backup").out
    cli.write_file("log.jsonl", ORDERS, "a")
    server.wait_for_lines(6)
    server.stop()


@pytest.mark.parametrize("prefix", ["shards", "generations"])
def test_a_restore_repairs_a_corrupt_store(cli, store, prefix):
    cli.run_successfully("snapshots", "name", "latest", "first")
    cli.run_successfully("snapshots", "backup", "backup")
    for path in [*(store / prefix).rglob("*"), *store.glob("snapshots/*"), store / "names/first"]:
        if path.is_file():
            path.write_bytes(b"corrupt")
    cli.run_expecting_error("score")
    cli.run_successfully("snapshots", "restore", "backup")
    assert cli.get_counts("customer") == count_lines(ORDERS, "customer")


def test_replacing_another_model_requires_a_flag_and_keeps_both_erasures(cli, store, backup):
    cli.run_successfully("erase", "customer=ann-secret")
    shutil.rmtree(store)
    cli.consume()
    cli.run_successfully("erase", "customer=bob")
    assert "--replace" in cli.run_expecting_error("snapshots", "restore", "backup")
    cli.run_successfully("snapshots", "restore", "backup", "--replace")
    assert [find_files_with(store, text) for text in ("ann-secret", "bob")] == [[], []]
    assert cli.run_json("snapshots", "backup", "backup")["observations"] == 3


def test_an_erasure_reaches_the_backup_and_outlives_the_store(cli, store, backup):
    assert cli.run_json("erase", "customer=ann-secret")["backups"] == [str(backup)]
    assert find_files_with(backup, "ann-secret") == []
    shutil.rmtree(store)
    cli.run_successfully("snapshots", "restore", "backup")
    cli.run_successfully("rebuild", "--apply")
    assert (cli.get_counts("customer"), find_files_with(store, "ann-secret")) == (WITHOUT_ANN, [])


def erase_while_unreachable(cli, backup):
    unmounted = backup.rename(cli.directory / "unmounted")
    result = cli.run_successfully("erase", "customer=ann-secret")
    assert f"The backup {backup} could not be reached" in result.err
    assert not backup.exists()
    unmounted.rename(backup)


@pytest.mark.parametrize(
    "command", [["erase"], ["snapshots", "backup", "backup"], ["snapshots", "restore", "backup"]]
)
def test_an_unreachable_backup_is_reported_and_receives_the_erasure_later(
    cli, store, backup, command
):
    erase_while_unreachable(cli, backup)
    (problem,) = list_unfinished_erasures(open_repository(store))
    assert f"{backup} lacks an erasure" in problem

    def check_write(call, written_store, key, content):
        assert b"ann-secret" not in content
        return call()

    with intercept_store(check_write, ["put"]):
        cli.run_successfully(*command)
    assert [find_files_with(path, "ann-secret") for path in (store, backup)] == [[], []]
    assert list_unfinished_erasures(open_repository(store)) == []
    assert cli.get_counts("customer") == WITHOUT_ANN


def test_a_restore_takes_the_erasures_of_another_backup(cli, store):
    for url in ("second", "backup"):
        cli.run_successfully("snapshots", "backup", url)
    erase_while_unreachable(cli, cli.directory / "backup")
    shutil.rmtree(store)
    cli.run_successfully("snapshots", "restore", "backup")
    assert cli.get_counts("customer") == WITHOUT_ANN


def test_a_plain_copy_is_restored_without_erased_values_and_is_not_modified(cli, store):
    before = read_files(copy := shutil.copytree(store, cli.directory / "copy"))
    cli.run_successfully("erase", "customer=ann-secret")
    cli.run_successfully("snapshots", "restore", "copy")
    assert (find_files_with(store, "ann-secret"), read_files(copy)) == ([], before)


def test_a_forgotten_backup_is_no_longer_reported(cli, store, backup):
    erase_while_unreachable(cli, backup)
    cli.run_successfully("snapshots", "backup", "--forget", "backup")
    assert list_unfinished_erasures(open_repository(store)) == []
    assert "No backup is recorded" in cli.run_expecting_error(
        "snapshots", "backup", "--forget", "backup"
    )


def test_a_backup_in_an_object_store_uses_the_options_and_stores_no_key(cli, store):
    with S3() as s3:
        url = f"s3://{s3.bucket}/backup"
        cli.configure(snapshots={"options": s3.options})
        cli.run_successfully("snapshots", "backup", url)
        assert cli.run_json("erase", "customer=ann-secret")["backups"] == [url]
        objects = open_store(url, s3.options)
        assert [e.key for e in objects.list("") if b"-secret" in objects.get(e.key)] == []
        assert find_files_with(store, s3.options["secret_access_key"]) == []
        shutil.rmtree(store)
        cli.run_successfully("snapshots", "restore", url)
    assert cli.get_counts("customer") == WITHOUT_ANN
