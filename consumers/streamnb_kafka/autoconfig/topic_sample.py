"""Reads a sample of fully decoded events from a topic."""

import json
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import msgspec
import numpy as np

from streamnb.errors import ConfigError, DataError, InvalidEventError
from streamnb.parsing.event_shape import EventShape
from streamnb.parsing.framing import FramedEvents, split_frames
from streamnb.parsing.record_headers import find_header_values
from streamnb.parsing.records import NULL_SIZE
from streamnb.parsing.registry_decoders import SchemaDecoder, find_common_frame
from streamnb.parsing.selectors import HEADERS_KEY
from streamnb.state.progress import Cursor
from streamnb_kafka.autoconfig.presets import CLOUDEVENTS_TYPE_HEADER
from streamnb_kafka.autoconfig.profile import Event
from streamnb_kafka.connectors.range_reader import read_range
from streamnb_kafka.context import AppContext

type _Decoder = Callable[[list[FramedEvents]], list[Event]]

_MAX_SAMPLE_EVENTS = 20_000
_MAX_PROBED_EVENTS = 100


def sample_topic(context: AppContext) -> tuple[str, list[Event]]:
    """Return the detected format, and the latest events."""
    batches_by_type = _read_batches(context)
    if not batches_by_type:
        raise DataError("--topic contains no events. Produce some, or pass a sample FILE.")
    event_format, decode = _detect_format(
        context, [batch for batches in batches_by_type.values() for batch in batches]
    )
    events = []
    for event_type, batches in batches_by_type.items():
        headers = {HEADERS_KEY: {CLOUDEVENTS_TYPE_HEADER: event_type}} if event_type else {}
        events += [event | headers for event in decode(batches)]
    return event_format, events


def _read_batches(context: AppContext) -> dict[bytes, list[FramedEvents]]:
    """Return the latest records that are not null, by the CloudEvents type in their headers."""
    batches: dict[bytes, list[FramedEvents]] = defaultdict(list)
    with context.connect_log() as log:
        ranges = log.get_offset_ranges()
        ends = {key: offsets.end for key, offsets in ranges.items() if offsets.first < offsets.end}
        starts = {
            key: Cursor(max(ranges[key].first, end - max(_MAX_SAMPLE_EVENTS // len(ends), 1)))
            for key, end in ends.items()
        }
        for _, records in read_range(log, starts, ends):
            types = np.full(len(records), b"", object)
            if records.headers is not None:
                types[:] = find_header_values(records.headers, CLOUDEVENTS_TYPE_HEADER).to_list()
            payloads, has_value = split_frames(records), records.events.sizes != NULL_SIZE
            for event_type in dict.fromkeys(types[has_value]):
                batches[event_type].append(payloads[has_value & (types == event_type)])
    return batches


def _list_payloads(batches: list[FramedEvents]) -> list[bytes]:
    return [payload for batch in batches for payload in batch.to_list()]


def decode_objects(payloads: list[bytes], event_format: str) -> list[Event]:
    """Decode JSON or MessagePack, and skip the payloads that are not valid objects."""
    events = []
    for payload in payloads:
        with suppress(ValueError, RecursionError, TypeError):
            if event_format == "msgpack":
                events.append(msgspec.msgpack.decode(payload))
            else:
                events.append(json.loads(payload))
    return [event for event in events if isinstance(event, dict)]


def _decode_batches(event_format: str, batches: list[FramedEvents]) -> list[Event]:
    return decode_objects(_list_payloads(batches), event_format)


def _detect_format(context: AppContext, batches: list[FramedEvents]) -> tuple[str, _Decoder]:
    latest = _list_payloads(batches)[-_MAX_PROBED_EVENTS:]
    for name in ("json", "msgpack"):
        if 2 * len(decode_objects(latest, name)) > len(latest):
            return name, partial(_decode_batches, name)
    if (frame := find_common_frame(batches)) is None:
        raise DataError("The events of --topic are not JSON, MessagePack, Avro or Protobuf.")
    if context.schemas is None:
        raise ConfigError("The events of --topic require a Schema Registry. Pass --registry URL.")
    try:
        event_format = context.schemas(frame.key).format
    except InvalidEventError as error:
        raise ConfigError(f"--registry: {error.reason}. Pass the producers' registry.") from None
    if event_format == "json":
        raise DataError("The events of --topic have a JSON schema, but are not JSON objects.")
    decoder = SchemaDecoder(EventShape(), event_format, context.schemas)
    return event_format, decoder.decode_dicts
