"""The part of `streamnb check` that tests the boxes and the decision log."""

import os
import re
import time
from collections.abc import Iterator

import numpy as np

from streamnb.decisions.assignment import Experiment
from streamnb.decisions.box import Box, resolve_category
from streamnb.errors import OutputFileError, format_suggestion
from streamnb.experiments.order_history import OrderHistory
from streamnb.features.order_batch import NO_ID
from streamnb.features.schema import FeatureSchema
from streamnb.normalization.values import normalize_value
from streamnb_kafka.config import Config
lazy from streamnb_kafka.connectors.decision_topic import check_topic_access
lazy from streamnb_kafka.connectors.kafka_clients import KafkaClientFactory

_MAX_NAMED_CATEGORIES = 5
_DATE = re.compile(r"\d{1,4}([-/.])\d\d?\1\d{2,4}")


def list_box_notes(name: str, box: Box, schema: FeatureSchema) -> Iterator[str]:
    """Describe the names that are probably mistyped."""
    running, known = box.get_running_promotions(schema, time.time()), schema.categories.codes
    if not running.categories:
        yield f"The box {name} has no running promotion, so it shows nothing."
    for header in box.promotions[0].attributes if box.promotions else ():
        if any(_DATE.match(str(item.attributes.get(header))) for item in box.promotions):
            yield (
                f"The column {header!r} of {box.path.name} has dates, and is only returned. If"
                f' promotions start or end then, set columns = {{ end = "..." }} in [boxes.{name}].'
            )
    unknown = [category for category in running.categories if category not in known]
    for category in unknown[:_MAX_NAMED_CATEGORIES] if len(known) > 1 else ():
        yield (
            f"Nobody has bought {category!r}, so the box {name} shows it only by chance, or after"
            f" all others. {format_suggestion(category, filter(None, known))}"
        )
    promoted = {resolve_category(schema, item.category).casefold() for item in box.promotions}
    for excluded in map(normalize_value, box.settings.exclude):
        if (category := resolve_category(schema, excluded)) not in known and (
            category.casefold() not in promoted
        ):
            yield f"The box {name} excludes {excluded!r}, which is neither promoted nor bought."


def list_experiment_notes(experiment: Experiment, sample: OrderHistory) -> Iterator[str]:
    """Describe what a report would lack."""
    if not experiment.start <= (now := time.time()) < experiment.end:
        state = "has not started" if now < experiment.start else "has ended"
        yield f"The experiment {experiment.name} {state}, so boxes use the default scorer."
    if sample.undated_count:
        yield f"{sample.undated_count:,} sampled orders have no time. A report needs [events] time."
    orders = sample.take_orders()
    for setting, is_missing in (
        ("revenue", np.isnan(orders.amounts)),
        ("visitor", orders.visitors == NO_ID),
    ):
        if count := np.count_nonzero(is_missing):
            yield (
                f"{count:,} of {len(is_missing):,} sampled orders have no valid {setting}, which an"
                f" experiment report reads from the field that [events] {setting} names."
            )


def check_decision_log(config: Config) -> str:
    """Return a description of the log. Raises StreamnbError if it cannot be written."""
    assert config.decisions, "the caller has checked this"
    if topic := config.decisions.topic:
        exists = check_topic_access(KafkaClientFactory(config), topic)
        return f"The decision topic {topic} {'allows writes' if exists else 'will be created'}."
    path = config.resolve_path(config.decisions.path or "")
    existing = next(part for part in (path, *path.parents) if part.exists())
    if existing.is_dir() == (existing == path) or not os.access(existing, os.W_OK):
        raise OutputFileError(f"[decisions] path {path} cannot be written. Choose another file.")
    return f"The decision log {path.name} allows writes."
