"""Determines the generation that a process should use, from the store, the log and lookup files."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property

from streamnb.errors import (
    ConfigError,
    ConflictError,
    InputFileError,
    LimitExceededError,
    ServiceUnavailableError,
)
from streamnb.spec.model_spec import ModelSpec, SpecVersion
from streamnb.storage.objects import Generation, Plan
from streamnb_kafka.connectors.event_log import EventLog, PartitionGapError
from streamnb_kafka.context import AppContext, FileStamp
from streamnb_kafka.operations.reconcile import (
    check_cutover,
    plan_lookup_refresh,
    reconcile_worker_config,
)
from streamnb_kafka.runtime.partition_plans import plan_gap_skip, plan_new_partitions
from streamnb_kafka.runtime.store_guard import create_missing_model_error

logger = logging.getLogger("streamnb")
# A lookup file may be partly written until it has been unchanged for this long.
LOOKUP_DEBOUNCE_SECONDS = 2.0


class SpecWatcher(ABC):
    def __init__(self, context: AppContext) -> None:
        self._context, self._repository = context, context.repository

    @abstractmethod
    def read_generation(self, has_log: bool, before_change: Callable[[], object]) -> Generation:
        """Return the generation to use. Call `before_change` before publishing lookup files."""

    @abstractmethod
    def register_partitions(self, log: EventLog, generation: Generation) -> Generation:
        """Return a successor of `generation` that has a source for each partition."""

    @abstractmethod
    def accept_gap(
        self, log: EventLog, gap: PartitionGapError, source_id: str, offset: int | None
    ) -> Generation:
        """Return a generation that continues after `gap`, or raise it if that is not allowed.

        `offset` is that of the source's shard, if it is in memory.
        """


class PublishingSpecWatcher(SpecWatcher):
    """For a worker, which publishes configuration, lookup and partition changes."""

    def __init__(
        self, context: AppContext, log: EventLog, accept_gaps: bool, clock: Callable[[], float]
    ) -> None:
        super().__init__(context)
        self._log, self._accept_gaps, self._clock = log, accept_gaps, clock
        self._seen_stamps, self._stamps_seen_at = list[FileStamp](), clock()
        # The version and lookup files when they were last reconciled.
        self._reconciled: tuple[SpecVersion, list[FileStamp]] | None = None
        self._last_error_message = ""

    def read_generation(self, has_log: bool, before_change: Callable[[], object]) -> Generation:
        if self._reconciled is None:
            stamps = self._context.read_lookup_stamps()
            generation = reconcile_worker_config(self._context, self._log)
            check_cutover(generation.spec)
            self._reconciled = generation.spec.version, stamps
            return generation
        if (live := self._repository.find_live_generation()) is None:
            raise create_missing_model_error(self._repository.store.url)
        if self._context.config.lookups:
            try:
                return self._refresh_lookups(live, *self._reconciled, before_change)
            except (ConfigError, ConflictError, InputFileError, LimitExceededError) as error:
                if str(error) != self._last_error_message:
                    logger.warning("%s Continuing with the previous lookup tables.", error)
                self._last_error_message = str(error)
        return live

    def _refresh_lookups(
        self,
        live: Generation,
        version: SpecVersion,
        old_stamps: list[FileStamp],
        before_change: Callable[[], object],
    ) -> Generation:
        """Publish the lookup files if they changed, or if a switch restored other tables."""
        if (stamps := self._context.read_lookup_stamps()) != self._seen_stamps:
            self._seen_stamps, self._stamps_seen_at = stamps, self._clock()
        was_switched, is_modified = (
            live.spec.get_changes_since(version) is None,
            stamps != old_stamps,
        )
        is_stable = self._clock() - self._stamps_seen_at >= LOOKUP_DEBOUNCE_SECONDS
        if is_stable if is_modified else was_switched:
            self._reconciled = live.spec.version, stamps  # an invalid file is read only once
            try:
                before_change()
                live = self._repository.publish_with_retry(
                    lambda: plan_lookup_refresh(self._context, self._log, is_modified)
                )
            except ServiceUnavailableError:
                self._reconciled = version, old_stamps
                raise
            self._reconciled = live.spec.version, stamps
        return live

    def register_partitions(self, log: EventLog, generation: Generation) -> Generation:
        def plan_partitions() -> Plan:
            live = self._repository.get_live_generation()
            return plan_new_partitions(self._context, log, Plan(live, live.spec))

        return self._repository.publish_with_retry(plan_partitions)

    def accept_gap(
        self, log: EventLog, gap: PartitionGapError, source_id: str, offset: int | None
    ) -> Generation:
        def plan_gap() -> Plan:
            live = self._repository.get_live_generation()
            is_open = source_id in live.spec.get_open_sources().values()
            if is_open and (
                offset is None or self._repository.get_offsets(live.spec)[source_id] <= offset
            ):
                return plan_gap_skip(self._repository, log, live, gap, self._accept_gaps)
            return Plan(live, live.spec)  # another worker has accepted or passed the gap

        return self._repository.publish_with_retry(plan_gap)


class ReadOnlySpecWatcher(SpecWatcher):
    """For a server. Until a worker publishes a new partition, it adds the source only in memory."""

    def __init__(self, context: AppContext) -> None:
        super().__init__(context)
        self._has_seen_model = False

    def read_generation(self, has_log: bool, before_change: Callable[[], object]) -> Generation:
        if live := self._repository.find_live_generation():
            self._has_seen_model = True
            return live
        if self._has_seen_model:
            raise create_missing_model_error(self._repository.store.url)
        if not has_log:
            return self._repository.get_live_generation()
        return Generation(0, self._configured_spec)

    @cached_property
    def _configured_spec(self) -> ModelSpec:
        return self._context.build_configured_spec()

    def register_partitions(self, log: EventLog, generation: Generation) -> Generation:
        plan = plan_new_partitions(self._context, log, Plan(None, generation.spec))
        return Generation(generation.number, plan.spec)

    def accept_gap(
        self, log: EventLog, gap: PartitionGapError, source_id: str, offset: int | None
    ) -> Generation:
        raise gap
