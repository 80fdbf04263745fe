"""Timing and result verification for contenders that read a topic or a file.

A timer starts after the imports. It stops when the counts are complete and, for streamnb, saved.
"""

import hashlib
import json
import re
import sys
import time
import tomllib
from pathlib import Path


def read_peak_mib(process_id="self", field="VmHWM"):
    status = Path(f"/proc/{process_id}/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+)", status)[1]) / 1024


class Timer:
    def __init__(self):
        self._cpu_start, self._wall_start = time.process_time(), time.perf_counter()

    def read_usage(self):
        return {
            "cpu_seconds": time.process_time() - self._cpu_start,
            "wall_seconds": time.perf_counter() - self._wall_start,
            "peak_mib": read_peak_mib(),
            "resident_mib": read_peak_mib(field="VmRSS"),
        }


def hash_counts(cells):
    """Return an order-independent digest of (trait, value, category, count) tuples."""
    texts = sorted(
        f"{trait}|{value}|{category}|{int(count)}"
        for trait, value, category, count in cells
        if count > 0 and value not in (None, "")
    )
    assert texts, "No line was counted."
    return hashlib.sha256("\n".join(texts).encode()).hexdigest()


def run_contender(functions):
    """Call the function named by the first argument, and print its result as JSON.

    The function receives the configuration and the remaining arguments.
    """
    name, *arguments = sys.argv[1:]
    config = tomllib.loads(Path("streamnb.toml").read_text())
    print(json.dumps(functions[name](config, *arguments)))
