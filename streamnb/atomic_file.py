"""Atomic replacement of an output file."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from streamnb.errors import ConfigError, OutputFileError


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` if the block succeeds."""
    if path.is_dir():
        raise ConfigError(f"The output path {path} is a directory. Pass a file path.")
    temporary_path = path.with_name(f".{path.name}.{secrets.token_hex(8)}")
    try:
        yield temporary_path
        temporary_path.replace(path)
    except OSError as error:
        raise OutputFileError(f"{path} cannot be written: {error.strerror}.") from error
    finally:
        temporary_path.unlink(missing_ok=True)
