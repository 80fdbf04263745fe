"""Random order lifecycles in each preset's events, and each order's latest state."""

from collections import Counter
from datetime import UTC, datetime
from typing import NamedTuple

START_TIME = 1_750_000_000
CUSTOM_SETTINGS = {
    "order": "order",
    "lines": "items",
    "product": "product_id",
    "type": "kind",
    "types": {"purchase": 1, "refund": -1},
    "time": "time",
}
# By preset: the further [events] settings, and the actions that its events can express.
PRESETS = {
    "shopify": ({}, ["edit", "cancel", "resend"]),
    "debezium": ({}, ["edit", "cancel", "resend"]),
    "segment": ({}, ["edit", "refund", "refund_all", "resend"]),
    "ga4": ({}, ["edit", "refund", "refund_all", "resend"]),
    "connect": (CUSTOM_SETTINGS, ["edit", "refund", "refund_all", "resend"]),
    "cloudevents": (CUSTOM_SETTINGS, ["edit", "refund", "refund_all", "resend"]),
}


class Action(NamedTuple):
    """A resend is a new event with the current state. A redelivery repeats an earlier event."""

    name: str
    order_id: int
    time: float
    traits: dict
    products: list  # pairs of a product and its category at this time, or None
    event: dict


def format_time(timestamp):
    return datetime.fromtimestamp(timestamp, UTC).isoformat()


def format_event(
    preset, name, order_id, time, created_at, traits, products, previous, has_catalogue
):
    """Return the event for an action. `previous` has the traits and products before it."""

    def format_lines(pairs, category_field="category"):
        return [
            {"product_id": product, "item_id": product}
            | ({} if has_catalogue else {category_field: category})
            for product, category in pairs
        ]

    is_refund, event_id = name.startswith("refund"), f"{order_id}-{time}"
    if preset == "shopify":
        return traits | {
            "id": order_id,
            "created_at": format_time(created_at),
            "updated_at": format_time(time),
            "cancelled_at": format_time(time) if name == "cancel" else None,
            "cancel_reason": "customer" if name == "cancel" else None,
            "line_items": format_lines(products),
        }
    if preset == "debezium":
        before, after = (
            state[1] and {"id": order_id} | state[0] | format_lines(state[1])[0]
            for state in (previous, (traits, products))
        )
        return {
            "op": {"place": "c", "edit": "u", "cancel": "d", "resend": "r"}[name],
            "before": before if name in ("edit", "cancel") else None,
            "after": None if name == "cancel" else after,
            "source": {"ts_ms": time * 1_000},
        }
    traits = {} if is_refund else traits
    if preset == "segment":
        return {
            "event": "Order Refunded" if is_refund else "Order Completed",
            "messageId": event_id,
            "timestamp": format_time(time),
            "context": {"traits": traits},
            "properties": {"order_id": order_id, "products": format_lines(products)},
        }
    if preset == "ga4":
        return traits | {
            "event_name": "refund" if is_refund else "purchase",
            "event_timestamp": time * 10**6,
            "ecommerce": {"transaction_id": f"T{order_id}"},
            "items": format_lines(products, "item_category"),
        }
    data = {"kind": "refund" if is_refund else "purchase", "order": order_id, "time": time}
    data |= traits | {"items": format_lines(products)}
    if preset == "connect":
        return {"schema": {}, "payload": data}
    return {"source": "shop", "id": event_id, "data": data}


class OrderState:
    def __init__(self):
        self.traits, self.time, self.lines = {}, None, []
        self.refunded_products, self.is_void = [], False

    def list_remaining_lines(self):
        lines = [] if self.is_void else list(self.lines)
        for product in self.refunded_products:
            if matches := [line for line in lines if line[0] == product]:
                lines.remove(matches[0])
        return lines


def fold_actions(actions):
    """Return the latest state of each order, by id."""
    orders = {}
    for name, order_id, time, traits, products, event in actions:
        order = orders.setdefault(order_id, OrderState())
        if name in ("place", "edit", "resend"):
            known = dict(order.lines)
            lines = [(product, category or known.get(product)) for product, category in products]
            lines = [line for line in lines if line[1]]
            if [line[0] for line in lines] != [line[0] for line in order.lines]:
                order.lines = lines
            if order.time is None and (lines or event.get("op") == "u"):
                created_at = event.get("created_at")
                order.time = datetime.fromisoformat(created_at).timestamp() if created_at else time
            order.traits = traits
        elif name == "refund":
            order.refunded_products += [product for product, _ in products]
        elif name in ("cancel", "refund_all"):
            order.is_void = True
    return orders


def count_order_lines(orders, *traits, half_life=None):
    """Sum the weights of the remaining lines by `traits` and category."""
    counts = Counter()
    for order in orders:
        values = [order.traits.get(trait) for trait in traits]
        for _, category in order.list_remaining_lines() if None not in values else ():
            counts[*values, category] += (
                2 ** ((order.time - START_TIME) / half_life) if half_life else 1
            )
    return dict(counts)


class OrderGenerator:
    """`catalogue` maps each product to its category. A caller may change it between actions."""

    def __init__(self, preset, rng, create_traits, has_catalogue=False, first_id=0):
        self.preset, self._rng, self._create_traits = preset, rng, create_traits
        self.catalogue = {f"p{index}": f"category {index % 5}" for index in range(8)}
        self._has_catalogue, self._products = has_catalogue, list(self.catalogue)
        self._next_id, self.time = first_id, START_TIME
        self._open_orders = {}  # by id: the creation time, the traits, and the products
        self.redeliverable = []

    def create_action(self, seconds=600):
        rng, self.time = self._rng, self.time + seconds
        name = rng.choice(["place", "place", "place", "redeliver", *PRESETS[self.preset][1]])
        if name == "redeliver" and self.redeliverable:
            action = rng.choice(self.redeliverable[-50:])
            return action._replace(name=name)
        if name in ("place", "redeliver") or not self._open_orders:
            name, order_id, self._next_id = "place", self._next_id, self._next_id + 1
            self._open_orders[order_id] = self.time, self._create_traits(), []
            if len(self._open_orders) > 30:
                del self._open_orders[next(iter(self._open_orders))]
        else:
            order_id = rng.choice(list(self._open_orders))
        created_at, traits, products = self._open_orders[order_id]
        previous = traits, self._add_categories(products)
        if name in ("place", "edit"):
            line_count = 1 if self.preset == "debezium" else rng.randint(1, 4)
            products = rng.choices(self._products, k=line_count)
            traits = self._create_traits() | {"customer": traits.get("customer")}
            self._open_orders[order_id] = created_at, traits, products
        elif name.startswith("refund"):
            products = rng.sample(products, rng.randint(1, len(products)) * (name == "refund"))
        elif name == "cancel":
            del self._open_orders[order_id]
        pairs, time = self._add_categories(products), self.time
        event = format_event(
            self.preset,
            name,
            order_id,
            time,
            created_at,
            traits,
            pairs,
            previous,
            self._has_catalogue,
        )
        self.redeliverable.append(action := Action(name, order_id, time, traits, pairs, event))
        return action

    def _add_categories(self, products):
        return [(product, self.catalogue.get(product)) for product in products]
