"""The worker on a JSON Lines file."""

import json

import pytest

from streamnb import limits
from tests.support import MODEL, SAMPLE_EVENTS, count_lines

RENAMED_TARGET_EVENTS = [{"age": "old", "kind": "toys"}]


@pytest.fixture
def cli(cli):
    cli.write_file("log.jsonl", "")
    return cli.configure(file={"path": "log.jsonl"})


def append_to_log(cli, content):
    cli.write_file("log.jsonl", content, "a")


def list_stored_files(cli, prefix=""):
    paths = [path for path in (cli.directory / "snapshots" / prefix).rglob("*") if path.is_file()]
    assert paths
    return paths


def test_a_restart_resumes_at_the_checkpoint_and_a_partial_line_is_deferred(cli):
    assert cli.consume()["events"] == 0
    append_to_log(cli, SAMPLE_EVENTS[:1])
    append_to_log(cli, json.dumps(SAMPLE_EVENTS[1])[:10])
    assert [cli.consume()["lines"], cli.consume()["lines"]] == [1, 0]
    append_to_log(cli, [json.dumps(SAMPLE_EVENTS[1])[10:], "", *SAMPLE_EVENTS[2:]])
    assert cli.consume()["lines"] == 4
    assert cli.get_counts("age") == count_lines(SAMPLE_EVENTS, "age")

    def read_modification_times():
        paths = (cli.directory / "snapshots/shards").rglob("*")
        return {path: path.stat().st_mtime_ns for path in paths}

    times_before = read_modification_times()
    cli.consume()
    assert read_modification_times() == times_before != {}


def test_a_malformed_event_becomes_a_dead_letter_without_its_content(cli):
    oversized_line = "x" * (limits.MAX_EVENT_BYTES + 10)
    append_to_log(cli, [SAMPLE_EVENTS[0], "{secret", oversized_line, SAMPLE_EVENTS[1]])
    expected = {"events": 4, "lines": 2, "refused": 2, "fit_cpu_seconds": 0}
    assert cli.consume() | {"fit_cpu_seconds": 0} == expected
    (letter,) = cli.run_json("dead-letters", "--reason", "json", "--show", 1)["latest"]
    assert (letter["offset"], letter["place"], letter["original"]) == (1, "offset 1", "{secret")
    assert cli.run_json("dead-letters")["reasons"] == {
        "the event is not valid JSON": 1,
        "the event is larger than 8 MiB": 1,
    }
    assert not any(b"secret" in path.read_bytes() for path in list_stored_files(cli))
    status = cli.run_json("status")
    assert (status["refused"], status["lag"], status["observations"]) == (2, 0, 2)


@pytest.mark.parametrize("event_count", [3, 1_500])
def test_a_wrong_configuration_stops_the_worker_without_skipping_events(cli, event_count):
    append_to_log(cli, RENAMED_TARGET_EVENTS * event_count)
    for _ in range(2):
        error = cli.run_expecting_error("consume", "--until-end")
        assert "has no category" in error
        assert "--skip-bad-events" in error
    assert cli.configure(events={"paths": {"category": "kind"}}).consume()["lines"] == event_count


def test_checkpointed_rejections_are_read_again_after_a_migration(cli):
    append_to_log(cli, SAMPLE_EVENTS + RENAMED_TARGET_EVENTS * 600)
    cli.consume()
    append_to_log(cli, RENAMED_TARGET_EVENTS * 600 + SAMPLE_EVENTS)
    assert "1,000 consecutive events" in cli.run_expecting_error("consume", "--until-end")
    cli.configure(events={"paths": {"category": "category | kind"}})
    assert "streamnb migrate --apply" in cli.run_expecting_error("consume", "--until-end")
    cli.run_successfully("migrate", "--apply")
    cli.consume()
    status = cli.run_json("status")
    assert (status["observations"], status["refused"]) == (1_210, 0)
    assert cli.run_json("snapshots", "verify")["ok"]


def test_skip_bad_events_continues_past_the_rejection_limit(cli):
    append_to_log(cli, RENAMED_TARGET_EVENTS * 1_500 + SAMPLE_EVENTS)
    assert cli.consume("--skip-bad-events")["refused"] == 1_500
    append_to_log(cli, SAMPLE_EVENTS)
    assert cli.consume()["lines"] == 5


@pytest.mark.parametrize(
    "new_events", [SAMPLE_EVENTS[:2], SAMPLE_EVENTS[:1] + SAMPLE_EVENTS[::-1], SAMPLE_EVENTS[::-1]]
)
def test_a_rewritten_file_stops_the_worker_until_the_gap_is_accepted(cli, new_events):
    append_to_log(cli, SAMPLE_EVENTS)
    cli.consume()
    cli.write_file("log.jsonl", new_events)
    assert "--accept-gap" in cli.run_expecting_error("consume", "--until-end")
    cli.consume("--accept-gap")
    assert cli.get_counts("age") == count_lines(SAMPLE_EVENTS + new_events, "age")


def test_a_corrupt_shard_is_recomputed_from_an_earlier_shard_and_the_log(cli):
    for _ in range(2):
        append_to_log(cli, SAMPLE_EVENTS)
        cli.consume()
    max(list_stored_files(cli, "shards")).write_bytes(b"invalid")
    assert "is corrupt" in cli.run_successfully("score").err
    assert cli.consume()["lines"] == 5
    assert cli.get_counts("age") == count_lines(SAMPLE_EVENTS * 2, "age")


def test_the_distinct_value_limit_stops_the_worker_and_names_the_trait(cli):
    append_to_log(cli, [{"age": age, "category": "a"} for age in range(200)])
    cli.configure(limits={"distinct_values": 100})
    error = cli.run_expecting_error("consume", "--until-end")
    assert "age has more than 100 different values" in error


def test_only_settings_that_change_counts_conflict_with_the_store(cli):
    append_to_log(cli, SAMPLE_EVENTS)
    cli.consume()
    cli.configure(serve={"port": 1}, snapshots={"every": "1h"}).consume()
    cli.configure(model=MODEL | {"target": "age", "traits": []})
    error = cli.run_expecting_error("consume", "--until-end")
    assert 'target: "category" is now "age"' in error
    assert "streamnb rebuild" in error
