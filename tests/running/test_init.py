import random
import tomllib

import pytest


def run_init(cli, *arguments):
    return tomllib.loads(cli.run_json("init", *arguments)["text"])


@pytest.mark.parametrize(
    ("field", "values", "net_line_count"),
    [
        ("type", ["order_placed", "order_placed", "order_refunded", "page_view"], 1),
        ("status", ["paid", "shipped", "cancelled"], 2),
        ("quantity", [3, 1, -1], 1),
    ],
)
def test_refunds_and_page_views_are_not_counted_as_purchases(cli, field, values, net_line_count):
    cli.write_file("a.jsonl", [{field: value, "category": "toys"} for value in values] * 10)
    assert run_init(cli, "a.jsonl")["model"]["traits"] == []
    assert cli.run_json("learn", "a.jsonl")["observations"] == 10 * net_line_count


def test_a_catalogue_is_joined_by_the_values_of_its_key(cli):
    rng, rows = random.Random(0), ["Auszug", "Beleg;Tag;Kanal;Nr"]
    for order in range(200):
        channel = rng.choice(["Laden", "Süd"])
        prefix = f"B{order};{1 + order // 8}.03.2026 09:{order % 60:02};{channel}"
        rows += [f"{prefix};{rng.randrange(60):05}" for _ in range(3)]
    cli.write_file("export.csv", "\n".join(rows).encode("cp1252"))
    cli.write_file(
        "waren.csv", "Nr,Gruppe\n" + "".join(f"{n:05},Größe {n % 4}\n" for n in range(60))
    )
    config = run_init(cli, "export.csv", "--lookup", "waren.csv", "--target", "Gruppe")
    assert config["model"]["traits"] == ["Kanal"]
    assert config["events"] == {
        "order": "Beleg",
        "time": "Tag",
        "day_first": True,
        "encoding": "cp1252",
    }
    assert cli.run_json("learn", "export.csv")["observations"] == 600
    assert ("Süd", "Größe 1") in cli.get_counts("Kanal")


def test_the_file_has_comments_inline_tables_and_a_kafka_template(cli):
    # The quartiles of 0 to 40 are 10, 20 and 30.
    events = [{"category": "toys", "age": n, "email": f"{n}@example.com"} for n in range(41)]
    cli.run_successfully("--config", "a.toml", "init", cli.write_file("a.jsonl", events))
    assert (cli.directory / "a.toml").read_text().splitlines() == [
        "[model]",
        'target = "category"  # what is predicted',
        'traits = ["age"]  # what is known about a visitor before they buy',
        "bins = {age = [10, 20, 30]}  # the bin edges of numeric traits",
        "# Omitted, personal data: email",
        "",
        "# To learn from a topic as well:",
        "# [kafka]",
        '# bootstrap_servers = "localhost:9092"',
        '# topics = ["purchases"]',
    ]


@pytest.mark.parametrize("text", ['a"b', "a\nb", "a\x1bb", "a\x7fb", "größe"])
def test_special_characters_are_escaped_in_keys_and_comments(cli, text):
    names = "sale", f"refund {text}"
    events = [{"category": "toys", "type": name, text: "constant"} for name in names]
    config = run_init(cli, cli.write_file("a.jsonl", events))
    assert config["events"]["types"] == {"*": 1, f"refund {text}": -1}


@pytest.mark.parametrize("name", ['Size ("in)', "a.b", "a|b", "a + b", "a\\b", "a=b,c", " a "])
def test_any_column_can_be_the_target(cli, name):
    header = name.replace('"', '""')
    cli.write_file("a.csv", f'"{header}",age\n' + "toys,old\nbooks,young\n" * 5)
    run_init(cli, "a.csv", "--target", name)
    cli.run_successfully("learn", "a.csv")
    assert cli.get_counts("age") == {("old", "toys"): 5, ("young", "books"): 5}


def test_flattened_debezium_deletes_are_subtracted(cli):
    rows = [{"id": index, "category": "toys", "__deleted": "false"} for index in range(40)]
    cli.write_file("a.jsonl", [*rows, *(row | {"__deleted": "true"} for row in rows[:10])])
    assert run_init(cli, "a.jsonl")["events"] == {"preset": "debezium_flattened"}
    assert cli.run_json("learn", "a.jsonl")["observations"] == 30


def test_only_one_stage_of_an_order_is_a_purchase_in_cloudevents(cli):
    names = ["order.placed", "order.placed", "order.paid", "order.shipped", "cart.viewed"] * 10
    envelope = {"specversion": "1.0", "source": "/web", "data": {"items": [{"category": "toys"}]}}
    events = [envelope | {"id": str(n), "type": f"com.shop.{name}"} for n, name in enumerate(names)]
    config = run_init(cli, cli.write_file("a.jsonl", events))
    assert config["events"]["types"] == {"com.shop.order.placed": 1}
    assert cli.run_json("learn", "a.jsonl")["observations"] == 20


def test_a_later_status_of_a_whole_order_cancels_it(cli):
    order = {"user": {"id": 7, "plan": "free"}, "total": 9.5, "items": [{"category": "toys"}]}
    events = [order | {"order_id": n, "status": "paid", "anonymous_id": n} for n in range(10)]
    cli.write_file("a.jsonl", [*events, events[0], events[1] | {"status": "cancelled"}])
    config = run_init(cli, "a.jsonl")
    assert config["model"]["customer"] == "user_id"
    assert (config["events"]["revenue"], config["events"]["visitor"]) == ("total", "anonymous_id")
    assert cli.run_json("learn", "a.jsonl")["observations"] == 9


def test_an_order_that_is_sent_with_each_new_status_counts_once(cli):
    events = [
        {"order_id": n, "at": f"2026-03-0{day}", "status": status, "products": [{"sku": "a"}]}
        for day, status in enumerate(["placed", "shipped", "delivered"], 1)
        for n in range(20)
    ]
    assert run_init(cli, cli.write_file("a.json", events))["events"]["order"] == "order_id"
    assert cli.run_json("learn", "a.json")["observations"] == 20


def test_an_existing_file_is_not_overwritten(cli):
    cli.write_file("streamnb.toml", "# original")
    assert "exists already" in cli.run_expecting_error("init", "a.jsonl")
    assert (cli.directory / "streamnb.toml").read_text() == "# original"
