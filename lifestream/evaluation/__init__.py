"""What to drop, whether that helps on held-out states, and what lies behind it."""

from lifestream.evaluation.decision import fit_model, scored
from lifestream.evaluation.explanation import Direction, Explanation, explain_model
from lifestream.evaluation.holdout import evaluate_states
from lifestream.evaluation.results import Curve, Evaluation, Score
from lifestream.heldout.bounds import Interval

__all__ = [
    "Curve",
    "Direction",
    "Evaluation",
    "Explanation",
    "Interval",
    "Score",
    "evaluate_states",
    "explain_model",
    "fit_model",
    "scored",
]
