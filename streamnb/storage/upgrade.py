"""Converts the objects of an earlier format to the current one, when they are read."""

import math
from typing import Any

import numpy as np
from msgspec.structs import replace

from streamnb.storage import format_v1 as v1
from streamnb.storage import format_v2 as v2
from streamnb.storage.envelope import convert_to_wire

# Format 1 numbers the blend's terms from 0: the trends, then these three for each factor in turn.
_TREND_NAMES = ("trend_days", "trend_weeks", "trend_weekday")
_FACTOR_TERM_NAMES = ("cumulative", "decayed", "known")


def name_blend_terms(blend: v1.Blend) -> list[tuple[str, int]]:
    """Return the name and the factor, or -1, of each numbered term."""
    positions = [divmod(number - 3, 3) for number in blend.terms.tolist()]
    return [((_TREND_NAMES if f < 0 else _FACTOR_TERM_NAMES)[index], f) for f, index in positions]


def upgrade_events(reading: v2.Reading) -> v2.Events:
    """In format 1, a further event of an order added its lines, unless `restates` was true."""
    events = reading.events
    is_additive = reading.version == 1 and events.order and events.lines and not events.restates
    return replace(events, restates=False) if is_additive else events


def upgrade_shard(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the format 2 fields of a format 1 shard with decoded arrays. Its ledger is empty."""
    shard = convert_to_wire(fields, v1.Shard)
    clock, pending_times = shard.clock, shard.held.times
    return (
        fields
        | {
            "tallies": fields["tallies"] | {"edits": 0, "unmatched_refunds": 0, "capped_lines": 0},
            "streak": fields["streak"] | {"skipped_events": 0, "skipped_lines": 0},
            "clock": fields["clock"]
            | {
                "first": [clock.earliest] if math.isfinite(clock.earliest) else [],
                "floor": -math.inf,
                "purchase_count": len(clock.recent),
                "max_seen": float(np.fmax.reduce(pending_times, None, initial=clock.latest)),
                "last_seen": clock.recent[-1] if clock.recent else math.nan,
            },
            "held": fields["held"]
            | {
                "times": -1.0 - np.arange(pending_times.size),
                "order_keys": np.zeros(pending_times.size, int),
            },
            "sample": fields["sample"] | {"order_keys": np.zeros(shard.sample.times.size, int)},
            "jump": {"times": pending_times, "flags": shard.held.flags & 1, "order_count": 0},
            "last_row": np.append(shard.last_row, 0),
        }
        | dict.fromkeys(["ledger", "row_orders", "uniform_sample", "order_counts"])
    )
