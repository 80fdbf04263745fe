"""Finds the fields that tell purchases from cancellations, returns and page views."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from streamnb.errors import ConfigError
from streamnb.normalization.values import UNKNOWN, normalize_value
from streamnb.settings import ANY_VALUE
from streamnb_kafka.autoconfig.dependencies import RowPairs, list_first_rows
from streamnb_kafka.autoconfig.profile import (
    MAX_ENUMERATED_VALUES,
    FieldProfile,
    Fields,
    require_field,
)
from streamnb_kafka.autoconfig.times import has_times
from streamnb_kafka.autoconfig.vocabulary import find_value_concepts

_STAGES = {"placed", "completed", "paid"}
_TYPE_CONCEPTS = "type event message name id order line unknown"
_STATUS_CONCEPTS = f"{_TYPE_CONCEPTS} status state return payment shipping product"


class TypeRule(NamedTuple):
    """The weights of the values of `field`.

    If `is_status`, a negative weight marks the purchase itself, and not a later refund of it.
    """

    field: FieldProfile
    weights: dict[str, int]
    is_status: bool = False

    def get_weight(self, value: str) -> int:
        default = self.weights.get(ANY_VALUE, 0)
        return self.weights.get(value, default if value else int(ANY_VALUE in self.weights))


def find_type_rules(fields: Fields, negative_rows: set[int]) -> list[TypeRule]:
    """Return the rules, with that for `[events] type` first.

    `negative_rows` have a negative quantity or amount. Raises ConfigError for an event type whose
    values do not say which are purchases.
    """
    enumerations = [field for field in fields if field.distinct_count <= MAX_ENUMERATED_VALUES]
    rules = [
        rule
        for field in enumerations
        if (
            rule := _read_returned_quantity(field, fields)
            or _read_flag(field)
            or _read_event_type(field)
            or _read_status(field)
        )
    ]
    for index, rule in enumerate(rules):
        rows = [row for row, value in enumerate(rule.field.values) if rule.get_weight(value) < 0]
        if rule.is_status and 2 * len(negative_rows.intersection(rows)) > len(rows):
            rules[index] = rule._replace(is_status=False)  # these rows are the refunds
    rules.sort(key=lambda r: (r.is_status, r.field.has_any("payment shipping return product")))
    return rules or [
        TypeRule(field, {UNKNOWN: 1, ANY_VALUE: -1}, is_status=True)
        for field in fields
        if field.has_any("return") and field.coverage < 0.5
        if field.has_any("reason") or has_times(field)
    ]


def parse_purchase_options(options: Sequence[str], fields: Fields) -> TypeRule:
    """Return the rule for the FIELD=VALUE of each --purchase."""
    pairs = [option.rpartition("=")[::2] for option in options]
    if len({name for name, _ in pairs}) > 1 or not pairs[0][0]:
        raise ConfigError("Each --purchase must be FIELD=VALUE, with the same FIELD.")
    field = require_field(pairs[0][0], fields, "--purchase")
    values = [normalize_value(value) for _, value in pairs]
    if {value.casefold() for value in values}.isdisjoint(map(str.casefold, field.counts)):
        raise ConfigError(f"No sampled event has a value of --purchase ({field.describe()}).")
    return TypeRule(field, dict.fromkeys(values, 1))


def _is_reversal(value: str) -> bool:
    """Only the start of a sentence counts: "Received, and can be returned until May" is none."""
    words = value.split()
    concepts = find_value_concepts(value if len(words) <= 5 else " ".join(words[:3]))
    return bool(concepts & {"cancelled", "refund"}) and "negation" not in concepts


def _read_returned_quantity(field: FieldProfile, fields: Fields) -> TypeRule | None:
    """Read a field such as "Returned quantity", if most returns are of their whole line."""
    if not (field.has_any("return") and field.has_any("quantity") and field.numbers):
        return None
    rows = [row for row, value in enumerate(field.values) if field.numbers.get(value, 0) > 0]
    for quantity in fields if rows else ():
        is_quantity = quantity.has_any("quantity") and not quantity.has_any("return")
        whole_count = sum(quantity.values[row] == field.values[row] for row in rows)
        if is_quantity and 2 * whole_count > len(rows):
            returns = dict.fromkeys((field.values[row] for row in rows), -1)
            return TypeRule(field, {ANY_VALUE: 1} | returns, is_status=True)
    return None


def _read_flag(field: FieldProfile) -> TypeRule | None:
    """Read a field such as "Returned" or "is_purchase", whose values are yes and no."""
    true_values = [value for value in field.counts if find_value_concepts(value) == {"true"}]
    if not true_values or field.compute_value_share("true false") < 1:
        return None
    if field.has_any("return") and field.has_only("return order product status line"):
        return TypeRule(field, {ANY_VALUE: 1} | dict.fromkeys(true_values, -1), is_status=True)
    is_purchase_flag = find_value_concepts(field.path[-1]) - {"unknown"} == {"purchase"}
    if is_purchase_flag and field.has_only("order") and field.distinct_count == 2:
        return TypeRule(field, dict.fromkeys(true_values, 1))
    return None


def _read_event_type(field: FieldProfile) -> TypeRule | None:
    """Read a field whose values are kinds of events, such as "view", "purchase" and "refund"."""
    if not (field.has_any("type event") and field.has_only(_TYPE_CONCEPTS)):
        return None
    reversals = dict.fromkeys(filter(_is_reversal, field.counts), -1)
    purchases_by_stage: dict[frozenset[str], list[str]] = defaultdict(list)
    other_events = []
    for value in field.counts:
        if value in reversals:
            continue
        concepts = find_value_concepts(value)
        if concepts & {"browse", "later_stage"}:
            other_events.append(value)
        elif "purchase" in concepts:
            purchases_by_stage[concepts & _STAGES].append(value)
    # An "Order type" has kinds of purchases, such as "Online order" and "Delivered".
    is_event_type = field.has_any("event") or (other_events and field.has_only("type name id"))
    if purchases_by_stage and is_event_type:
        purchases = max(purchases_by_stage.values(), key=lambda v: _rank_stage(field, v))
        return TypeRule(field, dict.fromkeys(purchases, 1) | reversals)
    is_coded = field.numbers and field.has_any("type") and field.distinct_count > 1
    if field.has_any("event") and (other_events or is_coded):
        raise ConfigError(
            f"The event type does not say which events are purchases ({field.describe()}). Pass"
            f" --purchase '{field.selector}=VALUE' for each value that is one."
        )
    if reversals and len(reversals) < field.distinct_count:
        # A cancelled row has no earlier row of its purchase, unlike a return.
        has_refunds = any("refund" in find_value_concepts(value) for value in reversals)
        is_status = bool(other_events) or not has_refunds
        return TypeRule(field, {ANY_VALUE: 1} | reversals, is_status)
    return None


def _rank_stage(field: FieldProfile, values: list[str]) -> tuple[bool, int]:
    """A bare "checkout" precedes a purchase, so it counts only if nothing else does."""
    is_checkout = all(value.casefold() == "checkout" for value in values)
    return not is_checkout, sum(field.counts[value] for value in values)


def _read_status(field: FieldProfile) -> TypeRule | None:
    reversals = dict.fromkeys(filter(_is_reversal, field.counts), -1)
    if not reversals or not field.has_only(_STATUS_CONCEPTS):
        return None
    if len(reversals) == field.distinct_count and field.coverage == 1:
        return None
    # A "Return policy" or a "Product status" is not that of a purchase, unless its values say so.
    is_named = field.has_any("status state return") and not field.has_any("unknown")
    if is_named and field.has_any("product"):
        is_named = field.compute_value_share("refund") > 0
    if is_named or field.compute_value_share("completed paid later_stage") > 0.5:
        return TypeRule(field, {ANY_VALUE: 1} | reversals, is_status=True)
    return None


def build_type_settings(
    rules: list[TypeRule], order_keys: Sequence[Hashable], has_lines: bool
) -> dict[str, Any]:
    """Return the [events] settings for `rules`. `order_keys` is empty without an order key."""
    if not rules:
        return {}
    (field, weights, is_status), *other_rules = rules
    settings: dict[str, Any] = {"type": field.selector}
    if has_lines and order_keys and ANY_VALUE not in weights:  # an edit replaces its order
        edits = [v for v in field.counts if {"edited", "purchase"} <= find_value_concepts(v)]
        weights = weights | dict.fromkeys(edits, 1)
    is_flat = order_keys and not has_lines
    first_rows = list_first_rows(order_keys) if is_flat else range(len(field.values))
    if ANY_VALUE in weights and not all(field.values[row] for row in first_rows):
        weights = weights | {UNKNOWN: 1}
    is_order_status = has_lines or _is_order_status(rules[0], order_keys, UNKNOWN in weights)
    if is_status and order_keys and is_order_status:
        settings["restates"] = True
    elif is_status:
        weights = {value: max(weight, 0) for value, weight in weights.items()}
    exclusions = {
        rule.field.selector: [value for value, weight in rule.weights.items() if weight < 0]
        for rule in other_rules
        if rule.is_status
    }
    return settings | {"types": weights, "exclude": exclusions}


def _is_order_status(rule: TypeRule, order_keys: Sequence[Hashable], reads_blanks: bool) -> bool:
    weights = [rule.get_weight(value) * bool(value or reads_blanks) for value in rule.field.values]
    return not RowPairs(order_keys).compute_conflict_share(weights)
