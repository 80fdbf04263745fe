"""The envelope of every stored object: ["streamnb", version, body, SHA-256 of the bytes before]."""

import hashlib
from collections.abc import Callable
from typing import Any

import msgpack
import msgspec
import numpy as np

from streamnb._jit.arrays import Array
from streamnb.errors import CorruptObjectError, UnsupportedFormatError

_PREFIX = b"\x94" + msgpack.packb("streamnb")
_CHECKSUM_BYTES = len(msgpack.packb(bytes(32)))
_ARRAY_DTYPES = ("<i1", "<i2", "<i4", "<i8", "<f8")
_ARRAY_KEYS = {"type", "shape", "is_float", "data"}


def convert_to_builtins(body: object) -> Any:
    """Return `body` as lists, dicts and scalars, with dict keys and sets sorted."""
    return msgspec.to_builtins(
        body, builtin_types=(bytes, memoryview), enc_hook=_encode_array, order="deterministic"
    )


def pack_envelope(body: Any, version: int = 1) -> bytes:
    """Return the stored bytes of a `body` that `convert_to_builtins` returned."""
    (packer := msgpack.Packer(autoreset=False)).pack(body)  # its buffer is not copied
    parts = [_PREFIX, msgpack.packb(version), packer.getbuffer()]
    checksum = hashlib.sha256()
    for part in parts:
        checksum.update(part)
    return b"".join([*parts, msgpack.packb(checksum.digest())])


def verify_checksum(content: bytes, name: str) -> None:
    digest = hashlib.sha256(memoryview(content)[:-_CHECKSUM_BYTES]).digest()
    if content[-_CHECKSUM_BYTES:] != msgpack.packb(digest):
        raise CorruptObjectError(
            f"{name} is corrupt, or is not a streamnb object: its checksum does not match."
        )


def unpack_envelope[Result](
    content: bytes, name: str, decode_body: Callable[[Any], Result], max_version: int = 1
) -> Result:
    """Verify `content`, and return `decode_body(body)`. Errors refer to the object as `name`."""
    verify_checksum(content, name)
    try:
        _, version, body, _ = msgpack.unpackb(content)
        if version > max_version:
            raise UnsupportedFormatError(
                f"{name} has format version {version}, and this streamnb reads up to"
                f" {max_version}. Upgrade streamnb."
            )
        return decode_body(body)
    except (ValueError, TypeError, KeyError, OverflowError, msgpack.UnpackException) as error:
        raise CorruptObjectError(f"{name} is corrupt: {error}.") from error


def convert_to_wire[Wire](body: Any, wire_type: type[Wire]) -> Wire:
    """Check `body` against `wire_type`, and decode its arrays."""
    return msgspec.convert(
        body, wire_type, dec_hook=lambda _, value: _decode_array(value), builtin_types=(bytes,)
    )


def decode_arrays(value: Any) -> Any:
    """Decode each array in nested lists and dicts."""
    if isinstance(value, list):
        return list(map(decode_arrays, value))
    if not isinstance(value, dict):
        return value
    if value.keys() == _ARRAY_KEYS:
        return _decode_array(value)
    return {key: decode_arrays(item) for key, item in value.items()}


def _encode_array(array: Array) -> dict[str, Any]:
    """Use the narrowest lossless dtype, since most counts are small integers."""
    dtype, is_float = "<f8", array.dtype.kind == "f"
    if not is_float or (
        np.array_equal(array, np.trunc(array)) and np.abs(array).max(initial=0) < 2**53
    ):
        low, high = array.min(initial=0), array.max(initial=0)
        dtype = next(
            name
            for name in _ARRAY_DTYPES
            if np.iinfo(name).min <= low and high <= np.iinfo(name).max
        )
    data = np.ascontiguousarray(array, dtype).reshape(-1).view(np.uint8).data
    return {"type": dtype, "shape": array.shape, "is_float": is_float, "data": data}


def _decode_array(encoded: Any) -> Array:
    if isinstance(encoded, np.ndarray):
        return encoded
    dtype, is_float = encoded["type"], encoded["is_float"]
    if dtype not in _ARRAY_DTYPES or (dtype == "<f8" and not is_float):
        raise ValueError(f"an array has type {dtype!r} and is_float {is_float!r}")
    array = np.frombuffer(encoded["data"], dtype).reshape(encoded["shape"])
    return array.astype(np.float64 if is_float else np.int64)
