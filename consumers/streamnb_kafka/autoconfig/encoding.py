"""Detects the encoding of a file that is not UTF-8, where its bytes decide it."""

import codecs
import re
from itertools import islice

from streamnb.files.input_file import InputFile

_MAX_INSPECTED_BLOCKS = 8
_MAX_UNEXPECTED_SHARE = 0.1
_NON_ASCII_RUN = re.compile(rb"[\x80-\xff]+")
# The letters of Turkish and Central European code pages appear as these in cp1252.
_MISREAD_LETTERS = re.compile("[ýþðÝÞÐ³¹¥]".encode("cp1252"))


def detect_encoding(file: InputFile) -> str | None:
    """Return UTF-16 after its byte order mark, or that of Western European text, or None."""
    if next(file.read_blocks(), b"").startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    blocks = (block for block in file.read_blocks() if not block.isascii())
    content = b"".join(islice(blocks, _MAX_INSPECTED_BLOCKS))
    runs = _NON_ASCII_RUN.findall(content)
    # Other scripts have long runs, and a run that is valid UTF-8 indicates mixed encodings.
    unexpected_bytes = sum(
        len(run)
        for run in runs
        if _MISREAD_LETTERS.search(run)
        or (len(run) > 2 and len(set(run)) > 1)
        or _is_decodable(run, "utf-8")
    )
    if b"\0" in content or unexpected_bytes >= _MAX_UNEXPECTED_SHARE * sum(map(len, runs)):
        return None
    return "cp1252" if _is_decodable(content, "cp1252") else "latin-1"


def _is_decodable(content: bytes, encoding: str) -> bool:
    try:
        content.decode(encoding)
    except UnicodeError:
        return False
    return True
