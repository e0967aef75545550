"""The settings of a predictor. It imports nothing that is slow to load."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from lifestream.core.errors import DataError
from lifestream.core.options import Options, option
from lifestream.core.wording import listed
from lifestream_storage.messages import Message, Option

if TYPE_CHECKING:
    from lifestream.heldout.metrics import Task

_PREDICTOR = "The predictor"


@dataclass(kw_only=True)
class PredictorSettings(Options):
    heads: Literal["auto", "linear"] = option(
        "auto",
        "Blend linear models, kernels and trees; or use linear models alone, which are faster and "
        "have coefficients.",
        None,
        _PREDICTOR,
    )
    scoring: Literal["accuracy", "balanced_accuracy", "roc_auc", "r2"] | None = option(
        None, "The score to report. By default it suits the target.", None, _PREDICTOR
    )
    class_weight: Literal["balanced"] | Mapping[Any, float] | None = option(
        None,
        "What it is worth to get each class right: balanced, or a weight for each. It moves the "
        "predicted class, and leaves the probabilities calibrated.",
        "balanced",
        _PREDICTOR,
        flags=("--class-weights",),
        least=0,
        weighs="class",
    )
    threshold: float | None = option(
        None,
        "Of two classes, predict the second where its probability is above this.",
        "P",
        _PREDICTOR,
        above=0,
    )

    def weights_for(self, task: Task) -> tuple[float, ...]:
        """What each class's probability is multiplied by before the greatest is chosen."""
        weights, threshold = self.class_weight, self.threshold
        if threshold is not None:
            if len(task.classes) != 2 or weights is not None or not threshold < 1:
                rule = " needs two classes, must be under 1, and does not go with "
                raise DataError(Message(Option("threshold"), rule, Option("class_weight"), "."))
            return threshold, 1 - threshold
        if weights is not None and not task.classes:
            raise DataError(Message(Option("class_weight"), " needs a target of classes."))
        if not isinstance(weights, Mapping):
            balanced = weights == "balanced" or self.scoring == "balanced_accuracy"
            return tuple(1 / share for share in task.shares) if balanced else ()
        if unknown := weights.keys() - set(task.classes):
            text = f" names {listed(sorted(unknown))}, but the classes are {listed(task.classes)}."
            raise DataError(Message(Option("class_weight"), text))
        return tuple(weights.get(name, 1.0) for name in task.classes)
