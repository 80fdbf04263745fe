"""Writes an audience as a table."""

from pathlib import Path

import pyarrow as pa

from streamnb.files.writers import write_tables
from streamnb.scoring.audience.query import Audience
from streamnb_kafka.context import AppContext
from streamnb_kafka.operations.query import TableExport


def export_audience(context: AppContext, audience: Audience, output: Path) -> TableExport:
    customers = pa.array([row.customer for row in audience.customers], pa.string())
    probabilities = pa.array([row.probability for row in audience.customers], pa.float64())
    table = pa.table({"customer": customers, "probability": probabilities})
    write_tables([table], context.check_output_path(output))
    return TableExport(str(output))
