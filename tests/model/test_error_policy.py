import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from streamnb.ingest.error_policy import ErrorPolicy, find_rejection_runs
from streamnb.parsing.parser import (
    STATUS_ACCEPTED,
    STATUS_IGNORED,
    STATUS_NOT_APPLIED,
    STATUS_REJECTED,
)
from streamnb.state.progress import RejectionRun

STATUSES = [STATUS_ACCEPTED, STATUS_NOT_APPLIED, STATUS_REJECTED, STATUS_REJECTED, STATUS_IGNORED]


def list_runs_by_record(statuses):
    """Return the current run after each record, whose offset is twice its index."""
    run, runs = RejectionRun(), []
    for index, status in enumerate(statuses):
        if status == STATUS_REJECTED:
            start = run.start if run.rejected_count else 2 * index
            run = RejectionRun(start, run.rejected_count + 1, run.ignored_count)
        elif status != STATUS_IGNORED:
            run = RejectionRun()
        elif run.rejected_count:
            run = replace(run, ignored_count=run.ignored_count + 1)
        runs.append(run)
    return runs


@given(st.lists(st.sampled_from(STATUSES), max_size=40), st.integers(1, 9))
def test_rejection_runs_equal_a_record_by_record_count_for_any_chunk_size(statuses, chunk_size):
    expected, run = list_runs_by_record(statuses), RejectionRun()
    for start in range(0, len(statuses), chunk_size):
        rows = np.arange(start, min(start + chunk_size, len(statuses)))
        runs, run = find_rejection_runs(run, np.array(statuses)[rows], 2 * rows)
        assert run == expected[rows[-1]]
        longest = {
            expected[row].start: expected[row].rejected_count
            for row in rows
            if statuses[row] == STATUS_REJECTED
        }
        assert {item.start: item.rejected_count for item in runs} == longest


def test_short_runs_are_checked_without_scanning_the_rejections():
    class UnscannableList(list):
        def __iter__(self):
            raise AssertionError("a scan for each run would be quadratic")

    runs = [RejectionRun(offset, 1) for offset in range(0, 100, 2)]
    assert ErrorPolicy(skip_bad_events=False).find_violation(runs, UnscannableList()) is None
