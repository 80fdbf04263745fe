"""The prequential evaluation of the peers. It also runs on Python 3.14."""

import numpy as np


def evaluate_model(model, baskets):
    """Return the log loss and hit@5 on the second half of (traits, category codes) `baskets`.

    Each basket is predicted before it is learned.
    """
    total_loss = hit_count = line_count = 0
    for index, (traits, category_codes) in enumerate(baskets):
        if index >= len(baskets) // 2:
            probabilities = model.predict_basket(traits)
            purchased = probabilities[category_codes]
            total_loss -= np.log(np.maximum(purchased, 1e-9)).sum()
            hit_count += ((probabilities > purchased[:, None]).sum(axis=1) < 5).sum()
            line_count += len(category_codes)
        model.learn_basket(traits, category_codes)
    return {"log_loss": float(total_loss / line_count), "hit_at_5": float(hit_count / line_count)}
