"""Order keys, record keys and record timestamps on a real broker."""

import time

from tests.lifecycles import CUSTOM_SETTINGS, START_TIME


def test_check_reports_orders_that_are_spread_over_partitions(cli, broker):
    events = [
        {"kind": kind, "order": order, "time": START_TIME, "items": [{"category": "toys"}]}
        for order in range(10)
        for kind in ("purchase", "refund")
    ]
    spread, keyed = broker.create_topic(2), broker.create_topic(2)
    spread.send(events)
    keyed.send(events[:10], partition=0)
    keyed.send(events[10:], partition=1)
    cli.configure(model={"target": "category"}, events=CUSTOM_SETTINGS, kafka=keyed.settings)
    assert cli.run_json("check")["ok"]
    result = cli.configure(kafka=spread.settings).run("check")
    assert result.code == 1
    assert "10 of 10 sampled orders have events in several partitions" in result.out + result.err


def test_the_record_key_identifies_a_debezium_row_without_an_id_column(cli, topic):
    cli.configure(events={"preset": "debezium"}, kafka=topic.settings)
    row = {"age": "old", "category": "toys"}
    for key, operation, before, after in (
        (1, "c", None, row),
        (2, "c", None, row),
        (1, "r", None, row),
        (2, "u", row, row | {"category": "books"}),
        (2, "u", row, row | {"category": "books"}),
        (3, "c", None, row),
        (3, "d", {"sku": 3}, None),
    ):
        event = {"op": operation, "before": before, "after": after, "ts_ms": START_TIME * 1_000}
        topic.send([event], key=f'{{"sku": {key}}}')
    cli.consume()
    assert cli.get_counts("age") == {("old", "toys"): 1, ("old", "books"): 1}


def test_an_undo_by_time_is_not_extended_by_a_future_record_timestamp(cli, topic):
    start = int(time.time()) - 3_000
    events = [{"category": "toys", "second": second} for second in range(3_000)]
    events[10]["second"] = 6_000
    topic.send(events, time=lambda event: start + event["second"])
    cli.configure(kafka=topic.settings).consume()
    cli.run_successfully("undo", "--from", start + 2_900, "--apply")
    assert cli.get_counts() == {("toys",): 2_899}
