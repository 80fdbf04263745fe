"""Reads the decision log, and divides the decisions of an experiment by allocation."""

import math
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from itertools import count
from operator import attrgetter
from typing import Annotated, Any

import msgspec
import numpy as np

from streamnb import limits
from streamnb._jit.arrays import Array
from streamnb._jit.hash_index import ABSENT, add_keys, create_index, get_keys
from streamnb.decisions.assignment import Experiment, parse_allocation
from streamnb.experiments.allocation_history import DECISION, AllocationHistory, find_sorted_indexes
from streamnb.features.order_batch import NO_ID
from streamnb.parsing.outcomes import hash_identifiers
from streamnb.spec.erasure_list import ErasureList

_BLOCK_BYTES = 2**18  # its decoded records fit in the CPU cache


class _Record(msgspec.Struct, gc=False):
    """What a report reads of a DecisionRecord or a DropRecord."""

    time: Annotated[float, msgspec.Meta(ge=0, lt=1e11)]
    experiment: str | None = None
    allocation: str | None = None
    arm: str | None = None
    category: str | None = None
    visitor: str | None = None
    customer: str | None = None
    drop_id: str | None = None
    dropped: int = 0
    without_model: bool = False


_DECODER = msgspec.json.Decoder(_Record)
_DECODING_ERRORS = (ValueError, RecursionError)
_get_group = attrgetter("experiment", "allocation", "arm", "category", "without_model")
_get_time, _get_visitor, _get_customer = map(attrgetter, ("time", "visitor", "customer"))
# What a group of records is, unless it is the index of an allocation.
_OTHER_EXPERIMENT, _UNASSIGNED, _INVALID = -1, -2, -3


class DecisionHistory(ExitStack):
    """The logged decisions of `experiment` before `until`, held in temporary files until exit.

    A customer, or a visitor without one, is erased if `erasures` has it for an identity trait.
    """

    def __init__(
        self, experiment: Experiment, until: float, erasures: ErasureList, identity_traits: set[str]
    ) -> None:
        super().__init__()
        self._experiment, self._until, self._erasures = experiment, until, erasures
        self._erased_traits = identity_traits & erasures.digests.keys()
        self._checked_ids, self._erased_ids = create_index(), np.empty(0, np.int64)
        self._groups = defaultdict[tuple[Any, ...], int](count().__next__)
        self._group_codes = np.empty((0, 4), np.int64)  # the result of `_encode_group` for each
        self._allocation_indexes = defaultdict[str, int](count().__next__)
        self.categories = defaultdict[str | None, int](count(1).__next__, {None: 0})
        self.allocations: dict[str, AllocationHistory] = {}
        self.drop_counts: dict[str, int] = {}  # by id, because a record may be written twice
        self.erased_visitors: list[Array] = []
        self.record_count = self.unassigned_count = self.invalid_count = 0
        self.without_model_count = 0
        self.earliest_time = math.inf  # of any record

    def list_experiments(self) -> list[str]:
        return list(filter(None, dict.fromkeys(group[0] for group in self._groups)))

    def add_stream(self, blocks: Iterable[bytes]) -> Iterator[int]:
        """Read JSON Lines, and yield `record_count` after each block."""
        remainder = b""
        for block in blocks:
            if start := block.find(b"\n") + 1:
                self.add_lines(remainder + block[:start])
                self.add_lines(block, start, end := block.rfind(b"\n") + 1)
                remainder, block = b"", block[end:]
            remainder = (remainder + block)[: limits.MAX_EVENT_BYTES]
            yield self.record_count
        self.add_lines(remainder)

    def add_lines(self, text: bytes, start: int = 0, end: int | None = None) -> None:
        """Read the whole lines in text[start:end]. Invalid ones are counted and skipped."""
        parts = []
        for records in filter(None, self._decode_blocks(text, start, end or len(text))):
            part = np.empty(len(records), DECISION)
            part["time"] = np.fromiter(map(_get_time, records), float, len(records))
            groups = map(self._groups.__getitem__, map(_get_group, records))
            part["category"] = np.fromiter(groups, np.int32, len(records))  # until it is resolved
            part["visitor"] = hash_identifiers(map(_get_visitor, records))
            part["customer"] = hash_identifiers(map(_get_customer, records))
            if not part["visitor"].all():
                self._count_drops(records, part)
            if self._erased_traits:
                self._find_erased(records, part)
            parts.append(part)
        if parts:
            self._add_decisions(np.concatenate(parts, dtype=DECISION))

    def _decode_blocks(self, text: bytes, start: int, stop: int) -> Iterator[list[_Record]]:
        while start < stop:
            end = text.find(b"\n", start + _BLOCK_BYTES, stop) + 1 or stop
            try:
                records = _DECODER.decode_lines(memoryview(text)[start:end])
            except _DECODING_ERRORS:
                records, lines = [], list(filter(bytes.strip, text[start:end].split(b"\n")))
                for line in lines:
                    with suppress(*_DECODING_ERRORS):
                        records.append(_DECODER.decode(line))
                self.invalid_count += len(lines) - len(records)
            yield records
            start = end

    def _is_in_period(self, times: Array) -> Array:
        return (times >= self._experiment.start) & (times < self._until)

    def _count_drops(self, records: list[_Record], decisions: Array) -> None:
        """Record each DropRecord, and give it a time that is in no period."""
        for row in np.flatnonzero(self._is_in_period(decisions["time"])).tolist():
            if (record := records[row]).drop_id and record.experiment == self._experiment.name:
                self.drop_counts[record.drop_id], decisions["time"][row] = record.dropped, math.inf

    def _find_erased(self, records: list[_Record], decisions: Array) -> None:
        """Digests are slow, so each id is checked once."""
        ids = np.where(decisions["customer"] == NO_ID, decisions["visitor"], decisions["customer"])
        checked_count = len(get_keys(self._checked_ids))
        rows = np.flatnonzero(add_keys(self._checked_ids, ids) >= checked_count)
        texts = [records[row].customer or records[row].visitor or "" for row in rows.tolist()]
        if erased := self._erasures.find_erased_indexes(self._erased_traits, texts):
            self._erased_ids = np.union1d(self._erased_ids, ids[rows[erased]])
        if len(rows := np.flatnonzero(find_sorted_indexes(self._erased_ids, ids) != ABSENT)):
            self.erased_visitors.append(decisions["visitor"][rows])

    def _encode_group(self, group: tuple[Any, ...]) -> tuple[int, int, int, int]:
        experiment, allocation, arm, category, without_model = group
        if experiment != self._experiment.name or arm is None:
            is_own = experiment == self._experiment.name
            return _UNASSIGNED if is_own else _OTHER_EXPERIMENT, 0, 0, 0
        try:
            arm_index = list(parse_allocation(allocation or "")).index(arm)
        except ValueError:
            return _INVALID, 0, 0, 0
        index = self._allocation_indexes[allocation]
        return index, arm_index, self.categories[category], without_model

    def _add_decisions(self, decisions: Array) -> None:
        self.record_count += len(decisions)
        self.earliest_time = min(self.earliest_time, float(decisions["time"].min()))
        if len(self._groups) > (known_count := len(self._group_codes)):
            added = list(map(self._encode_group, list(self._groups)[known_count:]))
            self._group_codes = np.concatenate([self._group_codes, added])
        codes = self._group_codes[decisions["category"]].T
        kinds, decisions["arm"], decisions["category"], without_model = codes
        kinds[(kinds >= 0) & (decisions["visitor"] == NO_ID)] = _INVALID
        kinds[~self._is_in_period(decisions["time"])] = _OTHER_EXPERIMENT
        self.unassigned_count += int(np.count_nonzero(kinds == _UNASSIGNED))
        self.without_model_count += int(without_model[kinds >= 0].sum())
        self.invalid_count += int(np.count_nonzero(kinds == _INVALID))
        for allocation, index in self._allocation_indexes.items():
            if (is_member := kinds == index).any():
                if allocation not in self.allocations:
                    file = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
                    self.allocations[allocation] = AllocationHistory(
                        parse_allocation(allocation), file
                    )
                self.allocations[allocation].add_decisions(decisions.compress(is_member))

    def index_visitors(self) -> None:
        """Call this once, after the last `add_lines`."""
        self._checked_ids = create_index()
        for history in self.allocations.values():
            history.index_visitors()
