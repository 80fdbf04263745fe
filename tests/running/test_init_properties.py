"""`init` and `learn` end with a result or a message, whatever the names and the cells are."""

import csv
import io
import tempfile
from pathlib import Path

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

ROLE_NAMES = [
    *("category", "Product", "items", "order id", "customer_id", "date", "time", "status", "type"),
    *("quantity", "price", "total", "age", "store", "event", "returned", "visitor", "id"),
]
SPECIAL_CELLS = [
    *("", " ", "NULL", "1", "-1", "0", "1,250", "2.5", "1e999", "nan", "true", "*", '"', "a@b.co"),
    *("2026-03-01", "01/02/2026", "13/02/2026", "10:15", "1772360100", "purchase", "view"),
    *("cancelled", "refund", "toys", "x" * 1_001),
]
names = st.one_of(
    st.sampled_from(ROLE_NAMES),
    st.text(max_size=8),
    st.builds("{}{}".format, st.sampled_from(ROLE_NAMES), st.text(' .|+\\"[]$=,\n', max_size=3)),
)
cells = st.sampled_from(SPECIAL_CELLS) | st.text(max_size=8)
json_values = st.recursive(
    cells | st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False),
    lambda values: st.lists(values, max_size=2) | st.dictionaries(names, values, max_size=2),
    max_leaves=4,
)
quick = settings(suppress_health_check=list(HealthCheck))


@st.composite
def tables(draw, values):
    """Return headers and rows. A column cycles through a few values, so that it can be a trait."""
    headers = draw(st.lists(names, min_size=1, max_size=6))
    columns = [draw(st.lists(values, min_size=1, max_size=4)) for _ in headers]
    if draw(st.integers(0, 3)):
        headers, columns = [*headers, "category"], [*columns, ["toys", "books"]]
    row_count = draw(st.integers(1, 30))
    return headers, [[column[row % len(column)] for column in columns] for row in range(row_count)]


def run_init_and_learn(cli, name, content):
    """An unexpected exception propagates from `cli.run`."""
    with tempfile.TemporaryDirectory() as directory:
        cli.directory = Path(directory)
        result = cli.run("init", cli.write_file(name, content))
        if result.code == 0:
            result = cli.run("learn", name)
        assert "Traceback" not in result.err
        assert result.code == 0 or result.err


@quick
@given(tables(cells))
def test_any_csv_gives_a_model_or_a_message(cli, table):
    text = io.StringIO()
    csv.writer(text).writerows([table[0], *table[1]])
    run_init_and_learn(cli, "a.csv", text.getvalue())


@quick
@given(tables(json_values))
def test_any_json_lines_give_a_model_or_a_message(cli, table):
    run_init_and_learn(cli, "a.jsonl", [dict(zip(table[0], row, strict=True)) for row in table[1]])
