"""Tracks the operations that are failing and will be retried."""

import logging
from collections.abc import Callable

from streamnb.errors import (
    CorruptObjectError,
    EmptyModelError,
    LogGapError,
    ServiceUnavailableError,
    StreamnbError,
)
from streamnb_kafka.runtime.status import Role

logger = logging.getLogger("streamnb")


class RetryTracker:
    """Logs each distinct error once. Use it on one thread at a time."""

    def __init__(self, role: Role) -> None:
        self._retryable: tuple[type[StreamnbError], ...] = (ServiceUnavailableError,)
        if not role.saves_shards:  # a server waits for a worker to resolve these
            self._retryable += (LogGapError, CorruptObjectError, EmptyModelError)
        self._serves_queries = role.serves_queries
        self.errors: dict[str, StreamnbError] = {}  # by operation name

    def try_operation(
        self, name: str, operation: Callable[[], object], has_model: bool = False
    ) -> bool:
        """Call `operation`; return False if it raises a retryable error.

        A server that `has_model` retries every StreamnbError, so that it continues to score.
        """
        retryable = (StreamnbError,) if has_model and self._serves_queries else self._retryable
        try:
            operation()
        except retryable as error:
            if str(self.errors.get(name)) != str(error):
                logger.warning("%s Retrying.", error)
            self.errors[name] = error.with_traceback(None)
            return False
        if self.errors.pop(name, None):
            logger.info("Recovered: %s works again.", name)
        return True
