"""Runs a worker's two threads until it is stopped, or until it reaches the end of the log."""

import logging
import math
import os
import sys
import threading
import time
from contextlib import suppress

import numpy as np

from streamnb.decisions.choice import NONE_OMITTED, choose_promotion
from streamnb.errors import ServiceUnavailableError, StreamnbError
from streamnb.evaluation.live import LiveQuality
from streamnb.learner import Learner
from streamnb.progress import ProgressCallback
from streamnb.scoring.query import Options
from streamnb.state.sample import OrderSample
from streamnb_kafka.connectors.event_log import EventLog
from streamnb_kafka.operations.factor_view import FactorOptions, build_factor_view
from streamnb_kafka.runtime.worker import Worker

logger = logging.getLogger("streamnb")
MAINTENANCE_INTERVAL_SECONDS = 1.0
RETRY_DELAY_SECONDS = 0.5
FINAL_CHECKPOINT_TIMEOUT_SECONDS = 15.0
REJECTION_LOG_INTERVAL_SECONDS = 10.0
# On a busy core, queries run first, then ingestion, then maintenance.
POLL_NICENESS, MAINTENANCE_NICENESS = 5, 10


def compile_kernels(serves_queries: bool, has_ledger: bool = False) -> None:
    """Compile now, because later it could exceed the group's session timeout or delay queries."""
    learner = Learner("category", ["trait"], time="time", id="id", order="id" * has_ledger)
    events = (
        {"category": n % 2, "trait": "a", "time": f"2027-01-01 10:0{n}", "id": n} for n in range(4)
    )
    learner.observe_many(events)
    if serves_queries:
        scorer = learner.prepare_scorer(Options())
        scorer.score({}, Options(cart=("0",), explain=True))
        choose_promotion(np.ones(1), np.zeros(1, np.int64), np.ones(1), NONE_OMITTED, 0.0, 0.0)
        build_factor_view(scorer.model, ["trait"], FactorOptions())
        with scorer.model.read() as view:
            for shard in view.shards.values():
                LiveQuality(scorer).evaluate_sample(shard.get_component(OrderSample).get_orders())
                shard.copy().serialize()


def run_worker(worker: Worker, stop: threading.Event, end: EndOfLog | None = None) -> None:
    """Poll on this thread until `stop` is set or `end` is reached, then write a last checkpoint."""
    failures: list[BaseException] = []
    finished = threading.Event()
    thread = threading.Thread(
        target=_run_maintenance_loop,
        args=(worker, finished, failures),
        name="maintenance",
        daemon=True,
    )
    thread.start()
    _lower_thread_priority(worker, POLL_NICENESS)
    try:
        while not (stop.is_set() or failures or (end and end.is_reached())):
            if not worker.poll_once():
                stop.wait(RETRY_DELAY_SECONDS)
        if failures:
            raise failures[0]
        if end:
            worker.check_end_of_log()
    except StreamnbError:
        finished.set()
        with suppress(StreamnbError):  # the first error is the one to report
            worker.try_checkpoint(is_final=True)
        raise
    finally:
        finished.set()
    if worker.status.role.saves_shards:
        _write_final_checkpoint(worker)
        thread.join()
    if failures and not isinstance(failures[0], StreamnbError):
        raise failures[0]


def _write_final_checkpoint(worker: Worker) -> None:
    deadline = time.monotonic() + FINAL_CHECKPOINT_TIMEOUT_SECONDS
    while error := worker.try_checkpoint(is_final=True):
        if time.monotonic() > deadline:
            raise ServiceUnavailableError(
                f"{error} Nothing is lost: the next start reads the log from the last checkpoint."
            )
        time.sleep(MAINTENANCE_INTERVAL_SECONDS)
    worker.commit_offsets()


def _run_maintenance_loop(
    worker: Worker, finished: threading.Event, failures: list[BaseException]
) -> None:
    logged_count, logged_at, delay = 0, -math.inf, 0.0
    try:
        _lower_thread_priority(worker, MAINTENANCE_NICENESS)
        while not finished.wait(delay):
            delay = min(MAINTENANCE_INTERVAL_SECONDS, worker.context.config.checkpoint_interval)
            worker.run_maintenance()
            counters = worker.status.counters
            new_count = counters.rejection_count - logged_count
            if new_count and time.monotonic() - logged_at >= REJECTION_LOG_INTERVAL_SECONDS:
                _, offset, reason = counters.recent_rejections[-1]
                logger.warning(
                    "Rejected %d events. The latest, at offset %d: %s.", new_count, offset, reason
                )
                logged_count, logged_at = counters.rejection_count, time.monotonic()
    except BaseException as error:
        failures.append(error)


def _lower_thread_priority(worker: Worker, niceness: int) -> None:
    if worker.status.role.serves_queries and sys.platform == "linux":  # elsewhere it is per process
        os.nice(niceness)


class EndOfLog:
    """The end offsets of `log` when this is created. Other workers' partitions count too."""

    def __init__(self, worker: Worker, log: EventLog, on_progress: ProgressCallback) -> None:
        self._worker, self._on_progress = worker, on_progress
        self._ends = {
            stream_id: offsets.end for stream_id, offsets in log.get_offset_ranges().items()
        }
        self._max_lag, self._checked_store_at = 0, -math.inf

    def is_reached(self) -> bool:
        status = self._worker.status
        if not self._ends:
            return True
        if not (status.poll_count and (live := status.live)):
            return False
        ends = {live.source_ids[s]: end for s, end in self._ends.items() if s in live.source_ids}
        owned_ids = set(map(live.source_ids.get, status.owned_streams))
        offsets = live.model.get_offsets()
        lags = [end - offsets.get(key, 0) for key, end in ends.items() if key in owned_ids]
        self._max_lag = max(self._max_lag, sum(lags))
        self._on_progress(self._max_lag - max(sum(lags), 0), self._max_lag)
        # An offset past the end may mean a truncated log, which only a second poll reveals.
        if max(lags, default=0) > 0 or (min(lags, default=0) < 0 and status.poll_count < 2):
            return False
        if owned_ids >= ends.keys():
            return True
        if time.monotonic() - self._checked_store_at < MAINTENANCE_INTERVAL_SECONDS:
            return False
        self._checked_store_at = time.monotonic()
        with suppress(ServiceUnavailableError):  # a checkpoint logs it
            if self._worker.try_checkpoint() is None:
                stored_offsets = self._worker.context.repository.get_offsets(live.spec)
                return all(stored_offsets[source_id] >= end for source_id, end in ends.items())
        return False
