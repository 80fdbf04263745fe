"""Builds the descriptor of a Protobuf schema, with the imports that registries do not list."""

import base64
import re
import subprocess
import sys
import tempfile
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError

from streamnb.errors import ConfigError, import_extra
from streamnb.parsing.schemas import Schema

_GOOGLE_FILE = re.compile(r"(google(?:/\w+)+)\.proto")
_IMPORT = re.compile(r"""\bimport\s*(?:public|weak)?\s*["']([^"']+)["']""")
_META_EXTENSIONS = "".join(
    f'extension {{ name: "{name}_meta" number: 1088 type_name: "Meta" type: TYPE_MESSAGE'
    f' extendee: ".google.protobuf.{name.title().replace("_", "")}Options" }}'
    for name in ("file", "message", "field", "enum", "enum_value")
)
# The descriptors of the files that are built into Confluent's serializers, in text format.
_CONFLUENT_FILES = {
    "confluent/meta.proto": """
        package: "confluent" dependency: "google/protobuf/descriptor.proto"
        message_type {
          name: "Meta"
          field { name: "doc" number: 1 type: TYPE_STRING }
          field { name: "params" number: 2 label: LABEL_REPEATED type: TYPE_MESSAGE
                  type_name: "ParamsEntry" }
          field { name: "tags" number: 3 label: LABEL_REPEATED type: TYPE_STRING }
          nested_type {
            name: "ParamsEntry" options { map_entry: true }
            field { name: "key" number: 1 type: TYPE_STRING }
            field { name: "value" number: 2 type: TYPE_STRING } } }"""
    + _META_EXTENSIONS,
    "confluent/type/decimal.proto": """
        package: "confluent.type"
        message_type {
          name: "Decimal"
          field { name: "value" number: 1 type: TYPE_BYTES }
          field { name: "precision" number: 2 type: TYPE_UINT32 }
          field { name: "scale" number: 3 type: TYPE_INT32 } }""",
    "confluent/type/variant.proto": """
        package: "confluent.type"
        message_type {
          name: "Variant"
          field { name: "metadata" number: 1 type: TYPE_BYTES }
          field { name: "value" number: 2 type: TYPE_BYTES } }""",
    "confluent/types/decimal.proto": """
        dependency: "confluent/type/decimal.proto" public_dependency: 0""",
}


def build_descriptor(schema: Schema) -> tuple[FileDescriptorProto, Any]:
    """Return the schema's last file, and a pool of all its types. Raises ConfigError."""
    pool: Any = DescriptorPool()
    files, texts = dict[str, FileDescriptorProto](), dict(schema.files)

    def add_file(name: str) -> None:
        if name in files:
            return
        if (text := texts.pop(name, None)) is None:
            file = _load_builtin_file(name)
        elif (file := _decode_descriptor(text)) is None:
            for imported in _IMPORT.findall(text):
                add_file(imported)
            file = _compile_source(text, list(files.values()))
        if file is not None:  # otherwise, the pool or the compiler reports the missing import
            for imported in file.dependency:
                add_file(imported)
            file.name, files[name] = name, file
            pool.Add(file)

    root_name = schema.files[-1][0]
    try:
        add_file(root_name)
    except ConfigError:
        raise
    except (TypeError, ValueError) as error:
        message = f"The registry's Protobuf {root_name} cannot be used: {error}"
        raise ConfigError(message) from error
    return files[root_name], pool


def _decode_descriptor(text: str) -> FileDescriptorProto | None:
    with suppress(ValueError, DecodeError):
        return FileDescriptorProto.FromString(base64.b64decode(text, validate=True))
    return None


def _load_builtin_file(name: str) -> FileDescriptorProto | None:
    if name in _CONFLUENT_FILES:
        return text_format.Parse(_CONFLUENT_FILES[name], FileDescriptorProto(syntax="proto3"))
    if match := _GOOGLE_FILE.fullmatch(name):
        if not name.startswith("google/protobuf/"):
            import_extra("google.type", "protobuf")
        with suppress(ImportError):
            module = import_module(match[1].replace("/", ".") + "_pb2")
            return FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
    return None


def _compile_source(source: str, imports: list[FileDescriptorProto]) -> FileDescriptorProto:
    """Run protoc, in a subprocess to capture its messages. Raises ValueError if it fails."""
    import_extra("grpc_tools", "protobuf")
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "_.proto").write_text(source, "utf-8")
        Path(directory, "imports").write_bytes(FileDescriptorSet(file=imports).SerializeToString())
        arguments = ["-I.", "--descriptor_set_in=imports", "--descriptor_set_out=output", "_.proto"]
        command = [sys.executable, "-m", "grpc_tools.protoc", *arguments]
        result = subprocess.run(command, cwd=directory, capture_output=True, check=False)
        if result.returncode:
            raise ValueError(" ".join(result.stderr.decode(errors="replace").split())[:500])
        return FileDescriptorSet.FromString(Path(directory, "output").read_bytes()).file[0]
