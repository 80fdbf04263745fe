"""Chooses the field to predict: a product category, or else the product."""

import re
from enum import IntEnum

from streamnb.errors import ConfigError
from streamnb_kafka.autoconfig.dependencies import RowPairs
from streamnb_kafka.autoconfig.profile import FieldProfile, Fields

_MAX_LISTED_CANDIDATES = 15
_MIN_COVERAGE = 0.5
_MIN_PRICES, _MIN_PRICE_PAIRS = 5, 20
_MIN_LIST_VALUES = 3
_PRODUCT_CONCEPTS = "product id name order"
_GROUP_CONCEPTS = f"{_PRODUCT_CONCEPTS} category department type line segment sub"
_MAX_AMOUNT_SHARE = 0.05
_AMOUNT = re.compile(r"-?\d+[.,]\d\d?")
_COUNT_NAME = re.compile(r"(n|nb|no|num|number)[ _].*s", re.IGNORECASE)
_BRACKETED_LIST = re.compile(r"\[.*\]|\{.*\}", re.DOTALL)


class Evidence(IntEnum):
    """Why a field is a target, from the strongest reason to the weakest."""

    CATEGORY = 0
    PRODUCT_GROUP = 1  # "Product line" or "Department"
    POSSIBLE_GROUP = 2  # "Type" if the product determines it, or a name with an unlisted word
    PRODUCT = 3
    DESCRIPTION = 4
    POSSIBLE_PRODUCT = 5  # a name with an unlisted word


def is_product(field: FieldProfile) -> bool:
    """Return whether the name is that of a product's id or name."""
    if field.has_any("order") and field.has_any("id"):  # "order_item_id" numbers the lines
        return False
    qualifiers = " unknown" if field.has_any("id name") else ""
    is_named = field.has_any("product") and field.has_only(f"{_PRODUCT_CONCEPTS} line{qualifiers}")
    # A number under "Items" or "num_items" is a count.
    is_count = not field.has_any("id") or field.selector.casefold().endswith(("items", "products"))
    return is_named and not (field.numbers and is_count) and not _is_line_number(field)


def _is_line_number(field: FieldProfile) -> bool:
    """Return whether the values count from 0 or 1, and each is at most as common as the last."""
    values = sorted(field.numbers, key=field.numbers.__getitem__)
    if not values or field.numbers[values[0]] > 1:
        return False
    counts = [field.counts[value] for value in values]
    return counts[0] > counts[-1] and counts == sorted(counts, reverse=True)


def list_targets(fields: Fields, customer: FieldProfile | None, is_line: bool) -> Fields:
    """Return the fields with evidence of being the target, the best first.

    `is_line` tells that `fields` are those of a list of lines.
    """
    product_pairs = [RowPairs(field.values) for field in fields if is_product(field)]
    buyers = [
        field
        for field in fields
        if field is customer or (field.has_any("customer store") and not field.has_any("category"))
    ]

    def is_product_attribute(field: FieldProfile) -> bool:
        return any(pairs.determines(field.values) for pairs in product_pairs)

    def determines_price(field: FieldProfile) -> bool:
        pairs = RowPairs(field.values)
        prices = (other for other in fields if other.has_any("price") and other.numbers)
        return len(pairs.pairs) > _MIN_PRICE_PAIRS and any(
            price.distinct_count > _MIN_PRICES and pairs.compute_conflict_share(price.values) < 0.5
            for price in prices
            if max(price.counts.values()) < price.present_count / 2
        )

    def find_evidence(field: FieldProfile) -> Evidence | None:
        if is_product(field):
            return Evidence.POSSIBLE_PRODUCT if field.has_any("unknown") else Evidence.PRODUCT
        if field.concepts == {"name"}:
            is_description = is_line or field.path[-1].lower().startswith("desc")
            return Evidence.DESCRIPTION if is_description or determines_price(field) else None
        if not field.has_any("category department type"):
            return None
        if not field.has_only(f"{_GROUP_CONCEPTS} unknown"):
            return None
        is_named = field.has_any("product") or (is_line and field.has_only("category type id name"))
        if not (is_named or is_product_attribute(field)):
            if field.has_any("unknown order") or not field.has_any("category department"):
                return None
            if _describes_buyers(field, buyers if product_pairs else []):
                return None
        if field.has_any("unknown"):
            return Evidence.POSSIBLE_GROUP
        if field.has_any("category"):
            return Evidence.CATEGORY
        is_group = field.has_any("product department")
        return Evidence.PRODUCT_GROUP if is_group else Evidence.POSSIBLE_GROUP

    ranks = {
        field: (
            field.coverage < _MIN_COVERAGE or field.distinct_count == 1,
            evidence,
            field.lookup_index is None,
            -round(field.coverage, 1),
            field.has_any("unknown"),
            bool(field.numbers),
            field.has_any("id"),
            field.has_any("sub"),
        )
        for field in fields
        if (evidence := find_evidence(field)) is not None and _has_target_values(field)
    }
    return sorted(ranks, key=ranks.__getitem__)


def _describes_buyers(field: FieldProfile, buyers: Fields) -> bool:
    """Return whether it is a category of the customers or stores in `buyers`, or of payments."""
    if field.compute_value_share("not_product") > 0.8:
        return True
    return any(RowPairs(buyer.values).determines(field.values) for buyer in buyers)


def _has_target_values(field: FieldProfile) -> bool:
    is_flag = field.distinct_count == 2 and field.compute_value_share("true false") == 1
    # Amounts among other values come from rows whose cells have shifted.
    has_amounts = not field.numbers and field.compute_match_share(_AMOUNT) > _MAX_AMOUNT_SHARE
    is_count = field.numbers and _COUNT_NAME.fullmatch(field.selector)
    is_measurement = has_amounts or is_count or (field.has_fractions and not field.has_any("id"))
    if field.has_any("line") and _is_line_number(field):
        return False
    return not (field.is_unique or is_flag or is_measurement or _has_lists(field))


def _has_lists(field: FieldProfile) -> bool:
    """Return whether a value lists several products, as "tea, milk" and "milk, rice" do."""
    if field.compute_match_share(_BRACKETED_LIST) > 0.5:
        return True
    lists = [re.split(r"\s*[,;|]\s*", value) for value in field.counts]
    first_items = {items[0] for items in lists}
    repeating_count = sum(len(items) > 1 and items[-1] in first_items for items in lists)
    return repeating_count > max(_MIN_LIST_VALUES, len(lists) / 2)


def create_target_error(problem: str, option: str, fields: Fields) -> ConfigError:
    """Return an error that asks for `option`, and lists the fields that could answer it."""
    candidates = sorted(
        fields,
        key=lambda f: (f.is_unique or f.has_fractions, f.distinct_count == 1, bool(f.numbers)),
    )
    lines = [
        f"  {field.describe() if not field.has_email_addresses else repr(field.selector)}"
        for field in candidates[:_MAX_LISTED_CANDIDATES]
    ]
    if omitted_count := len(candidates) - len(lines):
        lines.append(f"  and {omitted_count:,} more")
    lines += [
        f"{field.selector!r} has lists of values. To predict them, export a row for each."
        for field in fields
        if field.has_any("product category") and _has_lists(field)
    ]
    return ConfigError("\n".join([f"{problem} Pass {option} with one of:", *lines]))
