"""Consumes a log into a live model. `consume`, `serve` and `run` are this class in three roles.

One thread, the poll thread, calls every method but `run_maintenance`. It alone changes tasks and
shards: results of maintenance arrive on a queue, and other threads read `status`. Any shard in
memory is a prefix of its partition, so a zombie worker or a repeated fetch only wastes work.
"""

import logging
import queue
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from streamnb.errors import StreamnbError
from streamnb.ingest.error_policy import Rejection
from streamnb.storage.objects import DeadLetter, Generation
from streamnb_kafka.connectors.event_log import EventLog, PartitionGapError
from streamnb_kafka.context import AppContext
from streamnb_kafka.operations.partition_stops import load_stops
from streamnb_kafka.runtime.checkpointer import Checkpointer
from streamnb_kafka.runtime.ingester import Ingester
from streamnb_kafka.runtime.live_model import LiveModel, LoadedShard, put_newer_shards
from streamnb_kafka.runtime.maintenance import Maintenance
from streamnb_kafka.runtime.messages import LogConnected, Message, ShardSaved, ShardsLoaded
from streamnb_kafka.runtime.partition_task import TaskSet, TaskState
from streamnb_kafka.runtime.retry import RetryTracker
from streamnb_kafka.runtime.spec_watcher import (
    PublishingSpecWatcher,
    ReadOnlySpecWatcher,
    SpecWatcher,
)
from streamnb_kafka.runtime.status import MaintenanceReport, Role, WorkerStatus
from streamnb_kafka.runtime.stop_tracker import StopTracker

logger = logging.getLogger("streamnb")
POLL_TIMEOUT_SECONDS = 0.5
MAX_CATCH_UP_SECONDS = 30.0  # the longest that a superseded model answers queries


class WorkerOptions(NamedTuple):
    skip_bad_events: bool = False
    accept_gaps: bool = False
    send_dead_letters: Callable[[list[DeadLetter]], None] = lambda letters: None
    connect_log: Callable[[], EventLog] | None = None  # for a server that starts without its log
    clock: Callable[[], float] = time.monotonic


class Worker:
    def __init__(
        self,
        context: AppContext,
        log: EventLog | None,
        role: Role,
        options: WorkerOptions = WorkerOptions(),  # noqa: B008
    ) -> None:
        self.context, self._role, self._clock = context, role, options.clock
        self._inbox = queue.SimpleQueue[Message]()
        self._checkpointer: Checkpointer | None = None
        watcher: SpecWatcher = ReadOnlySpecWatcher(context)
        if role.saves_shards and log:
            watcher = PublishingSpecWatcher(context, log, options.accept_gaps, self._clock)
            self._checkpointer = Checkpointer(
                context, self._inbox.put, options.send_dead_letters, self._clock
            )
        self._maintenance = Maintenance(
            context,
            role,
            watcher,
            self._checkpointer,
            self._inbox.put,
            log,
            options.connect_log,
            self._clock,
        )
        self._retries, self._tasks = RetryTracker(role), log and TaskSet(log)
        self._target: Generation | None = None  # the generation to use, once it is loaded
        self._assigned_generation: Generation | None = None  # for a server, which has no group
        self._committed_offsets: Mapping[str, int] = {}
        self._stops, self._superseded_at = StopTracker(self._clock), 0.0
        self._ingester = Ingester(
            role,
            options.skip_bad_events,
            self._stops,
            self._load_shards,
            self._resolve_gap,
            self._format_location,
        )
        self.status = WorkerStatus(role, self._maintenance.create_report())

    def start(self) -> None:
        """Join the group and load the model. Errors are raised, and not retried."""
        generation = self._maintenance.load_generation()
        if self._tasks and self._checkpointer:
            self._tasks.log.join_group(self.context.get_consumer_group(generation.spec))
        self._receive_messages()
        self._switch_generation(generation)

    def run_maintenance(self) -> None:
        """Watch the store and the log, checkpoint and fit. Call this on a background thread."""
        self._maintenance.run_once(lambda: self.status)

    def poll_once(self, timeout: float = POLL_TIMEOUT_SECONDS) -> bool:
        """Ingest one poll of the log. Return False if an operation failed and needs a retry."""
        self._receive_messages(0.0 if self._tasks and self.status.live else timeout)
        try_operation, has_model = self._retries.try_operation, self.status.live is not None
        succeeded = try_operation("loading", self._sync_generation_and_tasks, has_model)
        is_subscribed = self._checkpointer or self._assigned_generation
        if is_subscribed and (tasks := self._tasks) and (live := self.status.live):
            gaps = self.status.maintenance.replaced_streams
            poll_log = partial(self._ingester.poll_log, live, tasks, gaps, timeout)
            succeeded &= try_operation("reading", poll_log, has_model=True)
        self._refresh_status()
        self.commit_offsets()
        return succeeded

    def _resolve_gap(self, live: LiveModel, gap: PartitionGapError) -> None:
        self._maintenance.resolve_gap(self.status, live, gap)

    def _receive_messages(self, timeout: float = 0.0) -> None:
        """Handle every queued message, waiting up to `timeout` seconds for the first."""
        with suppress(queue.Empty):
            message = self._inbox.get(timeout=timeout)
            while True:
                self._handle_message(message)
                message = self._inbox.get_nowait()

    def _handle_message(self, message: Message) -> None:
        live = self.status.live
        match message:
            case Generation():
                self._target = message
            case LogConnected(log):
                self._tasks = TaskSet(log)
            case MaintenanceReport():
                self.status = replace(self.status, maintenance=message)
            case ShardsLoaded(model, shards) if live and model is live.model:
                self._install_shards(live, shards)
                self._stops.retry_now(shard.source_id for shard, _ in shards)
            case ShardSaved(model, source_id, offset) if live and model is live.model:
                self._set_saved_offsets({**self.status.saved_offsets, source_id: offset})

    def _sync_generation_and_tasks(self) -> None:
        """Switch to the target generation, and start each assigned task at its shard's cursor."""
        live = self.status.live
        if self._target and (live is None or live.generation != self._target):
            live = self._switch_generation(self._target)
        if not (live and (tasks := self._tasks)):
            return
        if not self._checkpointer and self._assigned_generation is not live.generation:
            tasks.log.assign(live.source_ids.keys() & tasks.log.list_partitions().keys())
            self._assigned_generation = live.generation
        self._stops.discard(map(live.source_ids.get, tasks.update_assignment()))
        if not self._role.serves_queries:
            self._drop_revoked_shards(tasks, live)
        assigned = map(live.source_ids.get, tasks.list_streams(TaskState.ASSIGNED))
        source_ids = [key for key in assigned if key and not self._stops.is_waiting(key)]
        self._load_shards(live, source_ids)
        if source_ids and self._checkpointer:
            self._stops.adopt_stops(live, source_ids, load_stops(self.context.repository.store))
        for source_id in source_ids:
            stream_id = live.spec.sources[source_id].stream_id
            tasks.start(stream_id, live.model.get_shard(source_id).cursor)

    def _switch_generation(self, generation: Generation) -> LiveModel:
        """Make `generation` live in this process. If loading fails, the old model stays live."""
        previous = self.status.live
        if previous and self._checkpointer and previous.has_changed_ranges(generation.spec):
            generation = self._target = self._maintenance.save_before_switch(self.status, previous)
        base, spec = previous, generation.spec
        changed_ids = base.list_changed_sources(spec) if base else []
        # Queries must never miss a shard, so a server loads changed sources into a new model.
        if base and (
            not base.spec.is_state_compatible(spec) or (changed_ids and self._role.serves_queries)
        ):
            base = None
        live = LiveModel.create(self.context, generation, base)
        source_ids = spec.sources if self._role.serves_queries else ()
        shards = live.load_newer_shards(
            self.context.repository, source_ids, self.status.saved_offsets, self._role.saves_shards
        )
        if self._tasks:
            self._tasks.suspend()
        self._stops.retry_now(spec.sources)
        if base:
            self._drop_shards(live, changed_ids)
            self._install_shards(live, shards)
            self.status = replace(self.status, live=live)
        else:
            logger.info("Using generation %d of the model.", generation.number)
            self._ingester.reset_policy()
            saved_offsets = put_newer_shards(live.model, shards)
            superseded = None
            if previous and self._role.serves_queries and previous.has_only_parser_changes(spec):
                superseded, self._superseded_at = self.status.superseded or previous, self._clock()
            self.status = replace(
                self.status, live=live, superseded=superseded, saved_offsets=saved_offsets
            )
        return live

    def _load_shards(self, live: LiveModel, source_ids: list[str]) -> None:
        repository, repair = self.context.repository, self._role.saves_shards
        shards = live.load_newer_shards(repository, source_ids, self.status.saved_offsets, repair)
        self._install_shards(live, shards)

    def _install_shards(self, live: LiveModel, shards: list[LoadedShard]) -> None:
        if shards:
            self._set_saved_offsets(
                {**self.status.saved_offsets, **put_newer_shards(live.model, shards)}
            )

    def _drop_revoked_shards(self, tasks: TaskSet, live: LiveModel) -> None:
        """Free each shard of a revoked partition, once a checkpoint contains it."""
        offsets, saved_offsets = live.model.get_offsets(), self.status.saved_offsets
        revoked = map(live.source_ids.get, tasks.list_streams(TaskState.REVOKED))
        self._drop_shards(
            live, [s for s in revoked if s in offsets and offsets[s] <= saved_offsets.get(s, -1)]
        )

    def _drop_shards(self, live: LiveModel, source_ids: list[str]) -> None:
        for source_id in source_ids:
            live.model.drop_shard(source_id)
            saved_offsets = self.status.saved_offsets.items()
            self._set_saved_offsets(
                {key: offset for key, offset in saved_offsets if key != source_id}
            )

    def _set_saved_offsets(self, saved_offsets: dict[str, int]) -> None:
        self.status = replace(self.status, saved_offsets=saved_offsets)

    def _refresh_status(self) -> None:
        self._receive_messages()
        errors = *self.status.maintenance.errors, *self._retries.errors.values()
        status = replace(self.status, errors=errors, counters=self._ingester.counters)
        if (tasks := self._tasks) and (live := status.live):
            self._stops.discard_recovered(live, tasks)
            owned = frozenset(tasks.list_streams(TaskState.ASSIGNED, TaskState.RUNNING))
            running = frozenset(tasks.list_streams(TaskState.RUNNING))
            is_reading = (
                tasks.has_assignment and owned == running and live.generation == self._target
            )
            status = replace(
                status,
                lag=live.compute_lag(tasks.log.get_cached_end_offsets()),
                owned_streams=owned,
                running_streams=running,
                poll_count=tasks.min_poll_count if is_reading else 0,
            )
        stops = own_stops = dict(self._stops.stops)
        if self._role.serves_queries and (live := status.live):
            stored_ids = status.maintenance.stops.keys() & live.source_ids.values()
            stops = {key: status.maintenance.stops[key] for key in sorted(stored_ids)} | own_stops
        superseded = status.superseded if self._is_catching_up(status) else None
        self.status = replace(status, own_stops=own_stops, stops=stops, superseded=superseded)

    def _is_catching_up(self, status: WorkerStatus) -> bool:
        """Return whether the live model lacks records that the superseded one has."""
        if not (status.superseded and (live := status.live)):
            return False
        offsets, old_offsets = live.model.get_offsets(), status.superseded.model.get_offsets()
        source_ids = offsets.keys() & map(live.source_ids.get, status.owned_streams)
        return self._clock() - self._superseded_at < MAX_CATCH_UP_SECONDS and any(
            offsets[key] < old_offsets.get(key, 0) for key in source_ids - self._stops.stops.keys()
        )

    def try_checkpoint(self, is_final: bool = False) -> StreamnbError | None:
        """Write a checkpoint now, after any in progress. Return a retryable error, or None."""
        self._refresh_status()
        error = self._maintenance.try_checkpoint(self.status, is_final)
        self._refresh_status()
        return error

    def commit_offsets(self) -> None:
        """Commit the saved offsets to the group, for lag monitors. They are never read back."""
        live, offsets = self.status.live, self.status.saved_offsets
        if self._tasks and live and offsets != self._committed_offsets:
            self._committed_offsets = offsets
            source_ids = live.source_ids.items()
            self._tasks.log.commit_offsets(
                {s: offsets[key] for s, key in source_ids if key in offsets}
            )

    def check_end_of_log(self) -> None:
        """Raise RejectionLimitError if there were rejections and nothing was learned."""
        if (live := self.status.live) and (tasks := self._tasks):
            self._ingester.check_end_of_log(live, tasks)

    def _format_location(self, rejection: Rejection) -> str:
        live = self.status.live
        return live.format_location(rejection) if live else str(rejection.offset)
