"""The solver: three passes over the states, then one small eigenproblem.

The passes are the `survey`, the `pool` and the expected `ratio`, `D`. An eigenvector of `D` is a
direction in the features, and its eigenvalue is 1 if the rows' distribution along it is the same
in every state, and more otherwise. See docs/method.md.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from lifestream.core.arrays import Array
from lifestream.core.errors import DataError
from lifestream.core.settings import Settings, keeps_independent, state_priors
from lifestream.core.states import States, completed
from lifestream.core.subspace import Subspace, deviations, find_subspace
from lifestream.core.wording import listed
from lifestream.life.denoising import LEAST_RANK, denoise, find_dependent, target_effects
from lifestream.life.model import Model
from lifestream.life.paper import paper_spectrum
from lifestream.life.pool import pool_states
from lifestream.life.ratio import expected_ratio
from lifestream.life.selection import SamplingNoise, count_independent, widest_gap
from lifestream.life.survey import Survey, survey


def solve(states: States, settings: Settings) -> Model:
    """Rank the directions. Memory holds a few features² matrices, however many states there are.

    No state is held out here, so with a target "auto" keeps every direction.
    `decision.fit_model` goes on to decide which to drop.
    """
    states = completed(states)
    overview = survey_states(states, settings)
    return solve_within(states, settings, overview, find_subspace(overview.total, settings.rank))


def survey_states(states: States, settings: Settings) -> Survey:
    """The first pass, which also settles whether the fit is conditional."""
    rows = states.rows
    if len(rows) < 2:
        problem = f"there is only one state, {listed(rows)}" if rows else "there are no rows"
        raise DataError(f"LIFE compares states and needs at least two, but {problem}.")
    return survey(states, state_priors(settings, rows), settings.conditional)


def solve_within(states: States, settings: Settings, overview: Survey, subspace: Subspace) -> Model:
    """The other passes and the eigenproblem, for the directions in `subspace`."""
    settings = replace(settings, conditional=overview.embedder.conditional)
    rows, rank = states.rows, subspace.basis.shape[1]
    priors = state_priors(settings, rows)
    if isinstance(settings.n_components, int) and settings.n_components > rank:
        raise DataError(
            f"Cannot keep {settings.n_components} features: the data has only {rank} "
            f"directions{' within the rank asked for' if settings.rank == rank else ' that vary'}."
        )
    pool = pool_states(states, priors, overview, subspace, settings.shrinkage)

    D, kappa = expected_ratio(states, pool, priors)
    noise = SamplingNoise.of(pool, priors, rows, overview.support)
    floor = noise.floor(rank, kappa)
    if settings.method == "paper":
        eigenvalues, eigenvectors = paper_spectrum(states, pool, priors)
        scale, denoised = None, False
    else:
        eigenvalues, eigenvectors = np.linalg.eigh(D)
        scale = None if settings.whiten else deviations(overview.total)
        denoised = settings.shrinkage != 0 and rank >= LEAST_RANK

    independent = min(count_independent(eigenvalues, floor), rank)
    if denoised and settings.conditional and (effects := target_effects(pool)).size:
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
        scale=scale,
    )


def _signs(directions: Array) -> Array:
    """Each direction's largest weight is made positive, so that equal fits look equal."""
    largest = np.argmax(np.abs(directions), axis=0)
    return np.where(directions[largest, np.arange(len(largest))] < 0, -1.0, 1.0)
