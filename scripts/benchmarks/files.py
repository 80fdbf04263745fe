"""`learn` on large files, including the fit and the save, against pandas with scikit-learn."""

import math

import polars as pl

from scripts.benchmarks.harness import print_header, print_row
from scripts.benchmarks.processes import compare_contenders
from scripts.benchmarks.streams import WIDE_TRAITS, create_model_settings
from tests.complete_journey import load_lines

CONTENDERS = ["product.learn_file", "pandas_peer.learn_file"]


def run_benchmark(harness):
    row_count = harness.apply_scale(10_000_000)
    table = pl.concat([load_lines()] * math.ceil(row_count / len(load_lines()))).head(row_count)
    print_header(
        "file | rows | streamnb, s | pandas with scikit-learn, s | ratio | peer's read time, s"
        " | streamnb MiB | peer MiB"
    )
    for file_format in filter(harness.is_selected, ("csv", "parquet")):
        path = harness.directory / f"lines.{file_format}"
        getattr(table, f"write_{file_format}")(path)
        directory = harness.create_project(create_model_settings(WIDE_TRAITS))
        result, peer = compare_contenders(CONTENDERS, directory, path)
        print_row(
            file_format,
            row_count,
            f"{result['wall_seconds']:.1f}",
            f"{peer['wall_seconds']:.1f}",
            f"{peer['wall_seconds'] / result['wall_seconds']:.1f}x",
            f"{peer['read_seconds']:.1f}",
            result["peak_mib"],
            peer["peak_mib"],
        )
        path.unlink()
