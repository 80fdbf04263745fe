"""The wire structs of format 2 objects that wrap others, or record erasures and backups."""

from typing import Any

from msgspec import Struct

from streamnb.spec.sources import FORMAT_VERSION
from streamnb.storage.envelope import (
    convert_to_builtins,
    convert_to_wire,
    pack_envelope,
    unpack_envelope,
)


class _Record(Struct, forbid_unknown_fields=True):
    pass


class GenerationDelta(_Record):
    parent_checksum: bytes  # of the previous generation's object
    partial_spec: bytes  # an encoded spec with only the new sources, changes and digests
    removed_sources: list[str]
    kept_changes: int  # the length of the common prefix of both specs' changes


class SplitSnapshot(_Record):
    partial_snapshot: bytes  # an encoded snapshot without the sources and shards of `parts`
    parts: list[str]  # content hashes


class ErasureRecord(_Record):
    salts: list[str]
    digests: dict[str, frozenset[bytes]]


class BackupRecord(_Record):
    url: str


class BackupMarker(_Record):
    salt: str  # identifies the store, because it outlives a rebuild


def encode_record(record: _Record) -> bytes:
    return pack_envelope(convert_to_builtins(record), FORMAT_VERSION)


def decode_record[Record: _Record](content: bytes, name: str, record_type: type[Record]) -> Record:
    return unpack_envelope(
        content, name, lambda body: convert_to_wire(body, record_type), FORMAT_VERSION
    )


def find_record[Record: _Record](
    content: bytes, name: str, record_type: type[Record]
) -> Record | None:
    """Like `decode_record`, but returns None for an object of another type."""

    def convert_record(body: Any) -> Record | None:
        is_record = record_type.__struct_fields__[0] in body
        return convert_to_wire(body, record_type) if is_record else None

    return unpack_envelope(content, name, convert_record, FORMAT_VERSION)
