"""Recognizes a vendor's events, and extracts the orders that its preset reads."""

from collections.abc import Iterable, Iterator
from typing import Any

from streamnb.errors import InvalidEventError
from streamnb.normalization.values import normalize_value
from streamnb.parsing.plain_events import expand_event
from streamnb.parsing.selectors import (
    HEADERS_KEY,
    Path,
    SelectorResolver,
    get_field_value,
    parse_selector,
)
from streamnb.settings import EventSettings
from streamnb_kafka.autoconfig.profile import Event

CLOUDEVENTS_TYPE_HEADER = "ce_type"
CLOUDEVENTS_TYPE_SELECTOR = f"{HEADERS_KEY}.{CLOUDEVENTS_TYPE_HEADER} | type"


def detect_preset(events: list[Event]) -> str | None:
    keys = _collect_keys(events)
    body_keys = keys | _collect_keys(event.get("payload") for event in events)
    batch_keys, ga4_keys = (
        _collect_keys(item for e in events if isinstance(e.get(name), list) for item in e[name])
        for name in ("batch", "events")
    )
    matches = {
        "cloudevents": bool({"specversion", HEADERS_KEY} & keys),
        "debezium": {"op", "after"} <= body_keys,
        "debezium_flattened": "__deleted" in body_keys,
        "connect": {"schema", "payload"} <= keys,
        "segment": {"messageId", "event"} <= keys or {"event", "properties"} <= batch_keys,
        "ga4": {"name", "params"} <= ga4_keys
        or {"event", "ecommerce"} <= keys
        or ("event_name" in keys and bool({"items", "ecommerce", "params"} & keys)),
        "shopify": {"line_items", "created_at", "id"} <= keys
        and bool({"cancel_reason", "cancelled_at", "admin_graphql_api_id"} & keys),
        "shopify_export": {"Name", "Created at", "Financial Status", "Lineitem name"} <= keys,
    }
    return next((name for name, is_match in matches.items() if is_match), None)


def _collect_keys(values: Iterable[Any]) -> set[str]:
    return {key for value in values if isinstance(value, dict) for key in value}


def extract_orders(records: list[Event], settings: EventSettings) -> list[Event]:
    """Return each purchase without its envelope, and with the fields of its roots at top level."""
    if settings == EventSettings():
        return records
    selector = SelectorResolver(settings).resolve_event_field(settings.type or "")
    orders = []
    for event in (event for record in records for event in expand_event(record, settings)):
        weight = _get_weight(get_field_value(event, selector), settings) if settings.type else 1
        if isinstance(payload := event.get(settings.envelope or ""), dict):
            event = payload
        if isinstance(weight, dict):  # a weight for each root
            orders += [_merge_roots({}, event, [root]) for root in weight if weight[root] > 0]
        elif "specversion" in event:  # only the type of a CloudEvent's attributes is of interest
            header = {HEADERS_KEY: {CLOUDEVENTS_TYPE_HEADER: event.get("type")}}
            orders.append(_merge_roots(header, event, settings.roots))
        elif weight > 0 or settings.has_partial_orders:  # a further line may have no type
            orders.append(_merge_roots(event, event, settings.roots))
    return orders


def _get_weight(value: Any, settings: EventSettings) -> float | dict[str, float]:
    try:
        name = settings.find_type(normalize_value(value))
    except InvalidEventError:
        return 0
    return 0 if name is None else settings.types[name]


def _iter_roots(event: Event, roots: Iterable[str]) -> Iterator[tuple[Path, Event]]:
    for selector in map(parse_selector, roots):
        if isinstance(fields := get_field_value(event, selector), dict):
            yield selector[0], fields


def _merge_roots(order: Event, event: Event, roots: Iterable[str]) -> Event:
    for path, fields in reversed(list(_iter_roots(event, roots))):
        order = _remove_path(order, path) | fields
    return order


def _remove_path(event: Event, path: Path) -> Event:
    result = dict(event)
    if isinstance(child := result.pop(path[0], None), dict) and path[1:]:
        result[path[0]] = _remove_path(child, path[1:])
    return result


def list_customer_keys(records: list[Event], settings: EventSettings) -> set[str]:
    """Return the keys of the roots in which a vendor describes the customer."""
    roots = [root for root in settings.roots if root in ("context.traits", "user_properties")]
    events = (event for record in records[:1_000] for event in expand_event(record, settings))
    return _collect_keys(fields for event in events for _, fields in _iter_roots(event, roots))
