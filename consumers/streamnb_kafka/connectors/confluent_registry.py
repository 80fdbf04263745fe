"""Fetches schemas through the REST API of Confluent's Schema Registry."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import quote

from msgspec import Struct, json

from streamnb.errors import ServiceUnavailableError
from streamnb.parsing.framing import SchemaKey
from streamnb.parsing.schemas import Schema
from streamnb_kafka.connectors.registry_http import AccessDeniedError, RegistryConnection

SCHEMA_NOT_FOUND = 40403
_CONTEXT_PREFIX = re.compile(r":\.[^:]*:")  # of a qualified subject


class _Reference(Struct):
    name: str
    subject: str
    version: int


class _Entry(Struct, rename="camel"):
    schema: str
    schema_type: str | None = None
    subject: str | None = None
    references: list[_Reference] | None = None


class ConfluentRegistry:
    id_types = ("id", "guid")

    def __init__(self, connection: RegistryConnection, context: str | None) -> None:
        self._connection = connection
        self._context = f":.{context.strip(':.')}:" if context else ""

    def fetch_schema(self, key: SchemaKey) -> Schema | None:
        entry = self._fetch_by_guid(key) if key.id_type == "guid" else self._fetch_by_id(key)
        if entry is None:
            return None
        imports: dict[str, str] = {}
        self._add_references(entry, self._context, imports)
        files = [*imports.items(), (f"schema-{key.id}", entry.schema)]
        return Schema((entry.schema_type or "AVRO").lower(), files)

    def _fetch_by_id(self, key: SchemaKey) -> _Entry | None:
        """Send the topic's subject, from which the registry finds the context of the id."""
        if int(key.id) >= 2**31:
            return None
        path = f"schemas/ids/{key.id}"
        # With another subject name strategy, that subject may be unknown or forbidden.
        with suppress(AccessDeniedError):
            subject = f"{self._context}{key.topic}-value"
            if key.topic and (entry := self._fetch_entry(path, subject=subject)):
                return entry
        query: dict[str, Any] = {"subject": self._context} if self._context else {}
        return self._fetch_entry(path, **query)

    def _fetch_by_guid(self, key: SchemaKey) -> _Entry | None:
        # A registry without GUIDs lacks this path, so check separately that it is a registry.
        if (entry := self._fetch_entry(f"schemas/guids/{key.id}", lambda error: True)) is None:
            self._connection.fetch("schemas/types", json.Decoder(list[str]).decode)
        return entry

    def _add_references(self, entry: _Entry, context: str, imports: dict[str, str]) -> None:
        """Add the schemas that `entry` transitively references to `imports`, dependencies first."""
        context = _find_context(entry.subject or "") or context
        for reference in entry.references or ():
            if reference.name not in imports:
                own_context = _find_context(reference.subject)
                subject = reference.subject if own_context else context + reference.subject
                path = f"subjects/{quote(subject, safe='')}/versions/{reference.version}"
                if (referenced := self._fetch_entry(path, deleted="true")) is None:
                    raise ServiceUnavailableError(
                        f"The Schema Registry at {self._connection.url} lacks the referenced"
                        f" schema {path}."
                    )
                self._add_references(referenced, own_context or context, imports)
                imports[reference.name] = referenced.schema

    def _fetch_entry(
        self,
        path: str,
        is_not_found: Callable[[dict[str, Any]], bool] = lambda error: (
            error.get("error_code") == SCHEMA_NOT_FOUND
        ),
        **query: str,
    ) -> _Entry | None:
        """Fetch a Protobuf schema as a serialized descriptor, which requires no compiler."""
        fetch, parse = self._connection.fetch, json.Decoder(_Entry).decode
        entry: _Entry | None = fetch(path, parse, is_not_found, **query)
        if entry and entry.schema_type == "PROTOBUF":
            entry = fetch(path, parse, is_not_found, **query, format="serialized")
        return entry


def _find_context(subject: str) -> str:
    return match[0] if (match := _CONTEXT_PREFIX.match(subject)) else ""
