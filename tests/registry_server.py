"""A mock of the REST APIs of Confluent's, Apicurio's and Glue's registries, and of OAuth."""

import base64
import importlib.util
import json
import os
import re
import sys
import tempfile
import threading
import time
import uuid
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.resources import files
from pathlib import Path
from urllib.parse import parse_qs, unquote, unquote_plus, urlsplit

lazy from google.type import money_pb2
lazy from grpc_tools import protoc


def compile_proto(name, body, imports=None):
    """Return the Python module for a .proto file. `imports` maps imported names to their bodies."""
    with tempfile.TemporaryDirectory() as directory:
        options = [f"-I{directory}", f"-I{files('grpc_tools') / '_proto'}"]
        options.append(f"-I{Path(money_pb2.__file__).parents[2]}")
        for package, text in {**(imports or {}), name: body}.items():
            path = Path(directory, f"{package}.proto")
            path.write_text(f'syntax = "proto3"; package {package}; {text}')
            assert protoc.main(["protoc", *options, f"--python_out={directory}", path.name]) == 0
            module_path = Path(directory, f"{package}_pb2.py")
            spec = importlib.util.spec_from_file_location(module_path.stem, module_path)
            sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
    return module


def create_token():
    """Return an unsigned JSON Web Token."""
    now = int(time.time())
    parts = {"alg": "none"}, {"sub": "shop", "iat": now, "exp": now + 3_600}
    encoded_parts = (base64.urlsafe_b64encode(json.dumps(part).encode()) for part in parts)
    return "".join(f"{part.decode().rstrip('=')}." for part in encoded_parts)


def split_subject(subject):
    """Return the context prefix, which is empty for the default context, and the name."""
    return re.fullmatch(r"(:\.[^:]*:|)(.*)", subject).groups()


class RegistryServer(ThreadingHTTPServer):
    """`/token` grants `token` to the client in `oauth_credentials`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.schemas, self.subjects = defaultdict(list), {}  # by context, and by qualified subject
        self.apicurio_content = {}  # by path under /apis/registry/
        self.glue_versions = {}  # by id: the data format and the definition
        self.oauth_credentials, self.token = None, create_token()
        self.required_authorization = None  # the header that each request must have
        self.error_status = None  # the status of every response, to simulate an outage
        self.last_headers = None

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def register_schema(self, subject, schema):
        """Return the id of `schema`, which has the fields of a request."""
        context_schemas = self.schemas[split_subject(subject)[0]]
        for schemas in (context_schemas, self.subjects.setdefault(subject, [])):
            if schema not in schemas:
                schemas.append(schema)
        return context_schemas.index(schema) + 1

    def build_response(self, method, segments, query, body):
        """Return the status, and the body as text or for JSON."""
        match method, segments:
            case "GET", ["apis", "registry", "v2" | "v3", *_]:
                if (path := "/".join(segments[2:])) in self.apicurio_content:
                    return 200, self.apicurio_content[path]
                return 404, {"name": "ArtifactNotFoundException"}
            case "POST", [""]:
                if version := self.glue_versions.get(body["SchemaVersionId"]):
                    return 200, {"DataFormat": version[0], "SchemaDefinition": version[1]}
                return 400, {"__type": "EntityNotFoundException", "Message": "Not found"}
            case "GET", ["schemas", "types"]:
                return 200, ["AVRO", "JSON", "PROTOBUF"]
            case "GET", ["schemas", "ids", schema_id]:
                schema = self._find_schema(int(schema_id), query.get("subject", [""])[0])
            case "GET", ["schemas", "guids", guid]:
                schemas = (schema for context in self.schemas.values() for schema in context)
                schema = next((s for s in schemas if _compute_guid(s) == guid), None)
            case "POST", ["subjects", subject, *versions_segment]:
                self.register_schema(subject, body)
                schema = self._describe_version(subject, body)
                return 200, {k: schema[k] for k in ("id", "guid")} if versions_segment else schema
            case "GET", ["subjects", subject, "versions", version] if subject in self.subjects:
                index = -1 if version == "latest" else int(version) - 1
                schema = self._describe_version(subject, self.subjects[subject][index])
            case _:
                return 404, {"error_code": 404, "message": "HTTP 404 Not Found"}
        if schema is None:
            return 404, {"error_code": 40403, "message": "Schema not found"}
        if schema.get("schemaType") == "PROTOBUF" and query.get("format") != ["serialized"]:
            schema = schema | {"schema": 'syntax = "proto3";'}  # a real registry returns source
        return 200, {key: value for key, value in schema.items() if value != "AVRO"}

    def _find_schema(self, schema_id, subject):
        """Prefer a context in which the subject has that id, as Confluent's registry does."""
        own_context, name = split_subject(subject)
        for context in [own_context] if own_context else ["", *self.schemas]:
            for schema in self.subjects.get(context + name, ()):
                if (version := self._describe_version(context + name, schema))["id"] == schema_id:
                    return version
        return dict(enumerate(self.schemas[own_context], 1)).get(schema_id)

    def _describe_version(self, subject, schema):
        schema_id = self.schemas[split_subject(subject)[0]].index(schema) + 1
        version, guid = self.subjects[subject].index(schema) + 1, _compute_guid(schema)
        return schema | {"id": schema_id, "guid": guid, "subject": subject, "version": version}

    def grant_token(self, authorization, form):
        parts = base64.b64decode(authorization.removeprefix("Basic ")).decode().split(":")
        credentials = tuple(map(unquote_plus, parts))
        if (credentials, form) != (self.oauth_credentials, b"grant_type=client_credentials"):
            return 401, {"error": "invalid_client"}
        return 200, {"access_token": self.token, "expires_in": 3_600}


def _compute_guid(schema):
    return str(uuid.uuid5(uuid.NAMESPACE_OID, json.dumps(schema, sort_keys=True)))


class _RequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        server.last_headers, authorization = self.headers, self.headers.get("authorization")
        if status := server.error_status:
            response = {"error_code": status, "message": "Unavailable"}
        elif url.path == "/token":
            status, response = server.grant_token(authorization, body)
        elif server.required_authorization not in (None, authorization):
            status, response = 401, {"error_code": 401, "message": "Unauthorized"}
        else:
            segments = [unquote(segment) for segment in url.path.strip("/").split("/")]
            query, body = parse_qs(url.query), json.loads(body) if body else None
            status, response = server.build_response(self.command, segments, query, body)
        encoded = (response if isinstance(response, str) else json.dumps(response)).encode()
        self.send_response(status)
        self.send_header("content-length", str(len(encoded)))
        self.end_headers()
        self.wfile.write(encoded)

    do_POST = do_GET

    def log_message(self, *_):
        pass


def build_aws_environment():
    """Return variables with which botocore reads no file and looks up no metadata address."""
    return {
        "AWS_ACCESS_KEY_ID": "AKIDEXAMPLE",
        "AWS_SECRET_ACCESS_KEY": "example-secret",
        "AWS_SESSION_TOKEN": "example/session+token",
        "AWS_REGION": "eu-west-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }


def replace_aws_environment(monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in build_aws_environment().items():
        monkeypatch.setenv(name, value)
