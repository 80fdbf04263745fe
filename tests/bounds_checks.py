"""Runs a test function in a subprocess whose Numba kernels check array bounds."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from streamnb._jit.decorators import jit_no_alloc


def run_with_bounds_checks(module_name, function_name):
    """Call `function_name` of `module_name` with no arguments, and fail if it raises.

    An out-of-range index raises IndexError there. Kernels are compiled without the disk cache.
    """
    result = subprocess.run(
        [sys.executable, "-m", "tests.bounds_checks", module_name, function_name],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"NUMBA_BOUNDSCHECK": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, f"Exit code {result.returncode}:\n{result.stdout}{result.stderr}"


def read_element(array, index):
    return array[index]


def main(module_name, function_name):
    with pytest.raises(IndexError):  # the slice keeps an unchecked read inside the allocation
        jit_no_alloc(read_element)(np.zeros(2)[:1], 1)
    getattr(importlib.import_module(module_name), function_name)()


if __name__ == "__main__":
    main(*sys.argv[1:])
