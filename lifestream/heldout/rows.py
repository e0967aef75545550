"""The rows on which a state is scored."""

from __future__ import annotations

from zlib import crc32

import numpy as np

from lifestream.core.arrays import root
from lifestream.core.sample import Sample, capacity
from lifestream.core.states import Summary


def has_rows(summary: Summary) -> bool:
    """Whether the sample stands for the whole state, which it does not if some rows had none."""
    moments = summary.moments
    wanted = min(round(moments.count), capacity(moments.n_features))
    return summary.sample is not None and len(summary.sample) >= wanted


def rows_of(summary: Summary) -> Sample:
    """The state's sample, or else Gaussian rows with its moments, which also seed them."""
    if summary.sample is not None and has_rows(summary):
        return summary.sample
    moments = summary.moments
    m, n = moments.n_features, capacity(moments.n_features)
    scale = np.sqrt(np.maximum(moments.scatter.diagonal(), np.finfo(float).tiny))
    rng = np.random.default_rng(crc32(f"{moments.mean.sum():.3g} {scale.sum():.3g}".encode()))
    factor = root(moments.scatter) / np.sqrt(moments.count)
    cells = rng.choice(len(moments.counts), n, p=moments.counts / moments.count)
    drawn = moments.means[cells] + rng.standard_normal((n, len(factor))) @ factor.T
    return Sample(
        np.arange(n, dtype=np.uint64),
        drawn[:, :m],
        np.array(moments.classes, object)[cells] if moments.classes else None,
        drawn[:, m:] if moments.n_targets else None,
    )


def positions(labels: object, classes: tuple[str, ...]) -> np.ndarray:
    """Each label's place among the classes, or -1."""
    place = {name: i for i, name in enumerate(classes)}
    return np.array([place.get(label, -1) for label in np.asarray(labels)], dtype=int)
