"""The model and the boxes that a server answers from."""

import time
from collections.abc import Callable
from typing import NamedTuple

from streamnb.decisions.engine import DecisionEngine
from streamnb.errors import EmptyModelError
from streamnb.scoring.scorer import Scorer
from streamnb_kafka.runtime.status import WorkerStatus

NOTHING_LEARNED = "Nothing learned yet."


class ModelSource(NamedTuple):
    """A worker's live model, or a pinned one. `get_status` returns None if there is no worker."""

    get_status: Callable[[], WorkerStatus | None] = lambda: None
    pinned_scorer: Scorer | None = None
    engine: DecisionEngine | None = None  # None in a process that answers no queries

    def find_scorer(self) -> Scorer | None:
        status = self.get_status()
        live = status and (status.superseded or status.live)
        return live.scorer if live else self.pinned_scorer

    def get_scorer(self) -> Scorer:
        """Raises EmptyModelError if no model is loaded."""
        if scorer := self.find_scorer():
            return scorer
        status = self.get_status()
        is_empty = status and any(isinstance(error, EmptyModelError) for error in status.errors)
        raise EmptyModelError(NOTHING_LEARNED if is_empty else "The model is not loaded yet.")

    def is_stale(self) -> bool:
        status = self.get_status()
        return status is not None and status.is_stale(time.monotonic())
