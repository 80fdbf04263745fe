"""A writer's schema, as a registry supplies it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from streamnb.parsing.framing import SchemaKey

TYPE_NAME_KEY = "@type"  # selects the name of an event's Avro record or Protobuf message


class Schema(NamedTuple):
    format: str  # "avro", "protobuf" or "json"
    # The name and text of each file, dependencies first. A Protobuf text is source code or a
    # base64 descriptor.
    files: list[tuple[str, str]]


# Raises InvalidEventError for an id that does not exist, and ServiceUnavailableError if that is
# unknown.
type SchemaSource = Callable[[SchemaKey], Schema]
type PayloadReader = Callable[[bytes], Any]  # raises any exception for a malformed payload
