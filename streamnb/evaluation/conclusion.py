"""Says in plain words what an evaluation shows."""

from streamnb.evaluation.ranking_metrics import Advantage, OrderFigures

MIN_ORDERS = 200


def write_conclusion(figures: dict[str, OrderFigures], has_customer: bool) -> str:
    """`figures` are those of the home page, by scorer."""
    basket = figures["basket"]
    name, label = (
        ("buy_again", "what the customer buys most often")
        if has_customer
        else ("popularity", "the best seller")
    )
    baseline, advantage = figures[name], figures[name].basket_advantage
    if basket.scored < MIN_ORDERS or not advantage:
        return (
            f"Only {basket.scored:,} orders were scored, which is too few to compare scorers. Use"
            f" at least {MIN_ORDERS}."
        )
    sentences = [
        f"The top pick of basket was in {basket.hit_at_1:.1%} of orders, against"
        f" {baseline.hit_at_1:.1%} for {label}.",
        _judge_advantage(advantage),
    ]
    blend = figures["blend"].basket_advantage
    if blend and blend.interval[1] < 0:
        sentences.append(f"blend did better than basket, with {figures['blend'].hit_at_1:.1%}.")
    if not has_customer:
        sentences.append(
            "If a trait identifies the buyer, set [model] customer to use their history."
        )
    return " ".join(sentences)


def _judge_advantage(advantage: Advantage) -> str:
    low, high = (100 * bound for bound in advantage.interval)
    if low > 0:
        return f"basket is better, by {low:.1f} to {high:.1f} points."
    if high < 0:
        return f"basket is worse, by {-high:.1f} to {-low:.1f} points."
    return (
        f"These orders show no clear difference: it is between {low:+.1f} and {high:+.1f} points."
    )
