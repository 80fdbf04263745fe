import bz2
import csv
import gzip
import io
import json
import lzma
import subprocess
import sys
import time

import cramjam
import polars as pl
import pytest

from tests.support import MODEL, SAMPLE_EVENTS, count_lines

CSV = "age,category\n" + "".join(f"{row['age']},{row['category']}\n" for row in SAMPLE_EVENTS)
JSON_LINES = "".join(f"{json.dumps(row)}\n" for row in SAMPLE_EVENTS)
EQUIVALENT_FILES = {
    "plain.csv": CSV,
    "excel.csv": "\ufeffsep=;\r\n" + CSV.replace(",", ";").replace("\n", "\r\n"),
    "nul.csv": CSV.replace("age,", "note,age,").replace("young", "\0,young").replace("old", ",old"),
    "list.jsonl": json.dumps(SAMPLE_EVENTS),
    "tabs.tsv": CSV.replace(",", "\t"),
    "title.csv": 'Sales by age\n\n"Printed Monday, at 9"\n'
    + CSV.replace("age,category", " AGE , Category"),
    "gaps.csv": CSV.replace("toys\n", "toys\n\n,\n  \n").rstrip(),
    "trailing.csv": CSV.replace("s\n", "s,\n"),
    "joined.csv": CSV.replace("old,toys", "age,category\nold,toys"),
    "quoted.csv": "note,age,category\n"
    + "".join(f'"a,\n""b""", {row["age"]} ,"{row["category"]}"\n' for row in SAMPLE_EVENTS),
    "lines.jsonl": JSON_LINES.rstrip(),
    "lines.txt": JSON_LINES,
    "list.json": json.dumps(SAMPLE_EVENTS, indent=2),
    "wrapped.json": json.dumps({"orders": SAMPLE_EVENTS, "next": None}),
    "spread.json": "\n".join(json.dumps(row, indent=2) for row in SAMPLE_EVENTS),
    "a.csv.gz": gzip.compress(CSV.encode()),
    "a.csv.bz2": bz2.compress(CSV.encode(), 1),
    "a.jsonl.xz": lzma.compress(JSON_LINES.encode()),
    "a.jsonl.zst": bytes(cramjam.zstd.compress(JSON_LINES.encode())),
}


@pytest.fixture
def cli(cli):
    return cli.configure()


@pytest.mark.parametrize("name", EQUIVALENT_FILES)
def test_every_file_format_gives_the_same_counts(cli, name):
    (result,) = cli.run_json("learn", cli.write_file(name, EQUIVALENT_FILES[name]))["files"]
    assert result["tallies"]["refused"] == 0
    assert cli.get_counts("age") == count_lines(SAMPLE_EVENTS, "age")


def test_parquet_may_contain_nested_orders(cli):
    orders = [
        {"user": {"age": row["age"]}, "items": [{"category": row["category"]}] * 2}
        for row in SAMPLE_EVENTS
    ]
    pl.DataFrame(orders).write_parquet(cli.directory / "orders.parquet")
    cli.configure(events={"lines": "items", "paths": {"age": "user.age"}}).run_successfully(
        "learn", "orders.parquet"
    )
    assert cli.get_counts("age") == count_lines(SAMPLE_EVENTS * 2, "age")


def test_compressed_standard_input_is_learned(cli):
    subprocess.run(
        [sys.executable, "-m", "streamnb_kafka", "learn", "-"],
        input=gzip.compress(CSV.encode()),
        cwd=cli.directory,
        check=True,
    )
    assert cli.get_counts("age") == count_lines(SAMPLE_EVENTS, "age")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CSV.replace("age", "aeg"), "no column for 'age'. Did you mean 'aeg'"),
        (CSV.replace("old", "älter").encode("cp1252"), "encoding"),
        (CSV.encode("utf-16"), "encoding"),
        ("age,category,age\nold,toys,young\n", "Several columns"),
        (json.dumps(SAMPLE_EVENTS)[:-9], "ends in the middle"),
        (gzip.compress(CSV.encode())[:-12], "cannot be read"),
        (b"PK\x03\x04", "workbook"),
        ("", "no events"),
        ('{"kind": "toys"}\n', "line 1: the event has no category"),
    ],
)
def test_an_unreadable_file_reports_the_cause_and_counts_nothing(cli, content, message):
    assert message in cli.run_expecting_error("learn", cli.write_file("orders", content))
    assert "Nothing learned yet" in cli.run_expecting_error("score")


def test_the_encoding_setting_applies_to_files(cli):
    cli.configure(events={"encoding": "utf-16"}).run_successfully(
        "learn", cli.write_file("a.csv", CSV.encode("utf-16"))
    )
    assert cli.get_counts("age") == count_lines(SAMPLE_EVENTS, "age")


def test_an_ambiguous_date_stops_the_file_and_names_the_setting(cli):
    cli.write_file("a.csv", "age,category,at\nold,toys,01/01/2024\nold,toys,01/02/2024\n")
    error = cli.configure(events={"time": "at"}).run_expecting_error("learn", "a.csv")
    assert all(part in error for part in ("line 3", "01/02/2024", "day_first"))


@pytest.mark.parametrize(("day_first", "expected"), [(True, "2024-02-01"), (False, "2024-01-02")])
def test_day_first_selects_the_date_order(cli, day_first, expected):
    cli.configure(events={"time": "at", "day_first": day_first})
    cli.run_successfully("learn", cli.write_file("a.csv", "age,category,at\nold,toys,01/02/2024\n"))
    assert cli.run_json("score")["as_of"].startswith(expected)


def test_a_rejected_row_is_reported_with_its_line_number(cli):
    cli.write_file(
        "a.csv",
        'Title\nnote,age,category\n"two\nlines",old,toys\n\nx,old,\ntoo,many,cells,here\nx,old,toys\n',
    )
    (result,) = cli.run_json("learn", "a.csv")["files"]
    assert [(row["place"], row["reason"]) for row in result["refusals"]] == [
        ("line 6", "the event has no category"),
        (
            "line 7",
            "the row has 4 cells, and the header 3; quote each cell that contains ','",
        ),
    ]
    assert result["tallies"]["lines"] == 2
    assert cli.run_json("dead-letters")["latest"][0]["place"] == "line 7"


def test_a_file_counts_once_when_copied_appended_to_or_replaced(cli):
    def learn_file(name, content, *options):
        result = cli.run_json("learn", cli.write_file(name, content), *options)
        return result["files"][0]["outcome"], result["observations"]

    assert learn_file("a.csv", CSV) == ("learned", 5)
    assert learn_file("copy.csv.gz", gzip.compress(CSV.encode())) == ("already learned", 5)
    assert learn_file("a.csv", CSV + "old,games") == ("grew", 6)
    assert learn_file("a.csv", CSV) == ("already learned", 6)
    assert "--replace" in cli.run_expecting_error(
        "learn", cli.write_file("a.csv", CSV + "old,gameshows\n")
    )
    assert learn_file("a.csv", CSV + "old,gameshows\n", "--replace") == ("replaced", 6)
    assert learn_file("a.csv", "age,category\nold,kites\n", "--add") == ("learned", 7)
    assert cli.get_counts() == {("toys",): 3, ("books",): 2, ("gameshows",): 1, ("kites",): 1}


def test_case_variants_are_distinct_and_reported(cli):
    result = cli.run_successfully("learn", cli.write_file("a.csv", CSV + "Old,toys\n"))
    assert "differ only by case" in result.err
    assert cli.get_counts("age")["Old", "toys"] == 1


def test_a_catalogue_and_a_customer_file_fill_in_events_and_queries(cli):
    cli.write_file("products.csv", "SKU;Product Kind\n007;toys\n8;books\n9;\n")
    cli.write_file(
        "customers.jsonl", [{"customer": 1, "age": "young"}, {"customer": 2, "age": "old"}]
    )
    lookups = [
        {"file": "products.csv", "key": "sku", "columns": {"category": "product_kind"}},
        {"file": "customers.jsonl", "key": "customer"},
    ]
    cli.configure(
        events={"lines": "items", "time": "at"}, lookups=lookups, file={"path": "log.jsonl"}
    )

    def create_order(customer, time, *skus):
        return {"customer": customer, "at": time, "items": [{"sku": sku} for sku in skus]}

    cli.write_file(
        "log.jsonl",
        [
            create_order(1, "2024-01-01", "007", 7, None, 9),
            create_order("2", "2024-01-02", 8),
            create_order(3, "2024-01-03", 8),
        ],
    )
    cli.consume()
    assert cli.get_counts("age") == {("young", "toys"): 1, ("old", "books"): 1}
    assert cli.run_json("status")["tallies"]["skipped_lines"] == 3
    assert cli.run_json("score", "customer=1") == cli.run_json("score", "age=young")

    cli.write_file("products.csv", "sku,product_kind\n007,games\n")
    cli.write_file("log.jsonl", [create_order(1, "2024-01-09", "007")], "a")
    cli.consume()
    assert cli.get_counts() == {("toys",): 1, ("books",): 2, ("games",): 1}
    assert cli.run_json("snapshots", "verify")["records_recomputed"] == 4
    cli.write_file("products.csv", "sku,product_kind\n007,games\n007,toys\n")
    assert "line 2 and line 3" in cli.run_expecting_error("consume", "--until-end")


@pytest.mark.parametrize("history_first", [True, False])
def test_an_overlap_of_history_and_log_needs_a_cutover_and_then_counts_once(cli, history_first):
    orders = [
        {"age": "old", "category": f"day {day}", "at": f"2024-01-0{day}"} for day in range(1, 8)
    ]
    cli.write_file(
        "export.csv",
        "Alter,category,Datum\n"
        + "".join(f"old,{order['category']},{order['at']}\n" for order in orders[:5]),
    )
    cli.write_file("log.jsonl", orders[2:])
    history = {"time": "datum", "paths": {"age": "alter"}}
    cli.configure(events={"time": "at"}, history=history, file={"path": "log.jsonl"})
    first, second = [("learn", "export.csv"), ("consume", "--until-end")][
        :: 1 if history_first else -1
    ]
    cli.run_successfully(*first)
    assert "cutover" in cli.run_expecting_error(*second)
    cli.configure(
        history=history | {"until": "2024-01-05 12:00" if history_first else "2024-01-03"}
    ).run_successfully(*second)
    assert cli.get_counts("age") == count_lines(orders, "age")


def test_a_customer_file_is_scored_with_formulas_escaped(cli):
    cli.run_successfully("learn", cli.write_file("a.csv", CSV.replace("toys", "=1+1")))
    cli.write_file("customers.csv", "Name;Age\n@ann;young\n\nbob;old\n")
    result = cli.run_successfully("score", "--input", "customers.csv", "--top=1", "--scorer=naive")
    rows = csv.DictReader(io.StringIO(result.out))
    assert [(row["Name"], row["category"], float(row["probability"])) for row in rows] == [
        ("'@ann", "'=1+1", pytest.approx(18 / 23)),
        ("bob", "books", pytest.approx(5 / 9)),
    ]
    cli.write_file("customers.jsonl", [{"id": 1, "age": "old"}, {"id": 2}])
    rows = cli.run_json("score", "--input", "customers.jsonl", "--scorer=naive")
    assert [row["id"] for row in rows] == ["1", "1", "2", "2"]
    assert [row["probability"] for row in rows] == pytest.approx([5 / 9, 4 / 9, 3 / 5, 2 / 5])
    for name in ("factor.csv", "factor.parquet"):
        cli.run_successfully("factors", "age", "--output", name)
    assert "'=1+1" in (cli.directory / "factor.csv").read_text()
    assert pl.read_parquet(cli.directory / "factor.parquet").row(0) == ("old", "=1+1", 1, 0.2)


def score_top_categories(cli, name, content):
    options = ("--input", cli.write_file(name, content), "--top=1", "--scorer=naive")
    return [row["category"] for row in cli.run_json("score", *options)]


def test_csv_and_jsonl_queries_take_omitted_time_traits_from_the_current_time(cli, monkeypatch):
    now = time.time()
    events = [
        {"age": "old", "at": now - 86_400 * day, "category": "other" if day % 7 else "today"}
        for day in range(70, 0, -1)
    ]
    cli.configure(model=MODEL | {"time_traits": ["weekday"]}, events={"time": "at"})
    cli.run_successfully("learn", cli.write_file("a.jsonl", events))
    monkeypatch.setattr("time.time", lambda: now)
    assert score_top_categories(cli, "b.csv", "age\nold\n") == ["today"]
    assert score_top_categories(cli, "b.jsonl", [{"age": "old"}]) == ["today"]


def test_an_input_file_uses_the_decimal_mark_of_history_for_text_only(cli):
    model = {"target": "category", "traits": ["spend"], "bins": {"spend": [100]}}
    cli.configure(model=model, events={"decimal_mark": "."}, history={"decimal_mark": ","})
    history = "spend;category\n" + "1.500;tv\n1,500;gum\n" * 3
    cli.run_successfully("learn", cli.write_file("a.csv", history))
    assert score_top_categories(cli, "b.csv", "id;Spend\n1;1.500\n2;1,500\n") == ["tv", "gum"]
    rows = [{"spend": "1.500"}, {"spend": 1.505}, {"spend": 150.5}]
    assert score_top_categories(cli, "b.jsonl", rows) == ["tv", "gum", "tv"]


def test_a_lookup_can_supply_the_key_of_the_next_one_in_events_and_queries(cli):
    cli.write_file("customers.csv", "customer,city\n1,Oslo\n2,Rome\n")
    cli.write_file("cities.csv", "city,region\nOslo,north\nRome,south\nBari,south\n")
    lookups = [{"file": "customers.csv", "key": "customer"}, {"file": "cities.csv", "key": "city"}]
    cli.configure(model={"target": "category", "traits": ["city", "region"]}, lookups=lookups)
    events = [{"customer": 1, "category": "skis"}, *[{"customer": 2, "category": "fans"}] * 2]
    cli.run_successfully("learn", cli.write_file("a.jsonl", events))
    assert cli.get_counts("region") == {("north", "skis"): 1, ("south", "fans"): 2}
    expected = cli.run_json("score", "city=Oslo", "region=north", "--scorer=naive")
    assert cli.run_json("score", "customer=1", "--scorer=naive") == expected
    cli.write_file("b.csv", "customer,city\n1,\n1,Bari\n")
    rows = cli.run_json("score", "--input", "b.csv", "--scorer=naive", "--top=1")
    # With add-one smoothing: Oslo and north give 1/3 * (2/3)^2 against 2/3 * (1/4)^2. Bari is
    # unseen, and south gives 2/3 * 3/4 against 1/3 * 1/3.
    assert [row["probability"] for row in rows] == pytest.approx([32 / 41, 9 / 11])


def test_control_characters_are_not_written_to_the_terminal(cli):
    cli.run_successfully(
        "learn", cli.write_file("a.jsonl", [{"age": "old", "category": "\x1b[2Jtoys"}])
    )
    for arguments in (["score", "--explain"], ["factors", "age"], ["factors"]):
        assert "\x1b" not in cli.run_successfully(*arguments).out
    assert "[2Jtoys" in cli.run_successfully("score").out


def test_check_parses_a_file_and_writes_nothing(cli):
    cli.write_file("a.csv", CSV)
    assert cli.run_json("check", "a.csv")["examples"][0] == "age=young -> toys"
    assert "no column for 'sex'" in cli.configure(
        model=MODEL | {"traits": ["sex"]}
    ).run_expecting_error("check", "a.csv")
    assert not (cli.directory / "snapshots").exists()


def test_reading_a_large_cell_leaves_the_csv_field_limit_unchanged(cli):
    limit, note = csv.field_size_limit(), "x" * 200_000
    cli.write_file("a.csv", f"age,category,note\nold,toys,{note},\nold,books,\n")
    cli.configure().run_successfully("learn", "a.csv")
    assert (cli.get_counts(), csv.field_size_limit()) == ({("books",): 1, ("toys",): 1}, limit)
