"""Reads Protobuf payloads. A schema has many message types, and each vendor selects one its way."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from google.protobuf.message_factory import GetMessageClass

from streamnb.parsing.framing import Frame
from streamnb.parsing.protobuf_schemas import build_descriptor
from streamnb.parsing.schemas import PayloadReader, Schema


def create_protobuf_reader(schema: Schema, frame: Frame) -> PayloadReader:
    """Return a reader of messages. Raises ConfigError if the schema is invalid."""
    file, pool = build_descriptor(schema)
    paths = dict(_iter_message_paths(file.message_type, file.package, ()))
    parsers: dict[str, Any] = {
        name: GetMessageClass(pool.FindMessageTypeByName(name)).FromString for name in paths
    }
    if frame.key.id_type == "Glue id":  # the index of the type, in order of full name
        indexes = enumerate(sorted(parsers))
        return _create_prefix_reader({_encode_varint(i): parsers[name] for i, name in indexes})
    # Confluent: a count and that many indexes, as zigzag varints. A count of 0 means the first.
    by_path: dict[bytes, PayloadReader] = {
        b"".join(_encode_varint(2 * number) for number in (len(path), *path)): parsers[name]
        for name, path in paths.items()
    }
    by_path[b"\0"] = first_parser = next(iter(parsers.values()), _reject_payload)
    # Apicurio: a length-delimited message with the type's simple name. Outer types take precedence.
    names = sorted(paths, key=lambda name: -len(paths[name]))
    by_name = {name.rpartition(".")[2].encode(): parsers[name] for name in names}
    by_reference = {_delimit(b"\n" + _delimit(name)): parse for name, parse in by_name.items()}
    if (selector := frame.message_selector) is None:
        return _create_prefix_reader(by_path | by_reference)
    if frame.key.id_type in ("id", "guid"):
        return by_path.get(selector, _reject_payload)
    default = by_name.get(selector, _reject_payload) if selector else first_parser
    return _create_prefix_reader(by_reference, default)


def _reject_payload(payload: bytes) -> Any:
    raise ValueError("the payload selects no message type of its schema")


def _create_prefix_reader(
    parsers: dict[bytes, Any], default: PayloadReader = _reject_payload
) -> PayloadReader:
    """Return a reader that uses the parser of the longest matching prefix, or else `default`."""
    sizes_by_first_byte = defaultdict[bytes, list[int]](list)
    for prefix in sorted(parsers, key=len, reverse=True):
        if len(prefix) not in (sizes := sizes_by_first_byte[prefix[:1]]):
            sizes.append(len(prefix))

    def read_message(payload: bytes) -> Any:
        for size in sizes_by_first_byte.get(payload[:1], ()):
            if parse := parsers.get(payload[:size]):
                return parse(payload[size:])
        return default(payload)

    return read_message


def _iter_message_paths(
    messages: Any, scope: str, path: tuple[int, ...]
) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Yield the full name and the indexes of each message type, including nested ones."""
    for index, message in enumerate(messages):
        name = f"{scope}.{message.name}".lstrip(".")
        yield name, (*path, index)
        yield from _iter_message_paths(message.nested_type, name, (*path, index))


def _encode_varint(number: int) -> bytes:
    if number < 0x80:
        return bytes([number])
    return bytes([number & 0x7F | 0x80]) + _encode_varint(number >> 7)


def _delimit(data: bytes) -> bytes:
    return _encode_varint(len(data)) + data
