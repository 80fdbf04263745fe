"""Translates field names and values, in several languages, to the concepts of vocabulary.toml."""

import re
import tomllib
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, lru_cache
from importlib.resources import files

type Concepts = frozenset[str]

UNKNOWN_WORD = "unknown"
_MAX_WORDS, _MAX_WORD_LENGTH = 20, 40
_MAX_PHRASE_WORDS = 3
_MIN_EMBEDDED_LENGTH = 6  # of a Latin word that is recognized inside an unknown one
_ENDINGS = ("", "s", "es", "n", "en")  # plurals, and the links of German and Dutch compounds
_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_UNSPACED_SCRIPT = re.compile(r"[\u0e00-\u0e7f\u1100-\u11ff\u3040-\u9fff]")
_REPLACEMENTS = str.maketrans({"#": " no ", "°": "o ", "ı": "i", "ł": "l", "đ": "d"})  # noqa: RUF001


def split_words(text: str) -> list[str]:
    """Return the words and numbers of `text`, in lower case and without accents."""
    text = unicodedata.normalize("NFKD", text)
    text = "".join(char for char in text if unicodedata.category(char) != "Mn")
    text = _CAMEL_CASE_BOUNDARY.sub(" ", text).casefold().translate(_REPLACEMENTS)
    return re.findall(r"[^\W\d_]+|\d+", text)


class Vocabulary:
    """`words_by_concept` is a table of vocabulary.toml."""

    def __init__(self, words_by_concept: dict[str, str]) -> None:
        self._words: dict[str, set[str]] = defaultdict(set)
        self._stems: dict[str, set[str]] = defaultdict(set)
        for concept, words in words_by_concept.items():
            for word in words.split():
                entries = self._stems if word.endswith("*") else self._words
                entries["".join(split_words(word))].add(concept)
        embedded = [
            word
            for word in self._words
            if len(word) >= _MIN_EMBEDDED_LENGTH or _UNSPACED_SCRIPT.match(word)
        ]
        self._embedded_words = re.compile("|".join(sorted(embedded, key=len, reverse=True)))
        self.find_concepts = lru_cache(maxsize=4_096)(self._find_concepts)

    def _find_concepts(self, text: str) -> Concepts:
        """Return the concepts of the words of `text`, with UNKNOWN_WORD if any is not listed."""
        return frozenset(self._iter_concepts(split_words(text)[:_MAX_WORDS])) - {"filler"}

    def _iter_concepts(self, words: list[str]) -> Iterator[str]:
        while words:
            for length in range(min(_MAX_PHRASE_WORDS, len(words)), 1, -1):
                if concepts := self._words.get("".join(words[:length])):
                    break
            else:
                length, concepts = 1, self._translate_word(words[0][:_MAX_WORD_LENGTH])
            yield from concepts
            words = words[length:]

    def _translate_word(self, word: str) -> set[str]:
        if word.isdigit():
            return self._words.get(word, set())
        if concepts := self._look_up(word) or self._split_compound(word):
            return concepts
        return {UNKNOWN_WORD}.union(*map(self._look_up, self._embedded_words.findall(word)))

    def _look_up(self, word: str) -> set[str]:
        for ending in _ENDINGS:
            base = word.removesuffix(ending)
            if base in self._words and (base == word or len(base) > 2):
                return self._words[base]
        return set().union(*(found for stem, found in self._stems.items() if word.startswith(stem)))

    def _split_compound(self, word: str) -> set[str]:
        """Return the concepts of the fewest listed words that form `word`, or an empty set."""
        min_length = 1 if _UNSPACED_SCRIPT.search(word) else 3
        splits: dict[int, list[set[str]]] = {0: []}  # by the length of the prefix that they form
        for end in range(1, len(word) + 1):
            options = [
                [*parts, concepts]
                for start, parts in splits.items()
                if end - start >= min_length or word[start:end] in ("id", "no", "nr", "is", "at")
                if (concepts := self._look_up(word[start:end]))
            ]
            if options:
                splits[end] = min(options, key=len)
        return set().union(*splits.get(len(word), []))


@cache
def _load_vocabulary(table: str) -> Vocabulary:
    text = files("streamnb_kafka.autoconfig").joinpath("vocabulary.toml").read_text("utf-8")
    return Vocabulary(tomllib.loads(text)[table])


def find_name_concepts(name: str) -> Concepts:
    return _load_vocabulary("names").find_concepts(name)


def find_value_concepts(value: str) -> Concepts:
    return _load_vocabulary("values").find_concepts(value)
