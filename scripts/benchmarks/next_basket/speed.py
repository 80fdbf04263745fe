"""The time of a query, the time and memory of a fit, and what scoring only candidates changes."""

import ctypes
import re
import time
from functools import partial
from pathlib import Path

import numpy as np

from scripts.benchmarks.harness import measure_best_seconds, print_header, print_row
from streamnb import limits
from streamnb.training.refit import refit_if_due

QUERY_COUNT, COMPARED_COUNT, CART_SIZE = 5_000, 500, 3


def read_memory_mib(name):
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1_024


def measure_speed(dataset):
    (learner := dataset.create_learner()).observe_many(dataset.lines)
    model = learner.scorer.model  # compiles the kernels
    ctypes.CDLL(None).malloc_trim(0)  # or the fit would reuse freed memory
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    started_at, resident_mib = time.process_time(), read_memory_mib("VmRSS")
    refit_if_due(model, None)
    fit_seconds, fit_mib = time.process_time() - started_at, read_memory_mib("VmHWM") - resident_mib

    orders = dataset.lines.group_by("order", maintain_order=True)
    queries = orders.first().tail(QUERY_COUNT).select(learner.traits).to_dicts()
    carts = orders.agg("category").tail(QUERY_COUNT)["category"].list.head(CART_SIZE).to_list()

    def run_queries(carts, **options):
        for query, cart in zip(queries, carts, strict=True):
            learner.score(query, top=5, cart=cart, **options)

    no_carts = [None] * len(queries)
    seconds = measure_best_seconds(
        partial(run_queries, no_carts),
        partial(run_queries, carts),
        partial(run_queries, no_carts, scorer="blend"),
        round_count=7,
    )
    sample = queries[:COMPARED_COUNT]
    pairs = zip(
        learner.score_many(sample), learner.score_many(sample, top=limits.MAX_TOP), strict=True
    )
    agreement = np.mean([short == complete[: len(short)] for short, complete in pairs])
    print_header(
        "categories | query, µs | with a cart of 3 | `blend` | exact top 10 | fit, CPU s | fit, MiB"
    )
    microseconds = (f"{value / len(queries) * 1e6:.0f}" for value in seconds)
    print_row(
        len(dataset.categories), *microseconds, f"{agreement:.1%}", f"{fit_seconds:.1f}", fit_mib
    )
