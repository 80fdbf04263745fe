"""An independent join of logged decisions and final orders, in plain Python."""

from collections import Counter, defaultdict
from typing import NamedTuple

import pytest


class Order(NamedTuple):
    time: float
    categories: list
    revenue: float
    visitor: str | None = None
    customer: str | None = None


def join_arms(decisions, orders):
    """Return the totals of each arm."""
    first, totals, conversions = {}, defaultdict(Counter), set()
    decisions = sorted(decisions, key=lambda decision: decision["time"])
    for decision in decisions:
        first.setdefault(decision["visitor"], decision)
        totals[decision["arm"]]["decisions"] += 1
    for order in orders:
        earlier = [decision for decision in decisions if decision["time"] <= order.time]
        known = {decision["visitor"] for decision in earlier}
        linked = [d["visitor"] for d in earlier if d["customer"] == order.customer is not None]
        candidates = [order.visitor, *linked[-1:], order.customer]
        if visitor := next((name for name in candidates if name in known), None):
            totals[first[visitor]["arm"]].update(orders=1, revenue=order.revenue)
            if any(d["visitor"] == visitor and d["category"] in order.categories for d in earlier):
                conversions.add(visitor)
    for visitor, decision in first.items():
        totals[decision["arm"]].update(visitors=1, conversions=int(visitor in conversions))
    return totals


def assert_report_equals_join(report, decisions, orders):
    expected = join_arms(decisions, orders)
    assert report["arms"].keys() == expected.keys()
    for name, arm in report["arms"].items():
        totals = expected[name]
        assert totals["orders"] > 0
        for field in ("visitors", "decisions", "orders", "revenue"):
            assert arm[field] == pytest.approx(totals[field]), (name, field)
        assert (arm["shown_bought"] or 0) == pytest.approx(
            totals["conversions"] / totals["visitors"]
        )
        assert arm["revenue_per_visitor"] == pytest.approx(totals["revenue"] / totals["visitors"])
