"""Several workers and servers on the same topics."""

import json
import random

import polars as pl
import pytest
from msgspec.json import encode

from scripts.servers import Kafka, wait_until
from streamnb import Learner, limits
from streamnb.storage.compare import find_first_difference
from streamnb_kafka.config import load_config
from streamnb_kafka.context import AppContext
from streamnb_kafka.replay.replayer import Replayer
from tests.chaos import run_chaos
from tests.complete_journey import TRAIT_SETS, load_lines
from tests.kafka_support import Broker
from tests.support import SAMPLE_EVENTS, count_lines

START_TIME = 1_704_067_200  # 2024-01-01 00:00 UTC


def wait_for_stored_lines(cli, line_count):
    def count_stored_lines():
        result = cli.run("status", "--json")
        return 0 if result.code else json.loads(result.out)["observations"]

    wait_until(lambda: count_stored_lines() == line_count, f"{line_count} checkpointed lines")


def test_complete_journey_counts_are_exact_after_a_worker_is_killed(cli, broker):
    topic, table = (
        broker.create_topic(6),
        load_lines().select(*TRAIT_SETS["C"], "category", "basket_id"),
    )
    half_count, producer_settings = len(table) // 2, {"compression.type": "lz4", "linger.ms": 50}
    topic.send(map(encode, table[:half_count].iter_rows(named=True)), **producer_settings)
    model = {"target": "category", "traits": TRAIT_SETS["C"]}
    cli.configure(model=model, kafka=topic.settings, snapshots={"every": "0.3s"})
    worker, shard_directory = cli.start("consume"), cli.directory / "snapshots/shards"
    wait_until(
        lambda: any(shard_directory.glob("*/*/0*[1-9]*-0")), "a checkpoint", interval_seconds=0.01
    )
    worker.kill()
    topic.send(map(encode, table[half_count:].iter_rows(named=True)), **producer_settings)
    assert half_count <= cli.consume()["lines"] < 1_462_262
    learner = Learner.load(cli.directory / "snapshots")
    for trait in TRAIT_SETS["C"]:
        grouped = table.drop_nulls(trait).group_by(pl.col(trait).cast(pl.String), "category").len()
        expected = {(value, category): count for value, category, count in grouped.iter_rows()}
        assert learner.factor(trait).counts() == expected
    assert cli.run_json("score", "household_id=1")["observations"] == 1_462_262


def test_a_purchase_changes_the_scores_of_every_replica(cli, broker):
    topic = broker.create_topic(4)
    topic.send(SAMPLE_EVENTS)
    cli.configure(kafka=topic.settings, snapshots={"every": "1s"})
    commands = ["run", "run", "serve", "serve --follow store"]
    servers = [cli.serve(*command.split()) for command in commands]
    for server in servers:
        server.wait_for_lines(5)
        assert server.score({"age": "young"})["scores"][0]["category"] == "toys"
    topic.send([{"age": "young", "category": "games"}] * 40)
    for server in servers:
        server.wait_for_lines(45)
        assert server.score({"age": "young"})["scores"][0]["category"] == "games"


def test_a_server_returns_stale_scores_during_a_kafka_outage_and_recovers(cli):
    with Kafka() as kafka:
        topic = Broker(kafka.servers).create_topic()
        topic.send(SAMPLE_EVENTS)
        cli.configure(kafka=topic.settings).consume()
        servers = [cli.serve("run")]
        kafka.kill()
        servers.append(cli.serve("serve"))
        for server in servers:
            wait_until(lambda server=server: server.score()["stale"], "a stale response")
            assert server.score()["observations"] == 5
        kafka.start(0)
        topic.send(SAMPLE_EVENTS)
        for server in servers:
            server.wait_for_lines(10)
            wait_until(lambda server=server: not server.score()["stale"], "a current response")


def test_an_undo_and_an_erasure_reach_running_workers_and_servers(cli, broker):
    topic, model = broker.create_topic(4), {"target": "category", "traits": ["age", "customer"]}
    cli.configure(model=model, kafka=topic.settings, snapshots={"every": "1s"})
    customers = "ann-secret", "bob"
    valid_events = [event | {"customer": name} for event in SAMPLE_EVENTS for name in customers]
    topic.send(valid_events, time=START_TIME)
    cli.consume()
    for partition in range(4):
        topic.delete_records_before(2, partition)  # so that no replay can start at offset 0
    workers, server = [cli.start("consume"), cli.start("consume")], cli.serve()
    topic.send([{"customer": "bot", "category": "spam"}] * 50, time=START_TIME + 3_600)
    topic.send(valid_events, time=START_TIME + 7_200)
    wait_for_stored_lines(cli, 70)
    time_range = "--from", "2024-01-01 01:00", "--until", "2024-01-01 02:00"
    cli.run_successfully("undo", *time_range, "--apply")
    server.wait_for_lines(20)
    cli.run_successfully("erase", "customer=ann-secret")
    topic.send(valid_events, time=START_TIME + 9_000)
    wait_until(lambda: server.score({"customer": "ann-secret"})["unseen"], "the erasure")
    server.wait_for_lines(30)
    wait_for_stored_lines(cli, 30)
    for worker in workers:
        worker.terminate()
        assert worker.wait(60) == 0, worker.log()
    assert cli.get_counts("age") == count_lines(valid_events * 3, "age")
    paths = [path for path in (cli.directory / "snapshots").rglob("*") if path.is_file()]
    stored_bytes = b"".join(path.read_bytes() for path in paths)
    assert (b"bob" in stored_bytes, b"ann-secret" in stored_bytes) == (True, False)
    assert cli.run_json("snapshots", "verify")["records_recomputed"] > 0


def assert_replay_equals_snapshot(replayer, base, snapshot):
    """Replay from the snapshot `base`, or from the start of the log if it is None."""
    repository = replayer.repository
    spec, expected = repository.load_snapshot(snapshot)
    pipeline = replayer.context.create_pipeline(spec)
    model = pipeline.model
    for source_id in spec.sources:
        keys = [base.shards[source_id]] if base and source_id in base.shards else []
        model.put_shard(repository.load_first_intact_shard(spec, model.schema, source_id, keys))
    replayer.advance_shards(pipeline, snapshot.get_offsets())
    assert len(spec.sources) == 3
    for source_id in spec.sources:
        shards = expected.get_shard(source_id), model.get_shard(source_id)
        assert find_first_difference(*(shard.serialize() for shard in shards)) is None


def test_a_replay_equals_every_snapshot_for_any_base_and_chunk_size(cli, broker, monkeypatch):
    topic, rng, committed = broker.create_topic(3), random.Random(0), []
    model = {"target": "category", "traits": ["age"], "half_life": "3h", "time_traits": ["hour"]}
    cli.configure(model=model, kafka=topic.settings, snapshots={"every": "0.3s"})
    for day in range(4):
        worker = cli.start("consume")  # each new worker causes a rebalance
        wait_until(lambda worker=worker: "Reading" in worker.log(), "the worker")
        events = [
            rng.choice(SAMPLE_EVENTS)
            | {"at": START_TIME + 86_400 * day + rng.choice([60 * minute, 60 * minute, -9_000])}
            for minute in range(90)
        ]
        topic.send_transaction(events, commit=day != 1, time=lambda event: event["at"])
        committed += events * (day != 1)
        wait_for_stored_lines(cli, len(committed))
    cli.close()
    cli.consume()
    context = AppContext(load_config(cli.directory / "streamnb.toml"))
    snapshots_by_offsets = {
        tuple(snapshot.get_offsets().values()): snapshot
        for snapshot in context.repository.iter_snapshots()
    }
    snapshots = list(snapshots_by_offsets.values())  # newest first
    assert len(snapshots) >= 3
    with Replayer(context) as replayer:
        for index, snapshot in enumerate(snapshots):
            for base in [*snapshots[index + 1 : index + 3], None]:
                monkeypatch.setattr(limits, "CHUNK_RECORDS", rng.choice([1, 7, 4_096]))
                assert_replay_equals_snapshot(replayer, base, snapshot)

    timestamp, reference = START_TIME + 2 * 86_400 + 1_800, Learner(**model, time="at")
    reference.observe_many(event for event in committed if event["at"] < timestamp)
    counts = cli.get_counts("age", options=["--at", timestamp])
    shares = {cell: count / sum(counts.values()) for cell, count in counts.items()}
    entries = reference.factor("age").entries()
    expected_shares = {tuple(values.values()): share for values, share in entries if share}
    assert cli.run_json("score", "--at", timestamp)["observations"] == reference.observations
    assert shares == pytest.approx(expected_shares, rel=1e-9)


def test_counts_are_exact_after_ten_faults():
    assert run_chaos(fault_count=10).checkpointed_line_count > 0


def test_snapshots_continue_after_a_topic_is_removed_from_the_configuration(cli, broker):
    topics = [broker.create_topic(), broker.create_topic()]
    settings = topics[0].settings | {"topics": [topic.name for topic in topics]}
    cli.configure(kafka=settings, snapshots={"every": "0.3s"}).consume()

    def get_snapshot_offset(topic):
        return cli.run_json("snapshots", "show")["positions"][f"{topic.name}:0"]

    for topic in topics:
        worker = cli.configure(kafka=topic.settings).start("consume")
        topic.send(SAMPLE_EVENTS)
        wait_until(lambda topic=topic: get_snapshot_offset(topic) == 5, "a snapshot")
        worker.terminate()
        assert worker.wait(60) == 0
