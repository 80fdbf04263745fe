"""The immutable state that a worker publishes to other threads. Its times are monotonic."""

from collections.abc import Mapping
from typing import NamedTuple

from msgspec import Struct

from streamnb.errors import StreamnbError
from streamnb.storage.objects import DeadLetter
from streamnb_kafka.connectors.event_log import PartitionGapError
from streamnb_kafka.operations.partition_stops import PartitionStop
from streamnb_kafka.runtime.live_model import LiveModel

STALE_AFTER_SECONDS = 10.0


class Role(NamedTuple):
    saves_shards: bool  # and joins the consumer group
    serves_queries: bool  # and so loads every shard


CONSUME, SERVE, RUN = Role(True, False), Role(False, True), Role(True, True)


class IngestCounters(Struct, frozen=True):
    """Totals since the process started."""

    record_count: int = 0
    line_count: int = 0  # added or retracted
    retracted_line_count: int = 0
    rejection_count: int = 0
    skipped_line_count: int = 0
    recent_rejections: tuple[DeadLetter, ...] = ()  # the oldest first


class MaintenanceReport(Struct, frozen=True):
    checked_at: float  # when the store and the log last both responded
    # When the last complete checkpoint started or, for a server, the latest snapshot was saved.
    saved_at: float | None
    errors: tuple[StreamnbError, ...] = ()
    warnings: tuple[str, ...] = ()  # the failures that do not make answers stale
    stops: Mapping[str, PartitionStop] = {}  # in the store, by source id
    replaced_streams: tuple[PartitionGapError, ...] = ()
    snapshot_ids: tuple[str, ...] = ()  # the latest live ones, the newest first
    fit_cpu_seconds: float = 0.0
    max_copy_seconds: float = 0.0  # the longest that a checkpoint has held the model's lock


class WorkerStatus(Struct, frozen=True):
    role: Role
    maintenance: MaintenanceReport
    live: LiveModel | None = None  # None until a generation is loaded
    # After a parser config change, the model that answers queries until `live` catches up with it.
    superseded: LiveModel | None = None
    own_stops: Mapping[str, PartitionStop] = {}  # by source id
    stops: Mapping[str, PartitionStop] = {}  # for a server, those of other workers too
    counters: IngestCounters = IngestCounters()
    errors: tuple[StreamnbError, ...] = ()  # of the operations that either thread is retrying
    lag: Mapping[str, int] = {}  # the records not yet learned, by partition name
    saved_offsets: Mapping[str, int] = {}  # what the store is known to contain, by source id
    owned_streams: frozenset[str] = frozenset()
    running_streams: frozenset[str] = frozenset()
    # The polls since the latest seek. It is 0 unless every owned partition is being read.
    poll_count: float = 0

    def is_stale(self, now: float) -> bool:
        """Return whether a partition has stopped, or the log or the store is unreachable."""
        is_overdue = now - self.maintenance.checked_at > STALE_AFTER_SECONDS
        return is_overdue or bool(self.errors or self.stops)

    def list_problems(self) -> list[str]:
        live, stops = self.live, self.stops.values()
        stopped = [
            stop.format_problem(live.spec)
            for stop in stops
            if live and stop.source_id in live.spec.sources
        ]
        return [*stopped, *map(str, self.errors), *self.maintenance.warnings]

    def get_snapshot_age(self, now: float) -> float | None:
        """Return the seconds since the last checkpoint or, for a server, the latest snapshot."""
        return None if (saved_at := self.maintenance.saved_at) is None else now - saved_at
