"""The exception hierarchy. Every message names the cause and the remedy.

Each error has one of four kinds, which tells the caller what can resolve it:

    ConfigError     a change to the settings or arguments
    DataError       a change to the event, file, query or stored object
    ConflictError   a decision, because the request contradicts the store or the log
    TransientError  a retry
"""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class StreamnbError(Exception):
    """The base class of every error that streamnb raises."""


class ConfigError(StreamnbError, ValueError):
    """A setting or an argument is invalid."""


class DataError(StreamnbError):
    """An input or a stored object is invalid."""


class ConflictError(StreamnbError):
    """A valid request contradicts the state of the store or the log."""


class TransientError(StreamnbError):
    """An operation failed, and a retry may succeed."""


class InvalidEventError(DataError, ValueError):
    """An event cannot be learned. `reason` contains no event data, so it is safe to store."""

    def __init__(self, reason: str, value: object = None) -> None:
        super().__init__(reason if value is None else f"{reason}: {value!r:.80}")
        self.reason = reason


class AmbiguousValueError(InvalidEventError):
    """A value has two valid interpretations, such as the date 01/02/2024."""


class InputFileError(DataError, ValueError):
    """A file or a table is unreadable, malformed or lacks a required column."""


class QueryError(DataError, ValueError):
    """A query is invalid. `field` is the path of the invalid part."""

    def __init__(self, field: str, message: str, is_model_specific: bool = False) -> None:
        super().__init__(f"{field}: {message}")
        self.field, self.message = field, message
        self.is_model_specific = is_model_specific  # well formed, but not for this model


class EmptyModelError(DataError):
    """The model has no counts to score with."""


class LimitExceededError(DataError):
    """The input exceeds a limit that bounds memory use."""


class CorruptObjectError(DataError):
    """A stored object is missing, truncated or modified."""


class ObjectNotFoundError(CorruptObjectError):
    """A listed or referenced object does not exist. Retention may have just deleted it."""


class UnsupportedFormatError(DataError):
    """A newer release wrote a stored object. Unlike a corrupt object, it is never skipped."""


class LogGapError(ConflictError):
    """The log does not contain the offsets that a shard needs next."""


class ConcurrentUpdateError(ConflictError):
    """Another process published a generation after this one planned its change."""


class ServiceUnavailableError(TransientError):
    """Kafka, the store or the Schema Registry cannot be reached or written."""


class OutputFileError(TransientError):
    """An output file cannot be written."""


def format_suggestion(name: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the choice closest to `name`, or lists the choices."""
    by_casefold = {choice.casefold(): choice for choice in choices}
    if matches := difflib.get_close_matches(name.casefold(), by_casefold, n=1):
        return f"Did you mean {by_casefold[matches[0]]!r}?"
    names = list(by_casefold.values())
    suffix = f" and {len(names) - 30:,} more" if len(names) > 30 else ""
    return f"The choices are: {', '.join(names[:30]) or 'none'}{suffix}."


def import_extra(module: str, extra: str) -> ModuleType:
    """Import `module`, or raise a ConfigError that says how to install `extra`."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ConfigError(
            f"The module {module} requires the {extra} extra. In the streamnb source directory,"
            f" run: pip install '.[{extra}]'"
        ) from error
