"""The choices that define a fit. A field here is an option of every interface."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from lifestream.core.errors import DataError
from lifestream.core.options import Options, option
from lifestream.core.wording import listed
from lifestream_storage.messages import Message, Option

MODEL = "The model"


@dataclass(eq=False, repr=False)
class Parameters:
    """The settings as they were given. scikit-learn wants an estimator to hold them unchecked."""

    n_components: int | Literal["auto", "independent", "all"] = option(
        "auto",
        'How many features to keep. "independent" keeps those within sampling noise of '
        'independence. With a target, "auto" drops only clear shortcuts and what hurts on held-out '
        'states. Without one it means "independent".',
        "N",
        MODEL,
        flags=("-k",),
        least=1,
    )
    conditional: bool | Literal["auto"] = option(
        "auto",
        'Judge dependence given the target. "auto" does so whenever there is one.',
        None,
        MODEL,
        flags=("--conditional/--unconditional",),
    )
    rank: int | None = option(
        None,
        "First keep only this many principal axes of the pooled covariance.",
        "R",
        MODEL,
        least=1,
    )
    shrinkage: float | Literal["auto"] = option(
        "auto",
        "How far each state's covariance is pulled towards the pool's, from 0 to 1. \"auto\" pulls "
        "small states more. 0 turns every regulariser off.",
        "X",
        MODEL,
        least=0,
        most=1,
    )
    _: KW_ONLY
    priors: Literal["rows", "uniform"] | Mapping[Any, float] = option(
        "rows",
        "The weight of each state: its share of the rows, equal, or as given by name.",
        None,
        MODEL,
        above=0,
    )
    method: Literal["standardised", "paper"] = option(
        "standardised",
        '"paper" is the published algorithm to the letter, for comparison only.',
        None,
        MODEL,
    )
    whiten: bool = option(
        False,
        "Give whitened features, least dependent first. Otherwise they keep the geometry of the "
        "standardised columns, which suits regularised predictors and trees.",
        None,
        MODEL,
        flags=("--whiten/--no-whiten",),
        older=True,
    )
    avoid: str | Sequence[str] = option(
        (),
        'A column not to rely on, such as the background, or "state". It is removed with all that '
        "the other columns show of it, and a predictor reports its worst group.",
        "COLUMN",
        MODEL,
    )
    robustness: float | None = option(
        None,
        "The share of the dependence on the state to remove, in place of choosing k. 0 keeps "
        "everything, even a shortcut, and 1 keeps only what is independent.",
        "X",
        MODEL,
        least=0,
        most=1,
    )
    kernel: int | None = option(
        None,
        "Fit in the space of a Gaussian kernel, through this many random features, such as 1024.",
        "N",
        MODEL,
        least=2,
    )


@dataclass
class Settings(Parameters, Options):
    """The settings, checked."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.robustness is not None and self.n_components != "auto":
            both = Option("robustness"), " and ", Option("n_components")
            raise DataError(Message(*both, " each say how much to keep. Give only one."))


def keeps_independent(settings: Settings) -> bool:
    """Whether the noise floor chooses k. `conditional` must have been settled."""
    if settings.n_components == "auto" and settings.robustness is None:
        return not settings.conditional or settings.method == "paper"
    return settings.n_components == "independent"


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
