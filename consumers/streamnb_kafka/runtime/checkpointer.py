"""Writes checkpoints, in the order: dead letters, shards, the snapshot that refers to them."""

import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager

from streamnb.errors import CorruptObjectError, ServiceUnavailableError, StreamnbError
from streamnb.normalization.timestamps import HOUR_SECONDS
from streamnb.scoring.blend import Blend
from streamnb.spec.model_spec import ModelSpec
from streamnb.state.count_table import COPY_HEADROOM_CELLS
from streamnb.state.model import Model
from streamnb.state.shard import Shard
from streamnb.storage.objects import DeadLetter, ShardKey
from streamnb.storage.retention import GarbageCollector
from streamnb.training.refit import refit_if_due, refresh_blend
from streamnb_kafka.context import AppContext
from streamnb_kafka.runtime.dead_letters import DeadLetterForwarder
from streamnb_kafka.runtime.live_model import LiveModel
from streamnb_kafka.runtime.messages import Message, ShardSaved
from streamnb_kafka.runtime.partition_plans import plan_source_extension

logger = logging.getLogger("streamnb")
MAX_COPIED_CELLS = 1_000_000  # shards are copied and written in groups of about this size
RETENTION_INTERVAL_SECONDS, FAILED_SAVE_RETENTION_INTERVAL_SECONDS = 300.0, 10.0
# A worker that has only some shards must load the others to fit, so it fits less often.
PARTIAL_MODEL_FIT_INTERVAL_SECONDS = 6 * HOUR_SECONDS


class Checkpointer:
    """`send_dead_letters` receives each group of dead letters after the store has it."""

    def __init__(
        self,
        context: AppContext,
        post: Callable[[Message], None],
        send_dead_letters: Callable[[list[DeadLetter]], None],
        clock: Callable[[], float],
    ) -> None:
        self._repository, self._post, self._clock = context.repository, post, clock
        self._forwarder = DeadLetterForwarder(send_dead_letters, clock)
        self._collector = GarbageCollector(context.repository, context.config.max_age)
        self._retention_problem: str | None = None
        self.fit_cpu_seconds = self.max_copy_seconds = 0.0
        self._collected_at = self._fitted_at = -math.inf
        self._fitted_record_count = 0

    def list_warnings(self) -> tuple[str, ...]:
        return tuple(filter(None, [self._forwarder.problem, self._retention_problem]))

    def write_checkpoint(
        self, live: LiveModel, saved_offsets: Mapping[str, int], is_leader: bool, is_final: bool
    ) -> None:
        """Save the shards. The leader, and any worker that is stopping, also saves a snapshot."""
        if is_leader:
            self._apply_retention(RETENTION_INTERVAL_SECONDS)
        try:
            self._forwarder.forward_letters([])
            self.save_shards(live, saved_offsets)
            repository = self._repository
            if (is_leader or is_final) and live.generation == repository.get_live_generation():
                self._save_snapshot(live, is_leader)
        except ServiceUnavailableError:
            self._apply_retention(FAILED_SAVE_RETENTION_INTERVAL_SECONDS)  # the disk may be full
            raise
        if is_leader and is_final:  # the new snapshot may let an expired one be deleted
            self._apply_retention(0.0)

    def _apply_retention(self, interval: float) -> None:
        """Collect garbage, unless that was tried within `interval`. A failure prevents no save."""
        if self._clock() - self._collected_at < interval:
            return
        problem = None
        try:
            self._collector.collect()
        except StreamnbError as error:
            if (problem := f"Old snapshots were not deleted. {error}") != self._retention_problem:
                logger.warning("%s", problem)
        self._retention_problem, self._collected_at = problem, self._clock()

    def save_shards(self, live: LiveModel, saved_offsets: Mapping[str, int]) -> None:
        """Save each open source's shard that is in memory and is past its saved offset."""
        for shards in self._copy_shards(live.model, live.source_ids.values(), saved_offsets):
            offsets = {shard.source_id: shard.cursor.offset for shard in shards}
            if letters := live.dead_letters.list_before(offsets):
                self._repository.save_dead_letters(letters)
                self._forwarder.forward_letters(letters)
                live.dead_letters.remove(letters)
            for shard in shards:
                self._save_shard(live, shard)

    def _save_shard(self, live: LiveModel, shard: Shard) -> None:
        repository, source_id, offset = self._repository, shard.source_id, shard.cursor.offset
        if not live.spec.is_state_compatible(spec := repository.get_live_generation().spec):
            return
        repository.save_shard(live.spec, shard)
        if source_id in spec.sources and offset > spec.sources[source_id].end_bound:
            repository.publish_with_retry(
                lambda: plan_source_extension(
                    repository.get_live_generation(), live.spec, source_id, offset
                )
            )
        self._post(ShardSaved(live.model, source_id, offset))

    def _copy_shards(
        self, model: Model, source_ids: Iterable[str], saved_offsets: Mapping[str, int]
    ) -> Iterator[list[Shard]]:
        copies: list[Shard] = []
        cell_count = 0
        for source_id in source_ids:
            with model.read() as view:
                shard = view.shards.get(source_id)
                if shard is None or shard.cursor.offset <= saved_offsets.get(source_id, -1):
                    continue
            for table in (tables := [t for t in shard.list_tables() if t.allocated_cell_count]):
                table.preallocate_copy()
            with model.read():
                started_at = time.perf_counter()
                copies.append(shard.copy())
                self.max_copy_seconds = max(self.max_copy_seconds, time.perf_counter() - started_at)
            cell_count += sum(table.allocated_cell_count + COPY_HEADROOM_CELLS for table in tables)
            if cell_count >= MAX_COPIED_CELLS:
                yield copies
                copies.clear()
                cell_count = 0
        if copies:
            yield copies

    @contextmanager
    def measure_fit(self) -> Iterator[None]:
        """Add the CPU time of the block to `fit_cpu_seconds`."""
        started_at = time.thread_time()
        yield
        self.fit_cpu_seconds += time.thread_time() - started_at

    def _save_snapshot(self, live: LiveModel, is_leader: bool) -> None:
        """Save a snapshot of the latest shards of all workers, unless the last one is the same."""
        repository, (number, spec) = self._repository, live.generation
        keys = repository.find_latest_shards(spec)
        blend: Blend | None
        with self.measure_fit():
            if live.has_all_shards:
                refresh_blend(live.scorer)
                blend = live.scorer.blend
            else:
                blend = repository.find_latest_blend(spec)
                blend = self._refit_from_store(spec, keys, blend) if is_leader else blend
        last = next(repository.iter_snapshots(repository.list_live_snapshot_ids()), None)
        last_identity = last and (last.generation, last.shards, _identify_fit(last.blend))
        if last_identity != (number, keys, _identify_fit(blend)):
            with live.model.read() as view:
                is_current = live.model.get_offsets() == {k: key.offset for k, key in keys.items()}
                line_count = view.line_count if is_current else None
            repository.save_snapshot(
                spec, blend, generation=number, line_count=line_count, shards=keys
            )

    def _refit_from_store(
        self, spec: ModelSpec, keys: dict[str, ShardKey], blend: Blend | None
    ) -> Blend | None:
        now, fitted_count = self._clock(), self._fitted_record_count
        record_count = sum(key.offset - spec.sources[key.source_id].start for key in keys.values())
        is_old = now - self._fitted_at > PARTIAL_MODEL_FIT_INTERVAL_SECONDS
        if blend is None or record_count > (fitted_count if is_old else 2 * fitted_count):
            self._fitted_record_count, self._fitted_at = record_count, now
            try:
                return refit_if_due(self._repository.load_model(spec), blend)
            except CorruptObjectError as error:  # the shard's owner will replace it
                logger.warning("The blend was not fitted: %s", error)
        return blend


def _identify_fit(blend: Blend | None) -> tuple[int, dict[str, str] | None]:
    if blend is None:
        return 0, None
    return blend.line_count, blend.basket.aliases if blend.basket else None
