"""The settings of [boxes] and [experiment]."""

import math
import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal, get_args
from zoneinfo import ZoneInfo

from msgspec import Meta, Struct

from streamnb.decisions.assignment import NO_BOX, Experiment
from streamnb.errors import ConfigError, format_suggestion
from streamnb.normalization.timestamps import extend_to_end_of_day, parse_absolute_time
from streamnb.scoring.query import ScorerName
from streamnb.settings import check_encoding, parse_section

PROMOTION_COLUMNS = ("category", "start", "end", "value")
_ARM_NAMES = (*get_args(ScorerName), NO_BOX)
_SHARE_TOLERANCE = 0.011  # three shares of 0.33 are valid


class BoxSettings(Struct, frozen=True):
    promotions: str
    exclude: tuple[str | int, ...] = ()
    explore: float = 0.0
    columns: dict[str, str] = {}
    encoding: str = "utf-8"
    decimal_mark: Literal[".", ","] | None = None
    day_first: bool | None = None


class ExperimentSettings(Struct, frozen=True):
    name: Annotated[str, Meta(min_length=1, max_length=200)]
    arms: dict[str, Annotated[float, Meta(ge=0)]]
    start: Any = None
    end: Any = None
    control: str | None = None


def parse_boxes(raw_boxes: Mapping[str, Any]) -> dict[str, BoxSettings]:
    """Validate [boxes]. Raises ConfigError."""
    boxes = {}
    for name, raw_box in raw_boxes.items():
        if not isinstance(raw_box, dict):
            raise ConfigError(
                f"[boxes] {name} is not a table. Each box needs a name, as in [boxes.home]."
            )
        if isinstance(path := raw_box.get("promotions"), os.PathLike):
            raw_box = raw_box | {"promotions": os.fspath(path)}
        boxes[name] = box = parse_section(f"boxes.{name}", raw_box, BoxSettings)
        if not 0 <= box.explore <= 1:
            raise ConfigError(
                f"[boxes.{name}] explore is {box.explore:g}, expected a share such as 0.05 for 5%."
            )
        check_encoding(f"boxes.{name}", box.encoding)
        for column in box.columns.keys() - PROMOTION_COLUMNS:
            hint = format_suggestion(column, PROMOTION_COLUMNS)
            raise ConfigError(f"[boxes.{name}] columns has {column!r}, which is not read. {hint}")
    return boxes


def parse_experiment(raw_settings: Mapping[str, Any], zone: ZoneInfo) -> Experiment:
    """Validate [experiment]. Raises ConfigError."""
    settings = parse_section("experiment", dict(raw_settings), ExperimentSettings)
    for arm in settings.arms.keys() - _ARM_NAMES:
        raise ConfigError(
            f"[experiment] arms has {arm!r}, expected a scorer's name or {NO_BOX}."
            f" {format_suggestion(arm, _ARM_NAMES)}"
        )
    shares, total = {a: s for a, s in settings.arms.items() if s}, sum(settings.arms.values())
    if len(shares) < 2 or not abs(total - 1) <= _SHARE_TOLERANCE:
        raise ConfigError(
            f"[experiment] arms is {settings.arms}, expected two or more shares with a sum of 1, as"
            " in { basket = 0.9, none = 0.1 }."
        )
    if settings.control is not None and settings.control not in shares:
        hint = format_suggestion(settings.control, shares)
        raise ConfigError(f"[experiment] control {settings.control!r} is not an arm. {hint}")
    start, end = -math.inf, math.inf
    if settings.start is not None:
        start = parse_absolute_time("[experiment] start", settings.start, zone)
    if settings.end is not None:
        end = parse_absolute_time("[experiment] end", settings.end, zone)
        end = extend_to_end_of_day(end, settings.end, zone)
    if end <= start:
        raise ConfigError(f"[experiment] end {settings.end} is not after start {settings.start}.")
    shares = {arm: share / total for arm, share in shares.items()}
    return Experiment(settings.name, shares, start, end, settings.control)
