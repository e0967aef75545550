"""What an evaluation found."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from lifestream.core.arrays import Array, axes
from lifestream.core.settings import Settings
from lifestream.display.notebook import render

if TYPE_CHECKING:
    import pandas as pd

METHODS = {
    "life": "LIFE",
    "pca": "PCA",
    "raw": "Raw features",
    "erased": "State means erased",
    "centred": "Each state centred",
}
METRICS = {"accuracy": "accuracy", "r2": "R²"}


def over_states(values: Array, reduce: Any = np.mean) -> Array:
    """For each k, `reduce` over the states that have a value; NaN if none has."""
    known = values[np.isfinite(values).all(axis=1)]
    return reduce(known, axis=0) if len(known) else np.full(values.shape[1], np.nan)


@dataclass(frozen=True, eq=False)
class Curve:
    """One method's results on held-out states, for each number of features.

    Attributes
    ----------
    k : tuple of int
    scores : (states, k) array
        The task score. NaN where a state has no target.
    guesses : (states, k) array
        How often a row is rightly assigned to the state or to the others. Chance is 0.5.
    variance : (k,) array
        The share of the input's variance that the features hold.
    """

    k: tuple[int, ...]
    scores: Array = axes("state", "k")
    guesses: Array = axes("state", "k")
    variance: Array = axes("k")

    @property
    def mean(self) -> Array:
        """The mean task score for each k. Every state counts equally."""
        return over_states(self.scores)

    @property
    def worst(self) -> Array:
        """The lowest task score of any state, for each k."""
        return over_states(self.scores, np.min)

    @property
    def guess(self) -> Array:
        """The mean of `guesses` for each k."""
        return over_states(self.guesses)


@dataclass(frozen=True, eq=False)
class Evaluation:
    """How LIFE and simpler methods fare on states that they did not learn from.

    Attributes
    ----------
    verdict : {"helps", "stable", "keep_everything", "undecided"}
        `helps`: `recommended_k` scores higher than all the features, beyond chance. `stable`: it
        hides the state, and does not score lower. `keep_everything`: no k does either.
        `undecided`: these states cannot tell.
    recommended_k : int or None
    conclusion : str
        The verdict and its grounds, in plain words.
    metric : {"accuracy", "r2"} or None
        The task score. None without a target.
    settings : Settings
    fitted_k : int
        What a fit with these settings keeps.
    states : tuple of str
        The order of the curves' rows.
    rows, folds : int
    confounding : float or None
        The share of the target's variation that the state alone explains.
    simulated : tuple of str
        States without rows, which were scored on Gaussian rows with their moments.
    life, pca : Curve
    raw, centred : Curve
        All the features, as they are and less each state's own mean.
    erased : Curve or None
        All but the directions in which the learning states' means differ. None if that is none.
    notes : tuple of str
    """

    verdict: Literal["helps", "stable", "keep_everything", "undecided"]
    recommended_k: int | None
    conclusion: str
    metric: Literal["accuracy", "r2"] | None
    settings: Settings = field(repr=False)
    fitted_k: int = field(repr=False)
    states: tuple[str, ...] = field(repr=False)
    rows: int = field(repr=False)
    folds: int = field(repr=False)
    confounding: float | None = field(repr=False)
    simulated: tuple[str, ...] = field(repr=False)
    life: Curve = field(repr=False)
    pca: Curve = field(repr=False)
    raw: Curve = field(repr=False)
    centred: Curve = field(repr=False)
    erased: Curve | None = field(repr=False)
    notes: tuple[str, ...] = ()

    def to_frame(self) -> pd.DataFrame:
        """One row for each method and k."""
        import pandas as pd

        rows = [{"method": m} | row for m, own in self.to_dict()["methods"].items() for row in own]
        return pd.DataFrame(rows)

    def to_dict(self) -> dict[str, Any]:
        """Plain values for JSON, none of them NaN."""
        shown = self.life.k.index(self.recommended_k or self.fitted_k)
        return {
            "verdict": self.verdict,
            "recommended_k": self.recommended_k,
            "conclusion": self.conclusion,
            "metric": self.metric,
            "settings": asdict(self.settings),
            "fitted_k": self.fitted_k,
            "rows": self.rows,
            "folds": self.folds,
            "confounding": self.confounding,
            "methods": {
                method: self._rows(curve) for method in METHODS if (curve := getattr(self, method))
            },
            "states": {
                name: {
                    "raw": _plain(self.raw.scores[i, 0]),
                    "life": _plain(self.life.scores[i, shown]),
                    "simulated": name in self.simulated,
                }
                for i, name in enumerate(self.states)
            },
            "notes": list(self.notes),
        }

    def _rows(self, curve: Curve) -> list[dict[str, Any]]:
        mean, worst, guess = curve.mean, curve.worst, curve.guess
        return [
            {
                "k": k,
                "mean": _plain(mean[i]),
                "worst": _plain(worst[i]),
                "worst_state": self.metric and self.states[np.nanargmin(curve.scores[:, i])],
                "guess": _plain(guess[i]),
                "variance": _plain(curve.variance[i]),
            }
            for i, k in enumerate(curve.k)
        ]

    def _repr_html_(self) -> str:
        k, metric, rows = self.recommended_k or self.fitted_k, self.metric, []
        for method, own in self.to_dict()["methods"].items():
            row = next((row for row in own if row["k"] == k), own[0])
            units = {"mean": metric, "worst": metric} if metric else {}
            cells = [
                "" if row[name] is None else format_score(row[name], unit)
                for name, unit in (units | {"guess": None, "variance": None}).items()
            ]
            rows.append([METHODS[method], row["k"], *cells])
        scores = [f"Mean {METRICS[metric]}", "Worst state"] if metric else []
        return render(
            "evaluation", self, ["Method", "k", *scores, "State guessed", "Variance"], rows
        )

    def __str__(self) -> str:
        return "\n".join([self.conclusion, *self.notes])


def format_score(value: float, metric: str | None) -> str:
    """An R² as a number, and any other figure as a percentage."""
    if metric != "r2":
        return f"{value:.1%}"
    return f"{value:.3f}" if value > -10 else f"{value:,.0f}" if value > -1e6 else f"{value:.1e}"


def _plain(value: float) -> float | None:
    return float(value) if np.isfinite(value) else None
