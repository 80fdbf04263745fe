"""The results that background maintenance sends to the poll thread, through a queue."""

from typing import NamedTuple

from streamnb.state.model import Model
from streamnb.storage.objects import Generation
from streamnb_kafka.connectors.event_log import EventLog
from streamnb_kafka.runtime.live_model import LoadedShard
from streamnb_kafka.runtime.status import MaintenanceReport


class LogConnected(NamedTuple):
    log: EventLog


class ShardsLoaded(NamedTuple):
    model: Model  # the model that they were loaded for
    shards: list[LoadedShard]


class ShardSaved(NamedTuple):
    model: Model  # the model that it was copied from
    source_id: str
    offset: int


type Message = Generation | LogConnected | ShardsLoaded | ShardSaved | MaintenanceReport
