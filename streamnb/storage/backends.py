"""Store backends: a directory or an object store. A failed read never means "absent"."""

import errno
import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple, Protocol
from urllib.parse import urlsplit

from streamnb.errors import ConfigError, ObjectNotFoundError, ServiceUnavailableError, import_extra


class Entry(NamedTuple):
    key: str
    size: int
    modified_at: float


class Store(Protocol):
    """Every method raises ServiceUnavailableError if it fails. Writes are atomic and durable."""

    url: str

    def get(self, key: str) -> bytes | None: ...

    def put(self, key: str, content: bytes) -> None: ...

    def create(self, key: str, content: bytes) -> bool:
        """Write `key` unless it exists, and return whether it was written."""

    def list(self, prefix: str) -> list[Entry]:
        """Return the entries under the directory `prefix`, at any depth, sorted by key."""

    def delete(self, key: str) -> None: ...


def open_store(url: str | os.PathLike[str], options: dict[str, Any] | None = None) -> Store:
    url = os.fspath(url).removeprefix("file://")
    return ObjectStore(url, options or {}) if "://" in url else FileSystemStore(Path(url))


def read_object[Result](store: Store, key: str, decode: Callable[[bytes, str], Result]) -> Result:
    """Return `decode(content, name)`, where `name` is for errors. Raises ObjectNotFoundError."""
    if (content := store.get(key)) is None:
        raise ObjectNotFoundError(f"{store.url}/{key} is missing.")
    return decode(content, f"{store.url}/{key}")


# The prefix of incomplete writes. They are never read, and retention deletes them.
PARTIAL_PREFIX = "partial"


class FileSystemStore:
    def __init__(self, root: Path) -> None:
        self._root = root.expanduser().resolve()
        self.url = str(self._root)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            remediation = (
                "Free some space"
                if error.errno == errno.ENOSPC
                else "Check [snapshots] url and its permissions"
            )
            raise ServiceUnavailableError(
                f"The snapshot directory cannot be used: {error}. {remediation}."
            ) from error

    def get(self, key: str) -> bytes | None:
        with self._translate_errors(), suppress(FileNotFoundError):
            return (self._root / key).read_bytes()
        return None

    def put(self, key: str, content: bytes) -> None:
        with self._translate_errors(), self._stage_write(key, content) as (temporary_path, path):
            temporary_path.replace(path)

    def create(self, key: str, content: bytes) -> bool:
        with (
            self._translate_errors(),
            self._stage_write(key, content) as (temporary_path, path),
            suppress(FileExistsError),
        ):
            path.hardlink_to(temporary_path)
            return True
        return False

    @contextmanager
    def _stage_write(self, key: str, content: bytes) -> Iterator[tuple[Path, Path]]:
        temporary_path, path = self._root / PARTIAL_PREFIX / secrets.token_hex(8), self._root / key
        _create_directory(temporary_path.parent)
        _create_directory(path.parent)
        try:
            write_private_file(temporary_path, content)
            yield temporary_path, path
            _sync_directory(path.parent)
        finally:
            temporary_path.unlink(missing_ok=True)

    def list(self, prefix: str) -> list[Entry]:
        entries, directories = [], [prefix]
        with self._translate_errors():
            for name in directories:
                with suppress(FileNotFoundError), os.scandir(self._root / name) as children:
                    for child in children:
                        with suppress(FileNotFoundError):  # deleted concurrently
                            if child.is_dir():
                                directories.append(f"{name}/{child.name}")
                            elif not child.name.startswith("."):
                                stat = child.stat()
                                entries.append(
                                    Entry(f"{name}/{child.name}", stat.st_size, stat.st_mtime)
                                )
        return sorted(entries)

    def delete(self, key: str) -> None:
        with self._translate_errors():
            (self._root / key).unlink(missing_ok=True)


def write_private_file(path: Path, content: bytes) -> None:
    """Write and sync a file that other users cannot read, as it contains purchase histories."""
    with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o660)) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def _create_directory(path: Path) -> None:
    if not path.is_dir():
        _create_directory(path.parent)
        path.mkdir(exist_ok=True)
        _sync_directory(path.parent)


def _sync_directory(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class ObjectStore:
    """S3, Google Cloud Storage or Azure. The service must support create-if-absent writes."""

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        if urlsplit(url).password:
            raise ConfigError(
                "[snapshots] url must not contain a password. Pass keys in the environment."
            )
        self.url = url.rstrip("/")
        self._errors = import_extra("obstore.exceptions", "s3")
        endpoint = (
            options.get("endpoint")
            or os.environ.get("AWS_ENDPOINT_URL")
            or os.environ.get("AWS_ENDPOINT", "")
        )
        try:
            self._store = import_extra("obstore.store", "s3").from_url(
                self.url,
                config=options or None,
                client_options={
                    "allow_http": endpoint.startswith("http://"),
                    "timeout": timedelta(minutes=2),
                },
                # Callers retry and log. The default would retry silently for minutes.
                retry_config={"max_retries": 3, "retry_timeout": timedelta(seconds=10)},
            )
        except (ValueError, self._errors.BaseError) as error:
            raise ConfigError(
                f"[snapshots] url or options are invalid: {_get_first_line(error)}"
            ) from None

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, self._errors.BaseError) as error:
            raise ServiceUnavailableError(
                f"The store {self.url} cannot be used: {_get_first_line(error)}"
            ) from error

    def get(self, key: str) -> bytes | None:
        with self._translate_errors(), suppress(FileNotFoundError, self._errors.NotFoundError):
            return bytes(self._store.get(key).bytes())
        return None

    def put(self, key: str, content: bytes) -> None:
        with self._translate_errors():
            self._store.put(key, content, use_multipart=False)

    def create(self, key: str, content: bytes) -> bool:
        with self._translate_errors(), suppress(self._errors.AlreadyExistsError):
            self._store.put(key, content, mode="create")
            return True
        return self.get(key) == content  # a retried request can conflict with its first attempt

    def list(self, prefix: str) -> list[Entry]:
        with self._translate_errors():
            objects = self._store.list(prefix, chunk_size=1_000).collect()
        return sorted(
            Entry(item["path"], item["size"], item["last_modified"].timestamp()) for item in objects
        )

    def delete(self, key: str) -> None:
        with self._translate_errors(), suppress(FileNotFoundError, self._errors.NotFoundError):
            self._store.delete(key)


def _get_first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
