"""Fits the blend by minimizing the log loss of a model's recent orders. It is deterministic."""

import itertools
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from streamnb import limits
from streamnb._jit.arrays import Array
from streamnb.features.schema import FeatureSchema
from streamnb.scoring.blend import DEFAULT_SHRINKAGE, TERM_PROVIDERS, Blend, QuadraticApproximation
from streamnb.scoring.factor_terms import CountTerms
from streamnb.scoring.quadratic import solve_non_negative
from streamnb.scoring.term_table import TermLayout
from streamnb.scoring.terms import Term
from streamnb.state.model import Model
from streamnb.training.dataset import Block, TrainingDataset

SHRINKAGES = np.array([1 / 16, 1 / 4, 1.0, 4.0, 16.0, 128.0, 1024.0])
# The penalty for each step from the default shrinkage. Too little is worse than too much.
STEP_DOWN_NATS, STEP_UP_NATS = 5.0, 2.0
SHRINKAGE_SAMPLE_ORDERS, SHRINKAGE_SAMPLE_CELLS = 4_000, 4_000_000  # orders x categories
# A trait that gains this much per line is strong, and has approximations without it.
STRONG_TRAIT_NATS, MAX_STRONG_TRAITS = 0.1, 3
# Bounds on orders x terms x categories for memory, and on that x terms for time.
MAX_CELLS, MAX_PRODUCTS = 75e6, 4e10
MIN_ORDERS = 256
CONVERGENCE_NATS, MAX_NEWTON_STEPS = 2.0, 12


class LossDerivatives(NamedTuple):
    loss: float
    gradient: Array
    hessian: Array


def fit_blend(model: Model) -> Blend:
    schema, blend = model.schema, Blend.create_unfitted(model.schema)
    with model.read() as view:
        blend = replace(blend, line_count=view.line_count, event_time=view.confirmed_now)
    if not blend.line_count:
        return blend
    layout = TermLayout(schema, TERM_PROVIDERS)
    term_count, category_count = len(layout.terms), len(schema.categories.texts)
    max_orders = min(MAX_CELLS, MAX_PRODUCTS / term_count) / (term_count * category_count)
    dataset = TrainingDataset(model, int(np.clip(max_orders, MIN_ORDERS, limits.SAMPLE_ORDERS)))
    shrinkage, gains = _choose_shrinkage(dataset, schema)
    blend = replace(blend, shrinkage=shrinkage, gains=gains)
    blocks = [block for (block,) in dataset.iter_blocks(layout, [shrinkage])]
    if not blocks:
        return blend
    terms = _select_useful_terms(layout, blocks)
    indexes = layout.get_indexes(terms)
    blocks = [block._replace(rows=block.rows[indexes]) for block in blocks]
    covariance = _compute_derivatives(blocks, np.arange(len(terms)), np.zeros(len(terms))).hessian
    blend = replace(blend, terms=terms, covariance=covariance)
    subsets = _list_absent_factors(schema, gains)
    return replace(blend, approximations=[_fit_weights(blend, blocks, item) for item in subsets])


def _compute_log_softmax(logits: Array) -> Array:
    logits = logits - logits.max(axis=-1, keepdims=True)
    normalized: Array = logits - np.log(np.exp(logits).sum(axis=-1, keepdims=True))
    return normalized


def _choose_shrinkage(dataset: TrainingDataset, schema: FeatureSchema) -> tuple[Array, Array]:
    """Return the best shrinkage for each count term on its own, and each factor's gain."""
    layout, shape = TermLayout(schema, [CountTerms]), (len(schema.factors), 2)
    gains, line_count = np.zeros((len(SHRINKAGES), len(layout.terms))), 1.0
    choices = [np.full(shape, shrinkage) for shrinkage in SHRINKAGES]
    max_orders = min(
        SHRINKAGE_SAMPLE_ORDERS, SHRINKAGE_SAMPLE_CELLS // len(schema.categories.texts)
    )
    stride = 1 + len(dataset.orders) // max(max_orders, MIN_ORDERS)
    for blocks in dataset.iter_blocks(layout, choices, stride):
        orders, categories = blocks[0].purchases.nonzero()
        line_weights = blocks[0].purchases[orders, categories]
        line_count += float(line_weights.sum())
        for choice, block in enumerate(blocks):
            log_lifts = _compute_log_softmax(block.log_prior + block.matrix) - block.log_prior
            gains[choice] += log_lifts[block.rows[:, orders], categories] @ line_weights
    steps = np.arange(len(SHRINKAGES)) - np.searchsorted(SHRINKAGES, DEFAULT_SHRINKAGE)
    penalties = np.maximum(STEP_UP_NATS * steps, -STEP_DOWN_NATS * steps)
    best = (gains - penalties[:, None]).argmax(axis=0)
    factor_gains = gains[best, np.arange(len(best))].reshape(shape).max(axis=1, initial=0)
    return SHRINKAGES[best].reshape(shape), factor_gains / line_count


def _select_useful_terms(layout: TermLayout, blocks: list[Block]) -> list[Term]:
    by_block = [np.abs(block.matrix).max(axis=1)[block.rows].max(axis=1) for block in blocks]
    magnitudes = zip(layout.terms, np.max(by_block, axis=0), strict=True)
    return [
        term
        for term, magnitude in magnitudes
        if layout.providers[term.name].is_useful(term.name, magnitude)
    ]


def _list_absent_factors(schema: FeatureSchema, gains: Array) -> list[list[int]]:
    """For each subset of the strong traits, return the factors that contain any of them."""
    columns = np.argsort(-gains[: len(schema.traits)], kind="stable")[:MAX_STRONG_TRAITS]
    strong_traits = [
        schema.traits[column] for column in columns if gains[column] > STRONG_TRAIT_NATS
    ]
    return [
        [factor for factor, traits in enumerate(schema.factors) if set(traits) & set(subset)]
        for size in range(len(strong_traits) + 1)
        for subset in itertools.combinations(strong_traits, size)
    ]


def _compute_derivatives(blocks: list[Block], terms: Array, weights: Array) -> LossDerivatives:
    loss, gradient, hessian = 0.0, np.zeros(len(terms)), np.zeros((len(terms), len(terms)))
    for rows, matrix, log_prior, purchases in blocks:
        features = matrix[rows[terms]]  # by term, order and category
        flat_features = features.reshape(len(terms), purchases.size)  # a view
        logits = (weights.astype(np.float32) @ flat_features).reshape(purchases.shape)
        log_probabilities = _compute_log_softmax(log_prior + logits)
        probabilities = np.exp(np.maximum(log_probabilities, -40))  # denormals are very slow
        loss -= float(np.sum(purchases * log_probabilities, dtype=np.float64))
        features -= np.einsum("toc,oc->to", features, probabilities)[:, :, None]
        gradient -= flat_features @ purchases.ravel()
        features *= np.sqrt(probabilities * purchases.sum(axis=1, keepdims=True))
        hessian += flat_features @ flat_features.T
    return LossDerivatives(loss, gradient, hessian)


def _fit_weights(
    blend: Blend, blocks: list[Block], absent_factors: list[int]
) -> QuadraticApproximation:
    """Return the approximation around the best weights without `absent_factors`."""
    terms = blend.select_terms(absent_factors)
    weights = prior = blend.compute_prior_weights(terms)
    # Most steps use a subsample of the blocks, on which they are cheap.
    for subsample in [blocks[::8], blocks] if len(blocks) > 64 else [blocks]:
        weights, derivatives = _minimize_loss(subsample, terms, weights, prior, blend.l2_penalty)
    hessian, linear_term = np.zeros_like(blend.covariance), np.zeros(len(blend.terms))
    hessian[np.ix_(terms, terms)] = derivatives.hessian
    linear_term[terms] = derivatives.hessian @ weights - derivatives.gradient
    return QuadraticApproximation(absent_factors, hessian, linear_term)


def _minimize_loss(
    blocks: list[Block], terms: Array, weights: Array, prior: Array, l2_penalty: float
) -> tuple[Array, LossDerivatives]:
    """Run Newton's method with backtracking. Solving the approximation is the final step."""
    derivatives, step_size = _compute_derivatives(blocks, terms, weights), 1.0
    for _ in range(MAX_NEWTON_STEPS):
        gradient = derivatives.gradient + l2_penalty * (weights - prior)
        hessian = derivatives.hessian + l2_penalty * np.eye(len(terms))
        step = weights - solve_non_negative(hessian, hessian @ weights - gradient)
        if gradient @ step < CONVERGENCE_NATS:
            break
        new_weights = weights - step_size * step
        new_derivatives = _compute_derivatives(blocks, terms, new_weights)
        norm_change = np.sum((new_weights - prior) ** 2) - np.sum((weights - prior) ** 2)
        if new_derivatives.loss + l2_penalty / 2 * norm_change < derivatives.loss:
            weights, derivatives, step_size = new_weights, new_derivatives, min(2 * step_size, 1.0)
        else:
            step_size /= 4
    return weights, derivatives
