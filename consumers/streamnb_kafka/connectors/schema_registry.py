"""Resolves and caches schema ids, with the registry that [registry] describes."""

import re
import time
from functools import cached_property

from streamnb.errors import InvalidEventError
from streamnb.parsing.framing import SchemaKey
from streamnb.parsing.schemas import Schema
from streamnb_kafka.config import RegistrySettings
from streamnb_kafka.connectors.apicurio_registry import ApicurioRegistry
from streamnb_kafka.connectors.confluent_registry import ConfluentRegistry
from streamnb_kafka.connectors.glue_registry import GlueRegistry
from streamnb_kafka.connectors.registry_http import RegistryConnection

# A replica may lack a new schema, so retry an unknown schema id for this long.
NOT_FOUND_TIMEOUT_SECONDS = 5.0
# After this many distinct schema ids return 404, stop retrying unknown ids: the data is malformed.
MAX_RETRIED_IDS = 10
_URL_PATTERNS = {
    "apicurio": re.compile(r"/apis/registry/v\d+/*$"),
    "glue": re.compile(r"[/.]glue(-fips)?\.[^/]*(amazonaws\.com|api\.aws)"),
}
_REQUIRED_REGISTRIES = {"id": "Confluent's API", "guid": "Confluent's API", "Glue id": "AWS Glue"}


class SchemaRegistryClient:
    def __init__(self, settings: RegistrySettings, ca_file: str | None = None) -> None:
        self._settings, self._ca_file = settings, ca_file
        self._schemas: dict[SchemaKey, Schema] = {}
        self._unknown_keys: set[SchemaKey] = set()

    @cached_property
    def _registry(self) -> ApicurioRegistry | ConfluentRegistry | GlueRegistry:
        """It is created on first use, so that queries need no registry credentials."""
        settings = self._settings
        detected = (name for name, pattern in _URL_PATTERNS.items() if pattern.search(settings.url))
        detected_type = next(detected, "confluent")
        if (registry_type := settings.type or detected_type) == "glue":
            return GlueRegistry(settings.url, self._ca_file)
        connection = RegistryConnection(settings, self._ca_file)
        if registry_type == "apicurio":
            return ApicurioRegistry(connection, settings.prefix_id)
        return ConfluentRegistry(connection, settings.context)

    def get_schema(self, key: SchemaKey) -> Schema:
        """Raise InvalidEventError only if the registry does not have `key`."""
        if key.id_type not in self._registry.id_types:
            required = _REQUIRED_REGISTRIES.get(key.id_type, "Apicurio's own API")
            raise InvalidEventError(
                f"the event's schema id requires a [registry] url of {required}"
            )
        retries = key not in self._unknown_keys and len(self._unknown_keys) < MAX_RETRIED_IDS
        deadline = time.monotonic() + (NOT_FOUND_TIMEOUT_SECONDS if retries else 0)
        while key not in self._schemas:
            if schema := self._registry.fetch_schema(key):
                self._schemas[key] = schema
            elif time.monotonic() >= deadline:
                if retries:
                    self._unknown_keys.add(key)
                raise InvalidEventError(f"the registry has no schema {key.id}")
            else:
                time.sleep(0.5)
        return self._schemas[key]
