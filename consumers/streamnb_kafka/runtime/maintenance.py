"""The work that may wait for the store: watching generations, checkpoints and fits.

It reads a WorkerStatus and posts messages. It never changes a task, or a model's shards.
"""

import threading
from collections.abc import Callable
from contextlib import nullcontext

from streamnb.errors import StreamnbError
from streamnb.storage.objects import Generation, get_snapshot_time
from streamnb.training.refit import refresh_blend
from streamnb_kafka.connectors.event_log import EventLog, PartitionGapError
from streamnb_kafka.context import AppContext
from streamnb_kafka.operations.partition_stops import (
    PartitionStop,
    delete_stop,
    load_stops,
    save_stop,
)
from streamnb_kafka.runtime.checkpointer import Checkpointer
from streamnb_kafka.runtime.live_model import LiveModel
from streamnb_kafka.runtime.messages import LogConnected, Message, ShardsLoaded
from streamnb_kafka.runtime.partition_plans import find_replaced_streams, list_new_streams
from streamnb_kafka.runtime.retry import RetryTracker
from streamnb_kafka.runtime.spec_watcher import SpecWatcher
from streamnb_kafka.runtime.status import MaintenanceReport, Role, WorkerStatus

LISTED_SNAPSHOT_COUNT = 5


class Maintenance:
    """Its methods run one at a time, on any thread.

    Without a `checkpointer` it writes nothing. Without a `log`, it calls `connect_log` until that
    succeeds.
    """

    def __init__(
        self,
        context: AppContext,
        role: Role,
        watcher: SpecWatcher,
        checkpointer: Checkpointer | None,
        post: Callable[[Message], None],
        log: EventLog | None,
        connect_log: Callable[[], EventLog] | None,
        clock: Callable[[], float],
    ) -> None:
        self._repository, self._interval = context.repository, context.config.checkpoint_interval
        self._role, self._watcher, self._checkpointer = role, watcher, checkpointer
        self._post, self._log, self._connect_log = post, log, connect_log
        self._lock, self._retries = threading.RLock(), RetryTracker(role)
        self._generation: Generation | None = None  # the last one posted
        self._leader_stream: str | None = None  # its owner saves snapshots and applies retention
        self._followed: tuple[int, tuple[str, ...]] | None = None  # a generation and snapshot ids
        self._clock = clock
        self._checked_at = self._checkpointed_at = clock()
        self._snapshot_saved_at: float | None = None
        self._stored_stops: dict[str, PartitionStop] = {}
        self._checkpointed_stops: set[PartitionStop] = set()
        self._replaced_streams: list[PartitionGapError] = []

    def create_report(self) -> MaintenanceReport:
        checkpointer = self._checkpointer
        return MaintenanceReport(
            self._checked_at,
            self._checkpointed_at if checkpointer else self._snapshot_saved_at,
            tuple(self._retries.errors.values()),
            checkpointer.list_warnings() if checkpointer else (),
            self._stored_stops,
            tuple(self._replaced_streams),
            self._followed[1] if self._followed else (),
            checkpointer.fit_cpu_seconds if checkpointer else 0.0,
            checkpointer.max_copy_seconds if checkpointer else 0.0,
        )

    def load_generation(self) -> Generation:
        """Post and return the generation to start with. Errors are raised, and not retried."""
        with self._lock:
            return self._register_partitions(self._read_generation())

    def run_once(self, get_status: Callable[[], WorkerStatus]) -> None:
        with self._lock:
            try_operation, has_model = self._retries.try_operation, get_status().live is not None
            is_store_reachable = try_operation(
                "the store", lambda: self._watch_store(get_status), has_model
            )
            # Wrong Kafka settings end the process when it first connects.
            has_log = self._log is not None
            if (
                try_operation("the log", self._watch_log, has_model and has_log)
                and is_store_reachable
            ):
                self._checked_at = self._clock()
            self._post(self.create_report())
            status = get_status()
            has_new_stop = not self._checkpointed_stops.issuperset(status.own_stops.values())
            is_due = has_new_stop or self._clock() - self._checkpointed_at >= self._interval
            if self._checkpointer and is_due:
                self.try_checkpoint(status)
            if self._role.serves_queries and (live := get_status().live) and live.has_all_shards:
                with self._checkpointer.measure_fit() if self._checkpointer else nullcontext():
                    refresh_blend(live.scorer)

    def try_checkpoint(self, status: WorkerStatus, is_final: bool = False) -> StreamnbError | None:
        """Save every changed shard, including revoked ones. Return a retryable error, or None."""

        def write_checkpoint() -> None:
            started_at = self._clock()
            if self._checkpointer and (live := status.live):
                is_leader = self._leader_stream in status.owned_streams
                self._checkpointer.write_checkpoint(live, status.saved_offsets, is_leader, is_final)
                self._checkpointed_at = started_at
                self._checkpointed_stops = set(status.own_stops.values())
                self._sync_stops(status)

        with self._lock:
            self._retries.try_operation("saving", write_checkpoint, has_model=True)
            self._post(self.create_report())
            return self._retries.errors.get("saving")

    def _sync_stops(self, status: WorkerStatus) -> None:
        """Load the stops. A worker writes its checkpointed ones, and deletes resolved ones."""
        store = self._repository.store
        stops = load_stops(store)
        if self._checkpointer and self._generation and (live := status.live):
            for source_id, stop in status.own_stops.items():
                is_stored = source_id in stops and stops[source_id].cause == stop.cause
                if not is_stored and stop in self._checkpointed_stops:
                    save_stop(store, stop)
            stops |= status.own_stops
            running_ids = set(map(live.source_ids.get, status.running_streams))
            unresolved_ids = set(self._generation.spec.get_open_sources().values())
            for source_id in (
                stops.keys() - (unresolved_ids - running_ids) - status.own_stops.keys()
            ):
                delete_stop(store, source_id)
                del stops[source_id]
        self._stored_stops = stops

    def resolve_gap(self, status: WorkerStatus, live: LiveModel, gap: PartitionGapError) -> None:
        """Save the shards. Post a generation or shard that continues after `gap`, or raise it."""
        with self._lock:
            source_id = live.source_ids[gap.stream_id]
            offset = live.model.get_offsets().get(source_id)
            if self._checkpointer:
                self._checkpointer.save_shards(live, status.saved_offsets)
            spec = self._post_generation(self._read_generation()).spec
            is_open = source_id in spec.get_open_sources().values()
            if not (self._log and is_open and spec.is_state_compatible(live.spec)):
                return
            loaded_ids = [] if offset is None else [source_id]
            repair = self._role.saves_shards
            if shards := live.load_newer_shards(self._repository, loaded_ids, {}, repair):
                self._post(ShardsLoaded(live.model, shards))  # another worker had passed the gap
            else:
                self._register_partitions(
                    self._watcher.accept_gap(self._log, gap, source_id, offset)
                )

    def save_before_switch(self, status: WorkerStatus, live: LiveModel) -> Generation:
        """Save the shards, whose log may be gone, and return the generation to switch to.

        A shard that is past the new end of its source is saved again, which extends the source.
        """
        with self._lock:
            sources = self._read_generation().spec.sources
            saved_offsets = {
                source_id: offset
                for source_id, offset in status.saved_offsets.items()
                if source_id in sources and offset <= sources[source_id].end_bound
            }
            if self._checkpointer:
                self._checkpointer.save_shards(live, saved_offsets)
            return self._post_generation(self._read_generation())

    def _read_generation(self, before_change: Callable[[], object] = lambda: None) -> Generation:
        """Return the stored generation, or the posted one if that has the same number."""
        generation = self._watcher.read_generation(self._log is not None, before_change)
        posted = self._generation
        return posted if posted and posted.number == generation.number else generation

    def _post_generation(self, generation: Generation) -> Generation:
        if generation is not self._generation:
            self._generation = generation
            self._post(generation)
        return generation

    def _register_partitions(self, generation: Generation) -> Generation:
        """Post `generation`, or a successor with the new partitions, and the replaced streams."""
        if self._log:
            partitions = self._log.list_partitions()
            self._leader_stream = min(partitions, default=None)
            if list_new_streams(generation.spec, partitions):
                generation = self._watcher.register_partitions(self._log, generation)
            self._replaced_streams = find_replaced_streams(generation.spec, partitions)
            self._post(self.create_report())
        return self._post_generation(generation)

    def _watch_store(self, get_status: Callable[[], WorkerStatus]) -> None:
        # After a checkpoint, a lookup change has few records to parse again.
        self._post_generation(self._read_generation(lambda: self.try_checkpoint(get_status())))
        self._sync_stops(status := get_status())
        if self._role.serves_queries and (live := status.live):
            snapshot_ids = tuple(self._repository.list_live_snapshot_ids()[:LISTED_SNAPSHOT_COUNT])
            if (live.generation.number, snapshot_ids) != self._followed:
                self._follow_snapshot(live, status)
                self._update_snapshot_time(snapshot_ids)
                self._followed = live.generation.number, snapshot_ids

    def _update_snapshot_time(self, snapshot_ids: tuple[str, ...]) -> None:
        """Only the age of a snapshot that predates this process comes from the wall clock."""
        if snapshot_ids and not self._followed:
            age = max(self._repository.now() - get_snapshot_time(snapshot_ids[0]), 0.0)
            self._snapshot_saved_at = self._clock() - age
        elif snapshot_ids and self._followed and snapshot_ids[0] not in self._followed[1]:
            self._snapshot_saved_at = self._clock()

    def _follow_snapshot(self, live: LiveModel, status: WorkerStatus) -> None:
        """Load the blend, and the newer shards of the sources that this process is not reading."""
        source_ids = live.spec.sources.keys() - map(live.source_ids.get, status.running_streams)
        shards = live.load_newer_shards(self._repository, sorted(source_ids), status.saved_offsets)
        self._post(ShardsLoaded(live.model, shards))
        blend = self._repository.find_latest_blend(live.spec)
        if blend and blend.line_count >= live.scorer.blend.line_count:
            live.scorer.set_blend(blend)

    def _watch_log(self) -> None:
        if self._log is None and self._connect_log:
            self._log = self._connect_log()
            self._post(LogConnected(self._log))
        if self._generation:
            self._register_partitions(self._generation)
