"""Logging and progress on standard error, and signal handling."""

import json
import logging
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

lazy from numba.core import event
lazy from rich import console, markup, progress

from streamnb.progress import ProgressCallback
from streamnb_kafka.cli.rendering import escape_line, escape_multiline
lazy from streamnb.normalization.timestamps import format_timestamp

logger = logging.getLogger("streamnb")
_PROGRESS_LOG_INTERVAL_SECONDS = 5.0


class _TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        return prefix + escape_multiline(super().format(record))


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": format_timestamp(round(record.created, 3)),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": super().format(record),
        }
        return json.dumps(fields)


def configure_logging(json_logs: bool = False) -> None:
    """Log to standard error. `json_logs` selects JSON Lines, unless that is a terminal."""
    handler = logging.StreamHandler()
    is_json = json_logs and not sys.stderr.isatty()
    handler.setFormatter(_JsonFormatter() if is_json else _TextFormatter())
    logging.basicConfig(handlers=[handler], level=logging.ERROR, force=True)
    logger.setLevel(logging.INFO)
    # kafka-python logs every retry. The connectors report the errors that need action.
    logging.getLogger("kafka").propagate = False
    _register_compile_listener()


@cache
def _register_compile_listener() -> None:
    """Log the first compilation of a kernel. Only the first call in a process has an effect."""

    class CompileListener(event.Listener):  # type: ignore[misc]
        has_logged = False

        def on_start(self, _: object) -> None:
            if not self.has_logged:
                self.has_logged = True
                logger.info("Compiling kernels. This can take minutes, and the result is cached.")

        def on_end(self, _: object) -> None:
            pass

    event.register("numba:compile", CompileListener())


@contextmanager
def track_progress(description: str) -> Iterator[ProgressCallback]:
    """Yield a callback that updates a progress bar on a terminal, or else logs periodically."""
    if not sys.stderr.isatty():
        logged_at = time.monotonic()

        def log_progress(completed: int, total: int) -> None:
            nonlocal logged_at
            if time.monotonic() - logged_at >= _PROGRESS_LOG_INTERVAL_SECONDS:
                suffix = f" of {total:,}" if total else ""
                logger.info("%s: %s%s", description, f"{completed:,}", suffix)
                logged_at = time.monotonic()

        yield log_progress
        return
    columns = *progress.Progress.get_default_columns(), progress.MofNCompleteColumn()
    stderr = console.Console(stderr=True)
    with progress.Progress(*columns, console=stderr, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(markup.escape(escape_line(description)), total=None)
        yield lambda completed, total: bar.update(task, completed=completed, total=total or None)


def install_stop_handlers() -> threading.Event:
    """Return an event that the first SIGINT or SIGTERM sets. A second one ends the process."""
    stop = threading.Event()

    def handle_signal(number: int, frame: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        threading.Thread(target=stop.set).start()  # the interrupted code may hold the event's lock

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handle_signal)
    return stop
