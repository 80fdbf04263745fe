"""When ingestion must stop, scoring continues, nothing learned is lost, and the cause is shown."""

import json
from unittest.mock import Mock

import pytest

from scripts.servers import wait_until
from streamnb.errors import ConfigError, ServiceUnavailableError
from streamnb.ingest.error_policy import RejectionLimitError
from streamnb.storage.retention import GarbageCollector
from streamnb_kafka.connectors.event_log import CorruptPartitionError
from streamnb_kafka.operations.partition_stops import load_stops
from streamnb_kafka.operations.status import get_status
from streamnb_kafka.runtime.dead_letters import MAX_UNSENT_LETTERS, DeadLetterForwarder
from streamnb_kafka.runtime.status import CONSUME, RUN, SERVE
from streamnb_kafka.runtime.worker import Worker, WorkerOptions
from tests.simulated_node import MALFORMED, Node, SimulationState
from tests.simulation import skip_fitting
from tests.support import SAMPLE_EVENTS

ORDER = json.dumps({"kind": "purchase", "items": [{"category": "toys"}]}).encode()


@pytest.fixture
def state():
    with skip_fitting():
        state = SimulationState(0)
        state.partitions = {"p-0": [ORDER] * 3, "p-1": [ORDER] * 4}
        yield state


def start_node(state, role=RUN, stream_ids=None, **options):
    node = Node(state, role, **options)
    node.assign(stream_ids or state.partitions)
    node.worker.start()
    return node


def advance_nodes(*nodes, seconds=100):
    """Let `seconds` pass, in which the nodes read the log, and checkpoint or load snapshots."""
    nodes[0].state.now += seconds
    for node in nodes * 2:
        node.poll_to_end()
        node.run_maintenance()
        node.poll_to_end()


def count_served_lines(node):
    return node.worker.status.live.model.line_count


def read_stored_offsets(node):
    repository = node.context.repository
    return repository.get_offsets(repository.get_live_generation().spec)


def test_a_rejection_flood_stops_only_its_partition(state):
    node = start_node(state)
    state.partitions["p-0"] += [MALFORMED] * 900
    advance_nodes(node, seconds=0)
    state.partitions["p-0"] += [MALFORMED] * 900 + [ORDER]
    advance_nodes(node, seconds=0)
    assert read_stored_offsets(node) == {"p-0": 3, "p-1": 4}
    state.partitions["p-1"] += [MALFORMED] * 200
    advance_nodes(node)
    state.partitions["p-1"] += [ORDER]
    advance_nodes(node)
    assert count_served_lines(node) == 8
    assert node.worker.status.is_stale(state.now)
    (problem,) = get_status(node.context).problems
    assert problem.startswith("Learning from p:0 has stopped.")
    assert "p:0 offset 3: the event is not valid JSON" in problem
    assert node.worker.status.list_problems() == [problem]


def test_the_limit_across_partitions_outlasts_checkpoints_retries_and_a_restart(state):
    node = start_node(state)
    for rejection_count in (0, 450, 100):
        for values in state.partitions.values():
            values += [MALFORMED] * rejection_count
        advance_nodes(node)
    advance_nodes(node)
    assert node.worker.status.stops.keys() == {"p-0", "p-1"}
    assert read_stored_offsets(node) == {"p-0": 453, "p-1": 454}
    with pytest.raises(RejectionLimitError):
        start_node(state, CONSUME).poll_to_end()


def test_a_stopped_partition_is_read_only_when_its_retry_is_due(state):
    state.partitions["p-0"] += [MALFORMED] * 1_000
    advance_nodes(node := start_node(state), seconds=0)
    node.seek = Mock(wraps=node.seek)
    for _ in range(120):
        advance_nodes(node, seconds=1)
    assert node.seek.call_count == 5  # after 2, 6, 14, 30 and 62 seconds


def test_a_server_reports_a_stop_until_a_worker_passes_it(state):
    state.partitions["p-0"] += [MALFORMED] * 1_000 + [ORDER]
    advance_nodes(node := start_node(state))
    advance_nodes(server := start_node(state, SERVE))
    assert server.worker.status.is_stale(state.now)
    assert server.worker.status.list_problems() == get_status(node.context).problems != []

    skipping = Node(state)
    skipping.worker = Worker(skipping.context, skipping, CONSUME, WorkerOptions(True))
    skipping.consume_all()
    advance_nodes(node, server, seconds=1)
    assert load_stops(node) == {}
    for each in (node, server):
        assert (count_served_lines(each), each.worker.status.is_stale(state.now)) == (8, False)


def test_a_corrupt_batch_stops_its_partition_until_a_retry_reads_it(state, monkeypatch):
    node, poll = start_node(state), Node.poll

    def poll_corrupt_partition(node, timeout):
        if "p-0" in node.positions:
            raise CorruptPartitionError("p-0", "A checksum is invalid.")
        return poll(node, timeout)

    with monkeypatch.context() as patch:
        patch.setattr(Node, "poll", poll_corrupt_partition)
        advance_nodes(node)
    assert count_served_lines(node) == 4
    assert "A checksum is invalid." in get_status(node.context).problems[0]
    advance_nodes(node)
    assert (count_served_lines(node), get_status(node.context).problems) == (7, [])


@pytest.mark.parametrize("accepts_gap", [True, False])
def test_a_recreated_topic_keeps_the_unsaved_counts_of_every_worker(state, accepts_gap):
    nodes = [start_node(state, RUN, [key], accept_gaps=accepts_gap) for key in state.partitions]
    for node in nodes:
        node.poll_to_end()
    state.partitions |= {"q-0": [ORDER], "q-1": []}
    partitions = {"q-0": "p:0", "q-1": "p:1"}
    for node, stream_id in zip(nodes, partitions, strict=True):
        node.list_partitions = lambda: partitions
        node.assign([stream_id])
    for node in nodes:
        node.run_maintenance()
        node.worker.poll_once(0)
    advance_nodes(*nodes)
    new_offsets = {"q-0": 1, "q-1": 0} if accepts_gap else {}
    assert read_stored_offsets(nodes[0]) == {"p-0": 3, "p-1": 4} | new_offsets
    assert [count_served_lines(node) for node in nodes] == [7 + accepts_gap] * 2
    assert len(get_status(nodes[0].context).problems) == (0 if accepts_gap else 2)


def test_accepting_one_gap_keeps_the_unsaved_counts_of_other_partitions(state):
    nodes = [start_node(state, RUN, [stream_id]) for stream_id in state.partitions]
    for node in nodes:
        node.poll_to_end()
    state.partitions["p-0"] += [ORDER] * 2
    state.first_offsets["p-0"] = 4
    nodes[0].poll_to_end()
    nodes[1].run_maintenance()
    state.first_offsets["p-1"] = 4  # its records can no longer be read again
    advance_nodes(*nodes[::-1])
    assert read_stored_offsets(nodes[0]) == {"p-0": 3, "p-0-2": 5, "p-1": 4}


def test_intervals_and_staleness_ignore_a_wall_clock_that_steps_back(state):
    advance_nodes(node := start_node(state))
    advance_nodes(server := start_node(state, SERVE), seconds=0)
    state.clock_error = -3_600
    state.partitions["p-0"] += [ORDER]
    advance_nodes(node, seconds=2)
    assert read_stored_offsets(node)["p-0"] == 4
    assert node.worker.status.get_snapshot_age(state.now + 5) == 5
    assert server.worker.status.get_snapshot_age(state.now) == 2
    assert not node.worker.status.is_stale(state.now)
    assert node.worker.status.is_stale(state.now + 11)


def test_retention_runs_before_a_save_and_after_a_failed_one(state, monkeypatch):
    node, calls = start_node(state), []

    def fail_to_write(key, content):
        calls.append("write")
        raise ServiceUnavailableError("No space left on device.")

    monkeypatch.setattr(GarbageCollector, "collect", lambda _: calls.append("collect"))
    node.poll_to_end()
    node.put = fail_to_write
    for _ in range(2):
        state.now += 20
        node.run_maintenance()
    assert calls == ["collect", "write", "write", "collect"]


def test_a_failure_of_retention_prevents_no_save(state, monkeypatch):
    monkeypatch.setattr(
        GarbageCollector, "collect", Mock(side_effect=ServiceUnavailableError("No"))
    )
    advance_nodes(node := start_node(state))
    assert read_stored_offsets(node) == {"p-0": 3, "p-1": 4}
    assert node.worker.status.list_problems() == ["Old snapshots were not deleted. No"]


def test_unsent_dead_letters_are_bounded_and_retried_after_a_delay():
    send, clock = Mock(side_effect=[ConfigError("Grant Write."), None]), Mock(return_value=0)
    forwarder, letters = DeadLetterForwarder(send, clock), list(range(MAX_UNSENT_LETTERS + 2))
    forwarder.forward_letters(letters[:-1])
    forwarder.forward_letters(letters[-1:])
    assert (send.call_count, forwarder.problem[:12]) == (1, "Grant Write.")
    clock.return_value = 60
    forwarder.forward_letters([])
    assert (send.call_args.args, forwarder.problem) == ((letters[2:],), None)


def test_run_scores_through_a_flood_and_resumes_after_a_migration(cli):
    cli.write_file("log.jsonl", SAMPLE_EVENTS)
    server = cli.configure(file={"path": "log.jsonl"}, events={"time": "at"}).serve("run")
    server.wait_for_lines(5)
    cli.write_file("log.jsonl", [{"category": "toys", "at": "secret"}] * 2_000, "a")
    wait_until(lambda: cli.run_json("status")["problems"], "the stored cause", 30)
    status, answer = cli.run_json("status"), server.score()
    assert (status["observations"], answer["observations"], answer["stale"]) == (5, 5, True)
    assert "log.jsonl offset 5: at" in status["problems"][0]
    assert server.request("GET", "/v1/model").json()["problems"] == status["problems"]
    assert b"streamnb_stopped_partitions 1" in server.request("GET", "/metrics").data
    assert "log.jsonl has stopped" in server.process.log()
    assert "secret" not in status["problems"][0]

    cli.configure(events={"time": "created_at"}).run_successfully("migrate", "--apply")
    server.wait_for_lines(2_005)
    wait_until(lambda: not server.score()["stale"], "recovery", 30)
    assert cli.run_json("status")["problems"] == []


def test_consume_saves_and_records_the_cause_before_it_exits(cli):
    events = [{"age": index // 50, "category": "toys"} for index in range(12_000)]
    cli.configure(
        file={"path": cli.write_file("log.jsonl", events)}, limits={"distinct_values": 200}
    )
    assert "age has more than 200" in cli.run_expecting_error("consume", "--until-end")
    status = cli.run_json("status")
    assert status["observations"] == 6_000
    assert "age has more than 200" in status["problems"][0]
    assert cli.configure(limits=None).consume()["lines"] == 6_000
    assert cli.run_json("status")["problems"] == []


def test_run_waits_for_an_absent_store_directory(cli):
    cli.configure(file={"path": cli.write_file("log.jsonl", SAMPLE_EVENTS)}, snapshots={"every": 1})
    cli.consume()
    server, store = cli.serve("run"), cli.directory / "snapshots"
    moved_store = store.rename(cli.directory / "moved")
    cli.write_file("log.jsonl", [*SAMPLE_EVENTS, "invalid"], "a")
    server.wait_for_lines(10)
    wait_until(lambda: server.process.log().count("has disappeared") >= 2, "a failed save", 30)
    wait_until(lambda: server.score()["stale"], "a stale answer", 30)
    assert not store.exists()
    moved_store.rename(store)
    wait_until(lambda: not server.score()["stale"], "recovery", 30)
    server.stop()
    status = cli.run_json("status")
    assert (status["observations"], cli.run_json("dead-letters")["total"]) == (10, 1)


def test_a_flood_of_unknown_products_stops_and_loses_nothing(cli):
    cli.write_file("products.csv", "product,category\np1,toys\n")
    cli.write_file("log.jsonl", [{"product": "p1"}] * 3 + [{"product": "p2"}] * 1_500)
    cli.configure(file={"path": "log.jsonl"}, lookups=[{"file": "products.csv", "key": "product"}])
    assert "'p2'" in cli.run_expecting_error("consume", "--until-end")
    status = cli.run_json("status")
    assert (status["observations"], status["tallies"]["skipped_lines"]) == (3, 0)
    assert "p2" not in status["problems"][0]  # the store has no event data

    cli.write_file("products.csv", "p2,books\n", "a")
    cli.consume()
    assert cli.get_counts() == {("toys",): 3, ("books",): 1_500}
    assert cli.run_json("status")["problems"] == []


@pytest.mark.parametrize("command", ["consume --until-end", "learn log.jsonl", "check"])
def test_a_few_unknown_products_are_named_and_counted(cli, command):
    cli.write_file("products.csv", "product,category\np1,toys\n")
    cli.write_file("log.jsonl", [{"product": name} for name in ("p1", "p2", "p3", "p2", "p1")])
    cli.configure(
        file=None if command.startswith("learn") else {"path": "log.jsonl"},
        lookups=[{"file": "products.csv", "key": "product"}],
    )
    result = cli.run_successfully(*command.split())
    assert "Skipped 3 lines" in (output := result.out + result.err)
    assert "'p2', 'p3'" in output
