"""A promotion box: its promotions file, and the promotions that are running."""

import logging
import math
from pathlib import Path
from typing import Any

import numpy as np

from streamnb.decisions.promotions import Promotion, read_promotions
from streamnb.decisions.settings import BoxSettings
from streamnb.errors import InputFileError
from streamnb.features.encoder import FeatureEncoder
from streamnb.features.schema import FeatureSchema
from streamnb.features.vocabulary import Vocabulary
from streamnb.normalization.values import normalize_value
from streamnb.settings import ModelSettings

logger = logging.getLogger("streamnb")


def resolve_category(schema: FeatureSchema, name: str) -> str:
    """Return the name under which the model serves `name`, which may differ in case."""
    if name not in schema.categories.codes:
        name = schema.categories.find_case_variant(name) or name
    return schema.aliases.get(name, name)


class RunningPromotions:
    """One promotion for each category that a box may show at `now`.

    Of several, it is the one with the highest value, then the latest start, then the first row.
    """

    def __init__(
        self, promotions: list[Promotion], settings: BoxSettings, schema: FeatureSchema, now: float
    ) -> None:
        self._source, self._vocabulary = promotions, schema.categories
        self._vocabulary_size = len(schema.categories.texts)
        times = [time for promotion in promotions for time in (promotion.start, promotion.end)]
        self._start = max((time for time in times if time <= now), default=-math.inf)
        self._end = min((time for time in times if time > now), default=math.inf)
        excluded = {
            resolve_category(schema, normalize_value(name)).casefold() for name in settings.exclude
        }
        by_key: dict[str, tuple[str, Promotion]] = {}
        running = [promotion for promotion in promotions if promotion.start <= now < promotion.end]
        for promotion in sorted(running, key=lambda item: (-item.value, -item.start)):
            if (name := resolve_category(schema, promotion.category)).casefold() not in excluded:
                key = name if name in schema.categories.codes else name.casefold()
                by_key.setdefault(key, (name, promotion))
        self.categories = tuple(name for name, _ in by_key.values())
        self.promotions = [promotion for _, promotion in by_key.values()]
        self.values = np.array([promotion.value for promotion in self.promotions])
        self._indexes = {name.casefold(): index for index, name in enumerate(self.categories)}
        self._indexes |= {name: index for index, name in enumerate(self.categories)}

    def is_current(self, promotions: list[Promotion], categories: Vocabulary, now: float) -> bool:
        return (
            self._start <= now < self._end
            and promotions is self._source
            and categories is self._vocabulary
            and len(categories.texts) == self._vocabulary_size
        )

    def find_indexes(
        self, encoder: FeatureEncoder, field: str, items: tuple[Any, ...]
    ) -> list[int]:
        """Return the index of each category or product id that has a promotion, in order."""
        schema, known, indexes = encoder.schema, self._indexes, []
        for item in items:
            if field == "shown" and type(item) is str and item in known:  # never a product id
                indexes.append(known[item])
                continue
            code = encoder.encode_query_category(field, item)
            name = schema.categories.texts[code] or resolve_category(
                schema, encoder.normalize_query_value(field, item)
            )
            name = schema.aliases.get(name, name)
            if (index := known.get(name, known.get(name.casefold()))) is not None:
                indexes.append(index)
        return indexes


class Box:
    """Raises InputFileError if the first version of its promotions file is invalid."""

    def __init__(self, settings: BoxSettings, directory: Path, model: ModelSettings) -> None:
        self.settings, self._model = settings, model
        self.path = directory.absolute() / Path(settings.promotions).expanduser()
        self.error: Exception | None = None  # why the file's current version is not in use
        self._file_version = self._read_file_version()
        self.promotions = read_promotions(self.path, settings, model)
        self._running: RunningPromotions | None = None

    def _read_file_version(self) -> tuple[int, ...]:
        try:
            stat = self.path.stat()
        except OSError as error:
            raise InputFileError(f"{self.path} cannot be read: {error.strerror}.") from error
        return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns

    def reload_if_changed(self) -> None:
        """Read a new version of the file. If it is invalid, keep the old one and set `error`."""
        try:
            previous_version, self._file_version = self._file_version, ()
            self._file_version = self._read_file_version()
            if self._file_version == previous_version:
                return
            promotions = read_promotions(self.path, self.settings, self._model)
            if (
                self._read_file_version() == self._file_version
            ):  # otherwise, it is still being written
                self.promotions, self.error = promotions, None
                logger.info("Loaded %s promotions from %s.", f"{len(promotions):,}", self.path.name)
        except Exception as error:  # the thread must survive any error of a library
            if str(error) != str(self.error):
                logger.warning("%s The previous promotions stay in use.", error)
            self.error = error.with_traceback(None)

    def get_running_promotions(self, schema: FeatureSchema, now: float) -> RunningPromotions:
        running, promotions = self._running, self.promotions
        if not (running and running.is_current(promotions, schema.categories, now)):
            self._running = running = RunningPromotions(promotions, self.settings, schema, now)
        return running
