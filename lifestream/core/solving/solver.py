"""The solver: three passes over the states, then one small eigenproblem."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from lifestream.algebra import Embedding, ratio
from lifestream.core.arrays import Array, symmetric
from lifestream.core.errors import DataError
from lifestream.core.model import Model
from lifestream.core.pool import Pool, pool_states
from lifestream.core.settings import Settings, keeps_independent, state_priors
from lifestream.core.solving.denoising import LEAST_RANK, denoise, find_dependent, target_effects
from lifestream.core.solving.selection import SamplingNoise, count_independent, widest_gap
from lifestream.core.solving.terms import expected_ratio
from lifestream.core.states import States, Summary, completed, unscreened
from lifestream.core.subspace import Subspace, deviations, find_subspace
from lifestream.core.survey import Survey, survey
from lifestream.core.wording import listed


def solve(states: States, settings: Settings) -> Model:
    """Rank the directions. Memory holds a few features² matrices, however many states there are.

    No state is held out here, so with a target "auto" keeps every direction.
    `lifestream.evaluation.fit_model` goes on to decide which to drop.
    """
    states = as_learned(states, settings)
    overview = survey_states(states, settings)
    return solve_within(states, settings, overview, find_subspace(overview.total, settings.rank))


def as_learned(states: States, settings: Settings) -> States:
    """The states as a fit sees them: with gaps completed and, for an exact fit, gross rows too."""
    return completed(unscreened(states) if settings.shrinkage == 0 else states)


def survey_states(states: States, settings: Settings) -> Survey:
    """The first pass, which also settles whether the fit is conditional."""
    rows = states.rows
    if len(rows) < 2:
        found = f"there is only one state, {listed(rows)}" if rows else "there are no rows"
        raise DataError(f"LIFE compares states and needs at least two, but {found}.")
    return survey(states, state_priors(settings, rows), settings.conditional)


def solve_within(states: States, settings: Settings, overview: Survey, subspace: Subspace) -> Model:
    """The other passes and the eigenproblem, for the directions in `subspace`."""
    settings = replace(settings, conditional=overview.embedder.conditional)
    rows, rank, paper = states.rows, subspace.basis.shape[1], settings.method == "paper"
    priors = state_priors(settings, rows)
    if isinstance(settings.n_components, int) and settings.n_components > rank:
        raise DataError(
            f"Cannot keep {settings.n_components} features: the data has only {rank} "
            f"directions{' within the rank asked for' if settings.rank == rank else ' that vary'}."
        )
    pool = pool_states(states, priors, overview, subspace, settings.shrinkage)

    D, kappa = expected_ratio(states, pool, priors)
    if paper:
        eigenvalues, eigenvectors = _literal_spectrum(states, pool, priors)
    else:
        eigenvalues, eigenvectors = np.linalg.eigh(D)

    noise = SamplingNoise.of(pool, priors, rows, overview.support)
    floor = noise.floor(rank, kappa)
    independent = min(count_independent(eigenvalues, floor), rank)
    regularised = settings.shrinkage != 0 and not paper and rank >= LEAST_RANK
    if regularised and settings.conditional and (effects := target_effects(pool)).size:
        dependent, independent = find_dependent(
            states, pool, priors, effects, noise, kappa, eigenvalues, eigenvectors
        )
        if dependent.directions.size:
            eigenvectors = denoise(states, priors, pool, subspace, D, effects, dependent)
    if isinstance(settings.n_components, int):
        k = settings.n_components
    elif keeps_independent(settings):
        k = independent or min(widest_gap(eigenvalues), rank)
    else:
        k = rank
    return Model(
        settings=settings,
        pool=pool,
        k=k,
        independent=independent,
        dependence=max(float(np.trace(D) - rank) / 2, 0.0),
        noise_floor=floor,
        kurtosis=kappa,
        confounding=overview.confounding,
        null=subspace.null,
        states=tuple(rows),
        priors=np.array(list(priors.values())),
        rows=np.array(list(rows.values()), dtype=float),
        eigenvalues=eigenvalues,
        eigenvectors=eigenvectors * _signs(pool.whitener.T @ eigenvectors),
        scale=None if settings.whiten or paper else deviations(overview.total),
    )


def _literal_spectrum(
    states: States, pool: Pool, priors: Mapping[str, float]
) -> tuple[Array, Array]:
    """The eigenvectors of `R` as the paper forms it, in the data's own units."""
    # Symmetric roots commute with rotations, so any orthonormal basis of the features will do.
    _, triangle = np.linalg.qr(pool.whitener.T)
    unwhiten = np.linalg.inv(triangle.T)
    R = states.total(partial(_literal_term, pool, priors, unwhiten))
    eigenvalues, eigenvectors = np.linalg.eigh(symmetric(R))
    return eigenvalues, unwhiten.T @ eigenvectors[: pool.rank]


def _literal_term(
    pool: Pool, priors: Mapping[str, float], unwhiten: Array, name: str, summary: Summary
) -> Array:
    state = pool.standardise(summary.moments)
    own = Embedding(unwhiten @ state.H @ unwhiten.T, unwhiten @ state.G)
    pooled = Embedding(unwhiten @ unwhiten.T, np.zeros_like(own.G))
    try:
        return priors[name] * ratio(pooled, own).matrix
    except np.linalg.LinAlgError:
        raise DataError(
            "The features' scales differ too much for the paper's method, which works in the "
            "data's own units. Standardise them, or give a lower rank."
        ) from None


def _signs(directions: Array) -> Array:
    """Each direction's largest weight is made positive, so that equal fits look equal."""
    largest = np.argmax(np.abs(directions), axis=0)
    return np.where(directions[largest, np.arange(len(largest))] < 0, -1.0, 1.0)
