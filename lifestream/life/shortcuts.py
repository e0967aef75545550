"""Telling a shortcut from the ordinary differences between states.

Held-out states cannot reject a shortcut that holds in all of them. What gives it away is its
shape: a few directions that stand far apart from the rest, that predict the target, and whose
effect changes with the state. Ordinary differences fade gradually down the spectrum, and mostly
move all classes alike. See docs/method.md.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from lifestream.core.arrays import Array
from lifestream.core.settings import Settings
from lifestream.core.states import States, Summary
from lifestream.core.subspace import find_subspace
from lifestream.life.denoising import LEAST_RANK, target_effects
from lifestream.life.model import Decision, Model
from lifestream.life.remarks import CONFOUNDED
from lifestream.life.solver import solve_within
from lifestream.life.survey import Embedder, Survey

WIDE_GAP, NARROW_GAP = 10, 3
"""Factors between the dependence of a shortcut's weakest direction and that of the next."""
QUIET = 2
"""Noise floors within which the other directions count as independent."""
TENTH = 0.1
"""A few directions are at most this share of all. A shortcut's effect must be at least this share
of the other directions'."""
FIRST_RANK = 64
_ROWS_PER_AXIS = 8
"""For the first rank, and for all the columns."""
_ROWS_PER_FURTHER_AXIS = 32
"""For the ranks between, where a leak would otherwise pass for a wider margin."""
_SAME = 0.5**0.5
"""Two directions count as the same shortcut above this cosine, which is that of 45°."""
_BACKFITS = 50


def count_shortcuts(model: Model, states: States) -> int:
    """How many of the most dependent directions make up a clear, isolated shortcut, if any do."""
    rank, floor, excess = model.pool.rank, model.noise_floor, model.eigenvalues[::-1] - 1
    effects = model.eigenvectors[:, ::-1].T @ target_effects(model.pool)
    # States with different targets would show different effects anyway.
    if model.confounding > CONFOUNDED or not effects.size:
        return 0
    # Where dependence ends sharply, all that lies above the noise goes with a shortcut.
    edge = rank - model.independent
    if not (0 < edge <= rank // 2 and excess[edge - 1] >= NARROW_GAP * excess[edge]):
        edge = 0
    for count in range(rank // 2, 0, -1):
        gap = excess[count - 1] / max(excess[count], floor)
        quiet, few = excess[count] < QUIET * floor, count <= max(TENTH * rank, 1)
        wide = gap >= WIDE_GAP and (quiet or few or count <= edge)
        if not (wide or (gap >= NARROW_GAP and quiet and few)):
            continue
        # Without signal in the other directions, a predictor would be left with nothing.
        rest = effects[max(count, edge) :]
        signal, noise = float(np.sum(rest**2)), np.full(rest.size, 1 / model.rows.sum())
        if rank < LEAST_RANK:  # not denoised, so some of the shortcut's effect leaks into them
            noise *= 1 + np.sum(effects[:count].T ** 2 * (1 + 1 / excess[:count]))
        if _beyond_noise(signal, noise) and _changes_effect(model, states, count, signal, not wide):
            return max(count, edge)
    return 0


def fit_leading_axes(states: States, settings: Settings, overview: Survey) -> Model | None:
    """For wide rows, a model that drops a shortcut which shows in their leading principal axes.

    Among many faint axes a shortcut is lost in the noise, or leaks through its estimate's error.
    So it is sought in the first few, and then followed through twice as many, and so on. The rank
    that leaves a predictor the widest margin wins. None if there is no such shortcut.
    """
    features, rows = overview.total.n_features, sum(states.rows.values())
    if features <= 2 * FIRST_RANK or rows < FIRST_RANK * _ROWS_PER_AXIS:
        return None
    most = max(min(features - 1, rows // _ROWS_PER_FURTHER_AXIS), FIRST_RANK)
    ranks = [FIRST_RANK << i for i in range((most // FIRST_RANK).bit_length())]
    axes = find_subspace(overview.total, ranks[-1])
    if not (ranks := [rank for rank in ranks if rank <= axes.basis.shape[1]]):
        return None

    def within(rank: int | None) -> Model:
        subspace = axes.leading(rank) if rank else find_subspace(overview.total, None)
        return solve_within(states, replace(settings, rank=rank), overview, subspace)

    best = within(ranks[0])
    if not (count := count_shortcuts(best, states)):
        return None
    filters = best.directions[:, -count:]

    def holds(wider: Model) -> bool:
        """Whether the same shortcut still leads, with no rival such as a rarely used column."""
        overlap = filters.T @ wider.pool.colouring @ wider.eigenvectors[:, -count:]
        rival, weakest = wider.eigenvalues[-count - 1 :][:2] - 1
        alone = rival < max(QUIET * wider.noise_floor, weakest / NARROW_GAP)
        return bool(alone and np.linalg.svd(overlap, compute_uv=False)[-1] > _SAME)

    for rank in [*ranks[1:], *[None] * (features * _ROWS_PER_AXIS <= rows)]:
        if holds(wider := within(rank)):
            best = max(best, wider, key=partial(_margin, count))
            continue
        if rank and holds(halfway := within(3 * rank // 4)):
            best = max(best, halfway, key=partial(_margin, count))
        break
    return replace(best, k=best.pool.rank - count, decision=Decision("shortcut", best.cut))


def _margin(count: int, model: Model) -> float:
    """A linear predictor's signal over its spread, on new rows, without the last directions."""
    effects = model.eigenvectors.T @ target_effects(model.pool)
    kept, rows = effects[:-count], float(model.rows.sum())
    # Noise lengthens the estimated effect, and so does what the covariance's error lets leak.
    noise = (kept.size + len(kept) * np.sum(effects[-count:] ** 2)) / rows
    length = np.linalg.norm(kept)
    # An estimated covariance also fits its suspects rows too well.
    return float((length - noise / length) * (1 - len(kept) / rows))


def _beyond_noise(total: float, variances: Array) -> bool:
    """Whether a sum of squares is over three standard errors above what these variances give."""
    return bool(np.sqrt(total) > np.sqrt(variances.sum()) + 3 * np.sqrt(variances.max()))


def _changes_effect(model: Model, states: States, count: int, others: float, strict: bool) -> bool:
    """Whether the last `count` directions carry the target, with an effect that the state changes.

    `others` is the squared effect in the directions that would be left. With `strict`, the
    change must also be mostly one of strength, and twice any offset.
    """
    embedder, filters = model.pool.embedder, model.directions[:, ::-1][:, :count]
    by_state = states.total(partial(_shifts, embedder, filters))
    shifts, variances = (np.array([by_state[name][i] for name in model.states]) for i in (0, 1))
    p, usual = model.priors, filters.T @ embedder.reference
    if embedder.shares is None:
        changes, offsets, usual = shifts[..., :-1], shifts[..., -1], usual[:, :-1]
        changes, offsets = changes - np.tensordot(p, changes, 1), offsets - p @ offsets
    else:
        level = np.sqrt(embedder.shares)
        changes, offsets = _two_way(shifts / level, p[:, None] * embedder.shares * (variances > 0))
        changes, usual = changes * level, usual - np.outer(usual @ level, level)
    change = np.einsum("s,sic,sjc->ij", p, changes, changes)
    offset = offsets.T * p @ offsets

    # A direction that mostly moves all classes alike may stand beside a shortcut, but is not one.
    values, vectors = np.linalg.eigh(offset - 2 * change)
    suspects = vectors[:, values < model.noise_floor]
    changed = np.trace(suspects.T @ change @ suspects)
    noise = np.repeat((p * (1 - p))[:, None] * variances, suspects.shape[1])
    if not (suspects.size and _beyond_noise(max(changed, 0), noise)):
        return False
    within = np.eye(suspects.shape[1]) - suspects.T @ (change + offset) @ suspects
    carried = suspects.T @ (usual @ usual.T + change) @ suspects
    if np.trace(np.linalg.pinv(within, hermitian=True) @ carried) < TENTH * others:
        return False
    of_strength = p @ np.tensordot(changes, usual, 2) ** 2
    whole = np.trace(change)
    return not strict or bool(
        whole > 2 * np.trace(offset) and of_strength > 0.75 * whole * np.sum(usual**2)
    )


def _shifts(
    embedder: Embedder, filters: Array, name: str, summary: Summary
) -> dict[str, tuple[Array, Array]]:
    """A state's `G` along the filters, and the sampling variance of each class's or slope's part.

    The variance is 0 for what the state cannot tell.
    """
    moments = summary.moments
    if embedder.shares is not None:
        counts = dict(zip(moments.classes, moments.counts, strict=True))
        variances = embedder.shares / [counts.get(label, np.inf) for label in embedder.classes]
    else:
        m, whitener = moments.n_features, np.asarray(embedder.target_whitener)
        spread = whitener @ moments.scatter[m:, m:] @ whitener.T
        variances = np.linalg.pinv(spread, hermitian=True).diagonal()
    return {name: (filters.T @ embedder(moments).G, variances)}


def _two_way(means: Array, weights: Array) -> tuple[Array, Array]:
    """(states, directions, classes) means, as interactions and each state's offset.

    A state may lack a class, so the additive fit is found by turns, with `weights` of 0 there.
    """
    weights = weights[:, None]
    offsets = np.zeros((*means.shape[:2], 1))
    for _ in range(_BACKFITS):
        classes = np.sum(weights * (means - offsets), axis=0) / weights.sum(axis=0)
        offsets = (np.sum(weights * (means - classes), axis=2) / weights.sum(axis=2))[..., None]
    return (means - classes - offsets) * (weights > 0), offsets[..., 0]
