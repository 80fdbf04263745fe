"""The event streams. Every event also has fields that no contender reads."""

from functools import cache
from itertools import cycle, groupby, islice
from operator import itemgetter
from typing import NamedTuple

from msgspec.json import encode

from streamnb_kafka import synthetic_shoppers
from tests.complete_journey import TRAIT_SETS, load_lines

WIDE_TRAITS = TRAIT_SETS["C"]
ITEM_FIELDS = ("category", "product_id", "quantity", "sales_value")


def create_model_settings(traits):
    return {"target": "category", "traits": traits}


class Stream(NamedTuple):
    traits: list
    events: list
    key_field: str
    has_baskets: bool = False

    def create_project(self, harness, topic=None, **tables):
        if self.has_baskets:
            tables["events"] = {"lines": "items"}
        return harness.create_project(create_model_settings(self.traits), topic, **tables)

    def estimate_event_count(self, line_count):
        """Return the number of events that contain about `line_count` lines."""
        if not self.has_baskets:
            return line_count
        return line_count * len(self.events) // sum(len(event["items"]) for event in self.events)

    def iter_records(self, count):
        """Return `count` (key, value) pairs, repeating the events if necessary."""
        records = ((str(event[self.key_field]), encode(event)) for event in self.events)
        return islice(cycle(records), count)

    def get_text_rows(self, count):
        """Return the traits and category of the first `count` events as strings, without nulls."""
        names = [*self.traits, "category"]
        return [
            {name: str(event[name]) for name in names if event[name] is not None}
            for event in self.events[:count]
        ]


@cache
def load_narrow_stream():
    events = islice(synthetic_shoppers.generate_line_events(), 500_000)
    events = [event | {"price": 1.99 + index % 50} for index, event in enumerate(events)]
    return Stream(list(synthetic_shoppers.TRAITS), events, "basket_id")


@cache
def load_wide_stream():
    table = load_lines().select(*WIDE_TRAITS, "category", "basket_id", *ITEM_FIELDS[1:])
    return Stream(WIDE_TRAITS, table.to_dicts(), "household_id")


@cache
def load_basket_stream():
    events = []
    for basket_id, group in groupby(load_wide_stream().events, itemgetter("basket_id")):
        rows = list(group)
        traits = {trait: rows[0][trait] for trait in WIDE_TRAITS}
        items = [{name: row[name] for name in ITEM_FIELDS} for row in rows]
        events.append({"basket_id": basket_id, **traits, "items": items})
    return Stream(WIDE_TRAITS, events, "household_id", has_baskets=True)


LINE_STREAM_LOADERS = {"narrow": load_narrow_stream, "wide": load_wide_stream}
STREAM_LOADERS = LINE_STREAM_LOADERS | {"baskets": load_basket_stream}


def iter_line_streams(harness):
    """Yield the name and stream of the selected streams that have one line per event."""
    for name in filter(harness.is_selected, LINE_STREAM_LOADERS):
        yield name, LINE_STREAM_LOADERS[name]()
