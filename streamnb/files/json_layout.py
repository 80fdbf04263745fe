"""Decides from the start of a JSON file how its events are laid out."""

import codecs
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from streamnb.files.json_items import JsonSplitter
from streamnb.parsing.selectors import FieldSelector, get_field_value

type JsonObject = dict[str, Any]

_SAMPLE_OBJECTS = 50
_ARRAY = re.compile(rb"\[\s*[{\]]")
_OBJECT = re.compile(rb'\{\s*(["}]|\n)|$')
_LIST_KEY = re.compile(rb'("[^"\\\n]{0,200}")\s*:\s*\[\s*\{')
_EVENT_LIST = re.compile(r"(?i)(orders|results|records|rows|purchases)")
_LINE_LIST = re.compile(r"(?i).*(items|lines|products)")
_PAGING_KEY = re.compile(
    r"(?i).*(next|cursor|pag(e|ing|ination)|has_?more|offset).*|_?(meta|links)"
)
_METADATA_KEY = re.compile(
    r"(?i).*(count|total|size|limit|prev|export|generated).*"
    r"|status|success|ok|object|kind|url|version|metadata|errors?|@.*"
)


class JsonLayout(NamedTuple):
    is_line_delimited: bool
    list_key: bytes = b""  # with its quotes, if the objects are wrappers


def detect_json_layout(
    file_name: str, head: bytes, selectors: Collection[FieldSelector], line_keys: Collection[str]
) -> JsonLayout | None:
    """Return None if `head` is not JSON. An object with a list in `line_keys` is one event."""
    head = head.removeprefix(codecs.BOM_UTF8).lstrip(b" \t\r\n\x1e")
    if _ARRAY.match(head):
        return JsonLayout(False)
    suffixes = set(Path(file_name.lower()).suffixes)
    has_lines_suffix = bool({".jsonl", ".ndjson"} & suffixes)
    if not _OBJECT.match(head):  # if it is meant as JSON, the other text is rejected as such
        return JsonLayout(has_lines_suffix) if has_lines_suffix or ".json" in suffixes else None
    lines = list(filter(bytes.strip, head.split(b"\n", 4 * _SAMPLE_OBJECTS)))[:_SAMPLE_OBJECTS]
    objects = _decode_objects(lines)
    is_continued = bool(lines) and lines[0].rstrip().endswith((b"{", b"[", b","))
    is_line_delimited = not is_continued and 2 * len(objects) >= len(lines)
    if not is_line_delimited:
        objects = _decode_objects(JsonSplitter().add_block(head)[:_SAMPLE_OBJECTS].to_list())
        is_line_delimited = has_lines_suffix and not objects
    if list_key := _find_wrapped_list(head, objects, selectors, line_keys):
        return JsonLayout(False, list_key)
    return JsonLayout(is_line_delimited)


def _decode_objects(texts: Iterable[bytes]) -> list[JsonObject]:
    objects = []
    for text in texts:
        with suppress(ValueError, RecursionError):
            objects.append(msgspec.json.decode(text, type=dict))
    return objects


def _iter_lists(head: bytes) -> Iterator[tuple[bytes, list[JsonObject]]]:
    """Yield the key and the first items of each list of objects that is in no other list."""
    keys = dict.fromkeys(match[1] for match in islice(_LIST_KEY.finditer(head), 5_000))
    top_level_starts = JsonSplitter().add_block(head).starts if keys else ()
    for key in islice(keys, 20):
        spans = JsonSplitter(key).add_block(head)[: 4 * _SAMPLE_OBJECTS]
        if items := _decode_objects(spans[~np.isin(spans.starts, top_level_starts)].to_list()):
            yield key, items


def _find_wrapped_list(
    head: bytes,
    objects: list[JsonObject],
    selectors: Collection[FieldSelector],
    line_keys: Collection[str],
) -> bytes:
    """Return the key of the list of events, or b"" if the top-level `objects` are the events."""

    def match_selectors(events: list[JsonObject]) -> set[FieldSelector]:
        return {s for s in selectors if any(get_field_value(e, s) is not None for e in events)}

    outer_matches = match_selectors(objects)
    if any(key in item for item in objects for key in line_keys):
        return b""
    if selectors and outer_matches == set(selectors):
        return b""
    lists = {key[1:-1].decode(errors="replace"): (key, items) for key, items in _iter_lists(head)}
    if not lists or not lists.keys().isdisjoint(line_keys):
        return b""

    def score_list(name: str) -> tuple[int, bool, int]:
        items = lists[name][1]
        return len(match_selectors(items)), bool(_EVENT_LIST.fullmatch(name)), len(items)

    key, items = lists[name := max(lists, key=score_list)]
    if (inner_matches := match_selectors(items)) or outer_matches:
        # Several objects that have fields of their own are orders, whose `lines` is not set.
        is_wrapper = len(objects) <= 1 or _is_wrapper(name, objects)
        return key if inner_matches > outer_matches and is_wrapper else b""
    return key if _is_wrapper(name, objects) else b""


def _is_wrapper(list_name: str, objects: list[JsonObject]) -> bool:
    """Decide by the names of the keys. `objects` is empty if the first one is very large."""
    if not objects or _EVENT_LIST.fullmatch(list_name):
        return True
    other_keys = {key for item in objects for key in _iter_other_keys(item, list_name)}
    paging_keys = set(filter(_PAGING_KEY.fullmatch, other_keys))
    has_fields = not all(map(_METADATA_KEY.fullmatch, other_keys - paging_keys))
    if not _LINE_LIST.fullmatch(list_name):
        return len(objects) == 1 or not has_fields
    return not has_fields and (len(objects) == 1 or bool(paging_keys))


def _iter_other_keys(item: JsonObject, list_name: str) -> Iterator[str]:
    """Yield the keys beside the list, and beside the object that contains it."""
    for key, value in item.items():
        if isinstance(value, dict) and list_name in value:
            yield from value.keys() - {list_name}
        elif key != list_name:
            yield key
