"""Format 1 stores keep their meaning where a preset or a setting has since changed."""

import shutil
import tomllib
from pathlib import Path

import pytest

from streamnb.settings import parse_event_settings

CASES_DIRECTORY = Path(__file__).parent / "v1_upgrades"
RELEASED_PRESETS = tomllib.loads((Path(__file__).parent / "v1_presets.toml").read_text())


def copy_store(cli, name):
    shutil.copytree(CASES_DIRECTORY / name, cli.directory, dirs_exist_ok=True)


def test_a_replay_still_adds_the_parts_of_an_old_order(cli):
    copy_store(cli, "order_parts")
    cli.write_file("events.jsonl", [{"customer": "cy", "items": [{"category": "toys"}]}], "a")
    cli.consume()
    cli.run_successfully("undo", "customer=bot", "--apply")
    assert cli.get_counts() == {("toys",): 2, ("books",): 1}
    verification = cli.run_json("snapshots", "verify")
    assert verification["records_recomputed"] == 4
    assert not any("no longer available" in text for text in verification["not_checked"])


def test_an_old_undo_selects_the_same_orders_under_a_corrected_preset(cli):
    copy_store(cli, "shopify_undo")
    cli.run_successfully("rebuild", "--apply")
    assert cli.get_counts("customer") == {("ann", "toys"): 1}


def test_a_worker_continues_under_a_corrected_preset(cli):
    copy_store(cli, "shopify_undo")
    order = {"id": 3, "customer": "cy", "line_items": [{"category": "books"}]}
    cli.write_file("events.jsonl", [order, order | {"id": 4, "test": True}], "a")
    cli.consume()
    assert cli.get_counts() == {("toys",): 1, ("books",): 1}


@pytest.mark.parametrize("name", RELEASED_PRESETS)
def test_each_preset_is_an_upgrade_of_its_released_settings(name):
    released = parse_event_settings(RELEASED_PRESETS[name])
    assert parse_event_settings({"preset": name}).is_upgrade_of(released)
    assert not parse_event_settings({"preset": name, "weight": "x"}).is_upgrade_of(released)


def test_an_overridden_preset_gains_its_order_key_and_a_rebuild_matches_old_orders(cli):
    copy_store(cli, "preset_override")
    order = {"name": "Order Completed", "order_id": 3, "items": [{"category": "books"}]}
    refund = {"name": "Order Refunded", "order_id": "bot", "items": [{"category": "toys"}]}
    cli.write_file("events.jsonl", [order, order, refund], "a")
    cli.consume()
    assert cli.get_counts()["books",] == 1
    cli.run_successfully("rebuild", "--apply")
    assert cli.get_counts() == {("toys",): 1, ("books",): 1}


def test_a_file_that_repeats_an_old_undated_one_needs_a_rebuild(cli):
    copy_store(cli, "undated_file")
    lines = (cli.directory / "events.jsonl").read_text().splitlines()
    cli.write_file("later.jsonl", [*lines[15:], {"order": 40, "category": "toys"}])
    assert "To read the keys of events.jsonl" in cli.run_expecting_error("learn", "later.jsonl")
    cli.run_successfully("rebuild", "--apply")
    cli.run_successfully("learn", "later.jsonl")
    assert cli.get_counts() == {("toys",): 41}
