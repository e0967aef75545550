"""Does LIFE help on these states, and what lies behind the directions that it discards?"""

from lifestream.evaluation.explanation import Direction, Explanation, explain_model
from lifestream.evaluation.holdout import evaluate_states
from lifestream.evaluation.results import Curve, Evaluation

__all__ = ["Curve", "Direction", "Evaluation", "Explanation", "evaluate_states", "explain_model"]
