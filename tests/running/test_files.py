import csv
import io
import json
import lzma
import zipfile
from contextlib import suppress
from datetime import UTC, date, datetime, time
from itertools import batched

import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from streamnb import Learner, limits
from streamnb.decisions.promotions import read_promotions
from streamnb.decisions.settings import BoxSettings
from streamnb.errors import InputFileError
from streamnb.files import input_file
from streamnb.files.event_file import EventFile
from streamnb.files.input_file import InputFile
from streamnb.settings import ModelSettings

CATEGORY = (("category",),)


def open_file(directory, content, selectors=(), name="orders"):
    (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return EventFile(InputFile(directory / name), selectors=selectors)


def read_rows(file):
    """Return the cells of each row that is neither blank nor rejected, and errors by location."""
    rows, errors = [], {}
    for records in file.read_records():
        errors |= records.errors
        cells = zip(*(column.to_pylist() for column in records.events.columns), strict=True)
        for offset, row in zip(records.offsets, cells, strict=True):
            if any(row) and offset not in errors:
                rows.append(list(row))
    locations = file.get_locations(errors)
    return rows, {locations[offset]: str(error) for offset, error in errors.items()}


def format_rows(template):
    return "".join(
        template.format(index=index, category=("toys", "books")[index % 2]) + "\n"
        for index in range(30)
    )


ROWS = format_rows("{index},{category},web")
HEADER = ["id", "category", "channel"]
TABLES = {
    "commas in TSV": (
        "id\tcategory\tchannel\n" + format_rows("{index}\t{category}\t[a, b, c, d, e]"),
        HEADER,
    ),
    "decimal commas": (
        "Sales, March\nid;category;channel\n" + format_rows("{index};{category};1,5"),
        HEADER,
    ),
    "pipes in cells": ("id,category,channel\n" + format_rows("{index},{category},a|b|c|d"), HEADER),
    "wide title": ("Sales,by,shop,and,day\n\nid,category,channel\n" + ROWS, HEADER),
    "padded titles": ("Sales,,\nPrinted,2026-03-01,\n,,\nid,category,channel\n" + ROWS, HEADER),
    "title that names a column": ("category\nid,category,channel\n" + ROWS, HEADER),
    "title with a stray quote": ('"Sales\nid,category,channel\n' + ROWS, HEADER),
    "declared separator": ("sep=;\nid;category;channel\n" + ROWS.replace(",", ";"), HEADER),
    "wide first row": ("id,category,channel\na,b,c,d,e\n" + ROWS, HEADER),
    "blank row below the header": ("id,category,channel\n\n" + ROWS, HEADER),
    "unnamed index": (",category\n" + format_rows("{index},{category}"), ["", "category"]),
    "blank name": ("id,category,\n" + ROWS, ["id", "category", ""]),
    "duplicate names": ("x,category,x\n" + ROWS, ["x", "category", "x"]),
    "null and numeric names": ("NULL,category,2026\n" + ROWS, ["NULL", "category", "2026"]),
    "long name": ("x" * 5_000 + ",category,y\n" + ROWS, ["x" * 250, "category", "y"]),
    "quoted names": ('"a ""b"", c",category,"d\ne"\n' + ROWS, ['a "b", c', "category", "d\ne"]),
    "one column": ("category\n" + format_rows("{category}"), ["category"]),
}


@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize("selectors", [(), (CATEGORY,)])
def test_the_header_is_the_same_with_and_without_selectors(tmp_path, name, selectors):
    content, expected = TABLES[name]
    file = open_file(tmp_path, content, selectors)
    assert file.headers == expected
    assert len(read_rows(file)[0]) == 30


@pytest.mark.parametrize("separator", ",\t")
@pytest.mark.parametrize("block_bytes", [16, 2**20])
def test_stray_quotes_are_text_beside_multiline_cells(
    tmp_path, monkeypatch, separator, block_bytes
):
    titles = {
        '"Best of': '"Best of',
        "Kite": "Kite",
        'Monitor 24"': 'Monitor 24"',
        '"Two\nlines"': "Two\nlines",
        '"Open': '"Open',
        '"Red, green\nblue"': "Red, green\nblue",
        '"Live" album': '"Live" album',
        ' "Padded"': "Padded",
        '"Never closed': '"Never closed',
        "Ball": "Ball",
    }
    rows = "".join(f"{title}{separator}toys\r\n" for title in titles)
    file = open_file(tmp_path, f"title{separator}category\r\n{rows}", [CATEGORY])
    monkeypatch.setattr(input_file, "BLOCK_BYTES", block_bytes)
    assert read_rows(file) == ([[title, "toys"] for title in titles.values()], {})
    assert "read as text: 4. The first is line 2." in file.notes[0]


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    st.lists(st.lists(st.text('a" \n\r,', max_size=5), min_size=2, max_size=2), max_size=8),
    st.integers(1, 40),
)
def test_valid_csv_is_read_as_the_csv_module_wrote_it(tmp_path_factory, cells, block_bytes):
    rows = [["1", *(cell.replace(",", ", ") for cell in row), "toys"] for row in cells]
    csv.writer(text := io.StringIO()).writerows([["id", "x", "y", "category"], *rows])
    file = open_file(tmp_path_factory.getbasetemp(), text.getvalue(), [CATEGORY])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(input_file, "BLOCK_BYTES", block_bytes)
        assert read_rows(file) == (rows, {})


@pytest.mark.parametrize(
    ("last_row", "message"),
    [
        ("#1003,to", "has 2 cells, and the header 3; add the missing cells"),
        ("#1003", "export the file again if it is truncated"),
        ('#1003,toys,"we', "ends inside a quoted cell"),
    ],
)
def test_a_truncated_row_is_rejected_and_a_comment_is_not(tmp_path, last_row, message):
    file = open_file(tmp_path, f"id,category,channel\n#1001,toys,web\n# page 2\n{last_row}")
    rows, errors = read_rows(file)
    assert (rows, list(errors)) == ([["#1001", "toys", "web"]], ["line 4"])
    assert message in errors["line 4"]


@pytest.mark.parametrize("total", ["Total,3,\n\n", 'Grand total:,"$1,200.50",3', "TOTAL,3\n,,\n"])
def test_only_a_last_row_of_totals_is_skipped_and_reported(tmp_path, total):
    file = open_file(tmp_path, f"category,quantity,price\nTotal,1,2\ntoys,2,3\n{total}")
    assert read_rows(file) == ([["Total", "1", "2"], ["toys", "2", "3"]], {})
    assert "has totals" in file.notes[0]


def test_a_second_header_in_another_order_is_an_error(tmp_path):
    file = open_file(tmp_path, "age,category\nold,toys\ncategory,age\ntoys,old\n")
    with pytest.raises(InputFileError, match="second header"):
        read_rows(file)


def read_events(file):
    spans = [span for records in file.read_records() for span in records.events.to_list()]
    return [json.loads(span) for span in spans if span]


TOYS, BOOKS = {"category": "toys", "tags": [{"a": "]}"}]}, {"category": "books"}
PAGES = {
    "pages": [{"orders": [TOYS]}, {"orders": []}, {"orders": [BOOKS]}],
    "empty first page": [{"data": [], "next": 1}, {"data": [TOYS, BOOKS], "next": None}],
    "arrays": [[TOYS], [], [BOOKS]],
    "list after other keys": [{"meta": {"ids": [1]}, "count": 2, "sales": [TOYS, BOOKS], "ok": 1}],
    "paged items": [{"items": [TOYS], "has_more": True}, {"items": [BOOKS], "has_more": False}],
    "nested list": [{"data": {"orders": [TOYS]}}, {"data": {"orders": [BOOKS]}}],
    "objects": [TOYS, BOOKS],
}


@pytest.mark.parametrize("name", PAGES)
@pytest.mark.parametrize(("joiner", "indent"), [("", None), ("\n", None), ("\r\n", 2)])
@pytest.mark.parametrize("selectors", [(), (CATEGORY,)])
def test_concatenated_json_is_read_to_its_end(
    tmp_path, monkeypatch, name, joiner, indent, selectors
):
    text = joiner.join(json.dumps(page, indent=indent) for page in PAGES[name])
    file = open_file(tmp_path, text, selectors, "orders.jsonl")
    for block_bytes in (1, 7, 2**20):
        monkeypatch.setattr(input_file, "BLOCK_BYTES", block_bytes)
        assert (read_events(file), file.notes) == ([TOYS, BOOKS], [])


def test_other_lists_of_a_wrapper_are_reported(tmp_path):
    page = {"users": [{"id": 1}] * 3, "sales": [TOYS], "ids": [1], "refunds": [BOOKS]}
    file = open_file(tmp_path, json.dumps(page), [CATEGORY])
    assert read_events(file) == [TOYS]
    assert 'and not "refunds", "users"' in file.notes[0]


@pytest.mark.parametrize("key", ["items", "basket", "events"])
@pytest.mark.parametrize("selectors", [(), (CATEGORY,), (CATEGORY, (("age",),))])
def test_orders_that_start_with_a_list_keep_their_other_fields(tmp_path, key, selectors):
    orders = [{key: [TOYS], "age": "old"}, {key: [BOOKS], "age": "young"}]
    assert read_events(open_file(tmp_path, "\n".join(map(json.dumps, orders)), selectors)) == orders


@pytest.mark.parametrize("page", [[TOYS, BOOKS], {"orders": [TOYS, BOOKS], "next": [1]}])
def test_json_that_is_truncated_at_any_byte_is_an_error(tmp_path, page):
    text = json.dumps(page)
    for end in range(1, len(text)):
        with pytest.raises(InputFileError, match="ends in the middle"):
            read_events(open_file(tmp_path, text + text[:end], [CATEGORY]))


@pytest.mark.parametrize("codec", ["gzip", "bz2", "zstd", "lz4", "xz"])
def test_a_truncated_compressed_file_is_an_error(tmp_path, codec):
    text = ("id,category,channel\n" + ROWS).encode()
    content = lzma.compress(text) if codec == "xz" else b""
    if not content:
        with pa.CompressedOutputStream(sink := pa.BufferOutputStream(), codec) as stream:
            stream.write(text)
        content = sink.getvalue().to_pybytes()
    assert len(read_rows(open_file(tmp_path, content * 2))[0]) == 60
    for end in (len(content) // 2, len(content) - 1):
        with pytest.raises(InputFileError, match="truncated"):
            read_rows(open_file(tmp_path, content + content[:end]))


def test_parquet_int96_times_are_utc(cli):
    table = pa.table({"at": [datetime(2026, 3, 1, 15)], "category": ["toys"]})
    parquet.write_table(table, cli.directory / "a.parquet", use_deprecated_int96_timestamps=True)
    model = {"target": "category", "time_traits": ["hour"], "timezone": "America/New_York"}
    cli.configure(model=model, events={"time": "at"}).run_successfully("learn", "a.parquet")
    assert cli.get_counts("hour") == {("10", "toys"): 1}


def build_workbook(**sheets):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    return workbook


def serialize_workbook(workbook):
    workbook.save(content := io.BytesIO())
    return content.getvalue()


def test_typed_cells_of_a_workbook_ignore_day_first_and_decimal_mark(cli):
    rows = [
        [None, "Sales"],
        [],
        [None, "Day", "Time", "Category", "Kilos"],
        [None, date(2026, 3, 4), time(9, 58), 12345, 1.5],
        [],
        [None, "04/03/2026", "10:00", "tea", "2,5"],
        [None, date(2026, 3, 4), time(9), "#REF!", 1],
        [None, "Total", None, None, 5],
    ]
    events = {"time": "Day + Time", "weight": "kilos", "day_first": True, "decimal_mark": ","}
    cli.configure(model={"target": "category", "time_traits": ["hour", "month"]}, events=events)
    name = cli.write_file("a.xlsx", serialize_workbook(build_workbook(March=rows)))
    (result,) = cli.run_json("learn", name)["files"]
    assert cli.get_counts("hour") == {("9", "12345"): 1.5, ("10", "tea"): 2.5}
    assert cli.get_counts("month") == {("3", "12345"): 1.5, ("3", "tea"): 2.5}
    assert result["refusals"] == [
        {
            "place": "sheet 'March', row 7",
            "reason": "Category is the error #REF!; correct its formula",
        }
    ]
    assert "(sheet 'March', row 8) has totals" in result["notes"][0]


@pytest.mark.parametrize("selectors", [(), (CATEGORY,)])
def test_sheets_with_the_same_columns_are_read_and_others_reported(tmp_path, selectors):
    workbook = build_workbook(
        Notes=[["Exported on Monday"]],
        March=[["id", "category"], [1, "toys"], [None, "books"], [2, "games"]],
        Empty=[],
        April=[["April"], ["Category", "note", "ID"], ["tea", "=1+1", 3]],
        Copy=[["id", "category"], [1, "toys"]],
    )
    workbook["March"].merge_cells("A2:A3")
    workbook["Copy"].sheet_state = "hidden"
    file = open_file(tmp_path, serialize_workbook(workbook), selectors)
    assert read_rows(file) == ([["1", "toys"], ["1", "books"], ["2", "games"], ["3", "tea"]], {})
    assert file.get_locations([3]) == {3: "sheet 'April', row 3"}
    expected = ("no saved result", "'Copy' is hidden", "'Notes' was not read", "'March', 'April'")
    assert all(part in note for part, note in zip(expected, file.notes, strict=True))


def test_workbooks_supply_lookups_promotions_and_queries(cli):
    tables = {
        "products": [["sku", "category"], [7, "toys"], [8, "books"]],
        "orders": [["sku", "age"], [7, 1.5], [8, "old"], [8, "old"]],
        "promotions": [["category", "end", "value"], ["toys", date(2999, 1, 2), 0.5]],
        "customers": [["id", "age"], [1, 1.5], [2.5, "old"]],
    }
    for name, rows in tables.items():
        cli.write_file(f"{name}.xlsx", serialize_workbook(build_workbook(Sheet=rows)))
    cli.configure(
        lookups=[{"file": "products.xlsx", "key": "sku"}],
        boxes={"home": {"promotions": "promotions.xlsx"}},
    ).run_successfully("learn", "orders.xlsx")
    assert cli.get_counts("age") == {("1.5", "toys"): 1, ("old", "books"): 2}
    rows = cli.run_json("score", "--input", "customers.xlsx", "--top=1", "--scorer=naive")
    assert [(row["id"], row["category"]) for row in rows] == [("1", "toys"), ("2.5", "books")]
    assert "toys" in cli.run_successfully("decide", "age=old").out


def test_an_oversized_workbook_and_other_archives_are_rejected(tmp_path, monkeypatch):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("orders.csv", ROWS)
    with pytest.raises(InputFileError, match="zip archive, not a workbook"):
        open_file(tmp_path, content.getvalue())
    workbook = serialize_workbook(build_workbook(Sheet=[["category"], *[["toys"]] * 500]))
    for corrupt in (workbook[:-30], b"\xd0\xcf\x11\xe0" + bytes(600)):
        with pytest.raises(InputFileError, match="not a readable workbook"):
            open_file(tmp_path, corrupt)
    monkeypatch.setattr(limits, "MAX_WORKBOOK_BYTES", len(workbook))
    with pytest.raises(InputFileError, match="when decompressed"):
        open_file(tmp_path, workbook)


GROUPED_ORDERS = """\
order,at,cancelled,status,channel,category
1,2026-03-01,,paid,web,toys
,,,,,books
,,,,,
,,,,,games
2,2026-03-01,2026-03-02,paid,web,toys
2,,,,,tea
3,2026-03-02,,paid,test,toys
3,2026-03-02,,,,rice
4,2026-03-02,,paid,web,toys
4,,,,,books
4,2026-03-02,,,,books
,2026-03-02,,,,milk
,,,,,milk
5,2026-03-03,,,,milk
"""
GROUPED_EVENTS = {
    "order": "order",
    "time": "at",
    "type": "cancelled | status",
    "types": {"paid": 1},
    "exclude": {"channel": "test"},
}


@pytest.mark.parametrize("block_bytes", [1, 40, 2**20])
def test_rows_of_a_file_take_the_fields_of_their_orders_first_row(cli, monkeypatch, block_bytes):
    read_blocks = InputFile.read_blocks

    def split_blocks(file, encoding="utf-8", start=0):
        text = b"".join(read_blocks(file, encoding, start))
        return map(bytes, batched(text, block_bytes if start else len(text), strict=False))

    monkeypatch.setattr(InputFile, "read_blocks", split_blocks)
    cli.configure(model={"target": "category"}, events=GROUPED_EVENTS)
    cli.run_successfully("learn", cli.write_file("a.csv", GROUPED_ORDERS))
    assert cli.get_counts() == {("toys",): 2, ("books",): 3, ("games",): 1}


@pytest.mark.parametrize("chunk_rows", [1, 3, 100])
@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_rows_of_a_data_frame_take_the_fields_of_their_orders_first_row(library, chunk_rows):
    learner = Learner("category", **GROUPED_EVENTS)
    if library == "pandas":
        frames = pd.read_csv(io.StringIO(GROUPED_ORDERS), chunksize=chunk_rows)
    else:
        frame = pl.read_csv(GROUPED_ORDERS.encode(), schema_overrides={"status": pl.Categorical})
        frames = frame.iter_slices(chunk_rows)
    for frame in frames:
        learner.observe_many(frame)
    assert learner.factor().counts() == {("toys",): 2, ("books",): 3, ("games",): 1}


@pytest.mark.parametrize("key_type", [pa.uuid(), pa.binary_view()])
def test_binary_order_keys_identify_an_orders_rows(key_type):
    learner = Learner("category", order="order", type="status", types={"paid": 1})
    keys = pa.array([b"a" * 16, b"a" * 16, b"b" * 16], key_type)
    learner.observe_many(
        pa.table({"order": keys, "status": ["paid", None, None], "category": ["toys"] * 3})
    )
    assert learner.factor().counts() == {("toys",): 2}


MONTHS = {"target": "category", "time_traits": ["month"]}


@pytest.mark.parametrize(
    ("dates", "month"),
    [
        (["03/04/2026"] * 9_000 + ["25/04/2026"], "4"),
        (["03.04.2026", "03.25.2026"], "3"),
        (["03.04.2026"], "4"),
    ],
)
@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_one_date_decides_the_day_month_order_of_a_file(cli, dates, month, name):
    content = [{"at": text, "category": "toys"} for text in dates]
    if name == "a.csv":
        content = "at,category\n" + "".join(f"{text},toys\n" for text in dates)
    cli.configure(model=MONTHS, events={"time": "at"})
    cli.run_successfully("learn", cli.write_file(name, content))
    assert cli.get_counts("month") == {(month, "toys"): len(dates)}
    assert cli.run_json("snapshots", "verify")["records_recomputed"] == len(dates)


def test_appended_rows_and_rebuilds_keep_the_day_month_order(cli):
    cli.configure(model=MONTHS, events={"time": "at"})
    cli.run_successfully("learn", cli.write_file("a.csv", "at,category\n2026-04-01,toys\n"))
    for row in ("25/04/2026,toys\n", "03/04/2026,toys\n"):
        cli.run_successfully("learn", cli.write_file("a.csv", row, "a"))
    cli.run_successfully("rebuild")
    assert cli.get_counts("month") == {("4", "toys"): 3}
    error = cli.run_expecting_error("learn", cli.write_file("a.csv", "04/26/2026,toys\n", "a"))
    assert "'25/04/2026' (line 3), and the month in '04/26/2026' (line 5)" in " ".join(
        error.split()
    )
    assert cli.run_json("snapshots", "verify")["records_recomputed"] == 3


def test_appended_rows_cannot_reverse_the_order_of_dotted_dates(cli):
    cli.configure(model=MONTHS, events={"time": "at"})
    cli.run_successfully("learn", cli.write_file("a.csv", "at,category\n03.04.2026,toys\n"))
    error = cli.run_expecting_error("learn", cli.write_file("a.csv", "03.25.2026,toys\n", "a"))
    assert "day-month order has changed" in error


def test_each_data_frame_has_its_own_day_month_order():
    learner = Learner("category", time_traits=["month"], time="at")
    for dates in (["03/04/2026", "25/04/2026"], ["03/04/2026", "03/25/2026"]):
        learner.observe_many(pa.table({"at": dates, "category": ["toys"] * 2}).to_reader(1))
    assert learner.factor("month").counts() == {("4", "toys"): 2, ("3", "toys"): 2}
    with pytest.raises(InputFileError, match=r"\(row 0\).*\(row 1\)"):
        learner.observe_many(pa.table({"at": ["25/04/2026", "04/25/2026"], "category": ["a", "b"]}))


def test_the_end_of_a_promotion_decides_the_day_month_order_of_its_start(tmp_path):
    (path := tmp_path / "a.csv").write_text("category,start,end\ntoys,03/04/2026,25/04/2026\n")
    (promotion,) = read_promotions(path, BoxSettings(promotions="a.csv"), ModelSettings("category"))
    assert promotion.start == datetime(2026, 4, 3, tzinfo=UTC).timestamp()


@pytest.mark.parametrize("first_line", ['{"category": "to', '{"category": NaN}', "// exported"])
def test_a_malformed_first_line_of_json_lines_is_one_record(tmp_path, first_line):
    file = open_file(tmp_path, "\n".join([first_line, *[json.dumps(BOOKS)] * 2]), name="a.jsonl")
    assert sum(map(len, file.read_records())) == 3
    assert file.get_locations([0]) == {0: "line 1"}


FRAGMENTS = [*'"\n\r,;\t#{}[]:\\ a1\0\ufeff', "category", '"orders":[{', "Total", "sep="]


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from([*map(str.encode, FRAGMENTS), b"\xff"])), st.booleans())
def test_arbitrary_text_is_read_or_is_an_input_error(tmp_path_factory, fragments, has_header):
    content = b"x,category\n" * has_header + b"".join(fragments)
    with suppress(InputFileError):
        file = open_file(tmp_path_factory.getbasetemp(), content)
        offsets = [offset for records in file.read_records() for offset in records.offsets]
        assert offsets == sorted(set(offsets))
        assert "its end" not in file.get_locations(offsets).values()


def test_an_opendocument_spreadsheet_is_read(tmp_path):
    cell = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'
    rows = "".join(
        f"<table:table-row>{cell.format(text)}</table:table-row>" for text in ("category", "toys")
    )
    table = f'<table:table table:name="Sales">{rows}</table:table>'
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        archive.writestr("content.xml", f"<office:spreadsheet>{table}</office:spreadsheet>")
    assert read_rows(open_file(tmp_path, content.getvalue())) == ([["toys"]], {})


def test_stray_quotes_do_not_merge_the_items_of_an_array(tmp_path):
    items = ['{"category": "toys"}', '{"category": "24" tv"}'] * 2
    with pytest.raises(InputFileError, match="malformed"):
        read_events(open_file(tmp_path, "[" + ",\n".join(items) + "\n]", [CATEGORY]))


def test_a_sheet_that_repeats_another_is_not_read(tmp_path):
    header = ["no", "order", "at", "category"]
    march, april = (
        [[n, f"{month}-{n // 2}", f"2026-0{month}-{n + 1:02}", f"c{n % 3}"] for n in range(24)]
        for month in (3, 4)
    )
    cleaned = [[*row[:3], row[3].upper()] for row in reversed(march)]
    sheets = {"Extract": march[::2], "March": march, "Cleaned": cleaned, "April": april}
    workbook = build_workbook(**{name: [header, *rows] for name, rows in sheets.items()})
    file = open_file(tmp_path, serialize_workbook(workbook))
    assert [row[1] for row in read_rows(file)[0]] == [row[1] for row in march + april]
    assert file.notes[0] == "Sheet 'Extract' was not read: it repeats 'March'."
