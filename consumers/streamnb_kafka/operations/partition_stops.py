"""Stored records of the partitions whose ingestion has stopped, for `status` and for servers."""

from contextlib import suppress
from functools import partial

from msgspec import Struct

from streamnb.errors import CorruptObjectError
from streamnb.spec.model_spec import ModelSpec
from streamnb.storage import envelope
from streamnb.storage.backends import Store

_PREFIX = "stops"


class PartitionStop(Struct, frozen=True):
    """The field names are stored. `cause` contains no event data."""

    source_id: str
    offset: int  # the first record that was not learned
    cause: str
    # Whether a retry must start at `offset`, even if a checkpoint passed the rejections there.
    rereads_rejections: bool = False

    def format_problem(self, spec: ModelSpec) -> str:
        return f"Learning from {spec.sources[self.source_id].name} has stopped. {self.cause}"


def load_stops(store: Store) -> dict[str, PartitionStop]:
    """Return the stops by source id. A corrupt one is omitted, so its worker writes it again."""
    stops, decode = {}, partial(envelope.convert_to_wire, wire_type=PartitionStop)
    for entry in store.list(_PREFIX):
        with suppress(CorruptObjectError):
            if content := store.get(entry.key):
                stop = envelope.unpack_envelope(content, entry.key, decode)
                stops[stop.source_id] = stop
    return stops


def save_stop(store: Store, stop: PartitionStop) -> None:
    content = envelope.pack_envelope(envelope.convert_to_builtins(stop))
    store.put(f"{_PREFIX}/{stop.source_id}", content)


def delete_stop(store: Store, source_id: str) -> None:
    store.delete(f"{_PREFIX}/{source_id}")
