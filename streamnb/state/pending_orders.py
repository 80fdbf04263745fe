"""Gives orders their effective times.

One order with a far-future timestamp would decay all others to nothing. So in a log, a row more
than four half-lives ahead of the clock is pending until later rows confirm the jump. If they do
not, its effective time is the clock's. Queries include pending orders.

Meanwhile, the n-th pending row has the placeholder time -n, also in the order ledger.
"""

import copy
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from msgspec.structs import replace

from streamnb._jit.arrays import Array
from streamnb._jit.decorators import jit_nogil
from streamnb.features.order_batch import CONTINUES, FLAGS_DTYPE, OrderBatch
from streamnb.features.schema import FeatureSchema
from streamnb.normalization.timestamps import DAY_SECONDS
from streamnb.state.clock import MAX_JUMP_HALF_LIVES, MAX_OUTLIERS, ORDERS_PER_OUTLIER, Clock
from streamnb.state.code_mapping import CodeReader, CodeWriter
from streamnb.state.component import StateComponent

# A jump is confirmed by more distinct timestamps than outliers explain, and at least this many. So
# is it by this many orders or rows.
MIN_CONFIRMING_TIMESTAMPS, CONFIRMING_ORDERS, CONFIRMING_ROWS = 3, 64, 4_096
# A time this far past both the clock and the creation of the source needs the most confirmation.
_IMPLAUSIBLE_SECONDS = 365 * DAY_SECONDS


class TimeRules(NamedTuple):
    max_time: float | None = None  # see ParserConfig
    created_at: float = math.inf  # of the source
    is_sampled_by_time: bool = False


class PendingOrders(StateComponent):
    stored_fields = ("held", "jump")

    def __init__(self, schema: FeatureSchema) -> None:
        super().__init__(schema)
        self.times, self._flags = np.empty(0), np.empty(0, FLAGS_DTYPE)  # of the pending rows
        self._order_count = 0  # since the last confirmed jump
        self._held = OrderBatch.create_empty(len(schema.traits))  # from the first placeholder

    @property
    def orders(self) -> OrderBatch:
        """The orders that are not counted yet, with their own times."""
        return self.restore_times(self._held)

    def restore_times(self, orders: OrderBatch) -> OrderBatch:
        if not len(self.times):
            return orders
        return replace(orders, times=self.resolve_times(orders.times))

    def resolve_times(self, times: Array) -> Array:
        return _replace_placeholders(times, self.times)

    def assign_times(
        self, rows: OrderBatch, clock: Clock, rules: TimeRules
    ) -> tuple[Array, Callable[[Array], Array] | None]:
        """Return an effective time or a placeholder for each row, and advance the clock.

        If earlier placeholders have changed, also returns the function that converts them.
        """
        old_count, times, flags = len(self.times), rows.times, rows.flags
        if old_count:
            times, flags = np.append(self.times, times), np.append(self._flags, flags)
        if rules.max_time is None:
            max_jump = MAX_JUMP_HALF_LIVES * self.schema.half_life
            state = clock.earliest, clock.latest, self._order_count
            assigned, count, clock.earliest, clock.latest, self._order_count = _assign_times(
                times, flags, *state, max_jump, rules.created_at
            )
        else:
            count = len(times)
            assigned = times if math.isinf(rules.max_time) else np.fmin(times, rules.max_time)
            clock.earliest = float(np.fmin.reduce(assigned, initial=clock.earliest))
            clock.latest = float(np.fmax.reduce(assigned, initial=clock.latest))
        self.times, self._flags = times[count:].copy(), flags[count:] & CONTINUES
        if not (old_count and count):
            return assigned[old_count:], None

        def convert_times(old_times: Array) -> Array:
            return _replace_placeholders(old_times, assigned)

        self._held = replace(self._held, times=convert_times(self._held.times))
        return assigned[old_count:], convert_times

    def add_and_take_confirmed(self, orders: OrderBatch) -> OrderBatch:
        """Append `orders`, then remove and return those before the first placeholder."""
        if not (len(self._held) or len(self.times)):
            return orders
        orders = OrderBatch.concatenate([self._held, orders])
        count = int(np.append(orders.times < 0, True).argmax())
        self._held = orders.take(np.arange(count, len(orders)))
        return orders.slice(0, count)

    def copy(self) -> Self:
        return copy.copy(self)

    def get_extra_category_codes(self) -> Array:
        return self._held.categories

    def serialize(self, writer: CodeWriter) -> dict[str, Any]:
        jump = {"times": self.times, "flags": self._flags, "order_count": self._order_count}
        return {"held": writer.write_orders(self._held), "jump": jump}

    def deserialize(self, fields: Mapping[str, Any], reader: CodeReader) -> None:
        self._held, jump = reader.read_orders(fields["held"]), fields["jump"]
        self.times, self._flags = jump["times"], jump["flags"].astype(FLAGS_DTYPE)
        self._order_count = jump["order_count"]


def _replace_placeholders(times: Array, values: Array) -> Array:
    times = times.copy()
    times[times < 0] = values[-1 - times[times < 0].astype(np.int64)]
    return times


@jit_nogil
def _scan_jump(
    times: Array, flags: Array, horizon: float, required_count: int, implausible_time: float
) -> float:
    """Return the confirmed time of a jump, -inf if most rows contradict it, or NaN if undecided."""
    distinct, distinct_count = np.empty(MAX_OUTLIERS + 1), 0
    plausible_count = order_count = lead = 0
    for row, time in enumerate(times):
        is_order = row == 0 or flags[row] & CONTINUES == 0
        if time <= horizon:
            lead -= is_order
            if lead <= 0:
                return -math.inf
            continue
        lead, order_count = lead + is_order, order_count + is_order
        index = distinct_count
        while index and distinct[index - 1] > time:
            index -= 1
        if not (math.isnan(time) or (index and distinct[index - 1] == time)):
            for position in range(distinct_count, index, -1):
                distinct[position] = distinct[position - 1]
            distinct[index], distinct_count = time, distinct_count + 1
            plausible_count += time <= implausible_time
        if plausible_count == required_count or distinct_count == len(distinct):
            return float(distinct[((plausible_count or distinct_count) - 1) // 2])
        if order_count == CONFIRMING_ORDERS or row == CONFIRMING_ROWS:
            return float(distinct[0])
    return math.nan


@jit_nogil
def _assign_times(
    times: Array,
    flags: Array,
    earliest: float,
    latest: float,
    order_count: int,
    max_jump: float,
    created_at: float,
) -> tuple[Array, int, float, float, int]:
    """Return the times, the count of those that are not placeholders, and the new state."""
    assigned, row = np.empty(len(times)), 0
    while row < len(times):
        if math.isnan(times[row]):
            assigned[row] = latest if latest > -math.inf else math.nan
            row += 1
        elif times[row] <= latest + max_jump:
            assigned[row] = times[row]
            earliest, latest = min(earliest, times[row]), max(latest, times[row])
            order_count, row = order_count + (flags[row] & CONTINUES == 0), row + 1
        else:
            required_count = min(order_count // ORDERS_PER_OUTLIER, MAX_OUTLIERS + 1)
            time = _scan_jump(
                times[row:],
                flags[row:],
                latest + max_jump,
                max(required_count, MIN_CONFIRMING_TIMESTAMPS),
                max(latest, created_at) + _IMPLAUSIBLE_SECONDS,
            )
            if math.isnan(time):
                break
            if time > latest:
                latest, order_count = time, 0
            while time == -math.inf and times[row] > latest + max_jump:
                assigned[row], row = latest, row + 1
    for index in range(row, len(times)):
        assigned[index] = row - index - 1
    return assigned, row, earliest, latest, order_count
