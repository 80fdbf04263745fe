"""Loads the configuration, times and model that a command's options select."""

import os
from collections.abc import Mapping
from pathlib import Path
lazy from datetime import datetime

lazy from streamnb.learner import Learner
lazy from streamnb.normalization.timestamps import format_timestamp, parse_time_expression
lazy from streamnb_kafka.cli.terminal import configure_logging, logger, track_progress
lazy from streamnb_kafka.config import load_config
lazy from streamnb_kafka.context import AppContext
lazy from streamnb_kafka.operations.query import load_learner


def open_context(
    path: Path | None,
    json_logs: bool = False,
    environment: Mapping[str, str] = os.environ,
    is_optional: bool = False,
) -> AppContext:
    """Load the configuration, then configure logging.

    Call this before using any other lazy import, so that an invalid configuration is reported
    without waiting for NumPy and Numba.
    """
    config = load_config(path, environment, is_optional)
    configure_logging(json_logs)
    return AppContext(config)


def parse_time_option(context: AppContext, text: str | None) -> float | None:
    """Parse a time in the model's time zone, and log the timestamp that it denotes."""
    if not text:
        return None
    zone = context.config.model.zone
    timestamp = parse_time_expression(text, zone)
    local_time = f" ({datetime.fromtimestamp(timestamp, zone):%a %Y-%m-%d %H:%M:%S} in {zone.key})"
    suffix = "" if zone.key == "UTC" else local_time
    logger.info("%r means %s%s.", text, format_timestamp(timestamp), suffix)
    return timestamp


def load_selected_learner(context: AppContext, snapshot: str | None, at: str | None) -> Learner:
    return load_learner(context, snapshot, parse_time_option(context, at), track_progress)
