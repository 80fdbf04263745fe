"""Numba's disk cache must notice a change to any source that a kernel inlines."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import streamnb

PROBE = """
from streamnb._jit.decorators import jit_nogil
from streamnb.probe_constants import VALUE

@jit_nogil
def get_value():
    return VALUE
"""
COMMAND = "from streamnb.probe import get_value as f; print(f(), len(f.stats.cache_hits))"


def test_a_changed_import_invalidates_a_cached_kernel(tmp_path):
    package = tmp_path / "streamnb"
    shutil.copytree(
        Path(streamnb.__file__).with_name("_jit"),
        package / "_jit",
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    (package / "__init__.py").touch()
    (package / "probe.py").write_text(PROBE)
    outputs = []
    for value in (1, 1, 22):
        (package / "probe_constants.py").write_text(f"VALUE = {value}\n")
        environment = os.environ | {"PYTHONPATH": str(tmp_path)}
        command = [sys.executable, "-c", COMMAND]
        outputs.append(subprocess.check_output(command, cwd=tmp_path, env=environment, text=True))
    assert [output.split() for output in outputs] == [["1", "0"], ["1", "1"], ["22", "0"]]
