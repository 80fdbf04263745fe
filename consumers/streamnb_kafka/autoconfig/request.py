"""The options of `streamnb init`."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple


class InitRequest(NamedTuple):
    """An option that is None is inferred. An empty `customer`, `order` or `time` means none."""

    file: str | None = None
    topic: str | None = None
    bootstrap_servers: str | None = None
    registry_url: str | None = None
    lookups: Sequence[Path] = ()
    target: str | None = None
    history_target: str | None = None
    traits: Sequence[str] = ()
    customer: str | None = None
    order: str | None = None
    time: str | None = None
    purchases: Sequence[str] = ()  # each is FIELD=VALUE
    day_first: bool | None = None
    decimal_mark: str | None = None
    encoding: str | None = None
    lookup_encoding: str | None = None
