"""Fetches schemas from the AWS Glue Schema Registry."""

lazy from botocore.config import Config

from streamnb.errors import ConfigError, ServiceUnavailableError
from streamnb.parsing.framing import SchemaKey
from streamnb.parsing.schemas import Schema
from streamnb_kafka.connectors.aws import AwsSession


class GlueRegistry:
    id_types = ("Glue id",)

    def __init__(self, url: str, ca_file: str | None) -> None:
        self._session = session = AwsSession(url, "The Glue Schema Registry")
        config = Config(connect_timeout=5, read_timeout=5, retries={"total_max_attempts": 2})
        with session.translate_errors():
            try:
                self._client = session.botocore.create_client(
                    "glue", session.region, endpoint_url=url, verify=ca_file, config=config
                )
            except ValueError:
                raise ConfigError("[registry] url or the AWS region is not valid.") from None

    def fetch_schema(self, key: SchemaKey) -> Schema | None:
        with self._session.translate_errors():
            try:
                version = self._client.get_schema_version(SchemaVersionId=str(key.id))
            except self._client.exceptions.EntityNotFoundException:
                return None
        if not version.keys() >= {"DataFormat", "SchemaDefinition"}:
            raise ServiceUnavailableError("[registry] url did not return a Glue schema version.")
        files = [(f"schema-{key.id}", version["SchemaDefinition"])]
        return Schema(version["DataFormat"].lower(), files)
