"""From counts of pairs and a sample of rows to a model of several channels."""

from __future__ import annotations

import numpy as np
from scipy.linalg import svdvals

from lifestream.core.errors import DataError
from lifestream.hmm.cells import N_CELLS, CellMap
from lifestream.hmm.channels.model import JointModel
from lifestream.hmm.channels.quantiser import Quantiser
from lifestream.hmm.chunks import Chunk, Floats
from lifestream.hmm.fitting import Expect, Fit, refine
from lifestream.hmm.polish import FLOOR
from lifestream.hmm.regimes.chain import Chain
from lifestream.hmm.regimes.lasting import ROWS_PER_STATE, find_regimes
from lifestream.hmm.regimes.pairs import CellSeries, Pairs
from lifestream.hmm.regimes.traits import traits
from lifestream.hmm.settings import Settings
from lifestream.hmm.smoothing import normalise, smoother

_MARGIN_BANDWIDTH = 0.01


def check_settings(settings: Settings) -> None:
    """Refuse the settings that apply only to one channel."""
    if settings.method == "spectral" or settings.bandwidth is not None:
        raise DataError(
            "The spectral model and the bandwidth are for one channel. Leave them out, or model "
            "one column."
        )


def fit_channels(
    pairs: Pairs[Quantiser],
    settings: Settings,
    rows: Chunk,
    coded: CellSeries,
    expect: Expect | None,
) -> Fit:
    """Fit a model whose states are numbered by falling share.

    Parameters
    ----------
    pairs
        The statistic.
    settings
        How to fit.
    rows, coded
        Stretches of the rows, and their cells.
    expect
        Makes a pass over the stream, for `settings.refine`.

    Raises
    ------
    DataError
        If the rows are too few for the states that are asked for.
    """
    check_settings(settings)
    cells, steps = pairs.cells, pairs.counts[0] + Pairs.of(pairs.cells, coded).counts[0]
    if not steps.any():
        raise DataError("No row follows on from another, so there is no order to learn from.")
    most = min(pairs.total // ROWS_PER_STATE, len(cells))
    if not isinstance(settings.n_states, str) and settings.n_states > most:
        raise DataError(
            f"These {pairs.total:,} rows can tell at most {most} states apart, not "
            f"{settings.n_states}. Add rows, or ask for fewer states."
        )
    kernel = np.eye(len(cells))
    chain = find_regimes(pairs, coded, kernel, settings.n_states, settings.random_state)
    values = np.clip(rows.values, cells.low, cells.high)
    model = _described(chain, cells, values, coded)
    if settings.refine:
        better = refine(model, kernel, expect, settings.refine)
        chain = Chain(better.initial, better.transition, better.emission, chain.weight)
        model = _described(chain, cells, values, coded)
    model = model.reordered(np.argsort(-model.initial, kind="stable"))
    return Fit(model, 0.0, *_spectrum(pairs))


def _described(chain: Chain, cells: Quantiser, values: Floats, coded: CellSeries) -> JointModel:
    """Add each channel's own distribution in each state."""
    # A state that the sample lacks is given the distribution of all its rows.
    posterior = chain.expect(coded)[1] + 1e-12
    kernel = smoother(N_CELLS, _MARGIN_BANDWIDTH)
    edges, margins, means = [], [], []
    for channel, centre in zip(values.T, cells.mean, strict=True):
        known = ~np.isnan(channel)
        seen, weights = channel[known], posterior[known]
        if not len(seen) or seen.min() == seen.max():
            seen, weights = seen[:1] if len(seen) else np.array([centre]), posterior[:1]
            intervals = CellMap.from_pilot(seen + 1e-9 * max(abs(seen[0]), 1) * np.array([-1, 1]))
        else:
            intervals = CellMap.from_pilot(seen)
        index = intervals.index(seen)
        counts = np.column_stack([np.bincount(index, own, N_CELLS) for own in weights.T])
        edges.append(intervals.edges)
        margins.append(normalise(kernel @ counts, FLOOR))
        means.append(seen @ weights / weights.sum(axis=0))
    return JointModel(
        cells,
        chain.initial,
        chain.transition,
        chain.emission,
        edges=np.array(edges),
        margins=np.array(margins),
        means=np.array(means).T,
        traits=traits(values, posterior),
        weight=chain.weight,
    )


def _spectrum(pairs: Pairs[Quantiser]) -> tuple[Floats, float]:
    """Return the canonical correlations of consecutive cells, and their size by chance."""
    steps = pairs.counts[0]
    expected = np.sqrt(np.outer(steps.sum(axis=1), steps.sum(axis=0)))
    noise = 2 * np.sqrt(len(steps) / max(steps.sum(), 1))
    return svdvals(steps / np.maximum(expected, 1)), float(noise)
