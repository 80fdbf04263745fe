"""An in-memory log and store, and the simulated processes that use them."""

import json
import random
from collections import Counter, defaultdict
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np

from streamnb.errors import (
    ServiceUnavailableError,
)
from streamnb.parsing.records import ByteSpans, RecordBatch
from streamnb.state.progress import Cursor
from streamnb.storage.backends import Entry
from streamnb_kafka.config import build_config
from streamnb_kafka.connectors.event_log import FetchResult, OffsetRange, PartitionGapError
from streamnb_kafka.context import AppContext
from streamnb_kafka.runtime.status import CONSUME
from streamnb_kafka.runtime.worker import Worker, WorkerOptions
from tests.lifecycles import CUSTOM_SETTINGS

MALFORMED = b"{not json"
ERASED_AGE = "teen"


def count_order(events):
    """Return the lines of one order's latest purchase less its refunds, by value and category."""
    purchases = [e for e in events if e["kind"] == "purchase" and not e["is_undone"]]
    refunds = [e for e in events if e["kind"] == "refund" and not e["is_undone"]]
    counts = Counter()
    if purchases:
        purchase = purchases[0]
        for event in purchases:  # times that are a year apart are not compared
            purchase = purchase if 0 < purchase["time"] - event["time"] < 365 * 86_400 else event
        counts.update((purchase["value"], line["category"]) for line in purchase["items"])
        for refund in refunds:
            lines = refund["items"] or purchase["items"]
            counts -= Counter((purchase["value"], line["category"]) for line in lines)
    elif not any(event["kind"] == "purchase" for event in events):  # it was lost in a gap
        for refund in refunds:
            counts.subtract((refund["value"], line["category"]) for line in refund["items"])
    return counts


class SimulatedCrash(BaseException):
    pass


class SimulationState:
    """The log and the store that all nodes share, and a record of what the operator did."""

    def __init__(self, seed):
        self.rng, self.now = random.Random(seed), 1.7e9
        self.clock_error = 0.0  # of the wall clock; `now` is monotonic
        self.objects, self.partitions = {}, {"p-0": [], "p-1": []}
        self.first_offsets = Counter()  # by partition: retention has deleted the records before
        self.traits, self.undone, self.is_erased = ["age"], set(), False

    def build_config(self):
        tables = {
            "model": {"target": "category", "traits": self.traits},
            "events": CUSTOM_SETTINGS | {"id": "id"},
            "kafka": {"topics": ["p"]},
            "snapshots": {"every": 1},
        }
        return build_config(tables, Path())

    def produce_events(self, count):
        """Produce purchases, edits, refunds and retries, some with wrong or without order keys."""
        rng = self.rng
        for _ in range(count):
            values = self.partitions[rng.choice(list(self.partitions))]
            earlier = rng.choice(values[-12:]) if values else None
            event = {
                "id": rng.getrandbits(40),
                "kind": "purchase",
                "order": rng.choice([None, *[rng.getrandbits(40)] * 4]),
                "age": rng.choice(["young", "old", ERASED_AGE, None]),
                "sex": rng.choice("fm"),
                "time": self.now + rng.choice([0, 0, 0, -1e5, 3e7, 9e8]) * rng.random(),
                "items": [{"category": rng.choice("abcd")} for _ in range(rng.randint(1, 3))],
            }
            if earlier not in (None, MALFORMED) and rng.random() < 0.4:
                old = json.loads(earlier)
                refund = {"kind": "refund", "age": None, "items": old["items"][: rng.randint(0, 2)]}
                event |= {"order": old["order"]} | rng.choice([{}, refund]) if old["order"] else {}
            choices = [json.dumps(event).encode(), earlier, MALFORMED, None]
            values.extend(rng.choices(choices, [16, 2, 1, 1]))

    def count_expected(self, spec, offsets, undone, trait):
        """Count lines by value and category, up to `offsets` and without the `undone` records."""
        additions = [c for c in spec.changes if (trait,) in getattr(c, "factors", ())]

        def count_ranges(ends):
            """Count consecutive sources of one partition, which share their orders and ids."""
            seen, orders, counts = {None, MALFORMED}, defaultdict(list), Counter()
            for source_id, end in ends.items():
                source = spec.sources[source_id]
                trait_start = additions[0].start_offsets.get(source_id, 0) if additions else 0
                for offset in range(source.start, end):
                    if (value := self.partitions[source.stream_id][offset]) in (None, MALFORMED):
                        continue
                    event, is_undone = json.loads(value), (source.stream_id, offset) in undone
                    text = event[trait] if offset >= trait_start else None
                    text = None if spec.erasures.digests and text == ERASED_AGE else text
                    if is_undone or value not in seen:
                        key = event["order"] or -offset
                        orders[key].append(event | {"value": text, "is_undone": is_undone})
                    seen |= set() if is_undone else {value}
            for events in orders.values():
                counts.update(count_order(events))
            return counts

        counts, closed_ends = Counter(), defaultdict(dict)
        for source_id, source in sorted(spec.sources.items(), key=lambda item: item[1].start):
            earlier_ends = closed_ends[source.stream_id]
            counts.update(count_ranges(earlier_ends | {source_id: offsets[source_id]}))
            counts.subtract(count_ranges(earlier_ends))
            earlier_ends[source_id] = source.end
        return counts

    def check_counts(self, spec, model, undone):
        offsets = model.get_offsets()
        assert offsets.keys() == spec.sources.keys()
        for trait in spec.model.traits:
            expected = self.count_expected(spec, offsets, undone, trait)
            with model.read() as view:
                actual = view.counts.build_factor([trait]).counts()
            totals = Counter()
            for (_, category), count in expected.items():
                totals[category] += count
            known = {
                cell: count
                for cell, count in expected.items()
                if cell[0] and min(count, totals[cell[1]]) > 0
            }
            if self.is_erased and not spec.erasures.digests:  # it may have loaded an erased shard
                for counts in (actual, known):
                    for category in "abcd":
                        counts.pop((ERASED_AGE, category), None)
            assert actual == known
            assert model.line_count == max(expected.total(), 0)


class Node:
    """One process. It is that process's Store and EventLog, and injects its faults."""

    url = "memory"

    def __init__(self, state, role=CONSUME, fault_rate=0.0, accept_gaps=True):
        self.state, self.role, self.fault_rate = state, role, fault_rate
        self.crash_at, self.operation_count, self.is_in_maintenance = None, 0, False
        self.assignment, self.positions, self.is_subscribed = None, {}, False
        self.context = AppContext(state.build_config(), self)
        self.context.repository.now = lambda: state.now + state.clock_error
        self.context.connect_log = lambda: nullcontext(self)
        options = WorkerOptions(accept_gaps=accept_gaps, clock=lambda: state.now)
        self.worker = Worker(self.context, self, role, options)

    def _inject_fault(self):
        self.operation_count += 1
        if self.operation_count == self.crash_at:
            raise SimulatedCrash
        if self.state.rng.random() < self.fault_rate:
            raise ServiceUnavailableError("The simulated service is down.")

    @contextmanager
    def _inject_write_faults(self):
        self._inject_fault()
        yield
        self._inject_fault()  # the write succeeded, but its response is lost

    def get(self, key):
        self._inject_fault()
        return self.state.objects.get(key, [None])[0]

    def put(self, key, content):
        with self._inject_write_faults():
            self.state.objects[key] = content, self.state.now

    def create(self, key, content):
        with self._inject_write_faults():
            return self.state.objects.setdefault(key, (content, self.state.now))[0] is content

    def list(self, prefix):
        if prefix == "generations":  # as after a checkpoint has copied its shards
            self._poll_during_maintenance()
        self._inject_fault()
        return sorted(
            Entry(key, len(content), modified_at)
            for key, (content, modified_at) in self.state.objects.items()
            if key.startswith(f"{prefix}/")
        )

    def delete(self, key):
        with self._inject_write_faults():
            self.state.objects.pop(key, None)

    def list_partitions(self):
        self._poll_during_maintenance()
        return {stream_id: stream_id.replace("-", ":") for stream_id in self.state.partitions}

    def _poll_during_maintenance(self):
        """Interleave the poll thread, unless a gap would make it wait for maintenance."""
        is_due = self.is_in_maintenance and self.fault_rate and self.state.rng.random() < 0.5
        if is_due and not self.state.first_offsets:
            self.is_in_maintenance = False
            self.poll_once()
            self.is_in_maintenance = True

    def get_offset_ranges(self):
        return {
            stream_id: OffsetRange(self.state.first_offsets[stream_id], len(values))
            for stream_id, values in self.state.partitions.items()
        }

    def assign(self, stream_ids):
        self.assignment, self.is_subscribed = set(stream_ids), True

    def take_assignment(self):
        assignment, self.assignment = self.assignment, None
        if assignment is not None:
            self.positions = {}
        return assignment

    def seek(self, stream_id, cursor):
        self.positions[stream_id] = cursor.offset

    def pause(self, stream_id):
        self.positions.pop(stream_id, None)

    def poll(self, timeout):
        assert self.is_subscribed
        rng = self.state.rng
        for stream_id, position in sorted(self.positions.items()):
            values, first = self.state.partitions[stream_id], self.state.first_offsets[stream_id]
            if position < first:
                raise PartitionGapError(stream_id, first, "Retention deleted records.")
            start, end = position, len(values)
            if self.fault_rate:  # a fetch may start too early, and end anywhere
                start = max(position - rng.choice([0, 0, 3]), first)
                end = min(end, position + rng.randint(0, 12))
            if end > position:
                self.positions[stream_id] = end
                self._inject_fault()
                events = ByteSpans.from_values(values[start:end])
                records = RecordBatch(events, np.arange(start, end), Cursor(end))
                yield FetchResult(stream_id, start, records)

    def get_cached_end_offsets(self):
        return {stream_id: len(self.state.partitions[stream_id]) for stream_id in self.positions}

    def join_group(self, group):
        self.is_subscribed = True  # the simulation assigns the partitions

    def commit_offsets(self, offsets):
        """Committed offsets are never read."""

    def poll_once(self):
        """Poll, and check the model that queries would now see."""
        self.worker.poll_once(0)
        if self.role.serves_queries and (live := self.worker.status.live):
            self.state.check_counts(live.spec, live.model, list_excluded_records(live.spec))

    def run_maintenance(self):
        self.is_in_maintenance = True
        self.worker.run_maintenance()
        self.is_in_maintenance = False

    def poll_to_end(self):
        """Poll until the end of the log. Each partition may need one round for a gap."""
        for _ in range(len(self.state.partitions) + 2):
            self.worker.poll_once(0)

    def consume_all(self):
        self.assign(self.state.partitions)
        self.worker.start()
        self.poll_to_end()
        assert self.worker.try_checkpoint(is_final=True) is None
        return self.context.repository


def list_excluded_records(spec):
    return {
        (spec.sources[source_id].stream_id, offset)
        for exclusion in spec.exclusions
        for source_id, start in exclusion.start_offsets.items()
        for offset in range(start, exclusion.end_offsets[source_id])
    }
