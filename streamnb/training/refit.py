"""Decides when the scorers are fitted again."""

import math

from msgspec.structs import replace

from streamnb import limits
from streamnb.normalization.timestamps import DAY_SECONDS
from streamnb.scoring.blend import Blend
from streamnb.scoring.scorer import Scorer
from streamnb.state.model import Model
from streamnb.training.basket.optimizer import fit_basket
from streamnb.training.optimizer import fit_blend

REFIT_AFTER_SECONDS, REFIT_AFTER_LINES = 30 * DAY_SECONDS, 20_000_000
# Undated orders have no trend terms to follow a drift, so a small model is fitted more often.
UNDATED_GROWTH = 1.125


def is_refit_due(blend: Blend, model: Model) -> bool:
    """Return whether the line count has halved or doubled, or event time has moved 30 days."""
    with model.read() as view:
        line_count, now = view.line_count, view.confirmed_now
    if line_count == blend.line_count:
        return False
    upper_bound = min(2 * blend.line_count, blend.line_count + REFIT_AFTER_LINES)
    if now == -math.inf and line_count < limits.SAMPLE_LINES and not blend.has_signed_weights:
        upper_bound = math.ceil(UNDATED_GROWTH * blend.line_count)
    if not blend.line_count / 2 < line_count < upper_bound:
        return True
    return now > blend.event_time + REFIT_AFTER_SECONDS


def refit_if_due(model: Model, blend: Blend | None, with_basket: bool = True) -> Blend:
    """Return `blend`, or a new fit if it is None or outdated, or lacks the basket scorer's part."""
    blend = blend or Blend.create_unfitted(model.schema)
    blend = fit_blend(model) if is_refit_due(blend, model) else blend
    is_basket_current = blend.basket and blend.basket.aliases == model.schema.aliases
    if with_basket and blend.line_count and not is_basket_current:
        return replace(blend, basket=fit_basket(model, blend))
    return blend


def refresh_blend(scorer: Scorer, with_basket: bool = True) -> None:
    """Give `scorer` a new fit if its own is outdated."""
    if (blend := refit_if_due(scorer.model, scorer.blend, with_basket)) is not scorer.blend:
        scorer.set_blend(blend)
