"""Runs the benchmarks. docs/benchmarks.md has the method."""

import argparse
import importlib
import os
import platform
import shutil
from pathlib import Path

from scripts.benchmarks.harness import Harness

PEER_PARTS = [
    "ingest",
    "python",
    "http",
    "decisions",
    "quality",
    "next_basket",
    "scale",
    "formats",
    "files",
    "replay",
    "shapes",
    "inputs",
    "ledger",
    "storage",
]
PARTS = [*PEER_PARTS, "regression"]


def parse_executable(name):
    if path := shutil.which(name):
        return Path(path).absolute()  # not resolved, because a virtual environment's is a symlink
    raise argparse.ArgumentTypeError(f"{name} is not an executable file")


def parse_options():
    parser = argparse.ArgumentParser("scripts/bench")
    add_argument = parser.add_argument
    add_argument("parts", nargs="*", choices=PARTS, metavar="PART", help=", ".join(PARTS))
    add_argument("--scale", type=float, default=1.0, help="a multiplier for sizes and durations")
    add_argument("--only", default="", help="run only the cases whose name contains this text")
    add_argument(
        "--data",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="for next_basket: another data set",
    )
    add_argument("--bootstrap-servers", help="use this Kafka cluster instead of starting one")
    add_argument(
        "--baseline",
        type=parse_executable,
        metavar="PYTHON",
        help="for regression: an interpreter that has another streamnb version installed",
    )
    add_argument("--wabbit-python", help=argparse.SUPPRESS)  # passed by scripts/bench
    options = parser.parse_args()
    options.parts = options.parts or (["regression"] if options.baseline else PEER_PARTS)
    if "regression" in options.parts and not options.baseline:
        parser.error("the regression part requires --baseline PYTHON")
    if not options.scale > 0:
        parser.error(f"--scale must be positive, got {options.scale}")
    return options


def main():
    options = parse_options()
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}")
    with Harness(options) as harness:
        for part in options.parts:
            print(f"\n## {part}", flush=True)
            importlib.import_module(f"scripts.benchmarks.{part}").run_benchmark(harness)
        if harness.skipped_results:
            print("\nSkipped, because Vowpal Wabbit requires python3.14 on the PATH:")
            print(*(f"- {name}" for name in harness.skipped_results), sep="\n")


if __name__ == "__main__":
    main()
