"""Struct types with only the selected fields, so that a decoder skips all others."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain
from operator import attrgetter
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec.structs import astuple

from streamnb._jit.arrays import Array
from streamnb._jit.msgpack_scan import NO_KEYS
from streamnb.errors import InvalidEventError
from streamnb.features.packed_values import make_packable
from streamnb.parsing.nested_values import ValueDecoder, decode_text
from streamnb.parsing.selectors import Path, format_path

_UNSUPPORTED_CHARACTER = re.compile(r'["\\\x00-\x1f]')  # msgspec rejects these in a field name
_attribute_names: dict[str, str] = {}


def get_attribute_name(key: str) -> str:
    """Return the struct attribute for `key`, which need not be an identifier."""
    return _attribute_names.setdefault(key, f"field{len(_attribute_names)}")


class EventShape:
    """A tree of the selected keys. The children of a list describe its items."""

    def __init__(self, path: Path = ()) -> None:
        self.path = path
        self.children: dict[str, EventShape] = {}
        self.is_list = self.is_required = self._is_batch = False
        self.list_constraints = msgspec.Meta()
        self.leaf_type: Any = Any
        self.is_identifier = False  # a key or a time, for which a format's default is no value
        self.decode: ValueDecoder | None = None  # for a value that stands for this container

    def add_path(self, path: Path) -> EventShape:
        """Return the node at `path`, creating it if needed."""
        if not path:
            return self
        if path[0] not in self.children:
            self.children[path[0]] = EventShape((*self.path, path[0]))
        return self.children[path[0]].add_path(path[1:])

    def has_path(self, path: Path) -> bool:
        return not path or (path[0] in self.children and self.children[path[0]].has_path(path[1:]))

    def add_batch(self, key: str) -> None:
        """Add a list whose items have the fields that this shape has so far."""
        batch = EventShape((key,))
        batch.children = {name: child for name, child in self.children.items() if name != key}
        batch.is_list = batch._is_batch = True
        self.children[key] = batch

    @property
    def is_container(self) -> bool:
        return self.is_list or bool(self.children)

    @cached_property
    def has_decoders(self) -> bool:
        return bool(self.decode) or any(child.has_decoders for child in self.children.values())

    @cached_property
    def has_unsupported_key(self) -> bool:
        """Whether only `build_struct` can read this shape, since msgspec cannot match a key."""
        return any(
            _UNSUPPORTED_CHARACTER.search(key) or child.has_unsupported_key
            for key, child in self.children.items()
        )

    @cached_property
    def _encoded_keys(self) -> dict[str, str]:
        names = {get_attribute_name(key): key for key in self.children}
        return {name: name if _UNSUPPORTED_CHARACTER.search(k) else k for name, k in names.items()}

    @cached_property
    def struct(self) -> Any:
        keys, kw_only = self._encoded_keys, self._has_required_field()
        fields = list(map(EventShape._define_field, self.children.values(), keys, strict=True))
        return msgspec.defstruct("Event", fields, rename=keys, kw_only=kw_only, gc=False)

    @cached_property
    def empty_struct(self) -> Any:
        return self.struct() if self.children else None

    @cached_property
    def field_indexes(self) -> dict[str, int]:
        return {key: index for index, key in enumerate(self.children)}

    @cached_property
    def key_sizes(self) -> Array:
        sizes = [len(msgspec.msgpack.encode(key)) for key in self._encoded_keys.values()]
        return np.array(sizes, np.int64) if sizes else NO_KEYS

    def _has_required_field(self) -> bool:
        return self.is_required or any(map(EventShape._has_required_field, self.children.values()))

    @cached_property
    def _annotation(self) -> Any:
        annotation = self.struct if self.children else self.leaf_type
        return Annotated[list[annotation], self.list_constraints] if self.is_list else annotation  # type: ignore[valid-type]

    def _define_field(self, name: str) -> Any:
        if self._has_required_field():
            return name, self._annotation
        if self.decode:
            return name, self._annotation | str | None if self.decode is decode_text else Any, None
        return name, self._annotation | None if self.is_container else self._annotation, None

    def convert_mappings(self, events: Sequence[Any]) -> list[Any]:
        """Return a struct for each mapping. Raises ValidationError if any is malformed."""
        if self.has_unsupported_key:
            raise msgspec.ValidationError("a key is unsupported")
        struct = self.struct
        return msgspec.convert(events, list[struct])  # type: ignore[valid-type]

    def decode_nested_values(self, structs: list[Any]) -> None:
        """Apply the `decode` of each descendant to the fields of `structs`, in place."""
        for key, child in self.children.items():
            if child.has_decoders:
                attribute = get_attribute_name(key)
                values = list(map(attrgetter(attribute), structs))
                for row, value in child._decode_values(values):
                    setattr(structs[row], attribute, value)
                    values[row] = value
                if any(descendant.has_decoders for descendant in child.children.values()):
                    items = chain.from_iterable(filter(None, values)) if child.is_list else values
                    child.decode_nested_values([item for item in items if item is not None])

    def _decode_values(self, values: list[Any]) -> Iterable[tuple[int, Any]]:
        """Return the row and the field of each value that needs `decode`."""
        if not self.decode:
            return ()
        types = (type(None), list if self.is_list else self.struct)
        rows = [row for row, value in enumerate(values) if type(value) not in types]
        decoded = [self.decode(values[row], self.children) for row in rows]
        with suppress(msgspec.ValidationError):
            if rows and not self.has_unsupported_key:
                annotation = self._annotation | None
                return zip(rows, msgspec.convert(decoded, list[annotation]), strict=True)  # type: ignore[valid-type]
        return zip(rows, map(self._build_container, decoded), strict=True)

    def build_struct(self, value: Any) -> Any:
        """Return the struct for any value, even one that `convert_mappings` rejects.

        Each field under a malformed object is an InvalidEventError, which rejects the event only
        if the parser reads that field.
        """
        if not self.children:
            return value
        if value is None or (isinstance(value, list | str) and not value):
            return self.empty_struct  # PHP encodes an empty object as []
        if isinstance(value, InvalidEventError):
            value = dict.fromkeys(self.children, value)
        elif not isinstance(value, Mapping):
            value = dict.fromkeys(self.children, self._create_error("an object"))
        fields = [child.build_field(value.get(key)) for key, child in self.children.items()]
        return self.struct(*fields)

    def build_field(self, value: Any) -> Any:
        is_encoded = self.decode and not (self.is_list and isinstance(value, list))
        return value if is_encoded else self._build_container(value)

    def _build_container(self, value: Any) -> Any:
        if value is None:
            return None
        if not self.is_list:
            return self.build_struct(value)
        if isinstance(value, InvalidEventError):
            return [self.build_struct(value)]
        is_list = isinstance(value, list | tuple | set | frozenset | np.ndarray)
        if self._is_batch and not is_list:
            return None
        return list(map(self.build_struct, value if is_list else [self._create_error("a list")]))

    def _create_error(self, expected: str) -> InvalidEventError:
        return InvalidEventError(f"cannot be read, as {format_path(self.path)} is not {expected}")

    def make_packable(self, struct: Any) -> Any:
        """Return a copy of `struct`, with a substitute for each value that cannot be packed."""
        if not self.children or struct is None:
            return make_packable(struct)
        fields = []
        for child, value in zip(self.children.values(), astuple(struct), strict=True):
            convert = child.make_packable
            fields.append(list(map(convert, value)) if child.is_list and value else convert(value))
        return self.struct(*fields)
