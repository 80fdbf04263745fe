"""Retention of lookup versions, on a full disk, and with a wrong clock."""

import errno
import os

import pytest
from msgspec.structs import replace

from streamnb import Learner
from streamnb.errors import ServiceUnavailableError
from streamnb.storage.objects import get_snapshot_time, is_snapshot_id
from streamnb.storage.retention import GarbageCollector
from streamnb_kafka.config import load_config
from streamnb_kafka.context import AppContext
from streamnb_kafka.operations.reconcile import reconcile_worker_config
from tests.store_support import (
    find_files_with,
    intercept_store,
    open_repository,
    read_files,
    shift_clock,
)
from tests.support import SAMPLE_EVENTS

DAY = 86_400
ORDER = {"customer": "ann", "category": "toys"}
EXPORTED_ORDER = ORDER | {"channel": "store"}


@pytest.fixture
def cli(cli):
    return cli.configure(
        model={"target": "category", "traits": ["address"]},
        file={"path": cli.write_file("log.jsonl", [])},
        lookups=[{"file": "customers.csv", "key": "customer"}],
    )


@pytest.fixture
def store(cli):
    return cli.directory / "snapshots"


def replace_lookup(cli, version, has_orders=True):
    cli.write_file("customers.csv", f"customer,address\nann,street {version}.\n")
    context = AppContext(load_config(cli.directory / "streamnb.toml"))
    with context.connect_log() as log:
        reconcile_worker_config(context, log)
    if has_orders:
        cli.write_file("log.jsonl", [ORDER], "a")
        cli.consume()


def collect_after(store, seconds, max_age=None):
    with shift_clock(seconds):
        GarbageCollector(open_repository(store), max_age).collect()


def list_versions(store):
    return [v for v in range(20) if find_files_with(store / "lookups", f"street {v}.")]


def test_replaced_versions_are_deleted_after_max_age_and_the_error_names_the_remedy(cli, store):
    for version in range(20):
        replace_lookup(cli, version)
    collect_after(store, 29 * DAY, 30 * DAY)
    assert cli.run_json("snapshots", "verify")["records_recomputed"] == 20
    collect_after(store, 400 * DAY, 30 * DAY)
    assert list_versions(store) == [19]
    for command in (
        ["undo", "--offsets", "log.jsonl=0..1"],
        ["replay", "--offsets", "log.jsonl=3"],
    ):
        error = cli.run_expecting_error(*command)
        assert "[snapshots] max_age" in error
        assert "streamnb rebuild" in error
    cli.write_file("log.jsonl", [ORDER], "a")
    cli.consume()
    result = cli.run_json("snapshots", "verify")
    assert result["records_recomputed"] in (1, 2)
    assert "retention has deleted their version" in result["not_checked"][0]
    assert cli.run_json("rebuild", "--apply")["observations"] == 21


def test_a_file_whose_version_was_deleted_can_be_rebuilt(cli, store):
    replace_lookup(cli, 0, has_orders=False)
    cli.run_successfully("learn", cli.write_file("history.jsonl", [EXPORTED_ORDER]))
    replace_lookup(cli, 1)
    collect_after(store, 400 * DAY, 30 * DAY)
    assert "retention has deleted" in cli.run_json("snapshots", "verify")["not_checked"][0]
    cli.run_successfully("rebuild", "--apply")
    assert cli.get_counts("address") == {("street 1.", "toys"): 2}


def test_without_max_age_only_versions_that_parsed_no_record_are_deleted(cli, store):
    for version in range(6):
        replace_lookup(cli, version, has_orders=version % 2 == 0)
    collect_after(store, 400 * DAY)
    assert list_versions(store) == [0, 2, 4, 5]
    assert cli.run_json("snapshots", "verify")["records_recomputed"] == 3


def test_a_version_stays_while_a_worker_has_records_to_parse_with_it(cli, store):
    for version in range(3):
        replace_lookup(cli, version)
    max(store.glob("shards/*/*/*")).unlink()
    for path in sorted((store / "snapshots").iterdir())[1:]:
        path.unlink()
    max(store.glob("shards/*/*/*")).unlink()
    collect_after(store, 400 * DAY, DAY)
    cli.consume()
    assert cli.get_counts("address") == {(f"street {v}.", "toys"): 1 for v in range(3)}


def test_a_full_disk_is_collected_before_a_save(tmp_path):
    (learner := Learner("category")).observe_many(SAMPLE_EVENTS)
    learner.save(tmp_path)
    (abandoned := tmp_path / "partial/abandoned").write_bytes(bytes(100))
    os.utime(abandoned, (0, 0))
    learner.observe_many(SAMPLE_EVENTS)

    def require_space(call, *_):
        if abandoned.exists():
            raise ServiceUnavailableError(os.strerror(errno.ENOSPC))
        return call()

    repository = open_repository(tmp_path)  # an unfinished erasure also needs space
    erasures = repository.get_live_generation().spec.erasures
    repository.scrubber.record_erasure(replace(erasures, digests=erasures.hash_values({"a": "b"})))
    with intercept_store(require_space, ["put", "create"]):
        learner.save(tmp_path)
    assert Learner.load(tmp_path).observations == 10


@pytest.mark.parametrize("step_seconds", [3_600, 3_650 * DAY])
def test_a_new_snapshot_is_the_latest_after_the_clock_steps_back(cli, store, step_seconds):
    with shift_clock(step_seconds):
        replace_lookup(cli, 0)
    repository = open_repository(store)
    for line_count in range(2, 15):
        cli.write_file("log.jsonl", [ORDER], "a")
        cli.consume()
        assert (latest := repository.find_snapshot("latest")).line_count == line_count
    assert is_snapshot_id(latest.id)
    assert get_snapshot_time(latest.id) == pytest.approx(latest.created_at, abs=0.001)
    line_counts = [snapshot.line_count for snapshot in repository.iter_snapshots()]
    assert line_counts[:10] == list(range(14, 4, -1))


def test_a_clock_far_ahead_deletes_nothing_that_the_live_model_needs(cli, store):
    for version in range(3):
        replace_lookup(cli, version)
    cli.run_successfully("learn", cli.write_file("history.jsonl", [EXPORTED_ORDER]))
    expected = cli.get_counts("address")
    collect_after(store, 36_500 * DAY, DAY)
    assert cli.get_counts("address") == expected
    assert cli.get_counts("address", options=["--snapshot", "latest"]) == expected
    replace_lookup(cli, 3)
    assert cli.run_json("score")["observations"] == 5


def test_a_clock_step_during_an_import_does_not_delete_its_objects(cli, store):
    replace_lookup(cli, 0)
    cli.write_file("customers.csv", "customer,address\nann,street 1.\n")
    deleted = set()

    def collect_first(call, *_):
        before, repository = read_files(store), open_repository(store)
        repository.now = lambda: 4e9
        GarbageCollector(repository).collect()
        deleted.update(name.partition("/")[0] for name in before.keys() - read_files(store).keys())
        return call()

    with intercept_store(collect_first, ["create"]):
        cli.run_successfully("learn", cli.write_file("history.jsonl", [EXPORTED_ORDER]))
    assert deleted >= {"shards", "lookups"}
    assert cli.run_json("snapshots", "verify")["records_recomputed"] == 2
