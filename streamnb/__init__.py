"""Learn from purchases which category a shopper is most likely to buy."""

from streamnb.errors import StreamnbError
lazy from streamnb.decider import Decider
lazy from streamnb.factor import Factor, Variable
lazy from streamnb.learner import Learner
lazy from streamnb.scoring.query import Score

__all__ = ["Decider", "Factor", "Learner", "Score", "StreamnbError", "Variable"]
