import errno
import hashlib
import math
import os
import random
import threading
from contextlib import suppress
from pathlib import Path

import msgpack
import pytest
from msgspec.structs import replace

from scripts.servers import S3
from streamnb import Learner
from streamnb.errors import (
    ConcurrentUpdateError,
    CorruptObjectError,
    EmptyModelError,
    ServiceUnavailableError,
    StreamnbError,
)
from streamnb.scoring.query import Options
from streamnb.scoring.scorer import Scorer
from streamnb.spec.erasure_list import ErasureList
from streamnb.state.model import Model
from streamnb.state.shard import Shard
from streamnb.storage.backends import open_store
from streamnb.storage.conversion import decode_shard
from streamnb.storage.objects import Plan
from streamnb.storage.repository import SnapshotRepository
from streamnb.storage.retention import GarbageCollector
from tests.bounds_checks import run_with_bounds_checks
from tests.support import SAMPLE_EVENTS, get_only_shard, get_probabilities

GOLDEN = Path(__file__).with_name("golden")


def save_sample_model(directory):
    learner = Learner("category", ["age"])
    learner.observe_many(SAMPLE_EVENTS)
    learner.save(directory)
    return learner


def build_envelope(version, body):
    start = msgpack.packb(["streamnb", version, body, b""])[:-2]
    return start + msgpack.packb(hashlib.sha256(start).digest())


def find_newest_file(directory):
    return max(path for path in directory.rglob("*") if path.is_file())


@pytest.mark.parametrize("name", ["v1", "v1.streamnb"])
def test_a_minimal_format_1_model_opens_with_its_counts_and_blend(name):
    learner = Learner.load(GOLDEN / name)
    assert learner.factor("age").counts() == {
        ("young", "toys"): 2,
        ("old", "toys"): 1,
        ("old", "books"): 2,
    }
    assert learner.factor("age", "spend").counts()["old", ">= 10", "books"] == 2
    assert get_probabilities(learner.score({"age": "young"}, scorer="naive"))[
        "toys"
    ] == pytest.approx(18 / 23)
    assert learner.scorer.blend.line_count == 5


def test_event_ids_hash_to_the_stored_values():
    shard = get_only_shard(Learner.load(GOLDEN / "v1"))
    fresh = Learner("category", id="id")
    fresh.observe_many([{"id": f"event-{number}", "category": "a"} for number in range(5)])
    assert (
        shard.serialize().fields["newer_ids"].tolist()
        == get_only_shard(fresh).serialize().fields["newer_ids"].tolist()
    )


def test_a_newer_format_is_rejected_and_never_skipped(tmp_path):
    save_sample_model(tmp_path)
    find_newest_file(tmp_path / "shards").write_bytes(build_envelope(3, {}))
    with pytest.raises(StreamnbError, match=r"format version 3.*Upgrade"):
        Learner.load(tmp_path)


@pytest.mark.parametrize("directory", ["shards", "snapshots", "generations"])
@pytest.mark.parametrize(
    "corrupt",
    [
        lambda content: content[:-40],
        lambda content: content[:10] + bytes([content[10] ^ 2]) + content[11:],
    ],
)
def test_a_corrupt_object_falls_back_to_an_intact_one_with_a_warning(
    tmp_path, caplog, directory, corrupt
):
    learner = save_sample_model(tmp_path)
    learner.observe(SAMPLE_EVENTS[0])
    learner.save(tmp_path)
    (path := find_newest_file(tmp_path / directory)).write_bytes(corrupt(path.read_bytes()))
    assert Learner.load(tmp_path).observations == (5 if directory == "shards" else 6)
    assert "corrupt" in caplog.text


def test_a_corrupt_shard_without_a_fallback_is_an_error(tmp_path):
    save_sample_model(tmp_path)
    find_newest_file(tmp_path / "shards").write_bytes(b"")
    with pytest.raises(CorruptObjectError, match="no intact shard"):
        Learner.load(tmp_path)


def test_a_full_disk_leaves_the_last_save_intact(tmp_path, monkeypatch):
    learner = save_sample_model(tmp_path)
    learner.observe(SAMPLE_EVENTS[0])

    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", raise_disk_full)
        with pytest.raises(ServiceUnavailableError, match="Free some space"):
            learner.save(tmp_path)
    assert (Learner.load(tmp_path).observations, list((tmp_path / "partial").iterdir())) == (5, [])
    learner.save(tmp_path)
    assert Learner.load(tmp_path).observations == 6


def test_concurrent_saves_all_count(tmp_path):
    save_sample_model(tmp_path)
    learners = [Learner.load(tmp_path) for _ in range(4)]
    for learner in learners:
        learner.observe_many(SAMPLE_EVENTS)
    threads = [threading.Thread(target=learner.save, args=[tmp_path]) for learner in learners]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert Learner.load(tmp_path).observations == 25


def mutate_value(value, rng):
    """Return `value` with one random leaf or subtree replaced."""
    if isinstance(value, dict | list) and value and rng.random() < 0.93:
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        (value := value.copy())[key] = mutate_value(value[key], rng)
        return value
    if isinstance(value, bytes) and value and rng.random() < 0.8:
        index = rng.randrange(len(value))
        return value[:index] + rng.randbytes(1) + value[index + 1 :]
    return rng.choice([None, -1, 0, 2**62, 1e308, math.nan, "", "<i8", [], [2**40], {}, b"", True])


def fuzz_shard_decoder():
    """Load, score and serialize shards that have a valid checksum and arbitrary content."""
    rng, loaded_count = random.Random(0), 0
    full_shards = (GOLDEN.parents[1] / "golden/v1/file_log/snapshots").glob("shards/*/*/*")
    for path in (find_newest_file(GOLDEN / "v1/shards"), max(full_shards)):
        body = msgpack.unpackb(content := path.read_bytes())[2]
        settings = decode_shard(content, "original").settings
        for _ in range(1_500):
            with suppress(CorruptObjectError, EmptyModelError):
                serialized = decode_shard(build_envelope(1, mutate_value(body, rng)), "mutant")
                model = Model(settings)
                model.put_shard(
                    Shard.deserialize(serialized, model.schema, ErasureList())
                ).serialize()
                loaded_count += 1
                Scorer(model).score({"age": "old"}, Options())
    assert 100 < loaded_count < 2_900


def test_no_mutated_shard_causes_an_out_of_bounds_access():
    run_with_bounds_checks("tests.model.test_snapshots", "fuzz_shard_decoder")


def test_a_corruption_error_names_the_field_and_its_value():
    body = msgpack.unpackb(find_newest_file(GOLDEN / "v1/shards").read_bytes())[2]
    categories = body["factors"][0]["categories"]
    categories["data"] = b"\x09" + categories["data"][1:]
    with pytest.raises(
        CorruptObjectError, match=r"factors\[0\].categories contains 9, expected 1 to 2"
    ):
        decode_shard(build_envelope(1, body), "shard")


def test_a_plan_whose_base_was_superseded_is_not_published(tmp_path):
    save_sample_model(tmp_path)
    repository = SnapshotRepository(open_store(tmp_path))
    base = repository.get_live_generation()
    first = repository.publish(Plan(base, base.spec.remove_sources(base.spec.sources)))
    with pytest.raises(ConcurrentUpdateError, match="generation 2"):
        repository.publish(Plan(base, replace(base.spec, model_id="other")))
    assert repository.get_live_generation() == first


def test_retention_keeps_recent_hourly_daily_and_named_snapshots_loadable(tmp_path):
    learner, repository = save_sample_model(tmp_path), SnapshotRepository(open_store(tmp_path))
    start, generation = (repository.now() // 86_400 + 1) * 86_400, repository.get_live_generation()
    for step in range(3 * 24 * 3):
        repository.now = lambda step=step: start + 1_200 * step
        snapshot = repository.save_snapshot(generation.spec, None, generation=generation.number)
        if step == 1:
            repository.set_name(snapshot, "keep")
    for _ in range(5):  # unreferenced shards, of which only the last two are retained
        learner.observe(SAMPLE_EVENTS[0])
        shard = get_only_shard(learner)
        repository.save_shard(generation.spec, shard)
    sources = {key: replace(source, end=10) for key, source in generation.spec.sources.items()}
    repository.publish(Plan(generation, generation.spec.put_sources(sources)))
    GarbageCollector(repository).collect()
    assert (
        len(repository.list_snapshot_ids()) == 10 + (24 - 3) + (3 - 1) + 1 + 1
    )  # recent, hourly, daily, the very first, named
    assert {
        repository.load_snapshot(snapshot)[1].line_count for snapshot in repository.iter_snapshots()
    } == {5}
    assert [
        key.offset
        for key in repository.list_shard_keys(repository.get_live_generation().spec)[
            shard.source_id
        ]
    ] == [
        10,
        9,
        5,
    ]
    GarbageCollector(repository, max_age=3_000).collect()
    assert (len(repository.list_snapshot_ids()), repository.get_names()) == (3, {})


def test_an_object_store_and_a_directory_meet_the_same_contract(tmp_path, monkeypatch):
    with S3() as s3:
        for store in (open_store(tmp_path), open_store(f"s3://{s3.bucket}/contract", s3.options)):
            assert (store.get("a/1"), store.list("a")) == (None, [])
            assert (
                store.create("a/1", b"first"),
                store.create("a/1", b"second"),
                store.get("a/1"),
            ) == (True, False, b"first")
            store.put("a/b/2", b"xy")
            store.put("ab/3", b"")
            assert [entry[:2] for entry in store.list("a")] == [("a/1", 5), ("a/b/2", 2)]
            store.delete("a/1")
            store.delete("a/1")
            assert store.get("a/1") is None
        for name, value in s3.environment.items():
            monkeypatch.setenv(name, value)
        save_sample_model(f"s3://{s3.bucket}/shop")
        assert Learner.load(f"s3://{s3.bucket}/shop").observations == 5
    with pytest.raises(ServiceUnavailableError):
        store.get("a/b/2")
