"""An erasure holds under concurrency, a kill and a rename, and `verify` still checks counts."""

import itertools
import shutil
from contextlib import suppress
from functools import partial

import pytest

from scripts.servers import S3
from streamnb import Learner
from streamnb.errors import ConflictError
from streamnb.files.input_file import open_input
from streamnb.progress import ignore_progress
from streamnb.storage.backends import open_store
from streamnb.storage.conversion import encode_shard
from streamnb.storage.erasure import erase_values, list_unfinished_erasures
from streamnb.storage.retention import GarbageCollector
from streamnb_kafka.config import load_config
from streamnb_kafka.context import AppContext
from streamnb_kafka.operations.backup import back_up_store
from streamnb_kafka.operations.build import BuildOptions, build_configured_model
from streamnb_kafka.operations.import_files import FileImporter
from streamnb_kafka.operations.reconcile import reconcile_config
from streamnb_kafka.replay.replayer import Replayer
from tests.simulation import skip_fitting
from tests.store_support import (
    SimulatedKill,
    find_files_with,
    kill_at_write,
    open_repository,
    read_files,
    run_interleaved,
    shift_clock,
)
from tests.support import count_lines

SECRETS = ["ann-secret", "bob-secret", "cy-secret"]
ORDERS = [
    {"customer": customer, "age": age, "category": category}
    for customer, age in zip([*SECRETS, "dee"], ["old", "young"] * 2, strict=True)
    for category in ("toys", "books")
]
CUSTOMERS = "customer,tier\nann-secret,gold\nbob-secret,tin\ncy-secret,tin\ndee,gold\n"


def create_model(*traits):
    return {"target": "category", "traits": list(traits)}


@pytest.fixture(autouse=True)
def _skip_fitting():
    with skip_fitting():
        yield


@pytest.fixture
def cli(cli):
    cli.configure(
        model=create_model("age", "customer", "tier"),
        file={"path": cli.write_file("log.jsonl", ORDERS)},
        lookups=[{"file": cli.write_file("customers.csv", CUSTOMERS), "key": "customer"}],
    )
    cli.consume()
    return cli


@pytest.fixture
def store(cli):
    return cli.directory / "snapshots"


def open_context(cli):
    return AppContext(load_config(cli.directory / "streamnb.toml"))


def erase_customer(directory, customer):
    erase_values(open_repository(directory), {"customer": [customer]})


def save_stale_shard(cli):
    """Return an operation that saves a shard as a worker does, from a model that it loaded now."""
    repository = open_context(cli).repository
    spec = repository.get_live_generation().spec
    return partial(
        repository.save_shard, spec, repository.load_model(spec).get_shard(*spec.sources)
    )


def save_learner(cli):
    (learner := Learner.load(cli.directory / "snapshots")).observe_many(ORDERS)
    return partial(learner.save, cli.directory / "snapshots")


def learn_file(cli):
    path = cli.directory / cli.write_file("history.jsonl", ORDERS[::-1])

    def learn():
        with suppress(ConflictError), open_input(str(path)) as file:
            FileImporter(open_context(cli), lambda name: "add").import_file(file, ignore_progress)

    return learn


def publish_lookup(cli):
    cli.write_file("customers.csv", f"{CUSTOMERS}eve,tin\n")
    return partial(reconcile_config, open_context(cli))


def rebuild_with_renamed_trait(cli):
    cli.configure(
        model=create_model("age", "user", "tier"), events={"paths": {"user": "user | customer"}}
    )

    def rebuild():
        with Replayer(open_context(cli)) as replayer:
            build_configured_model(replayer, BuildOptions(None, apply=False))

    return rebuild


def back_up(cli):
    return partial(back_up_store, open_context(cli), str(cli.directory / "copy"), ignore_progress)


@pytest.mark.parametrize(
    "prepare_writer",
    [
        save_stale_shard,
        save_learner,
        learn_file,
        publish_lookup,
        rebuild_with_renamed_trait,
        back_up,
    ],
)
def test_no_interleaving_of_erasures_and_a_writer_leaves_a_value(cli, store, prepare_writer):
    original, copy = shutil.copytree(store, cli.directory / "original"), cli.directory / "copy"
    for seed in range(15):
        shutil.rmtree(store)
        shutil.rmtree(copy, ignore_errors=True)
        shutil.copytree(original, store)
        customers = SECRETS[: 1 + seed % 3]
        erasures = [partial(erase_customer, store, customer) for customer in customers]
        run_interleaved(seed, prepare_writer(cli), *erasures)
        for directory, customer in itertools.product((store, copy), customers):
            assert find_files_with(directory, customer) == [], seed
        assert list_unfinished_erasures(open_repository(store)) == [], seed
        assert Learner.load(store).factor("customer").counts()["dee", "toys"] >= 1


@pytest.fixture(params=["directory", "object store"])
def location(request, cli, store):
    """Yield a store URL and its options."""
    if request.param == "directory":
        yield str(store), {}
    else:
        with S3() as s3:
            yield f"s3://{s3.bucket}/shop", s3.options


def test_concurrent_commands_and_a_running_worker_leave_no_value(cli, location):
    url, options = location
    cli.configure(snapshots={"url": url, "every": "1s", "options": options}).consume()
    server = cli.serve("run")
    commands = [cli.start("erase", f"customer={customer}") for customer in SECRETS]
    cli.write_file("log.jsonl", ORDERS, "a")
    assert [command.wait(120) for command in commands] == [0, 0, 0]
    server.wait_for_lines(16)
    server.stop()
    objects = open_store(url, options)
    entries = [*objects.list("shards"), *objects.list("lookups")]
    assert [entry.key for entry in entries if b"-secret" in objects.get(entry.key)] == []
    cli.consume()  # the last erasure may have returned the worker to its checkpoint
    assert cli.get_counts("customer") == {("dee", "toys"): 2, ("dee", "books"): 2}


@pytest.mark.parametrize("finisher", ["erase", "another erase", "retention"])
def test_an_erasure_that_is_killed_at_any_write_is_reported_and_finished(cli, store, finisher):
    cli.run_successfully("snapshots", "backup", "copy")
    originals = {
        path: shutil.copytree(path, f"{path}-original") for path in (store, cli.directory / "copy")
    }
    for write_number in itertools.count(3):  # the first two writes record it for both stores
        for path, original in originals.items():
            shutil.rmtree(path)
            shutil.copytree(original, path)
        with suppress(SimulatedKill), kill_at_write(write_number):
            erase_customer(store, "ann-secret")
            break
        repository = open_repository(store)
        assert list_unfinished_erasures(repository)
        if find_files_with(store, "ann-secret"):
            assert "erasure is unfinished" in cli.run_expecting_error("snapshots", "verify")
        assert find_files_with(store / "erasures", "ann-secret") == []
        if finisher == "retention":
            GarbageCollector(repository).collect()
        else:
            cli.run_successfully("erase", *["customer=dee"] * (finisher == "another erase"))
        assert [find_files_with(path, "ann-secret") for path in originals] == [[], []]
        assert list_unfinished_erasures(repository) == []
        assert repository.get_live_generation().spec.erasures.is_erased("customer", "ann-secret")
    assert write_number > 10


def test_a_stale_write_by_a_killed_worker_is_reported_and_then_scrubbed(cli, store):
    save_shard = save_stale_shard(cli)
    repository = open_repository(store)
    content = repository.store.get(key := str(save_shard()))
    erase_customer(store, "ann-secret")
    repository.store.put(key, content)
    assert f"{key} contains an erased value" in cli.run_expecting_error("snapshots", "verify")
    with shift_clock(700):
        GarbageCollector(open_repository(store)).collect()
    assert (find_files_with(store, "ann-secret"), read_files(store / "erasures")) == ([], {})


def test_a_dry_run_writes_nothing_and_predicts_the_result(cli, store):
    cli.run_successfully("snapshots", "backup", "copy")
    before, values = read_files(cli.directory), ["customer=ann-secret", "customer=nobody"]
    predicted = cli.run_json("erase", "--dry-run", *values)
    assert "Would erase 1 values: 1 shards and 1 lookup tables would be rewritten" in (
        cli.run_successfully("erase", "--dry-run", *values).out
    )
    assert read_files(cli.directory) == before
    assert cli.run_json("erase", *values) == predicted | {"dry_run": False}
    assert (predicted["values"], predicted["unmatched"]) == (2, ["customer=nobody"])


def test_a_mistyped_value_is_reported_and_is_never_learned(cli):
    output = cli.run_successfully("erase", "customer=Dee", "age=dee").out
    assert output.startswith("Nothing matched customer=Dee, age=dee.")
    assert "already erased" in cli.run_successfully("erase", "customer=Dee").out
    cli.write_file("log.jsonl", [{"customer": "Dee", "category": "toys"}], "a")
    cli.consume()
    assert cli.get_counts("customer") == count_lines(ORDERS, "customer")


def test_a_value_of_one_trait_does_not_match_for_another(cli):
    result = cli.run_json("erase", "customer=dee", "age=dee")
    assert (result["values_matched"], result["unmatched"]) == (1, ["age=dee"])


@pytest.mark.parametrize("command", ["rebuild", "migrate"])
@pytest.mark.parametrize("path", ["customer", "user | customer"])
@pytest.mark.parametrize("is_erased_first", [True, False])
def test_an_erasure_holds_for_both_names_of_a_trait(cli, store, command, path, is_erased_first):
    if is_erased_first:
        cli.run_successfully("erase", "customer=ann-secret")
    cli.write_file("customers.csv", CUSTOMERS.replace("customer,", "user,"))
    cli.configure(
        model=create_model("age", "user", "tier"),
        events={"paths": {"user": path}},
        lookups=[{"file": "customers.csv", "key": "user"}],
    )
    cli.run_successfully(command, "--apply")
    cli.write_file("log.jsonl", ORDERS, "a")
    cli.consume()
    if not is_erased_first:
        cli.run_successfully("erase", "user=ann-secret")
    assert find_files_with(store, "ann-secret") == []
    assert {user for user, _ in cli.get_counts("user")} == {*SECRETS[1:], "dee"}


@pytest.mark.parametrize("command", ["rebuild", "learn"])
def test_an_erasure_follows_a_path_in_the_history_section(cli, store, command):
    if command == "rebuild":
        cli.run_successfully("learn", cli.write_file("history.jsonl", ORDERS[::-1]))
    cli.run_successfully("erase", "customer=ann-secret")
    cli.configure(model=create_model("age", "user"), history={"paths": {"user": "customer"}})
    cli.configure(lookups=None).run_successfully("rebuild", "--apply")
    cli.run_successfully("learn", cli.write_file("history.jsonl", ORDERS[::-1]))
    assert find_files_with(store, "ann-secret") == []
    assert {user for user, _ in cli.get_counts("user")} == {*SECRETS[1:], "dee"}


def test_an_erasure_follows_a_renamed_lookup_key_and_column(cli, store):
    cli.run_successfully("erase", "customer=ann-secret", "tier=tin")
    lookup = {"file": "customers.csv", "key": "id", "columns": {"id": "customer", "level": "tier"}}
    cli.configure(
        model=create_model("age", "level"), events={"paths": {"id": "customer"}}, lookups=[lookup]
    )
    cli.run_successfully("rebuild", "--apply")
    cli.write_file("customers.csv", "eve,tin\n", "a")
    cli.write_file("log.jsonl", [{"customer": "eve", "category": "toys"}], "a")
    cli.consume()
    assert find_files_with(store, "ann-secret") == []
    assert cli.get_counts("level") == {("gold", "toys"): 1, ("gold", "books"): 1}


def test_an_erasure_follows_a_field_that_was_dropped_and_added_again(cli, store):
    cli.write_file("log.jsonl", [{"buyer": {"id": "eve-secret"}, "category": "toys"}], "a")
    for trait in ("buyer", "age", "user"):
        paths = {trait: "buyer.id"} if trait != "age" else {}
        cli.configure(model=create_model(trait), events={"paths": paths}, lookups=None)
        cli.run_successfully("rebuild", "--apply")
        if trait == "buyer":
            assert cli.run_json("erase", "buyer=eve-secret")["values_matched"] == 1
    assert (cli.get_counts("user"), find_files_with(store, "eve-secret")) == ({}, [])


def test_an_equal_value_of_an_unrelated_variable_is_not_erased(cli):
    order = {"id": 7, "from": "x", "to": "x", "shop": 7, "items": [{"id": 7}]}
    cli.configure(
        model=create_model("user", "shop", "origin", "destination"),
        file={"path": cli.write_file("other.jsonl", [order])},
        snapshots={"url": "other"},
        events={
            "lines": "items",
            "paths": {
                "user": "id",
                "product": "id",
                "origin": "from | country",
                "destination": "to | country",
            },
        },
        lookups=[
            {"file": cli.write_file("items.csv", "product,category\n7,toys\n"), "key": "product"}
        ],
    )
    cli.consume()
    cli.run_successfully("erase", "user=7", "origin=x")
    cli.run_successfully("rebuild", "--apply")
    assert [cli.get_counts(trait) for trait in ("user", "shop", "origin", "destination")] == [
        {},
        {("7", "toys"): 1},
        {},
        {("x", "toys"): 1},
    ]


def increment_count(store, get_rows):
    repository = open_repository(store)
    (key,) = repository.find_snapshot("latest").shards.values()
    get_rows((stored := repository.read_shard(key)).fields)["counts"][0] += 1
    repository.store.put(str(key), encode_shard(stored))


@pytest.mark.parametrize(
    "get_rows", [lambda fields: fields["prior"], lambda fields: fields["factors"][0]]
)
def test_verify_checks_the_counts_that_a_lost_lookup_row_cannot_affect(cli, store, get_rows):
    cli.run_successfully("erase", "customer=ann-secret")
    result = cli.run_json("snapshots", "verify")
    assert result["records_recomputed"] == 8
    assert "do not depend on tier" in result["not_checked"][0]
    increment_count(store, get_rows)
    assert "the count of the cell" in cli.run_expecting_error("snapshots", "verify")


def test_verify_checks_every_count_from_the_first_shard_after_an_erasure(cli, store):
    cli.run_successfully("erase", "customer=ann-secret")
    for _ in range(2):
        cli.write_file("log.jsonl", ORDERS, "a")
        cli.consume()
    assert "from offset 0 to 16:" in cli.run_json("snapshots", "verify")["not_checked"][0]
    increment_count(store, lambda fields: fields["factors"][2])
    assert "the cell tier=gold" in cli.run_expecting_error("snapshots", "verify")


def test_verify_checks_no_count_that_an_undo_selected_by_a_lost_row(cli):
    cli.run_successfully("undo", "tier=gold", "--apply")
    cli.run_successfully("erase", "customer=ann-secret")
    message = cli.run_expecting_error("snapshots", "verify")
    assert "no count could be checked: log.jsonl from offset 0 to 8: a value has since" in message


def test_verify_fails_if_no_record_is_available(cli):
    (learner := Learner("category")).observe_many(ORDERS)
    learner.save(cli.directory / "python")
    cli.configure(snapshots={"url": "python"})
    assert "no count could be checked: Python" in cli.run_expecting_error("snapshots", "verify")
