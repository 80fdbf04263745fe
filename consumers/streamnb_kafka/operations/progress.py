"""How an operation with several phases reports its progress."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from streamnb.progress import ProgressCallback

# Called with the description of a phase, which lasts until the context manager exits.
type ProgressTracker = Callable[[str], AbstractContextManager[ProgressCallback]]
