"""The choices that define a fit."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from math import inf
from numbers import Integral, Real
from typing import Literal

from lifestream.core.errors import DataError
from lifestream.core.wording import listed


@dataclass(frozen=True)
class Settings:
    """See `lifestream.LIFE` for the meaning of each."""

    n_components: int | Literal["auto"] = "auto"
    conditional: bool = False
    rank: int | None = None
    shrinkage: float | Literal["auto"] = "auto"
    priors: Literal["rows", "uniform"] | Mapping[str, float] = "rows"
    method: Literal["standardised", "paper"] = "standardised"

    def __post_init__(self) -> None:
        k, shrinkage, priors = self.n_components, self.shrinkage, self.priors
        if k != "auto" and not _is_count(k):
            raise DataError(
                "The number of features to keep must be 'auto' or a whole number from 1, "
                f"not {k!r}."
            )
        if self.conditional not in (True, False):
            raise DataError(f"conditional must be True or False, not {self.conditional!r}.")
        if self.rank is not None and not _is_count(self.rank):
            raise DataError(f"The rank must be a whole number from 1, not {self.rank!r}.")
        if shrinkage != "auto" and not (isinstance(shrinkage, Real) and 0 <= shrinkage <= 1):
            raise DataError(f"Shrinkage must be 'auto' or from 0 to 1, not {shrinkage!r}.")
        if isinstance(priors, Mapping):
            for name, weight in priors.items():
                if not (isinstance(weight, Real) and 0 < weight < inf):
                    raise DataError(f"The prior of state {name!r} must be above 0, not {weight!r}.")
        elif not isinstance(priors, str) or priors not in ("rows", "uniform"):
            raise DataError(
                f"Priors must be 'rows', 'uniform' or a weight for each state, not {priors!r}."
            )
        if self.method not in ("standardised", "paper"):
            raise DataError(f"The method must be 'standardised' or 'paper', not {self.method!r}.")


def denoises(settings: Settings, n_features: int) -> bool:
    """Denoising leans on the principal axes, so it is done only where they were asked for."""
    cut = settings.rank is not None and settings.rank <= n_features
    return cut and settings.conditional and settings.shrinkage != 0 and settings.method != "paper"


def state_priors(settings: Settings, rows: Mapping[str, int]) -> dict[str, float]:
    """The prior of each of these states. They sum to 1."""
    weights: Mapping[str, float]
    if isinstance(settings.priors, Mapping):
        if missing := [name for name in rows if name not in settings.priors]:
            raise DataError(f"No prior is given for {listed(missing)}. Give one for each state.")
        weights = {name: settings.priors[name] for name in rows}
    else:
        weights = rows if settings.priors == "rows" else dict.fromkeys(rows, 1)
    total = sum(weights.values())
    return {name: weight / total for name, weight in weights.items()}


def _is_count(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 1
