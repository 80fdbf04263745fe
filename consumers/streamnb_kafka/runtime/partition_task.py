"""The life cycle of one partition in a worker. Only the poll thread uses these objects."""

import logging
import math
from collections.abc import Iterable
from enum import Enum, auto

from streamnb.state.progress import Cursor
from streamnb_kafka.connectors.event_log import EventLog

logger = logging.getLogger("streamnb")


class TaskState(Enum):
    ASSIGNED = auto()  # paused, until any stop is due for a retry and its shard is loaded
    RUNNING = auto()  # the log delivers the records after the shard's cursor
    REVOKED = auto()  # another worker owns it, and its shard may still need a checkpoint


_TRANSITIONS = {
    TaskState.ASSIGNED: {TaskState.ASSIGNED, TaskState.RUNNING, TaskState.REVOKED},
    TaskState.RUNNING: {TaskState.ASSIGNED, TaskState.REVOKED},
    TaskState.REVOKED: {TaskState.ASSIGNED, TaskState.REVOKED},
}


class PartitionTask:
    def __init__(self, stream_id: str) -> None:
        self.stream_id, self.state = stream_id, TaskState.ASSIGNED
        self.poll_count = 0  # since the last transition

    def set_state(self, state: TaskState) -> None:
        if state not in _TRANSITIONS[self.state]:
            raise RuntimeError(
                f"{self.stream_id} cannot go from {self.state.name} to {state.name}."
            )
        self.state, self.poll_count = state, 0


class TaskSet:
    """The tasks of a worker, kept consistent with the positions of its log."""

    def __init__(self, log: EventLog) -> None:
        self.log = log
        self.has_assignment = False
        self._tasks: dict[str, PartitionTask] = {}

    def list_streams(self, *states: TaskState) -> list[str]:
        return [task.stream_id for task in self._tasks.values() if task.state in states]

    def is_running(self, stream_id: str) -> bool:
        return stream_id in self._tasks and self._tasks[stream_id].state is TaskState.RUNNING

    def get_poll_count(self, stream_id: str) -> int:
        return self._tasks[stream_id].poll_count

    @property
    def min_poll_count(self) -> float:
        """The polls since the latest seek, or infinity if no task is running."""
        running = (task for task in self._tasks.values() if task.state is TaskState.RUNNING)
        return min((task.poll_count for task in running), default=math.inf)

    def update_assignment(self) -> set[str]:
        """Apply any rebalance, which pauses every assigned stream. Return the revoked streams."""
        if (stream_ids := self.log.take_assignment()) is None:
            return set()
        owned = set(self.list_streams(TaskState.ASSIGNED, TaskState.RUNNING))
        if stream_ids != owned or not self.has_assignment:
            logger.info("Reading %d partitions.", len(stream_ids))
        self.has_assignment = True
        for stream_id in sorted(stream_ids | owned):
            task = self._tasks.setdefault(stream_id, PartitionTask(stream_id))
            task.set_state(TaskState.ASSIGNED if stream_id in stream_ids else TaskState.REVOKED)
        return owned - stream_ids

    def start(self, stream_id: str, cursor: Cursor) -> None:
        self.log.seek(stream_id, cursor)
        self._tasks[stream_id].set_state(TaskState.RUNNING)

    def suspend(self, stream_ids: Iterable[str] | None = None) -> None:
        """Pause running tasks, by default all, so that they seek to their shard's cursor again."""
        for stream_id in filter(self.is_running, self._tasks if stream_ids is None else stream_ids):
            self.log.pause(stream_id)
            self._tasks[stream_id].set_state(TaskState.ASSIGNED)

    def record_poll(self) -> None:
        for task in self._tasks.values():
            task.poll_count += 1
