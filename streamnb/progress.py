"""The callback by which long operations report their progress."""

from collections.abc import Callable

type ProgressCallback = Callable[[int, int], None]  # completed and total; a total of 0 is unknown


def ignore_progress(completed: int, total: int) -> None:
    """The default ProgressCallback."""
