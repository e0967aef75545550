"""From counts of triples to a model, with the choice of the number of states."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Reversible
from dataclasses import dataclass

import numpy as np
from scipy.linalg import svdvals

from lifestream.core.errors import DataError
from lifestream.hmm.cells import CellMap
from lifestream.hmm.chunks import Chunk, Floats, last_rows
from lifestream.hmm.explicit import ExplicitModel, StateModel, require_states
from lifestream.hmm.model import Model
from lifestream.hmm.polish import Expectations, States, emission_kernel, polish, retime
from lifestream.hmm.regimes.lasting import CANDIDATES, ROWS_PER_STATE, find_regimes
from lifestream.hmm.regimes.pairs import CellSeries, Pairs
from lifestream.hmm.regimes.sample import SeriesSample
from lifestream.hmm.settings import Settings
from lifestream.hmm.smoothing import choose_bandwidth, pair_density
from lifestream.hmm.spectral import SpectralModel, numerical_rank
from lifestream.hmm.triples import Counts, Triples

MIN_TRIPLES = 30
NOISE_MARGIN = 1.2
MAX_HELD_OUT = 250_000
_SMOOTH = 0.7
"""The correlation of one row's cell with the next's, from which states may be mere bands."""
_SHORT_STAY = 50

Expect = Callable[[StateModel], Expectations]


@dataclass(frozen=True, eq=False)
class Fit:
    """A model, and the evidence for its size."""

    model: Model
    bandwidth: float
    singular_values: Floats
    """Of the density of pairs. A model of m states has m that are not zero."""
    noise: float
    """The norm of the sampling error in that density."""
    lasting: ExplicitModel | None = None
    """The regimes of a smooth channel, where the model's own states are only bands of its level."""

    @property
    def regimes(self) -> StateModel:
        """The model that decodes."""
        return self.lasting or require_states(self.model)


def fit(
    triples: Triples,
    settings: Settings,
    rows: Reversible[Chunk],
    sample: Reversible[Chunk],
    expect: Expect | None = None,
) -> Fit:
    """Fit a model to a statistic.

    Parameters
    ----------
    triples
        The statistic.
    settings
        How to fit.
    rows
        Ends with the last rows that were counted. Only `n_states="validate"` reads it, to hold out
        a fifth of the series, or `MAX_HELD_OUT` rows.
    sample
        Stretches of the rows, from which the polished model learns how long its states last.
    expect
        Makes a pass over the stream, for `settings.refine`.

    Raises
    ------
    DataError
        If there are too few triples.
    """
    cells, counts, n = triples.cells, triples.counts, triples.total
    given = None if isinstance(settings.n_states, str) else int(settings.n_states)
    if n < (needed := max(MIN_TRIPLES, ROWS_PER_STATE * (given or 1))):
        raise DataError(
            f"Too few rows: the series has {n:,} runs of three consecutive values, and this model "
            f"needs {needed:,}. A run cannot span a gap, a NaN or two sequences. Add rows"
            + (", or ask for fewer states." if needed > MIN_TRIPLES else ".")
        )
    bandwidth = _bandwidth(counts, settings)
    singular = svdvals(pair_density(counts.sum(axis=0), bandwidth))
    noise = sampling_noise(triples, bandwidth)
    if given:
        n_states = given
    elif settings.n_states == "validate":
        held_out = last_rows(rows, min(n // 5, MAX_HELD_OUT))
        validation = _validate(cells, counts, held_out, settings)
        n_states = max(validation, key=validation.__getitem__)
    else:
        visible = int(np.count_nonzero(singular > NOISE_MARGIN * noise))
        supported = min(numerical_rank(singular), CANDIDATES[-1], n // ROWS_PER_STATE)
        n_states = max(1, min(visible, supported))
    model = _learn(cells, counts, n_states, bandwidth, settings)
    if settings.refine and isinstance(model, ExplicitModel):
        kernel = emission_kernel(cells, bandwidth)
        model = refine(model, kernel, expect, settings.refine).ordered()
    elif isinstance(model, ExplicitModel):
        model = retime(model, sample)
    lasting = None
    if settings.n_states == "auto" and isinstance(model, ExplicitModel):
        lasting = _in_place_of_bands(model, counts, bandwidth, sample, settings.random_state)
    return Fit(model, bandwidth, singular, noise, lasting)


def refine(model: States, kernel: Floats, expect: Expect | None, passes: int) -> States:
    """Improve a model by passes of smoothed Baum–Welch over the whole stream."""
    if expect is None:
        raise DataError("Refining reads every row again, so it needs the whole series at once.")
    for _ in range(passes):
        model = expect(model).maximise(model, kernel)
    return model


def _in_place_of_bands(
    model: ExplicitModel, counts: Counts, bandwidth: float, rows: Iterable[Chunk], seed: int
) -> ExplicitModel | None:
    """Return lasting regimes, if the model's states are short steps in a smooth series."""
    places = np.indices(counts.shape[1:]).reshape(2, -1)
    moments = np.cov(places, aweights=counts.sum(axis=0).ravel(), bias=True)
    if moments[0, 1] <= _SMOOTH * moments[0, 0]:
        return None
    # A slow series also inflates the estimate of the noise, which may then leave just one state.
    leaving = float(np.median(1 - model.transition.diagonal()))
    if model.n_states > 1 and leaving * min(_SHORT_STAY, model.memory / 1.5) < 1:
        return None
    cells, sample = model.cells, SeriesSample.empty(()).extended(rows).chunk
    coded, kernel = CellSeries.of(cells, sample), emission_kernel(cells, bandwidth)
    found = find_regimes(Pairs.of(cells, coded), coded, kernel, "auto", seed)
    if found.n_states == model.n_states:
        return None
    return ExplicitModel(
        cells, found.initial, found.transition, found.emission, weight=found.weight
    ).ordered()


def sampling_noise(triples: Triples, bandwidth: float) -> float:
    """Estimate the spectral norm of the error in the density of pairs, from the two folds."""
    one, other = triples.folds.sum(axis=1)
    sizes = float(one.sum()), float(other.sum())
    if not min(sizes):
        # Gaps left a whole fold empty. Deal the pairs out at random instead.
        pairs = one + other
        one = np.random.default_rng(0).binomial(pairs, 0.5)
        other = pairs - one
        sizes = float(one.sum()), float(other.sum())
    difference = pair_density(one, bandwidth) - pair_density(other, bandwidth)
    return float(np.linalg.norm(difference, 2) * np.sqrt(sizes[0] * sizes[1]) / sum(sizes))


def _bandwidth(counts: Counts, settings: Settings) -> float:
    if settings.bandwidth is None:
        return choose_bandwidth(counts.sum(axis=0))
    return float(settings.bandwidth)


def _learn(
    cells: CellMap, counts: Counts, n_states: int, bandwidth: float, settings: Settings
) -> Model:
    if settings.method == "spectral":
        return SpectralModel.learn(cells, counts, n_states, bandwidth)
    return polish(cells, counts, n_states, bandwidth, np.random.default_rng(settings.random_state))


def _validate(
    cells: CellMap, counts: Counts, held_out: list[Chunk], settings: Settings
) -> dict[int, float]:
    """Score each candidate, fitted without the held-out rows, by its filter on them."""
    rows = sum(int(np.count_nonzero(~np.isnan(chunk.values))) for chunk in held_out)
    if not rows:
        raise DataError(
            "The end of the series holds no values to validate on. Give the number of states."
        )
    training = counts - Triples.count(cells, held_out, rows).counts
    bandwidth = _bandwidth(training, settings)
    limit = int(training.sum()) // ROWS_PER_STATE
    if settings.method == "spectral":
        density = pair_density(training.sum(axis=0), bandwidth)
        limit = min(limit, numerical_rank(svdvals(density)))
    return {
        m: _learn(cells, training, m, bandwidth, settings).log_likelihood(held_out) / rows
        for m in [m for m in CANDIDATES if m <= limit] or [1]
    }
