"""Runs real workers, servers and operations over an in-memory log and store, with seeded faults.

Every model that a server answers from, and the final stored model, must equal a plain count of the
log. The stored shards must also equal those of one undisturbed worker, bit for bit.
"""

import argparse
import logging
from collections import Counter
from contextlib import contextmanager, suppress
from unittest import mock

from streamnb.errors import (
    ConfigError,
    ConflictError,
    CorruptObjectError,
    EmptyModelError,
    ServiceUnavailableError,
)
from streamnb.scoring.blend import Blend
from streamnb.storage.compare import find_first_difference
from streamnb.storage.erasure import erase_values
from streamnb_kafka.operations.candidate import build_candidate
from streamnb_kafka.operations.migrate import migrate_model
from streamnb_kafka.operations.switch import switch_to_snapshot
from streamnb_kafka.operations.undo import UndoRequest, plan_undo
from streamnb_kafka.replay.replayer import Replayer
from streamnb_kafka.runtime.status import CONSUME, RUN, SERVE
from tests.simulated_node import ERASED_AGE, MALFORMED, Node, SimulatedCrash, SimulationState

ACTION_WEIGHTS = {
    "poll": 12,
    "maintain": 8,
    "join": 2.5,
    "rebalance": 2,
    "crash": 2,
    "add_partition": 0.5,
    "lose_data": 0.9,
    "undo": 0.5,
    "migrate": 0.3,
    "erase": 0.2,
}


@contextmanager
def skip_fitting():
    """The blend does not affect counts, and fitting it would take most of the time."""

    def create_unfitted(model):
        return Blend.create_unfitted(model.schema)

    logging.disable(logging.ERROR)
    try:
        with mock.patch("streamnb.training.refit.fit_blend", create_unfitted):
            yield
    finally:
        logging.disable(logging.NOTSET)


def undo_random_range(state):
    context, stream_id = Node(state).context, state.rng.choice(list(state.partitions))
    record_count = len(state.partitions[stream_id])
    start = state.rng.randint(0, record_count)
    end = min(start + state.rng.randint(1, 20), record_count)
    with Replayer(context) as replayer:
        plan = plan_undo(replayer, UndoRequest(offsets={stream_id.replace("-", ":"): (start, end)}))
        switch_to_snapshot(context.repository, build_candidate(replayer, plan), plan.base)
    state.undone |= {(stream_id, offset) for offset in range(start, end)}


def add_trait(state):
    traits, state.traits = state.traits, ["age", "sex"]
    try:
        migrate_model(Node(state).context, apply=True)
    except EmptyModelError:
        state.traits = traits


def erase_age(state):
    erase_values(Node(state).context.repository, {"age": [ERASED_AGE]})
    state.is_erased = True


def corrupt_recent_shard(state):
    if keys := sorted(key for key in state.objects if key.startswith("shards/")):
        content, modified_at = state.objects[key := state.rng.choice(keys[-3:])]
        state.objects[key] = content[: state.rng.randrange(len(content) or 1)], modified_at


def apply_retention(state):
    stream_id = state.rng.choice(list(state.partitions))
    first, end = state.first_offsets[stream_id], len(state.partitions[stream_id])
    state.first_offsets[stream_id] = state.rng.randint(first, end)


def simulate(seed, step_count=40):
    """Run one seed, and return its final spec. Raises AssertionError if a count is wrong."""
    state = SimulationState(seed)
    rng, nodes = state.rng, []
    # The log repairs a corrupt shard, so losing both at once would lose counts by design.
    lose_data = rng.choice([corrupt_recent_shard, apply_retention])
    operations = {"undo": undo_random_range, "migrate": add_trait, "erase": erase_age}

    def rebalance():
        members = [node for node in nodes if node.role.saves_shards]
        owners = {stream_id: rng.choice(members or [None]) for stream_id in state.partitions}
        for node in members:
            if rng.random() < 0.75:  # the others miss the rebalance, and continue as zombies
                node.assign(stream_id for stream_id, owner in owners.items() if owner is node)

    for _ in range(step_count):
        state.now += rng.choice([2, 2, 2, 700])
        state.clock_error = rng.choice([state.clock_error] * 19 + [-3_600.0, 0.0])
        state.produce_events(rng.randint(0, 6))
        (action,) = rng.choices(list(ACTION_WEIGHTS), list(ACTION_WEIGHTS.values()))
        if action in operations:
            with suppress(ConfigError, ConflictError, CorruptObjectError, EmptyModelError):
                operations[action](state)  # an operation that fails must change nothing
            continue
        if action == "join" or not nodes:
            action = "join"
            nodes.append(Node(state, rng.choice([CONSUME, CONSUME, RUN, SERVE]), fault_rate=0.01))
        node = nodes[-1] if action == "join" else rng.choice(nodes)
        try:
            if action == "join":
                node.worker.start()
            if action in ("join", "rebalance"):
                rebalance()
            elif action == "poll":
                node.poll_once()
            elif action in ("maintain", "crash"):
                node.crash_at = (
                    node.operation_count + rng.randint(1, 30) if action == "crash" else None
                )
                node.run_maintenance()
            elif action == "add_partition":
                state.partitions[f"p-{len(state.partitions)}"] = []
            else:
                lose_data(state)
        except SimulatedCrash, ServiceUnavailableError:
            nodes.remove(node)
        except CorruptObjectError:
            assert (action, node.role) == ("join", SERVE)  # only a worker repairs a shard
    return check_final_state(state, [node for node in nodes if node.role is SERVE])


def check_final_state(state, servers=()):
    repository = Node(state).consume_all()
    spec = repository.get_live_generation().spec
    model = repository.load_model(spec)
    assert (list(spec.model.traits), bool(spec.erasures.digests)) == (state.traits, state.is_erased)
    state.check_counts(spec, model, state.undone)

    learned = Counter(
        (spec.sources[source_id].stream_id, offset)
        for source_id, end in model.get_offsets().items()
        for offset in range(spec.sources[source_id].start, end)
    )
    assert set(learned.values()) <= {1}
    for stream_id, values in state.partitions.items():
        offsets = range(state.first_offsets[stream_id], len(values))
        assert all((stream_id, offset) in learned for offset in offsets)
    letters = {(source_id[:3], offset) for source_id, offset, _ in repository.load_dead_letters()}
    assert all(state.partitions[stream_id][offset] == MALFORMED for stream_id, offset in letters)
    assert letters >= {key for key in learned if state.partitions[key[0]][key[1]] == MALFORMED}

    for server in servers:
        server.fault_rate, server.crash_at = 0.0, None
        for _ in range(2):
            server.run_maintenance()
            server.poll_to_end()
        state.check_counts(spec, server.worker.status.live.model, state.undone)
        assert server.worker.status.live.model.get_offsets() == model.get_offsets()
        assert not server.worker.status.errors

    state.objects, state.first_offsets = {}, Counter()
    with Replayer(Node(state).context) as replayer:
        undisturbed = replayer.build_model(spec, model.get_offsets())
    for source_id in spec.sources:
        shards = (each.get_shard(source_id).serialize() for each in (model, undisturbed))
        assert find_first_difference(*shards) is None
    return spec


def main():
    parser = argparse.ArgumentParser("scripts/simulate")
    parser.add_argument("--seeds", type=int, default=10_000)
    parser.add_argument("--first", type=int, default=0)
    arguments = parser.parse_args()
    with skip_fitting():
        for seed in range(arguments.first, arguments.first + arguments.seeds):
            try:
                simulate(seed)
            except BaseException:
                print(
                    f"Seed {seed} failed. To replay it: scripts/simulate --first {seed} --seeds 1"
                )
                raise
            if seed % 500 == 499:
                print(f"Up to seed {seed}: exact.", flush=True)
    print(f"All {arguments.seeds:,} seeds were exact.")


if __name__ == "__main__":
    main()
