"""One worker on a real broker: codecs, transactions, gaps, dead letters and `produce`."""

import json
import time

import msgpack
import pytest
from confluent_kafka.admin import (
    AclBinding,
    AclOperation,
    AclPermissionType,
    ResourcePatternType,
    ResourceType,
)
from kafka import KafkaProducer, codec

from scripts.servers import Kafka, find_free_port, wait_until
from streamnb_kafka.config import load_config
from streamnb_kafka.context import AppContext
from tests.kafka_support import Broker
from tests.support import SAMPLE_EVENTS, count_lines


@pytest.fixture
def cli(cli, topic):
    return cli.configure(kafka=topic.settings)


def test_a_single_record_is_counted_once_across_a_restart(cli, topic):
    topic.send(SAMPLE_EVENTS[:1])
    assert [cli.consume()["lines"], cli.consume()["lines"]] == [1, 0]
    assert cli.run_json("score")["observations"] == 1


def test_malformed_values_are_rejected_and_null_values_and_binary_keys_are_ignored(cli, topic):
    value = msgpack.packb(SAMPLE_EVENTS[0])
    topic.send([value, value[:-2], None, value], key=b"\xff\xfe")
    cli.configure(events={"format": "msgpack"}).consume()
    tallies = cli.run_json("status")["tallies"]
    assert (tallies["lines"], tallies["refused"], tallies["ignored"]) == (2, 1, 1)
    (letter,) = cli.run_json("dead-letters", "--show", 1)["latest"]
    assert (letter["offset"], letter["reason"]) == (1, "the event is not valid MessagePack")
    assert "young" in letter["original"]


def test_one_partition_can_mix_every_codec(cli, topic):
    for name in ("gzip", "snappy", "lz4", "zstd"):
        topic.send(SAMPLE_EVENTS * 20, **{"compression.type": name})
    for name in ("gzip", "snappy", "zstd"):  # kafka-python frames snappy as the Java client does
        options = {"compression_type": name, "linger_ms": 100}
        with KafkaProducer(bootstrap_servers=topic.broker.servers, **options) as producer:
            for event in SAMPLE_EVENTS * 20:
                producer.send(topic.name, json.dumps(event).encode())
    cli.consume()
    assert cli.get_counts("age") == count_lines(SAMPLE_EVENTS * 140, "age")


def test_lz4_frames_written_by_the_broker_are_read(cli, broker):
    topic = broker.create_topic(**{"compression.type": "lz4"})
    topic.send(SAMPLE_EVENTS * 2_000, **{"linger.ms": 100})  # several 64 KiB blocks in a batch
    cli.configure(kafka=topic.settings).consume()
    assert cli.get_counts("age") == count_lines(SAMPLE_EVENTS * 2_000, "age")


def test_only_committed_transactions_count_and_a_marker_may_end_the_log(cli, topic):
    topic.send_transaction(SAMPLE_EVENTS[:2])
    topic.send_transaction(SAMPLE_EVENTS * 3, commit=False)
    topic.send_transaction(SAMPLE_EVENTS[2:])
    topic.send_transaction(SAMPLE_EVENTS, commit=False)
    wait_until(
        lambda: cli.consume() and cli.run_json("status")["sources"][0]["position"] == 29,
        "the last marker",
    )
    assert cli.get_counts("age") == count_lines(SAMPLE_EVENTS, "age")
    assert cli.run_json("snapshots", "verify")["records_recomputed"] == 29


def test_a_lookup_by_time_skips_markers_and_aborted_records(cli, broker):
    topic = broker.create_topic(2)
    # A marker follows each transaction, and has the current time.
    topic.send_transaction(SAMPLE_EVENTS[:2], partition=0, time=1_000)  # offsets 0 and 1
    topic.send_transaction(SAMPLE_EVENTS[:2], partition=0, time=3_000, commit=False)  # 3 and 4
    topic.send_transaction(SAMPLE_EVENTS[:1], partition=0, time=2_000)  # 6
    topic.send_transaction(SAMPLE_EVENTS[:1], partition=0, time=4_000)  # 8
    topic.send(SAMPLE_EVENTS[:3], partition=1, time=2_000)
    client = topic.settings["client"] | {"max_partition_fetch_bytes": 1}  # one batch per fetch
    cli.configure(kafka=topic.settings | {"client": client})
    with AppContext(load_config(cli.directory / "streamnb.toml")).connect_log() as log:
        stream_id, _ = log.list_partitions()
        wait_until(lambda: log.get_offset_ranges()[stream_id].end == 10, "the last marker")
        offsets = [list(log.find_offsets(time).values()) for time in (1_000, 2_000, 3_000, 5_000)]
    assert offsets == [[0, 0], [6, 0], [8, 3], [10, 3]]


def test_a_snapshot_has_active_idle_and_emptied_partitions_of_every_topic(cli, broker, topic):
    second_topic = broker.create_topic(2)
    topic.send(SAMPLE_EVENTS)
    second_topic.send(SAMPLE_EVENTS, partition=1)
    second_topic.delete_records_before(5, partition=1)
    cli.configure(kafka=topic.settings | {"topics": [topic.name, second_topic.name]}).consume()
    assert cli.run_json("snapshots", "show")["positions"] == {
        f"{topic.name}:0": 5,
        f"{second_topic.name}:0": 0,
        f"{second_topic.name}:1": 5,
    }
    assert cli.run_json("replay", "--until", "now")["observations"] == 5


def test_start_latest_is_resolved_once_and_new_partitions_start_at_offset_zero(cli, topic):
    topic.send(SAMPLE_EVENTS)
    worker = cli.configure(kafka=topic.settings | {"start": "latest"}).start("consume")
    wait_until(lambda: "Reading 1" in worker.log(), "the worker")
    worker.kill()
    topic.set_partition_count(2)
    topic.send(SAMPLE_EVENTS[:4])
    cli.consume()
    assert cli.get_counts("age") == count_lines(SAMPLE_EVENTS[:4], "age")


def test_a_retention_gap_stops_the_worker_until_it_is_accepted(cli, topic):
    topic.send(SAMPLE_EVENTS)
    cli.consume()
    topic.send(SAMPLE_EVENTS * 2)
    topic.delete_records_before(12)
    error = cli.run_expecting_error("consume", "--until-end")
    assert all(part in error for part in ("gap", "7 records", "--accept-gap"))
    cli.consume("--accept-gap")
    assert cli.get_counts("age") == count_lines(SAMPLE_EVENTS + SAMPLE_EVENTS[2:], "age")
    assert "no longer available" in cli.run_json("snapshots", "verify")["not_checked"][0]


def test_a_recreated_topic_is_never_read_as_the_original(cli, topic):
    topic.send(SAMPLE_EVENTS)
    cli.consume()
    worker = cli.start("consume")
    wait_until(lambda: "Reading 1" in worker.log(), "the worker")
    topic.recreate()
    topic.send(SAMPLE_EVENTS * 2)
    assert worker.wait(60) == 1
    assert "deleted and recreated" in worker.log()
    assert cli.run_json("score")["observations"] == 5
    cli.consume("--accept-gap")
    assert cli.get_counts("age") == count_lines(SAMPLE_EVENTS * 3, "age")


@pytest.mark.parametrize("options", [[], ["--accept-gap"]])
def test_a_recreated_topic_keeps_what_was_served_and_not_saved(cli, topic, options):
    topic.set_partition_count(2)
    topic.send(SAMPLE_EVENTS)
    server = cli.configure(snapshots={"every": "1h"}).serve("run", *options)
    server.wait_for_lines(5)
    topic.recreate()
    topic.send(SAMPLE_EVENTS * 2)
    if not options:
        wait_until(lambda: len(cli.run_json("status")["problems"]) == 2, "both stops")
        assert (cli.run_json("status")["observations"], server.score()["stale"]) == (5, True)
        worker = cli.start("consume", "--accept-gap")
        wait_until(lambda: not cli.run_json("status")["problems"], "the accepted gap")
        worker.terminate()
    server.wait_for_lines(15)
    topic.send(SAMPLE_EVENTS)
    server.wait_for_lines(20)
    wait_until(lambda: not server.score()["stale"], "recovery")
    server.stop()
    assert cli.get_counts("age") == count_lines(SAMPLE_EVENTS * 4, "age")


def test_a_record_larger_than_every_fetch_limit_is_read(cli, broker):
    topic = broker.create_topic(2, **{"max.message.bytes": 2**24})
    topic.send([SAMPLE_EVENTS[0] | {"padding": "x" * size} for size in (2**22, 2**23)], partition=1)
    topic.send(SAMPLE_EVENTS)
    names = "fetch_max_bytes", "max_partition_fetch_bytes", "receive_message_max_bytes"
    client = topic.settings["client"] | dict.fromkeys(names, 100_000)
    result = cli.configure(kafka=topic.settings | {"client": client}).consume()
    assert (result["lines"], result["refused"]) == (6, 1)


def test_record_timestamps_decide_the_catalogue_after_a_restart(cli, topic):
    lookups = [
        {"file": cli.write_file("skus.csv", "sku,category\n1,toys\n2,books\n"), "key": "sku"}
    ]
    cli.configure(lookups=lookups).consume()
    topic.send([{"sku": 1}, {"sku": 2}], time=time.time() - 60)
    cli.write_file("skus.csv", "sku,category\n1,games\n")
    topic.send([{"sku": 1}] * 3, time=time.time() + 60)
    cli.consume()
    assert cli.get_counts() == {("toys",): 1, ("books",): 1, ("games",): 3}


def test_truncation_is_detected_by_the_leader_epoch_after_the_log_has_grown_again(cli):
    with Kafka() as kafka:
        topic = Broker(kafka.servers).create_topic()
        topic.send(SAMPLE_EVENTS)
        (segment,) = kafka.directory.glob(f"data-0/{topic.name}-0/*.log")
        segment_size = segment.stat().st_size
        topic.send(SAMPLE_EVENTS)
        cli.configure(kafka=topic.settings).consume()
        kafka.kill()
        with segment.open("r+b") as file:  # simulates a power failure before the flush
            file.truncate(segment_size)
        kafka.start(0)
        topic.send(SAMPLE_EVENTS * 2)
        assert "truncated to offset 5" in cli.run_expecting_error("consume", "--until-end")
        cli.consume("--accept-gap")
        assert cli.get_counts("age") == count_lines(SAMPLE_EVENTS * 4, "age")


def test_a_compacted_topic_requires_allow_compacted(cli, broker):
    topic = broker.create_topic(**{"cleanup.policy": "compact"})
    topic.send(SAMPLE_EVENTS, key="key")
    cli.configure(kafka=topic.settings)
    assert "allow_compacted" in cli.run_expecting_error("consume", "--until-end")
    assert cli.configure(kafka=topic.settings | {"allow_compacted": True}).consume()["lines"] == 5


def test_the_consecutive_rejection_limit_applies_across_partitions(cli, topic):
    topic.set_partition_count(4)
    topic.send([{"kind": "toys"}] * 1_200)
    assert "consecutive events were rejected" in cli.run_expecting_error("consume")
    assert cli.configure(events={"paths": {"category": "kind"}}).consume()["lines"] == 1_200


def test_dead_letters_are_also_written_to_the_dead_letter_topic(cli, broker, topic):
    dead_letter_topic = broker.create_topic()
    topic.send([SAMPLE_EVENTS[0], b"invalid", SAMPLE_EVENTS[1]])
    cli.configure(kafka=topic.settings | {"dead_letter_topic": dead_letter_topic.name}).consume()
    assert dead_letter_topic.read_events() == [
        {"partition": f"{topic.name}:0", "offset": 1, "reason": "the event is not valid JSON"}
    ]


def test_a_dead_letter_topic_that_denies_writes_is_named_and_counts_are_saved(cli):
    properties = {
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "allow.everyone.if.no.acl.found": "true",
    }
    with Kafka(properties=properties) as kafka:
        broker = Broker(kafka.servers)
        topic, read_only, hidden = (broker.create_topic() for _ in range(3))
        for name, user in ((read_only.name, "User:ANONYMOUS"), (hidden.name, "User:other")):
            resource = ResourceType.TOPIC, name, ResourcePatternType.LITERAL
            binding = AclBinding(*resource, user, "*", AclOperation.READ, AclPermissionType.ALLOW)
            broker.admin.create_acls([binding])[binding].result()
        for name in (read_only.name, hidden.name):
            topic.send([*SAMPLE_EVENTS, b"invalid"])
            cli.configure(kafka=topic.settings | {"dead_letter_topic": name})
            remedy = f"Grant Write on the topic {name}."
            wait_until(lambda: cli.run("check").code, "the permissions")
            assert remedy in json.loads(cli.run("check", "--json").out)["problems"][0]
            result = cli.run_successfully("consume", "--until-end")
            assert f"{remedy} Counts are still saved" in " ".join(result.err.split())
        status = cli.run_json("status")
        assert (status["observations"], cli.run_json("dead-letters")["total"]) == (10, 2)


def test_an_unavailable_compression_type_is_an_error_only_for_writing(cli, topic, monkeypatch):
    monkeypatch.setattr(codec, "has_lz4", lambda: False)  # even if the lz4 package is installed
    settings = topic.settings | {"client": {"compression_type": "lz4"}}
    message = "compression_type is 'lz4', which is not available for writing. Use one of: gzip"
    cli.configure(kafka=settings | {"dead_letter_topic": topic.broker.create_topic().name})
    assert message in cli.run_expecting_error("consume", "--until-end")
    assert message in cli.run_expecting_error("produce", "--topic", topic.name, "--generated")
    topic.send(SAMPLE_EVENTS, **{"compression.type": "lz4"})
    assert cli.configure(kafka=settings).consume()["lines"] == 5


def test_a_missing_topic_or_broker_is_reported_in_one_line(cli, topic):
    cli.configure(kafka=topic.settings | {"topics": [topic.name[:-1]]})
    assert f"Did you mean '{topic.name}'" in cli.run_expecting_error("consume")
    cli.configure(kafka=topic.settings | {"bootstrap_servers": f"127.0.0.1:{find_free_port()}"})
    (error,) = cli.run_expecting_error("consume").splitlines()
    assert "cannot be reached" in error


def test_produce_sends_files_and_generated_orders_and_creates_topics_on_request(cli, topic):
    cli.write_file("a.csv", "Title\nage;category\nold;toys\n")
    new_topic = f"{topic.name}-new"
    assert "--create" in cli.run_expecting_error("produce", "--topic", new_topic, "a.csv")
    cli.run_successfully("produce", "--topic", new_topic, "--create", 2, "a.csv")
    cli.run_successfully("produce", "--topic", topic.name, "--generated", "--count", 99)
    cli.configure(kafka=topic.settings | {"topics": [topic.name, new_topic]})
    assert cli.consume()["lines"] == 100
