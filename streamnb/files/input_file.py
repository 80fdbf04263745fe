"""Reads the content of a possibly compressed file, and computes its fingerprint."""

import hashlib
import shutil
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator
from compression import lzma
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from streamnb import limits
from streamnb.errors import InputFileError

BLOCK_BYTES = 2 * limits.MIB
_CODECS = {
    b"\x1f\x8b": "gzip",
    b"\x28\xb5\x2f\xfd": "zstd",
    **{b"BZh%d1AY" % level: "bz2" for level in range(1, 10)},
    b"\x04\x22\x4d\x18": "lz4",
}
_XZ_MAGIC, _PARQUET_MAGIC = b"\xfd7zXZ", b"PAR1"
ZIP_MAGIC, _XLS_MAGIC = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"


class Fingerprint(NamedTuple):
    digest: str
    byte_count: int
    prefix_digests: set[str]  # of the requested prefixes that end at a line boundary
    line_count: int


class InputFile:
    """A file, up to its size at construction. Bytes that are appended later are not read."""

    def __init__(self, path: Path, name: str | None = None, section: str | None = None) -> None:
        """`section` has the file's settings, if it is neither an event file nor a lookup."""
        self.path, self.name, self._section = path, name or path.name, section
        self.is_persistent = True  # false for a temporary copy
        try:
            with path.open("rb") as file:
                self.magic = file.read(8)
            self.stored_size = path.stat().st_size
        except OSError as error:
            raise InputFileError(f"{path} cannot be read: {error.strerror}.") from error
        self.is_workbook = self.magic.startswith((ZIP_MAGIC, _XLS_MAGIC))
        self.is_parquet = self.magic.startswith(_PARQUET_MAGIC)

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        try:
            yield
        except UnicodeError as error:
            raise self.create_encoding_error() from error
        except (pa.ArrowException, OSError, EOFError, lzma.LZMAError) as error:
            if "invalid UTF8" in str(error):
                raise self.create_encoding_error() from error
            raise InputFileError(
                f"{self.name} cannot be read: {str(error).rstrip('.')}. If it is truncated or"
                " corrupt, export or copy it again."
            ) from error

    def create_encoding_error(self) -> InputFileError:
        location = self._section or (
            "[history], [events] or its [[lookups]]. For `init`, pass --encoding or"
            " --lookup-encoding"
        )
        return InputFileError(
            f"{self.name} is not in the configured encoding. Save it as UTF-8, or set its "
            f'encoding, such as encoding = "cp1252" or "utf-16", in {location}.'
        )

    @contextmanager
    def open_stream(self, encoding: str = "utf-8") -> Iterator[Any]:
        with self.translate_errors(), pa.OSFile(str(self.path)) as file, ExitStack() as stack:
            stream = file.get_stream(0, self.stored_size)
            if codecs := [name for magic, name in _CODECS.items() if self.magic.startswith(magic)]:
                stream = pa.CompressedInputStream(stream, codecs[0])
            elif self.magic.startswith(_XZ_MAGIC):
                stream = pa.PythonFile(stack.enter_context(lzma.open(stream)), "r")
            yield pa.transcoding_input_stream(stream, encoding, "utf-8")

    def read_blocks(self, encoding: str = "utf-8", start: int = 0) -> Iterator[bytes]:
        """Yield the content as UTF-8, without its first `start` bytes."""
        with self.open_stream(encoding) as stream:
            stream.read(start)
            yield from iter(lambda: stream.read(BLOCK_BYTES), b"")

    def compute_fingerprint(
        self,
        prefix_sizes: Collection[int] = (),
        on_block: Callable[[bytes], None] = lambda block: None,
    ) -> Fingerprint:
        digest, prefix_digests, last_byte = hashlib.sha256(), set(), b""
        size = line_count = 0
        for block in self.read_blocks():
            for end in (end - size for end in prefix_sizes if 0 <= end - size < len(block)):
                if b"\n" in (block[end - 1 : end] if end else last_byte) or block[end] in b"\r\n":
                    prefix = digest.copy()
                    prefix.update(block[:end])
                    prefix_digests.add(prefix.hexdigest())
            digest.update(block)
            on_block(block)
            size, last_byte = size + len(block), block[-1:]
            line_count += int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))
        line_count += last_byte != b"\n"
        return Fingerprint(digest.hexdigest(), size, prefix_digests, line_count)


@contextmanager
def open_input(path: str) -> Iterator[InputFile]:
    """Open `path`. Standard input (-) or a pipe is copied to disk, since it is read repeatedly."""
    if path != "-" and (Path(path).is_file() or Path(path).is_dir() or not Path(path).exists()):
        yield InputFile(Path(path))
        return
    with tempfile.NamedTemporaryFile(prefix="streamnb-") as copy, ExitStack() as stack:
        source = sys.stdin.buffer if path == "-" else stack.enter_context(Path(path).open("rb"))
        shutil.copyfileobj(source, copy)
        copy.flush()
        input_file = InputFile(Path(copy.name), "standard input")
        input_file.is_persistent = False
        yield input_file
