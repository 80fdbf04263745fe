"""Calls every Numba kernel, so that the image contains a complete kernel cache."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from kafka.record.default_records import DefaultRecordBatchBuilder

from streamnb.parsing.event_shape import EventShape
from streamnb.parsing.header_fields import pack_headers
from streamnb_kafka.connectors.record_batches import iter_batch_headers, read_batches

CONFIG = """
events = { order = "order", id = "id", time = "time" }
boxes = { home = { promotions = "promotions.json" } }
lookups = [{ file = "customers.csv", key = "customer" }]
[model]
target = "category"
traits = ["age", "sex"]
factors = [["age", "sex"]]
customer = "age"
"""
TIME = "2027-01-01 10:00"
ORDERS = [
    {"order": i, "id": i, "time": TIME, "customer": 1, "age": i % 2, "category": i % 3}
    for i in range(99)
]
COMMANDS = (
    "demo --seconds 3 --port 0",
    "learn orders.json",
    "evaluate orders.json",
    "score age=1 --cart 1 --explain",
    "audience 1",
    "decide age=1 --shown 2",
)

builder = DefaultRecordBatchBuilder(2, 0, False, -1, -1, -1, 1_000)
builder.append(0, 0, None, b"{}", [("name", b"value")])
batch = bytes(builder.build())
for records in read_batches(batch, iter_batch_headers(batch), 0):
    assert records.headers is not None
    (shape := EventShape()).add_path(("name",))
    pack_headers(records.headers, shape)

with tempfile.TemporaryDirectory() as directory:
    Path(directory, "streamnb.toml").write_text(CONFIG)
    Path(directory, "customers.csv").write_text('customer,sex\n1,"f"\n')
    Path(directory, "promotions.json").write_text('[{"category": 1}, {"category": 2}]')
    Path(directory, "orders.json").write_text(json.dumps(ORDERS))
    for command in COMMANDS:
        subprocess.run(
            [sys.executable, "-m", "streamnb_kafka", *command.split()], cwd=directory, check=True
        )
