"""`init` on a topic with headers, and on a topic together with an export of its history."""

import random
import tomllib
from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest

rng = random.Random(0)
ORDERS = [
    {
        "time": datetime(2026, 3, 1, tzinfo=UTC) + timedelta(hours=5 * index + 1),
        "customer": f"c{rng.randrange(30)}",
        "country": rng.choice(["FR", "DE"]),
        "categories": rng.choices(["toys", "books", "food"], k=rng.choice([1, 2])),
    }
    for index in range(300)
]


def write_export(cli, orders, time_format, rename=str):
    rows = [
        f"N{index},{order['time']:{time_format}},{order['customer']},{order['country']},shop"
        f"{index % 2},{rename(category)}\n"
        for index, order in enumerate(orders)
        for category in order["categories"]
    ]
    header = "Order number,Order date,Client no,Land,Store,Product type\n"
    return cli.write_file("history.csv", header + "".join(rows))


def send_orders(topic, orders):
    topic.send(
        {
            "created_at": order["time"].isoformat(),
            "user": {"id": order["customer"], "country": order["country"]},
            "device": ["phone", "desktop"][index % 2],
            "items": [{"category": category} for category in order["categories"]],
        }
        for index, order in enumerate(orders)
    )


def get_topic_options(topic):
    return "--topic", topic.name, "--bootstrap-servers", topic.broker.servers


@pytest.mark.parametrize(
    ("time_format", "file_end", "log_start"),
    [("%F %T", 200, 150), ("%F %T", 200, 200), ("%F", 202, 150), ("%F", 197, 197)],
)
def test_an_export_and_a_topic_count_each_order_once(cli, topic, time_format, file_end, log_start):
    name = write_export(cli, ORDERS[:file_end], time_format)
    send_orders(topic, ORDERS[log_start:])
    text = cli.run_json("init", name, *get_topic_options(topic))["text"]
    config = tomllib.loads(text)
    assert config["model"]["traits"] == ["user_id", "country"]
    paths = {"category": "Product type", "user_id": "Client no", "country": "Land"}
    assert config["history"]["paths"] == paths
    assert "only in the topic: device" in text
    assert "only in the file: Store" in text
    cli.run_successfully("learn", name)
    assert cli.consume()["refused"] == 0
    expected = Counter((o["country"], category) for o in ORDERS for category in o["categories"])
    assert cli.get_counts("country") == expected


def test_a_late_update_moves_no_cutover_and_both_sources_share_a_catalogue_key(cli, topic):
    def create_order(key, day, updated_day):
        times = {
            "created_at": f"2026-03-{day:02}T10:00Z",
            "updated_at": f"2026-03-{updated_day}T10:00Z",
        }
        return {
            "id": key,
            "cancel_reason": None,
            "line_items": [{"product_id": 70 + key % 2, "name": f"p{key % 2}"}],
        } | times

    rows = "".join(f"#{key},{key},paid,2026-03-0{key} 10:00,p{key % 2}\n" for key in range(1, 6))
    name = cli.write_file("a.csv", f"Name,Id,Financial Status,Created at,Lineitem name\n{rows}")
    lookup = cli.write_file("products.csv", "product_id,name,category\n70,p0,toys\n71,p1,books\n")
    topic.send([create_order(1, 1, 20), create_order(6, 21, 21), create_order(7, 22, 22)])
    cli.run_successfully("init", name, "--lookup", lookup, *get_topic_options(topic))
    cli.run_successfully("learn", name)
    cli.consume()
    assert cli.get_counts() == {("toys",): 3, ("books",): 4}


def test_an_export_with_other_categories_than_the_topic_is_questioned(cli, topic):
    name = write_export(cli, ORDERS[:200], "%F %T", str.upper)
    send_orders(topic, ORDERS[200:])
    assert "--history-target" in cli.run_expecting_error("init", name, *get_topic_options(topic))


def test_cloudevents_in_binary_mode_are_recognized(cli, topic):
    names = ["order.placed", "order.placed", "cart.viewed"] * 10
    headers = [
        [("ce_type", f"com.shop.{name}"), ("ce_id", str(index % 27)), ("ce_source", "/web")]
        for index, name in enumerate(names)
    ]
    topic.send([{"items": [{"category": "toys"}]}] * len(names), headers=headers)
    events = tomllib.loads(cli.run_json("init", *get_topic_options(topic))["text"])["events"]
    assert (events["preset"], events["types"]) == ("cloudevents", {"com.shop.order.placed": 1})
    cli.consume()
    assert cli.get_counts() == {("toys",): 18}  # the last two purchases repeat an id
