"""Generation deltas and snapshot parts: their size, retention, stale writers and corruption."""

import random

import msgpack
import pytest
from msgspec.structs import replace

from streamnb.errors import ConcurrentUpdateError, CorruptObjectError
from streamnb.settings import EventSettings, ModelSettings
from streamnb.spec.changes import ParserConfigChange
from streamnb.spec.model_spec import ModelSpec
from streamnb.spec.sources import ParserConfig, Source
from streamnb.storage.conversion import encode_snapshot, encode_spec
from streamnb.storage.objects import Plan, ShardKey
from streamnb.storage.retention import GarbageCollector
from tests.store_support import intercept_store, open_repository, read_files, shift_clock

CONFIG = ParserConfig(EventSettings())


@pytest.fixture(autouse=True)
def _skip_fsync(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)


def add_file(spec, name):
    source = Source("file", name, name * 8, end=0, parser_config=CONFIG, path=f"/data/{name}.csv")
    return spec.put_sources({f"file-{name}": source})


def publish_files(directory, count, repository=None):
    """Publish a generation for each file. Without `repository`, each is a separate command."""
    for _ in range(count):
        writer = repository or open_repository(directory)
        live = writer.find_live_generation()
        spec = live.spec if live else ModelSpec(ModelSettings("category"), CONFIG)
        live = writer.publish(Plan(live, add_file(spec, f"{len(spec.sources):04}")))
    return live


def list_deltas(directory):
    paths = sorted((directory / "generations").iterdir())
    return [path for path in paths if "partial_spec" in msgpack.unpackb(path.read_bytes())[2]]


def publish_chain(directory):
    """Return a live generation that ends a chain of at least 15 deltas, and those deltas' paths."""
    live = publish_files(directory, 100, repository := open_repository(directory))
    while int((deltas := list_deltas(directory)[-15:])[0].name) != live.number - 14:
        live = publish_files(directory, 1, repository)
    return live, deltas


@pytest.mark.parametrize(("file_count", "is_one_command"), [(600, True), (200, False)])
def test_stored_bytes_are_proportional_to_the_file_count(tmp_path, file_count, is_one_command):
    live = publish_files(tmp_path, file_count, is_one_command and open_repository(tmp_path))
    assert sum(map(len, read_files(tmp_path).values())) < 12 * len(encode_spec(live.spec))
    assert open_repository(tmp_path).get_live_generation() == live
    assert {msgpack.unpackb(path.read_bytes())[1] for path in list_deltas(tmp_path)} == {2}


def test_following_a_chain_lists_no_generations(tmp_path):
    live, deltas = publish_chain(tmp_path)
    content = deltas[-1].read_bytes()
    deltas[-1].unlink()
    (follower := open_repository(tmp_path)).get_live_generation()
    deltas[-1].write_bytes(content)
    with intercept_store(lambda *_: pytest.fail("listed"), ["list"]):
        assert follower.get_live_generation() == live


@pytest.mark.parametrize("seed", range(3))
def test_every_reader_gets_the_published_spec_through_changes_and_retention(tmp_path, seed):
    rng, repositories = random.Random(seed), [open_repository(tmp_path) for _ in range(3)]
    live = publish_files(tmp_path, 40, repositories[0])
    specs = [live.spec]
    for step in range(120):
        spec, source_id = live.spec, rng.choice(list(live.spec.sources))
        digests = spec.erasures.hash_values({"customer": [str(step)]})
        spec = rng.choice(
            [
                add_file(spec, f"new{step}"),
                spec.remove_sources([source_id]),
                spec.put_sources({source_id: replace(spec.sources[source_id], end=step + 1)}),
                spec.add_changes(ParserConfigChange(CONFIG, start_offsets={source_id: step})),
                replace(spec, erasures=spec.erasures.add_digests(digests)),
                replace(rng.choice(specs), erasures=spec.erasures),
            ]
        )
        live = rng.choice(repositories).publish(Plan(live, spec))
        specs.append(spec)
        if rng.random() < 0.1:
            with shift_clock(40 * 86_400):
                GarbageCollector(open_repository(tmp_path)).collect()
        reader = rng.choice([*repositories, open_repository(tmp_path)])
        assert reader.get_live_generation() == (live.number, spec)
    assert list_deltas(tmp_path)
    assert not (tmp_path / "generations/00000041").exists()


def test_a_stale_writer_cannot_reuse_a_deleted_number(tmp_path):
    base = publish_files(tmp_path, 50, stale := open_repository(tmp_path))
    stale.get_live_generation()
    live = publish_files(tmp_path, 100, open_repository(tmp_path))
    with shift_clock(40 * 86_400):
        GarbageCollector(open_repository(tmp_path)).collect()
    assert not (tmp_path / f"generations/{base.number + 1:08}").exists()
    with pytest.raises(ConcurrentUpdateError):
        stale.publish(Plan(base, add_file(base.spec, "late")))
    assert stale.get_live_generation() == live


@pytest.mark.parametrize("damage", ["corrupt", "delete", "swap"])
def test_a_damaged_delta_is_recovered_only_from_a_snapshot_that_includes_it(tmp_path, damage):
    live, deltas = publish_chain(tmp_path)
    contents = {path: path.read_bytes() for path in deltas}
    for path in deltas[5:]:
        path.unlink()
    (repository := open_repository(tmp_path)).save_snapshot(
        repository.get_live_generation().spec, None, generation=int(deltas[4].name)
    )

    def corrupt_delta(index):
        for path, content in contents.items():
            path.write_bytes(content)
        deltas[index].write_bytes(contents[deltas[0]] if damage == "swap" else b"corrupt")
        if damage == "delete":
            deltas[index].unlink()

    corrupt_delta(5)
    with pytest.raises(CorruptObjectError, match="snapshots restore"):
        open_repository(tmp_path).get_live_generation()
    corrupt_delta(4)
    assert open_repository(tmp_path).get_live_generation() == live
    live = publish_files(tmp_path, 1)  # a full copy, which needs no snapshot
    next((tmp_path / "snapshots").iterdir()).unlink()
    assert open_repository(tmp_path).get_live_generation() == live


def save_snapshot(repository):
    number, spec = repository.get_live_generation()
    shards = {source_id: ShardKey(spec.version, source_id, 0) for source_id in spec.sources}
    return repository.save_snapshot(spec, None, generation=number, shards=shards)


def test_a_snapshot_of_many_files_writes_only_what_changed(tmp_path):
    publish_files(tmp_path, 400, repository := open_repository(tmp_path))
    snapshots, before = [save_snapshot(repository)], read_files(tmp_path)
    for _ in range(20):
        publish_files(tmp_path, 1, repository)
        snapshots.append(save_snapshot(repository))
    added = [content for name, content in read_files(tmp_path).items() if name not in before]
    assert sum(map(len, added)) < 3 * len(encode_snapshot(snapshots[-1]))
    assert list(open_repository(tmp_path).iter_snapshots()) == snapshots[::-1]


def test_snapshot_parts_are_repaired_by_a_save_and_deleted_when_unused(tmp_path):
    live = publish_files(tmp_path, 100, repository := open_repository(tmp_path))
    first, parts = save_snapshot(repository), read_files(tmp_path / "snapshot-parts")
    (tmp_path / "snapshot-parts" / min(parts)).write_bytes(b"corrupt")
    save_snapshot(repository)
    assert open_repository(tmp_path).find_snapshot(first.id) == first
    repository.publish(Plan(live, live.spec.remove_sources(["file-0000"])))
    last = save_snapshot(repository)
    with shift_clock(40 * 86_400):
        GarbageCollector(open_repository(tmp_path), max_age=1).collect()
    assert list(open_repository(tmp_path).iter_snapshots()) == [last]
    assert len(parts.keys() - read_files(tmp_path / "snapshot-parts").keys()) == 1
