"""Decodes Avro and Protobuf events, each with its writer's schema, which may change at any time."""

from collections import defaultdict
from functools import cache
from itertools import chain
from typing import Any

import msgspec
import numpy as np

from streamnb.errors import ConfigError, InvalidEventError, import_extra
from streamnb.parsing.event_shape import EventShape
from streamnb.parsing.framing import Frame, FramedEvents
from streamnb.parsing.schemas import TYPE_NAME_KEY, PayloadReader, SchemaSource
lazy from streamnb.parsing.avro_reader import create_avro_reader
lazy from streamnb.parsing.protobuf_reader import create_protobuf_reader
lazy from streamnb.parsing.protobuf_values import convert_messages, convert_to_python

_PACKAGES = {"avro": "fastavro", "protobuf": "google.protobuf"}


class SchemaDecoder:
    """An empty `shape` selects every field."""

    def __init__(self, shape: EventShape, format: str, registry: SchemaSource | None) -> None:
        self._shape, self._format, self._registry = shape, format, registry
        self._get_reader = cache(self._create_reader)  # an unknown id is looked up again

    def decode_structs(self, payloads: FramedEvents) -> tuple[list[Any], list[int]]:
        """Return a struct or an InvalidEventError for each payload, and the rows of the errors."""
        events = self.decode_values(payloads)
        groups: dict[type, list[int]] = defaultdict(list)
        for row, event in enumerate(events):
            groups[type(event)].append(row)
        error_rows = groups.pop(InvalidEventError, [])
        for rows in groups.values():
            structs = self._convert_to_structs([events[row] for row in rows])
            for row, struct in zip(rows, structs, strict=True):
                events[row] = struct
        return events, error_rows

    def decode_dicts(self, batches: list[FramedEvents]) -> list[dict[str, Any]]:
        """Return the valid events as plain dicts, with TYPE_NAME_KEY if it varies."""
        values = chain.from_iterable(map(self.decode_values, batches))
        events = [value for value in values if not isinstance(value, InvalidEventError)]
        if self._format == "protobuf":
            pairs = ((convert_to_python(event), event.DESCRIPTOR.name) for event in events)
            events = [e | {TYPE_NAME_KEY: name} for e, name in pairs if isinstance(e, dict)]
        if len({event[TYPE_NAME_KEY] for event in events}) == 1:
            for event in events:
                del event[TYPE_NAME_KEY]
        return list(map(_discard_errors, events))

    def decode_values(self, payloads: FramedEvents) -> list[Any]:
        """Return a dict, a Protobuf message or an InvalidEventError for each payload."""
        indexes, events = payloads.frame_indexes.tolist(), []
        readers = {index: self._find_reader(payloads.frames[index]) for index in set(indexes)}
        for index, payload in zip(indexes, payloads.to_list(), strict=True):
            try:
                events.append(readers[index](payload))
            except Exception:  # both libraries raise arbitrary types for malformed input
                reason = f"the event is not valid {self._format} for its schema"
                events.append(InvalidEventError(reason))
        return events

    def _convert_to_structs(self, events: list[Any]) -> list[Any]:
        if self._format == "protobuf":
            return convert_messages(events, self._shape)
        try:
            return self._shape.convert_mappings(events)
        except msgspec.ValidationError:
            return list(map(self._shape.build_struct, events))

    def _find_reader(self, frame: Frame | None) -> PayloadReader:
        try:
            return self._get_reader(frame)
        except InvalidEventError as error:
            return _create_rejecting_reader(error.reason)

    def _create_reader(self, frame: Frame | None) -> PayloadReader:
        if self._registry is None:
            raise ConfigError(f"{self._format} events need a Schema Registry: set [registry] url.")
        if frame is None:
            return _create_rejecting_reader("the event has no schema id in its prefix or headers")
        schema = self._registry(frame.key)
        if schema.format != self._format:
            reason = f"schema {frame.key.id} is {schema.format}, not {self._format}"
            return _create_rejecting_reader(reason)
        import_extra(_PACKAGES[self._format], self._format)
        if self._format == "avro":
            return create_avro_reader(schema, self._shape)
        return create_protobuf_reader(schema, frame)


def _create_rejecting_reader(reason: str) -> PayloadReader:
    return lambda payload: InvalidEventError(reason)


def _discard_errors(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _discard_errors(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_discard_errors, value))
    return None if isinstance(value, InvalidEventError) else value


def find_common_frame(batches: list[FramedEvents]) -> Frame | None:
    """Return the most frequent frame, or None if no record has one.

    `frame.key.id_type` is the framing, and a SchemaSource gives the format of `frame.key`.
    """
    counts = defaultdict[Frame, int](int)
    for batch in batches:
        frame_counts = np.bincount(batch.frame_indexes, minlength=len(batch.frames)).tolist()
        for frame, count in zip(batch.frames, frame_counts, strict=True):
            if frame and count:
                counts[frame] += count
    return max(counts, key=counts.__getitem__, default=None)
