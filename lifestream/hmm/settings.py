"""The choices that define a hidden Markov model's fit."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Literal

from lifestream.core.errors import DataError
from lifestream.core.options import Options, option
from lifestream.core.settings import MODEL

MAX_STATES = 64


@dataclass(eq=False, repr=False)
class Parameters:
    """The settings as they were given. scikit-learn wants an estimator to hold them unchecked."""

    n_states: int | Literal["auto", "validate"] = option(
        "auto",
        '"auto" finds the regimes that help to predict the series and that last, which suits '
        'tagging and errs low. "validate" takes whichever of 2, 4, 8, 16 and 32 best predicts the '
        "end of the series, which suits forecasting.",
        "N",
        MODEL,
        flags=("-n", "--n-states"),
        least=1,
        most=MAX_STATES,
    )
    _: KW_ONLY
    method: Literal["polished", "spectral"] = option(
        "polished",
        '"spectral" is the paper\'s model of observable operators. It fits fastest, but predicts '
        "less well, has no states to decode or tag, and reads one channel.",
        None,
        MODEL,
    )
    bandwidth: float | None = option(
        None,
        "The width of one channel's smoothing kernel, as a share of the cells. Cross-validated by "
        "default.",
        "H",
        MODEL,
        least=0,
        most=1,
    )
    refine: int = option(
        0,
        "Passes of Baum–Welch over the whole series after polishing. Ten are usually enough.",
        "N",
        MODEL,
        least=0,
    )
    random_state: int = option(
        0, "Seeds the starts of the polished model.", "N", MODEL, flags=("--seed",), least=0
    )


@dataclass
class Settings(Parameters, Options):
    """The settings, checked."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.refine and self.method == "spectral":
            raise DataError("Only the polished model can be refined. Leave out one of the two.")

    def check_channels(self, channels: int) -> None:
        """Refuse the settings that apply only to one channel, if there are more."""
        if channels > 1 and (self.method == "spectral" or self.bandwidth is not None):
            raise DataError(
                "The spectral model and the bandwidth are for one channel. Leave them out, or "
                "model one column."
            )
