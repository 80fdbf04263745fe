"""Formats settings as a short, commented TOML file."""

import textwrap
from typing import Any

import tomlkit
from tomlkit.items import Table

from streamnb_kafka.config import Tables

_MAX_LISTED_FIELDS = 12
_OMITTED_DEFAULTS = {"format": "json", "encoding": "utf-8"}
_COMMENTS = {
    "target": "what is predicted",
    "traits": "what is known about a visitor before they buy",
    "factors": "traits that predict better jointly",
    "customer": "the trait that identifies a buyer",
    "bins": "the bin edges of numeric traits",
    "preset": "docs/events.md lists its settings",
    "lines": "the list of line items",
    "order": "events that share it are one order",
    "id": "a duplicate event counts once",
    "types": "-1 subtracts, and 0 or an unlisted type is ignored",
    "restates": "a cancelled order is removed",
    "exclude": "such events are ignored",
    "until": "files supply the orders before it, and the topic the rest",
    "quantity": "a negative value is a return",
    "key": "the field that is looked up",
}
_KAFKA_TEMPLATE = """
# To learn from a topic as well:
# [kafka]
# bootstrap_servers = "localhost:9092"
# topics = ["purchases"]
"""


def render_toml(tables: Tables, excluded_fields: dict[str, list[str]]) -> str:
    """Omit empty and default settings, and list `excluded_fields` by reason under [model]."""
    model = _build_table(tables["model"])
    for reason, fields in excluded_fields.items():
        listed = repr(", ".join(fields[:_MAX_LISTED_FIELDS]))[1:-1]  # escapes control characters
        suffix = ", ..." if len(fields) > _MAX_LISTED_FIELDS else ""
        comment = f"Omitted, {reason}: {listed}{suffix}"
        for line in textwrap.wrap(comment, 98, subsequent_indent="  "):
            model.add(tomlkit.comment(line))
    sections = [tomlkit.dumps({"model": model})]
    for name, settings in tables.items():
        if name == "lookups":
            sections += [tomlkit.dumps({name: [_build_table(lookup)]}) for lookup in settings]
        elif name != "model" and (table := _build_table(settings)):
            sections.append(tomlkit.dumps({name: table}))
    return "\n".join(sections) + ("" if "kafka" in tables else _KAFKA_TEMPLATE)


def _build_table(settings: dict[str, Any]) -> Table:
    table = tomlkit.table()
    for key, value in settings.items():
        if key != "traits" and value in (None, [], {}, _OMITTED_DEFAULTS.get(key)):
            continue
        if isinstance(value, dict):
            item = tomlkit.inline_table()
            item.update(value)
        else:
            item = tomlkit.item(value)
        if key in _COMMENTS:
            item.comment(_COMMENTS[key]).trivia.comment_ws = "  "
        table[key] = item
    return table
