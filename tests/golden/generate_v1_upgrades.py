"""Writes tests/golden/v1_upgrades: small format 1 stores whose settings now mean something else.

Run it as generate_v1.py describes, with release commit 21466b2. test_upgrades.py continues them.
"""

import shutil
from pathlib import Path

from generate_v1 import Case, check_release, format_json_lines

OUTPUT_DIRECTORY = Path(__file__).resolve().parent / "v1_upgrades"
CONSUME = ["consume", "--until-end"]


def create_items(category):
    return [{"category": category}]


def create_shopify_order(order_id, customer, created_at, updated_at):
    times = {"created_at": f"2024-03-01T{created_at}Z", "updated_at": f"2024-03-01T{updated_at}Z"}
    return times | {"id": order_id, "customer": customer, "line_items": create_items("toys")}


# By name: the [events] settings, the events, and the commands.
CASES = {
    "order_parts": (
        'order = "order"\nlines = "items"',
        [
            {"order": order, "customer": customer, "items": create_items(category)}
            for order, customer, category in (
                (0, "bot", "gifts"),
                (1, "ann", "toys"),
                (1, "ann", "books"),
            )
        ],
        [CONSUME],
    ),
    "shopify_undo": (
        'preset = "shopify"',
        [
            create_shopify_order(1, "ann", "09:00", "09:00"),
            create_shopify_order(2, "bot", "14:59", "15:01"),
        ],
        [CONSUME, ["undo", "--from", "2024-03-01 14:00", "--until", "2024-03-01 15:00", "--apply"]],
    ),
    "preset_override": (
        'preset = "segment"\nlines = "items"\ntype = "name"',
        [
            {"name": "Order Completed", "order_id": customer, "customer": customer}
            | {"items": create_items("toys")}
            for customer in ("ann", "bot")
        ],
        [CONSUME, ["undo", "customer=bot", "--apply"]],
    ),
    "undated_file": (
        'order = "order"',
        [{"order": order, "customer": "ann", "category": "toys"} for order in range(40)],
        [["learn", "events.jsonl"]],
    ),
}

if __name__ == "__main__":
    check_release()
    shutil.rmtree(OUTPUT_DIRECTORY, ignore_errors=True)
    for name, (settings, events, commands) in CASES.items():
        (directory := OUTPUT_DIRECTORY / name).mkdir(parents=True)
        log = '[file]\npath = "events.jsonl"\n' if CONSUME in commands else ""
        model = '[model]\ntarget = "category"\ntraits = ["customer"]\n'
        case = Case(directory, {})
        case.write_file("streamnb.toml", f"{model}{log}[events]\n{settings}\n")
        case.write_file("events.jsonl", format_json_lines(events))
        for command in commands:
            case.run_command(*command)
