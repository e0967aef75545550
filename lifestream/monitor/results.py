"""What a check found."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from lifestream.core.wording import listed
from lifestream.display.notebook import render
from lifestream.monitor.perturbation import Perturbation

Verdict = Literal["ok", "absorbed", "too_few_rows", "drift"]

SEVERITY: tuple[Verdict, ...] = ("ok", "absorbed", "too_few_rows", "drift")


@dataclass(frozen=True)
class Part:
    """How far the kept features' mean, or their covariance, is from the learning pool's.

    Attributes
    ----------
    divergence : float
        This part of the Jeffreys divergence, in nats, with restless features weighted down.
    noise, floor : float
        What sampling noise, and the variation between harmless states, may add to it.
    """

    divergence: float
    noise: float
    floor: float

    @property
    def limit(self) -> float:
        """`noise + floor`."""
        return self.noise + self.floor

    @property
    def score(self) -> float:
        """`divergence / limit`. Above 1 is a drift."""
        return self.divergence / self.limit


@dataclass(frozen=True)
class StateCheck:
    """The finding for one state. With too few rows, the figures are None.

    Attributes
    ----------
    verdict : {"ok", "absorbed", "drift", "too_few_rows"}
        `ok`: like the learning pool in every direction. `absorbed`: different, but the kept
        features moved no more than between harmless states. `drift`: they moved more.
    rows : int
    explanation : str
        The finding in a sentence or two.
    conditional : bool
        Whether the rows were compared given their target.
    mean, covariance : Part or None
        The two tests. Either can give `drift`.
    overall_divergence : float or None
        The divergence over all directions, or as many as the rows allow.
    columns : dict
        For a drift, input columns with the share of the change that each accounts for.
    detectable_shift : float or None
        The shift in any one kept feature, in standard deviations, that this check would catch.
    perturbation : Perturbation or None
        What this state alone would do to the model. See `notes` if it is None.
    notes : tuple of str
    """

    verdict: Verdict
    rows: int
    explanation: str
    conditional: bool = False
    mean: Part | None = None
    covariance: Part | None = None
    overall_divergence: float | None = None
    columns: dict[str, float] = field(default_factory=dict)
    detectable_shift: float | None = None
    perturbation: Perturbation | None = None
    notes: tuple[str, ...] = ()

    @property
    def score(self) -> float | None:
        """The larger of the two parts' scores. Above 1 is a drift."""
        return max((part.score for part in self._parts.values()), default=None)

    @property
    def divergence(self) -> float | None:
        """The kept features' Jeffreys divergence from the pool: the sum of its two parts."""
        return sum(part.divergence for part in self._parts.values()) if self._parts else None

    @property
    def moved(self) -> tuple[str, ...]:
        """Which of "mean" and "covariance" passed its limit."""
        return tuple(name for name, part in self._parts.items() if part.score > 1)

    @property
    def _parts(self) -> dict[str, Part]:
        parts = {"mean": self.mean, "covariance": self.covariance}
        return {name: part for name, part in parts.items() if part}

    def to_dict(self) -> dict[str, Any]:
        """Plain values for JSON, none of them NaN or infinite."""
        derived = {"score": self.score, "divergence": self.divergence, "moved": list(self.moved)}
        return asdict(self) | derived | {"notes": list(self.notes)}


@dataclass(frozen=True)
class Check:
    """The findings for some new states. `str` gives them as text.

    Attributes
    ----------
    states : dict of StateCheck
    together : Perturbation or None
        What all the states would do to the model.
    harmless : Perturbation or None
        The same for those that are `ok` or `absorbed`. Advice rests on this, since a refit
        should not learn from a drift.
    calibrated : bool
        Whether the floor comes from held-out states or from the user.
    notes : tuple of str
        What limits these verdicts.
    """

    states: dict[str, StateCheck]
    together: Perturbation | None = None
    harmless: Perturbation | None = None
    calibrated: bool = True
    notes: tuple[str, ...] = ()

    @property
    def verdict(self) -> Verdict:
        """The gravest verdict: `drift`, then `too_few_rows`, `absorbed` and `ok`."""
        verdicts = [state.verdict for state in self.states.values()]
        return max(verdicts, key=SEVERITY.index) if verdicts else "too_few_rows"

    @property
    def drifted(self) -> tuple[str, ...]:
        return tuple(name for name, state in self.states.items() if state.verdict == "drift")

    @property
    def refit_advised(self) -> bool:
        return self.harmless is not None and self.harmless.refit_advised

    @property
    def advice(self) -> str:
        """Whether to refit, and why."""
        sentences, effect = [], self.harmless
        if self.drifted:
            sentences.append(f"Find the cause in {listed(self.drifted)} before learning from it.")
        subject = "the other states" if self.drifted else "these states"
        if effect is None:
            return " ".join(sentences) or "There is nothing to base advice about a refit on."
        if effect.gap is None:
            sentences.append(
                "The model keeps every direction, so a refit has no gap to move across."
            )
        else:
            advised = effect.refit_advised
            sentences.append(
                f"{'A refit is advised' if advised else 'No refit is needed'}: learning from "
                f"{subject} would remove {'' if advised else 'only '}{effect.gain:.3g} of the "
                f"features' {effect.kept_dependence:.3g} nats of dependence, and turn them by "
                f"about {effect.angle:.0f}°."
            )
        return " ".join(sentences)

    def to_dict(self) -> dict[str, Any]:
        """Plain values for JSON, none of them NaN or infinite."""
        return {
            "verdict": self.verdict,
            "states": {name: state.to_dict() for name, state in self.states.items()},
            "together": self.together and asdict(self.together),
            "harmless": self.harmless and asdict(self.harmless),
            "refit_advised": self.refit_advised,
            "advice": self.advice,
            "calibrated": self.calibrated,
            "notes": list(self.notes),
        }

    def _repr_html_(self) -> str:
        states = sorted(self.states.items(), key=lambda s: -SEVERITY.index(s[1].verdict))
        return render("check", self, states)

    def __str__(self) -> str:
        lines = []
        for name, state in self.states.items():
            lines.append(f"{name}: {state.verdict} ({state.rows:,} rows). {state.explanation}")
            lines.extend(f"  {note}" for note in state.notes)
        return "\n".join([*lines, self.advice, *self.notes])
