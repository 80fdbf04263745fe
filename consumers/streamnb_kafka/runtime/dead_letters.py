"""Holds dead letters until a checkpoint stores them, and then forwards them to a topic."""

import logging
import math
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping

from streamnb.errors import StreamnbError
from streamnb.storage.objects import DeadLetter

logger = logging.getLogger("streamnb")
MAX_UNSENT_LETTERS = 10_000
SEND_RETRY_SECONDS = 60.0


class DeadLetterQueue:
    """The unsaved dead letters of one model. Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._letters = defaultdict[str, set[DeadLetter]](set)  # by source id

    def add(self, source_id: str, letters: Iterable[DeadLetter]) -> None:
        """Call this before the shard's cursor passes `letters`."""
        with self._lock:
            self._letters[source_id].update(letters)

    def list_before(self, offsets: Mapping[str, int]) -> list[DeadLetter]:
        with self._lock:
            return sorted(
                letter
                for source_id, offset in offsets.items()
                for letter in self._letters[source_id]
                if letter.offset < offset
            )

    def remove(self, letters: Iterable[DeadLetter]) -> None:
        with self._lock:
            for letter in letters:
                self._letters[letter.source_id].discard(letter)


class DeadLetterForwarder:
    """Passes stored letters to `send`. It retries the latest MAX_UNSENT_LETTERS that failed."""

    def __init__(
        self, send: Callable[[list[DeadLetter]], None], clock: Callable[[], float]
    ) -> None:
        self._send, self._clock = send, clock
        self._unsent = deque[DeadLetter](maxlen=MAX_UNSENT_LETTERS)
        self._retry_at = -math.inf
        self.problem: str | None = None

    def forward_letters(self, letters: list[DeadLetter]) -> None:
        if (self._unsent or letters) and self._clock() >= self._retry_at:
            try:
                self._send([*self._unsent, *letters])
            except StreamnbError as error:
                problem = f"{error} Counts are still saved, and the store has the dead letters."
                if problem != self.problem:
                    logger.warning("%s", problem)
                self.problem, self._retry_at = problem, self._clock() + SEND_RETRY_SECONDS
            else:
                self._unsent.clear()
                self.problem = None
                return
        self._unsent.extend(letters)
