"""This checkout against another installed streamnb, through the CLI, `Learner` and HTTP only."""

import json
import random
import statistics
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from scripts.benchmarks.harness import print_header, print_row
from scripts.benchmarks.processes import CHECKOUT, CLI, Interpreter
from scripts.benchmarks.streams import LINE_STREAM_LOADERS, STREAM_LOADERS
from scripts.benchmarks.wrk import run_wrk, write_queries

ROUND_COUNT = 5
# Large enough that start-up is about a fifth of the CPU time of a process, or less.
INGEST_LINE_COUNTS = {"narrow": 4_000_000, "wide": 1_600_000, "baskets": 4_000_000}
LEARNER_RUNNER = Path(__file__).parent / "contenders/learner_runner.py"
DESCRIBE_INSTALLATION = """import json, platform, streamnb
print(json.dumps({"path": streamnb.__path__[0], "python": platform.python_version()}))"""


def run_benchmark(harness):
    # Both get a new bytecode cache, so that their start-up does not depend on an existing one.
    bytecode_directory = harness.directory / "bytecode"
    interpreters = (
        CHECKOUT._replace(bytecode_directory=bytecode_directory),
        Interpreter(harness.options.baseline, (), bytecode_directory),
    )
    paths = set()
    for name, interpreter in zip(("checkout", "baseline"), interpreters, strict=True):
        result = interpreter.measure_process(["-c", DESCRIBE_INSTALLATION], harness.directory)
        print(f"{name}: {result['path']}, Python {result['python']}")
        paths.add(Path(result["path"]).resolve())
    if len(paths) == 1:
        sys.exit(f"--baseline {harness.options.baseline} imports this checkout. Pass another one.")
    print(f"Medians of {ROUND_COUNT} alternating rounds. Above 1, the checkout is faster.")
    print_header("workload | unit | checkout | baseline | median ratio | range")
    for name in STREAM_LOADERS:
        if harness.is_selected(f"ingest {name}"):
            compare_ingest(harness, interpreters, name)
    for name in LINE_STREAM_LOADERS:
        compare_queries(harness, interpreters, name)


def compare_rates(workload, unit, measure_checkout, measure_baseline):
    """Print a row for two functions that return a rate. Their order reverses in every round."""
    checkout_rates, baseline_rates = [], []
    schedule = [(measure_checkout, checkout_rates), (measure_baseline, baseline_rates)]
    for _ in range(ROUND_COUNT):
        for measure_rate, rates in schedule:
            rates.append(measure_rate())
        schedule.reverse()
    ratios = [new / old for new, old in zip(checkout_rates, baseline_rates, strict=True)]
    *median_rates, median_ratio = map(statistics.median, (checkout_rates, baseline_rates, ratios))
    ratio_range = f"{min(ratios):.2f} to {max(ratios):.2f}"
    print_row(workload, unit, *median_rates, f"{median_ratio:.2f}", ratio_range)


def compare_ingest(harness, interpreters, name):
    stream, line_counts = STREAM_LOADERS[name](), set()

    def measure_ingest(interpreter, topic, event_count):
        directory = stream.create_project(harness, topic)
        result = interpreter.measure_process([*CLI, "consume", "--until-end", "--json"], directory)
        assert (result["events"], result["refused"]) == (event_count, 0), result
        line_counts.add(result["lines"])
        assert len(line_counts) == 1, f"The line counts differ: {line_counts}"
        return event_count / result["process_cpu_seconds"]

    event_count = stream.estimate_event_count(harness.apply_scale(INGEST_LINE_COUNTS[name]))
    warm_up_count = event_count // 50 + 1
    with harness.create_topic(stream.iter_records(warm_up_count)) as topic:
        for interpreter in interpreters:  # compiles the kernels and the bytecode
            measure_ingest(interpreter, topic, warm_up_count)
    line_counts.clear()
    with harness.create_topic(stream.iter_records(event_count)) as topic:
        functions = [partial(measure_ingest, python, topic, event_count) for python in interpreters]
        compare_rates(f"ingest {name}, {event_count:,} events", "events per CPU second", *functions)


def compare_queries(harness, interpreters, name):
    """Compare `observe`, `score` and HTTP. Each version serves a model that it saved itself."""
    methods = [method for method in ("observe", "score") if harness.is_selected(f"{method} {name}")]
    includes_http = harness.is_selected(f"http {name}")
    if not (methods or includes_http):
        return
    stream = LINE_STREAM_LOADERS[name]()
    rows = stream.get_text_rows(harness.apply_scale(200_000))
    queries = [
        {trait: row[trait] for trait in stream.traits if trait in row}
        for row in random.Random(0).choices(rows, k=harness.apply_scale(40_000))
    ]
    workload = json.dumps({"traits": stream.traits, "rows": rows, "queries": queries})
    directories = {interpreter: stream.create_project(harness) for interpreter in interpreters}
    with ExitStack() as stack:
        runners = []
        for interpreter, directory in directories.items():
            (directory / "workload.json").write_text(workload)
            runners.append(
                stack.enter_context(interpreter.start_runner([LEARNER_RUNNER], directory))
            )
        for method in methods:
            functions = [partial(run_workload, method) for run_workload in runners]
            compare_rates(f"{method} {name}", "calls per CPU second", *functions)
    if not includes_http:
        return
    with ExitStack() as stack:
        functions = []
        for interpreter, directory in directories.items():
            write_queries(directory, rows)
            port, _ = stack.enter_context(interpreter.start_server([*CLI, "serve"], directory))
            run_wrk(directory, port, 1)  # fills the caches
            functions.append(partial(run_wrk, directory, port, harness.apply_scale(2)))
        compare_rates(f"http {name}", "requests per second", *functions)
