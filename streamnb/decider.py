"""The Python API for promotion boxes."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

from msgspec.structs import replace

from streamnb.decisions.engine import DecisionEngine, ScorerFinder
from streamnb.decisions.log import DecisionLog, FileSink
from streamnb.decisions.schemas import Decision, DecisionRequest
from streamnb.decisions.settings import parse_boxes, parse_experiment
from streamnb.errors import ConfigError, ConflictError
from streamnb.learner import Learner
from streamnb.scoring.query import Options, convert_fields


class Decider:
    """Fills promotion boxes from `learner`, which may continue to learn. It is thread-safe.

    `boxes` and `experiment` have the settings of [boxes] and [experiment]. Decisions are appended
    to the JSON Lines file `log`. `close` writes the last ones, and is also called at exit.
    """

    def __init__(
        self,
        learner: Learner,
        boxes: Mapping[str, Mapping[str, Any]],
        experiment: Mapping[str, Any] | None = None,
        log: str | os.PathLike[str] | None = None,
    ) -> None:
        if not (isinstance(learner, Learner) and isinstance(boxes, Mapping)):
            raise ConfigError('Expected Decider(learner, {"home": {"promotions": "<file>"}}).')
        schema = learner.prepare_scorer(Options(scorer="popularity")).schema
        engine = DecisionEngine(
            schema.settings,
            schema.aliases,
            parse_boxes(boxes),
            Path(),
            None if experiment is None else parse_experiment(experiment, schema.settings.zone),
            None if log is None else DecisionLog(partial(FileSink, Path(log).absolute())),
        )
        self._initialize(engine, learner.prepare_scorer)

    def _initialize(self, engine: DecisionEngine, find_scorer: ScorerFinder) -> None:
        self._engine, self._find_scorer = engine.__enter__(), find_scorer

    @classmethod
    def from_engine(cls, engine: DecisionEngine, learner: Learner | None) -> Decider:
        decider = cls.__new__(cls)
        decider._initialize(engine, learner.prepare_scorer if learner else lambda options: None)
        return decider

    def decide(
        self,
        box: str,
        traits: Mapping[str, Any] | None = None,
        *,
        visitor: Any = None,
        cart: Sequence[Any] | None = None,
        shown: Sequence[Any] | None = None,
    ) -> Decision:
        """Return the category and the promotion to show. docs/boxes.md describes the fields."""
        if self._engine.is_closed:
            raise ConflictError("This Decider is closed. Create a new one.")
        request = convert_fields({"box": box, "cart": cart, "shown": shown}, DecisionRequest)
        request = replace(request, traits=traits, visitor=visitor)
        return self._engine.decide(request, self._find_scorer)

    def close(self) -> None:
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
