"""A Numba disk cache that is invalidated by every source file that a kernel can depend on.

Numba's own cache checks only the file that defines a kernel, although the compiled code also
contains the kernels and constants that it imports.
"""

import hashlib
import re
from functools import cache
from pathlib import Path
from typing import Any

from numba.core.caching import FunctionCache

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_IMPORT = re.compile(rb"^from streamnb([\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


@cache
def _find_imported_files(path: Path) -> list[Path]:
    candidates = []
    for module, names in _IMPORT.findall(path.read_bytes()):
        target = _PACKAGE_DIRECTORY.joinpath(*module.decode().split("."))
        if target.is_dir():
            candidates += [target / name for name in re.findall(r"\w+", names.decode())]
        else:
            candidates.append(target)
    return [file for name in candidates if (file := name.with_suffix(".py")).is_file()]


@cache
def hash_kernel_sources(path: Path) -> bytes:
    """Return a digest of the module at `path` and of the core modules it transitively imports."""
    digest = hashlib.sha256(path.read_bytes())
    for imported_path in _find_imported_files(path):
        digest.update(hash_kernel_sources(imported_path))
    return digest.digest()


class KernelCache(FunctionCache):  # type: ignore[misc]
    """Raises RuntimeError if no cache directory is writable."""

    def __init__(self, function: Any) -> None:
        super().__init__(function)
        self._cache_file._source_stamp = hash_kernel_sources(Path(function.__code__.co_filename))
