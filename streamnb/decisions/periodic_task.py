"""A background thread that also runs in a forked process, such as a web server's worker."""

import threading
from collections.abc import Callable


class PeriodicTask:
    """Calls `function` every `interval_seconds`, and once more when it is stopped."""

    def __init__(self, name: str, function: Callable[[], None], interval_seconds: float) -> None:
        self._name, self._function, self._interval_seconds = name, function, interval_seconds
        self._stop, self._lock = threading.Event(), threading.Lock()
        self._thread = threading.Thread()

    def ensure_started(self, before_start: Callable[[], None] = lambda: None) -> None:
        """Start the thread, unless it runs in this process or was stopped."""
        if not self._thread.is_alive():
            with self._lock:
                if not (self._thread.is_alive() or self._stop.is_set()):
                    before_start()
                    self._thread = threading.Thread(target=self._run, name=self._name, daemon=True)
                    self._thread.start()

    def _run(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._stop.wait(self._interval_seconds)
            self._function()

    def stop(self, timeout_seconds: float) -> None:
        self._stop.set()
        if self._thread.is_alive():
            self._thread.join(timeout_seconds)
