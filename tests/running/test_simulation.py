import copy
from unittest.mock import Mock

import pytest
from msgspec.structs import replace

from streamnb.errors import ServiceUnavailableError
from streamnb.parsing.records import RecordBatch
from streamnb.spec.changes import Exclusion, FactorAddition
from streamnb.spec.model_spec import ModelSpec
from streamnb.state.count_table import CountTable
from streamnb.state.deduplication import EventIdWindow
from streamnb.state.ledger.component import OrderLedger
from streamnb.state.shard import Shard
from streamnb.storage.erasure import erase_values
from streamnb_kafka.operations.candidate import build_candidate
from streamnb_kafka.operations.switch import switch_to_snapshot
from streamnb_kafka.operations.undo import UndoRequest, plan_undo
from streamnb_kafka.replay.replayer import Replayer
from streamnb_kafka.runtime import partition_plans
from streamnb_kafka.runtime.dead_letters import DeadLetterQueue
from streamnb_kafka.runtime.live_model import LiveModel
from streamnb_kafka.runtime.status import SERVE
from tests.simulated_node import MALFORMED, Node, SimulatedCrash, SimulationState
from tests.simulation import (
    check_final_state,
    simulate,
    skip_fitting,
)


@pytest.fixture(autouse=True)
def _skip_fitting():
    with skip_fitting():
        yield


@pytest.mark.parametrize("first_seed", range(0, 300, 100))
def test_faults_gaps_and_spec_changes_leave_exact_counts(first_seed):
    specs = [simulate(seed) for seed in range(first_seed, first_seed + 100)]
    change_types = {type(change) for spec in specs for change in spec.changes}
    assert change_types == {Exclusion, FactorAddition}
    assert any(source.end is not None for spec in specs for source in spec.sources.values())
    assert any(spec.erasures.digests for spec in specs)


def test_a_crash_at_any_step_of_a_checkpoint_loses_and_repeats_nothing():
    for step in range(1, 1_000):
        node = Node(state := SimulationState(1))
        state.produce_events(30)
        node.consume_all()
        state.produce_events(60)
        node.poll_once()
        state.now += 1_000
        node.crash_at = node.operation_count + step
        try:
            node.run_maintenance()
        except SimulatedCrash:
            check_final_state(state)
        else:
            break
    assert 20 < step < 999


def test_an_undo_of_unlearned_records_still_applies_after_a_gap():
    state = SimulationState(0)
    context = Node(state).context
    Node(state).consume_all()
    state.produce_events(60)
    with Replayer(context) as replayer:
        plan = plan_undo(replayer, UndoRequest(offsets={"p:0": (0, 20)}))
        switch_to_snapshot(context.repository, build_candidate(replayer, plan), plan.base)
    state.undone, state.first_offsets["p-0"] = {("p-0", offset) for offset in range(20)}, 5
    assert check_final_state(state).sources["p-0-2"].start == 5


def test_rejections_that_are_read_again_after_a_new_generation_count_once():
    node = Node(state := SimulationState(0))
    state.produce_events(10)
    repository = node.consume_all()
    state.partitions["p-0"] += [MALFORMED] * 600
    node.poll_once()
    erase_values(repository, {"age": ["nobody"]})
    node.run_maintenance()
    node.poll_once()
    assert node.worker.status.counters.rejection_count >= 1_200
    assert node.worker.status.live.model.get_offsets()["p-0"] == len(state.partitions["p-0"])


def test_a_server_does_not_poll_before_its_first_assignment(monkeypatch):
    Node(state := SimulationState(0)).consume_all()
    (server := Node(state, SERVE)).worker.start()
    with monkeypatch.context() as patch:
        patch.setattr(server, "list_partitions", Mock(side_effect=ServiceUnavailableError("down")))
        assert not server.worker.poll_once(0)
    assert server.worker.poll_once(0)


def copy_with_live_cursor(shard, copy_shard=Shard.copy):
    class LiveCursorShard(Shard):
        cursor = property(lambda _: shard.cursor)

    (duplicate := copy.copy(copy_shard(shard))).__class__ = LiveCursorShard
    return duplicate


def serialize_without_ids(window, writer, serialize=EventIdWindow.serialize):
    return {name: ids[:0] for name, ids in serialize(window, writer).items()}


def add_source_one_late(spec, source, add_source=partition_plans._add_source):
    return add_source(spec, replace(source, start=source.start + (source.start > 0)))


def keep_shards_of_any_revision(spec, other):
    return spec.model == other.model


INJECTED_BUGS = {
    "a checkpoint shares its table with ingestion": (CountTable, "copy", copy.copy),
    "the cursor is saved apart from the counts": (Shard, "copy", copy_with_live_cursor),
    "a repeated fetch is learned again": (RecordBatch, "take_from", lambda records, _: records),
    "event ids are not saved": (EventIdWindow, "serialize", serialize_without_ids),
    "the ledger is not saved": (
        OrderLedger,
        "serialize",
        lambda self, _: {self.stored_fields[0]: None},
    ),
    "a checkpoint shares its ledger with ingestion": (OrderLedger, "copy", lambda ledger: ledger),
    "dead letters are not written": (DeadLetterQueue, "add", lambda *_: None),
    "a gap skips an available record": (partition_plans, "_add_source", add_source_one_late),
    "a worker ignores an undo": (ModelSpec, "is_state_compatible", keep_shards_of_any_revision),
    "a server keeps the shard of a closed source": (
        LiveModel,
        "list_changed_sources",
        lambda *_: [],
    ),
}


@pytest.mark.parametrize("bug", INJECTED_BUGS)
def test_the_simulation_detects_an_injected_bug(bug, monkeypatch):
    monkeypatch.setattr(*INJECTED_BUGS[bug])
    with pytest.raises(AssertionError):
        list(map(simulate, range(300)))
