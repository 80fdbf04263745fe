"""streamnb as a contender."""

import io
import json
import sys
import threading
from contextlib import redirect_stdout

import kafka  # noqa: F401 (streamnb imports it lazily, which would be timed)

from scripts.benchmarks.contenders.measurement import Timer, hash_counts, run_contender
from streamnb import Learner
from streamnb_kafka.cli.main import main as run_cli
from streamnb_kafka.config import load_config
from streamnb_kafka.context import AppContext
from streamnb_kafka.runtime.status import CONSUME
from streamnb_kafka.runtime.supervisor import compile_kernels
from streamnb_kafka.services import consume_log


def hash_stored_counts(config):
    learner = Learner.load("snapshots")
    return hash_counts(
        (trait, *cell, count)
        for trait in config["model"]["traits"]
        for cell, count in learner.factor(trait).counts().items()
    )


def consume_topic(config):
    """Consume to the end of the topic. `cpu_seconds` excludes `fit_cpu_seconds`."""
    timer = Timer()
    context = AppContext(load_config())
    status = consume_log(context, CONSUME, threading.Event(), on_progress=lambda *_: None)
    usage, report = timer.read_usage(), status.maintenance
    return usage | {
        "cpu_seconds": usage["cpu_seconds"] - report.fit_cpu_seconds,
        "fit_cpu_seconds": report.fit_cpu_seconds,
        "max_pause_seconds": report.max_copy_seconds,
        "event_count": status.counters.record_count,
    }


def consume_and_hash(config, event_count):
    result = consume_topic(config)
    assert result["event_count"] == int(event_count), result
    return result | {"digest": hash_stored_counts(config)}


def run_command(*arguments):
    """Return the command's standard output."""
    sys.argv, output = ["streamnb", *arguments], io.TextIOWrapper(io.BytesIO(), write_through=True)
    try:
        with redirect_stdout(output):
            run_cli()
    except SystemExit as error:
        if error.code:
            raise
    return output.buffer.getvalue()


def learn_file(config, path):
    timer = Timer()
    run_command("learn", path)
    return timer.read_usage() | {"digest": hash_stored_counts(config)}


def report_experiment(config):
    timer = Timer()
    return json.loads(run_command("experiment", "report", "--json")) | timer.read_usage()


if __name__ == "__main__":
    compile_kernels(True, has_ledger=bool(load_config().events.ledger_key))
    run_contender(globals())
