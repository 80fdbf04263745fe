"""Fetches schemas through version 2 or 3 of Apicurio Registry's own REST API."""

from typing import Any
from urllib.parse import quote

from msgspec import DecodeError, Struct, json

from streamnb.parsing.framing import SchemaKey
from streamnb.parsing.schemas import Schema
from streamnb_kafka.connectors.registry_http import RegistryConnection

_NOT_FOUND_ERRORS = tuple(f"{name}NotFoundException" for name in ("Artifact", "Content", "Version"))


class _Reference(Struct, rename="camel"):
    name: str
    artifact_id: str
    version: str
    group_id: str | None = None


class ApicurioRegistry:
    """`prefix_id` is the type of an id in a prefix, which unlike a header does not name it."""

    id_types = ("id", "8-byte id", "globalId", "contentId")

    def __init__(self, connection: RegistryConnection, prefix_id: str | None) -> None:
        self._connection, self._is_version_2 = connection, connection.url.endswith("/v2")
        self._prefix_id_types = {  # by default, those of the serializers of each version
            "id": prefix_id or ("globalId" if self._is_version_2 else "contentId"),
            "8-byte id": prefix_id or "globalId",
        }

    def fetch_schema(self, key: SchemaKey) -> Schema | None:
        if int(key.id) >= 2**63:
            return None
        path = f"ids/{self._prefix_id_types.get(key.id_type, key.id_type)}s/{key.id}"
        if (text := self._connection.fetch(path, bytes.decode, _is_not_found)) is None:
            return None
        imports: dict[str, str] = {}
        self._add_references(path, imports, set())
        return Schema(_detect_format(text), [*imports.items(), (f"schema-{key.id}", text)])

    def _add_references(self, path: str, imports: dict[str, str], visited: set[str]) -> None:
        """Add the schemas that `path` transitively references to `imports`, dependencies first."""
        fetch = self._connection.fetch
        for reference in fetch(f"{path}/references", json.Decoder(list[_Reference]).decode):
            if reference.name not in visited:
                visited.add(reference.name)
                names = reference.group_id or "default", reference.artifact_id, reference.version
                group, artifact, version = (quote(name, safe="") for name in names)
                version_path = f"groups/{group}/artifacts/{artifact}/versions/{version}"
                self._add_references(version_path, imports, visited)
                content_path = version_path if self._is_version_2 else f"{version_path}/content"
                imports[reference.name] = fetch(content_path, bytes.decode)


def _is_not_found(error: dict[str, Any]) -> bool:
    return error.get("name") in _NOT_FOUND_ERRORS


def _detect_format(text: str) -> str:
    """Content that is fetched by its id has no artifact type."""
    try:
        schema = json.decode(text)
    except DecodeError:
        return "protobuf"
    is_json_schema = isinstance(schema, dict) and (
        "$schema" in schema or schema.get("type", "object") == "object"
    )
    return "json" if is_json_schema else "avro"
