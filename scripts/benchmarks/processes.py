"""Starts and measures the subprocesses of a benchmark."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from scripts.servers import find_free_port, wait_until
from tests.support import is_ready

ROOT = Path(__file__).parents[2]
CLI = ("-m", "streamnb_kafka")
CORES = sorted(os.sched_getaffinity(0))
SERVER_CORE, CLIENT_CORE = CORES[0], CORES[-1]


def get_contender_arguments(module, *arguments):
    return "-m", f"scripts.benchmarks.contenders.{module}", *arguments


class Interpreter(NamedTuple):
    """A Python executable. It imports from `import_paths`, and never from its working directory."""

    executable: str | Path = sys.executable
    import_paths: tuple[Path, ...] = (ROOT, ROOT / "consumers")
    bytecode_directory: Path | None = None  # forces a bytecode cache in this directory

    def start_process(self, arguments, directory, prefix=(), **popen_options):
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, self.import_paths))}
        if self.bytecode_directory:
            environment.pop("PYTHONDONTWRITEBYTECODE", None)
            environment["PYTHONPYCACHEPREFIX"] = str(self.bytecode_directory)
        command = list(map(str, [*prefix, self.executable, "-P", *arguments]))
        return subprocess.Popen(command, cwd=directory, env=environment, **popen_options)

    def measure_process(self, arguments, directory):
        """Run a process that prints JSON. Return its fields, with the CPU and wall time added."""
        with tempfile.TemporaryFile() as error_file:
            started_at = time.perf_counter()
            with self.start_process(
                arguments, directory, stdout=subprocess.PIPE, stderr=error_file
            ) as process:
                output = process.stdout.read()
                _, status, usage = os.wait4(process.pid, 0)
                process.returncode = os.waitstatus_to_exitcode(status)
            wall_seconds = time.perf_counter() - started_at
            error_file.seek(0)
            assert process.returncode == 0, error_file.read().decode()
        result = json.loads(output)
        return (result if isinstance(result, dict) else {}) | {
            "process_cpu_seconds": usage.ru_utime + usage.ru_stime,
            "process_wall_seconds": wall_seconds,
        }

    @contextmanager
    def start_runner(self, arguments, directory):
        """Start a process that prints a JSON line when it is ready, and one for each input line.

        Once it is ready, yields a function that sends a line and returns its result.
        """
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with self.start_process(arguments, directory, **pipes) as process:

            def read_result():
                line = process.stdout.readline()
                assert line, f"{process.args} exited with code {process.wait()}"
                return json.loads(line)

            def run_workload(name=""):
                print(name, file=process.stdin, flush=True)
                return read_result()

            read_result()
            yield run_workload

    @contextmanager
    def start_server(self, arguments, directory):
        """Start a server on SERVER_CORE. Yield its port and process id once it is ready."""
        port, log_path = find_free_port(), directory / "server.log"
        arguments, prefix = [*arguments, "--port", port], ["taskset", "-c", SERVER_CORE]
        with (
            log_path.open("w") as log,
            self.start_process(arguments, directory, prefix, stdout=log, stderr=log) as process,
        ):
            try:
                wait_until(
                    lambda: process.poll() is not None or is_ready(port), "/readyz", 300, 0.02
                )
                assert process.returncode is None, log_path.read_text()
                yield port, process.pid
            finally:
                process.terminate()


CHECKOUT = Interpreter()


def measure_contender(name, directory, *arguments):
    """Run the contender "module.function" in a subprocess, and return its result."""
    return CHECKOUT.measure_process(
        get_contender_arguments(*name.split("."), *arguments), directory
    )


def compare_contenders(names, directory, *arguments, round_count=1):
    """Return each contender's result with the least CPU time. All must compute the same counts."""
    results = {name: [] for name in names}
    for _ in range(round_count):
        for name in names:
            shutil.rmtree(directory / "snapshots", ignore_errors=True)
            results[name].append(measure_contender(name, directory, *arguments))
    digests = {(name, result["digest"]) for name in names for result in results[name]}
    assert len({digest for _, digest in digests}) == 1, f"The counts differ: {digests}"
    return [min(results[name], key=lambda result: result["cpu_seconds"]) for name in names]
