"""The wall time of replay compared with live ingest, and of interactive commands."""

import subprocess
from datetime import UTC, datetime

from scripts.benchmarks.harness import measure_best_seconds, print_header, print_row
from scripts.benchmarks.processes import CHECKOUT, CLI
from scripts.benchmarks.streams import load_wide_stream


def run_benchmark(harness):
    def measure_command(*arguments):
        result = CHECKOUT.measure_process([*CLI, *arguments, "--json"], directory)
        return result["process_wall_seconds"]

    def run_help():
        process = CHECKOUT.start_process([*CLI, "--help"], directory, stdout=subprocess.DEVNULL)
        assert process.wait() == 0

    stream, event_count = load_wide_stream(), harness.apply_scale(4_000_000)
    print_header("command, as a whole process | seconds")
    with harness.create_topic(stream.iter_records(event_count)) as topic:
        directory = stream.create_project(harness, topic)
        seconds = measure_command("consume", "--until-end")
        print_row(f"`consume --until-end`, {event_count:,} wide events", f"{seconds:.1f}")
        seconds = measure_command("snapshots", "verify")
        print_row("`snapshots verify`, which replays them all", f"{seconds:.1f}")
        harness.produce_records(topic, stream.iter_records(event_count // 4))
        seconds = measure_command("score", "hour=9", "--at", datetime.now(UTC).isoformat())
        print_row(f"`score --at`, {event_count // 4:,} events after a snapshot", f"{seconds:.1f}")
        print_row("`score`", f"{min(measure_command('score', 'hour=9') for _ in range(3)):.2f}")
    print_row("`--help`", f"{measure_best_seconds(run_help)[0]:.2f}")
