"""Whether a model helps on held-out states, and what lies behind what it drops."""

from lifestream.heldout.bounds import Interval
from lifestream.life.evaluation.explanation import Direction, Explanation, explain_model
from lifestream.life.evaluation.holdout import evaluate_states
from lifestream.life.evaluation.results import Curve, Evaluation, Score

__all__ = [
    "Curve",
    "Direction",
    "Evaluation",
    "Explanation",
    "Interval",
    "Score",
    "evaluate_states",
    "explain_model",
]
