"""The numbered specs of a store. Each is a full copy, or a delta from the previous one.

A full copy is written once the deltas since the last one are as large as it. So the stored bytes
are proportional to the sum of the changes, and a reader needs at most twice a full copy's bytes.
"""

import logging
from collections.abc import Callable, Iterable
from itertools import takewhile
from typing import NamedTuple

from msgspec.structs import replace

from streamnb.errors import ConcurrentUpdateError, CorruptObjectError, ObjectNotFoundError
from streamnb.spec.model_spec import ModelSpec
from streamnb.storage import conversion
from streamnb.storage.backends import Entry, Store, read_object
from streamnb.storage.objects import Generation, Snapshot
from streamnb.storage.records import GenerationDelta, encode_record, find_record

logger = logging.getLogger("streamnb")
MIN_DELTA_BASE_BYTES = 4_096  # a smaller spec is always stored in full
# Retention keeps these, so that a number is not free again while a writer may be about to use it.
RECENT_GENERATIONS = 10


class _Head(NamedTuple):
    generation: Generation
    checksum: bytes  # of its object
    base_number: int  # of the full copy that it depends on
    delta_budget_bytes: int  # the size of the deltas that may still follow


class GenerationLog:
    """`iter_snapshots` supplies copies of the specs, for a generation that is corrupt."""

    def __init__(self, store: Store, iter_snapshots: Callable[[], Iterable[Snapshot]]) -> None:
        self._store, self._iter_snapshots = store, iter_snapshots
        self._head: _Head | None = None

    def find_live(self) -> Generation | None:
        return head.generation if (head := self._find_head()) else None

    def append(self, base: Generation | None, spec: ModelSpec) -> Generation:
        """Make `spec` live. Raises ConcurrentUpdateError if `base` has been superseded."""
        number, head = base.number + 1 if base else 1, self._find_head()
        # Creation alone would succeed for a stale `base` whose successor retention has deleted.
        if head and head.generation.number != number - 1:
            raise _create_conflict(number)
        delta = _encode_delta(head, spec) if head else None
        return self._create(Generation(number, spec), delta)

    def append_full_copy(self, spec: ModelSpec, min_number: int) -> Generation:
        """Make a copy of another store's spec live, even if the live generation is corrupt."""
        return self._create(Generation(max(self._list_last_number() + 1, min_number), spec))

    def _create(self, generation: Generation, delta: bytes | None = None) -> Generation:
        content = delta or conversion.encode_spec(generation.spec)
        if not self._store.create(_get_key(generation.number), content):
            raise _create_conflict(generation.number)
        return generation

    def list_obsolete(self) -> list[Entry]:
        """Return the objects that no reader or writer needs. Delete only a prefix of them."""
        if not (head := self._find_head()):
            return []
        end = min(head.base_number, head.generation.number + 1 - RECENT_GENERATIONS)
        return [entry for number, entry in self._list_entries().items() if number < end]

    def _list_entries(self) -> dict[int, Entry]:
        names = ((e.key.removeprefix("generations/"), e) for e in self._store.list("generations"))
        return {int(name): entry for name, entry in names if name.isdecimal()}

    def _list_last_number(self) -> int:
        return max(self._list_entries(), default=0)

    def _find_last_number(self) -> int:
        """Probe from the cached head if it is a delta, because a listing would then be long."""
        if (head := self._head) and (number := head.generation.number) > head.base_number:
            while self._store.get(_get_key(number + 1)) is not None:
                number += 1
            # Retention deletes in ascending order, so no later number is deleted before the head.
            content = self._store.get(_get_key(head.generation.number))
            if content and _get_checksum(content) == head.checksum:
                return number
        return self._list_last_number()

    def _find_head(self) -> _Head | None:
        while number := self._find_last_number():
            if (head := self._head) and head.generation.number == number:
                return head
            try:
                self._head = head = self._read_head(number, head)
                return head
            except ObjectNotFoundError:
                if self._list_last_number() == number:  # otherwise, retention has just deleted it
                    raise
        self._head = None
        return None

    def _read_head(self, number: int, cached: _Head | None) -> _Head:
        """Read backwards to a full copy or to `cached`, and then apply the deltas."""
        deltas: list[tuple[bytes, GenerationDelta, ModelSpec]] = []  # the newest first
        while True:
            current = number - len(deltas)
            expected_checksum = deltas[-1][1].parent_checksum if deltas else None
            if cached and (cached.generation.number, cached.checksum) == (
                current,
                expected_checksum,
            ):
                head = cached
                break
            try:
                content, delta, spec = read_object(self._store, _get_key(current), _decode)
                if expected_checksum not in (None, _get_checksum(content)):
                    raise CorruptObjectError(
                        f"{self._store.url}/{_get_key(current)} is corrupt: it is not the object"
                        f" that generation {current + 1} was derived from."
                    )
            except CorruptObjectError as error:
                head = self._recover_head(range(current, number + 1), error)
                break
            if delta is None:
                budget = len(content) if len(content) >= MIN_DELTA_BASE_BYTES else 0
                head = _Head(Generation(current, spec), _get_checksum(content), current, budget)
                break
            deltas.append((content, delta, spec))
        for content, delta, partial_spec in reversed(deltas[: number - head.generation.number]):
            spec = _apply_delta(head.generation.spec, delta, partial_spec)
            head = _Head(
                Generation(head.generation.number + 1, spec),
                _get_checksum(content),
                head.base_number,
                head.delta_budget_bytes - len(content),
            )
        return head

    def _recover_head(self, numbers: range, error: CorruptObjectError) -> _Head:
        """Use a snapshot of one of `numbers`. An earlier spec could restore erased data."""
        for snapshot in self._iter_snapshots():
            if snapshot.generation and snapshot.generation in numbers:
                logger.warning("%s Using its copy in snapshot %s.", error, snapshot.id)
                return _Head(Generation(snapshot.generation, snapshot.spec), b"", numbers.start, 0)
        raise type(error)(f"{error} Run `streamnb snapshots restore` with a backup.") from error


def _get_key(number: int) -> str:
    return f"generations/{number:08}"


def _get_checksum(content: bytes) -> bytes:
    return content[-32:]


def _create_conflict(number: int) -> ConcurrentUpdateError:
    return ConcurrentUpdateError(
        f"Another process published generation {number} first. Run the command again."
    )


def _decode(content: bytes, name: str) -> tuple[bytes, GenerationDelta | None, ModelSpec]:
    """Return `content`, its delta unless it is a full copy, and its full or partial spec."""
    delta = find_record(content, name, GenerationDelta)
    return content, delta, conversion.decode_spec(delta.partial_spec if delta else content, name)


def _encode_delta(head: _Head, spec: ModelSpec) -> bytes | None:
    """Return the object that turns `head` into `spec`, or None if a full copy is required."""
    if head.delta_budget_bytes <= 0:
        return None
    old = head.generation.spec
    pairs = zip(old.changes, spec.changes, strict=False)
    kept_count = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
    partial_spec = replace(
        spec,
        changes=spec.changes[kept_count:],
        sources={key: item for key, item in spec.sources.items() if item != old.sources.get(key)},
        erasures=replace(spec.erasures, digests=old.erasures.find_missing_digests(spec.erasures)),
    )
    removed_ids = sorted(old.sources.keys() - spec.sources.keys())
    encoded_spec = conversion.encode_spec(partial_spec)
    delta = GenerationDelta(head.checksum, encoded_spec, removed_ids, kept_count)
    content = encode_record(delta)
    is_lossless = _apply_delta(old, delta, conversion.decode_spec(encoded_spec, "A delta")) == spec
    return content if is_lossless and len(content) <= head.delta_budget_bytes else None


def _apply_delta(old: ModelSpec, delta: GenerationDelta, partial_spec: ModelSpec) -> ModelSpec:
    sources = old.remove_sources(set(delta.removed_sources)).sources | partial_spec.sources
    digests = old.erasures.add_digests(partial_spec.erasures.digests).digests
    return replace(
        partial_spec,
        changes=(*old.changes[: delta.kept_changes], *partial_spec.changes),
        sources={key: sources[key] for key in sorted(sources)},  # as in a decoded full copy
        erasures=replace(partial_spec.erasures, digests=digests),
    )
