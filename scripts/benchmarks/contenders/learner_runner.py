"""Times `Learner` in any streamnb version, so it uses only the public API and Python 3.11 syntax.

Learns workload.json and saves the model. Then, for each line of standard input ("observe" or
"score"), it runs that workload and prints the calls per CPU second.
"""

import gc
import json
import sys
import time
from pathlib import Path

from streamnb import Learner

workload = json.loads(Path("workload.json").read_text())
traits, rows, queries = workload["traits"], workload["rows"], workload["queries"]


def observe_rows():
    learner = Learner("category", traits)
    for row in rows:
        learner.observe(row)
    assert learner.observations == len(rows)
    return len(rows)


def score_queries():
    assert all(trained_learner.score(query, top=5) for query in queries)
    return len(queries)


WORKLOADS = {"observe": observe_rows, "score": score_queries}
trained_learner = Learner("category", traits)
trained_learner.observe_many(rows)
trained_learner.save("snapshots")
for run_workload in WORKLOADS.values():  # compiles the kernels and fills the caches
    run_workload()
gc.freeze()
print("null", flush=True)
for line in sys.stdin:
    started_at = time.process_time()
    call_count = WORKLOADS[line.strip()]()
    print(call_count / (time.process_time() - started_at), flush=True)
