"""Decides when rejections indicate a wrong configuration, and ingestion must stop."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from streamnb import limits
from streamnb._jit.arrays import Array
from streamnb.errors import AmbiguousValueError, ConfigError, InvalidEventError
from streamnb.parsing.parsed_orders import STATUS_IGNORED, STATUS_SKIPPED
from streamnb.state.progress import RejectionRun


class Rejection(NamedTuple):
    source_id: str
    offset: int
    error: InvalidEventError


class RejectionLimitError(ConfigError):
    """The rejections indicate that the settings are wrong, and not the events."""


class ErrorPolicy:
    """The rules for one run over a log or a file. With `skip_bad_events`, none of them applies.

    Ingestion stops at MAX_CONSECUTIVE_REJECTIONS in one source or across all sources, and at the
    end of an input that had rejections and nothing learned. With `stop_on_ambiguity`, it also stops
    at an ambiguous value. `format_location` describes the record of a rejection.
    """

    def __init__(
        self,
        skip_bad_events: bool,
        format_location: Callable[[Rejection], str] = str,
        stop_on_ambiguity: bool = False,
    ) -> None:
        self._is_enforced = not skip_bad_events
        self._format_location, self._stops_on_ambiguity = format_location, stop_on_ambiguity
        self._first_rejection: Rejection | None = None
        self._consecutive_rejections: list[Rejection] = []  # across sources

    def find_violation(
        self, runs: Iterable[RejectionRun], rejections: Sequence[Rejection]
    ) -> tuple[int, RejectionLimitError] | None:
        """Return the offset before which a chunk must stop and the error, or None to apply it.

        `runs` are the runs of one source that `rejections`, those of the chunk, belong to.
        """
        for run in runs if self._is_enforced else ():
            if is_run_at_limit(run):
                first = next(rejection for rejection in rejections if rejection.offset >= run.start)
                return run.start, self._create_limit_error(first)
        for rejection in rejections if self._is_enforced and self._stops_on_ambiguity else ():
            if isinstance(rejection.error, AmbiguousValueError):
                return rejection.offset, self._create_error("A value is ambiguous", rejection)
        return None

    def count_and_check_rejections(self, rejections: Sequence[Rejection], has_orders: bool) -> None:
        """Count an applied chunk. Raises RejectionLimitError at the limit across sources."""
        if not self._is_enforced:
            return
        self._first_rejection = self._first_rejection or next(iter(rejections), None)
        consecutive = [] if has_orders else [*self._consecutive_rejections, *rejections]
        self._consecutive_rejections = consecutive
        if _is_at_limit(len(consecutive)):
            raise self._create_limit_error(consecutive[0])

    def check_end_of_input(self, has_learned: bool) -> None:
        if self._first_rejection and not has_learned:
            summary = "Events were rejected and nothing was learned"
            raise self._create_error(summary, self._first_rejection)

    def _create_limit_error(self, first: Rejection) -> RejectionLimitError:
        summary = f"{limits.MAX_CONSECUTIVE_REJECTIONS:,} consecutive events were rejected"
        return self._create_error(summary, first)

    def _create_error(self, summary: str, rejection: Rejection) -> RejectionLimitError:
        return RejectionLimitError(
            f"{summary}, so the configuration is probably wrong. At"
            f" {self._format_location(rejection)}: {rejection.error}.\nNothing was lost. Fix the"
            " configuration and run again, or pass --skip-bad-events to record these events as"
            " dead letters."
        )


def is_run_at_limit(run: RejectionRun) -> bool:
    return _is_at_limit(run.rejected_count)


def _is_at_limit(rejection_count: int) -> bool:
    return rejection_count >= limits.MAX_CONSECUTIVE_REJECTIONS


def find_rejection_runs(
    previous: RejectionRun, statuses: Array, offsets: Array
) -> tuple[list[RejectionRun], RejectionRun]:
    """Return the runs that a chunk's rejections extend or start, and the run that it ends in.

    `previous` is the run before the chunk. Skipped events count as rejections.
    Ignored records neither end a run nor start one.
    """
    rejected_rows = np.flatnonzero((statuses >= STATUS_SKIPPED) & (statuses < STATUS_IGNORED))
    if not len(rejected_rows) and not previous.rejected_count:
        return [], previous
    run_ends = np.append(np.flatnonzero(statuses < STATUS_SKIPPED), len(statuses))
    ends, firsts, counts = np.unique(
        run_ends[np.searchsorted(run_ends, rejected_rows)], return_index=True, return_counts=True
    )
    runs = {
        end: RejectionRun(int(offsets[row]), count, end - row - count)
        for end, row, count in zip(
            ends.tolist(), rejected_rows[firsts].tolist(), counts.tolist(), strict=True
        )
    }
    extended_runs = dict(runs)
    if previous.rejected_count:
        end = int(run_ends[0])
        count = runs[end].rejected_count if end in runs else 0
        extended_runs[end] = RejectionRun(
            previous.start, previous.rejected_count + count, previous.ignored_count + end - count
        )
    return [extended_runs[end] for end in runs], extended_runs.get(len(statuses), RejectionRun())
