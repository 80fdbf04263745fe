"""Trains a network with Adam, on the weighted log loss. It is deterministic."""

import numpy as np

from streamnb._jit.arrays import Array
from streamnb.scoring.basket.fit import HIDDEN_UNITS
from streamnb.training.basket.examples import LABEL, LOGIT, WEIGHT

BATCH_SIZE, LEARNING_RATE = 1_024, 0.02
MAX_STEPS, MAX_STEPS_PER_INPUT, MIN_STEPS, MAX_EPOCHS = 2_500, 150, 100, 20
# The precision of the prior that keeps each weight at zero, and so the estimate uncorrected.
PRIOR_PRECISION = 20.0
_MIN_DEVIATION = 0.05  # an input that varies less is not amplified


def train_network(examples: Array) -> Array:
    """Return `Network.weights`. `examples` is float32, and is overwritten."""
    rng, count, input_count = np.random.default_rng(0), len(examples), examples.shape[1] + LOGIT
    rng.shuffle(examples.view(f"V{examples.strides[0]}").ravel())
    logits, labels, weights = (examples[:, column].copy() for column in (LOGIT, LABEL, WEIGHT))
    columns = examples[: 64 * BATCH_SIZE, :LOGIT].astype(np.float64)
    means, deviations = columns.mean(axis=0), np.maximum(columns.std(axis=0), _MIN_DEVIATION)
    examples[:, :LOGIT] -= means.astype(np.float32)
    examples[:, :LOGIT] /= deviations.astype(np.float32)
    examples[:, LOGIT] = 1  # the input of the bias
    features, batch_size = examples[:, : input_count + 1], min(BATCH_SIZE, count)

    parameters, gradient, mean, variance = np.zeros(
        (4, HIDDEN_UNITS + 1, input_count + 2), np.float32
    )
    parameters[:HIDDEN_UNITS, :-1] = (
        rng.normal(size=(HIDDEN_UNITS, input_count + 1)) / (input_count + 1) ** 0.5
    )
    parameters[:HIDDEN_UNITS, -1] = rng.normal(size=HIDDEN_UNITS) * 0.01
    parameters[HIDDEN_UNITS, -1] = 1
    max_steps = min(MAX_STEPS, MAX_STEPS_PER_INPUT * input_count)
    step_count = int(np.clip(MAX_EPOCHS * count // batch_size, MIN_STEPS, max_steps))
    for step, start in enumerate(rng.integers(count - batch_size + 1, size=step_count).tolist()):
        rows = slice(start, start + batch_size)
        units = parameters[:, :-1] @ features[rows].T
        is_active = units > 0
        is_active[HIDDEN_UNITS] = True
        units *= is_active
        errors = (
            0.5 + 0.5 * np.tanh(0.5 * (parameters[:, -1] @ units + logits[rows])) - labels[rows]
        )
        errors *= weights[rows] / batch_size
        gradient[:, -1] = units @ errors
        gradient[:, :-1] = (is_active * errors) @ features[rows] * parameters[:, -1:]
        gradient += PRIOR_PRECISION / count * parameters
        gradient[HIDDEN_UNITS, -1] = 0
        mean += 0.1 * (gradient - mean)
        variance += 0.01 * (gradient * gradient - variance)
        rate = LEARNING_RATE * (1 - step / step_count) * (1 - 0.99 ** (step + 1)) ** 0.5
        parameters -= rate * mean / (np.sqrt(variance) + 1e-8)
        parameters *= np.abs(parameters) > 1e-12  # denormals are very slow
        mean *= np.abs(mean) > 1e-15

    result: Array = parameters.astype(np.float64)
    result[:, :input_count] /= deviations
    result[:, input_count] -= result[:, :input_count] @ means
    return result
