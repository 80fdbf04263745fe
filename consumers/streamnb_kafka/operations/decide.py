"""Assembles the boxes, the experiment and the decision log of a configuration."""

import logging
import os
from functools import partial

from streamnb.decider import Decider
from streamnb.decisions.engine import DecisionEngine
from streamnb.decisions.log import DecisionLog, FileSink
from streamnb.errors import DataError, EmptyModelError, TransientError
from streamnb.learner import Learner
from streamnb_kafka.config import Config, load_config
from streamnb_kafka.context import AppContext
from streamnb_kafka.operations.query import load_live_learner
lazy from streamnb_kafka.connectors.decision_topic import TopicSink
lazy from streamnb_kafka.connectors.kafka_clients import KafkaClientFactory

logger = logging.getLogger("streamnb")


def create_engine(config: Config, is_logged: bool = True) -> DecisionEngine:
    """Read the promotions files. The decision log connects in the background."""
    log, settings = None, config.decisions if is_logged else None
    if settings and settings.path:
        log = DecisionLog(
            partial(FileSink, config.resolve_path(settings.path)), settings.buffer_mib
        )
    elif settings and (topic := settings.topic):
        log = DecisionLog(lambda: TopicSink(KafkaClientFactory(config), topic), settings.buffer_mib)
    return DecisionEngine(
        config.model, config.aliases, config.boxes, config.directory, config.experiment, log
    )


def find_live_learner(context: AppContext) -> Learner | None:
    """Return None if the store is empty or cannot be read, since a box needs no model."""
    try:
        return load_live_learner(context)
    except EmptyModelError:
        return None
    except (TransientError, DataError) as error:
        logger.warning("%s", error)
        return None


def open_decider(config: str | os.PathLike[str] | None = None) -> Decider:
    """Return a Decider for a streamnb.toml, with the model that its store has now."""
    context = AppContext(load_config(config))
    return Decider.from_engine(create_engine(context.config), find_live_learner(context))
