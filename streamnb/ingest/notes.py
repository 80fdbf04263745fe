"""Describes the lines that were not learned as they were written."""

from collections.abc import Iterable, Iterator
from itertools import islice

from streamnb.parsing.extraction_plan import ExtractionPlan
from streamnb.state.progress import Tallies

MAX_NAMED_PRODUCTS = 5


def describe_line_problems(
    plan: ExtractionPlan, tallies: Tallies, unknown_products: Iterable[str]
) -> Iterator[str]:
    if names := list(islice(dict.fromkeys(unknown_products), MAX_NAMED_PRODUCTS)):
        examples = ", ".join(f"{name!r:.80}" for name in names)
        yield (
            f"Skipped {tallies.skipped_lines:,} lines. The catalogue has no category for some"
            f" values of {plan.product_name}, such as {examples}. Add them to its [[lookups]] file."
        )
    if tallies.capped_lines:
        events = plan.events
        yield (
            f"In {tallies.capped_lines:,} lines, {events.weight} exceeds max_weight, and counts as"
            f" {events.max_weight:g}. If such values are right, raise max_weight in [events]."
        )
