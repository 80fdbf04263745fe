"""Measures the throughput of a route with wrk."""

import json
import random
import re
import subprocess

from scripts.benchmarks.processes import CLIENT_CORE

QUERY_COUNT = 20_000
LUA_SCRIPT = """local requests, index = {}, 0
init = function()
  for body in io.lines("queries.jsonl") do
    local headers = {["Content-Type"] = "application/json"}
    requests[#requests + 1] = wrk.format("POST", "PATH", headers, body)
  end
end
request = function() index = index % #requests + 1; return requests[index] end
"""


def write_queries(directory, rows):
    """Write wrk's script and request bodies, sampled from `rows`. Return the bodies."""
    bodies = []
    for row in random.Random(0).choices(rows, k=QUERY_COUNT):
        traits = {name: value for name, value in row.items() if name != "category"}
        bodies.append(json.dumps({"traits": traits, "top": 5}))
    write_requests(directory, "/v1/score", bodies)
    return bodies


def write_requests(directory, path, bodies):
    (directory / "queries.jsonl").write_text("\n".join(bodies))
    (directory / "post.lua").write_text(LUA_SCRIPT.replace("PATH", path))


def run_wrk(directory, port, duration_seconds):
    """Return the requests per second of one run, with the queries in `directory`."""
    command = f"taskset -c {CLIENT_CORE} wrk -t1 -c32 -d{duration_seconds}s -s post.lua".split()
    output = subprocess.check_output(
        [*command, f"http://127.0.0.1:{port}"], cwd=directory, text=True
    )
    assert "Non-2xx" not in output, output
    return float(re.search(r"Requests/sec:\s*([\d.]+)", output)[1])


def measure_request_rate(harness, directory, port):
    """Return the requests per second of the better of two runs."""
    return max(run_wrk(directory, port, harness.apply_scale(3)) for _ in range(2))
