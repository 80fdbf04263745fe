"""The long-running processes: a worker, a server, or both."""

import ctypes
import gc
import logging
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import NamedTuple

from msgspec.structs import replace

from streamnb import limits
from streamnb.errors import DataError, ServiceUnavailableError, TransientError
from streamnb.progress import ProgressCallback
from streamnb.scoring.scorer import Scorer
from streamnb_kafka.config import Config, ServeSettings
from streamnb_kafka.connectors.event_log import EventLog
from streamnb_kafka.context import AppContext
from streamnb_kafka.http.auth import AccessPolicy
from streamnb_kafka.http.model_source import ModelSource
from streamnb_kafka.runtime.status import SERVE, Role, WorkerStatus
from streamnb_kafka.runtime.store_guard import guard_store
from streamnb_kafka.runtime.supervisor import (
    RETRY_DELAY_SECONDS,
    EndOfLog,
    compile_kernels,
    run_worker,
)
from streamnb_kafka.runtime.worker import Worker, WorkerOptions
lazy from streamnb_kafka.http.app import App
lazy from streamnb_kafka.http.server import bind_socket, run_server
lazy from streamnb_kafka.operations.dead_letters import open_topic_writer
lazy from streamnb_kafka.operations.decide import create_engine

logger = logging.getLogger("streamnb")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h


class Listener(NamedTuple):
    socket: socket.socket
    access: AccessPolicy

    @classmethod
    def open(cls, settings: ServeSettings, host: str | None, port: int | None) -> Listener:
        """Bind the configured address, unless `host` or `port` overrides it."""
        port = settings.port if port is None else port
        settings = replace(settings, host=host or settings.host, port=port)
        access = AccessPolicy(settings)  # validates the settings before the socket is bound
        return cls(bind_socket(settings.host, settings.port), access)

    @property
    def url(self) -> str:
        host, port = self.socket.getsockname()[:2]
        return f"http://{f'[{host}]' if ':' in host else host}:{port}"

    @contextmanager
    def serve_model(
        self, config: Config, source: ModelSource, serves_queries: bool = True
    ) -> Iterator[None]:
        """On exit, the last requests are completed, and then their decisions are logged."""
        with create_engine(config) if serves_queries else nullcontext() as engine:
            logger.info("Listening on %s", self.url)
            app = App(self.access, source._replace(engine=engine), serves_queries)
            with run_server(app, self.socket):
                yield


def configure_allocator() -> None:
    """Make glibc reuse heap memory for each chunk's buffers, and unmap large arrays when freed.

    By default, the heap retains each array below 32 MiB that a growing table has replaced.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):  # macOS has none
        mallopt(_M_MMAP_THRESHOLD, 4 * limits.MIB)
        mallopt(_M_TRIM_THRESHOLD, 48 * limits.MIB)


def consume_log(
    context: AppContext,
    role: Role,
    stop: threading.Event,
    listener: Listener | None = None,
    skip_bad_events: bool = False,
    accept_gaps: bool = False,
    on_progress: ProgressCallback | None = None,
) -> WorkerStatus:
    """Learn and checkpoint until `stop` is set or, with `on_progress`, until the log ends."""
    configure_allocator()
    context = guard_store(context)
    worker: Worker | None = None  # health checks are served before it exists
    with ExitStack() as stack:
        if listener:
            source = ModelSource(lambda: worker.status if worker else None)
            stack.enter_context(listener.serve_model(context.config, source, role.serves_queries))
        options = WorkerOptions(skip_bad_events, accept_gaps)
        logged_message = ""
        while not worker:
            try:
                worker, log = _start_worker(context, role, options, stack)
            except ServiceUnavailableError as error:
                # Boxes can be filled without a model, so their server waits for the services.
                if not (role.serves_queries and context.config.boxes):
                    raise
                if str(error) != logged_message:
                    logger.warning("%s Retrying.", logged_message := str(error))
                if stop.wait(RETRY_DELAY_SECONDS):
                    return Worker(context, None, SERVE).status
        gc.freeze()  # the loaded objects are permanent, so the collector need not scan them
        run_worker(worker, stop, on_progress and EndOfLog(worker, log, on_progress))
    return worker.status


def _start_worker(
    context: AppContext, role: Role, options: WorkerOptions, stack: ExitStack
) -> tuple[Worker, EventLog]:
    """Connect and load the model. On success, `stack` closes the connections."""
    with ExitStack() as attempt:
        log = attempt.enter_context(context.connect_log())
        if context.config.kafka and context.config.kafka.dead_letter_topic:
            options = options._replace(
                send_dead_letters=attempt.enter_context(open_topic_writer(context))
            )
        compile_kernels(role.serves_queries, bool(context.config.events.ledger_key))
        (worker := Worker(context, log, role, options)).start()
        stack.push(attempt.pop_all())
    return worker, log


def serve_live_model(
    context: AppContext, listener: Listener, stop: threading.Event, follows_log: bool
) -> None:
    """Serve without writing to the store. It starts even if that or the log is down."""
    configure_allocator()
    context = guard_store(context)
    worker: Worker | None = None
    source = ModelSource(lambda: worker.status if worker else None)
    with listener.serve_model(context.config, source), ExitStack() as stack:
        compile_kernels(True, has_ledger=follows_log and bool(context.config.events.ledger_key))
        options = WorkerOptions()
        if follows_log and context.config.has_log:
            options = WorkerOptions(connect_log=lambda: stack.enter_context(context.connect_log()))
        worker = Worker(context, None, SERVE, options)
        with suppress(TransientError, DataError):  # maintenance retries, and reports the cause
            worker.start()
        gc.freeze()
        run_worker(worker, stop)


def serve_pinned_model(
    config: Config, scorer: Scorer, listener: Listener, stop: threading.Event
) -> None:
    compile_kernels(serves_queries=True)
    with listener.serve_model(config, ModelSource(pinned_scorer=scorer)):
        gc.freeze()
        stop.wait()
