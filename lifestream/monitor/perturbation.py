"""Is the model still right? How far new states would turn the kept subspace."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from lifestream.core.arrays import Array, axes
from lifestream.life.model import Model

NOTABLE_ANGLE = 10.0
"""In degrees."""
NOTABLE_GAIN = 0.01
"""In nats."""
NOTABLE_SHARE = 0.1


@dataclass(frozen=True)
class Perturbation:
    """The effect of new states on the model's eigenproblem: `D` becomes `D + E`.

    With `Vᵀ(D + E)V = [[L₁, Cᵀ], [C, L₂]]` split after the `k` kept directions. A model that keeps
    every direction has no gap and nothing to turn towards, so the figures that need one are None.

    Attributes
    ----------
    share : float
        `q`, the new states' share of the prior mass once added. `E = q (D_new − D)`.
    distance : float
        `‖D_new − D‖_F`, which unlike `E` does not fade as the model learns more states.
    frobenius, spectral : float
        `‖E‖_F` and `‖E‖₂`. No eigenvalue moves by more than the latter (Weyl).
    kept_dependence, kept_dependence_bound : float
        `(tr L₁ − k) / 2`, the kept features' dependence with the new states, in nats; and its
        bound from `tr L₁ ≤ Σᵢ≤ₖ λᵢ + √k ‖E‖_F`.
    gain : float
        How much of that dependence a refit would remove.
    angle : float
        The largest angle `Θ` between the kept subspace and that of `D + E`, in degrees.
    gap, separation, coupling : float or None
        `λₖ₊₁ − λₖ`, `λ_min(L₂) − λ_max(L₁)` and `‖C‖_F`.
    paper_condition, sharp_condition : bool or None
        `‖E‖_F < gap / 2`, and the weaker demand `‖C‖_F < separation / 2`. Either ensures that
        `D + E` has an invariant subspace near the kept one.
    sin_bound : float or None
        `‖sin Θ‖_F ≤ 2 ‖E‖_F / gap` (Davis and Kahan). None if the gap is 0.
    tan_bound : float or None
        `‖tan Θ‖_F ≤ 2 ‖C‖_F / separation`. None unless the sharp condition holds.
    """

    share: float
    distance: float
    frobenius: float
    spectral: float
    kept_dependence: float
    kept_dependence_bound: float
    gain: float = 0.0
    angle: float = 0.0
    gap: float | None = None
    separation: float | None = None
    coupling: float | None = None
    paper_condition: bool | None = None
    sharp_condition: bool | None = None
    sin_bound: float | None = None
    tan_bound: float | None = None

    @property
    def refit_advised(self) -> bool:
        """Whether a refit would give other features, and better ones.

        Where eigenvalues crowd around the cut, any state turns the subspace far and fails both
        conditions, to no benefit. So the gain must be notable too.
        """
        turned = self.sharp_condition is False or self.angle > NOTABLE_ANGLE
        return turned and self.gain > max(NOTABLE_GAIN, NOTABLE_SHARE * self.kept_dependence)


@dataclass(frozen=True, eq=False)
class TermSum:
    """The terms of some new states, each times its prior mass. Sums add."""

    mass: float
    weighted: Array = axes("direction", "direction_2")

    def __add__(self, other: TermSum) -> TermSum:
        return TermSum(self.mass + other.mass, self.weighted + other.weighted)

    def effect(self, model: Model) -> Perturbation:
        share = self.mass / (1 + self.mass)
        return perturb(model.eigenvalues, model.k, self.weighted / self.mass, share)


def prior_masses(model: Model, rows: Mapping[str, int]) -> dict[str, float]:
    """The prior that each set of new rows would get, where the learning states have 1 in all."""
    priors = model.settings.priors
    if priors == "rows":
        learned = float(model.rows.sum())
        return {name: n / learned for name, n in rows.items()}
    given = priors if isinstance(priors, Mapping) else {}
    whole = sum(given.get(name, 1.0) for name in model.states)
    before = dict(zip(model.states, model.rows.tolist(), strict=True))
    average = whole / len(model.states)
    return {
        name: given.get(name, average) / whole * n / (n + before.get(name, 0.0))
        for name, n in rows.items()
    }


def perturb(eigenvalues: Array, k: int, new: Array, share: float) -> Perturbation:
    """Compare `D = diag(eigenvalues)` with `D + share · (new − D)`."""
    change = new - np.diag(eigenvalues)
    distance = float(np.linalg.norm(change))
    frobenius = share * distance
    spectral = share * float(np.abs(np.linalg.eigvalsh(change)).max())
    moved = np.diag(eigenvalues) + share * change
    kept = float(np.trace(moved[:k, :k]))
    bound = float(eigenvalues[:k].sum() + np.sqrt(k) * frobenius)
    norms = share, distance, frobenius, spectral, (kept - k) / 2, (bound - k) / 2
    if k == len(eigenvalues):
        return Perturbation(*norms)

    values, vectors = np.linalg.eigh(moved)
    sine = min(float(np.linalg.norm(vectors[k:, :k], 2)), 1.0)
    gap = float(eigenvalues[k] - eigenvalues[k - 1])
    separation = float(np.linalg.eigvalsh(moved[k:, k:])[0] - np.linalg.eigvalsh(moved[:k, :k])[-1])
    coupling = float(np.linalg.norm(moved[k:, :k]))
    sharp = coupling < separation / 2
    return Perturbation(
        *norms,
        gain=max(kept - float(values[:k].sum()), 0.0) / 2,
        angle=float(np.degrees(np.arcsin(sine))),
        gap=gap,
        separation=separation,
        coupling=coupling,
        paper_condition=frobenius < gap / 2,
        sharp_condition=sharp,
        sin_bound=2 * frobenius / gap if gap > 0 else None,
        tan_bound=2 * coupling / separation if sharp else None,
    )
