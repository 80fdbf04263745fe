"""A shard's event time, derived from its orders alone, which a few wrong timestamps do not move."""

import copy
import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Self

import numpy as np

from streamnb._jit.arrays import Array
from streamnb._jit.decorators import jit_nogil, jit_with_gil
from streamnb.features.order_batch import CORRECTION, REFUND, InactiveFactors, OrderBatch
from streamnb.features.schema import FeatureSchema
from streamnb.normalization.timestamps import DAY_SECONDS, HOUR_SECONDS
from streamnb.state.code_mapping import CodeReader, CodeWriter
from streamnb.state.component import StateComponent

MAX_JUMP_HALF_LIVES = 4
# Times after a gap are outliers if they are at most this many, and one in this many of all.
MAX_OUTLIERS, ORDERS_PER_OUTLIER = 32, 16
_WINDOW_SIZE, _BLOCK_SIZE = MAX_OUTLIERS * ORDERS_PER_OUTLIER, 64
MEDIAN_COUNT = 9  # the current time is the median of this many of the latest times
_MIN_CLOCK_GAP_SECONDS, _MIN_SPAN_GAP_SECONDS = 1.5 * DAY_SECONDS, HOUR_SECONDS
_NO_TIMES = np.empty(0)


class Clock(StateComponent):
    """With `is_file`, the state does not depend on the order of the rows."""

    stored_fields = ("clock",)
    is_exportable = True

    is_file = False
    earliest, latest = math.inf, -math.inf  # of the effective times
    max_seen_time, last_seen_time = -math.inf, math.nan  # of the records' own times
    # A log's first and last purchase times, or a file's lowest and highest.
    first_times = recent_times = _NO_TIMES
    # The highest time that a block of a log's purchases supports. Late ones cannot rewind it.
    floor, purchase_count = -math.inf, 0

    @classmethod
    def from_fields(cls, schema: FeatureSchema, fields: Mapping[str, Any]) -> Clock:
        """Restore only the clock of a serialized shard."""
        clock = cls(schema)
        clock.deserialize(fields, None)
        return clock

    def observe_times(self, times: Array) -> Array:
        """Return the own time of each record, which for an undated one is the previous record's."""
        if (is_undated := np.isnan(times)).any():
            if is_undated.all():
                return np.full(len(times), self.last_seen_time)
            sources = np.maximum.accumulate(np.where(is_undated, 0, np.arange(1, len(times) + 1)))
            times = np.append(self.last_seen_time, times)[sources]
        if len(times):
            self.last_seen_time = float(times[-1])
            self.max_seen_time = max(self.max_seen_time, float(np.fmax.reduce(times)))
        return times

    def update(self, orders: OrderBatch, inactive_factors: InactiveFactors) -> None:
        times = orders.times[(orders.flags & (REFUND | CORRECTION) == 0) & (orders.times >= 0)]
        if not len(times):
            return
        self.__dict__.pop("_estimates", None)
        if self.is_file:
            times = np.sort(times)
            self.first_times = np.sort(np.append(self.first_times, times[:_WINDOW_SIZE]))
            recent_times = np.sort(np.append(self.recent_times, times[-_WINDOW_SIZE:]))
        else:
            if len(self.first_times) < _WINDOW_SIZE:
                self.first_times = np.append(self.first_times, times[:_WINDOW_SIZE])
            recent_times = np.append(self.recent_times, times)
            unblocked = recent_times[-(self.purchase_count % _BLOCK_SIZE + len(times)) :]
            if count := len(unblocked) // _BLOCK_SIZE:
                blocks = np.sort(unblocked[: count * _BLOCK_SIZE].reshape(count, _BLOCK_SIZE))
                # Each block's own estimate, unless that is too far ahead for its earlier half.
                bounds = 3 * blocks[:, [_BLOCK_SIZE // 2]] - 2 * blocks[:, [_BLOCK_SIZE // 8]]
                blocks = blocks[:, : -(MEDIAN_COUNT // 2)]
                self.floor = float(blocks.max(initial=self.floor, where=blocks <= bounds))
        self.first_times = self.first_times[:_WINDOW_SIZE].copy()
        self.recent_times = recent_times[-_WINDOW_SIZE:].copy()
        self.purchase_count += len(times)

    @cached_property
    def _estimates(self) -> tuple[float, float]:
        return _estimate_times(np.sort(self.recent_times))

    @property
    def now(self) -> float:
        """The median of the latest times that are not outliers, or -inf."""
        max_lag = MAX_JUMP_HALF_LIVES * self.schema.half_life
        return max(self._estimates[0], self.floor, self.latest - max_lag)

    @property
    def latest_inlier(self) -> float:
        """The latest effective time that is not an outlier, or -inf."""
        inlier = max(self._estimates[1], self.now)
        return self.latest if self.latest <= inlier + _MIN_CLOCK_GAP_SECONDS else inlier

    def get_time_span(self, later_times: Array = _NO_TIMES) -> tuple[float, float] | None:
        """Return the earliest and latest purchase time without outliers, or None if undated."""
        later_times = later_times[~np.isnan(later_times)][:_WINDOW_SIZE]
        ends = []
        for sign, times in ((-1, self.first_times), (1, self.recent_times)):
            times = np.sort(sign * np.append(times, later_times))
            if not len(times):
                return None
            max_count = max(len(times) // ORDERS_PER_OUTLIER, len(times) > 4)
            ends.append(sign * times[-1 - _count_outliers(times, max_count, _MIN_SPAN_GAP_SECONDS)])
        return float(min(ends)), float(max(ends))

    def find_max_time(self) -> float:
        """Return the latest time of a file before a jump that too few of its orders confirm."""
        times, max_jump = self.recent_times, MAX_JUMP_HALF_LIVES * self.schema.half_life
        for last in np.flatnonzero(np.diff(times) > max_jump).tolist():
            outliers = times[last + 1 :]
            is_one_order = len(np.unique(outliers)) < 3 and len(outliers) <= max(len(times) // 4, 2)
            if is_one_order or len(outliers) <= len(times) // ORDERS_PER_OUTLIER:
                return float(times[last])
        return float(times[-1]) if len(times) else math.inf

    def copy(self) -> Self:
        return copy.copy(self)

    def serialize(self, writer: CodeWriter) -> dict[str, Any]:
        clock = {
            "earliest": self.earliest,
            "latest": self.latest,
            "first": self.first_times.tolist(),
            "recent": self.recent_times.tolist(),
            "floor": self.floor,
            "purchase_count": self.purchase_count,
            "max_seen": self.max_seen_time,
            "last_seen": self.last_seen_time,
        }
        return {"clock": clock}

    def deserialize(self, fields: Mapping[str, Any], reader: CodeReader | None) -> None:
        clock = fields["clock"]
        self.earliest, self.latest = float(clock["earliest"]), float(clock["latest"])
        self.first_times, self.recent_times = (
            np.array(clock[k], float) for k in ("first", "recent")
        )
        self.floor, self.purchase_count = float(clock["floor"]), clock["purchase_count"]
        self.max_seen_time, self.last_seen_time = (
            float(clock["max_seen"]),
            float(clock["last_seen"]),
        )


@jit_nogil
def _count_outliers(times: Array, max_count: int, min_gap: float) -> int:
    """Return how many of the sorted `times` follow a gap that is long for the times before it."""
    for count in range(max_count, 0, -1):
        last = len(times) - 1 - count
        span = times[last] - times[max(last - ORDERS_PER_OUTLIER, 0)]
        if times[last + 1] - times[last] > max(min_gap, span):
            return count
    return 0


@jit_with_gil
def _estimate_times(times: Array) -> tuple[float, float]:
    """Return the current time and the latest time, given the sorted recent times."""
    if not len(times):
        return -math.inf, -math.inf
    max_count = len(times) // ORDERS_PER_OUTLIER
    end = len(times) - _count_outliers(times, max_count, _MIN_CLOCK_GAP_SECONDS)
    return times[end - (min(end, MEDIAN_COUNT) + 1) // 2], times[end - 1]
