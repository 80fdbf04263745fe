"""Integer codes for canonical values. A code is valid only within one process."""

import hashlib
import threading
import zlib
from collections.abc import Callable, Collection, Iterable
from itertools import compress, repeat
from typing import Self

import numpy as np

from streamnb._jit.arrays import Array, ensure_capacity
from streamnb.errors import LimitExceededError
from streamnb.features.packed_values import PackedValues
from streamnb.features.value_cache import ValueCache
from streamnb.normalization.values import UNKNOWN

UNKNOWN_CODE = 0
ERASED_CODE = -1  # the value was present, but has no row of counts


def hash_value(salt: str, text: str) -> bytes:
    """Return the digest that identifies a value in an object that must not contain it."""
    return hashlib.blake2b(text.encode(), digest_size=16, salt=bytes.fromhex(salt)).digest()


def compute_checksums(texts: Iterable[str]) -> Array:
    return np.array([zlib.crc32(text.encode()) for text in texts], np.int64)


class Vocabulary:
    """The values of one variable, numbered in order of insertion.

    The `stage_*` methods require a VocabularyTransaction. They return final codes, but `texts` and
    `codes` contain the new values only after the commit. Readers need no lock.
    """

    def __init__(self, name: str, limit: int) -> None:
        self.name, self.limit = name, limit
        self.texts, self.codes = [UNKNOWN], {UNKNOWN: UNKNOWN_CODE}
        self.staged_codes: dict[str, int] = {}
        self._cache, self._lock = ValueCache(), threading.Lock()
        self._digest_matches: dict[frozenset[bytes], Array] = {}
        self._texts_by_casefold: dict[str, str] = {}
        self._casefolded_count = 0
        self._sorted_codes = self._checksums = np.empty(0, np.int64)

    @property
    def remaining_capacity(self) -> int:
        return self.limit + 1 - len(self.texts)  # UNKNOWN does not count

    def stage_values(self, texts: Collection[str]) -> Array:
        codes = np.fromiter(map(self.codes.get, texts, repeat(-1)), np.int32, len(texts))
        is_new, staged, start = codes < 0, self.staged_codes, len(self.texts)
        new_texts = compress(texts, is_new.tolist())
        codes[is_new] = [staged.setdefault(text, start + len(staged)) for text in new_texts]
        return codes

    def stage_packed(self, values: PackedValues) -> Array:
        """Encode raw values, with INVALID_CODE where `normalize_event_value` raises."""
        return self._cache.get_codes(values, self.stage_values)

    def add_values(self, texts: Collection[str]) -> Array:
        """Return the codes of `texts`. Adds the new ones, or none if they exceed the limit."""
        with VocabularyTransaction([self]):
            return self.stage_values(texts)

    def decode(self, codes: Array) -> list[str]:
        return list(map(self.texts.__getitem__, codes.tolist()))

    def get_sorted_codes(self) -> Array:
        """Return all codes, in the order of their values."""
        if len(self._sorted_codes) < (size := len(self.texts)):
            self._sorted_codes = np.array(sorted(range(size), key=self.texts.__getitem__))
        return self._sorted_codes

    def get_checksums(self) -> Array:
        """Return a hash of each code's value, which is the same in every process."""
        checksums = self._checksums
        if added := self.texts[len(checksums) :]:
            checksums = self._checksums = np.append(checksums, compute_checksums(added))
        return checksums

    def find_case_variant(self, text: str) -> str | None:
        """Return a known value that differs from `text` only by case."""
        for known in self.texts[self._casefolded_count :]:
            if known.casefold() != known:
                self._texts_by_casefold.setdefault(known.casefold(), known)
            self._casefolded_count += 1
        variants = self._texts_by_casefold.get(text.casefold()), text.casefold()
        return next((other for other in variants if other != text and other in self.codes), None)

    def match_digests(self, salts: Collection[str], digests: frozenset[bytes]) -> Array:
        """Return, for each code, whether a digest of its value is in `digests`."""
        matches = self._digest_matches.get(digests, np.zeros(1, bool))
        if added := [
            any(hash_value(salt, text) in digests for salt in salts)
            for text in self.texts[len(matches) :]
        ]:
            matches = self._digest_matches[digests] = np.append(matches, added)
        return matches


class VocabularyTransaction:
    """Locks `vocabularies` for a `with` block, then commits all of their staged values or none.

    It commits none if the block raises, or if one would exceed its limit (LimitExceededError).
    """

    def __init__(self, vocabularies: Iterable[Vocabulary]) -> None:
        # One lock order prevents deadlocks.
        self._vocabularies = sorted(set(vocabularies), key=lambda vocabulary: vocabulary.name)

    def __enter__(self) -> Self:
        for vocabulary in self._vocabularies:
            vocabulary._lock.acquire()
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        try:
            if error_type is None:
                self._commit()
        finally:
            self.rollback()
            for vocabulary in self._vocabularies:
                vocabulary._lock.release()

    def _list_modified(self) -> list[Vocabulary]:
        return [item for item in self._vocabularies if item.staged_codes or item._cache.is_modified]

    def _commit(self) -> None:
        modified = self._list_modified()
        for vocabulary in modified:
            if len(vocabulary.staged_codes) > vocabulary.remaining_capacity:
                raise create_value_limit_error(vocabulary.name, vocabulary.limit)
        for vocabulary in modified:
            vocabulary.texts.extend(vocabulary.staged_codes)
            vocabulary.codes.update(vocabulary.staged_codes)
            vocabulary._cache.commit()

    def rollback(self) -> bool:
        """Discard everything that is staged, and return whether there was anything."""
        modified = self._list_modified()
        for vocabulary in modified:
            vocabulary.staged_codes.clear()
            vocabulary._cache.rollback()
        return bool(modified)


class CodeMap:
    """Caches an integer function of a vocabulary's values. Use it inside a transaction."""

    def __init__(self, vocabulary: Vocabulary, function: Callable[[str], int]) -> None:
        self._vocabulary, self._function = vocabulary, function
        self._results, self._committed_count = np.empty(0, np.int32), 0

    def map_codes(self, codes: Array) -> Array:
        start, texts = self._committed_count, self._vocabulary.texts
        if new_texts := [*texts[start:], *self._vocabulary.staged_codes]:
            self._results = ensure_capacity(self._results, start + len(new_texts))
            self._results[start : start + len(new_texts)] = list(map(self._function, new_texts))
            self._committed_count = len(texts)  # a rollback can reassign the staged codes
        return self._results.take(codes)


def create_value_limit_error(name: str, limit: int) -> LimitExceededError:
    return LimitExceededError(
        f"{name} has more than {limit:,} different values, so it may be unique to each event. "
        "Remove it from [model] or define bins for it, and run `streamnb migrate --apply`. "
        "If a trait needs that many values, raise [limits] distinct_values."
    )
