"""The store's size and the cost of a query, as the same orders are divided into more files."""

import subprocess
import sys
import time
from itertools import batched
from statistics import median

from msgspec.json import encode

from scripts.benchmarks.harness import print_header, print_row
from scripts.benchmarks.processes import CLI
from scripts.benchmarks.streams import create_model_settings, load_wide_stream
from streamnb import Learner

FILE_COUNTS, LINE_COUNT, QUERY_COUNT = (1, 100, 1_000), 200_000, 300


def measure_bytes(directory):
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())


def measure_queries(learner, events, traits):
    """Return the median seconds of a query for a new shopper, without and with a new order."""
    timings = [], []
    for event in events[:: len(events) // QUERY_COUNT]:
        query = {trait: event[trait] for trait in traits}
        for seconds in timings:
            started_at = time.perf_counter()
            learner.score(query, top=5)
            seconds.append(time.perf_counter() - started_at)
            if seconds is timings[0]:
                learner.observe_many([event | {"basket_id": None}])
    return map(median, timings)


def run_benchmark(harness):
    print_header(
        "files | learn, s | shards, kB | generations, kB | snapshots, kB | query, µs"
        " | after a new order, µs"
    )
    stream = load_wide_stream()
    events = stream.events[: harness.apply_scale(LINE_COUNT)]
    for file_count in FILE_COUNTS:
        model, settings = create_model_settings(stream.traits), {"order": "basket_id"}
        directory, names = harness.create_project(model, events=settings), []
        for batch in batched(events, -(-len(events) // file_count), strict=False):
            names.append(f"orders-{len(names)}.jsonl")
            (directory / names[-1]).write_bytes(b"\n".join(map(encode, batch)))
        started_at = time.perf_counter()
        command = [sys.executable, *CLI, "learn", *names]
        subprocess.run(command, cwd=directory, check=True, capture_output=True)
        learn_seconds, store = time.perf_counter() - started_at, directory / "snapshots"
        shard_bytes, generation_bytes = (
            measure_bytes(store / key) for key in ("shards", "generations")
        )
        other_bytes = measure_bytes(store) - shard_bytes - generation_bytes
        timings = measure_queries(Learner.load(store), events, stream.traits)
        print_row(
            *(len(names), f"{learn_seconds:.1f}"),
            *(size / 1_000 for size in (shard_bytes, generation_bytes, other_bytes)),
            *(seconds * 1e6 for seconds in timings),
        )
