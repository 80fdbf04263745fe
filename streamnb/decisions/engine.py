"""Makes decisions: assigns the arm, scores the running promotions, chooses one and logs it."""

import atexit
import math
import random
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
from msgspec.structs import replace

from streamnb._jit.arrays import Array
from streamnb.decisions.assignment import NO_BOX, Experiment
from streamnb.decisions.box import Box, RunningPromotions
from streamnb.decisions.choice import (
    NONE_OMITTED,
    choose_by_value,
    choose_promotion,
    list_omitted_indexes,
)
from streamnb.decisions.log import DecisionLog
from streamnb.decisions.periodic_task import PeriodicTask
from streamnb.decisions.schemas import Decision, DecisionRecord, DecisionRequest
from streamnb.decisions.settings import BoxSettings
from streamnb.errors import EmptyModelError, InvalidEventError, QueryError, format_suggestion
from streamnb.parsing.id_hashes import normalize_identifier
from streamnb.scoring.query import Options
from streamnb.scoring.ranker import Ranker
from streamnb.scoring.scorer import SCORING_METHODS, Scorer
from streamnb.scoring.selection import find_categories
from streamnb.settings import ModelSettings
from streamnb.state.model import Model, ReadView

type ScorerFinder = Callable[[Options], Scorer | None]  # None if no model is loaded

RELOAD_INTERVAL_SECONDS = 0.5
_NO_TRAITS: dict[str, Any] = {}
_OPTIONS_BY_ARM: dict[str | None, Options] = {None: Options(), NO_BOX: Options(scorer="popularity")}
_OPTIONS_BY_ARM |= {name: Options(scorer=name) for name in SCORING_METHODS}


class DecisionEngine:
    """A thread-safe context manager. Raises InputFileError if a promotions file is invalid."""

    def __init__(
        self,
        model: ModelSettings,
        aliases: Mapping[str, str],
        boxes: Mapping[str, BoxSettings],
        directory: Path,
        experiment: Experiment | None = None,
        log: DecisionLog | None = None,
    ) -> None:
        self.boxes = {name: Box(settings, directory, model) for name, settings in boxes.items()}
        self.experiment, self.log, self._customer_trait = experiment, log, model.customer or ""
        self._rng, self.is_closed = random.Random(), False
        self._empty_scorer = Scorer(Model(model, aliases=aliases))
        self._reloader = PeriodicTask("promotions", self._reload_boxes, RELOAD_INTERVAL_SECONDS)

    def _reload_boxes(self) -> None:
        for box in self.boxes.values():
            box.reload_if_changed()

    def _prepare_process(self) -> None:
        self._rng.seed()
        self._reload_boxes()
        if self.log:
            self.log.start()
        atexit.register(self.close)  # here, because multiprocessing clears the parent's handlers

    def __enter__(self) -> Self:
        if self.boxes:
            self._reloader.ensure_started(self._prepare_process)
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        atexit.unregister(self.close)
        self.is_closed = True
        self._reloader.stop(0.0)
        if self.log:
            self.log.close()

    def list_problems(self) -> list[str]:
        problems = [
            f"{box.error} The box {name} uses its previous promotions."
            for name, box in self.boxes.items()
            if box.error
        ]
        if self.log and (error := self.log.error):
            problems.append(f"The decision log is not being written. {error}")
        return problems

    def decide(
        self, request: DecisionRequest, find_scorer: ScorerFinder, strict: bool = True
    ) -> Decision:
        """Raises QueryError for an invalid request, in every arm alike.

        Unless `strict`, traits outside the model are ignored.
        """
        if (box := self.boxes.get(request.box)) is None:
            hint = format_suggestion(request.box, self.boxes)
            raise QueryError("box", f"[boxes] has no box {request.box!r}. {hint}", True)
        self._reloader.ensure_started(self._prepare_process)
        now, decision, experiment = (
            time.time(),
            Decision(self._rng.randbytes(16).hex()),
            self.experiment,
        )
        if (customer := (request.traits or _NO_TRAITS).get(self._customer_trait)) is not None:
            customer = _parse_id(self._customer_trait, customer)
        visitor = customer
        if request.visitor is not None:
            visitor = _parse_id("visitor", request.visitor) or customer
        if experiment and not experiment.start <= now < experiment.end:
            experiment = None
        if experiment and visitor:
            decision.arm = experiment.assign_arm(visitor)
        elif experiment:
            decision.notes.append("The request has no visitor, so it is not in the experiment.")
        if box.error:
            decision.notes.append(f"{box.path.name} is invalid, so its previous version is in use.")
        options = _OPTIONS_BY_ARM[decision.arm]
        if request.cart is not None:
            options = replace(options, cart=request.cart)
        scorer = find_scorer(options) or self._empty_scorer
        has_scores = _fill_decision(
            decision, request, box, scorer, options, now, self._rng.random(), strict
        )
        if self.log:
            self.log.append(
                DecisionRecord(
                    decision.decision_id,
                    math.floor(now * 1_000) / 1_000,  # as precise as a Kafka timestamp
                    request.box,
                    experiment.name if experiment else None,
                    experiment.allocation if experiment else None,
                    decision.arm,
                    visitor,
                    customer,
                    decision.category,
                    decision.probability,
                    decision.propensity,
                    decision.generation,
                    not has_scores,
                )
            )
        return decision


def _parse_id(field: str, value: Any) -> str | None:
    try:
        return normalize_identifier(value)
    except InvalidEventError as error:
        raise QueryError(field, f"the value {error}") from None


def _fill_decision(
    decision: Decision,
    request: DecisionRequest,
    box: Box,
    scorer: Scorer,
    options: Options,
    now: float,
    draw: float,
    strict: bool,
) -> bool:
    """Return False if the choice needed scores, and the model had none."""
    encoder, omitted, explore = scorer.encoder, NONE_OMITTED, box.settings.explore
    ignored: list[str] = []
    traits, has_scores = request.traits or _NO_TRAITS, True
    with scorer.model.read() as view:
        codes = encoder.encode_query(traits, scorer.as_of, None if strict else ignored)
        running, decision.generation = (
            box.get_running_promotions(scorer.schema, now),
            scorer.generation,
        )
        if request.cart or request.shown:
            in_cart = running.find_indexes(encoder, "cart", request.cart) if request.cart else ()
            shown = running.find_indexes(encoder, "shown", request.shown or ())
            omitted = list_omitted_indexes(len(running.categories), in_cart, shown)
        if ignored:
            decision.notes.append(f"The model has no trait {ignored[0]!r:.80}, so it is ignored.")
        if decision.arm == NO_BOX or len(omitted) == len(running.categories):
            return True
        try:
            cached = view.cache.get(key := (box, scorer.get_method(options)))
            if not cached or cached[0] is not running:
                cached = view.cache[key] = running, *_prepare_ranker(scorer, view, running, options)
        except (EmptyModelError, QueryError) as error:
            has_scores = False
            cause = error.message if isinstance(error, QueryError) else "no model is loaded."
            decision.notes.append(f"The choice is by value alone, because {cause}")
            index, decision.propensity = choose_by_value(running.values, omitted, explore, draw)
        else:
            _, ranker, indexes = cached
            probabilities = ranker.score_query(codes, scorer.find_cart(ranker, options))
            index, probability, decision.propensity = choose_promotion(
                probabilities, indexes, running.values, omitted, explore, draw
            )
            decision.probability = probability or None
    decision.category = running.categories[index]
    decision.promotion = running.promotions[index].attributes.copy()
    return has_scores


def _prepare_ranker(
    scorer: Scorer, view: ReadView, running: RunningPromotions, options: Options
) -> tuple[Ranker, Array]:
    """Return a ranker of the running categories, and the category index of each, or ABSENT."""
    among = Options(top=0, among=running.categories, scorer=scorer.get_scorer_name(options))
    ranker = scorer.get_ranker(view, among)
    indexes = find_categories(view.counts, scorer.encoder, "box", running.categories)
    return ranker, np.array(list(indexes.values()))
